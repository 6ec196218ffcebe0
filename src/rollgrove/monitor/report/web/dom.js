// The report's data, and helpers that build DOM nodes and format numbers.
// All nodes are built with `el`, which turns a string into a text node. So text from a run is never parsed as HTML.

// content.py defines the fields of each run, and changes.py those of `changes`.
// `thumbnails` has JPEG files in base64, by the digests of their images.
const { written, runs, differences, changes, thumbnails } = JSON.parse(document.getElementById("content").textContent);
const isComparison = runs.length > 1;

// Runs that have the same name are labelled with their paths.
for (const run of runs) {
  const isNameShared = runs.some((other) => other !== run && other.name === run.name);
  run.label = isNameShared ? run.path : run.name;
}

const COLOURS = [
  "#2f7ed8", "#e07b22", "#2a9d6f", "#d957ad", "#8268d4", "#b5a514", "#d63a3a", "#27b9cf", "#7d8590", "#96603c",
];
// Only a few colours are easy to tell apart, so each further five lines also have another dash pattern.
const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]];
const LINES_PER_DASH = 5;
const GOLDEN_ANGLE = 137.5;

/** Return the colour and the dash pattern of a chart's line. No two indices get the same colour. */
function lineStyle(index) {
  return {
    colour: COLOURS[index] ?? `hsl(${(index * GOLDEN_ANGLE) % 360} 60% 50%)`,
    dash: DASHES[Math.floor(index / LINES_PER_DASH) % DASHES.length],
  };
}

const withOpacity = (colour, opacity) => `color-mix(in srgb, ${colour} ${opacity}, transparent)`;

/** Return a CSS background that looks like a line of this style. */
function lineBackground({ colour, dash }) {
  if (!dash.length) return colour;
  const stops = dash.map((length, index) => {
    const start = sum(dash.slice(0, index));
    return `${index % 2 ? "transparent" : colour} ${start}px ${start + length}px`;
  });
  return `repeating-linear-gradient(90deg, ${stops.join(", ")})`;
}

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
const runSwatch = (run) =>
  withStyle(el("span.swatch.line"), { background: lineBackground(lineStyle(runs.indexOf(run))) });
const runLabel = (run) => el("span.run", runSwatch(run), run.label);
const section = (id, title, ...children) => withProperties(el("section", el("h2", title), children), { id });

/** Create the <option> elements for [value, text] pairs. */
const selectOptions = (pairs) => pairs.map(([value, text]) => withProperties(el("option", text), { value }));

/** Create a table. The first cell of each row is a heading, and `header` is null or the columns' names. */
function table(header, rows) {
  const head = header && el("thead", el("tr", header.map((cell) => el("th", cell))));
  // In a narrow window, the cells of a row are stacked, and each shows the name of its column.
  const bodyCell = (cell, index) => el("td", header && el("small.column-name", header[index + 1]), cell);
  const bodyRows = rows.map(([heading, ...cells]) => el("tr", el("th", heading), cells.map(bodyCell)));
  return el("div.table", el("table", head, el("tbody", bodyRows)));
}

/** Return a number as `formatNumber` shows it. */
const roundForDisplay = (value, digits = 3) =>
  Math.abs(value) >= 1000 && Math.abs(value) < 1e9 ? Math.round(value) : Number(value.toPrecision(digits));

/** Format a number with `digits` significant digits. A missing value is shown as a dash. */
function formatNumber(value, digits = 3) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  const rounded = roundForDisplay(value, digits);
  if (magnitude !== 0 && (magnitude < 1e-3 || magnitude >= 1e9)) return rounded.toExponential();
  if (magnitude >= 1000) return rounded.toLocaleString("en");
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
const formatCount = (count) => count.toLocaleString("en");
const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
