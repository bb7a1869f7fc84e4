import { html, useEffect, useRef, useState } from "../view.js";

export const PHASES = ["Running", "Starting", "Restarting", "Queued", "Suspended", "Succeeded", "Failed"];
const TONES_BY_PHASE = { Running: "active", Succeeded: "good", Failed: "bad", Queued: "warn", Starting: "warn", Restarting: "warn", Pending: "warn" };
const ERROR_TITLES = { 0: "No connection", 403: "You do not have access", 404: "Not found" };
const DEBOUNCE_MS = 250;

export const getTone = (phase) => TONES_BY_PHASE[phase] ?? "neutral";
export const getPhase = (job) => job.status?.phase ?? "Queued";
export const isFinished = (job) => ["Succeeded", "Failed"].includes(getPhase(job));

export const PhaseBadge = ({ phase, label }) => html`<span class="pill" data-tone=${getTone(phase)}>${label || phase}</span>`;

export const Card = ({ title, aside, children }) => html`
  <section class="card" aria-label=${title}>
    <header class="row"><h2>${title}</h2><div class="row push muted small">${aside}</div></header>
    <div class="body">${children}</div>
  </section>`;

export const Tile = ({ label, value, note }) => html`
  <div class="card"><dt>${label}</dt><dd class="figure">${value}</dd><dd class="muted small">${note}</dd></div>`;

export const EmptyState = ({ title, children, action }) => html`
  <div class="empty"><strong>${title}</strong><p>${children}</p>${action}</div>`;

export const Notice = ({ tone = "bad", children }) => html`
  <p class="notice" data-tone=${tone} role=${tone === "bad" ? "alert" : "status"}>${children}</p>`;

export const ConnectionStatus = ({ isLive }) =>
  isLive != null && html`
  <span class="live" role="status" data-tone=${isLive ? "good" : "warn"}><i class="dot" />${isLive ? "Live" : "Reconnecting"}</span>`;

/** Shown in place of a resource that is still loading, or that failed to load. */
export const Placeholder = ({ error, action }) =>
  error
    ? html`<${EmptyState} title=${ERROR_TITLES[error.code] ?? "The request failed"} action=${action}>${error.message}<//>`
    : html`<div class="empty muted" role="status">Loading…</div>`;

/** An input that calls `onCommit` when typing pauses or focus leaves. A new `value` never replaces uncommitted text. */
export function DebouncedInput({ value, onCommit, ...attributes }) {
  const [text, setText] = useState(value);
  const timerRef = useRef(null);
  function commitText(newText) {
    clearTimeout(timerRef.current);
    timerRef.current = null;
    onCommit(newText);
  }
  function handleInput({ target }) {
    setText(target.value);
    clearTimeout(timerRef.current);
    timerRef.current = setTimeout(() => commitText(target.value), DEBOUNCE_MS);
  }
  useEffect(() => void (timerRef.current ?? setText(value)), [value]);
  useEffect(() => () => clearTimeout(timerRef.current), []);
  return html`
    <input value=${text} spellcheck=${false} onInput=${handleInput}
      onBlur=${({ target }) => timerRef.current && commitText(target.value)} ...${attributes} />`;
}
