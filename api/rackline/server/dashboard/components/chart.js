import { formatCount, formatLoss, formatSeconds, pluralize } from "../format.js";
import { useEventListener } from "../hooks.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";
import { html, useEffect, useRef, useState } from "../view.js";
import { Card, EmptyState, Placeholder } from "./common.js";
import { THEME_CHANGED_EVENT } from "./theme.js";

const MAX_LISTED_RECOVERIES = 3;
const STEP_INCREMENTS = [...Array(12).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

/** Resolves a CSS variable through `element`, because a canvas cannot read one. */
function resolveColor(element, variable, alpha = 1) {
  element.style.outlineColor = `rgb(from var(${variable}) r g b / ${alpha})`;
  return getComputedStyle(element).outlineColor;
}

const isResize = ({ workers, previousWorkers }) => workers !== previousWorkers;
const getMarkColor = (recovery) => (isResize(recovery) ? "--warn" : "--bad");

/** Draws a dashed vertical line at the step from which each recovery continued. */
function drawRecoveryMarks(plot, element, recoveries) {
  const { ctx: context, bbox: area } = plot;
  context.save();
  context.lineWidth = uPlot.pxRatio;
  context.setLineDash([4 * uPlot.pxRatio, 3 * uPlot.pxRatio]);
  for (const recovery of recoveries) {
    // A restart from step 0 precedes the first sample.
    const step = Math.min(Math.max(recovery.step, plot.scales.x.min), plot.scales.x.max);
    const x = Math.round(plot.valToPos(step, "x", true));
    context.strokeStyle = resolveColor(element, getMarkColor(recovery));
    context.beginPath();
    context.moveTo(x, area.top);
    context.lineTo(x, area.top + area.height);
    context.stroke();
  }
  context.restore();
}

function describeRecovery(recovery) {
  const { cause, lostSteps, seconds, workers, previousWorkers } = recovery;
  return [
    cause || "Restarted",
    isResize(recovery) && `${formatCount(previousWorkers)} to ${pluralize(workers, "worker")}`,
    `${pluralize(lostSteps, "step")} lost`,
    seconds > 0 && `${formatSeconds(seconds)} to recover`,
  ].filter(Boolean).join(", ");
}

const RecoveryLegend = ({ recoveries }) => html`
  <ul class="chart-legend small" aria-label="Recoveries">
    ${recoveries.length > MAX_LISTED_RECOVERIES && html`<li class="muted">${pluralize(recoveries.length - MAX_LISTED_RECOVERIES, "earlier mark")}</li>`}
    ${recoveries.slice(-MAX_LISTED_RECOVERIES).map((recovery) => html`
      <li>
        <i class="swatch" style=${{ background: `var(${getMarkColor(recovery)})` }} />Step ${formatCount(recovery.step)}${" "}
        <span class="muted">${describeRecovery(recovery)}</span>
      </li>`)}
  </ul>`;

function buildPlotOptions(element, recoveriesRef, { colors, formatValue, startsAtZero, onHover }) {
  const axis = {
    stroke: () => resolveColor(element, "--muted"),
    font: `11px ${getComputedStyle(element).fontFamily}`,
    grid: { stroke: () => resolveColor(element, "--line"), width: 1 },
    ticks: { show: false },
  };
  const buildSeriesOptions = (color) => ({
    width: 2,
    spanGaps: true, // Jobs are sampled at different steps.
    points: { show: (plot, index) => plot.data[index].filter((value) => value != null).length === 1 },
    stroke: () => resolveColor(element, color),
    fill: colors.length === 1 ? () => resolveColor(element, color, 0.08) : undefined,
  });
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false } },
    scales: { x: { time: false }, y: startsAtZero ? { range: (_plot, _minimum, maximum) => [0, maximum * 1.15 || 1] } : {} },
    axes: [
      { ...axis, size: 24, space: 70, incrs: STEP_INCREMENTS, grid: { show: false } },
      { ...axis, size: 58, space: 36, values: (_plot, ticks) => ticks.map(formatValue) },
    ],
    series: [{}, ...colors.map(buildSeriesOptions)],
    hooks: { setCursor: [(plot) => onHover(plot.cursor.idx)], draw: [(plot) => drawRecoveryMarks(plot, element, recoveriesRef.current)] },
  };
}

function LinePlot({ columns, recoveries, label, ...options }) {
  const [elementRef, plotRef] = [useRef(null), useRef(null)];
  const recoveriesRef = useRef(recoveries);
  recoveriesRef.current = recoveries;
  useEffect(() => {
    const element = elementRef.current;
    const plot = (plotRef.current = new uPlot(buildPlotOptions(element, recoveriesRef, options), columns, element));
    const observer = new ResizeObserver(() => plot.setSize({ width: element.clientWidth, height: element.clientHeight }));
    observer.observe(element);
    return () => {
      observer.disconnect();
      plot.destroy();
    };
  }, []);
  useEffect(() => plotRef.current.setData(columns), [JSON.stringify([columns, recoveries])]);
  useEventListener(window, THEME_CHANGED_EVENT, () => plotRef.current.redraw());
  return html`<div class="chart" ref=${elementRef} role="img" aria-label=${label} />`;
}

/** Returns a series' values of `field` by step. A restart repeats steps, and then the later sample is used. */
function buildCurve({ samples, ...series }, field) {
  const points = samples.filter((sample) => sample[field] != null).map((sample) => [sample.step, sample[field]]);
  return { ...series, valuesByStep: new Map(points), latestStep: points.at(-1)?.[0] };
}

/** Returns the curve's value at its last sample up to `hoveredStep`, or at its latest sample, as text. */
function formatReadout({ valuesByStep, latestStep }, hoveredStep, formatValue) {
  const step = hoveredStep == null ? latestStep : Math.max(...[...valuesByStep.keys()].filter((step) => step <= hoveredStep));
  return valuesByStep.has(step) ? `${formatValue(valuesByStep.get(step))} at step ${formatCount(step)}` : "no sample";
}

/**
 * Plots `field` against the step, and marks `recoveries`.
 * `series` is a list of `{ label, color, samples }`, or undefined until it loads.
 */
function HistoryChart({ title, series, recoveries = [], error, field, children, ...options }) {
  const [hoveredIndex, setHoveredIndex] = useState(null);
  const curves = (series ?? []).map((entry) => buildCurve(entry, field));
  const steps = [...new Set(curves.flatMap((curve) => [...curve.valuesByStep.keys()]))].sort((a, b) => a - b);
  if (!steps.length) {
    const content = series ? html`<${EmptyState} title="No samples yet">${children}<//>` : html`<${Placeholder} error=${error} />`;
    return html`<${Card} title=${title}><div class="chart">${content}</div><//>`;
  }
  const readouts = curves.map((curve) => formatReadout(curve, steps[hoveredIndex], options.formatValue));
  const columns = [steps, ...curves.map((curve) => steps.map((step) => curve.valuesByStep.get(step) ?? null))];
  const colors = curves.map((curve) => curve.color);
  return html`
    <${Card} title=${title} aside=${curves.length === 1 && readouts[0]}>
      <${LinePlot} key=${colors.join()} label=${`${title}: ${readouts.join(", ")}`} onHover=${setHoveredIndex} ...${{ columns, colors, recoveries, ...options }} />
      ${recoveries.length > 0 && html`<${RecoveryLegend} recoveries=${recoveries} />`}
      ${curves.length > 1 && html`
        <ul class="chart-legend small">
          ${curves.map(({ label, color }, index) => html`
            <li><i class="swatch" style=${{ background: `var(${color})` }} />${label} <span class="muted">${readouts[index]}</span></li>`)}
        </ul>`}
    <//>`;
}

export const LossChart = (props) => html`
  <${HistoryChart} title="Loss" field="loss" formatValue=${formatLoss} ...${props}>
    The loss appears after the first optimizer step. If it does not, call <code>rackline.worker.report(loss=…)</code>.
  <//>`;

export const StepTimeChart = (props) => html`
  <${HistoryChart} title="Step time" field="stepSeconds" formatValue=${formatSeconds} startsAtZero ...${props}>
    Step times appear after the first gradient exchanges.
  <//>`;
