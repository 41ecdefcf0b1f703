"""What `run`, `resume` and `chat` share: choosing a session that can run here, and following its log."""

import contextlib
import os
import re
from collections.abc import Callable

import trio
from attrs import evolve, frozen

from tercet.actors.storage import listings
from tercet.cli.access import Embedded, Place
from tercet.cli.narrator import data_of
from tercet.cli.options import DEMO_NOTICE, Options
from tercet.cli.terminal import Writer, one_line
from tercet.schema import events
from tercet.schema.errors import InvalidParams, NotFound, Unavailable
from tercet.schema.session_handle import SessionHandle
from tercet.schema.updates import Delta, Progress
from tercet.schema.values import Event, Session
from tercet.supervision import code_waits
from tercet.tools.tool import ToolSource
from tercet.workspace.sandbox.settings import summary

RECENT_EVENTS = 100
CHILDREN_POLL_SECONDS = 0.25
TITLE_CHARACTERS = 60


@frozen
class Wanted:
    """The session that was asked for. With no `id`, a new one."""

    id: str | None
    title: str | None = None
    must_exist: bool = False


async def open_session(
    place: Place, options: Options, wanted: Wanted, notes: Writer, directory: str | None = None
) -> tuple[SessionHandle, Session]:
    """Creates the session or takes it up. One that could not run here is refused unchanged."""
    found = None
    if wanted.id is not None:
        with contextlib.suppress(*(() if wanted.must_exist else (NotFound,))):
            found = await place.sessions.session(wanted.id).get()
    agent = options.agent or (found.agent if found else None)
    if found is not None:
        _check_reach(place, options, found, options.agent or found.agent)
    model = options.model if found is None or "model" in options.typed else None
    if isinstance(place, Embedded) and place.core.locations.agent(agent).model is not None:
        if "model" in options.typed:
            notes.line(("--model is not used: this agent names its own model.", "yellow"))
        model = None
    of_agent = place.core.locations.agent(agent).budget if isinstance(place, Embedded) else None
    budget = options.budget_over((found.budget if found else None) or of_agent)
    if found is None:
        directory = _directory(place, options) or directory
        handle = await place.sessions.create_session(
            wanted.id,
            title=wanted.title,
            agent=agent,
            model=model,
            directory=directory,
            workspace=options.workspace,
            budget=budget,
        )
    else:
        handle = place.sessions.session(found.id)
        if isinstance(place, Embedded) and found.agent in place.agents:
            await _check_setup(place, found, None if model == found.model else model)
        if isinstance(place, Embedded) and agent == found.agent:
            await _check_open_calls(place, found)
        if model not in (None, found.model) or agent != found.agent:
            await handle.update(agent=None if agent == found.agent else agent, model=model)
        if budget not in (None, found.budget):
            await handle.update(budget=budget)
        if isinstance(place, Embedded):
            await place.core.services.background.tell_of_lost(found.id)
    session = await handle.get()
    where = f"{session.workspace}:{session.directory}" if session.workspace else session.directory
    notes.line((one_line(f"{session.id} · {session.model} · {where}", 500), "dim"))
    if isinstance(place, Embedded) and (sandbox := place.core.locations.agent(session.agent).sandbox):
        notes.line((one_line(f"Commands and file tools are in a sandbox, which {summary(sandbox)}.", 1000), "dim"))
    if session.model == "demo" and found is None and options.model is None:
        notes.line((DEMO_NOTICE, "dim"))
    return handle, session


def title_for(prompt: str) -> str:
    """A word or a number is never cut in two, because a server's `redact` would not know its first half."""
    return re.sub(r"[\d ]*[!-~]*…$", "…", one_line(prompt.strip(), TITLE_CHARACTERS))


def _directory(place: Place, options: Options) -> str | None:
    if isinstance(place, Embedded):
        return None
    if options.url is not None or options.workspace is not None:
        return options.directory
    return os.path.abspath(os.path.expanduser(options.directory or "."))


def _check_reach(place: Place, options: Options, session: Session, agent: str) -> None:
    is_embedded = isinstance(place, Embedded)
    if agent not in place.agents:
        remedy = "pass" if is_embedded else "restart the server with"
        raise Unavailable(
            f"{session.id} needs the agent {agent!r}, which is not among those here ({', '.join(place.agents)}): "
            f"{remedy} the --app or --config that defines it, or choose another with --agent"
        )
    if "workspace" in options.typed and options.workspace != session.workspace:
        raise InvalidParams(
            f"{session.id} cannot move to another workspace: leave out --workspace, or start a new session"
        )
    if is_embedded and session.workspace is not None:
        raise Unavailable(
            f"{session.id} works in the remote workspace {session.workspace}, which needs a server to dial in to: "
            "start `tercet serve`"
        )
    if "directory" in options.typed and options.directory is not None:
        asked = options.directory if options.url else os.path.realpath(os.path.expanduser(options.directory))
        if session.workspace is not None:
            asked = os.path.join("/", options.directory)
        if os.path.normpath(asked) != session.directory:
            raise InvalidParams(
                f"{session.id} works in {session.directory}, and cannot move: leave out --directory, "
                "or start a new session"
            )
    if isinstance(place, Embedded) and not place.core.locations.get(session.directory, session.workspace).is_here():
        raise Unavailable(f"{session.id} works in {session.directory}, which is not here: create it again")


async def _check_open_calls(place: Embedded, session: Session) -> None:
    """Unnamed agents share a name, and the wrong one would fail a call that someone has just approved."""
    state, agent = await place.core.store.state_to_claim(session.id), place.core.locations.agent(session.agent)
    if any(isinstance(tool, ToolSource) for tool in agent.tools):
        return
    if missing := {state.part(call.id).name for call in state.calls} - {tool.name for tool in agent.tools}:
        raise Unavailable(
            f"{session.id} is in a call to {min(missing)}, and the agent here has no such tool: "
            "pass the --app or --config that the session ran with, or interrupt it"
        )


async def _check_setup(place: Embedded, session: Session, new_model: str | None) -> None:
    """A missing key must not cost a prompt, and a forgotten option must not be taken for a choice."""
    head, locations = await place.core.store.head(session.id), place.core.locations
    if new_model is not None:
        head = evolve(head, model=new_model, model_pinned=True, setup=locations.setup_after(head, None, new_model))
    if lack := locations.lack(head):
        raise Unavailable(f"{session.id} cannot go on here, because {lack}")
    locations.model(locations.agent(session.agent), head.pinned_model)


async def take_up(place: Place, session_id: str) -> None:
    """A runtime in this process executes only the sessions that it is given, and so must be given the descendants."""
    if isinstance(place, Embedded):
        tree = await place.core.store.read(listings.tree, session_id)
        place.core.tree.adopt(tree)
        await code_waits.free_in(place.core.sessions, set(tree))
        place.core.sessions.wake(session_id)


class Follower:
    """Passes on a session's events and live text from where `session` stood, and keeps its status."""

    def __init__(
        self,
        handle: SessionHandle,
        session: Session,
        receive: Callable[[Event | Delta], None],
        progress: Callable[[Progress], None] | None = None,
    ) -> None:
        self._progress = progress
        self.seq, self.status = session.seq, session.status
        self._handle, self._receive = handle, receive
        self._moved = trio.Event()

    async def recent(self) -> tuple[Event, ...]:
        """The last events before the start."""
        after = max(self.seq - RECENT_EVENTS, 0)
        return (await self._handle.events(after=after, limit=self.seq - after)).events

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with self._handle.subscribe(after=self.seq, progress=self._progress is not None) as stream:
            task_status.started()
            async for item in stream:
                if isinstance(item, Event):
                    self.seq = item.seq
                    if isinstance(data := data_of(item), events.StatusChanged):
                        self.status = data.status
                    self._moved.set()
                    self._moved = trio.Event()
                if not isinstance(item, Progress):
                    self._receive(item)
                elif self._progress is not None:
                    self._progress(item)

    async def reach(self, seq: int) -> None:
        while self.seq < seq:
            await self._moved.wait()

    async def catch_up(self) -> None:
        await self.reach((await self._handle.get()).seq)


async def latest_here(place: Place, options: Options) -> Wanted:
    """The session of this directory that changed last, among the newest thousand."""
    directory = str(await (await trio.Path(options.directory or ".").expanduser()).resolve())
    found = [each for each in await place.sessions.list_sessions(limit=1000) if each.directory == directory]
    if not found:
        raise NotFound(f"no session has worked in {directory}: leave out --continue")
    return Wanted(max(found, key=lambda each: each.updated_at).id, must_exist=True)
