// Prompts that are not in the transcript yet, in the order that they will run: the session's inbox, then this tab's.

import { byId, h, keyed, setText } from "./dom.js";
import { excerpt, moment } from "./format.js";
import { attempt } from "./notices.js";
import { longText } from "./text.js";

export function inboxView(connection, outbox, composer, repaint) {
  let session;
  let listed = [];

  function row({ id, text, sessionId, refusal, delay }) {
    const tag = h("span.tag");
    const gist = excerpt(text, 200);
    const cancel = () => attempt("cancel", connection.call("input.cancel", { session_id: session.id, id }));
    const edit = () => {
      composer.insert(text);
      outbox.remove(id);
    };
    // A prompt with no answer at all may have been admitted, so it cannot be taken back here.
    const reason = refusal ?? delay;
    const [name, onclick] = reason ? ["Edit", edit] : sessionId ? [] : ["Cancel", cancel];
    const whole = h("details.gist", null, h("summary", { dir: "auto", title: "Show all of it" }, gist));
    whole.addEventListener("toggle", () => whole.append(longText(text)), { once: true });
    const button = name && h("button.quiet", { onclick, ariaLabel: `${name}: ${gist}` }, name);
    const node = h(
      reason ? "li.refused" : "li",
      null,
      tag,
      whole,
      button,
      reason && h("span.error", { role: "alert" }, reason),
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
    return held && !session.busy ? "Held" : delivery === "queue" ? "Queued" : "Steer";
  }

  const show = keyed(byId("inputs"), row, (each) => `${each.id} ${each.sessionId} ${each.refusal ?? each.delay}`);
  const rank = ({ at, delivery }) => (at ? 2 : delivery === "queue" ? 1 : 0);
  const byTurn = (one, other) =>
    rank(one) - rank(other) || (one.at ?? "").localeCompare(other.at ?? "") || one.seq - other.seq;
  const isUnderPointer = () => matchMedia("(hover: hover)").matches && byId("inbox").matches(":hover");
  byId("inbox").onpointerleave = repaint;

  return (shown, unsent) => {
    const inputs = [
      ...[...(shown?.inputs.values() ?? [])].sort(byTurn),
      ...unsent.filter(({ id }) => !shown?.inputs.has(id)),
    ];
    // While the pointer is here, a row that has gone keeps its place, so that no other moves under it.
    if (shown === session && inputs.length && isUnderPointer())
      for (const [index, each] of listed.entries())
        if (!each.sessionId && !inputs.some(({ id }) => id === each.id))
          inputs.splice(index, 0, { ...each, isGone: true });
    [session, listed] = [shown, inputs];
    const hadFocus = byId("inbox").contains(document.activeElement);
    show(inputs);
    byId("inbox").hidden = !inputs.length;
    if (hadFocus && !byId("inbox").contains(document.activeElement)) composer.focus();
  };
}
