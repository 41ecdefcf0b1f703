"""Finds the files of instructions for agents: `AGENTS.md`, or in a folder that has none, `CLAUDE.md`."""

import contextlib
import os
from pathlib import Path

from tercet.schema.errors import Unavailable
from tercet.schema.json import valid_text
from tercet.workspace.policy import ResolvedPath, relative_to
from tercet.workspace.text import open_text
from tercet.workspace.workspace import InstructionFile

NAMES = ("AGENTS.md", "CLAUDE.md")
MAX_CHARACTERS = 64 * 1024
MAX_NESTED_CHARACTERS = 8000
NESTED = "\n\n[Instructions for this folder, from "


def above(directory: str) -> tuple[InstructionFile, ...]:
    folders = reversed([Path(directory), *Path(directory).parents])
    return tuple(filter(None, (_in_folder(folder, MAX_CHARACTERS) for folder in folders)))


def nested(place: ResolvedPath) -> str:
    """Those below the working directory on the way to a path, to go after a tool's result. The nearest come whole."""
    way = Path(relative_to(place.real, place.directory) or "")
    notes, room = "", MAX_NESTED_CHARACTERS
    for folder in [way, *way.parents][:-1]:
        with contextlib.suppress(Unavailable):
            found = _in_folder(Path(place.directory, folder), room)
            real = os.path.realpath(found.path) if found else place.real
            if found and real != place.real and os.path.basename(real) in NAMES:
                notes = f"{NESTED}{relative_to(found.path, place.directory)}:]\n{found.text.strip()}{notes}"
                room = max(room - len(found.text), 0)
    return valid_text(notes)


def _in_folder(folder: Path, most: int) -> InstructionFile | None:
    for name in NAMES:
        path = folder / name
        try:
            if path.is_dir():
                continue
            with open_text(os.path.realpath(path)) as file:
                text = file.read(most + 1)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if name != NAMES[0]:
                continue
            raise Unavailable(f"cannot read {path}: {error.strerror or error}; repair or remove it") from None
        if len(text) > most:
            text = f"{text[:-1]}\n[Cut at {most:,} characters: read the file for the rest.]"
        return InstructionFile(str(path), text)
    return None
