// The heat map: any two axes as rows and columns, with the boundaries drawn in.

const SQUARES_AT_ONCE = 1500;
const MOST_COLUMNS = 60;
let mapPages = 1;
let mapSquares = new Map();

function chosenAxes() {
  const valid = (name) => (name === CHECK || AXES.has(name) ? name : null);
  const columns = AXES.get("adapter").values.length > 1 ? "adapter" : CHECK;
  return [valid(state().get("rows")) ?? "run", valid(state().get("columns")) ?? columns];
}

function filtered() {
  const chosen = state();
  const status = chosen.get("status");
  const held = [...AXES.keys()].map((name) => [name, chosen.get(`only.${name}`)]).filter(([, value]) => value);
  const words = (chosen.get("find") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  return CELLS.filter((cell) => {
    const own = DATA.statuses[cell.status].name;
    if (status && (status === "not agree" ? own === "agree" : own !== status)) return false;
    if (held.some(([name, value]) => valueOf(cell, name) !== value)) return false;
    cell.text ??= words.length ? `${nameOf(cell)} ${cell.id.slice(0, -9)}`.toLowerCase() : undefined;
    return words.every((word) => cell.text.includes(word));
  });
}

// Each cell once; or, where the checks are an axis, once for each check.
function entriesOf(cell, axes) {
  return (axes.includes(CHECK) ? DATA.checks : [null]).map((check, at) => {
    const [row, column] = axes.map((name) => (name === CHECK ? at : cell.place[AXES.get(name).at]));
    return { cell, check, row, column, status: check ? cell.checks[at] : cell.status };
  });
}

function square(entries, key, where) {
  if (!entries) return make("td");
  const worst = entries.reduce((least, entry) => Math.min(least, entry.status), Infinity);
  const status = withNeeds(DATA.statuses[worst], entries.map((entry) => entry.cell));
  const { cell, check } = entries[0];
  const share = `${entries.filter((entry) => entry.status === worst).length}/${entries.length}`;
  const distance = status.name === "differs" && !check && cell.distance > 0.001 && brief(cell.distance);
  const conflict = entries.some((entry) => entry.cell.conflict);
  const label = `${where}: ${entries[1] ? `${share} ` : ""}${status.words}${conflict ? ", with a conflict" : ""}`;
  const attributes = {
    class: conflict ? "mark conflict" : "mark",
    href: link(entries[1] ? { square: key, cell: null } : { cell: cell.key, square: null }),
    "data-mark": status.mark,
    "aria-label": label,
    title: label,
    tabindex: -1,
  };
  const figure = entries[1] ? share : distance;
  return make("td", {}, make("a", attributes, status.mark, figure && make("small", { class: entries[1] ? "share" : "size" }, figure)));
}

function drawBoundaries(cells, axes, rows, columns, squares) {
  const shown = new Map(cells.map((cell) => [cell.key, cell]));
  const [rowAt, columnAt] = [rows, columns].map((values) => new Map(values.map((value, at) => [value, at])));
  for (const [older, newer, check] of DATA.boundaries) {
    const sides = [older, newer].map((id) => shown.has(id) && entriesOf(shown.get(id), axes));
    const [a, b] = sides.map((entries) => entries && entries.find((entry) => !entry.check || entry.check === check));
    if (!a || !b || (a.row === b.row) === (a.column === b.column)) continue;
    const square = squares[rowAt.get(Math.max(a.row, b.row))]?.[columnAt.get(Math.max(a.column, b.column))];
    square?.classList.add(a.column === b.column ? "top" : "left");
  }
}

function drawMap(cells) {
  const axes = chosenAxes();
  const entries = cells.flatMap((cell) => entriesOf(cell, axes));
  mapSquares = new Map();
  for (const entry of entries) {
    const key = `${entry.row}-${entry.column}`;
    (mapSquares.get(key) ?? mapSquares.set(key, []).get(key)).push(entry);
  }
  const used = (side) => [...new Set(entries.map((entry) => entry[side]))].sort((a, b) => a - b);
  const [allRows, allColumns] = [used("row"), used("column")];
  const columns = allColumns.slice(0, MOST_COLUMNS * mapPages);
  const rows = allRows.slice(0, Math.ceil(SQUARES_AT_ONCE / Math.min(columns.length, MOST_COLUMNS)) * mapPages);
  const [rowNames, columnNames] = axes.map((name) => (name === CHECK ? DATA.checks : AXES.get(name).values));
  const squares = rows.map((row) =>
    columns.map((column) => {
      const key = `${row}-${column}`;
      return square(mapSquares.get(key), key, `${rowNames[row]}, ${columnNames[column]}`);
    }),
  );
  drawBoundaries(cells, axes, rows, columns, squares);
  const names = [rows.map((row) => rowNames[row]), columns.map((column) => columnNames[column])];
  byId("map").replaceChildren(cells.length ? squareTable(axes.join(" by "), ...names, squares) : "");
  byId("shown").replaceChildren(cells.length < CELLS.length ? `${cells.length} of ${CELLS.length} cells pass the filters. ` : "");
  if (rows.length < allRows.length || columns.length < allColumns.length) {
    const more = make("button", {}, "Show more");
    more.onclick = () => {
      mapPages += 1;
      drawMap(cells);
    };
    const part = `${rows.length} of ${allRows.length} rows and ${columns.length} of ${allColumns.length} columns`;
    byId("shown").append(`${part} are shown. `, more);
  }
}
