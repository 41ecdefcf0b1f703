from tercet.agents.permissions import policy_for
from tercet.workspace.remote import RemoteWorkspace


async def test_a_remote_search_passes_over_denied_folders(open_site, work):
    for folder in ("private", "linked", "public"):
        (work / folder).mkdir()
        (work / folder / "file").write_text("text")
    (work / "door").symlink_to("linked")
    policy = policy_for({"*": {"private": "deny", "door/": "deny"}}, "grep")
    async with open_site() as site:
        await site.offer(work)
        files = RemoteWorkspace("/", "box", site.runtime._core.workspaces)
        assert await files.glob(".", "**", policy) == "public/file"
        assert (await files.grep(".", "text", policy)).splitlines()[:-1] == ["public/file:1:text"]
