"use strict";

const words = new Intl.Collator("en", { numeric: true });
const textsOf = (row) => Array.from(row.cells, (cell) => cell.textContent);

// A spreadsheet would run text that starts like a formula, so that gets a leading quote.
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const inert = /^(\s*[=+\-@]|[\t\r])/.test(value) ? `'${value}` : value;
  return `"${inert.replaceAll('"', '""')}"`;
}

const encoders = {
  // The byte order mark tells Excel that this is UTF-8.
  csv: (names, rows) =>
    "\ufeff" + [names, ...rows].map((row) => row.map(csvCell).join(",") + "\r\n").join(""),
  json: (names, rows) =>
    JSON.stringify(
      rows.map((row) => Object.fromEntries(names.map((name, i) => [name, row[i]]))),
      null,
      1,
    ),
};

function download(name, content) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content]));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function addControls(section) {
  const heads = Array.from(section.querySelectorAll("th"));
  const body = section.querySelector("tbody");
  const tools = section.querySelector(".tools");
  const shown = () => Array.from(body.rows).filter((row) => !row.hidden);
  const valueOf = (row, column) => {
    const text = row.cells[column].textContent;
    if (text === "") return null;
    return "number" in heads[column].dataset ? parseFloat(text) : text;
  };

  function sortBy(column) {
    const sign = heads[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = Array.from(body.rows, (row) => [valueOf(row, column), row]);
    keyed.sort(([a], [b]) => {
      if (a === null || b === null) return (a === null) - (b === null); // Blanks go last.
      return sign * (typeof a === "number" ? a - b : words.compare(a, b));
    });
    body.replaceChildren();
    for (const [, row] of keyed) body.append(row);
  }

  function filterBy(query) {
    // A whole number must be a whole cell, or batch 1 would match every time with a 1 in it.
    const terms = query.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (term, text) => (/^\d+$/.test(term) ? text === term : text.includes(term));
    for (const row of body.rows) {
      const texts = textsOf(row).map((text) => text.toLowerCase());
      row.hidden = !terms.every((term) => texts.some((text) => matches(term, text)));
    }
    const count = terms.length ? `${shown().length} of ${body.rows.length}` : "";
    tools.querySelector("output").value = count;
  }

  function save(format) {
    const names = heads.map((head) => head.textContent);
    const rows = shown().map((row) => heads.map((_, column) => valueOf(row, column)));
    download(`${section.dataset.file}.${format}`, encoders[format](names, rows));
  }

  heads.forEach((head, column) => head.addEventListener("click", () => sortBy(column)));
  const box = tools.querySelector("input");
  box.addEventListener("input", () => filterBy(box.value));
  // After Back the browser fills the box again, with no input event.
  addEventListener("pageshow", () => setTimeout(() => box.value && filterBy(box.value)));
  for (const button of tools.querySelectorAll("button")) {
    button.addEventListener("click", () => save(button.value));
  }
  tools.hidden = false;
}

document.querySelectorAll("details").forEach(addControls);

for (const model of document.querySelectorAll(".model")) {
  model.querySelector("select").addEventListener("change", ({ target }) => {
    model.querySelectorAll(".case").forEach((each, i) => (each.hidden = i !== target.selectedIndex));
  });
}

// A page is written without its folder's name. Opened from that folder, it can see the name.
function resultsFolder() {
  const page = `/${document.querySelector("main").dataset.page}`;
  const path = location.protocol === "file:" ? decodeURIComponent(location.pathname) : "";
  const folder = path.endsWith(page) ? path.slice(0, -page.length) : "results";
  return folder.endsWith("/results") ? "results" : folder;
}

for (const line of document.querySelectorAll(".load")) {
  const [code, button] = line.children;
  const opening = JSON.stringify(`${resultsFolder()}/`).slice(0, -1);
  code.textContent = code.textContent.replace(/(?<=plan=|load\()"results\//g, () => opening);
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  button.hidden = !navigator.clipboard;
}
