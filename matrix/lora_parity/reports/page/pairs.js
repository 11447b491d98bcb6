// The table of every run against every other, for one adapter.

const MOST_RUNS = 40;
const FOLDED_FROM = 17;

function verdictOf(one, other) {
  return DATA.verdicts[[one.kind, other.kind].sort((a, b) => a - b).join(" ")];
}

// The first adapter on which runs differ shows the most.
function pairAdapter(cells) {
  const asked = state().get("pairs");
  if (AXES.get("adapter").values.includes(asked)) return asked;
  const example = cells.find((cell) => DATA.statuses[cell.status].name === "differs") ?? cells[0] ?? CELLS[0];
  return valueOf(example, "adapter");
}

function folded(runs) {
  const groups = new Map();
  for (const cell of runs) {
    const key = verdictOf(cell, cell)?.[0] === "agree" ? cell.kind : cell.key;
    (groups.get(key) ?? groups.set(key, []).get(key)).push(cell);
  }
  return [...groups.values()];
}

function drawPairs(cells) {
  const adapter = (byId("pair-adapter").value = pairAdapter(cells));
  const own = cells.filter((cell) => valueOf(cell, "adapter") === adapter && cell.key === cell.id);
  const at = AXES.get("run").at;
  const runs = own.filter((cell) => cell.kind >= 0).sort((a, b) => a.place[at] - b.place[at]);
  const fold = (byId("fold").checked = state().has("fold") ? state().get("fold") === "yes" : runs.length >= FOLDED_FROM);
  const all = fold ? folded(runs) : runs.map((cell) => [cell]);
  const groups = all.slice(0, MOST_RUNS);
  const names = groups.map((group) => {
    const [first, last] = [group[0], group.at(-1)].map((cell) => valueOf(cell, "run"));
    return group[1] ? `${first} … ${last} (${group.length} runs)` : first;
  });
  const squares = groups.map(([one], row) =>
    groups.map(([other], column) => {
      const [name, check] = one === other ? ["agree"] : (verdictOf(one, other) ?? ["not_run"]);
      const compared = one === other ? [] : [...groups[row], ...groups[column]];
      const status = withNeeds(statusNamed(name) ?? statusNamed("not_run"), compared);
      const words = name === "not_run" ? "not compared" : `${status.words}${check ? ` at ${check}` : ""}`;
      const label = `${names[row]} against ${names[column]}: ${words}`;
      const attributes = { class: "mark", "data-mark": status.mark, role: "img", "aria-label": label, title: label };
      return make("td", {}, make("span", attributes, status.mark, check && groups.length < 9 && make("small", {}, check)));
    }),
  );
  const numbers = groups.map((_, row) => String(row + 1));
  const rows = names.map((name, row) => `${name} · ${numbers[row]}`);
  byId("pairs").replaceChildren(groups.length ? squareTable("every run against every other", rows, numbers, squares) : "");
  byId("pairs-note").textContent = [
    "The columns are the same runs, by their numbers.",
    all.length > groups.length && `The first ${groups.length} of ${all.length} are shown; the filters narrow them.`,
    own.length > runs.length && `Left out, with no answers to compare: ${counted(own.length - runs.length, "run")}.`,
  ].filter(Boolean).join(" ");
}
