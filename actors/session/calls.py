"""A drain's tool calls: it runs each, and puts how that has ended in the drain's inbox."""

import logging
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

import trio
from attrs import define, evolve

from tercet.actors.request import protected
from tercet.actors.session.binding import context_of, latest_prompt, toolbox_of
from tercet.actors.session.durable_calls import DurableRun, StoredJournal
from tercet.actors.session.history import History
from tercet.actors.session.inbox import Inbox
from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.actors.session.progress import LiveOutput
from tercet.actors.session.services import Services
from tercet.agents.location import BoundAgent
from tercet.agents.toolbox import Toolbox
from tercet.schema import events
from tercet.schema.calls import CUT_OFF, Ending, FileChange, Parking, ToolResult
from tercet.schema.json import copy_json
from tercet.schema.updates import Progress
from tercet.user_code import is_cancelled
from tercet.workspace import undo

COMPENSATION_SECONDS = 30
STILL_UNKNOWN = "The effect of the earlier attempt may still have happened."
_first_output = threading.Lock()
logger = logging.getLogger("tercet.session")


@define
class _Launched:
    """One run of a call, as that was when the run began."""

    call: OpenCall
    run: DurableRun | None = None
    output: LiveOutput | None = None
    has_ended: bool = False
    scope: trio.CancelScope | None = None
    """Absent where a stop would end all calls of the step, and so cancels the drain itself."""

    def cancel(self) -> None:
        if self.run:
            self.run.durable.close()
        if self.scope:
            self.scope.cancel()

    async def cancel_after(self, seconds: float) -> None:
        await trio.sleep(seconds)
        self.cancel()


@protected
class Calls:
    reruns: frozenset[str] = frozenset()
    """Those that a crash cut off, and that run again."""
    leaves_to_others = False
    """A call does not fit this node's code, and other nodes are to try theirs."""

    def __init__(self, services: Services, history: History, inbox: Inbox) -> None:
        self._services, self._history, self._inbox = services, history, inbox
        self._launched: dict[str, _Launched] = {}

    async def launch(self, nursery: trio.Nursery, bound: BoundAgent, state: SessionState) -> None:
        """Runs each call that is committed as started and has no task yet, and cancels each that a stop has reached."""
        for call in state.calls:
            if launched := self._launched.get(call.id):
                if call.is_stopping and not launched.call.is_stopping:
                    launched.cancel()
            elif call.status == "running":
                launched = self._launched[call.id] = _Launched(call)
                if state.stopping_through or any(each.may_outlast_a_stop for each in state.calls):
                    launched.scope = trio.CancelScope()
                toolbox = await toolbox_of(self._services, self._history, bound, state)
                # A call that has steps or waits in the log keeps its journal, whatever its tool has become.
                if call.has_journal or toolbox.is_durable(state.part(call.id).name):
                    launched.run = await self._begin_run(state, call)
                if call.is_stopping:
                    nursery.start_soon(launched.cancel_after, COMPENSATION_SECONDS)
                nursery.start_soon(self._run, toolbox, state, launched)

    def forget(self, ended: Iterable[str], state: SessionState) -> None:
        """After the commit of the runs that have `ended`."""
        for call_id in ended:
            del self._launched[call_id]
        if journals := self._history.journals:
            for call_id in journals.keys() - {call.id for call in state.calls}:
                del journals[call_id]

    def close(self) -> None:
        if self._launched:
            for launched in self._launched.values():
                launched.cancel()
            self._inbox.close()

    async def _begin_run(self, state: SessionState, call: OpenCall) -> DurableRun:
        stored = self._history.journals.setdefault(call.id, StoredJournal(state, call))
        if call.has_journal:
            await stored.read(self._services.store, state)
        prompt = await latest_prompt(self._services, self._history, state)
        return DurableRun(self._services, state, call, stored, prompt, self._inbox.record_step)

    async def _run(self, toolbox: Toolbox, state: SessionState, launched: _Launched) -> None:
        call, run = launched.call, launched.run
        ending: Ending = CUT_OFF
        try:
            with launched.scope or nullcontext():
                if not call.is_stopping or call.has_journal:
                    ending = await self._run_tool(toolbox, state, launched)
            if run:
                if is_cancelled() and not run.has_succeeded(ending):
                    return  # The next drain runs it again.
                ending = await run.conclude(ending)
        finally:
            if run:
                run.durable.close()
        if isinstance(ending, Parking) and ending.data.kind == "code":
            ending = self._park_or_leave(state.id, ending)
        self._inbox.add_result(call.id, ending)

    async def _run_tool(self, toolbox: Toolbox, state: SessionState, launched: _Launched) -> ToolResult | Parking:
        services, call, changes = self._services, launched.call, list[FileChange]()
        durable, show = launched.run.durable if launched.run else None, partial(self._show, state.id, launched)
        context = await context_of(services, self._history, state, call, durable, show, changes.append)
        # The tool gets a copy: the part's own arguments are stored again when the call settles.
        arguments, is_corrected = copy_json(state.arguments(call)), call.corrected is not None and not call.has_run
        try:
            result = await toolbox.run(state.part(call.id).name, arguments, context, is_corrected=is_corrected)
        finally:
            launched.has_ended = True
            if launched.output:
                launched.output.close()
        if isinstance(result, Parking):
            return result
        if changes:
            redactor = services.locations.redactor
            result = evolve(result, changes=tuple(undo.redacted(each, redactor) for each in changes))
        # A journal knows which of the steps that it has taken over are in doubt.
        is_repeat = (call.repeats and not call.continues) or call.id in self.reruns
        is_repeat = is_repeat or (launched.run is not None and launched.run.follows_unrecorded)
        if result.failed and not (result.unknown or result.is_verdict) and is_repeat:
            return evolve(result, text=f"{result.text}\n{STILL_UNKNOWN}", unknown=True)
        return result

    def _show(self, session_id: str, launched: _Launched, text: str) -> None:
        """From any thread."""
        hub, call_id = self._services.hub, launched.call.id
        with _first_output:
            launched.output = launched.output or LiveOutput(
                self._services.loop, lambda text: hub.progressed(Progress(session_id, call_id, text))
            )
        if not launched.has_ended:
            launched.output.add(text)

    def _park_or_leave(self, session_id: str, parking: Parking) -> Ending:
        call_id = parking.data.call_id
        if self.leaves_to_others or self._services.placement.leave_to_others(session_id):
            self.leaves_to_others = True
            return events.ToolPaused(call_id)
        message = "%s: %s is parked, because its code does not fit it. `tercet waits` says what differs"
        logger.warning(message, session_id, call_id, extra={"session_id": session_id})
        return parking


async def try_code(services: Services, state: SessionState, call: OpenCall) -> str | None:
    """Why this process's code would park an open call, if it would. It runs no step."""
    location, history = services.locations.get(state.directory, state.workspace), History()
    bound = location.agent(state.step_agent or state.agent) or location.agent(state.agent)
    if bound is None or services.locations.lack(state) or services.placement.obstacle(state, bound.agent.name):
        return "this process cannot execute its session"
    durable = None
    if call.has_journal:
        await (stored := StoredJournal(state, call)).read(services.store, state)
        prompt = await latest_prompt(services, history, state)
        durable = DurableRun(services, state, call, stored, prompt, None).durable
    context = await context_of(services, history, state, call, durable)
    toolbox = await toolbox_of(services, history, bound, state)
    return await toolbox.try_code(state.part(call.id).name, copy_json(state.arguments(call)), context)
