"""An agent's permissions: how they are read, and the policy that they give each tool."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeAlias

from tercet.schema.errors import InvalidParams
from tercet.schema.json import check_text
from tercet.workspace.policy import ACTIONS, ANYTHING, Action, Policy, Rule, matches

Permissions: TypeAlias = Mapping[str, Action | Mapping[str, Action]]


def policy_for(permissions: Permissions, tool: str, limited_by: str | None = None) -> Policy:
    """The policy for `tool`. The rules of `limited_by` bind it too, unless they are blanket ones and it has its own."""
    rules = _rules_for(permissions, tool)
    limits = _rules_for(permissions, limited_by) if limited_by else ()
    if rules and all(rule.pattern == ANYTHING for rule in limits):
        return Policy(rules)
    return Policy(rules, limits)


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def _rules_for(permissions: Permissions, tool: str) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for name, value in permissions.items():
        if not matches(name, tool):
            continue
        for pattern, action in ({ANYTHING: value} if isinstance(value, str) else value).items():
            if pattern.strip("*"):
                rules.append(Rule(pattern, action))
            else:
                rules = [Rule(ANYTHING, action)]
    return tuple(rules)


def read_permissions(given: Permissions | Mapping[str, str | Mapping[str, str]]) -> Permissions:
    if not isinstance(given, Mapping):
        raise InvalidParams(f"an agent's permissions must map tool names to rules, not {given!r:.80}")
    permissions: dict[str, Action | Mapping[str, Action]] = {}
    for name, rule in given.items():
        where = f"permissions[{_to_pattern(name, 'permissions')!r}]"
        if isinstance(rule, Mapping):
            permissions[name] = MappingProxyType(
                {_to_pattern(key, where): _to_action(action, f"{where}[{key!r}]") for key, action in rule.items()}
            )
        else:
            permissions[name] = _to_action(rule, where)
    return MappingProxyType(permissions)


def _to_pattern(given: object, where: str) -> str:
    pattern = check_text(given, f"a key of {where}", 4096)
    if not pattern.strip():
        raise InvalidParams(f"a key of {where} is blank: use '*' to match everything")
    return pattern


def _to_action(given: object, where: str) -> Action:
    for action in ACTIONS:
        if given == action:
            return action
    raise InvalidParams(f"{where} must be 'allow', 'ask' or 'deny', not {given!r:.80}")
