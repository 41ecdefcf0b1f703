"""`tercet run`, `tercet call` and `tercet resume`."""

import contextlib
import math
import os
import signal
import sys
import termios
from collections.abc import Sequence
from functools import partial

import orjson
import trio
from attrs import evolve, frozen

from tercet.cli import process
from tercet.cli.access import Embedded, Place, open_place
from tercet.cli.asking import Approval
from tercet.cli.bar import Bar
from tercet.cli.conversation import (
    CHILDREN_POLL_SECONDS,
    Follower,
    Wanted,
    open_session,
    take_up,
    title_for,
)
from tercet.cli.narrator import Narrator, data_of, show_request
from tercet.cli.options import Options
from tercet.cli.prompts import read_files, read_images, read_prompt
from tercet.cli.terminal import FRAME_SECONDS, Writer, one_line, spinner
from tercet.cli.waiting import show_waits
from tercet.gateway.front_ends.pauses import all_waits
from tercet.schema import codec
from tercet.schema.errors import Conflict, InvalidParams, LimitExceeded
from tercet.schema.ids import MessageId, SessionId
from tercet.schema.json import JsonObject
from tercet.schema.messages import FilePart, ImagePart
from tercet.schema.session_handle import SessionHandle
from tercet.schema.times import seconds_until
from tercet.schema.updates import Delta
from tercet.schema.values import Event, Outcome, PermissionRequest, Session, Wait

NEEDS_ANSWER = 3
TIMEOUT_PATIENCE_SECONDS = 60
QUIET_SECONDS = 1
LOGGED_BAR_SECONDS = 5
NO_ANSWER = {
    "answer": "the model ended its turn without any text",
    "length": "the answer was cut off, as by the model's limit of output tokens",
    "content_filter": "the provider's content filter stopped it",
    "step_limit": "the agent reached its limit of steps",
}


@frozen
class Prompt:
    text: str
    images: tuple[ImagePart, ...]
    files: tuple[FilePart, ...]


@frozen
class Call:
    tool: str
    arguments: JsonObject
    id: str | None


def run(
    options: Options, wanted: Wanted, words: Sequence[str], images: Sequence[str], files: Sequence[str], as_json: bool
) -> int:
    if wanted.id is not None:
        SessionId.check(wanted.id, "--session")
    prompt = Prompt(
        read_prompt(words, options.max_prompt_bytes, Writer(sys.stderr)), read_images(images), read_files(files)
    )
    is_piped = "-" in words or not words
    return _Run(options, as_json, is_piped).main(evolve(wanted, title=title_for(prompt.text)), prompt)


def call(options: Options, wanted: Wanted, tool: str, text: str, id: str | None, as_json: bool) -> int:
    if wanted.id is not None:
        SessionId.check(wanted.id, "--session")
    if id is not None:
        MessageId.check(id, "--id")
    if id is not None and wanted.id is None:
        raise InvalidParams("--id names an input of one session: give --session too")
    example = """a JSON object, such as '{"name": "value"}'"""
    try:
        arguments = orjson.loads(sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text)
    except ValueError as error:
        raise InvalidParams(f"ARGUMENTS must be {example}: {error}") from None
    if not isinstance(arguments, dict):
        raise InvalidParams(f"ARGUMENTS must be {example}")
    return _Run(options, as_json, text == "-").main(evolve(wanted, title=title_for(tool)), Call(tool, arguments, id))


def resume(options: Options, wanted: Wanted, as_json: bool) -> int:
    return _Run(options, as_json, input_is_spent=False).main(wanted, None)


def _is_held_up(session: Session) -> bool:
    return session.status == "waiting" or (session.status == "idle" and session.children.running > 0)


class _Run:
    _place: Place
    _handle: SessionHandle
    _follower: Follower

    def __init__(self, options: Options, as_json: bool, input_is_spent: bool) -> None:
        self._options, self._as_json, self._input_is_spent = options, as_json, input_is_spent
        self._out, self._notes = Writer(sys.stdout), Writer(sys.stderr)
        # A pipe cannot take back the text of an attempt that fails, so it gets only the final answer.
        self._narrator = Narrator(self._out if self._out.is_terminal else None, self._notes)
        self._status = 1
        self._signal: int | None = None
        self._has_begun = self._had_background_calls = False
        self._heard_at, self._following = 0.0, trio.CancelScope()

    def main(self, wanted: Wanted, prompt: Prompt | Call | None) -> int:
        # What a tool prints is not part of the answer.
        with contextlib.redirect_stdout(sys.stderr):
            return process.run(partial(self._main, wanted, prompt), self._options.loop)

    async def _main(self, wanted: Wanted, prompt: Prompt | Call | None) -> int:
        opening, working = trio.CancelScope(), trio.CancelScope()

        def on_signal(number: int) -> None:
            self._signal = number
            (working if self._has_begun else opening).cancel()

        process.on_signals(on_signal)
        with opening:
            async with open_place(self._options, executes=True, creates=not wanted.must_exist) as self._place:
                self._handle, session = await open_session(self._place, self._options, wanted, self._notes)
                self._follower = Follower(self._handle, session, self._receive)
                for event in await self._follower.recent():
                    self._narrator.remember(data_of(event))
                    if self._as_json and prompt is not None and session.seq == 1:
                        self._receive(event)
                async with trio.open_nursery() as nursery:
                    await nursery.start(self._follow)
                    self._has_begun = True
                    with working:
                        await self._work(session, prompt)
                    if working.cancelled_caught:
                        await self._stop()
                    nursery.cancel_scope.cancel()
        return self._status if self._signal is None else 128 + self._signal

    async def _follow(self, task_status: trio.TaskStatus[None]) -> None:
        with self._following:
            await self._follower.run(task_status)

    async def _work(self, session: Session, prompt: Prompt | Call | None) -> None:
        if prompt is not None:
            wait = partial(self._handle.wait, await self._admit(session, prompt))
        else:
            wait = partial(self._handle.resume)
        await take_up(self._place, session.id)
        outcome = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._see_to_waits, nursery.cancel_scope)
            nursery.start_soon(self._show_progress, session)
            outcome = await self._outlast_background_calls(await wait())
            nursery.cancel_scope.cancel()
        if outcome is not None:
            await self._follower.catch_up()
            self._report(outcome, did_nothing=self._follower.seq == session.seq)

    async def _outlast_background_calls(self, outcome: Outcome) -> Outcome:
        """The work is over once the model has answered their results too."""
        await self._follower.catch_up()
        while outcome.status == "completed" and (session := await self._handle.get()).children.running:
            await self._follower.reach(session.seq + 1)
            self._had_background_calls = True
            outcome = await self._handle.wait()
        return await self._handle.wait() if outcome.status == "completed" and self._had_background_calls else outcome

    async def _admit(self, session: Session, prompt: Prompt | Call) -> str:
        try:
            if isinstance(prompt, Call):
                return (await self._handle.call(prompt.tool, prompt.arguments, id=prompt.id)).id
            return (await self._handle.prompt(prompt.text, images=prompt.images, files=prompt.files)).id
        except (InvalidParams, LimitExceeded):
            if session.seq == 1 and "session" not in {*self._options.typed, *self._options.inherited}:
                self._following.cancel()  # Or the news of the deletion would hide the refusal.
                await self._handle.delete()
            raise

    async def _show_progress(self, session: Session) -> None:
        """A log gets a map's bar as a line now and then, and no spinner."""
        began = self._heard_at = trio.current_time()
        bar = Bar()
        shown, logged = bar.of(session), None
        try:
            while True:
                await trio.sleep(FRAME_SECONDS if self._notes.is_terminal else LOGGED_BAR_SECONDS)
                if session.seq < self._follower.seq:
                    shown = bar.of(session := await self._handle.get())
                now, is_mid_answer = trio.current_time(), self._out.is_terminal and self._out.mid_line
                if not self._notes.is_terminal:
                    if shown and shown != logged:
                        self._notes.line(logged := shown)
                elif is_mid_answer:
                    pass
                elif shown:
                    self._notes.flash((one_line(f"{spinner(now)} {shown}", self._notes.columns - 1), "cyan"))
                elif now - self._heard_at > QUIET_SECONDS and self._follower.status == "running":
                    self._notes.flash((f"{spinner(now)} working, {now - began:.0f} s", "dim"))
        finally:
            self._notes.flash()

    def _receive(self, item: Event | Delta) -> None:
        if isinstance(item, Event) and item.type.startswith("session.child."):
            self._had_background_calls |= "background" in item.data
        elif self._out.is_terminal or isinstance(item, Event):
            self._heard_at = trio.current_time()
            self._notes.flash()
        if not self._as_json:
            self._narrator.tell(item)
        elif isinstance(item, Event):
            self._out.json(codec.encode(item))

    def _report(self, outcome: Outcome, did_nothing: bool) -> None:
        self._narrator.end_line()
        if outcome.reason and not did_nothing and not (outcome.text or "").strip():
            self._notes.line(("error: ", "red"), f"there is no answer: {NO_ANSWER[outcome.reason]}")
        elif outcome.status == "completed":
            self._status = 0
            if did_nothing:
                self._notes.line(("There was nothing left to do.", "dim"))
            if outcome.text and not self._as_json and (did_nothing or not self._narrator.streams):
                self._out.write(outcome.text)
                self._out.end_line()
        else:
            why = one_line(outcome.error.message, 2000) if outcome.error else f"the prompt was {outcome.status}"
            self._notes.line(("error: ", "red"), why)

    async def _stop(self) -> None:
        if self._notes.is_terminal and not self._out.mid_line:
            self._notes.mid_line = True  # The terminal has echoed ^C.
        self._narrator.end_line()
        if self._signal == signal.SIGINT:
            await self._handle.interrupt()
            await self._follower.catch_up()
            self._narrator.end_line()
            if (await self._handle.get()).status in ("running", "waiting"):
                self._notes.line(("The stop is complete when the calls that cannot be cut off have ended.", "yellow"))
                show_waits(self._notes, self._options, await all_waits(self._place.sessions, self._handle.id))
            self._notes.line(("Interrupted.", "yellow"), f" To carry on: {self._resume_command()}")
        elif isinstance(self._place, Embedded):
            self._notes.line(f"Stopping at the next boundary. To carry on: {self._resume_command()}")

    async def _see_to_waits(self, waiting: trio.CancelScope) -> None:
        """Asks only when nothing else is running, so that no output lands in the middle of a question."""
        follower, sessions = self._follower, self._place.sessions
        while True:
            seen, pause = follower.seq, math.inf
            if follower.status != "running" and _is_held_up(session := await self._handle.get()):
                await follower.reach(session.seq)
                seen, waits = follower.seq, await all_waits(sessions, session.id)
                waits = [] if await self._has_running_child(waits) else waits
                requests = () if not waits else await sessions.permission_requests(session.id)
                if "child" in session.waiting_for or session.children.running:
                    pause = CHILDREN_POLL_SECONDS
                if requests and not await self._ask(requests[0]):
                    self._say_how_to_approve(requests)
                    waiting.cancel()
                elif not requests and (stuck := [wait for wait in waits if self._is_out_of_reach(wait)]):
                    self._say_how_to_answer(stuck)
                    waiting.cancel()
            if pause == math.inf:
                await follower.reach(seen + 1)
            else:
                await trio.sleep(pause)  # A map has events all the time, and each look reads its tree.

    async def _has_running_child(self, waits: Sequence[Wait]) -> bool:
        for parent in {wait.session_id for wait in waits if wait.kind == "child"}:
            if await self._place.sessions.list_sessions(parent=parent, status="running", limit=1):
                return True
        return False

    def _is_out_of_reach(self, wait: Wait) -> bool:
        """While this process owns the store, no other can send a signal."""
        if wait.kind == "signal" and isinstance(self._place, Embedded) and self._options.database is None:
            return wait.until is None or seconds_until(wait.until) > TIMEOUT_PATIENCE_SECONDS
        return wait.kind in ("unknown", "code")

    async def _ask(self, request: PermissionRequest) -> bool:
        """Returns whether there was anyone to ask."""
        if not self._notes.is_terminal or not (sys.stdin.isatty() or self._input_is_spent):
            return False
        try:
            keyboard = os.dup(sys.stdin.fileno()) if sys.stdin.isatty() else os.open("/dev/tty", os.O_RDONLY)
        except OSError:
            return False
        try:
            approval = await Approval.of(self._place.sessions, request)
            # What was typed before the question is no answer to it.
            termios.tcflush(keyboard, termios.TCIFLUSH)
            approval.show(self._notes)
            typed = None
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._cancel_at_next_event, nursery.cancel_scope)
                typed = await self._read_answer(keyboard, approval)
                nursery.cancel_scope.cancel()
        finally:
            os.close(keyboard)
        if typed:
            try:
                await approval.answer(self._place.sessions, typed)
            except Conflict as error:
                self._notes.line((str(error), "yellow"))
        return typed != ""

    async def _read_answer(self, keyboard: int, approval: Approval) -> str:
        """Empty at the end of input."""
        while True:
            self._notes.write(("  Allow it?", "bold"), (f" {approval.choices}: ", "dim"))
            await trio.lowlevel.wait_readable(keyboard)
            line = os.read(keyboard, 4096).decode(errors="replace")
            if line.endswith("\n"):
                self._notes.mid_line = False
            if not line or line.strip():
                return line.strip()

    async def _cancel_at_next_event(self, question: trio.CancelScope) -> None:
        """Someone may answer from elsewhere."""
        await self._follower.reach(self._follower.seq + 1)
        question.cancel()

    def _say_how_to_approve(self, requests: Sequence[PermissionRequest]) -> None:
        self._status, notes, command = NEEDS_ANSWER, self._notes, self._options.command
        for request in requests:
            show_request(notes, request)
            notes.line("  Approve it: ", (command("approve", request.id), "cyan"))
            notes.line("  Or reject it: ", (command("reject", request.id), "cyan"))
        notes.line(
            "There is no terminal to ask on, so the session waits. Afterwards: ", (self._resume_command(), "cyan")
        )

    def _say_how_to_answer(self, waits: Sequence[Wait]) -> None:
        self._status = NEEDS_ANSWER
        show_waits(self._notes, self._options, waits)
        self._notes.line("The session waits. Afterwards: ", (self._resume_command(), "cyan"))

    def _resume_command(self) -> str:
        return self._options.command("resume", self._handle.id, executes=True)
