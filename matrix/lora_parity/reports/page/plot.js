// Errors by position and by depth, on a logarithmic scale, against what noise can reach.

const draw = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function positionPlot(profile, tolerance) {
  const limits = [tolerance?.mean_abs, tolerance?.max_abs].filter((limit) => limit > 0);
  const label = `Δ by position, at most ${brief(Math.max(...profile.max))}`;
  return plot(profile, limits, label, "position", (at) => String(at * profile.step + 1));
}

function depthPlot(depth) {
  const lines = { mean: depth.map((block) => block.error), max: depth.map((block) => block.limit) };
  return plot(lines, [], "Error by depth", "layer", (at) => String(depth[at].layer ?? depth[at].module));
}

// Its `mean` is drawn solid, and its `max` dashed.
function plot(profile, limits, label, axis, tickName) {
  const [width, height, left, right, top, bottom] = [Math.min(700, innerWidth - 50), 210, 46, 10, 10, 36];
  const sizes = [...profile.mean, ...profile.max, ...limits].filter((size) => size > 0);
  const high = Math.ceil(Math.log10(Math.max(...sizes, 1e-6)) + 0.01);
  const low = Math.max(Math.floor(Math.log10(Math.min(...sizes, 1e-4)) - 0.01), -8);
  const y = (size) => top + ((high - Math.log10(Math.max(size, 10 ** low))) / (high - low)) * (height - top - bottom);
  const last = profile.mean.length - 1;
  const x = (at) => left + (last ? at / last : at) * (width - left - right);
  const across = (size, kind) => draw("line", { class: kind, x1: left, x2: width - right, y1: y(size), y2: y(size) });
  const line = (name) => {
    const values = last ? profile[name] : [profile[name][0], profile[name][0]];
    return draw("polyline", { class: name, points: values.map((size, at) => `${x(at)},${y(size)}`).join(" ") });
  };
  const powers = Array.from({ length: Math.min(high - low + 1, 40) }, (_, at) => low + at);
  const ticks = [...new Set([0, 0.25, 0.5, 0.75, 1].map((share) => Math.round(share * last)))];
  return draw(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    limits.length > 0 &&
      draw("rect", { class: "band", x: left, width: width - left - right, y: y(limits.at(-1)), height: y(0) - y(limits.at(-1)) }),
    powers.map((power) => [
      across(10 ** power, "grid"),
      draw("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, power < -2 ? `1e${power}` : brief(10 ** power)),
    ]),
    limits.map((limit) => across(limit, "limit")),
    ticks.map((at) => draw("text", { x: x(at), y: height - 20, "text-anchor": at === last ? "end" : "middle" }, tickName(at))),
    draw("text", { x: (left + width) / 2, y: height - 3, "text-anchor": "middle" }, axis),
    line("max"),
    line("mean"),
  );
}
