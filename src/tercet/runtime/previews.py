"""Serves `preview_permission`."""

import difflib
import re
from contextlib import suppress

import trio
from attrs import evolve

from tercet.actors.session.machine.waiting import awaiting_approval
from tercet.actors.storage import listings, queries
from tercet.agents.location import Location
from tercet.runtime.core import Core
from tercet.schema.errors import TercetError
from tercet.schema.ids import PermissionId
from tercet.schema.values import Preview
from tercet.tools.builtin import builtin_tools
from tercet.tools.families import families_of
from tercet.workspace.instructions import NESTED
from tercet.workspace.pages import MAX_LINES
from tercet.workspace.workspace import WorkspaceError

READ_SECONDS = 5
MAX_COMPARED_LINES = 2000


async def preview_permission(core: Core, id: str) -> Preview:
    session_id = await core.store.read(listings.permission_session, PermissionId.check(id, "id"), core.store.user)
    state = await core.store.scan(queries.state, session_id)
    call, wait = awaiting_approval(state, id)
    part, preview = state.part(call.id), Preview(() if wait.once_only else wait.resources)
    agent = core.locations.agents.get(name := state.step_agent or state.agent)
    if agent and not any(tool.name == part.name and tool in builtin_tools for tool in agent.tools):
        return preview
    match part.name, part.arguments:
        case "shell", {"command": str(command)}:
            return evolve(preview, family=families_of(command))
        case "edit", {"path": str(path), "old": str(old), "new": str(new)}:
            preview = evolve(preview, path=path, old=old, new=new)
        case "write", {"path": str(path), "content": str(new)}:
            exists, text = await _present(core.locations.get(state.directory, state.workspace), name, path)
            preview = evolve(preview, path=path, replaces=exists, old=text and core.redactor.result(text), new=new)
        case _:
            return preview
    return evolve(preview, diff=await trio.to_thread.run_sync(_diff, preview, abandon_on_cancel=True))


async def _present(location: Location, agent: str, path: str) -> tuple[bool, str | None]:
    """Whether there may be a file, and its text if the agent could read that unasked and at once."""
    with trio.move_on_after(READ_SECONDS), suppress(TercetError):
        try:
            page = await location.files.read(path, 1, MAX_LINES)
        except WorkspaceError as error:
            return "No such file" not in str(error), None
        bound = location.agent(agent)
        if (
            bound
            and isinstance(page, str)
            and (await bound.toolbox.judge("read", {"path": path}, lambda _: ())).action == "allow"
        ):
            lines = [] if page.startswith("[Empty.]") else page.partition(NESTED)[0].split("\n")
            if all(re.match(r"\d+\t", line) and " [line cut: " not in line for line in lines):
                return True, "".join(line.partition("\t")[2] + "\n" for line in lines)
    return True, None


def _diff(preview: Preview) -> str:
    old, new = (
        (text or "").replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
        for text in (preview.old, preview.new)
    )
    if max(len(old), len(new)) > MAX_COMPARED_LINES:
        return "\n".join([*(f"-{line}" for line in old), *(f"+{line}" for line in new)])
    return "\n".join(list(difflib.unified_diff(old, new, lineterm=""))[2:])
