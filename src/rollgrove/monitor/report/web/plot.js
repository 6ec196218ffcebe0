// Drawing one chart with uPlot: its lines, their smoothed versions, their error bars and the marks of best steps.
// `makeCurves` in charts.js and `splitAtFork` in branches.js define the fields of a curve.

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

const LINE_WIDTH = 1.6;
const UNSMOOTHED_OPACITY = "22%";
const BEST_MARK_RADIUS = 6;

const maxStep = Math.max(1, ...runs.map((run) => run.step));
const plots = [];

/** Return the exponential moving average of the values, corrected so that it does not start at 0. */
function smooth(values, weight) {
  let weightedSum = 0;
  let totalWeight = 0;
  return values.map((value) => {
    weightedSum = weight * weightedSum + value;
    totalWeight = weight * totalWeight + 1;
    return weightedSum / totalWeight;
  });
}

const smoothingWeight = () => Math.min(0.99, Math.max(0, Number(view.get("smoothing")) || 0));
const isSmoothed = (curve) => curve.isSmoothable && curve.steps.length > 1 && smoothingWeight() > 0;
const canvasDash = (curve) => curve.dash.map((length) => length * devicePixelRatio);

/** Draw the smoothed lines. uPlot draws the measured ones, so that its axes and its legend show measured values. */
function drawSmoothedLines(plot, curves) {
  const context = plot.ctx;
  context.save();
  context.beginPath();
  context.rect(plot.bbox.left, plot.bbox.top, plot.bbox.width, plot.bbox.height);
  context.clip();
  context.lineWidth = LINE_WIDTH * devicePixelRatio;
  curves.forEach((curve, curveIndex) => {
    if (!isSmoothed(curve) || !plot.series[curveIndex + 1].show) return;
    context.strokeStyle = curve.colour;
    context.setLineDash(canvasDash(curve));
    context.beginPath();
    const smoothed = smooth([...curve.earlierValues, ...curve.values], smoothingWeight());
    smoothed.slice(curve.earlierValues.length).forEach((value, index) => {
      context.lineTo(plot.valToPos(curve.steps[index], "x", true), plot.valToPos(value, "y", true));
    });
    context.stroke();
  });
  context.restore();
}

function drawErrorBars(plot, curves) {
  const context = plot.ctx;
  const capHalfWidth = 3 * devicePixelRatio;
  context.save();
  context.lineWidth = devicePixelRatio;
  context.setLineDash([]);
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

/** Draw a ring around each best step. */
function drawBestMarks(plot, curves) {
  const context = plot.ctx;
  context.save();
  context.lineWidth = LINE_WIDTH * devicePixelRatio;
  context.setLineDash([]);
  curves.forEach(({ colour, best }, curveIndex) => {
    if (!best || !plot.series[curveIndex + 1].show) return;
    if (best.step < plot.scales.x.min || best.step > plot.scales.x.max) return;
    const x = plot.valToPos(best.step, "x", true);
    const y = plot.valToPos(best.value, "y", true);
    context.strokeStyle = colour;
    context.beginPath();
    context.arc(x, y, BEST_MARK_RADIUS * devicePixelRatio, 0, 2 * Math.PI);
    context.stroke();
  });
  context.restore();
}

/** Return the line under a chart that explains its rings, or null if it has none. */
function bestMarksNote(curves) {
  const marked = curves.filter(({ best }) => best);
  if (!marked.length) return null;
  const ring = (colour) => withStyle(el("span.swatch.ring"), { borderColor: colour });
  const entries = marked.map(({ colour, best }) => [ring(colour), `Best: step ${best.step}. `]);
  return el("p.best-marks", entries, `${selectionCaveat(marked[0].best)}.`);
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

function seriesOptions(curve) {
  const { label, remarks, colour, steps, values, startsOnOtherLine } = curve;
  const stroke = () => (isSmoothed(curve) ? withOpacity(colour, UNSMOOTHED_OPACITY) : colour);
  // The point at which a branch leaves another line belongs to that line.
  const ownPoints = (plot) => steps.slice(startsOnOtherLine ? 1 : 0).map((step) => plot.data[0].indexOf(step));
  const hasDots = curve.earlierValues.length + steps.length < POINT_MARKER_LIMIT || steps.length === 1;
  return {
    label: remarks.length ? `${label} (${remarks.join(", ")})` : label,
    stroke,
    dash: canvasDash(curve),
    width: LINE_WIDTH,
    spanGaps: true,
    points: { show: hasDots, filter: hasDots ? ownPoints : null, size: 5, fill: stroke },
    // The legend shows the value under the cursor, or the last value if the cursor is outside the chart.
    value(_plot, value, _seriesIndex, cursorIndex) {
      return cursorIndex == null ? `${formatNumber(values.at(-1))} at step ${steps.at(-1)}` : formatNumber(value);
    },
  };
}

function plotOptions(curves) {
  const largestError = Math.max(0, ...curves.flatMap(({ errors }) => [...errors.values()]));
  const markerFill = (_plot, seriesIndex) => seriesIndex > 0 && lineBackground(curves[seriesIndex - 1]);
  return {
    width: 300,
    height: CHART_HEIGHT,
    padding: [8, 18, 0, 0],
    cursor: { y: false, points: { fill: (_plot, seriesIndex) => curves[seriesIndex - 1].colour } },
    scales: {
      x: { time: false, range: stepRange },
      y: { range: (_plot, low, high) => valueRange(low, high, largestError) },
    },
    axes: [
      { ...AXIS_STYLE, size: 26, incrs: STEP_TICK_DISTANCES },
      { ...AXIS_STYLE, size: 58, values: (_plot, ticks) => ticks.map((tick) => formatNumber(tick, 4)) },
    ],
    series: [{ label: "step" }, ...curves.map(seriesOptions)],
    legend: { markers: { width: 0, fill: markerFill } },
    hooks: { draw: [drawSmoothedLines, drawErrorBars, drawBestMarks].map((draw) => (plot) => draw(plot, curves)) },
  };
}

function chart(title, note, curves) {
  const container = el("div.plot");
  const data = uPlot.join(curves.map(({ steps, values }) => [steps, values]));
  const plot = new uPlot(plotOptions(curves), data, container);
  plots.push(plot);
  const fitToContainer = () => {
    if (container.clientWidth) plot.setSize({ width: container.clientWidth, height: CHART_HEIGHT });
  };
  new ResizeObserver(fitToContainer).observe(container);
  return el("figure", el("figcaption", el("b", title), el("span", note)), container, bestMarksNote(curves));
}
