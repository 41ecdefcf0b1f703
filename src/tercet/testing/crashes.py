"""`crash_everywhere`: a scenario, run once for each place where a crash or a stop could fall."""

import logging
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from inspect import isawaitable
from typing import TypeAlias

import trio

from tercet.agents.agent import Agent
from tercet.bridge.host import LoopName, named
from tercet.bridge.loops import on_host
from tercet.runtime.runtime import Runtime
from tercet.runtime.settings import make_settings
from tercet.schema.arguments import check_choice
from tercet.schema.errors import InvalidParams, LimitExceeded, sole_error
from tercet.testing.host import CrashingHost
from tercet.testing.stops import StoppingHost
from tercet.testing.surviving import Caller, SurvivingRuntime

Scenario: TypeAlias = Callable[[Runtime], Awaitable[object]]

MAX_CRASH_POINTS = 2000


def crash_everywhere(
    agents: Sequence[Agent],
    scenario: Callable[[Runtime], Awaitable[object]],
    *,
    timeout_seconds: float = 30,
    loop: LoopName = "trio",
    deps: object = None,
    after_stop: Callable[[Runtime], Awaitable[object]] | None = None,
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
        after_stop: An async function that takes the runtime, and asserts what a stop must leave. With one, the
            scenario is also run once for each commit, with every session at work interrupted just after it. The
            scenario is held where it is, and this is called once the stopped calls have compensated.

    Returns:
        The number of crashes and stops that were tried.

    Raises:
        TimeoutError: A run did not end in time.
        LimitExceeded: The scenario has over 2,000 places to crash.
    """
    if type(timeout_seconds) not in (int, float) or not timeout_seconds > 0:
        raise InvalidParams(f"timeout_seconds must be a positive number, not {timeout_seconds!r:.60}")
    if not callable(scenario):
        raise InvalidParams(f"scenario must be an async function that takes the runtime, not {scenario!r:.60}")
    if not (after_stop is None or callable(after_stop)):
        raise InvalidParams(f"after_stop must be an async function that takes the runtime, not {after_stop!r:.60}")
    check_choice(loop, "loop", LoopName)

    async def crash_at(point: int, data: str) -> bool:
        host = CrashingHost(make_settings(data, agents, {"deps": deps}), point)
        await _run_once(host, partial(_play, "scenario", scenario, host, host.call), timeout_seconds)
        return host.crashed or not point

    async def stop_at(check: Scenario, point: int, data: str) -> bool:
        host = StoppingHost(make_settings(data, agents, {"deps": deps}), point)
        await _run_once(host, partial(_play_until_stop, host, scenario, check), timeout_seconds)
        return host.interrupted.is_set()

    async def main() -> int:
        with named(loop):
            crashes = await _run_all(crash_at, 0) - 1
            return crashes + (await _run_all(partial(stop_at, after_stop), 1) if after_stop else 0)

    if not trio.lowlevel.in_trio_run() and loop == "trio":
        return trio.run(main)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trio.run, main).result()


async def _run_all(run_at: Callable[[int, str], Awaitable[bool]], first: int) -> int:
    """Returns how many points there were. `run_at` answers whether its run came as far as its point."""
    # Parallel work is grouped into commits differently each time, so the points are not counted beforehand.
    for point in range(first, MAX_CRASH_POINTS + 1):
        with tempfile.TemporaryDirectory(prefix="tercet-crash-") as data, _without_crash_warnings():
            if not await run_at(point, data):
                return point - first
    raise LimitExceeded(f"the scenario has over {MAX_CRASH_POINTS:,} crash points: split it into shorter ones")


async def _run_once(host: CrashingHost, play: Callable[[], Awaitable[None]], timeout_seconds: float) -> None:
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(host.run)
            with trio.move_on_after(timeout_seconds) as timer:
                await play()
            if timer.cancelled_caught:
                raise TimeoutError(f"the scenario did not end within {timeout_seconds:g} s: {host.unfinished()}")
            host.stop()
    except BaseExceptionGroup as group:
        error = sole_error(group)
    else:
        return
    error.add_note(host.story)
    raise error


async def _play(name: str, function: Scenario, host: CrashingHost, call: Caller) -> None:
    running = function(SurvivingRuntime(host, call))  # type: ignore[abstract]
    if not isawaitable(running):
        raise InvalidParams(f"{name} must be an async function: define it with `async def`")
    await on_host(lambda: running)


async def _play_until_stop(host: StoppingHost, scenario: Scenario, check: Scenario) -> None:
    async def check_after_stop() -> None:
        await host.interrupted.wait()
        await host.settle()
        await _play("after_stop", check, host, host.call)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(check_after_stop)
        await _play("scenario", scenario, host, host.call_until_stop)
        if not host.interrupted.is_set():
            host.database.armed = False
            nursery.cancel_scope.cancel()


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
