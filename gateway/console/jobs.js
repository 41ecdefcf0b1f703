// What a log says of work in the background. It is read from the messages, so that a fork says the same.

const CALL_STARTED = "Under way in the background, ";
const COMMAND_STARTED = "Running in the background. ";
const CALL_ENDED = /^\[The background call (\S+) of (\S+) (has succeeded|has failed|did not end well)/;
const COMMAND_ENDED = /^The background command (\S+) \(`/;
const EXITED = /^\[(Exit status|Ended by signal) \d+\.\]$/;
const CALL_STATUSES = { "has succeeded": "succeeded", "has failed": "failed", "did not end well": "unknown" };

export function startsInBackground(call, output) {
  if (call?.name === "shell") return call.arguments.background === true && output.startsWith(COMMAND_STARTED);
  return output.startsWith(CALL_STARTED);
}

/** `{callId, title, status, lastWords?}`, if an input is Tercet's notice that such work has ended. */
export function endingIn({ synthetic, text }) {
  if (!synthetic) return undefined;
  const [, callId, tool, verdict] = CALL_ENDED.exec(text) ?? COMMAND_ENDED.exec(text) ?? [];
  if (!callId) return undefined;
  if (tool) return { callId, title: `The background call of ${tool} ${verdict}`, status: CALL_STATUSES[verdict] };
  const last = text.slice(text.lastIndexOf("\n") + 1);
  const status = last === "[Exit status 0.]" ? "succeeded" : EXITED.test(last) ? "failed" : "unknown";
  return { callId, title: "A background command has ended", status, lastWords: last.replace(/^\[|\]$/g, "") };
}
