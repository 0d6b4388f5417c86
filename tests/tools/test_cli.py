"""What all commands share: a fast start, and errors in one line."""

import os
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from flowprofile.stream.errors import MissingExtraError
from support.clips import generate_moving_square, write_clip
from support.command import run_flowprofile

pytestmark = pytest.mark.slow
URL = "rtsp://admin:hunter2@127.0.0.1:1/live"
BLAS_VARIABLE = "OPENBLAS_NUM_THREADS"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    write_clip(directory / "clip.mp4", generate_moving_square(4))
    (directory / "notes.mp4").write_text("not a video")
    (directory / "typo.toml").write_text(f'[cameras.a]\nsource = "{URL}"\nstrde = 4')
    (directory / "empty.toml").touch()
    (directory / "sourceless.toml").write_text("[cameras.a]\nr = 2")
    return directory


def run_main(setup, *arguments, **options):
    code = f"from flowprofile.tools import cli\n{setup}\ncli.main()"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_help_imports_no_heavy_library_and_limits_blas_threads():
    heavy = {"numpy", "numba", "scipy", "cv2", "av", "zmq", "matplotlib", "rich"}
    report = f"print(sorted({heavy} & sys.modules.keys()), os.environ['{BLAS_VARIABLE}'])"
    environment = {name: value for name, value in os.environ.items() if name != BLAS_VARIABLE}
    result = run_main(
        f"import atexit, os, sys; atexit.register(lambda: {report})", "--help", env=environment
    )
    assert "watch" in result.stdout
    assert result.stdout.splitlines()[-1] == "[] 1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent.mp4", "absent.mp4: no such file"),
        ("run absent.toml", "absent.toml: No such file"),
        ("run notes.mp4", "notes.mp4"),
        ("run typo.toml", "did you mean 'stride'?"),
        ("run empty.toml", "empty.toml has no camera"),
        ("run sourceless.toml", "camera 'a': it has no source"),
        ("run typo.toml clip.mp4", "either sources or one file"),
        ("run clip.mp4 --window soon", "window"),
        ("run clip.mp4 --width wide", "--width"),
        ("run clip.mp4 --windwo 3", "--window"),
        ("run clip.mp4 --out clip.mp4/images", "is not a "),
        ("run clip.mp4 -o clip.mp4", "is not a "),
        ("summarize clip.mp4 -o clip.jpg", "name it clip.png"),
        ("run clip.mp4 --publish 5555", "'5555' is no address"),
        ("run clip.mp4 --publish ipc://clip.mp4", "in the way"),
        ("run clip.mp4 --keys keys", "--keys does nothing without --publish"),
        ("run clip.mp4 --realtime --publish off --keys keys", "without --publish"),
        ("run clip.mp4 --store-days 3", "--store-days does nothing without --store"),
        ("run clip.mp4 --out-max-gb 3", "without --out"),
        ("run clip.mp4 --mqtt-password-env HOME", "without --mqtt"),
        ("run clip.mp4 --web-token-env HOME", "without --web"),
        ("demo --web-token-file token", "--web-token-file does nothing without --web"),
        ("watch --out-max-gb 3", "without --out"),
        ("run", "Missing argument"),
        (f"run clip.mp4 --flow {URL}", "--flow"),
        (f"run {URL.replace('rtsp', 'rstp')}", "starts with one of"),
        (URL, "No such command"),
        (f"watch {URL}", "is no address"),
        ("watch ipc://nobody --key absent.key_secret", "absent.key_secret"),
        ("watch ipc://nobody --timeout 0.1", "no message"),
        ("keys clip.mp4", "Not a directory"),
        ("demo --out clip.mp4", "is not a "),
    ],
)
def test_invalid_input_prints_one_line(directory, arguments, cause):
    result = run_flowprofile(*arguments.split(), cwd=directory)
    (line,) = [line for line in result.stderr.splitlines() if "Compiling" not in line]
    assert cause in line
    assert "hunter2" not in line
    assert (result.returncode > 0, result.stdout) == (True, "")


def test_dependent_flag_accepts_setting_from_file(directory):
    (directory / "stored.toml").write_text('store = "history"\n[cameras]\na = "clip.mp4"')
    assert run_flowprofile("run", directory / "stored.toml", "--store-days", 3).returncode == 0


def test_prints_package_version():
    result = run_flowprofile("--version")
    assert (result.returncode, result.stdout) == (0, f"flowprofile {version('flowprofile')}\n")


def test_accepts_short_help_flag():
    assert "--window" in run_flowprofile("run", "-h").stdout


def test_error_names_port_in_use(directory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        result = run_flowprofile("run", directory / "clip.mp4", "--publish", address)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, address in line) == (1, True)


def test_sigint_during_imports_prints_nothing():
    hook = "lambda event, args: event == 'import' and args[0] == 'typer' and raise_signal(SIGINT)"
    result = run_main(f"import sys; from signal import *; sys.addaudithook({hook})", "--help")
    assert (result.returncode, result.stderr) == (130, "")


def test_traceback_omits_password_and_locals():
    bug = f"def bug():\n    local = 'in' + 'side'\n    raise KeyError('{URL}')\ncli.build_app = bug"
    result = run_main(bug)
    assert result.returncode == 1
    assert "in bug" in result.stderr
    assert "KeyError: 'rtsp://admin:***@127.0.0.1:1/live'" in result.stderr
    assert "hunter2" not in result.stderr
    assert "inside" not in result.stderr


def test_long_command_enables_garbage_collection():
    setup = """
import gc, time
cli.process.GC_DELAY_S = 0.1
def command():
    while not gc.isenabled():
        time.sleep(0.01)
    return 7
cli._run_command = command"""
    assert run_main(setup).returncode == 7


@pytest.mark.parametrize(
    ("minor", "extra", "is_named"),
    [(14, "cluster", False), (15, "cluster", True), (15, "web", False)],
)
def test_missing_extra_names_supported_python(monkeypatch, minor, extra, is_named):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, minor, 1))
        message = str(MissingExtraError("this", extra))
    assert message.endswith("with Python 3.14") == is_named


@pytest.mark.parametrize(
    "handler",
    ["raise", "raise ImportError(f'a.so: {error.strerror}') from None", "raise InputError('bad')"],
)
def test_descriptor_exhaustion_is_named_in_one_line(handler):
    setup = f"""
import os, resource
from flowprofile.stream.errors import InputError

def exhaust_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    try:
        while True:
            os.open(os.devnull, os.O_RDONLY)
    except OSError as error:
        {handler}

cli.build_app = exhaust_descriptors
"""
    result = run_main(setup)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "out of file descriptors (limit 32): raise ulimit -n" in line
