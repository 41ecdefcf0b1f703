"""An agent and its user. Both tell `note` what the world has seen: each acknowledgement, and each effect.

The same code runs before the cut and after it. Its ids are fixed, so what it sends again is an exact retry.
"""

import contextlib
from pathlib import Path

import trio

import tercet
from tercet.testing import Call, ScriptedModel

DATA, WORK, BACKUP = Path("home/store/data"), Path("work"), Path("backups/copy.sqlite3")
OLD_TEXT, NEW_TEXT = "old line\n" * 700, "a new line\n" * 900
SAMPLE_SESSIONS = ("ses_step", "ses_tool", "ses_waiting")
"""Those of the stored sample that have unfinished work."""


def open_runtime(root, note, data=DATA):
    async def charge(context: tercet.ToolContext, label: str = "") -> str:
        """Must not happen twice."""
        note("effect", context.session_id, label)
        return "charged"

    async def refund(context: tercet.ToolContext, label: str = "") -> str:
        """Needs approval."""
        return await charge(context, label)

    @tercet.tool(durable=True)
    async def ship(context: tercet.ToolContext, label: str) -> str:
        """Takes a step on each side of a signal."""
        await context.step("pack", charge, context, f"{label} packed")
        await context.wait_for(label)
        return await context.step("send", charge, context, f"{label} sent")

    # The stored sample's sessions belong to an agent of this name.
    agent = tercet.Agent(
        name="shop",
        model=ScriptedModel(_answer),
        tools=[charge, refund, ship, *(tool for tool in tercet.builtin_tools if tool.name == "write")],
        permissions={"refund": "ask", "write": "allow"},
    )
    return tercet.open_runtime(root / data, [agent], directory=root / WORK)


def _answer(request):
    """Makes the call that the latest `call TOOL ARGUMENT` asks for, once, so that any repeat is the runtime's."""
    for message in reversed(request.messages):
        if any(isinstance(part, tercet.ToolPart) for part in message.parts):
            break
        if message.role == "user" and message.text.startswith("call "):
            _, name, argument = message.text.split()
            return Call(name, {"path": argument, "content": NEW_TEXT} if name == "write" else {"label": argument})
    return "done"


class User:
    def __init__(self, runtime, note):
        self.runtime, self.note = runtime, note

    async def converse(self, session_id, prompts):
        """`prompts` has each text by its id. Raises unless each completes, and the session comes to rest."""
        session = await self.runtime.create_session(session_id)
        self.note("session", session_id)
        seen = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._follow, session, seen)
            for id, text in prompts.items():
                self.note("sending", session_id, id, text)
                await session.prompt(text, id=id)
                self.note("prompt", session_id, id)
                outcome = await session.wait(id)
                assert (outcome.status, outcome.text) == ("completed", "done"), f"{id} ended as {outcome}"
            await session.wait()
            last = (await session.get()).seq
            while len(seen) < last:
                await trio.sleep(0.001)
            nursery.cancel_scope.cancel()

    async def hold(self, session_id, id):
        await self.runtime.session(session_id).prompt("For later.", id=id, resume=False)
        self.note("prompt", session_id, id)

    async def set(self, key, value):
        entry = await self.runtime.state.set("app", key, value)
        self.note("state", key, entry.version, value)

    async def _follow(self, session, seen):
        async with session.subscribe() as stream:
            async for event in stream:
                if isinstance(event, tercet.Event):
                    self.note("event", session.id, event.id)
                    await self._react(session, event)
                    seen.append(event)

    async def _react(self, session, event):
        if event.type == "session.permission.asked":
            with contextlib.suppress(tercet.Conflict):
                await self.runtime.reply_permission(event.data["id"], "once")
                self.note("approval", session.id, event.data["id"])
        elif event.type == "session.tool.parked" and event.data["kind"] == "signal":
            await session.signal(event.data["name"], id=event.data["name"])
            self.note("signal", session.id, event.data["name"])
