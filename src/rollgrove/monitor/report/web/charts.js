// The "Curves" section. For one run, related metrics share a chart. In a comparison, each metric gets its own chart.

// The default charts. `pattern` selects the metrics. `hideIfZero` hides a metric that is zero in every step, and
// `hideIfCopyOf` one that would get a chart of its own with exactly the values of another.
const CHARTS = [
  { title: "Reward", pattern: /^reward\/(mean|greedy)$/, note: "The mean over the samples of each step." },
  {
    title: "Evaluation",
    pattern: /^eval\/((set|source)\/.*\/)?reward$/,
    note: "The reward on data.eval. Error bars show one standard error.",
  },
  {
    title: "Reward parts",
    pattern: /^reward\/parts\//,
    note: "Each reward function's unweighted score, and the other fields that it returns.",
    hideIfSingle: true, // a run's only part would repeat its reward
    hideIfCopyOf: "reward/mean",
  },
  {
    title: "Reward variation",
    pattern: /^reward\/varies\//,
    note: "The fraction of groups in which each reward function's scores differ. At 0, it teaches nothing.",
  },
  {
    title: "TTRL votes",
    pattern: /^ttrl\/(majority_ratio|label_accuracy|abstained|vote_overturned)$/,
    note: "The majority ratio can rise while the accuracy falls.",
  },
  { title: "Length", pattern: /^length\/(mean|max)$/, note: "Tokens per completion." },
  {
    title: "Truncation and zero-variance groups",
    pattern: /^(length\/truncated|reward\/no_signal)$/,
    note: "Completions that reach the token limit, and groups whose rewards are all equal.",
  },
  {
    title: "Unfinished thinking",
    pattern: /^(eval\/)?length\/unfinished_thinking$/,
    note: "Completions that have no response, because they end before their thinking does.",
    hideIfZero: true,
  },
  {
    title: "Failed rewards",
    pattern: /^(reward|eval)\/failed$/,
    note: "Samples that were left out because their reward failed.",
    hideIfZero: true,
  },
  {
    title: "pass@k and maj@k",
    pattern: /^eval\/(pass|maj)@\d+$/,
    note: "Measured on data.eval.",
    hideIfCopyOf: "eval/reward",
  },
  {
    title: "Accuracy",
    pattern: /^eval\/((set|source)\/.*\/)?acc$/,
    note: "The mean of the reward field acc on data.eval.",
    hideIfCopyOf: "eval/pass@1",
  },
  { title: "Turns", pattern: /^episode\/turns$/, note: "Assistant turns per episode." },
  {
    title: "Tool errors and truncated observations",
    pattern: /^episode\/(tool_errors|truncated_observations)$/,
    note: "Counted over all episodes of a step.",
    hideIfZero: true,
  },
  { title: "Entropy", pattern: /^entropy$/, note: "A value near 0 means that a prompt's samples are all alike." },
  { title: "KL", pattern: /^kl$/, note: "The KL divergence from the initial model, per token." },
  { title: "Gradient norm", pattern: /^grad_norm$/, note: "Measured before clipping." },
  {
    title: "Log-prob gap",
    pattern: /^logprob_gap$/,
    note: "The mismatch between the sampler's and the learner's log-probs. It should be rounding error only.",
  },
  { title: "Staleness", pattern: /^staleness\//, note: "The age of the trained tokens, in steps.", hideIfZero: true },
  { title: "Step time", pattern: /^time\/step$/, note: "Seconds per step, without evaluation and checkpoints." },
];
const MAX_METRICS_PER_CHART = 8;
// Evaluations are few and have error bars, and a failure is an event. Neither is noise.
const NEVER_SMOOTHED = /^eval\/|\/(failed|timed_out)$/;
// These scores are computed differently in each version of the evaluation.
const DEPENDS_ON_VERSION = /^eval\/(.*\/)?(pass|maj)@\d+$/;

const metricNames = distinct(runs.flatMap((run) => Object.keys(run.curves)));
const chartedMetrics = new Set();

/** Return the steps after which a metric's values can't be compared with its later ones, each with the reason. */
function breaksOf(run, metric) {
  if (!metric.startsWith("eval/")) return [];
  return run.evalPeriods.slice(0, -1).flatMap(({ id, version, lastStep }, index) => {
    if (id !== run.evalPeriods[index + 1].id) return [{ lastStep, reason: "other data or settings" }];
    return DEPENDS_ON_VERSION.test(metric) ? [{ lastStep, reason: `version ${version}` }] : [];
  });
}

/**
 * Return the curves of a metric: one for each period in which its values are comparable, split again at a fork.
 * `errors` maps a step to the standard error, for metrics that have one. `best` is the step to mark, if there is one.
 */
function makeCurves(run, metric, label, styleIndex) {
  const [steps, values] = run.curves[metric];
  const [errorSteps, errorValues] = run.curves[`${metric}_stderr`] ?? [[], []];
  const errors = new Map(errorSteps.map((step, index) => [step, errorValues[index]]));
  const shared = { ...lineStyle(styleIndex), errors, isSmoothable: !NEVER_SMOOTHED.test(metric) };

  const curves = [];
  let start = 0;
  for (const { lastStep, reason } of [...breaksOf(run, metric), { lastStep: Infinity }]) {
    const end = steps.findLastIndex((step) => step <= lastStep) + 1;
    const points = { steps: steps.slice(start, end), values: values.slice(start, end) };
    curves.push(...splitAtFork(run, metric, { ...shared, ...points, label, remarks: reason ? [reason] : [] }));
    start = end;
  }
  if (run.best?.metric === metric && curves.length) curves.at(-1).best = run.best;
  return curves;
}

/** Return the metric's curve in each run that has it. */
function curvesAcrossRuns(metric) {
  return runs.flatMap((run, runIndex) => {
    if (!run.curves[metric]) return [];
    return makeCurves(run, metric, isComparison ? run.label : metric, runIndex);
  });
}

/** Return whether a metric has exactly the values of another in every run, as pass@1 often has those of the reward. */
function isCopyOf(metric, original) {
  return runs.every((run) => JSON.stringify(run.curves[metric]) === JSON.stringify(run.curves[original]));
}

/** Return the metrics that one entry of CHARTS shows. */
function metricsFor({ pattern, hideIfZero, hideIfSingle, hideIfCopyOf }) {
  const isEverNonZero = (metric) => runs.some((run) => run.curves[metric]?.[1].some(Boolean));
  const matching = metricNames.filter((metric) => pattern.test(metric) && (!hideIfZero || isEverNonZero(metric)));
  const hasSeveral = (run) => matching.filter((metric) => run.curves[metric]).length > 1;
  if (hideIfSingle && !runs.some(hasSeveral)) return [];

  // A copy is worth a line next to other metrics, but not a chart of its own.
  const getsOwnChart = isComparison || matching.length === 1;
  return matching.filter((metric) => !(hideIfCopyOf && getsOwnChart && isCopyOf(metric, hideIfCopyOf)));
}

/** Return the charts for one entry of CHARTS. There are none if no run has its metrics. */
function chartsFor(entry) {
  const matching = metricsFor(entry);
  const shown = matching.slice(0, MAX_METRICS_PER_CHART);
  if (!shown.length) return [];
  for (const metric of shown) chartedMetrics.add(metric);

  let note = entry.note;
  if (shown.length < matching.length) {
    note += ` ${shown.length} of ${matching.length} metrics are shown. Add the others from the list.`;
  }
  if (!isComparison) {
    return [chart(entry.title, note, shown.flatMap((metric, index) => makeCurves(runs[0], metric, metric, index)))];
  }
  if (shown.length === 1) return [chart(entry.title, `${shown[0]}: ${note}`, curvesAcrossRuns(shown[0]))];
  return shown.map((metric) => chart(metric, note, curvesAcrossRuns(metric)));
}

/** Return a chart for each metric that has selected a best step, and that has none yet. */
function bestMetricCharts() {
  const metrics = metricNames.filter((metric) => runs.some((run) => run.best?.metric === metric));
  return metrics.filter((metric) => !chartedMetrics.has(metric)).map(metricChart);
}

function metricChart(metric) {
  chartedMetrics.add(metric);
  return chart(metric, "", curvesAcrossRuns(metric));
}

function smoothingControl() {
  const slider = withProperties(el("input"), { type: "range", name: "smoothing", min: 0, max: 0.99, step: 0.01 });
  const readout = el("output");
  function showWeight() {
    slider.value = smoothingWeight();
    readout.textContent = smoothingWeight() || "off";
    for (const plot of plots) plot.redraw(false);
  }
  slider.oninput = () => {
    setView({ smoothing: Number(slider.value) || "" });
    showWeight();
  };
  slider.onchange = saveView;
  onViewLoaded(showWeight);
  return el("label", "Smoothing", slider, readout);
}

/** Return the list from which a chart is added to `grid`. It offers only the metrics that have no chart yet. */
function metricPicker(grid) {
  const picker = withProperties(el("select"), { name: "metric", ariaLabel: "Add another metric" });
  function addChosenCharts() {
    for (const metric of view.getAll("chart")) {
      if (metricNames.includes(metric) && !chartedMetrics.has(metric)) grid.append(metricChart(metric));
    }
    const choices = metricNames.filter((metric) => !chartedMetrics.has(metric)).sort();
    picker.replaceChildren(...selectOptions([["", "Add another metric…"], ...choices.map((name) => [name, name])]));
  }
  picker.onchange = () => {
    view.append("chart", picker.value);
    saveView();
    addChosenCharts();
  };
  onViewLoaded(addChosenCharts);
  return picker;
}

function curvesSection() {
  if (!metricNames.length) return section("curves", "Curves", el("p.quiet", "No step has finished."));
  const grid = el("div.charts", CHARTS.map(chartsFor), bestMetricCharts());
  const help = el("span.quiet", "Legends show unsmoothed values. Drag to zoom in, and double-click to zoom out.");
  const controls = el("div.controls", smoothingControl(), help);
  return section("curves", "Curves", controls, grid, el("p", metricPicker(grid)));
}
