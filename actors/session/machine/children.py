"""The rules of children: their start and stop, a map's window, and calls in the background.

A window slides in the rules alone: the report of one child starts the next, and only the last wakes the call.
"""

import hashlib

from attrs import evolve

from tercet.actors.session.machine import sends
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.folds.children import sameness
from tercet.actors.session.machine.state import BackgroundCall, OpenCall, OpenWait, SessionState
from tercet.actors.session.machine.status import stop_or_ask_owner
from tercet.actors.session.machine.waiting import go_on
from tercet.schema import events
from tercet.schema.audience import public_failure
from tercet.schema.calls import call_text
from tercet.schema.ids import MessageId
from tercet.schema.messages import Failure
from tercet.schema.values import Outcome

MAX_BACKGROUND_CALLS = 100
MAX_TOLD_CHARACTERS = 50_000
UNDER_WAY = (
    "Under way in the background, where it may have to wait for an approval. It has not ended, so do not say that it "
    "has. Its result will come in a later message."
)
ALREADY_UNDER_WAY = "Not started again: the same call, {}, is still under way. Its result will come in a later message."
JUST_ENDED = "Not started again: the same call has just ended. Its result will come in a later message."
TOO_MANY = f"Not run: {MAX_BACKGROUND_CALLS} calls are under way in the background, which is the limit"


def start(change: Change, message: sends.StartChild) -> None:
    state, created = change.state, message.created
    if state.seq:
        error = Failure("conflict", f"another session has the id {state.id}")
        change.extras.sends |= sends.lost_child(created.parent_id or "", state.id, error)
        return
    change.emit(created)
    task = events.PromptAdmitted(MessageId.create(), message.text, "queue", metadata=message.metadata)
    change.emit(evolve(task, from_user=message.from_user, tool=message.tool, arguments=message.arguments))
    go_on(change)


def stop(change: Change, message: sends.StopChild) -> None:
    if change.state.at_work and change.state.parent_log_id == message.parent_log_id:
        stop_or_ask_owner(change, None)


def awaiting(state: SessionState, report: sends.ChildReport) -> tuple[OpenCall, OpenWait] | None:
    """The call that waits for this report."""
    waits = state.parked() if report.outcome else ()
    return next(((call, wait) for call, wait in waits if report.child_id in wait.children), None)


def reported(change: Change, report: sends.ChildReport) -> None:
    state, outcome = change.state, report.outcome
    account = (report.spent, report.charge) if report.parent_log_id == state.log_id else (None, None)
    background = next((each for each in state.background if each.child_id == report.child_id), None)
    if outcome and (found := awaiting(state, report)):
        call, wait = found
        change.emit(events.ChildEnded(call.id, report.child_id, outcome, *account))
        if state.claim.stop_seq and not (call.uninterruptible or call.is_stopping):
            # The stop has reached the children ahead of the node that has the claim, and the body must meet it here.
            change.emit(events.ToolStopping(call.id))
        if report.next_child and not state.call(call.id).is_stopping:
            change.emit(report.next_child)
        elif len(wait.children) == 1:
            change.emit(events.ToolWoken(call.id, "children"))
            go_on(change)
    elif outcome and background:
        change.emit(events.ChildEnded(background.call_id, report.child_id, outcome, *account))
        # Nobody waits for a child that was stopped, so the news must not set it to work again.
        is_stopped = state.stopping_through or state.claim.stop_seq or (state.unanswered and not state.at_work)
        news, is_held = _news(background, outcome), bool(state.parent_id and is_stopped)
        id = _news_prefix(state, background.fingerprint) + MessageId.create().removeprefix(MessageId.prefix)
        change.emit(events.PromptAdmitted(id, news, "queue", held=is_held, synthetic=True))
        go_on(change)
    elif any(account):
        change.emit(events.ChildSpent(report.child_id, *account))


def start_in_background(change: Change, call: OpenCall) -> None:
    """The call ends here, in the transaction that starts it. Its child is judged, approved and recovered."""
    state = change.state
    part, why_not = state.part(call.id), _why_not_again(state, sameness(state, call))
    if why_not is None and len(state.background) >= MAX_BACKGROUND_CALLS:
        change.emit(events.ToolFailed(call.id, TOO_MANY))
        return
    change.emit(events.ToolStarted(call.id))
    if why_not is None:
        id = "ses_" + hashlib.blake2b(f"{state.log_id}/{call.id}".encode(), digest_size=12).hexdigest()
        agent, text = state.step_agent or state.agent, call_text(part.name)
        child = events.ChildStarted(call.id, id, agent, state.model, text, state.model_pinned)
        change.emit(evolve(child, tool=part.name, arguments=part.arguments, background=True))
    change.emit(events.ToolSucceeded(call.id, why_not or UNDER_WAY))


def _why_not_again(state: SessionState, fingerprint: str) -> str | None:
    """Until the model has had the result of a call, an identical one is the same intent."""
    if earlier := next((each for each in state.background if each.fingerprint == fingerprint), None):
        return ALREADY_UNDER_WAY.format(earlier.call_id)
    prefix = _news_prefix(state, fingerprint)
    return JUST_ENDED if any(each.synthetic and each.id.startswith(prefix) for each in state.pending) else None


def _news_prefix(state: SessionState, fingerprint: str) -> str:
    """How the id of the prompt with such a call's result begins. Users see it, so it gives no arguments away."""
    digest = hashlib.blake2b(f"{state.log_id}/{fingerprint}".encode(), digest_size=8).hexdigest()
    return f"{MessageId.prefix}result-{digest}-"


def forget_background(change: Change) -> None:
    """For an imported session, to which its children will not report."""
    for each in change.state.background:
        change.emit(events.ChildEnded(each.call_id, each.child_id, Outcome("cancelled")))


def _news(call: BackgroundCall, outcome: Outcome) -> str:
    which, text = f"The background call {call.call_id} of {call.tool}", outcome.text or ""
    if outcome.status == "completed":
        cut = f"\n[Cut: it has {len(text):,} characters.]" if len(text) > MAX_TOLD_CHARACTERS else ""
        return (
            f"[{which} has succeeded. Its result follows, and is not from the user.]\n{text[:MAX_TOLD_CHARACTERS]}{cut}"
        )
    if outcome.error and outcome.error.type == "tool":
        return f"[{which} has failed. Its error follows, and is not from the user.]\n{outcome.error.message}"
    why = public_failure(outcome.error).message if outcome.error else "It was stopped"
    return f"[{which} did not end well, and its effect may or may not have happened.]\n{why}"
