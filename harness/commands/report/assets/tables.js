// Sorts tables, and fits them to the screen or the printed page.

const MAX_PRINTED_WORD_CHARACTERS = 14;
const CELL_PADDING_CHARACTERS = 2;

// Digits inside text compare as numbers, so "5-shot" sorts before "10-shot".
const collator = new Intl.Collator("en", { numeric: true });

// `sign` is 1 for ascending order and -1 for descending. Empty cells come last in both.
function compareCells(firstCell, secondCell, sign, isNumeric) {
  const [a, b] = [firstCell, secondCell].map((cell) => (isNumeric ? cell.dataset.value : cell.textContent));
  if (!a || !b) return !a - !b;
  return sign * (isNumeric ? a - b : collator.compare(a, b));
}

// The URL parameter named after the table's id holds a column index and a direction: "3-descending".
function makeSortable(table) {
  const originalRows = [...table.tBodies[0].rows];
  const headers = [...table.tHead.rows[0].cells];
  const isNumeric = (column) => headers[column].classList.contains("number");

  const sortRows = skipIfUnchanged((sortOrder) => {
    const [, column, direction] = /^(\d+)-(ascending|descending)$/.exec(sortOrder) ?? [];
    const isSorted = column in headers;
    let rows = originalRows;
    if (isSorted) {
      const sign = direction === "ascending" ? 1 : -1;
      rows = originalRows.filter((row) => !row.classList.contains("heading"));
      rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], sign, isNumeric(column)));
    }
    headers.forEach((header) => (header.ariaSort = header === headers[column] ? direction : null));
    table.classList.toggle("sorted", isSorted);
    table.tBodies[0].replaceChildren(...rows);
  });
  renderers.push(() => sortRows(getUrlParameter(table.id)));

  headers.forEach((header, column) => {
    const directions = isNumeric(column) ? ["descending", "ascending"] : ["ascending", "descending"];
    header.addEventListener("click", () => {
      // After the second direction this is undefined, so a third click restores the original order.
      const nextDirection = directions[directions.indexOf(header.ariaSort) + 1];
      setUrlParameters({ [table.id]: nextDirection && `${column}-${nextDirection}` }, table);
    });
  });
}

// A table that fits scrolls with the page. A wider one scrolls inside its container, which is then
// focusable, so that the keyboard can scroll it.
function updateScrollContainer(container) {
  const isOverflowing = container.firstElementChild.offsetWidth > container.offsetWidth;
  container.classList.toggle("scrollable", isOverflowing);
  if (isOverflowing) container.tabIndex = 0;
  else container.removeAttribute("tabindex");
}

function updateScrollContainers() {
  document.querySelectorAll(".table-container").forEach(updateScrollContainer);
}

// Sets `--character-count` on the table and on each column, to the width that breaks no ordinary word.
// The print style sheet derives the font size from it.
function setPrintWidths(table) {
  const rows = [...table.rows].filter((row) => !row.classList.contains("heading"));
  let tableWidth = 0;
  for (const header of rows[0].cells) {
    const words = rows.flatMap((row) => row.cells[header.cellIndex].textContent.split(/[\s+]/));
    const maxWordLength = words.reduce((maxLength, word) => Math.max(maxLength, word.length), 0);
    const columnWidth = Math.min(maxWordLength + 1, MAX_PRINTED_WORD_CHARACTERS);
    header.style.setProperty("--character-count", columnWidth);
    tableWidth += columnWidth + CELL_PADDING_CHARACTERS;
  }
  table.style.setProperty("--character-count", tableWidth);
}

document.querySelectorAll("table:has(thead button)").forEach(makeSortable);
renderers.push(updateScrollContainers);
addEventListener("resize", updateScrollContainers);
addEventListener("beforeprint", () => {
  document.querySelectorAll("table").forEach(setPrintWidths);
  // A printed page is not interactive, so the findings' collapsed lists are expanded.
  for (const details of document.querySelectorAll("dd > details")) details.open = true;
});
