// The data, the state that the address holds, and the one way in which text gets into the page.

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("overview-data").textContent);
const AXES = new Map(DATA.axes.map((axis, at) => [axis.name, { ...axis, at }]));
const CHECK = "check";

// A cell that was measured more than once has the keys id, id~2, ...
const MEASURED = new Map();
const CELLS = DATA.cells.map(([id, status, place, checks, kind, distance, conflict, reference], line) => {
  const same = MEASURED.get(id) ?? MEASURED.set(id, []).get(id);
  const key = same.length ? `${id}~${same.length + 1}` : id;
  same.push({ id, key, status, place, checks, kind, distance, conflict, reference, line, needs: DATA.needs[line] });
  return same.at(-1);
});

const valueOf = (cell, name) => AXES.get(name).values[cell.place[AXES.get(name).at]];
const nameOf = (cell) => [valueOf(cell, "run"), valueOf(cell, "adapter")].filter((part) => part !== "none").join(", ");
const statusNamed = (name) => DATA.statuses.find((status) => status.name === name);

// An agreement that some of the cells have only with flags gets a mark, and names the flags.
function withNeeds(status, cells) {
  const flags = [...new Set(cells.map((cell) => cell.needs).filter(Boolean))];
  if (status.name !== "agree" || flags.length === 0) return status;
  const words = `${status.words}, with ${flags.length > 1 ? "flags" : flags[0]}`;
  return { ...status, mark: status.mark + DATA.needs_mark, words };
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const brief = (x) => (x && Math.abs(x) < 0.001 ? x.toExponential(1) : String(Number(x.toPrecision(2))));

const state = () => new URLSearchParams(location.hash.slice(1));

function link(changes) {
  const next = state();
  for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
  return `#${next.size ? next : "top=1"}`;
}

// Control characters are spelled out, as in a terminal.
function visible(text) {
  const hidden = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
  return String(text).replace(hidden, (found) => {
    const code = found.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) element.setAttribute(name, visible(value));
  }
  for (const child of children.flat(Infinity)) {
    if (child) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

const make = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const markOf = (status) => make("span", { class: "mark", "data-mark": status.mark, "aria-hidden": "true" }, status.mark);

// `squares` has a list of elements for each row. One tab stop leads into it, and the arrow keys move inside.
function squareTable(label, rows, columns, squares) {
  const width = columns.reduce((sum, name) => sum + Math.max(7.5 * name.length + 12, 62), 0);
  const upright = columns.some((name) => name.length > 2) && width > Math.min(innerWidth, 1200) - (innerWidth < 640 ? 160 : 320);
  const head = make("tr", {}, make("td"), columns.map((name) => make("th", { scope: "col" }, make("span", {}, name))));
  const body = rows.map((name, row) => make("tr", {}, make("th", { scope: "row" }, name), squares[row]));
  const kind = upright ? "map upright" : "map";
  const table = make("table", { class: kind, "aria-label": label }, make("thead", {}, head), make("tbody", {}, body));
  table.querySelector("a")?.setAttribute("tabindex", "0");
  table.addEventListener("keydown", (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    const from = event.target.closest("td");
    if (!step || !from) return;
    event.preventDefault();
    let [row, column] = [from.parentElement.rowIndex, from.cellIndex];
    for (let square; (square = table.rows[(row += step[0])]?.cells[(column += step[1])]); ) {
      if (square.firstElementChild?.tagName !== "A") continue;
      [event.target.tabIndex, square.firstElementChild.tabIndex] = [-1, 0];
      return square.firstElementChild.focus();
    }
  });
  return table;
}
