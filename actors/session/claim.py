"""A drain's claim on its session: how it is taken, and the writes that are made under it.

A prompt to a session at rest shares one commit, and so one fsync, with the start of its step. For that the drain's
first write is queued right behind the admission, before the drain exists. This *early claim* is an ordinary one under
the ordinary rules: if the admission is refused or asks for nothing, it changes nothing.
"""

import logging
import math
from contextlib import suppress

import trio

from tercet.actors.request import Reply, protected
from tercet.actors.session.binding import Binding, bind
from tercet.actors.session.history import History
from tercet.actors.session.inbox import Inbox
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import SessionState, StepNeeds
from tercet.actors.session.services import Services
from tercet.actors.session.slots import BRIEF_SECONDS, PATIENCE_SECONDS
from tercet.agents.location import BoundAgent
from tercet.schema.errors import Damaged, InvalidParams, Unavailable
from tercet.schema.messages import Failure

MAX_WRITE_PAUSE_SECONDS = 1
logger = logging.getLogger("tercet.session")


@protected
class Claim:
    """It starts from a state that was read, and follows each commit that it makes."""

    bound: BoundAgent

    def __init__(self, services: Services, state: SessionState, history: History) -> None:
        self.state, self.epoch = state, state.claim.epoch
        self.step_needs: StepNeeds | None = None
        self.proceeds = True
        """If not, it starts nothing more, and is released at the next boundary."""
        self._services, self._history = services, history
        self._location = services.locations.get(state.directory, state.workspace)
        self._binding: Binding | None = None
        self._write_id = services.jitter.getrandbits(52)
        self._sent: tuple[commands.Execute, Reply[Change]] | None = None

    @classmethod
    def early(cls, services: Services, state: SessionState, history: History) -> "Claim | None":
        """For a session that has no drain. Whoever calls this must hand the claim to its actor."""
        claim = cls(services, state, history)
        if state.at_work or claim._find_agent():
            return None
        try:
            write = claim._write(commands.TakeClaim(state.log_id, services.limits.max_recoveries), claim.ready_plan())
            claim._sent = write, services.store.submit(write)
        except Unavailable:
            services.slots.release(state.id)
            return None
        return claim

    async def take(self, rerunnable: frozenset[str] = frozenset()) -> None:
        if self._sent:
            await self._await_commit(*self._sent)
        else:
            report = commands.TakeClaim(self.state.log_id, self._services.limits.max_recoveries, rerunnable)
            await self.commit(report, self.ready_plan())
        self.epoch = self.state.claim.epoch

    async def commit(self, report: commands.Report, plan: commands.Plan | None = None) -> SessionState:
        """Records a report, and has the rules start what comes next."""
        await self._await_commit(self._write(report, plan), None)
        return self.state

    def commit_last(self, report: commands.Report) -> None:
        """For a drain that can no longer wait."""
        self.proceeds = False
        with suppress(Unavailable):
            self._services.store.submit(self._write(report, None))

    def can_serve(self) -> bool:
        """Whether this process has all that the session needs. If not, the session is left as it is."""
        if lack := self._find_agent():
            leave(self._services, self.state.id, lack)
        else:
            self._services.placement.unserved.pop(self.state.id, None)
        return not lack

    def bind(self) -> Binding:
        """For the next request. Raises `InvalidParams` if the session's model cannot be used here."""
        if self._binding is None or not self._binding.fits(self.state):
            self._binding = bind(self._services, self._location, self.bound, self.state, self._history)
        elif self._binding.attempts:
            self._binding = self._binding.with_next_model()
        return self._binding

    @property
    def binding(self) -> Binding:
        """That of the open step."""
        assert self._binding is not None
        return self._binding

    def ready_plan(self) -> commands.Plan | None:
        """A plan that takes no waiting, so that the next step can start in the same commit as the report before it."""
        if self.bound.has_context or self.state.context_seq:
            return None
        try:
            binding = self.bind()
        except InvalidParams:
            return None
        return binding.plan(None) if self._services.slots.take_nowait(self.state.id, binding.line) else None

    async def await_slot(self, inbox: Inbox) -> bool:
        """Returns false if the drain is to do something else instead."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.state.compaction_requested:
            with suppress(InvalidParams):  # The compaction says so.
                self.bind()
                await self._wait_in_line(inbox, math.inf)
            return self.proceeds
        line = self.binding.line
        if self._services.slots.take_nowait(self.state.id, line):
            return self.proceeds
        # A fallback's other models are worth a look as soon as this one's line closes.
        patience, self.step_needs = 0 if self.binding.attempts else BRIEF_SECONDS, None
        if line.closed_seconds() > patience:
            await self.commit(self._delay(line.closed_seconds()))
            return False
        if line.holds_back() and not self.state.rate_limited:
            state = await self.commit(self._delay(None))
            if state.claim.owner is None or state.compaction_requested or not state.rate_limited:
                return False
        return await self._wait_in_line(inbox, patience) and self.proceeds

    async def _wait_in_line(self, inbox: Inbox, patience_seconds: float) -> bool:
        """Each tree of sessions that has no owner takes turns as an owner does."""
        state, has_slot = self.state, False

        async def take() -> None:
            nonlocal has_slot
            owner = state.owned_by or state.tree
            has_slot = await self._services.slots.take(state.id, owner, self.binding.line, patience_seconds)

        await inbox.unless_handing_over(take)
        return has_slot

    def _delay(self, seconds: float | None) -> commands.Report:
        """A wait counts against an input only for as long as the line has served nobody."""
        binding, waited = self.binding, self.state.limited_seconds
        if seconds:
            waited = min(waited, binding.line.refused_seconds)
        if seconds and waited >= PATIENCE_SECONDS:
            why = f"{binding.model.name} has refused every request for an hour: resume the session later"
            return commands.CannotStart(Failure("rate_limit", why))
        return commands.Delayed(
            binding.bound.agent.name, binding.pinned_model, seconds, round(waited + (seconds or 0), 3)
        )

    def _write(self, report: commands.Report, plan: commands.Plan | None) -> commands.Execute:
        self._write_id += 1
        node = self._services.placement.node
        return commands.Execute(self.state.id, node, self.epoch, self._write_id, report, plan, self.proceeds)

    async def _await_commit(self, write: commands.Execute, reply: Reply[Change] | None) -> None:
        """Keeps the report, and repeats the write, for as long as storage is unavailable."""
        pause = 0.05
        while True:
            try:
                # Submitting has no checkpoint, so a report is queued even if the drain is being cancelled.
                change = await (reply or self._services.store.submit(write)).wait()
                break
            except Damaged:
                raise
            except Unavailable:
                reply = None
                await trio.sleep(pause)
                pause = min(2 * pause, MAX_WRITE_PAUSE_SECONDS)
        state, self.state, self.step_needs = change.state, change.state, change.step_needs
        needs_slot = state.step or state.compaction_requested or state.summarising or change.step_needs == "quote"
        # The request whose reservation it waits for may need this very slot.
        if not needs_slot or state.crowded_account:
            self._services.slots.release(state.id)

    def _find_agent(self) -> str | None:
        """Sets `bound`, or returns what is lacking."""
        state, placement = self.state, self._services.placement
        name = state.step_agent if state.calls and state.step_agent else state.agent
        bound = self._location.agent(name)
        # Open calls stay with the agent that made them, unless it is gone and other nodes have had their chance.
        if bound is None and placement.others_had_their_turn(state.id):
            bound = self._location.agent(state.agent)
        if bound is None:
            return f"this process has no agent named {name!r}"
        self.bound, has_own_agent = bound, state.agent in self._services.locations.agents
        obstacle = None if placement.is_alone else placement.obstacle(state, bound.agent.name)
        return obstacle or (self._services.locations.lack(state) if has_own_agent else None)


def leave(services: Services, session_id: str, why: str) -> None:
    unserved = services.placement.unserved
    if session_id not in unserved:
        logger.warning("%s: left as it is, because %s", session_id, why, extra={"session_id": session_id})
    unserved[session_id] = trio.current_time()
