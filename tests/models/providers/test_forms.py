"""Each protocol's own form for files, a forced tool and a limit of output."""

import json

import pytest
from attrs import evolve

import tercet
from support.calling import TOOL, message, request
from support.files import GIF, NOTES, PDF
from support.provider import Provider, refuse
from tercet.models.model import price_of
from tercet.models.resolver import Models

PDF_URL, GIF_URL = f"data:application/pdf;base64,{PDF.data}", f"data:image/gif;base64,{GIF.data}"
PROSE = '<file name="notes.txt">\nCafé at nine\n</file>'
PROVIDERS = ("openai", "openai-responses", "anthropic")
HISTORY = (
    evolve(message("user", "read"), files=(PDF, NOTES)),
    message("assistant", tercet.ToolPart("call_1", "look", {}, "succeeded", "seen", files=(GIF,))),
)


async def sent(provider, *refusals, settings=None, history=HISTORY, **fields):
    """The body of each request, and its error's type."""
    asked, errors = evolve(request(*history, tools=(TOOL,)), **fields), []
    with Provider(*(refusals or [refuse(401)])) as server:
        models = Models()
        model = models.adopt(tercet.ModelSettings(f"{provider}/x", server.url, **settings or {}))
        for _ in refusals or "1":
            with pytest.raises(tercet.ModelError) as raised:
                await model.stream(asked)
            errors.append(raised.value.type)
        await models.aclose()
    return [each.json for each in server.requests], errors


async def test_chat_completions():
    [body], _ = await sent("openai", forced_tool=TOOL.name, max_output_tokens=50)
    prompt, _, result, files = [each["content"] for each in body["messages"] if each["role"] != "system"]
    assert prompt[1:] == [
        {"type": "file", "file": {"filename": "order.pdf", "file_data": PDF_URL}},
        {"type": "text", "text": PROSE},
    ]
    assert (result, files[1]) == ("seen", {"type": "image_url", "image_url": {"url": GIF_URL}})
    assert (body["tool_choice"], body["max_tokens"]) == ({"type": "function", "function": {"name": TOOL.name}}, 50)


async def test_responses():
    [body], _ = await sent("openai-responses", forced_tool=TOOL.name, max_output_tokens=50)
    prompt, _, result = body["input"]
    assert prompt["content"][1] == {"type": "input_file", "filename": "order.pdf", "file_data": PDF_URL}
    assert [part.get("text") or part["image_url"] for part in result["output"]] == ["seen", GIF_URL]
    assert (body["tool_choice"], body["max_output_tokens"]) == ({"type": "function", "name": TOOL.name}, 50)


async def test_anthropic():
    [body], _ = await sent("anthropic", forced_tool=TOOL.name, max_output_tokens=50)
    prompt, _, [result] = [each["content"] for each in body["messages"]]
    assert [(each["type"], each["title"], each["source"]) for each in prompt[1:]] == [
        ("document", "order.pdf", {"type": "base64", "media_type": "application/pdf", "data": PDF.data}),
        ("document", "notes.txt", {"type": "text", "media_type": "text/plain", "data": "Café at nine"}),
    ]
    assert [each["type"] for each in result["content"]] == ["text", "image"]
    assert (body["tool_choice"], body["max_tokens"]) == ({"type": "tool", "name": TOOL.name}, 50)


@pytest.mark.parametrize(("limit", "thinking"), [(9000, 4000), (3000, 1500), (2000, None)])
async def test_thinking_fits_the_limit_and_is_never_forced(limit, thinking):
    settings = {"options": {"thinking": {"type": "enabled", "budget_tokens": 4000}}}
    [body], _ = await sent("anthropic", settings=settings, forced_tool=TOOL.name, max_output_tokens=limit)
    assert (body.get("thinking", {}).get("budget_tokens"), "tool_choice" in body) == (thinking, False)


async def test_no_option_lifts_the_limit():
    [body], _ = await sent("openai", settings={"options": {"max_completion_tokens": 900}}, max_output_tokens=50)
    assert (body["max_completion_tokens"], "max_tokens" in body) == (50, False)


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_what_a_model_cannot_take_becomes_a_note(provider):
    reasons = ("tool_choice is not supported", "PDF input is not supported", "no vision here", "something else")
    bodies, errors = await sent(provider, *[refuse(400, each) for each in reasons], forced_tool=TOOL.name)
    texts = [json.dumps(body, ensure_ascii=False) for body in bodies]
    assert errors == ["server"] * 3 + ["invalid_request"]
    assert [[each in text for each in ("tool_choice", PDF.data, GIF.data)].count(True) for text in texts] == [
        3,
        2,
        1,
        0,
    ]
    assert "'order.pdf' was left out" in texts[-1] and "Café at nine" in texts[-1]


async def test_files_stay_in_if_a_refusal_does_not_name_them():
    bodies, errors = await sent("openai", *[refuse(400, "bad request")] * 2)
    assert ([PDF.data in json.dumps(body) for body in bodies], errors) == ([True] * 2, ["invalid_request"] * 2)


def test_a_well_known_model_has_its_window_and_its_price_for_the_size_of_the_input():
    known = tercet.model("anthropic/claude-sonnet-4-5")
    small, large = price_of(known, 1000), price_of(known, 900_000)
    assert known.context_window >= 200_000 and 0 < small.cache_read < small.input < large.input
    assert tercet.model("openai/gpt-4o", price=tercet.Price(1, 2)).price == tercet.Price(1, 2)
    assert tercet.model("ollama/gpt-4o").price is tercet.model("openai/unheard-of").price is None
