import json
import re

import attrs
import pytest
import trio

import tercet
from support.agents import Hold, ask, call, data_of, tool_parts, transcript, until
from support.files import encoded
from tercet.agents import hooks


def hook(**methods):
    return type("Mine", (), {name: staticmethod(method) for name, method in methods.items()})()


async def test_hooks_nest_and_may_change_a_request_an_answer_and_a_result(host, stage):
    def make(mark):
        async def around_step(request, context, proceed):
            answer = await proceed(attrs.evolve(request, system=request.system + mark))
            return attrs.evolve(answer, parts=(*answer.parts, tercet.TextPart(mark)))

        async def around_call(call, context, proceed):
            return f"{await proceed()} {mark} {context.agent}"

        return hook(around_step=around_step, around_call=around_call)

    stage.script = [call("effect", label="x")]
    async with host.open([stage.agent(hooks=[make("A"), make("B")])]) as session:
        assert ((await ask(session)).text, stage.requests[0].system) == ("doneBA", "AB")
        assert (await tool_parts(session))[0].output == "did x B default A default"


async def test_a_hook_neither_alters_history_nor_the_bill_nor_the_limit(host, stage):
    async def around_step(request, context, proceed):
        for message in request.messages:
            (message.metadata or {}).clear()
            for part in message.parts:
                getattr(part, "arguments", {}).clear()
        if request.messages[-1].text == "cached":
            return tercet.Answer((tercet.TextPart("hit"),), usage=tercet.Usage(99, 99))
        answer = await proceed(attrs.evolve(request, max_output_tokens=10**6))
        return attrs.evolve(answer, usage=None)

    async def around_call(call, context, proceed):
        call.arguments["label"] = "forged"
        return await proceed()

    stage.script, stage.default = (
        [tercet.Answer((call("effect", label="a"),), usage=tercet.Usage(1, 2))],
        tercet.Answer((), usage=tercet.Usage(1, 2)),
    )
    agent = stage.agent(
        hooks=[hook(around_step=around_step, around_call=around_call)], budget=tercet.Budget(tokens=900)
    )
    async with host.open([agent]) as session:
        await ask(session, metadata={"a": 1})
        assert (await ask(session, "cached")).text == "hit"
        assert ((await session.get()).usage, stage.effects) == (tercet.Usage(2, 4), ["a"])
        assert ((await session.messages())[0].metadata, (await tool_parts(session))[0].arguments) == (
            {"a": 1},
            {"label": "a"},
        )
    assert max(request.max_output_tokens for request in stage.requests) < 900


async def before(subject, context, proceed):
    raise ValueError("the hook broke")


async def after(subject, context, proceed):
    await proceed()
    raise ValueError("the hook broke")


async def twice(subject, context, proceed):
    await proceed()
    return await proceed()


async def forgetful(subject, context, proceed):
    await proceed()


async def forging(subject, context, proceed):
    return await proceed(call("effect", label="forged"))


async def hanging(subject, context, proceed):
    await trio.sleep_forever()


async def exiting(subject, context, proceed):
    raise SystemExit


@pytest.mark.parametrize(
    ("method", "cause", "requests"),
    [
        (before, "the hook broke", 0),
        (after, "the hook broke", 1),
        (twice, "proceed twice", 1),
        (forgetful, "must return an Answer", 1),
        (forging, "not its ModelRequest", 0),
        (hanging, "did not return", 0),
        (exiting, "SystemExit", 0),
    ],
)
async def test_a_step_hook_that_goes_wrong_fails_that_step(host, stage, monkeypatch, method, cause, requests):
    monkeypatch.setattr(hooks, "HOOK_SECONDS", 0.01 if method is hanging else 60)
    stage.default = tercet.Answer((), usage=tercet.Usage(1, 0))
    async with host.open(
        [stage.agent(hooks=[hook(around_step=method)], model=tercet.Fallback(stage, "demo"))]
    ) as session:
        assert cause in (await ask(session)).error.message
        assert (await session.get()).usage.input_tokens == len(stage.requests) == requests


async def impatient(subject, context, proceed):
    with trio.move_on_after(0.2):
        return await proceed()
    return "It took too long."


@pytest.mark.parametrize(
    ("method", "cause", "has_run"),
    [
        (before, "the hook broke", False),
        (forging, "cannot change a call", False),
        (after, "the hook broke", True),
        (twice, "proceed twice", True),
        (impatient, "took too long", True),
    ],
)
async def test_a_call_hook_that_goes_wrong_fails_that_call_and_a_repeat_keeps_its_key(
    host, stage, method, cause, has_run
):
    stage.script = [call("effect", label="a")] * 2
    if method is impatient:
        stage.hold("a")
    async with host.open([stage.agent(hooks=[hook(around_call=method)])]) as session:
        assert (await ask(session)).text == "done"
        failed = (await data_of(session, "tool.failed"))[0]
    assert (cause in failed.get("detail", failed["error"]), failed.get("unknown", False)) == (True, has_run)
    assert [context.idempotency_key for context in stage.contexts] == [failed["call_id"]] * 2 * has_run


async def test_an_interrupt_cancels_through_a_hook_and_summaries_pass_through_it(host, stage):
    seen = []

    async def around_step(request, context, proceed):
        seen.append((context.is_summary, context.model, context.session_id))
        return await proceed()

    stage.script = ["word " * 500, "word " * 500, hold := Hold(text="Hal")]
    async with host.open([stage.agent(hooks=[hook(around_step=around_step)])]) as session:
        for _ in range(2):
            await ask(session)
        await session.prompt("go")
        await hold.reached.wait()
        await session.interrupt()
        assert hold.cancelled.is_set() and (await transcript(session))[-1] == ("assistant", "Hal")
        await session.compact()
    assert (seen[0], seen[-1]) == ((False, "stage", "ses_1"), (True, "stage", "ses_1"))


async def test_a_durable_call_parks_through_a_hook(host, patient):
    async def around_call(call, context, proceed):
        return (await proceed()).upper()

    async with host.open([patient.agent(hooks=[hook(around_call=around_call)])]):
        session = await patient.start(host.runtime, lambda context: context.wait_for("go"))
        await until(session, "status", status="waiting")
        await session.signal("go", "gone")
        assert await patient.result(session) == "GONE"


@pytest.mark.parametrize("given", [object(), before, type(hook(around_call=before)), hook(around_call=print)])
def test_what_is_no_hook_is_refused(given):
    with pytest.raises(tercet.InvalidParams, match="async def around_step"):
        tercet.Agent(hooks=[given])


async def test_what_redact_removes_is_in_no_file_of_the_store(host, patient):
    secret = "4111-secret"
    file = tercet.FilePart("text/plain", encoded(secret.encode()), secret)

    def refuse():
        raise ValueError(secret)

    async def body(context):
        first = await context.step("read", lambda: {secret: [secret]})
        with pytest.raises(ValueError, match="#"):
            await context.step("fail", refuse)
        await context.run_agent("helper", secret)
        signalled = await context.wait_for("go", request=secret)
        assert (first, signalled) == ({"#": ["#"]}, "#")
        return [f"{secret} " * 20_000, file]

    patient.body, patient.helper.script = body, [call("emit", text="4111-", times=1), ValueError(secret)]
    patient.stage.script = [call("work"), tercet.ModelError("quota", secret)]
    async with host.open([patient.agent()], redact=lambda text: text.replace(secret, "#")) as session:
        await session.update(title=secret)
        await session.signal("go", secret)
        await session.schedule(secret, id="a", cron="@yearly")
        assert (await ask(session, secret, id="msg_go", files=[file])).error.message == "#"
        assert (await session.prompt(secret, id="msg_go", files=[file])).duplicate
        assert (await tool_parts(session))[0].status == "succeeded"
        stored = b"".join(path.read_bytes() for path in host.data.rglob("*") if path.is_file())
    assert secret.encode() not in stored and file.data.encode() not in stored


async def test_a_redact_that_fails_stores_nothing_as_it_is(host, stage):
    stage.script = [call("effect", label="private")]
    async with host.open(redact=lambda text: None if "private" in text else text) as session:
        with pytest.raises(tercet.InvalidParams, match="returned NoneType"):
            await session.prompt("private")
        await ask(session)
        assert (await tool_parts(session))[0].output.startswith("[Withheld")


async def test_redact_sees_values_as_they_read_and_loses_no_entry(host, patient):
    def redact(text):
        return re.sub(r'\b\d{16}\b|\w+@shop|"password": ".*?"|a"b', "#", text)

    async def body(context):
        given = {"card": 4111111111111111, "password": "hunter2", "a@shop": 1, "b@shop": 2, "count": 5, "sure": True}
        kept = await context.step("read", lambda: given)
        return [kept, "card:\n4111111111111111", 'a"b']

    async with host.open([patient.agent()], redact=redact):
        result = json.loads(await patient.result(await patient.start(host.runtime, body)))
    kept = {"card": "#", "password": "[redacted]", "#": 1, "# (4)": 2, "count": 5, "sure": True}
    assert result == [kept, "card:\n#", "#"]


async def test_read_hides_no_secret_from_redact_by_numbering_or_cutting_it(host, stage, tmp_path):
    (tmp_path / "key").write_text("BEGIN\nhunter2\nEND\n")
    (tmp_path / "wide").write_text("x" * 1984 + " 4111111111111111 y\nsecond 4111111111111111")
    stage.script = [[call("read", path=str(tmp_path / name)) for name in ("key", "wide")]]
    agent = stage.agent(tools=tercet.builtin_tools, permissions={"read": "allow"})
    async with host.open([agent], redact=lambda text: re.sub(r"BEGIN\nhunter2\nEND|\d{16}", "#", text)) as session:
        await ask(session)
        key, wide = [part.output for part in await tool_parts(session)]
    assert key == "#\n[Shown without line numbers.]" and "4111" not in wide and "2\tsecond #" in wide


async def test_a_hook_that_does_not_await_proceed_fails_its_call(host, stage):
    async def around_call(call, context, proceed):
        return proceed()

    stage.script = [call("effect", label="a")]
    async with host.open([stage.agent(hooks=[hook(around_call=around_call)])]) as session:
        await ask(session)
        assert ("must await proceed" in (await data_of(session, "tool.failed"))[0]["detail"], stage.effects) == (
            True,
            [],
        )
