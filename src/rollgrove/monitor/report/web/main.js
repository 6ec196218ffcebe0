// The page: how each run went, and then the sections.

for (const run of runs) run.label = runs.some((other) => other !== run && other.name === run.name) ? run.path : run.name;

function status(run) {
  const endings = { interrupted: "Interrupted", failed: "Failed", callback: "Stopped by a callback" };
  return run.ending == null ? "In progress, or killed" : Object.hasOwn(endings, run.ending) ? endings[run.ending] : "Finished";
}

function change(run, metric) {
  const [steps, values] = run.curves[metric] ?? [[], []];
  if (!values.length) return number(null);
  if (values.length < 2 || (metric === "eval/reward" && run.tests.length > 1)) return `${number(values.at(-1))} at step ${steps.at(-1)}`;
  return `${number(values[0])} → ${number(values.at(-1))}`;
}

const FIGURES = {
  Steps: (run) => `${number(run.step, 9)} of ${number(run.steps, 9)}`,
  "Training reward": (run) => change(run, "reward/mean"),
  "Evaluation reward": (run) => change(run, "eval/reward"),
  "Tokens generated": (run) => number(run.tokens),
  Time: (run) => duration(sum(run.time.map(([, seconds]) => seconds))),
};

function overview() {
  const figures = (run) => Object.values(FIGURES).map((figure) => figure(run));
  if (several) return table(["Run", "Status", ...Object.keys(FIGURES)], runs.map((run) => [runLabel(run), status(run), ...figures(run)]));
  return el("dl.figures", Object.entries(FIGURES).map(([name, figure]) => el("div", el("dt", name), el("dd", figure(runs[0])))));
}

function warningsSection() {
  const items = runs.flatMap((run) =>
    distinct(run.warnings.map(([, kind]) => kind)).map((kind) => {
      const [first, ...later] = run.warnings.filter((warning) => warning[1] === kind);
      const said = ([step, , message]) => {
        const [sentence, ...quoted] = (message ?? "").split("\n");
        return [el("p", el("b", `Step ${step}: `), sentence), quoted.length > 0 && el("pre", quoted.join("\n"))];
      };
      const again = later.length > 0 && el("details", el("summary", `${counted(later.length, "more warning")} of this kind`), later.map(said));
      return el("div.warning", several && runLabel(run), said(first), again);
    }),
  );
  if (distinct(runs.flatMap((run) => run.tests)).length > 1)
    items.push(el("div.warning", el("p", "These evaluations differ in their data, reward or sampling, so not all their scores can be compared.")));
  return items.length > 0 && section("warnings", "Warnings", items);
}

// Apart from those of the runs.
const PHASE_COLOURS = ["#4f6b8f", "#9db8d9", "#c9a227", "#8a8f98"];

function timeSection() {
  const bars = runs.map((run) => {
    const total = sum(run.time.map(([, seconds]) => seconds));
    const phases = run.time.map(([label, seconds], index) => ({ label, seconds, index })).filter(({ seconds }) => seconds > 0);
    return el(
      "div.time",
      several && runLabel(run),
      el("div.bar", phases.map(({ seconds, index }) => styled(el("span"), { flexGrow: seconds / total, background: PHASE_COLOURS[index] }))),
      el("p", phases.map(({ label, seconds, index }) => el("span", patch(PHASE_COLOURS[index]), `${label} ${duration(seconds)} (${Math.round((100 * seconds) / total)}%)`))),
    );
  });
  const note = "As the learner saw it: sampling that ran beside learning, start-up and checkpoints are not counted.";
  return metrics.length > 0 && section("time", "Where the time went", bars, el("p.quiet", note));
}

function differencesSection() {
  const keys = distinct(runs.flatMap((run) => Object.keys(run.settings))).filter((key) => !["output", "log.name"].includes(key));
  const rows = keys.map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")]).filter(([, ...values]) => distinct(values).length > 1);
  return section("differences", "Config differences", rows.length ? table(["Key", ...runs.map(runLabel)], rows) : el("p.quiet", "There are none."));
}

function planSection() {
  const plans = runs.map((run) => {
    const settings = Object.entries(run.settings).filter(([, value]) => value != null);
    const parts = [table(null, run.plan), el("details", el("summary", "All settings"), table(null, settings))];
    return several ? el("details", el("summary", runLabel(run)), parts) : parts;
  });
  return section("plan", "Plan", plans);
}

function thinnedSection() {
  const notes = runs.flatMap((run) => run.thinned.map((note) => el("li", several && [runLabel(run), ": "], note)));
  return notes.length > 0 && section("thinned", "What was thinned", el("ul", notes));
}

const sections = [warningsSection(), several && differencesSection(), curvesSection(), timeSection(), samplesSection(), planSection(), thinnedSection()].filter(Boolean);
const heading = several ? counted(runs.length, "run") : runs[0].name;
document.title = `${heading} · rollgrove`;
document.body.append(
  el(
    "header.top",
    el("h1", heading),
    el("p.quiet", !several && `${status(runs[0])} · `, `report of ${written}`),
    el("nav", sections.map((each) => having(el("a", each.firstChild.textContent), { href: `#${each.id}` }))),
  ),
  el("main", overview(), sections),
);
