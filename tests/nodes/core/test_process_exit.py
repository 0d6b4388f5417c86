"""Kernel compilation at the start and exit of the interpreter. Each needs a new process."""

import os
import subprocess
import sys

import pytest

from support.clips import generate_moving_square, write_clip
from support.command import COMMAND_TIMEOUT_S

pytestmark = pytest.mark.slow

STOP_WHILE_COMPILING_PROGRAM = """
import atexit, threading
compiling, states = threading.Event(), []
atexit.register(lambda: print(states[-1]))  # the last to run

import numpy as np
from numba.core import event
from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import Frame

class BlockingListener(event.Listener):
    def on_start(self, _):
        states.append("compiling")
        if not compiling.is_set():
            compiling.set()
            threading.main_thread().join()  # until Python has begun to exit

    def on_end(self, _):
        states.append("idle")

event.register("numba:compile", BlockingListener())
with Pipeline(Settings(device="cpu")) as pipeline:
    pipeline.push(Frame(np.zeros((120, 160), np.uint8)))
    compiling.wait()
    pipeline.stop()
"""

UNFINISHED_GENERATOR_PROGRAM = """
import os
from flowprofile.nodes import Pipeline, Settings
os.dup2(1, 2)

def run_pipeline():
    with Pipeline(Settings(device="cpu")):
        yield

next(generator := run_pipeline())
"""

PRINT_ENERGIES_PROGRAM = """
import sys
from flowprofile.stream import OpticalFlow, read_frames
flow = OpticalFlow(device="cpu")
print(*(flow.push(frame).energy for frame in read_frames(sys.argv[1])))
"""


def run_program(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *arguments]
    options = {"env": os.environ | environment, "text": True, "timeout": COMMAND_TIMEOUT_S}
    return subprocess.check_output(command, **options).strip()


def test_exit_waits_for_the_current_compilation(tmp_path):
    assert run_program(STOP_WHILE_COMPILING_PROGRAM, NUMBA_CACHE_DIR=str(tmp_path)) == "idle"


def test_with_block_that_ends_during_finalization_prints_no_error():
    assert "Error" not in run_program(UNFINISHED_GENERATOR_PROGRAM)


def test_compiled_and_cached_kernels_give_identical_results(tmp_path):
    clip = write_clip(tmp_path / "a.mp4", generate_moving_square(44))
    compiled, cached = (
        run_program(PRINT_ENERGIES_PROGRAM, clip, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)
    )
    assert compiled == cached and len(set(compiled.split())) > 40
