"""The diff that a person is shown before they approve an edit."""

import pytest

import tercet
from tercet.testing import Call, ScriptedModel


@pytest.fixture
def diff_of(tmp_path):
    async def diff_of(text, edit, permissions=None, redact=None):
        (tmp_path / "a.txt").write_text(text)
        model = ScriptedModel(lambda request: Call("edit", {"path": "a.txt", **edit}))
        agent = tercet.Agent(model=model, tools=tercet.builtin_tools, permissions=permissions or {})
        async with tercet.open_runtime(tmp_path / "data", [agent], directory=tmp_path, redact=redact) as runtime:
            session = await runtime.create_session()
            await session.prompt("go")
            async with session.subscribe() as stream:
                async for item in stream:
                    if isinstance(item, tercet.Event) and item.type == "session.permission.asked":
                        break
            return (await runtime.preview_permission(item.data["id"])).diff.split("\n")

    return diff_of


def numbered(count):
    return "".join(f"x = {n};\n" for n in range(1, count + 1))


@pytest.mark.parametrize("at", [10, 4500])
async def test_an_edit_is_shown_in_its_place_in_the_file(diff_of, at):
    assert await diff_of(numbered(5000), {"old": f"= {at};", "new": "= 0;"}) == [
        f"@@ -{at - 3},7 +{at - 3},7 @@",
        *(f" x = {n};" for n in range(at - 3, at)),
        f"-x = {at};",
        "+x = 0;",
        *(f" x = {n};" for n in range(at + 1, at + 4)),
    ]


async def test_each_of_several_replacements_is_shown(diff_of):
    diff = await diff_of(numbered(30), {"old": "5;", "new": "5", "replace_all": True})
    assert [line for line in diff if line[0] == "@"] == ["@@ -2,7 +2,7 @@", "@@ -12,7 +12,7 @@", "@@ -22,7 +22,7 @@"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("secret\nold\n", {"permissions": {"read": "ask"}}),
        ("secret\nold\n", {"redact": lambda text: text.replace("secret", "***")}),
        ("something else\n", {}),
    ],
    ids=["unreadable", "redacted", "not found"],
)
async def test_an_edit_whose_place_cannot_be_shown_has_no_line_numbers(diff_of, text, options):
    assert await diff_of(text, {"old": "old", "new": "new"}, **options) == ["-old", "+new"]
