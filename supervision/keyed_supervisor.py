"""A supervisor of children that are found by key, started on demand and dropped when idle.

A child is idle while it waits for a message, owes no reply and has not set `mailbox.busy`. It lingers for a while, so
that it can keep what it has loaded. Each child restarts alone, within a budget of its own; past that it is dropped,
and the next message starts afresh. One that returns is dropped too, unless messages are waiting: that counts as a
crash. No two actors ever run for one key.
"""

import contextvars
import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, Literal, TypeVar

import trio

from tercet.actors.mailbox import ActorStopped, Address, Mailbox, MailboxFull
from tercet.actors.request import Request
from tercet.schema.arguments import check_integer
from tercet.schema.errors import sole_error
from tercet.schema.values import ActorStatistics
from tercet.supervision.base import BaseSupervisor
from tercet.supervision.restarts import RestartBudget, RestartPolicy, TooManyRestarts, check_seconds

K = TypeVar("K", bound=Hashable)
M = TypeVar("M")
T = TypeVar("T")

LISTED_CHILDREN = 100
logger = logging.getLogger("tercet.supervision")


class KeyedSupervisor(BaseSupervisor, Generic[K, M]):
    """Runs one actor for each key that is sent a message, and drops it again when it has been idle.

    An actor is idle while it waits for a message, owes no reply and has not set `mailbox.busy`. `key in supervisor`
    says whether a key has an actor now.

    Args:
        name: For errors, logs and statistics.
        actor: An async function that takes the key and its `Mailbox`.
        policy: The limit on restarts, of each actor by itself. One that passes it is dropped, and the next message
            starts afresh. By default it is `RestartPolicy()`.
        capacity: How many messages may wait for each actor.
        grace_seconds: How long the actors have, once they are asked to stop, before they are cancelled.
        linger_seconds: How long an idle actor is kept.
        max_idle: How many idle actors are kept.
        max_children: How many actors there may be. If none of those is idle, a message for a new key raises
            `MailboxFull`.
        on_give_up: An async function that is called with the key and the `TooManyRestarts` when an actor is dropped for
            its crashes.
    """

    def __init__(
        self,
        name: str,
        actor: Callable[[K, Mailbox[M]], Awaitable[object]],
        *,
        policy: RestartPolicy | None = None,
        capacity: int = 1024,
        grace_seconds: float = 5,
        linger_seconds: float = 60,
        max_idle: int = 1000,
        max_children: int = 100_000,
        on_give_up: Callable[[K, TooManyRestarts], Awaitable[object]] | None = None,
    ) -> None:
        super().__init__(name)
        self._actor, self._on_give_up = actor, on_give_up
        self._policy = policy or RestartPolicy()
        self._capacity = check_integer(capacity, "capacity", 1)
        self._max_idle = check_integer(max_idle, "max_idle", 1)
        self._max_children = check_integer(max_children, "max_children", 1)
        self._grace_seconds = check_seconds(grace_seconds, "grace_seconds")
        self._linger_seconds = check_seconds(linger_seconds, "linger_seconds")
        self._context = contextvars.Context()
        self._mailboxes: dict[K, Mailbox[M]] = {}
        self._running: set[K] = set()
        self._idle_since: dict[K, float] = {}
        self._nursery: trio.Nursery | None = None
        self._restarts = 0

    def __contains__(self, key: K) -> bool:
        return key in self._mailboxes

    @property
    def working(self) -> int:
        """How many children are not idle."""
        return len(self._mailboxes) - len(self._idle_since)

    def _is_free(self, key: K) -> bool:
        """Whether a message for `key` would be taken at once, by an actor that is doing nothing else."""
        if self._stop_requested or self._nursery is None:
            return False
        return key in self._idle_since or (key not in self._running and len(self._mailboxes) < self._max_children)

    def tell_nowait(self, key: K, message: M) -> None:
        """Queues a message without waiting, as `Address.tell_nowait` does.

        Args:
            key: Whose actor gets it. That is started if need be.
            message: Any object.
        """
        self._address(key).tell_nowait(message)

    async def tell(self, key: K, message: M) -> None:
        """Queues a message, waiting for room, as `Address.tell` does. If this is cancelled, it was not sent.

        Args:
            key: Whose actor gets it. That is started if need be.
            message: Any object.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._address(key).tell(message)

    async def ask(self, key: K, request: Request[T]) -> T:
        """Queues a request and returns its answer, as `Address.ask` does. Cancelling never withdraws a queued one.

        Args:
            key: Whose actor gets it. That is started if need be.
            request: One that is not already waiting for an answer.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._address(key).ask(request)

    def statistics(self) -> ActorStatistics:
        """Returns the totals of restarts and waiting messages, and up to 100 actors, the idle ones last."""
        working = (key for key in self._mailboxes if key not in self._idle_since)
        listed = itertools.islice(itertools.chain(working, reversed(self._idle_since)), LISTED_CHILDREN)
        children = []
        for key in listed:
            state: Literal["idle", "running"] = "idle" if key in self._idle_since else "running"
            children.append(ActorStatistics(str(key), state, self._mailboxes[key].restarts, len(self._mailboxes[key])))
        depth = sum(map(len, self._mailboxes.values()))
        own: Literal["running", "stopped"] = "running" if self._nursery or self._running else "stopped"
        return ActorStatistics(self.name, own, self._restarts, depth, len(self._mailboxes), tuple(children))

    def _address(self, key: K) -> Address[M]:
        if self._stop_requested:
            raise ActorStopped(f"{self.name} has stopped")
        if (mailbox := self._mailboxes.get(key)) is not None:
            self._idle_since.pop(key, None)
            return mailbox.address
        if len(self._mailboxes) >= self._max_children:
            if not self._idle_since:
                raise MailboxFull(f"{self.name} has {self._max_children:,} children at work: try again later")
            self._drop(next(iter(self._idle_since)))
        mailbox = self._mailboxes[key] = Mailbox(f"{self.name}/{key}", self._capacity)
        mailbox._on_idle = lambda: self._note_idle(key, mailbox)
        mailbox._on_busy = lambda: self._note_busy(key, mailbox)
        self._start(key)
        return mailbox.address

    def _start(self, key: K) -> None:
        if (nursery := self._nursery) is not None and key not in self._running:
            self._running.add(key)
            # A child outlives the sender that starts it, so it must not inherit that sender's context variables.
            self._context.run(lambda: nursery.start_soon(self._keep, key, name=f"{self.name}/{key}"))

    def _note_idle(self, key: K, mailbox: Mailbox[M]) -> None:
        if not mailbox.stopping and key not in self._idle_since:
            self._idle_since[key] = trio.current_time()
            if len(self._idle_since) > self._max_idle:
                self._drop(next(iter(self._idle_since)))

    def _note_busy(self, key: K, mailbox: Mailbox[M]) -> None:
        if not mailbox.stopping:
            self._idle_since.pop(key, None)

    def _drop(self, key: K) -> None:
        """No checkpoint separates the check from the removal, so no message lands in a dropped mailbox."""
        del self._idle_since[key]
        if self._mailboxes[key]._idle:
            self._mailboxes.pop(key)._close()

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, started: Callable[[], None]) -> None:
        self._context = contextvars.copy_context()
        try:
            async with trio.open_nursery() as nursery:
                self._nursery = nursery
                try:
                    for key in self._mailboxes:
                        self._start(key)
                    started()
                    while not self._stop_requested:
                        await self._wait_for_change(self._drop_expired())
                finally:
                    # The nursery may close at any moment now. Later messages wait in their mailbox for the next run.
                    self._nursery = None
                for mailbox in self._mailboxes.values():
                    mailbox._close()
                nursery.cancel_scope.relative_deadline = self._grace_seconds
        finally:
            self._idle_since.clear()
            for mailbox in self._mailboxes.values():
                mailbox.restarts += 1

    def _drop_expired(self) -> float:
        """Returns when to look again."""
        now = trio.current_time()
        for key, since in list(self._idle_since.items()):
            if since + self._linger_seconds > now:
                return max(since + self._linger_seconds, now + self._linger_seconds / 20)
            self._drop(key)
        return now + max(self._linger_seconds, 0.05) if self._linger_seconds < math.inf else math.inf

    async def _keep(self, key: K) -> None:
        """Runs the key's actors in turn: a message that comes while a dropped one is ending waits for the next."""
        try:
            while (mailbox := self._mailboxes.get(key)) is not None:
                refusal = await self._run_child(key, mailbox)
                if self._mailboxes.get(key) is mailbox:
                    del self._mailboxes[key]
                    self._idle_since.pop(key, None)
                mailbox._retire()
                if refusal is not None:
                    await self._give_up(key, refusal)
        finally:
            self._running.discard(key)

    async def _run_child(self, key: K, mailbox: Mailbox[M]) -> TooManyRestarts | None:
        budget = RestartBudget(self._policy)
        while True:
            crash: BaseException | None = None
            try:
                await self._actor(key, mailbox)
            except* Exception as errors:
                crash = sole_error(errors)
                logger.error("%s crashed", mailbox.name, exc_info=crash)
            finally:
                mailbox._end_run()
            if mailbox.stopping or not (crash or len(mailbox)):
                return None
            self._idle_since.pop(key, None)
            try:
                await trio.sleep(budget.spend(mailbox.name, crash))
            except TooManyRestarts as refusal:
                return refusal
            mailbox.restarts += 1
            self._restarts += 1

    async def _give_up(self, key: K, refusal: TooManyRestarts) -> None:
        logger.error("%s", refusal)
        if self._on_give_up is not None:
            try:
                await self._on_give_up(key, refusal)
            except Exception:
                logger.exception("on_give_up of %s failed for %s", self.name, key)

    def _retire(self) -> None:
        super()._retire()
        for mailbox in self._mailboxes.values():
            mailbox._retire()
        self._mailboxes.clear()
