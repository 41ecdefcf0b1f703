import asyncio
import re

import httpx2
import pytest
import trio
import trio.testing
from attrs import evolve

from tercet.models.model import ToolSpec
from tercet.schema.calls import JudgedCall, ToolResult
from tercet.schema.errors import ToolInterrupted
from tercet.tools import output
from tercet.tools.builtin import builtin_tools
from tercet.tools.function import tool
from tercet.tools.tool import Tool, ToolError, ToolSource
from tercet.workspace.workspace import UnavailableWorkspace


@tool(idempotent=True)
async def echo(text: str = "", times: int = 1) -> str:
    return text * times


def raising(error):
    async def fail() -> str:
        raise error

    return fail


class Source(ToolSource):
    name = "source"

    def __init__(self, *names):
        self.offer(*names)

    def offer(self, *names):
        async def run(arguments, context, scope):
            return f"remote {arguments}"

        self.offered = [Tool(spec=ToolSpec(name, "", {"type": "object"}), run=run, permission="ask") for name in names]

    async def tools(self):
        if self.offered is None:
            await trio.sleep_forever()
        return self.offered


@pytest.mark.parametrize(
    ("text", "arguments"),
    [("", {}), (" \n", {}), ('{"text": "a\\ud83d"}', {"text": "a\ufffd"}), ({"text": "\ud83d\ude00"}, {"text": "😀"})],
    ids=ascii,
)
async def test_a_models_arguments_are_made_storable(bench, text, arguments):
    judged = await bench(echo).judge("echo", text)
    assert evolve(judged, fingerprint=None) == JudgedCall("echo", arguments, "allow", idempotent=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"text": "\ud83d', "cut short"),
        ("{} {}", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ("17", "must be a JSON object"),
        ('{"a": NaN}', "nan"),
        ('{"a": 1e999}', "inf"),
        ('{"a": 99999999999999999999}', "64 bits"),
        ('{"a": ' + "9" * 5000 + "}", "64 bits"),
        ('{"a":' * 70 + "1" + "}" * 70, "64 levels"),
        ("[" * 100_000, "64 levels"),
        ({"a": b"bytes"}, "not a JSON value"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_unusable_arguments_fail_as_an_empty_object(bench, text, cause):
    verdict = await bench(echo).judge("echo", text)
    assert (verdict.action, verdict.arguments) == ("fail", {})
    assert cause in verdict.error.encode().decode()


async def test_an_unknown_tool_fails_with_the_list_of_tools(bench):
    assert await bench(echo).error("ech") == "Unknown tool 'ech'. The available tools are: echo"


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError("on fire"), "ValueError"),
        (ToolError("No such order"), "No such order"),
        (SystemExit(2), "SystemExit"),
        (asyncio.CancelledError(), "CancelledError"),
        (GeneratorExit(), "GeneratorExit"),
        (ExceptionGroup("", [ExceptionGroup("", [ToolError("inner")])]), "inner"),
        (BaseExceptionGroup("", [KeyError("a"), SystemExit()]), "KeyError\nSystemExit"),
    ],
)
async def test_an_exception_becomes_a_failed_result(bench, error, text):
    assert await bench(raising(error)).call("fail") == ToolResult(text, failed=True)


async def test_a_plain_function_that_exits_fails_only_its_call(bench):
    def leave() -> None:
        raise SystemExit(3)

    assert await bench(leave).error("leave") == "SystemExit"


@pytest.mark.parametrize("error", [ToolInterrupted("gone"), ExceptionGroup("", [ToolInterrupted(), OSError()])])
async def test_an_interrupted_tool_has_an_unknown_outcome(bench, error):
    result = await bench(raising(error)).call("fail")
    assert result == ToolResult("Tool execution interrupted", failed=True, unknown=True)


@pytest.mark.parametrize("error", [trio.TooSlowError(), TimeoutError(), httpx2.ReadTimeout("")])
async def test_a_timeout_of_the_tools_own_has_an_unknown_outcome(bench, error):
    assert await bench(raising(error)).call("fail") == ToolResult(type(error).__name__, failed=True, unknown=True)


@pytest.mark.parametrize(
    ("cause", "unknown"), [(TimeoutError(), True), (ConnectionResetError(), True), (ConnectionRefusedError(), False)]
)
async def test_doubt_is_found_in_what_an_error_wraps(bench, cause, unknown):
    caused, during = ToolError("failed"), RuntimeError()
    caused.__cause__, during.__context__, cause.__context__ = cause, cause, during
    for error in (caused, during, OSError(cause)):
        assert (await bench(raising(error)).call("fail")).unknown == unknown


async def test_a_slow_tool_times_out(bench, autojump_clock):
    @tool(timeout=30)
    async def slow() -> None:
        await trio.sleep_forever()

    assert "timed out after 30 s" in await bench(slow).error("slow")


async def test_cancellation_passes_through_without_the_errors_of_a_tools_clean_up(bench, autojump_clock):
    async def untidy():
        try:
            await trio.sleep_forever()
        finally:
            raise ValueError("in clean-up")

    async def parent() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(untidy)
            await trio.sleep_forever()

    with trio.move_on_after(1) as scope:
        await bench(parent).call("parent")
        await trio.lowlevel.checkpoint()
    assert scope.cancelled_caught


async def test_judging_an_allowed_call_costs_no_checkpoint(bench):
    box = bench(echo)
    with trio.testing.assert_no_checkpoints():
        assert await box.toolbox.specs() is await box.toolbox.specs()
        assert (await box.judge("echo", text="a")).action == "allow"


@pytest.mark.parametrize(("text", "times"), [("a\n", 2000), ("a", 50 * 1024)])
async def test_output_at_the_limit_is_whole(bench, text, times):
    assert await bench(echo).call("echo", text=text, times=times) == ToolResult(text * times)


@pytest.mark.parametrize(("text", "times"), [("a\n", 2001), ("\n", 9000), ("😀", 12_801), ("é line\n", 99_000)])
async def test_output_over_a_limit_keeps_its_head_and_tail(bench, text, times):
    result = await bench(echo, builtin_tools[0]).call("echo", text=text, times=times)
    assert result.whole == text * times
    assert len(result.text.encode()) <= 50 * 1024 and len(result.text.splitlines()) <= 2000
    assert result.text.startswith(text * 900) and result.text.endswith(text * 900) and "call_1" in result.text


async def test_a_long_error_is_cut_too_and_read_is_named_only_if_it_is_offered(bench):
    result = await bench(raising(ToolError("x" * 99_999))).call("fail")
    assert result.failed and len(result.whole) == 99_999 and "read(" not in result.text


async def test_stored_output_is_bounded(bench, monkeypatch):
    monkeypatch.setattr(output, "MAX_STORED_BYTES", 100_000)
    whole = (await bench(echo).call("echo", text="é", times=99_999)).whole
    assert 99_000 < len(whole.encode()) <= 100_000 and "are lost" in whole


async def test_read_pages_through_every_character_of_a_stored_output(bench):
    text = "".join(f"{n}," for n in range(30_000)) + "\nend"
    box = bench(echo, builtin_tools[0], workspace=UnavailableWorkspace("/", "none"))
    path = re.search(r'path="(.*?)"', await box.text("echo", text=text))[1]
    seen, more = "", [None, 1]
    while more:
        page = await box.text("read", path=path, offset=int(more[1]))
        seen += "".join(re.findall(r"^\d+\t(.*)", page, re.MULTILINE))
        more = re.search(r"offset=(\d+)", page)
    assert seen == text.replace("\n", "")
    assert "no stored output" in await box.error("read", path="tercet-output:call_other")


async def test_a_sources_tools_come_and_go_and_never_replace_the_agents_own(bench):
    source = Source("echo", "first")
    box = bench(echo, source, permissions={"second": "allow"})
    specs = await box.toolbox.specs()
    assert [spec.name for spec in specs] == ["echo", "first"] and await box.toolbox.specs() is specs
    assert (await box.action("first"), await box.text("echo", text="own")) == ("ask", "own")
    source.offer("second")
    assert (await box.action("second"), await box.text("second", a=1)) == ("allow", "remote {'a': 1}")
    assert (await box.run("first")).data.request == "the agent no longer has the tool first"


async def test_a_source_that_hangs_keeps_its_last_tools(bench, autojump_clock):
    source = Source("first")
    box = bench(source)
    specs = await box.toolbox.specs()
    source.offered = None
    assert await box.toolbox.specs() is specs


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("read", {"path": "a"}),
        ("write", {"path": "a", "content": ""}),
        ("edit", {"path": "a", "old": "a", "new": ""}),
        ("glob", {"pattern": "*"}),
        ("grep", {"pattern": "a"}),
        ("shell", {"command": "true"}),
    ],
)
async def test_without_a_workspace_built_in_tools_fail_unasked(bench, name, arguments):
    verdict = await bench(workspace=UnavailableWorkspace("/", "none is connected")).judge(name, **arguments)
    assert (verdict.action, verdict.error) == ("fail", "The workspace is unavailable: none is connected")
