"""Runs an agent's commands on this machine, in its sandbox if it has one."""

from collections.abc import Callable, Mapping

from tercet.workspace import environment
from tercet.workspace.places import Places
from tercet.workspace.processes import Commands
from tercet.workspace.sandbox import mounts
from tercet.workspace.sandbox.running import Running, find_bubblewrap, sandboxes
from tercet.workspace.threads import Threads
from tercet.workspace.workspace import Access, Command, CommandResult, WorkspaceError

ATTEMPTS = 6
"""A sandbox may end, as idle or to make room, just as a command comes."""

_threads = Threads("tercet sandboxes", 8)


class LocalCommands:
    """Those of one directory. Ending it ends all that they have left running."""

    def __init__(self, directory: str) -> None:
        self._directory, self._unconfined = directory, Commands()
        self._checked: set[Access] = set()
        self._identity: dict[str, str] = {}

    async def run(
        self,
        command: Command,
        access: Access,
        variables: Mapping[str, str],
        places: Callable[[], Places],
        show: Callable[[str], None] | None,
    ) -> CommandResult:
        always = environment.UNATTENDED | {"PWD": self._directory}
        if access.sandbox is None or command.is_outside:
            variables = {**variables, **always}
            return await self._unconfined.run(command.text, self._directory, variables, command.timeout_seconds, show)
        key, named = (self, command.session, access), (*access.variables, *access.sandbox.env)
        for _ in range(ATTEMPTS):
            if (running := sandboxes.take(key)) is None:
                await _threads.run(lambda: sandboxes.add(key, lambda: self._start(access, places())))
                continue
            try:
                given = self._identity | environment.for_sandbox(variables, named) | always
                if result := await running.run(command.text, given, command.timeout_seconds, show):
                    return result
                await _threads.run(running.end)
            finally:
                sandboxes.give_back(running)
        raise WorkspaceError("The command did not run: its sandbox keeps ending.")

    async def check_sandbox(self, access: Access, places: Callable[[], Places]) -> None:
        find_bubblewrap()
        if access not in self._checked:
            await _threads.run(lambda: self._start(access, places()).end())
            self._checked.add(access)

    async def end_sandbox(self, session: str) -> None:
        await _threads.run(lambda: sandboxes.end(self, session))

    def end(self) -> None:
        self._unconfined.end_background()
        sandboxes.end(self)

    def _start(self, access: Access, places: Places) -> Running:
        if access.sandbox is None or places.bounds is None:
            raise WorkspaceError("this agent has no sandbox")
        if places.bounds.reach(f"{places.directory}/.git") == "write":
            self._identity = environment.git_identity()
        plan = mounts.plan(places, places.bounds, access.reading)
        return Running(plan, places.bounds.writable, places.directory, access.sandbox.network)
