"""A drain's tool calls: it runs each, and gathers what they have to report for the drain's next write."""

import threading
from collections.abc import Callable
from functools import partial

import trio
from attrs import evolve

from tercet.actors.request import protected
from tercet.actors.session.binding import context_of, latest_prompt, toolbox_of
from tercet.actors.session.history import History
from tercet.actors.session.journal import Entries, Run
from tercet.actors.session.machine.commands import CallsEnded, Ending, StepNews
from tercet.actors.session.machine.state import OpenCall, SessionState
from tercet.actors.session.services import Services
from tercet.agents.location import BoundAgent
from tercet.agents.toolbox import Toolbox
from tercet.bridge.loops import Loop, current_loop
from tercet.schema import events
from tercet.schema.calls import FileChange, ToolResult
from tercet.schema.json import copy_json, valid_text
from tercet.schema.values import Progress
from tercet.tools.durable import Durable
from tercet.tools.tool import ToolContext
from tercet.workspace import undo

MAX_PROGRESS_CHARACTERS = 2**16
STILL_UNKNOWN = "The effect of the earlier attempt may still have happened."
_CUT_OFF = ToolResult(events.TOOL_INTERRUPTED, failed=True, unknown=True)


@protected
class Calls:
    def __init__(self, services: Services, history: History, journals: dict[str, Entries]) -> None:
        self.reruns: frozenset[str] = frozenset()
        """Those that a crash cut off, and that run again."""
        self.may_start_steps = True
        self.results: dict[str, Ending] = {}
        self.news = trio.Event()
        """What the drain waits on, and renews. A callback would make a cycle, and leave each drain to the collector."""
        self._services, self._history, self._journals = services, history, journals
        self._launched: set[str] = set()
        self._steps: list[StepNews] = []
        self._gathering = _Commit()

    @property
    def has_news(self) -> bool:
        return bool(self.results or self._steps)

    async def launch(self, nursery: trio.Nursery, bound: BoundAgent, state: SessionState) -> None:
        """Runs each call that is committed as started, and has no task yet."""
        for call in state.calls:
            if call.status == "running" and call.id not in self._launched:
                self._launched.add(call.id)
                context = await context_of(self._services, self._history, state, call)
                toolbox = await toolbox_of(self._services, self._history, bound, state)
                # A call that has steps or waits in the log keeps its journal, whatever its tool has become.
                is_durable = call.entries or toolbox.is_durable(state.part(call.id).name)
                run = await self._begin_run(state, call) if is_durable else None
                nursery.start_soon(self._run, toolbox, state, call, context, run)

    def take(self) -> tuple[CallsEnded, Callable[[SessionState], None]]:
        """The report, and what to call with the state after its commit."""
        report, commit = CallsEnded(self.results, tuple(self._steps)), self._gathering
        self.results, self._steps, self._gathering = {}, [], _Commit()

        def committed(state: SessionState) -> None:
            self._launched -= report.results.keys()
            for call_id in self._journals.keys() - {call.id for call in state.calls}:
                del self._journals[call_id]
            commit.goes_on = state.claim.owner is not None
            commit.done.set()

        return report, committed

    async def _begin_run(self, state: SessionState, call: OpenCall) -> Run:
        store = self._services.store
        entries = self._journals.setdefault(call.id, Entries(call.id, state.message_seq))
        if call.entries:
            await store.patiently(partial(entries.read, store, state))
        prompt = await latest_prompt(self._services, self._history, state)
        return Run(self._services, state, call, entries, self._record, prompt)

    async def _record(self, step: StepNews) -> bool:
        if not isinstance(step, events.ToolStepEnded) and not self.may_start_steps:
            return False
        self._steps.append(step)
        self.news.set()
        await (commit := self._gathering).done.wait()
        return commit.goes_on

    async def _run(
        self, toolbox: Toolbox, state: SessionState, call: OpenCall, context: ToolContext, run: Run | None
    ) -> None:
        name, loop, redactor = state.part(call.id).name, current_loop(), self._services.locations.redactor
        output = _LiveOutput(loop, lambda text: self._services.hub.progressed(Progress(state.id, call.id, text)))
        durable, changes = Durable(call.id, run, loop, redactor) if run else None, list[FileChange]()
        context = evolve(context, _show=output.add, _durable=durable, _keep=changes.append)
        try:
            # The tool gets a copy: the part's own arguments are stored again when the call settles.
            arguments, is_corrected = copy_json(state.arguments(call)), call.corrected is not None and not call.has_run
            result = await toolbox.run(name, arguments, context, is_corrected=is_corrected)
            if changes:
                result = evolve(result, changes=tuple(undo.redacted(each, redactor) for each in changes))
            is_repeat = call.repeats or (call.id in self.reruns and not call.durable)
            if result.failed and not (result.unknown or result.is_verdict) and is_repeat:
                result = evolve(result, text=f"{result.text}\n{STILL_UNKNOWN}", unknown=True)
            self.results[call.id] = result if run is None else run.conclude(result)
        finally:
            output.close()
            if run is not None:
                run.conclude(_CUT_OFF)
        self.news.set()


class _Commit:
    def __init__(self) -> None:
        self.done, self.goes_on = trio.Event(), False


class _LiveOutput:
    """Gathers a call's progress from any thread. If it comes faster than it can be passed on, the latest is kept."""

    def __init__(self, loop: Loop, show: Callable[[str], None]) -> None:
        self._loop, self._show, self._lock = loop, show, threading.Lock()
        self._text, self._is_closed = "", False

    def add(self, text: str) -> None:
        with self._lock:
            is_first, self._text = not self._text, (self._text + text)[-MAX_PROGRESS_CHARACTERS:]
        if is_first:
            self._loop.offer(self._pass_on)

    def close(self) -> None:
        self._pass_on()
        self._is_closed = True

    def _pass_on(self) -> None:
        with self._lock:
            text, self._text = self._text, ""
        if text and not self._is_closed:
            self._show(valid_text(text))
