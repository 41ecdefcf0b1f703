"""Agent Skills: the model is told what each is for, and reads one when it needs it."""

import functools
import hashlib
import logging
import os
import re

from attrs import field, frozen

from tercet.context.source import ContextScope, ContextSource
from tercet.schema.errors import InvalidParams
from tercet.workspace.workspace import InstructionFile, UnavailableWorkspace

MAX_NAME_CHARACTERS = 64
MAX_DESCRIPTION_CHARACTERS = 1024

_front_matter = re.compile(r"\s*+---++[ \t]*+\n(.*?)\n(?:---++|\.\.\.)[ \t]*+(?:\n|\Z)", re.DOTALL).match
_is_true = re.compile(r"(?:true|yes|y|on|1)\b", re.IGNORECASE).match
_NEXT_LINES = r"(?:\n(?!#|[\w-]++[ \t]*+:).*+)*+"
"""A value goes on, indented or not, up to the next key or comment."""
_logger = logging.getLogger("tercet.location.context")


@frozen
class Skills(ContextSource):
    folder: str = field(kw_only=True)


def skills(folder: str | os.PathLike[str]) -> ContextSource:
    """Offer an agent the Agent Skills in a folder. Put the result in `Agent(context=[...])`.

    The model is told each skill's name, description and path, and may read the folder without asking.

    Args:
        folder: Has a `SKILL.md`, or subfolders that each have one. It is in the session's workspace: absolute,
            starting with `~`, or relative to the session's directory.

    Returns:
        A context source, which follows the skills as they change.

    Raises:
        InvalidParams: `folder` is not a path.
    """
    if not isinstance(folder, str | os.PathLike) or not (path := os.fspath(folder)).strip() or "\0" in path:
        raise InvalidParams(f"skills takes the path of a folder, not {folder!r:.80}")

    async def load(scope: ContextScope) -> str | None:
        if scope.workspace is None and isinstance(scope._files, UnavailableWorkspace):
            return None
        return "\n".join(filter(None, map(_entry, await scope._files.skills(path))))

    key = f"tercet/skills/{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    return Skills(key, load, baseline=_introduced, folder=path)


def _introduced(entries: str) -> str:
    return (
        "When a task fits one of these skills, first read the file at its location, and follow it. "
        f"Paths in a skill are relative to its folder.\n<available_skills>\n{entries}\n</available_skills>"
    )


@functools.lru_cache(maxsize=1024)
def _entry(file: InstructionFile) -> str | None:
    """The cache also keeps a faulty skill from being logged at every step."""
    front = found[1] if (found := _front_matter(file.text)) else ""
    if _is_true(_field(front, "disable-model-invocation")):
        return None
    if not (description := _field(front, "description")):
        _logger.warning("%s is left out: it must be text that starts with front matter, with a description", file.path)
        return None
    name = _field(front, "name") or os.path.basename(os.path.dirname(file.path))
    parts = {
        "name": name[:MAX_NAME_CHARACTERS],
        "description": description[:MAX_DESCRIPTION_CHARACTERS],
        "location": file.path,
    }
    from html import escape

    return f"<skill>{''.join(f'<{tag}>{escape(text, quote=False)}</{tag}>' for tag, text in parts.items())}</skill>"


def _field(front: str, key: str) -> str:
    """One field, on one line. People type colons and `#` in plain text, so only quotes and blocks are read as YAML."""
    import yaml  # type: ignore[import-untyped]

    found = re.search(rf"^{key}[ \t]*+:(.*+{_NEXT_LINES})", front, re.MULTILINE | re.IGNORECASE)
    value = found[1].strip() if found else ""
    if value.startswith(("'", '"', ">", "|")):
        try:
            value = yaml.load(f"value: {value.expandtabs(2)}", yaml.BaseLoader)["value"]
        except yaml.YAMLError:
            value = value.lstrip(">|+-")
    return " ".join(value.split())
