"""The runtime and the client for code with no event loop: `with` for `async with`, and no `await`.

Any thread may use them. Async tools, models and context sources get an asyncio loop of their own.
"""

import asyncio
import functools
import inspect
import os
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

import trio

import tercet
from tercet.bridge.host import asyncio_thread
from tercet.bridge.loops import ENDED, FORKED, LOOK_SECONDS, AsyncioLoop, Job, current_loop
from tercet.runtime.settings import Options
from tercet.schema import api, keyed_state, maintenance, session_handle
from tercet.schema.errors import InvalidParams, Unavailable
from tercet.schema.feed import HOLD_SECONDS, Feeds, Notice
from tercet.schema.json import Json
from tercet.schema.owners import Metering
from tercet.schema.updates import Delta, Update
from tercet.schema.values import ActorStatistics, Event

__all__ = ["Client", "KeyedState", "Runtime", "SessionHandle", "connect", "open_runtime"]

P = ParamSpec("P")
T = TypeVar("T")


class _Blocking:
    """The asyncio interface, called on its own loop from other threads."""

    def __init__(self, loop: AsyncioLoop, inner: Any) -> None:
        self._loop, self._inner = loop, inner

    def _call(self, name: str, /, *arguments: object, **options: object) -> Any:
        async def call() -> object:
            result = getattr(self._inner, name)(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        result = _wait(self._loop, call)
        return SessionHandle(self._loop, result) if isinstance(result, api.Handle) else result


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """A method with the signature and the documentation of an async one."""
    return functools.wraps(method)(lambda self, /, *given, **named: self._call(method.__name__, *given, **named))


def _giving_handle(method: Callable[Concatenate[Any, P], Any]) -> Callable[Concatenate[Any, P], "SessionHandle"]:
    return _blocking(method)


class SessionHandle(_Blocking):
    """One conversation with an agent. It has the methods of `tercet.SessionHandle`, called without `await`."""

    get = _blocking(session_handle.SessionHandle.get)
    update = _blocking(session_handle.SessionHandle.update)
    delete = _blocking(session_handle.SessionHandle.delete)
    prompt = _blocking(session_handle.SessionHandle.prompt)
    call = _blocking(session_handle.SessionHandle.call)
    wait = _blocking(session_handle.SessionHandle.wait)
    resume = _blocking(session_handle.SessionHandle.resume)
    interrupt = _blocking(session_handle.SessionHandle.interrupt)
    compact = _blocking(session_handle.SessionHandle.compact)
    revert = _blocking(session_handle.SessionHandle.revert)
    regenerate = _blocking(session_handle.SessionHandle.regenerate)
    fork = _giving_handle(session_handle.SessionHandle.fork)
    messages = _blocking(session_handle.SessionHandle.messages)
    events = _blocking(session_handle.SessionHandle.events)
    inputs = _blocking(session_handle.SessionHandle.inputs)
    cancel_input = _blocking(session_handle.SessionHandle.cancel_input)
    output = _blocking(session_handle.SessionHandle.output)
    signal = _blocking(session_handle.SessionHandle.signal)
    resolve_call = _blocking(session_handle.SessionHandle.resolve_call)
    schedule = _blocking(session_handle.SessionHandle.schedule)
    schedules = _blocking(session_handle.SessionHandle.schedules)
    unschedule = _blocking(session_handle.SessionHandle.unschedule)

    @property
    def id(self) -> str:
        """The session's id."""
        return str(self._inner.id)

    def __repr__(self) -> str:
        return repr(self._inner)

    @overload
    def subscribe(self, *, after: int = 0) -> AbstractContextManager[Iterator[Event | Delta]]: ...

    @overload
    def subscribe(self, *, after: int = 0, progress: bool) -> AbstractContextManager[Iterator[Update]]: ...

    @contextmanager
    def subscribe(self, *, after: int = 0, progress: bool = False) -> Iterator[Iterator[Any]]:
        """Follows the session live: use it with `with`, and iterate over what that gives.

        Each `Event` comes once and in order, the stored ones first. Between them, each `Delta` has text that the model
        is writing.

        Args:
            after: The `seq` of the last event that you have, or 0 for the start.
            progress: Also gives tools' live output, as `Progress`.
        """
        with _entered(self._loop, self._inner.subscribe(after=after, progress=progress)) as stream:
            yield _Stream(self._loop, stream)


class _Stream(_Blocking):
    _inner: AsyncIterator[Any]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return _wait(self._loop, self._inner.__anext__)


class KeyedState(_Blocking):
    """A durable store of JSON values. It has the methods of `tercet.KeyedState`, called without `await`."""

    entry = _blocking(keyed_state.KeyedState.entry)
    set = _blocking(keyed_state.KeyedState.set)
    delete = _blocking(keyed_state.KeyedState.delete)
    update = _blocking(keyed_state.KeyedState.update)
    list = _blocking(keyed_state.KeyedState.list)

    def get(self, namespace: str, key: str) -> Json:
        """Returns a value, or `None` if there is none.

        Args:
            namespace: The group that the key is in.
            key: The value's name.
        """
        return self._call("get", namespace, key)


class _Sessions(_Blocking):
    create_session = _giving_handle(api.Sessions.create_session)
    session = _giving_handle(api.Sessions.session)
    list_sessions = _blocking(api.Sessions.list_sessions)
    search = _blocking(api.Sessions.search)
    export_log = _blocking(maintenance.HandlesAndLogs.export_log)
    import_log = _blocking(maintenance.HandlesAndLogs.import_log)
    permission_requests = _blocking(api.Sessions.permission_requests)
    reply_permission = _blocking(api.Sessions.reply_permission)
    preview_permission = _blocking(api.Sessions.preview_permission)
    waits = _blocking(api.Sessions.waits)
    grants = _blocking(api.Sessions.grants)
    revoke_grant = _blocking(api.Sessions.revoke_grant)
    erase = _blocking(maintenance.Erasing.erase)
    set_limits = _blocking(Metering.set_limits)
    usage = _blocking(Metering.usage)
    create_feed = _blocking(Feeds.create_feed)
    delete_feed = _blocking(Feeds.delete_feed)
    take_notices = _blocking(Feeds.take_notices)
    ack_notices = _blocking(Feeds.ack_notices)

    def feed(self, name: str, *, batch: int = 1, hold_seconds: float = HOLD_SECONDS) -> Iterator[Notice]:
        """Gives a feed's notices to `for`, for ever. Asking for the next acknowledges the last.

        Args:
            name: The feed's name. Asking for the first notice creates the feed, if need be.
            batch: How many notices to take at a time, up to 1,000. They are acknowledged together, after the last.
            hold_seconds: How long you have for a batch, before its notices are handed out again.
        """
        return _Stream(self._loop, self._inner.feed(name, batch=batch, hold_seconds=hold_seconds))

    @property
    def state(self) -> KeyedState:
        """Durable JSON values by namespace and key."""
        return KeyedState(self._loop, self._inner.state)

    def statistics(self) -> ActorStatistics:
        """Returns the tree of the runtime's actors, with their restarts and how many messages wait for each."""
        found: ActorStatistics = self._call("statistics")
        return found


class Client(_Sessions):
    """A connection to a gateway. It has the methods of `tercet.Client`, called without `await`."""

    create_token = _blocking(tercet.Client.create_token)
    revoke_tokens = _blocking(tercet.Client.revoke_tokens)


class Runtime(_Sessions):
    """Runs sessions in this process. It has the methods of `tercet.Runtime`, called without `await`."""

    def close(self) -> None:
        """Stops the runtime, as leaving its block does. Running work gets `grace_seconds` to finish."""
        self._call("aclose")


def open_runtime(
    data: str | os.PathLike[str], agents: "Sequence[tercet.Agent] | None" = None, **options: Unpack[Options]
) -> AbstractContextManager[Runtime]:
    """Opens a store and runs its sessions, in threads of their own, for the length of a `with`.

    Args:
        data: The directory for the store, which is created if need be. One runtime uses it at a time.
        agents: The agents that sessions can use. The first is the default.
        **options: Those of `tercet.open_runtime`.

    Returns:
        A context manager that gives the `Runtime`.

    Raises:
        InvalidParams: An option is wrong, or the call would block an event loop that a runtime needs.
        Unavailable: On entering the block: the store cannot be opened.
    """
    return _opened(Runtime, tercet.open_runtime(data, agents, **options))


def connect(
    url: str, *, token: str, ssl_context: ssl.SSLContext | None = None, reconnect_seconds: float = 60
) -> AbstractContextManager[Client]:
    """Connects to a gateway for the length of a `with`.

    Args:
        url: The gateway's address.
        token: The operator's token, or a user's.
        ssl_context: For a TLS connection whose certificate the system does not trust.
        reconnect_seconds: How long to keep trying after the connection is lost.

    Returns:
        A context manager that gives the `Client`.
    """
    return _opened(
        Client, tercet.connect(url, token=token, ssl_context=ssl_context, reconnect_seconds=reconnect_seconds)
    )


@contextmanager
def _opened(kind: Callable[[Any, Any], T], block: AbstractAsyncContextManager[object]) -> Iterator[T]:
    with asyncio_thread() as loop, _entered(loop, block) as inner:
        yield kind(loop, inner)


@contextmanager
def _entered(loop: AsyncioLoop, block: AbstractAsyncContextManager[T]) -> Iterator[T]:
    value = _wait(loop, block.__aenter__)
    failure: BaseException | None = None
    try:
        yield value
    except BaseException as error:
        failure = error
        raise
    finally:
        # A block that was never left is closed at the interpreter's exit, when its threads no longer run.
        if not (loop.is_inherited or loop.loop.is_closed() or sys.is_finalizing()):
            _wait(loop, lambda: block.__aexit__(None if failure is None else type(failure), failure, None))


def _wait(loop: AsyncioLoop, function: Callable[[], Awaitable[T]]) -> T:
    """Ctrl-C cancels the call."""
    if loop.is_inherited:
        raise Unavailable(FORKED)
    if trio.lowlevel.in_trio_run() or (
        (here := asyncio._get_running_loop()) and (here is loop.loop or current_loop().hosted_runtimes)
    ):
        raise InvalidParams(
            "a blocking call here would stop its own loop, which a runtime may need in order to answer: "
            "await the async interface, such as context.sessions, or call it from another thread"
        )
    if loop.loop.is_closed():
        raise Unavailable(ENDED)
    job = Job(loop, function, (ended := threading.Event()).set)
    try:
        while not (ended.wait(LOOK_SECONDS) or loop.loop.is_closed()):
            pass
    except BaseException:
        job.cancel()
        raise
    if job.is_cancelled_by_its_loop:
        raise Unavailable(ENDED)
    return job.unwrap()
