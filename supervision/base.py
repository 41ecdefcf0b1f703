"""What both kinds of supervisor share: being run, stopped and nested."""

import abc
from collections.abc import Callable
from typing import Any

import trio

from tercet.actors.mailbox import Mailbox
from tercet.schema.errors import InvalidParams
from tercet.schema.values import ActorStatistics


class BaseSupervisor(abc.ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._in_use = False
        self._stop_requested = False
        self._changed = trio.Event()
        self._ended = trio.Event()
        self._own_mailbox: Mailbox[Any] | None = None

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Runs the children until `stop` is called. Cancelling it cancels them, with no grace.

        Args:
            task_status: Passed by `nursery.start`, which returns once all children are ready.

        Raises:
            TooManyRestarts: The children of a `Supervisor` have ended more often than its policy allows.
            InvalidParams: It has been run or nested before. A supervisor runs once.
        """
        self._use()
        try:
            await self._supervise(task_status.started)
        finally:
            self._retire()

    async def stop(self) -> None:
        """Asks the children to stop, and returns when they have. Cancelling this leaves the stop under way."""
        self._request_stop()
        if not self._in_use:
            self._retire()
        await self.wait_stopped()

    async def wait_stopped(self) -> None:
        """Returns when `run` has ended."""
        await self._ended.wait()

    @abc.abstractmethod
    def statistics(self) -> ActorStatistics:
        """Returns the tree from here down, with each actor's restarts and how many messages wait for it."""

    @abc.abstractmethod
    async def _supervise(self, started: Callable[[], None]) -> None:
        """One run. When nested, it may run again with the same mailboxes."""

    @property
    def _may_run_again(self) -> bool:
        return self._own_mailbox is not None and not self._own_mailbox.stopping

    def _use(self) -> None:
        if self._in_use:
            raise InvalidParams(f"{self.name} has already been run or nested: make a new supervisor")
        self._in_use = True

    def _retire(self) -> None:
        self._stop_requested = True
        self._ended.set()

    def _request_stop(self) -> None:
        self._stop_requested = True
        self._changed.set()

    async def _wait_for_change(self, deadline: float) -> None:
        with trio.move_on_at(deadline):
            await self._changed.wait()
        self._changed = trio.Event()

    async def _run_nested(self, mailbox: Mailbox[Any]) -> None:
        self._own_mailbox = mailbox

        async def relay_stop() -> None:
            if not mailbox.stopping:
                await mailbox._closing.park()
            self._request_stop()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(relay_stop)
            await self._supervise(mailbox.ready)
            nursery.cancel_scope.cancel()
