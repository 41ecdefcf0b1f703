"""Where a sandbox's paths lead on this machine. File tools and commands both keep to that. These functions block."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from attrs import frozen

from tercet.workspace.guards import controls_in
from tercet.workspace.policy import Reach, is_within, relative_to
from tercet.workspace.sandbox import system
from tercet.workspace.sandbox.settings import Sandbox
from tercet.workspace.workspace import WorkspaceError


@frozen
class Bounds:
    """`writable` and `readable` have no links."""

    writable: tuple[str, ...]
    readable: tuple[str, ...]
    system: tuple[str, ...]

    @classmethod
    def of(cls, sandbox: Sandbox, skills: Sequence[str], directory: str, home: str) -> "Bounds":
        """Raises `WorkspaceError` for a link that a command could have planted, to widen the next sandbox."""

        def written(path: str) -> str:
            return os.path.normpath(os.path.join(directory, os.path.expanduser(path)))

        writable = tuple(os.path.realpath(written(path)) for path in sandbox.write)
        for path in (*sandbox.write, *sandbox.read):
            real = os.path.realpath(place := written(path))
            for folder in (directory, *writable):
                if relative_to(place, folder) not in (None, ".") and relative_to(real, folder) is None:
                    raise WorkspaceError(
                        f"the sandbox's path {path} is a link that leads out: name {real} in its place"
                    )
        git = list(_git_data(directory, writable))
        readable = (directory, *(os.path.realpath(written(path)) for path in sandbox.read), *skills, *git)
        if os.path.join(directory, ".git") in writable:
            writable += tuple(git)
        return cls(writable, readable, system.readable(os.environ.get("PATH", os.defpath), home, writable))

    def reach(self, real: str) -> Reach:
        """`.git` and its like can be changed only below a path that names them."""
        ways = (relative_to(real, folder) for folder in self.writable)
        if any(way and not controls_in(f"/{way}") for way in ways):
            return "write"
        return "read" if is_within(real, (*self.writable, *self.readable, *self.system)) else "none"


def _git_data(directory: str, writable: Sequence[str]) -> Iterator[str]:
    """A worktree's lies in its main repository. That must point back here, from a place that no command can write."""

    def target(folder: str, name: str) -> str:
        if not os.path.isfile(path := os.path.join(folder, name)):
            raise FileNotFoundError(path)
        with open(path) as file:
            return os.path.realpath(os.path.join(folder, file.read(4096).removeprefix("gitdir:").strip()))

    with contextlib.suppress(OSError, ValueError):
        own = target(directory, ".git")
        common = os.path.dirname(os.path.dirname(own))
        if is_within(own, (directory, *writable)) or os.path.basename(os.path.dirname(own)) != "worktrees":
            return
        if target(own, "gitdir") == os.path.join(directory, ".git") and target(own, "commondir") == common:
            yield common
