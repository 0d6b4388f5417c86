"""The clip-parallel executor: order and cancellation."""

import threading

import pytest

from flowprofile.tools.jobs import map_clips, open_local_pool, run_jobs
from support.waiting import TIMEOUT_S, wait_until


def test_map_clips_returns_results_in_index_order():
    last_job_started = threading.Event()

    def square(index, execution):
        if index == 0:
            assert last_job_started.wait(TIMEOUT_S)
        elif index == 3:
            last_job_started.set()
        return index**2

    assert map_clips(square, 4, device="cpu", cores=2) == [0, 1, 4, 9]


def test_most_costly_item_starts_first():
    started = []
    with open_local_pool(lambda item, _: started.append(item), 3, device="cpu", cores=1) as pool:
        indices = [index for index, _ in run_jobs(pool, "abc", [1, 3, 2])]
    assert (started, sorted(indices)) == (["b", "c", "a"], [0, 1, 2])


def test_failure_cancels_running_job():
    has_started, exception_names = threading.Event(), []

    def fail_or_report_progress(index, execution):
        if index == 0:
            assert has_started.wait(TIMEOUT_S)
            raise ZeroDivisionError
        has_started.set()
        try:
            wait_until(lambda: execution.on_progress(0.0))
        except Exception as error:
            exception_names.append(type(error).__name__)

    with pytest.raises(ZeroDivisionError):
        map_clips(fail_or_report_progress, 2, device="cpu", cores=2)
    assert exception_names == ["CancelledError"]
