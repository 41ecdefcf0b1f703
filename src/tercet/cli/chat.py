"""`tercet chat`."""

import math
import os
import re
import signal
import sys

import trio
from attrs import asdict

from tercet.cli import process
from tercet.cli.access import Embedded, Place, open_place
from tercet.cli.asking import Need, first_need
from tercet.cli.conversation import (
    CHILDREN_POLL_SECONDS,
    Follower,
    Wanted,
    latest_here,
    open_session,
    take_up,
    title_for,
)
from tercet.cli.history import show_restoration
from tercet.cli.narrator import Narrator, data_of, standing
from tercet.cli.options import Options
from tercet.cli.screen import Key, Screen
from tercet.cli.terminal import FRAME_SECONDS, Span, Writer, counted, one_line, spinner
from tercet.gateway.front_ends.turns import transcript
from tercet.schema import events
from tercet.schema.errors import InvalidParams, TercetError
from tercet.schema.ids import SessionId
from tercet.schema.money import write_amount
from tercet.schema.session_handle import SessionHandle
from tercet.schema.updates import Delta, Progress
from tercet.schema.values import Delivery, Event, PendingInput, Session
from tercet.tools.terminal import as_shown

SHOWN_INPUTS = 3
LIVE_LINES, LIVE_CHARACTERS = 6, 4000
HELP = {
    "Enter": "send; while the agent works, this steers it",
    "Alt-Enter": "start a new line",
    "Ctrl-C": "interrupt",
    "Ctrl-D": "leave, as does /exit",
    "/queue TEXT": "send once the current work is done",
    "/resume": "carry on after an interrupt or a failure",
    "/model NAME": "change this session's model",
    "/compact": "summarise earlier messages for the model",
    "/undo": "take back the last prompt, and put back the files that it changed",
    "/fork": "go on in a copy of this session",
    "/clear": "go on in a new session",
    "/cost": "show what this session has used",
}


def chat(options: Options, wanted: Wanted, continues: bool) -> int:
    if continues and wanted.id is not None:
        raise InvalidParams("--continue and --session each choose the session: leave one out")
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise InvalidParams("chat needs a terminal: in a script or a pipe, use `tercet run`")
    if wanted.id is not None:
        SessionId.check(wanted.id, "--session")
    return process.run(lambda: _chat(options, wanted, continues), options.loop)


async def _chat(options: Options, wanted: Wanted, continues: bool) -> int:
    out, opening, talking = Writer(sys.stdout), trio.CancelScope(), trio.CancelScope()
    status, handle, drops_if_empty = 0, None, False

    def on_signal(number: int) -> None:
        nonlocal status
        status = 128 + number
        (opening if handle is None else talking).cancel()

    process.on_signals(on_signal, signal.SIGHUP)
    with opening:
        async with open_place(options, executes=True, creates=True) as place:
            following: Wanted | None = await latest_here(place, options) if continues else wanted
            with talking:
                while following is not None:
                    # One that /clear made stays even if it is empty, or --continue would go back to the one before.
                    drops_if_empty = following is wanted and wanted.id is None
                    handle, session = await open_session(place, options, following, out)
                    following = await _Chat(place, handle, session).run()
            assert handle is not None
            await _leave(place, options, handle, drops_if_empty, out)
    return status


async def _leave(place: Place, options: Options, handle: SessionHandle, drops_if_empty: bool, out: Writer) -> None:
    # A server that has gone must not keep anyone in the chat.
    with trio.move_on_after(2):
        session = await handle.get()
        if session.seq == 1 and drops_if_empty:
            await handle.delete()
            return
        if session.status == "running":
            is_here = isinstance(place, Embedded)
            stopping = "Stopping at the next boundary. Ctrl-C twice stops at once."
            out.line(stopping if is_here else "The session goes on working on the server.")
    out.line()
    out.line(("To carry on: ", "dim"), options.command("chat", "--session", handle.id, executes=True))


def _cost_of(session: Session) -> str:
    usage, budget = session.total_usage, session.budget
    cost = (
        f"cost {write_amount(session.total_cost)}"
        if session.total_cost or not usage.input_tokens
        else "no price is known"
    )
    limits = [f"{name} {limit}" for name, limit in (asdict(budget) if budget else {}).items() if limit is not None]
    used = (
        f"{usage.input_tokens:,} tokens in ({usage.cache_read_tokens:,} cached), {usage.output_tokens:,} out · {cost}"
    )
    return f"{used} · budget: {', '.join(limits)}" if limits else used


class _Chat:
    _nursery: trio.Nursery

    def __init__(self, place: Place, handle: SessionHandle, session: Session) -> None:
        self._place, self._handle, self._has_title = place, handle, session.title is not None
        self._screen = Screen()
        self._narrator = Narrator(self._screen.answers, self._screen, dialogue=True)
        self._follower = Follower(handle, session, self._receive, self._add_live)
        self._need: Need | None = None
        self._live = ""
        self._following: Wanted | None = None
        self._inputs: tuple[PendingInput, ...] = ()
        self._is_stale = trio.Event()
        self._is_compacting = False
        self._to_do, self._waiting = trio.open_memory_channel[str | Key](1000)

    async def run(self) -> Wanted | None:
        """Returns the session to go on in, if any."""
        recent = standing(await self._follower.recent())
        if recent and recent[0].seq > 1:
            self._screen.line((f"… `tercet show {self._handle.id}` has what came before", "dim"))
        for event in recent:
            self._narrator.tell(event)
        async with trio.open_nursery() as self._nursery:
            await self._nursery.start(self._screen.run)
            await self._nursery.start(self._follower.run)
            await take_up(self._place, self._handle.id)
            for task in (self._keep_current, self._animate, self._handle_typed):
                self._nursery.start_soon(task)
            async for typed in self._screen.typed:
                if typed is Key.END or (isinstance(typed, str) and typed.strip() in ("/exit", "/quit")):
                    break
                await self._to_do.send(typed)
            self._to_do.close()
            self._nursery.cancel_scope.relative_deadline = 2
        return self._following

    def _receive(self, item: Event | Delta) -> None:
        self._narrator.tell(item)
        if isinstance(item, Event):
            self._is_stale.set()
            if isinstance(data := data_of(item), events.PromptPromoted):
                self._inputs = tuple(each for each in self._inputs if each.id != data.id)
            elif isinstance(data, events.ToolSucceeded | events.ToolFailed):
                # What a command wrote before it was stopped is nowhere else.
                for line in self._live_lines() if isinstance(data, events.ToolFailed) else ():
                    self._screen.line(*line)
                self._live = ""

    def _add_live(self, progress: Progress) -> None:
        self._live = (self._live + progress.text)[-LIVE_CHARACTERS:]

    def _live_lines(self) -> list[list[Span]]:
        lines = as_shown(self._live).rstrip().split("\n")[-LIVE_LINES:] if self._live.strip() else []
        return [[(f"  │ {one_line(line, self._screen.columns - 6)}", "dim")] for line in lines]

    async def _handle_typed(self) -> None:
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
        elif (need := self._need) is not None:
            await need.answer(self._place.sessions, text)
            if self._need is need:
                self._need = None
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
            case "undo", "":
                await self._undo()
            case "fork" | "clear", "":
                if self._follower.status in ("running", "waiting"):
                    raise InvalidParams("the session is at work: wait for it, or stop it with Ctrl-C")
                self._following = Wanted((await self._handle.fork()).id if name == "fork" else None)
                self._screen.line((f"Leaving {self._handle.id}, which stays as it is.", "dim"))
                self._nursery.cancel_scope.cancel()
            case "cost", "":
                self._screen.line(_cost_of(await self._handle.get()))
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

    async def _undo(self) -> None:
        prompts = [each for each in await transcript(self._handle) if each.role == "user"]
        if not prompts:
            raise InvalidParams("there is no prompt to take back")
        result = await self._handle.revert(before=prompts[-1].id, files=True)
        await self._follower.catch_up()
        self._screen.line(("Took back: ", "dim"), one_line(prompts[-1].text, 200))
        show_restoration(self._screen, result)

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
        asked: Need | None = None
        while True:
            self._is_stale = trio.Event()
            self._inputs = await self._handle.inputs()
            if (first := await first_need(self._place.sessions, self._handle.id, asked)) != asked:
                self._need = None
                await self._follower.catch_up()
                self._need = asked = first
                if first is not None:
                    first.show(self._screen)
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
        lines[:0] = self._live_lines()
        if self._need is not None:
            lines.append([(self._need.question, "yellow"), f"  {self._need.choices}, then Enter"])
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
