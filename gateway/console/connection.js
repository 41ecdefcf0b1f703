// JSON-RPC over one WebSocket that reconnects by itself.
//
// Events: `state` when `state` changes (connecting, open, offline, forbidden or unauthorized), and one for each
// notification, named after its method, with its parameters as `detail`.

const FIRST_RETRY_MS = 200;
const LONGEST_RETRY_MS = 2000;
const HEARTBEAT_MS = 15_000;
const PROBE_MS = 5000;
const MAX_FRAME_BYTES = 16 * 2 ** 20;
const CLOSED_TOO_BIG = 1009;

/** `type` is the server's error type, or `disconnected` if the request's outcome is unknown. */
export class RpcError extends Error {
  constructor(type, message) {
    super(message);
    this.type = type;
  }

  get transient() {
    return this.type === "disconnected" || this.type === "unavailable";
  }
}

const disconnected = () => new RpcError("disconnected", "The server cannot be reached. Try again once it is back.");
const tooBig = () => new RpcError("limit_exceeded", "This is more than the server takes at once. Shorten it.");

export class Connection extends EventTarget {
  state = "connecting";
  /** The answer to `server.info`, which says who the caller is. */
  server = null;
  /** Is given that answer each time that the socket opens. Nothing else is sent unless it returns true. */
  admits = () => true;
  #token;
  #socket = null;
  #calls = new Map();
  #lastId = 0;
  #failures = 0;
  #turn = 0;
  #timer;
  #heard = false;

  connect(token) {
    this.#token = token;
    this.#failures = 0;
    this.#hangUp();
    this.#setState("connecting");
    this.#dial();
  }

  get mayApprove() {
    return Boolean(this.server && (!this.server.user || this.server.user.may_approve));
  }

  call(method, params = {}) {
    return this.state === "open" ? this.#request(method, params) : Promise.reject(disconnected());
  }

  #request(method, params) {
    const id = ++this.#lastId;
    const frame = JSON.stringify({ jsonrpc: "2.0", id, method, params }, wellFormed);
    if (new Blob([frame]).size > MAX_FRAME_BYTES) return Promise.reject(tooBig());
    this.#socket.send(frame);
    return new Promise((resolve, reject) => this.#calls.set(id, { resolve, reject, size: frame.length }));
  }

  /** Runs `action` now if the connection is open, and each time that it opens. */
  whenOpen(action) {
    this.addEventListener("state", () => this.state === "open" && action());
    if (this.state === "open") action();
  }

  #dial() {
    const url = `${location.protocol === "https:" ? "wss" : "ws"}://${location.host}${location.pathname}`;
    if (!/^[ -~]+$/.test(this.#token)) return this.#setState("unauthorized");
    // A subprotocol cannot carry every character, and the gateway undoes this encoding.
    const token = encodeURIComponent(this.#token).replaceAll("(", "%28").replaceAll(")", "%29");
    this.#socket = new WebSocket(url, ["tercet", `bearer.${token}`]);
    this.#socket.onopen = () => this.#greet();
    this.#socket.onmessage = ({ data }) => this.#receive(decode(data));
    this.#socket.onclose = ({ code }) => this.#lost(code);
    this.#heard = true;
    this.#checkPulse();
  }

  async #greet() {
    const turn = this.#turn;
    const server = await this.#request("server.info", {}).catch(() => null);
    if (turn !== this.#turn) return;
    if (!server) return this.#lost();
    this.server = server;
    if (this.admits(server)) this.#setState("open");
  }

  /** A page cannot see pings, and a dead network closes nothing. So ask, and give up after a silent interval. */
  #checkPulse() {
    if (!this.#heard) return this.#lost();
    this.#heard = false;
    this.call("server.info").catch(() => {});
    this.#timer = setTimeout(() => this.#checkPulse(), HEARTBEAT_MS);
  }

  #receive({ id, method, params, result, error }) {
    this.#heard = true;
    this.#failures = 0;
    if (method) return this.dispatchEvent(new CustomEvent(method, { detail: params }));
    const call = this.#calls.get(id);
    this.#calls.delete(id);
    if (error) call?.reject(new RpcError(error.data?.type ?? "protocol", error.message));
    else call?.resolve(result);
  }

  async #lost(code) {
    const wasOpen = this.state === "open";
    if (code === CLOSED_TOO_BIG) [...this.#calls.values()].sort((a, b) => b.size - a.size)[0]?.reject(tooBig());
    this.#hangUp();
    const turn = this.#turn;
    const state = wasOpen ? "offline" : await diagnose(this.#token);
    if (turn !== this.#turn) return;
    this.#setState(state);
    if (state !== "offline") return;
    const delay = Math.min(FIRST_RETRY_MS * 1.5 ** this.#failures++, LONGEST_RETRY_MS);
    this.#timer = setTimeout(() => this.#dial(), delay * (0.75 + Math.random() / 4));
  }

  #hangUp() {
    this.#turn++;
    clearTimeout(this.#timer);
    if (this.#socket) {
      this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
      this.#socket.close();
      this.#socket = null;
    }
    for (const call of this.#calls.values()) call.reject(disconnected());
    this.#calls.clear();
  }

  #setState(state) {
    if (state === this.state) return;
    this.state = state;
    this.dispatchEvent(new Event("state"));
  }
}

/** A browser hides why a WebSocket handshake failed, so ask over HTTP. */
async function diagnose(token) {
  try {
    const { status } = await fetch(`${location.pathname.replace(/\/$/, "")}/rpc`, {
      method: "POST",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: JSON.stringify({ jsonrpc: "2.0", id: 0, method: "server.info" }),
      referrerPolicy: "same-origin",
      signal: AbortSignal.timeout(PROBE_MS),
    });
    return { 401: "unauthorized", 403: "forbidden" }[status] ?? "offline";
  } catch {
    return "offline";
  }
}

/** The server cannot parse half of a surrogate pair, and so could not say which request it refuses. */
function wellFormed(_, value) {
  return typeof value === "string" ? value.toWellFormed() : value;
}

/** A tool's arguments keep integers that a JavaScript number would round. */
function decode(frame) {
  if (!JSON.rawJSON || !frame.includes('"arguments"')) return JSON.parse(frame);
  return JSON.parse(frame, (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
}
