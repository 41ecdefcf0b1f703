import json
from functools import partial

import pytest
from attrs import evolve
from hypothesis import HealthCheck, given, settings, strategies

from support.calling import TOOL, message, request
from support.validators import check_anthropic, check_chat, check_responses
from tercet.models.providers.chat import ChatCompletions
from tercet.models.providers.http_model import HttpModel
from tercet.models.resolver import Models
from tercet.schema.messages import Failure, ImagePart, Message, ReasoningPart, TextPart, ToolPart

CHECKS = {
    "openai/x": check_chat,
    "openai/mistral-large": partial(check_chat, strict_turns=True),
    "openai-responses/x": check_responses,
    "anthropic/x": check_anthropic,
}
MODELS = Models(base_url="http://127.0.0.1:1", environ={})
one_of, builds = strategies.sampled_from, strategies.builds

texts = one_of(["a", "", " \n", "two words ", "é\0😀", "half \ud83d"])
opaques = one_of(
    [
        None,
        {"id": "call_0"},
        {"id": "functions.add:0", "item_id": "fc_SECRET", "extra_content": {"google": "SECRET"}},
        {"id": "abcDEF123"},
        {"signature": "SECRET"},
        {"redacted": "SECRET"},
        {"encrypted_content": "SECRET", "item_id": "rs_1"},
        {"field": "reasoning_content"},
        {"reasoning_details": [{"data": "SECRET"}]},
        {"id": 5, "signature": [], "summary": 1, "field": {}, "reasoning_details": 3},
    ]
)
calls = builds(
    ToolPart,
    one_of(["call_1", "call_2", "call_a.b:c"]),
    one_of(["add", "", "no such.tool!", "n" * 100]),
    one_of([{}, {"a": 1}, {"a": 2**70, "b": "\udc00"}]),
    one_of(["succeeded", "failed", "pending", "running"]),
    strategies.none() | texts,
    strategies.none() | texts,
    opaques,
)
parts = strategies.one_of(
    builds(TextPart, texts, opaque=opaques),
    builds(ReasoningPart, one_of(["", "SECRET thought"]), opaques),
    calls,
    strategies.just(ImagePart("image/png", "AAAA")),
)
histories = strategies.lists(
    builds(
        Message,
        strategies.just("msg_1"),
        strategies.just(0),
        one_of(["assistant", "assistant", "user", "system"]),
        strategies.lists(parts, max_size=4).map(tuple),
        error=one_of([None, Failure("unknown", "cut")]),
        model=one_of([*CHECKS, "demo"]),
    ),
    max_size=8,
).map(lambda messages: tuple(evolve(m, seq=n) for n, m in enumerate(messages, 1)))


def body(name, messages, **fields):
    model, asked = MODELS.resolve(name), evolve(request(**fields), messages=tuple(messages))
    return b"".join(model._body(asked, model._history(asked))).decode()


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(histories, texts, strategies.none() | texts, one_of([(), (TOOL,)]), one_of(["auto", "none"]))
def test_any_history_cut_anywhere_gives_a_valid_request_in_every_protocol(history, system, reminder, tools, choice):
    fields = {"system": system, "reminder": reminder, "tools": tools, "tool_choice": choice}
    cuts = [history[:end] for end in range(len(history) + 1)] + [history[start:] for start in range(len(history))]
    for name, check in CHECKS.items():
        memo = {}
        for cut in cuts:
            extended = body(name, cut, _memo=memo, **fields)
            check(json.loads(extended))
            assert extended == body(name, cut, **fields)
            assert "SECRET" not in extended or any(m.model == name for m in cut)


def turns(count):
    for n in range(count):
        yield message("user", f"prompt {n} " + "word " * 100, seq=2 * n)
        yield message("assistant", ToolPart(f"call_{n}", "add", {"a": n}, "succeeded", "ok"), seq=2 * n + 1)


@pytest.mark.parametrize("name", CHECKS)
def test_a_request_starts_with_the_one_before_it(name):
    history = [*turns(3), message("assistant", "cut o"), message("assistant", "whole"), message("user", "more")]
    before = []
    for end in (1, 2, 4, 6, 7, 9):
        sent = json.loads(body(name, history[:end]).replace(',"cache_control":{"type":"ephemeral"}', ""))
        items = sent.get("messages") or sent["input"]
        kept = before[:-1] if name.startswith("anthropic") else before
        assert items[: len(kept)] == kept
        before = items


def test_a_long_history_is_extended_and_not_encoded_again(monkeypatch):
    history, memo, encoded = list(turns(500)), {}, []
    body("openai/x", history[:-2], _memo=memo)
    reply = ChatCompletions.reply
    monkeypatch.setattr(ChatCompletions, "reply", lambda *arguments: encoded.append(1) or reply(*arguments))
    sent = json.loads(body("openai/x", history, _memo=memo))
    assert (len(sent["messages"]), len(encoded)) == (1500, 2)
    check_chat(sent)


def test_later_system_messages_and_the_reminder_go_as_marked_user_text():
    history = [message("system", "Summary."), message("user", "go"), message("assistant", "cut o")]
    sent = json.loads(body("openai/x", history, reminder="Last step."))["messages"]
    assert [(m["role"], m["content"]) for m in sent] == [
        ("user", "<system-message>\nSummary.\n</system-message>"),
        ("user", "go"),
        ("assistant", "cut o"),
        ("user", "Continue."),
        ("user", "<system-message>\nLast step.\n</system-message>"),
    ]


def test_empty_and_missing_results_are_sent_as_words():
    parts = [ToolPart("call_1", "add", {}, "succeeded", " "), ToolPart("call_2", "add", {}, "running")]
    sent = json.loads(body("openai/x", [message("user", "go"), message("assistant", *parts)]))["messages"]
    assert [m["content"] for m in sent[2:]] == ["(no output)", "Tool execution interrupted"]


def test_anthropic_caches_the_tools_the_system_and_the_last_two_prompts_but_not_the_reminder():
    sent = json.loads(body("anthropic/x", turns(3), system="Be brief.", tools=(TOOL,), reminder="Last step."))
    assert "cache_control" in sent["system"][0] and "cache_control" in sent["tools"][0]
    marks = [["cache_control" in block for block in m["content"]] for m in sent["messages"][::2]]
    assert marks == [[False], [False, False], [False, True], [True, False]]


@pytest.mark.parametrize(
    ("name", "host", "fields"),
    [
        ("openai/x", "api.openai.com", {"prompt_cache_key"}),
        ("openai-responses/x", "api.openai.com", {"prompt_cache_key"}),
        ("openrouter/anthropic/claude", "openrouter.ai", {"cache_control", "session_id"}),
        ("openai/x", "127.0.0.1", set()),
    ],
)
def test_cache_fields_are_only_for_the_providers_that_take_them(name, host, fields):
    model = HttpModel(evolve(MODELS.resolve(name)._endpoint, host=host), None, None, None)
    sent = json.loads(b"".join(model._body(request(), model._history(request()))))
    assert sent.keys() & {"prompt_cache_key", "cache_control", "session_id"} == fields
