"""Splits a shell command into the parts that permission rules judge.

Only a small grammar is understood: words, quotes, `$NAME`, redirections, here-documents that cannot expand, comments,
subshells and the operators between commands. Anything else makes the whole command one opaque resource, so a gap here
costs a question, not a permission.
"""

import functools
import itertools
import posixpath
import re
import shlex
from collections import deque
from collections.abc import Iterator, Sequence

from attrs import Factory, define

from tercet.tools.command_patterns import Words, resemblance
from tercet.workspace.policy import Action, Resource, matches, strictest

_MAX_PARTS = 200
_MAX_WRAPPER_WORDS = 12

_VARIABLE = r"\$(?:[A-Za-z_0-9?$!#@*-]|\{\w+\})"
_WORD = rf"""(?:
    [^ \t\n;&|()<>'"`$\\]++ | \\[^\n] | {_VARIABLE} | '[^']*+'
    | "(?: [^"`$\\]++ | \\[^\n] | {_VARIABLE} | \$(?=[" ]) )*+"
)++"""
_TOKEN = re.compile(
    rf"""
    (?P<blank> (?:[ \t]++(?:\\\n)*+)++ | \#[^\n]*+ )
    | (?P<document> <<-?[ \t]*+ (?: '\w++' | "\w++" | \\?\w++ ) (?=[ \t\n;&|]) )
    | (?P<quoted_document> "\$\(cat[ ]<<[ ]?'(?P<end>\w++)'\n
        (?P<body> (?:(?!(?P=end))[^\n]*+\n)*+ ) (?P=end)\n[ \t]*+\)" (?=[ \t\n;&|]|\Z) )
    | (?P<redirection> (?:[0-9]*+(?:>>|>\||>&|<&|<>|>|<)|&>>?) [ \t]*+ (?!\#) {_WORD} )
    | (?P<operator> && | \|\| | \|& | [;&|\n)] | \((?![ \t]*[()]) )
    | (?P<word> {_WORD} )
    """,
    re.VERBOSE,
)
_QUOTING = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
_is_harmless = re.compile(r"[0-9]*[<>]&[0-9-]|[0-9]*(?:>>?|<)[ \t]*/dev/null").fullmatch
_is_assignment = re.compile(r"\w+\+?=").match
_is_alias = re.compile(r"(?:--config-env=)?alias\.[^=]+=", re.IGNORECASE).match
_expands = re.compile(r"[$*?{]|\[.").search

_KEYWORDS = frozenset(
    {"if", "then", "elif", "else", "fi", "for", "while", "until", "do", "done", "case", "esac", "select", "function"}
    | {"coproc", "{", "}", "!", "[[", "]]"}
)
_INTERPRETERS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "fish", "eval", "source", ".", "trap", "alias"})
WRAPPERS = _INTERPRETERS | (
    {"sudo", "doas", "su", "env", "command", "builtin", "exec", "time", "timeout", "nohup", "nice", "ionice", "setsid"}
    | {"stdbuf", "xargs", "watch", "flock", "busybox", "find", "strace", "taskset", "chrt", "unshare", "caffeinate"}
)


@define
class _Part:
    words: list[str] = Factory(list)
    redirections: list[str] = Factory(list)


def command_resources(command: str) -> Sequence[Resource]:
    """One resource for each simple command in `command`."""
    whole = command.strip(" \t\n")
    parts = _split(command)
    if parts:
        return [_resource_of(part, whole) for part in parts]
    suspicion = functools.partial(_suspicion, whole, _guess_commands(whole))
    return [Resource(name=whole, default="ask", suspicion=suspicion, plain=False, opaque=True)]


def _split(command: str) -> list[_Part] | None:
    """`None` if the command is beyond the grammar."""
    parts = [_Part()]
    position, documents = 0, deque[tuple[_Part, str]]()
    while position < len(command):
        token = _TOKEN.match(command, position)
        if token is None or len(parts) > _MAX_PARTS:
            return None
        position, text, part = token.end(), token[0], parts[-1]
        if token.lastgroup == "operator":
            if text == "(" and part.words:
                return None
            parts.append(_Part())
            while text == "\n" and documents:
                if (position := _read_document(command, position, *documents.popleft())) < 0:
                    return None
        elif token.lastgroup == "document":
            documents.append((part, text))
        elif token.lastgroup == "quoted_document":
            if not part.words or _hides_substitution(word := shlex.quote(token["body"].rstrip("\n"))):
                return None
            part.words.append(word)
        elif token.lastgroup == "redirection" and not _is_harmless(text):
            part.redirections.append(text)
        elif token.lastgroup == "word":
            if (text in _KEYWORDS and not part.words) or _hides_substitution(text):
                return None
            part.words.append(text)
    return None if documents else [part for part in parts if part.words or part.redirections]


def _read_document(command: str, start: int, part: _Part, opening: str) -> int:
    """Adds a here-document's text as a last word. Returns where it ends, or -1 if it has no end or could expand."""
    name, tabs = opening.lstrip("<- \t"), r"\t*+" * opening.startswith("<<-")
    end = re.compile(rf"^{tabs}{_unquote(name)}(\n|\Z)", re.MULTILINE).search(command, start)
    if end is None or not part.words:
        return -1
    body = command[start : end.start()]
    part.words.append(f"<<{shlex.quote(body)}")
    return -1 if name == _unquote(name) and re.search(r"[$`\\]", body) else end.end()


def _hides_substitution(word: str) -> bool:
    """Bash runs a substitution in an array subscript even if it was quoted, as in `test -v 'a[$(x)]'`."""
    subscript = _unquote(word).partition("[")[2]
    return "$(" in subscript or "`" in subscript


def _resource_of(part: _Part, whole: str) -> Resource:
    words = [_unquote(word) for word in part.words]
    program = next((word for word in words if not _is_assignment(word)), "")
    is_wrapper = posixpath.basename(program) in WRAPPERS
    readings = (*_readings(words), *(_guess_commands(" ".join(words)) if is_wrapper else ()))
    is_computed = bool(_expands(program)) or any(map(_defines_alias, readings))
    runs_text = is_wrapper and any(posixpath.basename(word) in _INTERPRETERS - {"."} for word in words)
    return Resource(
        name=" ".join(part.words + part.redirections),
        default="ask",
        suspicion=functools.partial(_suspicion, whole, readings),
        plain=not part.redirections and not is_computed,
        opaque=is_computed or runs_text or program == ".",
        whole=whole,
    )


def _defines_alias(words: Words) -> bool:
    """`git -c alias.x=commit x` commits."""
    return posixpath.basename(words[0]) == "git" and any(map(_is_alias, words))


def _suspicion(whole: str, readings: Sequence[Words], pattern: str) -> Action:
    if any(operator in pattern for operator in ";&|") and matches(pattern, whole):
        return "deny"
    wanted = tuple(map(_unquote, re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", pattern)))
    found: Action = "allow"
    for words in readings:
        if any(matches(pattern, " ".join([name, *words[1:]])) for name in {words[0], posixpath.basename(words[0])}):
            return "deny"
        found = strictest(found, resemblance(wanted, words))
    return found


def _readings(words: list[str]) -> Iterator[Words]:
    """The commands that `words` may run: themselves, and what follows assignments, keywords and wrappers."""
    first = next((n for n, word in enumerate(words) if word not in _KEYWORDS and not _is_assignment(word)), len(words))
    starts = [first]
    if first < len(words) and posixpath.basename(words[first]) in WRAPPERS:
        later = (n for n in range(first + 1, len(words)) if words[n][:1] != "-" and not _is_assignment(words[n]))
        starts += itertools.islice(later, _MAX_WRAPPER_WORDS)
        starts += [n + 1 for n, word in enumerate(words) if word in ("-exec", "-execdir")][:_MAX_WRAPPER_WORDS]
    for start in starts:
        if start < len(words):
            yield tuple(words[start:])
            if "xargs" in map(posixpath.basename, words[:start]):
                yield (*words[start:], "$@")


def _guess_commands(text: str) -> tuple[Words, ...]:
    """Whatever looks like a command in text that could not be parsed."""
    bare = re.sub(r"""\\\n|\$(?=['"])|['"\\]""", "", text)
    pieces = list(dict.fromkeys(re.split(r"[;&|()`\n]|<<", bare)))[: 10 * _MAX_PARTS]
    return tuple({reading: None for piece in pieces for reading in _readings(piece.split())})


def _unquote(word: str) -> str:
    return _QUOTING.sub(lambda quoted: quoted[1] or quoted[2] or quoted[3] or "", word)
