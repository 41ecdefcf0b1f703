"""The children that a durable call asks for. Every item is checked before the first starts."""

import orjson
import trio

from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.services import Services
from tercet.agents.toolbox import Toolbox
from tercet.schema import events
from tercet.schema.arguments import check_prompt, check_value
from tercet.schema.calls import Parking, call_text
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import JsonObject
from tercet.schema.maps import Map
from tercet.tools.failures import ToolError

MAX_DEPTH = 8
MAX_ITEMS_BYTES = 256 * 2**20
CHECKED_AT_ONCE = 256


async def describe(
    services: Services, state: SessionState, call_id: str, prompt: events.PromptAdmitted | None, asked: Map
) -> Parking:
    locations = services.locations
    location = locations.get(state.directory, state.workspace)
    parent = location.agent(state.step_agent or state.agent) or location.agent(state.agent)
    if (bound := parent if asked.is_tool else location.agent(asked.name)) is None:
        raise InvalidParams(f"the runtime has no agent {asked.name!r:.80}: add it to `agents`, or use its as_tool()")
    if state.depth >= MAX_DEPTH:
        raise LimitExceeded(f"agents nest {MAX_DEPTH} deep at most: do this task without another")
    pinned = state.pinned_model if asked.is_tool or bound.agent.model is None else None
    who = (call_id, "", bound.agent.name, locations.model(bound.agent, pinned).name)
    known = (pinned is not None, prompt.metadata if prompt else None, prompt.from_user if prompt else False)
    tool, text, arguments = asked.name if asked.is_tool else None, call_text(asked.name), None
    children, size = [], 0
    for number, item in enumerate(asked.items):
        if tool:
            arguments = await _checked_arguments(bound.toolbox, tool, item, f"item {number}")
        else:
            limit = services.limits.max_prompt_bytes
            text = locations.redactor.text(check_prompt(item, f"a child's task (item {number})", limit))
        if (size := size + len(orjson.dumps(arguments or text))) > MAX_ITEMS_BYTES:
            raise LimitExceeded(f"the items have more than {MAX_ITEMS_BYTES >> 20} MiB: pass names, and not contents")
        children.append(events.ChildStarted(*who, text, *known, tool=tool, arguments=arguments, retries=asked.retries))
        if len(children) % CHECKED_AT_ONCE == 0:
            await trio.lowlevel.checkpoint()
    data = events.ToolParked(call_id, "child", asked.name, total=len(children), concurrency=asked.concurrency)
    return Parking(data, tuple(children))


async def _checked_arguments(toolbox: Toolbox, tool: str, item: object, which: str) -> JsonObject:
    if not isinstance(item, dict):
        raise InvalidParams(f"{which} must be a dict of arguments for the tool {tool:.80}, not {type(item).__name__}")
    arguments: JsonObject = check_value(item, which)
    try:
        await toolbox.check(tool, arguments)
    except ToolError as error:
        raise InvalidParams(f"{tool:.80} cannot be called with {which}: {error!s:.4000}") from None
    return arguments
