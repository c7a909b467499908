// HTTP requests to the server's JSON API.

/** A failed request. `message` is written for the user; `status` is 0 if the server did not respond. */
export class RequestError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

// `await` and JSON.stringify look these up on every object.
const PROTOCOL_KEYS = new Set(["then", "toJSON"]);
const STRICT_KEY_HANDLER = {
  get(object, key) {
    if (key in object || typeof key === "symbol" || PROTOCOL_KEYS.has(key)) return object[key];
    throw new TypeError(`The server's JSON has no key "${key}". Its keys are: ${Object.keys(object).join(", ")}.`);
  },
};

/** Parses `text` so that reading a missing key throws. A renamed key then fails the browser tests. */
function parseStrictJson(text) {
  const isObject = (value) => value?.constructor === Object;
  return JSON.parse(text, (_, value) => (isObject(value) ? new Proxy(value, STRICT_KEY_HANDLER) : value));
}

/** Fetches `api/<path>` and returns its body as a Blob. Throws a RequestError unless all of a 2xx response arrives. */
export async function sendRequest(path, options) {
  let response, body;
  try {
    response = await fetch(`api/${path}`, options);
    body = await response.blob();
  } catch {
    throw new RequestError("The Clapboard server does not respond. If it has exited, restart it and open the new URL.");
  }
  if (response.ok) return body;
  const { error } = await new Response(body).json().catch(() => ({}));
  throw new RequestError(error ?? "The Clapboard server failed. See its terminal for the cause.", response.status);
}

export async function getJson(path, query, options) {
  return parseStrictJson(await (await sendRequest(query ? `${path}?${new URLSearchParams(query)}` : path, options)).text());
}

export function postJson(path, body) {
  return getJson(path, null, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
}

/** Fetches and decodes an image. Throws a DOMException if the bytes do not decode. */
export async function getImageBitmap(path, options) {
  return createImageBitmap(await sendRequest(path, options));
}
