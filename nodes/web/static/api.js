// The HTTP and WebSocket client. The token, if any, is kept in this origin's local storage.

const TOKEN_KEY = "flowprofile token";
const RESPONSE_TIMEOUT_MS = 10_000;

const getToken = () => localStorage.getItem(TOKEN_KEY);
export const storeToken = (text) => localStorage.setItem(TOKEN_KEY, text);

/** Fetch `api/<path>`. An HTTP error is thrown, with the response's text and `status`. */
export async function sendRequest(path, options = {}) {
  const headers = getToken() ? { Authorization: `Bearer ${getToken()}` } : {};
  const response = await fetch(`api/${path}`, { headers, ...options });
  if (response.ok) return response;
  throw Object.assign(new Error(await response.text()), { status: response.status });
}

export const fetchJson = async (path, query) =>
  (await sendRequest(`${path}?${new URLSearchParams(query)}`)).json();

/** Fetch an image into an <img>, whose own request could not carry the token. */
export async function loadImage(image, path) {
  const url = URL.createObjectURL(await (await sendRequest(path)).blob());
  image.onload = image.onerror = () => URL.revokeObjectURL(url);
  image.src = url;
  image.hidden = false;
}

/**
 * Request updates and await `handleUpdate` on each, until the connection is lost or the page hides.
 * live.py describes the protocol.
 */
export async function streamUpdates(getVisibleCameras, handleUpdate) {
  await sendRequest("access", { signal: AbortSignal.timeout(RESPONSE_TIMEOUT_MS) });
  const hexToken = [...(getToken() ?? "")]
    .map((character) => character.charCodeAt().toString(16))
    .join("");
  const url = new URL("api/live", location.href).href.replace("http", "ws");
  const socket = new WebSocket(url, hexToken ? ["flowprofile", hexToken] : ["flowprofile"]);
  socket.binaryType = "arraybuffer";
  try {
    await waitForEvent(socket, "onopen");
    while (!document.hidden) {
      socket.send(JSON.stringify(getVisibleCameras()));
      await handleUpdate(decodeUpdate((await waitForEvent(socket, "onmessage")).data));
    }
  } finally {
    socket.close();
  }
}

function waitForEvent(socket, handler) {
  let timer;
  return new Promise((resolve, reject) => {
    const rejectAsLost = () => reject(new Error("The connection was lost."));
    socket[handler] = resolve;
    socket.onclose = rejectAsLost;
    timer = setTimeout(rejectAsLost, socket.readyState > WebSocket.OPEN ? 0 : RESPONSE_TIMEOUT_MS);
  }).finally(() => clearTimeout(timer));
}

function decodeUpdate(buffer) {
  let end = 4 + new DataView(buffer).getUint32(0);
  const update = JSON.parse(new TextDecoder().decode(buffer.slice(4, end)));
  update.parts = update.parts.map(([camera, name, fields, size]) => {
    const jpeg = size ? new Blob([buffer.slice(end, (end += size))]) : null;
    return { camera, name, fields, jpeg };
  });
  return update;
}
