// The prompt box and its buttons. Each session keeps its own draft.

import { byId, h, icon, setText } from "./dom.js";
import { attempt, showProblem } from "./notices.js";
import { recall, remember } from "./storage.js";

const MAX_FILE_BYTES = 10 * 2 ** 20;
const touchOnly = matchMedia("(hover: none) and (pointer: coarse)");

export class Composer {
  #box = byId("prompt");
  #connection;
  #onSend;
  #session = null;
  #draftKey;
  #attached = [];

  /** `onSend(prompt)` takes over a prompt. */
  constructor(connection, onSend) {
    this.#connection = connection;
    this.#onSend = onSend;
    this.#box.oninput = () => this.#changed();
    this.#box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229 || touchOnly.matches)
        return;
      event.preventDefault();
      this.#send(event.altKey ? "queue" : "steer");
    };
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#send("steer");
    };
    byId("attach").onclick = () => byId("chooser").click();
    byId("chooser").onchange = ({ target }) => this.#attach([...target.files]).then(() => (target.value = ""));
    this.#box.onpaste = ({ clipboardData }) => this.#attach([...clipboardData.files]);
    byId("queue").onclick = () => this.#send("queue");
    byId("stop").onclick = () => this.#stop();
    byId("resume").onclick = () => this.#resume();
    addEventListener("keydown", (event) => event.key === "." && event.ctrlKey && this.#session?.busy && this.#stop());
    addEventListener("resize", () => this.#fit());
  }

  get agent() {
    return byId("agent").value || undefined;
  }

  offerAgents(names) {
    const chosen = this.agent;
    byId("agent").replaceChildren(
      ...names.map((name) => h("option", { value: name, selected: name === chosen }, name)),
    );
  }

  openDraft(sessionId) {
    this.#draftKey = `draft:${sessionId ?? "new"}`;
    this.#setAttached([]);
    this.#box.value = recall(this.#draftKey) ?? "";
    this.#changed();
  }

  /** Adds to the draft, and never replaces it. */
  insert(text, { images = [], files = [] } = {}) {
    this.#setAttached([...this.#attached, ...images.map((image) => ({ ...image, name: "image" })), ...files]);
    this.#box.value = [this.#box.value, text].filter(Boolean).join("\n");
    this.#changed();
    this.focus();
  }

  focus() {
    this.#box.focus();
  }

  render(session) {
    this.#session = session;
    const busy = Boolean(session?.busy);
    this.#offer("stop", busy);
    this.#offer("queue", busy);
    this.#offer("resume", session?.resumable);
    byId("agent").hidden = Boolean(session) || byId("agent").length < 2;
    setText(byId("send"), busy ? "Steer" : "Send");
    byId("send").title = busy ? "Deliver before the next step" : "";
    const keys = busy ? "Enter steers · Alt+Enter queues" : "Enter sends · Shift+Enter adds a line";
    setText(byId("keys"), session?.compacting ? "Compacting…" : keys);
    // Stop's place stays empty beside Resume, which must never be where Stop was.
    byId("resume").classList.toggle("apart", !busy);
    this.#box.placeholder = busy ? "Steer the work, or queue what comes next" : "Write a prompt";
  }

  #offer(id, offered) {
    if (!offered && document.activeElement === byId(id)) this.focus();
    byId(id).hidden = !offered;
  }

  #send(delivery) {
    const text = this.#box.value;
    this.focus();
    if (!text.trim()) return;
    this.#box.value = "";
    this.#changed();
    const [images, files] = ["image", "file"].map((type) => this.#attached.filter((each) => each.type === type));
    this.#setAttached([]);
    this.#onSend({ text, delivery, images: images.map(({ name, ...image }) => image), files });
  }

  async #attach(chosen) {
    for (const file of chosen) {
      if (file.size > MAX_FILE_BYTES) return showProblem(`${file.name} is too large to attach.`);
      const reader = new FileReader();
      await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
      if (reader.error) return showProblem(`${file.name} cannot be read.`);
      const type = file.type.startsWith("image/") ? "image" : "file";
      const media_type = type === "image" || file.type === "application/pdf" ? file.type : "text/plain";
      this.#setAttached([
        ...this.#attached,
        { type, media_type, name: file.name, data: reader.result.split(",")[1] ?? "" },
      ]);
    }
  }

  #setAttached(attached) {
    this.#attached = attached;
    const chip = (file) => {
      const onclick = () => this.#setAttached(attached.filter((each) => each !== file));
      return h(
        "li",
        null,
        h("button.file", { type: "button", onclick, ariaLabel: `Remove ${file.name}` }, file.name, icon("cross")),
      );
    };
    byId("attached").replaceChildren(...attached.map(chip));
  }

  #stop() {
    attempt("stop", this.#connection.call("session.interrupt", { session_id: this.#session.id }));
  }

  /** The reply comes when the work ends. The transcript tells that story, so only a refusal matters. */
  #resume() {
    const sent = this.#connection.state === "open";
    const session = this.#session;
    const call = this.#connection.call("session.resume", { session_id: session.id });
    const isUnderWay = (error) => error.type === "disconnected" || session.busy;
    attempt(
      "resume",
      call.catch((error) => (sent && error.transient && isUnderWay(error) ? null : Promise.reject(error))),
    );
  }

  #changed() {
    remember(this.#draftKey, this.#box.value || undefined);
    byId("send").ariaDisabled = byId("queue").ariaDisabled = !this.#box.value.trim();
    this.#fit();
  }

  #fit() {
    if (CSS.supports("field-sizing", "content")) return;
    this.#box.rows = Math.min(this.#box.value.split("\n", 10).length + 1, 10);
  }
}
