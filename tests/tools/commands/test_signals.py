"""Signals to `run`: while it compiles, and without a file of settings."""

import base64
import signal
import sys
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.clips import generate_moving_square, write_clip
from support.command import BackgroundCommand
from support.pipelines import start_thread
from support.waiting import wait_until

pytestmark = pytest.mark.slow
# Runs the command with a compilation that lasts until the file "compiled" exists.
SLOW_COMPILATION = """
import os, sys, time
from flowprofile.nodes.analysis.flow import FlowNode
from flowprofile.stream.compute import selection
from flowprofile.tools.cli import main

def compile_slowly(*_):
    print("slow compilation", file=sys.stderr, flush=True)
    while not os.path.exists("compiled"):
        time.sleep(0.01)
    return []

{target} = compile_slowly
del sys.argv[1]
main()
"""
NODE_WARM_UP, GPU_VALIDATION = "FlowNode.warm_up_kernels", "selection._find_validated_gpu"
STOP_SIGNALS = pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)], ids=["int", "term"]
)
LIVE_FLAGS = ("--realtime", "--loop", "--publish", "off")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("signals") / "square.mp4", generate_moving_square(20))


def start_run(directory, *arguments, slow=NODE_WARM_UP):
    wrapper = [sys.executable, "-c", SLOW_COMPILATION.format(target=slow)]
    return BackgroundCommand("run", *arguments, "--jsonl", wrapper=wrapper, cwd=directory)


@STOP_SIGNALS
@pytest.mark.parametrize("slow", [NODE_WARM_UP, GPU_VALIDATION], ids=["warm-up", "gpu"])
def test_stops_during_a_compilation_at_the_start(clip, tmp_path, slow, signal_number, exit_code):
    with start_run(tmp_path, clip, *LIVE_FLAGS, slow=slow) as run:
        run.wait_for_stderr("slow compilation")
        assert run.wait_for_exit(signal_number) == exit_code
    assert "Traceback" not in "".join(run.stderr_lines)


@STOP_SIGNALS
def test_stops_during_the_compilation_of_a_reload(clip, tmp_path, signal_number, exit_code):
    config = tmp_path / "run.toml"
    text = f"loop = true\npublish = 'off'\ncameras.file = '{clip}'\n"
    config.write_text(text)
    with start_run(tmp_path, config) as run:
        run.wait_until(lambda: run.get_headers("status"))
        config.write_text(text + f"cameras.live = {{source = '{clip}', realtime = true}}")
        run.process.send_signal(signal.SIGHUP)
        run.wait_for_stderr("slow compilation")
        assert run.wait_for_exit(signal_number) == exit_code
    assert not run.get_headers("status", "live")


def test_sighup_during_the_warm_up_reloads_after_it(clip, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(f"cameras.a = '{clip}'\n")
    with start_run(tmp_path, config, *LIVE_FLAGS) as run:
        run.wait_for_stderr("slow compilation")
        config.write_text(f"cameras.b = '{clip}'\n")
        run.process.send_signal(signal.SIGHUP)
        (tmp_path / "compiled").touch()
        run.wait_until(lambda: run.get_headers("status", "b"))
        assert run.wait_for_exit(signal.SIGTERM) == 0


def test_sighup_without_a_settings_file_rereads_the_password_file(tmp_path):
    credentials = []

    class RejectingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            encoded = self.headers.get("Authorization", "").removeprefix("Basic ")
            credentials.append(base64.b64decode(encoded))
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.end_headers()

    password_file = tmp_path / "password"
    password_file.write_text("old")
    flags = ["--password-file", password_file, "--publish", "off", "--jsonl"]
    with HTTPServer(("127.0.0.1", 0), RejectingHandler) as server, ExitStack() as stack:
        start_thread(server.serve_forever)
        stack.callback(server.shutdown)
        url = f"http://viewer@127.0.0.1:{server.server_port}/video"
        run = stack.enter_context(BackgroundCommand("run", url, *flags))
        run.wait_until(
            lambda: any(header["state"] == "offline" for header in run.get_headers("status"))
        )
        assert b"viewer:old" in credentials
        password_file.write_text("new")
        run.process.send_signal(signal.SIGHUP)
        wait_until(lambda: b"viewer:new" in credentials)
        assert run.wait_for_exit(signal.SIGTERM) == 0
