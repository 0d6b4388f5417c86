"""Freed frames are reused across threads, so new threads do not raise the resident size."""

import os
import platform
import subprocess
import sys

import numpy as np
import psutil
import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.core import process
from flowprofile.stream.process import raise_malloc_trim_threshold
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tests glibc's malloc")

BURST_MB = 30
THREAD_COUNT = 6
# Each thread in turn allocates and frees a backlog of frames, as a camera's does in a stall.
PROGRAM = f"""
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil
from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.core import process
from flowprofile.stream.process import raise_malloc_trim_threshold

process.TRIM_INTERVAL_S = 3600

def allocate_backlog():
    frames = [np.ones(10**6, np.uint8) for _ in range({BURST_MB})]
    return psutil.Process().memory_info().rss // 10**6

with Pipeline(Settings(device="cpu")):
    raise_malloc_trim_threshold()
    executors = [ThreadPoolExecutor(1) for _ in range({THREAD_COUNT})]
    sizes_mb = [executor.submit(allocate_backlog).result() for executor in executors]
print(sizes_mb[-1] - sizes_mb[0])
"""


def measure_growth_mb(**variables):
    environment = {key: value for key, value in os.environ.items() if key != "MALLOC_ARENA_MAX"}
    command = [sys.executable, "-c", PROGRAM]
    return int(subprocess.check_output(command, env=environment | variables))


@pytest.mark.slow
def test_threads_share_one_arena_unless_malloc_arena_max_is_set():
    assert measure_growth_mb() < BURST_MB / 2
    assert measure_growth_mb(MALLOC_ARENA_MAX="16") > 3 * BURST_MB


def test_freed_backlog_does_not_stay_resident(monkeypatch):
    def get_resident_mb():
        return psutil.Process().memory_info().rss / 10**6

    monkeypatch.setattr(process, "TRIM_INTERVAL_S", 0.01)
    raise_malloc_trim_threshold()
    with Pipeline(Settings(device="cpu")):
        frames = [np.ones(10**6, np.uint8) for _ in range(BURST_MB)]
        peak_mb = get_resident_mb()
        del frames[:-1]  # the newest keeps the top of the heap in use
        wait_until(lambda: get_resident_mb() < peak_mb - BURST_MB / 2)
