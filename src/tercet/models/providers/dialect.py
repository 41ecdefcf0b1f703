"""What a server needs beyond its protocol.

Servers that share a protocol differ in the histories they take, and one that refuses a history refuses it for ever.
A dialect starts from what the address and the model's name tell, and gives ground when a refusal names its cause.
Each concession is made once, so refusals cannot loop.
"""

import re
from urllib.parse import urlsplit

from attrs import evolve, frozen

from tercet.models.model import ModelError, ModelRequest
from tercet.models.providers.endpoint import Endpoint
from tercet.schema.messages import FilePart, ImagePart, attachments_of


@frozen
class Dialect:
    """Reasoning, images and files are left out of the messages up to the sequence numbers that their fields give."""

    strict_turns: bool = False
    reasoning_on_every_turn: bool = False
    signature_on_every_call: bool = False
    stream_options: bool = True
    reasoning_refused_through: int = -1
    images_refused_through: int = -1
    files_refused_through: int = -1
    forces_tools: bool = True
    limit_field: str = "max_tokens"
    most_output_tokens: int | None = None
    """The highest limit of output that the server takes."""
    crowded_output_tokens: int | None = None
    """The same, for a server that counts the limit against its window."""

    def for_other_sessions(self) -> "Dialect":
        return evolve(
            self,
            reasoning_refused_through=-1,
            images_refused_through=-1,
            files_refused_through=-1,
            crowded_output_tokens=None,
        )


_STRICT_FAMILIES = re.compile(r"(mi|dev|code|magi|mini)stral|[mp]ixtral|gemma")
_TURNS = re.compile(r"roles must alternate|unexpected role|expected last role|tool call ids? .{0,80}(9|nine)")
_REASONING_MISSING = re.compile(r"missing\W+reasoning_content|reasoning_content.{0,40}(is missing|must be passed)")
_SIGNATURE_MISSING = re.compile(r"missing a thought_signature")
_REASONING = re.compile(
    r"signature|encrypted[_ ]content|thinking\W+blocks?|reasoning_(content|details)|\brs_\w|['\"`.]reasoning['\"`]"
)
_OUTPUT_LIMIT = re.compile(r"max_?(completion_|output_?|new_)?tokens|(completion|output) tokens")
_LEAST_LIMIT = 512
_IMAGES = re.compile(r"image|\bvision\b|multi-?modal")
_SIZE = re.compile(r"too (large|big|many)|exceed|at most|maximum|corrupt|could not process")
"""One file or their number is at fault, and the session finds out which."""
_FILES = re.compile(r"\b(input_)?files?\b|file_data|pdf|document")


def usual_dialect(endpoint: Endpoint) -> Dialect:
    if endpoint.protocol != "chat":
        return Dialect()
    host = urlsplit(endpoint.url).hostname or ""
    return Dialect(
        strict_turns=bool(_STRICT_FAMILIES.search(f"{host} {endpoint.model.lower()}")),
        reasoning_on_every_turn=host in ("api.deepseek.com", "api.moonshot.ai", "api.moonshot.cn"),
        signature_on_every_call=host.endswith(".googleapis.com"),
        stream_options=host != "api.mistral.ai",
        limit_field="max_completion_tokens" if endpoint.is_openai or host.endswith(".azure.com") else "max_tokens",
    )


def concede_limit(dialect: Dialect, refusal: ModelError, sent: int) -> Dialect:
    """For a limit of output that Tercet chose, under a budget or because the protocol needs one."""
    words = str(refusal).lower()
    if refusal.type == "context_overflow":
        is_blamed = re.search(rf"\b{sent}\b", words) and dialect.crowded_output_tokens is None
        return evolve(dialect, crowded_output_tokens=sent // 8) if is_blamed and sent > 8 * _LEAST_LIMIT else dialect
    if refusal.type != "invalid_request" or not _OUTPUT_LIMIT.search(words):
        return dialect
    numbers = [int(each.replace(",", "")) for each in re.findall(r"(?<![\w.-])\d{1,3}(?:,?\d{3})?(?![\w-])", words)]
    if lower := [number for number in numbers if _LEAST_LIMIT <= number < sent]:
        return evolve(dialect, most_output_tokens=max(lower))
    if "max_completion_tokens" in words and "max_tokens" in words:
        return evolve(dialect, limit_field="max_completion_tokens")
    return dialect


def concede(dialect: Dialect, refusal: str, request: ModelRequest, name: str, *, passing: bool) -> Dialect:
    """The dialect that avoids what `refusal` complains of: `dialect` itself if there is none.

    A failure that may be `passing` costs the model nothing of its history, unless it says that this is unsupported.
    """
    refusal, messages = refusal.lower(), request.messages
    if request.forced_tool and dialect.forces_tools and re.search(r"tool.choice|forc(e|ing)", refusal):
        return evolve(dialect, forces_tools=False)
    if _TURNS.search(refusal):
        return evolve(dialect, strict_turns=True)
    if "stream_options" in refusal:
        return evolve(dialect, stream_options=False)
    if _REASONING_MISSING.search(refusal):
        return evolve(dialect, reasoning_on_every_turn=True)
    if _SIGNATURE_MISSING.search(refusal):
        return evolve(dialect, signature_on_every_call=True)
    if passing and not re.search(r"not support|unsupported", refusal):
        return dialect
    if _REASONING.search(refusal):
        own = [m.seq for m in messages if m.model == name and any(getattr(p, "opaque", None) for p in m.parts)]
        return evolve(dialect, reasoning_refused_through=max([dialect.reasoning_refused_through, *own]))
    images, files = (
        max([known, *(m.seq for m in messages if any(isinstance(each, kind) for each in attachments_of(m)))])
        for kind, known in ((ImagePart, dialect.images_refused_through), (FilePart, dialect.files_refused_through))
    )
    if _SIZE.search(refusal):
        return dialect
    if _FILES.search(refusal) and files > dialect.files_refused_through:
        return evolve(dialect, files_refused_through=files)
    if _IMAGES.search(refusal) and images > dialect.images_refused_through:
        return evolve(dialect, images_refused_through=images)
    return dialect
