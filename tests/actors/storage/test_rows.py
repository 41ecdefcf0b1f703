"""What a row leaves out comes back as it was."""

import pytest

import tercet
from support.agents import Stage, call
from support.stores import ask, problems
from tercet.actors.storage import transcript
from tercet.schema.ids import event_id


def test_the_derived_id_of_an_event_never_changes():
    assert event_id("ses_a", 26, "2026-12-30T08:00:00.000000Z") == "evt_91f45154811c2c646dc61a"


async def test_an_answer_and_an_output_are_stored_once(either):
    stage = Stage("plain")
    stage.script = [call("emit", text="ze", times=3), "a long answer"]
    async with tercet.open_runtime(either.data, [stage.agent()], database=either.url) as runtime:
        await ask(runtime, "ses_a")
        assert [m.text or m.parts[0].output for m in await runtime.session("ses_a").messages()][1:] == [
            "zezeze",
            "a long answer",
        ]
    stored = "".join(
        data or "" for table in ("event", "message") for (data,) in either.query(f"SELECT data FROM {table}")
    )
    assert (stored.count("zezeze"), stored.count("a long answer")) == (1, 1)


@pytest.mark.parametrize("limit", [1, 2, 100])
async def test_pages_of_the_transcript_are_what_the_model_was_sent(place, monkeypatch, limit):
    monkeypatch.setattr(transcript, "PAGE_BYTES", 2000)
    stage = Stage("plain")
    many = tercet.Answer(tuple(call("emit", text=str(number), times=9) for number in range(100)))
    stage.script = [many, call("emit", text="x", times=1), many, "done"]
    async with tercet.open_runtime(place.data, [stage.agent()]) as runtime:
        await ask(runtime, "ses_a")
        found = []
        while page := await runtime.session("ses_a").messages(after=found[-1].seq if found else 0, limit=limit):
            found += page
        assert (found[:-1], await problems(runtime)) == (list(stage.requests[-1].messages), [])


async def test_a_damaged_result_that_is_reverted_no_longer_stops_its_session(either):
    stage = Stage("plain")
    stage.script = [each for text in ("kept", "rotten", "new") for each in (call("emit", text=text, times=1), "done")]
    async with tercet.open_runtime(either.data, [stage.agent()], database=either.url) as runtime:
        await ask(runtime, "ses_a")
        await ask(runtime, "ses_a", id="msg_second")
        session = runtime.session("ses_a")
        await session.wait()
        either.query("UPDATE event SET checksum = 1 WHERE type = 'tool.succeeded' AND data LIKE '%rotten%'")
        with pytest.raises(tercet.Unavailable, match="is damaged"):
            await session.messages()
        await session.revert(before="msg_second")
        await ask(runtime, "ses_a")
        calls = [part for message in await session.messages() for part in message.parts if part.type == "tool"]
        assert [each.output for each in calls] == ["kept", "new"]


async def test_a_message_that_has_lost_a_result_is_damaged(either):
    stage = Stage("plain")
    stage.script = [tercet.Answer(tuple(call("emit", text=text, times=1) for text in "ab")), "done"]
    async with tercet.open_runtime(either.data, [stage.agent()], database=either.url) as runtime:
        await ask(runtime, "ses_a")
        either.query("DELETE FROM event WHERE seq = (SELECT min(seq) FROM event WHERE type = 'tool.succeeded')")
        with pytest.raises(tercet.Unavailable, match="is damaged"):
            await runtime.session("ses_a").messages()
