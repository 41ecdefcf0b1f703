"""One request on its way through the hooks to the model."""

import math
from collections.abc import Callable
from functools import partial

import trio
from attrs import evolve

from tercet.actors.session.binding import Binding, host_context
from tercet.actors.session.charge import Charge
from tercet.actors.session.live import StallTimer
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.slots import BRIEF_SECONDS, is_worth_waiting
from tercet.agents import hooks
from tercet.bridge.loops import current_loop
from tercet.models.model import (
    MAX_REQUEST_BYTES,
    Answer,
    BuiltInModel,
    ModelError,
    ModelRequest,
    for_host,
    origin_of,
    output_limit_of,
    too_large_to_send,
)
from tercet.schema.errors import sole_error
from tercet.user_code import raise_if_ending

_MAY_BE_BILLED = ("connection", "stall")
_STARTED = object()
"""Requests whose steps have started take their turns as one more owner."""


class Exchange:
    """`model_error` is what the model itself raised, as opposed to a hook."""

    _releasing: trio.CancelScope | None = None

    def __init__(
        self, binding: Binding, state: SessionState, timer: StallTimer, estimate_input: Callable[[], int]
    ) -> None:
        self._binding, self._state, self._timer = binding, state, timer
        self.charge = Charge(binding.model, state.reserved, estimate_input)
        self.model_error: BaseException | None = None
        self.has_begun = False

    async def run(self, request: ModelRequest, *, is_summary: bool = False) -> Answer:
        binding, state, self.has_begun = self._binding, self._state, True
        if binding.history.file_bytes > MAX_REQUEST_BYTES and not is_summary:
            self.model_error = ModelError("context_overflow", f"{binding.model.name} {too_large_to_send()}")
            raise self.model_error
        if state.reserved and state.reserved.max_output_tokens:
            request = evolve(request, max_output_tokens=state.reserved.max_output_tokens)
        if not binding.bound.around_step:
            return await self._send(request)
        known = await host_context(binding.services, binding.history, state)
        context = hooks.StepContext(
            session_id=state.id,
            model=binding.model.name,
            is_summary=is_summary,
            _origin=origin_of(binding.model),
            **known,
        )
        self._releasing = binding.services.slots.release_soon(state.id)
        try:
            send = partial(self._send_changed, request)
            answer = await hooks.around(binding.bound.around_step, self._at_home(request), context, for_host, send)
        except Exception:
            raise
        except BaseException as error:
            raise_if_ending(error)
            raise RuntimeError(f"a hook raised {error!r}") from error
        finally:
            self._releasing.cancel()
        if not isinstance(answer, Answer):
            raise TypeError(f"around_step must return an Answer, as proceed does, not {type(answer).__name__}")
        return answer

    async def _send_changed(self, first: ModelRequest, changed: ModelRequest) -> Answer:
        """Under a budget, a hook may lower the limit of output, and never raise it."""
        if self._releasing:
            self._releasing.cancel()
        limit = changed.max_output_tokens
        if self._state.reserved and limit != first.max_output_tokens:
            most = first.max_output_tokens or output_limit_of(self._binding.model)
            limit = min(limit, most) if limit else first.max_output_tokens
        return await self._send(evolve(changed, max_output_tokens=limit, _meter=first._meter))

    async def _send(self, request: ModelRequest) -> Answer:
        model, line, slots = self._binding.model, self._binding.line, self._binding.services.slots
        if not slots.take_nowait(self._state.id, line):
            await self._await_slot()
        if self._timer.thawed is not None:
            await self._timer.thawed.wait()
            await trio.lowlevel.checkpoint()  # If the stop was committed, its fence gets here first.
        self.charge.may_be_billed = True
        try:
            answer = await self._timer.stream(
                model, request if isinstance(model, BuiltInModel) else self._at_home(request)
            )
        except Exception as error:
            self.model_error = sole_error(error)
            self.charge.may_be_billed = self._timer.has_heard or not _is_refusal(self.model_error)
            if isinstance(self.model_error, ModelError) and is_worth_waiting(self.model_error):
                line.refused(self.model_error.retry_after_seconds)
            raise
        finally:
            slots.release(self._state.id, has_sent=True)
        if not line.is_free:
            line.answered()
        self.charge.settle(answer)
        return answer

    async def _await_slot(self) -> None:
        """After a slow hook or a summary, or if the line has closed since the step started."""
        binding, line = self._binding, self._binding.line
        patience = math.inf if self._state.step is None else BRIEF_SECONDS
        if not await binding.services.slots.take(self._state.id, _STARTED, line, patience):
            why = f"{binding.model.name} was not asked, because of its rate limit"
            raise ModelError("rate_limit", why, retry_after_seconds=line.closed_seconds())

    def _at_home(self, request: ModelRequest) -> ModelRequest:
        return evolve(request, _home=(current_loop(), self._binding.services.locations.models.adopt))


def _is_refusal(error: BaseException) -> bool:
    """Whether the provider is known not to have worked on the request."""
    return isinstance(error, ModelError) and (error.type not in _MAY_BE_BILLED or error._was_never_sent)
