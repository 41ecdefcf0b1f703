"""What a tool is given: who it runs for, its key, and the means to wait."""

import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol

from attrs import field, frozen

from tercet.schema.calls import FileChange
from tercet.schema.errors import InvalidParams
from tercet.schema.host import Deps, HostContext
from tercet.schema.json import Json, JsonObject
from tercet.schema.keyed_state import KeyedState
from tercet.schema.maps import MAX_CONCURRENCY, Map
from tercet.schema.values import Outcome
from tercet.tools.durable import Durable
from tercet.tools.steps import key_suffix
from tercet.workspace.sandbox.settings import Sandbox
from tercet.workspace.workspace import Command, Workspace


class Named(Protocol):
    """An agent or a tool."""

    @property
    def name(self) -> str: ...


class AgentLike(Named, Protocol):
    """A `tercet.Agent`, as far as a tool needs to know it."""

    @property
    def tools(self) -> Sequence[Named]: ...


class FileRecord(Protocol):
    """What a session has read and changed."""

    async def versions(self, path: str) -> Sequence[FileChange]: ...

    async def edited(self) -> tuple[str, ...]: ...


class SessionCommands(Protocol):
    """What a session's commands leave running, as one of its calls sees it."""

    def sandbox_in(self, workspace: Workspace) -> str:
        """The name of the session's sandbox, which will be ended with the session."""

    async def start(self, workspace: Workspace, command: Command, sandbox: Sandbox | None) -> None: ...

    async def stop(self, call_id: str) -> bool: ...

    async def output(self, call_id: str) -> str | None: ...


async def _nothing_stored(call_id: str) -> str | None:
    return None


@frozen(kw_only=True)
class ToolContext(HostContext[Deps]):
    """What a tool is told about the call that it is running for. Add a parameter of this type to get it.

    `ToolContext[Pool]` says that `deps` is a `Pool`.

    The async methods are for a tool declared with `durable=True`, and raise `InvalidParams` in any other. Such a tool
    runs again from the top after each wait or crash, and these methods then return what they returned before. So put
    its side effects in `step`.

    Attributes:
        session_id: The session that makes the call.
        call_id: The call's id.
        epoch: A number that grows each time a process takes the session over. A service can use it to refuse a process
            that has been replaced.
        repeats: If this call repeats one whose effect may stand, that call's id. The two have the same
            `idempotency_key`.
        state: The runtime's saved JSON values, by namespace and key.
        agent: The name of the agent that the session is running.
        owner: The session's owner, if it has one.
        metadata: The session's metadata, overlaid by that of the latest prompt unless a gateway's user sent it. So it
            always comes from your application.
        prompt_metadata: The latest prompt's own metadata, whoever sent it.
        deps: The object that was given to `open_runtime` as `deps`.
        sessions: The runtime, to reach other sessions. It is not limited to this owner's.
    """

    session_id: str
    call_id: str
    _idempotency_key: str
    epoch: int
    state: KeyedState = field(repr=False)
    repeats: str | None = None
    _stored_output: Callable[[str], Awaitable[str | None]] = field(
        default=_nothing_stored, repr=False, eq=False, alias="_stored_output"
    )
    _durable: Durable | None = field(default=None, repr=False, eq=False, alias="_durable")
    _show: Callable[[str], None] | None = field(default=None, repr=False, eq=False, alias="_show")
    _files: FileRecord | None = field(default=None, repr=False, eq=False, alias="_files")
    _commands: Callable[[], SessionCommands] | None = field(default=None, repr=False, eq=False, alias="_commands")
    _has_shown: Callable[[str], bool] | None = field(default=None, repr=False, eq=False, alias="_has_shown")
    _keep: Callable[[FileChange], None] | None = field(default=None, repr=False, eq=False, alias="_keep")

    @property
    def idempotency_key(self) -> str:
        """A key to pass to the service that has the side effect, so that it can recognise a repeat.

        It stays the same when an unknown, unfinished or reverted call is repeated, unless that call has undone its
        work. Read inside a step's function, it is that step's own.
        """
        if (of_step := key_suffix(self.call_id)) or self._durable is None:
            return self._idempotency_key + of_step
        return self._durable.read_key(self._idempotency_key)

    def progress(self, text: str) -> None:
        """Show live output to the subscribers that ask for it. Any tool may call this, from any thread.

        Args:
            text: The next piece of output. It is not stored, and the model does not see it.

        Raises:
            InvalidParams: `text` is not a string.
        """
        if not isinstance(text, str):
            raise InvalidParams(f"progress takes a string, not {type(text).__name__}")
        if self._show is not None and text:
            self._show(text)

    async def step(self, name: str, function: Callable[..., Any], /, *args: object, idempotent: bool = False) -> Json:
        """Run a function at most once, and save its result or its error for later runs of the tool.

        Args:
            name: By this a later run finds the step in the log. If a deploy renames it, open calls park for `code`.
            function: An async function, or a plain one, which runs in a thread. It may return whatever a tool may, and
                cannot itself wait or take a step.
            *args: Its arguments.
            idempotent: Whether it is safe to run again after a crash has cut it off.

        Returns:
            The JSON form of what the function returned, the same at every run.

        Raises:
            EffectUnknown: A crash cut the step off, and it is not `idempotent`.
            Interrupted: The session was stopped.
            Exception: What the function raised, with its class, its message and the attributes that JSON can carry.
        """
        return await self._durable_for("step").step(name, function, args, idempotent, sys._getframe(1).f_code)

    async def sleep(self, seconds: float) -> None:
        """Wait for a time. The wait survives restarts, and holds no task. A stop raises `Interrupted`.

        Args:
            seconds: How long to wait.
        """
        await self._durable_for("sleep").sleep(seconds)

    async def wait_for(
        self,
        name: str,
        *,
        request: Json = None,
        timeout: float | None = None,
        interruptible: bool = False,
        from_user: bool = False,
    ) -> Json:
        """Wait until `session.signal` sends a signal. The wait survives restarts. A stop raises `Interrupted`.

        Args:
            name: The signal's name. One that was sent before the wait began counts too.
            request: JSON to show to whoever must answer.
            timeout: The most seconds to wait. The default is no limit.
            interruptible: Whether a prompt that steers the session ends the wait.
            from_user: Whether the session's owner may send the signal through a gateway.

        Returns:
            The signal's value.

        Raises:
            WaitEnded: No signal came. Its `reason` is `"timeout"` or `"prompt"`.
        """
        return await self._durable_for("wait_for").wait_for(name, request, timeout, interruptible, from_user)

    async def run_agent(self, agent: AgentLike | str, text: str) -> Outcome:
        """Give a task to another agent, in a child session, and wait until it ends.

        The wait survives restarts. A stop reaches the child first, and then raises `Interrupted` here.

        Args:
            agent: One of the runtime's agents, or its name.
            text: The child's prompt. It sees nothing else of this conversation.

        Returns:
            How the child ended, with its answer. Its failure is not raised, so check `status`.
        """
        return (await self._durable_for("run_agent").map(Map.of(agent, [text], 1, 0)))[0]

    async def run_agents(self, agent: AgentLike | str, texts: Sequence[str]) -> list[Outcome]:
        """Give several tasks to another agent at once, as `run_agent` does, and wait until all have ended.

        Args:
            agent: One of the runtime's agents, or its name.
            texts: A prompt for each child session. Up to 1,024 run at once.

        Returns:
            How each child ended, in the order of `texts`.
        """
        return await self._durable_for("run_agents").map(Map.of(agent, texts, MAX_CONCURRENCY, 0))

    async def map(
        self,
        target: Named | Callable[..., Any] | str,
        items: Iterable[str] | Iterable[JsonObject],
        *,
        concurrency: int = 16,
        retries: int = 0,
    ) -> list[Outcome]:
        """Run a child session for each item, a few at a time, and wait until all have ended.

        The wait survives restarts. A stop reaches the children first, and then raises `Interrupted` here.

        Args:
            target: One of the runtime's agents, or one of this agent's tools, or its name.
            items: For an agent, a prompt for each child. For a tool, the arguments of each call, which asks no model.
            concurrency: How many children run at once, up to 1,024.
            retries: How often a child that fails goes on, or makes its call again. A call whose outcome is unknown is
                made again only if its tool is idempotent.

        Returns:
            How each child ended, in the order of `items`. A failure is not raised, so check each `status`.

        Raises:
            InvalidParams: There is no such target, or it cannot take one of the items. No child has started.
            LimitExceeded: The tree would have more than 100,000 sessions. No child has started.
        """
        return await self._durable_for("map").map(Map.of(target, items, concurrency, retries))

    def _durable_for(self, method: str) -> Durable:
        if self._durable is None:
            raise InvalidParams(f"context.{method} needs a durable tool: declare it with @tercet.tool(durable=True)")
        return self._durable
