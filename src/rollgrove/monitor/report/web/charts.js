// The curves. One run's related metrics share a chart; several runs get a chart for each metric.

const CHARTS = [
  ["Reward", /^reward\/(mean|greedy)$/, "The mean of each step's samples."],
  ["Evaluation", /^eval\/((set|source)\/.*\/)?reward$/, "The reward on data.eval, with bars of one standard error."],
  ["Reward parts", /^reward\/parts\//, "Each function's score before weighting, and its fields."],
  ["TTRL votes", /^ttrl\/(majority_ratio|label_accuracy|abstained|vote_overturned)$/, "Agreement can rise while accuracy falls."],
  ["Length", /^length\/(mean|max)$/, "Tokens in a reply."],
  ["Cut off, or all alike", /^(length\/truncated|reward\/no_signal)$/, "Replies at the limit; groups with equal rewards."],
  ["Failed rewards", /^(reward|eval)\/failed$/, "Samples that were left out.", "unless zero"],
  ["Pass and majority rates", /^eval\/(pass|maj)@\d+$/, "On data.eval."],
  ["Turns", /^episode\/turns$/, "The model's replies in an episode."],
  ["Entropy", /^entropy$/, "Near 0, the samples of a prompt are all alike."],
  ["KL", /^kl$/, "From the starting model, for a token."],
  ["Gradient norm", /^grad_norm$/, "Before clipping."],
  ["Log-prob gap", /^logprob_gap$/, "Sampler against learner. It should be rounding alone."],
  ["Staleness", /^staleness\//, "The age of trained tokens, in steps.", "unless zero"],
  ["Seconds a step", /^time\/step$/, "Without evaluation and checkpoints."],
];
const MOST_LINES = 8;
const metrics = distinct(runs.flatMap((run) => Object.keys(run.curves)));
const lastStep = Math.max(1, ...runs.map((run) => run.step));

function line(run, metric, label, index) {
  const [steps, values] = run.curves[metric];
  const [errorSteps, errors] = run.curves[`${metric}_stderr`] ?? [[], []];
  return { label, colour: colour(index), steps, values, errors: new Map(errorSteps.map((step, at) => [step, errors[at]])) };
}

const acrossRuns = (metric) =>
  runs.flatMap((run, index) => (run.curves[metric] ? [line(run, metric, several ? run.label : metric, index)] : []));

function drawErrorBars(plot, lines) {
  const pen = plot.ctx, cap = 3 * devicePixelRatio;
  pen.save();
  pen.lineWidth = devicePixelRatio;
  lines.forEach(({ colour, steps, values, errors }, index) => {
    pen.strokeStyle = colour;
    pen.beginPath();
    steps.forEach((step, at) => {
      if (!errors.has(step) || !plot.series[index + 1].show || step < plot.scales.x.min || step > plot.scales.x.max) return;
      const x = plot.valToPos(step, "x", true);
      const ends = [-1, 1].map((sign) => plot.valToPos(values[at] + sign * errors.get(step), "y", true));
      pen.moveTo(x, ends[0]);
      pen.lineTo(x, ends[1]);
      for (const y of ends) {
        pen.moveTo(x - cap, y);
        pen.lineTo(x + cap, y);
      }
    });
    pen.stroke();
  });
  pen.restore();
}

function chart(title, note, lines) {
  const holder = el("div.plot"), margin = Math.max(0, ...lines.flatMap(({ errors }) => [...errors.values()]));
  const axis = { stroke: "#7d8590", font: "11px system-ui, sans-serif", ticks: { show: false }, grid: { stroke: "#7d859026", width: 1 } };
  // All charts span the whole run, until one is zoomed.
  const horizontalRange = ({ data: [steps] }, low, high) => (low > steps[0] || high < steps.at(-1) ? [low, high] : [0, lastStep]);
  const verticalRange = (_, low, high) => {
    const pad = margin + ((high - low) * 0.06 || Math.abs(high) * 0.1 || 1);
    return [low >= 0 && !margin ? Math.max(0, low - pad) : low - pad, high + pad];
  };
  const settings = {
    width: 300,
    height: 190,
    padding: [8, 14, 0, 0],
    cursor: { y: false },
    scales: { x: { time: false, range: horizontalRange }, y: { range: verticalRange } },
    axes: [
      { ...axis, size: 26, incrs: [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((unit) => [unit, 2 * unit, 5 * unit]) },
      { ...axis, size: 52, values: (_, ticks) => ticks.map((tick) => number(tick, 4)) },
    ],
    series: [
      { label: "step" },
      ...lines.map(({ label, colour, steps, values }) => ({
        label,
        stroke: colour,
        width: 1.6,
        spanGaps: true,
        points: { show: steps.length < 16, size: 5, fill: colour },
        value: (_, value, __, at) => number(at == null ? values.at(-1) : value),
      })),
    ],
    legend: { markers: { width: 0, fill: (_, index) => lines[index - 1]?.colour } },
    hooks: { draw: [(plot) => drawErrorBars(plot, lines)] },
  };
  const plot = new uPlot(settings, uPlot.join(lines.map(({ steps, values }) => [steps, values])), holder);
  new ResizeObserver(() => holder.clientWidth && plot.setSize({ width: holder.clientWidth, height: 190 })).observe(holder);
  return el("figure", el("figcaption", el("b", title), el("span", note)), holder);
}

function chartsOf([title, pattern, note, unlessZero]) {
  const moves = (metric) => runs.some((run) => run.curves[metric]?.[1].some(Boolean));
  const all = metrics.filter((metric) => pattern.test(metric) && (!unlessZero || moves(metric))), found = all.slice(0, MOST_LINES);
  if (title === "Reward parts" && all.length === 1) return []; // it would repeat the reward
  if (all.length > found.length) note += ` These are ${found.length} of ${all.length}; the list below has all.`;
  if (several) return found.map((metric) => chart(found.length > 1 ? metric : title, note, acrossRuns(metric)));
  return found.length ? chart(title, note, found.map((metric, index) => line(runs[0], metric, metric, index))) : [];
}

function curvesSection() {
  if (!metrics.length) return section("curves", "Curves", el("p.quiet", "No step has ended yet."));
  const grid = el("div.charts", CHARTS.map(chartsOf)), others = [...metrics].sort().map((metric) => [metric, metric]);
  const picker = having(el("select", options([["", "Add another metric…"], ...others])), {
    ariaLabel: "Add another metric",
    onchange() {
      grid.append(chart(picker.value, "", acrossRuns(picker.value)));
      picker.value = "";
    },
  });
  return section("curves", "Curves", grid, el("p.quiet", picker, " Drag across a chart to zoom, and double-click to go back."));
}
