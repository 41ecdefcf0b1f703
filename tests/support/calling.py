"""Requests for calling a model directly, without a runtime."""

from contextlib import asynccontextmanager

from support.provider import Provider
from tercet.models.model import ModelRequest, ToolSpec
from tercet.models.resolver import Models, ModelSettings
from tercet.schema.messages import Message, TextPart

PROTOCOLS = {"chat": "openai/x", "responses": "openai-responses/x", "anthropic": "anthropic/x"}
TOOL = ToolSpec("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}})


class Live:
    def __init__(self):
        self.texts, self.thoughts, self.reports = [], [], 0

    def text(self, text):
        self.texts.append(text)
        self.progress()

    def reasoning(self, text):
        self.thoughts.append(text)
        self.progress()

    def progress(self):
        self.reports += 1


def message(role, *parts, seq=1, **fields):
    parts = tuple(TextPart(part) if isinstance(part, str) else part for part in parts)
    return Message(f"msg_{seq}", seq, role, parts, **fields)


def request(*messages, system="", tools=(), live=None, **fields):
    return ModelRequest("ses_a", system, messages or (message("user", "go"),), tools, live or Live(), **fields)


@asynccontextmanager
async def open_model(protocol, *script, environ=None, tls=None, **settings):
    """A model named `m` and the scripted provider that it talks to."""
    with Provider(*script, tls=tls) as provider:
        aliases = {"m": ModelSettings(PROTOCOLS.get(protocol, protocol), **settings)}
        models = Models(base_url=provider.url, aliases=aliases, environ=environ or {})
        try:
            yield models.resolve("m"), provider
        finally:
            await models.aclose()
