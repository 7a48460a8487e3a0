// The sample browser: each sample with the predictions of one or two runs. sample_browser.py documents
// the values in a dataset's `pool`.

const SAMPLE_PAGE_SIZE = 25;

// Each filter takes the outcomes of run A and run B, and a function that returns the outcomes of all runs.
const FILTERS = {
  "A incorrect": (a) => !a.isCorrect,
  "A invalid": (a) => a.label === null,
  "A incorrect, B correct": (a, b) => !a.isCorrect && b.isCorrect,
  "A correct, B incorrect": (a, b) => a.isCorrect && !b.isCorrect,
  "A and B incorrect": (a, b) => !a.isCorrect && !b.isCorrect,
  "Runs disagree": (a, b, getAllOutcomes) => getAllOutcomes().some((outcome) => outcome.label !== a.label),
  "All": () => true,
};
const requiresRunB = (filterName) => /\bB\b/.test(filterName);

const findTaskResult = (run, task) => run?.results.find((result) => result.task === task.name);
const decodeField = (dataset, field, row) => dataset.pool[field.cells[row]];

function decodeOutcome(dataset, result, row) {
  const [label, isCorrect, reason, response] = dataset.pool[result.outcomes[row]];
  return { label, isCorrect, reason, response, stage: dataset.pool[result.stages[row]] };
}

function decodePrompt(dataset, result, row) {
  // A field index between null characters is a placeholder for the sample's value of that field.
  const fillPlaceholders = (text) =>
    text.replace(/\0(\d+)\0/g, (_, fieldIndex) => decodeField(dataset, dataset.fields[fieldIndex], row));
  const messages = dataset.pool[result.prompts[row]].map((messageIndex) => {
    const [role, ...lineIndices] = dataset.pool[messageIndex];
    const content = lineIndices.map((lineIndex) => dataset.pool[lineIndex]).join("\n");
    return `[${role}]\n${fillPlaceholders(content)}`;
  });
  return messages.join("\n\n");
}

function createDefinition(term, ...description) {
  return [createElement("dt", {}, term), createElement("dd", {}, ...description)];
}

function createOutcomeNodes(outcome) {
  const label = outcome.label ?? `invalid (${outcome.reason})`;
  const mark = outcome.isCorrect ? "✓" : "✗";
  const nodes = [createElement("span", { className: outcome.isCorrect ? "" : "incorrect" }, `${mark} ${label}`)];
  if (outcome.stage) nodes.push(" ", createElement("small", {}, `(${outcome.stage})`));
  if (outcome.response && outcome.response !== outcome.label) nodes.push(createBlurredText(outcome.response));
  return nodes;
}

// Returns the count of each predicted label, the most frequent first.
function formatLabelCounts(outcomes) {
  const counts = new Map();
  for (const { label } of outcomes) counts.set(label, (counts.get(label) ?? 0) + 1);
  const sortedCounts = [...counts].sort(([, firstCount], [, secondCount]) => secondCount - firstCount);
  return sortedCounts.map(([label, count]) => `${label ?? "invalid"} × ${count}`).join("; ");
}

// `selection` holds the `dataset`, the `task`, the `selectedRuns` (A and perhaps B), and `allResults`, the
// results of every run in that task.
function createSampleCard(selection, row) {
  const { dataset, task, selectedRuns, allResults } = selection;
  const [textField, ...contextFields] = dataset.fields;
  const fieldNodes = createDefinition(dataset.ids[row], createBlurredText(decodeField(dataset, textField, row)));
  for (const field of contextFields) {
    const value = decodeField(dataset, field, row);
    if (value) fieldNodes.push(...createDefinition(field.name, createBlurredText(value)));
  }

  const labelNodes = createDefinition("Gold", dataset.pool[task.gold[row]]);
  const promptNodes = [];
  for (const { letter, run, result } of selectedRuns) {
    const outcomeNodes = createOutcomeNodes(decodeOutcome(dataset, result, row));
    labelNodes.push(...createDefinition(`${letter}: ${run.name}`, ...outcomeNodes));
    if (Number.isInteger(result.prompts[row])) {
      const summary = createElement("summary", {}, `Prompt of ${letter}`);
      const prompt = createBlurredText(decodePrompt(dataset, result, row));
      promptNodes.push(createElement("details", {}, summary, prompt));
    }
  }
  if (allResults.length > 1) {
    const outcomes = allResults.map((result) => decodeOutcome(dataset, result, row));
    labelNodes.push(...createDefinition("All runs", formatLabelCounts(outcomes)));
  }
  const columns = [createElement("dl", {}, ...fieldNodes), createElement("dl", {}, ...labelNodes)];
  return createElement("article", { className: "card sample" }, ...columns, ...promptNodes);
}

// Returns the indices of the labelled samples that pass the filter and contain `query`, ignoring case.
function findMatchingRows(selection, filterName, query) {
  const { dataset, task, selectedRuns, allResults } = selection;
  return [...dataset.ids.keys()].filter((row) => {
    if (task.gold[row] === null) return false;
    const outcomes = selectedRuns.map(({ result }) => decodeOutcome(dataset, result, row));
    const getAllOutcomes = () => allResults.map((result) => decodeOutcome(dataset, result, row));
    if (!FILTERS[filterName](outcomes[0], outcomes[1], getAllOutcomes)) return false;
    const fieldValues = dataset.fields.map((field) => decodeField(dataset, field, row));
    const texts = [dataset.ids[row], ...fieldValues, ...outcomes.map((outcome) => outcome.response)];
    return texts.some((text) => text.toLowerCase().includes(query.toLowerCase()));
  });
}

// Returns a message if the selection cannot show any samples, or else null.
function getSelectionError({ task, selectedRuns }, filterName) {
  const runWithoutTask = selectedRuns.find(({ result }) => !result)?.run;
  if (runWithoutTask) {
    return `${runWithoutTask.name} has no predictions for ${task.name}. Choose another run or task.`;
  }
  if (requiresRunB(filterName) && selectedRuns.length < 2) return "Choose a run B to compare with.";
  return null;
}

// Each page is appended to the existing cards, which thus keep their expanded and unblurred state.
function renderSampleCards(selection, rows) {
  const container = getById("sample-cards");
  const moreButton = getById("sample-more");
  const appendPage = () => {
    const start = container.children.length;
    const pageRows = rows.slice(start, start + SAMPLE_PAGE_SIZE);
    container.append(...pageRows.map((row) => createSampleCard(selection, row)));
    moreButton.hidden = container.children.length === rows.length;
  };
  container.replaceChildren();
  moreButton.onclick = appendPage;
  appendPage();
}

const renderSamples = skipIfUnchanged((dataset, task, runA, runB, filterName, query) => {
  const selectedRuns = Object.entries({ A: runA, B: runB })
    .filter(([, run]) => run)
    .map(([letter, run]) => ({ letter, run, result: findTaskResult(run, task) }));
  const allResults = dataset.runs.map((run) => findTaskResult(run, task)).filter(Boolean);
  const selection = { dataset, task, selectedRuns, allResults };
  const errorMessage = getSelectionError(selection, filterName);
  const rows = errorMessage ? [] : findMatchingRows(selection, filterName, query);

  const sampleCount = dataset.ids.length;
  const subsetNote = sampleCount < dataset.size ? `, drawn at random from ${formatCount(dataset.size)}` : "";
  const criteria = [task.name, filterName, query && `with “${query}”`].filter(Boolean).join("; ");
  const summary = `${formatCount(rows.length)} of ${formatCount(sampleCount)} samples${subsetNote} (${criteria}).`;
  getById("sample-count").textContent = errorMessage ?? summary;
  renderSampleCards(selection, rows);
});

renderers.push(() => {
  const dataset = findByName(datasets, updateSelect("data", listNames(datasets)));
  const task = findByName(dataset.tasks, updateSelect("task", listNames(dataset.tasks)));
  const runNames = listNames(dataset.runs);
  const runA = findByName(dataset.runs, updateSelect("a", runNames, dataset.best));
  const runB = findByName(dataset.runs, updateSelect("b", ["", ...runNames], "", (name) => name || "None"));
  const filterName = updateSelect("show", Object.keys(FILTERS));
  const query = getUrlParameter("search") ?? "";
  const searchInput = document.querySelector('input[name="search"]');
  // Assigning the same value again would interrupt the composition of an input method editor.
  if (searchInput.value !== query) searchInput.value = query;
  renderSamples(dataset, task, runA, runB, filterName, query);
});
