"""A real file system with no room left. Bubblewrap mounts a small one, on which this file runs as a program."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import tercet
from tercet.schema.maintenance import Maintenance
from tercet.testing import Call, ScriptedModel


async def fill(runtime, disk, session_id):
    """Another program takes what the store has left."""
    session = await runtime.create_session(session_id)
    for size in (500_000, 1000):
        with pytest.raises(tercet.Unavailable, match="free some disk space"):
            for _ in range(10_000):
                await session.prompt("x" * size, resume=False)
    with contextlib.suppress(OSError), open(disk / "other", "ab", buffering=0) as other:
        for _ in range(100_000):
            other.write(bytes(4096))
    with pytest.raises(tercet.Unavailable, match="free some disk space"):
        await session.prompt("x" * 900_000, resume=False)


async def delete_again_and_again(runtime, disk):
    for number in range(3):
        await fill(runtime, disk, f"ses_{number}")
        await runtime.session(f"ses_{number}").delete()
        await runtime.session("ses_kept").prompt("x" * 500_000, resume=False)


async def delete_a_tree_at_work(runtime, disk):
    parent = await runtime.create_session("ses_parent")
    await parent.prompt("delegate")
    await runtime.state.set("app", "key", "x" * 50_000)
    await at_work.wait()
    await fill(runtime, disk, "ses_filler")
    await parent.delete()
    await runtime.state.delete("app", "key")
    await runtime.session("ses_filler").delete()
    assert (await runtime.list_sessions(parent="ses_parent")).sessions == ()


async def prune(runtime, disk):
    for number in range(10):
        await runtime.create_session(f"ses_{number}", history=[{"role": "user", "text": "x" * 100_000}])
    await fill(runtime, disk, "ses_filler")
    assert len((await Maintenance(runtime).prune("2999-01-01T00:00:00Z")).deleted) == 10
    await runtime.session("ses_filler").delete()


async def main(scenario, disk):
    async def work() -> str:
        """Never ends."""
        at_work.set()
        await trio.sleep_forever()

    helper = tercet.Agent(name="helper", model=ScriptedModel(lambda _: Call("work", {})), tools=[work])
    agent = tercet.Agent(model=ScriptedModel(lambda _: Call("helper", {"task": "go"})), tools=[helper.as_tool()])
    async with tercet.open_runtime(disk / "data", [agent], grace_seconds=0) as runtime:
        await (await runtime.create_session("ses_kept")).prompt("kept", resume=False)
        await scenario(runtime, disk)
        assert [each.id for each in (await runtime.list_sessions()).sessions] == ["ses_kept"]
        assert (await runtime.session("ses_kept").inputs())[0].text == "kept"
        assert (await Maintenance(runtime).check()).problems == ()


@pytest.mark.parametrize("scenario", [delete_again_and_again, delete_a_tree_at_work, prune])
def test_a_full_disk_can_be_freed(tmp_path, scenario):
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--size", str(24 * 2**20), "--tmpfs", tmp_path]
    if not shutil.which("bwrap") or subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("bubblewrap is not installed, or cannot mount a small disk")
    done = subprocess.run(
        [*small_disk, sys.executable, "-P", __file__, scenario.__name__, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    at_work = trio.Event()
    trio.run(main, globals()[sys.argv[1]], Path(sys.argv[2]))
