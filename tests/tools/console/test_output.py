"""Standard output and `--out` do not stall each other."""

import json
import os
import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest

from flowprofile.nodes import Settings
from flowprofile.tools.console import line_writer, output_nodes
from flowprofile.tools.console.line_writer import LineWriter
from flowprofile.tools.console.output_nodes import OutputNode, PathRecorderNode
from flowprofile.tools.watcher import Watcher
from support.clips import generate_moving_square, write_clip
from support.command import FLOWPROFILE
from support.pipelines import make_message, start_thread
from support.waiting import TIMEOUT_S, wait_until

SUMMARY_ARRAYS = {
    "image": np.zeros((4, 4, 3), np.uint8),
    "profile": np.ones(2),
    "indices": np.arange(2),
}


class PausedStdout:
    """Replaces `write_lines`, and blocks it until `resumed` is set."""

    def __init__(self):
        self.lines = []
        self.blocked, self.resumed = threading.Event(), threading.Event()

    def __call__(self, lines):
        self.blocked.set()
        self.resumed.wait()
        self.lines += lines
        return True


@pytest.fixture
def stdout(monkeypatch):
    monkeypatch.setattr(line_writer, "write_lines", paused := PausedStdout())
    yield paused
    paused.resumed.set()


def add_lines(writer, kind, count, **fields):
    for index in range(count):
        writer.add_line(make_message(kind, **fields), lambda index=index: (kind, index))


def test_full_buffer_drops_only_noncritical_live_lines(stdout, monkeypatch):
    monkeypatch.setattr(line_writer, "MAX_LINE_COUNT", 10)
    with closing(LineWriter()) as writer:
        add_lines(writer, "first", 1)
        stdout.blocked.wait()
        add_lines(writer, "flow", 25, live=True)
        add_lines(writer, "event", 5, live=True)
        add_lines(writer, "fpi", 300, camera="file")
        assert (writer.is_congested("file"), writer.is_congested("door")) == (True, False)
        stdout.resumed.set()
        assert writer.flush(TIMEOUT_S)
    counts = {"first": 1, "flow": 10, "event": 5, "fpi": 300}
    assert stdout.lines == [(kind, index) for kind in counts for index in range(counts[kind])]
    assert writer.dropped_lines == {"door": 15}


def test_expired_live_lines_are_counted(stdout, monkeypatch):
    monkeypatch.setattr(line_writer, "MAX_LINE_AGE_S", -1)
    stdout.resumed.set()
    with closing(LineWriter()) as writer:
        add_lines(writer, "flow", 3, live=True)
        add_lines(writer, "event", 1, live=True)
        assert writer.flush(TIMEOUT_S)
    assert (stdout.lines, writer.dropped_lines) == ([("event", 0)], {"door": 3})


def test_live_line_omits_path_when_disk_stalls(stdout, monkeypatch):
    monkeypatch.setattr(output_nodes, "PATH_TIMEOUT_S", 0.01)
    stdout.resumed.set()
    node = OutputNode(PathRecorderNode(), jsonl=True)
    with closing(node.writer):
        node.handle(make_message(arrays=SUMMARY_ARRAYS, live=True, still=False))
        assert node.writer.flush(TIMEOUT_S)
    (header,) = map(json.loads, stdout.lines)
    assert (header["kind"], header.get("path")) == ("fpi", None)


def test_watch_saves_live_images_while_stdout_is_paused(stdout, tmp_path):
    messages = [make_message("status", live=False)]
    messages[0].header["live"] = True
    messages += [make_message(last=index, arrays=SUMMARY_ARRAYS) for index in range(20)]
    watcher = Watcher(Settings(out=tmp_path), topics=["fpi/"], jsonl=True)
    thread = start_thread(watcher.handle_messages, messages)
    wait_until(lambda: len(list(tmp_path.glob("door/live_*.png"))) == 20)
    stdout.resumed.set()
    thread.join()
    assert [json.loads(line)["last"] for line in stdout.lines] == [*range(20)]


@pytest.mark.slow
def test_run_saves_and_reports_while_stdout_is_paused(tmp_path):
    clip = write_clip(tmp_path / "door.mp4", generate_moving_square(50))
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(write_end, b"\n" * 4096)
    os.set_blocking(write_end, True)
    command = [FLOWPROFILE, "run", clip, "--realtime", "--publish", "off", "--jsonl"]
    pipes = {"stdout": write_end, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "--out", tmp_path], **pipes) as run,
        os.fdopen(read_end) as reader,
    ):
        os.close(write_end)
        report = next(line for line in run.stderr if "Saved" in line)
        paths = sorted(map(str, tmp_path.glob("door/*.png")))
        headers = [json.loads(line) for line in reader if line.strip()]
    assert run.returncode == 0
    assert f"Saved {len(paths)} image" in report
    moving = [header for header in headers if header["kind"] == "fpi" and not header["still"]]
    assert [header["path"] for header in moving] == paths != []
    assert headers[-1]["state"] == "ended"
    assert "output" not in headers[-1]["dropped_messages"]
