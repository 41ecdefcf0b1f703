"""`tercet chat`."""

import math
import os
import re
import signal
import sys

import trio

from tercet.cli import process
from tercet.cli.access import Embedded, Place, open_place
from tercet.cli.conversation import (
    CHILDREN_POLL_SECONDS,
    Follower,
    Wanted,
    answer_request,
    open_session,
    take_up,
    title_for,
)
from tercet.cli.narrator import Narrator, choices_for, data_of, show_request
from tercet.cli.options import Options
from tercet.cli.screen import Key, Screen
from tercet.cli.terminal import FRAME_SECONDS, Span, Writer, counted, one_line, spinner
from tercet.schema import events
from tercet.schema.api import SessionHandle
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.ids import SessionId
from tercet.schema.values import Delivery, Delta, Event, PendingInput, PermissionRequest, Session

SHOWN_INPUTS = 3
HELP = {
    "Enter": "send; while the agent works, this steers it",
    "Alt-Enter": "start a new line",
    "Ctrl-C": "interrupt",
    "Ctrl-D": "leave, as does /exit",
    "/queue TEXT": "send once the current work is done",
    "/resume": "carry on after an interrupt or a failure",
    "/model NAME": "change this session's model",
    "/compact": "summarise earlier messages for the model",
}


def chat(options: Options, wanted: Wanted) -> int:
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise InvalidParams("chat needs a terminal: in a script or a pipe, use `tercet run`")
    if wanted.id is not None:
        SessionId.check(wanted.id, "--session")
    return process.run(lambda: _chat(options, wanted), options.loop)


async def _chat(options: Options, wanted: Wanted) -> int:
    out, opening, talking = Writer(sys.stdout), trio.CancelScope(), trio.CancelScope()
    status, handle = 0, None

    def on_signal(number: int) -> None:
        nonlocal status
        status = 128 + number
        (opening if handle is None else talking).cancel()

    process.on_signals(on_signal, signal.SIGHUP)
    with opening:
        async with open_place(options, executes=True, creates=True) as place:
            handle, session = await open_session(place, options, wanted, out)
            with talking:
                await _Chat(place, handle, session).run()
            await _leave(place, options, handle, wanted, out)
    return status


async def _leave(place: Place, options: Options, handle: SessionHandle, wanted: Wanted, out: Writer) -> None:
    # A server that has gone must not keep anyone in the chat.
    with trio.move_on_after(2):
        session = await handle.get()
        if session.seq == 1 and wanted.id is None:
            await handle.delete()
            return
        if session.status == "running":
            is_here = isinstance(place, Embedded)
            stopping = "Stopping at the next boundary. Ctrl-C twice stops at once."
            out.line(stopping if is_here else "The session goes on working on the server.")
    out.line()
    out.line(("To carry on: ", "dim"), options.command("chat", "--session", handle.id, executes=True))


class _Chat:
    _nursery: trio.Nursery

    def __init__(self, place: Place, handle: SessionHandle, session: Session) -> None:
        self._place, self._handle, self._has_title = place, handle, session.title is not None
        self._screen = Screen()
        self._narrator = Narrator(self._screen.answers, self._screen, dialogue=True)
        self._follower = Follower(handle, session, self._receive)
        self._request: PermissionRequest | None = None
        self._inputs: tuple[PendingInput, ...] = ()
        self._is_stale = trio.Event()
        self._is_compacting = False
        self._to_do, self._waiting = trio.open_memory_channel[str | Key](1000)

    async def run(self) -> None:
        recent = await self._follower.recent()
        if recent and recent[0].seq > 1:
            self._screen.line((f"… `tercet show {self._handle.id}` has what came before", "dim"))
        for event in recent:
            self._narrator.tell(event)
        async with trio.open_nursery() as self._nursery:
            await self._nursery.start(self._screen.run)
            await self._nursery.start(self._follower.run)
            await take_up(self._place, self._handle.id)
            for task in (self._keep_current, self._animate, self._obey):
                self._nursery.start_soon(task)
            async for typed in self._screen.typed:
                if typed is Key.END or (isinstance(typed, str) and typed.strip() in ("/exit", "/quit")):
                    break
                await self._to_do.send(typed)
            self._to_do.close()
            self._nursery.cancel_scope.relative_deadline = 2

    def _receive(self, item: Event | Delta) -> None:
        self._narrator.tell(item)
        if isinstance(item, Event):
            self._is_stale.set()
            if isinstance(data := data_of(item), events.PromptPromoted):
                self._inputs = tuple(each for each in self._inputs if each.id != data.id)

    async def _obey(self) -> None:
        """Runs apart from the keyboard, so that one can still leave while a server does not answer."""
        async for typed in self._waiting:
            try:
                await (self._enter(typed) if isinstance(typed, str) else self._interrupt())
            except TercetError as error:
                self._complain(str(error))
        self._nursery.cancel_scope.cancel()

    async def _enter(self, text: str) -> None:
        if command := re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", text.strip(), re.DOTALL):
            await self._command(command[1], command[2] or "")
        elif (request := self._request) is not None:
            await answer_request(self._place.sessions, request, text)
            if self._request is request:
                self._request = None
        else:
            await self._send(text, "steer")

    async def _command(self, name: str, argument: str) -> None:
        match name, argument:
            case "queue" | "model", "":
                self._complain(f"/{name} needs {'a prompt' if name == 'queue' else 'the name of a model'} after it")
            case "queue", _:
                await self._send(argument, "queue")
            case "model", _:
                await self._handle.update(model=argument)
            case "resume", "":
                self._nursery.start_soon(self._resume)
            case "compact", "":
                self._nursery.start_soon(self._compact)
            case "help", _:
                self._screen.line()
                for keys, meaning in HELP.items():
                    self._screen.line((f"  {keys:13}", "cyan"), meaning)
            case _:
                self._complain(f"there is no such command as {f'/{name} {argument}'.strip():.40}: see /help")

    async def _send(self, text: str, delivery: Delivery) -> None:
        await self._handle.prompt(text, delivery=delivery)
        if not self._has_title:
            self._has_title = True
            await self._handle.update(title=title_for(text))

    async def _interrupt(self) -> None:
        if not await self._handle.interrupt():
            self._screen.line(("Nothing is running. Ctrl-D leaves.", "dim"))

    async def _resume(self) -> None:
        seq = self._follower.seq
        try:
            await self._handle.resume()
            if (await self._handle.get()).seq == seq:
                self._screen.line(("There is nothing to resume.", "dim"))
        except TercetError as error:
            self._complain(str(error))

    async def _compact(self) -> None:
        if self._is_compacting:
            return
        self._is_compacting = True
        try:
            outcome = await self._handle.compact()
            if outcome.status == "completed" and outcome.text is None:
                self._screen.line(("There is nothing to compact.", "dim"))
        except TercetError as error:
            self._complain(str(error))
        finally:
            self._is_compacting = False

    async def _keep_current(self) -> None:
        """Reads what waits after each burst of events, since other clients can change it too."""
        asked = None
        while True:
            self._is_stale = trio.Event()
            self._inputs = await self._handle.inputs()
            requests = await self._place.sessions.permission_requests(self._handle.id)
            if (first := next(iter(requests), None)) != asked:
                self._request = None
                await self._follower.catch_up()
                self._request = asked = first
                if first is not None:
                    show_request(self._screen, first)
            self._show_status()
            # A child's request is in the child's log.
            with trio.move_on_after(CHILDREN_POLL_SECONDS if self._follower.status == "waiting" else math.inf):
                await self._is_stale.wait()

    async def _animate(self) -> None:
        while True:
            self._show_status()
            await trio.sleep(FRAME_SECONDS)

    def _show_status(self) -> None:
        room = self._screen.columns - 12
        lines: list[list[Span]] = [
            [
                (
                    f"{'held' if each.held else 'later' if each.at else each.delivery:>7}  {one_line(each.text, room)}",
                    "dim",
                )
            ]
            for each in self._inputs[:SHOWN_INPUTS]
        ]
        if len(self._inputs) > SHOWN_INPUTS:
            lines.append([(f"{'':9}and {counted(len(self._inputs) - SHOWN_INPUTS, 'other')}", "dim")])
        frame = spinner(trio.current_time())
        if self._request is not None:
            question = f"Allow {one_line(self._request.tool, 30)}?"
            lines.append([(question, "yellow"), f"  {choices_for(self._request)}, then Enter"])
        elif self._is_compacting:
            lines.append([(f"{frame} compacting", "cyan"), (" · Ctrl-C stops", "dim")])
        elif self._follower.status == "running":
            lines.append([(f"{frame} working", "cyan"), (" · type to steer · Ctrl-C interrupts", "dim")])
        elif self._follower.status == "waiting":
            lines.append([("waiting", "yellow"), (" · Ctrl-C interrupts · Ctrl-D leaves it waiting", "dim")])
        else:
            can_resume = self._inputs or self._follower.status == "failed"
            lines.append([(f"{'/resume carries on' if can_resume else '/help'} · Ctrl-D leaves", "dim")])
        self._screen.set_status(lines)

    def _complain(self, message: str) -> None:
        self._screen.line(("error: ", "red"), one_line(message, 2000))
