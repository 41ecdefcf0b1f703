// Puts the console together. Every change of state asks for one paint, and a paint reads the state afresh.

import { addressedMessage, addressedSession, isNeedsPage, isUsagePage, sessionLink } from "./address.js";
import { Background } from "./background.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { detailsView } from "./details.js";
import { byId, paced } from "./dom.js";
import { familyView } from "./family.js";
import { Follower } from "./follower.js";
import { excerpt } from "./format.js";
import { paintHeader, paintLink, paintPlaceholder, paintRateLimit, paintWelcome } from "./frame.js";
import { newId } from "./ids.js";
import { inboxView } from "./inbox.js";
import { needsPage } from "./needs-page.js";
import { Needs, needCards } from "./needs.js";
import { announce, forgetOutage, showProblem } from "./notices.js";
import { Outbox } from "./outbox.js";
import { arrangePanels } from "./panels.js";
import { redoActions } from "./redo.js";
import { schedulesView } from "./schedules.js";
import { Sidebar } from "./sidebar.js";
import { signIn } from "./signin.js";
import { TITLE_CHARACTERS, Titles } from "./titles.js";
import { Transcript } from "./transcript.js";
import { showTree } from "./tree.js";
import { usagePage } from "./usage-page.js";

const connection = new Connection();
const repaint = paced(paint);
const titles = new Titles(connection);
const context = { connection, titles, repaint };
const outbox = new Outbox(connection);
const follower = new Follower(connection);
const needs = new Needs(connection, {});
/** Those of the open session and its subagents. */
const nearNeeds = new Needs(connection, null);
const sidebar = new Sidebar(connection, outbox, titles, needs);
const composer = new Composer(connection, send);
const actions = redoActions(connection, outbox, composer, open);
const background = new Background(connection, follower, nearNeeds);
const transcript = new Transcript({ connection, actions, background }, follower);
const showNeeds = needsPage(needs, context);
const showUsage = usagePage(connection, repaint);
const showNearNeeds = needCards(byId("related"), context);
const showInbox = inboxView(context, composer, actions);
const showDetails = detailsView(connection, actions);
const showSchedules = schedulesView(connection, follower);
const showFamily = familyView(connection, titles, nearNeeds);
let shownAddress;

/** The name of the page that is shown in a session's place, if one is. */
const pageName = () => (isNeedsPage() ? "Needs you" : isUsagePage() ? "Usage" : null);

function paint() {
  if (byId("app").hidden) return;
  const { id, session } = follower;
  const unsent = outbox.of(id);
  const title = session ? titles.of(session.overview.session) : (unsent[0]?.create?.title ?? id ?? "New session");
  nearNeeds.narrowTo(needs.count || nearNeeds.count ? session?.id : undefined);
  // The session's own waits have their cards in its transcript.
  const near = nearNeeds.list?.filter((need) => need.session.id !== id || ["budget", "cut_off"].includes(need.kind));
  paintHeader(
    session,
    pageName() ?? title,
    needs.count,
    near?.some((need) => need.session.id !== id),
  );
  paintLink(connection);
  paintRateLimit(session);
  background.render(session);
  const isBlank = session ? !session.items.length && session.backlog.isEmpty : !id && !pageName();
  paintWelcome(isBlank, session?.overview.session.model, connection.server);
  paintPlaceholder(follower, unsent.length > 0);
  showNeeds();
  showUsage();
  showNearNeeds(near, id);
  byId("composer").hidden = Boolean(pageName());
  composer.render(session);
  showInbox(session, unsent);
  for (const show of [showDetails, showSchedules, showFamily]) show(session);
  transcript.render(session);
}

function send(prompt) {
  const create = outbox.of(follower.id).find((entry) => entry.create)?.create;
  if (follower.id && (create || !follower.isMissing)) {
    outbox.add({ ...prompt, sessionId: follower.id, create });
    return transcript.toEnd();
  }
  const sessionId = newId("ses");
  const title = excerpt(prompt.text, TITLE_CHARACTERS);
  outbox.add({ ...prompt, sessionId, create: { title, agent: composer.agent } });
  open(sessionId);
}

function open(sessionId) {
  location.hash = sessionLink(sessionId);
  navigate();
}

function navigate() {
  if (location.hash === shownAddress) return;
  shownAddress = location.hash;
  const id = addressedSession();
  showProblem("");
  transcript.seek(addressedMessage());
  if (id !== follower.id) follower.follow(id);
  composer.openDraft(id);
  sidebar.select(id);
  repaint();
}

function refreshNeeds() {
  needs.refresh();
  nearNeeds.refresh();
}

function report({ session_id, type, data }) {
  if (type === "session.status" || type === "session.updated") sidebar.refresh();
  if (type === "session.reverted") titles.forget(session_id);
  if (/^session\.(status|permission|tool\.(parked|woken))/.test(type)) refreshNeeds();
  if (type === "session.permission.asked") announce(`${data.tool} needs approval.`);
  if (type === "session.step.recovered") announce("Recovered after a crash.");
  if (type === "session.status" && data.stopped) announce(data.error ? `Failed. ${data.error.message}` : "Stopped.");
  if (type === "session.step.ended" && data.final) {
    const texts = (data.parts ?? []).filter((part) => part.type === "text").map((part) => part.text);
    announce(`Answered. ${excerpt(texts.join(" "), 400)}`);
  }
}

connection.whenOpen(() => {
  forgetOutage();
  composer.offerAgents(connection.server.agents);
});
connection.addEventListener("state", repaint);
for (const source of [outbox, follower, needs, nearNeeds, titles, background]) source.addEventListener("change", repaint);
outbox.addEventListener("admitted", () => {
  if (!follower.session) follower.follow(follower.id);
  sidebar.refresh();
});
follower.addEventListener("news", ({ detail }) => report(detail));
addEventListener("answer", refreshNeeds);
byId("skip").onclick = () => (pageName() ? byId("scroller") : composer).focus();
byId("new-session").addEventListener("click", () => requestAnimationFrame(() => composer.focus()));
for (const button of document.querySelectorAll("[data-prompt]"))
  button.onclick = () => composer.insert(button.dataset.prompt);

arrangePanels(showTree(connection));
signIn(connection, () => {
  composer.focus();
  repaint();
});
addEventListener("hashchange", navigate);
navigate();
