"""Turns the bytes of a user's text file into text. Tercet's own formats are UTF-8, and do not come this way."""

import codecs
import math

from attrs import frozen

ENCODINGS = ("ascii", "utf_8", "utf_16", "utf_32", "cp1252")
"""Where several fit, the first wins. The library's own ranking takes one UTF-8 source file in five for cp1252."""
MAX_CHAOS = 0.7
"""Almost any bytes are valid cp1252, so only that must also look like text, by the library's measure."""


class NotText(OSError):
    """A file is no regular file, or is binary."""


class UnknownEncoding(NotText):
    """A file may be text, in an encoding that cannot be told."""


@frozen
class Form:
    """How a file spells its text."""

    encoding: str = "utf_8"
    has_mark: bool = False

    def encode(self, text: str) -> bytes:
        """Raises `UnicodeEncodeError` if the encoding lacks a character."""
        return ("\ufeff" + text.removeprefix("\ufeff") if self.has_mark else text).encode(self.encoding)


def decode(data: bytes) -> tuple[str, Form]:
    """The text, without its byte-order mark, and what writes it back the same. Raises `NotText`."""
    from charset_normalizer import from_bytes

    valid = from_bytes(
        data,
        cp_isolation=list(ENCODINGS),
        threshold=math.inf,
        preemptive_behaviour=False,
        # A search decodes every file. Small samples, and no guess at the language, halve its cost.
        chunk_size=128,
        language_threshold=math.inf,
    )
    fitting = (each for each in valid if each.encoding != "cp1252" or each.chaos < MAX_CHAOS)
    match = min(fitting, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    if data.startswith(b"%PDF-") or (b"\0" in data if match is None else "\0" in str(match)):
        raise NotText("Is a binary file, not text (or is UTF-16 without a byte-order mark)")
    if match is None:
        raise UnknownEncoding("Is not valid UTF-8, UTF-16, UTF-32 or Windows-1252 text: save it as UTF-8")
    order = "_be" if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "_le"
    written_as = {"ascii": "utf_8", "utf_16": f"utf_16{order}", "utf_32": f"utf_32{order}"}
    return str(match), Form(written_as.get(match.encoding, match.encoding), match.bom)
