import platform
from datetime import UTC, datetime

import pytest

from tercet.context.builtin import builtin_context
from tercet.context.registry import ContextRegistry
from tercet.context.source import ContextScope
from tercet.schema.errors import Unavailable
from tercet.workspace.local import LocalWorkspace
from tercet.workspace.workspace import UnavailableWorkspace


async def observe(files, previous=None, name=None):
    scope = ContextScope("ses_1", files.directory, name, state=None, _files=files)
    return await ContextRegistry(builtin_context).observe(scope, previous)


@pytest.fixture
def local(tmp_path):
    (tmp_path / "inner").mkdir()
    return LocalWorkspace(str(tmp_path / "inner"))


async def test_the_baseline_has_the_place_the_date_and_the_instructions_outermost_first(local, tmp_path):
    (tmp_path / "AGENTS.md").write_text("Be brief.")
    (tmp_path / "inner/AGENTS.md").write_bytes("\ufeffUse tabs.\r\nNo globals.\r\n".encode())
    before = datetime.now(UTC).date().isoformat()
    change = await observe(local)
    assert f"Working directory: {local.directory}\n" in change.baseline
    assert change.values["tercet/date"] in (before, datetime.now(UTC).date().isoformat())
    assert change.baseline.endswith(
        f"Instructions from {tmp_path}/AGENTS.md:\nBe brief.\n\n"
        f"Instructions from {tmp_path}/inner/AGENTS.md:\nUse tabs.\nNo globals."
    )


async def test_saving_the_instructions_with_other_line_ends_changes_nothing(local, tmp_path):
    (tmp_path / "AGENTS.md").write_bytes(b"One.\nTwo.\n")
    first = await observe(local)
    (tmp_path / "AGENTS.md").write_bytes(b"\xef\xbb\xbfOne.\r\nTwo.")
    assert (await observe(local)).values["tercet/instructions"] == first.values["tercet/instructions"]


async def test_changed_and_removed_instructions_are_told_once(local, tmp_path):
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    first = await observe(local)
    (tmp_path / "AGENTS.md").write_text("Use spaces.")
    second = await observe(local, first.values)
    assert (second.text.count("Use spaces."), "Use tabs." in second.text) == (1, False)
    (tmp_path / "AGENTS.md").unlink()
    assert "no longer apply" in (await observe(local, second.values)).text


async def test_a_remote_workspace_is_not_described_as_this_machine(local):
    environment = (await observe(local, name="laptop")).values["tercet/environment"]
    assert "remote workspace laptop" in environment and platform.system() not in environment


async def test_a_session_runs_where_the_local_workspace_is_turned_off():
    change = await observe(UnavailableWorkspace("/srv/host", "it is turned off"))
    assert list(change.values) == ["tercet/environment", "tercet/date"] and "/srv/host" not in change.baseline


async def test_an_offline_remote_workspace_fails_the_first_step_and_changes_nothing_later(local, tmp_path):
    offline = UnavailableWorkspace(local.directory, "laptop is offline")
    with pytest.raises(Unavailable, match=r"'tercet/instructions' is unavailable: .*laptop is offline"):
        await observe(offline, name="laptop")
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    known = (await observe(local, name="laptop")).values
    later = await observe(offline, {**known, "tercet/date": "1999-12-31"}, name="laptop")
    assert later.text == f"The date is now {later.values['tercet/date']} (UTC)."
