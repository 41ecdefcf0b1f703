// The address bar. `#/SESSION` names a session, `#/SESSION/MESSAGE` a message in it, and any other fragment is a token.

import { recall, remember } from "./storage.js";

const ADDRESS = /^#\/(ses_[\w.:-]{1,120})(?:\/([^/]+))?$/;

export const sessionLink = (id, messageId) => `#/${id ?? ""}${messageId ? `/${messageId}` : ""}`;
export const isNeedsPage = () => location.hash === "#/needs";
export const isUsagePage = () => location.hash === "#/usage";
export const addressedSession = () => ADDRESS.exec(location.hash)?.[1] ?? null;
export const addressedMessage = () => ADDRESS.exec(location.hash)?.[2] ?? null;

/** Returns the token in the address, if there is one, and removes it from the address and its history entry. */
export function takeToken() {
  if (location.hash.length < 2 || location.hash.startsWith("#/")) {
    remember("session", addressedSession());
    return null;
  }
  const token = tokenIn(location.hash);
  history.replaceState(null, "", sessionLink(recall("session")));
  return token;
}

/** The token in `text`, which is what the server printed, a link, or the token alone. */
export function tokenIn(text) {
  const token = /^(?:(?:console at )?https?:\/\/[^#]*)?#(.*)/m.exec(text.trim())?.[1];
  if (token === undefined) return text.trim();
  try {
    return decodeURIComponent(token);
  } catch {
    return token;
  }
}
