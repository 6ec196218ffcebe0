// The smaller sections, and the assembly of the page.
// A function named `...Section` returns null if it has nothing to show.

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

/** Return a message for each reason why the evaluations in the report can't all be compared with each other. */
function comparabilityWarnings() {
  const messages = [];
  const periods = runs.flatMap((run) => run.evalPeriods);
  if (distinct(periods.map(({ id }) => id)).length > 1) {
    messages.push("These evaluations differ in their data, reward or sampling, so not all scores are comparable.");
  }
  const hasOldPassAtK = ({ curves, evalPeriods }) =>
    evalPeriods.some(({ version, lastStep }) => version === 1 && curves["eval/pass@1"]?.[0][0] <= lastStep);
  if (runs.some(hasOldPassAtK) && periods.some(({ version }) => version > 1)) {
    messages.push(
      "Some pass@k scores are of version 1, from an older rollgrove. Without a built-in grader, it took a reward of " +
        "1 for a correct answer even if that was paid for the format. They may not be comparable with the newer ones.",
    );
  }
  return messages;
}

function warningsSection() {
  const cards = runs.flatMap((run) => {
    const kinds = distinct(run.warnings.map(([, kind]) => kind));
    return kinds.map((kind) => warningCard(run, kind));
  });
  cards.push(...comparabilityWarnings().map((message) => el("div.warning", el("p", message))));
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
  if (omittedEvaluationsNote) notes.push(el("li", omittedEvaluationsNote));
  return notes.length ? section("omitted", "What was left out", el("ul", notes)) : null;
}

/** Return a link to a section. It scrolls by script, because the URL's fragment holds the view. */
function sectionLink(node) {
  const onclick = (event) => {
    event.preventDefault();
    node.tabIndex = -1;
    node.focus({ preventScroll: true });
    node.scrollIntoView();
  };
  return withProperties(el("a", node.firstChild.textContent), { href: `#${node.id}`, onclick });
}

const sections = [
  warningsSection(),
  differencesSection(),
  curvesSection(),
  changesSection(),
  timeSection(),
  samplesSection(),
  planSection(),
  omittedSection(),
].filter(Boolean);
const heading = isComparison ? pluralize(runs.length, "run") : runs[0].name;
const subtitle = el("p.quiet", !isComparison && `${statusText(runs[0])} · `, `report written ${written}`);

document.title = `${heading} · rollgrove`;
document.body.append(
  el("header.top", el("h1", heading), subtitle, el("nav", sections.map(sectionLink))),
  el("main", runs.map(outcomeCard), runs.map(parentNote), overview(), taskOverview(), sections),
);
loadView();
