// Every node of the page is made here, and a string only ever becomes a text node.

const { written, runs } = JSON.parse(document.getElementById("content").textContent);
const several = runs.length > 1;
const COLOURS = ["#2f7ed8", "#e07b22", "#2a9d6f", "#c2529c", "#8268d4", "#b09a1a", "#d64545", "#3aa6b9"];
const colour = (index) => COLOURS[index % COLOURS.length];

/** `spec` is a tag with classes, as in "div.card". Children that are null or false are skipped. */
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const having = (node, properties) => Object.assign(node, properties);

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const patch = (background) => styled(el("span.swatch"), { background });
const swatch = (index) => patch(colour(index));
const runLabel = (run) => el("span.run", swatch(runs.indexOf(run)), run.label);
const section = (id, title, ...children) => having(el("section", el("h2", title), children), { id });
const options = (pairs) => pairs.map(([value, text]) => having(el("option", text), { value }));

function table(header, rows) {
  const body = rows.map(([first, ...rest]) => el("tr", el("th", first), rest.map((cell) => el("td", cell))));
  return el("div.scrolls", el("table", header && el("thead", el("tr", header.map((cell) => el("th", cell)))), el("tbody", body)));
}

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return String(Number(value.toPrecision(digits)).toExponential());
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds, seconds < 10 ? 2 : 3)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
