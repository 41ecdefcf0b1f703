// What survives a reload of this tab. It belongs to whoever is signed in, and `forgetAll` ends it.
// Each path has its own entries, since each path may be another tenant.

import { showProblem } from "./notices.js";

const PREFIX = `tercet:${location.pathname}:`;
const memory = new Map();
/** The keys of what only this page holds. */
const unsaved = new Set();
let isForgotten = false;

export function recall(key) {
  if (memory.has(key)) return memory.get(key);
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + key)) ?? undefined;
  } catch {
    return undefined;
  }
}

/** `undefined` forgets the entry. Returns whether the browser has taken it. */
export function remember(key, value) {
  if (isForgotten) return true;
  memory.set(key, value);
  try {
    if (value === undefined) sessionStorage.removeItem(PREFIX + key);
    else sessionStorage.setItem(PREFIX + key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Remembers a person's unsent work, which `what` names if it cannot be kept. */
export function keep(key, value, what) {
  const wasSaved = !unsaved.has(key);
  const isSaved = remember(key, value) || value === undefined;
  noteUnsaved(key, !isSaved);
  if (wasSaved && !isSaved) warnUnsaved(what);
}

export function noteUnsaved(key, isUnsaved) {
  if (isUnsaved) unsaved.add(key);
  else unsaved.delete(key);
}

export function warnUnsaved(what) {
  showProblem(`This browser has no room to keep ${what}. Do not reload the page until it is sent.`);
}

export function holdsWork() {
  return keys().some((key) => /^(draft:|attached:|typed:|outbox$)/.test(key) && recall(key)?.length);
}

/** Leaves only `kept`. The page must be loaded again after this. */
export function forgetAll(kept = {}) {
  for (const key of keys()) remember(key, undefined);
  for (const [key, value] of Object.entries(kept)) remember(key, value);
  isForgotten = true;
}

function keys() {
  try {
    const stored = Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX));
    return [...memory.keys(), ...stored.map((key) => key.slice(PREFIX.length))];
  } catch {
    return [...memory.keys()];
  }
}

addEventListener("beforeunload", (event) => {
  if (!isForgotten && (unsaved.size || recall("outbox")?.length)) event.preventDefault();
});
