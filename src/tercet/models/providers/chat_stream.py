"""Reads a Chat Completions stream, as its many servers write it."""

from typing import Literal

from tercet.models.prices import terms_in
from tercet.models.providers.draft import Draft, DraftPart, Kind
from tercet.models.providers.failures import reported
from tercet.models.providers.usage import cost_in, tokens_in
from tercet.models.providers.wire import (
    as_arguments,
    as_index,
    as_object,
    as_objects,
    as_text,
    dumps,
    loads,
)
from tercet.schema.json import Json, JsonObject

_FAILED_FINISHES = ("error", "network_error", "insufficient_system_resource", "abort")
_OPEN, _CLOSE = "<think>", "</think>"
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatReader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._prose: dict[Kind, DraftPart] = {}
        self._details: list[tuple[JsonObject, list[str]]] = []
        self._stage: Literal["start", "thinking", "gap", "answer"] = "start"
        self._held = ""
        self._last_call: DraftPart | None = None
        self._by_index: dict[int, DraftPart] = {}
        self._by_id: dict[tuple[int | None, str], DraftPart] = {}

    def read(self, event: JsonObject) -> None:
        if usage := as_object(event.get("usage") or as_object(event.get("x_groq")).get("usage")):
            self._draft.usage = tokens_in(usage, "prompt_tokens", "completion_tokens") or self._draft.usage
            self._draft.cost = cost_in(usage)
        if "service_tier" in event:
            self._draft.terms |= terms_in(event)
        for choice in as_objects(event.get("choices"))[:1]:
            finish = as_text(choice.get("finish_reason")).lower()
            if choice.get("error") or finish in _FAILED_FINISHES:
                raise reported(choice.get("error") or f"the answer ended with {finish!r}")
            self._delta(
                as_object(choice.get("delta")) or ({} if self._draft.blocks else as_object(choice.get("message")))
            )
            if finish:
                self._draft.finish = finish

    def read_whole(self, completion: JsonObject) -> None:
        self.read(completion)
        self._draft.ended = True

    def close(self) -> None:
        draft = self._draft
        self._write("reasoning" if self._stage == "thinking" else "text", self._held)
        for call in draft.blocks:
            if call.kind == "call" and _was_resent(call):
                del call.pieces[:-1]
        # Some servers never give a finish reason, and end with [DONE] alone.
        if draft.ended and draft.blocks:
            draft.finish = draft.finish or "stop"
        if self._details:
            details = [
                detail | {_DETAIL_TEXT[detail["type"]]: "".join(pieces)} if pieces else detail
                for detail, pieces in self._details
            ]
            self._block("reasoning").opaque = {"reasoning_details": [d for d in details if not _unsigned(d)]}
        draft.blocks.sort(key=lambda block: ("reasoning", "text", "call").index(block.kind))
        draft.blocks = _rejoined(draft.blocks)

    def _delta(self, delta: JsonObject) -> None:
        if len(delta) == 1 and "content" in delta:
            self._content("text", delta["content"])
            return
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if reasoning := as_text(delta.get(field)):
            self._block("reasoning").opaque["field"] = field
            self._write("reasoning", reasoning)
        for detail in as_objects(delta.get("reasoning_details")):
            text = self._detail(detail)
            if not reasoning:
                self._write("reasoning", text)
        self._content("text", delta.get("content"))
        self._write("text", as_text(delta.get("refusal")))
        for fragment in as_objects(delta.get("tool_calls")):
            self._call(fragment)

    def _content(self, kind: Kind, content: Json) -> None:
        if isinstance(content, str):
            self._write(kind, self._after_thoughts(content) if kind == "text" and self._stage != "answer" else content)
            return
        for item in as_objects(content):
            if item.get("type") == "thinking" and kind == "text":
                self._content("reasoning", item.get("thinking"))
            else:
                self._write(kind, as_text(item.get("text")))

    def _after_thoughts(self, text: str) -> str:
        """Servers that parse no reasoning leave it at the start of the content, in tags that chunks may split."""
        text, self._held = self._held + text, ""
        if self._stage == "start":
            if _OPEN.startswith(start := text.lstrip()) and start != _OPEN and len(text) < 100:
                self._held = text
                return ""
            self._stage, text = ("thinking", start[len(_OPEN) :]) if start.startswith(_OPEN) else ("answer", text)
        if self._stage == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._stage = "gap"
            elif _CLOSE.startswith(tail := thought[max(thought.rfind("<"), 0) :]):
                thought, self._held = thought.removesuffix(tail), tail
            self._write("reasoning", thought)
        if self._stage == "gap" and (text := text.lstrip()):
            self._stage = "answer"
        return text

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            self._draft.write(self._block(kind), text)

    def _block(self, kind: Kind) -> DraftPart:
        if kind not in self._prose:
            self._prose[kind] = self._draft.open(kind)
        return self._prose[kind]

    def _detail(self, detail: JsonObject) -> str:
        """Joins OpenRouter's fragments into the blocks that it wants back, and returns the fragment's text."""
        field = _DETAIL_TEXT.get(as_text(detail.get("type")), "")
        text = as_text(detail.get(field)) if field else ""
        last = self._details[-1][0] if self._details else {}
        if field and not last.get("signature") and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            news = {key: value for key, value in detail.items() if value and key != field and value != last.get(key)}
            last.update(news)
        else:
            news = detail
            self._details.append((dict(detail), []))
        if text:
            self._details[-1][1].append(text)
        self._draft.unseen(len(text) + (len(dumps(news)) if news else 0))
        return text

    def _call(self, fragment: JsonObject) -> None:
        function = as_object(fragment.get("function"))
        index, id = as_index(fragment.get("index")), as_text(fragment.get("id"))
        name, arguments = as_text(function.get("name")), as_arguments(function.get("arguments"))
        extra = as_object(fragment.get("extra_content"))
        if not (id or name or arguments or extra):
            return
        call = self._by_id.get((index, id)) or (self._last_call if index is None else self._by_index.get(index))
        if call is None or _is_another(call, index, id, name, arguments):
            call = self._draft.open("call")
        elif arguments.lstrip().startswith("{") and _has_whole_arguments(call):
            if loads(arguments) == loads(call.text) and (id or index is not None):
                arguments = ""  # the finished call once more, which must not run twice
            elif call.text == "{}" and not name:
                call.pieces.clear()
            else:
                name, call = name or call.name, self._draft.open("call")
        if name and name != call.name:
            call.name = name if name.startswith(call.name) else call.name + name
            self._draft.unseen(len(name))
        if id and "id" not in call.opaque:
            call.opaque["id"] = id
            self._by_id[index, id] = self._by_id[None, id] = call
            self._draft.unseen(len(id))
        if extra and extra != call.opaque.get("extra_content"):
            call.opaque["extra_content"] = extra
            self._draft.unseen(len(dumps(extra)))
        if index is not None:
            self._by_index[index] = call
        self._last_call = call
        # Noticed early where it is certain, since the pieces would add up to the square of the arguments' size.
        if call.pieces and len(last := call.pieces[-1]) > 100 and last[0] == "{" and arguments.startswith(last):
            call.pieces = [last]
            self._draft.write(call, arguments[len(last) :])
            call.pieces = ["".join(call.pieces)]
        else:
            self._draft.write(call, arguments)


def _is_another(call: DraftPart, index: int | None, id: str, name: str, arguments: str) -> bool:
    """Whether a fragment starts a new call. Servers omit and reuse indexes and ids, and repeat and split names."""
    if not name or not call.name:
        return False
    new_id = bool(id) and id != call.opaque.get("id", id)
    if name != call.name:
        return new_id or index is None or bool(call.pieces)
    return new_id and (not call.pieces or _has_whole_arguments(call) or (index is None and _begins(call, arguments)))


def _begins(call: DraftPart, arguments: str) -> bool:
    """Whether `arguments` open an object where `call`, which has some, can take none."""
    return arguments.startswith('{"') and call.pieces[-1].rstrip()[-1:] not in (":", "[", ",", "")


def _rejoined(blocks: list[DraftPart]) -> list[DraftPart]:
    """Some servers number fragments, not calls. What never got a name is the rest of the unfinished call before it."""
    kept: list[DraftPart] = []
    for block in blocks:
        last = kept[-1] if kept and kept[-1].kind == "call" else None
        if last is not None and not block.name and not _has_whole_arguments(last):
            last.pieces += block.pieces
        else:
            kept.append(block)
    return kept


def _was_resent(call: DraftPart) -> bool:
    """Some servers send the arguments from their start in each chunk, or once more at the end."""
    is_again = len(call.pieces) > 1 and call.pieces[-1].startswith(call.pieces[0])
    return is_again and not _has_whole_arguments(call) and isinstance(loads(call.pieces[-1]), dict)


def _has_whole_arguments(call: DraftPart) -> bool:
    return bool(call.pieces) and call.pieces[-1].rstrip()[-1:] in ("}", "") and isinstance(loads(call.text), dict)


def _unsigned(detail: JsonObject) -> bool:
    claude = as_text(detail.get("format")).startswith("anthropic")
    return claude and detail.get("type") == "reasoning.text" and not detail.get("signature")
