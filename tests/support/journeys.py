"""The body of a durable tool for fault runs. Its steps, waits and children follow from its label."""

import random

from attrs import frozen

import tercet

SIGNALS = ("left", "right")
STAGES = {"step": 6, "idempotent step": 3, "two steps": 1, "sleep": 2, "signal": 4, "children": 4}


@frozen
class StepRun:
    session_id: str
    call_id: str
    name: str
    key: str
    epoch: int


@frozen
class Sight:
    """What one run of a body got from a step or a wait."""

    session_id: str
    call_id: str
    place: int
    value: str


async def travel(context, label, *, act, see, together, longest_wait, child_agent):
    """`act(run)` has a step's effect, `see(sight)` is told each value, and `together` runs several async functions."""
    choices = random.Random(label)

    async def effect(name):
        await act(StepRun(context.session_id, context.call_id, name, context.idempotency_key, context.epoch))
        return context.epoch

    async def take(stage, name):
        seconds, is_timed, count = choices.uniform(0, longest_wait), choices.random() < 0.5, choices.randint(1, 2)
        match stage:
            case "step" | "idempotent step":
                return await context.step(name, effect, name, idempotent=stage != "step")
            case "two steps":
                return await together(*[lambda n=n: guarded("step", f"{name}{n}", True) for n in "ab"])
            case "signal":
                options = {"timeout": seconds if is_timed else None, "interruptible": choices.random() < 0.3}
                return await context.wait_for(choices.choice(SIGNALS), **options)
            case "children" if child_agent:
                return await context.run_agents(child_agent, [f"Task {n} of {label}" for n in range(count)])
        return await context.sleep(seconds)

    async def guarded(stage, name, goes_on):
        try:
            return await take(stage, name)
        except tercet.WaitEnded as ended:
            return ended.reason
        except tercet.EffectUnknown:
            if not goes_on:
                raise
            return "unknown"

    stages = choices.choices(list(STAGES), list(STAGES.values()), k=choices.randint(1, 4))
    for place, stage in enumerate(stages):
        value = await guarded(stage, f"{stage} {place}", choices.random() < 0.5)
        see(Sight(context.session_id, context.call_id, place, repr(value)))
    return "arrived"
