import functools
import shutil
import sys

import pytest

from power_loss import disk
from power_loss.app import BACKUP, DATA
from power_loss.cuts import check_image, check_images, record_story, worst_cuts
from power_loss.stories import STORIES
from power_loss.trace import Kind, compile_recorder, read_tree, record

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc"),
]

NO_SYNC = """
from tercet.actors.storage.engines import sqlite
sqlite._PRAGMAS = [each.replace("synchronous = FULL", "synchronous = OFF") for each in sqlite._PRAGMAS]
"""
EVERY_CALL = """
import mmap, os
os.mkdir("folder")
folder = os.open("folder", os.O_RDONLY)
file = os.open("draft", os.O_RDWR | os.O_CREAT, dir_fd=folder)
os.writev(file, [b"one ", b"two "])
os.pwritev(os.dup(file), [b"three ", b"four"], 8)
os.ftruncate(file, 16)
os.fdatasync(file)
with mmap.mmap(file, 16) as mapped:
    mapped[:3] = b"ONE"
    mapped.flush()
    mapped[4:7] = b"TWO"
os.pwrite(os.open("folder/draft", os.O_WRONLY | os.O_DSYNC), b"T", 8)
os.write(os.open("folder/draft", os.O_WRONLY | os.O_APPEND), b"ur")
os.link("draft", "kept", src_dir_fd=folder, dst_dir_fd=folder)
os.fsync(folder)
os.fsync(os.open(".", os.O_RDONLY))
os.rename("draft", "moved", src_dir_fd=folder)
os.unlink("kept", dir_fd=folder)
"""


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    return compile_recorder(tmp_path_factory.mktemp("recorder"))


@pytest.fixture(scope="module")
def story(recorder, tmp_path_factory):
    return functools.cache(functools.partial(record_story, recorder, tmp_path_factory.mktemp("stories")))


def faults_with_only_synced(trace, cut):
    return check_image(trace, cut, disk.image(trace, cut, disk.lose_all))


def after_note(trace, kind):
    start = f'["{kind}"'.encode()
    return 1 + next(n for n, each in enumerate(trace.records) if each.kind is Kind.NOTE and each.data.startswith(start))


def test_the_recorder_sees_each_kind_of_call_and_the_disk_keeps_only_what_was_synced(recorder, tmp_path):
    (root := tmp_path / "root").mkdir()
    trace = record(recorder, root, "-c", EVERY_CALL)
    assert disk.image(trace, None, disk.keep_all) == read_tree(root)
    synced = {str(path): content for path, content in disk.image(trace, None, disk.lose_all).items() if content}
    assert synced == {"folder/draft": b"ONE two Three fo", "folder/kept": b"ONE two Three fo"}


def test_random_images_lose_and_repeat_nothing(story):
    images = check_images([story(name) for name in STORIES], 4, seed=1)
    assert {name: faults for name, _, faults in images if faults} == {}


def test_without_sqlites_syncs_acknowledgements_are_lost_and_effects_repeat(recorder, tmp_path):
    trace = record_story(recorder, tmp_path, "upgrade", setup=NO_SYNC)
    faults = "\n".join(faults_with_only_synced(trace, len(trace.records)))
    for expected in ("lost: the prompt", "lost: the state", "lost: the approval", "repeated: the effect"):
        assert expected in faults


def test_a_new_data_directory_outlasts_its_first_acknowledgement(story):
    trace = story("fresh")
    assert faults_with_only_synced(trace, after_note(trace, "session")) == []


def test_written_and_reverted_files_and_their_new_directories_last(story):
    trace = story("fresh")
    assert faults_with_only_synced(trace, after_note(trace, "reverted")) == []


def test_an_acknowledged_backup_is_whole(story):
    trace = story("fresh")
    tree = disk.image(trace, after_note(trace, "backed up"), disk.lose_all)
    assert tree[BACKUP] == disk.image(trace, None, disk.keep_all)[BACKUP]


def test_the_recorded_restart_trusts_the_hot_plane_by_its_stamp(story):
    assert [each.data for each in story("fresh").records if each.kind is Kind.CREATE].count(b"data.mdb") == 1


def test_a_store_opens_after_a_cut_in_its_switch_to_wal(story):
    trace, journal = story("upgrade"), DATA / "tercet.sqlite3-journal"
    cut = next(cut for cut in worst_cuts(trace) if disk.image(trace, cut, disk.lose_all).get(journal, b"\0")[0])
    assert faults_with_only_synced(trace, cut) == []


def test_a_commit_that_a_dead_process_did_not_sync_is_synced_before_it_is_acknowledged(story):
    trace = story("killed")
    assert faults_with_only_synced(trace, after_note(trace, "prompt")) == []
