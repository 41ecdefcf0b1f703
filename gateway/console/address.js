// The address bar. `#/ID` names a session, and any other fragment is a token.

import { recall, remember } from "./storage.js";

export const sessionLink = (id) => `#/${id ?? ""}`;
export const isNeedsPage = () => location.hash === "#/needs";
export const addressedSession = () => /^#\/(ses_[\w.:-]{1,120})$/.exec(location.hash)?.[1] ?? null;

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
