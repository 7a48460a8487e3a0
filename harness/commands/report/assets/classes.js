// The class browser: one run's confusion matrices and per-class scores.

function createBarCell(fraction) {
  const percent = (100 * fraction).toFixed(1);
  const fill = createElement("span", { style: `width: ${percent}%` });
  const bar = createElement("span", { className: "bar" }, fill);
  return createElement("td", { className: "number" }, bar, createElement("span", {}, percent));
}

function createClassRow(scores) {
  const rowTotal = scores.counts.reduce((sum, count) => sum + count, 0) || 1;
  const countCells = scores.counts.map((count) =>
    createElement("td", { className: "number", style: `--intensity: ${count / rowTotal}` }, formatCount(count)),
  );
  const barCells = [scores.precision, scores.recall, scores.f1].map(createBarCell);
  const rowHeader = createElement("th", { scope: "row" }, scores.label);
  return createElement("tr", {}, rowHeader, ...countCells, ...barCells);
}

function createClassCard(run, result) {
  const columnNames = [...result.columns, "Precision", "Recall", "F1"];
  const headerRow = createElement(
    "tr",
    {},
    createElement("th", { scope: "col" }, "Gold label"),
    ...columnNames.map((name) => createElement("th", { scope: "col", className: "number" }, name)),
  );
  const body = createElement("tbody", {}, ...result.classes.map(createClassRow));
  const table = createElement("table", {}, createElement("thead", {}, headerRow), body);
  return createElement(
    "div",
    { className: "card" },
    createElement("h3", {}, `${run.name}: ${result.task}`),
    createElement("p", { className: "note" }, result.summary),
    createElement("div", { className: "table-container" }, table),
    ...result.notes.map((note) => createElement("p", { className: "note" }, note)),
  );
}

const renderClassCards = skipIfUnchanged((run) => {
  getById("class-cards").replaceChildren(...run.results.map((result) => createClassCard(run, result)));
  updateScrollContainers();
});

renderers.push(() => {
  const dataset = findByName(datasets, updateSelect("class-data", listNames(datasets)));
  const run = findByName(dataset.runs, updateSelect("class-run", listNames(dataset.runs), dataset.best));
  renderClassCards(run);
});
