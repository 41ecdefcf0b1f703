"""Where an HTTP model is, and how to address it."""

import re
from typing import Literal

from attrs import field, frozen

from tercet.schema.json import JsonObject
from tercet.schema.messages import ImagePart, Message

_PROVIDERS_BY_DOMAIN = {
    ".aiplatform.googleapis.com": "google-vertex",
    "-aiplatform.googleapis.com": "google-vertex",
    ".amazonaws.com": "bedrock",
    ".api.aws": "bedrock",
    ".azure.com": "azure",
    ".cohere.ai": "cohere",
    ".deepseek.com": "deepseek",
    ".generativelanguage.googleapis.com": "google",
    ".groq.com": "groq",
    ".mistral.ai": "mistral",
    ".moonshot.ai": "moonshotai",
    ".openrouter.ai": "openrouter",
    ".perplexity.ai": "perplexity",
    ".x.ai": "xai",
}
_is_public = re.compile(r"(anthropic|openai)-(beta|version)|http-referer|x-title|user-agent").fullmatch
_names_a_secret = re.compile("auth|key|token|secret|cookie").search


def provider_at(host: str) -> str | None:
    return next((name for domain, name in _PROVIDERS_BY_DOMAIN.items() if f".{host}".endswith(domain)), None)


@frozen
class Endpoint:
    """`name` is what Tercet calls the model, and `model` what its provider does."""

    name: str
    protocol: Literal["chat", "responses", "anthropic"]
    model: str
    url: str = field(repr=False)
    host: str
    key: str | None = field(repr=False)
    key_remedy: str
    is_custom: bool
    max_output_tokens: int | None
    options: JsonObject
    is_ollama: bool = False
    provider: str = ""
    headers: dict[str, str] = field(factory=dict, repr=False)

    @property
    def is_openai(self) -> bool:
        """Other servers of OpenAI's protocols may refuse its newer fields."""
        return f".{self.host}".endswith(".api.openai.com")

    @property
    def secret_headers(self) -> list[str]:
        """Their values, without a word such as `Bearer`. Any may be a secret, unless it is known not to be."""
        values = {name: value.split()[-1] for name, value in self.headers.items() if not _is_public(name)}
        return [value for name, value in values.items() if len(value) >= 8 or _names_a_secret(name)]

    @property
    def mark(self) -> JsonObject:
        """What an alias stores with opaque data, since it may later be pointed at another model."""
        return {} if self.name.partition("/")[2] == self.model else {"model": self.model}

    def made(self, message: Message) -> bool:
        opaques = (part.opaque for part in message.parts if not isinstance(part, ImagePart) and part.opaque)
        return message.model == self.name and all(each.get("model", self.model) == self.model for each in opaques)
