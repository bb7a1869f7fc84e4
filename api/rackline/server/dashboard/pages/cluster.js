import { Card, EmptyState, Notice, Placeholder, Tile } from "../components/common.js";
import { capitalize, formatBandwidth, formatBytes, formatCount, formatDomainName, formatPercent } from "../format.js";
import { useResource, useTickCount } from "../hooks.js";
import { buildJobHref, updateQuery, useTitle } from "../route.js";
import { html, useState } from "../view.js";

const POLL_INTERVAL_MS = 5000;
const MAX_LABELED_NODES = 48;
const MAX_WARNINGS = 5;
const RESOURCE_LABELS = { cpu: "CPU cores", memory: "Memory" };

const getResourceLabel = (resource) => RESOURCE_LABELS[resource] ?? resource;
const formatAmount = (resource, amount) => (resource === "memory" ? formatBytes(amount) : formatCount(amount));
const sumAmounts = (nodes, field, resource) => nodes.reduce((sum, node) => sum + (node[field]?.[resource] ?? 0), 0);
const getUtilization = (node, resource) => (node.free && node.allocatable[resource] ? 1 - node.free[resource] / node.allocatable[resource] : 0);

/** Returns the resources that `nodes` offer. Devices come first, because they usually limit a training job. */
function listResources(nodes) {
  const names = new Set(nodes.flatMap((node) => Object.keys(node.allocatable).filter((name) => node.allocatable[name] > 0)));
  return [...[...names].filter((name) => name.includes("/") && !name.startsWith("rackline.dev/")).sort(), "cpu", "memory"];
}

/** Returns `selected` if the node offers it, and otherwise the node's most utilized resource. */
function selectResource(node, selected) {
  if (node.allocatable[selected] > 0) return selected;
  return listResources([node]).reduce((best, name) => (getUtilization(node, name) > getUtilization(node, best) ? name : best));
}

function formatCapacity(nodes, resource) {
  const allocatable = formatAmount(resource, sumAmounts(nodes, "allocatable", resource));
  if (!nodes[0].free) return `${getResourceLabel(resource)}: ${allocatable} in total`;
  const free = formatAmount(resource, sumAmounts(nodes.filter((node) => node.usable), "free", resource));
  return `${getResourceLabel(resource)}: ${free} of ${allocatable} free`;
}

function NodeDetails({ node, selectedResource }) {
  const resource = selectResource(node, selectedResource);
  const omittedPodCount = node.otherPodCount - node.otherPods.length;
  return html`
    <div class="node">
      <div class="row">
        <span class="name" title=${node.name}>${node.name}</span>
        ${node.bandwidths.node && html`<span class="push muted">${formatBandwidth(node.bandwidths.node)}</span>`}
      </div>
      ${node.free && html`<div class="meter"><div style=${{ width: formatPercent(getUtilization(node, resource)) }} /></div>`}
      <div class="row muted">
        ${node.usable ? formatCapacity([node], resource) : html`<span class="chip" data-tone="warn">Not schedulable</span>`}
      </div>
      ${node.jobs.map((key) => html`<a class="name" title=${key} href=${buildJobHref(...key.split("/"))}>${key.split("/")[1]}</a>`)}
      ${node.otherPods.map((key) => html`<span class="name other-pod" title=${`Pod ${key}`}>${key}</span>`)}
      ${omittedPodCount > 0 && html`<span class="muted">and ${omittedPodCount} more</span>`}
    </div>`;
}

function NodeGrid({ nodes, selectedResource }) {
  const [selectedName, setSelectedName] = useState();
  const selectedNode = nodes.find((node) => node.name === selectedName);
  function renderCell(node) {
    const resource = selectResource(node, selectedResource);
    return html`
      <button class=${node.usable ? "" : "unusable"} style=${{ "--used": formatPercent(getUtilization(node, resource)) }}
        title=${`${node.name}, ${formatCapacity([node], resource)}`} aria-pressed=${node === selectedNode}
        onClick=${() => setSelectedName(node === selectedNode ? null : node.name)} />`;
  }
  return html`
    <div class="cells">${nodes.map(renderCell)}</div>
    ${selectedNode && html`<${NodeDetails} node=${selectedNode} selectedResource=${selectedResource} />`}`;
}

function Rack({ name, nodes, selectedResource, isDense }) {
  const uplinkBandwidth = nodes[0].bandwidths.rack;
  const resources = listResources(nodes);
  const summaryResource = resources.includes(selectedResource) ? selectedResource : resources[0];
  return html`
    <div class="domain">
      <header>
        <span class="name" title=${name}>${formatDomainName("rack", name)}</span>
        ${uplinkBandwidth && html`<span class="muted">↑ ${formatBandwidth(uplinkBandwidth)}</span>`}
      </header>
      ${isDense
        ? html`<${NodeGrid} ...${{ nodes, selectedResource }} /><div class="muted small">${formatCapacity(nodes, summaryResource)}</div>`
        : html`<div class="nodes">${nodes.map((node) => html`<${NodeDetails} ...${{ node, selectedResource }} />`)}</div>`}
    </div>`;
}

/** Returns the labels of the node's domains above its rack, widest first. */
function formatParentDomains(node) {
  const domains = Object.entries(node.domains).filter(([level, name]) => name && !["node", "rack"].includes(level));
  return domains.reverse().map(([level, name]) => formatDomainName(level, name)).join(", ") || "racks";
}

function ResourceTile({ nodes, resource }) {
  const label = getResourceLabel(resource);
  const allocatable = formatAmount(resource, sumAmounts(nodes, "allocatable", resource));
  if (!nodes[0].free) return html`<${Tile} label=${label} value=${allocatable} note="in total" />`;
  const free = sumAmounts(nodes.filter((node) => node.usable), "free", resource);
  return html`<${Tile} label=${label} value=${formatAmount(resource, free)} note=${`free, of ${allocatable}`} />`;
}

function ClusterMap({ nodes, selectedResource }) {
  const isDense = nodes.length > MAX_LABELED_NODES;
  const getRack = (node) => node.domains.rack ?? "";
  const unusableCount = nodes.filter((node) => !node.usable).length;
  const warnings = [...new Set(nodes.flatMap((node) => node.warnings))];
  const overflow = warnings.length > MAX_WARNINGS ? [`…and ${warnings.length - MAX_WARNINGS} more.`] : [];
  return html`
    <dl class="tiles">
      <${Tile} label="Nodes" value=${formatCount(nodes.length)} note=${unusableCount ? `${unusableCount} not schedulable` : "all schedulable"} />
      <${Tile} label="Racks" value=${formatCount(new Set(nodes.map(getRack).filter(Boolean)).size)} />
      ${listResources(nodes).map((resource) => html`<${ResourceTile} ...${{ nodes, resource }} />`)}
    </dl>
    ${warnings.length > 0 && html`<${Notice} tone="warn">${[...warnings.slice(0, MAX_WARNINGS), ...overflow].join("\n")}<//>`}
    ${[...Map.groupBy(nodes, formatParentDomains)].map(([title, members]) => html`
      <${Card} title=${capitalize(title)} aside=${isDense && "Each square is a node, filled by its utilization. Striped: not schedulable."}>
        <div class=${isDense ? "map dense" : "map"}>
          ${[...Map.groupBy(members, getRack)].map(([name, nodes]) => html`<${Rack} key=${name} ...${{ name, nodes, selectedResource, isDense }} />`)}
        </div>
      <//>`)}`;
}

export function ClusterPage({ query }) {
  const { data, error } = useResource("topology", useTickCount(POLL_INTERVAL_MS));
  useTitle("Cluster");
  function renderContent() {
    if (!data) return html`<div class="card"><${Placeholder} error=${error} /></div>`;
    if (!data.nodes.length) return html`<div class="card"><${EmptyState} title="No nodes">Racks appear here when nodes join the cluster.<//></div>`;
    return html`<${ClusterMap} nodes=${data.nodes} selectedResource=${query.resource} />`;
  }
  return html`
    <div class="row">
      <h1>Cluster</h1>
      ${data?.nodes.length > 0 && html`
        <label class="push muted">Show
          <select value=${query.resource ?? ""} onChange=${(event) => updateQuery({ resource: event.target.value })}>
            <option value="">Most used resource</option>
            ${listResources(data.nodes).map((name) => html`<option value=${name}>${getResourceLabel(name)}</option>`)}
          </select>
        </label>`}
    </div>
    ${data && [...data.warnings, ...(error ? [error.message] : [])].map((warning) => html`<${Notice} tone="warn">${warning}<//>`)}
    ${renderContent()}`;
}
