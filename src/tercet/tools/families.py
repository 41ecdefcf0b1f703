"""A command's family: its program, with its subcommand if it has them, and any arguments."""

import posixpath
import re
from collections.abc import Collection

from attrs import evolve

from tercet.schema.calls import FAMILY_MARK
from tercet.tools.commands import WRAPPERS, command_resources
from tercet.workspace.policy import ANYTHING, Policy, Resource, matches

_WITH_SUBCOMMANDS = re.compile(
    r"git|gh|hg|npm|pnpm|yarn|bun|cargo|go|pip3?|uv|poetry|docker|kubectl|make|apt(-get)?|brew"
)
_RUNS_ANYTHING = re.compile(r"python[\d.]*|node|deno|ruby|perl|php|npx|uvx|ssh|rm|mv|dd|chmod|chown|curl|wget")
_is_word = re.compile(r"[\w./][\w./:@+-]*").fullmatch


def families_of(command: str) -> tuple[str, ...]:
    """A pattern for each part, or none if any part has no family that would be safe to offer."""
    found = [_family(each) if each.plain and not each.opaque else None for each in command_resources(command)]
    return () if None in found else tuple(dict.fromkeys(filter(None, found)))


def is_of_granted_family(resource: Resource, grants: Collection[str], policy: Policy) -> bool:
    """A rule that asks about certain commands still does."""
    if resource.whole is None or resource.opaque or not resource.plain:
        return False
    patterns = (each.removeprefix(FAMILY_MARK) for each in grants if each.startswith(FAMILY_MARK))
    certain = Policy(tuple([rule for rule in policy.rules if rule.pattern != ANYTHING]))
    is_granted = any(matches(pattern, resource.name) for pattern in patterns)
    return is_granted and certain.decide(evolve(resource, default="allow")) == "allow"


def _family(part: Resource) -> str | None:
    words = part.name.split()
    program, count = posixpath.basename(words[0]), 1
    if _WITH_SUBCOMMANDS.fullmatch(program):
        count = 3 if words[1:2] in (["run"], ["exec"]) else 2
    elif program.startswith("python") and words[1:2] == ["-m"]:
        count = 3
    elif program in WRAPPERS or _RUNS_ANYTHING.fullmatch(program):
        return None
    is_plain = len(words) >= count and all(word == "-m" or _is_word(word) for word in words[:count])
    return " ".join([*words[:count], "*"]) if is_plain else None
