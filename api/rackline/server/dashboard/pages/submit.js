import { buildCollectionPath, captureResult, requestJson } from "../api.js";
import { Card, EmptyState, Notice, Placeholder } from "../components/common.js";
import { Placement, PlanReasons, RouteName } from "../components/placement.js";
import { capitalize } from "../format.js";
import { buildJobHref, updateQuery, useTitle } from "../route.js";
import { html, useEffect, useRef, useState } from "../view.js";

const DRAFT_KEY = "rackline.draft";
const MAX_MANIFEST_BYTES = 2 ** 20;
const EXAMPLE_MANIFEST = `apiVersion: rackline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: my-job
spec:
  workers: 4
  sync:
    fidelity: high       # or exact, aggressive
    gradientSize: 400Mi  # makes the preview more accurate
  template:
    spec:
      containers:
        - name: train
          image: my-registry/my-image
          command: [python, train.py]
          resources:
            limits: {cpu: 4, memory: 8Gi}
`;

/** Returns the draft and a function that updates it. It is in sessionStorage, so it survives navigation and reloads. */
function useDraft(query, identity) {
  const [draft, setDraft] = useState(() => ({
    manifest: EXAMPLE_MANIFEST,
    namespace: identity.namespace ?? "default",
    ...JSON.parse(sessionStorage.getItem(DRAFT_KEY)),
  }));
  function updateDraft(changes) {
    setDraft((previous) => {
      const next = { ...previous, ...changes };
      sessionStorage.setItem(DRAFT_KEY, JSON.stringify(next));
      return next;
    });
  }
  // A link's namespace applies once. If it stayed in the URL, Back would overwrite a later edit with it.
  useEffect(() => {
    if (!query.namespace) return;
    updateDraft({ namespace: query.namespace });
    updateQuery({ namespace: "" });
  }, [query.namespace]);
  return [draft, updateDraft];
}

function PlanPreview({ preview: { data, error, isLoading } }) {
  if (isLoading || error) return html`<${Card} title="Plan"><${Placeholder} error=${error} /><//>`;
  if (!data) {
    return html`
      <${Card} title="Plan">
        <${EmptyState} title="No preview yet">Preview shows where the job would run now, and the route of its gradients. It creates nothing.<//>
      <//>`;
  }
  return html`
    ${data.warnings.map((warning) => html`<${Notice} tone="warn">${warning}<//>`)}
    ${data.plan
      ? html`
          <${Card} title="Plan" aside=${html`<${RouteName} ...${data.plan} />`}><${Placement} plan=${data.plan} /><//>
          <${PlanReasons} reasons=${data.plan.reasons} />`
      : html`<${Card} title="Plan"><${EmptyState} title="It does not fit now">${capitalize(data.message)}<//><//>`}`;
}

export function SubmitPage({ query, identity }) {
  const [{ manifest, namespace }, updateDraft] = useDraft(query, identity);
  const [preview, setPreview] = useState({});
  const [formError, setFormError] = useState();
  const [isSubmitting, setSubmitting] = useState(false);
  const fileInputRef = useRef(null);
  const postManifest = (collection) =>
    captureResult(requestJson(buildCollectionPath(namespace, collection), {
      method: "POST", body: manifest, headers: { "Content-Type": "application/yaml" },
    }));
  useTitle("Submit");

  function editDraft(changes) {
    updateDraft(changes);
    setPreview({});
    setFormError(null);
  }

  async function loadFile({ target }) {
    const [file] = target.files;
    target.value = ""; // Otherwise, selecting the same file again fires no change event.
    if (!file) return;
    if (file.size > MAX_MANIFEST_BYTES) setFormError({ message: `${file.name} exceeds the limit of 1 MiB for a manifest.` });
    else editDraft({ manifest: await file.text() });
  }

  async function previewPlan(event) {
    event.preventDefault();
    const pending = { isLoading: true };
    setPreview(pending);
    setFormError(null);
    const result = await postManifest("plans");
    const isInvalid = result.error?.code === 422;
    if (isInvalid) setFormError(result.error);
    // An edit made during the request discards its result.
    setPreview((current) => (current !== pending ? current : isInvalid ? {} : result));
  }

  async function submitJob({ target }) {
    if (!target.form.reportValidity()) return;
    setSubmitting(true);
    const { data, error } = await postManifest("trainingjobs");
    if (data) location.hash = buildJobHref(namespace, data.metadata.name);
    setFormError(error);
    setSubmitting(Boolean(data));
  }

  return html`
    <h1>Submit a job</h1>
    <div class="submit">
      <${Card} title="Manifest" aside=${html`<button onClick=${() => fileInputRef.current.click()}>Open a file</button>`}>
        <input ref=${fileInputRef} type="file" hidden accept=".yaml,.yml,.json" onChange=${loadFile} />
        <form class="stack" onSubmit=${previewPlan}>
          <textarea class="manifest" aria-label="Manifest text" spellcheck=${false} value=${manifest}
            onInput=${(event) => editDraft({ manifest: event.target.value })} />
          ${formError && html`<${Notice}>${formError.message}<//>`}
          <div class="row">
            <label class="muted">Namespace
              <input required size="11" value=${namespace} onInput=${(event) => editDraft({ namespace: event.target.value.trim() })} />
            </label>
            <button class="push">Preview</button>
            <button type="button" class="primary" disabled=${isSubmitting} onClick=${submitJob}>Submit</button>
          </div>
          <p class="muted small">Only the TrainingJob is created. Apply other kinds with kubectl.</p>
        </form>
      <//>
      <div class="stack" aria-live="polite"><${PlanPreview} preview=${preview} /></div>
    </div>`;
}
