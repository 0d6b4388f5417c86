"""Polling for a condition that another thread or process makes true."""

import time

TIMEOUT_S = 120  # the first run on a machine compiles the kernels
POLL_INTERVAL_S = 0.01


def wait_until(condition, timeout_s=TIMEOUT_S, description="the condition"):
    """Return the first truthy result of `condition()`, or fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s on {description}"
        time.sleep(POLL_INTERVAL_S)
    return result
