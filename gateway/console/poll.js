// Refreshing what the server does not push.

import { RpcError } from "./connection.js";

const SOON_MS = 100;
const REST_FACTOR = 4;
const MAX_PAGE = 1000;

/**
 * Calls `refresh` at intervals while the connection is open and the tab is in view, one call at a time.
 * A slow answer lengthens the interval, to spare the server. With `hiddenMs`, it goes on while the tab is hidden.
 * Returns a function that asks for a call now.
 */
export function poll(connection, intervalMs, refresh, hiddenMs) {
  let timer;
  let running = false;
  let again = false;

  async function run() {
    clearTimeout(timer);
    again = running;
    if (running || connection.state !== "open" || (document.hidden && !hiddenMs)) return;
    running = true;
    const start = performance.now();
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof RpcError)) throw error;
    } finally {
      running = false;
      const rest = Math.max(document.hidden ? hiddenMs : intervalMs, REST_FACTOR * (performance.now() - start));
      timer = setTimeout(run, again ? SOON_MS : rest);
    }
  }

  connection.whenOpen(run);
  document.addEventListener("visibilitychange", run);
  return run;
}

/** The first `wanted` entries of a paged list, as one page. `field` names the entries in an answer. */
export async function readPages(connection, method, params, field, wanted) {
  const entries = [];
  let page = {};
  do {
    const limit = Math.min(wanted - entries.length, MAX_PAGE);
    page = await connection.call(method, { ...params, cursor: page.cursor, limit });
    entries.push(...page[field]);
  } while (page.cursor && entries.length < wanted);
  return { ...page, [field]: entries };
}
