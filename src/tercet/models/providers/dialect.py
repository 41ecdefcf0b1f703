"""What a server needs beyond its protocol.

Servers that share a protocol differ in the histories they take, and one that refuses a history refuses it for ever.
A dialect starts from what the address and the model's name tell, and gives ground when a refusal names its cause.
Each concession is made once, so refusals cannot loop.
"""

import re
from urllib.parse import urlsplit

from attrs import evolve, frozen

from tercet.models.model import ModelRequest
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

    def for_other_sessions(self) -> "Dialect":
        return evolve(self, reasoning_refused_through=-1, images_refused_through=-1, files_refused_through=-1)


_STRICT_FAMILIES = re.compile(r"(mi|dev|code|magi|mini)stral|[mp]ixtral|gemma")
_TURNS = re.compile(r"roles must alternate|unexpected role|expected last role|tool call ids? .{0,80}(9|nine)")
_REASONING_MISSING = re.compile(r"missing\W+reasoning_content|reasoning_content.{0,40}(is missing|must be passed)")
_SIGNATURE_MISSING = re.compile(r"missing a thought_signature")
_REASONING = re.compile(
    r"signature|encrypted[_ ]content|thinking\W+blocks?|reasoning_(content|details)|\brs_\w|['\"`.]reasoning['\"`]"
)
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
    )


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
