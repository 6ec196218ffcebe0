// The "Curves" section. For one run, related metrics share a chart. In a comparison, each metric gets its own chart.

const CURRICULUM_BIAS = runs.some((run) => run.hasCurriculum)
  ? " It is biased under a curriculum, which draws the harder prompts: judge the run by its evaluations."
  : "";
const LENGTH_NOTE = isOnlySft ? "Trained tokens per row." : "Tokens per completion.";
const KL_REFERENCE = runs.some((run) => run.settings["algorithm.kl_reference"]) ? "reference" : "initial";

// The charts of a mix, each with one `metric` and a line for each task. A comparison has only those with `isMain`, as a
// chart for each task. The options that hide a chart are those of CHARTS.
const TASK_CHARTS = [
  { title: "Held-out loss", metric: "eval/loss", note: "The cross-entropy on the task's data.eval.", isMain: true },
  {
    title: "Reward",
    metric: "reward/mean",
    note: `The mean over the task's samples, in the steps that drew it.${CURRICULUM_BIAS}`,
    isMain: true,
  },
  { title: "Evaluation", metric: "eval/reward", note: "Error bars show one standard error.", isMain: true },
  { title: "pass@1", metric: "eval/pass@1", note: "By each task's own rewards.", hideIfCopyOf: "eval/reward" },
  { title: "Zero-variance groups", metric: "reward/no_signal", note: "At 1, the task's rewards teach nothing." },
  { title: "Length", metric: "length/mean", note: LENGTH_NOTE },
  { title: "Truncation", metric: "length/truncated", note: "Completions that reach the limit.", hideIfZero: true },
  { title: "Failed rewards", metric: "reward/failed", note: "Samples that were left out.", hideIfZero: true },
  { title: "Prompts in range", metric: "curriculum/in_range", note: "The curriculum draws these in every pass." },
  { title: "Solved prompts", metric: "curriculum/solved", note: "These are seldom drawn.", hideIfZero: true },
  { title: "Too hard prompts", metric: "curriculum/too_hard", note: "These are seldom drawn.", hideIfZero: true },
  { title: "Pass rate of the pool", metric: "curriculum/pass_rate", note: "The mean over the prompts seen so far." },
];

// The default charts. `pattern` selects the metrics. `hideIfZero` hides a metric that is zero in every step, and
// `hideIfCopyOf` one that would get a chart of its own with exactly the values of another. `onlyFor` selects the runs.
const CHARTS = [
  {
    title: "Training loss",
    pattern: /^loss$/,
    note: "The mean cross-entropy of the assistant's tokens.",
    onlyFor: (run) => run.isSft,
  },
  { title: "Held-out loss", pattern: /^eval\/(set\/.*\/)?loss$/, note: "The cross-entropy on data.eval." },
  {
    title: "KL from the teacher",
    pattern: /^teacher\/kl$/,
    note: "The student's log-prob minus the teacher's, per sampled token. It falls as the student learns.",
  },
  {
    title: "Reward",
    pattern: /^reward\/(mean|greedy)$/,
    note: `The mean over the samples of each step.${CURRICULUM_BIAS}`,
  },
  {
    title: "Evaluation",
    pattern: /^eval\/((set|source)\/.*\/)?reward$/,
    note: "The reward on data.eval. Error bars show one standard error.",
  },
  {
    title: "Prompt pool",
    pattern: /^curriculum\/(unseen|too_hard|in_range|solved)$/,
    note: "The number of prompts by their pass rate. The solved and the too hard are seldom drawn.",
    hideIfZero: true,
  },
  {
    title: "Pass rate of the pool",
    pattern: /^curriculum\/pass_rate$/,
    note: "The mean over all prompts seen so far, drawn or not. It lags, since some rates are old.",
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
  { title: "Length", pattern: /^length\/(mean|max)$/, note: LENGTH_NOTE },
  {
    title: someRunTrainsOnRewards ? "Truncation and zero-variance groups" : "Truncation",
    pattern: /^(length\/truncated|reward\/no_signal)$/,
    note: someRunTrainsOnRewards
      ? "Completions that reach the token limit, and groups whose rewards are all equal."
      : "Completions that reach the token limit.",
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
    title: "Forks",
    pattern: /^episode\/forks$/,
    note: "How often an agent rewrites its history or starts another conversation, per episode.",
    hideIfZero: true,
  },
  {
    title: "Penalized episodes",
    pattern: /^episode\/penalized$/,
    note: "The episodes of a step in which the agent raised one of episode.exception_rewards.",
    hideIfZero: true,
  },
  {
    title: "Tool errors and truncated observations",
    pattern: /^episode\/(tool_errors|truncated_observations)$/,
    note: "Counted over all episodes of a step.",
    hideIfZero: true,
  },
  { title: "Entropy", pattern: /^entropy$/, note: "A value near 0 means that a prompt's samples are all alike." },
  { title: "KL", pattern: /^kl$/, note: `The KL divergence from the ${KL_REFERENCE} model, per token.` },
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
// Evaluations are few and have error bars, a failure is an event, and the pool is counted. None of them is noise.
const NEVER_SMOOTHED = /^eval\/|^curriculum\/(unseen|too_hard|in_range|solved)$|\/(failed|timed_out)$/;
// These scores are computed differently in each version of the evaluation.
const DEPENDS_ON_VERSION = /^eval\/(.*\/)?(pass|maj)@\d+$/;

const metricNames = distinct(runs.flatMap((run) => Object.keys(run.curves)));
const chartedMetrics = new Set();

const anyRun = () => true;
const isEverNonZero = (metric) => runs.some((run) => run.curves[metric]?.[1].some(Boolean));

/** Return the steps after which a metric's values can't be compared with its later ones, each with the reason. */
function breaksOf(run, metric) {
  if (!isEvalMetric(metric)) return [];
  return run.evalPeriods.slice(0, -1).flatMap(({ id, version, lastStep }, index) => {
    if (id !== run.evalPeriods[index + 1].id) return [{ lastStep, reason: "other data or settings" }];
    return DEPENDS_ON_VERSION.test(withoutTask(metric)) ? [{ lastStep, reason: `version ${version}` }] : [];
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
  const shared = { ...lineStyle(styleIndex), errors, isSmoothable: !NEVER_SMOOTHED.test(withoutTask(metric)) };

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
function curvesAcrossRuns(metric, isWanted = anyRun) {
  return runs.flatMap((run, runIndex) => {
    if (!run.curves[metric] || !isWanted(run)) return [];
    return makeCurves(run, metric, isComparison ? run.label : metric, runIndex);
  });
}

/** Return whether a metric has exactly the values of another in every run, as pass@1 often has those of the reward. */
function isCopyOf(metric, original) {
  return runs.every((run) => JSON.stringify(run.curves[metric]) === JSON.stringify(run.curves[original]));
}

/** Return the metrics that one entry of CHARTS shows. */
function metricsFor({ pattern, hideIfZero, hideIfSingle, hideIfCopyOf, onlyFor = anyRun }) {
  const known = distinct(runs.filter(onlyFor).flatMap((run) => Object.keys(run.curves)));
  const matching = known.filter((metric) => pattern.test(metric) && (!hideIfZero || isEverNonZero(metric)));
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
  const curvesOf = (metric) => curvesAcrossRuns(metric, entry.onlyFor);
  if (shown.length === 1) return [chart(entry.title, `${shown[0]}: ${note}`, curvesOf(shown[0]))];
  return shown.map((metric) => chart(metric, note, curvesOf(metric)));
}

const tasksWith = (metric) => taskNames.filter((task) => metricNames.includes(taskMetric(task, metric)));

/** Return one chart with a line for each task that has the metric. In a comparison, each task gets its own chart. */
function taskCharts({ title, metric, note }) {
  const tasks = tasksWith(metric);
  chartedMetrics.add(ALL_TASKS_PREFIX + metric);
  for (const task of tasks) chartedMetrics.add(taskMetric(task, metric));
  if (isComparison) {
    return tasks.map((task) => chart(`${title}: ${task}`, note, curvesAcrossRuns(taskMetric(task, metric))));
  }
  const curves = tasks.flatMap((task) => makeCurves(runs[0], taskMetric(task, metric), task, taskNames.indexOf(task)));
  return [chart(`${title} by task`, note, curves)];
}

/** Return whether an entry of TASK_CHARTS has something to show for at least one task. */
function isWorthShowing({ metric, isMain, hideIfZero, hideIfCopyOf }) {
  if (isComparison && !isMain) return false;
  return tasksWith(metric).some((task) => {
    const name = taskMetric(task, metric);
    return !(hideIfZero && !isEverNonZero(name)) && !(hideIfCopyOf && isCopyOf(name, taskMetric(task, hideIfCopyOf)));
  });
}

/** Return the main charts of the tasks first, so that the mean of all tasks can't hide one of them. */
function defaultCharts() {
  const entries = TASK_CHARTS.filter(isWorthShowing);
  const main = entries.filter(({ isMain }) => isMain);
  const others = entries.filter(({ isMain }) => !isMain);
  return [main.map(taskCharts), CHARTS.map(chartsFor), others.map(taskCharts), bestMetricCharts()];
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
  const offered = distinct(metricNames.map((metric) => metric.replace(TASK_PREFIX, ALL_TASKS_PREFIX)));
  function chartsOfChoice(choice) {
    if (!choice.startsWith(ALL_TASKS_PREFIX)) return [metricChart(choice)];
    return taskCharts({ title: withoutTask(choice), metric: withoutTask(choice), note: "" });
  }
  function addChosenCharts() {
    for (const choice of view.getAll("chart")) {
      if (offered.includes(choice) && !chartedMetrics.has(choice)) grid.append(...chartsOfChoice(choice));
    }
    const choices = offered.filter((metric) => !chartedMetrics.has(metric)).sort();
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
  const grid = el("div.charts", defaultCharts());
  const help = el("span.quiet", "Legends show unsmoothed values. Drag to zoom in, and double-click to zoom out.");
  const controls = el("div.controls", smoothingControl(), help);
  return section("curves", "Curves", controls, grid, el("p", metricPicker(grid)));
}
