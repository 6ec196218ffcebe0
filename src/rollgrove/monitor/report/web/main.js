// The overview of each run, the smaller sections, and the assembly of the page.
// A function named `...Section` returns null if it has nothing to show.

// Runs that have the same name are labelled with their paths.
for (const run of runs) {
  const isNameShared = runs.some((other) => other !== run && other.name === run.name);
  run.label = isNameShared ? run.path : run.name;
}

function runStatus(run) {
  if (run.stopReason == null) return "In progress, or killed";
  if (run.stopReason === "interrupted") return "Interrupted";
  if (run.stopReason === "failed") return "Failed";
  if (run.stopReason === "callback") return "Stopped by a callback";
  return "Finished";
}

/** Return "first → last" for a metric, or only its last value if there is nothing to compare that with. */
function formatChange(run, metric) {
  const [steps, values] = run.curves[metric] ?? [[], []];
  if (!values.length) return formatNumber(null);
  const evaluationsDiffer = metric === "eval/reward" && run.evalIds.length > 1;
  if (values.length < 2 || evaluationsDiffer) return `${formatNumber(values.at(-1))} at step ${steps.at(-1)}`;
  return `${formatNumber(values[0])} → ${formatNumber(values.at(-1))}`;
}

const totalSeconds = (run) => sum(run.time.map(([, seconds]) => seconds));

// The headline figures of the overview.
const FIGURES = {
  Steps: (run) => `${formatNumber(run.step, 9)} of ${formatNumber(run.steps, 9)}`,
  "Training reward": (run) => formatChange(run, "reward/mean"),
  "Evaluation reward": (run) => formatChange(run, "eval/reward"),
  "Tokens generated": (run) => formatNumber(run.tokens),
  Time: (run) => formatDuration(totalSeconds(run)),
};

function overview() {
  if (isComparison) {
    const figuresOf = (run) => Object.values(FIGURES).map((format) => format(run));
    const rows = runs.map((run) => [runLabel(run), runStatus(run), ...figuresOf(run)]);
    return table(["Run", "Status", ...Object.keys(FIGURES)], rows);
  }
  const cards = Object.entries(FIGURES).map(([name, format]) => el("div", el("dt", name), el("dd", format(runs[0]))));
  return el("dl.figures", cards);
}

/** Return the nodes of one warning: its first line as text, and further lines, such as a traceback, preformatted. */
function warningMessage([step, , message]) {
  const [firstLine, ...otherLines] = (message ?? "").split("\n");
  return [el("p", el("b", `Step ${step}: `), firstLine), otherLines.length > 0 && el("pre", otherLines.join("\n"))];
}

/** Return a card with a run's first warning of one kind. The later ones are collapsed. */
function warningCard(run, kind) {
  const [first, ...later] = run.warnings.filter(([, warningKind]) => warningKind === kind);
  const summary = el("summary", `${pluralize(later.length, "more warning")} of this kind`);
  const collapsed = later.length > 0 && el("details", summary, later.map(warningMessage));
  return el("div.warning", isComparison && runLabel(run), warningMessage(first), collapsed);
}

function warningsSection() {
  const cards = runs.flatMap((run) => {
    const kinds = distinct(run.warnings.map(([, kind]) => kind));
    return kinds.map((kind) => warningCard(run, kind));
  });
  if (distinct(runs.flatMap((run) => run.evalIds)).length > 1) {
    const message = "These evaluations differ in their data, reward or sampling, so not all scores are comparable.";
    cards.push(el("div.warning", el("p", message)));
  }
  return cards.length ? section("warnings", "Warnings", cards) : null;
}

// These differ from the colours of the runs, so that the two are not confused.
const PHASE_COLOURS = ["#4f6b8f", "#9db8d9", "#c9a227", "#8a8f98"];

/** Return a stacked bar of the run's time in each phase, with a legend. */
function timeBar(run) {
  const total = totalSeconds(run);
  const phases = run.time
    .map(([label, seconds], index) => ({ label, seconds, colour: PHASE_COLOURS[index] }))
    .filter(({ seconds }) => seconds > 0);
  const segments = phases.map(({ seconds, colour }) =>
    withStyle(el("span"), { flexGrow: seconds / total, background: colour }),
  );
  const legend = phases.map(({ label, seconds, colour }) => {
    const percent = Math.round((100 * seconds) / total);
    return el("span", swatch(colour), `${label} ${formatDuration(seconds)} (${percent}%)`);
  });
  return el("div.time", isComparison && runLabel(run), el("div.bar", segments), el("p", legend));
}

function timeSection() {
  if (!metricNames.length) return null;
  const note =
    "Measured on the learner. Start-up, checkpoints, and sampling that overlapped with learning are not counted.";
  return section("time", "Time breakdown", runs.map(timeBar), el("p.quiet", note));
}

function differencesSection() {
  if (!isComparison) return null;
  const namingKeys = ["output", "log.name"]; // these always differ
  const keys = distinct(runs.flatMap((run) => Object.keys(run.settings))).filter((key) => !namingKeys.includes(key));
  const rows = keys
    .map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")])
    .filter(([, ...values]) => distinct(values).length > 1);
  const content = rows.length ? table(["Key", ...runs.map(runLabel)], rows) : el("p.quiet", "There are none.");
  return section("differences", "Config differences", content);
}

function planSection() {
  const plans = runs.map((run) => {
    const settings = Object.entries(run.settings).filter(([, value]) => value != null);
    const parts = [table(null, run.plan), el("details", el("summary", "All settings"), table(null, settings))];
    return isComparison ? el("details", el("summary", runLabel(run)), parts) : parts;
  });
  return section("plan", "Plan", plans);
}

function omittedSection() {
  const notes = runs.flatMap((run) => run.omitted.map((note) => el("li", isComparison && [runLabel(run), ": "], note)));
  return notes.length ? section("omitted", "What was left out", el("ul", notes)) : null;
}

const sections = [
  warningsSection(),
  differencesSection(),
  curvesSection(),
  timeSection(),
  samplesSection(),
  planSection(),
  omittedSection(),
].filter(Boolean);
const links = sections.map((node) => withProperties(el("a", node.firstChild.textContent), { href: `#${node.id}` }));
const heading = isComparison ? pluralize(runs.length, "run") : runs[0].name;
const subtitle = el("p.quiet", !isComparison && `${runStatus(runs[0])} · `, `report written ${written}`);

document.title = `${heading} · rollgrove`;
document.body.append(el("header.top", el("h1", heading), subtitle, el("nav", links)), el("main", overview(), sections));
