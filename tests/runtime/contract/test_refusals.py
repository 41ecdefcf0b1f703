"""Each kind of bad input gets one line that names its field, and changes nothing."""

from functools import partial

import pytest

import tercet
from support.agents import ask, log, pending


async def subscribe(session, **options):
    async with session.subscribe(**options):
        pass


async def test_wrong_parameters_are_invalid(sessions, session, tmp_path):
    create, prompt = sessions.create_session, session.prompt
    mistakes = [
        *[("id", partial(create, id)) for id in ("", "ses_", "msg_1", "ses_a b", "ses_a\n", "ses_" + "a" * 121, 7)],
        ("title", partial(create, title=7)),
        ("agent", partial(create, agent="nobody")),
        ("model", partial(create, model="nonsense/x")),
        ("OPENAI_API_KEY", partial(create, model="openai/x")),
        ("directory", partial(create, directory=str(tmp_path / "missing"))),
        ("directory", partial(create, directory="a\0b")),
        ("workspace", partial(create, workspace="../up")),
        ("agent", partial(session.update, title="Kept out", agent="nobody")),
        ("model", partial(session.update, model="")),
        *[("text", partial(prompt, text)) for text in ("", " \n\t", None, 7, b"hi", "half \ud83d")],
        ("id", partial(prompt, "hi", id="ses_1")),
        ("delivery", partial(prompt, "hi", delivery="now")),
        ("resume", partial(prompt, "hi", resume="false")),
        ("images", partial(prompt, "hi", images=[tercet.ImagePart("image/png", "bm90IGEgcG5n")])),
        ("images", partial(prompt, "hi", images=[tercet.ImagePart("text/html", "")])),
        ("images", partial(prompt, "hi", images=["picture.png"])),
        ("input_id", partial(session.wait, "1")),
        ("id", partial(session.cancel_input, "1")),
        ("drop_pending", partial(session.interrupt, drop_pending=1)),
        *[("limit", partial(session.messages, limit=limit)) for limit in (0, 1001, True, 1.5, "1")],
        *[("after", partial(session.events, after=after)) for after in (-1, 2**63, 2**70)],
        ("after", partial(subscribe, session, after=-1)),
        ("call_id", partial(session.output, "1")),
        ("offset", partial(session.output, "call_1", offset=-1)),
        ("cursor", partial(sessions.list_sessions, cursor="next")),
        ("status", partial(sessions.list_sessions, status="asleep")),
        ("session_id", partial(sessions.permission_requests, "1")),
        ("id", partial(sessions.reply_permission, "1", "once")),
        ("reply", partial(sessions.reply_permission, "per_1", "yes")),
    ]
    before = (await sessions.list_sessions(), await log(session))
    for field, mistake in mistakes:
        with pytest.raises(tercet.InvalidParams, match=field) as caught:
            await mistake()
        assert "\n" not in str(caught.value)
    assert (await sessions.list_sessions(), await log(session)) == before


async def test_what_does_not_exist_is_not_found(sessions, session):
    nobody = sessions.session("ses_nobody")
    await (await sessions.create_session()).prompt("elsewhere", id="msg_nobody", resume=False)
    before = await sessions.list_sessions()
    for mistake in [
        *(nobody.get, nobody.delete, nobody.wait, nobody.resume, nobody.compact),
        *(nobody.messages, nobody.events, nobody.inputs),
        partial(nobody.update, title="x"),
        partial(nobody.prompt, "hi"),
        partial(nobody.wait, "msg_nobody"),
        partial(nobody.cancel_input, "msg_nobody"),
        partial(nobody.output, "call_1"),
        partial(subscribe, nobody),
        partial(sessions.permission_requests, nobody.id),
        partial(session.wait, "msg_nobody"),
        partial(session.cancel_input, "msg_nobody"),
        partial(session.output, "call_nobody"),
        partial(sessions.reply_permission, "per_nobody", "once"),
    ]:
        with pytest.raises(tercet.NotFound, match="_nobody"):
            await mistake()
    assert await sessions.list_sessions() == before


async def test_a_prompt_may_have_a_mebibyte_and_no_more(session):
    with pytest.raises(tercet.LimitExceeded, match="text"):
        await session.prompt("é" * 2**19 + "!")
    assert (await session.get()).seq == 1
    assert (await ask(session, "é" * 2**19)).status == "completed"


async def test_a_full_inbox_refuses_new_inputs_but_not_retries(session):
    for number in range(20):
        await session.prompt("note", id=f"msg_{number}", resume=False)
    with pytest.raises(tercet.LimitExceeded, match="20 pending"):
        await session.prompt("one too many")
    assert (await session.prompt("note", id="msg_0", resume=False)).duplicate
    assert await pending(session) == 20 * [("note", True)]
    await session.cancel_input("msg_0")
    assert (await ask(session)).status == "completed"
