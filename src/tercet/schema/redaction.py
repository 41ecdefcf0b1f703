"""Applies a host's `redact` to text that is about to be stored."""

import base64
from collections.abc import Callable

from attrs import evolve, frozen

from tercet.schema.attachments import PDF, text_in
from tercet.schema.errors import InvalidParams
from tercet.schema.json import Json, valid_text
from tercet.schema.messages import FilePart


@frozen
class Redactor:
    """If the function fails, what a caller sent is refused, and a result is withheld. Neither is stored as it is."""

    function: Callable[[str], str] | None = None

    def text(self, text: str) -> str:
        if self.function is None:
            return text
        try:
            if isinstance(redacted := self.function(text), str):
                return valid_text(redacted)
            problem = f"returned {type(redacted).__name__}, and not a string"
        except Exception as error:
            problem = f"raised {type(error).__name__}"
        raise InvalidParams(f"the runtime's redact function {problem}, so the text was not stored")

    def result(self, text: str) -> str:
        try:
            return self.text(text)
        except InvalidParams as error:
            return f"[Withheld: {error}.]"

    def json(self, value: Json) -> Json:
        if self.function is None or isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        return [self.json(item) for item in value] if isinstance(value, list) else value

    def file(self, file: FilePart) -> FilePart:
        if self.function is None:
            return file
        if file.media_type != PDF:
            file = evolve(file, data=base64.b64encode((self.text(text_in(file)) or " ").encode()).decode())
        return evolve(file, name=file.name and self.text(file.name))
