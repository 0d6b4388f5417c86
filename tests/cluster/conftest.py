"""One Ray cluster for all these tests. Each test starts with two workers, and may kill any."""

from contextlib import closing

import pytest

from flowprofile.tools.synthetic.demo_scene import DemoScene
from support import waiting
from support.command import run_flowprofile
from support.ray_cluster import Cluster

WORKER_COUNT = 2


@pytest.fixture(autouse=True)
def _poll_slowly(monkeypatch):
    """These conditions scan the process table, which would take a core from the cluster."""
    monkeypatch.setattr(waiting, "POLL_INTERVAL_S", 0.1)


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    cluster = Cluster(private_directory=tmp_path_factory.mktemp("private"))
    with closing(cluster):
        for _ in range(WORKER_COUNT):  # they start while the `clip` fixture compiles the kernels
            cluster.add_worker()
        yield cluster


@pytest.fixture
def cluster(_cluster, clip):
    while len(_cluster.workers) < WORKER_COUNT:
        _cluster.add_worker()
    for worker in _cluster.workers:
        worker.wait_for_ray()
    return _cluster


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """16 s with a rhythm and some activity. Running it once compiles the kernels for all hosts."""
    path = tmp_path_factory.mktemp("clip") / "demo.mp4"
    path.write_bytes(DemoScene(320).encode(frame_count=400))
    assert run_flowprofile("run", path, "--device", "cpu").returncode == 0
    return path
