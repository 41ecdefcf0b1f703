"""What a waiting turn needs a person for, in its session or in a subagent's."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import orjson
import trio
from attrs import frozen

from tercet.gateway.front_ends.turns import awaited_children
from tercet.schema.api import Sessions
from tercet.schema.errors import NotFound, sole_error
from tercet.schema.values import Event, PermissionRequest, Session, Wait

T = TypeVar("T")

PATIENCE_SECONDS = 2
"""For a stopped call to end, and for another node to take a call whose code does not fit."""
MAX_WATCHED_SESSIONS = 256
FIRST_LOOK_SECONDS, LAST_LOOK_SECONDS = 0.01, 5
_NEWS = ("session.status", "session.tool.parked", "session.permission.asked", "session.child.started")
_NEEDS = {
    "approval": "an approval",
    "signal": "a signal",
    "time": "its time",
    "child": "a subagent",
    "unknown": "someone to find out whether it took effect",
    "code": "the operator, because its code has changed",
}


@frozen
class Pause:
    """What a turn waits for, that this front end's user can give."""

    requests: Sequence[PermissionRequest]
    questions: Sequence[Wait]


@frozen
class Blocked:
    """A turn may wait long for something that its user cannot give. `message` says what."""

    message: str
    is_stopping: bool = False

    @classmethod
    def by(cls, waits: Sequence[Wait]) -> "Blocked":
        return cls(f"{_describe(waits)}. The work goes on after that.")

    @classmethod
    def in_stop(cls, waits: Sequence[Wait]) -> "Blocked":
        innermost = [each for each in waits if each.kind != "child"]
        what = _describe(innermost) if innermost else "A call that cannot be cut off is still running"
        return cls(f"{what}. The stop is complete when that has ended.", True)


def question_of(wait: Wait) -> str:
    return wait.request if isinstance(wait.request, str) else orjson.dumps(wait.request).decode()


def is_question(wait: Wait) -> bool:
    return wait.kind == "signal" and wait.from_user


async def all_waits(sessions: Sessions, session_id: str) -> list[Wait]:
    found = list(page := await sessions.waits(session_id))
    while page.cursor is not None:
        found += (page := await sessions.waits(session_id, cursor=page.cursor))
    return found


async def blocking_waits(sessions: Sessions, session_id: str) -> list[Wait]:
    """Those that hold a session up, which leaves out those of its calls in the background."""
    return await _blocking(sessions, session_id, await all_waits(sessions, session_id))


async def _blocking(sessions: Sessions, session_id: str, waits: list[Wait]) -> list[Wait]:
    if all(each.session_id == session_id for each in waits):
        return waits
    parents = {each.session_id for each in waits if each.kind == "child"}
    awaited, unread = set[str](), [session_id]
    while unread:
        awaited.add(id := unread.pop())
        if id in parents:
            with suppress(NotFound):
                unread.extend(await awaited_children(sessions.session(id)))
    return [each for each in waits if each.session_id in awaited]


async def next_pause(sessions: Sessions, session_id: str, *, may_approve: bool) -> Pause | Blocked:
    """For a session that waits. The caller cancels this at that session's next event.

    An approval that this user may not give is waited for, as a slow tool is.
    """
    give_up_at = math.inf
    async with trio.open_nursery() as nursery:
        subagents = _Subagents(sessions, nursery)
        while True:
            subagents.news = trio.Event()
            waits = await all_waits(sessions, session_id)
            if any(is_question(each) or each.kind in ("approval", "unknown", "code") for each in waits):
                waits = await _blocking(sessions, session_id, waits)
            asking = {each.call_id for each in waits if may_approve and each.kind == "approval"}
            open_requests = await sessions.permission_requests(session_id) if asking else ()
            requests = [each for each in open_requests if each.call_id in asking]
            questions = list(filter(is_question, waits))
            stuck = [each for each in waits if each.kind in ("unknown", "code")]
            give_up_at = min(give_up_at, trio.current_time() + PATIENCE_SECONDS) if stuck else math.inf
            if requests or questions or trio.current_time() >= give_up_at:
                nursery.cancel_scope.cancel()
                return Pause(requests, questions) if requests or questions else Blocked.by(stuck)
            with trio.move_on_at(give_up_at):
                await subagents.wait_for_news({each.session_id for each in waits if each.kind == "child"})
    raise AssertionError


async def race(*functions: Callable[[], Awaitable[T]]) -> list[T]:
    """Runs them until one returns. Gives the result of each that has, since two can at once."""
    results = list[T]()

    async def run(function: Callable[[], Awaitable[T]]) -> None:
        results.append(await function())
        nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(run, function)
    except ExceptionGroup as group:
        # When a session goes, each of them fails alike.
        raise sole_error(group.exceptions[0]) from None
    return results


class _Subagents:
    """A subagent's waits are not in its parent's log, so this follows the log of each that is at work."""

    def __init__(self, sessions: Sessions, nursery: trio.Nursery) -> None:
        self.news = trio.Event()
        self._sessions, self._nursery, self._watched = sessions, nursery, set[str]()
        self._look_seconds = FIRST_LOOK_SECONDS

    async def wait_for_news(self, parents: set[str]) -> None:
        """A session that is about to be created cannot be followed, so it also looks again until all are parked."""
        is_parked = True
        for parent in parents:
            running = await self._sessions.list_sessions(parent=parent, status="running", limit=MAX_WATCHED_SESSIONS)
            waiting = await self._sessions.list_sessions(parent=parent, status="waiting", limit=MAX_WATCHED_SESSIONS)
            for child in (*running, *waiting):
                if child.id not in self._watched and len(self._watched) < MAX_WATCHED_SESSIONS:
                    self._watched.add(child.id)
                    self._nursery.start_soon(self._watch, child)
                    self.news.set()  # It may have parked since the waits were read.
            is_parked &= bool(waiting) and not running and len(self._watched) < MAX_WATCHED_SESSIONS
        with trio.move_on_after(math.inf if is_parked else self._look_seconds):
            await self.news.wait()
        self._look_seconds = (
            FIRST_LOOK_SECONDS if self.news.is_set() else min(2 * self._look_seconds, LAST_LOOK_SECONDS)
        )

    async def _watch(self, child: Session) -> None:
        with suppress(NotFound):
            async with self._sessions.session(child.id).subscribe(after=child.seq) as stream:
                async for item in stream:
                    if isinstance(item, Event) and item.type in _NEWS:
                        self.news.set()
                        if item.data.get("status") in ("idle", "failed"):
                            break
        self._watched.remove(child.id)
        self.news.set()


def _describe(waits: Sequence[Wait]) -> str:
    more = f", and {len(waits) - 1:,} more calls wait" * (len(waits) > 1)
    return f"A call of {waits[0].tool} waits for {_NEEDS[waits[0].kind]}{more}"
