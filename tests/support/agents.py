"""An agent whose model and tools a test directs, and ways to read what a session did.

stage.script = [call("effect", label="a"), hold := Hold("done")]
await session.prompt("go")
await hold.reached.wait()  # the second step is in flight until hold.release()
"""

import trio

import tercet
from support.bodies import pause
from tercet.testing import Call


def call(name, /, **arguments):
    return Call(name, arguments)


class Hold:
    """Keeps a step or a tool in flight until `release`. A step streams `text` first, and ends with `then`.

    With `slow_cleanup` it outlasts its cancellation until it is released.
    """

    def __init__(self, then="done", *, text="", slow_cleanup=False):
        self.then, self.text, self._slow_cleanup = then, text, slow_cleanup
        self.reached, self.cancelled, self._released = trio.Event(), trio.Event(), trio.Event()

    def release(self):
        self._released.set()

    async def wait(self):
        self.reached.set()
        try:
            await self._released.wait()
        except trio.Cancelled:
            self.cancelled.set()
            if self._slow_cleanup:
                with trio.move_on_after(20, shield=True):
                    await self._released.wait()
            raise


class Stage:
    """A model that plays `script` and then `default`, with tools that write each run in `effects`.

    A line of the script is text, a `Call`, a list of those, an `Answer`, an exception, a `Hold`, or a function from the
    request to any of these.
    """

    def __init__(self, name="stage"):
        self.name, self.context_window = name, None
        self.script, self.default = [], "done"
        self.requests, self.effects, self.contexts = [], [], []
        self._holds = {}

    def hold(self, label, **options):
        """Holds the next run of a tool with this label, after its effect."""
        self._holds[label] = Hold(**options)
        return self._holds[label]

    def agent(self, **options):
        async def effect(label: str, context: tercet.ToolContext) -> str:
            """Has an effect."""
            self.effects.append(label)
            self.contexts.append(context)
            if label in self._holds:
                await self._holds.pop(label).wait()
            return f"did {label}"

        async def emit(text: str, times: int = 1) -> str:
            """Returns text."""
            return text * times

        async def broken() -> str:
            """Raises."""
            raise ValueError("out of order")

        tools = [
            effect,
            tercet.tool(name="guarded")(effect),
            tercet.tool(name="forbidden")(effect),
            tercet.tool(name="repeatable", idempotent=True)(effect),
            tercet.tool(name="hasty", timeout=0.01)(effect),
            emit,
            broken,
        ]
        permissions = {"guarded": "ask", "forbidden": "deny"}
        return tercet.Agent(**{"model": self, "tools": tools, "permissions": permissions, **options})

    @property
    def prompts(self):
        """The user messages of each request."""
        return [[each.text for each in request.messages if each.role == "user"] for request in self.requests]

    async def stream(self, request):
        self.requests.append(request)
        await pause(0)
        line, streamed = self.script.pop(0) if self.script else self.default, ""
        if callable(line):
            line = line(request)
        if isinstance(line, Hold):
            request.live.text(streamed := line.text)
            await line.wait()
            line = line.then
        if isinstance(line, BaseException):
            raise line
        if isinstance(line, tercet.Answer):
            return line
        items = line if isinstance(line, list) else [line]
        text = "".join(item for item in items if isinstance(item, str))
        calls = [item for item in items if isinstance(item, Call)]
        request.live.text(text)
        parts = [tercet.TextPart(streamed + text)] if streamed + text else []
        return tercet.Answer((*parts, *calls), "tool_calls" if calls else "stop")


async def ask(session, text="go", **options):
    """Prompts, and returns the outcome."""
    return await session.wait((await session.prompt(text, **options)).id)


def is_handing_over(runtime):
    """A stop reaches the drains some ticks after it is asked for."""
    return all(drain._inbox.is_handing_over for drain in runtime._core.sessions.drains.values())


async def log(session):
    events = []
    while True:
        page = await session.events(after=len(events), limit=1000)
        events += page
        if not page.more:
            return events


async def tags(session):
    return [event.type.removeprefix("session.") for event in await log(session)]


async def data_of(session, tag):
    return [event.data for event in await log(session) if event.type == f"session.{tag}"]


async def until(session, tag, *, after=0, **fields):
    """Waits for the first event of a type whose data has these fields."""
    async with session.subscribe(after=after) as stream:
        async for item in stream:
            if getattr(item, "type", None) == f"session.{tag}" and fields.items() <= item.data.items():
                return item
    raise AssertionError(f"the subscription ended before {tag}")


async def transcript(session):
    return [(message.role, message.text) for message in await session.messages(limit=1000)]


async def tool_parts(session):
    messages = await session.messages(limit=1000)
    return [part for message in messages for part in message.parts if isinstance(part, tercet.ToolPart)]


async def family(sessions, parent=None):
    """Every session, each before its descendants."""
    children = await sessions.list_sessions(parent=parent)
    return [each for child in children for each in (child, *await family(sessions, child.id))]


async def pending(session):
    return [(each.text, each.held) for each in await session.inputs()]
