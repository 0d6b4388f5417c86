"""A store's directory: its format, crash consistency, and concurrent runs."""

import hashlib
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from flowprofile.nodes import History
from flowprofile.nodes.history import node as node_module
from flowprofile.nodes.history.database import FILE_NAME, FORMAT_VERSION, HistoryError
from flowprofile.nodes.history.records import Span, StoredEvent
from flowprofile.nodes.history.store import Store
from support import crashes
from support.history import (
    NOON_S,
    MessageFeeder,
    create_test_image,
    is_jpeg_of,
    open_history_node,
    read_stored_events,
)
from support.waiting import wait_until

# The lock of earlier releases. It holds the lock until its stdin closes, or exits with an error.
RELEASED_LOCK_SCRIPT = """
import sqlite3, sys
lock = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
print("locked", flush=True)
sys.stdin.read()
"""


def run_sql(directory, script):
    with closing(sqlite3.connect(directory / FILE_NAME)) as connection:
        connection.executescript(script)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_event_is_stored_with_its_image(tmp_path):
    directory = tmp_path / "a b?#%20"
    with open_history_node(directory) as node:
        id = MessageFeeder(node).send_event(
            5, 9, zone="path", image=create_test_image(1), strength=0.25
        )
    times = (NOON_S + 5, NOON_S + 9)
    assert read_stored_events(directory) == [
        StoredEvent(id, "door", "path", "activity", *times, "stopped", 0.25, has_image=True)
    ]
    assert is_jpeg_of(
        (directory / f"images/door/2026-06-01/120005Z_{id}.jpg").read_bytes(), create_test_image(1)
    )


def test_format_1_store_is_read_and_migrated_without_loss(tmp_path):
    """format_1.sql stands for the stores that users have. It never changes."""
    run_sql(tmp_path, Path(__file__).with_name("format_1.sql").read_text())
    (tmp_path / "images/press/2026-06-01").mkdir(parents=True)
    (tmp_path / "images/press/2026-06-01/120000Z_aa.jpg").write_bytes(b"filed")
    rhythm = ("aa", "press", "ram", "rhythm", NOON_S, NOON_S + 50, "stopped", 0.5, 25, 2)
    for _ in ("as it is", "after a run"):
        with History.open(tmp_path) as history:
            assert history.events()[-1] == (*rhythm, "stamping", 0.75, True)
            assert (history.image("aa"), history.image("bb")) == (b"filed", b"unfiled")
            assert history.spans("press") == [Span("press", NOON_S, NOON_S + 60, 25, b"\0\x80")]
            assert (history.cycles("press"), history.zones()) == (1025, {"press": ["ram"]})
            expected_rhythm = (NOON_S, NOON_S + 50, "stopped", 2)
            assert history.get_rhythm_intervals("press", None, 0, 2e9) == [expected_rhythm]
            assert history.get_camera_totals() == {"press": (1025, NOON_S + 60, NOON_S + 60)}
            assert history.get_outage_extents() == []
        with open_history_node(tmp_path):
            pass
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        assert connection.execute("PRAGMA user_version").fetchall() == [(FORMAT_VERSION,)]
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize(
    ("script", "error_pattern"),
    [
        (
            f"PRAGMA user_version = {FORMAT_VERSION + 1}",
            f"format {FORMAT_VERSION + 1}.*upgrade flowprofile",
        ),
        ("PRAGMA application_id = 0", "belongs to another program"),
        (None, "not a database"),
    ],
)
def test_unsupported_database_is_rejected_and_unmodified(tmp_path, script, error_pattern):
    with open_history_node(tmp_path) as node:
        MessageFeeder(node).send_event(1, 2)
    if script:
        run_sql(tmp_path, script)
    else:
        (tmp_path / FILE_NAME).write_text("my notes\n" * 100)
    before = read_files(tmp_path)
    for opener in (History.open, Store):
        with pytest.raises(HistoryError, match=error_pattern) as error_info:
            opener(tmp_path)
        assert "\n" not in str(error_info.value)
    assert read_files(tmp_path) == before


@pytest.mark.slow
def test_kill_at_any_step_preserves_finished_events(tmp_path):
    subprocess.run([sys.executable, "-P", crashes.__file__, tmp_path], check=True)
    reasons, eviction_count = set(), 0
    for directory in (path.parent for path in tmp_path.glob(f"*/{FILE_NAME}")):
        finished = sorted(
            path.name.removeprefix("finished-") for path in directory.glob("finished*")
        )
        for _ in ("as it was left", "after the next run"):
            with History.open(directory) as history:
                events = history.events()
                complete_ids = [event.id for event in events if event.reason == "stopped"]
                assert all(history.image(id) == crashes.create_jpeg_data(id) for id in complete_ids)
                assert complete_ids[:1] >= finished[-1:]
                assert history.cycles("door") >= len(finished)
            with open_history_node(directory):
                pass
        assert all(
            event.end_s - event.start_s == (5 if event.id in complete_ids else 4)
            for event in events
        )
        files = {path.stem[-2:]: path.read_bytes() for path in directory.rglob("*.jpg")}
        assert files == {
            event.id: crashes.create_jpeg_data(event.id)
            for event in read_stored_events(directory)
            if event[-1]
        }
        reasons |= {event.reason for event in events}
        eviction_count += len(finished) > len(complete_ids)
    assert reasons == {"stopped", "interrupted"} and eviction_count


def test_runs_with_different_cameras_share_a_directory(tmp_path):
    def record_camera(camera):
        with open_history_node(tmp_path / "new", cameras={camera: {}}) as node:
            return {
                MessageFeeder(node, camera).send_event(start_s, start_s + 1)
                for start_s in range(30)
            }

    with ThreadPoolExecutor() as pool:
        ids = set().union(*pool.map(record_camera, "abc"))
    assert {event.id for event in read_stored_events(tmp_path / "new") if event.has_image} == ids
    assert len([*tmp_path.rglob("*.jpg")]) == 90


def test_second_run_cannot_write_a_locked_camera(tmp_path, monkeypatch):
    monkeypatch.setattr(node_module, "LOCK_TIMEOUT_S", 0)
    with open_history_node(tmp_path, cameras={"door": {}}) as first:
        MessageFeeder(first).start_event(0)
        wait_until(first.history.events)
        with (
            pytest.raises(HistoryError, match="another run is writing the history of door"),
            open_history_node(tmp_path, cameras={"door": {}}),
        ):
            pass
        with open_history_node(tmp_path) as second:
            MessageFeeder(second).send_event(1, 2)
            assert "another run" in wait_until(lambda: second.warnings.get("door"))
        assert [event.end_s for event in read_stored_events(tmp_path)] == [None]


def test_ended_camera_is_unlocked_for_another_run(tmp_path):
    with (
        open_history_node(tmp_path, cameras={"door": {}}) as first,
        closing(Store(tmp_path)) as second,
    ):
        assert not second.lock_camera("door")
        first.end("door")
        first._writer.wakeup.set()
        wait_until(lambda: second.lock_camera("door"))


@pytest.mark.slow
def test_camera_lock_is_mutually_exclusive_with_earlier_releases(tmp_path):
    lock_path = tmp_path / "locks" / hashlib.sha256(b"door").hexdigest()[:16]
    command = [sys.executable, "-c", RELEASED_LOCK_SCRIPT, lock_path]
    with closing(Store(tmp_path)) as store, closing(Store(tmp_path)) as second_store:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == b"locked\n"
            assert not store.lock_camera("door")
        assert store.lock_camera("door")
        # Closing any descriptor of a file drops a process's POSIX locks, so try that too.
        assert not second_store.lock_camera("door")
        result = subprocess.run(command, input=b"", capture_output=True)
        assert b"database is locked" in result.stderr
