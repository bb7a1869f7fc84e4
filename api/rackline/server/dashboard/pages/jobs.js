import { appendQuery, buildCollectionPath } from "../api.js";
import { ConnectionStatus, DebouncedInput, EmptyState, Notice, PHASES, PhaseBadge, Placeholder } from "../components/common.js";
import { capitalize, formatAge, formatCount, formatLoss, formatPercent, formatSeconds } from "../format.js";
import { useChanges, useResource, useTickCount } from "../hooks.js";
import { buildHref, buildJobHref, parseList, updateQuery, useTitle } from "../route.js";
import { html, useEffect } from "../view.js";
import { MAX_COMPARED_JOBS } from "./compare.js";

const ALL_NAMESPACES = "*";
const REFRESH_INTERVAL_MS = 5000;
const NUMERIC_COLUMNS = ["Workers", "Step", "Loss", "Step time", "Network wait", "Age"];

const buildStorageKey = (identity) => `rackline.namespace.${identity.user}`;

function JobRow({ job: { metadata, spec, status }, showNamespace, comparedKeys }) {
  const progress = status.progress ?? {};
  const key = `${metadata.namespace}/${metadata.name}`;
  const isCompared = comparedKeys.includes(key);
  const toggleComparison = () =>
    updateQuery({ compare: (isCompared ? comparedKeys.filter((other) => other !== key) : [...comparedKeys, key]).join(",") });
  const values = [
    formatCount(spec.workers),
    formatCount(progress.step),
    formatLoss(progress.loss),
    formatSeconds(progress.stepSeconds),
    formatPercent(progress.networkWait),
    formatAge(metadata.creationTimestamp),
  ];
  return html`
    <tr>
      <td>
        <a href=${buildJobHref(metadata.namespace, metadata.name)}>${metadata.name}</a>
        ${showNamespace && html`<div class="muted small">${metadata.namespace}</div>`}
      </td>
      <td><${PhaseBadge} phase=${status.phase} /></td>
      <td class="message muted" title=${status.message}>${capitalize(status.message)}</td>
      ${values.map((text) => html`<td class="number">${text}</td>`)}
      <td class="number">
        <input type="checkbox" aria-label=${`Compare ${metadata.name}`} checked=${isCompared} onChange=${toggleComparison}
          disabled=${!isCompared && comparedKeys.length >= MAX_COMPARED_JOBS} />
      </td>
    </tr>`;
}

const JobTable = ({ jobs, ...options }) => html`
  <div class="body scroll"><table class="jobs">
    <thead><tr><th>Name</th><th>Phase</th><th>Status</th>${[...NUMERIC_COLUMNS, "Compare"].map((name) => html`<th class="number">${name}</th>`)}</tr></thead>
    <tbody>${jobs.map((job) => html`<${JobRow} key=${job.metadata.uid} job=${job} ...${options} />`)}</tbody>
  </table></div>`;

function PhaseFilter({ counts = {}, selected = "", onSelect }) {
  const totalCount = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const options = [["", totalCount], ...PHASES.map((phase) => [phase, counts[phase] ?? 0])];
  return html`
    <div class="row filters" role="group" aria-label="Phase">
      ${options.filter(([phase, count]) => count || !phase || phase === selected).map(([phase, count]) => html`
        <button key=${phase} class="plain" aria-pressed=${phase === selected} onClick=${() => onSelect(phase)}>
          ${phase || "All"} <span class="count">${formatCount(count)}</span>
        </button>`)}
    </div>`;
}

/** A drop-down list for a user who may list all jobs (`jobCounts` is set), and otherwise a text input. */
function NamespacePicker({ selected, jobCounts, onSelect }) {
  if (!jobCounts) {
    return html`
      <${DebouncedInput} value=${selected === ALL_NAMESPACES ? "" : selected} placeholder="All namespaces" size="15"
        onCommit=${(text) => onSelect(text.trim() || ALL_NAMESPACES)} />`;
  }
  const names = [...new Set([...Object.keys(jobCounts), selected])].filter((name) => name !== ALL_NAMESPACES).sort();
  return html`
    <select value=${selected} onChange=${(event) => onSelect(event.target.value)}>
      <option value=${ALL_NAMESPACES}>All namespaces</option>
      ${names.map((name) => html`<option key=${name} value=${name}>${name} (${Object.hasOwn(jobCounts, name) ? jobCounts[name] : 0})</option>`)}
    </select>`;
}

/** Parses `text` as a label selector if it has a selector operator, and otherwise as a name substring. */
const parseSearch = (text = "") => (/[=!(]/.test(text) ? { labelSelector: text } : { search: text.trim() });

function JobList({ query, identity, jobCounts }) {
  const namespace = query.namespace === ALL_NAMESPACES ? "" : query.namespace;
  const pageTokens = parseList(query.pages);
  const comparedKeys = parseList(query.compare);
  const changes = useChanges(buildCollectionPath(namespace, "changes"));
  const parameters = { phase: query.phase, ...parseSearch(query.search), continue: pageTokens.at(-1) };
  const { data, error } = useResource(appendQuery(buildCollectionPath(namespace, "trainingjobs"), parameters), changes.version);
  const updateFilters = (filters) => updateQuery({ ...filters, pages: "" });
  function selectNamespace(name) {
    localStorage.setItem(buildStorageKey(identity), name);
    updateFilters({ namespace: name });
  }
  function openPage(tokens) {
    location.hash = buildHref("jobs", { ...query, pages: tokens.join(",") });
    scrollTo(0, 0);
  }

  function renderContent() {
    if (!data) {
      const hint = error?.code === 403 && !namespace && html`<p>Enter one of your namespaces above.</p>`;
      return html`<${Placeholder} error=${error} action=${hint} />`;
    }
    if (data.items.length) return html`<${JobTable} jobs=${data.items} showNamespace=${!namespace} comparedKeys=${comparedKeys} />`;
    if (Object.keys(data.counts).length) {
      const action = html`<a class="button" href=${buildHref("jobs", { namespace: query.namespace, compare: query.compare })}>Clear the filters</a>`;
      return html`<${EmptyState} title="No job matches" action=${action}>Search by part of a name, or by labels: team=nlp.<//>`;
    }
    return html`
      <${EmptyState} title=${namespace ? `No jobs in ${namespace}` : "No jobs yet"}>
        Submit one here, or run <code>rackline submit -f job.yaml</code>. It will appear at once.
      <//>`;
  }

  return html`
    <div class="row">
      <h1>Training jobs</h1><span class="push" />
      ${data && html`<${ConnectionStatus} isLive=${changes.isLive} />`}
      ${comparedKeys.length > 0 && html`
        <button class="plain" onClick=${() => updateQuery({ compare: "" })}>Clear selection</button>
        <a class="button" href=${buildHref("compare", { jobs: query.compare })}>Compare ${comparedKeys.length}</a>`}
      ${!identity.local && html`<a class="button primary" href=${buildHref("submit", { namespace })}>Submit a job</a>`}
    </div>
    <div class="row">
      <${PhaseFilter} counts=${data?.matchCounts} selected=${query.phase} onSelect=${(phase) => updateFilters({ phase })} />
      <label class="push muted">Namespace <${NamespacePicker} selected=${query.namespace} jobCounts=${jobCounts} onSelect=${selectNamespace} /></label>
      <${DebouncedInput} type="search" value=${query.search ?? ""} aria-label="Search" placeholder="Name, or label=value"
        onCommit=${(search) => updateFilters({ search })} />
    </div>
    ${data && error && html`<${Notice} tone="warn">${error.message} This list may be out of date.<//>`}
    <div class="card">${renderContent()}</div>
    ${(pageTokens.length > 0 || data?.continue) && html`
      <nav class="row" aria-label="Pages">
        <span class="push muted">Page ${pageTokens.length + 1}</span>
        <button disabled=${!pageTokens.length} onClick=${() => openPage(pageTokens.slice(0, -1))}>Newer</button>
        <button disabled=${!data?.continue} onClick=${() => openPage([...new Set([...pageTokens, data.continue])])}>Older</button>
      </nav>`}`;
}

/** Returns the last selected namespace, or else the user's own, unless only other namespaces have jobs. */
function selectDefaultNamespace(identity, jobCounts = {}) {
  const namespacesWithJobs = Object.keys(jobCounts);
  const areJobsElsewhere = namespacesWithJobs.length > 0 && !namespacesWithJobs.includes(identity.namespace);
  return localStorage.getItem(buildStorageKey(identity)) ?? (areJobsElsewhere ? null : identity.namespace) ?? ALL_NAMESPACES;
}

/** Renders the job list. It always writes the namespace to the URL, because the default depends on who opens a link. */
export function JobsPage({ query, identity }) {
  const { data, error } = useResource("namespaces", useTickCount(REFRESH_INTERVAL_MS));
  const hasLoaded = Boolean(data || error);
  useTitle("Jobs");
  useEffect(() => {
    if (hasLoaded && !query.namespace) updateQuery({ namespace: selectDefaultNamespace(identity, data?.jobCounts) });
  }, [hasLoaded, query.namespace]);
  if (!hasLoaded || !query.namespace) return html`<div class="card"><${Placeholder} /></div>`;
  return html`<${JobList} jobCounts=${data?.jobCounts} ...${{ query, identity }} />`;
}
