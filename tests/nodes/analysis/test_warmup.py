"""No kernel is compiled or loaded once a live camera is online, whatever the settings."""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from flowprofile.nodes import Settings
from support.warmup_program import ONLINE_MARKER

ROOT = Path(__file__).resolve().parents[3]
TIMEOUT_S = 600  # enough for an empty kernel cache on a loaded machine


def run_program(placement, live_from):
    """Return the functions that any process loaded or compiled: (before the marker, after it)."""
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONPATH": str(ROOT / "tests")}
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-um", "support.warmup_program", directory, placement, live_from]
        output = subprocess.check_output(command, env=environment, text=True, timeout=TIMEOUT_S)
    # Numba names a cache file MODULE.FUNCTION-LINE. A kernel's function name ends in a hash.
    pattern = r"data (?:loaded from|saved to) '.*/\w+\.(\w+?)(?:_entry)?(?:_[0-9a-f]{16})?-\d"
    before, after = output.split(ONLINE_MARKER)
    return set(re.findall(pattern, before)), set(re.findall(pattern, after))


@pytest.mark.slow
def test_node_processes_load_no_kernel_after_a_reload_adds_a_live_camera():
    before, after = run_program("processes", "reload")
    assert before and after == set()


@pytest.mark.slow
def test_every_kernel_in_the_source_is_loaded_before_a_live_camera_is_online():
    before, after = run_program("threads", "start")
    assert after == set()
    # Some kernels run only on certain footage, which the program's clips need not contain.
    sources = [
        path.read_text() for layer in ("stream", "nodes") for path in (ROOT / layer).rglob("*.py")
    ]
    pattern = r"@(?:kernel|narrow_kernel|compiled)\s+def (\w+)"
    defined = set(re.findall(pattern, "\n".join(sources))) - {"add_frame"}  # a docstring's example
    assert defined and defined - before == set()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cameras": {"a": "a.mp4"}}, False),
        ({"cameras": {"a": "a.mp4", "b": "rtsp://127.0.0.1/live"}}, True),
        ({"cameras": {"a": "http://127.0.0.1/endless.mp4"}}, True),
        ({"cameras": {"pushed": {"realtime": True}}}, True),
        ({"cameras": {"a": {"source": "a.mp4", "realtime": False}}, "realtime": True}, True),
    ],
)
def test_warms_up_whenever_a_camera_may_be_live(options, expected):
    assert Settings(**options).may_have_live_camera == expected
