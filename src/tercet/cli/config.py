"""Reads `tercet.toml`: agents, models, permissions and MCP servers."""

import difflib
import functools
import os
import re
import tomllib
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs
from attrs import field, frozen

from tercet.agents.agent import Agent
from tercet.agents.location import with_subagents
from tercet.agents.permissions import Permissions, Rules, Verdict, blanket_for, policy_for, read_rules
from tercet.agents.rule_checks import check_rules, may_match
from tercet.context.skills import skills
from tercet.context.source import ContextSource
from tercet.models.fallback import Fallback
from tercet.models.resolver import AssumedKeys, Models, ModelSettings
from tercet.schema import codec
from tercet.schema.decoding import NotText, decode
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.money import Budget
from tercet.schema.owners import OwnerLimits
from tercet.tools.builtin import builtin_tools
from tercet.tools.delegation import Delegation, delegate_of, delegating_tool
from tercet.tools.mcp.server import McpServer
from tercet.tools.tool import Tool, ToolSource
from tercet.workspace.policy import ANYTHING, Rule
from tercet.workspace.sandbox.settings import Sandbox

T = typing.TypeVar("T")

MAX_FILE_BYTES = 4 * 2**20

_READ = builtin_tools[0]
_SECRET_NAME = re.compile(r"(authorization|token|secret|password|api[-_]?key)$", re.IGNORECASE)


@frozen
class Config:
    """What a file sets. `agents` is never empty, and its first is the default. `model` is for those that name none."""

    agents: tuple[Agent, ...]
    model: str | Fallback | None
    models: Mapping[str, ModelSettings]
    owner_limits: OwnerLimits | None = None


@frozen
class _ServerTable:
    command: tuple[str, ...] | None = None
    url: str | None = None
    env: dict[str, str] = field(factory=dict)
    headers: dict[str, str] = field(factory=dict)
    cwd: str | None = None
    timeout: float | None = None


@frozen
class _AgentTable:
    model: str | None = None
    instructions: str = ""
    tools: tuple[str, ...] = ()
    mcp: tuple[str, ...] = ()
    permissions: dict[str, Any] = field(factory=dict)
    approval_timeout: float | None = None
    max_steps: int | None = None
    subagents: tuple[str, ...] = ()
    description: str | None = None
    fallback: tuple[str, ...] = ()
    budget: Budget | None = None
    output: dict[str, Any] | None = None
    env: tuple[str, ...] = ()
    sandbox: dict[str, Any] | None = None
    skills: tuple[str, ...] = ()
    for_users: bool = False


@frozen
class _File:
    model: str | None = None
    models: dict[str, Any] = field(factory=dict)
    agents: dict[str, Any] | None = None
    permissions: dict[str, Any] = field(factory=dict)
    mcp: dict[str, Any] = field(factory=dict)
    fallback: tuple[str, ...] = ()
    budget: Budget | None = None
    owner_limits: dict[str, Any] | None = None
    sandbox: dict[str, Any] | None = None
    skills: tuple[str, ...] = ()


def load_config(path: str | os.PathLike[str], app: Sequence[Agent] = ()) -> Config:
    """Reads a file, and starts nothing. Raises `InvalidParams` with one line that names the file and the key.

    `app` holds agents that were written in Python. They come first in the result, bound by the file's `[permissions]`.
    If the file has no `[agents]`, they also get its MCP servers, in place of the default agent.
    """
    with _at(os.fspath(path)):
        file = _table(_read(path), _File, "")
        models = {name: _model(table, _key("models", name)) for name, table in file.models.items()}
        for name in models:
            _check_model(name, models, _key("models", name))
        model = _with_fallback(file.model, file.fallback, models, "")
        folder = Path(path).expanduser().absolute().parent
        servers = {name: _server(name, table, folder) for name, table in file.mcp.items()}
        shared = _permissions(file.permissions, "permissions")

        if file.agents is None:
            agents = _bind_all(app or [Agent(tools=builtin_tools)], shared, servers.values())
        else:
            agents = _bind_all(app, shared, ())
            tables = {name: _table(table, _AgentTable, _key("agents", name)) for name, table in file.agents.items()}
            described = {each.name: None for each in agents} | {name: each.description for name, each in tables.items()}
            agents += [
                _agent(name, table, shared, servers, models, described, file.model, folder)
                for name, table in tables.items()
            ]
            _check_whole(agents, file.agents, servers)
        in_use = [tool for agent in with_subagents(agents).values() for tool in agent.tools]
        check_rules(shared, in_use, functools.partial(_key, "permissions"), unused=builtin_tools)
        if file.budget:
            agents = [each if each.budget else attrs.evolve(each, budget=file.budget) for each in agents]
        sandbox, sources = _sandbox(file.sandbox, "sandbox"), _skills(file.skills, folder, "skills")
        limits = None if file.owner_limits is None else _table(file.owner_limits, OwnerLimits, "owner_limits")
        equipped = tuple(_equipped(each, sandbox, sources) for each in agents)
        return Config(equipped, model, MappingProxyType(models), limits)


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except TercetError as error:
        line = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in f"{where}: {error}")
        raise InvalidParams(line) from None


def _key(table: str, *names: str) -> str:
    quoted = (name if re.fullmatch(r"[A-Za-z0-9_-]{1,120}", name) else repr(name[:120]) for name in names)
    return ".".join([table, *quoted]).lstrip(".")


def _unknown(where: str, kind: str, name: str, known: Collection[str]) -> InvalidParams:
    close = difflib.get_close_matches(name.lower()[:120], known, n=1)
    remedy = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(list(known)[:20]) or 'none'}"
    return InvalidParams(f"{where}: unknown {kind} {name!r:.80} ({remedy})")


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidParams(f"cannot be read ({error.strerror}): check the path given to --config") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidParams(f"is larger than {MAX_FILE_BYTES:,} bytes: check the path given to --config")
    try:
        text = decode(data)[0].lstrip("\ufeff")
    except NotText as error:
        raise InvalidParams(str(error)) from None
    if not text.strip():
        raise InvalidParams("is empty: restore it, or leave out --config")
    text = re.sub(r"\r+\n?", "\n", text)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("end of document", f"line {text.rstrip().count(chr(10)) + 1}, where the file ends")
        raise InvalidParams(f"is not valid TOML: {problem}") from None


def _table(data: object, kind: type[T], where: str) -> T:
    if not isinstance(data, dict):
        raise InvalidParams(f"{where} must be a table, such as [{where.partition('.')[0]}.NAME]")
    known = attrs.fields_dict(typing.cast(type[attrs.AttrsInstance], kind))
    for name, value in data.items():
        if name not in known:
            raise _unknown(_key(where, name), "key", name, known)
        wanted = known[name].type
        if dict in map(typing.get_origin, (wanted, *typing.get_args(wanted))) and not isinstance(value, dict):
            raise InvalidParams(f"{_key(where, name)} must be a table, such as [{_key(where, name)}]")
    if isinstance(data.get("fallback"), str):
        data = data | {"fallback": [data["fallback"]]}
    return codec.parse(data, kind, where)


def _with_fallback(
    model: str | None, fallback: Sequence[str], models: Mapping[str, ModelSettings], where: str
) -> str | Fallback | None:
    _check_model(model, models, _key(where, "model"))
    for name in fallback:
        _check_model(name, models, _key(where, "fallback"))
    if fallback and model is None:
        raise InvalidParams(f"{_key(where, 'fallback')} needs a `model`, which is tried first")
    return Fallback(model, *fallback) if model and fallback else model


def _model(data: object, where: str) -> ModelSettings:
    settings = _table(data, ModelSettings, where)
    return attrs.evolve(settings, headers=_expand_all(settings.headers, f"{where}.headers"))


def _check_model(name: str | None, models: Mapping[str, ModelSettings], where: str) -> None:
    if name is None:
        return
    if "/" not in name and name not in (*models, "demo"):
        raise _unknown(where, "model", name, [*models, "demo", "PROVIDER/NAME"])
    keys = AssumedKeys({each.api_key_env: "assumed" for each in models.values() if each.api_key_env})
    with _at(where):
        Models(aliases={name: models[name]} if name in models else {}, environ=keys).resolve(name)


def _server(name: str, data: object, folder: Path) -> McpServer:
    where = _key("mcp", name)
    table = _table(data, _ServerTable, where)
    cwd = folder / _expand(table.cwd or "", f"{where}.cwd")
    if not cwd.is_dir():
        raise InvalidParams(f"{where}.cwd: {cwd} is not a directory")
    command = table.command and [_expand(part, f"{where}.command") for part in table.command]
    url = table.url and _expand(table.url, f"{where}.url")
    env, headers = _expand_all(table.env, f"{where}.env"), _expand_all(table.headers, f"{where}.headers")
    with _at(where):
        server = McpServer(
            name, command=command, url=url, env=env, headers=headers, cwd=cwd if command or table.cwd else None
        )
        return server if table.timeout is None else attrs.evolve(server, timeout=table.timeout)


def _expand_all(values: Mapping[str, str], key: str) -> dict[str, str]:
    for each, value in values.items():
        if _SECRET_NAME.search(each) and value and "${" not in value:
            raise InvalidParams(f"{_key(key, each)} looks like a secret: write ${{VARIABLE}} in its place")
    return {each: _expand(value, _key(key, each)) for each, value in values.items()}


def _expand(text: str, where: str) -> str:
    """`${NAME}` is an environment variable, `$${` is `${`, and a leading `~` is a home directory."""

    def replace(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not match[1]:
            raise InvalidParams(f"{where}: write a variable as ${{NAME}}, and a literal ${{ as $${{")
        if not os.environ.get(match[1]):
            raise InvalidParams(f"{where}: the environment variable {match[1]} is not set, or is empty")
        return os.environ[match[1]]

    return re.sub(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?", replace, os.path.expanduser(text))


def _agent(
    name: str,
    table: _AgentTable,
    shared: Permissions,
    servers: Mapping[str, McpServer],
    models: Mapping[str, ModelSettings],
    descriptions: Mapping[str, str | None],
    default_model: str | None,
    folder: Path,
) -> Agent:
    where = _key("agents", name)
    model = _with_fallback(table.model or (default_model if table.fallback else None), table.fallback, models, where)
    tools: list[Tool | ToolSource] = [
        *_pick(table.tools, {tool.name: tool for tool in builtin_tools}, f"{where}.tools", "tool"),
        *_pick(table.mcp, servers, f"{where}.mcp", "MCP server"),
    ]
    described = _pick(table.subagents, descriptions, f"{where}.subagents", "agent")
    with _at(f"{where}.subagents"):
        tools += [delegating_tool(each, None, text) for each, text in zip(table.subagents, described, strict=True)]
    own = _permissions(table.permissions, f"{where}.permissions")
    check_rules(own, tools, functools.partial(_key, f"{where}.permissions"))
    permissions = _layered(tools, shared, own)
    sandbox, sources = _sandbox(table.sandbox, f"{where}.sandbox"), _skills(table.skills, folder, f"{where}.skills")
    with _at(where):
        agent = Agent(
            name=name,
            model=model,
            instructions=table.instructions,
            tools=tools,
            permissions=permissions,
            approval_timeout=table.approval_timeout,
            budget=table.budget,
            output=table.output,
            env=table.env,
            sandbox=sandbox,
            context=sources or None,
            for_users=table.for_users,
        )
        return agent if table.max_steps is None else attrs.evolve(agent, max_steps=table.max_steps)


def _sandbox(data: object, where: str) -> Sandbox | None:
    return None if data is None else _table(data, Sandbox, where)


def _skills(paths: Sequence[str], folder: Path, where: str) -> list[ContextSource]:
    found = [folder / os.path.expanduser(path) for path in paths]
    if missing := [path for path in found if not path.is_dir()]:
        raise InvalidParams(f"{where}: {missing[0]} is not a directory")
    return [skills(path) for path in dict.fromkeys(found)]


def _equipped(agent: Agent, sandbox: Sandbox | None, shared: Sequence[ContextSource]) -> Agent:
    """With the file's sandbox unless it has its own, and with the file's skills if it can read them."""
    if sandbox and not agent.sandbox:
        agent = attrs.evolve(agent, sandbox=sandbox)
    own = agent.context or ()
    if (more := [each for each in shared if all(each.key != other.key for other in own)]) and _READ in agent.tools:
        agent = attrs.evolve(agent, context=(*own, *more))
    return agent


def _pick(names: Sequence[str], known: Mapping[str, T], where: str, kind: str) -> list[T]:
    for name in names:
        if name not in known:
            raise _unknown(where, kind, name, known)
    return [known[name] for name in names]


def _bind_all(agents: Sequence[Agent], shared: Permissions, servers: Iterable[McpServer]) -> list[Agent]:
    """The file's rules come last, so that nothing in an agent's own can undo a deny. They bind its subagents too."""

    @functools.cache
    def bind(agent: Agent) -> Agent:
        tools = (*map(bind_subagent, agent.tools), *(servers if agent in agents else ()))
        agent = attrs.evolve(agent, tools=tools)  # Which checks its own rules, now that it has all of its tools.
        return attrs.evolve(agent, permissions=_layered(tools, agent.permissions, shared))

    def bind_subagent(tool: Tool | ToolSource) -> Tool | ToolSource:
        child = delegate_of(tool)
        # The tool finds its agent by name, so only what the runtime registers has to change.
        return (
            attrs.evolve(typing.cast(Any, tool), function=Delegation(bind(child))) if isinstance(child, Agent) else tool
        )

    return list(map(bind, agents))


def _check_whole(agents: Sequence[Agent], tables: Collection[str], servers: Mapping[str, McpServer]) -> None:
    if not tables:
        raise InvalidParams("agents is empty: add a table such as [agents.NAME], or remove it")
    for name in tables:
        if sum(agent.name == name for agent in agents) > 1:
            raise InvalidParams(f"{_key('agents', name)}: --app has an agent of this name too: rename one")
    for name, server in servers.items():
        if not any(server in agent.tools for agent in agents):
            raise InvalidParams(f'mcp.{name}: no agent uses it: add mcp = ["{name}"] to an agent, or remove it')


def _permissions(data: Mapping[str, object], where: str) -> Rules:
    for name, rule in data.items():
        for pattern, action in rule.items() if isinstance(rule, dict) else ():
            if isinstance(action, dict):
                key = _key(where, name, pattern)
                raise InvalidParams(f'{key} is a table: put quotes around a pattern that has a dot, as in "a.txt"')
    return read_rules(data, functools.partial(_key, where))


def _layered(tools: Sequence[Tool | ToolSource], *layers: Permissions) -> Rules:
    """One mapping that decides, for `tools`, as the rules of all the layers would in a row."""
    merged: dict[str, Verdict | Mapping[str, Verdict]] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        blanket = blanket_for({ANYTHING: value}, name)
        if blanket and any(may_match(name, tool) for tool in tools):
            merged.pop(name, None)
            merged[name] = blanket
    own = {tool.name: tool for tool in tools if isinstance(tool, Tool) and tool.resources}
    for name, tool in own.items():
        # Only the agent's own tools keep their patterns, so `grep` without `read` takes over the strict ones.
        absent = None if tool.limited_by in own else tool.limited_by
        policies = [policy_for(layer, name, absent) for layer in layers]
        rules = [rule for policy in policies for rule in policy.rules]
        rules += [rule for policy in policies for rule in policy.limits if rule.action != "allow"]
        if rules:
            merged.pop(name, None)
            merged[name] = patterns = _last_wins(rules)
            last = next(filter(None, (blanket_for(layer, name) for layer in reversed(layers))), None)
            if callable(last) and patterns.get(ANYTHING) == "ask":
                patterns[ANYTHING] = last
    return Rules(merged, is_merged=True)


def _last_wins(rules: Iterable[Rule]) -> dict[str, Verdict]:
    ordered: dict[str, Verdict] = {}
    for rule in rules:
        pattern = rule.pattern if rule.pattern.strip("*") else ANYTHING
        ordered.pop(pattern, None)
        ordered[pattern] = rule.action
    return ordered
