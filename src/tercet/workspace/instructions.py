"""Finds the files of instructions for agents: `AGENTS.md`, or in a folder that has none, `CLAUDE.md`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tercet.schema.errors import Unavailable
from tercet.workspace.guards import credentials_in
from tercet.workspace.places import Places, skill_files
from tercet.workspace.policy import Policy, relative_to
from tercet.workspace.text import open_text
from tercet.workspace.workspace import InstructionFile

NAMES = ("AGENTS.md", "CLAUDE.md")
MAX_CHARACTERS = 64 * 1024
MAX_FRONT_MATTER_CHARACTERS = 8000
NOT_SHOWN = "[Not shown, since reading it needs approval. To see it, use read.]"


def above(places: Places, policy: Policy) -> tuple[InstructionFile, ...]:
    """From the file system's root down to the working directory."""
    folders = reversed([Path(places.directory), *Path(places.directory).parents])
    return tuple(filter(None, (_in_folder(places, policy, folder, MAX_CHARACTERS) for folder in folders)))


def nested(places: Places, policy: Policy, path: str) -> tuple[InstructionFile, ...]:
    """Below the working directory on the way to a path, outermost first. If they are many, the nearest come whole."""

    def nearest_first(real: str) -> Iterator[InstructionFile]:
        way, room = Path(relative_to(real, places.directory) or ""), MAX_CHARACTERS
        for folder in [way, *way.parents][:-1]:
            with contextlib.suppress(Unavailable):
                found = _in_folder(places, policy, places.directory / folder, room)
                if found and os.path.realpath(found.path) != real:
                    yield InstructionFile(os.path.relpath(found.path, places.directory), found.text)
                    room = max(room - len(found.text), 0)

    return tuple(nearest_first(places.resolve(path).real))[::-1]


def skills(places: Places, policy: Policy, folder: str) -> tuple[InstructionFile, ...]:
    """The start of each `SKILL.md` that may be read unasked. One that cannot be read has no text."""
    found = []
    if not (root := places.resolve(folder)).is_directory:
        raise Unavailable(f"there is no folder of skills at {root.written}: create it, or correct the path")
    for path in skill_files(root.real):
        is_inside = relative_to(real := os.path.realpath(path), places.directory)
        if places.judge(policy, path, "allow" if is_inside else "ask") == "allow":
            try:
                with open_text(real) as file:
                    found.append(InstructionFile(real, file.read(MAX_FRONT_MATTER_CHARACTERS)))
            except OSError:
                found.append(InstructionFile(real, ""))
    return tuple(found)


def _in_folder(places: Places, policy: Policy, folder: Path, most: int) -> InstructionFile | None:
    for name in NAMES:
        path = str(folder / name)
        try:
            if (text := _text_of(places, policy, path, most)) is not None:
                return InstructionFile(path, text)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            if name == NAMES[0]:
                raise Unavailable(f"cannot read {path}: {error.strerror or error}; repair or remove it") from None
    return None


def _text_of(places: Places, policy: Policy, path: str, most: int) -> str | None:
    """A link is trusted only as far as its own folder, or the working directory."""
    trusted = (0, os.geteuid(), os.stat(places.directory).st_uid)
    if os.lstat(path).st_uid not in trusted or os.path.isdir(path):
        return None
    real = os.path.realpath(path)
    is_near = any(relative_to(real, each) for each in (os.path.dirname(path), places.directory))
    action = places.judge(policy, path, "allow" if is_near else "ask")
    if action != "allow":
        # Nobody should be led to approve what looks like instructions, and is a key.
        return None if action == "deny" or credentials_in(real, is_directory=False) else NOT_SHOWN
    if os.stat(real).st_uid not in trusted:
        return None
    with open_text(real) as file:
        text = file.read(most + 1)
    return f"{text[:-1]}\n[Cut at {most:,} characters: read the file for the rest.]" if len(text) > most else text
