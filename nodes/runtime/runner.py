"""The event loop of a node: `NodeRunner` calls its hooks, on a `NodeThread`."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.concurrency import WakeupEvent
from flowprofile.nodes.core.errors import wrap_node_error
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.node import Node
from flowprofile.stream.errors import FlowprofileError

from .bus import Bus
from .message_queue import Callback, MessageQueue


class Counts(NamedTuple):
    """A node's message totals. `busy_s` is its time in hooks, without the time spent in `send`."""

    received: int
    sent: int
    dropped: int
    waiting: int
    busy_s: float


class NodeRunner:
    """Passes the messages in a queue to one node, and is that node's `NodeContext`.

    After a hook raises, only `close` is still called. Queued callbacks still run, so that barriers
    complete.

    Attributes:
        is_closed: the node's `close` has returned.
        on_closed: called on the node's thread when `is_closed` becomes true.
        next_tick_s: the monotonic time at which `tick` is due.
    """

    def __init__(
        self,
        node: Node,
        settings: Settings,
        bus: Bus,
        thread: NodeThread,
        *,
        capacity: float,
        on_error: Callable[[FlowprofileError], None],
    ) -> None:
        self.node = node
        self.thread = thread
        self.queue = MessageQueue(
            capacity=capacity, max_wait_s=node.max_wait_s, wakeup=thread.wakeup
        )
        self.is_closed = False
        self.on_closed: Callback = lambda: None
        self.next_tick_s = math.inf
        self._initial_settings = settings
        self._bus = bus
        self._on_error = on_error
        self._skips_hooks = False  # after a failure, and after `close`
        self._received_count = 0
        self._sent_count = 0
        self._busy_s = 0.0
        self._sending_s = 0.0  # spent in `send` by the current hook
        self._prefixes: tuple[str, ...] | None = None
        self._update_subscription()
        node.attach_context(self)
        thread.runners.append(self)

    def configure(self, settings: Settings) -> None:
        """Queue a call of the node's `configure`."""
        self.queue.put_callback(lambda: self._call_hook(self.node.configure, settings))

    def flush(self) -> None:
        """Discard queued and future frames, and tell the node to skip long-running work."""
        self.node.stopping = True
        self.queue.flush()

    def get_counts(self) -> Counts:
        queue = self.queue
        return Counts(
            self._received_count, self._sent_count, queue.dropped_count, len(queue), self._busy_s
        )

    def send(self, messages: Sequence[Message]) -> None:
        started_s = time.perf_counter()
        self._sent_count += len(messages)
        self._bus.send(messages, sender=self.queue)
        if threading.get_ident() == self.thread.ident:
            self._sending_s += time.perf_counter() - started_s

    def get_subscribed_topics(self) -> tuple[str, ...]:
        return self._bus.subscribed_topics

    # The remaining methods run on the node's thread.

    def open_node(self) -> None:
        self._call_hook(self.node.configure, self._initial_settings)
        self._call_hook(self.node.open)
        self._schedule_tick()

    def has_work(self, now_s: float) -> bool:
        """Whether a message, a callback, `tick` or `close` is due."""
        return bool(self.queue) or (
            not self.is_closed if self.queue.closed else now_s >= self.next_tick_s
        )

    def run_step(self, max_batch_size: float) -> tuple[int, float]:
        """Run `tick` if it is due, then one callback, one batch or `close`.

        Returns:
            The number of messages processed, and the seconds that the hooks took.
        """
        previous_busy_s = self._busy_s
        if not self.queue.closed and time.monotonic() >= self.next_tick_s:
            self._call_hook(self.node.tick)
            self._schedule_tick()
        was_closed = self.queue.closed  # read first: a message may arrive just before it closes
        work = self.queue.take(max_batch_size) if self.queue else []
        if callable(work):
            work()
            return 0, 0.0
        if work:
            self._received_count += len(work)
            self._call_hook(self.node.process, work)
        elif was_closed and not self.is_closed:
            self._close_node()
        return len(work), self._busy_s - previous_busy_s

    def end_camera(self, camera: str) -> None:
        self._call_hook(self.node.end, camera)

    def _close_node(self) -> None:
        self._skips_hooks = False
        self._call_hook(self.node.close)
        self._skips_hooks, self.next_tick_s = True, math.inf
        self.is_closed = True
        self.on_closed()

    def _schedule_tick(self) -> None:
        tick_s = None if self._skips_hooks else self.node.tick_s
        self.next_tick_s = math.inf if tick_s is None else time.monotonic() + tick_s

    def _call_hook(self, hook: Callable[..., object], *arguments: Any) -> None:
        if self._skips_hooks:
            return
        self._sending_s, started_s = 0, time.perf_counter()
        try:
            hook(*arguments)
            self._update_subscription()
        except BaseException as error:
            self._skips_hooks = True
            self._on_error(wrap_node_error(self.node.name, error))
        self._busy_s += time.perf_counter() - started_s - self._sending_s

    def _update_subscription(self) -> None:
        if (prefixes := self.node.get_topic_prefixes()) != self._prefixes:
            self._prefixes = prefixes
            self._bus.subscribe(self.queue, prefixes)


class NodeThread(threading.Thread):
    """Runs its `runners` round-robin, in the order of their creation, until all have closed.

    The first processes one batch, and the others then process everything that it sent. Nodes that
    share a thread find the frames still in the CPU cache, and do not contend for the GIL.

    Args:
        max_batch_size: the limit on the first node's batches, if that node sets `batch_s`.
        lockstep: keep the first node's producers blocked until all nodes have processed its batch.
            Threads that share one core gain nothing by overlapping, and evict each other's cache.
    """

    def __init__(self, max_batch_size: float = math.inf, *, lockstep: bool = False) -> None:
        super().__init__(daemon=True)
        self.wakeup = WakeupEvent()
        self.runners: list[NodeRunner] = []
        self._max_batch_size = max_batch_size
        self._lockstep = lockstep

    def start(self) -> None:
        """Start the thread, unless it has already been started for another of its runners."""
        if not self.ident:
            self.name = " ".join(["node", *(runner.node.name for runner in self.runners)])
            super().start()

    def run(self) -> None:
        first, *followers = self.runners
        for runner in self.runners:
            runner.open_node()
        first.queue.unblocks_on_take = not self._lockstep
        batch_s = first.node.batch_s
        batch_size = 1 if batch_s else math.inf
        while self._wait_for_work():
            message_count, busy_s = first.run_step(batch_size)
            for runner in followers:
                busy_s += runner.run_step(math.inf)[1]
                while runner.queue:
                    busy_s += runner.run_step(math.inf)[1]
            if self._lockstep:
                first.queue.unblock_producers()
            if message_count and batch_s:  # size the next batch to take about `batch_s`
                batch_size = message_count * batch_s // max(busy_s, 1e-6)
                batch_size = min(self._max_batch_size, max(1, batch_size))

    def _wait_for_work(self) -> bool:
        """Block until a runner has work. Returns False once every runner has closed."""
        while True:
            now_s, next_tick_s, is_any_open = time.monotonic(), math.inf, False
            for runner in self.runners:
                if runner.has_work(now_s):
                    return True
                next_tick_s = min(next_tick_s, runner.next_tick_s)
                is_any_open |= not runner.is_closed
            if not is_any_open:
                return False
            self.wakeup.wait(None if next_tick_s == math.inf else next_tick_s - now_s)


def run_barrier(
    runners: Sequence[NodeRunner],
    on_complete: Callback,
    on_each: Callable[[NodeRunner], None] | None = None,
) -> None:
    """Pass a marker through the queues of `runners`, in order, and then call `on_complete`.

    When the marker reaches a runner, that runner has processed everything that the earlier ones
    sent before it. `on_each` is then called on the runner's thread. This function does not block.
    """

    def handle_marker() -> None:
        if on_each:
            on_each(runners[0])
        run_barrier(runners[1:], on_complete, on_each)

    if runners:
        runners[0].queue.put_callback(handle_marker)
    else:
        on_complete()
