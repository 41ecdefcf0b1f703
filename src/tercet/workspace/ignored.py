"""The rules of `.gitignore` and `.ignore` files, as they stand in one folder."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from attrs import frozen

from tercet.workspace.text import open_text

NAMES = (".git/info/exclude", ".gitignore", ".ignore")
MAX_CHARACTERS = 2**18


@frozen
class Ignored:
    """Each file's folder and patterns, outermost first."""

    layers: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def above(cls, root: str) -> "Ignored":
        """From the top of its repository. A place that is itself ignored was asked for by name, and has none."""
        way = [Path(root), *Path(root).parents]
        top = next((index for index, folder in enumerate(way) if os.path.lexists(folder / ".git")), 0)
        rules = cls()
        for index in range(top, 0, -1):
            rules = rules.inside(str(way[index]))
            if rules.covers(str(way[index - 1]), is_folder=True):
                return cls()
        return rules

    def inside(self, folder: str) -> "Ignored":
        from pathspec import GitIgnoreSpec

        lines, outer = list[str](), () if os.path.lexists(f"{folder}/.git") else self.layers
        for name in NAMES:
            with contextlib.suppress(OSError), open_text(os.path.join(folder, name)) as file:
                lines += filter(_is_pattern, file.read(MAX_CHARACTERS).splitlines())
        return Ignored((*outer, (folder.rstrip("/"), GitIgnoreSpec.from_lines(lines))) if lines else outer)

    def covers(self, path: str, *, is_folder: bool) -> bool:
        for folder, patterns in reversed(self.layers):
            if (verdict := patterns.check_file(path[len(folder) + 1 :] + "/" * is_folder).include) is not None:
                return bool(verdict)
        return False


def _is_pattern(line: str) -> bool:
    """Git passes over a line that is malformed."""
    from pathspec import GitIgnoreSpec

    if "[[:" in line:  # Python has no such classes.
        return False
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return line.count("*") <= 8  # More could backtrack for ever.
