"""The lifecycle of a pipeline, as a state machine modeled on GStreamer's.

    CREATED → STARTING → RUNNING → DRAINING → END_OF_STREAM → FLUSHING → STOPPED

Two events drive it. End-of-stream is the lossless path: it leaves RUNNING for DRAINING. A flush,
sent on a stop or a failure, leaves any state for FLUSHING, which takes a bounded time. As in
GStreamer, to flush is to discard the queued frames, not to write them out.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Protocol

from flowprofile.nodes.core.concurrency import ChangeNotifier

from .bus import Bus
from .message_queue import Callback
from .runner import NodeRunner, run_barrier
from .subscription import LocalSubscription

log = logging.getLogger(__name__)

FLUSH_PHASE_TIMEOUT_S = 0.3  # for each of: ending the cameras, closing the nodes, and publishing


class State(IntEnum):
    """The states of an `Executor`. It only moves forward, and always passes through FLUSHING."""

    CREATED = auto()
    STARTING = auto()  # the nodes are opening; the source has not started
    RUNNING = auto()
    DRAINING = auto()  # finite sources are being read to their end
    END_OF_STREAM = auto()  # the source, the cameras and the nodes end in order, with no timeout
    FLUSHING = auto()  # queued frames are discarded; whatever is still open ends under a timeout
    STOPPED = auto()


class CameraRegistry(Protocol):
    """Tracks which cameras have not ended.

    Attributes:
        running: for each such camera, whether it is live.
        on_change: must be called after a camera has ended or become live.
    """

    running: dict[str, bool]
    on_change: Callback

    def finish_camera(
        self, name: str, state: str, reason: str | None, *, immediately: bool = False
    ) -> None:
        """End camera `name`: after every node has ended it, or `immediately`."""


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The runners of a pipeline by role, in the order of the data flow.

    Attributes:
        cameras: the `reporter`'s node.
        source: produces the cameras' messages. It starts last and closes first.
        processors: the nodes that must end a camera before its last status is sent.
        reporter: the node that updates `cameras` from the source's reports.
        publishers: the nodes that must still deliver the last statuses. They close last.
        source_flush_timeout_s: how long a flush waits for the source before it ends the cameras.
    """

    bus: Bus
    cameras: CameraRegistry
    source: NodeRunner
    processors: Sequence[NodeRunner]
    reporter: NodeRunner
    publishers: Sequence[NodeRunner] = ()
    source_flush_timeout_s: float = 0.0

    @property
    def runners(self) -> list[NodeRunner]:
        return [self.source, *self.processors, self.reporter, *self.publishers]


class Executor:
    """Starts and stops a `Topology`. Other threads send events; one control thread sets `state`.

    Attributes:
        error: the first failure of a node.
        flush_reason: "shutdown" or "error" once a flush has been sent, for the last statuses.
    """

    def __init__(self) -> None:
        self.state = State.CREATED
        self.error: Exception | None = None
        self.flush_reason: str | None = None
        self._subscriptions: list[LocalSubscription] = []
        self._has_started_source = False
        self._is_closing = False  # `drain` or `close` has been called
        self._finite_cameras: Sequence[str] | None = None  # the end-of-stream event's payload
        self._changed = ChangeNotifier()
        self._control_thread = threading.Thread(target=self._run, name="pipeline", daemon=True)

    @property
    def accepts_input(self) -> bool:
        """True from `start` until `drain` has passed DRAINING or `close` has sent its flush.

        It stays true after any other flush, so a `push` that races with `stop` is not an error.
        """
        return self.state > State.CREATED and not (self._is_closing and self.state > State.DRAINING)

    def add_subscription(self, subscription: LocalSubscription) -> None:
        """Attach `subscription` to the bus, now or at the start. It is closed after the flush."""
        self._subscriptions.append(subscription)
        if self.state > State.CREATED:
            subscription.attach(self._topology.bus)
        if self.state is State.STOPPED:  # `_run` may already have closed the others
            subscription.queue.close()

    def start(self, topology: Topology) -> None:
        """Open every node and start the source. Raises `error` if a node failed to open."""
        self._topology = topology
        topology.cameras.on_change = self._changed.notify_all
        for runner in topology.runners:
            runner.on_closed = self._changed.notify_all
        for subscription in self._subscriptions:
            subscription.attach(topology.bus)
        self.state = State.STARTING
        self._control_thread.start()
        self._changed.wait_for(lambda: self.state > State.STARTING)
        if self.error and not self._has_started_source:
            raise self.error

    def drain(self, finite_cameras: Sequence[str]) -> None:
        """Send end-of-stream, and block until the nodes have closed or a flush is sent.

        Args:
            finite_cameras: the cameras to read to their end first, unless they become live.
        """
        self._is_closing = True
        self._finite_cameras = finite_cameras
        self._changed.notify_all()
        self.wait_until(lambda: self.state >= State.FLUSHING)

    def send_flush(self, reason: str = "shutdown") -> None:
        """Send a flush. This takes no lock and never blocks, so a signal handler may call it."""
        self.flush_reason = self.flush_reason or reason
        self._changed.notify_all()

    def handle_error(self, error: Exception) -> None:
        self.error = self.error or error
        self.send_flush("error")

    def close(self) -> None:
        """Send a flush, and block until STOPPED."""
        self._is_closing = True
        self.send_flush()
        self.suspend_backpressure()  # an exception can leave the caller's iteration suspended
        if self._control_thread.ident:
            with suppress(PythonFinalizationError):  # a generator's `with` block can end at exit
                self._control_thread.join()

    def wait_until(self, predicate: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Block until `predicate()` is true. Returns False on a flush or after `timeout_s`.

        `predicate` may depend only on `state`, the camera registry, barriers and closed runners.
        """
        if timeout_s > 0 and not (predicate() or self.flush_reason):
            self.suspend_backpressure()
            self._changed.wait_for(lambda: predicate() or self.flush_reason, timeout_s)
        return bool(predicate())

    def wait_for_barrier(self, runners: Sequence[NodeRunner]) -> bool:
        """Block until `runners`, in order, have processed their queues. False on a flush."""
        return self.wait_until(self._queue_barrier(runners).is_set)

    def suspend_backpressure(self) -> None:
        """Stop the subscriptions that the calling thread consumes from blocking the pipeline."""
        for subscription in self._subscriptions:
            subscription.suspend_backpressure()

    def _queue_barrier(self, runners: Sequence[NodeRunner]) -> threading.Event:
        completed = threading.Event()

        def handle_completion() -> None:
            completed.set()
            self._changed.notify_all()

        run_barrier(runners, handle_completion)
        return completed

    # The remaining methods run on the control thread.

    def _run(self) -> None:
        # Each action does the work of its state. One that waits returns early on a flush.
        actions = {
            State.STARTING: self._start_nodes,
            State.RUNNING: self._wait_for_end_of_stream,
            State.DRAINING: self._wait_for_finite_cameras,
            State.END_OF_STREAM: self._propagate_end_of_stream,
            State.FLUSHING: self._flush,
        }
        while self.state is not State.STOPPED:
            try:
                actions[self.state]()
            except Exception as error:  # such as a thread that cannot be started
                self.handle_error(error)
            next_state = State(self.state + 1)
            self.state = max(next_state, State.FLUSHING) if self.flush_reason else next_state
            self._changed.notify_all()
        for subscription in self._subscriptions:
            subscription.queue.close()

    def _start_nodes(self) -> None:
        source, *consumers = self._topology.runners
        # Queued ahead of any message, so that a node that blocks on one cannot delay the start.
        barriers = [self._queue_barrier([runner]) for runner in self._topology.processors]
        for runner in consumers:
            runner.thread.start()
        self.wait_until(lambda: all(barrier.is_set() for barrier in barriers))
        if not self.flush_reason:
            self._has_started_source = True
            source.thread.start()

    def _wait_for_end_of_stream(self) -> None:
        self.wait_until(lambda: self._finite_cameras is not None)

    def _wait_for_finite_cameras(self) -> None:
        running, names = self._topology.cameras.running, self._finite_cameras or ()
        # `running` maps a name to whether it is live, so each must have ended or be live.
        # A URL can turn out to be live once it is open, and then has no end to wait for.
        self.wait_until(lambda: all(running.get(name, True) for name in names))

    def _propagate_end_of_stream(self) -> None:
        topology, cameras = self._topology, self._topology.cameras
        if not (self._drain_runner(topology.source) and self.wait_for_barrier([topology.reporter])):
            return
        for name in list(cameras.running):
            cameras.finish_camera(name, "ended", None)
        if self.wait_until(lambda: not cameras.running):
            for runner in topology.runners:
                self._drain_runner(runner)

    def _drain_runner(self, runner: NodeRunner) -> bool:
        """Close `runner` after it has processed its queue. Returns False on a flush."""
        if not self.flush_reason:
            runner.queue.close()
            self.wait_until(lambda: runner.is_closed)
        return not self.flush_reason

    def _flush(self) -> None:
        """Discard the queued frames, give each camera its last status, and close every node."""
        self.send_flush()  # after end-of-stream, to release any thread in `wait_until`
        topology = self._topology
        for runner in topology.runners:
            runner.flush()
        topology.source.queue.close()
        if topology.source_flush_timeout_s:
            self._close_runners([topology.source], topology.source_flush_timeout_s)
        started_s = time.monotonic()
        self._finish_cameras(immediately=False)
        self._changed.wait_for(lambda: not topology.cameras.running, FLUSH_PHASE_TIMEOUT_S)
        self._finish_cameras(immediately=True)
        self._close_runners([topology.source, *topology.processors], FLUSH_PHASE_TIMEOUT_S)
        # The publishers also get the time that the first two phases have not used.
        unused_s = max(0, started_s + 2 * FLUSH_PHASE_TIMEOUT_S - time.monotonic())
        self._close_runners(
            [topology.reporter, *topology.publishers], FLUSH_PHASE_TIMEOUT_S + unused_s
        )

    def _finish_cameras(self, *, immediately: bool) -> None:
        """A live camera only goes offline, so that its subscribers wait for the next run."""
        cameras = self._topology.cameras
        for name, is_live in list(cameras.running.items()):
            state = "offline" if is_live else "ended"
            cameras.finish_camera(name, state, self.flush_reason, immediately=immediately)

    def _close_runners(self, runners: Sequence[NodeRunner], timeout_s: float) -> None:
        """Close `runners` in order, within `timeout_s` in total. A busy one closes later."""
        deadline_s = time.monotonic() + timeout_s
        for runner in runners:
            self._close_runner(runner, deadline_s - time.monotonic())

    def _close_runner(self, runner: NodeRunner, timeout_s: float) -> None:
        runner.queue.close()
        thread = runner.thread
        if not thread.ident:
            return
        if not self._changed.wait_for(lambda: runner.is_closed, timeout_s):
            log.debug("the %s node is still busy, and is left to finish", runner.node.name)
        elif all(member.is_closed for member in thread.runners):
            thread.join()
