"""What follows a step that failed: another try, another model, a remedy, or the end of the work.

| The failure | Then |
|---|---|
| a safety stop, or no fault of the model's | the work ends |
| an overflow that has a remedy | that, at once |
| any other, in a `Fallback` | its next model |
| a rate limit | a wait that spends no retry, for up to an hour in all |
| one that passes | a retry, after a wait |
| a refusal that has a remedy | that, at once |
"""

import logging
import math

from attrs import evolve, frozen

from tercet.actors.session import summary
from tercet.actors.session.binding import Binding
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.live import LiveStep, failure_of
from tercet.actors.session.machine.actions import REFUSALS, retry_seconds
from tercet.actors.session.machine.commands import ModelFailed
from tercet.actors.session.preparation import Editor, Prepared
from tercet.actors.session.slots import PATIENCE_SECONDS, backoff_seconds, is_worth_waiting
from tercet.models.model import Model, ModelError, pace_of
from tercet.schema import events
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure

MAX_RETRY_AFTER_SECONDS = 60
RETRIED = ("server", "connection", "stall")
logger = logging.getLogger("tercet.session")


@frozen
class Retry:
    """`is_asked` says that the provider asked for the wait. After a rate limit, there is `limited_seconds`."""

    seconds: float = 0
    is_asked: bool = False
    limited_seconds: float | None = None


@frozen
class FailedStep:
    binding: Binding
    prepared: Prepared
    live: LiveStep
    exchange: Exchange
    error: BaseException
    record: summary.RecordReport

    async def report(self) -> ModelFailed:
        redactor, session_id = self.binding.services.locations.redactor, self.prepared.state.id
        failure = summary.NO_BUDGET if isinstance(self.error, summary.OverBudget) else failure_of(self.error, redactor)
        if not isinstance(self.error, ModelError):
            # The exception's text may quote the prompt.
            name = self.binding.model.name
            logger.debug("%s: %s raised", session_id, name, exc_info=self.error, extra={"session_id": session_id})
        shown = self.live.partial()  # Before a remedy shrinks the request, whose size the charge may be estimated from.
        retry = await self._retry(failure)
        data = events.StepFailed(
            shown.message_id, self._explained(failure, retry), shown.parts, shown.usage, shown.cost
        )
        if retry is None:
            return ModelFailed(data, None)
        return ModelFailed(data, retry.seconds, retry.is_asked, retry.limited_seconds)

    async def _retry(self, failure: Failure) -> Retry | None:
        is_from_model = isinstance(self.error, ModelError) or self.error is self.exchange.model_error
        if failure.type == "policy" or not is_from_model:
            return None
        if failure.type == "context_overflow" and await self._has_remedy(failure):
            return Retry()
        if retry := self._next_attempt(failure):
            return retry
        if failure.type == "invalid_request" and await self._has_remedy(failure):
            if self.binding.attempts:
                self.binding.attempts.stay_with(self.binding.model)
            return Retry()
        return None

    def _next_attempt(self, failure: Failure) -> Retry | None:
        model, attempts, asked = self.binding.model, self.binding.attempts, self._asked_seconds
        if failure.type == "rate_limit":
            retry = self._wait_out_rate_limit(model)
        else:
            retry = self._ride_out(failure, attempts.failures_of(model) if attempts else self.prepared.state.retries)
        if attempts is None:
            return retry
        failures, wait = attempts.fail(model, failure.type, asked, is_passing=retry is not None)
        if failures == math.inf:
            return None
        if failure.type == "rate_limit" and attempts.is_next_limited():
            return self._limited_retry(attempts.next_model(), None)
        return Retry(self._backoff(failures - 1, wait, math.inf) or 0) if failures else Retry()

    def _wait_out_rate_limit(self, model: Model) -> Retry | None:
        error = self.error
        if not (isinstance(error, ModelError) and is_worth_waiting(error)) or self._has_waited_an_hour:
            return None
        return self._limited_retry(model, error.retry_after_seconds)

    def _limited_retry(self, model: Model, asked_seconds: float | None) -> Retry:
        """The line may serve others and refuse this request again and again, so the session backs off too."""
        waited = self.prepared.state.limited_seconds
        closed = self.binding.services.slots.lines.of(model).closed_seconds()
        seconds = round(max(backoff_seconds(asked_seconds, waited), closed) + 0.001, 3)
        return Retry(seconds, True, round(waited + seconds, 3))

    def _ride_out(self, failure: Failure, retries: float) -> Retry | None:
        asked, outage_seconds = self._asked_seconds, pace_of(self.binding.model).retry_seconds
        longest = max(MAX_RETRY_AFTER_SECONDS, outage_seconds or 0)
        is_lasting = asked > longest or getattr(self.error, "_is_lasting", False)
        if failure.type not in RETRIED or is_lasting or retries == math.inf:
            return None
        seconds = self._backoff(retries, asked, outage_seconds)
        return None if seconds is None else Retry(seconds, bool(asked))

    async def _has_remedy(self, failure: Failure) -> bool:
        """If it has none, what was withheld in vain is given back."""
        assert failure.type in REFUSALS
        is_hooks_overflow = failure.type == "context_overflow" and self.exchange.has_begun
        if not (self.error is self.exchange.model_error or is_hooks_overflow):
            return False
        state = self.prepared.state
        editor = Editor(self.binding, state, self.prepared.tools, self.record)
        remedy = editor.remedy_for(failure, state.retries)
        if remedy.action != "fail":
            return True
        await editor.withhold(remedy.withheld, "withholding it did not help")
        return await editor.renew_context()

    def _backoff(self, retries: float, least_seconds: float, outage_seconds: float | None) -> float | None:
        return retry_seconds(retries, least_seconds, self.binding.services.jitter.random(), outage_seconds)

    def _explained(self, failure: Failure, retry: Retry | None) -> Failure:
        message = failure.message[:2000]
        if failure.type == "context_overflow" and retry is None:
            largest = self.binding.sizes(self.prepared.state, self.prepared.tools).largest()
            return evolve(failure, message=valid_text(f"{message.rstrip('.')}. {largest}"))
        if failure.type == "rate_limit" and retry is None and self._has_waited_an_hour:
            return evolve(failure, message=f"{message} (this has gone on for an hour: resume the session later)")
        if failure.type in (*RETRIED, "rate_limit") and retry is None and self._asked_seconds > MAX_RETRY_AFTER_SECONDS:
            advice = f"the provider asks to wait {self._asked_seconds:.0f} s: resume the session after that"
            return evolve(failure, message=f"{message} ({advice})")
        return failure

    @property
    def _has_waited_an_hour(self) -> bool:
        return self.prepared.state.limited_seconds >= PATIENCE_SECONDS

    @property
    def _asked_seconds(self) -> float:
        return (self.error.retry_after_seconds or 0) if isinstance(self.error, ModelError) else 0
