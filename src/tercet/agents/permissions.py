"""An agent's permissions: how they are read, and the policy that they give each tool."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias, cast

from tercet.agents.rule_checks import Key, unmatched_names
from tercet.schema.errors import InvalidParams
from tercet.schema.json import JsonObject, check_text
from tercet.tools.tool import Tool, ToolContext, ToolSource
from tercet.workspace.policy import ACTIONS, ANYTHING, Action, Policy, Resource, Rule, matches
from tercet.workspace.workspace import Workspace, WorkspaceError

RuleFunction: TypeAlias = Callable[[JsonObject, ToolContext], Action | Awaitable[Action]]
Verdict: TypeAlias = Action | RuleFunction
Permissions: TypeAlias = Mapping[str, Verdict | Mapping[str, Verdict]]


class Rules(Permissions):
    """Permissions that have been read, and cannot change.

    `is_merged` ones come from several sets, each checked where it was written. One may override another on purpose.
    """

    def __init__(self, rules: Permissions, *, is_merged: bool = False) -> None:
        self._rules = {
            name: MappingProxyType(dict(rule)) if isinstance(rule, Mapping) else rule for name, rule in rules.items()
        }
        self.is_merged = is_merged
        self._reported: set[str] = set()

    def __getitem__(self, name: str) -> Verdict | Mapping[str, Verdict]:
        return self._rules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return repr(self._rules)

    def newly_unmatched(self, own: Sequence[Tool], listed: Sequence[tuple[ToolSource, Sequence[Tool]]]) -> list[str]:
        """The names that were left for sources to supply, and that their lists lack. Each is given only once."""
        names = [name for name in unmatched_names(self, own, listed) if name not in self._reported]
        self._reported.update(names)
        return names


def policy_for(permissions: Permissions, tool: str, limited_by: str | None = None, answer: Action = "ask") -> Policy:
    """The policy for `tool`. The rules of `limited_by` bind it too, unless they are blanket ones and it has its own.

    `answer` stands for what the tool's function says of a call. That of `limited_by` cannot be asked.
    """
    rules = _rules_for(permissions, tool, answer)
    limits = _rules_for(permissions, limited_by, "ask") if limited_by else ()
    if rules and all(rule.pattern == ANYTHING for rule in limits):
        return Policy(rules)
    return Policy(rules, limits)


async def following_links(policy: Policy, resources: Sequence[Resource], workspace: Workspace) -> Policy:
    """The policy to judge `resources` by. A rule that asks about a link, or denies it, holds where the link leads."""
    if not any(resource.path for resource in resources):
        return policy
    targets = {}
    for path in policy.guarded_paths():
        # A link that loops leads nowhere.
        with contextlib.suppress(WorkspaceError):
            found = await workspace.resolve(path)
            if found.real != found.written:
                targets[path] = found.real
    return policy.through_links(targets)


def blanket_for(permissions: Permissions, tool: str) -> Verdict | None:
    """The last rule that covers every call of a tool."""
    return next(
        (verdict for pattern, verdict in reversed(_written_for(permissions, tool)) if not pattern.strip("*")), None
    )


def _written_for(permissions: Permissions, tool: str) -> list[tuple[str, Verdict]]:
    given = (value for name, value in permissions.items() if matches(name, tool))
    return [rule for value in given for rule in (value if isinstance(value, Mapping) else {ANYTHING: value}).items()]


def _rules_for(permissions: Permissions, tool: str, answer: Action) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for pattern, verdict in _written_for(permissions, tool):
        action = answer if callable(verdict) else verdict
        if pattern.strip("*"):
            rules.append(Rule(pattern, action))
        else:
            rules = [Rule(ANYTHING, action)]
    return tuple(rules)


def key_in_code(*names: str) -> str:
    return "permissions" + "".join(f"[{name!r}]" for name in names)


def read_permissions(
    given: Permissions | Mapping[str, str | Callable[..., Any] | Mapping[str, str | Callable[..., Any]]],
) -> Rules:
    return given if isinstance(given, Rules) else read_rules(given, key_in_code)


def read_rules(given: object, key: Key) -> Rules:
    if not isinstance(given, Mapping):
        raise InvalidParams(f"an agent's permissions must map tool names to rules, not {given!r:.80}")
    rules: dict[str, Verdict | Mapping[str, Verdict]] = {}
    for name, rule in given.items():
        where = key(_to_pattern(name, key()))
        if isinstance(rule, Mapping):
            rules[name] = {_to_pattern(each, where): _to_action(rule[each], key(name, each)) for each in rule}
            if patterned := [each for each in rule if callable(rule[each]) and each.strip("*")]:
                raise InvalidParams(
                    f"{key(name, patterned[0])} is a function, which judges every call: put it under '*'"
                )
        else:
            rules[name] = _to_action(rule, where)
    return Rules(rules)


def _to_pattern(given: object, where: str) -> str:
    pattern = check_text(given, f"a key of {where}", 4096)
    if "\0" in pattern:
        raise InvalidParams(f"a key of {where} holds a NUL character, which nothing matches: remove it")
    if not pattern.strip():
        raise InvalidParams(f"a key of {where} is blank: use '*' to match everything")
    return pattern


def _to_action(given: object, where: str) -> Verdict:
    if callable(given):
        try:
            inspect.signature(given).bind({}, None)
        except (TypeError, ValueError):
            raise InvalidParams(f"{where} is a function, so it must take (arguments, context)") from None
        return cast(RuleFunction, given)
    for action in ACTIONS:
        if given == action:
            return action
    raise InvalidParams(f"{where} must be 'allow', 'ask' or 'deny', not {given!r:.80}")
