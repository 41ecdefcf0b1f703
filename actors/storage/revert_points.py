"""Reads of a log at a cut: where a user message is, what stood before it, and which calls came after it."""

from collections.abc import Iterator
from typing import TypeVar

import orjson
from attrs import evolve

from tercet.actors.session.machine.folds.history import leaves_unanswered
from tercet.actors.session.machine.titles import is_taken_from
from tercet.actors.storage import log, past_calls, queries
from tercet.actors.storage.engines.database import Sql, one
from tercet.schema import events
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.messages import Message, ToolPart, is_prompt

D = TypeVar("D", bound=events.EventData)

MAX_NOTICED_CALLS = 50
_NOTICE = (
    "A part of this conversation was taken back. These calls were made in it, and have not been undone. "
    "Do not make them again unless the user wants them to happen twice:"
)
_RESULTS_NOTICE = (
    "These calls are no longer under way in the background. The messages with their results were taken back:"
)
_ENDS: dict[str | None, str] = {
    "succeeded": "succeeded",
    "unknown": "may have taken effect",
    "partial": "failed after some of its steps",
    "failed": "failed",
    None: "did not run",
}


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
    """The event that takes the history back to just before a user message."""
    return _revert_at(sql, session_id, before, position(sql, session_id, before))


def regeneration(sql: Sql, session_id: str, message_id: str | None) -> events.Reverted | None:
    """The event that takes away a user message's answer, if it has one. Calls whose effects may stand are kept."""
    start = _latest_prompt(sql, session_id) if message_id is None else position(sql, session_id, message_id)
    standing = {call.data.call_id for call in past_calls.standing(sql, session_id, range(start, log.END))}
    first_to_go = None
    for message in _messages_after(sql, session_id, start):
        if any(isinstance(part, ToolPart) and part.id in standing for part in message.parts):
            first_to_go = None
        elif message.role != "system":
            first_to_go = first_to_go or message
        if is_prompt(message):
            break
    if first_to_go is None:
        return None
    return evolve(_revert_at(sql, session_id, first_to_go.id, first_to_go.seq), regenerates=True)


def _revert_at(sql: Sql, session_id: str, before: str, cut: int) -> events.Reverted:
    """What is not found between the cut and the last revert before it is as that revert left it."""

    def latest(kind: type[D], before: int = cut) -> log.Entry[D] | None:
        return log.first(sql, session_id, range(floor, before), kind, newest_first=True)

    def earlier(statement: str) -> int:
        row = one(sql.execute(f"{statement} ORDER BY m.seq DESC LIMIT 1", (session_id, cut)))
        return int(row[0]) if row else 0

    floor, left = 0, events.Reverted(before, 0)
    if revert := latest(events.Reverted):
        floor, left = revert.seq, revert.data
    context = baseline = latest(events.ContextUpdated)
    while baseline and baseline.data.baseline is None:
        baseline = latest(events.ContextUpdated, baseline.seq)
    compaction = latest(events.CompactionEnded)
    within = "WHERE m.session_id = ? AND m.seq < ?"
    logged = f"FROM message m JOIN event e ON e.session_id = m.session_id AND e.seq = m.seq {within}"
    step = earlier(f"SELECT m.seq {logged} AND e.type IN ('step.ended', 'step.failed', 'step.interrupted')")
    metadata = earlier(
        "SELECT i.has_metadata * i.admitted_seq FROM message m JOIN session_input i "
        f"ON i.session_id = m.session_id AND i.admitted_seq = m.admitted_seq {within} AND i.synthetic = 0"
    )
    return events.Reverted(
        before,
        cut,
        message_seq=step,
        context_seq=context.seq if context else left.context_seq,
        baseline_seq=baseline.seq if baseline else left.baseline_seq,
        compaction_seq=compaction.seq if compaction else left.compaction_seq,
        metadata_seq=metadata,
        unanswered=_is_owed(sql, session_id, cut),
        clears_title=gave_title(sql, session_id, cut),
        notice=_notice(sql, session_id, cut),
    )


def gave_title(sql: Sql, session_id: str, seq: int) -> bool:
    """Whether the message at `seq` is the user's first, and the session's title was taken from it."""
    earlier = "SELECT 1 FROM message WHERE session_id = ? AND seq < ? AND admitted_seq IS NOT NULL LIMIT 1"
    if one(sql.execute(earlier, (session_id, seq))) or not (message := _message_at(sql, session_id, seq)):
        return False
    return is_taken_from(queries.head(sql, session_id).title, message.text)


def _notice(sql: Sql, session_id: str, cut: int) -> str | None:
    seqs = range(cut, log.END)
    children = past_calls.reported_children(sql, session_id, seqs)
    ended = [call for id in children for call in past_calls.asked(sql, id, range(log.END))[:1]]
    lists = [(_NOTICE, past_calls.standing(sql, session_id, seqs)), (_RESULTS_NOTICE, ended)]
    return "\n\n".join(_listed(heading, calls) for heading, calls in lists if calls) or None


def _listed(heading: str, calls: list[past_calls.PastCall]) -> str:
    lines = [
        f"- {call.data.name}({orjson.dumps(call.arguments).decode():.500}), which {_ENDS[call.end]}"
        for call in calls[-MAX_NOTICED_CALLS:]
    ]
    if len(calls) > MAX_NOTICED_CALLS:
        lines.append(f"- and {len(calls) - MAX_NOTICED_CALLS:,} earlier calls")
    return "\n".join([heading, *lines])


def not_reverted(sql: Sql, session_id: str, seqs: range) -> list[range]:
    """The stretches of `seqs` that no revert has taken back, oldest first."""
    stretches = []
    while revert := log.first(sql, session_id, seqs, events.Reverted, newest_first=True):
        stretches.append(range(revert.seq, seqs.stop))
        seqs = range(seqs.start, revert.data.from_seq)
    return [seqs, *reversed(stretches)]


def _is_owed(sql: Sql, session_id: str, cut: int) -> bool:
    last = next((each for each in _messages_before(sql, session_id, cut) if each.role != "system"), None)
    return last is not None and leaves_unanswered(last)


def _latest_prompt(sql: Sql, session_id: str) -> int:
    for message in _messages_before(sql, session_id, log.END):
        if is_prompt(message):
            return message.seq
    raise NotFound(f"{session_id} has no user message to answer again")


def _messages_before(sql: Sql, session_id: str, seq: int) -> Iterator[Message]:
    """Newest first."""
    statement = "SELECT seq FROM message WHERE session_id = ? AND seq < ? ORDER BY seq DESC LIMIT 1"
    while row := one(sql.execute(statement, (session_id, seq))):
        if message := _message_at(sql, session_id, seq := row[0]):
            yield message


def _messages_after(sql: Sql, session_id: str, seq: int) -> Iterator[Message]:
    while page := queries.messages(sql, session_id, seq, 64)[0]:
        yield from page
        seq = page[-1].seq


def _message_at(sql: Sql, session_id: str, seq: int) -> Message | None:
    return next((each for each in queries.messages(sql, session_id, seq - 1, 1)[0] if each.seq == seq), None)
