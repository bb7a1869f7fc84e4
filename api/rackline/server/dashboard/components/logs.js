import { appendQuery, captureResult, readLines, requestText } from "../api.js";
import { useResource, useVisibility } from "../hooks.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../view.js";
import { Card, EmptyState, Placeholder } from "./common.js";

const MAX_LINES = 2000;
const RETRY_DELAY_MS = 5000;
const ESCAPE_SEQUENCE_PATTERN = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** Returns what a terminal would show: a progress bar redraws its line after each carriage return. */
const renderLine = (line) => line.replace(ESCAPE_SEQUENCE_PATTERN, "").split("\r").findLast(Boolean) ?? "";

/** Follows the last `MAX_LINES` lines of the pod's log while the tab is visible. */
function usePodLog(path, pod) {
  const [state, setState] = useState({ lines: [] });
  const [retryCount, setRetryCount] = useState(0);
  const isVisible = useVisibility();
  useEffect(() => {
    if (!isVisible) return;
    const controller = new AbortController();
    let [lines, retryTimer] = [[], null];
    function appendLines(newLines, partialLine) {
      lines = lines.concat(newLines.map(renderLine)).slice(-MAX_LINES);
      setState({ lines: [...lines, renderLine(partialLine)] });
    }
    const logPath = appendQuery(`${path}/logs`, { pod: pod.name, follow: true, tail: MAX_LINES });
    captureResult(readLines(logPath, controller.signal, appendLines)).then(({ error }) => {
      if (controller.signal.aborted) return;
      setState((previous) => ({ lines: previous.lines, error }));
      // Proxies and kubelets close long streams while the pod keeps running.
      if (pod.phase === "Running") retryTimer = setTimeout(() => setRetryCount(retryCount + 1), RETRY_DELAY_MS);
    });
    return () => {
      controller.abort();
      clearTimeout(retryTimer);
    };
  }, [pod.phase, isVisible, retryCount]);
  return state;
}

/** Renders `text`, and scrolls to the end as it grows, unless the user has scrolled up. */
function LogText({ text, podName }) {
  const [elementRef, isAtEndRef] = [useRef(null), useRef(true)];
  useLayoutEffect(() => {
    if (isAtEndRef.current) elementRef.current.scrollTo(0, elementRef.current.scrollHeight);
  }, [text]);
  const handleScroll = ({ target }) => (isAtEndRef.current = target.scrollHeight - target.scrollTop - target.clientHeight < 24);
  return html`<pre class="log" ref=${elementRef} tabindex="0" aria-label=${`Log of ${podName}`} onScroll=${handleScroll}>${text || "No output yet."}</pre>`;
}

function PodLog({ path, pod }) {
  const { lines, error } = usePodLog(path, pod);
  if (error && (!lines.length || error.code === 403)) return html`<${Placeholder} error=${error} />`;
  return html`<${LogText} text=${lines.join("\n")} podName=${pod.name} />`;
}

const loadLines = async (path) => (await requestText(path)).replace(/\n$/, "").split("\n").map(renderLine);

/** The log of the last failure's pod. A log longer than `MAX_LINES` is loaded in full on request. */
export function FailureLog({ path, podName }) {
  const [isExpanded, setExpanded] = useState(false);
  const { data: lines, error } = useResource(appendQuery(`${path}/logs/last-failure`, { tail: !isExpanded && MAX_LINES }), 0, loadLines);
  if (!lines) return html`<${Placeholder} error=${error} />`;
  return html`
    <${LogText} text=${lines.join("\n")} podName=${podName} />
    ${!isExpanded && lines.length >= MAX_LINES && html`<div><button onClick=${() => setExpanded(true)}>Show the whole log</button></div>`}`;
}

export function LogCard({ path, pods: { data, error }, selectedPod, onSelectPod }) {
  const pods = data?.items ?? [];
  const shownPod = pods.find((pod) => pod.name === selectedPod) ?? pods[0];
  const formatLabel = (pod) => `${pod.role} ${pod.index}${pod.attempt === pods[0].attempt ? "" : `, attempt ${pod.attempt}`}`;
  const picker = shownPod && html`
    <select aria-label="Pod" value=${shownPod.name} onChange=${(event) => onSelectPod(event.target.value)}>
      ${pods.map((pod) => html`<option key=${pod.name} value=${pod.name}>${formatLabel(pod)}</option>`)}
    </select>`;
  function renderContent() {
    if (!data) return html`<${Placeholder} error=${error} />`;
    if (!shownPod) return html`<${EmptyState} title="No pods">A log is kept for as long as its pod exists.<//>`;
    if (shownPod.phase === "Pending") return html`<${EmptyState} title="The pod has not started">${shownPod.reason} ${shownPod.message}<//>`;
    return html`<${PodLog} key=${shownPod.name} path=${path} pod=${shownPod} />`;
  }
  return html`<${Card} title="Log" aside=${picker}>${renderContent()}<//>`;
}
