// Stopping a session's work, and carrying it on.

import { attempt } from "./notices.js";

export function stop(connection, session_id) {
  attempt("stop", connection.call("session.interrupt", { session_id }));
}

/** The reply comes when the work ends. The transcript tells that story, so only a refusal matters. */
export function resume(connection, session_id) {
  const isSent = connection.state === "open";
  const isUnderWay = async (error) =>
    error.type === "disconnected" ||
    (await connection.call("session.get", { session_id }).then(
      ({ status }) => status === "running",
      () => true,
    ));
  const ignoreOutage = async (error) =>
    (isSent && error.transient && (await isUnderWay(error))) || Promise.reject(error);
  attempt("resume", connection.call("session.resume", { session_id }).catch(ignoreOutage));
}
