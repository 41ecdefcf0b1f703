"""The simulated agent: a model that answers and fails at random, and tools that write each run into the ledger."""

import itertools
import random
from contextlib import contextmanager

import trio

import tercet
from simulation import orders
from simulation.pace import Provider
from support import journeys
from support.files import NOTES
from support.ledger import Bill, Effect, holds_unsettled_call
from support.waiting import together
from tercet.actors.session.compaction import tokens_of
from tercet.actors.session.live import LiveStep
from tercet.testing import Call
from tercet.user_code import CLEANUP_SECONDS

FATAL_SESSION = "ses_fatal"
FORBIDDEN = "Forbidden."
LONGEST_WAIT_SECONDS = 4
MAX_FATAL_CRASHES = 15
"""Far past any recovery bound. It ends a run in which the bound is broken."""
STALL_TIMEOUT_SECONDS = 3
LONGEST_STEP_SECONDS = 0.5
LONGEST_TOOL_SECONDS = 2
TOOL_TIMEOUT_SECONDS = 4
TROUBLES = ("hang", "swallow", GeneratorExit, KeyboardInterrupt, tercet.EffectUnknown)
FAILURES = ("rate_limit", "server", "connection", "authentication", "context_overflow", "policy")


def make_agents(world):
    """The first is the default, and each may hand tasks to the next."""

    async def act(name, context):
        effect = Effect.of(name, context)
        world.ledger.contexts.append(context)
        trouble = world.random.choice(TROUBLES) if world.strikes("tool misbehaves") else None
        is_item = world.has_plans and "-" in context.session_id
        trouble = tercet.EffectUnknown if is_item and world.chance(0.15) else trouble
        # An interrupt returns once such a tool is abandoned, though it goes on.
        with _at_work(world, None if trouble == "swallow" else context.session_id):
            await world.pause(LONGEST_TOOL_SECONDS / 2)
            await _unless_dead(world)
            world.ledger.effects.append(effect)
            world.note(f"{context.session_id} runs {name} for {context.call_id}")
            await world.pause(LONGEST_TOOL_SECONDS / 2)
            if trouble in ("hang", "swallow"):
                with trio.CancelScope(shield=trouble == "swallow"):
                    await trio.sleep(TOOL_TIMEOUT_SECONDS + CLEANUP_SECONDS + 3)
        if isinstance(trouble, type):
            raise trouble("the tool gave up")
        if world.chance(0.25 if is_item else 0.05):
            raise ValueError("the tool broke")
        if world.has_history and world.chance(0.15):
            return effect.result + "\n" * 2100
        if world.has_history and world.chance(0.1):
            return f"{effect.result} {FORBIDDEN}"
        return [effect.result, NOTES] if world.chance(0.05) else effect.result

    async def ordered(label: int, context: tercet.ToolContext) -> str:
        """Overlaps no other."""
        return await act("ordered", context)

    async def effect(label: int, context: tercet.ToolContext) -> str:
        """Must not happen twice."""
        return await act("effect", context)

    async def repeatable(label: int, context: tercet.ToolContext) -> str:
        """May be repeated."""
        return await act("repeatable", context)

    async def guarded(label: int, context: tercet.ToolContext) -> str:
        """Needs approval."""
        return await act("guarded", context)

    async def payment(label: int, context: tercet.ToolContext) -> str:
        """Asks a person if its outcome is unknown."""
        return await act("payment", context)

    async def take_step(run):
        with _at_work(world, run.session_id):
            await world.pause(LONGEST_TOOL_SECONDS / 4)
            await _unless_dead(world)
            world.ledger.steps.append(run)
            world.note(f"{run.session_id} takes {run.name} of {run.call_id}")
            await world.pause(LONGEST_TOOL_SECONDS / 4)

    async def trade(context, effect, may_outlast):
        with _at_work(world, None if may_outlast else context.session_id):
            await world.pause(LONGEST_TOOL_SECONDS / 4)
            await _unless_dead(world)
            effect()
            await world.pause(LONGEST_TOOL_SECONDS / 4)

    def journey_with(child_agent):
        async def journey(label: int, context: tercet.ToolContext) -> str:
            """Takes steps, and waits."""
            await world.pause(0.1)
            options = {"act": take_step, "see": world.ledger.sights.append, "together": together}
            return await journeys.travel(
                context, f"{world.seed}/{label}", longest_wait=LONGEST_WAIT_SECONDS, child_agent=child_agent, **options
            )

        return tercet.tool(journey, durable=True)

    def delegate_to(child_agent):
        async def delegate(task: int, context: tercet.ToolContext) -> str:
            """Asks a child, which may want to pay for what another has."""
            if child_agent and (await context.run_agents(child_agent, [f"Task {task}"]))[0].status != "completed":
                raise tercet.ToolError("The child gave no answer.")
            return "delegated"

        return tercet.tool(delegate, durable=True)

    def fan_to(child_agent):
        async def fan(label: int, context: tercet.ToolContext) -> list:
            """Maps a tool, or an agent, over a few items."""
            choices = random.Random(f"{world.seed}/{label}")
            target = choices.choice(["effect", "repeatable", "guarded", "payment", *[child_agent or "effect"] * 2])
            labels = [10_000 + 10 * label + number for number in range(choices.randint(2, 4))]
            items = [f"Item {each}" if target == child_agent else {"label": each} for each in labels]
            window, retries = choices.randint(1, 2), choices.randint(0, 2)
            return [each.status for each in await context.map(target, items, concurrency=window, retries=retries)]

        return tercet.tool(fan, durable=True)

    async def aside(label: int, context: tercet.ToolContext) -> str:
        """Runs in the background."""
        return await act("aside", context)

    def plans_with(child_agent):
        in_background = tercet.tool(aside, background=True, timeout=TOOL_TIMEOUT_SECONDS)
        return [fan_to(child_agent), in_background] if world.has_plans else []

    async def fatal(label: int, context: tercet.ToolContext) -> str:
        """Ends the process."""
        await _unless_dead(world)
        effect = Effect.of("fatal", context)
        world.ledger.effects.append(effect)
        if world.struck["fatal session"] < MAX_FATAL_CRASHES:
            world.strike("fatal session")
            world.process.crash()
            await trio.sleep_forever()
        return effect.result

    async def weather(scope):
        await world.pause(0.1)
        if world.chance(0.05):
            raise OSError("no forecast")
        return ("rain", "sun", None)[int(trio.current_time()) // 3 % 3]

    tools = (effect, tercet.tool(repeatable, idempotent=True), guarded, tercet.tool(ordered, sequential=True))
    tools = [*map(tercet.tool(timeout=TOOL_TIMEOUT_SECONDS), (*tools, tercet.tool(payment, on_unknown="ask"))), fatal]
    tools += [each for each in orders.Shop(world, trade).tools() if each.name in world.shop] if world.shop else []
    labels = itertools.count()
    first = _Script(world, "scripted", labels, tercet.Price(2, "7.5", cache_read="0.2", cache_write="2.5"))
    second = _Script(world, "other", labels, tercet.Price("0.3", 1))
    common = {
        "model": tercet.Fallback(first, second) if world.has_fallback else first,
        "output": int if world.is_typed else None,
        "budget": world.budget if world.agents_have_budget else None,
        "hooks": [_Hook(world)] * world.has_hook,
        "permissions": {"guarded": "ask"} | dict.fromkeys(world.shop[:1] * world.chance(0.3), "ask"),
        "approval_timeout": world.random.choice((None, None, None, 1.5, 1.5, 0)),
        "max_steps": world.ledger.max_steps,
        "context": [tercet.ContextSource("weather", weather)] if world.chance(0.3) else [],
    }
    chain = {"default": "helper", "helper": "leaf", "leaf": None}
    return tuple(
        tercet.Agent(name=name, tools=[*tools, journey_with(next), delegate_to(next), *plans_with(next)], **common)
        for name, next in chain.items()
    )


class _Hook:
    def __init__(self, world):
        self._world = world

    async def around_step(self, request, context, proceed):
        return await self.around_call(request, context, proceed)

    async def around_call(self, call, context, proceed):
        await self._meddle()
        result = await proceed()
        await self._meddle()
        return result

    async def _meddle(self):
        await self._world.pause(0.1)
        if self._world.chance(0.03):
            raise ValueError("the hook broke")


class _Script:
    max_output_tokens = 600

    def __init__(self, world, name, labels, price):
        self.name, self.context_window, self.price = name, world.random.choice((None, None, 600)), price
        self._world, self._labels, self._provider = world, labels, Provider(world, name)
        self.max_concurrent = self._provider.max_concurrent
        self.requests_per_minute = self._provider.requests_per_minute

    async def stream(self, request):
        world = self._world
        await trio.lowlevel.checkpoint_if_cancelled()
        await _unless_dead(world)
        world.ledger.model_requests[request.session_id] += 1
        usage, bill = self._bill(request)
        try:
            with self._provider.serving(request.session_id):
                reply = await self._reply(request)
        except tercet.ModelError as error:
            if bill and error.type != "connection" and not request.live.has_heard:
                world.ledger.bills.remove(bill)
            raise
        if isinstance(reply, str):
            request.live.text(reply)
            return tercet.Answer((tercet.TextPart(reply),), usage=usage)
        is_cut = request.session_id != FATAL_SESSION and world.chance(0.08)
        finish = world.random.choice(("length", "refusal", "odd")) if is_cut else "tool_calls"
        return tercet.Answer(tuple(reply), finish, usage)

    def _bill(self, request):
        """The provider bills a request whether or not its answer arrives, unless it refuses it."""
        world = self._world
        seq, reserved = world.reservations[request.session_id]
        if reserved is None:
            return tercet.Usage(1, 0), None
        fixed = [request.system, *(f"{each.name}{each.description}{each.parameters}" for each in request.tools)]
        given = int((sum(map(tokens_of, request.messages)) + sum(len(each) // 4 for each in fixed)) * world.token_ratio)
        most = request.max_output_tokens or self.max_output_tokens
        read = world.random.randint(0, given)
        output = world.random.choice((most, world.random.randint(1, min(most, 40))))
        usage = tercet.Usage(given, output, read, world.random.randint(0, given - read))
        error = max(given - (reserved["tokens"] - most), 0)
        cost_of_error = self.price.of(tercet.Usage(error, 0, 0, error))
        world.ledger.bills.append(
            bill := Bill(request.session_id, given + output, self.price.of(usage), error, cost_of_error, seq, given)
        )
        return usage, bill

    async def _reply(self, request):
        world = self._world
        if any(FORBIDDEN in (getattr(part, "output", "") or "") for each in request.messages for part in each.parts):
            raise tercet.ModelError("invalid_request", "the content filter refused")
        if not request.tools or not isinstance(request.live, LiveStep):
            with _at_work(world, request.session_id):
                await world.pause(LONGEST_STEP_SECONDS)
            return "" if world.chance(0.1) else "A summary."
        if holds_unsettled_call(request):
            world.ledger.unsettled_requests.append(request.session_id)
        world.requests.append(request)
        if world.chance(0.04):
            raise tercet.ModelError(world.random.choice(FAILURES), "the provider refused")
        with _at_work(world, request.session_id):
            request.live.text("Thinking. ")
            await world.pause(LONGEST_STEP_SECONDS)
            if world.chance(0.01):
                await trio.sleep_forever()
        if world.chance(0.01):
            raise GeneratorExit
        if world.chance(0.06):
            raise tercet.ModelError(world.random.choice(FAILURES), "the provider failed")
        if world.has_timers and world.chance(0.05):
            raise tercet.ModelError(
                "rate_limit", "not now", retry_after_seconds=world.random.uniform(0, LONGEST_WAIT_SECONDS)
            )
        calls = [] if request.forced_tool and world.chance(0.8) else self._calls(request)
        if world.is_typed and world.chance(0.15 if calls else 0.8):
            calls.append(Call("final_answer", {"value": world.random.choice((1, 2, 3, "four"))}))
        return calls or "An answer. " * world.random.randint(1, 40)

    def _calls(self, request):
        world = self._world
        if request.session_id == FATAL_SESSION:
            return [Call("fatal", {"label": 0})]
        # It may ask the user first, and repeat a call only after the next prompt.
        latest = [message for message in request.messages if message.role == "assistant"][-2:]
        parts = [part for message in latest for part in message.parts if isinstance(part, tercet.ToolPart)]
        failed = [part for part in parts if part.error and part.name not in ("unheard_of", "final_answer")]
        if failed and world.chance(0.6):
            return [Call(part.name, part.arguments) for part in failed[:3]]
        if world.shop and world.chance(0.85):
            return self._orders(request)
        # The largest count is more than run at once.
        [count] = world.random.choices((0, 1, 2, 3, 18), (45, 30, 15, 9, 1))
        weights = {"effect": 10, "repeatable": 5, "guarded": 5, "ordered": 3, "unheard_of": 1}
        if world.has_waits:
            weights |= {"journey": 20 if count < 18 else 3, "payment": 8}
        # Each result of a background call is answered, so a model that always made more would never rest.
        prompts = [message for message in request.messages if message.role == "user"]
        if world.has_plans and count < 18 and prompts and not prompts[-1].synthetic:
            weights |= {"aside": 25, "fan": 2 if "-" in request.session_id else 8}
        names = world.random.choices(list(weights), list(weights.values()), k=count)
        return [Call(name, {"label": 0 if name == "aside" else next(self._labels)}) for name in names]

    def _orders(self, request):
        """It mostly wants what it wanted first, also after an edit and in a new child, until it sees that it has it."""
        world = self._world
        if request.messages[-1].role == "assistant" and world.chance(0.7):
            return []
        if world.has_waits and "-" not in request.session_id and world.chance(0.5):
            return [Call("delegate", {"task": 0})]
        others = [(world.random.choice(world.shop), world.random.randrange(orders.LABELS)) for _ in range(2)]
        wanted = [(world.shop[0], world.seed % orders.LABELS)] if world.chance(0.8) else others
        return [Call(name, {"label": label}) for name, label in wanted]


async def _unless_dead(world):
    """A crashed process takes a few turns to unwind, in which it must not touch the world."""
    if world.process.dead:
        await trio.sleep_forever()


@contextmanager
def _at_work(world, session_id):
    work = object()
    world.at_work[work] = session_id
    try:
        yield
    finally:
        del world.at_work[work]
