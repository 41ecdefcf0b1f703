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
    """Runs sessions in this process. `open_runtime` gives one, and it has all the methods of `Sessions`."""

    def __init__(self, core: Core) -> None:
        self._core, self._backend = core, Backend(core)
        self._transport, self._state = portable_transport(self._backend), portable(self._backend.state)

    @property
    def state(self) -> KeyedState:
        """Durable JSON values by namespace and key."""
        return self._state

    def statistics(self) -> ActorStatistics:
        """Returns the tree of the runtime's actors, with their restarts and how many messages wait for each."""
        return self._backend.loop.look(self._backend.tree.statistics)

    async def aclose(self) -> None:
        """Stops the runtime, as leaving its block does. Cancelling this leaves it stopping.

        Nothing new starts. Model requests and tools that are running get `grace_seconds` to finish, and the next
        runtime on the store goes on from there.
        """
        with contextlib.suppress(Unavailable):
            await run_on(self._backend.loop, self._backend.tree.stop)


def backend_of(runtime: object) -> Backend:
    if not isinstance(runtime, Runtime):
        raise InvalidParams(f"runtime must be what open_runtime or run_runtime gave, not {runtime!r:.60}")
    return runtime._backend


def open_runtime(
    data: str | os.PathLike[str], agents: Sequence[Agent] | None = None, **options: Unpack[Options]
) -> AbstractAsyncContextManager[Runtime]:
    """Opens a store and runs its sessions for the length of an `async with`, on Trio or on asyncio.

    Sessions that were cut off carry on by themselves. Your async tools, models, hooks and context sources run on the
    loop that opened the runtime.

    Leaving the block, also by an exception, gives running model requests and tools `grace_seconds` to finish.
    Cancellation skips that wait, and what it cuts off is recovered as after a crash.

    Args:
        data: The directory for the store, which is created if need be. One runtime uses it at a time.
        agents: The agents that sessions can use. The first is the default. Without any, there is one plain `Agent()`.
        **options: Any of the following.

    Other Parameters:
        database (str | SqlDriver | None): A PostgreSQL URL, which several runtimes can share, or a driver for your own
            SQLite-compatible database. Default: a SQLite file in `data`.
        directory (str | os.PathLike | None): Where file and shell tools work, unless a session names another place.
            Default: the current directory.
        local_workspace (bool): If false, file and shell tools work only in a remote workspace. Default: true.
        model (str | Model | Fallback): The model of agents that name none. Default: none, so that their steps fail.
            A runtime with no `agents` has `"demo"`, which needs no network or key.
        models (Mapping[str, ModelSettings]): Settings for models, by the names that agents and sessions then use.
            Default: none.
        base_url (str | None): Replaces the address of every model string's provider. Default: each provider's own.
        api_key_env (str | None): The environment variable that holds the key for `base_url`. Default: no key is sent
            there.
        context_window (int | None): The window in tokens, for model strings whose settings give none. The history is
            summarised before it would overflow. Default: unknown.
        max_recoveries (int): How many crashes in a row a session's work is recovered from before it fails. Default: 5.
        grace_seconds (float): How long running model requests and tools get when the runtime closes. Default: 20.
        lease_seconds (float): With PostgreSQL, how long a node may be silent before others take its sessions over. At
            least 0.5. Default: 10.
        stall_timeout_seconds (float): How long a model may make no progress before its request fails and is retried.
            Default: 120.
        max_prompt_bytes (int): The limit on a prompt's text, in UTF-8. Default: 1 MiB.
        max_pending_inputs (int): How many prompts may wait in one session. Default: 1,000.
        max_json_depth (int): How deeply a JSON value may nest, from 4 to 200. Default: 64.
        max_concurrent_steps (int): How many requests to models may run at once. Others wait their turn. Default: 1,000.
        owner_limits (OwnerLimits | None): The limits of each owner to whom `set_limits` has given none. Default: none.
        tracer_provider (TracerProvider | None): An OpenTelemetry provider, which then gets spans for model requests and
            tool calls. Default: none.
        deps (object): Any object, which tools, hooks and context sources get as `context.deps`. Default: `None`.
        redact (Callable[[str], str] | None): A plain function that is applied to prompts, tool results and errors
            before they are stored. Default: none.

    Returns:
        An async context manager that gives the `Runtime`.

    Raises:
        InvalidParams: An option is unknown or wrong, or an agent's model cannot be used.
        Unavailable: On entering the block: another runtime has the directory, or the store cannot be reached, is
            damaged, or is from a newer Tercet.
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
    """Runs a runtime as a Trio task: `runtime = await nursery.start(tercet.run_runtime, data, agents)`.

    It runs until `Runtime.aclose` is called. If it is cancelled instead, what that cuts off is recovered as after a
    crash.

    Args:
        data: The directory for the store, as for `open_runtime`.
        agents: The agents that sessions can use. The first is the default.
        task_status: Passed by `nursery.start`, which then returns the `Runtime`.
        **options: Those of `open_runtime`.

    Raises:
        InvalidParams: It is not called on Trio, or an option is wrong.
        Unavailable: The store cannot be opened.
    """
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
