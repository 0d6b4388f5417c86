"""`run` and `watch`, each as a process of its own."""

import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from flowprofile.stream import OpticalFlow, SlidingPool, read_frames
from support.clips import generate_moving_square, write_clip
from support.command import FLOWPROFILE, BackgroundCommand, parse_headers, run_flowprofile

pytestmark = pytest.mark.slow
ANY_PORT = "tcp://127.0.0.1:*"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("run") / "square.mp4", generate_moving_square(44))


def wait_for_address(run):
    return run.wait_for_stderr("Publishing on").split()[-1]


def test_images_and_json_lines_equal_library_results(clip, tmp_path):
    flags = ["--window", 16, "-r", 2, "--device", "cpu", "--out", tmp_path, "--jsonl"]
    result = run_flowprofile("run", clip, *flags)
    assert result.returncode == 0, result.stderr
    flow, pool = OpticalFlow(device="cpu"), SlidingPool(16, r=2, device="cpu")
    pushed = [pool.push(frame, flow.push(frame)) for frame in read_frames(clip)]
    summaries = [*filter(None, pushed), pool.flush()]
    lines = parse_headers(result.stdout, "fpi")
    assert [line["last"] for line in lines] == [7, 15, 23, 31, 39, 43]
    assert [line["path"] for line in lines] == sorted(map(str, tmp_path.glob("square/*")))
    for line, summary in zip(lines, summaries, strict=True):
        np.testing.assert_array_equal(Image.open(line["path"]), summary.image)
        np.testing.assert_array_equal(line["profile"], summary.profile)
    assert len(parse_headers(result.stdout, "flow")) == 44
    assert parse_headers(result.stdout, "status")[-1]["state"] == "ended"


def test_invalid_file_does_not_stop_other_sources(clip, tmp_path):
    (tmp_path / "square.mp4").write_text("not a video")
    result = run_flowprofile("run", clip, tmp_path / "square.mp4")
    assert (result.returncode, result.stdout) == (1, "")
    assert "square: 44 frames over 0:01.7, 6 summaries, most motion at frame" in result.stderr
    assert "--out DIR" in result.stderr
    assert str(tmp_path / "square.mp4") in result.stderr.splitlines()[-1]


def test_closed_stdout_ends_run_without_error(clip):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([FLOWPROFILE, "run", clip, "--loop", "--jsonl"], **pipes) as run:
        run.stdout.readline()
        run.stdout.close()
        assert [line for line in run.stderr if "Compiling" not in line] == []
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)]
)
def test_signal_interrupts_blocked_read(signal_number, exit_code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"rtsp://me:hunter2@127.0.0.1:{server.getsockname()[1]}/live"
        server.settimeout(120)
        with (
            BackgroundCommand("run", url, "--publish", "off", "--jsonl") as run,
            server.accept()[0],
        ):
            assert run.wait_for_exit(signal_number) == exit_code
    assert not re.search(
        "hunter2|Traceback|Publishing", "".join(run.stdout_lines + run.stderr_lines)
    )


def test_sighup_applies_valid_settings_and_rejects_invalid_ones(clip, tmp_path):
    config = tmp_path / "run.toml"
    text = f"loop = true\nrealtime = true\npublish = 'off'\n[cameras]\na = '{clip}'\n"
    config.write_text(text)
    with BackgroundCommand("run", config, "--jsonl", "--stride", 4) as run:
        run.wait_until(lambda: run.get_headers("fpi", "a"))
        config.write_text("windwo = 8\n" + text)
        run.process.send_signal(signal.SIGHUP)
        assert "did you mean 'window'?" in run.wait_for_stderr("Keeping the old settings")
        config.write_text(text + f"b = {{source = '{clip}', method = 'max', stride = 40}}")
        run.process.send_signal(signal.SIGHUP)
        added = run.wait_until(lambda: run.get_headers("fpi", "b"))[0]
        run.wait_until(lambda: run.get_headers("fpi", "a")[-1]["wall_s"] > added["wall_s"])
        assert run.wait_for_exit(signal.SIGTERM) == 0
    assert added["method"] == "max"
    assert added["arrays"][1]["shape"] < [40]  # the flag still overrides the file


def test_write_failure_warns_in_status_and_fails_file_run(clip, tmp_path):
    blocking_file = tmp_path / "square"
    blocking_file.touch()
    result = run_flowprofile("run", clip, "--out", tmp_path)
    assert result.returncode == 1
    assert "6 images could not be saved" in result.stderr
    flags = ["--out", tmp_path, "--jsonl", "--realtime", "--loop", "--publish", "off"]
    with BackgroundCommand("run", clip, *flags) as run:
        run.wait_until(lambda: "not being saved" in str(run.get_headers("status")))
        assert run.get_headers("fpi")
        blocking_file.unlink()
        run.wait_until(lambda: "path" in run.get_headers("fpi")[-1])
        run.wait_until(lambda: run.get_headers("status")[-1]["warnings"] == [])


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [([], rb"% of 0:01\.8"), (["--realtime", "--loop", "--publish", "off"], rb"online, \d+ fps")],
)
def test_terminal_shows_progress_bar_or_status(clip, flags, pattern):
    controller, terminal = pty.openpty()
    command = [FLOWPROFILE, "run", clip, *flags]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as run:
        os.close(terminal)
        screen, is_terminated = b"", False
        with suppress(OSError):  # Linux raises EIO once the other end is closed
            while chunk := os.read(controller, 4096):
                screen += chunk
                if "--loop" in flags and not is_terminated and re.search(pattern, screen):
                    is_terminated = True
                    run.terminate()
    os.close(controller)
    assert run.returncode == 0, screen
    assert re.search(pattern, screen)


def test_watch_receives_whole_file_with_generated_keys(clip, tmp_path):
    assert run_flowprofile("keys", tmp_path, "laptop").returncode == 0
    flags = ["--key", tmp_path / "laptop.key_secret", "--topic", "fpi/", "--out", tmp_path]
    with BackgroundCommand("run", clip, "--publish", ANY_PORT, "--keys", tmp_path) as run:
        result = run_flowprofile("watch", wait_for_address(run), "--jsonl", *flags)
        assert (run.wait_for_exit(), result.returncode) == (0, 0)
    lines = parse_headers(result.stdout, "fpi")
    assert len(lines) == len(result.stdout.splitlines()) == 6
    assert [line["path"] for line in lines] == sorted(map(str, tmp_path.glob("square/2*.png")))


def test_watch_prints_plain_lines_for_live_run(clip, tmp_path):
    with (
        BackgroundCommand("run", clip, "--realtime", "--loop", "--publish", ANY_PORT) as run,
        BackgroundCommand("watch", wait_for_address(run), "--out", tmp_path) as watch,
    ):
        pattern = r"square  fpi +frames \d+ to \d+, top \d+  \S+/square/live_\S+\.png"
        watch.wait_until(lambda: re.search(pattern, "".join(watch.stdout_lines)))
        assert watch.wait_for_exit(signal.SIGTERM) == 0
    assert "energy" not in "".join(watch.stdout_lines)


def test_remote_node_gives_identical_summaries(clip, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(f"nodes.fpi = 'ipc://fpi'\ncameras.a = '{clip}'")
    with BackgroundCommand("node", "fpi", "ipc://fpi", cwd=tmp_path) as node:
        remote_result = run_flowprofile("run", config, "--jsonl", cwd=tmp_path)
        assert node.wait_for_exit(signal.SIGTERM) == 0
    profiles = [
        [line["profile"] for line in parse_headers(result.stdout, "fpi")]
        for result in (remote_result, run_flowprofile("run", clip, "--jsonl"))
    ]
    assert len(profiles[0]) == 6
    assert profiles[0] == profiles[1]


def test_sigint_during_compilation_exits_cleanly(clip, tmp_path):
    with BackgroundCommand(
        "run", clip, env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    ) as run:
        run.wait_for_stderr("Compiling")
        assert run.wait_for_exit(signal.SIGINT) == 130
    assert len(run.stderr_lines) == 1
