// Telling the user: problems in view, and progress to a screen reader.

import { byId } from "./dom.js";

export function announce(text) {
  byId("announcer").textContent = text;
}

export function showProblem(text, isOfOutage = false) {
  byId("problem").dataset.outage = isOfOutage;
  byId("problem-text").textContent = text;
  byId("problem").hidden = !text;
}

/** Returns what `promise` gives, or `undefined` after it has shown why `what` failed. */
export async function attempt(what, promise) {
  showProblem("");
  try {
    return await promise;
  } catch (error) {
    showProblem(`Could not ${what}. ${error.message}`, error.transient);
    return undefined;
  }
}

export function forgetOutage() {
  if (byId("problem").dataset.outage === "true") showProblem("");
}

/** Whether the user chose to go ahead. Leaving the session that a dialog is about closes it. */
export function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

addEventListener("hashchange", () => document.querySelector("dialog[open]")?.close(""));
byId("dismiss").onclick = () => showProblem("");
