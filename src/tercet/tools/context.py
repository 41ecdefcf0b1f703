"""What a tool is given: who it runs for, its key, and the means to wait."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from tercet.schema.calls import FileChange
from tercet.schema.errors import InvalidParams
from tercet.schema.host import Deps, HostContext
from tercet.schema.json import Json
from tercet.schema.keyed_state import KeyedState
from tercet.schema.values import Outcome
from tercet.tools.durable import Durable, key_suffix

if TYPE_CHECKING:
    from tercet.agents.agent import Agent


async def _nothing_stored(call_id: str) -> str | None:
    return None


@frozen(kw_only=True)
class ToolContext(HostContext[Deps]):
    """The call that a tool is serving.

    `repeats` is the id of the unknown call whose `idempotency_key` it has.
    `epoch` grows each time the session is claimed, so that a service can refuse a node that has been replaced.
    `ToolContext[Pool]` says that `deps` is a `Pool`.

    The async methods are for a tool that is `durable`. Its body runs again from the top after each wait or crash, and
    what it has already done returns from the log. So its effects belong in steps.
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
    _versions: Callable[[str], Awaitable[Sequence[FileChange]]] | None = field(
        default=None, repr=False, eq=False, alias="_versions"
    )
    _has_shown: Callable[[str], bool] | None = field(default=None, repr=False, eq=False, alias="_has_shown")
    _keep: Callable[[FileChange], None] | None = field(default=None, repr=False, eq=False, alias="_keep")

    @property
    def idempotency_key(self) -> str:
        """Pass it to the service that has the effect. It stays the same when an unknown call is repeated.

        Inside a step, it is that step's own.
        """
        return self._idempotency_key + key_suffix(self.call_id)

    def progress(self, text: str) -> None:
        """Shows text to the subscribers that ask for it. It is not stored. Any tool may call it, from any thread."""
        if not isinstance(text, str):
            raise InvalidParams(f"progress takes a string, not {type(text).__name__}")
        if self._show is not None and text:
            self._show(text)

    async def step(self, name: str, function: Callable[..., Any], /, *args: object, idempotent: bool = False) -> Json:
        """Runs a plain or async function at most once, and stores its JSON result or its error.

        Raises:
            EffectUnknown: A crash cut the step off. One that is `idempotent` runs again instead.
            Exception: What the function raised, with its class and its message but no other attributes.
        """
        return await self._or_refuse("step").step(name, function, args, idempotent)

    async def sleep(self, seconds: float) -> None:
        """Parks the call for that long."""
        await self._or_refuse("sleep").sleep(seconds)

    async def wait_for(
        self,
        name: str,
        *,
        request: Json = None,
        timeout: float | None = None,
        interruptible: bool = False,
        from_user: bool = False,
    ) -> Json:
        """Parks the call until a signal of that name comes, and returns its value.

        Args:
            request: JSON to show to whoever must answer.
            timeout: In seconds.
            interruptible: A steer ends the wait.
            from_user: The session's owner may send the signal through a gateway.

        Raises:
            WaitEnded: Its `reason` is `timeout` or `prompt`.
        """
        return await self._or_refuse("wait_for").wait_for(name, request, timeout, interruptible, from_user)

    async def run_agent(self, agent: "Agent | str", text: str) -> Outcome:
        """Runs one of the runtime's agents in a child session, and parks the call until that ends."""
        return (await self._or_refuse("run_agent").run_agents(agent, [text]))[0]

    async def run_agents(self, agent: "Agent | str", texts: Sequence[str]) -> list[Outcome]:
        """Runs a child for each text, all together, and returns their outcomes in order."""
        return await self._or_refuse("run_agents").run_agents(agent, texts)

    def _or_refuse(self, method: str) -> Durable:
        if self._durable is None:
            raise InvalidParams(f"context.{method} needs a durable tool: declare it with @tercet.tool(durable=True)")
        return self._durable
