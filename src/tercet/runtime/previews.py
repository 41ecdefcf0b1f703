"""Serves `preview_permission`."""

import difflib
import operator
import re
from contextlib import suppress
from itertools import takewhile

import trio
from attrs import evolve

from tercet.actors.session.files import SessionFiles
from tercet.actors.session.machine.state import SessionState
from tercet.actors.session.machine.waiting import awaiting_approval
from tercet.actors.storage import listings, queries
from tercet.runtime.core import Core
from tercet.schema.approvals import Preview
from tercet.schema.calls import ABSENT
from tercet.schema.errors import TercetError
from tercet.schema.ids import PermissionId
from tercet.tools.builtin import builtin_tools, loss_to_redaction
from tercet.tools.families import families_of
from tercet.workspace.replace import replace
from tercet.workspace.versions import expected_of_edit, expected_of_write
from tercet.workspace.workspace import Content, WorkspaceError

READ_SECONDS = 5
MAX_SHOWN_CHARACTERS = 256 * 1024
MAX_COMPARED_LINES = 2000
CONTEXT_LINES = 3
_HUNK = re.compile(r"^@@ -(\d+)(\S*) \+(\d+)(\S*) @@$", re.MULTILINE)


async def preview_permission(core: Core, id: str) -> Preview:
    session_id = await core.store.read(listings.permission_session, PermissionId.check(id, "id"), core.store.user)
    state = await core.store.scan(queries.state, session_id)
    call, wait = awaiting_approval(state, id)
    part, preview = state.part(call.id), Preview(() if wait.once_only else wait.resources)
    agent = core.locations.agents.get(state.step_agent or state.agent)
    if agent and not any(tool.name == part.name and tool in builtin_tools for tool in agent.tools):
        return preview
    match part.name, part.arguments:
        case "shell", {"command": str(command)}:
            return evolve(preview, family=await trio.to_thread.run_sync(families_of, command, abandon_on_cancel=True))
        case "edit", {"path": str(path), "old": str(old), "new": str(new)}:
            preview = evolve(preview, path=path, old=old, new=new)
            preview = await _of_edit(core, state, call.id, preview, part.arguments.get("replace_all") is True)
        case "write", {"path": str(path), "content": str(new)}:
            preview = await _of_write(core, state, call.id, evolve(preview, path=path, new=new))
    # An earlier call of the step may yet change the file.
    return preview if state.calls[0].id == call.id else evolve(preview, problem=None)


async def _of_edit(core: Core, state: SessionState, call_id: str, preview: Preview, replace_all: bool) -> Preview:
    old, new, problem = preview.old or "", preview.new or "", None
    file, text = await _present(core, state, preview.path or "")
    if file is not None:
        expected = expected_of_edit(await SessionFiles(core.store, state, call_id).versions(file.path))
        problem = "there is no such file" if file.version == ABSENT else expected.objection(file.version)

    def compare() -> Preview:
        try:
            edited = None if text is None else replace(text, old, new, replace_all)[0]
        except WorkspaceError as error:
            return evolve(preview, diff=_bare_diff(old, new), problem=problem or str(error))
        # The lines around the edit must not show what `redact` removes, and redacting them could hide the edit.
        is_shown = text is not None and core.redactor.result(text) == text
        diff = is_shown and _diff_of_middle(_lines(text), _lines(edited))
        return evolve(preview, diff=diff or _bare_diff(old, new), problem=problem)

    return await trio.to_thread.run_sync(compare, abandon_on_cancel=True)


async def _of_write(core: Core, state: SessionState, call_id: str, preview: Preview) -> Preview:
    file, text = await _present(core, state, preview.path or "")
    problem, exists = None, file is None or file.version != ABSENT
    if file is not None:
        expected = expected_of_write(await SessionFiles(core.store, state, call_id).versions(file.path))
        problem = expected.objection(file.version)
        if exists and core.redactor.function is not None:
            problem = problem or loss_to_redaction(file.text, preview.new or "", core.redactor)
    old = None if text is None or len(text) > MAX_SHOWN_CHARACTERS else core.redactor.result(text)
    diff = await trio.to_thread.run_sync(_diff, _lines(old), _lines(preview.new), abandon_on_cancel=True)
    return evolve(preview, replaces=exists, old=old, diff=diff, problem=problem)


async def _present(core: Core, state: SessionState, path: str) -> tuple[Content | None, str | None]:
    """The file if it can be reached, and its text if the agent could read that unasked."""
    location = core.locations.get(state.directory, state.workspace)
    with trio.move_on_after(READ_SECONDS), suppress(TercetError, WorkspaceError):
        file = await location.files.content(path, with_text=True)
        bound = location.agent(state.step_agent or state.agent)
        may_read = bound and (await bound.toolbox.judge("read", {"path": path}, lambda _: ())).action == "allow"
        return file, file.text if may_read else None
    return None, None


def _bare_diff(old: str, new: str) -> str:
    """For an edit whose place in the file is not known."""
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
