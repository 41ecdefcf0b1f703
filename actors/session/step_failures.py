"""What follows a step that failed: another try, another model, a remedy, or the end of the work.

| The failure | Then |
|---|---|
| a safety stop, or no fault of the model's | the work ends |
| an overflow that has a remedy | that, at once |
| any other, in a `Fallback` | its next model |
| one that passes | a retry, after a wait |
| a refusal that has a remedy | that, at once |
"""

import logging

from attrs import evolve, frozen

from tercet.actors.session import summary
from tercet.actors.session.binding import Binding
from tercet.actors.session.exchange import Exchange
from tercet.actors.session.live import LiveStep, failure_of
from tercet.actors.session.machine.actions import REFUSALS, retry_seconds
from tercet.actors.session.machine.commands import ModelFailed
from tercet.actors.session.preparation import Editor, Prepared
from tercet.models.model import ModelError
from tercet.schema import events
from tercet.schema.json import valid_text
from tercet.schema.messages import Failure

MAX_RETRY_AFTER_SECONDS = 60
RETRIED = ("rate_limit", "server", "connection", "stall")
logger = logging.getLogger("tercet.session")


@frozen
class Retry:
    """`is_asked` says that the provider asked for the wait."""

    seconds: float = 0
    is_asked: bool = False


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
        retry = await self._retry(failure)
        shown = self.live.partial()
        data = events.StepFailed(
            shown.message_id, self._explained(failure, retry), shown.parts, shown.usage, shown.cost
        )
        return ModelFailed(data, retry.seconds, retry.is_asked) if retry else ModelFailed(data, None)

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
        asked, attempts = self._asked_seconds, self.binding.attempts
        is_lasting = asked > MAX_RETRY_AFTER_SECONDS or getattr(self.error, "_is_lasting", False)
        is_passing = failure.type in RETRIED and not is_lasting
        if attempts is None:
            return self._backoff(self.prepared.state.retries, asked, is_asked=bool(asked)) if is_passing else None
        failures, wait = attempts.fail(self.binding.model, failure.type, asked, is_passing=is_passing)
        return self._backoff(failures - 1, wait, is_asked=False) if failures else Retry()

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

    def _backoff(self, retries: float, least_seconds: float, *, is_asked: bool) -> Retry | None:
        seconds = retry_seconds(retries, least_seconds, self.binding.services.jitter.random())
        return None if seconds is None else Retry(seconds, is_asked)

    def _explained(self, failure: Failure, retry: Retry | None) -> Failure:
        message = failure.message[:2000]
        if failure.type == "context_overflow" and retry is None:
            largest = self.binding.sizes(self.prepared.state, self.prepared.tools).largest()
            return evolve(failure, message=valid_text(f"{message.rstrip('.')}. {largest}"))
        if failure.type in RETRIED and self._asked_seconds > MAX_RETRY_AFTER_SECONDS:
            advice = f"the provider asks to wait {self._asked_seconds:.0f} s: resume the session after that"
            return evolve(failure, message=f"{message} ({advice})")
        return failure

    @property
    def _asked_seconds(self) -> float:
        return (self.error.retry_after_seconds or 0) if isinstance(self.error, ModelError) else 0
