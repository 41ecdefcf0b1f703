"""Users' files as Windows and spreadsheets save them."""

import base64
import codecs

import pytest
from hypothesis import given, seed, settings, strategies

import tercet
from tercet.schema import attachments
from tercet.schema.decoding import decode
from tercet.workspace import text

TABLE = "name;city;paid\r\nJürgen Müller;Köln;5 €\r\n"
SAVED = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
async def test_every_tool_takes_a_file_as_it_does_utf8_and_keeps_its_encoding(box, workspace, work, saved):
    for name in ("a.csv", "AGENTS.md"):
        (work / name).write_bytes(saved(TABLE))
    assert await box.text("read", path="a.csv") == "1\tname;city;paid\n2\tJürgen Müller;Köln;5 €"
    assert await box.text("grep", pattern="Müller", path="a.csv") == "a.csv:2:Jürgen Müller;Köln;5 €"
    assert (await workspace.instructions())[-1].text == TABLE.replace("\r", "")
    await box.text("edit", path="a.csv", old="Köln", new="Zürich")
    assert (work / "a.csv").read_bytes() == saved(TABLE.replace("Köln", "Zürich"))
    await box.text("write", path="a.csv", content="name\nRenée\n")
    assert (work / "a.csv").read_bytes() == saved("name\r\nRenée\r\n")


async def test_a_character_that_the_encoding_lacks_changes_nothing(box, work):
    (work / "a").write_bytes(original := TABLE.encode("cp1252"))
    assert "cp1252, which has no 'Ł'" in await box.error("edit", path="a", old="Köln", new="Łódź")
    assert "cp1252, which has no 'Ł'" in await box.error("write", path="a", content="Łódź")
    assert (work / "a").read_bytes() == original


async def test_a_file_in_an_unknown_encoding_is_named_and_left_alone(box, work):
    (work / "a").write_bytes(original := "Привет мир, как дела".encode("cp1251"))
    (work / "b").touch()
    for said in (await box.error("read", path="a"), await box.text("grep", pattern="мир")):
        assert "a: Is not valid UTF-8, UTF-16, UTF-32 or Windows-1252" in said
    assert "save it as UTF-8" in await box.error("edit", path="a", old=",", new=";")
    assert (work / "a").read_bytes() == original


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
async def test_a_large_file_is_not_judged_by_half_a_character(box, work, monkeypatch, encoding, shift):
    monkeypatch.setattr(text, "MAX_BYTES", 64)
    (work / "a").write_bytes((line := "x" * shift + "é😀" * 40).encode(encoding))
    assert await box.text("read", path="a") == f"1\t{line}"


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(
    strategies.lists(strategies.text(strategies.characters(codec="utf-8", min_codepoint=1)) | strategies.just(TABLE))
)
def test_valid_utf8_is_always_read_as_that(pieces):
    written = "x" + "".join(pieces)
    read, form = decode(written.encode())
    assert (read, form.encoding) == (written, "utf_8")


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_spreadsheets_export_can_be_attached(saved):
    [file] = attachments.check_files([tercet.FilePart("text/csv", base64.b64encode(saved(TABLE)).decode(), "a.csv")])
    assert attachments.text_in(file) == TABLE


def test_an_image_gets_the_type_of_its_content():
    jpeg = base64.b64encode(b"\xff\xd8\xff\xe0\0\x10JFIF\xff\xd9").decode()
    assert attachments.check_images([tercet.ImagePart("image/png", jpeg)]) == (tercet.ImagePart("image/jpeg", jpeg),)


async def test_accents_that_are_composed_in_another_way_are_named_as_the_cause(box, work):
    (work / "a").write_bytes("Mu\u0308ller".encode())
    assert "accents" in await box.error("edit", path="a", old="Müller", new="Meier")


@pytest.mark.parametrize("encoding", ["utf_8", "cp1252"])
def test_one_accent_at_the_end_of_a_large_file_decides_its_encoding(encoding):
    written = "plain words\n" * 1_000_000 + "café\n"
    read, form = decode(written.encode(encoding))
    assert (read[-5:], form.encoding) == ("café\n", encoding)
