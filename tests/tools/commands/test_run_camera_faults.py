"""`flowprofile run` on cameras that fail, against a local RTSP server."""

import json
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from itertools import groupby, pairwise

import pytest

from support.clips import generate_moving_square, write_clip
from support.command import COMMAND_TIMEOUT_S, FLOWPROFILE, suspend_process
from support.rtsp import LOGIN, SECRET, create_rtsp_server, publish_clip, write_camera_clip
from support.waiting import wait_until

pytestmark = pytest.mark.slow

MAX_REACTION_S = 5  # to report an outage, or to resume after one


class RunMonitor:
    """Collects the JSON lines of a `flowprofile run` process in `headers`."""

    def __init__(self, process, stderr_path):
        self.process, self.stderr_path, self.headers = process, stderr_path, []
        self.reader = threading.Thread(target=self._read_stdout, daemon=True)
        self.reader.start()

    def _read_stdout(self):
        for line in self.process.stdout:
            self.headers.append(json.loads(line))

    def get_headers(self, kind, camera, start=0):
        return [
            header
            for header in self.headers[start:]
            if (header["kind"], header["camera"]) == (kind, camera)
        ]

    def wait_for_message(self, kind, camera="a", **fields):
        """Wait for the next matching message, and return the seconds that it took."""
        start, start_s = len(self.headers), time.monotonic()

        def has_arrived():
            assert self.process.poll() is None, self.stderr_path.read_text()
            headers = self.get_headers(kind, camera, start)
            return any(fields.items() <= header.items() for header in headers)

        wait_until(has_arrived, COMMAND_TIMEOUT_S)
        return time.monotonic() - start_s

    def wait_for_segment_count(self, count):
        """Wait for a summary of the `count`th segment. An earlier one may still flush its last."""
        wait_until(
            lambda: len({header["segment"] for header in self.get_headers("fpi", "a")}) >= count
        )


@contextmanager
def start_run(directory, *flags, **cameras):
    """Yield a `RunMonitor`. Afterwards, check that no traceback or password was written."""
    tables = [f"[cameras.{name}]\nsource = '{source}'\n" for name, source in cameras.items()]
    (directory / "run.toml").write_text("".join(tables))
    flags = ["--jsonl", "--publish", "off", "--device", "cpu", *flags]
    command, stderr_path = [FLOWPROFILE, "run", "run.toml", *flags], directory / "stderr.txt"
    with (
        stderr_path.open("w") as stderr,
        subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        run = RunMonitor(process, stderr_path)
        try:
            yield run
        finally:
            process.kill()
            run.reader.join()
    stderr_text = stderr_path.read_text()
    assert "Traceback" not in stderr_text
    assert SECRET not in stderr_text + str(run.headers) + str(list(directory.rglob("*")))


def assert_uninterrupted(run, camera, start):
    assert len({header["segment"] for header in run.get_headers("fpi", camera, start)}) == 1
    assert {header["state"] for header in run.get_headers("status", camera, start)} == {"online"}


def test_a_camera_recovers_from_every_outage_without_affecting_another(tmp_path):
    small_clip, large_clip = (
        write_camera_clip(tmp_path),
        write_camera_clip(tmp_path, width=320, height=180),
    )
    (tmp_path / "stable").mkdir()
    server = create_rtsp_server(tmp_path)
    with (
        create_rtsp_server(tmp_path / "stable") as stable_server,
        publish_clip(stable_server, "b", small_clip),
        start_run(
            tmp_path,
            "--out",
            "out",
            a=server.get_url("a", LOGIN),
            b=stable_server.get_url("b", LOGIN),
        ) as run,
    ):
        run.wait_for_message("mkr", "b")  # the kernels are compiled
        startup_count = len(run.headers)
        assert run.get_headers("status", "a")[-1]["state"] == "offline"
        with server, publish_clip(server, "a", small_clip) as publisher:
            assert run.wait_for_message("fpi") < MAX_REACTION_S

            server.kill()
            assert run.wait_for_message("status", state="offline") < MAX_REACTION_S
            server.start()
            assert run.wait_for_message("fpi") < MAX_REACTION_S
            run.wait_for_segment_count(2)

            suspend_process(server.process)
            assert run.wait_for_message("status", state="offline") < MAX_REACTION_S
            server.process.send_signal(signal.SIGCONT)
            assert run.wait_for_message("fpi") < MAX_REACTION_S
            run.wait_for_segment_count(3)

            publisher.stop()
            assert run.wait_for_message("status", state="offline") < MAX_REACTION_S
            publisher.clip = large_clip
            publisher.start()
            assert run.wait_for_message("fpi") < MAX_REACTION_S
            run.wait_for_segment_count(4)

    summaries = run.get_headers("fpi", "a")
    segments = [list(group) for _, group in groupby(summaries, lambda header: header["segment"])]
    assert len(segments) == 4
    assert all(before[-1]["last"] < after[0]["first"] for before, after in pairwise(segments))
    assert all(before["time_s"] < after["time_s"] for before, after in pairwise(summaries))
    assert summaries[-1]["arrays"][0]["shape"] == [180, 320, 3]
    assert_uninterrupted(run, "b", startup_count)


def test_a_window_in_seconds_follows_the_frame_rate(tmp_path):
    def get_window_frame_count():
        return (summaries := run.get_headers("fpi", "a")) and len(summaries[-1]["profile"])

    with (
        create_rtsp_server(tmp_path) as server,
        publish_clip(server, "a", write_camera_clip(tmp_path)) as publisher,
        start_run(
            tmp_path, "--window", "1s", "--stride", "0.2s", a=server.get_url("a", LOGIN)
        ) as run,
    ):
        run.wait_for_message("mkr")
        startup_count = len(run.headers)
        for publisher.fps in (25, 5, 25):
            wait_until(lambda: get_window_frame_count() in (publisher.fps, publisher.fps + 1))
    assert_uninterrupted(run, "a", startup_count)


def test_a_lower_frame_rate_causes_no_energy_peak(tmp_path):
    images = list(generate_moving_square(100, width=320, height=180, side=48))
    indices = [*range(30), *range(30, 70, 5), *range(70, 100)]
    times_s = [index / 25 for index in indices]
    write_clip(tmp_path / "a.mkv", [images[index] for index in indices], times_s=times_s)
    with start_run(tmp_path, "--window", "72", a="a.mkv") as run:
        run.reader.join()
    profile = run.get_headers("fpi", "a")[-1]["profile"]
    assert len(profile) == len(indices) and max(profile[30:40]) < 1.5 * max(profile[:30])


def test_a_wrong_password_is_reported_in_status_and_stderr(tmp_path):
    with (
        create_rtsp_server(tmp_path) as server,
        start_run(tmp_path, a=server.get_url("a", f"{LOGIN}x")) as run,
    ):
        run.wait_for_message("status", state="offline")
    assert "wrong user name or password" in run.get_headers("status", "a")[-1]["reason"]
    assert "wrong user name or password" in run.stderr_path.read_text()


@pytest.mark.parametrize(
    ("signal_number", "expected_exit_code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)]
)
def test_a_signal_interrupts_a_blocked_read(tmp_path, signal_number, expected_exit_code):
    with (
        create_rtsp_server(tmp_path) as server,
        publish_clip(server, "a", write_camera_clip(tmp_path)),
        start_run(tmp_path, a=server.get_url("a", LOGIN)) as run,
    ):
        run.wait_for_message("mkr")
        suspend_process(server.process)
        run.wait_for_message("status", state="online")
        run.process.send_signal(signal_number)
        assert run.process.wait(2) == expected_exit_code
        server.kill()
