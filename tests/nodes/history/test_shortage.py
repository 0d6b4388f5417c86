"""A store on a really full file system, and in a process with no free file descriptor."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS_DIRECTORY = Path(__file__).parents[2]
PRELUDE = """
import os, resource, sys
from contextlib import suppress
from itertools import product
from pathlib import Path
from flowprofile.nodes.history import writer
from flowprofile.nodes.history.reader import History
from support.history import MessageFeeder, open_history_node, read_stored_events
from support.waiting import wait_until

writer.SAVE_INTERVAL_S = 0.02
root = Path(sys.argv[1])
store = root / "store"

def fill_blocks():
    with suppress(OSError), open(root / "filler0", "wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass

def fill_inodes():
    with suppress(OSError):
        for index in range(1000):
            (root / f"filler{index}").touch()

def free_space():
    for path in root.glob("filler*"):
        path.unlink()

def write_store(state):
    if state == "absent":
        return []
    if not os.fork():
        with open_history_node(store) as node:
            MessageFeeder(node).send_event(0, 1)
            MessageFeeder(node).send_activity(0, 1, cycles=7)
            wait_until(lambda: node.history.cycles("door") == 7 and [*store.rglob("*.jpg")])
            if state == "killed":
                os._exit(0)
        os._exit(0)
    assert os.wait()[1] == 0
    if state == "killed":  # the records are only in the WAL
        assert (store / "history.sqlite3-wal").stat().st_size
        (store / "history.sqlite3-shm").unlink()
    return [0]
"""
FULL_DISK = """
for state, fill in product(("absent", "closed", "killed"), (fill_blocks, fill_inodes)):
    store = root / f"{state}-{fill.__name__}"
    earlier_events = write_store(state)
    fill()
    if earlier_events:
        with History.open(store) as history:
            assert history.cycles("door") == 7, store
            assert history.image(history.events()[0].id), store
    with open_history_node(store, cameras={"door": {}}) as node:
        assert "the disk is full" in wait_until(lambda: node.warnings.get("*")), node.warnings
        assert node.previous_cycles == ({"door": 7} if earlier_events else {})
        assert len(node.history.events()) == len(earlier_events)
        event_id = MessageFeeder(node).send_event(10, 11)
        free_space()
        wait_until(lambda: node.warnings["*"] is None)
        assert node.history.image(event_id), store
    assert len(read_stored_events(store)) == len(earlier_events) + 1, store
"""
INTERRUPTED_MIGRATION = """
import sqlite3

store.mkdir()
connection = sqlite3.connect(store / "history.sqlite3")
connection.executescript(Path("nodes/history/format_1.sql").read_text())
rows = [(60.0 * index, 60.0 * index + 60) for index in range(5000)]
connection.executemany("INSERT INTO spans VALUES ('press', ?, ?, 1, x'', 60)", rows)
connection.commit()
connection.close()
(root / "reserve").write_bytes(bytes(150_000))  # enough to begin the migration, not to commit it
fill_blocks()
(root / "reserve").unlink()
with open_history_node(store) as node:
    assert "the disk is full" in wait_until(lambda: node.warnings.get("*")), node.warnings
    assert (len(node.history.spans("press")), node.history._database.format_version) == (5001, 1)
    free_space()
    wait_until(lambda: node.warnings["*"] is None)
    assert (len(node.history.spans("press")), node.history._database.format_version) == (5001, 2)
"""
NO_DESCRIPTORS = """
from flowprofile.nodes.history.database import HistoryError

write_store("closed")
with open_history_node(None) as node:  # loads the JPEG encoder
    MessageFeeder(node).send_event(0, 1)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for free_count in range(3):
    descriptors = []
    with suppress(OSError):
        while True:
            descriptors.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(free_count):
        os.close(descriptors.pop())
    try:
        History.open(store).close()
        assert free_count
    except HistoryError as error:
        assert "out of file descriptors (limit 64)" in str(error), error
    with open_history_node(store) as node:
        warning = wait_until(lambda: node.warnings.get("*"))
        assert "out of file descriptors" in warning, warning
        MessageFeeder(node).send_event(10, 11)
        for descriptor in descriptors:
            os.close(descriptor)
        wait_until(lambda: node.warnings["*"] is None)
assert len(read_stored_events(store)) == 4
"""
MOUNT_AND_RUN = 'mount -t tmpfs -o size=4m,nr_inodes=200 tmpfs "$0" && exec "$@" "$0"'


@pytest.mark.skipif(sys.platform != "linux", reason="mounts a tmpfs in a Linux namespace")
@pytest.mark.parametrize("script", [FULL_DISK, INTERRUPTED_MIGRATION], ids=["open", "migration"])
def test_full_disk_is_read_and_written_once_there_is_space(tmp_path, script):
    namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT_AND_RUN, tmp_path]
    command = [*namespace, sys.executable, "-c", PRELUDE + script]
    subprocess.run(command, cwd=TESTS_DIRECTORY, check=True)


def test_descriptor_exhaustion_is_named_and_survived(tmp_path):
    command = [sys.executable, "-c", PRELUDE + NO_DESCRIPTORS, tmp_path]
    subprocess.run(command, cwd=TESTS_DIRECTORY, check=True)
