"""Finds a turn in a session's log. It reads backwards from the end, so a long history costs nothing."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from attrs import Factory, define, evolve, frozen

from tercet.schema.json import JsonObject
from tercet.schema.messages import Message, is_shown
from tercet.schema.session_handle import SessionHandle

FIRST_PAGE_EVENTS = 16
PAGE_EVENTS = 256
PAGE_MESSAGES = 100
_FIELDS = (
    "id",
    "stopped",
    "call_id",
    "message_id",
    "name",
    "from_user",
    "reply",
    "resumed",
    "regenerates",
    "before",
    "from_seq",
    "child_id",
    "background",
)


@frozen
class Question:
    """The signal that a call last asked its user for, and the event at which it did."""

    name: str
    seq: int


@define
class Turn:
    """A prompt and the work on it, which is in the events after `after`.

    Attributes:
        has_begun: If not, the events before the prompt reaches the model are another turn's.
        gaps: The events that were taken back, oldest first.
        restarted_seq: Where it was last regenerated or resumed. No stop before that is its end.
        calls: The event of each call, by the call's id.
        questions: By the id of the call that asked.
        replies: To requests for approval, by their ids.
    """

    input_id: str
    after: int
    has_begun: bool = False
    gaps: list[range] = Factory(list)
    restarted_seq: int = 0
    calls: dict[str, int] = Factory(dict)
    questions: dict[str, Question] = Factory(dict)
    replies: dict[str, str] = Factory(dict)

    def after_calls(self, known: set[str]) -> "Turn":
        """From the last of the calls that a client has."""
        return evolve(self, after=max((self.calls[id] for id in known if id in self.calls), default=self.after))


async def latest_turn(session: SessionHandle) -> Turn | None:
    """The turn of the last prompt that reached the model, unless a revert came after it."""
    return await find_turn(session, None)


async def find_turn(session: SessionHandle, is_wanted: Callable[[str], bool] | None) -> Turn | None:
    """The turn of the last user message in the history whose id is wanted. Its `calls` include those of later turns."""
    turn, first_taken_back = Turn("", 0, True), None
    async with aclosing(_standing_events(session)) as events:
        async for seq, kind, data in events:
            match kind:
                case "reverted" if is_wanted is None and not data.get("regenerates"):
                    return None
                case "reverted":
                    turn.gaps.insert(0, range(data["from_seq"], seq + 1))
                    turn.restarted_seq = turn.restarted_seq or (seq if data.get("regenerates") else 0)
                    first_taken_back = data["before"]
                case "step.started" if data["message_id"] == first_taken_back:
                    turn.gaps[0] = range(seq, turn.gaps[0].stop)
                case "status" if data.get("resumed"):
                    turn.restarted_seq = turn.restarted_seq or seq
                case "tool.called":
                    turn.calls[data["call_id"]] = seq
                case "tool.parked" if data.get("from_user"):
                    turn.questions.setdefault(data["call_id"], Question(data["name"], seq))
                case "permission.replied":
                    turn.replies[data["id"]] = data["reply"]
                case "message.copied" if is_wanted is not None and is_wanted(data["id"]):
                    return evolve(turn, input_id=data["id"], after=seq)
                case "prompt.promoted" if not await _is_continue(session, data["id"], seq):
                    if is_wanted is None or is_wanted(data["id"]):
                        return evolve(turn, input_id=data["id"], after=seq)
                    turn.restarted_seq = 0
    return None


async def is_stopping(session: SessionHandle) -> bool:
    """Whether calls are outlasting a stop. No step starts meanwhile."""
    async with aclosing(_standing_events(session)) as events:
        async for _, kind, data in events:
            if kind in ("stop.requested", "step.started") or "stopped" in data:
                return kind == "stop.requested"
    return False


async def awaited_children(session: SessionHandle) -> set[str]:
    """Those that the calls of its latest step still wait for. None waits for a child in the background."""
    started, ended = set[str](), set[str]()
    async with aclosing(_standing_events(session)) as events:
        async for _, kind, data in events:
            if kind == "step.started":
                break
            if kind == "child.ended":
                ended.add(data["child_id"])
            elif kind == "child.started" and not data.get("background"):
                started.add(data["child_id"])
    return started - ended


async def message_at(session: SessionHandle, seq: int) -> Message | None:
    return next((each for each in await session.messages(after=seq - 1, limit=1) if each.seq == seq), None)


async def shown_messages(session: SessionHandle) -> AsyncGenerator[Message, None]:
    """What a person has said and been shown, read a page at a time."""
    after, more = 0, True
    while more:
        page = await session.messages(after=after, limit=PAGE_MESSAGES)
        for each in page:
            after = each.seq
            if is_shown(each) and not each.scheduled:
                yield each
        more = page.more


async def transcript(session: SessionHandle) -> list[Message]:
    return [each async for each in shown_messages(session)]


async def _is_continue(session: SessionHandle, id: str, seq: int) -> bool:
    """Whether it is the prompt that carries a turn on after a crash. A caller may choose such an id too."""
    message = await message_at(session, seq) if id.startswith("msg_continue-") else None
    return message is not None and message.synthetic


async def _standing_events(session: SessionHandle) -> AsyncGenerator[tuple[int, str, JsonObject], None]:
    """Newest first, without those that were reverted, and with only their small fields."""
    end, size = (await session.get()).seq, FIRST_PAGE_EVENTS
    while end > 0:
        start = after = max(end - size, 0)
        page = list[tuple[int, str, JsonObject]]()
        while after < end and (found := await session.events(after=after, limit=end - after)).events:
            for event in found:
                data = event.data["message"] if event.type == "session.message.copied" else event.data
                small = {name: data[name] for name in _FIELDS if name in data}
                page.append((event.seq, event.type.removeprefix("session."), small))
            after = page[-1][0]
        for seq, kind, data in reversed(page):
            yield seq, kind, data
            if kind == "reverted":
                start = data["from_seq"] - 1
                break
        end, size = start, min(2 * size, PAGE_EVENTS)
