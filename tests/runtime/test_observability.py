"""Spans and logs say what happened, and never what was said."""

import logging
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import tercet
from support.agents import Hold, ask, call, tool_parts
from support.provider import Provider, Response

pytestmark = pytest.mark.usefixtures("no_actor_crashes")


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


async def test_each_request_and_call_has_a_span(host, stage, provider, exporter):
    stage.name = "openai-responses/gpt"
    stage.script = [tercet.Answer((call("effect", label="a"),), "tool_calls", tercet.Usage(10, 2, 4, 1))]
    async with host.open(tracer_provider=provider) as session:
        await ask(session)
        [part] = await tool_parts(session)
    request, tool, last = exporter.get_finished_spans()
    shared = {"gen_ai.conversation.id": "ses_1", "gen_ai.agent.name": "default"}
    assert (request.name, request.kind, last.name) == ("chat gpt", SpanKind.CLIENT, "chat gpt")
    assert dict(request.attributes) == shared | {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt",
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.cache_creation.input_tokens": 1,
        "gen_ai.usage.cache_write.input_tokens": 1,
    }
    assert (tool.name, tool.kind, tool.status.status_code) == (
        "execute_tool effect",
        SpanKind.INTERNAL,
        StatusCode.UNSET,
    )
    assert dict(tool.attributes) == shared | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "effect",
        "gen_ai.tool.call.id": part.id,
        "gen_ai.tool.type": "function",
    }


async def test_a_failure_gives_its_type_and_no_text(host, stage, provider, exporter):
    stage.script = [["private", call("broken")], tercet.ModelError("quota", "private"), hold := Hold(text="private")]
    async with host.open([stage.agent(instructions="private")], tracer_provider=provider) as session:
        await ask(session, "private")
        await session.prompt("private")
        await hold.reached.wait()
        await session.interrupt()
    spans = exporter.get_finished_spans()
    assert [span.attributes.get("error.type") for span in spans] == [None, "tool_error", "quota", "cancelled"]
    assert {span.status.status_code for span in spans[1:]} == {StatusCode.ERROR}
    assert not any(text in span.to_json() for span in spans for text in ("private", "out of order"))


async def test_a_tools_own_spans_nest_in_its_call_and_no_call_nests_in_the_hosts(host, stage, provider, exporter):
    tracer = provider.get_tracer("host")

    def lookup() -> str:
        with tracer.start_as_current_span("query"):
            return "found"

    stage.script = [call("lookup")]
    with tracer.start_as_current_span("main"):
        async with host.open([tercet.Agent(model=stage, tools=[lookup])], tracer_provider=provider) as session:
            await ask(session)
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert (spans["query"].parent, spans["execute_tool lookup"].parent) == (spans["execute_tool lookup"].context, None)


async def test_a_traced_model_keeps_its_window_and_its_summaries_have_spans(host, stage, provider, exporter):
    stage.context_window = 2000
    async with host.open([tercet.Agent(model=stage)], tracer_provider=provider) as session:
        for _ in range(3):
            await ask(session, "word " * 500)
    assert len(exporter.get_finished_spans()) == len(stage.requests) > 3


def test_without_a_provider_opentelemetry_is_never_imported(tmp_path):
    script = """
import sys, trio, tercet
async def main():
    async with tercet.open_runtime("data") as runtime:
        session = await runtime.create_session()
        print((await session.wait((await session.prompt("hi")).id)).status, "opentelemetry" in sys.modules)
trio.run(main)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("completed False\n", "")


@pytest.mark.parametrize(("name", "shown"), [("alias", "openai"), ("openai-chat/gpt", "openai"), (None, "aws.bedrock")])
async def test_a_span_has_the_convention_s_name_of_the_provider(host, stage, provider, exporter, name, shown):
    stage.name, models = "bedrock/gpt", {"alias": tercet.ModelSettings("openai/gpt")}
    with Provider() as server:
        options = {"models": models, "base_url": server.url, "tracer_provider": provider}
        async with host.open([tercet.Agent(model=name or stage)], **options) as session:
            await ask(session)
    [span] = exporter.get_finished_spans()
    assert (span.name, span.attributes["gen_ai.provider.name"]) == ("chat gpt", shown)


async def test_logs_name_the_session_and_hold_no_prompt_argument_or_key(host, stage, caplog, monkeypatch):
    async def lookup(name: str) -> str:
        raise KeyError(name)

    caplog.set_level(logging.INFO)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-" + 3 * "hush")
    secret = 2 * "hush"
    stage.script = [call("lookup", name=secret), hold := Hold(text=secret)]
    agents = [tercet.Agent(model=stage, instructions=secret, tools=[lookup])]
    async with host.cut_off(agents) as session:
        await session.prompt(secret)
        await hold.reached.wait()
    with Provider(Response(400, [f'{{"error": {{"message": "bad schema {secret}, sk-{3 * "hush"}"}}}}'])) as server:
        async with host.open([tercet.Agent(model="openai/x")], base_url=server.url) as session:
            assert (await session.wait()).status == "failed"
    warnings = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert [(record.getMessage()[:6], record.session_id) for record in warnings] == 2 * [("ses_1:", "ses_1")]
    assert secret not in caplog.text
