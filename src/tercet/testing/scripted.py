"""A model for tests, whose answers come from a function."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import TypeAlias

import trio

from tercet.models.model import Answer, BuiltInModel, Call, ModelRequest, for_host, run_users_model
from tercet.schema.messages import TextPart
from tercet.schema.money import Price

Reply: TypeAlias = str | Call | Sequence[str | Call] | Answer


class ScriptedModel(BuiltInModel):
    """A model for tests, whose answers come from your function.

    Args:
        function: Takes the `ModelRequest`, and returns a `str`, a `Call`, a list of them, or a whole `Answer`. It may
            raise `ModelError`. An async one runs on the loop that opened the runtime. A plain one runs on the runtime's
            own, so it must not block.
        name: The model's name, as sessions and messages show it.
        context_window: Its window in tokens, to test summaries.
        price: Its price, to test costs and budgets.
    """

    def __init__(
        self,
        function: Callable[[ModelRequest], Reply | Awaitable[Reply]],
        *,
        name: str = "scripted",
        context_window: int | None = None,
        price: Price | None = None,
    ) -> None:
        self._function = function
        self.name, self.price = name, price
        self.context_window = context_window

    async def stream(self, request: ModelRequest) -> Answer:
        """Calls the function once, unless the request is already cancelled, and returns its answer.

        Args:
            request: What the function is given. The answer's text is also streamed to its `live`.
        """
        if on_trio := trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
        reply = self._function(for_host(request))
        if not isinstance(reply, str | Call) and isawaitable(started := reply):
            reply = await (run_users_model(self.name, request, lambda: started) if on_trio else started)
        if isinstance(reply, Answer):
            return reply
        parts: list[TextPart | Call] = []
        finish = "stop"
        for item in reply if isinstance(reply, list | tuple) else (reply,):
            if isinstance(item, str):
                request.live.text(item)
                parts.append(TextPart(item))
            elif isinstance(item, Call):
                parts.append(item)
                finish = "tool_calls"
            else:
                raise TypeError(f"a script must return a str, a Call or a list of them, not {type(item).__name__}")
        return Answer(tuple(parts), finish)
