"""This file must run last: afterwards Ray still counts two dead workers as alive."""

import time

import pytest

from support.ray_cluster import get_status
from support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_cameras_do_not_move_to_second_dead_worker(cluster, clip, tmp_path):
    cameras = dict.fromkeys("ab", clip)
    with cluster.start_separate_groups(cameras, tmp_path) as run:
        wait_until(
            lambda: all(run.get_headers("fpi", camera) for camera in cameras),
            description="all cameras",
        )
        for worker in cluster.workers:
            cluster.cut_power(worker)
        died_s = time.time()
        wait_until(
            lambda: all(get_status(run, camera)["state"] == "offline" for camera in cameras),
            description="both to go offline",
        )
        cluster.add_worker()
        wait_until(
            lambda: all(
                run.get_headers("fpi", camera)[-1]["wall_s"] > died_s for camera in cameras
            ),
            description="both",
        )
        print(f"both moved in {time.time() - died_s:.1f} s")
        assert time.time() - died_s < 45  # Ray itself takes a minute to declare a machine dead
