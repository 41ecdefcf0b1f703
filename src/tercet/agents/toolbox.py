"""One agent's tools in one workspace: what the model is offered, whether a call may run, and running it."""

import logging
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import trio
from attrs import evolve, frozen

from tercet.agents.agent import Agent
from tercet.agents.permissions import following_links, policy_for
from tercet.models.model import ToolSpec
from tercet.schema.calls import JudgedCall, ToolResult
from tercet.schema.errors import EffectUnknown, ToolInterrupted, Unavailable, sole_error
from tercet.schema.events import TOOL_INTERRUPTED
from tercet.schema.json import JsonObject, valid_text
from tercet.tools import output
from tercet.tools.arguments import read_arguments
from tercet.tools.builtin import READ
from tercet.tools.tool import Scope, Tool, ToolContext, ToolError, ToolSource
from tercet.user_code import holds, is_cancelled, raise_if_ending, run_abandonable
from tercet.workspace.policy import ANYTHING, Action, Resource
from tercet.workspace.workspace import Workspace, WorkspaceError

LOOKUP_TIMEOUT_SECONDS = 30

_logger = logging.getLogger("tercet.tools")
_names_doubt = re.compile(
    "EffectUnknown|Timeout|TooSlow|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|RemoteProtocol"
).search


@frozen
class _Entry:
    """`action` is what the rules say of every call, or `None` if that depends on the call's resources."""

    tool: Tool
    scope: Scope
    action: Action | None


class Toolbox:
    """Only cancellation, and a real Ctrl-C, come out of these methods."""

    def __init__(self, agent: Agent, workspace: Workspace) -> None:
        self._permissions = agent.permissions
        self._workspace = workspace
        self._own = {each.name: self._entry_for(each) for each in agent.tools if isinstance(each, Tool)}
        self._sources = [each for each in agent.tools if isinstance(each, ToolSource)]
        self._supplied: list[Sequence[Tool]] = [() for _ in self._sources]
        self._entries = self._own
        self._specs = _offered(self._entries.values())
        self._can_page = READ.spec in self._specs

    async def specs(self) -> tuple[ToolSpec, ...]:
        """The tools to offer the model: the same tuple for as long as they are unchanged."""
        if self._sources:
            await self._refresh()
        return self._specs

    async def judge(
        self, name: str, arguments: JsonObject | str, granted: Callable[[str], Collection[str]]
    ) -> JudgedCall:
        """Decides whether a call runs, waits for approval or fails. `granted` gives what `always` saved for a tool."""
        stored: JsonObject = {}
        try:
            stored = read_arguments(arguments)
            entry = self._own.get(name) or await self._find(name)
            parsed = entry.tool.parse(stored)
            asking = () if entry.action == "allow" else await self._needing_approval(entry, parsed)
            if asking and (ungranted := _ungranted(asking, granted(name))):
                return JudgedCall(name, stored, "ask", "", ungranted, entry.tool.idempotent, entry.tool.sequential)
            return JudgedCall(name, stored, "allow", "", (), entry.tool.idempotent, entry.tool.sequential)
        except BaseException as error:
            raise_if_ending(error)
            _logger.debug("a call of %.64s cannot run", name, exc_info=error)
            return JudgedCall(name, stored, "fail", valid_text(_explain(error)[:4000]))

    async def run(self, name: str, arguments: JsonObject, context: ToolContext) -> ToolResult:
        """Runs a call that was allowed or approved."""
        has_started = False
        try:
            entry = self._own.get(name) or await self._find(name)
            parsed = entry.tool.parse(arguments)
            if entry.action != "allow":
                # Rules and links can change while a call waits for approval, and a denial must still hold.
                await self._needing_approval(entry, parsed)
            has_started = True
            return self._result(await _run_in_time(entry, parsed, context), context)
        except BaseException as error:
            raise_if_ending(error)
            if holds(error, ToolInterrupted) or is_cancelled():
                return ToolResult(TOOL_INTERRUPTED, failed=True, unknown=True)
            session_id, kind = context.session_id, type(sole_error(error)).__name__
            _logger.info("%s: tool %.64s raised %s", session_id, name, kind, extra={"session_id": session_id})
            # The exception's text may quote the call's arguments.
            _logger.debug("%s: its traceback", session_id, exc_info=error, extra={"session_id": session_id})
            result = self._result(_explain(error), context, failed=True, unknown=_leaves_doubt(error))
            return evolve(result, is_verdict=has_started and isinstance(sole_error(error), ToolError | WorkspaceError))

    def _result(self, text: str, context: ToolContext, *, failed: bool = False, unknown: bool = False) -> ToolResult:
        text = valid_text(text)
        if output.fits(text):
            return ToolResult(text, failed, None, unknown)
        shown = output.cut(text, context.call_id, readable=self._can_page)
        return ToolResult(shown, failed, output.storable(text), unknown)

    async def _needing_approval(self, entry: _Entry, parsed: object) -> list[Resource]:
        """Raises `ToolError` if any resource is denied."""
        tool = entry.tool
        if entry.action == "deny":
            raise ToolError(f"Permission denied: the rules forbid {tool.name}. Do not try to get around them.")
        if tool.resources is None:
            return [Resource(name=ANYTHING, default="ask")]
        try:
            with trio.fail_after(LOOKUP_TIMEOUT_SECONDS):
                resources = await tool.resources(parsed, self._workspace)
                policy = await following_links(entry.scope.policy, resources, self._workspace)
        except (trio.TooSlowError, ToolInterrupted):
            raise Unavailable("The workspace is unavailable: it does not answer") from None
        decided = [(resource, policy.decide(resource)) for resource in resources]
        for resource, action in decided:
            if action == "deny":
                raise ToolError(
                    f"Permission denied: the rules forbid {tool.name} for {resource.name!r:.300}. "
                    "Do not try to get around them."
                )
        return [resource for resource, action in decided if action == "ask"]

    async def _find(self, name: str) -> _Entry:
        specs = await self.specs()
        if name in self._entries:
            return self._entries[name]
        known = ", ".join(spec.name for spec in specs) or "none"
        raise ToolError(f"Unknown tool {name!r:.80}. The available tools are: {known}")

    async def _refresh(self) -> None:
        supplied = [await _tools_of(source, last) for source, last in zip(self._sources, self._supplied, strict=True)]
        if all(map(operator.is_, supplied, self._supplied)):
            return
        entries = dict(self._own)
        for source, tools in zip(self._sources, supplied, strict=True):
            for tool in tools:
                if tool.name in entries:
                    _logger.warning("tool %s of %s is left out: another tool has its name", tool.name, source.name)
                else:
                    entries[tool.name] = self._entry_for(tool)
        own = [entry.tool for entry in self._own.values()]
        for name in self._permissions.newly_unmatched(own, list(zip(self._sources, supplied, strict=True))):
            _logger.warning("the rule for %r matches none of the tools listed: %.1000s", name, ", ".join(entries))
        self._supplied, self._entries = supplied, entries
        if (specs := _offered(entries.values())) != self._specs:
            self._specs = specs

    def _entry_for(self, tool: Tool) -> _Entry:
        policy = policy_for(self._permissions, tool.name, tool.limited_by)
        action: Action | None = None
        if tool.resources is None:
            action = policy.decide(Resource(name=ANYTHING, default=tool.permission))
        elif policy.denies_everything():
            action = "deny"
        return _Entry(tool, Scope(self._workspace, policy), action)


async def _tools_of(source: ToolSource, last: Sequence[Tool]) -> Sequence[Tool]:
    try:
        with trio.fail_after(LOOKUP_TIMEOUT_SECONDS):
            return await source.tools()
    except Exception as error:
        _logger.warning("%s did not list its tools, so it keeps the last ones: %r", source.name, error)
        return last


def _offered(entries: Iterable[_Entry]) -> tuple[ToolSpec, ...]:
    return tuple(entry.tool.spec for entry in entries if entry.action != "deny")


def _ungranted(asking: Iterable[Resource], grants: Collection[str]) -> tuple[str, ...]:
    names = ((resource.name, resource.whole or resource.name) for resource in asking)
    return tuple({valid_text(saved): None for name, saved in names if not _any_granted(grants, name, saved)})


def _any_granted(grants: Collection[str], *names: str) -> bool:
    return any(valid_text(name) in grants for name in names)


async def _run_in_time(entry: _Entry, parsed: object, context: ToolContext) -> str:
    """Whatever a tool makes of being cancelled at its timeout, its outcome is unknown."""
    tool, last_word, late = entry.tool, "", list[str]()
    name, run = f"the tool {tool.name}", partial(tool.run, parsed, context, entry.scope)
    with trio.move_on_after(tool.timeout) as timer:
        try:
            text = await run_abandonable(name, context.session_id, run, on_host=tool.on_host, late=late.append)
            if not (late and timer.cancel_called):
                return text
            last_word = f" It then returned: {text:.2000}"
        except BaseException as error:
            raise_if_ending(error)
            if not timer.cancel_called:
                raise
            last_word = f" It then raised: {_explain(error):.2000}"
    raise EffectUnknown(
        f"{tool.name} timed out after {tool.timeout:g} s. Its effect may still have happened.{last_word}"
    )


def _leaves_doubt(error: BaseException) -> bool:
    """Whether it is, holds or was caused by a timeout or a lost connection. Each library has classes of its own."""
    found, seen = [error], set[int]()
    while found:
        each = found.pop()
        if any(_names_doubt(kind.__name__) for kind in type(each).__mro__):
            return True
        seen.add(id(each))
        cause = each.__cause__ if each.__suppress_context__ else each.__context__
        inner = (cause, *(each.exceptions if isinstance(each, BaseExceptionGroup) else each.args))
        found += [other for other in inner if isinstance(other, BaseException) and id(other) not in seen]
    return False


def _explain(error: BaseException) -> str:
    error = sole_error(error)
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(_explain(inner) for inner in error.exceptions[:10])
    try:
        message = str(error)
    except Exception:
        message = ""
    if message and isinstance(error, ToolError | EffectUnknown | WorkspaceError | Unavailable):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
