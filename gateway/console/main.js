// Puts the console together. Every change of state asks for one paint, and a paint reads the state afresh.

import { addressedSession, isNeedsPage, sessionLink } from "./address.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { detailsView } from "./details.js";
import { byId, paced, setText } from "./dom.js";
import { familyView } from "./family.js";
import { Follower } from "./follower.js";
import { excerpt, statusName } from "./format.js";
import { inboxView } from "./inbox.js";
import { Needs } from "./needs.js";
import { announce, forgetOutage, showProblem } from "./notices.js";
import { Outbox, newId } from "./outbox.js";
import { arrangePanels } from "./panels.js";
import { redoActions } from "./redo.js";
import { Sidebar } from "./sidebar.js";
import { signIn } from "./signin.js";
import { TITLE_CHARACTERS, Titles } from "./titles.js";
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
const repaint = paced(paint);
const titles = new Titles(connection);
const needs = new Needs(connection, titles);
const sidebar = new Sidebar(connection, outbox, titles, needs);
const composer = new Composer(connection, send);
const actions = redoActions(connection, outbox, composer);
const transcript = new Transcript(connection, actions);
const showInbox = inboxView(connection, outbox, composer, repaint);
const showDetails = detailsView(connection, actions);
const showFamily = familyView(connection, titles, needs);
let server = null;

function paint() {
  const id = follower.session?.id;
  const session = follower.state === "ready" ? follower.session : null;
  const unsent = outbox.of(id);
  const first = session?.items.find((item) => item.type === "prompt")?.text;
  const title = session?.title?.trim() || (first && excerpt(first, TITLE_CHARACTERS)) || unsent[0]?.create?.title;
  paintHeader(session, isNeedsPage() ? "Needs you" : title || id || "New session");
  needs.render();
  byId("composer").hidden = isNeedsPage();
  paintLink();
  paintWelcome((!id && !isNeedsPage()) || session?.items.length === 0, session?.model ?? server?.model);
  const missing = follower.state === "missing";
  byId("placeholder").hidden = !id || Boolean(session) || unsent.length > 0;
  setText(byId("placeholder"), missing ? "There is no such session. A prompt will start a new one." : "Loading…");
  composer.render(session);
  showInbox(session, unsent);
  showDetails(session, server?.budgets);
  showFamily(session);
  transcript.render(session);
}

function paintHeader(session, title) {
  const asks = session?.asking.length;
  setText(byId("title"), (byId("title").title = title));
  setText(byId("status"), session?.compacting && !asks ? "Compacting" : (statusName(session?.status, asks) ?? ""));
  byId("status").hidden = !session;
  byId("status").dataset.status = asks ? "waiting" : (session?.status ?? "");
  byId("sidebar-toggle").classList.toggle("marked", Boolean(needs.count));
  const count = needs.count || asks;
  document.title = `${count ? `(${count}) Needs you · ` : ""}${session ? `${excerpt(title, 60)} · ` : ""}Tercet`;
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

function send(prompt) {
  const id = follower.session?.id;
  if (id && (follower.state !== "missing" || outbox.of(id).some((entry) => entry.create))) {
    outbox.add({ ...prompt, sessionId: id, create: outbox.of(id).find((entry) => entry.create)?.create });
    return transcript.toEnd();
  }
  const sessionId = newId("ses");
  outbox.add({
    ...prompt,
    sessionId,
    create: { title: excerpt(prompt.text, TITLE_CHARACTERS), agent: composer.agent },
  });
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
  if (/^session\.(permission|tool\.(parked|woken))/.test(type)) needs.refresh();
  if (type === "session.permission.asked") announce(`${data.tool} needs approval.`);
  if (type === "session.step.recovered") announce("Recovered after a crash.");
  if (type === "session.status" && data.stopped) announce(data.error ? `Failed. ${data.error.message}` : "Stopped.");
  if (type === "session.step.ended" && data.final) {
    const texts = (data.parts ?? []).filter((part) => part.type === "text").map((part) => part.text);
    announce(`Answered. ${excerpt(texts.join(" "), 400)}`);
  }
}

connection.whenOpen(async () => {
  forgetOutage();
  server = await connection.call("server.info").catch(() => server);
  composer.offerAgents(server?.agents ?? []);
  repaint();
});
connection.addEventListener("state", repaint);
for (const source of [outbox, needs, titles]) source.addEventListener("change", repaint);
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
