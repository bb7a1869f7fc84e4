// Overlays the loss and step time curves of several jobs: #/compare?jobs=team/a,team/b.
import { buildJobPath, captureResult, requestJson } from "../api.js";
import { LossChart, StepTimeChart } from "../components/chart.js";
import { EmptyState, Notice, PhaseBadge, Placeholder, getPhase } from "../components/common.js";
import { formatCount, formatLoss, formatPercent, formatSeconds } from "../format.js";
import { useResource, useTickCount } from "../hooks.js";
import { buildHref, buildJobHref, parseList, useTitle } from "../route.js";
import { html } from "../view.js";

/** The number of --series-N colors in the style sheet. */
export const MAX_COMPARED_JOBS = 8;
const POLL_INTERVAL_MS = 5000;
const NUMERIC_COLUMNS = ["Workers", "Step", "Loss", "Step time", "Network wait"];

/** Loads each job separately, so that a deleted or forbidden job does not hide the others. */
const loadJobs = (keys) =>
  Promise.all(parseList(keys).map(async (key, index) => {
    const path = buildJobPath(...key.split("/"));
    const { data, error } = await captureResult(Promise.all([requestJson(path), requestJson(`${path}/history`)]));
    return { key, color: `--series-${index}`, job: data?.[0], samples: data?.[1].samples ?? [], error };
  }));

function JobRow({ entry: { key, color, job, error } }) {
  const progress = job?.status?.progress ?? {};
  const values = [
    formatCount(job?.spec.workers),
    formatCount(progress.step),
    formatLoss(progress.loss),
    formatSeconds(progress.stepSeconds),
    formatPercent(progress.networkWait),
  ];
  return html`
    <tr>
      <td><i class="swatch" style=${{ background: `var(${color})` }} /><a href=${buildJobHref(...key.split("/"))}>${key}</a></td>
      <td>${job ? html`<${PhaseBadge} phase=${getPhase(job)} />` : html`<span class="muted">${error.message}</span>`}</td>
      <td>${job?.spec.sync?.fidelity}</td>
      ${values.map((text) => html`<td class="number">${text}</td>`)}
    </tr>`;
}

export function ComparePage({ query }) {
  const keys = [...new Set(parseList(query.jobs))];
  const { data: entries } = useResource(keys.slice(0, MAX_COMPARED_JOBS).join(","), useTickCount(POLL_INTERVAL_MS), loadJobs);
  useTitle("Compare");
  if (!keys.length) {
    const action = html`<a class="button" href=${buildHref("jobs")}>All jobs</a>`;
    return html`<div class="card"><${EmptyState} title="No jobs selected" action=${action}>Select jobs in the list to compare them.<//></div>`;
  }
  if (!entries) return html`<div class="card"><${Placeholder} /></div>`;
  const series = entries.map(({ key, color, samples }) => ({ label: key, color, samples }));
  return html`
    <h1>Compare jobs</h1>
    ${keys.length > MAX_COMPARED_JOBS && html`<${Notice} tone="warn">Only the first ${MAX_COMPARED_JOBS} of ${keys.length} jobs are shown.<//>`}
    <div class="card"><div class="body scroll"><table class="jobs">
      <thead><tr><th>Job</th><th>Phase</th><th>Fidelity</th>${NUMERIC_COLUMNS.map((name) => html`<th class="number">${name}</th>`)}</tr></thead>
      <tbody>${entries.map((entry) => html`<${JobRow} key=${entry.key} entry=${entry} />`)}</tbody>
    </table></div></div>
    <div class="columns comparison"><${LossChart} series=${series} /><${StepTimeChart} series=${series} /></div>`;
}
