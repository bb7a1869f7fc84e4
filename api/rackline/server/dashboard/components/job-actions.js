import { requestJson } from "../api.js";
import { sleep } from "../hooks.js";
import { buildHref } from "../route.js";
import { html, useRef, useState } from "../view.js";
import { isFinished } from "./common.js";

/** The minimum pending time. It exceeds a double click, whose second click would undo the first. */
const MIN_PENDING_MS = 1000;

/** Suspends or resumes. It ignores clicks until the operator has observed the change. */
function SuspendButton({ job, path, onError }) {
  const [request, setRequest] = useState();
  const isPending = request != null && (job.status?.observedGeneration ?? 0) < request.generation;
  const [verb, label, pendingLabel] = job.spec.suspend ? ["resume", "Resume", "Resuming…"] : ["suspend", "Suspend", "Suspending…"];
  async function handleClick() {
    if (isPending) return;
    onError(null);
    setRequest({ pendingLabel, generation: Infinity });
    try {
      const [updatedJob] = await Promise.all([requestJson(`${path}/${verb}`, { method: "POST" }), sleep(MIN_PENDING_MS)]);
      setRequest({ pendingLabel, generation: updatedJob.metadata.generation });
    } catch (error) {
      setRequest(null);
      onError(error);
    }
  }
  // A disabled button would lose the keyboard focus.
  return html`<button aria-disabled=${isPending} onClick=${handleClick}>${isPending ? request.pendingLabel : label}</button>`;
}

export function JobActions({ job, path, onError }) {
  const dialogRef = useRef(null);
  const [isDeleting, setDeleting] = useState(false);
  async function deleteJob() {
    dialogRef.current.close();
    setDeleting(true);
    try {
      await requestJson(path, { method: "DELETE" });
      location.hash = buildHref("jobs", { namespace: job.metadata.namespace });
    } catch (error) {
      setDeleting(false);
      onError(error);
    }
  }
  return html`
    ${!isFinished(job) && html`<${SuspendButton} ...${{ job, path, onError }} />`}
    <button class="danger" disabled=${isDeleting} onClick=${() => dialogRef.current.showModal()}>${isDeleting ? "Deleting…" : "Delete"}</button>
    <dialog ref=${dialogRef} aria-label="Delete the job"><div class="stack">
      <h2>Delete ${job.metadata.name}?</h2>
      <p class="muted">Its pods stop, and their logs and the job's history are lost.</p>
      <div class="row">
        <button class="push" onClick=${() => dialogRef.current.close()}>Cancel</button>
        <button class="primary danger" onClick=${deleteJob}>Delete the job</button>
      </div>
    </div></dialog>`;
}
