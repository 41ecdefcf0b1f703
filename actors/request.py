"""Typed requests, and the replies that their askers wait for."""

import inspect
from typing import Any, Generic, Protocol, TypeVar

import trio

from tercet.schema.errors import Unavailable

T = TypeVar("T")


def protected(kind: type[T]) -> type[T]:
    """Defers Ctrl-C during a class's methods. Halfway through waking a task or publishing, it would corrupt state."""
    for member in vars(kind).values():
        for function in (member.fget, member.fset) if isinstance(member, property) else (member,):
            if inspect.isfunction(function):
                trio.lowlevel.enable_ki_protection(function)
    return kind


class OutcomeUnknown(Unavailable):
    """The actor took the request and ended without answering it. It is never delivered again."""


@protected
class Request(Generic[T]):
    """A message whose class fixes the type of its reply: `class Count(Request[int])`.

    The first answer counts. Answering a request that was told rather than asked, or whose asker has left, does nothing.
    An actor may `tell` a request on to another, which then owes the answer.
    """

    __slots__ = ("_reply",)

    def reply(self, value: T) -> None:
        """Answers the request.

        Args:
            value: What the asker's call returns.
        """
        if pending := reply_to(self):
            pending._settle(value, None)

    def fail(self, error: Exception) -> None:
        """Answers the request with an error.

        Args:
            error: What the asker's call raises.
        """
        if pending := reply_to(self):
            pending._settle(None, error)


class _Debtor(Protocol):
    """The mailbox whose actor owes a reply."""

    def _release(self, reply: "Reply[Any]", /) -> None: ...


@protected
class Reply(Generic[T]):
    """An answer that is still to come, as `Address.ask_nowait` gives it."""

    __slots__ = ("_debtor", "_error", "_settled", "_value", "_waiter")

    def __init__(self, request: Request[T]) -> None:
        if not isinstance(request, Request):
            raise TypeError(f"only an instance of a Request class can be asked, not {request!r:.60}: use tell")
        if hasattr(request, "_reply") and reply_to(request):
            raise RuntimeError(f"this {type(request).__name__} is still waiting for its answer: make a new one")
        object.__setattr__(request, "_reply", self)
        self._settled = False
        self._value: Any = None
        self._error: Exception | None = None
        self._waiter: trio.lowlevel.Task | None = None
        self._debtor: _Debtor | None = None

    async def wait(self) -> T:
        """Waits for the answer. Cancelling this does not withdraw the request. One task may wait at a time.

        Returns:
            What the actor passed to `reply`. What it passed to `fail` is raised.

        Raises:
            ActorStopped: The actor stopped for good before it took the request.
            OutcomeUnknown: The actor took the request, and ended without answering.
        """
        if self._settled:
            await trio.lowlevel.checkpoint()
        elif self._waiter is not None:
            raise trio.BusyResourceError("another task is waiting for this reply")
        else:
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        if self._error is not None:
            raise self._error
        return self._value  # type: ignore[no-any-return]

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._waiter = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _settle(self, value: object, error: Exception | None) -> None:
        self._settled, self._value, self._error = True, value, error
        if self._debtor is not None:
            self._debtor._release(self)
        if self._waiter is not None:
            trio.lowlevel.reschedule(self._waiter)
            self._waiter = None


def reply_to(message: object) -> Reply[Any] | None:
    """The reply that `message` still owes, if it is a request that was asked."""
    pending = getattr(message, "_reply", None)
    return pending if type(pending) is Reply and not pending._settled else None
