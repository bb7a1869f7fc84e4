// All view state is in the URL's fragment, so that links, reloads and Back restore it: #/jobs/team/char-lm.
import { appendQuery } from "./api.js";
import { useEventListener } from "./hooks.js";
import { useEffect, useState } from "./view.js";

export const buildHref = (path, query = {}) => `#/${appendQuery(path, query)}`;
export const buildJobHref = (namespace, name) => buildHref(`jobs/${namespace}/${name}`);

/** Parses a query parameter that holds a comma-separated list. */
export const parseList = (text = "") => text.split(",").filter(Boolean);

function parseRoute() {
  const url = new URL(location.hash.replace(/^#?[/\\]*/, "./"), location.origin);
  const path = url.pathname.split("/").filter(Boolean);
  return { path: path.length ? path : ["jobs"], query: Object.fromEntries(url.searchParams) };
}

/** Changes query parameters of the current page, without a new history entry. Empty values are removed. */
export function updateQuery(parameters) {
  const { path, query } = parseRoute();
  location.replace(buildHref(path.join("/"), { ...query, ...parameters }));
}

export function useRoute() {
  const [route, setRoute] = useState(parseRoute);
  useEventListener(window, "hashchange", () => setRoute(parseRoute()));
  // A page may redirect before the listener is registered.
  useEffect(() => setRoute(parseRoute()), []);
  return route;
}

export function useTitle(title) {
  useEffect(() => void (document.title = `${title} · Rackline`), [title]);
}
