// The report's data, and helpers that build DOM nodes and format numbers.
// All nodes are built with `el`, which turns a string into a text node. So text from a run is never parsed as HTML.

// content.py defines the fields of each run.
const { written, runs } = JSON.parse(document.getElementById("content").textContent);
const isComparison = runs.length > 1;

const COLOURS = ["#2f7ed8", "#e07b22", "#2a9d6f", "#c2529c", "#8268d4", "#b09a1a", "#d64545", "#3aa6b9"];
const colourAt = (index) => COLOURS[index % COLOURS.length];

/**
 * Create an element. `selector` is a tag with classes, such as "div.card".
 * Nested arrays of children are flattened. Null and false are skipped, so `condition && child` is an optional child.
 */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

const withProperties = (node, properties) => Object.assign(node, properties);

function withStyle(node, style) {
  Object.assign(node.style, style);
  return node;
}

const swatch = (background) => withStyle(el("span.swatch"), { background });
const runSwatch = (run) => swatch(colourAt(runs.indexOf(run)));
const runLabel = (run) => el("span.run", runSwatch(run), run.label);
const section = (id, title, ...children) => withProperties(el("section", el("h2", title), children), { id });

/** Create the <option> elements for [value, text] pairs. */
const selectOptions = (pairs) => pairs.map(([value, text]) => withProperties(el("option", text), { value }));

/** Create a table. The first cell of each row is a heading, and `header` may be null. */
function table(header, rows) {
  const head = header && el("thead", el("tr", header.map((cell) => el("th", cell))));
  const bodyRows = rows.map(([heading, ...cells]) => el("tr", el("th", heading), cells.map((cell) => el("td", cell))));
  return el("div.scrolls", el("table", head, el("tbody", bodyRows)));
}

/** Format a number with `digits` significant digits. A missing value is shown as a dash. */
function formatNumber(value, digits = 3) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  if (magnitude !== 0 && (magnitude < 1e-3 || magnitude >= 1e9)) return rounded.toExponential();
  if (magnitude >= 1000) return Math.round(value).toLocaleString("en");
  return String(rounded);
}

function formatDuration(seconds) {
  if (seconds < 10) return `${formatNumber(seconds, 2)} s`;
  if (seconds < 120) return `${formatNumber(seconds)} s`;
  if (seconds < 7200) return `${formatNumber(seconds / 60)} min`;
  return `${formatNumber(seconds / 3600)} h`;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
