"""One run of a tool inside its hooks. Whatever they do, a call whose effect may stand is never a plain failure."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

from attrs import evolve

from tercet.agents import hooks
from tercet.models.model import Call
from tercet.schema.errors import EffectUnknown
from tercet.schema.json import copy_json
from tercet.tools.failures import explain, leaves_doubt
from tercet.tools.output import Output, as_output
from tercet.tools.tool import ToolContext

_HAS_RUN = "The tool itself was run, so its effect may still have happened."


class Attempt:
    has_started = False

    async def through(
        self, methods: Sequence[hooks.Around], call: Call, context: ToolContext, run: Callable[[], Awaitable[Output]]
    ) -> Output:
        own_error: Exception | None = None
        may_stand = has_returned = False

        async def inner(given: Call) -> Output:
            nonlocal own_error, may_stand, has_returned
            if given != call:
                raise RuntimeError("a hook cannot change a call, whose arguments have been judged: call proceed()")
            self.has_started = may_stand = True
            try:
                output = await run()
            except Exception as error:
                own_error, may_stand = error, leaves_doubt(error)
                raise
            has_returned = True
            return output

        try:
            result = await hooks.around(methods, call, evolve(context, _durable=None), _copy, inner)
        except Exception as error:
            if error is own_error or not may_stand:
                raise
            raise EffectUnknown(f"{explain(error)}\n{_HAS_RUN}") from error
        if inspect.iscoroutine(result):
            result.close()
            result = "A hook returned a coroutine: it must await proceed()."
            if not may_stand:
                raise TypeError(result)
            has_returned = False
        if may_stand and not has_returned:
            raise EffectUnknown(f"{as_output(result)}\n{_HAS_RUN}")
        return as_output(result)


def _copy(call: Call) -> Call:
    return Call(call.name, copy_json(call.arguments))
