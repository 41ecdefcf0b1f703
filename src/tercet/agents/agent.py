"""An agent: a model with its instructions, tools and rules."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from attrs import evolve, field, frozen

from tercet.agents.hooks import read_hooks
from tercet.agents.output import TypedOutput
from tercet.agents.permissions import Rules, key_in_code, read_permissions
from tercet.agents.rule_checks import check_rules
from tercet.context.builtin import builtin_context, of_sandbox
from tercet.context.skills import Skills
from tercet.context.source import ContextSource
from tercet.models.fallback import Fallback, check_model
from tercet.models.model import Model
from tercet.schema.arguments import check_flag
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.errors import InvalidParams
from tercet.schema.json import check_text
from tercet.schema.money import Budget, check_budget
from tercet.schema.times import check_seconds
from tercet.tools.delegation import delegate_of, delegating_tool
from tercet.tools.function import tool
from tercet.tools.tool import Tool, ToolSource
from tercet.workspace.environment import variable_names
from tercet.workspace.sandbox.settings import Sandbox

_MAX_INSTRUCTION_BYTES = 16 * 1024 * 1024
_is_name = re.compile(r"\w(?:[\w .:/-]{0,118}\w)?").fullmatch


def _to_tools(given: Iterable[Tool | ToolSource | Callable[..., object]]) -> tuple[Tool | ToolSource, ...]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InvalidParams(f"an agent's tools must be a list, not {given!r:.80}")
    return tuple(map(_to_tool, given))


def _to_tool(given: Tool | ToolSource | Callable[..., object]) -> Tool | ToolSource:
    if isinstance(given, Tool | ToolSource):
        return given
    if isinstance(agent := getattr(given, "__self__", given), Agent):
        raise InvalidParams(f"an agent's tools hold the agent {agent.name}: write agent.as_tool()")
    if not callable(given):
        remedy = "unpack it with *" if isinstance(given, list | tuple) else "give a function"
        raise InvalidParams(f"an agent's tools hold {given!r:.80}, which is not a tool: {remedy}")
    return tool(given)


def _to_context(given: Sequence[ContextSource] | None) -> tuple[ContextSource, ...] | None:
    if given is None:
        return None
    if not isinstance(given, Sequence) or not all(isinstance(source, ContextSource) for source in given):
        raise InvalidParams(f"an agent's context must be a list of ContextSource values, not {given!r:.80}")
    return tuple(given)


@frozen(kw_only=True, eq=False)
class Agent:
    """A model with its instructions, its tools and the rules for using them. Each session runs one agent.

    Attributes:
        name: What sessions call it: 1 to 120 letters, digits or `_`, with spaces or `. : / -` between them. Each agent
            of a runtime needs its own.
        model: A string such as `"anthropic/NAME"`, a `Model` or a `Fallback`. The default is the runtime's model.
        instructions: The system prompt.
        tools: What the model may call: tools, plain functions, `McpServer` objects and other agents' `as_tool()`.
        permissions: Maps a tool's name, or a pattern of names, to `"allow"`, `"ask"` or `"deny"`, or to a mapping from
            patterns of paths or commands to those. The last match wins. A function `(arguments, context)` may stand in
            for an action, and return one for each call. With no rule, your own tools and built-in reads inside the
            directory are allowed, and everything else asks.
        approval_timeout: The most seconds that a call waits for approval. It is then rejected, and the model is told.
            With 0, nobody is asked. The default is no limit.
        max_steps: The most requests to the model after each prompt, not counting retries. The last one may call no
            tool.
        context: Sources of facts that the model is kept up to date on. The default is `builtin_context` for an agent
            that has a built-in tool, and otherwise none. A list that has only `skills` adds to the default.
        output: A type, or a JSON Schema as a dict. The agent then answers with a value of that shape, in
            `Outcome.value`.
        budget: The spending limit of each session that has none of its own.
        hooks: Objects with `async around_step(request, context, proceed)`, which wraps each request to the model, or
            `async around_call(call, context, proceed)`, which wraps each run of a tool. The first is outermost, and
            each may await `proceed` once.
        sandbox: Confines its commands and file tools, and those of its subagents that have none of their own.
        env: The names of secret variables that its commands get, such as `"GH_TOKEN"`. They get no others.
        for_users: Whether a gateway's users may choose it. They may always choose the runtime's first agent.

    Raises:
        InvalidParams: A value is wrong, two tools have the same name, or a permission rule can match nothing.
    """

    name: str = "default"
    model: str | Model | Fallback | None = None
    instructions: str = field(default="", repr=False)
    tools: tuple[Tool | ToolSource, ...] = field(default=(), converter=_to_tools)
    permissions: Rules = field(factory=lambda: Rules({}), converter=read_permissions)
    approval_timeout: float | None = None
    max_steps: int = 50
    context: tuple[ContextSource, ...] | None = field(default=None, converter=_to_context)
    output: object = None
    budget: Budget | None = None
    hooks: tuple[object, ...] = field(default=(), converter=read_hooks)
    sandbox: Sandbox | None = None
    env: tuple[str, ...] = field(default=(), converter=variable_names)
    for_users: bool = False
    _typed: TypedOutput | None = field(default=None, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not _is_name(self.name):
            raise InvalidParams(
                "an agent's name must be 1 to 120 letters, digits or _, with spaces or . : / - only between them, "
                f"not {self.name!r:.80}"
            )
        check_text(self.instructions, f"agent {self.name}: instructions", _MAX_INSTRUCTION_BYTES)
        if type(self.max_steps) is not int or self.max_steps < 1:
            raise self._refusal(f"max_steps must be an integer of at least 1, not {self.max_steps!r:.80}")
        if not isinstance(self.sandbox, Sandbox | None):
            raise self._refusal(f"sandbox must be a tercet.Sandbox, not {self.sandbox!r:.80}")
        try:
            check_flag(self.for_users, "for_users")
            check_budget(self.budget)
            if self.approval_timeout is not None:
                check_seconds(self.approval_timeout, "approval_timeout")
            if self.model is not None:
                check_model(self.model, "model")
            if self.output is not None:
                object.__setattr__(self, "_typed", TypedOutput(self.output))
        except InvalidParams as error:
            raise self._refusal(str(error)) from None
        if self._typed and any(each.name == FINAL_ANSWER for each in self.tools):
            raise self._refusal(f"it has an output, so none of its tools may be named {FINAL_ANSWER}")
        self._check_unique("tools", "name", [each.name for each in self.tools if isinstance(each, Tool)])
        self._check_unique("tool sources", "name", [each.name for each in self.tools if isinstance(each, ToolSource)])
        self._check_unique("context sources", "key", [source.key for source in self.context or ()])
        has_read = any(isinstance(each, Tool) and each.is_builtin and each.name == "read" for each in self.tools)
        if not has_read and any(isinstance(source, Skills) for source in self.context or ()):
            raise self._refusal("it has skills, so it needs the built-in tool `read` to read them")
        if not self.permissions.is_merged:
            check_rules(self.permissions, self.tools, lambda *names: f"agent {self.name}: {key_in_code(*names)}")

    @property
    def uses_workspace(self) -> bool:
        """Whether the agent has any of the built-in file and shell tools."""
        return any(isinstance(each, Tool) and each.is_builtin for each in self.tools)

    @property
    def _sources(self) -> tuple[ContextSource, ...]:
        """Its own context, or else the default, with what its sandbox has to say. Skills add to the default."""
        own = self.context or ()
        is_default = self.context is None or (bool(own) and all(isinstance(each, Skills) for each in own))
        if not self.uses_workspace:
            return own
        return (*(builtin_context if is_default else ()), *([of_sandbox(self.sandbox)] if self.sandbox else ()), *own)

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """Make a tool with which another agent hands a task to this one.

        Each call runs this agent in a child session, and gives its answer or its failure. The agent need not be given
        to the runtime as well.

        Args:
            name: What the model calls the tool. The default is the agent's name.
            description: Tells the model what to use it for.

        Returns:
            A tool with one parameter, `task`, for the other agent's `tools`.

        Raises:
            InvalidParams: The name is not 1 to 64 letters, digits, `_` or `-`.
        """
        return delegating_tool(self, name, description)

    def _check_unique(self, kind: str, label: str, names: list[str]) -> None:
        for name, count in Counter(names).items():
            if count > 1:
                raise self._refusal(f"{count} {kind} have the {label} {name!r}: give each its own")

    def _refusal(self, problem: str) -> InvalidParams:
        return InvalidParams(f"agent {self.name}: {problem}")


def with_inherited_sandboxes(agents: Mapping[str, Agent]) -> dict[str, Agent]:
    """An agent that has no sandbox gets that of the first which hands tasks to it. Delegating is then no way out."""
    found = dict(agents)
    confined = [agent for agent in found.values() if agent.sandbox]
    for parent in confined:
        for child in filter(None, map(delegate_of, parent.tools)):
            if (name := child if isinstance(child, str) else child.name) in found and not found[name].sandbox:
                found[name] = evolve(found[name], sandbox=parent.sandbox)
                confined.append(found[name])
    return found
