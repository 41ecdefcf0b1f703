// A copied message as the events that would have made it, so that one fold shows a fork and its source alike.

/** What the model is told of corrected arguments. In the source it is no part of the call's output. */
const CORRECTION = /\n\[Whoever approved this call changed its arguments to: [^\n]*\]$/;

/** What stands for an input that made a call. A copy of it does not name the tool otherwise. */
const DIRECT_CALL = /^\[The application calls the tool ([\w.-]+)\.\]$/;

export const toolCalledBy = (text) => DIRECT_CALL.exec(text)?.[1];

const event = (tag, data, time) => ({ type: `session.${tag}`, data, time });

export function eventsOfCopy({ message, asides = [] }, time) {
  if (message.role === "assistant") return ofAnswer(message, asides);
  return message.role === "user" ? [...ofPrompt(message, time), ...asides] : asides;
}

function ofPrompt({ id, parts, files, synthetic, created_at }, time) {
  const text = parts.map((part) => part.text ?? "").join("");
  const images = parts.filter((part) => part.type === "image");
  return [
    event("prompt.admitted", { id, text, images, files, synthetic, tool: toolCalledBy(text) }, created_at ?? time),
    event("prompt.promoted", { id }),
  ];
}

function ofAnswer({ id, parts, finish, error }, asides) {
  const calls = parts.filter((part) => part.type === "tool");
  const said = parts.filter((part) => part.type !== "tool");
  const end = asides.find(({ type }) => type === "session.step.ended");
  const called = ({ id, ...call }) => ({ ...call, call_id: id });
  return [
    event("step.started", { message_id: id }),
    event(error ? "step.failed" : "step.ended", { final: !calls.length, ...end?.data, parts: said, finish, error }),
    ...calls.map((call) => event("tool.called", { ...called(call), position: parts.indexOf(call) })),
    ...asides.filter((aside) => aside !== end),
    // This changes nothing of a call that an aside has ended.
    ...calls.map(({ id, status, output = "", error = "", files }) =>
      status === "failed"
        ? event("tool.failed", { call_id: id, error })
        : event("tool.succeeded", { call_id: id, output: output.replace(CORRECTION, ""), files }),
    ),
  ];
}
