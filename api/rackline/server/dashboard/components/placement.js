// Draws a Plan as a tree: each domain is connected to its parent by its link.
import { formatBandwidth, formatBytes, formatCount, formatDomainName, pluralize } from "../format.js";
import { html } from "../view.js";
import { Card, PhaseBadge, getTone } from "./common.js";

const MAX_LABELED_PODS = 24;
const LINK_LABELS = { node: "Node NICs", rack: "Rack uplinks" };
const STRATEGY_LABELS = { allreduce: "all-reduce", "parameter-server": "parameter server" };

export const RouteName = ({ strategy, offload, hasGradientRoute }) => hasGradientRoute !== false && html`
  <span class="chip" data-tone="active">${STRATEGY_LABELS[strategy] ?? strategy}</span>
  ${offload !== "none" && html`<span class="chip" data-tone="active">${offload} offload</span>`}`;

export const PlanReasons = ({ reasons }) => html`
  <${Card} title="Why this plan"><ul class="reasons">${reasons.map((reason) => html`<li>${reason}</li>`)}</ul><//>`;

const CodecBadge = ({ name }) => html`<span class="chip" data-tone=${name === "none" ? "neutral" : "good"}>${name === "none" ? "exact" : name}</span>`;
const groupByDomain = (members, depth) => [...Map.groupBy(members, (member) => member.domains[depth] ?? member.node)];

function listMembers(plan, pods = []) {
  const podsByMember = new Map(pods.filter((pod) => pod.attempt === plan.attempt).toReversed().map((pod) => [`${pod.role} ${pod.index}`, pod]));
  const processCount = plan.processesPerWorker;
  const formatRanks = (index) => (processCount === 1 ? `rank ${index}` : `ranks ${index * processCount}–${(index + 1) * processCount - 1}`);
  return Object.entries({ worker: plan.workers, server: plan.servers, aggregator: plan.aggregators }).flatMap(([role, members]) =>
    members.map((member, index) => {
      const pod = podsByMember.get(`${role} ${member.index}`);
      return { ...member, role, pod, label: role === "worker" ? formatRanks(index) : `${role} ${member.index}` };
    }),
  );
}

/** Renders one pod. The dense view omits it from the tab order: the log's pod list gives keyboard access. */
function PodBadge({ member: { pod, label, node, role }, view: { isDense, onSelectPod } }) {
  const title = [`${label} on ${node}`, pod?.reason || pod?.phase].filter(Boolean).join(": ");
  const attributes = { title, "data-tone": onSelectPod ? getTone(pod?.phase) : "active", class: isDense ? (role === "worker" ? "" : "helper") : "pill" };
  if (!pod) return html`<span ...${attributes}>${!isDense && label}</span>`;
  return html`<button ...${attributes} aria-label=${title} tabindex=${isDense ? -1 : 0} onClick=${() => onSelectPod(pod.name)}>${!isDense && label}</button>`;
}

/** Renders a link's label. Workers report bytes by level, so a link's share is proportional to its workers. */
function LinkLabel({ depth, domain, members, view: { plan, traffic, isDense } }) {
  const level = plan.levels[depth];
  const workerFraction = members.filter((member) => member.role === "worker").length / plan.workers.length;
  const sentBytes = traffic.get(level.name)?.sentBytes * workerFraction;
  return html`
    ${level.bandwidths[domain] && html`<span>${formatBandwidth(level.bandwidths[domain])}</span>`}
    ${plan.hasGradientRoute !== false && html`<${CodecBadge} name=${level.codec} />`}
    ${!isDense && sentBytes > 0 && html`<span class="muted" title="Its share of what this level has sent">↑ ${formatBytes(sentBytes)}</span>`}`;
}

function NodeList({ members, view }) {
  const renderPods = (members) => members.map((member) => html`<${PodBadge} ...${{ member, view }} />`);
  if (view.isDense) return html`<div class="cells">${renderPods(members)}</div>`;
  return html`
    <div class="nodes">
      ${groupByDomain(members, 0).map(([domain, members]) => html`
        <div class="node">
          <div class="name" title=${members[0].node}>${members[0].node}</div>
          ${view.spansNodes && html`<div class="row"><${LinkLabel} depth=${0} ...${{ domain, members, view }} /></div>`}
          <div class="row">${renderPods(members)}</div>
        </div>`)}
    </div>`;
}

/** Renders `members` as a tree. `depths` are the remaining levels, widest first. */
function DomainTree({ members, depths: [depth, ...lowerDepths], view }) {
  if (depth == null) return html`<${NodeList} ...${{ members, view }} />`;
  const domains = groupByDomain(members, depth);
  const hasLinks = domains.length > 1;
  const level = view.plan.levels[depth].name;
  return html`
    ${hasLinks && html`<div class="switch"><span>between ${level}s</span></div>`}
    <div class=${["branches", hasLinks && "wired", domains.length > (lowerDepths.length ? 2 : 3) && "rows"].filter(Boolean).join(" ")}>
      ${domains.map(([domain, members]) => html`
        <div class=${lowerDepths.length || !hasLinks ? "branch wide" : "branch"}>
          ${hasLinks && html`<div class="link"><span><${LinkLabel} ...${{ depth, domain, members, view }} /></span></div>`}
          <div class="domain">
            <header>
              <span class="name" title=${`${level} ${domain}`}>${formatDomainName(level, domain)}</span>
              <span class="muted">${pluralize(members.length, "pod")}</span>
            </header>
            <${DomainTree} members=${members} depths=${lowerDepths} view=${view} />
          </div>
        </div>`)}
    </div>`;
}

function formatBandwidthRange(level) {
  const bandwidths = Object.values(level.bandwidths).sort((a, b) => a - b);
  return bandwidths.length ? [...new Set([bandwidths[0], bandwidths.at(-1)])].map(formatBandwidth).join(" to ") : "unknown";
}

const LevelTable = ({ levels, traffic }) => html`
  <div class="scroll"><table class="levels">
    <thead><tr>
      <th>Links</th><th>Bandwidth</th><th>Codec</th>
      ${traffic.size > 0 && ["Uncompressed", "Sent", "Saving"].map((name) => html`<th class="number">${name}</th>`)}
    </tr></thead>
    ${levels.length > 1 && traffic.size > 0 && html`<caption class="muted small">A level's bytes include those that cross it to reach a wider level.</caption>`}
    <tbody>
      ${levels.map((level) => {
        const { rawBytes, sentBytes } = traffic.get(level.name) ?? {};
        const values = [formatBytes(rawBytes), formatBytes(sentBytes), sentBytes ? `${formatCount(rawBytes / sentBytes)}×` : "–"];
        return html`
          <tr>
            <td>${LINK_LABELS[level.name] ?? `Between ${level.name}s`}</td><td>${formatBandwidthRange(level)}</td><td><${CodecBadge} name=${level.codec} /></td>
            ${traffic.size > 0 && values.map((text) => html`<td class="number">${text}</td>`)}
          </tr>`;
      })}
    </tbody>
  </table></div>`;

/** Copies a flat route's codec to all levels: the Plan lists it only at the widest, but every link uses it. */
function applyCodecToAllLevels(plan) {
  if (plan.strategy === "hierarchical" || plan.offload !== "none") return plan;
  const codec = plan.levels.find((level) => level.codec !== "none")?.codec ?? "none";
  return { ...plan, levels: plan.levels.map((level) => ({ ...level, codec })) };
}

export function Placement({ plan: storedPlan, pods, traffic = [], onSelectPod }) {
  const plan = applyCodecToAllLevels(storedPlan);
  const members = listMembers(plan, pods);
  const spannedDepths = [...plan.levels.keys()].filter((depth) => groupByDomain(members, depth).length > 1).reverse();
  const depths = [...plan.levels.keys()].filter((depth) => depth === 1 || (depth > 1 && spannedDepths.includes(depth))).reverse();
  const view = {
    plan,
    onSelectPod,
    isDense: members.length > MAX_LABELED_PODS,
    spansNodes: spannedDepths.length > 0,
    traffic: new Map(traffic.map((level) => [level.level, level])),
  };
  const phases = [...Map.groupBy(members.filter((member) => member.pod), (member) => member.pod.phase)];
  return html`
    <div class="stack">
      <div class=${view.isDense ? "dense" : ""}><${DomainTree} ...${{ members, depths, view }} /></div>
      ${view.isDense && phases.length > 0 && html`
        <div class="row legend">${phases.map(([phase, members]) => html`<${PhaseBadge} phase=${phase} label=${`${formatCount(members.length)} ${phase}`} />`)}</div>`}
      ${view.spansNodes && plan.hasGradientRoute !== false && html`<${LevelTable} levels=${spannedDepths.map((depth) => plan.levels[depth])} traffic=${view.traffic} />`}
    </div>`;
}
