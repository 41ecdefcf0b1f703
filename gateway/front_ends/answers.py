"""A page's answers to questions and to requests for approval. A page may repeat one, or be too late with it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from attrs import Factory, define

from tercet.gateway.front_ends.pauses import all_waits, blocking_waits
from tercet.gateway.front_ends.turns import Turn, latest_turn
from tercet.schema.api import Sessions
from tercet.schema.errors import Conflict, Forbidden
from tercet.schema.json import Json, JsonObject
from tercet.schema.session_handle import SessionHandle
from tercet.schema.values import Receipt, Wait

DENIED = "The user declined this."
OVERTAKEN = "The user sent a new message instead of an answer."
TOO_LATE = "That answer came too late, and was not used."
MAX_SEARCHED_SESSIONS = 100


@define
class Answers:
    """Those of one request. Each method returns whether the answer counts: it was taken now, or had been before."""

    _sessions: Sessions
    _session_id: str
    _may_approve: bool
    _waits: list[Wait] | None = None
    _turns: dict[str, Turn | None] = Factory(dict)

    async def approve(
        self, id: str, is_approved: bool, reason: str | None, arguments: JsonObject | None = None
    ) -> bool:
        if wait := next((each for each in await self._open() if (each.kind, each.name) == ("approval", id)), None):
            if not self._may_approve:
                raise Forbidden("only a user who may approve can answer this request")
            try:
                if is_approved:
                    await self._sessions.reply_permission(id, "once", arguments=arguments)
                else:
                    await self._sessions.reply_permission(id, "reject", message=(reason or "").strip() or DENIED)
                return True
            except Conflict:
                self._turns.pop(wait.session_id, None)
        async with aclosing(self._latest_turns(wait.session_id if wait else self._session_id)) as turns:
            async for _, turn in turns:
                if id in turn.replies:
                    return (turn.replies[id] in ("once", "always")) == is_approved
        return not is_approved

    async def give(self, call_id: str, value: Json) -> bool:
        """The result of a call that asked nothing is the page's own copy, and is passed over."""
        asker = next((each.session_id for each in await self._open() if each.call_id == call_id), self._session_id)
        async with aclosing(self._latest_turns(asker)) as turns:
            async for session, turn in turns:
                if question := turn.questions.get(call_id):
                    with suppress(Conflict):
                        # Under this id, the same answer is taken again and any other is refused.
                        id = f"answer-{question.seq}-{call_id}"
                        return await session.signal(question.name, value, id=id, call_id=call_id)
                    return False
                if call_id in turn.calls:
                    return True
        return False

    async def _open(self) -> list[Wait]:
        if self._waits is None:
            self._waits = await all_waits(self._sessions, self._session_id)
        return self._waits

    async def _latest_turns(self, first: str) -> AsyncGenerator[tuple[SessionHandle, Turn], None]:
        """Of a session, and then of its newest descendants."""
        ids = [first]
        for id in ids:
            session = self._sessions.session(id)
            if id not in self._turns:
                self._turns[id] = await latest_turn(session)
            if turn := self._turns[id]:
                yield session, turn
            if (room := MAX_SEARCHED_SESSIONS - len(ids)) > 0:
                ids.extend(each.id for each in await self._sessions.list_sessions(parent=id, limit=room))


async def decline_requests(sessions: Sessions, receipt: Receipt) -> None:
    """A new message must not wait behind a request that its sender has passed over. Other requests stay open."""
    if not (requests := await sessions.permission_requests(receipt.session_id)):
        return
    # Once the model has the message, nothing holds it up, and a request may be for the very work that it asked for.
    if all(each.id != receipt.id for each in await sessions.session(receipt.session_id).inputs()):
        return
    holding = {each.call_id for each in await blocking_waits(sessions, receipt.session_id)}
    for request in requests:
        if request.call_id in holding:
            with suppress(Conflict):
                await sessions.reply_permission(request.id, "reject", message=OVERTAKEN)
