import { UNAUTHORIZED_EVENT, hasToken, removeToken, requestJson } from "./api.js";
import { EmptyState, Placeholder } from "./components/common.js";
import { ThemeSwitch } from "./components/theme.js";
import { useEventListener } from "./hooks.js";
import { ClusterPage } from "./pages/cluster.js";
import { ComparePage } from "./pages/compare.js";
import { JobPage } from "./pages/job.js";
import { JobsPage } from "./pages/jobs.js";
import { SignInPage } from "./pages/sign-in.js";
import { SubmitPage } from "./pages/submit.js";
import { buildHref, buildJobHref, useRoute } from "./route.js";
import { html, render, useEffect, useRef, useState } from "./view.js";

function Page({ route: { path, query }, identity }) {
  const [section, namespace, name] = path;
  if (section === "jobs" && name) return html`<${JobPage} key=${path.join("/")} ...${{ namespace, name, query, identity }} />`;
  if (section === "jobs") return html`<${JobsPage} ...${{ query, identity }} />`;
  if (section === "compare") return html`<${ComparePage} query=${query} />`;
  if (section === "cluster") return html`<${ClusterPage} query=${query} />`;
  if (section === "submit") return html`<${SubmitPage} ...${{ query, identity }} />`;
  return html`<${EmptyState} title="No such page" action=${html`<a class="button" href=${buildHref("jobs")}>All jobs</a>`} />`;
}

/** Removes the token and the manifest draft. */
function signOut() {
  sessionStorage.clear();
  location.reload();
}

function Layout({ identity }) {
  const route = useRoute();
  const mainRef = useRef(null);
  const sections = { jobs: "Jobs", cluster: "Cluster", ...(!identity.local && { submit: "Submit" }) };
  useEffect(() => {
    scrollTo(0, 0);
    mainRef.current.focus({ preventScroll: true });
  }, [route.path.join("/")]);
  return html`
    <button class="skip" onClick=${() => mainRef.current.focus()}>Skip to content</button>
    <header class="top"><div class="row">
      <a class="brand" href=${buildHref("jobs")}><img src="static/logo.svg" width="26" height="26" alt="" />Rackline</a>
      <nav aria-label="Sections">
        ${Object.entries(sections).map(([section, label]) => html`
          <a href=${buildHref(section)} aria-current=${route.path[0] === section ? "page" : null}>${label}</a>`)}
      </nav>
      <span class="push muted small user" title=${identity.user}>${identity.user.replace(/^system:serviceaccount:/, "")}</span>
      ${hasToken() && html`<button class="plain" onClick=${signOut}>Sign out</button>`}
      <${ThemeSwitch} />
    </div></header>
    <main ref=${mainRef} tabindex="-1" class="stack"><${Page} ...${{ route, identity }} /></main>`;
}

/** Returns the caller's identity. A local run has one job, so its root URL redirects to that job. */
async function loadIdentity() {
  const identity = await requestJson("identity");
  if (identity.local && !location.hash) {
    const [job] = (await requestJson("trainingjobs")).items;
    if (job) location.replace(buildJobHref(job.metadata.namespace, job.metadata.name));
  }
  return identity;
}

function App() {
  const [{ identity, error, isTokenRejected }, setState] = useState({});
  async function connect() {
    try {
      setState({ identity: await loadIdentity() });
    } catch (error) {
      if (error.code !== 401) setState({ error });
    }
  }
  useEffect(() => void connect(), []);
  useEventListener(window, UNAUTHORIZED_EVENT, ({ detail }) => {
    const isTokenRejected = hasToken();
    removeToken();
    setState((previous) => (previous.error?.code === 401 && !isTokenRejected ? previous : { error: detail, isTokenRejected }));
  });
  if (identity) return html`<${Layout} identity=${identity} />`;
  if (error?.code === 401) return html`<${SignInPage} errorMessage=${isTokenRejected && error.message} onSignIn=${connect} />`;
  return html`<main><${Placeholder} error=${error} action=${html`<button onClick=${connect}>Try again</button>`} /></main>`;
}

render(html`<${App} />`, document.getElementById("app"));
