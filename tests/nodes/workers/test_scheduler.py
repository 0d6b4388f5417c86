"""The scheduler's timeouts, with a fake launcher and simulated time."""

from dataclasses import dataclass

import pytest

from flowprofile.nodes import Settings
from flowprofile.nodes.workers import scheduler
from flowprofile.nodes.workers.protocol import ConnectionInfo, WorkerReport

LIVE_CAMERA = {"source": "live.mp4", "realtime": True}


@dataclass
class FakeWorker:
    cpus: float
    excluded_node_ids: set[str]
    failure: str | None = None
    is_terminated: bool = False

    def terminate(self):
        self.is_terminated = True

    def poll_failure(self):
        return self.failure


class FakeLauncher:
    def __init__(self):
        self.workers = []
        self.suspect_node_ids, self.responded_ids = set(), set()

    def launch_worker(self, connection, *, cpus, gpus, excluded_node_ids):
        self.workers.append(FakeWorker(cpus, set(excluded_node_ids)))
        return self.workers[-1]

    def probe_node(self, node_id):
        self.suspect_node_ids.add(node_id)

    def poll_probes(self):
        responded_ids, self.responded_ids = self.responded_ids, set()
        self.suspect_node_ids -= responded_ids
        return responded_ids


@pytest.fixture
def launcher():
    return FakeLauncher()


@pytest.fixture
def states():
    """The (camera, state, reason) of each state message."""
    return []


@pytest.fixture
def create_scheduler(launcher, states):
    def record_states(*messages):
        for message in messages:
            report = message.header["report"]
            states.append((message.camera, report["state"], report["reason"]))

    def create(cameras, **settings):
        connection = ConnectionInfo("", "", None)
        group_scheduler = scheduler.GroupScheduler(launcher, connection, {}, record_states)
        group_scheduler.configure(Settings(cameras=cameras, **settings))
        return group_scheduler

    return create


def test_groups_respect_size_and_separate_files(create_scheduler, launcher):
    cameras = {"a": LIVE_CAMERA, "file": "file.mp4", "b": LIVE_CAMERA, "c": LIVE_CAMERA}
    groups = create_scheduler(cameras, group_size=2, camera_cpus=0.6).groups
    assert [[*group.cameras] for group in groups] == [["a", "b"], ["c"], ["file"]]
    assert [worker.cpus for worker in launcher.workers] == [2, 0.6, 0.6]


def test_unstarted_group_reports_waiting_once(create_scheduler, states):
    group_scheduler = create_scheduler({"a": LIVE_CAMERA}, camera_cpus=1)
    group_scheduler.check_heartbeats(scheduler.LAUNCH_TIMEOUT_S)
    assert states == []
    for _ in range(2):
        group_scheduler.check_heartbeats(1)
    assert states == [("a", "offline", "waiting for a worker with 1 CPU free")]


def test_silent_machine_is_excluded_until_it_responds(create_scheduler, launcher, states):
    group_scheduler = create_scheduler({"a": LIVE_CAMERA})
    (group,) = group_scheduler.groups
    group.report = WorkerReport(launch_id="", session="s", node_id="n1", node_address="host")
    group_scheduler.check_heartbeats(scheduler.HEARTBEAT_TIMEOUT_S + 1)
    assert states == [("a", "offline", "worker host has gone silent")]
    launcher.responded_ids.add("n1")
    group_scheduler.check_heartbeats(1)
    actual = [(worker.excluded_node_ids, worker.is_terminated) for worker in launcher.workers]
    assert actual == [(set(), True), ({"n1"}, True), (set(), False)]


def test_failure_ends_file_and_retries_live_camera(create_scheduler, launcher, states):
    group_scheduler = create_scheduler({"a": LIVE_CAMERA, "file": "file.mp4"})
    for worker in launcher.workers:
        worker.failure = "no model"
    group_scheduler.check_heartbeats(2)
    assert states == [("a", "offline", "no model"), ("file", "ended", "no model")]
    group_scheduler.check_heartbeats(scheduler.RETRY_DELAY_S)
    assert len(launcher.workers) == 2
    group_scheduler.check_heartbeats(1)
    assert [worker.is_terminated for worker in launcher.workers] == [True, True, False]
