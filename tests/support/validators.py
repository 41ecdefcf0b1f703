"""The rules by which the strictest servers of each protocol refuse a request."""

import json
import re

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


def check_chat(body, strict_turns=False):
    messages = body["messages"][body["messages"][0]["role"] == "system" :]
    assert body.get("tools") != [] and ("tool_choice" not in body or "tools" in body)
    assert messages[0]["role"] == "user" and messages[-1]["role"] in ("user", "tool")
    owed, seen, before = [], set(), None
    for message in messages:
        role, content, calls = message["role"], message["content"], message.get("tool_calls")
        assert role in ("user", "assistant", "tool") and calls != []
        if role == "tool":
            assert message["tool_call_id"] == owed.pop(0)
        else:
            assert not owed
        assert (before, role) != ("assistant", "assistant")
        assert not strict_turns or (before, role) not in (("user", "user"), ("tool", "user"))
        before = role
        if isinstance(content, list):
            assert content and all(part["type"] == "image_url" or part["text"].strip() for part in content)
        else:
            assert content.strip() or calls
        for call in calls or []:
            assert re.fullmatch(r"[A-Za-z0-9]{9}" if strict_turns else r"\S+", call["id"]) and call["id"] not in seen
            assert NAME(call["function"]["name"]) and isinstance(json.loads(call["function"]["arguments"]), dict)
            seen.add(call["id"])
            owed.append(call["id"])
    assert not owed


def check_responses(body):
    items = body["input"]
    assert body["store"] is False and body.get("instructions", "x").strip()
    assert body.get("tools") != [] and ("tool_choice" not in body or "tools" in body)
    assert items[-1].get("role") == "user" or items[-1]["type"] == "function_call_output"
    owed, seen = [], set()
    for item, following in zip(items, [*items[1:], None], strict=True):
        kind = item.get("type", "message")
        if kind == "message":
            assert item["role"] == "assistant" or (item["role"] == "user" and not owed)
            text = "input_text" if item["role"] == "user" else "output_text"
            assert item["content"]
            assert all(p["type"] == "input_image" or (p["type"] == text and p["text"].strip()) for p in item["content"])
        elif kind == "reasoning":
            assert item["encrypted_content"] and isinstance(item["summary"], list)
            assert following.get("type") in ("reasoning", "function_call") or following["role"] == "assistant"
        elif kind == "function_call":
            assert NAME(item["call_id"]) and item["call_id"] not in seen
            assert NAME(item["name"]) and isinstance(json.loads(item["arguments"]), dict)
            seen.add(item["call_id"])
            owed.append(item["call_id"])
        else:
            assert kind == "function_call_output" and item["call_id"] == owed.pop(0) and item["output"].strip()
    assert not owed


def check_anthropic(body):
    messages = body["messages"]
    assert [m["role"] for m in messages] == ["user", "assistant"] * (len(messages) // 2) + ["user"]
    assert body["max_tokens"] > 0 and all(block["text"].strip() for block in body.get("system", []))
    assert body.get("tools") != [] and ("tool_choice" not in body or "tools" in body)
    blocks = [block for message in messages for block in message["content"]]
    assert sum("cache_control" in block for block in blocks + body.get("system", []) + body.get("tools", [])) <= 4
    owed, seen = [], set()
    for message in messages:
        content = message["content"]
        assert content and content[-1]["type"] not in ("thinking", "redacted_thinking")
        assert [block.get("tool_use_id") for block in content[: len(owed)]] == owed
        assert not any(block["type"] == "tool_result" for block in content[len(owed) :])
        owed = [block["id"] for block in content if block["type"] == "tool_use"]
    for block in blocks:
        if block["type"] == "tool_use":
            assert NAME(block["id"]) and block["id"] not in seen and body["tools"]
            assert NAME(block["name"]) and isinstance(block["input"], dict)
            seen.add(block["id"])
        elif block["type"] != "image":
            field = {"text": "text", "tool_result": "content", "thinking": "signature", "redacted_thinking": "data"}
            assert block[field[block["type"]]].strip()
