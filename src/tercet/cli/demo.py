"""`tercet demo`: kills a real server in the middle of a tool, and checks what its successor does."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import trio

import tercet
from tercet.cli import process
from tercet.cli.demo_app import LEDGER
from tercet.cli.narrator import data_of
from tercet.cli.terminal import Span, Writer, counted, one_line
from tercet.schema import events
from tercet.schema.api import Sessions
from tercet.schema.errors import Unavailable
from tercet.schema.messages import text_of
from tercet.schema.session_handle import SessionHandle
from tercet.schema.values import Event, Outcome

SESSION_ID = "ses_order-17"
TIMEOUT_SECONDS = 60
PAUSE_SECONDS = 0.12


def demo() -> int:
    with tempfile.TemporaryDirectory(prefix="tercet-demo-") as folder:
        return trio.run(_Demo(Path(folder)).main)


def judge(log: Sequence[Event], ledger: Sequence[str], outcomes: dict[str, Outcome]) -> dict[str, bool]:
    """Each guarantee, and whether it held. `outcomes` are those of the acknowledged prompts, by their ids."""
    data = [data_of(event) for event in log]
    starts = Counter(each.call_id for each in data if isinstance(each, events.ToolStarted))
    promotions = Counter(each.id for each in data if isinstance(each, events.PromptPromoted))
    unknown = [each for each in data if isinstance(each, events.ToolFailed) and each.unknown]
    return {
        "The card was charged once: the tool was not run again.": len(ledger) == 1 and set(starts.values()) == {1},
        "The model was told that the call's outcome was unknown.": len(unknown) == 1,
        "Both prompts were answered, and neither was sent twice.": all(
            promotions[id] == 1 and outcome.status == "completed" for id, outcome in outcomes.items()
        ),
        f"The log has {len(log)} events, and no gap.": [event.seq for event in log] == list(range(1, len(log) + 1)),
    }


class _Demo:
    def __init__(self, folder: Path) -> None:
        self._folder, self._out = folder, Writer(sys.stdout)
        self._log: list[Event] = []
        self._tools: dict[str, str] = {}

    async def main(self) -> int:
        status = 1
        with trio.move_on_after(TIMEOUT_SECONDS) as scope:

            def on_signal(number: int) -> None:
                nonlocal status
                status = 128 + number
                scope.cancel()

            process.on_signals(on_signal, signal.SIGHUP)
            return await self._play()
        if status == 1:
            raise Unavailable(f"the demo did not finish within {TIMEOUT_SECONDS} s: try again on a quieter machine")
        return status

    async def _play(self) -> int:
        out = self._out
        out.line(("What happens when an agent's server dies in the middle of a payment?", "bold"))
        out.line(("The server, the store and the kill are real. The model is a script, and the", "dim"))
        out.line(("bank is a file outside the store. Numbered lines come from the session's log.", "dim"))

        await self._heading("1", "Start a server, and give its agent two prompts")
        async with self._server() as (client, pid):
            session = await client.create_session(SESSION_ID)
            receipts = [await session.prompt("Charge $49 for order 17.")]
            while not self._ledger():  # noqa: ASYNC110
                await trio.sleep(0.01)
            receipts.append(await session.prompt("Then thank the customer.", delivery="queue"))
            await self._tell_log(session)
            await self._tell_ledger()
            await self._heading("2", "Kill it before the tool returns")
        await self._say(("   kill -9 ", "red"), (str(pid), "red"))
        await self._say("   The money has moved, and the log does not know. A retry would charge twice.")

        await self._heading("3", "Start a new server on the same store, and send it nothing")
        async with self._server() as (client, _):
            session = client.session(SESSION_ID)
            outcomes = {receipt.id: await session.wait(receipt.id) for receipt in receipts}
            await self._tell_log(session)
        await self._tell_ledger()

        await self._heading("4", "Check the log against the bank")
        verdicts = judge(self._log, self._ledger(), outcomes)
        for claim, held in verdicts.items():
            await self._say(("   ✓ ", "green") if held else ("   ✗ NOT SO: ", "red"), claim)
        out.line()
        if not all(verdicts.values()):
            raise Unavailable("the guarantee did not hold, which is a bug in Tercet: please report the output above")
        out.line("Next, try ", ("tercet chat", "cyan"), ", or ", ("tercet serve", "cyan"), " for the web console.")
        return 0

    @asynccontextmanager
    async def _server(self) -> AsyncIterator[tuple[Sessions, int]]:
        """A client of a new server, and its process id. Leaving the block sends it SIGKILL."""
        token, log = secrets.token_hex(16), self._folder / "server.log"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TERCET_")}
        options = ["--data", "data", "--port", "0", "--app", "tercet.cli.demo_app:agent"]
        with log.open("w") as errors:
            server = await trio.lowlevel.open_process(
                [sys.executable, "-m", "tercet", "serve", *options],
                cwd=self._folder,
                env=environment | {"TERCET_TOKEN": token},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        assert server.stdout is not None
        try:
            output = b""
            while b"\n" not in output:
                if not (more := await server.stdout.receive_some()):
                    raise Unavailable(f"the demo's server did not start: {log.read_text(errors='replace')[-500:]}")
                output += more
            async with tercet.connect(output.decode().splitlines()[0].split()[-1], token=token) as client:
                yield client, server.pid
        finally:
            server.kill()
            with trio.CancelScope(shield=True):
                await server.wait()
                await server.stdout.aclose()

    def _ledger(self) -> list[str]:
        path = self._folder / LEDGER
        return path.read_text().splitlines() if path.exists() else []

    async def _tell_log(self, session: SessionHandle) -> None:
        for event in await session.events(after=self._log[-1].seq if self._log else 0, limit=1000):
            self._log.append(event)
            if detail := self._describe(data_of(event)):
                await self._say((f"{event.seq:5}  {event.type.removeprefix(events.PREFIX):17}", "dim"), *detail)

    def _describe(self, data: events.EventData | None) -> list[Span]:
        match data:
            case events.PromptAdmitted(synthetic=True):
                return [('"Continue…", from Tercet: check before you repeat it', "yellow")]
            case events.PromptAdmitted():
                return [f'"{data.text}"', (" queued" if data.delivery == "queue" else "", "dim")]
            case events.ToolCalled():
                arguments = ", ".join(f"{name}={value}" for name, value in data.arguments.items())
                self._tools[data.call_id] = f"{data.name}({arguments})"
            case events.ToolStarted():
                return [(self._tools[data.call_id], "cyan")]
            case events.ToolSucceeded():
                return [one_line(data.output, 54)]
            case events.ToolFailed():
                return [(data.error + (": outcome unknown" if data.unknown else ""), "yellow")]
            case events.StepRecovered():
                return [("the session carries on by itself", "yellow")]
            case events.StepEnded(final=True):
                return [(f'"{text_of(data.parts)}"', "green")]
        return []

    async def _tell_ledger(self) -> None:
        ledger = self._ledger()
        await self._say(
            (f"{'':7}{'at the bank':17}{'; '.join(ledger)}", "bold"), (f" ({counted(len(ledger), 'charge')})", "dim")
        )

    async def _heading(self, number: str, text: str) -> None:
        self._out.line()
        await self._say((f"{number}  ", "cyan"), (text, "bold"))

    async def _say(self, *spans: Span) -> None:
        self._out.line(*spans)
        await trio.sleep(PAUSE_SECONDS if self._out.is_terminal else 0)
