"""`HistoryNode`: timestamps, cycle counts, and a disk that is slow or full."""

import errno
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowprofile.nodes import History, Pipeline, Settings
from flowprofile.nodes.history import node as node_module
from flowprofile.nodes.history import writer
from flowprofile.nodes.history.database import HistoryError
from flowprofile.nodes.history.store import Store
from flowprofile.stream import Frame
from flowprofile.stream.errors import FlowprofileError
from flowprofile.stream.imaging.codecs import encode_jpeg
from flowprofile.tools.synthetic.camera import SyntheticCamera
from support.history import (
    NOON_S,
    MessageFeeder,
    create_test_image,
    is_jpeg_of,
    open_history_node,
    read_stored_events,
)
from support.waiting import wait_until


@pytest.fixture(autouse=True)
def shorten_save_interval(monkeypatch):
    monkeypatch.setattr(writer, "SAVE_INTERVAL_S", 0.02)


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(total=1e11, free=1e10)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: usage)
    return usage


def read_span_times(directory, camera="door"):
    with History.open(directory) as history:
        return [(span.start_s - NOON_S, span.end_s - NOON_S) for span in history.spans(camera)]


def test_spans_split_at_minute_boundaries_and_gaps(tmp_path):
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        feed.send_activity(*range(50, 71), *range(80, 86))
        feed.segment = "after a reconnect"
        feed.send_activity(*range(88, 91))
        MessageFeeder(node, "slow").send_activity(0, 10, 20, 30, 55)
    assert read_span_times(tmp_path) == [(50, 60), (60, 70), (80, 85), (88, 90)]
    assert read_span_times(tmp_path, "slow") == [(0, 30), (55, 55)]


def test_url_that_serves_live_stream_stays_on_wall_clock_after_reload(tmp_path):
    cameras = {"door": "http://127.0.0.1:1/door.mp4"}
    with open_history_node(tmp_path, cameras=cameras) as node:
        feed = MessageFeeder(node)
        feed.send_activity(0, 1, 2)
        node.configure(Settings(store=tmp_path, cameras=cameras))
        feed.origin_s += 3600
        feed.send_activity(3, 4, 5)
    assert read_span_times(tmp_path) == [(0, 2), (3603, 3605)]


def test_clock_step_changes_no_event_or_span_length(tmp_path):
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        feed.send_activity(0, 1, 2)
        started = feed.start_event(1)
        feed.origin_s += 3600
        feed.send_activity(3, 4, 5)
        feed.end_event(started, 4)
    assert read_span_times(tmp_path) == [(0, 2), (3603, 3605)]
    assert read_stored_events(tmp_path)[0][4:6] == (NOON_S + 3601, NOON_S + 3604)


def test_files_keep_their_length_and_are_dated_consecutively(tmp_path):
    before_s = time.time()
    for _ in range(2):
        with open_history_node(tmp_path, cameras={"door": "door.mp4"}) as node:
            feed = MessageFeeder(node, live=False)
            feed.send_activity(*range(3601))
            feed.send_event(1000, 1500)
    first, second = read_stored_events(tmp_path)
    assert before_s <= first.start_s - 1000 <= time.time()
    assert (first.end_s, second.start_s) == pytest.approx(first.start_s + np.r_[500, 3600], abs=0.1)


def test_cycle_totals_survive_restarts_and_lost_reports(tmp_path):
    for origin_s, expected_cycles in ((NOON_S, {}), (NOON_S + 1000, {"door": 100})):
        with open_history_node(tmp_path) as node:
            assert node.previous_cycles == expected_cycles
            for time_s in (*range(100), *range(150, 201)):
                MessageFeeder(node, origin_s=origin_s).send_activity(time_s, cycles=time_s / 2)
    with History.open(tmp_path) as history:
        assert history.cycles("door") == sum(span.cycles for span in history.spans("door")) == 200


def test_blocked_disk_blocks_no_node_and_loses_no_record(tmp_path, monkeypatch):
    unblocked, save = threading.Event(), Store.save
    monkeypatch.setattr(Store, "save", lambda *args: (unblocked.wait(), save(*args)))
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        try:
            event_ids = [feed.send_event(start_s, start_s + 1) for start_s in range(200)]
            feed.send_activity(*range(600), cycles=7)
            assert node.history.events() == []
        finally:
            unblocked.set()
    assert [event.id for event in read_stored_events(tmp_path) if event.has_image] == event_ids
    assert len(read_span_times(tmp_path)) == 10


SLOW_EXIT_SCRIPT = """
import sys, threading, time
from flowprofile.nodes.history.store import Store
from support.history import MessageFeeder, open_history_node

save = Store.save
Store.save = lambda *args: (time.sleep(1), save(*args))
node = (run := open_history_node(sys.argv[1])).__enter__()
MessageFeeder(node).send_event(0, 1)
threading.Thread(target=node.close, daemon=True).start()  # as a stopped pipeline leaves it
"""


@pytest.mark.slow
def test_process_waits_for_slow_disk_before_exit(tmp_path):
    tests_directory = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", SLOW_EXIT_SCRIPT, tmp_path], cwd=tests_directory, check=True
    )
    assert [event.has_image for event in read_stored_events(tmp_path)] == [True]


def test_failed_write_warns_and_is_retried(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.EIO, "Input/output error")

    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        with monkeypatch.context() as patch:
            patch.setattr(Store, "save", fail)
            started = feed.start_event(0)
            feed.send_activity(0, 1, cycles=3)
            assert "Input/output error" in wait_until(lambda: node.warnings.get("*"))
            feed.send_activity(2, cycles=5)
            feed.end_event(started, 1)
        wait_until(lambda: node.warnings["*"] is None)
    with History.open(tmp_path) as history:
        assert history.cycles("door") == 5 and history.image(started["id"])


def test_full_disk_defers_images_but_stores_counts(tmp_path, disk):
    with open_history_node(tmp_path) as node:
        feed = MessageFeeder(node)
        disk.free = 2e8
        event_id = feed.send_event(0, 1)
        feed.send_activity(0, 1, cycles=4)
        assert "the disk is full (250 MB are kept free)" in wait_until(
            lambda: node.warnings.get("*")
        )
        wait_until(lambda: node.history.cycles("door") == 4)
        assert not node.history.events()[0].has_image and not [*tmp_path.rglob("*.jpg")]
        disk.free = 1e10
        wait_until(lambda: node.warnings["*"] is None)
        assert is_jpeg_of(node.history.image(event_id), create_test_image())


def test_write_buffer_is_bounded_and_loss_fails_a_file_run(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(writer, "MAX_JPEG_BYTES", 3.5 * len(encode_jpeg(create_test_image())))
    disk.free = 0
    with pytest.raises(HistoryError, match="7 of the events"), open_history_node(tmp_path) as node:
        for start_s in range(10):
            MessageFeeder(node, live=False).send_event(start_s, start_s + 1)
        wait_until(lambda: node._writer.buffer.lost_event_count == 7)
        assert node.dropped_messages == {"*": 7}
        disk.free = 1e10
    assert [event.has_image for event in read_stored_events(tmp_path)] == [False] * 7 + [True] * 3


def test_memory_store_keeps_only_newest_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(node_module, "MAX_MEMORY_BYTES", 1e6)
    noise = np.random.default_rng(0).integers(0, 256, (180, 640, 3), np.uint8)
    with open_history_node(None) as node:
        event_ids = [
            MessageFeeder(node).send_event(index, index + 1, image=noise) for index in range(30)
        ]
        wait_until(
            lambda: node.history.image(event_ids[-1]) and not node.history.image(event_ids[20])
        )
        assert node.revision and len(node.history.thumbnail(event_ids[-1])) < 30_000
    assert not [*tmp_path.iterdir()]


def test_custom_event_without_required_fields_is_ignored(tmp_path):
    with open_history_node(tmp_path) as node:
        MessageFeeder(node).send("event", 0, mine=True)
    assert not read_stored_events(tmp_path)


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.slow
def test_pipeline_stores_its_published_events(tmp_path, stop):
    yard = SyntheticCamera(size=(90, 160))
    pipeline = Pipeline(Settings(store=tmp_path))
    messages = pipeline.subscribe("event/")
    with pipeline:
        assert not any(
            "mkr/".startswith(prefix) for prefix in pipeline._graph.bus.subscribed_topics
        )
        with pytest.raises(FlowprofileError, match="store cannot change"):
            pipeline.reload(Settings(store=tmp_path / "other"))
        for index, pixels in enumerate(yard.render(5, yard.create_walker(1, 6))):
            pipeline.push(Frame(pixels, index / 25, wall_s=NOON_S + index / 25), camera="yard")
        start = next(messages).header
        if stop:
            pipeline.stop()
    [event] = wait_until(lambda: [event for event in read_stored_events(tmp_path) if event.end_s])
    assert (event.id, event.start_s) == (
        start["id"],
        pytest.approx(start["start_wall_s"], abs=1e-3),
    )
    assert (event.reason, event.has_image) == ("shutdown", True)


@pytest.mark.slow
def test_full_disk_warning_appears_in_status(tmp_path, disk):
    disk.free = 0
    pipeline = Pipeline(Settings(store=tmp_path, realtime=True, cameras={"door": {}}))
    messages = pipeline.subscribe("status/")
    with pipeline:
        [warning] = next(message for message in messages if message.header["warnings"]).header[
            "warnings"
        ]
    assert "history" in warning and "the disk is full" in warning
