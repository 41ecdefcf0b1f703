"""What one tool's rules say about a path or a command. A workspace applies them as it searches."""

import fnmatch
import functools
import posixpath
import re
from collections.abc import Callable
from typing import Literal, TypeAlias

from attrs import frozen

Action: TypeAlias = Literal["allow", "ask", "deny"]

ACTIONS: tuple[Action, ...] = ("allow", "ask", "deny")
"""From the loosest to the strictest."""

ANYTHING = "*"


@frozen
class ResolvedPath:
    """Where a path leads, whether or not anything is there.

    `real` is absolute and has no links. `written` is absolute and keeps them. `directory` and `home` are the
    workspace's own, without links.
    """

    real: str
    written: str
    directory: str
    home: str
    is_directory: bool = False


@frozen(kw_only=True)
class Resource:
    """One thing that a call touches: a path, or one part of a command. `default` holds where no rule matches."""

    name: str
    default: Action
    spellings: tuple[str, ...] = ()
    """Other names for exactly this, such as a path's absolute form."""
    suspects: tuple[str, ...] = ()
    """What it may amount to, such as `rm x` for `sudo rm x`. These match only rules that ask or deny."""
    plain: bool = True
    """If not, it does more than its first words say, so a pattern with a wildcard cannot allow it."""
    opaque: bool = False
    """It could be anything, so it cannot be told apart from what a pattern forbids."""
    whole: str | None = None
    """The command that it is a part of. A reply of `always` saves that, since a part may mean more elsewhere."""


@frozen
class Rule:
    """What to do with the resources that match `pattern`."""

    pattern: str
    action: Action


@frozen
class Policy:
    """One tool's rules, in order. `limits` are another tool's rules, which can only make it stricter."""

    rules: tuple[Rule, ...] = ()
    limits: tuple[Rule, ...] = ()

    def decide(self, resource: Resource) -> Action:
        return strictest(_decide(self.rules, resource, resource.default), _decide(self.limits, resource, "allow"))

    def denies_everything(self) -> bool:
        return any(
            rules and rules[0].pattern == ANYTHING and all(rule.action == "deny" for rule in rules)
            for rules in (self.rules, self.limits)
        )

    def below(self, directory: Resource) -> "Policy":
        """The policy for the files in a directory whose search may run: a rule that asked about it has its answer."""

        def unanswered(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
            return tuple(rule for rule in rules if rule.action != "ask" or not _is_named(rule, directory))

        return Policy(unanswered(self.rules), unanswered(self.limits))


def strictest(*actions: Action) -> Action:
    return max(actions, key=ACTIONS.index)


def matches(pattern: str, text: str) -> bool:
    """`*` is any text and `?` any one character. A final ` *`, a leading `*/` and any `**/` may also be nothing."""
    return _matcher(pattern)(text) is not None


def path_resource(path: ResolvedPath, default: Action) -> Resource:
    """A path as rules see it: relative inside the directory, and absolute outside. A `.env` file at least asks."""
    name, *spellings = _path_names(path.real, path)
    if not path.is_directory and (_is_env_file(path.real) or _is_env_file(path.written)):
        default = strictest(default, "ask")
    suspects = _path_names(path.written, path) if path.written != path.real else ()
    return Resource(name=name, default=default, spellings=tuple(spellings), suspects=suspects)


def relative_to(path: str, directory: str) -> str | None:
    """`path` from `directory`, or `None` if it lies outside. Both are absolute and normalised."""
    if path == directory:
        return "."
    prefix = directory.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None


def _decide(rules: tuple[Rule, ...], resource: Resource, default: Action) -> Action:
    """The last matching rule's action, made stricter by each later rule that the resource may fall under."""
    floor: Action = "allow"
    doubt: Action = "allow"
    for rule in reversed(rules):
        if rule.pattern == ANYTHING:
            return strictest(rule.action, floor, doubt)
        if rule.action == "allow":
            if (resource.plain and _is_named(rule, resource)) or rule.pattern == resource.name:
                return floor
        elif _is_named(rule, resource):
            return strictest(rule.action, floor)
        elif _is_suspected(rule, resource):
            floor = strictest(rule.action, floor)
        elif resource.opaque:
            doubt = "ask"
    return strictest(default, floor)


def _is_named(rule: Rule, resource: Resource) -> bool:
    if resource.name == "." and rule.pattern.startswith(".*"):
        return False  # That pattern is for hidden files, not for the directory itself.
    return matches(rule.pattern, resource.name) or _matches_alike(rule.pattern, resource.spellings, resource)


def _is_suspected(rule: Rule, resource: Resource) -> bool:
    spans_parts = any(operator in rule.pattern for operator in ";&|")
    if spans_parts and resource.whole is not None and matches(rule.pattern, resource.whole):
        return True
    return _matches_alike(rule.pattern, resource.suspects, resource)


def _matches_alike(pattern: str, names: tuple[str, ...], resource: Resource) -> bool:
    """A path's anchored forms match only patterns with that anchor, or `*test*` would match all of `/test/project`."""
    anchors = (_anchor(pattern), _anchor(resource.name))
    return any(matches(pattern, name) for name in names if _anchor(name) in (*anchors, ""))


def _anchor(text: str) -> str:
    return next((anchor for anchor in ("/", "./", "~/") if text.startswith(anchor)), "")


def _path_names(path: str, place: ResolvedPath) -> tuple[str, ...]:
    names = [path]
    if (inside := relative_to(path, place.directory)) is not None:
        # A folder may be called `~`, and must not pass for the home directory.
        names = [f"./{inside}" if _anchor(f"{inside}/") == "~/" else inside, f"./{inside}", path]
    if (at_home := relative_to(path, place.home)) is not None:
        names.append(f"~/{at_home}")
    if place.is_directory:
        names += [f"{name}/" for name in names if name != "."]
    return tuple(names)


def _is_env_file(path: str) -> bool:
    name = posixpath.basename(path).lower()
    if name.endswith((".example", ".sample", ".template")):
        return False
    return name.endswith(".env") or name.startswith((".env.", ".env-", ".env_", ".envrc"))


@functools.lru_cache(maxsize=4096)
def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    forms = {pattern, pattern.removesuffix(" *"), pattern.replace("**/", ""), pattern.removeprefix("*/")}
    # What `fnmatch` makes does not backtrack, however many stars there are.
    return re.compile("|".join(fnmatch.translate(form.replace("[", "[[]")) for form in forms)).match
