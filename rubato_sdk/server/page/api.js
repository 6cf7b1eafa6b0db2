// The server's HTTP routes and WebSockets. Browsers attach the API key's basic authentication to both.

const RETRY_DELAY_MS = 300;
const MAX_RETRIES = 20;
const NORMAL_CLOSURE = 1000;

function buildUrl(path, parameters) {
  const url = new URL(path, location.href);
  url.username = url.password = "";  // fetch rejects a URL with credentials
  url.search = new URLSearchParams(parameters);
  return url;
}

/** Returns the JSON response, or throws the server's error. */
export async function fetchJson(path, parameters = {}, options = {}) {
  let response = await fetch(buildUrl(path, parameters), options);
  // An aborted upload counts against the server's limit until it is encoded.
  for (let retry = 0; response.status === 429 && retry < MAX_RETRIES; retry++) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    response = await fetch(buildUrl(path, parameters), options);
  }
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

/**
 * Calls `onMessage(message, socket)` with each JSON object, or Int16Array of PCM. Resolves when it
 * returns true or the server closes the socket, and rejects on an error or when `signal` aborts.
 */
export function runSocket(path, parameters, signal, onMessage) {
  signal.throwIfAborted();
  const socket = new WebSocket(buildUrl(path, parameters).href.replace(/^http/, "ws"));
  socket.binaryType = "arraybuffer";
  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason));
    socket.onclose = ({ code }) => {
      if (code === NORMAL_CLOSURE) resolve();
      else reject(new Error(`the connection to the server closed with code ${code}`));
    };
    socket.onmessage = ({ data }) => {
      try {
        const message = typeof data === "string" ? JSON.parse(data) : new Int16Array(data);
        if (message.error) throw new Error(message.error.message ?? message.error);
        if (onMessage(message, socket)) resolve();
      } catch (error) {
        reject(error);
      }
    };
  }).finally(() => socket.close());
}
