import { capitalize, formatAge, formatCount } from "../format.js";
import { html } from "../view.js";
import { Card, EmptyState, Placeholder, PhaseBadge } from "./common.js";

export function EventTable({ events: { data, error } }) {
  function renderContent() {
    if (!data) return html`<${Placeholder} error=${error} />`;
    if (!data.items.length) return html`<${EmptyState} title="No events">Kubernetes deletes them after about an hour.<//>`;
    return html`
      <div class="scroll events" tabindex="0"><table><tbody>
        ${data.items.toReversed().map((event) => html`
          <tr>
            <td><span class="chip" data-tone=${event.type === "Warning" ? "warn" : "neutral"}>${event.reason}</span></td>
            <td>${capitalize(event.message)}${event.count > 1 && html` <span class="muted">(${event.count} times)</span>`}</td>
            <td class="number muted small" title=${new Date(event.time).toLocaleString()}>${formatAge(event.time)} ago</td>
          </tr>`)}
      </tbody></table></div>`;
  }
  return html`<${Card} title="Events">${renderContent()}<//>`;
}

const MAX_LISTED_PODS = 100;
const isHealthy = (pod) => ["Running", "Succeeded"].includes(pod.phase) && !pod.reason;

export function PodTable({ pods, onSelectPod }) {
  const listedPods = pods.toSorted((a, b) => isHealthy(a) - isHealthy(b)).slice(0, MAX_LISTED_PODS);
  const aside = pods.length > listedPods.length && `${listedPods.length} of ${formatCount(pods.length)}, unhealthy pods first`;
  return html`
    <${Card} title="Pods" aside=${aside}>
      <div class="scroll pods"><table>
        <thead><tr><th>Name</th><th>Role</th><th>Node</th><th>State</th><th></th></tr></thead>
        <tbody>
          ${listedPods.map((pod) => html`
            <tr key=${pod.name}>
              <td><button class="plain" title="Show its log" onClick=${() => onSelectPod(pod.name)}>${pod.name}</button></td>
              <td>${pod.role} ${pod.index}</td>
              <td>${pod.node ?? "–"}</td>
              <td><${PhaseBadge} phase=${pod.phase} label=${pod.reason} /></td>
              <td class="muted">${pod.message}</td>
            </tr>`)}
        </tbody>
      </table></div>
    <//>`;
}
