// Puts the console together. Every change of state asks for one paint, and a paint reads the state afresh.

import { addressedSession, sessionLink } from "./address.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { detailsView } from "./details.js";
import { byId, paced, setText } from "./dom.js";
import { Follower } from "./follower.js";
import { excerpt, statusName } from "./format.js";
import { inboxView } from "./inbox.js";
import { announce, showProblem } from "./notices.js";
import { Outbox, newId } from "./outbox.js";
import { arrangePanels } from "./panels.js";
import { Sidebar } from "./sidebar.js";
import { signIn } from "./signin.js";
import { Transcript } from "./transcript.js";
import { showTree } from "./tree.js";

const LINK_STATES = {
  connecting: ["idle", "Connecting", ""],
  open: ["up", "Connected", ""],
  offline: [
    "waiting",
    "Reconnecting",
    "The server cannot be reached. Reconnecting… Prompts that you send now will wait for it.",
  ],
};

const connection = new Connection();
const outbox = new Outbox(connection);
const follower = new Follower(connection);
const sidebar = new Sidebar(connection, outbox);
const transcript = new Transcript(connection);
const composer = new Composer(connection, send);
const showInbox = inboxView(connection, outbox, composer);
const showDetails = detailsView(connection);
const repaint = paced(paint);
let server = null;

function paint() {
  const id = follower.session?.id;
  const session = follower.state === "ready" ? follower.session : null;
  const unsent = outbox.of(id);
  paintHeader(session, session?.title || unsent[0]?.create?.title || id || "New session");
  paintLink();
  paintWelcome(!id || session?.items.length === 0, session?.model ?? server?.model);
  const missing = follower.state === "missing";
  byId("placeholder").hidden = !id || Boolean(session) || unsent.length > 0;
  setText(byId("placeholder"), missing ? "There is no such session. A prompt will start a new one." : "Loading…");
  composer.render(session);
  showInbox(session, unsent);
  showDetails(session);
  transcript.render(session);
}

function paintHeader(session, title) {
  setText(byId("title"), title);
  setText(byId("status"), statusName(session?.status, session?.asking.length) ?? "");
  byId("status").hidden = !session;
  byId("status").dataset.status = session?.status ?? "";
  document.title = session ? `${session.status === "waiting" ? "● " : ""}${excerpt(title, 60)} · Tercet` : "Tercet";
}

function paintLink() {
  const [tone, name, explanation] = LINK_STATES[connection.state] ?? LINK_STATES.connecting;
  byId("app").dataset.link = connection.state;
  byId("app").dataset.caller = !server?.user ? "operator" : server.user.may_approve ? "approver" : "user";
  byId("link").dataset.status = tone;
  setText(byId("link"), name);
  setText(byId("version"), server ? `v${server.version}` : "");
  setText(byId("offline"), explanation);
  byId("offline").hidden = !explanation;
}

function paintWelcome(shown, model) {
  const isTour = model === "demo" && !server?.user;
  const demo = "This is the demo model: a few fixed rules, with no key and no network. Try one of these.";
  byId("welcome").hidden = !shown || !model;
  byId("tour").hidden = !isTour;
  setText(byId("welcome-model"), isTour ? demo : `Write a prompt to start with ${model}.`);
}

function send(text, delivery) {
  const id = follower.session?.id;
  if (id && (follower.state !== "missing" || outbox.of(id).some((entry) => entry.create))) {
    outbox.add({ sessionId: id, text, delivery, create: outbox.of(id).find((entry) => entry.create)?.create });
    return transcript.toEnd();
  }
  const sessionId = newId("ses");
  outbox.add({ sessionId, text, delivery, create: { title: excerpt(text, 60), agent: composer.agent } });
  location.hash = sessionLink(sessionId);
  navigate();
}

function navigate() {
  const id = addressedSession();
  if (id && id === follower.session?.id) return;
  showProblem("");
  follower.follow(id);
  composer.openDraft(id);
  sidebar.select(id);
  sidebar.refresh();
}

function report({ type, data }) {
  if (type === "session.status" || type === "session.updated") sidebar.refresh();
  if (type === "session.permission.asked") announce(`${data.tool} needs approval.`);
  if (type === "session.step.recovered") announce("Recovered after a crash.");
  if (type === "session.status" && data.stopped) announce(data.error ? `Failed. ${data.error.message}` : "Stopped.");
  if (type === "session.step.ended" && data.final) {
    const texts = (data.parts ?? []).filter((part) => part.type === "text").map((part) => part.text);
    announce(`Answered. ${excerpt(texts.join(" "), 400)}`);
  }
}

connection.whenOpen(async () => {
  server = await connection.call("server.info").catch(() => server);
  composer.offerAgents(server?.agents ?? []);
  repaint();
});
connection.addEventListener("state", repaint);
outbox.addEventListener("change", repaint);
outbox.addEventListener("admitted", () => {
  if (follower.state !== "ready") follower.follow(addressedSession());
  sidebar.refresh();
});
follower.addEventListener("change", repaint);
follower.addEventListener("news", ({ detail }) => report(detail));
byId("skip").onclick = () => composer.focus();
byId("new-session").onclick = () => requestAnimationFrame(() => composer.focus());
for (const button of document.querySelectorAll("[data-prompt]"))
  button.onclick = () => composer.insert(button.dataset.prompt);

arrangePanels(showTree(connection));
signIn(connection);
addEventListener("hashchange", navigate);
navigate();
if (!byId("app").hidden) composer.focus();
