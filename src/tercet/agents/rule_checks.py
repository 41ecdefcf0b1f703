"""Finds the permission rules that do nothing, in code and in `tercet.toml` alike."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias

from attrs import frozen

from tercet.schema.errors import InvalidParams
from tercet.tools.tool import Tool, ToolSource
from tercet.workspace.policy import ANYTHING, Action, Rule, includes, includes_paths, is_pattern, matches, strictest

Key: TypeAlias = Callable[..., str]
"""Spells the place of a rule for its author, from its tool's name and its pattern."""

_Verdict: TypeAlias = Action | Callable[..., object]
_Rules: TypeAlias = Mapping[str, _Verdict | Mapping[str, _Verdict]]
_Tools: TypeAlias = Sequence[Tool | ToolSource]

_PATH_SLIPS = {
    r"\A\s|\s\Z": "starts or ends with white space: remove it",
    r"\\": "has a backslash: separate folders with /",
    r"\{[^{}]*,[^{}]*\}|\[(\w-\w)+\]": "has {a,b} or [a-z], but only * and ? are wildcards: write a rule for each",
    r"\A\$[A-Z_]+(/|\Z)|\$\{\w+\}|\A~[a-z][\w-]*/": "has a variable or ~user, which is not expanded: write the path",
    r"[*?].*/\.\.(/|\Z)": "has .. after a wildcard: write the path without it",
}
_COMMAND_SLIPS = {
    r"\A\s|\s\Z": "starts or ends with white space: remove it",
    r"""\A[^'"*]*(  |\t)""": "has more than a space between two words: leave one",
    r"\A[\w./-]+:\*\Z": "has :* after its program: write a space and *",
}

tools_may_follow = ContextVar("tools_may_follow", default=False)
"""Set while agents are made that `tercet.toml` may give MCP servers. Their rules are checked again after that."""
_logger = logging.getLogger("tercet.tools")


@frozen
class _Written:
    """One rule. `keys` lead to it: its tool's name and, if it has one, its pattern."""

    keys: tuple[str, ...]
    rule: Rule

    @property
    def name(self) -> str:
        return self.keys[0]

    @property
    def is_blanket(self) -> bool:
        return not self.rule.pattern.strip("*")


def check_rules(permissions: _Rules, tools: _Tools, key: Key, unused: _Tools = ()) -> None:
    """Raises `InvalidParams` for a rule that can guard nothing, and logs one that is idle but leaves nothing open.

    `unused` are tools that no agent has, but that a rule may name all the same.
    """
    rules = list(_in_order(permissions))
    has_sources = any(isinstance(tool, ToolSource) for tool in tools)
    for n, written in enumerate(rules):
        if unmatched := _why_unmatched(written, [*tools, *unused], key):
            if tools_may_follow.get():
                continue
            if written.rule.action != "allow" or not (is_pattern(written.name) or has_sources):
                raise InvalidParams(unmatched)
            _logger.warning("%s", unmatched)
        elif _why_unmatched(written, tools, key):
            _logger.warning("%s applies to no tool that an agent has", key(*written.keys))
        elif slip := _pattern_mistake(written, tools):
            _report(f"{key(*written.keys)} {slip}", is_open=written.rule.action != "allow")
        elif later := _overriding(written, rules[n + 1 :], tools):
            problem = f"{key(*written.keys)} is overridden by the later rule for {later.keys[-1]!r}"
            # Behind a pattern it may still catch what that does not allow, such as a command with a redirection.
            is_open = later.rule.action == "allow" and later.is_blanket
            _report(f"{problem}: the last match wins, so put general rules first", is_open=is_open)


def may_match(name: str, tool: Tool | ToolSource) -> bool:
    """What a source supplies is not known until it runs, but an MCP server's names have a known start."""
    if isinstance(tool, Tool):
        return any(matches(name, each) for each in (tool.name, tool.limited_by) if each)
    if not re.fullmatch(r"[A-Za-z0-9_*?-]+", name):
        return False
    prefix = _prefix(tool)
    start, star, _ = name.partition("*")
    fits = all(wanted in (given, "?") for wanted, given in zip(start, prefix, strict=False))
    return fits and (bool(star) or len(name) > len(prefix))


def unmatched_names(
    names: Iterable[str], own: Sequence[Tool], listed: Sequence[tuple[ToolSource, Sequence[Tool]]]
) -> Iterator[str]:
    """The names that only a source could supply, and none does. A source with no tools may not have answered yet."""
    for name in names:
        lists = [tools for source, tools in listed if may_match(name, source)]
        if lists and all(lists) and not any(may_match(name, tool) for tools in (own, *lists) for tool in tools):
            yield name


def _in_order(permissions: _Rules) -> Iterator[_Written]:
    """A function counts as `ask`: it guards something, and may let a call through."""
    for name, value in permissions.items():
        for pattern, verdict in (value if isinstance(value, Mapping) else {ANYTHING: value}).items():
            keys = (name, pattern) if isinstance(value, Mapping) else (name,)
            yield _Written(keys, Rule(pattern, "ask" if callable(verdict) else verdict))


def _report(problem: str, *, is_open: bool) -> None:
    if is_open:
        raise InvalidParams(problem)
    _logger.warning("%s", problem)


def _prefix(source: ToolSource) -> str:
    return f"{source.name}_" if source._is_server else ""


def _why_unmatched(written: _Written, tools: _Tools, key: Key) -> str | None:
    """Why no tool can fall under a rule."""
    name = written.name
    matched = [tool for tool in tools if may_match(name, tool)]
    if not matched and name.strip("*"):
        known = list({tool.name if isinstance(tool, Tool) else f"{_prefix(tool)}*": None for tool in tools})
        import difflib

        close = difflib.get_close_matches(name.lower()[:120], known, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "correct it or remove it"
        listing = ", ".join(known[:20]) or "none"
        return f"{key(name)} names {name!r:.80}, which is not one of its tools ({listing}): {remedy}"
    if matched and not written.is_blanket and not any(map(_may_have_resources, matched)):
        return f"{key(name)} has no path or command for {written.rule.pattern!r:.80} to match: give it a single action"
    return None


def _may_have_resources(tool: Tool | ToolSource) -> bool:
    return tool.resources is not None if isinstance(tool, Tool) else not tool._is_server


def _judge_commands(written: _Written, tools: _Tools) -> set[bool]:
    """For the tools that a rule's pattern applies to, whether each has commands rather than paths."""
    matched = (tool for tool in tools if isinstance(tool, Tool) and tool.resources and may_match(written.name, tool))
    return {tool.name == "shell" for tool in matched}


def _pattern_mistake(written: _Written, tools: _Tools) -> str | None:
    """Why a pattern matches neither a path nor a command as its author meant."""
    tables = [_COMMAND_SLIPS if commands else _PATH_SLIPS for commands in sorted(_judge_commands(written, tools))]
    slips = [next((table[sign] for sign in table if re.search(sign, written.rule.pattern)), None) for table in tables]
    return slips[0] if slips and all(slips) else None


def _overriding(written: _Written, later: Sequence[_Written], tools: _Tools) -> _Written | None:
    """The last rule that matches all that `written` does, whatever tools there are, if it is looser."""
    if written.rule.action == "allow":
        return None
    kinds = _judge_commands(written, tools)
    for other in reversed(later):
        if includes(other.name, written.name) and (
            other.is_blanket or (kinds and all(_includes(other.rule, written.rule, commands) for commands in kinds))
        ):
            return None if strictest(other.rule.action, written.rule.action) == other.rule.action else other
    return None


def _includes(wide: Rule, narrow: Rule, commands: bool) -> bool:
    if not commands:
        return includes_paths(wide, narrow)
    # `curl *` allows only the first part of `curl * | sh`, and no redirection.
    return not re.search(r"[;&|<>`(]", narrow.pattern) and includes(wide.pattern, narrow.pattern)
