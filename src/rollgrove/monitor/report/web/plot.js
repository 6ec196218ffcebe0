// Drawing one chart with uPlot: its lines, their smoothed versions and their error bars.
// `makeCurves` in charts.js defines the fields of a curve.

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
    smooth(curve.values, smoothingWeight()).forEach((value, index) => {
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
  const { label, colour, steps, values } = curve;
  const faintColour = `color-mix(in srgb, ${colour} ${UNSMOOTHED_OPACITY}, transparent)`;
  const stroke = () => (isSmoothed(curve) ? faintColour : colour);
  return {
    label,
    stroke,
    dash: canvasDash(curve),
    width: LINE_WIDTH,
    spanGaps: true,
    points: { show: steps.length < POINT_MARKER_LIMIT, size: 5, fill: stroke },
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
    hooks: { draw: [(plot) => drawSmoothedLines(plot, curves), (plot) => drawErrorBars(plot, curves)] },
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
  return el("figure", el("figcaption", el("b", title), el("span", note)), container);
}
