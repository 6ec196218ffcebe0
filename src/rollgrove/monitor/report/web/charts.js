// The "Curves" section. For one run, related metrics share a chart. In a comparison, each metric gets its own chart.

// The default charts. `pattern` selects the metrics. `hideIfZero` hides a metric that is zero in every step.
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
    hideIfSingle: true, // a single part would repeat the reward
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
    title: "Failed rewards",
    pattern: /^(reward|eval)\/failed$/,
    note: "Samples that were left out because their reward failed.",
    hideIfZero: true,
  },
  { title: "pass@k and maj@k", pattern: /^eval\/(pass|maj)@\d+$/, note: "Measured on data.eval." },
  { title: "Turns", pattern: /^episode\/turns$/, note: "Assistant turns per episode." },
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
const CHART_HEIGHT = 190;
// A curve with fewer points than this gets a dot on each point.
const POINT_MARKER_LIMIT = 16;
// The distances between ticks that the step axis may use: 1, 2, 5, 10, 20, 50 and so on.
const STEP_TICK_DISTANCES = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((unit) => [unit, 2 * unit, 5 * unit]);
const AXIS_STYLE = {
  stroke: "#7d8590",
  font: "11px system-ui, sans-serif",
  ticks: { show: false },
  grid: { stroke: "#7d859026", width: 1 },
};

const metricNames = distinct(runs.flatMap((run) => Object.keys(run.curves)));
const maxStep = Math.max(1, ...runs.map((run) => run.step));

/** Return one curve of a chart. Its `errors` map a step to the standard error, for metrics that have one. */
function makeCurve(run, metric, label, colourIndex) {
  const [steps, values] = run.curves[metric];
  const [errorSteps, errorValues] = run.curves[`${metric}_stderr`] ?? [[], []];
  const errors = new Map(errorSteps.map((step, index) => [step, errorValues[index]]));
  return { label, colour: colourAt(colourIndex), steps, values, errors };
}

/** Return the metric's curve in each run that has it. */
function curvesAcrossRuns(metric) {
  return runs.flatMap((run, runIndex) => {
    if (!run.curves[metric]) return [];
    return [makeCurve(run, metric, isComparison ? run.label : metric, runIndex)];
  });
}

function drawErrorBars(plot, curves) {
  const context = plot.ctx;
  const capHalfWidth = 3 * devicePixelRatio;
  context.save();
  context.lineWidth = devicePixelRatio;
  curves.forEach(({ colour, steps, values, errors }, curveIndex) => {
    const isShown = plot.series[curveIndex + 1].show; // series 0 is the step axis
    context.strokeStyle = colour;
    context.beginPath();
    steps.forEach((step, index) => {
      if (!isShown || !errors.has(step) || step < plot.scales.x.min || step > plot.scales.x.max) return;
      const x = plot.valToPos(step, "x", true);
      const bottom = plot.valToPos(values[index] - errors.get(step), "y", true);
      const top = plot.valToPos(values[index] + errors.get(step), "y", true);
      context.moveTo(x, bottom);
      context.lineTo(x, top);
      for (const y of [bottom, top]) {
        context.moveTo(x - capHalfWidth, y);
        context.lineTo(x + capHalfWidth, y);
      }
    });
    context.stroke();
  });
  context.restore();
}

/** Return the range of the step axis. Every chart spans the whole run, until the user zooms into it. */
function stepRange(plot, low, high) {
  const [steps] = plot.data;
  const isZoomed = low > steps[0] || high < steps.at(-1);
  return isZoomed ? [low, high] : [0, maxStep];
}

/** Return the range of the value axis, with room for error bars. Without them, non-negative data stays above 0. */
function valueRange(low, high, largestError) {
  // The fallbacks are for a constant curve, and for one that is constantly 0.
  const padding = largestError + ((high - low) * 0.06 || Math.abs(high) * 0.1 || 1);
  const bottom = low >= 0 && !largestError ? Math.max(0, low - padding) : low - padding;
  return [bottom, high + padding];
}

function plotOptions(curves) {
  const largestError = Math.max(0, ...curves.flatMap(({ errors }) => [...errors.values()]));
  const series = curves.map(({ label, colour, steps, values }) => ({
    label,
    stroke: colour,
    width: 1.6,
    spanGaps: true,
    points: { show: steps.length < POINT_MARKER_LIMIT, size: 5, fill: colour },
    // The legend shows the value under the cursor, or the last value if the cursor is outside the chart.
    value: (_plot, value, _seriesIndex, cursorIndex) => formatNumber(cursorIndex == null ? values.at(-1) : value),
  }));
  return {
    width: 300,
    height: CHART_HEIGHT,
    padding: [8, 14, 0, 0],
    cursor: { y: false },
    scales: {
      x: { time: false, range: stepRange },
      y: { range: (_plot, low, high) => valueRange(low, high, largestError) },
    },
    axes: [
      { ...AXIS_STYLE, size: 26, incrs: STEP_TICK_DISTANCES },
      { ...AXIS_STYLE, size: 52, values: (_plot, ticks) => ticks.map((tick) => formatNumber(tick, 4)) },
    ],
    series: [{ label: "step" }, ...series],
    legend: { markers: { width: 0, fill: (_plot, seriesIndex) => curves[seriesIndex - 1]?.colour } },
    hooks: { draw: [(plot) => drawErrorBars(plot, curves)] },
  };
}

function chart(title, note, curves) {
  const container = el("div.plot");
  const data = uPlot.join(curves.map(({ steps, values }) => [steps, values]));
  const plot = new uPlot(plotOptions(curves), data, container);
  const fitToContainer = () => {
    if (container.clientWidth) plot.setSize({ width: container.clientWidth, height: CHART_HEIGHT });
  };
  new ResizeObserver(fitToContainer).observe(container);
  return el("figure", el("figcaption", el("b", title), el("span", note)), container);
}

/** Return the charts for one entry of CHARTS. There are none if no run has its metrics. */
function chartsFor({ title, pattern, note, hideIfZero, hideIfSingle }) {
  const isEverNonZero = (metric) => runs.some((run) => run.curves[metric]?.[1].some(Boolean));
  const matching = metricNames.filter((metric) => pattern.test(metric) && (!hideIfZero || isEverNonZero(metric)));
  if (matching.length === 0 || (hideIfSingle && matching.length === 1)) return [];

  const shown = matching.slice(0, MAX_METRICS_PER_CHART);
  if (shown.length < matching.length) {
    note += ` ${shown.length} of ${matching.length} metrics are shown. Add the others from the list below.`;
  }
  if (isComparison) {
    return shown.map((metric) => chart(shown.length > 1 ? metric : title, note, curvesAcrossRuns(metric)));
  }
  const curves = shown.map((metric, index) => makeCurve(runs[0], metric, metric, index));
  return [chart(title, note, curves)];
}

function curvesSection() {
  if (!metricNames.length) return section("curves", "Curves", el("p.quiet", "No step has finished yet."));
  const grid = el("div.charts", CHARTS.map(chartsFor));
  const choices = [...metricNames].sort().map((metric) => [metric, metric]);
  const picker = withProperties(el("select", selectOptions([["", "Add another metric…"], ...choices])), {
    ariaLabel: "Add another metric",
    onchange() {
      grid.append(chart(picker.value, "", curvesAcrossRuns(picker.value)));
      picker.value = "";
    },
  });
  const help = " Drag across a chart to zoom in, and double-click to zoom out.";
  return section("curves", "Curves", grid, el("p.quiet", picker, help));
}
