"""Runs a user's tool, model or context source so that nothing it does can end or hold the runtime.

Such code may raise anything, as a wrapped SDK does with asyncio's `CancelledError`, and may swallow its cancellation.
"""

import logging
import math
import signal
import traceback
import types
from collections import Counter
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

import trio

from tercet.bridge.loops import Flag, Job, current_loop, other_loop
from tercet.schema.errors import Unavailable

T = TypeVar("T")

CLEANUP_SECONDS = 10
MAX_ABANDONED = 256
"""Runs of one tool, model or context source."""
FREE_RESUMPTIONS, PACE_SECONDS = 1000, 0.1
logger = logging.getLogger("tercet.tools")
_abandoned = trio.lowlevel.RunVar[Counter[str]]("abandoned")


def holds(error: BaseException, kinds: type[BaseException] | tuple[type[BaseException], ...]) -> bool:
    return error.subgroup(kinds) is not None if isinstance(error, BaseExceptionGroup) else isinstance(error, kinds)


def is_cancelled() -> bool:
    return trio.current_effective_deadline() == -math.inf


def raise_if_ending(error: BaseException) -> None:
    """Passes on this task's cancellation or a real Ctrl-C, without what the code's own tasks raised meanwhile."""
    if isinstance(error, BaseExceptionGroup):
        if endings := error.subgroup(_is_ending):
            raise endings from None
    elif _is_ending(error):
        raise error


def abandoned() -> Counter[str]:
    """What was given up on and still runs, by name. Trio cannot exit before it ends."""
    try:
        return _abandoned.get()
    except LookupError:
        _abandoned.set(Counter())
        return _abandoned.get()


@trio.lowlevel.enable_ki_protection
async def run_abandonable(
    name: str,
    session_id: str,
    function: Callable[[], Awaitable[T]],
    *,
    on_host: bool = False,
    late: Callable[[T], None] | None = None,
) -> T:
    """Returns `await function()`. If that outlasts its cancellation by `CLEANUP_SECONDS`, it is left running.

    `late` is called with what it returns in spite of its cancellation.
    """
    if (count := abandoned().get(name, 0)) >= MAX_ABANDONED:
        raise Unavailable(f"{name} was not started: {count} earlier runs of it ignore their cancellation")
    loop, stop = other_loop() if on_host else None, Flag()
    run = Job(loop, function) if loop else Job(current_loop(), partial(_paced, function, stop))
    try:
        await run.wait()
    except trio.Cancelled:
        run.cancel()
        stop.set()
        with trio.move_on_after(CLEANUP_SECONDS, shield=True) as patience:
            await run.wait()
        if patience.cancelled_caught:
            abandoned()[name] += 1
            trio.lowlevel.spawn_system_task(_forget_at_its_end, name, run.wait)
            message = "%s: %s has ignored its cancellation for %g s, and is abandoned. It may still have effects"
            logger.warning(message, session_id, name, CLEANUP_SECONDS, extra={"session_id": session_id})
        if not run.has_result:
            raise
    else:
        late = None
    result = run.unwrap()
    if late is not None:
        late(result)
    return result


async def _forget_at_its_end(name: str, wait: Callable[[], Awaitable[None]]) -> None:
    await wait()
    counts = abandoned()
    counts -= Counter([name])


@types.coroutine
def _paced(function: Callable[[], Awaitable[T]], stop: Flag) -> Generator[Any, Any, T]:
    """Code that swallows its cancellation in a loop never waits again, and would take a whole core."""
    code, sent, resumptions = _interruptibly(function), None, 0
    while True:
        try:
            request = code.send(sent)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        sent = yield request
        if stop.is_set and (resumptions := resumptions + 1) > FREE_RESUMPTIONS:
            yield from _rest().__await__()


@trio.lowlevel.disable_ki_protection
async def _interruptibly(function: Callable[[], Awaitable[T]]) -> T:
    """Ctrl-C must reach code that never yields."""
    return await function()


async def _rest() -> None:
    with trio.CancelScope(shield=True):
        await trio.sleep(PACE_SECONDS)


def _is_ending(error: BaseException) -> bool:
    if isinstance(error, trio.Cancelled):
        return is_cancelled()
    # A real Ctrl-C is raised by the signal's handler.
    handler = getattr(signal.getsignal(signal.SIGINT), "__code__", None)
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) and any(frame.f_code is handler for frame, _ in frames)
