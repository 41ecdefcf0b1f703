"""The `tool` decorator."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from attrs import evolve, frozen

from tercet.bridge.loops import on_host
from tercet.schema.errors import InvalidParams
from tercet.schema.typed import drained
from tercet.tools.output import Output, as_output
from tercet.tools.parameters import Parameters
from tercet.tools.threads import tool_threads
from tercet.tools.tool import OnUnknown, Scope, Tool, ToolContext

P = ParamSpec("P")
R = TypeVar("R")


@frozen(kw_only=True, eq=False, repr=False, slots=False)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function that it was made from."""

    function: Callable[P, R]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


class ToolOptions(TypedDict, total=False):
    name: str | None
    timeout: float
    idempotent: bool
    sequential: bool
    durable: bool
    on_unknown: OnUnknown
    interruptible: bool
    always: bool
    background: bool


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...


@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...


def tool(
    function: Callable[P, R] | None = None, /, **options: Unpack[ToolOptions]
) -> FunctionTool[P, R] | Callable[[Callable[P, R]], FunctionTool[P, R]]:
    """Make a tool of a typed function, async or plain. Use it as `@tool`, or with options as `@tool(...)`.

    The model sees the function's signature and docstring. A parameter of type `ToolContext` is filled by Tercet. A
    result that is not a string is sent as JSON, except `ImagePart` and `FilePart` values, alone or in a list with text.
    A plain function runs in a thread, which a timeout or an interrupt abandons: its effect may still happen.

    Args:
        function: The function, or another tool, which keeps each option that is not given.

    Keyword Args:
        name (str | None): What the model calls it: 1 to 64 letters, digits, `_` or `-`. The default is the function's
            name.
        timeout (float): The most seconds that a call may run, 600 by default. After that its outcome is unknown.
        idempotent (bool): Whether it is safe to run again. If so, a call that a crash cut off is run again.
        sequential (bool): Whether it runs alone, after the earlier calls of the model's answer and before the later
            ones. By default calls run together.
        durable (bool): Whether it may take steps and wait, through its `ToolContext`. It must then be async, and
            `timeout` covers each run of its body but not its waits.
        on_unknown (str): Who deals with a call whose outcome is unknown. With `"model"`, the default, the model is
            told. With `"ask"`, the call waits for `session.resolve_call`.
        interruptible (bool): Whether a stop ends a call, as it does by default. If not, a call that has started runs to
            its end, waits included.
        always (bool): Whether an approval may be given for good, as it may by default. If not, each call that asks for
            approval needs its own.
        background (bool): Whether the conversation goes on while a call waits or runs. The model is told that it is
            under way, and gets its result later. A stop of the session does not reach it.

    Returns:
        The tool, which can still be called as the function. Without `function`, a decorator that makes one.

    Raises:
        InvalidParams: A parameter has no type, or one that JSON cannot carry, or an option's value is wrong.
    """
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        raise TypeError(f"tool() got an unexpected keyword argument {min(unknown)!r}")
    if function is None:
        return lambda function: tool(function, **options)
    chosen: dict[str, Any] = {key: value for key, value in options.items() if key != "name" or value is not None}
    description = function.spec.description if isinstance(function, FunctionTool) else None
    if isinstance(function, FunctionTool):
        chosen = {key: getattr(function, key) for key in ToolOptions.__annotations__} | chosen
        function = function.function
    name = chosen.pop("name", None)
    if not callable(function) or inspect.isclass(function):
        raise InvalidParams(
            f"a tool must be a function, not {function!r:.80}; options go by name, as in tool(name=...)"
        )
    if name is None:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidParams(f"tool {name} is a generator: return its result instead of yielding it")

    parameters = Parameters(function, name)
    call: Callable[..., Any] = function
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    if chosen.get("durable") and not (is_async or inspect.iscoroutinefunction(inspect.unwrap(function))):
        raise InvalidParams(f"tool {name} is durable, so define it with `async def`: its steps may be plain functions")
    spec = evolve(parameters.spec, description=description) if description else parameters.spec

    async def run(parsed: dict[str, Any], context: ToolContext, scope: Scope) -> Output:
        arguments = parameters.complete(parsed, context, scope)
        if is_async:
            result = await call(**arguments)
        else:
            # Boxed, since Trio refuses a coroutine from a thread, and a plain decorator may hand one on.
            [result] = await tool_threads.run(lambda: [drained(call(**arguments))], f"the tool {name}")
            if inspect.isawaitable(result):
                result = await on_host(lambda: result)
        return result if type(result) is str else as_output(drained(result))

    made = FunctionTool(spec=spec, run=run, parse=parameters.parse, function=function, on_host=is_async, **chosen)
    vars(made).update(__wrapped__=function, __name__=name, __doc__=function.__doc__)
    return made
