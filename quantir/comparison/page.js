// Sorts and filters the table of nodes. The filter is kept in the history, so Back restores it.

const STATUSES = ["identical", "close", "unchecked", "mismatch"];
const filter = document.querySelector("#filter");
const headings = [...document.querySelectorAll("#nodes th")];
const body = document.querySelector("#nodes tbody");
const rows = [...body.rows];

// Numbers start with the largest, but for the nodes' own. Names start with A.
function sortBy(heading) {
  const column = heading.cellIndex;
  const key = (row) => row.cells[column].dataset.key;
  const text = (row) => row.cells[column].textContent;
  const named = key(rows[0]) === undefined;
  const order = (a, b) =>
    named ? text(a).localeCompare(text(b), "en", { numeric: true }) : key(a) - key(b);
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : named || column === 0;
  for (const each of headings) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  for (const row of rows.toSorted((a, b) => (ascending ? order(a, b) : order(b, a)))) {
    body.append(row);
  }
}

// A row must have every word. A status means the row's own, whatever its other cells say.
function showMatches() {
  const words = filter.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const cells = [...row.querySelectorAll(".name, .operator, .status, small")];
    const text = cells.map((cell) => cell.textContent.toLowerCase()).join("\n");
    const has = (word) => (STATUSES.includes(word) ? row.className === word : text.includes(word));
    row.hidden = !words.every(has);
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.querySelector("#count").textContent = `${shown} of ${rows.length} nodes`;
}

function setFilter(query) {
  filter.value = query;
  history.replaceState(query, "");
  showMatches();
}

for (const heading of headings) heading.onclick = () => sortBy(heading);
for (const dot of document.querySelectorAll("svg a")) {
  dot.onclick = () => {
    if (!document.querySelector(dot.getAttribute("href")).hidden) return;
    filter.value = "";
    showMatches();
  };
}
filter.oninput = () => setFilter(filter.value);
onpageshow = onpopstate = () => setFilter(history.state ?? filter.value);
