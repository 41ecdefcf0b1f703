"""What one tool's rules say about a path or a command. A workspace applies them as it searches."""

import fnmatch
import functools
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

from attrs import frozen

from tercet.workspace.guards import controls_in, credentials_in

Action: TypeAlias = Literal["allow", "ask", "deny"]
Reach: TypeAlias = Literal["none", "read", "write"]
Role: TypeAlias = Literal["store", "configuration", "skill"]

ACTIONS: tuple[Action, ...] = ("allow", "ask", "deny")
"""From the loosest to the strictest."""

ANYTHING = "*"


@frozen
class ResolvedPath:
    """Where a path leads, whether or not anything is there.

    `real` is absolute and has no links. `written` is absolute and keeps them. `directory` and `home` are the
    workspace's own, without links. `role` says what the place is to Tercet itself, and `reach` what a sandbox
    lets an agent do there.
    """

    real: str
    written: str
    directory: str
    home: str
    is_directory: bool = False
    role: Role | None = None
    reach: Reach | None = None


@frozen(kw_only=True)
class Resource:
    """One thing that a call touches: a path, or one part of a command. `default` holds where no rule matches."""

    name: str
    default: Action
    path: ResolvedPath | None = None
    """Where it is, if it is a path."""
    suspicion: Callable[[str], Action] = lambda pattern: "allow"
    """The most that a rule can do whose pattern does not match `name`: `deny` if this amounts to what the pattern
    says, as `sudo rm x` does to `rm *`, and `ask` if it might."""
    plain: bool = True
    """If not, it does more than its first words say, so a pattern with a wildcard cannot allow it."""
    opaque: bool = False
    """It could be anything, so it cannot be told apart from what a pattern forbids."""
    whole: str | None = None
    """The command that it is a part of. A reply of `always` saves that, since a part may mean more elsewhere."""
    guards: tuple[str, ...] = ()
    """If there are any, only a pattern that spells out one of them can allow it."""
    needs_place: bool = False
    """A pattern that starts with a wildcard cannot allow it."""
    refusal: str | None = None
    """Why it is denied, whatever the rules say."""
    always_asks: bool = False
    """No rule and no earlier approval can allow it."""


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
        if resource.refusal:
            return "deny"
        least: Action = "ask" if resource.always_asks else "allow"
        return strictest(
            least, _decide(self.rules, resource, resource.default), _decide(self.limits, resource, "allow")
        )

    def denies_everything(self) -> bool:
        return any(
            rules and rules[0].pattern == ANYTHING and all(rule.action == "deny" for rule in rules)
            for rules in (self.rules, self.limits)
        )

    def below(self, directory: Resource) -> "Policy":
        """The policy for the files in a directory whose search may run: a rule that asked about it has its answer."""

        def is_answered(rule: Rule) -> bool:
            return rule.action == "ask" and (_is_named(rule, directory) or _suspicion(rule, directory) != "allow")

        return Policy(*(tuple(itertools.filterfalse(is_answered, rules)) for rules in (self.rules, self.limits)))

    def guarded_paths(self) -> set[str]:
        """The paths that rules which ask or deny spell out before any wildcard."""
        return {_read_path(rule).head for rule in (*self.rules, *self.limits) if rule.action != "allow"} - {""}

    def through_links(self, targets: Mapping[str, str]) -> "Policy":
        """Makes those rules hold where their paths lead too. `targets` has the real place of some `guarded_paths`."""

        def followed(rules: tuple[Rule, ...]) -> Iterator[Rule]:
            for rule in rules:
                yield rule
                pattern = _read_path(rule)
                if rule.action != "allow" and pattern.head in targets:
                    yield Rule(posixpath.join(targets[pattern.head], pattern.tail), rule.action)

        return Policy(tuple(followed(self.rules)), tuple(followed(self.limits)))


@frozen
class _PathPattern:
    """A rule's pattern, read as a path.

    It starts `ups` folders above `anchor`, which is `/`, `~`, `.`, or empty if it starts with a wildcard. `forms` match
    the way from there. `head` is the path before its first wildcard, and `tail` the rest.
    """

    anchor: str
    ups: int
    forms: tuple[str, ...]
    head: str
    tail: str


def strictest(*actions: Action) -> Action:
    return max(actions, key=ACTIONS.index)


def matches(pattern: str, text: str) -> bool:
    """`*` is any text and `?` any one character. A final ` *`, a leading `*/` and any `**/` may also be nothing."""
    return _matcher(pattern)(text) is not None


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def includes(wide: str, narrow: str) -> bool:
    """Whether `wide` surely matches all that `narrow` does."""
    return not ("?" in wide and "*" in narrow) and all(matches(wide, form) for form in _forms(narrow))


def includes_paths(wide: Rule, narrow: Rule) -> bool:
    """Whether `wide` surely matches every path that `narrow` does."""
    outer, inner = _read_path(wide), _read_path(narrow)
    if inner.ups != outer.ups or inner.anchor not in (outer.anchor, outer.anchor or "."):
        return False
    forms = [form if outer.anchor else form.removeprefix("/") for form in inner.forms]
    return all(any(includes(each, form) for each in outer.forms) for form in forms)


def path_resource(path: ResolvedPath, default: Action, *, changes: bool = False) -> Resource:
    """A path as rules see it: relative inside the directory, and absolute outside. A guarded one at least asks."""
    inside = relative_to(path.real, path.directory)
    name, spellings = inside or path.real, {path.real, path.written}
    guards = [guard for each in spellings for guard in credentials_in(each, is_directory=path.is_directory)]
    if path.reach or (path.role == "skill" and not changes):
        default = "allow"
    elif changes:
        guards += [guard for each in spellings for guard in controls_in(each)]
        guards += [posixpath.basename(path.real).lower()] * (path.role == "configuration")
    return Resource(
        # A folder may be called `~`, and must not pass for the home directory.
        name=f"./{name}" if name.partition("/")[0] == "~" else name,
        default=strictest(default, "ask") if guards else default,
        path=path,
        suspicion=functools.partial(_path_suspicion, path),
        guards=tuple(guards),
        needs_place=changes and inside is None and path.reach is None,
        refusal=refusal_of(path, changes=changes),
    )


def refusal_of(path: ResolvedPath, *, changes: bool) -> str | None:
    if path.role == "store":
        return "it is part of Tercet's store"
    if path.reach == "none":
        return "it is outside the sandbox. Only commands reach the sandbox's own /tmp and home"
    if changes and path.reach and (path.reach == "read" or path.role == "configuration"):
        return "the sandbox does not let it be changed"
    return None


def is_within(path: str, directories: Iterable[str]) -> bool:
    return any(relative_to(path, directory) for directory in directories)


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
        if rule.action == "allow" and not _may_allow(rule, resource):
            continue
        if rule.pattern == ANYTHING:
            return strictest(rule.action, floor, doubt)
        if rule.action == "allow":
            if (resource.plain and _is_named(rule, resource)) or rule.pattern == resource.name:
                return floor
        elif _is_named(rule, resource):
            return strictest(rule.action, floor)
        elif (suspicion := _suspicion(rule, resource)) != "allow":
            floor = strictest(suspicion, floor)
        elif resource.opaque:
            doubt = "ask"
    return strictest(default, floor)


def _may_allow(rule: Rule, resource: Resource) -> bool:
    """A broad rule was not written with credentials in mind, nor with changes outside the directory."""
    if resource.needs_place and not _read_path(rule).anchor:
        return False
    return not resource.guards or any(guard in rule.pattern.lower() for guard in resource.guards)


def _is_named(rule: Rule, resource: Resource) -> bool:
    if resource.path is None:
        return matches(rule.pattern, resource.name)
    return _covers(_read_path(rule), resource.path.real, resource.path)


def _suspicion(rule: Rule, resource: Resource) -> Action:
    return min(rule.action, resource.suspicion(rule.pattern), key=ACTIONS.index)


def _path_suspicion(path: ResolvedPath, pattern: str) -> Action:
    if path.written != path.real and _covers(_read_path(Rule(pattern, "deny")), path.written, path):
        return "deny"
    # Some file systems take `PRIVATE` for `private`.
    folded = ResolvedPath(_fold(path.real), path.written, _fold(path.directory), _fold(path.home), path.is_directory)
    return "ask" if _covers(_read_path(Rule(_fold(pattern), "deny")), folded.real, folded) else "allow"


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _covers(pattern: _PathPattern, path: str, place: ResolvedPath) -> bool:
    start = {"/": "/", "~": place.home}.get(pattern.anchor, place.directory)
    for _ in range(pattern.ups):
        start = posixpath.dirname(start)
    way = relative_to(path, start)
    if way is None and pattern.anchor:
        return False
    # Inside the directory only the way from it counts, or `*test*` would match all of `/test/project`.
    name = ("/" if pattern.anchor else "") + ("" if way == "." else way or path)
    names = (name, f"{name}/") if place.is_directory and way != "." else (name,)
    return any(matches(form, each) for form in pattern.forms for each in names)


@functools.lru_cache(maxsize=4096)
def _read_path(rule: Rule) -> _PathPattern:
    first, _, rest = rule.pattern.partition("/")
    anchor, rest = (first or "/", rest) if first in ("", "~", ".") else ("", rule.pattern)
    names = [name for name in posixpath.normpath(rest.lstrip("/")).split("/") if name != "."]
    literal = list(itertools.takewhile(lambda name: not is_pattern(name), names))
    if not anchor and not (names and names[0].startswith(("*", "?"))):
        anchor = "."
    ups = names.count("..")
    form = "/".join(["", *names[ups:]] if anchor else names)
    forms: tuple[str, ...] = (form, f"{form}/*")
    if rule.action == "allow" and names and is_pattern(names[-1]):
        # Or `*.md` would allow anything at all in a folder called `a.md`.
        forms = (f"{form}/" if rule.pattern.endswith("/") else form,)
    head = posixpath.join(anchor, *literal) if literal else ""
    return _PathPattern(anchor, ups, forms, head, "/".join(names[len(literal) :]))


def _forms(pattern: str) -> set[str]:
    return {pattern, pattern.removesuffix(" *"), pattern.replace("**/", ""), pattern.removeprefix("*/")}


@functools.lru_cache(maxsize=4096)
def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    # What `fnmatch` makes does not backtrack, however many stars there are.
    return re.compile("|".join(fnmatch.translate(form.replace("[", "[[]")) for form in _forms(pattern))).match
