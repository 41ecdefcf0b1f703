"""No request is refused for ever, what the model is shown fits its window, and no ending passes for a success."""

import pytest

import tercet
from support.agents import Stage, ask, call, data_of, tool_parts
from support.files import encoded
from tercet.schema.messages import attachments_of


def is_summary(request):
    return request.system.startswith("You write the summary")


class Picky(Stage):
    """Refuses whatever `objects` to. Summaries take no line of the script."""

    def __init__(self, objects, kind="invalid_request", words="no"):
        super().__init__("picky")
        self.objects, self.kind, self.words, self.count = objects, kind, words, 0

    async def stream(self, request):
        self.count += 1
        if self.objects(request):
            raise tercet.ModelError(self.kind, self.words)
        if is_summary(request):
            return tercet.Answer((tercet.TextPart("So far, so good."),))
        return await super().stream(request)


def shown(request):
    return repr(request.messages)


def picture(number):
    return tercet.ImagePart("image/gif", encoded(b"GIF89a" + bytes([number]) * 30_000 + b";"))


@pytest.mark.parametrize("words", ["stopped by the content filter", "no"])
@pytest.mark.parametrize("budget", [None, tercet.Budget(tokens=10**6)])
async def test_only_the_new_results_are_withheld_and_stay_so_after_a_restart(host, words, budget):
    model = Picky(lambda request: "zebrazebra" in shown(request), words=words)
    model.script = [call("emit", text=text, times=2) for text in ("ant", "zebra", "bee")]
    async with host.open([model.agent(budget=budget)]) as session:
        assert ((await ask(session)).status, model.count) == ("completed", 5)
    async with host.open([model.agent(budget=budget)]) as session:
        assert ((await ask(session)).status, model.count) == ("completed", 6)
        assert [part.output for part in await tool_parts(session)] == ["antant", "zebrazebra", "beebee"]
    sent = [message.parts[0].output[:9] for message in model.requests[-1].messages[1:4]]
    assert sent == ["antant", "[Withheld", "beebee"]


async def test_a_refused_prompt_fails_and_does_not_take_the_next_one_with_it(host):
    model = Picky(lambda request: "zebra" in shown(request), words="flagged by policy")
    async with host.open([model.agent()]) as session:
        assert (await ask(session, "a zebra")).error.message == "flagged by policy"
        assert (await ask(session, "a horse")).status == "completed"


@pytest.mark.parametrize("words", ["invalid schema", "no"])
async def test_a_refused_tool_fails_the_step_and_is_never_dropped(host, words):
    model = Picky(lambda request: any(tool.name == "hasty" for tool in request.tools), words=words)
    async with host.open([model.agent()]) as session:
        assert ((await ask(session)).error.message, model.count) == (words, 1)


@pytest.mark.parametrize("budget", [None, tercet.Budget(tokens=10**6)])
async def test_a_wrong_setting_costs_none_of_the_history(host, budget):
    model = Picky(lambda request: model.count > 1 and is_wrong)
    model.script, is_wrong = [call("emit", text="zebra", times=2)], True
    async with host.open([model.agent(budget=budget)]) as session:
        assert [(await ask(session, text)).status for text in ("one " * 5000, "two")] == ["failed"] * 2
        is_wrong = False
        assert (await ask(session)).status == "completed"
    assert all(each in shown(model.requests[-1]) for each in ("one one", "two", "zebrazebra"))


async def test_what_one_model_refused_is_the_first_suspect_when_another_refuses(host):
    first, second = (Picky(lambda request: "zebrazebra" in shown(request)) for _ in range(2))
    first.script, second.name = [call("emit", text="zebra", times=2)], "second"
    async with host.open([first.agent()]) as session:
        assert (await ask(session)).status == "completed"
    async with host.open([second.agent()]) as session:
        assert ((await ask(session)).status, second.count) == ("completed", 2)


async def test_it_stays_a_suspect_after_the_other_model_has_cut_it_to_fit(host):
    first, second = (Picky(lambda request: "zebrazebra" in shown(request), words="flagged") for _ in range(2))
    first.script, second.name, second.context_window = [call("emit", text="zebra", times=5000)], "second", 4000
    async with host.open([first.agent()]) as session:
        assert (await ask(session)).status == "completed"
    async with host.open([second.agent()]) as session:
        assert (await ask(session)).status == "completed"
        assert await data_of(session, "compaction.started") == []


async def test_a_fork_withholds_what_its_source_did(host):
    model = Picky(lambda request: "zebrazebra" in shown(request))
    model.script = [call("emit", text="zebra", times=2)]
    async with host.open([model.agent()]) as session:
        await ask(session)
        assert ((await ask(await session.fork())).status, model.count) == ("completed", 4)


async def test_a_safety_stop_is_not_retried_remedied_or_passed_to_another_model(host, stage):
    model = Picky(lambda request: "zebrazebra" in shown(request), "policy")
    model.script = [call("emit", text="zebra", times=2)]
    async with host.open([stage.agent(model=tercet.Fallback(model, stage))]) as session:
        assert ((await ask(session)).error.type, model.count, stage.requests) == ("policy", 2, [])
        assert not await data_of(session, "content.withheld") + await data_of(session, "retry.scheduled")


async def test_a_safety_stop_of_a_summary_ends_the_work_too(host):
    model = Picky(is_summary, "policy")
    model.context_window = 4000
    async with host.open([model.agent()]) as session:
        while not await data_of(session, "compaction.failed"):
            outcome = await ask(session, "word " * 200)
    assert outcome.error.type == "policy"


async def test_an_overflow_in_unknown_words_is_compacted_and_withholds_nothing(host):
    model = Picky(lambda request: len(shown(request)) > 30_000)
    async with host.open([model.agent()]) as session:
        assert {(await ask(session, "word " * 1000)).status for _ in range(12)} == {"completed"}
        assert await data_of(session, "compaction.ended")
    assert not any("[Withheld" in shown(request) for request in model.requests)


@pytest.mark.parametrize("kind", ["context_overflow", "invalid_request"])
async def test_a_limit_in_bytes_takes_the_oldest_images_and_no_text(host, kind):
    model = Picky(lambda request: len(shown(request)) > 140_000 or images(request) > 3, kind, "too many images")

    def images(request):
        return sum(len(attachments_of(message)) for message in request.messages)

    async with host.open([model.agent()]) as session:
        for number in range(6):
            assert (await ask(session, f"Look {number}", images=[picture(number)])).status == "completed"
            assert attachments_of(model.requests[-1].messages[-1]) == [picture(number)]
        assert "Look 0" in shown(model.requests[-1]) and not await data_of(session, "compaction.started")


@pytest.mark.parametrize("window", [8192, None])
async def test_a_large_file_is_read_to_its_end_through_a_small_window(host, tmp_path, window):
    def read_on(request):
        page = next((part.output for part in request.messages[-1].parts if part.type == "tool"), "offset=1.")
        seen.extend(line.partition("\t")[2] for line in page.splitlines() if "\t" in line)
        offset = page.partition("offset=")[2].partition(".")[0]
        return call("read", path="big", offset=offset) if offset else "the end"

    lines, seen = [f"price_{number:04} = compute_price(catalogue, {number})" for number in range(1100)], []
    (tmp_path / "big").write_text("\n".join(lines))
    model = Picky(lambda request: len(shown(request)) > 4 * 8192, "context_overflow")
    model.context_window, model.default = window, read_on
    async with host.open([model.agent(tools=tercet.builtin_tools, permissions={}, context=[])]) as session:
        assert (await ask(session, "Review all of big, but change nothing.")).text == "the end"
    assert seen == lines and model.count < 40
    assert all("Review all of big, but change nothing." in shown(request) for request in model.requests)


async def test_a_result_that_is_cut_to_fit_can_be_read_by_the_path_that_it_gives(host, stage):
    def follow(request):
        return call("read", path=request.messages[-1].parts[0].output.split('path="')[1].split('"')[0], offset=200)

    async def report() -> str:
        return "\n".join(f"row {number} of a long report" for number in range(1, 1500))

    stage.context_window, stage.script = 8192, [call("report"), follow]
    async with host.open([stage.agent(tools=[report, *tercet.builtin_tools], permissions={})]) as session:
        await ask(session)
        assert (await tool_parts(session))[1].output.startswith("200\trow 200 ")


async def test_a_model_that_repeats_a_failing_call_is_told_and_then_stopped(host, stage, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.step.POLL_SECONDS", 60)
    stage.default = call("broken")
    async with host.open() as session:
        assert (await ask(session)).error.type == "repeating"
        assert ["failed each time" in (each.reminder or "") for each in stage.requests] == [False] * 3 + [True] * 3
        stage.script = ["I give up"]
        assert (await session.resume()).text == "I give up"


@pytest.mark.parametrize("finish", ["tool_calls", "MALFORMED_FUNCTION_CALL", "other"])
async def test_an_empty_answer_that_is_not_known_to_be_whole_is_asked_for_again(host, stage, finish, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.machine.actions.FIRST_RETRY_SECONDS", 0)
    stage.script = [tercet.Answer((), finish)]
    async with host.open() as session:
        assert (await ask(session)).text == "done"


async def test_a_model_that_polls_or_varies_its_failing_calls_is_not_stopped(host, stage, monkeypatch):
    stage.script = [call("broken"), call("missing")] * 7
    async with host.open() as session:
        assert (await ask(session)).text == "done"
        monkeypatch.setattr("tercet.actors.session.step.POLL_SECONDS", 0)
        stage.script = [call("broken")] * 9
        assert (await ask(session)).text == "done"


async def test_a_paused_turn_goes_on_within_the_step_limit(host, stage):
    stage.default = tercet.Answer((tercet.TextPart("Searching"),), "pause_turn")
    async with host.open([stage.agent(max_steps=3)]) as session:
        assert ((await ask(session)).reason, len(stage.requests)) == ("step_limit", 3)


async def test_a_filter_that_answers_with_an_empty_refusal_is_got_past_at_the_next_prompt(host, stage):
    stage.script = [call("emit", text="zebra", times=2)]
    stage.default = lambda request: tercet.Answer((), "refusal") if "zebrazebra" in shown(request) else "done"
    async with host.open() as session:
        assert [(await ask(session)).reason for _ in range(2)] == ["content_filter", "answer"]


async def test_a_long_result_that_is_refused_for_no_stated_cause_is_cut_first(host):
    model = Picky(lambda request: len(shown(request)) > 30_000)
    model.script = [call("emit", text="word ", times=8000)]
    async with host.open([model.agent()]) as session:
        await ask(session)
    assert "Output cut" in shown(model.requests[-1])


async def test_shortening_instructions_that_never_fitted_frees_the_session(host, stage, tmp_path):
    stage.context_window = 4096
    (tmp_path / "AGENTS.md").write_text("word " * 5000)
    async with host.open([stage.agent(context=tercet.builtin_context)]) as session:
        assert (await ask(session)).error.type == "context_overflow"
        (tmp_path / "AGENTS.md").write_text("Be brief.")
        assert (await ask(session)).status == "completed"


async def test_the_results_of_an_applications_own_calls_are_new_until_a_model_has_taken_them(host):
    model = Picky(lambda request: "zebrazebra" in shown(request))
    async with host.open([model.agent()]) as session:
        for text in ("zebra", "bee"):
            await session.wait((await session.call("emit", {"text": text, "times": 2})).id)
        assert (await ask(session)).status == "completed"
