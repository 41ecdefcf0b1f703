"""`redact` covers what models and context sources write, and no step acts on its markers."""

import dataclasses

import pytest

import tercet
from support.agents import Hold, ask, call, data_of, until
from tercet.tools.markers import markers_in

CARD = "4111-1111"
pytestmark = pytest.mark.usefixtures("no_actor_crashes")


def redact(text):
    return text.replace(CARD, "#")


@dataclasses.dataclass
class Payee:
    account: str


async def test_answers_summaries_and_context_are_not_stored_plain(host, stage):
    thought = tercet.ReasoningPart(CARD, {"signature": CARD})
    context = [tercet.ContextSource("card", lambda scope: CARD)]
    stage.script = [tercet.Answer((thought, tercet.TextPart(f"{CARD} " + "word " * 900))), hold := Hold(text=CARD)]
    agents = [stage.agent(context=context), stage.agent(name="typed", output=dict[str, str])]
    async with host.open(agents, redact=redact) as session:
        assert (await ask(session)).text.startswith("# word")
        await session.prompt("more")
        await hold.reached.wait()
        await session.interrupt()
        stage.default = f"It is {CARD}"
        assert (await session.compact()).text == "It is #"
        assert not any("text" in each for each in await data_of(session, "context.updated"))
        stage.script = [call("final_answer", value={"card": CARD})]
        stage.default = call("final_answer", card=CARD)
        assert "#" in (await ask(await host.runtime.create_session(agent="typed"))).text
        assert not any(CARD.encode() in path.read_bytes() for path in host.data.rglob("*") if path.is_file())


@pytest.mark.parametrize("source", ["step", "signal"])
@pytest.mark.parametrize("way", ["argument", "closure", "record", "text"])
async def test_a_step_that_is_given_a_marker_does_not_run(host, patient, source, way):
    paid = []

    async def body(context):
        found = {"account": CARD, "name": "Shop"}
        found = await (context.step("find", dict, found) if source == "step" else context.wait_for("found"))
        await context.step("greet", paid.append, found["name"])
        await context.wait_for("go")
        account = found["account"]
        given = {
            "argument": (paid.append, account),
            "closure": (lambda: paid.append(account),),
            "record": (paid.append, [Payee(account)]),
            "text": (paid.append, f"https://bank.invalid/pay?to={account}"),
        }
        await context.step("pay", *given[way])

    async with host.open([patient.agent()], redact=redact):
        session = await patient.start(host.runtime, body)
        await session.signal("found", {"account": CARD, "name": "Shop"})
        await until(session, "tool.parked", name="go")
    async with host.open([patient.agent()], redact=redact) as session:
        await session.signal("go")
        assert "step 'pay' was not run, because it was given '#'" in await patient.result(session)
    assert paid == ["Shop"]


@pytest.mark.parametrize(
    ("original", "redacted", "markers"),
    [
        ("a # b", "a # b", ()),
        ("card:4111, cvc:123.", "card:[card], cvc:***.", ("***", "[card]")),
        ({"pin": 1234, "n": 1}, {"pin": "[redacted]", "n": 1}, ("[redacted]",)),
        (["a@shop"], [""], ("",)),
        ("# 4111", "# #", ("#",)),
    ],
)
def test_the_markers_are_what_took_the_values_places(original, redacted, markers):
    assert markers_in(original, redacted) == markers


async def test_a_process_without_redact_stores_no_text_in_a_session_that_had_it(host):
    async with host.open(redact=redact):
        pass
    async with host.open() as session:
        for write in (session.signal("go", CARD), session.prompt(CARD, resume=False)):
            with pytest.raises(tercet.Unavailable, match="would be stored without it"):
                await write
        assert (await session.get()).seq == 1
