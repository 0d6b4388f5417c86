"""The lifecycle state machine, with nodes that need no kernel."""

import threading

import pytest

from flowprofile.nodes import Node, Settings
from flowprofile.nodes.core.errors import NodeError
from flowprofile.nodes.runtime import executor as executor_module
from flowprofile.nodes.runtime.bus import Bus
from flowprofile.nodes.runtime.executor import Executor, State, Topology
from flowprofile.nodes.runtime.runner import NodeRunner, NodeThread, run_barrier
from flowprofile.nodes.runtime.subscription import SUBSCRIPTION_CAPACITY, LocalSubscription
from flowprofile.nodes.sinks.status import StatusNode
from support.pipelines import BlockingNode, CollectorNode, FailingNode, make_message, start_thread
from support.waiting import TIMEOUT_S, wait_until


class TracingNode(Node):
    """Appends each call of `open`, `end` and `close` to `calls`."""

    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def open(self):
        self.calls.append(f"{self.name}.open")

    def end(self, camera):
        self.calls.append(f"{self.name}.end")

    def close(self):
        self.calls.append(f"{self.name}.close")


@pytest.fixture
def executor():
    executor = Executor()
    yield executor
    executor.close()


def create_topology(executor, source, *processors, live=False):
    """A topology with the camera "door", and a collector as its publisher."""
    bus, settings = Bus(), Settings()

    def create_runner(node):
        return NodeRunner(
            node, settings, bus, NodeThread(), capacity=8, on_error=executor.handle_error
        )

    def schedule_barrier(camera, callback):
        run_barrier(
            topology.processors, callback, camera and (lambda runner: runner.end_camera(camera))
        )

    status = StatusNode(
        schedule_barrier=schedule_barrier,
        count_dropped_frames=lambda _: 0,
        count_dropped_messages=lambda _: {},
    )
    status.add_camera("door", live=live)
    topology = Topology(
        bus=bus,
        cameras=status,
        source=create_runner(source),
        processors=[*map(create_runner, processors)],
        reporter=create_runner(status),
        publishers=[create_runner(CollectorNode())],
    )
    return topology


def get_last_status(topology):
    (publisher,) = topology.publishers
    wait_until(lambda: publisher.is_closed)
    header = publisher.node.get_messages("status")[-1].header
    return header["state"], header["reason"]


def test_end_of_stream_closes_the_source_then_the_camera_then_the_nodes(executor):
    calls = []
    topology = create_topology(executor, TracingNode("source", calls), TracingNode("node", calls))
    assert (executor.state, executor.accepts_input) == (State.CREATED, False)
    executor.start(topology)
    assert (executor.state, executor.accepts_input) == (State.RUNNING, True)
    executor.drain([])
    executor.close()
    assert (executor.state, executor.accepts_input) == (State.STOPPED, False)
    assert calls == ["node.open", "source.open", "source.close", "node.end", "node.close"]
    assert get_last_status(topology) == ("ended", None)


@pytest.mark.parametrize("outcome", ["ends", "becomes live", "is flushed"])
def test_draining_waits_for_a_finite_camera(executor, outcome):
    executor.start(topology := create_topology(executor, Node()))
    thread = start_thread(executor.drain, ["door"])
    wait_until(lambda: executor.state is State.DRAINING)
    assert thread.is_alive() and executor.accepts_input
    if outcome == "is flushed":
        executor.send_flush()
    else:
        report = {"state": "ended" if outcome == "ends" else "online"}
        topology.bus.send([make_message("_state", live=outcome != "ends", report=report)])
    thread.join(TIMEOUT_S)
    assert not thread.is_alive()
    assert get_last_status(topology) == ("ended", "shutdown" if outcome == "is flushed" else None)


@pytest.mark.parametrize(("live", "expected_state"), [(True, "offline"), (False, "ended")])
def test_flush_does_not_wait_for_a_blocked_node(executor, monkeypatch, live, expected_state):
    monkeypatch.setattr(executor_module, "FLUSH_PHASE_TIMEOUT_S", 0.01)
    topology = create_topology(executor, Node(), blocker := BlockingNode(), live=live)
    executor.start(topology)
    topology.bus.send([make_message()])
    wait_until(lambda: topology.processors[0].get_counts().received)
    executor.send_flush()
    wait_until(lambda: executor.state is State.STOPPED)
    assert executor.accepts_input  # `push` after `stop` is not an error
    assert get_last_status(topology) == (expected_state, "shutdown")
    assert not topology.processors[0].is_closed
    blocker.unblocked.set()
    wait_until(lambda: topology.processors[0].is_closed)


def test_failure_in_open_is_raised_and_the_source_never_starts(executor):
    calls = []
    topology = create_topology(executor, TracingNode("source", calls), FailingNode("open"))
    with pytest.raises(NodeError, match="ZeroDivisionError"):
        executor.start(topology)
    executor.close()
    assert calls == []
    assert get_last_status(topology) == ("ended", "error")


def test_thread_that_cannot_start_fails_the_run(executor, monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(executor_module, "FLUSH_PHASE_TIMEOUT_S", 0.01)
    monkeypatch.setattr(NodeThread, "start", fail_to_start)
    with pytest.raises(RuntimeError, match="new thread"):
        executor.start(create_topology(executor, Node()))
    wait_until(lambda: executor.state is State.STOPPED)


def test_flush_before_the_start_skips_the_source(executor):
    calls = []
    executor.send_flush()
    executor.start(create_topology(executor, TracingNode("source", calls)))
    executor.close()
    assert (executor.state, calls) == (State.STOPPED, [])


def test_subscription_added_after_the_stop_ends(executor):
    executor.start(create_topology(executor, Node()))
    executor.close()
    executor.add_subscription(subscription := LocalSubscription(""))
    assert subscription.queue.closed and not list(subscription)


def test_close_unblocks_a_node_that_waits_for_the_callers_subscription(executor):
    class BurstNode(TracingNode):
        topics = ("trigger/",)

        def handle(self, message):
            self.send(*[message.reply("burst")] * (2 * SUBSCRIPTION_CAPACITY))

    calls = []
    executor.add_subscription(subscription := LocalSubscription(["first/", "burst/"]))
    topology = create_topology(executor, Node(), BurstNode("node", calls))
    executor.start(topology)
    topology.bus.send([make_message("first", live=False)])
    messages = iter(subscription)
    next(messages)
    topology.bus.send([make_message("trigger", live=False)])
    wait_until(lambda: len(subscription.queue) > SUBSCRIPTION_CAPACITY)
    executor.close()
    assert calls == ["node.open", "node.end", "node.close"]
    assert subscription.queue.capacity > 2 * SUBSCRIPTION_CAPACITY


def test_flush_releases_every_waiting_thread(executor):
    executor.start(create_topology(executor, Node()))
    results, waiting_ids = [], set()

    def wait_forever():
        results.append(executor.wait_until(lambda: waiting_ids.add(threading.get_ident())))

    for _ in range(3):
        start_thread(wait_forever)
    wait_until(lambda: len(waiting_ids) == 3)
    executor.send_flush()
    wait_until(lambda: results == [False] * 3)
