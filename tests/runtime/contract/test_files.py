"""Files, budgets and typed values cross every boundary."""

from decimal import Decimal

import pytest

import tercet
from support.agents import ask, call, data_of, tool_parts
from support.files import GIF, NOTES, PDF, encoded


async def test_files_reach_the_model_and_read_back_as_they_were_sent(sessions, patient):
    async def body(context):
        return ["Here:", GIF, PDF, tercet.ImagePart("image/png", "AAAA")]

    patient.body, patient.stage.script = body, [call("pay")]
    session = await sessions.create_session(agent="patient")
    await ask(session, id="msg_go", images=[GIF], files=[PDF, NOTES])
    assert (await session.prompt("go", id="msg_go", images=[GIF], files=[PDF, NOTES])).duplicate
    with pytest.raises(tercet.Conflict):
        await session.prompt("go", id="msg_go", images=[GIF], files=[PDF])
    [part], prompt = await tool_parts(session), (await session.messages())[0]
    assert (prompt.parts[1:], prompt.files, part.files) == ((GIF,), (PDF, NOTES), (GIF, PDF))
    assert part.output.splitlines()[:3] == ["Here:", "[Attached: image/gif]", "[Attached: order.pdf]"]
    assert (
        "Not attached" in part.output
        and (await data_of(session, "prompt.admitted"))[0]["images"][0]["data"] == GIF.data
    )
    sent = patient.stage.requests[-1].messages
    assert (sent[0].files, sent[1].parts[0].files) == (prompt.files, part.files)


async def test_a_bad_file_is_refused_by_name_and_stores_nothing(session):
    for file, cause in [
        (tercet.FilePart("application/zip", PDF.data, "a.zip"), "a.zip.*neither PDF nor text"),
        (tercet.FilePart("application/pdf", NOTES.data, "a.pdf"), "a.pdf.*not a PDF"),
        (tercet.FilePart("text/csv", encoded("Привет, мир".encode("cp1251")), "a.csv"), "a.csv.*UTF-8"),
        (tercet.FilePart("text/plain", "no base64!", "a.txt"), "a.txt.*base64"),
        (tercet.FilePart("text/plain", "QUFB" * (14 * 2**18 + 1), "big.txt"), "big.txt.*limit"),
    ]:
        with pytest.raises((tercet.InvalidParams, tercet.LimitExceeded), match=cause):
            await session.prompt("read", files=[file])
    assert (await session.get()).seq == 1


async def test_a_budget_and_its_cost_are_exact(sessions, stage):
    stage.price, stage.default = tercet.Price("0.1", "0.2"), tercet.Answer((), usage=tercet.Usage(1, 1))
    session = await sessions.create_session(budget=tercet.Budget(cost=0.1, steps=1))
    await ask(session)
    view = await session.get()
    assert (view.cost, view.budget) == (Decimal("0.0000003"), tercet.Budget(cost="0.1", steps=1))
    assert (await ask(session)).error.type == "budget_exhausted"
    with pytest.raises(tercet.InvalidParams, match="budget"):
        await session.update(budget={"steps": 2})
    await session.update(budget=tercet.Budget())
    assert (await session.resume()).status == "completed"
