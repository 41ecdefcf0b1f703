"""Images and files: which are taken, and how large. A bad one must not get in, since it is sent at every later step."""

import base64
import binascii
import re
from collections.abc import Sequence

from attrs import evolve

from tercet.schema.decoding import NotText, decode
from tercet.schema.errors import InvalidParams, LimitExceeded
from tercet.schema.json import check_text
from tercet.schema.messages import Attachment, FilePart, ImagePart

PDF = "application/pdf"
MAX_IMAGES = MAX_FILES = 20
MAX_IMAGE_CHARACTERS = 5 * 2**20
MAX_ALL_IMAGE_CHARACTERS = 8 * 2**20
MAX_CHARACTERS = 14 * 2**20
"""Of all that one prompt or result has. With its text, a prompt fits a gateway's frame."""
MAX_FILE_NAME_BYTES = 1024
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n....IHDR.*IEND",
    "image/jpeg": rb"\xff\xd8\xff.*\xff\xd9",
    "image/gif": rb"GIF8[79]a.{7}.*;",
    "image/webp": rb"RIFF....WEBPVP8",
}
_STARTS = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"%PDF-": PDF,
}
_is_text = re.compile(
    r"text/[\w.+-]{1,100}|application/([\w.-]{1,100}\+)?(x-)?(json|ndjson|xml|yaml|toml|sql)"
).fullmatch


def media_type_of(start: bytes) -> str | None:
    """The type of an image or a PDF, from its first bytes."""
    return next((kind for pattern, kind in _STARTS.items() if re.match(pattern, start, re.DOTALL)), None)


def attachment(media_type: str, data: str, name: str) -> Attachment:
    return ImagePart(media_type, data) if media_type.startswith("image/") else FilePart(media_type, data, name)


def text_in(file: FilePart) -> str:
    return base64.b64decode(file.data).decode("utf-8-sig", "replace")


def check_images(images: Sequence[ImagePart]) -> tuple[ImagePart, ...]:
    _check_list(images, "images", MAX_IMAGES)
    checked = tuple(check_image(image, f"images[{index}]") for index, image in enumerate(images))
    if sum(len(image.data) for image in images) > MAX_ALL_IMAGE_CHARACTERS:
        raise LimitExceeded(f"images take more than {MAX_ALL_IMAGE_CHARACTERS:,} bytes in base64 together")
    return checked


def check_files(files: Sequence[FilePart], images: Sequence[ImagePart] = ()) -> tuple[FilePart, ...]:
    _check_list(files, "files", MAX_FILES)
    checked = tuple(check_file(file, f"files[{index}]") for index, file in enumerate(files))
    if sum(len(each.data) for each in checked) + sum(len(each.data) for each in images) > MAX_CHARACTERS:
        largest = max(checked, key=lambda file: len(file.data))
        raise LimitExceeded(
            f"files and images take more than {MAX_CHARACTERS:,} bytes in base64 together: "
            f"send {largest.name or 'the largest'!r} apart"
        )
    return checked


def check_image(image: ImagePart, field: str) -> ImagePart:
    """Returns it with the type of its content, since browsers and people go by a file's name."""
    if not isinstance(image, ImagePart):
        raise InvalidParams(f"{field} must be an ImagePart, not {type(image).__name__}")
    if not isinstance(image.media_type, str) or image.media_type not in _IMAGE_SIGNATURES:
        known = ", ".join(_IMAGE_SIGNATURES)
        raise InvalidParams(f"{field}.media_type must be one of {known}, not {image.media_type!r:.60}")
    content = _decoded(image.data, f"{field}.data", MAX_IMAGE_CHARACTERS)
    for kind, signature in _IMAGE_SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            return evolve(image, media_type=kind)
    raise InvalidParams(f"{field}.data is not a whole {image.media_type} image")


def check_file(file: FilePart, field: str) -> FilePart:
    """Returns it with its media type in the plain spelling, and a text in UTF-8."""
    if not isinstance(file, FilePart):
        raise InvalidParams(f"{field} must be a FilePart, not {type(file).__name__}")
    if name := check_text(file.name, f"{field}.name", MAX_FILE_NAME_BYTES):
        field = f"{field} ({name!r:.200})"
    kind = check_text(file.media_type, f"the media_type of {field}", 256).partition(";")[0].strip().lower()
    if kind != PDF and not _is_text(kind):
        remedy = "send it among the images" if kind in _IMAGE_SIGNATURES else f"convert it to {PDF} or text/plain"
        raise InvalidParams(f"{field} has the type {kind!r:.80}, which is neither PDF nor text: {remedy}")
    if not (content := _decoded(file.data, f"the data of {field}", MAX_CHARACTERS)):
        raise InvalidParams(f"{field} is empty")
    if kind == PDF and b"%PDF-" not in content[:1024]:
        raise InvalidParams(f"{field} is not a PDF")
    if kind == PDF:
        return evolve(file, media_type=kind)
    try:
        text, form = decode(content)
    except NotText as error:
        raise InvalidParams(f"{field}: {error}") from None
    data = file.data if form.encoding == "utf_8" else base64.b64encode((text or " ").encode()).decode()
    return evolve(file, media_type=kind, data=data)


def _check_list(items: object, field: str, most: int) -> None:
    if not isinstance(items, list | tuple):
        raise InvalidParams(f"{field} must be a list, not {type(items).__name__}")
    if len(items) > most:
        raise LimitExceeded(f"{field} has {len(items)} entries, and the limit is {most}")


def _decoded(data: str, field: str, max_characters: int) -> bytes:
    try:
        return base64.b64decode(check_text(data, field, max_characters), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidParams(f"{field} must be plain base64, with no prefix and no line breaks") from None
