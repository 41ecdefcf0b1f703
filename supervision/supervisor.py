"""A supervisor of an ordered list of children.

Children start in the order added, each ready before the next, and stop in reverse. A `permanent` child is restarted
whenever it ends, a `transient` one only when it crashes, and a `temporary` one never. With `one_for_one` a child
restarts alone. With `rest_for_one` the children after it are cancelled, in reverse, and restart after it. A child that
crashes before it is ready while the supervisor starts, or one restart too many, stops all and raises from `run`.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import trio

from tercet.actors.mailbox import Address, Mailbox
from tercet.schema.errors import InvalidParams, NotFound, Unavailable, sole_error
from tercet.schema.values import ActorStatistics
from tercet.supervision.base import BaseSupervisor
from tercet.supervision.restarts import RestartBudget, RestartPolicy, check_seconds

M = TypeVar("M")
Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
Strategy: TypeAlias = Literal["one_for_one", "rest_for_one"]

START_TIMEOUT_SECONDS = 60
logger = logging.getLogger("tercet.supervision")


class _Child:
    def __init__(
        self, actor: Callable[[Mailbox[Any]], Awaitable[object]], mailbox: Mailbox[Any], restart: Restart, grace: float
    ) -> None:
        self.actor, self.mailbox, self.restart, self.grace_seconds = actor, mailbox, restart, grace
        self.nested: BaseSupervisor | None = None
        self.state: Literal["due", "starting", "running", "ended", "retired"] = "due"
        self.runs = 0
        self.was_ready = False
        self.task: trio.lowlevel.Task | None = None
        self.due_at = -math.inf
        self.error: BaseException | None = None
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self.done.set()

    async def cancel(self) -> None:
        self.scope.cancel()
        # A child that removes itself would wait for its own end.
        with trio.CancelScope(shield=not _runs_under(self.task)):
            await self.done.wait()

    async def finish(self) -> None:
        """Lets the child empty its mailbox within its grace, and retires it."""
        self.mailbox._close()
        try:
            with trio.move_on_after(self.grace_seconds):
                await self.done.wait()
        finally:
            await self.cancel()
        self.retire()

    def retire(self) -> None:
        self.state = "retired"
        self.mailbox._retire()
        if self.nested:
            self.nested._retire()


class Supervisor(BaseSupervisor):
    """Starts actors in order, starts them again when they crash, and stops them in reverse.

    Add children, then `await nursery.start(supervisor.run)`. They may also be added and removed while it runs. Each is
    ready before the next starts. If one crashes before it is ready while the supervisor starts, `run` raises its error.

    Args:
        name: For errors, logs and statistics.
        strategy: With `one_for_one` a child restarts alone. With `rest_for_one` the children after it are cancelled,
            and restart after it.
        policy: The limit on restarts, of all children together. By default it is `RestartPolicy()`.
    """

    def __init__(
        self, name: str = "supervisor", *, strategy: Strategy = "one_for_one", policy: RestartPolicy | None = None
    ) -> None:
        if strategy not in get_args(Strategy):
            raise InvalidParams(f"strategy must be 'one_for_one' or 'rest_for_one', not {strategy!r}")
        super().__init__(name)
        self._strategy = strategy
        self._policy = policy or RestartPolicy()
        self._children: dict[str, _Child] = {}

    def add(
        self,
        name: str,
        actor: Callable[[Mailbox[M]], Awaitable[object]],
        *,
        restart: Restart = "permanent",
        capacity: int = 1024,
        grace_seconds: float = 5,
    ) -> Address[M]:
        """Adds an actor as the last child.

        Args:
            name: A name that no other child has.
            actor: An async function that takes its `Mailbox`. Within 60 s it must receive, or call `mailbox.ready()`.
            restart: A `permanent` child is restarted whenever it ends, a `transient` one only when it crashes, and a
                `temporary` one never.
            capacity: How many messages may wait for it.
            grace_seconds: How long it has, once it is asked to stop, before it is cancelled.

        Returns:
            Its address, which can be sent to at once.

        Raises:
            InvalidParams: The name is taken, or an argument is wrong.
            Unavailable: The supervisor has stopped.
        """
        if restart not in get_args(Restart):
            raise InvalidParams(f"restart must be 'permanent', 'transient' or 'temporary', not {restart!r}")
        if not callable(actor):
            raise InvalidParams(f"the actor of {name} must be an async function of a mailbox, not {actor!r:.60}")
        if self._stop_requested:
            raise Unavailable(f"{self.name} has stopped")
        if name in self._children:
            raise InvalidParams(f"{self.name} already has a child named {name!r}")
        mailbox: Mailbox[M] = Mailbox(name, capacity)
        self._children[name] = _Child(actor, mailbox, restart, check_seconds(grace_seconds, "grace_seconds"))
        self._changed.set()
        return mailbox.address

    def nest(self, supervisor: BaseSupervisor) -> None:
        """Adds another supervisor as the last, permanent child. Its own children's grace bounds its stop.

        Args:
            supervisor: A `Supervisor` or `KeyedSupervisor` that has not been run or nested.
        """
        supervisor._use()
        self.add(supervisor.name, supervisor._run_nested, grace_seconds=math.inf)
        self._children[supervisor.name].nested = supervisor

    async def remove(self, name: str) -> None:
        """Stops one child for good, and returns when it has ended. Cancelling this skips its grace.

        Args:
            name: The child's name.

        Raises:
            NotFound: There is no such child.
        """
        if name not in self._children:
            raise NotFound(f"{self.name} has no child named {name!r}")
        child = self._children[name]
        try:
            await child.finish()
        finally:
            child.retire()
            if self._children.get(name) is child:
                del self._children[name]
            self._changed.set()

    def statistics(self) -> ActorStatistics:
        """Returns the tree from here down, with each actor's restarts and how many messages wait for it."""
        children = tuple(map(_describe, self._children.values()))
        return ActorStatistics(
            self.name, "stopped" if self._ended.is_set() else "running", 0, 0, len(children), children
        )

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, started: Callable[[], None]) -> None:
        failure: BaseException | None = None
        async with trio.open_nursery() as nursery:
            try:
                await self._keep_running(nursery, started)
                for child in reversed(list(self._children.values())):
                    await child.finish()
            except Exception as error:
                failure = error
            finally:
                for child in reversed(list(self._children.values())):
                    if not self._may_run_again:
                        child.mailbox._close()
                    await self._take_down(child)
        if failure:
            raise failure

    async def _keep_running(self, nursery: trio.Nursery, started: Callable[[], None]) -> None:
        budget, booting = RestartBudget(self._policy), True
        while not self._stop_requested:
            for child in list(self._children.values()):
                if child.state == "ended" and not child.mailbox.stopping:
                    if booting and child.error and not child.was_ready:
                        raise child.error
                    await self._handle_end(child, budget)
            deadline = self._start_due(nursery, in_order=booting or self._strategy == "rest_for_one")
            if booting and all(child.state in ("running", "retired") for child in self._children.values()):
                booting = False
                started()
            await self._wait_for_change(deadline)
        if booting:
            started()

    async def _handle_end(self, child: _Child, budget: RestartBudget) -> None:
        name = child.mailbox.name
        if child.error:
            logger.error("%s crashed", name, exc_info=child.error)
        was_stopped = child.nested is not None and child.nested._stop_requested
        if was_stopped or child.restart == "temporary" or (child.restart == "transient" and not child.error):
            child.retire()
            return
        child.due_at = trio.current_time() + budget.spend(name, child.error)
        child.state = "due"
        if self._strategy == "rest_for_one":
            children = list(self._children.values())
            for later in reversed(children[children.index(child) + 1 :]):
                await self._take_down(later)

    async def _take_down(self, child: _Child) -> None:
        """Cancels a child, and keeps its mailbox for a successor."""
        ran = child.state != "due"
        await child.cancel()
        if child.restart == "temporary" and ran:
            child.retire()
        elif child.state != "retired":
            child.state = "due"

    def _start_due(self, nursery: trio.Nursery, *, in_order: bool) -> float:
        """Starts what can start, and returns when the next child is due."""
        deadline = math.inf
        for child in self._children.values():
            if child.state == "due" and not child.mailbox.stopping:
                if child.due_at <= trio.current_time():
                    child.state, child.error, child.done = "starting", None, trio.Event()
                    child.scope = trio.CancelScope(shield=True, relative_deadline=START_TIMEOUT_SECONDS)
                    nursery.start_soon(self._run_child, child, name=child.mailbox.name)
                else:
                    deadline = min(deadline, child.due_at)
            if in_order and child.state not in ("running", "retired"):
                break
        return deadline

    async def _run_child(self, child: _Child) -> None:
        def on_ready() -> None:
            child.state, child.was_ready, child.scope.deadline = "running", True, math.inf
            self._changed.set()

        child.mailbox._on_ready, child.mailbox.restarts, child.was_ready = on_ready, child.runs, False
        child.runs, child.task = child.runs + 1, trio.lowlevel.current_task()
        try:
            with child.scope:
                await child.actor(child.mailbox)
            if child.scope.cancelled_caught and child.state == "starting":
                child.error = Unavailable(f"{child.mailbox.name} never received a message or called mailbox.ready()")
        except Exception as error:
            child.error = sole_error(error)
            if child.mailbox.stopping or child.scope.cancel_called:
                logger.error("%s crashed while it was stopping", child.mailbox.name, exc_info=child.error)
        finally:
            child.state = "ended"
            child.mailbox._end_run()
            child.done.set()
            self._changed.set()

    def _retire(self) -> None:
        super()._retire()
        for child in self._children.values():
            child.retire()


def _runs_under(ancestor: trio.lowlevel.Task | None) -> bool:
    task = trio.lowlevel.current_task()
    while task is not ancestor and task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
    return task is ancestor


def _describe(child: _Child) -> ActorStatistics:
    below = child.nested.statistics() if child.nested else None
    state: Literal["starting", "running", "restarting", "stopped"]
    match child.state:
        case "running":
            state = "running"
        case "retired":
            state = "stopped"
        case _:
            state = "restarting" if child.runs > (child.state == "starting") else "starting"
    mailbox = child.mailbox
    if below is None:
        return ActorStatistics(mailbox.name, state, mailbox.restarts, len(mailbox))
    restarts = mailbox.restarts + below.restarts
    return ActorStatistics(mailbox.name, state, restarts, below.mailbox_depth, below.child_count, below.children)
