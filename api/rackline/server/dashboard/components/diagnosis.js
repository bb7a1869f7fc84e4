import { formatBandwidth, formatCount, formatPercent, formatSeconds } from "../format.js";
import { html } from "../view.js";
import { Card } from "./common.js";

const BOTTLENECK_LABELS = { Stall: "a stalled rank", DataLoading: "data loading", SlowRank: "a slow rank", Network: "the network", Compute: "computation" };
const TIMING_COLUMN_LABELS = { dataSeconds: "Data", computeSeconds: "Compute", stragglerSeconds: "Slower ranks", networkSeconds: "Network" };

function listMeasurements({ bandwidths = [], bitsPerValue, relativeError, speedup, speedupMeasured }) {
  return [
    ...bandwidths.map(({ level, bitsPerSecond }) => `${formatBandwidth(bitsPerSecond)} between ${level}s, measured`),
    bitsPerValue != null && `${formatCount(bitsPerValue)} bits a value`,
    relativeError != null && `${formatPercent(relativeError)} compression error`,
    speedup != null && `${formatCount(speedup)}× plain DDP, ${speedupMeasured ? "measured" : "predicted"}`,
  ].filter(Boolean);
}

/** Shows the bottleneck, each rank's step time breakdown, and the communication metrics. */
export function DiagnosisCard({ progress }) {
  const { bottleneck, message, rank: slowRank, ranks = [], stack = [] } = progress.diagnosis;
  return html`
    <${Card} title="Diagnosis" aside=${`Limited by ${BOTTLENECK_LABELS[bottleneck] ?? bottleneck}`}>
      <div class="stack">
        <p>${message}</p>
        <div class="row labels">${listMeasurements(progress).map((text) => html`<span class="chip">${text}</span>`)}</div>
        ${stack.length > 0 && html`<pre tabindex="0">${stack.join("\n")}</pre>`}
        ${ranks.length > 0 && html`
          <div class="scroll pods" tabindex="0"><table>
            <thead><tr><th>Rank</th><th>Node</th>${Object.values(TIMING_COLUMN_LABELS).map((label) => html`<th class="number">${label}</th>`)}</tr></thead>
            <tbody>
              ${ranks.map((timing) => html`
                <tr key=${timing.rank}>
                  <td>${timing.rank} ${timing.rank === slowRank && html`<span class="chip" data-tone="warn">slowest</span>`}</td>
                  <td>${timing.node ?? "–"}</td>
                  ${Object.keys(TIMING_COLUMN_LABELS).map((key) => html`<td class="number">${formatSeconds(timing[key])}</td>`)}
                </tr>`)}
            </tbody>
          </table></div>`}
      </div>
    <//>`;
}
