"""One request on its way through the hooks to the model, and what it is known to have cost."""

from decimal import Decimal
from functools import partial

from attrs import evolve

from tercet.actors.session.binding import Binding, host_context
from tercet.actors.session.live import StallTimer, sane_usage
from tercet.actors.session.machine.state import NO_USAGE, SessionState
from tercet.agents import hooks
from tercet.bridge.loops import current_loop
from tercet.models.model import Answer, BuiltInModel, ModelError, ModelRequest, for_host, price_of
from tercet.schema.errors import sole_error
from tercet.schema.messages import Usage
from tercet.user_code import raise_if_ending

_MAY_BE_BILLED = ("connection", "stall")


class Exchange:
    """`usage` is the provider's own word, whatever a hook does with the answer. `None` says that it is unknown."""

    def __init__(self, binding: Binding, state: SessionState, timer: StallTimer) -> None:
        self._binding, self._state, self._timer = binding, state, timer
        self._free = NO_USAGE if state.reserved else None
        self.usage: Usage | None = self._free
        self.model_error: BaseException | None = None
        self.has_begun = False

    @property
    def cost(self) -> Decimal | None:
        price = self.usage and price_of(self._binding.model, self.usage.input_tokens)
        return (price.of(self.usage) or None) if price and self.usage else None

    async def run(self, request: ModelRequest, *, is_summary: bool = False) -> Answer:
        binding, state, self.has_begun = self._binding, self._state, True
        if state.reserved:
            request = evolve(request, max_output_tokens=state.reserved.max_output_tokens or request.max_output_tokens)
        if not binding.bound.around_step:
            return await self._send(request)
        known = await host_context(binding.services, binding.history, state)
        context = hooks.StepContext(session_id=state.id, model=binding.model.name, is_summary=is_summary, **known)
        try:
            send = partial(self._send_changed, request)
            answer = await hooks.around(binding.bound.around_step, self._at_home(request), context, for_host, send)
        except Exception:
            raise
        except BaseException as error:
            raise_if_ending(error)
            raise RuntimeError(f"a hook raised {error!r}") from error
        if not isinstance(answer, Answer):
            raise TypeError(f"around_step must return an Answer, as proceed does, not {type(answer).__name__}")
        return answer

    async def _send_changed(self, first: ModelRequest, changed: ModelRequest) -> Answer:
        """A hook may lower the limit of output, and never raise it."""
        limit = min(filter(None, (first.max_output_tokens, changed.max_output_tokens)), default=None)
        return await self._send(evolve(changed, max_output_tokens=limit))

    async def _send(self, request: ModelRequest) -> Answer:
        model, self.usage = self._binding.model, None
        try:
            answer = await self._timer.stream(
                model, request if isinstance(model, BuiltInModel) else self._at_home(request)
            )
        except Exception as error:
            failure = self.model_error = sole_error(error)
            is_refusal = isinstance(failure, ModelError) and (
                failure.type not in _MAY_BE_BILLED or failure._was_never_sent
            )
            self.usage = self._free if is_refusal and not self._timer.has_heard else None
            raise
        self.usage = sane_usage(answer.usage)
        return answer

    def _at_home(self, request: ModelRequest) -> ModelRequest:
        return evolve(request, _home=(current_loop(), self._binding.services.locations.models.adopt))
