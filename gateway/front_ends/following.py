"""Follows one turn of a session, from its log and its live text, and has a front end render it."""

import abc
import math
from collections.abc import AsyncIterator
from functools import partial
from io import StringIO
from typing import Literal, TypeAlias

import orjson
import trio

from tercet.gateway.front_ends import pauses
from tercet.gateway.front_ends.pauses import Blocked, Pause
from tercet.gateway.front_ends.turns import PAGE_EVENTS, Turn
from tercet.schema import codec
from tercet.schema.api import Sessions
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.json import JsonObject
from tercet.schema.messages import Failure, kind_of_finish, stands
from tercet.schema.updates import Delta, DeltaKind, Progress, Update
from tercet.schema.values import Event, Outcome, Reason, Status

UNDONE = "\n\n*(The text above was cut off, and is discarded.)*\n\n"
"""For a front end that cannot take text back."""
_KINDS: tuple[DeltaKind, ...] = ("reasoning", "text")
CallEnd: TypeAlias = Literal["succeeded", "failed", "rejected"]
TurnEnd: TypeAlias = Outcome | Pause | Blocked


class Renderer(abc.ABC):
    """Sends what happens in a turn as one protocol's messages."""

    async def step_began(self, id: str) -> None:
        return

    @abc.abstractmethod
    async def wrote(self, id: str, kind: DeltaKind, text: str) -> None: ...

    def wrote_more(self, kind: DeltaKind, text: str) -> bool:
        """As `wrote`, for text that goes on, if it can be done without waiting. Returns whether it was."""
        return False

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
    async def settled(self, event: Event, ending: CallEnd) -> None: ...

    async def note(self, id: str, text: str) -> None:
        """Tercet's own words to the user, which the history does not have."""
        await self.wrote(id, "text", f"\n\n*({text})*\n\n")
        await self.step_ended(id)


class TurnFollower:
    def __init__(
        self, sessions: Sessions, session_id: str, turn: Turn, renderer: Renderer, *, may_approve: bool
    ) -> None:
        self._sessions, self._session, self._renderer = sessions, sessions.session(session_id), renderer
        self._turn, self._seq, self._has_begun = turn, turn.after, turn.has_begun
        self._next_pause = partial(pauses.next_pause, sessions, session_id, may_approve=may_approve)
        self._status: Status = "running"
        self._stop_deadline: float | None = None
        self._step: str | None = None
        self._written: dict[DeltaKind, StringIO] = {}
        self._hidden, self._rejected = set[str](), set[str]()

    async def run(self) -> TurnEnd:
        """Renders the turn until it ends or cannot go on. After a pause it can run again."""
        if outcome := await self._pass_gaps():
            return outcome
        async with self._session.subscribe(after=self._seq, progress=True) as stream:
            if offer_text_to := getattr(stream, "offer_text_to", None):
                offer_text_to(self._write_at_once)
            # The log is read from the past, so only a status that is as new as the session's own counts.
            latest_seq, self._status = getattr(stream, "began_with", None) or await self._look()
            while True:
                if self._seq < latest_seq or (self._status == "running" and self._stop_deadline is None):
                    item: Update | TurnEnd = await anext(stream)
                elif found := await self._next_unless_paused(stream):
                    item = found
                else:
                    latest_seq, self._status = await self._look()
                    continue
                if isinstance(item, Delta):
                    if item.message_id == self._step:
                        await self._write(item.kind, item.offset, item.text)
                elif isinstance(item, Event):
                    if item.type == "session.status" and item.seq > latest_seq:
                        self._status = item.data["status"]
                    if outcome := await self._take(item):
                        return outcome
                elif not isinstance(item, Progress):
                    return item
                elif self._has_begun:
                    await self._renderer.progressed(item.call_id, item.text)

    async def _look(self) -> tuple[int, Status]:
        now = await self._session.get()
        return now.seq, now.status

    async def _pass_gaps(self) -> Outcome | None:
        """Renders what stands before the last events that were taken back."""
        for gap in self._turn.gaps:
            while (left := gap.start - 1 - self._seq) > 0:
                for event in await self._session.events(after=self._seq, limit=min(left, PAGE_EVENTS)):
                    if outcome := await self._take(event):
                        return outcome
            self._seq = max(self._seq, gap.stop - 1)
        return None

    async def _next_unless_paused(self, stream: AsyncIterator[Update]) -> Update | TurnEnd | None:
        """For a session that is not running, or is being stopped. Gives `None` if the log has grown meanwhile."""
        found: list[Update | TurnEnd] = []
        if self._status in ("running", "waiting"):
            with trio.move_on_at(self._stop_deadline or math.inf):
                pausing = [self._next_pause] if self._status == "waiting" else []
                found = await pauses.race(stream.__anext__, *pausing)
        if update := next((each for each in found if isinstance(each, Event | Delta | Progress)), None):
            return update
        if self._stop_deadline is not None and not (found and isinstance(found[0], Pause)):
            found = [Blocked.in_stop(await pauses.blocking_waits(self._sessions, self._session.id))]
        if (await self._session.get()).seq > self._seq:
            return None
        return found[0] if found else await self._session.wait(self._turn.input_id)

    async def _take(self, event: Event) -> Outcome | None:
        """Returns the turn's outcome, if this event decides it."""
        self._seq, renderer, data = event.seq, self._renderer, event.data
        is_current = event.seq > self._turn.restarted_seq
        match event.type.removeprefix("session."):
            case "prompt.promoted" if data["id"] == self._turn.input_id:
                self._has_begun = True
            case "stop.requested" if is_current:
                self._stop_deadline = trio.current_time() + pauses.PATIENCE_SECONDS
            case "status" if "stopped" in data and is_current:
                self._stop_deadline = None
                error = codec.load(data["error"], Failure) if "error" in data else None
                return Outcome(data["stopped"], error=error) if self._has_begun else None
            case _ if not self._has_begun:
                pass
            case "step.started":
                self._step, self._written = data["message_id"], {}
                await renderer.step_began(data["message_id"])
            case "step.ended" | "step.failed" | "step.interrupted":
                await self._end_step(data["message_id"], data)
                return Outcome("completed", reason=_reason(data)) if data.get("final") else None
            case "answer.accepted":
                await renderer.wrote(data["message_id"], "text", orjson.dumps(data.get("value")).decode())
                await renderer.step_ended(data["message_id"])
                return Outcome("completed", reason="answer", value=data.get("value"))
            case "call.ended":
                await renderer.step_ended(data["message_id"])
                return Outcome("completed", value=data.get("value"))
            case "tool.called" if data["name"] == FINAL_ANSWER:
                self._hidden.add(data["call_id"])
            case "tool.called":
                await renderer.called(event)
            case "permission.replied" if data["reply"] == "reject":
                self._rejected.add(data["call_id"])
            case "tool.succeeded" | "tool.failed" if data["call_id"] not in self._hidden:
                ending: CallEnd = "failed" if "error" in data else "succeeded"
                await renderer.settled(event, "rejected" if data["call_id"] in self._rejected else ending)
        return None

    async def _end_step(self, id: str, data: JsonObject) -> None:
        is_kept = stands(data.get("error", {}).get("type"))
        parts = data.get("parts", ()) if is_kept else ()
        whole = {kind: "".join(part["text"] for part in parts if part["type"] == kind) for kind in _KINDS}
        # A hook may have changed what was streamed.
        text = self._written.get("text", StringIO()).getvalue()
        if self._written and not (is_kept and whole["text"].startswith(text)):
            await self._renderer.step_undone(id)
            self._written = {}
        self._step = id
        for kind in _KINDS:
            await self._write(kind, 0, whole[kind])
        await self._renderer.step_ended(id)
        self._step, self._written = None, {}

    def _write_at_once(self, delta: Delta) -> bool:
        written = self._written.get(delta.kind)
        if written is None or delta.message_id != self._step or delta.offset != written.tell():
            return False
        return self._renderer.wrote_more(delta.kind, delta.text) and bool(written.write(delta.text))

    async def _write(self, kind: DeltaKind, offset: int, text: str) -> None:
        written = self._written.get(kind) or StringIO()
        if self._step and offset <= (length := written.tell()) and (fresh := text[length - offset :]):
            self._written[kind] = written
            written.write(fresh)
            await self._renderer.wrote(self._step, kind, fresh)


def _reason(step: JsonObject) -> Reason:
    if (finish := kind_of_finish(step["finish"])) == "content_filter":
        return finish
    if finish == "length" or step.get("cut_in_a_row"):
        return "length"
    return "step_limit" if step.get("at_limit") else "answer"
