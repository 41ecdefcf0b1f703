"""A drain: all that a session does until it has nothing left.

It decides nothing. Each write reports what has happened, the rules answer with the state after it, and the drain does
what that state has started: a step, some calls, or nothing yet. A crash can therefore fall anywhere.
"""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

import trio
from attrs import evolve

from tercet.actors.request import Reply, protected
from tercet.actors.session import summary
from tercet.actors.session.binding import Binding, bind, grants, toolbox_of
from tercet.actors.session.calls import Calls
from tercet.actors.session.durable_calls import StoredJournal
from tercet.actors.session.early_claim import EarlyClaim
from tercet.actors.session.history import History
from tercet.actors.session.machine import budget, commands
from tercet.actors.session.machine.remedies import REFUSALS
from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.actors.session.preparation import Prepared, prepare
from tercet.actors.session.services import Services
from tercet.actors.session.step import take_step
from tercet.agents.location import BoundAgent, Location
from tercet.schema import events
from tercet.schema.calls import ToolResult
from tercet.schema.errors import Damaged, InvalidParams, NotFound, TercetError, Unavailable
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure
from tercet.user_code import is_cancelled

MAX_STAGGER_SECONDS = 10
MAX_WRITE_PAUSE_SECONDS = 1
MAX_UNSERVED = 10_000
REMINDER_TOKENS = 80
logger = logging.getLogger("tercet.session")


@protected
class Drain:
    _state: SessionState
    _location: Location
    _bound: BoundAgent

    def __init__(
        self,
        services: Services,
        session_id: str,
        history: History,
        journals: dict[str, StoredJournal],
        on_claimed: Callable[[], None],
    ) -> None:
        self.epoch: int | None = None
        """The epoch that it has read, and then the one that it holds."""
        self._services, self._session_id, self._history, self._on_claimed = services, session_id, history, on_claimed
        self.ended = trio.Event()
        self._scope, self._queueing = trio.CancelScope(), trio.CancelScope()
        self._binding: Binding | None = None
        self._proceed = True
        self._refusal: Failure | None = None
        """What the last step failed with, if its request is yet to be mended."""
        self._prepared: Prepared | None = None
        self._write_id = services.first_write_id()
        self._calls, self._writing = Calls(services, history, journals), trio.Lock()

    async def run(self, early: EarlyClaim | None) -> None:
        try:
            with self._scope, contextlib.suppress(commands.Stale, NotFound, Damaged):
                if await self._claim() if early is None else await self._adopt(early):
                    await self._work()
        finally:
            self._services.hub.live.pop(self._session_id, None)
            self._services.slots.release(self._session_id)
            self._save_results()
            self.ended.set()

    def is_before(self, epoch: float) -> bool:
        return self.epoch is None or self.epoch < epoch

    def cancel(self) -> None:
        self._scope.cancel()

    def nudge(self) -> None:
        """Something changed, such as an approval of one call while another runs."""
        self._calls.news.set()

    def hand_over(self) -> None:
        """Starts nothing more, and releases the claim at the next boundary."""
        self._proceed = self._calls.may_start_steps = False
        self._calls.news.set()
        self._queueing.cancel()

    async def _work(self) -> None:
        try:
            while self._state.claim.owner is not None:
                if self._state.step is not None:
                    await self._run_step()
                elif self._state.calls:
                    await self._run_calls()
                else:
                    await self._cross_boundary()
        except Damaged as error:
            self._log(logging.WARNING, str(error))
            await self._commit(commands.CannotStart(Failure("damaged", str(error))), None)

    async def _claim(self) -> bool:
        # An interrupt may have been on its way while the state was read, and left newer work behind it.
        with contextlib.suppress(commands.Stale):
            return await self._try_claim()
        return await self._try_claim()

    async def _try_claim(self) -> bool:
        services = self._services
        try:
            state = self._state = await services.store.state_to_claim(self._session_id)
        except Damaged as error:
            self._leave(str(error))
            return False
        except Unavailable as error:
            self._log(logging.DEBUG, f"left for the next sweep: {error}")
            return False
        self.epoch = state.claim.epoch
        if not state.needs_drain or services.placement.is_left_to_others(state.id):
            return False
        self._location = services.locations.get(state.directory, state.workspace)
        was_left = services.placement.others_had_their_turn(state.id)
        if not self._find_agent():
            with contextlib.suppress(Unavailable):
                if state.claim.stop_seq:
                    # Its owner died before it could stop, and stopping needs no agent.
                    await services.store.write(commands.Interrupt(state.id, relayed=True))
                elif was_left and not state.lacks_agent and (lack := services.locations.lack(state)):
                    await services.store.write(commands.AwaitAgent(state.id, state.seq, lack))
            return False
        if state.in_flight:
            await self._stagger()
            self._calls.reruns = frozenset([call.id for call in state.calls if await self._is_rerunnable(call)])
        await trio.lowlevel.checkpoint_if_cancelled()
        if not (self._proceed and services.placement.may_claim):
            return False
        await self._commit(
            commands.TakeClaim(state.log_id, services.limits.max_recoveries, self._calls.reruns), self._ready_plan()
        )
        self.epoch = self._state.claim.epoch
        self._on_claimed()
        if state.in_flight and (self._state.recoveries > state.recoveries or self._state.error):
            self._log(logging.WARNING, self._state.error.message if self._state.error else "recovered from a crash")
        return True

    async def _adopt(self, early: EarlyClaim) -> bool:
        self._state = early.state
        self._location = self._services.locations.get(early.state.directory, early.state.workspace)
        self._find_agent()
        self._binding = evolve(self._bind(), model=early.model)
        self.epoch = (await self._await_write(early.write, early.reply)).claim.epoch
        return True

    async def _stagger(self) -> None:
        """Spreads repeated recoveries out, so that a session that kills the process takes few others with it."""
        earlier = self._state.recoveries
        if 0 < earlier < self._services.limits.max_recoveries and not self._state.claim.stop_seq:
            self._on_claimed()
            await self._pause(self._services.jitter.uniform(0, min(2 ** min(earlier, 8), MAX_STAGGER_SECONDS)))

    async def _is_rerunnable(self, call: OpenCall) -> bool:
        if not (call.status == "running" and call.idempotent) or call.durable:
            return False
        name, granted = self._state.part(call.id).name, partial(grants, self._services, self._state)
        toolbox = await toolbox_of(self._services, self._history, self._bound, self._state)
        return (await toolbox.judge(name, self._state.arguments(call), granted)).idempotent

    async def _cross_boundary(self) -> None:
        """Starts the next step where that takes more than `_ready_plan` can do."""
        if not self._proceed or not self._find_agent():
            self._proceed = False
            await self._commit(None, None)
            return
        if self._state.compaction_requested:
            await self._compact_on_request()
            return
        try:
            binding = self._bind()
            plan = binding.plan(await binding.observe_context(self._state))
        except Damaged:
            raise
        except (InvalidParams, Unavailable) as error:
            why = self._services.locations.redactor.result(valid_text(str(error)))
            await self._commit(commands.CannotStart(Failure(error.type, why)), None)
        else:
            if budget.left(self._state, plan.budget) is None:
                await self._start_step(plan)
            else:
                await self._start_under_budget(binding, plan)

    async def _start_step(self, plan: commands.Plan) -> None:
        if await self._await_slot():
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._commit(None, plan)

    async def _start_under_budget(self, binding: Binding, plan: commands.Plan) -> None:
        """The inputs are promoted and the history is compacted first, so that the request can be measured."""
        if plan.context or self._state.next_inputs():
            await self._start_step(plan)
        if not (self._is_at_boundary(binding) and await self._await_slot()):
            return
        prepared = await prepare(binding, self._state, self._refusal, partial(self._commit, plan=None))
        state, self._refusal = prepared.state, self._refusal if prepared.error else None
        if self._is_at_boundary(binding):
            quote = binding.quote(binding.sizes(state, prepared.tools).total + REMINDER_TOKENS)
            rest = budget.left(state, plan.budget)
            is_refused = rest is not None and isinstance(budget.reserve(rest, quote), Failure)
            if is_refused and binding.attempts and binding.attempts.rule_out(binding.model):
                return
            await self._start_step(evolve(plan, context=None, quote=quote))
            self._prepared = prepared if self._state.step else None

    def _is_at_boundary(self, binding: Binding) -> bool:
        state = self._state
        return state.claim.owner is not None and not (state.step or state.compaction_requested) and binding.fits(state)

    async def _await_slot(self) -> bool:
        """Returns false if the drain is to hand over instead."""
        if self._proceed:
            with trio.CancelScope() as self._queueing:
                await self._services.slots.take(self._session_id)
        return self._proceed

    async def _run_step(self) -> None:
        assert self._binding is not None
        binding, prepared, refusal = self._binding, self._prepared, self._refusal
        self._prepared = self._refusal = None
        report = await take_step(binding, self._state, refusal, partial(self._commit, plan=None), prepared)
        if not isinstance(report, commands.ModelFailed):
            await self._commit(report, None)
            return
        error, delay = report.data.error, report.retry_seconds
        self._log(logging.WARNING, f"a step failed ({error.type}){'' if delay is None else f', retrying in {delay} s'}")
        if delay is not None and binding.with_next_model().model is binding.model:
            is_mended = max(self._state.compaction_seq, self._state.withheld_seq) > self._state.message_seq
            self._refusal = error if error.type in REFUSALS else None if is_mended else refusal
        await self._commit(report, None)
        if delay and not report.asked and self._state.claim.owner is not None:
            await self._pause(delay)

    async def _compact_beside_calls(self) -> None:
        """Calls that have started go on meanwhile, as one of them may be the caller, and their results are stored."""

        async def store_results() -> None:
            while is_compacting:
                await self._calls.news.wait()
                self._calls.news = trio.Event()
                async with self._writing:
                    report, committed = self._calls.take()
                    committed(await self._commit(report, None))
                if self._state.stopping_through:
                    compacting.cancel()

        is_compacting = True
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as compacting:
                nursery.start_soon(store_results)
                await self._compact_on_request()
            is_compacting = False
            self._calls.news.set()

    async def _compact_on_request(self) -> None:
        async def record(report: commands.Compacting | commands.Summarise) -> SessionState:
            async with self._writing:
                return await self._commit(report, None)

        if not await self._await_slot():
            return
        try:
            binding = self._bind()
        except InvalidParams as error:
            await record(commands.Compacting(events.CompactionFailed(Failure(error.type, valid_text(str(error))))))
            return
        await binding.read_history(self._state)
        if await summary.compact(binding, self._state, binding.sizes(self._state, ()), "demand", record) is None:
            await record(commands.Compacting(events.CompactionSkipped()))

    async def _run_calls(self) -> None:
        ending: Exception | None = None
        async with trio.open_nursery() as nursery:
            try:
                while self._state.calls and self._state.claim.owner is not None:
                    await self._calls.launch(nursery, self._bound, self._state)
                    if self._state.compaction_requested and self._proceed:
                        await self._compact_beside_calls()
                        continue
                    if self._state.in_flight and not self._calls.has_news:
                        await self._calls.news.wait()
                    self._calls.news = trio.Event()
                    await self._commit_results()
            except* TercetError as errors:
                ending = errors.exceptions[0]
            finally:
                self._calls.close()
            nursery.cancel_scope.cancel()
        if ending is not None:
            raise ending

    async def _commit_results(self) -> None:
        if self._calls.leaves_to_others:
            self.hand_over()
        if is_cancelled():
            self._proceed = False
        report, committed = self._calls.take()
        ended = sum(isinstance(result, ToolResult) for result in report.results.values())
        committed(await self._commit(report, self._ready_plan() if ended == len(self._state.calls) else None))

    def _save_results(self) -> None:
        """A tool or a step that finished just as its drain was cancelled still gets its result recorded."""
        if self._calls.has_news:
            with contextlib.suppress(Unavailable):
                self._proceed = False
                report, _ = self._calls.take()
                # A step that was still to start has not, and must not become unknown.
                steps = [s for s in report.steps if isinstance(s, events.ToolStepEnded) or s.call_id in report.results]
                self._services.store.submit(self._write(evolve(report, steps=tuple(steps)), None))

    async def _commit(self, report: commands.Report, plan: commands.Plan | None) -> SessionState:
        return await self._await_write(self._write(report, plan), None)

    async def _await_write(self, write: commands.Execute, reply: Reply[SessionState] | None) -> SessionState:
        """Keeps the report, and repeats the write, for as long as storage is unavailable."""
        pause = 0.05
        while True:
            try:
                # Submitting has no checkpoint, so a report is queued even if the drain is being cancelled.
                self._state = await (reply or self._services.store.submit(write)).wait()
                if not (self._state.step or self._state.compaction_requested or self._state.summarising):
                    self._services.slots.release(self._session_id)
                return self._state
            except Damaged:
                raise
            except Unavailable:
                reply = None
                await trio.sleep(pause)
                pause = min(2 * pause, MAX_WRITE_PAUSE_SECONDS)

    def _write(self, report: commands.Report, plan: commands.Plan | None) -> commands.Execute:
        assert self.epoch is not None
        self._write_id += 1
        node = self._services.placement.node
        return commands.Execute(self._session_id, node, self.epoch, self._write_id, report, plan, self._proceed)

    def _ready_plan(self) -> commands.Plan | None:
        try:
            return self._bind().ready_plan(self._state)
        except InvalidParams:
            return None

    def _bind(self) -> Binding:
        if self._binding is None or not self._binding.fits(self._state):
            self._binding = bind(self._services, self._location, self._bound, self._state, self._history)
        else:
            self._binding = self._binding.with_next_model()
        return self._binding

    def _find_agent(self) -> bool:
        state, placement = self._state, self._services.placement
        name = state.step_agent if state.calls and state.step_agent else state.agent
        bound = self._location.agent(name)
        # Open calls stay with the agent that made them, unless it is gone and other nodes have had their chance.
        if bound is None and placement.others_had_their_turn(state.id):
            bound = self._location.agent(state.agent)
        lack = (
            f"this process has no agent named {name!r}"
            if bound is None
            else placement.obstacle(state, bound.agent.name)
            or (self._services.locations.lack(state) if self._location.agent(state.agent) else None)
        )
        if bound is not None and lack is None:
            self._bound = bound
            placement.unserved.pop(self._session_id, None)
            return True
        self._leave(lack or "")
        return False

    def _leave(self, why: str) -> None:
        unserved = self._services.placement.unserved
        if self._session_id not in unserved:
            self._log(logging.WARNING, f"left as it is, because {why}")
        unserved[self._session_id] = trio.current_time()
        if len(unserved) > MAX_UNSERVED:
            del unserved[next(iter(unserved))]

    async def _pause(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            while self._proceed:
                self._calls.news = trio.Event()
                await self._calls.news.wait()

    def _log(self, level: int, message: str) -> None:
        logger.log(level, "%s: %s", self._session_id, message, extra={"session_id": self._session_id})
