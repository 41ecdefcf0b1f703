"""One agent's tools in one workspace: what the model is offered, whether a call may run, and running it."""

import copy
import hashlib
import inspect
import logging
import operator
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import orjson
import trio
from attrs import evolve, frozen

from tercet.agents import hooks
from tercet.agents.agent import Agent
from tercet.agents.attempt import Attempt
from tercet.agents.permissions import RuleFunction, blanket_for, following_links, policy_for
from tercet.bridge.loops import on_host
from tercet.context.skills import Skills
from tercet.models.model import Call, ToolSpec
from tercet.schema.calls import (
    CUT_OFF,
    FINAL_ANSWER,
    FileChange,
    JudgedCall,
    Parking,
    ToolResult,
    fingerprint,
    park_for_code,
)
from tercet.schema.errors import EffectUnknown, Interrupted, ToolInterrupted, Unavailable, sole_error
from tercet.schema.ids import CallId
from tercet.schema.json import JsonObject, copy_json, valid_text
from tercet.schema.redaction import Redactor
from tercet.tools import output
from tercet.tools.arguments import coerced, read_arguments, without_defaults
from tercet.tools.declared import declared_tool
from tercet.tools.durable import Suspended
from tercet.tools.failures import detail, explain, leaves_doubt
from tercet.tools.families import is_of_granted_family
from tercet.tools.output import Output
from tercet.tools.replay import CodeMismatch
from tercet.tools.threads import tool_threads
from tercet.tools.tool import Bounded, Scope, Tool, ToolContext, ToolError, ToolSource
from tercet.user_code import holds, is_cancelled, raise_if_ending, run_abandonable
from tercet.workspace.policy import ACTIONS, ANYTHING, Action, Policy, Resource
from tercet.workspace.threads import started_for
from tercet.workspace.workspace import Access, Workspace, WorkspaceError

ContextOf: TypeAlias = Callable[[str], Awaitable[ToolContext]]
"""Makes the context of a call, from its id."""

LOOKUP_TIMEOUT_SECONDS = 30
LONG_COMMAND_CHARACTERS = 500
STOPPED_THREAD_SECONDS = 10

_logger = logging.getLogger("tercet.tools")


@frozen
class _Entry:
    """`action` is what the rules say of every call, or `None` if that depends on the call."""

    tool: Tool
    scope: Scope
    action: Action | None
    function: RuleFunction | None = None


class Toolbox:
    """Its methods turn every error into a failed call. They raise only on cancellation, or a real Ctrl-C."""

    def __init__(
        self, agent: Agent, workspace: Workspace, around: Sequence[hooks.Around] = (), redactor: Redactor | None = None
    ) -> None:
        self._permissions, self._typed = agent.permissions, agent._typed
        self._approval_timeout = agent.approval_timeout
        self._around, self._redactor = around, redactor or Redactor()
        self._sandbox, skills = agent.sandbox, tuple(each.folder for each in agent._sources if isinstance(each, Skills))
        self.workspace = workspace.under(
            Access(policy_for(agent.permissions, "read"), agent.env, skills, agent.sandbox)
        )
        self._own = {each.name: self._entry_for(each) for each in agent.tools if isinstance(each, Tool)}
        self._sources = [each for each in agent.tools if isinstance(each, ToolSource)]
        self._supplied: list[Sequence[Tool]] = [() for _ in self._sources]
        self._entries = self._own
        self._specs = self._offered()
        self.can_read = (
            (read := self._own.get("read")) is not None and read.tool.is_builtin and read.tool.spec in self._specs
        )

    async def specs(self) -> tuple[ToolSpec, ...]:
        """The tools to offer the model: the same tuple for as long as they are unchanged."""
        if self._sources:
            await self._refresh()
        return self._specs

    def with_declared(self, declared: Sequence[JsonObject]) -> "Toolbox":
        """With the tools of one prompt. None takes the place of one of the agent's."""
        more = {each["name"]: self._entry_for(declared_tool(each)) for each in declared}
        more = {name: entry for name, entry in more.items() if name not in (*self._entries, FINAL_ANSWER)}
        wider = copy.copy(self)
        wider._own, wider._entries = self._own | more, self._entries | more
        wider._specs = wider._offered()
        return wider

    def has(self, name: str) -> bool:
        return name in self._entries

    def is_durable(self, name: str) -> bool:
        return name in self._entries and self._entries[name].tool.durable

    async def check(self, name: str, arguments: JsonObject) -> None:
        """Raises `ToolError` unless there is such a tool, and it takes these arguments and is not forbidden."""
        entry = self._own.get(name) or await self._find(name)
        entry.tool.parse(coerced(copy_json(arguments), entry.tool.spec.parameters))
        if entry.action == "deny":
            raise ToolError(f"Permission denied: the rules forbid {name}.")

    async def judge(
        self,
        name: str,
        arguments: JsonObject | str,
        granted: Callable[[str], Collection[str]],
        context_of: ContextOf | None = None,
    ) -> JudgedCall:
        """Decides whether a call runs, waits for approval or fails. `granted` gives what `always` saved for a tool.

        Without `context_of`, a rule that is a function is taken to ask.
        """
        stored: JsonObject = {}
        try:
            stored = read_arguments(arguments)
            if self._typed and name == FINAL_ANSWER:
                self._typed.check(stored := coerced(stored, self._typed.spec.parameters))
                return JudgedCall(name, stored, "allow", answers_with=self._typed.answers_with)
            entry = self._own.get(name) or await self._find(name)
            parsed = entry.tool.parse(stored := coerced(stored, entry.tool.spec.parameters))
            tool, id = entry.tool, CallId.create()
            if entry.function and context_of:
                entry = self._entry_for(tool, await _consult(entry.function, name, stored, await context_of(id)))
            asking = () if entry.action == "allow" else await self._needing_approval(entry, parsed)
            always = tool.always and not any(resource.always_asks for resource in asking)
            if entry.function and asking:
                # The function may say otherwise of other arguments, so `always` must not cover those.
                asking = [Resource(name=_these_arguments(stored), default="ask")]
            ungranted = _ungranted(asking, granted(name) if always else (), entry.scope.policy) if asking else ()
            plain = without_defaults(stored, tool.spec.parameters)
            return JudgedCall(
                name,
                stored,
                "ask" if ungranted else "allow",
                resources=ungranted,
                idempotent=tool.idempotent,
                sequential=tool.sequential,
                durable=tool.durable,
                asks_if_unknown=tool.on_unknown == "ask",
                once_only=not always,
                id=id,
                shown=await self._shown(tool, parsed) if ungranted else None,
                approval_timeout=self._approval_timeout,
                fingerprint=None if plain is stored else fingerprint(name, plain),
                uninterruptible=not tool.interruptible,
                builtin=tool.is_builtin,
                background=tool.background,
            )
        except BaseException as error:
            raise_if_ending(error)
            _logger.debug("a call of %.64s cannot run", name, exc_info=error)
            return JudgedCall(
                name, stored, "fail", self._redactor.result(valid_text(explain(error, in_full=True)))[:4000]
            )

    async def run(
        self, name: str, arguments: JsonObject, context: ToolContext, *, is_corrected: bool = False
    ) -> ToolResult | Parking:
        """Runs a call that was allowed or approved. No rule has seen the arguments of one that `is_corrected`."""
        attempt = Attempt()
        try:
            try:
                entry, parsed = await self._fitting(name, arguments, context)
            except CodeMismatch as error:
                if is_corrected and error.__cause__:
                    raise error.__cause__ from None
                return park_for_code(context.call_id, self._redactor.result(valid_text(str(error)))[:4000])
            if entry.function and is_corrected:
                entry = self._entry_for(entry.tool, await _consult(entry.function, name, arguments, context))
            if entry.action != "allow":
                # Rules and links can change while a call waits for approval, and a denial must still hold.
                await self._needing_approval(entry, parsed)
            if self._around:
                run = partial(_run_in_time, entry, parsed, context)
                return self._result(await attempt.through(self._around, Call(name, arguments), context, run), context)
            attempt.has_started = True
            return self._result(await _run_in_time(entry, parsed, context), context)
        except BaseException as error:
            raise_if_ending(error)
            # How a suspended run ends is for its journal to say.
            if holds(error, (ToolInterrupted, Interrupted, Suspended)) or is_cancelled():
                return CUT_OFF
            session_id, kind = context.session_id, type(sole_error(error)).__name__
            _logger.info("%s: tool %.64s raised %s", session_id, name, kind, extra={"session_id": session_id})
            # The exception's text may quote the call's arguments.
            _logger.debug("%s: its traceback", session_id, exc_info=error, extra={"session_id": session_id})
            result = self._result(explain(error), context, failed=True, unknown=leaves_doubt(error))
            is_chosen = isinstance(sole_error(error), ToolError | WorkspaceError)
            return evolve(result, is_verdict=attempt.has_started and is_chosen, detail=detail(error, self._redactor))

    async def try_code(self, name: str, arguments: JsonObject, context: ToolContext) -> str | None:
        """Why an open call would park for its code, if it would. A durable one needs the context of a dry run."""
        try:
            entry, parsed = await self._fitting(name, arguments, context)
            if context._durable:
                await _run_in_time(entry, parsed, context)
        except CodeMismatch as error:
            return str(error)
        except BaseException as error:
            raise_if_ending(error)
        ending = context._durable and context._durable.ending
        return str(ending.data.request) if isinstance(ending, Parking) else None

    async def _fitting(self, name: str, arguments: JsonObject, context: ToolContext) -> tuple[_Entry, object]:
        """The tool of a call that was judged earlier, perhaps by other code, and its parsed arguments."""
        if name not in self._own:
            await self.specs()
        if (entry := self._entries.get(name)) is None:
            raise CodeMismatch(f"the agent no longer has the tool {name}")
        if context._durable and not entry.tool.durable:
            raise CodeMismatch(f"{name} is no longer a durable tool")
        try:
            return entry, entry.tool.parse(arguments)
        except ToolError as error:
            raise CodeMismatch(f"{name} no longer takes these arguments: {error}") from error

    def _offered(self) -> tuple[ToolSpec, ...]:
        specs = tuple(entry.tool.spec for entry in self._entries.values() if entry.action != "deny")
        return (*specs, self._typed.spec) if self._typed else specs

    def _result(self, text: Output, context: ToolContext, *, failed: bool = False, unknown: bool = False) -> ToolResult:
        if isinstance(text, Bounded):
            return ToolResult(self._redactor.result(str(text)))
        return output.result(
            text, context.call_id, self._redactor, readable=self.can_read, failed=failed, unknown=unknown
        )

    async def _shown(self, tool: Tool, parsed: object) -> FileChange | None:
        """Where there is no file that could be changed, the call itself will say why."""
        with _answering(), suppress(WorkspaceError):
            return await tool.shown(parsed, self.workspace) if tool.shown else None
        return None

    async def _needing_approval(self, entry: _Entry, parsed: object) -> list[Resource]:
        """Raises `ToolError` if any resource is denied."""
        tool = entry.tool
        if entry.action == "deny":
            raise ToolError(f"Permission denied: the rules forbid {tool.name}. Do not try to get around them.")
        if tool.resources is None:
            return [Resource(name=ANYTHING, default="ask")]
        with _answering():
            resources = await tool.resources(parsed, entry.scope)
            policy = await following_links(entry.scope.policy, resources, self.workspace)
        decided = await _decided(policy, resources)
        for resource, action in decided:
            if resource.refusal:
                raise ToolError(f"Permission denied: no {tool.name} for {resource.name!r:.300}: {resource.refusal}.")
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
                if tool.name in entries or (self._typed and tool.name == FINAL_ANSWER):
                    _logger.warning("tool %s of %s is left out: another tool has its name", tool.name, source.name)
                else:
                    entries[tool.name] = self._entry_for(tool)
        own = [entry.tool for entry in self._own.values()]
        for name in self._permissions.newly_unmatched(own, list(zip(self._sources, supplied, strict=True))):
            _logger.warning("the rule for %r matches none of the tools listed: %.1000s", name, ", ".join(entries))
        self._supplied, self._entries = supplied, entries
        if (specs := self._offered()) != self._specs:
            self._specs = specs

    def _entry_for(self, tool: Tool, answer: Action | None = None) -> _Entry:
        """With `answer`, it is for one call, of which the tool's function has said that."""
        policy = policy_for(self._permissions, tool.name, tool.limited_by, answer or "ask")
        blanket = blanket_for(self._permissions, tool.name)
        action: Action | None = None
        if tool.resources is None:
            action = policy.decide(Resource(name=ANYTHING, default=tool.permission))
        elif policy.denies_everything():
            action = "deny"
        return _Entry(
            tool,
            Scope(self.workspace, policy, self._redactor, self._sandbox),
            action,
            blanket if callable(blanket) else None,
        )


async def _decided(policy: Policy, resources: Sequence[Resource]) -> list[tuple[Resource, Action]]:
    """A long command can take half a second, for which other sessions must not wait."""

    def decide() -> list[tuple[Resource, Action]]:
        return [(resource, policy.decide(resource)) for resource in resources]

    is_long = sum(len(resource.name) for resource in resources) > LONG_COMMAND_CHARACTERS
    return await tool_threads.run(decide, "judging a command") if is_long else decide()


@contextmanager
def _answering() -> Iterator[None]:
    try:
        with trio.fail_after(LOOKUP_TIMEOUT_SECONDS):
            yield
    except (trio.TooSlowError, ToolInterrupted):
        raise Unavailable("The workspace is unavailable: it does not answer") from None


async def _consult(function: RuleFunction, name: str, arguments: JsonObject, context: ToolContext) -> Action:
    """Raises `ToolError` unless the function gives an action."""
    call = partial(function, copy_json(arguments), evolve(context, _durable=None))

    async def run() -> Any:
        is_async = inspect.iscoroutinefunction(function)
        [answer] = [call()] if is_async else await tool_threads.run(lambda: [call()], f"the rule for {name}")
        return await on_host(lambda: answer) if inspect.isawaitable(answer) else answer

    try:
        with trio.fail_after(LOOKUP_TIMEOUT_SECONDS):
            answer = await run_abandonable(f"the rule for {name}", context.session_id, run)
        if answer in ACTIONS:
            return ACTIONS[ACTIONS.index(answer)]
        problem = f"returned {answer!r:.60}, and not 'allow', 'ask' or 'deny'"
    except BaseException as error:
        raise_if_ending(error)
        _logger.debug("%s: its traceback", context.session_id, exc_info=error)
        problem = f"raised {type(sole_error(error)).__name__}"
    _logger.warning(
        "%s: the rule for %s %s", context.session_id, name, problem, extra={"session_id": context.session_id}
    )
    raise ToolError(f"Permission denied: the rule for {name} {problem}.")


async def _tools_of(source: ToolSource, last: Sequence[Tool]) -> Sequence[Tool]:
    try:
        with trio.fail_after(LOOKUP_TIMEOUT_SECONDS):
            return await source.tools()
    except Exception as error:
        _logger.warning("%s did not list its tools, so it keeps the last ones: %r", source.name, error)
        return last


def _these_arguments(arguments: JsonObject) -> str:
    """What a grant for exactly these arguments is saved as."""
    text = orjson.dumps(arguments, option=orjson.OPT_SORT_KEYS)
    return text.decode() if len(text) <= 1024 else f"the arguments with the SHA-256 {hashlib.sha256(text).hexdigest()}"


def _ungranted(asking: Iterable[Resource], grants: Collection[str], policy: Policy) -> tuple[str, ...]:
    others = (resource for resource in asking if not is_of_granted_family(resource, grants, policy))
    names = ((resource.name, resource.whole or resource.name) for resource in others)
    return tuple({valid_text(saved): None for name, saved in names if not _any_granted(grants, name, saved)})


def _any_granted(grants: Collection[str], *names: str) -> bool:
    return any(valid_text(name) in grants for name in names)


async def _run_in_time(entry: _Entry, parsed: object, context: ToolContext) -> Output:
    """Whatever a tool makes of being cancelled at its timeout, its outcome is unknown."""
    tool, last_word, late = entry.tool, "", list[Output]()
    name = f"the tool {tool.spec.name}"
    run: Callable[[], Awaitable[Output]] = partial(tool.run, parsed, context, entry.scope)
    durable, whose = context._durable, (context.session_id, tool.spec.name)
    # An earlier run's thread must not land after this one. A stopped call has little time, and compensates regardless.
    if durable and durable.is_stopping:
        await tool_threads.outlast(whose, STOPPED_THREAD_SECONDS)
    elif (durable or not tool.on_host) and not await tool_threads.outlast(whose, tool.timeout):
        raise Unavailable(f"Not run: an earlier call of {tool.name} is still running, and may yet take effect.")
    started_for.set(whose)
    run = partial(durable.run, run) if durable else run
    with trio.move_on_after(tool.timeout) as timer:
        try:
            text = await run_abandonable(name, context.session_id, run, on_host=tool.on_host, late=late.append)
            if not (late and timer.cancel_called):
                return text
            last_word = f" It then returned: {text!s:.2000}"
        except BaseException as error:
            raise_if_ending(error)
            if not timer.cancel_called:
                raise
            last_word = f" It then raised: {explain(error):.2000}"
    raise EffectUnknown(
        f"{tool.name} timed out after {tool.timeout:g} s. Its effect may still have happened.{last_word}"
    )
