"""Files as spreadsheets save them: CRLF after a row, LF within a cell, and spaces that do not break."""

import pytest

import tercet
from support.agents import ask, call, tool_parts

SHEET = 'id,note\r\n1,"one\ntwo"\r\n2,three\r\n'


@pytest.fixture
def change(host, stage, work):
    async def change(before, name, **arguments):
        (work / "sheet.csv").write_bytes(before.encode())
        stage.script = [call("read", path="sheet.csv"), call(name, path="sheet.csv", **arguments)]
        agent = stage.agent(tools=tercet.builtin_tools, permissions={name: "allow"})
        async with host.open([agent], directory=work) as session:
            await ask(session)
            return (work / "sheet.csv").read_bytes().decode(), (await tool_parts(session))[-1]

    return change


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SHEET, 'id,note\r\n1,"ONE\ntwo"\r\n2,four\r\n'),
        (SHEET, 'id,note\r\n0,new\r\n1,"one\ntwo"\r\n2,three\r\n3,new\r\n'),
        ("a,b\r1,2\r", "a,b\r1,3\r4,5\r"),
        ("a\nstray\r\nb\n", "c\nd\n"),
    ],
)
async def test_write_keeps_the_line_ends_that_read_does_not_show(change, before, after):
    content = after.replace("\r\n", "\n").replace("\r", "\n")
    assert (await change(before, "write", content=content))[0] == after


async def test_edit_names_a_space_that_is_none(change):
    _, part = await change("total;1\u202f234,50\r\n", "edit", old="1 234,50", new="2")
    assert "U+202F" in part.error
