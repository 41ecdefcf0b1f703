"""`crash_everywhere`: a scenario, run once for each place where a crash could fall."""

import logging
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from inspect import isawaitable

import trio

from tercet.agents.agent import Agent
from tercet.bridge.host import LoopName, named, on_host
from tercet.runtime.runtime import Runtime
from tercet.runtime.settings import make_settings
from tercet.schema.arguments import check_choice
from tercet.schema.errors import InvalidParams, LimitExceeded, sole_error
from tercet.testing.host import CrashingHost
from tercet.testing.surviving import SurvivingRuntime

MAX_CRASH_POINTS = 2000


def crash_everywhere(
    agents: Sequence[Agent],
    scenario: Callable[[Runtime], Awaitable[object]],
    *,
    timeout_seconds: float = 30,
    loop: LoopName = "trio",
    deps: object = None,
) -> int:
    """Tests that a scenario survives a crash at any point, by running it once for each.

    It runs with no crash first, and then with one crash just before, and just after, each commit that it causes. Every
    run starts on an empty store. A crash ends the runtime as a kill would, and a new one recovers the store. The
    scenario lives on, as a client does, and its calls are sent again: it can reset its ledgers, prompt, wait and assert
    as if nothing had happened.

    The first error is raised with a note that says where the crash fell. This function blocks and runs Trio itself, so
    call it from any test without `await`.

    Args:
        agents: The runtime's agents.
        scenario: An async function that takes the runtime.
        timeout_seconds: The limit for each run.
        loop: With `asyncio`, the scenario and the agents' async code run on an asyncio loop of their own.
        deps: What tools get as `context.deps`.

    Returns:
        The number of crashes that were tried.

    Raises:
        TimeoutError: A run did not end in time.
        LimitExceeded: The scenario has over 2,000 places to crash.
    """
    if type(timeout_seconds) not in (int, float) or not timeout_seconds > 0:
        raise InvalidParams(f"timeout_seconds must be a positive number, not {timeout_seconds!r:.60}")
    if not callable(scenario):
        raise InvalidParams(f"scenario must be an async function that takes the runtime, not {scenario!r:.60}")
    check_choice(loop, "loop", LoopName)

    async def main() -> int:
        with named(loop):
            return await _run_all(agents, deps, scenario, timeout_seconds)

    if not trio.lowlevel.in_trio_run() and loop == "trio":
        return trio.run(main)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trio.run, main).result()


async def _run_all(
    agents: Sequence[Agent], deps: object, scenario: Callable[[Runtime], Awaitable[object]], timeout_seconds: float
) -> int:
    # Parallel work is grouped into commits differently each time, so the points are not counted beforehand.
    for point in range(MAX_CRASH_POINTS + 1):
        with tempfile.TemporaryDirectory(prefix="tercet-crash-") as data, _without_crash_warnings():
            host = CrashingHost(make_settings(data, agents, {"deps": deps}), point)
            if error := await _run_once(host, scenario, timeout_seconds):
                error.add_note(host.story)
                raise error
        if point and not host.crashed:
            return point - 1
    raise LimitExceeded(f"the scenario has over {MAX_CRASH_POINTS:,} crash points: split it into shorter ones")


async def _run_once(
    host: CrashingHost, scenario: Callable[[Runtime], Awaitable[object]], timeout_seconds: float
) -> BaseException | None:
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(host.run)
            with trio.move_on_after(timeout_seconds) as timer:
                running = scenario(SurvivingRuntime(host))  # type: ignore[abstract]
                if not isawaitable(running):
                    raise InvalidParams("scenario must be an async function: define it with `async def`")
                await on_host(lambda: running)
            if timer.cancelled_caught:
                raise TimeoutError(f"the scenario did not end within {timeout_seconds:g} s: {host.unfinished()}")
            host.stop()
    except BaseExceptionGroup as group:
        return sole_error(group)
    return None


@contextmanager
def _without_crash_warnings() -> Iterator[None]:
    """Each run would log its own crash and recovery. Tracebacks, and other threads' records, still pass."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.exc_info is not None

    loggers = [logging.getLogger("tercet.storage"), logging.getLogger("tercet.session")]
    for logger in loggers:
        logger.addFilter(passes)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(passes)
