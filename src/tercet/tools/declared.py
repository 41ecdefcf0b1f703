"""Tools that a prompt declares, and that its sender runs. A call is parked until the sender signals its result."""

from collections.abc import Sequence

from tercet.models.model import ToolSpec
from tercet.models.schemas import plain_object
from tercet.schema.arguments import check_value
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import JsonObject
from tercet.tools.output import Output, as_output
from tercet.tools.tool import Scope, Tool, ToolContext

MAX_TOOLS = 128
MAX_CHARACTERS = 2**18


def check_declared(given: Sequence[JsonObject]) -> tuple[JsonObject, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidParams(f"tools must be a list, not {type(given).__name__}")
    tools = check_value(list(given), "tools")
    if len(tools) > MAX_TOOLS or len(str(tools)) > MAX_CHARACTERS:
        raise LimitExceeded(f"tools may have {MAX_TOOLS} entries, and {MAX_CHARACTERS:,} characters")
    for index, each in enumerate(tools):
        try:
            declared_tool(each if isinstance(each, dict) else {})
        except InvalidParams as error:
            raise InvalidParams(f"tools[{index}]: {str(error).partition(': give it')[0]}") from None
    return tuple(tools)


def declared_tool(given: JsonObject) -> Tool:
    schema = plain_object(found if isinstance(found := given.get("parameters"), dict) else {})
    return Tool(
        spec=ToolSpec(given.get("name", ""), str(given.get("description") or ""), schema), run=_run, durable=True
    )


async def _run(arguments: JsonObject, context: ToolContext, scope: Scope) -> Output:
    return as_output(await context.wait_for(context.call_id, from_user=True, interruptible=True))
