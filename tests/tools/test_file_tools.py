import codecs
import errno
import os

import pytest
import trio
from hypothesis import given, settings, strategies

from tercet.schema.errors import Unavailable
from tercet.workspace import search, versions
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.replace import replace
from tercet.workspace.workspace import InstructionFile

ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
async def test_a_file_reads_the_same_and_keeps_its_form_when_edited(box, work, mark, encoding, end):
    (work / "a").write_bytes(mark + f"café{end}two{end}three".encode(encoding))
    assert await box.text("read", path="a") == "1\tcafé\n2\ttwo\n3\tthree"
    await box.text("edit", path="a", old="café\ntwo", new="thé\n😀\n2")
    await box.text("edit", path="a", old="three", new="3\r\n4")
    assert (work / "a").read_bytes() == mark + f"thé{end}😀{end}2{end}3{end}4".encode(encoding)


@pytest.mark.parametrize(
    ("text", "old", "new", "result"),
    [
        ("a\r\nb\nc\r\n", "a\nb\nc\n", "a\nB\nc\n", "a\r\nB\nc\r\n"),
        ("a\r\nb\nc\r\n", "a\nb\nc\n", "b\nc\n", "b\nc\r\n"),
        ("x\r\nx\nx", "x", "y\nz", "y\r\nz\r\ny\nz\ny\nz"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        ("a", "a", "\\1\nb", "\\1\nb"),
    ],
)
def test_each_line_keeps_its_own_end(text, old, new, result):
    assert replace(text, old, new, True)[0] == result


@settings(max_examples=150, deadline=None, database=None)
@given(strategies.data(), strategies.lists(strategies.sampled_from(["a", "b", "\n", "\r\n"]), min_size=1, max_size=12))
def test_line_ends_never_change_what_an_edit_does(data, pieces):
    text = "".join(pieces)
    plain = text.replace("\r\n", "\n")
    start = data.draw(strategies.integers(0, len(plain) - 1))
    old = plain[start : data.draw(strategies.integers(start + 1, len(plain)))]
    new = "c" + data.draw(strategies.text("a\n", max_size=4))
    assert replace(text, old, new, True)[0].replace("\r\n", "\n") == plain.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x", "y", "not found"),
        ("    b", "y", "other spacing"),
        ("a", "y", "occurs 3 times"),
        ("aa", "y", "occurs 2 times"),
        ("b", "b", "the same"),
        ("", "y", "`old`"),
    ],
)
async def test_an_unclear_edit_changes_nothing(box, work, old, new, cause):
    (work / "a").write_text("aaa\n\tb\n")
    assert cause in await box.error("edit", path="a", old=old, new=new)
    assert (work / "a").read_text() == "aaa\n\tb\n"


async def test_an_edit_goes_through_a_link_and_keeps_the_mode(box, work):
    (work / "a").write_text("one")
    (work / "a").chmod(0o751)
    (work / "link").symlink_to("a")
    await box.text("edit", path="link", old="one", new="two")
    assert ((work / "a").read_text(), (work / "a").stat().st_mode & 0o777) == ("two", 0o751)
    assert (work / "link").is_symlink() and sorted(os.listdir(work)) == ["a", "link"]


async def test_concurrent_edits_of_one_file_lose_nothing(bench, work):
    (work / "a").write_text("".join(f"<{n}>" for n in range(16)))
    (work / "link").symlink_to("a")

    async def edit(n):
        box = bench(workspace=LocalWorkspace(str(work)))
        await box.text("edit", path=("a", "link")[n % 2], old=f"<{n}>", new=f"[{n}]")

    async with trio.open_nursery() as nursery:
        for n in range(16):
            nursery.start_soon(edit, n)
    assert (work / "a").read_text() == "".join(f"[{n}]" for n in range(16))


async def test_a_full_disk_leaves_the_file_as_it_was(box, work, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (work / "a").write_text("one")
    monkeypatch.setattr(os, "fsync", full)
    assert await box.error("write", path="a", content="two") == "a: No space left on device"
    assert ((work / "a").read_text(), os.listdir(work)) == ("one", ["a"])


async def test_an_edit_does_not_overwrite_what_another_program_wrote_meanwhile(box, work, monkeypatch):
    (work / "a").write_text("one")
    monkeypatch.setattr(os, "fsync", lambda descriptor: (work / "a").write_text("theirs"))
    assert "Another program" in await box.error("edit", path="a", old="one", new="two")
    assert (work / "a").read_text() == "theirs"


async def test_write_makes_directories_and_writes_a_new_file_exactly(box, work):
    await box.text("write", path="a/b/c", content="é\r\nx\n")
    assert (work / "a/b/c").read_bytes() == "é\r\nx\n".encode()


async def test_write_keeps_the_form_of_the_file_that_it_replaces(box, work):
    (work / "a").write_bytes("\ufeffone\r\n".encode("utf-16-le"))
    await box.text("write", path="a", content="two\nthree\n")
    assert (work / "a").read_bytes() == "\ufefftwo\r\nthree\r\n".encode("utf-16-le")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("read", {}), ("edit", {"old": "a", "new": "b"}), ("grep", {"pattern": "a"}), ("write", {"content": ""})],
)
async def test_what_is_no_text_file_gets_a_clear_answer(box, work, name, arguments):
    os.mkfifo(work / "pipe")
    (work / "binary").write_bytes(b"a\0\1")
    assert "not a regular file" in await box.error(name, path="pipe", **arguments)
    if name != "write":
        assert "binary file" in (await box.call(name, path="binary", **arguments)).text
        assert await box.error(name, path="missing", **arguments) == "missing: No such file or directory"


async def test_a_huge_file_is_not_edited(box, work, monkeypatch):
    monkeypatch.setattr(versions, "MAX_BYTES", 10)
    (work / "a").write_text("a" + "b" * 10)
    assert "too large" in await box.error("edit", path="a", old="a", new="c")


async def test_read_pages(box, work):
    (work / "a").write_text("a\nb\n\x0cc\n")
    assert await box.text("read", path="a", offset=2, limit=1) == "2\tb\n[More follows: continue with offset=3.]"
    assert await box.text("read", path="a", offset=3, limit=None) == "3\t\x0cc"
    assert "the last line is 3" in await box.error("read", path="a", offset=4)


async def test_read_lists_a_directory_and_says_when_there_is_nothing(box, work):
    (work / "folder").mkdir()
    (work / "empty").touch()
    assert (await box.text("read", path="."), await box.text("read", path="empty")) == (
        "1\tempty\n2\tfolder/",
        "[Empty.]",
    )


@pytest.mark.parametrize("line", ["a\n", "😀" * 3000 + "\n"], ids=["short", "wide"])
async def test_a_page_of_a_large_file_is_never_cut_again(box, work, line):
    (work / "a").write_text(line * (60_000 // len(line)))
    result = await box.call("read", path="a", limit=99_999)
    assert result.whole is None and "continue with offset" in result.text


async def test_a_huge_line_is_cut_and_counts_as_one(box, work):
    (work / "a").write_text("x" * 2_500_000 + "needle" + "x" * 999 + "\nlast")
    assert (
        await box.text("read", path="a")
        == f"1\t{'x' * 2000} [line cut: continue with offset=1, limit=1, column=2001]\n2\tlast"
    )
    first, second = (await box.text("grep", pattern="needle|last")).splitlines()
    assert "needle" in first and len(first) < 400 and second == "a:2:last"


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.py", ["a.py"]),
        ("**/*.py", ["a.py", "src/b.py", "src/deep/c.py"]),
        ("./src/**", ["src/[id].ts", "src/b.py", "src/deep/c.py"]),
        ("{src,src/deep}/?.{py,ts}", ["src/b.py", "src/deep/c.py"]),
        ("src/[id].ts", ["src/[id].ts"]),
        ("node_modules/**/*.py", ["node_modules/d.py"]),
        ("missing/*", ["No files match."]),
        ("*a" * 40 + "b", ["No files match."]),
    ],
)
async def test_glob_finds_files_by_name(box, work, pattern, found):
    names = ["a.py", "src/b.py", "src/[id].ts", "src/deep/c.py", "node_modules/d.py", "v/e.py", "v/pyvenv.cfg"]
    for name in [*names, "target/f.py", "target/CACHEDIR.TAG", "a" * 200]:
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).touch()
    (work / "src/cycle").symlink_to("..")
    assert (await box.text("glob", pattern=pattern)).splitlines() == found


async def test_a_directory_with_broken_links_is_listed_and_searched(box, work):
    (work / "a").write_text("x")
    (work / "loop").symlink_to("loop")
    (work / "stale").symlink_to("a/b")
    assert [line.split()[-1] for line in (await box.text("read", path=".")).splitlines()] == ["a", "loop", "stale"]
    assert await box.text("grep", pattern="x") == "a:1:x"


async def test_grep_reads_every_encoding_and_passes_over_what_is_not_text(box, work):
    (work / "a").write_bytes("\ufeffcafé\r\n".encode("utf-16-be"))
    (work / os.fsdecode(b"b\xff")).write_text("x\ncafé\n")
    (work / "binary").write_text("café\n\0")
    os.mkfifo(work / "pipe")
    assert await box.text("grep", pattern="^café$") == "a:1:café\nb\ufffd:2:café"


async def test_searches_say_when_they_stop_early(box, work, monkeypatch):
    monkeypatch.setattr(search, "MAX_LISTED", 1)
    (work / "a").write_text("x\n" * 600)
    (work / "b").touch()
    assert (await box.text("grep", pattern="x")).endswith("a:500:x\n[Only the first 500 are shown: narrow the search.]")
    assert await box.text("glob", pattern="*") == "a\n[Only the first 1 are shown: narrow the search.]"


async def test_a_bad_regular_expression_is_explained(box):
    assert "not a valid regular expression: missing )" in await box.error("grep", pattern="(")


async def test_a_catastrophic_regular_expression_is_stopped(box, work, monkeypatch):
    monkeypatch.setattr(search, "GREP_SECONDS", 1)
    (work / "a").write_text("a\n" + "a" * 99 + "!")
    assert (await box.error("grep", pattern="^(a+)+$")).startswith("a:1:a\n[The search timed out")


async def test_instructions_come_outermost_first_without_a_mark_and_bounded(workspace, work):
    (work.parent / "AGENTS.md").write_bytes("\ufeffouter\r\n".encode())
    (work / "AGENTS.md").write_text("x" * 100_000)
    outer, inner = (await workspace.instructions())[-2:]
    assert outer == InstructionFile(str(work.parent / "AGENTS.md"), "outer\n")
    assert len(inner.text) < 66_000 and "Cut at" in inner.text


async def test_instructions_that_cannot_be_read_are_unavailable(workspace, work):
    os.mkfifo(work / "AGENTS.md")
    with pytest.raises(Unavailable, match=r"AGENTS\.md"):
        await workspace.instructions()


async def test_grep_keeps_to_the_included_files_and_shows_each_line_of_context_once(box, work):
    (work / "src").mkdir()
    for name in ("src/a.py", "b.txt"):
        (work / name).write_text("1\n2\nhit\n4\nhit\n6\n7\n8\nhit\n")
    found = await box.text("grep", pattern="hit", include="*.{py,ts}", context=1)
    assert found.replace("src/a.py", "").split() == ["-2-2", ":3:hit", "-4-4", ":5:hit", "-6-6", "-8-8", ":9:hit"]
