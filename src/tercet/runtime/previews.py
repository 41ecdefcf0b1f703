"""Serves `preview_permission`."""

import difflib
import operator
import re
from contextlib import suppress
from functools import partial
from itertools import takewhile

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
from tercet.workspace.replace import replace
from tercet.workspace.workspace import WorkspaceError

READ_SECONDS = 5
MAX_COMPARED_LINES = 2000
MAX_EDIT_PAGES = 20
CONTEXT_LINES = 3
_HUNK = re.compile(r"^@@ -(\d+)(\S*) \+(\d+)(\S*) @@$", re.MULTILINE)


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
            _, text = await _present(core.locations.get(state.directory, state.workspace), name, path, MAX_EDIT_PAGES)
            # The lines around the edit must not show what `redact` removes, and redacting them could hide the edit.
            shown = text if text and core.redactor.result(text) == text else None
            preview = evolve(preview, path=path, old=old, new=new)
            compare = partial(_diff_of_edit, shown, old, new, part.arguments.get("replace_all") is True)
        case "write", {"path": str(path), "content": str(new)}:
            exists, text = await _present(core.locations.get(state.directory, state.workspace), name, path, 1)
            preview = evolve(preview, path=path, replaces=exists, old=text and core.redactor.result(text), new=new)
            compare = partial(_diff, _lines(preview.old), _lines(new))
        case _:
            return preview
    return evolve(preview, diff=await trio.to_thread.run_sync(compare, abandon_on_cancel=True))


async def _present(location: Location, agent: str, path: str, max_pages: int) -> tuple[bool, str | None]:
    """Whether there may be a file, and its text if the agent could read that unasked, in so many pages."""
    with trio.move_on_after(READ_SECONDS), suppress(TercetError):
        try:
            text = await _read(location, path, max_pages)
        except WorkspaceError as error:
            return "No such file" not in str(error), None
        bound = location.agent(agent)
        if bound and (await bound.toolbox.judge("read", {"path": path}, lambda _: ())).action == "allow":
            return True, text
    return True, None


async def _read(location: Location, path: str, max_pages: int) -> str | None:
    """A file's text without the line numbers, or `None` if the pages do not hold all of it."""
    lines: list[str] = []
    for _ in range(max_pages):
        page = await location.files.read(path, len(lines) + 1, MAX_LINES)
        if not isinstance(page, str):
            return None
        numbered = [] if page.startswith("[Empty.]") else page.partition(NESTED)[0].split("\n")
        if has_more := bool(numbered) and numbered[-1].startswith("[More follows"):
            numbered.pop()
        if not all(re.match(r"\d+\t", line) and " [line cut: " not in line for line in numbered):
            return None
        lines += [line.partition("\t")[2] + "\n" for line in numbered]
        if not has_more:
            return "".join(lines)
    return None


def _diff_of_edit(text: str | None, old: str, new: str, replace_all: bool) -> str:
    """With the file's line numbers and the lines around it or, where those are not known, with neither."""
    if text is not None:
        with suppress(WorkspaceError):
            if diff := _diff_of_middle(_lines(text), _lines(replace(text, old, new, replace_all)[0])):
                return diff
    return _HUNK.sub("@@", _diff(_lines(old), _lines(new))).removeprefix("@@\n")


def _diff_of_middle(old: list[str], new: list[str]) -> str | None:
    """Leaves out the ends that are the same, so that a long file costs little. `None` if too much is left."""
    head = _count_same(old, new)
    tail = _count_same(old[head:][::-1], new[head:][::-1])
    skipped, dropped = max(head - CONTEXT_LINES, 0), max(tail - CONTEXT_LINES, 0)
    old, new = old[skipped : len(old) - dropped], new[skipped : len(new) - dropped]
    if max(len(old), len(new)) > MAX_COMPARED_LINES:
        return None
    return _HUNK.sub(lambda at: f"@@ -{int(at[1]) + skipped}{at[2]} +{int(at[3]) + skipped}{at[4]} @@", _diff(old, new))


def _count_same(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, old, new)))


def _lines(text: str | None) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _diff(old: list[str], new: list[str]) -> str:
    if max(len(old), len(new)) > MAX_COMPARED_LINES:
        return "\n".join([*(f"-{line}" for line in old), *(f"+{line}" for line in new)])
    return "\n".join(list(difflib.unified_diff(old, new, n=CONTEXT_LINES, lineterm=""))[2:])
