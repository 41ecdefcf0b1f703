"""Reads a prompt's text, images and files, and refuses bad ones before anything is stored."""

import base64
import os
import select
import stat
import sys
from collections.abc import Sequence

from tercet.cli.terminal import Writer
from tercet.schema.attachments import MAX_CHARACTERS, MAX_IMAGE_CHARACTERS, check_file, check_images, media_type_of
from tercet.schema.decoding import NotText, decode
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import check_text, valid_text
from tercet.schema.messages import FilePart, ImagePart

MAX_IMAGE_BYTES = MAX_IMAGE_CHARACTERS // 4 * 3
MAX_FILE_BYTES = MAX_CHARACTERS // 4 * 3


def read_prompt(words: Sequence[str], max_bytes: int, notes: Writer) -> str:
    """A word `-` stands for standard input, which is also the prompt if there are no words."""
    if not words and sys.stdin.isatty():
        raise InvalidParams('there is no prompt: pass one, as in `tercet run "Hello"`, or use `tercet chat`')
    if words and "-" not in words:
        text = " ".join(words)
        if _input_waits():
            notes.line(("Standard input is not read: add - after the prompt to include it.", "yellow"))
    else:
        at = words.index("-") if words else 0
        text = "\n\n".join(filter(None, (" ".join(words[:at]), _read_input(max_bytes), " ".join(words[at + 1 :]))))
    if not text.strip():
        raise InvalidParams("the prompt is blank: pass some text, as an argument or on standard input")
    return check_text(text, "the prompt", max_bytes)


def read_images(paths: Sequence[str]) -> tuple[ImagePart, ...]:
    return check_images([_read_image(path) for path in paths])


def read_files(paths: Sequence[str]) -> tuple[FilePart, ...]:
    named = ((path, valid_text(os.path.basename(path))) for path in paths)
    return tuple(check_file(FilePart(*_read("--file", path, MAX_FILE_BYTES), name), "--file") for path, name in named)


def _read_input(max_bytes: int) -> str:
    content = sys.stdin.buffer.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise LimitExceeded(f"standard input has more than {max_bytes:,} bytes: send less, or raise --max-prompt-bytes")
    try:
        return decode(content)[0].rstrip("\r\n")
    except NotText as error:
        raise InvalidParams(f"standard input: {error}") from None


def _input_waits() -> bool:
    """Reading unasked would hang under a parent that leaves the pipe open, and eat the input of a shell's loop."""
    descriptor = sys.stdin.fileno()
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return False
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return any(ready & select.POLLIN for _, ready in poll.poll(0))


def _read_image(path: str) -> ImagePart:
    kind, data = _read("--image", path, MAX_IMAGE_BYTES)
    try:
        return check_images([ImagePart(kind, data)])[0]
    except InvalidParams:
        raise InvalidParams(f"--image: {path} is not a whole PNG, JPEG, GIF or WebP image: convert it") from None


def _read(flag: str, path: str, max_bytes: int) -> tuple[str, str]:
    """The media type, and the content in base64."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidParams(f"{flag}: cannot read {path} ({error.strerror}): check the path") from None
    if len(content) > max_bytes:
        raise LimitExceeded(f"{flag}: {path} has more than {max_bytes:,} bytes: make it smaller")
    return media_type_of(content) or "text/plain", base64.b64encode(content).decode()
