"""Each check can fail: a bug is planted in the runtime, and the check meant for it has to find it."""

from functools import partial

import pytest
from attrs import evolve

from simulation.run import simulate
from simulation.world import World
from tercet.actors.session import durable_calls, followers, history
from tercet.actors.session.machine import (
    answers,
    budget,
    commands,
    fold,
    recovery,
    remedies,
    rules,
    sends,
    status,
    timers,
)
from tercet.actors.session.machine.folds import calls, inputs
from tercet.actors.session.machine.state import SessionState
from tercet.actors.storage import offers, queries, staging
from tercet.actors.storage import usage as daily_usage
from tercet.actors.storage.budgets import Budgets
from tercet.actors.storage.feed import notices, taking
from tercet.actors.storage.search import index
from tercet.agents import toolbox
from tercet.runtime import core
from tercet.schema import events
from tercet.schema.messages import Usage
from tercet.schema.money import Reservation
from tercet.supervision import code_waits
from tercet.tools import durable, journal, replay

MAX_SEEDS = 2000
FIRST_TO_TRY = {
    "a_childs_usage_is_lost": 25,
    "a_deletion_leaves_the_children": 58,
    "a_signal_is_not_used_up": 37,
    "a_steps_result_is_forgotten": 28,
    "a_step_that_was_cut_off_runs_again": 147,
    "an_offer_expires_at_once": 15,
    "recovery_reruns_started_calls": 16,
    "calls_overtake": 15,
    "a_timeout_is_a_plain_failure": 15,
    "a_missing_agent_goes_unsaid": 12,
    "a_handover_does_not_wait": 41,
    "retry_after_is_ignored": 3,
    "a_firing_is_delivered_twice": 8,
    "a_child_draws_on_no_budget": 62,
    "an_owners_usage_is_not_counted": 27,
    "an_answer_stands_beside_a_failure": 83,
    "a_revert_leaves_the_cached_history": 12,
    "a_refusal_is_not_looked_into": 13,
    "a_fork_loses_a_piece": 5,
    "a_revert_stays_in_the_index": 3,
    "the_epoch_is_not_checked": 9,
    "recoveries_are_not_counted": 28,
    "nothing_sweeps": 3,
    "approval_is_not_awaited": 15,
    "a_summary_is_not_logged": 2,
    "a_step_starts_over_open_calls": 5,
    "a_projection_is_not_written": 15,
    "a_signals_id_is_ignored": 9,
    "a_sleep_sets_no_timer": 5,
    "an_unfinished_call_offers_nothing": 65,
    "a_child_that_never_answered_offers_nothing": 88,
    "a_revert_offers_what_was_refunded": 40,
    "a_failure_names_no_step": 3,
    "a_stopped_body_takes_no_step": 14,
    "a_stop_settles_what_is_unknown": 86,
    "every_call_is_interruptible": 14,
    "a_stop_does_not_reach_a_body": 40,
    "steps_are_found_by_position": 12,
    "parked_code_is_never_tried_again": 87,
    "an_edit_takes_nothing_back": 3,
    "a_signals_call_is_ignored": 77,
    "a_late_answer_is_kept": 118,
    "an_approval_times_out_at_once": 8,
    "a_revert_offers_nothing": 12,
    "an_interrupt_holds_nothing": 4,
    "a_repeat_gets_a_new_key": 3,
    "a_sequence_number_is_skipped": 2,
    "a_lost_request_is_free": 8,
    "the_feed_knows_only_the_inputs_in_memory": 4,
    "a_notice_does_not_wait_its_turn": 8,
}
"""Seeds that find a rare bug. They only save time: if one stops working, the search goes on."""
NEEDED_TOOLS = {
    "an_unfinished_call_offers_nothing": "order",
    "a_revert_offers_nothing": "",
    "a_child_that_never_answered_offers_nothing": "",
    "a_revert_offers_what_was_refunded": "undo",
    "a_failure_names_no_step": "order",
    "a_stopped_body_takes_no_step": "undo",
    "a_stop_settles_what_is_unknown": "or_ask",
    "every_call_is_interruptible": "firmly",
    "steps_are_found_by_position": "tasks",
    "parked_code_is_never_tried_again": "changing",
}
"""The search leaves out the seeds that have no tool with this in its name."""


def wrap(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def wrap_rule(patch, command, wrapper):
    patch.setitem(rules.RULES, command, partial(wrapper, rules.RULES[command]))


def alter_events(patch, kind, **changes):
    def emit(original, self, data, *rest):
        original(self, evolve(data, **changes) if isinstance(data, kind) else data, *rest)

    wrap(patch, fold.Change, "emit", emit)


def recovery_reruns_started_calls(patch):
    wrap(patch, recovery, "recover", lambda original, change, claim: change.state.step and original(change, claim))


def prompts_are_acknowledged_and_dropped(patch):
    def admit(original, change, command):
        scratch = type(change)(change.state, change.now) if change.state.calls else change
        return original(scratch, command)

    wrap_rule(patch, commands.Admit, admit)


def the_epoch_is_not_checked(patch):
    def execute(original, change, command):
        return original(change, evolve(command, epoch=change.state.claim.epoch))

    wrap_rule(patch, commands.Execute, execute)


def recoveries_are_not_counted(patch):
    alter_events(patch, events.StepRecovered, attempt=0)


def nothing_sweeps(patch):
    patch.setattr(queries, "running", lambda *_: [])


def an_interrupt_holds_nothing(patch):
    patch.setattr(inputs, "set_held", lambda *_: None)


def approval_is_not_awaited(patch):
    def record(original, change, report):
        parts = [
            evolve(part, action="allow") if getattr(part, "action", "") == "ask" else part for part in report.parts
        ]
        original(change, evolve(report, parts=tuple(parts)))

    wrap(patch, answers, "record", record)


def a_repeat_gets_a_new_key(patch):
    alter_events(patch, events.ToolCalled, idempotency_key=None)


def an_offer_expires_at_once(patch):
    alter_events(patch, events.ToolFailed, key_offered_until="2000-01-01T00:00:00.000000Z")


def a_timeout_is_a_plain_failure(patch):
    patch.setattr(toolbox, "leaves_doubt", lambda error: False)


def calls_overtake(patch):
    alter_events(patch, events.ToolCalled, sequential=False)


def a_missing_agent_goes_unsaid(patch):
    wrap_rule(patch, commands.AwaitAgent, lambda *_: None)


def a_summary_is_not_logged(patch):
    def record(original, change, report):
        if isinstance(report, commands.Summarise):
            change.state.summarising = True
        else:
            original(change, report)

    wrap(patch, rules, "_record", record)


def a_step_starts_over_open_calls(patch):
    def advance(original, change, command):
        if change.state.calls and command.plan and isinstance(command.report, commands.TakeClaim):
            rules._start_step(change, command.plan)
        else:
            original(change, command)

    wrap(patch, rules, "_advance", advance)


def a_handover_does_not_wait(patch):
    wrap(
        patch, core.Core, "__init__", lambda original, self, settings: original(self, evolve(settings, grace_seconds=0))
    )


def an_event_is_delivered_twice(patch):
    wrap(patch, followers.Subscription, "_drain_buffer", lambda original, self: original(self) * 2)


def a_waiter_is_told_what_the_log_does_not_say(patch):
    def committed(original, self, change, records):
        original(self, change, records)
        self.outcomes = {id: evolve(outcome, text="something else") for id, outcome in self.outcomes.items()}

    wrap(patch, followers.Watch, "committed", committed)


def a_projection_is_not_written(patch):
    def answer(original, change, command):
        state = original(change, command)
        change.extras.replied.clear()
        return state

    wrap_rule(patch, commands.AnswerPermission, answer)


def an_earlier_prompts_metadata_stays(patch):
    wrap(
        patch,
        SessionState,
        "metadata_seq_after",
        lambda original, state, inputs: original(state, inputs) or state.metadata_seq,
    )


def a_sequence_number_is_skipped(patch):
    def emit(original, self, data, *rest):
        self.state.seq += isinstance(data, events.StepRecovered)
        original(self, data, *rest)

    wrap(patch, fold.Change, "emit", emit)


def a_step_that_was_cut_off_runs_again(patch):
    patch.setattr(durable.Durable, "_may_run_again", lambda self, *_: not self.is_stopping)


def a_steps_result_is_forgotten(patch):
    def take(original, self, data, signal):
        original(self, evolve(data, result=-1) if isinstance(data, events.ToolStepEnded) else data, signal)

    wrap(patch, journal.Journal, "take", take)


def a_signals_id_is_ignored(patch):
    def signal(original, change, command):
        return original(change, evolve(command, data=evolve(command.data, signal_id=None)))

    wrap_rule(patch, commands.Signal, signal)


def a_signal_is_not_used_up(patch):
    def woken(original, change, state, data):
        kept = state.signals, state.signals_from
        original(change, state, data)
        state.signals, state.signals_from = kept
        change.extras.consumed.clear()

    patch.setitem(fold._FOLDS, events.ToolWoken, partial(woken, calls.FOLDS[events.ToolWoken]))


def a_sleep_sets_no_timer(patch):
    wrap(
        patch, fold.Change, "set_timer", lambda original, self, key, *rest: "call/" in key or original(self, key, *rest)
    )


def retry_after_is_ignored(patch):
    def scheduled(original, change, state, data):
        original(change, state, evolve(data, until=None))

    patch.setitem(fold._FOLDS, events.RetryScheduled, partial(scheduled, fold._FOLDS[events.RetryScheduled]))


def a_firing_is_delivered_twice(patch):
    def fire(change, message):
        before = change.state.schedules
        timers.fire(change, message)
        change.state.schedules = before
        timers.fire(change, message)

    patch.setitem(rules.DELIVERIES, sends.Fire, fire)


def a_deletion_leaves_the_children(patch):
    patch.setitem(sends.KINDS, "DeleteChild", sends.RetryNow)


def a_childs_usage_is_lost(patch):
    alter_events(patch, events.ChildEnded, spent=None)


def the_output_is_not_limited(patch):
    def reserve(original, rest, quote):
        made = original(rest, quote)
        whole = {"max_output_tokens": None, "tokens": quote.input_tokens + quote.output_tokens}
        return evolve(made, **whole) if isinstance(made, Reservation) else made

    wrap(patch, budget, "reserve", reserve)


def a_child_draws_on_no_budget(patch):
    patch.setattr(Budgets, "_lineage", lambda self, state: [state])


def an_owners_usage_is_not_counted(patch):
    patch.setattr(daily_usage, "spent_since", lambda sql, owners, day: {})


def a_lost_request_is_free(patch):
    wrap(
        patch,
        fold,
        "_end_request",
        lambda original, change, model, usage, cost: original(change, model, usage or Usage(), cost),
    )


def an_answer_stands_beside_a_failure(patch):
    patch.setattr(answers, "ToolPart", type(None))


def a_revert_leaves_the_cached_history(patch):
    def refresh(original, self, store, state, *rest):
        state = state.copy()
        state.revert_seq = 0
        return original(self, store, state, *rest)

    wrap(patch, history.History, "refresh", refresh)


def a_fork_loses_a_piece(patch):
    def take_piece(original, rows, session_id):
        if piece := original(rows, session_id):
            piece.messages.clear()
        return piece

    wrap(patch, staging, "_take_piece", take_piece)


def a_refusal_is_not_looked_into(patch):
    patch.setattr(remedies, "MAX_REMEDIES", 0)


def a_revert_stays_in_the_index(patch):
    def edits(original, stretch, event):
        return () if isinstance(event.data, events.Reverted) else original(stretch, event)

    wrap(patch, index, "_edits", edits)


def an_unfinished_call_offers_nothing(patch):
    alter_events(patch, events.ToolFailed, left=None)


def offer_nothing_for(patch, cause):
    wrap(patch, offers, "_of_dropped", lambda original, *given: () if cause in given else original(*given))


def a_revert_offers_nothing(patch):
    offer_nothing_for(patch, "reverted")


def a_child_that_never_answered_offers_nothing(patch):
    offer_nothing_for(patch, "untold")


def a_revert_offers_what_was_refunded(patch):
    alter_events(patch, events.ToolFailed, undone=False)


def a_failure_names_no_step(patch):
    patch.setattr(durable_calls, "with_steps", lambda error, steps: error)


def a_stopped_body_takes_no_step(patch):
    patch.setattr(durable.Durable, "_is_compensating", lambda *_: False)


def a_stop_settles_what_is_unknown(patch):
    wrap(patch, status, "_outlasts_a_stop", lambda original, call: original(evolve(call, asks_if_unknown=False)))


def every_call_is_interruptible(patch):
    alter_events(patch, events.ToolCalled, uninterruptible=False)


def a_stop_does_not_reach_a_body(patch):
    def emit(original, self, data, *rest):
        original(self, data, *rest)
        if isinstance(data, events.ToolStopping):
            calls.set_call(self.state, evolve(self.state.call(data.call_id), is_stopping=False, uninterruptible=True))

    wrap(patch, fold.Change, "emit", emit)


def steps_are_found_by_position(patch):
    def visit(original, self, entry):
        if entry is not next(iter(self._unvisited)):
            raise replay.CodeMismatch("out of order")
        return original(self, entry)

    wrap(patch, replay.Replay, "_visit", visit)


def parked_code_is_never_tried_again(patch):
    patch.setattr(code_waits.listings, "code_waits", lambda *_: [])


def an_edit_takes_nothing_back(patch):
    wrap_rule(patch, commands.Admit, lambda original, change, admit: original(change, evolve(admit, replacing=None)))


def a_signals_call_is_ignored(patch):
    wrap_rule(patch, commands.Signal, lambda original, change, signal: original(change, evolve(signal, call_id=None)))


def a_late_answer_is_kept(patch):
    def signal(original, change, command):
        change.state.late_signals = ()
        return original(change, command)

    wrap_rule(patch, commands.Signal, signal)


def an_approval_times_out_at_once(patch):
    def asked(change, state, data):
        calls.FOLDS[events.PermissionAsked](change, state, evolve(data, until=data.until and change.now))

    patch.setitem(fold._FOLDS, events.PermissionAsked, asked)


def the_feed_knows_only_the_inputs_in_memory(patch):
    def write(original, sql, changes):
        for change in changes:
            change.endings = change.endings if change.outcomes else {}
        return original(sql, changes)

    wrap(patch, notices, "write", write)


def a_notice_does_not_wait_its_turn(patch):
    patch.setattr(taking, "_OLDEST", taking._OLDEST.replace(taking._IS_BEHIND, "FALSE"))


@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (recovery_reruns_started_calls, "no_call_runs_twice"),
        (prompts_are_acknowledged_and_dropped, "inputs_are_kept"),
        (the_epoch_is_not_checked, "no_stale_write_commits"),
        (recoveries_are_not_counted, "recovery_stays_in_budget"),
        (nothing_sweeps, "sessions_settle"),
        (an_interrupt_holds_nothing, "stops_are_not_undone"),
        (approval_is_not_awaited, "no_unapproved_call_runs"),
        (a_repeat_gets_a_new_key, "repeats_keep_their_key"),
        (an_offer_expires_at_once, "the_bank_pays_once"),
        (a_timeout_is_a_plain_failure, "doubt_is_recorded"),
        (calls_overtake, "calls_run_in_order_and_only_from_whole_answers"),
        (a_missing_agent_goes_unsaid, "sessions_settle"),
        (a_summary_is_not_logged, "every_request_is_in_the_log"),
        (a_step_starts_over_open_calls, "requests_hold_no_open_call"),
        (a_handover_does_not_wait, "only_crashes_add_continues"),
        (an_event_is_delivered_twice, "subscribers_see_the_log"),
        (a_waiter_is_told_what_the_log_does_not_say, "outcomes_never_change"),
        (a_projection_is_not_written, "projections_equal_replay"),
        (an_earlier_prompts_metadata_stays, "tools_know_whom_they_serve"),
        (a_sequence_number_is_skipped, "sequences_have_no_gaps"),
        (a_step_that_was_cut_off_runs_again, "no_step_runs_twice"),
        (a_steps_result_is_forgotten, "reruns_see_the_same"),
        (a_signals_id_is_ignored, "each_signal_is_consumed_once"),
        (a_signal_is_not_used_up, "each_signal_is_consumed_once"),
        (a_sleep_sets_no_timer, "every_wait_ends"),
        (retry_after_is_ignored, "nothing_is_early"),
        (a_firing_is_delivered_twice, "each_firing_is_admitted_once"),
        (a_deletion_leaves_the_children, "no_child_is_orphaned"),
        (a_childs_usage_is_lost, "usage_follows_the_tree"),
        (the_output_is_not_limited, "budgets_hold"),
        (a_child_draws_on_no_budget, "budgets_hold"),
        (an_owners_usage_is_not_counted, "owners_caps_hold"),
        (a_lost_request_is_free, "cost_covers_the_bill"),
        (an_answer_stands_beside_a_failure, "typed_answers_are_sound"),
        (a_revert_leaves_the_cached_history, "requests_match_history"),
        (a_refusal_is_not_looked_into, "no_refusal_is_final"),
        (a_fork_loses_a_piece, "projections_equal_replay"),
        (a_revert_stays_in_the_index, "search_follows_the_logs"),
        (an_unfinished_call_offers_nothing, "one_intent_is_one_payment"),
        (a_revert_offers_nothing, "one_intent_is_one_payment"),
        (a_child_that_never_answered_offers_nothing, "one_intent_is_one_payment"),
        (a_revert_offers_what_was_refunded, "what_succeeds_is_paid"),
        (a_failure_names_no_step, "nothing_is_half_done_in_silence"),
        (a_stopped_body_takes_no_step, "a_stop_is_compensated"),
        (a_stop_settles_what_is_unknown, "doubt_reaches_a_person"),
        (every_call_is_interruptible, "no_stop_reaches_an_uninterruptible_call"),
        (a_stop_does_not_reach_a_body, "a_stop_starts_nothing"),
        (steps_are_found_by_position, "only_changed_code_parks"),
        (parked_code_is_never_tried_again, "a_rollback_frees_calls"),
        (an_edit_takes_nothing_back, "an_edit_is_one_transaction"),
        (a_signals_call_is_ignored, "each_signal_is_consumed_once"),
        (a_late_answer_is_kept, "each_signal_is_consumed_once"),
        (an_approval_times_out_at_once, "nothing_is_early"),
        (the_feed_knows_only_the_inputs_in_memory, "the_feed_tells_all"),
        (a_notice_does_not_wait_its_turn, "notices_come_in_turn"),
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_found_by_its_check(plant, check, monkeypatch):
    plant(monkeypatch)
    for seed in dict.fromkeys([FIRST_TO_TRY.get(plant.__name__, 1), *range(1, MAX_SEEDS + 1)]):
        needed = NEEDED_TOOLS.get(plant.__name__)
        if needed is not None and not any(needed in name for name in World(seed, None).shop):
            continue
        run = simulate(seed)
        if check in {violation.check for violation in run.violations}:
            assert f"make simulate FIRST={seed} RUNS=1" in run.report()
            return
    pytest.fail(f"{check} found nothing in {MAX_SEEDS} runs")
