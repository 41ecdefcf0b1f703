"""Whether a command does what a pattern forbids, wherever its options stand.

A pattern's options may come in any order. Its other words must come in order, with only options and their values
between them. Few programs' options are known, so any other option is read both with and without a value.
"""

import fnmatch
import posixpath
import re
from collections.abc import Callable
from typing import TypeAlias

from tercet.workspace.policy import ANYTHING, Action, is_pattern, matches, strictest

Words: TypeAlias = tuple[str, ...]

_MAX_ARGUMENTS = 1000
_MAX_GLOB_CHARACTERS = 100

_TAKE_A_VALUE = {
    "git": {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--super-prefix", "--config-env", "--attr-source"}
    | {"--shallow-file"},
    "docker": {"-c", "-H", "-l", "--config", "--context", "--host", "--log-level"}
    | {"--tlscacert", "--tlscert", "--tlskey"},
    "python": {"-W", "-X", "--check-hash-based-pycs"},
    "python3": {"-W", "-X", "--check-hash-based-pycs"},
}
"""All such options that these programs take before a subcommand or a script."""
_OWN_OPTIONS_FIRST = {*_TAKE_A_VALUE, "node", "ruby", "perl", "sh", "bash", "zsh"}
"""Later options are the subcommand's or the script's."""
_NEVER_COMBINED = {"find", "go", "java", "terraform", "openssl", "ffmpeg", "gcc", "clang"}
_SYNONYMS = {"rm": {"--force": "-f", "--recursive": "-r", "-R": "-r"}, "git": {"--force": "-f"}}

_is_option = re.compile(r"-.|\+[A-Za-z0-9]").match
_is_combined = re.compile(r"-[A-Za-z0-9]{2,}").fullmatch
_is_switch = re.compile(r"--(?:no-.+|verbose|quiet|silent|debug|force|yes|dry-run)").fullmatch
_is_setting = re.compile(r"true|false|[0-9]+").fullmatch


def resemblance(pattern: Words, command: Words) -> Action:
    """`deny` if `command` fits `pattern`, `ask` if it might once the shell has expanded it, and otherwise `allow`."""
    program, arguments = posixpath.basename(command[0]), command[1:]
    if len(pattern) < 2 or not _is_program(pattern[0], command[0]):
        return "allow"
    wanted = pattern[1:]
    if len(arguments) > _MAX_ARGUMENTS:
        return strictest("ask", resemblance(pattern, command[: _MAX_ARGUMENTS + 1]))
    if not _has_options(program, wanted, arguments):
        return "allow"
    if _has_operands(program, wanted, arguments, matches):
        return "deny"
    return "ask" if _has_operands(program, wanted, arguments, _may_become) else "allow"


def _is_program(pattern: str, program: str) -> bool:
    if pattern.startswith("/") and not is_pattern(pattern):
        pattern = posixpath.basename(pattern)
    return not pattern.startswith("*") and any(
        matches(pattern, name) for name in (program, posixpath.basename(program))
    )


def _has_options(program: str, wanted: Words, arguments: Words) -> bool:
    own = rest = arguments[: arguments.index("--") + 1] if "--" in arguments else arguments
    if program in _OWN_OPTIONS_FIRST:
        starts = _past_options(program, arguments, {0})
        own, rest = arguments[: max(starts)], rest[min(n for n in starts if not _is_option_at(arguments, n)) :]
    first_operand = next((n for n, word in enumerate(wanted) if not _is_option(word)), len(wanted))
    return all(
        _has_option(program, word, own if n < first_operand else rest)
        for n, word in enumerate(wanted)
        if _is_option(word)
    )


def _has_option(program: str, option: str, arguments: Words) -> bool:
    given = {word for word in arguments if _is_option(word)}
    if any(matches(option, each) for word in given for each in (word, word.partition("=")[0])):
        return True
    name, _, value = option.partition("=")
    if value and _has_setting(name, value, arguments):
        return True
    return _flags(program, option.rstrip("*")) <= {flag for word in given for flag in _flags(program, word)}


def _flags(program: str, option: str) -> set[str]:
    """`-rf` is `-r` and `-f`."""
    is_combined = _is_combined(option) and program not in _NEVER_COMBINED
    flags = [f"-{letter}" for letter in option[1:]] if is_combined else [option]
    return {_SYNONYMS.get(program, {}).get(flag, flag) for flag in flags}


def _has_setting(option: str, value: str, arguments: Words) -> bool:
    return any(
        (word == option and matches(value, following)) or matches(f"{option}={value}", word)
        for word, following in zip(arguments, (*arguments[1:], ""), strict=False)
    )


def _has_operands(program: str, wanted: Words, arguments: Words, fits: Callable[[str, str], bool]) -> bool:
    places = {0}
    for previous, word in zip(("", *wanted), wanted, strict=False):
        if word != ANYTHING and not _is_option(word):
            kept = places if _is_option(previous) and _has_setting(previous, word, arguments) else set()
            reached = _past_options(program, arguments, places) - {len(arguments)}
            places = kept | {n + 1 for n in reached if fits(word, arguments[n])}
        if not places:
            return False
        if word.endswith("*"):
            places = set(range(min(places), len(arguments) + 1))
    # Without a final wildcard, only the pattern's own options may follow.
    options = {flag for word in wanted for flag in _flags(program, word)}
    return all(_flags(program, word) <= options for word in arguments[max(places) :])


def _may_become(pattern: str, word: str) -> bool:
    is_computed = "$" in word or ("{" in word and ("," in word or ".." in word))
    is_glob = len(word) <= _MAX_GLOB_CHARACTERS and (is_pattern(word) or "[" in word)
    return is_computed or matches(pattern, word) or (is_glob and fnmatch.fnmatchcase(pattern, word))


def _past_options(program: str, arguments: Words, places: set[int]) -> set[int]:
    """`places`, and each place that only options and their values separate from one of them."""
    reached, leading = set(places), places & {0}
    for n in range(min(places), len(arguments)):
        if n in reached and _is_option(arguments[n]):
            known = _TAKE_A_VALUE.get(program) if n in leading else None
            ends = {min(n + width, len(arguments)) for width in _widths(arguments[n : n + 2], known)}
            reached |= ends
            leading |= ends if n in leading else set()
    return reached


def _widths(words: Words, take_a_value: set[str] | None) -> tuple[int, ...]:
    """How many of `words` the option that is their first may use."""
    option = words[0]
    is_long = option.startswith("--")
    if option == "--" or option.startswith("+") or (is_long and "=" in option):
        return (1,)
    if take_a_value is not None and (is_long or len(option) == 2):
        return (2,) if option in take_a_value else (1,)
    return (1,) if _is_switch(option) and not _is_setting(words[-1]) else (1, 2)


def _is_option_at(arguments: Words, place: int) -> bool:
    return place < len(arguments) and bool(_is_option(arguments[place]))
