"""Serves the verbs that span a runtime's sessions: making, listing and searching them."""

import contextlib
import os
import re
from collections.abc import Sequence

import trio

from tercet.actors.session.machine import commands
from tercet.actors.storage import listings
from tercet.actors.storage.search import index, query, words
from tercet.runtime.core import NOWHERE, Core, resolve_directory
from tercet.runtime.verbs import check_title, choose_model
from tercet.schema import events
from tercet.schema.arguments import (
    MAX_PAGE,
    check_choice,
    check_integer,
    check_metadata,
    check_name,
    check_owner,
    check_workspace_name,
)
from tercet.schema.errors import InvalidParams, NotFound
from tercet.schema.history import Match
from tercet.schema.ids import SessionId
from tercet.schema.json import JsonObject, check_text, valid_text
from tercet.schema.money import Budget, check_budget
from tercet.schema.values import Listing, Session, SessionPage, Status

MAX_SEARCH_BYTES = 2**16
MAX_SEARCH_WORDS = 200


async def create_session(
    core: Core,
    id: str | None,
    title: str | None,
    agent: str | None,
    model: str | None,
    directory: str | None,
    workspace: str | None,
    owner: str | None,
    metadata: JsonObject | None,
    budget: Budget | None,
    history: Sequence[JsonObject],
) -> Session:
    owner, metadata = chosen_owner(core, owner), check_metadata(metadata)
    id = SessionId.create() if id is None else SessionId.check(id, "id")
    title, budget = check_title(core, title), check_budget(budget)
    try:
        name, place = choose_model(core, agent, model), _place(core, directory, workspace)
    except InvalidParams:
        if existing := await _existing(core, id, owner, agent, model, directory, workspace):
            return existing
        raise
    data = events.Created(
        core.locations.agent(agent).name,
        name,
        place,
        model is not None,
        title,
        workspace,
        owner,
        metadata,
        budget=budget,
        by_user=core.store.user is not None,
        setup=core.locations.offer(core.locations.agent(agent).name, model).setup or None,
    )
    if history not in ((), []):
        from tercet.runtime.imported_history import create_with

        if made := await create_with(core, id, data, history):
            return made
    return (await core.store.write(commands.Create(id, data))).view()


async def search(core: Core, text: str, owner: str | None, cursor: str | None, limit: int) -> Listing[Match]:
    check_integer(limit, "limit", 1, MAX_PAGE)
    sought = words.sought(check_text(valid_text(text) if isinstance(text, str) else text, "text", MAX_SEARCH_BYTES))
    time, seq, id = ("", "0", "") if cursor is None else read_cursor(cursor, "[0-9]{1,18}/")
    owner, before = chosen_owner(core, owner), (time, int(seq), id) if time else None
    await trio.lowlevel.checkpoint()
    if not sought:
        return Listing.of([], None)
    await _catch_up(core, owner)
    async with core.store.placement.searches.turn(owner):
        dialect = core.store.database.dialect
        return await core.store.scan(query.find, dialect, sought[:MAX_SEARCH_WORDS], owner, before, limit)


async def _catch_up(core: Core, owner: str | None) -> None:
    """Each piece takes a turn of its own, so that a large backlog holds up neither the writer nor other searches."""
    after = ""
    while behind := await core.store.scan(query.behind, owner, after):
        after = behind[-1][0]
        while behind:
            async with core.store.placement.searches.turn(owner):
                piece = await core.store.scan(index.read_piece, behind)
                behind = behind[await core.services.store.write(query.CatchUp(piece)) :]


async def list_sessions(
    core: Core,
    cursor: str | None,
    limit: int,
    status: Status | None,
    owner: str | None,
    metadata: JsonObject | None,
    parent: str | None,
) -> SessionPage:
    check_integer(limit, "limit", 1, MAX_PAGE)
    wanted = listings.Filter(
        None if status is None else check_choice(status, "status", Status),
        chosen_owner(core, owner),
        None if parent is None else SessionId.check(parent, "parent"),
        check_metadata(metadata),
    )
    before = None if cursor is None else read_cursor(cursor)
    await trio.lowlevel.checkpoint()
    read = core.store.scan if status or metadata else core.store.read
    found = await read(listings.sessions, wanted, before, limit + 1)
    sessions = tuple(summary.view() for summary in found[:limit])
    return SessionPage(sessions, f"{sessions[-1].created_at}/{sessions[-1].id}" if len(found) > limit else None)


async def _existing(
    core: Core, id: str, owner: str | None, agent: object, model: object, directory: object, workspace: object
) -> Session | None:
    """Creating a session again must adopt it, also where its agent, model or directory has gone or never was."""
    with contextlib.suppress(NotFound, ValueError, TypeError):
        head = await core.store.head(id)
        if isinstance(directory, str | os.PathLike):
            directory = str(await trio.Path(core.default_directory, directory).resolve())
        asked, stored = (agent, model, directory, workspace), (head.agent, head.model, head.directory, head.workspace)
        is_theirs = owner == head.owned_by or (owner is None and not head.by_user)
        if is_theirs and all(given in (None, found) for given, found in zip(asked, stored, strict=True)):
            return head.view()
    return None


def chosen_owner(core: Core, given: str | None) -> str | None:
    """A gateway's user is always the owner. Only the operator chooses one."""
    return core.store.user or (None if given is None else check_owner(given, "owner"))


def _place(core: Core, directory: str | None, workspace: str | None) -> str:
    if workspace is not None:
        check_workspace_name(workspace, "workspace")
    is_local = workspace is None and core.settings.local_workspace and core.store.user is None
    if directory is None:
        return core.default_directory if is_local else "/" if workspace else NOWHERE
    path = check_name(os.fspath(directory) if isinstance(directory, os.PathLike) else directory, "directory", 4096)
    if is_local:
        return resolve_directory(path, core.default_directory)
    below = os.path.normpath(path.lstrip("/"))
    if below.partition("/")[0] == "..":
        raise InvalidParams(f"directory must be inside the workspace's own directory, unlike {path!r:.200}")
    return os.path.normpath(f"/{below}")


def read_cursor(cursor: str, between: str = "") -> list[str]:
    """A time, whatever matches `between`, and a session's id."""
    if not (
        isinstance(cursor, str) and re.fullmatch(f"[0-9T:.Z+-]{{20,40}}/{between}ses_[A-Za-z0-9_.:-]{{1,120}}", cursor)
    ):
        raise InvalidParams(f"cursor must be one that an earlier page gave, not {cursor!r:.60}")
    return cursor.split("/")
