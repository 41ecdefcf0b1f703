"""A bounded mailbox with one receiver, and the address that sends to it."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar, cast

import trio

from tercet.actors.request import OutcomeUnknown, Reply, Request, protected, reply_to
from tercet.schema.errors import InvalidParams, Unavailable

M = TypeVar("M")
T = TypeVar("T")

MAX_WAITING_SENDERS = 10_000


class MailboxFull(Unavailable):
    """The message was not delivered, because there is no room for it."""


class ActorStopped(Unavailable):
    """The message was not delivered, because the actor has stopped for good."""


def _ignore() -> None:
    pass


@protected
class Mailbox(Generic[M]):
    """The queue from which an actor takes its messages. A supervisor makes it, and keeps it across crashes.

    `async for message in mailbox` ends when the actor is to stop and the queue is empty. `len(mailbox)` is the number
    of messages that wait. Members with an underscore are for supervisors.

    Args:
        name: The actor's name, for errors and logs.
        capacity: How many messages may wait.

    Attributes:
        name: The actor's name.
        address: What sends to this mailbox.
        restarts: How many runs of this actor came before the present one.
    """

    def __init__(self, name: str, capacity: int) -> None:
        if type(capacity) is not int or capacity < 1:
            raise InvalidParams(f"the capacity of {name} must be an integer of at least 1, not {capacity!r:.60}")
        self.name = name
        self.address: Address[M] = Address(self)
        self.restarts = 0
        """How many runs of this actor came before the present one."""
        self._capacity = capacity
        self._queue: deque[M] = deque()
        self._senders: dict[trio.lowlevel.Task, M] = {}
        self._owed: dict[Reply[Any], None] = {}
        self._receiver: trio.lowlevel.Task | None = None
        self._closed = False
        self._closing = trio.lowlevel.ParkingLot()
        self._busy = False
        self._on_ready: Callable[[], None] | None = None
        self._on_idle: Callable[[], None] = _ignore
        self._on_busy: Callable[[], None] = _ignore

    def __len__(self) -> int:
        return len(self._queue)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> M:
        if not await self._wait():
            raise StopAsyncIteration
        return self._take()

    async def receive_batch(self, limit: int) -> list[M]:
        """Waits for a message, and takes all that are ready. Cancelling it takes nothing.

        Args:
            limit: The most to take, at least 1.

        Returns:
            The messages in order, or an empty list when the actor is to stop.
        """
        if limit < 1:
            raise InvalidParams(f"limit must be at least 1, not {limit}")
        await self._wait()
        return self.receive_batch_nowait(limit)

    def receive_batch_nowait(self, limit: int) -> list[M]:
        """Takes the messages that are ready, which may be none.

        Args:
            limit: The most to take.
        """
        return [self._take() for _ in range(min(limit, len(self._queue)))]

    def ready(self) -> None:
        """Tells the supervisor that the next child may start. The first receive does so by itself."""
        if self._on_ready is not None:
            announce, self._on_ready = self._on_ready, None
            announce()

    async def wait_stopping(self) -> None:
        """Returns once the actor is asked to stop. For actors that receive nothing; it calls `ready`."""
        self.ready()
        if self._closed:
            await trio.lowlevel.checkpoint()
        else:
            await self._closing.park()

    @property
    def stopping(self) -> bool:
        """Whether the actor has been asked to stop."""
        return self._closed

    @property
    def busy(self) -> bool:
        """Set this while the actor has work under way between messages, so that it is not dropped as idle."""
        return self._busy

    @busy.setter
    def busy(self, busy: bool) -> None:
        self._busy = busy
        if busy:
            self._on_busy()
        elif self._idle:
            self._on_idle()

    @property
    def _idle(self) -> bool:
        return self._receiver is not None and not self._busy and not self._owed

    async def _wait(self) -> bool:
        if self._on_ready is not None:
            self.ready()
        if self._queue or self._closed:
            await trio.lowlevel.checkpoint()
        # Another of the actor's tasks may take the message first, and that must not read as a request to stop.
        while not (self._queue or self._closed):
            if self._receiver is not None:
                raise trio.BusyResourceError(f"another task is receiving from {self.name}")
            self._receiver = trio.lowlevel.current_task()
            if self._idle:
                self._on_idle()
            await trio.lowlevel.wait_task_rescheduled(self._abort_receive)
        return bool(self._queue)

    def _abort_receive(self, _: object) -> trio.lowlevel.Abort:
        self._receiver = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _wake_receiver(self) -> None:
        if self._receiver is not None:
            trio.lowlevel.reschedule(self._receiver)
            self._receiver = None

    def _take(self) -> M:
        message = self._queue.popleft()
        if pending := reply_to(message):
            if pending._debtor is not None:  # It was told to two actors.
                pending._debtor._release(pending)
            pending._debtor = self
            self._owed[pending] = None
        if self._senders:
            sender = next(iter(self._senders))
            self._put(self._senders.pop(sender))
            trio.lowlevel.reschedule(sender)
        return message

    def _reorder(self, order: Callable[[Iterable[M]], Iterable[M]]) -> None:
        """For a receiver that knows which of its messages may overtake which."""
        self._queue = deque(order(self._queue))

    def _release(self, pending: Reply[Any]) -> None:
        del self._owed[pending]
        if self._receiver is not None and self._idle:
            self._on_idle()

    def _has_room(self) -> bool:
        if self._closed:
            raise ActorStopped(f"{self.name} has stopped")
        return len(self._queue) < self._capacity

    def _check_room(self) -> None:
        if not self._has_room():
            raise MailboxFull(f"{self.name} has {self._capacity:,} messages waiting: try again later")

    def _put(self, message: M) -> None:
        # A request that is told on no longer depends on the actor that passed it.
        if (pending := reply_to(message)) and (forwarder := pending._debtor) is not None:
            pending._debtor = None
            forwarder._release(pending)
        self._append(message)

    def _append(self, message: M) -> None:
        self._queue.append(message)
        self._wake_receiver()

    async def _put_when_room(self, message: M) -> None:
        if len(self._senders) >= MAX_WAITING_SENDERS:
            self._check_room()
        sender = trio.lowlevel.current_task()
        self._senders[sender] = message
        refused: list[bool] = []
        sender.custom_sleep_data = refused

        def abort(_: object) -> trio.lowlevel.Abort:
            del self._senders[sender]
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)
        if refused:
            raise ActorStopped(f"{self.name} has stopped")

    def _close(self) -> None:
        """Refuses new messages, and lets the actor finish those that are queued."""
        self._closed = True
        for sender in self._senders:
            sender.custom_sleep_data.append(True)
            trio.lowlevel.reschedule(sender)
        self._senders.clear()
        self._closing.unpark_all()
        self._wake_receiver()

    def _end_run(self) -> None:
        """Fails what the ended run had taken. What is queued waits for its successor."""
        self._busy = False
        for pending in list(self._owed):
            pending._settle(None, OutcomeUnknown(f"{self.name} ended before it answered: the outcome is unknown"))

    def _retire(self) -> None:
        """Fails what is queued: there will be no successor."""
        self._close()
        while self._queue:
            if pending := reply_to(self._queue.popleft()):
                pending._settle(None, ActorStopped(f"{self.name} has stopped"))


@protected
class Address(Generic[M]):
    """Sends messages to an actor. They arrive in order and at most once. It stays valid across restarts."""

    __slots__ = ("_mailbox",)

    def __init__(self, mailbox: Mailbox[M]) -> None:
        self._mailbox = mailbox

    def __repr__(self) -> str:
        return f"<Address {self._mailbox.name}>"

    def tell_nowait(self, message: M) -> None:
        """Queues a message without waiting.

        Args:
            message: Any object.

        Raises:
            MailboxFull: There is no room.
            ActorStopped: The actor has stopped for good.
        """
        self._mailbox._check_room()
        self._mailbox._put(message)

    async def tell(self, message: M) -> None:
        """Queues a message, waiting for room. If this is cancelled, the message was not sent.

        Args:
            message: Any object.

        Raises:
            MailboxFull: 10,000 senders are already waiting for room.
            ActorStopped: The actor has stopped for good.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._mailbox._has_room():
            self._mailbox._put(message)
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await self._mailbox._put_when_room(message)

    def ask_nowait(self, request: Request[T]) -> Reply[T]:
        """Queues a request without waiting.

        Args:
            request: One that is not already waiting for an answer.

        Returns:
            The reply, to wait for later.

        Raises:
            MailboxFull: There is no room.
            ActorStopped: The actor has stopped for good.
        """
        self._mailbox._check_room()
        pending = Reply(request)
        self._mailbox._append(request)  # type: ignore[arg-type]
        return pending

    async def ask(self, request: Request[T]) -> T:
        """Queues a request, waiting for room, and waits for its answer. Cancelling never withdraws a queued request.

        Args:
            request: One that is not already waiting for an answer.

        Returns:
            What the actor passed to `reply`. What it passed to `fail` is raised.

        Raises:
            MailboxFull: 10,000 senders are already waiting for room.
            ActorStopped: The actor stopped for good before it took the request.
            OutcomeUnknown: The actor took the request, and ended without answering.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._mailbox._has_room():
            return await self.ask_nowait(request).wait()
        pending = Reply(request)
        try:
            await self._mailbox._put_when_room(cast(M, request))
        except BaseException:
            pending._settle(None, None)
            raise
        return await pending.wait()
