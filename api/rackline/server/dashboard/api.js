// The token is stored in this tab's sessionStorage, and is sent only in the Authorization header.
const TOKEN_KEY = "rackline.token";
export const UNAUTHORIZED_EVENT = "rackline:unauthorized";

export const hasToken = () => TOKEN_KEY in sessionStorage;
export const storeToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);
export const removeToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** Returns the path of a collection in `namespace`, or in all namespaces if it is empty. */
export const buildCollectionPath = (namespace, collection) =>
  namespace ? `namespaces/${encodeURIComponent(namespace)}/${collection}` : collection;
export const buildJobPath = (namespace, name) => `${buildCollectionPath(namespace, "trainingjobs")}/${encodeURIComponent(name)}`;

/** Appends the non-empty `parameters` to `path` as a query string. */
export function appendQuery(path, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return query.size ? `${path}?${query}` : path;
}

/** Returns a successful response, or throws `{ code, message }`. Code 0 means that there was no response. */
async function sendRequest(path, { headers, ...options } = {}) {
  const authorization = hasToken() ? { Authorization: `Bearer ${sessionStorage[TOKEN_KEY]}` } : {};
  let response;
  try {
    response = await fetch(`api/v1/${path}`, { ...options, headers: { ...authorization, ...headers } });
  } catch {
    throw { code: 0, message: "Rackline's server is unreachable." };
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const error = { code: response.status, message: problem.message ?? `The server responded with status ${response.status}.` };
  if (error.code === 401) dispatchEvent(new CustomEvent(UNAUTHORIZED_EVENT, { detail: error }));
  throw error;
}

export async function requestJson(path, options) {
  const response = await sendRequest(path, options);
  return response.status === 204 ? null : response.json();
}

export const requestText = async (path) => (await sendRequest(path)).text();

/** Converts a promise to one that always fulfills, with `{ data }` or `{ error }`. */
export const captureResult = (promise) => promise.then((data) => ({ data }), (error) => ({ error }));

/** Calls `onLines` with each batch of complete lines and the partial line after it, until the response ends. */
export async function readLines(path, signal, onLines) {
  const reader = (await sendRequest(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    onLines(lines, partialLine);
  }
}
