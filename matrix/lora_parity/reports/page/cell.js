// One cell's evidence, and the list of the cells in a square.

const MOST_LISTED = 200;
let detailLines, sharedFiles;

function detailsOf(cell) {
  detailLines ??= byId("details-data").textContent.split("\n");
  sharedFiles ??= JSON.parse(byId("files-data").textContent);
  return JSON.parse(detailLines[cell.line]);
}

const section = (title, ...content) => [make("h3", {}, title), content];
const hint = (text) => make("p", { class: "hint" }, text);
const statusLine = (status) => [markOf(status), ` ${status.words}`];
const cellStatus = (cell) => statusLine(withNeeds(DATA.statuses[cell.status], [cell]));

function list(head, rows, kind = "list") {
  const titles = head && make("thead", {}, make("tr", {}, head.map((name) => make("th", { scope: "col" }, name))));
  const body = rows.map(([first, ...rest]) =>
    make("tr", {}, make("th", { scope: "row" }, first), rest.map((value) => make("td", {}, value))),
  );
  return make("table", { class: kind }, titles, make("tbody", {}, body));
}

function figuresOf(found) {
  const has = (...names) => names.every((name) => typeof found[name] === "number");
  const limit = found.tolerance?.mean_abs && ` (tolerance ${brief(found.tolerance.mean_abs)} / ${brief(found.tolerance.max_abs)})`;
  return [
    has("mean_abs", "max_abs") && `Δ mean / max ${brief(found.mean_abs)} / ${brief(found.max_abs)}${limit || ""}`,
    has("slope") && `${found.slope.toFixed(2)} times the reference's effect`,
    has("match_rate") && `${(100 * found.match_rate).toFixed(1)}% of the answers match`,
  ].filter(Boolean).join("; ");
}

function ladder(checks) {
  const rows = Object.entries(checks).map(([name, found]) => [
    make("code", {}, name),
    statusLine(statusNamed(found.status)),
    [found.reason, hint(figuresOf(found))],
  ]);
  return section("The ladder", list(null, rows, "list ladder"));
}

function places({ modules, depth, place_sentence: place }) {
  const rows = Object.entries(modules ?? {}).filter(([, names]) => names?.length > 0);
  const start = place ? `${place} ` : "";
  return [
    rows.length > 0 && section("The adapter's modules", list(null, rows.map(([how, names]) => [how, [names].flat().join(", ")]))),
    depth?.length > 0 &&
      section("Error by depth", depthPlot(depth), hint(`${start}Solid: each block's relative error on the worst case. Dashed: the most that rounding explains.`)),
  ];
}

function sideBySide({ check, case: name, reference, cell }) {
  const texts = [[...reference], [...cell]];
  let same = 0;
  while (same < texts[0].length && texts[0][same] === texts[1][same]) same += 1;
  const sides = texts.map((text) =>
    make("pre", {}, text.slice(0, same).join(""), text[same] && make("mark", {}, text.slice(same).join(""))),
  );
  return make("div", { class: "sides" }, hint(`${name}, ${check}: the reference`), hint("this run"), sides);
}

// Results may be a stranger's, so nothing but a picture in the address itself is shown.
function thumbnails(images) {
  const figures = images.filter(({ thumbnail }) => /^data:image[/]jpeg;base64,[\w+/=]+$/.test(thumbnail)).map((image) =>
    make("figure", {}, make("img", { src: image.thumbnail, alt: `An image of ${image.case}` }),
      make("figcaption", { class: "hint" }, `${image.case}, ${image.width} × ${image.height}`)),
  );
  return figures.length > 0 && section("Images", make("div", { class: "images" }, figures));
}

function lockDifference(cell, own) {
  const reference = CELLS.find((other) => other.reference && valueOf(other, "adapter") === valueOf(cell, "adapter"));
  if (!reference || cell.reference) return [];
  const [left, right] = [detailsOf(reference), own].map(
    ({ lock }) => new Map(Object.entries(typeof lock === "string" ? sharedFiles[lock] : lock)),
  );
  const rows = [...new Set([...left.keys(), ...right.keys()])].sort().map((name) => [name, left.get(name), right.get(name)]);
  const moved = rows.filter(([, a, b]) => a !== b).map((row) => row.map((value) => value ?? "–"));
  const [main, others] = [true, false].map((wanted) => moved.filter(([name]) => AXES.has(name) === wanted));
  const head = ["package", "the reference", "this run"];
  return section(
    "Packages that differ",
    main.length ? list(head, main) : hint(others.length ? "None of the main ones." : "None."),
    others.length > 0 && make("details", {}, make("summary", {}, `${others.length} more`), list(head, others)),
  );
}

function cellLinks(cells) {
  const rows = cells.slice(0, MOST_LISTED).map((cell) => [
    make("a", { href: link({ cell: cell.key, square: null }) }, nameOf(cell)),
    cellStatus(cell),
    detailsOf(cell).facts.filter((_, at) => at !== 2).join(", "),
  ]);
  return [list(null, rows), cells[MOST_LISTED] && hint(`The first ${MOST_LISTED} are listed.`)];
}

function cellView(cell) {
  const own = detailsOf(cell);
  const others = MEASURED.get(cell.id).filter((other) => other !== cell);
  const facts = [["id", cell.id], ...["device", "dtype", "shims", "date"].map((name, at) => [name, own.facts[at]])];
  const measured = own.profile && own.checks[own.profile.check];
  return [
    make("h2", { id: "cell-title" }, nameOf(cell)),
    make("p", {}, cellStatus(cell), `: ${own.reason}`),
    own.cause.map(([label, text]) => make("p", {}, make("b", {}, `${label}: `), `${text}.`)),
    own.command.length > 0 &&
      section("The server's command", own.command.map(([words, line]) => [make("p", {}, words), line && make("pre", {}, line)])),
    others.length > 0 && section(cell.conflict ? "Conflict: its measurements disagree" : "Other measurements", cellLinks(others)),
    ladder(own.checks),
    own.profile &&
      section(
        `Δ by position, ${own.profile.check === "base" ? "without" : "with"} the adapter`,
        positionPlot(own.profile, measured.tolerance),
        hint("Solid: the mean over the cases. Dashed: the largest. Shaded: noise, up to the dotted tolerances of the two."),
      ),
    Object.values(own.checks).map(places),
    thumbnails(own.images),
    own.outputs.length > 0 && section("Outputs", own.outputs.map(sideBySide)),
    own.risks.length > 0 && section("Latent risks", make("ul", {}, own.risks.map((risk) => make("li", {}, risk)))),
    lockDifference(cell, own),
    own.log && section("The end of the log", make("pre", {}, sharedFiles[own.log])),
    section("Measured with", make("dl", {}, facts.map(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]))),
  ];
}

function drawDialog() {
  const [dialog, chosen] = [byId("cell"), state()];
  const cell = chosen.has("cell") && CELLS.find((found) => found.key === chosen.get("cell"));
  const entries = mapSquares.get(chosen.get("square"));
  if (!cell && !entries) return dialog.close();
  const cells = !cell && entries.toSorted((a, b) => a.status - b.status).map((entry) => entry.cell);
  const view = cell ? cellView(cell) : [make("h2", { id: "cell-title" }, counted(cells.length, "cell")), cellLinks(cells)];
  byId("cell-body").replaceChildren(make("div", {}, view));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}
