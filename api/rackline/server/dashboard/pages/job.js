import { appendQuery, buildCollectionPath, buildJobPath } from "../api.js";
import { LossChart, StepTimeChart } from "../components/chart.js";
import {
  Card, ConnectionStatus, EmptyState, Notice, PhaseBadge, Placeholder, Tile, getPhase, getTone, isFinished,
} from "../components/common.js";
import { DiagnosisCard } from "../components/diagnosis.js";
import { JobActions } from "../components/job-actions.js";
import { FailureLog, LogCard } from "../components/logs.js";
import { Placement, PlanReasons, RouteName } from "../components/placement.js";
import { EventTable, PodTable } from "../components/tables.js";
import {
  capitalize, formatBytes, formatCount, formatDuration, formatPercent, formatRounded, formatSeconds, pluralize,
} from "../format.js";
import { useChanges, useResource, useTickCount } from "../hooks.js";
import { buildHref, updateQuery, useTitle } from "../route.js";
import { html, useRef, useState } from "../view.js";

const POLL_INTERVAL_MS = 3000;
const UNKNOWN_OUTCOME_MESSAGE = "The run ended while this page was not connected, so its outcome is unknown. The terminal shows it.";

/** Returns whether the job is assigned nodes. If not, `status.plan` describes an earlier attempt. */
const isPlaced = (job) => !["Queued", "Suspended"].includes(getPhase(job));

const RecoveryTiles = ({ recovery: { goodput, count = 0, lostSteps = 0, lostStepSeconds, seconds } }) => html`
  <${Tile} label="Goodput" value=${goodput == null ? formatCount(goodput) : `${formatCount(goodput * 100)}%`} note="of the training time" />
  ${count > 0 && html`
    <${Tile} label="Lost steps" value=${formatCount(lostSteps)} note=${lostStepSeconds > 0 && `${formatSeconds(lostStepSeconds)} repeated`} />
    <${Tile} label="Recovery time" value=${formatSeconds(seconds)} note=${`in ${pluralize(count, "interruption")}`} />`}`;

function SummaryTiles({ job, pods }) {
  const { spec, status = {} } = job;
  const { progress = {}, plan } = status;
  const rackCount = isPlaced(job) && plan?.levels?.find((level) => level.name === "rack")?.domains;
  const runningCount = pods?.filter((pod) => pod.role === "worker" && pod.phase === "Running").length;
  const workerCount = (isPlaced(job) && status.workers) || spec.workers;
  const workerNote = [runningCount ? `${formatCount(runningCount)} running` : "", rackCount ? `in ${pluralize(rackCount, "rack")}` : ""];
  const trafficByLevel = plan?.levels?.map(({ name }) => progress.traffic?.find(({ level }) => level === name));
  const topTraffic = trafficByLevel?.findLast((traffic) => traffic?.sentBytes > 0);
  return html`
    <dl class="tiles">
      <${Tile} label="Step" value=${formatCount(progress.step)}
        note=${status.startTime && getPhase(job) !== "Unknown" && `after ${formatDuration(status.startTime, status.completionTime)}`} />
      <${Tile} label="Step time" value=${formatSeconds(progress.stepSeconds)}
        note=${progress.stepSeconds > 0 && `${formatRounded(60 / progress.stepSeconds)} steps a minute`} />
      <${Tile} label="Network wait" value=${formatPercent(progress.networkWait)} note=${progress.networkWait != null && "of each step"} />
      <${Tile} label=${topTraffic ? `Sent between ${topTraffic.level}s` : "Gradients sent"} value=${formatBytes(topTraffic?.sentBytes)}
        note=${topTraffic?.rawBytes > topTraffic?.sentBytes && `compressed ${formatCount(topTraffic.rawBytes / topTraffic.sentBytes)}×`} />
      <${Tile} label="Workers" value=${workerCount === spec.workers ? formatCount(workerCount) : `${formatCount(workerCount)} of ${formatCount(spec.workers)}`}
        note=${workerNote.join(" ")} />
      <${Tile} label="Restarts" value=${status.restarts ?? 0} note=${`of ${spec.maxRestarts ?? 3} allowed`} />
      ${status.recovery && html`<${RecoveryTiles} recovery=${status.recovery} />`}
    </dl>`;
}

const FailureCard = ({ failure, path }) => html`
  <${Card} title="Last failure" aside=${`${failure.cause}, in attempt ${failure.attempt ?? 0}`}>
    <div class="stack">
      <p>${failure.message}</p>
      ${failure.pod && html`<${FailureLog} key=${`${failure.pod} ${failure.time}`} path=${path} podName=${failure.pod} />`}
    </div>
  <//>`;

/** Returns the stored Plan, updated with the route that the ranks selected at run time. */
function applyRuntimeRoute(plan, { plan: summary, progress }) {
  const isDetached = progress?.attached === false;
  const codecs = new Map(summary?.levels?.map((level) => [level.name, level.codec]));
  const levels = plan.levels.map((level) => ({ ...level, codec: isDetached ? "none" : (codecs.get(level.name) ?? level.codec) }));
  return { ...plan, ...summary, ...(isDetached && { strategy: "the script's own exchange", offload: "none" }), levels };
}

/** Marks unfinished pods as Unknown, because their last known phase is stale after a local run has ended. */
function markUnfinishedPodsUnknown({ data, error }) {
  const markPod = (pod) => (["Succeeded", "Failed"].includes(pod.phase) ? pod : { ...pod, phase: "Unknown" });
  return { data: data && { items: data.items.map(markPod) }, error };
}

function JobDetails({ job, path, selectedPod, hasRunEnded }) {
  const { status = {} } = job;
  const tickCount = useTickCount(POLL_INTERVAL_MS);
  const statusKey = `${status.attempt} ${status.phase} ${status.message}`;
  const loadedPods = useResource(`${path}/pods`, `${statusKey} ${tickCount}`);
  const pods = hasRunEnded ? markUnfinishedPodsUnknown(loadedPods) : loadedPods;
  const events = useResource(`${path}/events`, `${statusKey} ${Math.floor(tickCount / 2)}`);
  const history = useResource(`${path}/history`, `${statusKey} ${status.progress?.step} ${tickCount}`);
  const storedPlan = useResource(`${path}/plan`, `${statusKey} ${status.phase === "Starting" && tickCount}`);
  const logRef = useRef(null);
  const selectPod = (pod) => updateQuery({ pod });
  function showLog(pod) {
    selectPod(pod);
    logRef.current.scrollIntoView({ block: "nearest" });
  }
  const plan = isPlaced(job) && storedPlan.data?.plan && applyRuntimeRoute(storedPlan.data.plan, status);
  const reasons = isPlaced(job) ? [...new Set([status.progress?.reason, ...(status.plan?.reasons ?? [])].filter(Boolean))] : [];
  const buildSeries = (color) => history.data && [{ label: job.metadata.name, color, samples: history.data.samples }];
  function renderPlacement() {
    if (plan) return html`<${Placement} plan=${plan} pods=${pods.data?.items} traffic=${status.progress?.traffic} onSelectPod=${showLog} />`;
    if (isPlaced(job) && !storedPlan.data) return html`<${Placeholder} error=${storedPlan.error} />`;
    return html`<${EmptyState} title="Not placed">The job holds no nodes now. Its racks and links appear here when it does.<//>`;
  }
  return html`
    <${SummaryTiles} job=${job} pods=${pods.data?.items} />
    ${status.progress?.attached === false && html`<${Notice} tone="warn">${status.progress.reason}<//>`}
    ${status.progress?.stateMessage && html`<${Notice} tone="warn">${capitalize(status.progress.stateMessage)}<//>`}
    ${status.lastFailure && html`<${FailureCard} failure=${status.lastFailure} path=${path} />`}
    ${(status.startTime || status.progress) && html`
      <div class="columns">
        <${LossChart} series=${buildSeries("--accent")} recoveries=${history.data?.recoveries} error=${history.error} />
        <${StepTimeChart} series=${buildSeries("--good")} recoveries=${history.data?.recoveries} error=${history.error} />
      </div>`}
    ${status.progress?.diagnosis && html`<${DiagnosisCard} progress=${status.progress} />`}
    <${Card} title="Placement and traffic" aside=${plan && html`<${RouteName} ...${plan} />`}>${renderPlacement()}<//>
    <div class="columns">
      ${reasons.length > 0 && html`<${PlanReasons} reasons=${reasons} />`}
      <${EventTable} events=${events} />
    </div>
    <div ref=${logRef}><${LogCard} path=${path} pods=${pods} selectedPod=${selectedPod} onSelectPod=${selectPod} /></div>
    ${pods.data?.items.length > 0 && html`<${PodTable} pods=${pods.data.items} onSelectPod=${showLog} />`}`;
}

/** Returns the job to display while its server is unreachable. The server may have pushed one last change. */
function resolveOfflineJob(job, pushedJob, hasRunEnded) {
  const { phase, message } = !isFinished(job) && pushedJob ? pushedJob.status : (job.status ?? {});
  const latestJob = { ...job, status: { ...job.status, phase, message } };
  if (!hasRunEnded || isFinished(latestJob)) return latestJob;
  return { ...job, status: { ...job.status, phase: "Unknown", message: UNKNOWN_OUTCOME_MESSAGE } };
}

export function JobPage({ namespace, name, query, identity }) {
  const path = buildJobPath(namespace, name);
  const changes = useChanges(appendQuery(buildCollectionPath(namespace, "changes"), { name }));
  const { data, error } = useResource(path, changes.version);
  const [actionError, setActionError] = useState();
  const listHref = buildHref("jobs", { namespace });
  useTitle(name);
  if (!data) return html`<div class="card"><${Placeholder} error=${error} action=${html`<a class="button" href=${listHref}>All jobs</a>`} /></div>`;
  const hasRunEnded = identity.local && error?.code === 0;
  const job = error ? resolveOfflineJob(data, changes.job, hasRunEnded) : data;
  const phase = getPhase(job);
  const message = job.status?.message || "The operator has not reconciled this job yet. If this persists, check that it is running.";
  return html`
    <div>
      <nav class="muted small" aria-label="Breadcrumb"><a href=${listHref}>Jobs</a> / ${namespace}</nav>
      <div class="row">
        <h1>${name}</h1><${PhaseBadge} phase=${phase} />
        <span class="row labels" role="group" aria-label="Labels">${Object.entries(job.metadata.labels ?? {}).map(([key, value]) => html`<span class="chip">${key}=${value}</span>`)}</span>
        <span class="push muted">${hasRunEnded && "The run has ended."}</span>
        ${!hasRunEnded && html`<${ConnectionStatus} isLive=${changes.isLive} /><${JobActions} key=${job.metadata.uid} job=${job} path=${path} onError=${setActionError} />`}
      </div>
    </div>
    ${!hasRunEnded && actionError && html`<${Notice}>${actionError.message}<//>`}
    ${!hasRunEnded && error && html`<${Notice}>${error.message} This page may be out of date.<//>`}
    <${Notice} tone=${getTone(phase)}>${capitalize(message)}<//>
    <${JobDetails} key=${job.metadata.uid} selectedPod=${query.pod} ...${{ job, path, hasRunEnded }} />`;
}
