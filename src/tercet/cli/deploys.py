"""`tercet check --app`: tries new code on the calls that are open, before it is deployed."""

import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import AsyncMock, MagicMock

import orjson
import trio
from attrs import evolve

from tercet.agents.agent import Agent
from tercet.agents.location import with_subagents
from tercet.agents.toolbox import Toolbox
from tercet.bridge.host import LoopName
from tercet.bridge.loops import current_loop
from tercet.cli import process
from tercet.cli.access import open_place
from tercet.cli.agents import load_app
from tercet.cli.options import Options
from tercet.cli.progress import Progress
from tercet.cli.terminal import Writer, counted, one_line
from tercet.schema import codec, events
from tercet.schema.calls import Parking
from tercet.schema.maintenance import Maintenance, StartedCall
from tercet.schema.maps import Map
from tercet.schema.redaction import Redactor
from tercet.tools.durable import Durable
from tercet.tools.journal import Entry, Journal
from tercet.tools.tool import Tool, ToolContext, ToolSource
from tercet.workspace.workspace import UnavailableWorkspace

AT_ONCE = 32


def check_app(options: Options, app: str, loop: LoopName, as_json: bool) -> int:
    agents = with_subagents(load_app(app))
    return process.run(lambda: _check(options, agents, as_json), loop)


async def _check(options: Options, agents: dict[str, Agent], as_json: bool) -> int:
    out, would_park, count, cursor = Writer(sys.stdout), list[tuple[StartedCall, str]](), 0, None
    limiter = trio.CapacityLimiter(AT_ONCE)

    async def try_one(call: StartedCall) -> None:
        async with limiter:
            if why := await _why_it_would_park(store, agents, call):
                would_park.append((call, why))

    with Progress("Trying") as progress:
        async with open_place(options) as place:
            store = Maintenance(place.sessions)
            while True:
                page = await store.open_calls(cursor=cursor)
                async with trio.open_nursery() as nursery:
                    for call in page.calls:
                        nursery.start_soon(try_one, call)
                progress.update(counted(count := count + len(page.calls), "call"))
                if (cursor := page.cursor) is None:
                    break
    would_park.sort(key=lambda each: (each[0].session_id, each[0].call_id))
    if as_json:
        listed = [
            {"session_id": c.session_id, "call_id": c.call_id, "tool": c.tool, "why": why} for c, why in would_park
        ]
        out.json(orjson.dumps({"fits": not would_park, "would_park": listed, "calls": count}).decode())
    elif would_park:
        for call, why in would_park:
            out.line(one_line(f"{call.session_id} {call.call_id} {call.tool}: {why}", 1000))
        remedy = "keep what they need in the code until they have ended"
        Writer(sys.stderr).line(("error: ", "red"), f"this code would park {len(would_park):,} of {count:,}: {remedy}")
    else:
        out.line(("The code fits", "green"), f": it would park none of {counted(count, 'open call')}.")
    return 1 if would_park else 0


async def _why_it_would_park(store: Maintenance, agents: dict[str, Agent], call: StartedCall) -> str | None:
    if (agent := agents.get(call.agent)) is None:
        return f"there is no agent named {call.agent!r}"
    is_own = any(isinstance(tool, Tool) and tool.name == call.tool for tool in agent.tools)
    if not is_own and any(isinstance(each, ToolSource) and call.tool.startswith(each.name) for each in agent.tools):
        return None  # Only its MCP server knows.
    durable = None
    if call.places:
        journal = await _read_journal(store, call.places)
        durable = Durable(call.call_id, journal, _NoLog(call.call_id), current_loop(), Redactor(), dry=True)
    context: ToolContext = ToolContext(
        session_id=call.session_id,
        call_id=call.call_id,
        idempotency_key=call.idempotency_key,
        epoch=0,
        repeats=call.repeats,
        agent=call.agent,
        owner=call.owner,
        metadata=call.metadata or {},
        prompt_metadata=call.prompt_metadata or {},
        # The body may name these, as in `step("pay", context.deps.bank.pay)`, and must change nothing through them.
        deps=MagicMock(),
        state=AsyncMock(get=lambda namespace, key: None),
        sessions=AsyncMock(session=lambda id: AsyncMock()),
        _durable=durable,
    )
    own_tools = Agent(name=agent.name, tools=[tool for tool in agent.tools if isinstance(tool, Tool)])
    return await Toolbox(own_tools, UnavailableWorkspace(".", "a check touches no file")).try_code(
        call.tool, call.arguments, context
    )


async def _read_journal(store: Maintenance, places: Sequence[events.CallPlace]) -> Journal:
    journal = Journal()
    for place in places:
        after, more = place.seq, True
        while more:
            page = await store.journal(place.session_id, place.call_id, after=after)
            for each in page.events:
                journal.take(codec.load(each.data, events.EVENT_TYPES[each.tag, 1]), each.signal)
                after = each.seq
            more = page.more
    return journal


class _NoLog:
    """Implements `Log` for a dry run, which writes nothing."""

    def __init__(self, call_id: str) -> None:
        self._call_id = call_id

    async def start_step(self, data: events.ToolStepStarted, entry: Entry | None) -> None:
        return None

    async def end_step(self, data: events.ToolStepEnded) -> bool:
        return False

    async def take_signal(self, parking: Parking) -> None:
        return None

    async def describe_children(self, asked: Map) -> Parking:
        child = events.ChildStarted(self._call_id, "", asked.name, "", "")
        field = "arguments" if asked.is_tool else "text"
        tasks: list[dict[str, Any]] = [{field: item} for item in asked.items]
        children = tuple([evolve(child, **task) for task in tasks])
        return Parking(events.ToolParked(self._call_id, "child", asked.name), children)

    async def check_room(self, children: int) -> None:
        pass
