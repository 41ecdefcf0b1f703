"""Writes a batch's notices, a row for each feed, in the batch's own transaction.

A notice's place in its session is `seq`, the event that it tells of, and then `part`, an event of its input or call.
That of an answer or a stop holds no text: it points at the deciding event and at the input's promotion. The log says
which inputs those are, so a restart in mid-turn loses none. Every other notice has its `data`.
"""

import hashlib
from collections.abc import Iterable, Iterator

from attrs import frozen

from tercet.actors.session.machine import outcome
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage.engines.database import Row, Sql, insert
from tercet.schema import codec, events
from tercet.schema.values import Outcome, Wait

_INSERT = "INSERT INTO notice (session_id, log, owner, created_at, seq, feed, held_until, part, data) "
_SHARED = "SELECT v.column1, v.column2, v.column3, v.column4, CAST(v.column5 AS BIGINT), f.name, ''"
_WHOLE = f"{_INSERT}{_SHARED}, CAST(v.column6 AS BIGINT), v.column7 FROM (", ") v CROSS JOIN feed f"
_ANSWERED = (
    f"{_INSERT}{_SHARED}, p.seq, NULL FROM (",
    f""") v CROSS JOIN event p CROSS JOIN feed f
    WHERE p.session_id = v.column1 AND p.type = '{events.PromptPromoted.tag}' AND p.seq < CAST(v.column5 AS BIGINT)
    AND p.seq > coalesce((
        SELECT e.seq FROM event e WHERE e.session_id = v.column1 AND e.seq < CAST(v.column5 AS BIGINT)
        AND e.ending IN {outcome.DECIDING} ORDER BY e.seq DESC LIMIT 1), 0)""",
)


@frozen
class Content:
    """What a notice says."""

    input_id: str | None = None
    outcome: Outcome | None = None
    wait: Wait | None = None


def are_wanted(sql: Sql) -> bool:
    return bool(list(sql.execute("SELECT 1 FROM feed LIMIT 1", ())))


def write(sql: Sql, changes: Iterable[Change]) -> bool:
    """Call it once the changes' events are written. It waits for no answer, and says whether there may be notices."""
    answered, whole = list[Row](), list[Row]()
    for change in changes:
        if not (change.endings or change.inputs or change.has_extras):
            continue
        state, contents = change.state, list(_waits(change))
        decided = []
        if state.parent_id is None:
            decided = [seq for seq, ending in change.endings.items() if ending in outcome.DECIDING]
            contents += _unpromoted(change)
        if decided or contents:
            shared = (state.id, _log_of(state), state.owned_by, change.now)
            answered += [(*shared, seq) for seq in decided]
            whole += [(*shared, seq, part, codec.encode(content)) for seq, part, content in contents]
    for (head, tail), rows in ((_ANSWERED, answered), (_WHOLE, whole)):
        insert(sql, head, rows, tail)
    return bool(answered or whole)


def _log_of(state: SessionState) -> str:
    """It keeps a notice's id from being that of an earlier session which had the same id."""
    return hashlib.blake2b(state.log_id.encode(), digest_size=6).hexdigest()


def _unpromoted(change: Change) -> Iterator[tuple[int, int, Content]]:
    """The inputs that it cancels, and those that it leaves held in a session at rest."""
    state = change.state
    for pending, stage, _ in change.inputs:
        if stage == "cancelled":
            yield state.seq, pending.admitted_seq, Content(pending.id, Outcome("cancelled"))
    if state.pending and not state.at_work:
        has_stopped = outcome.STOPPED in change.endings.values()
        changed = {pending.id for pending, _, _ in change.inputs}
        for pending in state.pending:
            if pending.held and (has_stopped or pending.id in changed):
                yield state.seq, pending.admitted_seq, Content(pending.id, Outcome("held", error=state.error))


def _waits(change: Change) -> Iterator[tuple[int, int, Content]]:
    """A signal that shows nothing and is not for a user is a program's to send."""
    state = change.state
    for call_id, begun in change.extras.waits.items():
        if begun is None or (wait := (call := state.call(call_id)).wait) is None:
            continue
        seq = begun[0]
        request = getattr(change.events[seq - change.events[0][0]][3], "request", None)
        is_question = wait.kind == "signal" and (wait.from_user or request is not None)
        if is_question or call.needs_person or wait.kind == "approval":
            shown = (wait.kind, wait.name, request, wait.until, wait.from_user)
            yield (
                seq,
                seq,
                Content(wait=Wait(state.id, call_id, state.part(call_id).name, state.arguments(call), *shown)),
            )
