// The prompt box and its buttons. Each session keeps its own draft, with its attachments.

import { attach } from "./attachments.js";
import { byId, h, icon, setText } from "./dom.js";
import { dropFiles } from "./files.js";
import { showProblem } from "./notices.js";
import { keep, recall } from "./storage.js";
import { resume, stop } from "./work.js";

const touchOnly = matchMedia("(hover: none) and (pointer: coarse)");

export class Composer {
  #box = byId("prompt");
  #onSend;
  #session = null;
  #draft = "new";
  /** Settles once the files that were chosen have been read. */
  #reading = null;

  /** `onSend(prompt)` takes over a prompt. */
  constructor(connection, onSend) {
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
    byId("chooser").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    };
    this.#box.onpaste = ({ clipboardData }) => this.#attach([...clipboardData.files]);
    // A browser would leave the page to show a file that is dropped on it.
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => {
      if (event.dataTransfer.files.length) event.preventDefault();
      if (this.#box.offsetParent) this.#attach([...event.dataTransfer.files]);
    });
    byId("queue").onclick = () => this.#send("queue");
    byId("stop").onclick = () => stop(connection, this.#session.id);
    byId("resume").onclick = () => resume(connection, this.#session.id);
    addEventListener("keydown", ({ key, ctrlKey }) => {
      if (key === "." && ctrlKey && byId("stop").offsetParent) stop(connection, this.#session.id);
    });
    addEventListener("resize", () => this.#fit());
  }

  get agent() {
    return byId("agent").value || undefined;
  }

  get #attached() {
    return attachedTo(this.#draft);
  }

  offerAgents(names) {
    const chosen = this.agent;
    byId("agent").replaceChildren(
      ...names.map((name) => h("option", { value: name, selected: name === chosen }, name)),
    );
  }

  openDraft(sessionId) {
    this.#draft = sessionId ?? "new";
    this.#box.value = recall(`draft:${this.#draft}`) ?? "";
    this.#setAttached(this.#attached);
  }

  /** Adds to the draft, and never replaces it. */
  insert(text, attachments = []) {
    this.#box.value = [this.#box.value, text].filter(Boolean).join("\n");
    this.#setAttached([...this.#attached, ...attachments]);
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
    this.#box.placeholder = busy ? "Steer the work, or queue what comes next" : "Write a prompt";
  }

  #offer(id, offered) {
    if (!offered && document.activeElement === byId(id)) this.focus();
    byId(id).hidden = !offered;
  }

  /** A prompt needs a text, so files that are sent alone go with their names. */
  async #send(delivery) {
    const draft = this.#draft;
    this.focus();
    const areAllTaken = this.#reading ? await this.#reading : true;
    if (!areAllTaken || draft !== this.#draft) return;
    const attachments = this.#attached;
    const text = this.#box.value.trim() ? this.#box.value : attachments.map(({ name }) => name).join(", ");
    if (!text) return;
    this.#box.value = "";
    this.#setAttached([]);
    this.#onSend({ text, delivery, attachments });
  }

  /** Takes those that it can, into the draft for which they were chosen, and names the others. */
  #attach(files) {
    if (!files.length) return;
    const [draft, earlier] = [this.#draft, this.#reading];
    const read = async () => {
      await earlier;
      const refusals = [];
      for (const file of files) {
        const taken = await attach(file, attachedTo(draft)).catch((error) => void refusals.push(error.message));
        if (taken) this.#setAttached([...attachedTo(draft), taken], draft);
      }
      if (refusals.length) showProblem(`Not attached: ${refusals.join(" ")}`);
      if (this.#reading === reading) this.#reading = null;
      return !refusals.length;
    };
    showProblem("");
    const reading = (this.#reading = read());
  }

  #setAttached(attached, draft = this.#draft) {
    keep(`attached:${draft}`, attached.length ? attached : undefined, "these attachments");
    if (draft !== this.#draft) return;
    byId("attached").replaceChildren(...attached.map((file) => this.#chip(file)));
    this.#changed();
  }

  #chip(file) {
    const onclick = () => {
      this.#setAttached(this.#attached.filter(({ key }) => key !== file.key));
      dropFiles([file.key]);
      this.focus();
    };
    const name = h("span.name", { dir: "auto" }, file.name);
    const button = h("button.file", { type: "button", onclick, ariaLabel: `Remove ${file.name}` }, name, icon("cross"));
    return h("li", null, button);
  }

  #changed() {
    keep(`draft:${this.#draft}`, this.#box.value || undefined, "this draft");
    byId("send").ariaDisabled = byId("queue").ariaDisabled = !this.#box.value.trim() && !this.#attached.length;
    this.#fit();
  }

  #fit() {
    if (CSS.supports("field-sizing", "content")) return;
    this.#box.rows = Math.min(this.#box.value.split("\n", 10).length + 1, 10);
  }
}

const attachedTo = (draft) => recall(`attached:${draft}`) ?? [];
