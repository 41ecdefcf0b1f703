"""The embedded runtime, and the two ways to run one."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Unpack

import trio

from tercet.actors.session.machine import commands
from tercet.actors.storage import queries
from tercet.agents.agent import Agent
from tercet.runtime.core import Core, resolve_directory
from tercet.runtime.handle import MAX_TITLE_BYTES, LocalSession, choose_model
from tercet.runtime.settings import Options, Settings, make_settings
from tercet.schema import events
from tercet.schema.api import SessionHandle
from tercet.schema.arguments import MAX_PAGE, check_choice, check_integer, check_name
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.ids import PermissionId, SessionId
from tercet.schema.json import check_text
from tercet.schema.keyed_state import KeyedState
from tercet.schema.values import ActorStatistics, PermissionReply, PermissionRequest, SessionPage, Status
from tercet.user_code import ENDINGS, holds
from tercet.workspace.wire import check_workspace_name

MAX_MESSAGE_BYTES = 16_384


class Runtime:
    """Sessions in this process. It implements `Sessions`, which documents those methods."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._store = core.services.store

    @property
    def state(self) -> KeyedState:
        """Durable JSON values by namespace and key."""
        return self._core.services.state

    async def create_session(
        self,
        id: str | None = None,
        *,
        title: str | None = None,
        agent: str | None = None,
        model: str | None = None,
        directory: str | None = None,
        workspace: str | None = None,
    ) -> SessionHandle:
        core = self._core
        id = SessionId.create() if id is None else SessionId.check(id, "id")
        if title is not None:
            check_text(title, "title", MAX_TITLE_BYTES)
        try:
            name, place = choose_model(core, agent, model), self._place(directory, workspace)
        except InvalidParams:
            if await self._exists_as(id, agent, model, directory, workspace):
                return LocalSession(core, id)
            raise
        data = events.Created(core.locations.agent(agent).name, name, place, model is not None, title, workspace)
        await self._store.write(commands.Create(id, data))
        return LocalSession(core, id)

    def session(self, id: str) -> SessionHandle:
        return LocalSession(self._core, id)

    async def list_sessions(
        self, *, cursor: str | None = None, limit: int = 100, status: Status | None = None
    ) -> SessionPage:
        check_integer(limit, "limit", 1, MAX_PAGE)
        if status is not None:
            check_choice(status, "status", Status)
        await trio.lowlevel.checkpoint()
        read = self._store.read if status is None else self._store.scan
        found = await read(queries.sessions, None if cursor is None else _read_cursor(cursor), status, limit + 1)
        sessions = tuple(state.view() for state in found[:limit])
        return SessionPage(sessions, f"{sessions[-1].created_at}/{sessions[-1].id}" if len(found) > limit else None)

    async def permission_requests(self, session_id: str | None = None) -> tuple[PermissionRequest, ...]:
        await trio.lowlevel.checkpoint()
        if session_id is not None:
            await self.session(session_id).get()
        return await self._store.read(queries.permission_requests, session_id)

    async def reply_permission(self, id: str, reply: PermissionReply, *, message: str | None = None) -> None:
        PermissionId.check(id, "id")
        check_choice(reply, "reply", PermissionReply)
        if message is not None:
            message = check_text(message, "message", MAX_MESSAGE_BYTES).strip() or None
        session_id = await self._store.read(queries.permission_session, id)
        await self._store.write(commands.AnswerPermission(session_id, id, reply, message))

    def statistics(self) -> ActorStatistics:
        """The supervision tree, with restarts and mailbox depths."""
        return self._core.tree.statistics()

    async def aclose(self) -> None:
        """Hands over: running work gets the grace period to reach a boundary. Cancelling this leaves it stopping."""
        await self._core.tree.stop()

    async def _exists_as(self, id: str, agent: object, model: object, directory: object, workspace: object) -> bool:
        """Creating a session again must adopt it, also where its agent, model or directory has gone or never was."""
        with contextlib.suppress(NotFound, ValueError, TypeError):
            state = await self._store.head(id)
            if isinstance(directory, str | os.PathLike):
                directory = str(await trio.Path(self._core.default_directory, directory).resolve())
            asked = (agent, model, directory, workspace)
            stored = (state.agent, state.model, state.directory, state.workspace)
            return all(given in (None, found) for given, found in zip(asked, stored, strict=True))
        return False

    def _place(self, directory: str | None, workspace: str | None) -> str:
        core = self._core
        if workspace is not None:
            check_workspace_name(workspace, "workspace")
        is_local = workspace is None and core.settings.local_workspace
        if directory is None:
            # Not the root: a server that is later given a local workspace would let the session read all of it.
            return core.default_directory if is_local else "/" if workspace else "/nonexistent"
        path = check_name(os.fspath(directory) if isinstance(directory, os.PathLike) else directory, "directory", 4096)
        if is_local:
            return resolve_directory(path, core.default_directory)
        below = os.path.normpath(path.lstrip("/"))
        if below.partition("/")[0] == "..":
            raise InvalidParams(f"directory must be inside the workspace's own directory, unlike {path!r:.200}")
        return os.path.normpath(f"/{below}")


def open_runtime(
    data: str | os.PathLike[str], agents: Sequence[Agent] | None = None, **options: Unpack[Options]
) -> AbstractAsyncContextManager[Runtime]:
    """Runs a runtime on the directory `data` for the length of an `async with`. The first agent is the default.

    Sessions that were cut off carry on by themselves. Leaving the block, also by an exception, lets running work reach
    a boundary within the grace period. Cancellation skips the grace; what it cuts off is recovered as after a crash.
    """
    return open_core(Core(make_settings(data, agents, options)))


async def run_runtime(
    data: str | os.PathLike[str],
    agents: Sequence[Agent] | None = None,
    *,
    task_status: trio.TaskStatus[Runtime] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[Options],
) -> None:
    """For `nursery.start`, which returns the `Runtime`. It runs until `Runtime.aclose` or until it is cancelled."""
    core = Core(make_settings(data, agents, options))
    async with open_core(core) as runtime:
        task_status.started(runtime)
        await core.tree.wait_stopped()


def open_settings(settings: Settings) -> AbstractAsyncContextManager[Runtime]:
    """As `open_runtime`, with the settings that hosts are not offered."""
    return open_core(Core(settings))


@asynccontextmanager
async def open_core(core: Core) -> AsyncIterator[Runtime]:
    failure: BaseException | None = None
    try:
        async with core.opened(), trio.open_nursery() as nursery:
            await nursery.start(core.run)
            try:
                yield Runtime(core)
            except BaseException as error:
                if holds(error, ENDINGS):
                    raise
                failure = error
            await core.tree.stop()
    except BaseExceptionGroup as group:
        # A host catches `TercetError` around the block, so Tercet's own nursery must not wrap anything.
        failure = group.exceptions[0] if len(group.exceptions) == 1 else group
    if failure is not None:
        raise failure


def _read_cursor(cursor: str) -> tuple[str, str]:
    if not (isinstance(cursor, str) and re.fullmatch(r"[0-9T:.Z+-]{20,40}/ses_[A-Za-z0-9_.:-]{1,120}", cursor)):
        raise InvalidParams(f"cursor must be one that an earlier page gave, not {cursor!r:.60}")
    created_at, id = cursor.split("/")
    return created_at, id
