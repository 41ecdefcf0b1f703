"""Reads of a log at a cut: where a user message is, what stood before it, and which calls came after it."""

from typing import Any

import orjson

from tercet.actors.session.machine.folds.history import leaves_unanswered
from tercet.actors.session.machine.titles import is_taken_from
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql, one
from tercet.schema import events
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.messages import Message

_CALL_EVENTS = (events.ToolCalled.tag, events.ToolStarted.tag, events.ToolFailed.tag, events.MessageCopied.tag)


def position(sql: Sql, session_id: str, message_id: str) -> int:
    """The sequence number of a user message that is in the history."""
    statement = (
        "SELECT promoted_seq FROM session_input WHERE id = ? AND session_id = ? AND promoted_seq IS NOT NULL "
        "UNION ALL SELECT seq FROM message WHERE id = ? AND session_id || '' = ?"
    )
    for (seq,) in list(sql.execute(statement, (message_id, session_id) * 2)):
        if (message := _message_at(sql, session_id, seq)) and message.role != "user":
            raise InvalidParams(f"before must be the id of a user message, and {message_id} is the {message.role}'s")
        if message:
            return int(seq)
    raise NotFound(f"{session_id} has no message {message_id}: it may be pending, cancelled or already reverted")


def revert_to(sql: Sql, session_id: str, before: str) -> events.Reverted:
    """The event that takes the history back to just before a user message.

    What is not found between the cut and the last revert before it is as that revert left it.
    """
    cut = position(sql, session_id, before)

    def latest(kind: type[events.EventData], after: int, having: str = "") -> tuple[int, Any]:
        statement = "SELECT seq, data FROM event WHERE session_id = ? AND seq > ? AND seq < ? AND type = ? "
        end = cut
        while row := one(sql.execute(f"{statement} ORDER BY seq DESC LIMIT 1", (session_id, after, end, kind.tag))):
            end, data = row[0], orjson.loads(row[1])
            if not having or having in data:
                return end, data
        return 0, {}

    def earlier(statement: str) -> int:
        row = one(sql.execute(f"{statement} ORDER BY m.seq DESC LIMIT 1", (session_id, cut)))
        return int(row[0]) if row else 0

    with queries.reading(session_id):
        floor, left = latest(events.Reverted, 0)
        context = latest(events.ContextUpdated, floor)[0] or left.get("context_seq", 0)
        baseline = latest(events.ContextUpdated, floor, "baseline")[0] or left.get("baseline_seq", 0)
        compaction = latest(events.CompactionEnded, floor)[0] or left.get("compaction_seq", 0)
    within = "WHERE m.session_id = ? AND m.seq < ?"
    logged = f"FROM message m JOIN event e ON e.session_id = m.session_id AND e.seq = m.seq {within}"
    step = earlier(f"SELECT m.seq {logged} AND e.type IN ('step.ended', 'step.failed', 'step.interrupted')")
    metadata = earlier(
        "SELECT i.has_metadata * i.admitted_seq FROM message m JOIN session_input i "
        f"ON i.session_id = m.session_id AND i.admitted_seq = m.admitted_seq {within} AND i.synthetic = 0"
    )
    left_over = (step, context, baseline, compaction, metadata, _is_owed(sql, session_id, cut))
    return events.Reverted(before, cut, *left_over, gave_title(sql, session_id, cut))


def gave_title(sql: Sql, session_id: str, seq: int) -> bool:
    """Whether the message at `seq` is the user's first, and the session's title was taken from it."""
    earlier = "SELECT 1 FROM message WHERE session_id = ? AND seq < ? AND admitted_seq IS NOT NULL LIMIT 1"
    if one(sql.execute(earlier, (session_id, seq))) or not (message := _message_at(sql, session_id, seq)):
        return False
    return is_taken_from(queries.head(sql, session_id).title, message.text)


def started_calls(sql: Sql, session_id: str, seqs: range) -> list[tuple[events.ToolCalled, bool]]:
    """The calls that started within `seqs`, each with whether it is known to have failed.

    Of their arguments, only `path` is kept.
    """
    statement = (
        f"SELECT seq, type, data FROM event WHERE session_id = ? AND seq > ? AND seq < ? AND type IN {_CALL_EVENTS} "
        "ORDER BY seq LIMIT 64"
    )
    called, started, after = dict[str, events.ToolCalled](), dict[str, bool](), seqs.start
    while page := list(sql.execute(statement, (session_id, after, seqs.stop))):
        with queries.reading(session_id):
            for _, tag, text in page:
                id = (data := orjson.loads(text)).get("call_id")
                if tag == events.MessageCopied.tag:
                    for part in data["message"].get("parts", ()):
                        if part["type"] == "tool" and part["name"] != FINAL_ANSWER:
                            called[part["id"]] = _brief(part["id"], part | {"idempotent": True})
                            started[part["id"]] = part["status"] == "failed"
                elif tag == events.ToolCalled.tag:
                    called[id] = _brief(id, data)
                elif tag == events.ToolStarted.tag or id in started:
                    started[id] = tag == events.ToolFailed.tag and not data.get("unknown")
        after = page[-1][0]
    return [(called[id], has_failed) for id, has_failed in started.items() if id in called]


def _brief(id: str, data: Any) -> events.ToolCalled:
    path = {name: value for name, value in data.get("arguments", {}).items() if name == "path"}
    return events.ToolCalled(
        id, data["name"], path, 0, data.get("idempotent", False), answers_with=data.get("answers_with")
    )


def _is_owed(sql: Sql, session_id: str, cut: int) -> bool:
    statement = "SELECT seq FROM message WHERE session_id = ? AND seq < ? ORDER BY seq DESC LIMIT 1"
    while row := one(sql.execute(statement, (session_id, cut))):
        if (message := _message_at(sql, session_id, cut := row[0])) and message.role != "system":
            return leaves_unanswered(message)
    return False


def _message_at(sql: Sql, session_id: str, seq: int) -> Message | None:
    return next((each for each in queries.messages(sql, session_id, seq - 1, 1)[0] if each.seq == seq), None)
