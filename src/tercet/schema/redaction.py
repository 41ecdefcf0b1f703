"""Applies a host's `redact` to text that is about to be stored."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress

from attrs import evolve, frozen

from tercet.schema import events
from tercet.schema.attachments import PDF, text_in
from tercet.schema.calls import FINAL_ANSWER
from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json, JsonObject, valid_text
from tercet.schema.messages import FilePart, ReasoningPart, TextPart

REMOVED = "[redacted]"
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_LINE_NUMBER = re.compile(r"^\d+\t", re.MULTILINE)


@frozen
class Redactor:
    """If the function fails, what a caller sent is refused, and a result is withheld. Neither is stored as it is."""

    function: Callable[[str], str] | None = None

    def text(self, text: str) -> str:
        """In JSON, each string with an escape is also redacted as it reads."""
        if self.function is None:
            return text
        if text[:1] in "{[" and "\\" in text:
            text = _STRING.sub(self._unescaped, text)
        return self._apply(text)

    def result(self, text: str) -> str:
        try:
            return self.text(text)
        except InvalidParams as error:
            return f"[Withheld: {error}.]"

    def json(self, value: Json) -> Json:
        """Each string and number on its own, and then each with its key. Keys that become equal are numbered."""
        if self.function is None or isinstance(value, bool | None):
            return value
        if isinstance(value, list):
            return [self.json(item) for item in value]
        if not isinstance(value, dict):
            return value if (redacted := self.text(str(value))) == str(value) else redacted
        members: JsonObject = {}
        for key, item in value.items():
            name, item = self.text(key), self.json(item)
            if isinstance(item, str | int | float):
                member = json.dumps({name: item}, ensure_ascii=False)
                item = item if self._apply(member) == member else REMOVED
            while name in members:
                name = f"{name} ({len(members) + 1})"
            members[name] = item
        return members

    def page(self, text: str) -> str:
        """A file's lines lose their numbers if those would hide a secret that spans lines."""
        if self.function is None:
            return text
        bare = self.result(_LINE_NUMBER.sub("", text))
        return text if bare == _LINE_NUMBER.sub("", self.result(text)) else f"{bare}\n[Shown without line numbers.]"

    def file(self, file: FilePart) -> FilePart:
        if self.function is None:
            return file
        if file.media_type != PDF:
            file = evolve(file, data=base64.b64encode((self.text(text_in(file)) or " ").encode()).decode())
        return evolve(file, name=file.name and self.text(file.name))

    def event(self, data: events.EventData) -> events.EventData:
        """Covers what a model has written. A call's arguments stay, since its tool would act on a marker."""
        match data:
            case events.StepEnded() | events.StepFailed() | events.StepInterrupted():
                return evolve(data, parts=tuple(map(self._part, data.parts)))
            case events.CompactionEnded():
                return evolve(data, summary=self.result(data.summary))
            case events.ToolCalled() if data.name == FINAL_ANSWER:
                try:
                    return evolve(data, arguments=self.json(data.arguments))
                except InvalidParams as error:
                    return evolve(data, arguments={"value": f"[Withheld: {error}.]"})
        return data

    def _part(self, part: TextPart | ReasoningPart) -> TextPart | ReasoningPart:
        """A provider's data would no longer fit the changed text, and may hold a copy of it."""
        text = self.result(part.text)
        return part if text == part.text else evolve(part, text=text, opaque=None)

    def _unescaped(self, literal: re.Match[str]) -> str:
        with suppress(ValueError):
            if "\\" in literal[0] and (redacted := self._apply(text := json.loads(literal[0]))) != text:
                return json.dumps(redacted, ensure_ascii=False)
        return literal[0]

    def _apply(self, text: str) -> str:
        assert self.function is not None
        try:
            if isinstance(redacted := self.function(text), str):
                return valid_text(redacted)
            problem = f"returned {type(redacted).__name__}, and not a string"
        except Exception as error:
            problem = f"raised {type(error).__name__}"
        raise InvalidParams(f"the runtime's redact function {problem}, so the text was not stored")
