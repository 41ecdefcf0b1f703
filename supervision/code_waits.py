"""Frees the calls that are parked for their code, if this process has code that fits: after a rollback, say."""

import logging
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from tercet.actors.session.calls import try_code
from tercet.actors.session.machine import commands
from tercet.actors.session.registry import LiveSessions
from tercet.actors.storage import listings, queries
from tercet.schema.errors import TercetError, Unavailable

T = TypeVar("T")

FAULT_PAUSES = (1, 2, 4, 8)
AGAIN_SECONDS = 60
"""What did not fit may have been a passing fault, such as an MCP server that was down."""
SHARED_LOOK_SECONDS = 1
AT_ONCE = 16
logger = logging.getLogger("tercet.recovery")


async def free_code_waits(sessions: LiveSessions) -> None:
    store, limiter = sessions.services.store, trio.Semaphore(AT_ONCE)
    tried: dict[tuple[str, int], float] = {}

    async def try_one(place: tuple[str, int], call_id: str) -> None:
        try:
            with suppress(TercetError, LookupError):
                await _despite_faults(partial(_free, sessions, *place, call_id))
        finally:
            tried[place] = trio.current_time()
            limiter.release()

    async with trio.open_nursery() as nursery:
        while True:
            after, now = ("", 0, ""), trio.current_time()
            for place in [place for place, time in tried.items() if time + AGAIN_SECONDS <= now]:
                del tried[place]
            with suppress(TercetError):
                while page := await _despite_faults(partial(store.read, listings.code_waits, after)):
                    after = page[-1][:3]
                    for _, seq, session_id, call_id in page:
                        if (session_id, seq) not in tried and sessions.executes(session_id):
                            await limiter.acquire()
                            tried[session_id, seq] = math.inf
                            nursery.start_soon(try_one, (session_id, seq), call_id)
            is_steady = store.placement.is_alone and sessions.mode == "all"
            await trio.sleep(AGAIN_SECONDS if is_steady else SHARED_LOOK_SECONDS)


async def free_in(sessions: LiveSessions, session_ids: Collection[str]) -> None:
    """At once, for a command that would otherwise report a wait which this process is about to end."""
    after = ("", 0, "")
    while page := await sessions.services.store.read(listings.code_waits, after):
        after = page[-1][:3]
        for _, seq, session_id, call_id in page:
            if session_id in session_ids:
                with suppress(TercetError, LookupError):
                    await _free(sessions, session_id, seq, call_id)


async def _despite_faults(work: Callable[[], Awaitable[T]]) -> T:
    for pause in FAULT_PAUSES:
        with suppress(Unavailable):
            return await work()
        await trio.sleep(pause)
    return await work()


async def _free(sessions: LiveSessions, session_id: str, seq: int, call_id: str) -> None:
    services = sessions.services
    state = await services.store.scan(queries.state, session_id)
    if why := await try_code(services, state, state.call(call_id)):
        logger.debug("%s: %s stays parked: %s", session_id, call_id, why, extra={"session_id": session_id})
    else:
        await services.store.write(commands.CodeFits(session_id, call_id, seq))
