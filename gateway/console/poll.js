// Refreshing what the server does not push.

import { RpcError } from "./connection.js";

/**
 * Calls `refresh` at intervals while the connection is open and the tab is in view, one call at a time.
 * With `hiddenMs`, it goes on at that interval while the tab is hidden.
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
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof RpcError)) throw error;
    } finally {
      running = false;
      timer = setTimeout(run, again ? 100 : document.hidden ? hiddenMs : intervalMs);
    }
  }

  connection.whenOpen(run);
  document.addEventListener("visibilitychange", run);
  return run;
}
