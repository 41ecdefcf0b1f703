"""No request is refused for ever, what the model is shown fits its window, and no ending passes for a success."""

import pytest

import tercet
from support.agents import Stage, ask, call, data_of, tool_parts
from support.files import encoded
from tercet.schema.messages import attachments_of


def is_summary(request):
    return request.system.startswith("You write the summary")


class Picky(Stage):
    """Refuses whatever `objects` to. Probes and summaries take no line of the script."""

    def __init__(self, objects, kind="invalid_request", words="no"):
        super().__init__("picky")
        self.objects, self.kind, self.words, self.count = objects, kind, words, 0

    async def stream(self, request):
        self.count += 1
        if self.objects(request):
            raise tercet.ModelError(self.kind, self.words)
        if is_summary(request) or request.max_output_tokens == 64:
            return tercet.Answer((tercet.TextPart("So far, so good."),))
        return await super().stream(request)


def shown(request):
    return repr(request.messages)


def picture(number):
    return tercet.ImagePart("image/gif", encoded(b"GIF89a" + bytes([number]) * 30_000 + b";"))


@pytest.mark.parametrize(("words", "first"), [("stopped by the content filter", "completed"), ("no", "failed")])
@pytest.mark.parametrize("budget", [None, tercet.Budget(tokens=10**6)])
async def test_only_the_refused_result_is_withheld_and_stays_so_after_a_restart(host, words, first, budget):
    model = Picky(lambda request: "zebrazebra" in shown(request), words=words)
    model.script = [[call("emit", text=text, times=2) for text in ("ant", "zebra", "bee")]]
    async with host.open([model.agent(budget=budget)]) as session:
        assert [(await ask(session)).status for _ in range(2)] == [first, "completed"]
    assert model.count <= 14
    async with host.open([model.agent(budget=budget)]) as session:
        count = model.count
        assert ((await ask(session)).status, model.count - count) == ("completed", 1)
        assert [part.output for part in await tool_parts(session)] == ["antant", "zebrazebra", "beebee"]
    sent = [part.output[:9] for part in model.requests[-1].messages[1].parts]
    assert sent == ["antant", "[Withheld", "beebee"]


async def test_a_refused_prompt_fails_and_does_not_take_the_next_one_with_it(host):
    model = Picky(lambda request: "zebra" in shown(request), words="flagged by policy")
    async with host.open([model.agent()]) as session:
        assert (await ask(session, "a zebra")).error.message == "flagged by policy"
        assert (await ask(session, "a horse")).status == "completed"


async def test_a_refused_tool_is_left_out_by_name_and_the_model_is_told(host, caplog):
    model = Picky(lambda request: any(tool.name == "hasty" for tool in request.tools), words="invalid schema")
    async with host.open([model.agent()]) as session:
        assert (await ask(session)).status == "completed"
    assert (len(model.requests[-1].tools), "hasty" in model.requests[-1].reminder) == (5, True)
    assert "the tool hasty is left out" in caplog.text


async def test_a_wrong_setting_costs_one_probe_and_none_of_the_history(host):
    model = Picky(lambda request: True)
    async with host.open([model.agent()]) as session:
        assert ((await ask(session, "word " * 5000)).error.message, model.count) == ("no", 2)
        assert not await data_of(session, "content.withheld") + await data_of(session, "compaction.started")


async def test_an_overflow_in_unknown_words_is_compacted_and_withholds_nothing(host):
    model = Picky(lambda request: len(shown(request)) > 30_000)
    async with host.open([model.agent()]) as session:
        assert {(await ask(session, "word " * 1000)).status for _ in range(12)} == {"completed"}
        assert await data_of(session, "compaction.ended") and not await data_of(session, "content.withheld")


@pytest.mark.parametrize("kind", ["context_overflow", "invalid_request"])
async def test_a_limit_in_bytes_takes_the_oldest_images_and_no_text(host, kind):
    model = Picky(lambda request: len(shown(request)) > 140_000 or images(request) > 3, kind)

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


async def test_a_model_that_repeats_a_failing_call_is_told_and_then_stopped(host, stage):
    stage.default = call("broken")
    async with host.open() as session:
        assert (await ask(session)).error.type == "repeating"
        assert ["failed each time" in (each.reminder or "") for each in stage.requests] == [False] * 3 + [True] * 3
        stage.script = ["I give up"]
        assert (await session.resume()).text == "I give up"


@pytest.mark.parametrize("finish", ["tool_calls", "MALFORMED_FUNCTION_CALL", "other"])
async def test_an_empty_answer_that_is_not_known_to_be_whole_is_asked_for_again(host, stage, finish, monkeypatch):
    monkeypatch.setattr("tercet.actors.session.step.FIRST_RETRY_SECONDS", 0)
    stage.script = [tercet.Answer((), finish)]
    async with host.open() as session:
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


async def test_tools_past_a_limit_on_their_number_are_left_out(host):
    model = Picky(lambda request: len(request.tools) > 4, words="too many tools")
    async with host.open([model.agent()]) as session:
        assert ((await ask(session)).status, len(model.requests[-1].tools)) == ("completed", 4)


async def test_a_long_result_that_is_refused_for_no_stated_cause_is_cut_first(host):
    model = Picky(lambda request: len(shown(request)) > 30_000)
    model.script = [call("emit", text="word ", times=8000)]
    async with host.open([model.agent()]) as session:
        await ask(session)
    assert "Output cut" in shown(model.requests[-1])


async def test_a_refusal_that_passes_costs_none_of_the_history(host):
    model = Picky(lambda request: 1 < model.count < 9 and request.max_output_tokens is None)
    async with host.open([model.agent()]) as session:
        assert {(await ask(session, "word " * 2000)).status for _ in range(2)} == {"completed"}
        assert not await data_of(session, "compaction.started") + await data_of(session, "content.withheld")


async def test_shortening_instructions_that_never_fitted_frees_the_session(host, stage, tmp_path):
    stage.context_window = 4096
    (tmp_path / "AGENTS.md").write_text("word " * 5000)
    async with host.open([stage.agent(context=tercet.builtin_context)]) as session:
        assert (await ask(session)).error.type == "context_overflow"
        (tmp_path / "AGENTS.md").write_text("Be brief.")
        assert (await ask(session)).status == "completed"
