"""The contract of a model adapter: what a session must do when its provider answers, breaks off or refuses."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import get_args

from attrs import frozen

from tercet.agents.agent import Agent
from tercet.models.model import Model
from tercet.runtime.runtime import open_runtime
from tercet.schema.errors import InvalidParams
from tercet.schema.messages import Usage
from tercet.schema.money import Budget
from tercet.schema.session_handle import SessionHandle
from tercet.testing.fake_provider import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Protocol, Scene, open_provider
from tercet.tools.tool import ToolContext

STALL_SECONDS = 0.5
BUDGET_TOKENS = 3000
_DONE = Scene(text="Done.")
_ARGUMENTS = '{"older_than_days": 90}'
_USAGE = Usage(INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)
_ALL: tuple[Protocol, ...] = get_args(Protocol)


@frozen
class Case:
    """The provider plays `scene` at the first request, and then answers.

    `errors` are the types that the first step may fail with. `ending` is the reason of the outcome, or its error.
    """

    rule: str
    scene: Scene
    errors: tuple[str, ...] = ()
    requests: int = 1
    ending: str = "answer"
    purged: tuple[int, ...] = ()
    usage: Usage | None = None
    protocols: tuple[Protocol, ...] = _ALL
    budget: Budget | None = None


def _retried(rule: str, scene: Scene, *errors: str) -> Case:
    return Case(rule, scene, errors, requests=2)


def _final(rule: str, scene: Scene, error: str, protocols: tuple[Protocol, ...] = _ALL) -> Case:
    return Case(rule, scene, (error,), ending=error, protocols=protocols)


_CUT = ("connection", "server")
_OPENAI: tuple[Protocol, ...] = ("chat", "responses")
_TOO_LONG = Scene(status=400, code="context_length_exceeded", text="prompt is too long: 9 tokens > 8 maximum")
CASES = (
    Case("usage counts all input, cached or not", _DONE, usage=_USAGE),
    Case("a whole call runs", Scene(arguments=_ARGUMENTS), requests=2, purged=(90,)),
    Case("an answer at the limit says so", Scene(text="Do", ending="length"), ending="length", usage=_USAGE),
    Case("a call at the limit does not run", Scene(arguments="", ending="length"), requests=2),
    Case(
        "a deadline for reasoning is a limit",
        Scene(text="Do", ending="length", code="reasoning_deadline_exceeded"),
        ending="length",
        protocols=("responses",),
    ),
    Case("a budget's limit of output is sent", _DONE, budget=Budget(tokens=BUDGET_TOKENS)),
    _retried("text that ends early is asked for again", Scene(text="Do", ending="cut"), *_CUT),
    _retried("a call that ends before its arguments does not run", Scene(arguments="", ending="cut"), *_CUT),
    _retried("a call with no end of its stream does not run", Scene(arguments=_ARGUMENTS, ending="cut"), *_CUT),
    _retried("a broken connection is retried", Scene(arguments="", ending="broken"), *_CUT),
    _retried("an error in the stream is retried", Scene(arguments="", ending="error", code="server_error"), "server"),
    _retried("HTTP 429 is a rate limit", Scene(status=429, code="rate_limit_error"), "rate_limit"),
    _retried("HTTP 500 is retried by Tercet alone", Scene(status=500, code="api_error"), "server"),
    Case(
        "usage counts though the stream breaks",
        Scene(ending="cut"),
        _CUT,
        requests=2,
        usage=Usage(INPUT_TOKENS, 1, CACHED_TOKENS),
        protocols=("anthropic",),
    ),
    _final("HTTP 401 is about the key", Scene(status=401, code="authentication_error"), "authentication"),
    _final("no credit is no rate limit", Scene(status=429, code="insufficient_quota"), "quota", _OPENAI),
    _final("an overflow is named", _TOO_LONG, "context_overflow"),
    _final("a safety stop is final", Scene(status=403, code="misalignment_policy_violation"), "policy", _OPENAI),
    _final("so is one in the stream", Scene(text="Do", ending="error", code="cyber_policy"), "policy", _OPENAI),
)


async def check_model(make_model: Callable[[str], Model], protocol: Protocol) -> None:
    """Check a model adapter against a fake provider that answers, breaks off, thinks in silence and refuses.

    Each case is a session in a temporary runtime on the caller's loop. It takes a few seconds, and uses only loopback.

    Args:
        make_model: Takes the fake provider's base URL, and returns a model that sends its requests there.
        protocol: What the model speaks: `"chat"` for Chat Completions, `"responses"` or `"anthropic"`.

    Raises:
        AssertionError: The model breaks the contract. The message lists each rule and what happened.
        InvalidParams: The protocol is none of those.
    """
    if protocol not in _ALL:
        raise InvalidParams(f"protocol must be one of {', '.join(_ALL)}, not {protocol!r:.60}")
    trial = _Trial([case for case in CASES if protocol in case.protocols])
    with open_provider(protocol, trial.scene_for) as url, tempfile.TemporaryDirectory() as folder:
        agent = Agent(model=make_model(url), tools=[trial.purge])
        breaches = await trial.run(agent, folder)
        if protocol != "chat" and not await _may_think(agent, folder):
            breaches.append("silent thinking is no stall: call request.report_thinking")
    if breaches:
        raise AssertionError("The model breaks the contract:\n" + "\n".join(f"- {each}" for each in breaches))


class _Trial:
    def __init__(self, cases: list[Case]) -> None:
        self._cases = cases
        self._bodies: dict[int, list[str]] = defaultdict(list)
        self._purged: dict[str, list[int]] = defaultdict(list)

    def scene_for(self, body: str) -> Scene:
        if (named := re.search(r"Case (\d+)\.", body)) is None:
            return Scene(text="Done.", silent_seconds=2 * STALL_SECONDS)
        self._bodies[number := int(named[1])].append(body)
        return self._cases[number].scene if len(self._bodies[number]) == 1 else _DONE

    async def purge(self, context: ToolContext, older_than_days: int = 0) -> str:
        """Delete old records."""
        self._purged[context.session_id].append(older_than_days)
        return "Purged."

    async def run(self, agent: Agent, folder: str) -> list[str]:
        breaches: list[str] = []
        async with open_runtime(folder, [agent]) as runtime:
            sessions = [await runtime.create_session(budget=case.budget) for case in self._cases]
            receipts = [await session.prompt(f"Case {number}.") for number, session in enumerate(sessions)]
            for number, (session, receipt) in enumerate(zip(sessions, receipts, strict=True)):
                faults = list(await self._faults(number, session, receipt.id))
                breaches += [f"{self._cases[number].rule}: {'; '.join(faults)}"] if faults else []
        return breaches

    async def _faults(self, number: int, session: SessionHandle, input_id: str) -> Iterator[str]:
        case, outcome = self._cases[number], await session.wait(input_id)
        first = next(message for message in await session.messages() if message.role == "assistant")
        bodies, error = self._bodies[number], first.error
        limits = [int(each) for body in bodies for each in re.findall(r'"max_\w*tokens": ?(\d+)', body)]
        ending = outcome.error.type if outcome.error else outcome.reason
        purged = tuple(self._purged[session.id])
        checks = {
            f"the first step ended with {error or 'no error'}": (error and error.type) in (case.errors or (None,)),
            f"{len(bodies)} requests were made": len(bodies) == case.requests,
            f"the work ended with {ending}": ending == case.ending,
            f"the tool ran with {purged}": purged == case.purged,
            f"the usage was {first.usage}": case.usage in (None, first.usage),
            f"the limits of output were {limits}": not case.budget or 0 < max(limits, default=0) < BUDGET_TOKENS,
        }
        return (fault for fault, holds in checks.items() if not holds)


async def _may_think(agent: Agent, folder: str) -> bool:
    async with open_runtime(folder, [agent], stall_timeout_seconds=STALL_SECONDS) as runtime:
        session = await runtime.create_session()
        return (await session.wait((await session.prompt("Think.")).id)).status == "completed"
