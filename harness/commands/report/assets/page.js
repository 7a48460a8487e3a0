// Helpers that the other scripts share. The URL holds every selection, and the page is rendered from it
// alone, so the controls and the content stay consistent after a link, a reload or the Back button.
"use strict";

const getById = (id) => document.getElementById(id);
const findByName = (items, name) => items.find((item) => item.name === name);
const listNames = (items) => items.map((item) => item.name);
const formatCount = (count) => count.toLocaleString("en");

// There is one dataset for each leaderboard. sample_browser.py documents the format.
const datasets = JSON.parse(getById("datasets").textContent);

// `children` are nodes or plain text, so no comment or response is ever parsed as HTML.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Each renderer is a function that updates one part of the page from the URL.
const renderers = [];
const renderPage = () => renderers.forEach((render) => render());
const getUrlParameter = (name) => new URLSearchParams(location.search).get(name);

// Stores `parameters` in the URL, without the empty ones, and renders the page. The URL's fragment becomes
// the section of `control`, the element that the user changed.
function setUrlParameters(parameters, control) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(parameters)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  url.hash = control.closest("section").id;
  history.replaceState(null, "", url);
  renderPage();
}

// Fills the <select> called `name` with `values`, and returns the selected one: the URL parameter if it is
// among `values`, or else `defaultValue`.
function updateSelect(name, values, defaultValue = values[0], formatLabel = (value) => value) {
  const select = document.querySelector(`select[name="${name}"]`);
  const serializedValues = JSON.stringify(values);
  if (select.serializedValues !== serializedValues) {
    select.replaceChildren(...values.map((value) => new Option(formatLabel(value), value)));
    select.serializedValues = serializedValues;
  }
  select.closest("label").hidden = values.length < 2;
  const requestedValue = getUrlParameter(name);
  select.value = values.includes(requestedValue) ? requestedValue : defaultValue;
  return select.value;
}

// Returns a function that calls `render` only if its arguments differ from those of the previous call.
// This preserves the elements that the user has expanded or unblurred.
function skipIfUnchanged(render) {
  let previousArgs = null;
  return (...args) => {
    if (previousArgs?.every((arg, index) => arg === args[index])) return;
    previousArgs = args;
    render(...args);
  };
}

function createBlurredText(text) {
  const properties = { className: "blurred", role: "button", ariaPressed: "false", tabIndex: 0, dir: "auto" };
  return createElement("div", properties, text);
}

function toggleBlur(event) {
  const element = event.target.closest(".blurred");
  if (!element) return;
  if (event.type === "keydown" && event.key !== "Enter" && event.key !== " ") return;
  const isRevealed = element.ariaPressed === "true";
  const isSelectingText = event.type === "click" && isRevealed && !getSelection().isCollapsed;
  if (isSelectingText) return;
  event.preventDefault();
  element.ariaPressed = String(!isRevealed);
}

function initializePage() {
  document.addEventListener("click", toggleBlur);
  document.addEventListener("keydown", toggleBlur);
  for (const form of document.forms) {
    form.addEventListener("input", () => setUrlParameters(Object.fromEntries(new FormData(form)), form));
    form.addEventListener("submit", (event) => event.preventDefault());
  }
  addEventListener("popstate", renderPage);
  addEventListener("pageshow", renderPage);
  renderPage();
}
