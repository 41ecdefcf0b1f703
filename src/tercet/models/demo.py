"""The `demo` model: fixed rules that stream text and call tools, with no key and no network."""

import math
import re
from collections.abc import Sequence
from typing import Any

import trio

from tercet.models.model import Answer, BuiltInModel, Call, ModelRequest, ToolSpec
from tercet.models.schemas import referred_to
from tercet.schema.events import TOOL_INTERRUPTED
from tercet.schema.messages import Message, TextPart, ToolPart, is_prompt
from tercet.schema.money import Price

_WORD_SECONDS = 0.015
_MAX_PAUSES = 100
_MAX_CALLS = 16
_MAX_DEPTH = 8

# The phrase as the help shows it, its tool, and the pattern whose groups are the arguments.
_PHRASES = (
    ("list files", "glob", r"list (?:all |the )*files(?: matching (?P<pattern>\S+)|\b.*)"),
    ("read PATH", "read", r"read (?:the file )?(?P<path>\S+)"),
    ("write PATH TEXT", "write", r"write (?P<path>\S+) (?P<content>.+)"),
    ("edit PATH OLD NEW", "edit", r"edit (?P<path>\S+) (?P<old>\S+) (?P<new>\S+)"),
    ("search PATTERN", "grep", r"search (?:for )?(?P<pattern>.+)"),
    ("run COMMAND", "shell", r"run (?P<command>.+)"),
)


class DemoModel(BuiltInModel):
    def __init__(self, name: str = "demo", context_window: int | None = None, price: Price | None = None) -> None:
        self.name, self.price = name, price or Price(0, 0)
        self.context_window = context_window

    async def stream(self, request: ModelRequest) -> Answer:
        text, calls = _decide(request)
        if forced := [tool for tool in request.tools if tool.name == request.forced_tool]:
            text, calls = "This answer is made up.", [_made_up_call(forced[0], text)]
        words = re.findall(r"\s*\S+\s*", text)
        step = math.ceil(len(words) / _MAX_PAUSES)
        for start in range(0, len(words), step):
            request.live.text("".join(words[start : start + step]))
            await trio.sleep(_WORD_SECONDS)
        return Answer((TextPart(text), *calls), "tool_calls" if calls else "stop")


def _decide(request: ModelRequest) -> tuple[str, list[Call]]:
    messages = request.messages
    asked = next((n for n in reversed(range(len(messages))) if is_prompt(messages[n])), None)
    prompt = "" if asked is None else messages[asked].text
    tools = [tool.name for tool in request.tools] if request.tool_choice == "auto" else []
    last = messages[-1].text if messages and messages[-1].role != "assistant" else ""
    if not tools and re.search(r"summar", f"{request.reminder} {last} {'' if request.tools else request.system}", re.I):
        return _digest(messages), []
    if last.startswith("[The background call ") and messages[-1].synthetic:
        return "A call in the background has ended:\n\n" + _fenced(last.partition("\n")[2] or "(no output)"), []
    if made := [part for m in messages[asked or 0 :] for part in m.parts if isinstance(part, ToolPart)]:
        return "\n\n".join(_report(call) for call in made[-_MAX_CALLS:]), []
    if calls := _calls(prompt, tools):
        return f"Calling {', '.join(_code(call.name) for call in calls)}.", calls
    return _help(prompt, tools), []


def _calls(prompt: str, tools: list[str]) -> list[Call]:
    """One call for each line, if each line asks for one. Otherwise the whole prompt may ask for one."""
    lines = [line for line in prompt.splitlines() if line.strip()]
    calls = [call for line in lines[:_MAX_CALLS] if (call := _call(line, tools))]
    if len(calls) == len(lines):
        return calls
    return [call] if (call := _call(prompt, tools)) else []


def _call(text: str, tools: list[str]) -> Call | None:
    text = re.sub(r"^please,? ", "", text.strip(), flags=re.I)
    if (match := re.fullmatch(r"call ([\w.-]+)\s*(\{.*)?", text, re.I | re.S)) and match[1] in tools:
        return Call(match[1], match[2] or {})
    for _, tool, pattern in _PHRASES:
        if tool in tools and (match := re.fullmatch(pattern, text, re.I | re.S)):
            return Call(tool, {name: value or "*" for name, value in match.groupdict().items()})
    return None


def _made_up_call(tool: ToolSpec, text: str) -> Call:
    """The plainest arguments of the right types, with `text` for each string."""

    def make_up(schema: Any, depth: int) -> Any:
        match schema:
            case _ if depth > _MAX_DEPTH:
                return None
            case {"const": value} | {"enum": [value, *_]} | {"type": "integer" | "number", "minimum": value}:
                return value
            case {"$ref": str()}:
                return make_up(referred_to(schema, tool.parameters), depth + 1)
            case {"anyOf": [*_, last]} | {"oneOf": [*_, last]}:
                return make_up(last, depth + 1)
            case {"properties": dict(fields), "required": list(names)}:
                return {name: make_up(fields.get(name), depth + 1) for name in names}
            case {"type": str(kind) | [*_, str(kind)]}:
                return {"string": text, "integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}.get(
                    kind
                )
        return None

    return Call(tool.name, make_up(tool.parameters, 0))


def _report(call: ToolPart) -> str:
    if call.status == "succeeded":
        return f"{_code(call.name)} returned:\n\n{_fenced(call.output or '(no output)')}"
    if call.status == "failed" and call.error != TOOL_INTERRUPTED:
        return f"{_code(call.name)} failed:\n\n{_fenced(call.error or '(no output)')}"
    return (
        f"{_code(call.name)} was interrupted, so its outcome is unknown: it may or may not have taken effect. "
        "I will not repeat the call. Check what it did, and ask again if it is still needed."
    )


def _help(prompt: str, tools: list[str]) -> str:
    lines = [f"You said: {_code(_short(prompt, 200))}", ""] if prompt.strip() else []
    lines.append("I am Tercet's **demo** model: a few fixed rules, and no language model.")
    if tools:
        lines += ["", "I understand these, one to a line:", ""]
        lines += [f"- `{phrase}`" for phrase, tool, _ in _PHRASES if tool in tools]
        lines.append(f'- `call NAME {{"argument": "value"}}`, for {", ".join(map(_code, tools[:20]))}')
    lines += ["", "For real answers, choose a model: `--model ollama/NAME`, `openai/NAME` or `anthropic/NAME`."]
    return "\n".join(lines)


def _digest(messages: Sequence[Message]) -> str:
    prompts = [_short(message.text, 60) for message in messages if is_prompt(message)]
    calls = [part for message in messages for part in message.parts if isinstance(part, ToolPart)]
    lines = [f"Summary by the demo model's fixed rules. Prompts: {len(prompts)}. Tool calls: {len(calls)}."]
    if prompts:
        lines.append(f"Latest prompts: {'; '.join(prompts[-3:])}")
    if calls:
        lines.append(f"Latest calls: {'; '.join(f'{_short(call.name, 64)} {call.status}' for call in calls[-3:])}")
    return "\n".join(lines)


def _short(text: str, limit: int) -> str:
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit else f"{line[:limit]}…"


def _code(text: str) -> str:
    return "`" + text.replace("`", "'") + "`"


def _fenced(output: str) -> str:
    shown = "\n".join(output[:2000].splitlines()[:20]).rstrip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", shown))])
    return f"{fence}\n{shown}{'' if len(shown) >= len(output.rstrip()) else ' …'}\n{fence}"
