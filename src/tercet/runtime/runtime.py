"""The embedded runtime, and the two ways to run one."""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Unpack

import trio

from tercet.actors.session.services import Host
from tercet.agents.agent import Agent
from tercet.bridge.blocks import OnAnyLoop
from tercet.bridge.loops import run_on
from tercet.bridge.proxies import portable, portable_transport
from tercet.runtime.backend import Backend
from tercet.runtime.core import Core
from tercet.runtime.settings import Options, Settings, make_settings
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.keyed_state import KeyedState
from tercet.schema.maintenance import HandlesAndLogs
from tercet.schema.values import ActorStatistics
from tercet.user_code import holds


class Runtime(HandlesAndLogs):
    """Sessions in this process. It implements `Sessions`, which documents those methods."""

    def __init__(self, core: Core) -> None:
        self._core, self._backend = core, Backend(core)
        self._transport, self._state = portable_transport(self._backend), portable(self._backend.state)

    @property
    def state(self) -> KeyedState:
        """Durable JSON values by namespace and key."""
        return self._state

    def statistics(self) -> ActorStatistics:
        """The supervision tree, with restarts and mailbox depths."""
        return self._backend.loop.look(self._backend.tree.statistics)

    async def aclose(self) -> None:
        """Hands over: running work gets the grace period to reach a boundary. Cancelling this leaves it stopping."""
        with contextlib.suppress(Unavailable):
            await run_on(self._backend.loop, self._backend.tree.stop)


def backend_of(runtime: object) -> Backend:
    if not isinstance(runtime, Runtime):
        raise InvalidParams(f"runtime must be what open_runtime or run_runtime gave, not {runtime!r:.60}")
    return runtime._backend


def open_runtime(
    data: str | os.PathLike[str], agents: Sequence[Agent] | None = None, **options: Unpack[Options]
) -> AbstractAsyncContextManager[Runtime]:
    """Runs a runtime on the directory `data` for the length of an `async with`. The first agent is the default.

    It works on Trio and on asyncio, and your async tools, models and context sources run on the loop that opened it.
    Sessions that were cut off carry on by themselves. Leaving the block, also by an exception, lets running work reach
    a boundary within the grace period. Cancellation skips the grace; what it cuts off is recovered as after a crash.
    """
    core = Core(make_settings(data, agents, options))
    return OnAnyLoop(lambda: open_core(core), calls_back=True)


async def run_runtime(
    data: str | os.PathLike[str],
    agents: Sequence[Agent] | None = None,
    *,
    task_status: trio.TaskStatus[Runtime] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[Options],
) -> None:
    """For `nursery.start`, which returns the `Runtime`. It runs until `Runtime.aclose` or until it is cancelled."""
    if not trio.lowlevel.in_trio_task():
        raise InvalidParams("run_runtime is for a Trio nursery: on asyncio, use `async with tercet.open_runtime(...)`")
    core = Core(make_settings(data, agents, options))
    async with open_core(core) as runtime:
        task_status.started(runtime)
        await core.tree.wait_stopped()


def open_settings(settings: Settings) -> AbstractAsyncContextManager[Runtime]:
    """As `open_runtime`, with the settings that hosts are not offered."""
    return open_core(Core(settings))


@asynccontextmanager
async def open_core(core: Core) -> AsyncIterator[Runtime]:
    failure: BaseException | None = None
    try:
        async with core.opened(), trio.open_nursery() as nursery:
            runtime = Runtime(core)  # type: ignore[abstract]
            core.host = Host(core.settings.deps, runtime.state, runtime)
            await nursery.start(core.run)
            try:
                yield runtime
            except BaseException as error:
                if holds(error, (trio.Cancelled, KeyboardInterrupt, GeneratorExit)):
                    raise
                failure = error
            await core.tree.stop()
    except BaseExceptionGroup as group:
        # A host catches `TercetError` around the block, so Tercet's own nursery must not wrap anything.
        failure = group.exceptions[0] if len(group.exceptions) == 1 else group
    if failure is not None:
        raise failure
