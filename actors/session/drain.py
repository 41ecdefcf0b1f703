"""A drain: all that a session does until it has nothing left.

It decides nothing. Each write reports what has happened, the rules answer with the state after it, and `next_action`
says what that state calls for. A crash can therefore fall anywhere.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio
from attrs import evolve

from tercet.actors.request import protected
from tercet.actors.session import summary
from tercet.actors.session.binding import context_of, grants, toolbox_of
from tercet.actors.session.calls import Calls
from tercet.actors.session.claim import Claim, leave
from tercet.actors.session.history import History
from tercet.actors.session.inbox import Inbox
from tercet.actors.session.machine import commands
from tercet.actors.session.machine.actions import Action, next_action
from tercet.actors.session.machine.state import OpenCall
from tercet.actors.session.preparation import Prepared
from tercet.actors.session.services import Services
from tercet.actors.session.step import prepare, take_step
from tercet.actors.storage import queries
from tercet.schema import events
from tercet.schema.calls import ToolResult
from tercet.schema.errors import Damaged, InvalidParams, NotFound, TercetError, Unavailable
from tercet.schema.ids import MessageId
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure
from tercet.user_code import is_cancelled

MAX_STAGGER_SECONDS = 10
REMINDER_TOKENS = 80
logger = logging.getLogger("tercet.session")


@protected
class Drain:
    _claim: Claim
    is_followed = False
    """A prompt has been queued between its last commit and its end, so its actor makes the early claim."""

    def __init__(
        self, services: Services, session_id: str, history: History, early: Claim | None, on_claimed: Callable[[], None]
    ) -> None:
        self.ended = trio.Event()
        self._services, self._session_id, self._history, self._on_claimed = services, session_id, history, on_claimed
        self._scope, self._inbox = trio.CancelScope(), Inbox()
        self._calls = Calls(services, history, self._inbox)
        self._has_read = early is not None
        self._prepared: Prepared | None = None
        """The request of a step that has been quoted."""
        if early:
            self._claim = early

    async def run(self) -> None:
        try:
            with self._scope:
                if await self._take_claim():
                    await self._work()
        except (commands.Stale, NotFound, Damaged):
            pass
        finally:
            self._services.hub.live.pop(self._session_id, None)
            self._services.slots.release(self._session_id)
            if results := self._inbox.take_results():
                # A tool or a step that finished just as its drain was cancelled still gets its result recorded.
                self._claim.commit_last(results)
            self.ended.set()

    @property
    def epoch(self) -> int | None:
        """The epoch that it has read, and then the one that it holds."""
        return self._claim.epoch if self._has_read else None

    def is_before(self, epoch: float) -> bool:
        return self.epoch is None or self.epoch < epoch

    def cancel(self) -> None:
        self._scope.cancel()

    def nudge(self) -> None:
        """Something changed, such as an approval of one call while another runs."""
        self._inbox.wake()

    def hand_over(self) -> None:
        """Starts nothing more, and releases the claim at the next boundary."""
        if self._has_read:
            self._claim.proceeds = False
        self._inbox.hand_over()

    async def _work(self) -> None:
        claim = self._claim
        try:
            while action := next_action(claim.state, claim.proceeds, claim.step_needs):
                await _DOING[action](self)
        except Damaged as error:
            self._log(logging.WARNING, str(error))
            await claim.commit(commands.CannotStart(Failure("damaged", str(error))))

    # Actions

    async def _run_step(self) -> None:
        claim, prepared, self._prepared = self._claim, self._prepared, None
        report = await take_step(claim.binding, claim.state, claim.commit, prepared)
        if isinstance(report, commands.ModelAnswered):
            await claim.commit(report)
            return
        error, delay = report.data.error, report.retry_seconds
        self._log(logging.WARNING, f"a step failed ({error.type}){'' if delay is None else f', retrying in {delay} s'}")
        if (await claim.commit(report)).claim.owner and delay and not report.asked:
            await self._inbox.unless_handing_over(partial(trio.sleep, delay))

    async def _run_calls(self) -> None:
        """Until they have ended or parked. A compaction goes on beside them, as one of them may have asked for it."""
        claim, inbox, ending = self._claim, self._inbox, None
        async with trio.open_nursery() as nursery:
            try:
                while (claim.state.calls or inbox.compaction) and claim.state.claim.owner:
                    await self._calls.launch(nursery, claim.bound, claim.state)
                    if claim.state.stopping_through and inbox.compaction:
                        inbox.compaction.cancel()
                    elif claim.state.compaction_requested and claim.proceeds and not inbox.compaction:
                        inbox.compaction = trio.CancelScope()
                        nursery.start_soon(self._compact_beside_calls, inbox.compaction)
                    if claim.state.in_flight or inbox.compaction:
                        await inbox.wait()
                    await self._commit_next_report()
            except* TercetError as errors:
                ending = errors.exceptions[0]
            finally:
                self._calls.close()
            if nursery.child_tasks:
                nursery.cancel_scope.cancel()
        if ending is not None:
            raise ending

    async def _hand_over(self) -> None:
        await self._claim.commit(None)

    async def _compact(self, record: summary.RecordReport | None = None) -> None:
        claim, record = self._claim, record or self._claim.commit
        if not (claim.state.calls or self._can_serve()) or not await self._await_slot():
            return
        try:
            binding = claim.bind()
        except InvalidParams as error:
            await record(commands.Compacting(events.CompactionFailed(Failure(error.type, valid_text(str(error))))))
            return
        await binding.read_history(state := claim.state)
        if await summary.compact(binding, state, binding.sizes(state, ()), "demand", record) is None:
            await record(commands.Compacting(events.CompactionSkipped()))

    async def _start_call(self) -> None:
        claim, services = self._claim, self._services
        if not self._can_serve() or (pending := claim.state.next_call()) is None:
            return
        state, store = claim.state.copy(), services.store
        state.metadata_seq, state.step_agent = state.metadata_seq_after([pending]), None
        read = partial(store.read, queries.event_data, state.id, pending.admitted_seq, events.PromptAdmitted)
        asked, context = await store.patiently(read), partial(context_of, services, self._history, state)
        granted = partial(grants, services, state)
        call = await claim.bound.toolbox.judge(asked.tool or "", asked.arguments or {}, granted, context)
        if call.action == "fail" and services.placement.leave_to_others(state.id):
            self.hand_over()  # In a rolling deploy, another node may have the tool.
            return
        setup = services.locations.offer(claim.bound.agent.name, state.pinned_model).setup
        await claim.commit(commands.CallJudged(pending.id, state.agent, MessageId.create(), call, setup))

    async def _start_step(self) -> None:
        claim = self._claim
        if not self._can_serve():
            return
        try:
            binding = claim.bind()
            plan = binding.plan(await binding.observe_context(claim.state))
        except Damaged:
            raise
        except (InvalidParams, Unavailable) as error:
            why = self._services.locations.redactor.result(valid_text(str(error)))
            await claim.commit(commands.CannotStart(Failure(error.type, why)))
            return
        if await self._await_slot():
            await claim.commit(None, plan)

    async def _quote_step(self) -> None:
        """The inputs have been promoted. The history is made sendable first, so that the real request is measured."""
        claim, binding = self._claim, self._claim.binding
        if claim.step_needs == "another_model" and binding.attempts:
            binding.attempts.rule_out(binding.model)
            binding = claim.bind()
        if not await self._await_slot():
            return
        # Before it takes a place in an account's line, since a summary would wait behind that place.
        prepared = await prepare(binding, claim.state, claim.commit)
        quote = binding.quote(binding.sizes(prepared.state, prepared.tools).total + REMINDER_TOKENS)
        with self._services.placement.account_lines.place() as place:
            while await self._await_slot():
                plan = evolve(binding.plan(None), quote=evolve(quote, may_wait=place.may_wait))
                if (state := await claim.commit(None, plan)).step:
                    self._prepared = prepared
                if state.crowded_account is None:
                    return
                await self._inbox.unless_handing_over(partial(place.wait, state.crowded_account))

    # Their parts

    async def _commit_next_report(self) -> None:
        claim = self._claim
        if self._calls.leaves_to_others or is_cancelled():
            self.hand_over()
        report, answer = self._inbox.take()
        results = report.results if isinstance(report, commands.CallsEnded) else {}
        is_last = sum(isinstance(result, ToolResult) for result in results.values()) == len(claim.state.calls)
        state = await claim.commit(report, claim.ready_plan() if is_last and not self._inbox.compaction else None)
        self._calls.forget(results, state)
        answer.give(state)

    async def _compact_beside_calls(self, scope: trio.CancelScope) -> None:
        with scope, suppress(commands.Stale):
            await self._compact(self._inbox.post)
        self._inbox.compaction = None
        self._inbox.wake()

    async def _await_slot(self) -> bool:
        return await self._claim.await_slot(self._inbox)

    def _can_serve(self) -> bool:
        if not self._claim.can_serve():
            self.hand_over()
        return self._claim.proceeds

    # Taking the claim

    async def _take_claim(self) -> bool:
        if self._has_read:
            await self._claim.take()
            return True
        # An interrupt may have been on its way while the state was read, and left newer work behind it.
        with suppress(commands.Stale):
            return await self._read_and_claim()
        return await self._read_and_claim()

    async def _read_and_claim(self) -> bool:
        services, placement = self._services, self._services.placement
        try:
            state = await services.store.state_to_claim(self._session_id)
        except Damaged as error:
            leave(services, self._session_id, str(error))
            return False
        except Unavailable as error:
            self._log(logging.DEBUG, f"left for the next sweep: {error}")
            return False
        claim = self._claim = Claim(services, state, self._history)
        self._has_read, was_left = True, placement.others_had_their_turn(state.id)
        if not state.needs_drain or placement.is_left_to_others(state.id):
            return False
        if not claim.can_serve():
            with suppress(Unavailable):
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
        if self._inbox.is_handing_over or not placement.may_claim:
            return False
        await claim.take(self._calls.reruns)
        self._on_claimed()
        if state.in_flight and (claim.state.recoveries > state.recoveries or claim.state.error):
            self._log(logging.WARNING, claim.state.error.message if claim.state.error else "recovered from a crash")
        return True

    async def _stagger(self) -> None:
        """Spreads repeated recoveries out, so that a session that kills the process takes few others with it."""
        state = self._claim.state
        if 0 < state.recoveries < self._services.limits.max_recoveries and not state.claim.stop_seq:
            self._on_claimed()
            seconds = self._services.jitter.uniform(0, min(2 ** min(state.recoveries, 8), MAX_STAGGER_SECONDS))
            await self._inbox.unless_handing_over(partial(trio.sleep, seconds))

    async def _is_rerunnable(self, call: OpenCall) -> bool:
        if not (call.status == "running" and call.idempotent) or call.durable:
            return False
        state, granted = self._claim.state, partial(grants, self._services, self._claim.state)
        toolbox = await toolbox_of(self._services, self._history, self._claim.bound, state)
        return (await toolbox.judge(state.part(call.id).name, state.arguments(call), granted)).idempotent

    def _log(self, level: int, message: str) -> None:
        logger.log(level, "%s: %s", self._session_id, message, extra={"session_id": self._session_id})


_DOING: dict[Action, Callable[[Drain], Awaitable[None]]] = {
    Action.RUN_STEP: Drain._run_step,
    Action.RUN_CALLS: Drain._run_calls,
    Action.HAND_OVER: Drain._hand_over,
    Action.COMPACT: Drain._compact,
    Action.START_CALL: Drain._start_call,
    Action.START_STEP: Drain._start_step,
    Action.QUOTE_STEP: Drain._quote_step,
}
