// The controls. Each only changes the address, and the page is drawn from that, so every view has a link.

let drawn;

function show() {
  const chosen = state();
  for (const name of ["cell", "square", "top"]) chosen.delete(name);
  // Opening a cell leaves the map as it is, so the focus can return to its square.
  if (drawn !== String(chosen)) {
    [drawn, mapPages] = [String(chosen), 1];
    for (const control of document.querySelectorAll("[data-key]")) {
      const value = chosen.get(control.dataset.key) ?? "";
      if (control.value !== value) control.value = value;
    }
    [byId("rows").value, byId("columns").value] = chosenAxes();
    if ([...chosen.keys()].some((name) => name.startsWith("only."))) byId("more-filters").open = true;
    const cells = filtered();
    drawMap(cells);
    drawPairs(cells);
  }
  drawDialog();
}

function change(changes) {
  history.replaceState(null, "", link(changes));
  show();
}

function control(element, key, values, any) {
  if (any) element.append(new Option(any, ""));
  for (const value of values) element.append(new Option(visible(value), value));
  element.dataset.key = key;
  element.oninput = () => change({ [key]: element.value });
  return element;
}

const statusesHere = DATA.statuses.filter((_, at) => CELLS.some((cell) => cell.status === at));
for (const side of ["rows", "columns"]) control(byId(side), side, [...AXES.keys(), CHECK]);
control(byId("status"), "status", ["not agree", ...statusesHere.map((status) => status.name)], "any");
control(byId("find"), "find", []);
control(byId("pair-adapter"), "pairs", AXES.get("adapter").values);
for (const { name, values } of AXES.values()) {
  if (values[1]) byId("filters").append(make("label", {}, name, control(make("select"), `only.${name}`, values, "any")));
}
byId("fold").onchange = (event) => change({ fold: event.target.checked ? "yes" : "no" });
byId("cell").onclose = () => byId("cell").open || change({ cell: null, square: null });
byId("cell").onclick = (event) => {
  const box = byId("cell").getBoundingClientRect();
  if (event.target === byId("cell") && (event.x < box.left || event.x > box.right || event.y > box.bottom)) byId("cell").close();
};
addEventListener("hashchange", show);
show();
