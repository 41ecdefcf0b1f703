"""Finds where local paths lead, and judges those that an operation comes upon by itself. These functions block."""

import glob
import os
from collections.abc import Callable, Collection
from typing import TypeAlias

from attrs import evolve

from tercet.workspace.policy import Action, Policy, ResolvedPath, Role, is_within, path_resource, relative_to, strictest
from tercet.workspace.sandbox.bounds import Bounds
from tercet.workspace.workspace import Access, WorkspaceError

Judge: TypeAlias = Callable[[str, str], Action]
"""Takes where a file leads, and where it was found."""

DATABASE = "tercet.sqlite3"
STORE_NAMES = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm", "hot", "tenants")
MAX_SKILLS = 500


class Places:
    """A working directory, and the places that Tercet itself depends on, all without links."""

    def __init__(self, directory: str, store: str | None, configuration: Collection[str], access: Access) -> None:
        self.directory, self.home = os.path.realpath(directory), os.path.realpath(os.path.expanduser("~"))
        self.configuration = [os.path.realpath(each) for each in configuration]
        self.store = [os.path.realpath(store)] if store else []
        if self.store and relative_to(self.directory, self.store[0]):
            self.store = [os.path.join(self.store[0], name) for name in STORE_NAMES]
        self.skills = [place for folder in access.skills for place in self._skills_in(folder, access)]
        self.bounds = Bounds.of(access.sandbox, self.skills, self.directory, self.home) if access.sandbox else None

    def resolve(self, path: str) -> ResolvedPath:
        if "\0" in path:
            raise WorkspaceError("A path cannot hold a NUL character.")
        joined = self._joined(path)
        real = os.path.realpath(joined)
        # After a loop of links, `realpath` leaves the rest of the path unresolved.
        if os.path.realpath(real) != real:
            raise WorkspaceError(f"{path}: Too many levels of symbolic links")
        return self._found(real, os.path.normpath(joined), os.path.isdir(real))

    def judge(self, policy: Policy, path: str, default: Action = "allow") -> Action:
        """For one path. A link that loops leads nowhere, and gives nothing away."""
        try:
            return self._through_links(policy).decide(path_resource(self.resolve(path), default))
        except WorkspaceError:
            return default

    def judge_below(self, root: ResolvedPath, policy: Policy, *, is_approved: bool = True) -> Judge:
        """For the files in a folder that may be searched, by each name that the way to them has."""
        approved = path_resource(root, "allow")
        policy = self._through_links(policy).below(approved) if is_approved else self._through_links(policy)

        def decide(file: ResolvedPath) -> Action:
            resource = path_resource(file, "allow")
            return policy.decide(evolve(resource, default="allow", guards=()) if approved.guards else resource)

        def judge(real: str, path: str) -> Action:
            written = {path, os.path.join(root.written, relative_to(path, root.real) or "")}
            return strictest(*(decide(self._found(real, each, False)) for each in written))

        return judge

    def _joined(self, path: str) -> str:
        return os.path.join(self.directory, os.path.expanduser(path))

    def _found(self, real: str, written: str, is_directory: bool) -> ResolvedPath:
        role: Role | None = "skill" if is_within(real, self.skills) else None
        if real in self.configuration:
            role = "configuration"
        if os.path.basename(real).startswith(DATABASE) or is_within(real, self.store):
            role = "store"
        reach = self.bounds.reach(real) if self.bounds else None
        return ResolvedPath(real, written, self.directory, self.home, is_directory, role, reach)

    def _skills_in(self, folder: str, access: Access) -> list[str]:
        """A folder of skills, with those linked into it. No link is trusted where the agent itself works."""
        changeable = [
            os.path.realpath(self._joined(each)) for each in (".", *(access.sandbox.write if access.sandbox else ()))
        ]
        real = os.path.realpath(written := os.path.normpath(self._joined(folder)))
        if is_within(written, changeable) or is_within(real, changeable):
            return []
        return [real, *(os.path.realpath(os.path.dirname(each)) for each in skill_files(real))]

    def _through_links(self, policy: Policy) -> Policy:
        targets = {}
        for path in policy.guarded_paths():
            written = os.path.join(self.directory, self.home + path[1:] if path.startswith("~") else path)
            if (real := os.path.realpath(written)) != os.path.normpath(written):
                targets[path] = real
        return policy.through_links(targets)


def skill_files(folder: str) -> list[str]:
    """A folder may be one skill, or hold one in each subfolder."""
    name = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
    found = glob.glob(name, root_dir=folder) or glob.glob(f"*/{name}", root_dir=folder)
    return [os.path.join(folder, each) for each in sorted(found)[:MAX_SKILLS]]
