// Hooks that load resources and subscribe to their changes.
import { captureResult, readLines, requestJson } from "./api.js";
import { useEffect, useRef, useState } from "./view.js";

const MIN_RELOAD_INTERVAL_MS = 250;
const RECONNECT_DELAY_MS = 2000;

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function useEventListener(target, type, listener) {
  useEffect(() => {
    target.addEventListener(type, listener);
    return () => target.removeEventListener(type, listener);
  });
}

/** Returns whether the tab is visible. Hidden tabs close their streams: a browser allows six connections a host. */
export function useVisibility() {
  const [isVisible, setVisible] = useState(!document.hidden);
  useEventListener(document, "visibilitychange", () => setVisible(!document.hidden));
  return isVisible;
}

/** Returns a counter that increments at this interval while the tab is visible. */
export function useTickCount(intervalMs) {
  const [tickCount, setTickCount] = useState(0);
  const isVisible = useVisibility();
  useEffect(() => {
    const timer = isVisible && setInterval(() => setTickCount((previous) => previous + 1), intervalMs);
    return () => clearInterval(timer);
  }, [isVisible]);
  return tickCount;
}

/**
 * Returns `{ data, error }` from `load(key)`, and reloads when `version` changes, one request at a time.
 * Earlier data is kept during an outage, but not after a 4xx response.
 */
export function useResource(key, version, load = requestJson) {
  const [state, setState] = useState({});
  const reloadRef = useRef(null);
  useEffect(() => {
    let [isActive, isLoading, isStale] = [true, false, false];
    reloadRef.current = async () => {
      isStale = true;
      if (isLoading) return;
      isLoading = true;
      while (isStale && isActive) {
        isStale = false;
        const result = await captureResult(load(key));
        const isOutage = result.error && (result.error.code === 0 || result.error.code >= 500);
        if (isActive) setState((previous) => (isOutage ? { data: previous.data, ...result } : result));
        await sleep(MIN_RELOAD_INTERVAL_MS);
      }
      isLoading = false;
    };
    return () => void (isActive = false);
  }, [key]);
  useEffect(() => void reloadRef.current(), [key, version]);
  return state;
}

/** Subscribes to job changes. `version` increments with each change and each connection; `job` is the latest one. */
export function useChanges(path) {
  const [state, setState] = useState({ version: 0 });
  const isVisible = useVisibility();
  useEffect(() => {
    const controller = new AbortController();
    const applyUpdate = (update) => setState((previous) => ({ ...previous, ...update, version: previous.version + 1 }));
    function handleLines(lines) {
      const event = lines.findLast((line) => line.startsWith("data:"));
      if (event) applyUpdate({ isLive: true, job: JSON.parse(event.slice("data:".length)).job });
    }
    async function watchChanges() {
      while (!controller.signal.aborted) {
        const { error } = await captureResult(readLines(path, controller.signal, handleLines));
        // Without permission to watch, these retries act as polling, and no connection state is shown.
        if (!controller.signal.aborted) applyUpdate({ isLive: [403, 404].includes(error?.code) ? null : false });
        await sleep(RECONNECT_DELAY_MS);
      }
    }
    if (isVisible) watchChanges();
    return () => controller.abort();
  }, [path, isVisible]);
  return state;
}
