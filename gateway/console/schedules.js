// A session's schedules, which only the operator sees.

import { byId, h, keyed, setText } from "./dom.js";
import { excerpt, moment } from "./format.js";
import { attempt } from "./notices.js";
import { poll } from "./poll.js";

const REFRESH_MS = 30_000;

export function schedulesView(connection, follower) {
  const show = keyed(byId("schedules"), row, ({ id, cron, timezone, text }) =>
    JSON.stringify([id, cron, timezone, text]),
  );
  let sessionId;

  const refresh = poll(connection, REFRESH_MS, async () => {
    const session_id = sessionId;
    if (!session_id || connection.server.user) return;
    const { schedules } = await connection.call("schedule.list", { session_id });
    if (session_id !== sessionId) return;
    show(schedules);
    byId("schedules-section").hidden = !schedules.length;
  });
  follower.addEventListener("news", ({ detail }) => detail.type.startsWith("session.schedule.") && refresh());

  function row({ id, cron, timezone, text }) {
    const next = h("span.hint");
    const onclick = () =>
      attempt("end the schedule", connection.call("schedule.delete", { session_id: sessionId, id }));
    const when = h("div", null, h("code", null, cron), ` ${timezone}`);
    const words = h("span", null, h("div", { dir: "auto" }, excerpt(text, 80)), when, next);
    const node = h("li", null, words, h("button.quiet", { onclick, ariaLabel: `End the schedule ${id}` }, "End"));
    return { node, update: ({ next_at }) => setText(next, ` Next: ${moment(next_at)}`) };
  }

  return (session) => {
    if (session?.id === sessionId) return;
    sessionId = session?.id;
    byId("schedules-section").hidden = true;
    refresh();
  };
}
