"""Follows one turn of a session, from its log and its live text, and tells it to a front end."""

import abc
from collections.abc import Sequence
from typing import Literal, TypeAlias

import orjson
import trio
from attrs import field, frozen

from tercet.schema.api import SessionHandle, Sessions
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.json import JsonObject
from tercet.schema.messages import Message
from tercet.schema.values import Delta, DeltaKind, Event, Outcome, PermissionRequest, Progress, Wait

LOOK_SECONDS = 0.5
"""A child's request for approval is not in its parent's log."""
PAGE_EVENTS = 200
MAX_TURN_EVENTS = 100_000
_KINDS: tuple[DeltaKind, ...] = ("reasoning", "text")
Ending: TypeAlias = Literal["succeeded", "failed", "rejected"]


@frozen
class Pause:
    """What a turn waits for, that this front end's user can give."""

    requests: Sequence[PermissionRequest]
    questions: Sequence[Wait]


@frozen
class Turn:
    """A prompt and the work on it, read from the events after `after`.

    Unless it `has_begun`, the events before the prompt reached the model are another turn's, and are skipped.
    """

    input_id: str
    after: int
    has_begun: bool = False
    events: Sequence[Event] = field(default=(), repr=False)

    def after_calls(self, known: set[str]) -> "Turn":
        """From the last of the calls that a client has."""
        seqs = [
            each.seq for each in self.events if each.type == "session.tool.called" and each.data["call_id"] in known
        ]
        return Turn(self.input_id, seqs[-1], True, self.events) if seqs else self


class Teller(abc.ABC):
    """Is told what happens in a turn, and sends it on in one protocol's messages."""

    async def step_began(self, id: str) -> None:
        return

    @abc.abstractmethod
    async def wrote(self, id: str, kind: DeltaKind, text: str) -> None: ...

    async def step_ended(self, id: str) -> None:
        return

    @abc.abstractmethod
    async def step_undone(self, id: str) -> None:
        """What the step has written is no part of the answer."""

    @abc.abstractmethod
    async def called(self, event: Event) -> None: ...

    async def progressed(self, call_id: str, text: str) -> None:
        return

    @abc.abstractmethod
    async def settled(self, event: Event, ending: Ending) -> None: ...


async def latest_turn(session: SessionHandle) -> Turn | None:
    """The turn of the last prompt that reached the model, unless a revert came after it."""
    end, later = (await session.get()).seq, list[Event]()
    while end > 0 and len(later) < MAX_TURN_EVENTS:
        start = after = max(end - PAGE_EVENTS, 0)
        page = list[Event]()
        while after < end:
            page += await session.events(after=after, limit=end - after)
            after = page[-1].seq
        for event in reversed(page):
            later.append(event)
            if event.type == "session.reverted":
                return None
            if event.type == "session.prompt.promoted" and not event.data["id"].startswith("msg_continue-"):
                return Turn(event.data["id"], event.seq, True, later[::-1])
        end = start
    return None


async def transcript(session: SessionHandle) -> list[Message]:
    """What a person has said and been shown."""
    page = await session.messages(limit=1000)
    messages = list(page)
    while page.more:
        messages += (page := await session.messages(after=messages[-1].seq, limit=1000))
    shown = (each for each in messages if each.error is None or each.error.type == "interrupted")
    return [each for each in shown if each.role != "system" and not (each.synthetic or each.scheduled)]


def question_of(wait: Wait) -> str:
    return wait.request if isinstance(wait.request, str) else orjson.dumps(wait.request).decode()


async def pause_of(sessions: Sessions, session_id: str, *, may_approve: bool) -> Pause | None:
    """An approval that this user may not give is waited for, as a slow tool is."""
    requests = list(await sessions.permission_requests(session_id)) if may_approve else []
    questions = [each for each in await sessions.waits(session_id, kind="signal") if each.from_user]
    return Pause(requests, questions) if requests or questions else None


class TurnFollower:
    def __init__(self, sessions: Sessions, session_id: str, turn: Turn, teller: Teller, *, may_approve: bool) -> None:
        self._sessions, self._session, self._teller = sessions, sessions.session(session_id), teller
        self._input_id, self._seq, self._has_begun, self._may_approve = (
            turn.input_id,
            turn.after,
            turn.has_begun,
            may_approve,
        )
        self._step: str | None = None
        self._written: dict[DeltaKind, str] = {}
        self._hidden, self._rejected = set[str](), set[str]()

    async def run(self) -> Outcome | Pause:
        """Tells the turn until it ends or pauses. After a pause it can run again."""
        async with self._session.subscribe(after=self._seq, progress=True) as stream:
            must_look, is_running = True, False
            while not (must_look and (found := await self._look())):
                item = None
                with trio.move_on_after(LOOK_SECONDS * (20 if is_running else 1)):
                    item = await anext(stream)
                if isinstance(item, Event) and await self._take(item):
                    return await self._session.wait(self._input_id)
                if isinstance(item, Delta) and item.message_id == self._step:
                    await self._write(item.kind, item.offset, item.text)
                elif isinstance(item, Progress) and self._has_begun:
                    await self._teller.progressed(item.call_id, item.text)
                status = item.data["status"] if isinstance(item, Event) and item.type == "session.status" else None
                is_running = status == "running" if status else is_running
                must_look = item is None or status not in (None, "running")
            return found

    async def _look(self) -> Outcome | Pause | None:
        """The log may be older than the session, so only its present state can end the telling."""
        now = await self._session.get()
        if now.seq > self._seq or now.status == "running":
            return None
        if now.status != "waiting":
            return await self._session.wait(self._input_id)
        return await pause_of(self._sessions, now.id, may_approve=self._may_approve)

    async def _take(self, event: Event) -> bool:
        """Returns whether the turn has ended."""
        self._seq, teller, data = event.seq, self._teller, event.data
        match event.type.removeprefix("session."):
            case "prompt.promoted" if data["id"] == self._input_id:
                self._has_begun = True
            case _ if not self._has_begun:
                pass
            case "step.started":
                self._step, self._written = data["message_id"], {}
                await teller.step_began(data["message_id"])
            case "step.ended" | "step.failed" | "step.interrupted":
                await self._end_step(data["message_id"], data)
                return bool(data.get("final"))
            case "answer.accepted":
                await teller.wrote(data["message_id"], "text", orjson.dumps(data.get("value")).decode())
                await teller.step_ended(data["message_id"])
                return True
            case "tool.called" if data["name"] == FINAL_ANSWER:
                self._hidden.add(data["call_id"])
            case "tool.called":
                await teller.called(event)
            case "permission.replied" if data["reply"] == "reject":
                self._rejected.add(data["call_id"])
            case "tool.succeeded" | "tool.failed" if data["call_id"] not in self._hidden:
                is_rejected = data["call_id"] in self._rejected
                await teller.settled(event, "rejected" if is_rejected else "failed" if "error" in data else "succeeded")
            case "status":
                return "stopped" in data
        return False

    async def _end_step(self, id: str, data: JsonObject) -> None:
        is_kept = data.get("error", {}).get("type", "interrupted") == "interrupted"
        parts = data.get("parts", ()) if is_kept else ()
        whole = {kind: "".join(part["text"] for part in parts if part["type"] == kind) for kind in _KINDS}
        # A hook may have changed what was streamed.
        if not is_kept or not whole["text"].startswith(self._written.get("text", "")):
            await self._teller.step_undone(id)
            self._written = {}
        self._step = id
        for kind in _KINDS:
            await self._write(kind, 0, whole[kind])
        await self._teller.step_ended(id)
        self._step = None

    async def _write(self, kind: DeltaKind, offset: int, text: str) -> None:
        written = self._written.get(kind, "")
        if self._step and offset <= len(written) and (fresh := text[len(written) - offset :]):
            self._written[kind] = written + fresh
            await self._teller.wrote(self._step, kind, fresh)
