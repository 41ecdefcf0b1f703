// What surrounds a transcript: the header, the state of the connection, and what shows in a transcript's place.

import { setOriented } from "./direction.js";
import { byId, setText } from "./dom.js";
import { clockTime, excerpt, number, statusName } from "./format.js";

const LINK_STATES = {
  connecting: ["idle", "Connecting", ""],
  open: ["up", "Connected", ""],
  offline: [
    "waiting",
    "Reconnecting",
    "The server cannot be reached. Reconnecting… Prompts that you send now will wait for it.",
  ],
};

/** `needed` counts what needs a person in all sessions. */
export function paintHeader(session, title, needed, doesSubagentAsk) {
  const asks = Boolean(session?.asking.length || doesSubagentAsk);
  const doing = session?.stopping ? "Stopping" : session?.compacting && "Compacting";
  setOriented(byId("title"), (byId("title").title = title));
  setText(byId("status"), (!asks && doing) || (statusName(session?.status, asks, session?.isRateLimited) ?? ""));
  byId("status").hidden = !session;
  byId("status").dataset.status = asks || session?.isRateLimited ? "waiting" : (session?.status ?? "");
  byId("sidebar-toggle").classList.toggle("marked", needed > 0);
  document.title = `${needed ? `(${number(needed)}) Needs you · ` : ""}${session ? `${excerpt(title, 60)} · ` : ""}Tercet`;
}

export function paintRateLimit(session) {
  const until = session?.history.delayedUntil;
  const when = until ? `It tries again at ${clockTime(until)}.` : "It goes on when its turn comes.";
  byId("rate-limit").hidden = !session?.isRateLimited;
  setText(byId("rate-limit-text"), `This session waits for its model's rate limit. ${when}`);
}

export function paintLink({ state, server, mayApprove }) {
  const [tone, name, explanation] = LINK_STATES[state] ?? LINK_STATES.connecting;
  byId("app").dataset.link = state;
  byId("app").dataset.caller = !mayApprove ? "user" : server.user ? "approver" : "operator";
  byId("link").dataset.status = tone;
  setText(byId("link"), name);
  setText(byId("version"), server ? `v${server.version}` : "");
  setText(byId("offline"), explanation);
  byId("offline").hidden = !explanation;
}

export function paintWelcome(shown, sessionsModel, server) {
  const model = sessionsModel ?? server?.model;
  const isTour = model === "demo" && !server?.user;
  const demo = "This is the demo model: a few fixed rules, with no key and no network. Try one of these.";
  byId("welcome").hidden = !shown || !model;
  byId("tour").hidden = !isTour;
  setText(byId("welcome-model"), isTour ? demo : `Write a prompt to start with ${model}.`);
}

export function paintPlaceholder({ id, session, error, isMissing }, hasUnsent) {
  const fault = isMissing ? "There is no such session. A prompt will start a new one." : error?.message;
  byId("placeholder").hidden = !id || Boolean(session) || hasUnsent;
  setText(byId("placeholder"), fault ?? "Loading…");
}
