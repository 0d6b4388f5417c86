"""Thread wake-ups and retry delays."""

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# CPython runs signal handlers only on the main thread, between bytecodes. A signal that the kernel
# delivers to another thread does not interrupt the main thread's wait, so that wait is bounded.
MAX_SIGNAL_LATENCY_S = 0.25


class WakeupEvent:
    """An auto-reset event for one waiting thread. A `set` that precedes the `wait` is not lost.

    `set` takes no lock, so a signal handler may call it.
    """

    def __init__(self) -> None:
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def wait(self, timeout_s: float | None = None) -> None:
        """Block until the event is set or `timeout_s` has elapsed, and reset the event."""
        with suppress(queue.Empty):
            self._tokens.get(timeout=timeout_s)


class ChangeNotifier:
    """A condition variable without a lock: a signal handler may notify, or wait itself."""

    def __init__(self) -> None:
        self._waiters: set[WakeupEvent] = set()

    def notify_all(self) -> None:
        """Make every waiter evaluate its predicate again. Call after changing the state."""
        for waiter in self._waiters.copy():
            waiter.set()

    def wait_for(self, predicate: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Block until `predicate()` is true. Returns False if `timeout_s` elapses first."""
        deadline_s = time.monotonic() + timeout_s
        is_main_thread = threading.current_thread() is threading.main_thread()
        max_wait_s = MAX_SIGNAL_LATENCY_S if is_main_thread else math.inf
        self._waiters.add(waiter := WakeupEvent())
        try:
            while not predicate():
                if (remaining_s := deadline_s - time.monotonic()) <= 0:
                    return False
                wait_s = min(remaining_s, max_wait_s)
                waiter.wait(None if wait_s > threading.TIMEOUT_MAX else wait_s)
            return True
        finally:
            self._waiters.remove(waiter)


class Backoff:
    """Truncated exponential backoff: `initial_s`, then twice the previous delay, up to `max_s`.

    Both limits may be changed between attempts. The next delay is clamped to the new range.
    """

    def __init__(self, initial_s: float, max_s: float) -> None:
        self.initial_s = initial_s
        self.max_s = max_s
        self._delay_s = 0.0

    def get_next_delay(self) -> float:
        """Record a failed attempt, and return the seconds to wait before the next one."""
        self._delay_s = min(max(2 * self._delay_s, self.initial_s), self.max_s)
        return self._delay_s

    def reset(self) -> None:
        """Start again from `initial_s`. Call once a connection has proved stable."""
        self._delay_s = 0.0
