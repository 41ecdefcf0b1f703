"""Finds where local paths lead, and judges those that an operation comes upon by itself. These functions block."""

import os
from collections.abc import Callable, Collection
from typing import Literal, TypeAlias

from attrs import evolve

from tercet.workspace.policy import Action, Policy, ResolvedPath, path_resource, relative_to, strictest
from tercet.workspace.workspace import WorkspaceError

Judge: TypeAlias = Callable[[str, str], Action]
"""Takes where a file leads, and where it was found."""

DATABASE = "tercet.sqlite3"
STORE_NAMES = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm", "hot", "tenants")


class Places:
    """A working directory, and the places that Tercet itself depends on, all without links."""

    def __init__(self, directory: str, store: str | None, configuration: Collection[str]) -> None:
        self.directory, self.home = os.path.realpath(directory), os.path.realpath(os.path.expanduser("~"))
        self.configuration = [os.path.realpath(each) for each in configuration]
        self.store = [os.path.realpath(store)] if store else []
        if self.store and relative_to(self.directory, self.store[0]):
            self.store = [os.path.join(self.store[0], name) for name in STORE_NAMES]

    def resolve(self, path: str) -> ResolvedPath:
        if "\0" in path:
            raise WorkspaceError("A path cannot hold a NUL character.")
        joined = os.path.join(self.directory, os.path.expanduser(path))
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

    def judge_below(self, root: ResolvedPath, policy: Policy) -> Judge:
        """For the files in a folder that may be searched, by each name that the way to them has."""
        approved = path_resource(root, "allow")
        policy = self._through_links(policy).below(approved)

        def decide(file: ResolvedPath) -> Action:
            resource = path_resource(file, "allow")
            return policy.decide(evolve(resource, default="allow", guards=()) if approved.guards else resource)

        def judge(real: str, path: str) -> Action:
            written = {path, os.path.join(root.written, relative_to(path, root.real) or "")}
            return strictest(*(decide(self._found(real, each, False)) for each in written))

        return judge

    def _found(self, real: str, written: str, is_directory: bool) -> ResolvedPath:
        role: Literal["store", "configuration"] | None = "configuration" if real in self.configuration else None
        if os.path.basename(real).startswith(DATABASE) or any(relative_to(real, each) for each in self.store):
            role = "store"
        return ResolvedPath(real, written, self.directory, self.home, is_directory, role)

    def _through_links(self, policy: Policy) -> Policy:
        targets = {}
        for path in policy.guarded_paths():
            written = os.path.join(self.directory, self.home + path[1:] if path.startswith("~") else path)
            if (real := os.path.realpath(written)) != os.path.normpath(written):
                targets[path] = real
        return policy.through_links(targets)
