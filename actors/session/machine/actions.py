"""What a drain does next. Each write answers with the state after it, and that state alone decides.

A step or a call in the state has been committed as started, so the drain carries it out before anything else.
"""

import enum
from collections.abc import Sequence

from tercet.actors.session.machine.state import SessionState, StepNeeds
from tercet.schema.messages import Failure, Message

MAX_RETRIES = 4
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 30
REFUSALS = ("invalid_request", "context_overflow")


class Action(enum.Enum):
    RUN_STEP = enum.auto()
    RUN_CALLS = enum.auto()
    HAND_OVER = enum.auto()
    COMPACT = enum.auto()
    START_CALL = enum.auto()
    """Starts the call that an input asks for."""
    START_STEP = enum.auto()
    QUOTE_STEP = enum.auto()
    """Starts a step under a budget, with what its request would cost."""


def next_action(state: SessionState, proceeds: bool, step_needs: StepNeeds | None) -> Action | None:
    """`step_needs` is why the last write did not start a step. The work is over when there is no action."""
    if state.claim.owner is None:
        return None
    if state.step:
        return Action.RUN_STEP
    if state.calls:
        return Action.RUN_CALLS
    if not proceeds:
        return Action.HAND_OVER
    if state.compaction_requested:
        return Action.COMPACT
    if state.pending and state.next_call():
        return Action.START_CALL
    return Action.QUOTE_STEP if step_needs else Action.START_STEP


def retry_seconds(
    retries: float, asked_seconds: float, jitter: float, outage_seconds: float | None = None
) -> float | None:
    """How long to wait after a passing failure, or `None` to give up. `jitter` is from 0 to 1.

    With `outage_seconds`, it gives up once its waits add up to that, and not after a number of them.
    """
    early = int(min(retries, 6))
    backoff = [min(FIRST_RETRY_SECONDS * 2.0**count, LONGEST_RETRY_SECONDS) for count in range(early + 1)]
    waited = max(sum(backoff[:-1]) + (retries - early) * LONGEST_RETRY_SECONDS, retries * asked_seconds)
    if retries >= MAX_RETRIES if outage_seconds is None else waited >= outage_seconds:
        return None
    return round(max(backoff[-1] * (1 + jitter / 4), asked_seconds + 0.001), 3)


def refusal_to_mend(state: SessionState, failed_steps: Sequence[Message], model: str) -> Failure | None:
    """What the model has refused in the present run of retries, unless the history has been changed since."""
    mended_seq = max(state.compaction_seq, state.withheld_seq)
    for step in reversed(failed_steps[-state.retries :] if state.retries else ()):
        if step.model != model or step.seq < mended_seq:
            return None
        if step.error and step.error.type in REFUSALS:
            return step.error
    return None
