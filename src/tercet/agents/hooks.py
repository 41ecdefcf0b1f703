"""Hooks: users' code around each request to a model and each run of a tool. It runs on the host's loop."""

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import trio
from attrs import field, frozen

from tercet.bridge.loops import current_loop, run_on
from tercet.schema.errors import InvalidParams
from tercet.schema.host import Deps, HostContext
from tercet.schema.keyed_state import KeyedState
from tercet.user_code import run_abandonable

T = TypeVar("T")
R = TypeVar("R")
Around: TypeAlias = Callable[..., Awaitable[Any]]

HOOK_SECONDS = 600
"""For a hook's own work before `proceed`, and again after it."""
_METHODS = ("around_step", "around_call")


@frozen(kw_only=True)
class StepContext(HostContext[Deps]):
    """What an `around_step` hook is told about the model request that it wraps.

    Attributes:
        session_id: The session that makes the request.
        model: The name of the model that `proceed` would ask.
        is_summary: Whether the request asks for a summary of the history, to make room in the model's window.
        state: The runtime's saved JSON values, by namespace and key.
        agent: The name of the agent that the session is running.
        owner: The session's owner, if it has one.
        metadata: The session's metadata, overlaid by that of the latest prompt unless a gateway's user sent it. So it
            always comes from your application.
        prompt_metadata: The latest prompt's own metadata, whoever sent it.
        deps: The object that was given to `open_runtime` as `deps`.
        sessions: The runtime, to reach other sessions. It is not limited to this owner's.
    """

    session_id: str
    model: str
    _origin: tuple[str, str] = field(default=("", ""), repr=False, alias="_origin")
    is_summary: bool
    state: KeyedState = field(repr=False)


class BuiltInHook:
    """Marks a hook that runs on the actors' Trio, and that obeys its cancellation."""


def read_hooks(given: Sequence[object]) -> tuple[object, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidParams(f"an agent's hooks must be a list, not {given!r:.80}")
    for hook in given:
        methods = [getattr(hook, name) for name in _METHODS if hasattr(hook, name)]
        if isinstance(hook, type) or not methods or not all(map(inspect.iscoroutinefunction, methods)):
            raise InvalidParams(
                f"a hook must be an instance with `async def around_step` or `async def around_call`, not {hook!r:.80}"
            )
    return tuple(given)


def methods_of(hooks: Sequence[object], name: str) -> tuple[Around, ...]:
    return tuple(getattr(hook, name) for hook in hooks if hasattr(hook, name))


async def around(
    methods: Sequence[Around], subject: T, context: Any, lend: Callable[[T], T], inner: Callable[[T], Awaitable[R]]
) -> Any:
    """Runs `inner` inside the hooks. Each is given `lend(subject)`, and what it leaves running is cancelled."""
    if not methods:
        return await inner(subject)
    method, loop, is_spent = methods[0], current_loop(), False
    hook = getattr(method, "__self__", method)
    if isinstance(hook, BuiltInHook):
        return await method(subject, context, partial(around, methods[1:], subject, context, lend, inner))
    name, lent = f"the hook {type(hook).__name__}", lend(subject)
    timer, below = trio.CancelScope(relative_deadline=HOOK_SECONDS), trio.CancelScope()

    async def go_on(changed: T) -> Any:
        if not below.cancel_called:
            timer.deadline = math.inf
            try:
                with below:
                    return await around(methods[1:], changed, context, lend, inner)
            finally:
                timer.deadline = trio.current_time() + HOOK_SECONDS
        raise RuntimeError(f"{name} has ended before its proceed did")

    async def proceed(changed: T = lent, /) -> Any:
        nonlocal is_spent
        if is_spent:
            raise RuntimeError(f"{name} called proceed twice: each request and each run must be in the log")
        if type(changed) is not type(subject):
            raise TypeError(f"{name} gave proceed a {type(changed).__name__}, and not its {type(subject).__name__}")
        is_spent = True
        return await run_on(loop, partial(go_on, subject if changed is lent else changed))

    with timer:
        try:
            return await run_abandonable(
                name, context.session_id, partial(method, lent, context, proceed), on_host=True
            )
        finally:
            below.cancel()
    raise RuntimeError(f"{name} did not return within {HOOK_SECONDS} s")
