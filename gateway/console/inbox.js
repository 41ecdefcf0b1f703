// Prompts that are not in the transcript yet, in the order that they will run: the session's inbox, then this tab's.

import { oriented } from "./direction.js";
import { byId, h, keyed, setText } from "./dom.js";
import { excerpt, moment } from "./format.js";
import { attempt } from "./notices.js";
import { steadyRows } from "./steady.js";
import { prose } from "./text.js";

const rank = ({ at, delivery }) => (at ? 2 : delivery === "queue" ? 1 : 0);
const byTurn = (one, other) =>
  rank(one) - rank(other) || (one.at ?? "").localeCompare(other.at ?? "") || one.seq - other.seq;

export function inboxView({ connection, repaint }, composer, actions) {
  const arrange = steadyRows(byId("inbox"), repaint);
  const show = keyed(byId("inputs"), row, (each) => `${each.id} ${each.sessionId} ${each.refusal ?? each.delay}`);
  let session;

  function row(input) {
    const { id, text, sessionId, refusal, delay, attachments = [] } = input;
    const tag = h("span.tag");
    const gist = excerpt(text, 200);
    const cancel = () => attempt("cancel", connection.call("input.cancel", { session_id: session.id, id }));
    // A prompt with no answer at all may have been admitted, so it cannot be taken back here.
    const reason = refusal ?? delay;
    const [name, onclick] = reason
      ? ["Edit", () => actions.takeBack(session, input)]
      : sessionId
        ? []
        : ["Cancel", cancel];
    const whole = h("details.gist", null, h("summary", { dir: "auto", title: "Show all of it" }, oriented(gist)));
    whole.addEventListener("toggle", () => whole.append(prose(text)), { once: true });
    const node = h(
      reason ? "li.refused" : "li",
      null,
      tag,
      whole,
      name && h("button.quiet", { onclick, ariaLabel: `${name}: ${gist}` }, name),
      attachments.length > 0 && h("span.hint.below", null, `With ${attachments.map((each) => each.name).join(", ")}`),
      reason && h("span.error.below", { role: "alert" }, reason),
    );
    const update = (input) => {
      setText(tag, label(input));
      node.inert = Boolean(input.isGone);
    };
    return { node, update };
  }

  function label({ sessionId, refusal, delay, held, delivery, at, isGone }) {
    if (isGone) return "Gone";
    if (refusal) return "Refused";
    if (delay) return "Retrying";
    if (sessionId) return connection.state === "open" ? "Sending" : "Unsent";
    if (at) return moment(at);
    return held && !session?.busy ? "Held" : delivery === "queue" ? "Queued" : "Steer";
  }

  return (shown, unsent) => {
    session = shown;
    const inputs = [
      ...[...(session?.inputs.values() ?? [])].sort(byTurn),
      ...unsent.filter(({ id }) => !session?.inputs.has(id)),
    ];
    const hadFocus = byId("inbox").contains(document.activeElement);
    show(arrange(inputs, inputs.length ? session?.id : Symbol()));
    byId("inbox").hidden = !inputs.length;
    if (hadFocus && document.activeElement === document.body) composer.focus();
  };
}
