"""What a log tells of a message beyond the message itself, which a fork keeps so that it reads as its source does."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from attrs import evolve

from tercet.actors.storage import log, queries
from tercet.actors.storage.engines.database import Sql, one
from tercet.schema import events
from tercet.schema.values import Event

MAX_ASIDES = 256
"""Of one message. The latest are kept."""
MAX_CHILDREN = 64
"""Of one message. The starts of a large map's items must not crowd out the start of the map."""
_STARTS_MESSAGE = (
    events.PromptPromoted.tag,
    events.StepEnded.tag,
    events.StepFailed.tag,
    events.StepInterrupted.tag,
    events.MessageCopied.tag,
    events.Reverted.tag,
)
_ASIDES = (
    events.StopRequested.tag,
    events.RetryScheduled.tag,
    events.StepDelayed.tag,
    events.StepRecovered.tag,
    events.RecoveryExhausted.tag,
    events.PermissionReplied.tag,
    events.ToolRetried.tag,
    events.ToolStepStarted.tag,
    events.ToolStepEnded.tag,
    events.ToolParked.tag,
    events.ToolWoken.tag,
    events.ToolFailed.tag,
    events.ChildStarted.tag,
)
_LEFT_OUT = ("result", "attributes", "left", "metadata", "parts", "usage", "cost")
_IS_TOLD = f"type IN {_ASIDES} OR type = 'status' AND (data LIKE ? OR data LIKE ?)"
_IS_MARKED, _TELLS_MORE = ('%"stopped":%', '%"resumed":%'), ('%"asides":%', '%"at_limit":%')


def asides_of(sql: Sql, session_id: str, seqs: Sequence[int]) -> dict[int, tuple[Event, ...]]:
    """By the sequence number of each message that has any."""
    following = f"SELECT seq FROM event WHERE session_id = ? AND seq > ? AND type IN {_STARTS_MESSAGE} ORDER BY seq"
    [end] = one(sql.execute(f"{following} LIMIT 1", (session_id, seqs[-1]))) or [log.END]
    statement = (
        "SELECT seq, type, data LIKE CASE type WHEN 'message.copied' THEN ? ELSE ? END FROM event "
        f"WHERE session_id = ? AND seq >= ? AND seq < ? AND (type IN {_STARTS_MESSAGE} OR {_IS_TOLD}) ORDER BY seq"
    )
    places, copies, message = defaultdict[int, deque[int]](lambda: deque(maxlen=MAX_ASIDES)), [], 0
    children = Counter[int]()
    for seq, tag, tells_more in sql.execute(statement, (*_TELLS_MORE, session_id, seqs[0], end, *_IS_MARKED)):
        if tag in _STARTS_MESSAGE:
            message = seq
        elif tag == events.ChildStarted.tag:
            children[message] += 1
            if children[message] > MAX_CHILDREN:
                continue
        if tag == events.MessageCopied.tag and tells_more:
            copies.append(seq)
        elif tag not in _STARTS_MESSAGE or (tag == events.StepEnded.tag and tells_more):
            places[message].append(seq)
    found = {seq: queries.event_data(sql, session_id, seq, events.MessageCopied).asides for seq in copies}
    for seq in places.keys() & set(seqs):
        found[seq] = (*found.get(seq, ()), *[_aside(sql, session_id, each) for each in places[seq]])[-MAX_ASIDES:]
    return found


def _aside(sql: Sql, session_id: str, seq: int) -> Event:
    event = queries.records(sql, session_id, seq - 1, 1)[0][0].event()
    return evolve(event, data={name: value for name, value in event.data.items() if name not in _LEFT_OUT})
