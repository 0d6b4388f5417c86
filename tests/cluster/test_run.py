"""`flowprofile run --cluster`: results, failover, reloads and secrecy."""

import json
import shutil
import signal
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import cv2
import pytest

from flowprofile.nodes import Filter, History
from support.command import parse_headers, run_flowprofile
from support.ray_cluster import HEAD_IP, get_status, write_config
from support.waiting import wait_until

pytestmark = pytest.mark.slow

ACTOR_TITLE = "ray::CameraGroup"
PROGRAM_DIRECTORY = Path(__file__).with_name("programs")


def get_open_event_ids(run, camera):
    message_counts = Counter(event["id"] for event in run.get_headers("event", camera))
    return {event_id for event_id, count in message_counts.items() if count == 1}


def list_actors(cluster):
    return [actor for worker in cluster.workers for actor in worker.list_processes(ACTOR_TITLE)]


def assert_continuous(run, camera):
    """Times, indices and cycle counts never decrease, and each event ends, across workers."""
    for kind, key in [("flow", "time_s"), ("mkr", "cycles"), ("activity", "cycles")]:
        values = [header[key] for header in run.get_headers(kind, camera)]
        assert values and values == sorted(values), key
    assert all(
        earlier["last"] < later["last"]
        for earlier, later in pairwise(run.get_headers("flow", camera))
    )
    assert not get_open_event_ids(run, camera)


def test_file_messages_images_and_history_equal_local_run(cluster, clip, tmp_path):
    # Three groups on two workers: the last has to wait for a free CPU.
    cameras = dict.fromkeys("abc", clip)
    config = write_config(tmp_path / "run.toml", cameras, group_size=1, camera_cpus=1)

    def make_options(name):
        directory = tmp_path / name
        return [
            "--jsonl",
            "--device",
            "cpu",
            "--out",
            directory / "out",
            "--store",
            directory / "store",
        ]

    def read_results(name, jsonl):
        run_specific_keys = ("segment", "wall_s", "start_wall_s", "end_wall_s", "id", "path")
        messages = {
            (kind, camera): [
                {key: value for key, value in header.items() if key not in run_specific_keys}
                for header in parse_headers(jsonl, kind)
                if header["camera"] == camera
            ]
            for kind in ("flow", "fpi", "mkr", "event", "activity")
            for camera in cameras
        }
        images = [
            cv2.imread(path).tobytes() for path in sorted(tmp_path.glob(f"{name}/out/**/*.png"))
        ]
        with History.open(tmp_path / name / "store") as history:
            events = sorted(
                (event.camera, event.type, event.cycles or 0) for event in history.events(Filter())
            )
        assert all(messages.values()) and images and events
        return messages, images, events

    with cluster.start_command("run", config, *make_options("remote")) as run:
        local = run_flowprofile("run", config, *make_options("local"))
        assert run.wait_for_exit() == 0
    assert read_results("remote", "".join(run.stdout_lines)) == read_results("local", local.stdout)
    last = json.loads(run.stdout_lines[-1])
    assert (last["state"], last["frames"], last["running"]) == ("ended", 400, 0)


def test_cameras_move_from_dead_worker_or_wait_for_new_one(cluster, clip, tmp_path):
    cameras = dict.fromkeys("abc", clip)
    with cluster.start_separate_groups(cameras, tmp_path) as run:
        wait_until(
            lambda: all(get_status(run, camera)["frames"] for camera in cameras),
            description="all cameras",
        )
        worker_addresses = {camera: get_status(run, camera)["worker"] for camera in cameras}
        failing_worker = max(
            cluster.workers, key=lambda host: [*worker_addresses.values()].count(host.address)
        )
        (unaffected,) = (
            camera for camera in cameras if worker_addresses[camera] != failing_worker.address
        )
        lost = sorted(cameras.keys() - {unaffected})

        def is_counting(camera):
            return (
                get_open_event_ids(run, camera)
                and run.get_headers("activity", camera)[-1]["cycles"] > 1
            )

        wait_until(lambda: all(map(is_counting, lost)), description="open events")
        cluster.cut_power(failing_worker)
        died_s = time.time()

        def list_moved_cameras():
            return [
                camera for camera in lost if run.get_headers("fpi", camera)[-1]["wall_s"] > died_s
            ]

        (moved,) = wait_until(list_moved_cameras, description="a camera to move")
        print(f"a camera moved in {time.time() - died_s:.1f} s")
        assert time.time() - died_s < 30
        (waiting,) = set(lost) - {moved}
        waiting_reason = "waiting for a worker with 0.5 CPU free"
        wait_until(
            lambda: get_status(run, waiting)["reason"] == waiting_reason,
            description="the waiting status",
        )
        assert get_status(run, waiting)["state"] == "offline"
        assert not get_open_event_ids(run, waiting)
        assert "offline" in [event.get("reason") for event in run.get_headers("event", waiting)]
        assert get_status(run, moved)["worker"] == worker_addresses[unaffected]

        new_worker = cluster.add_worker()
        wait_until(
            lambda: run.get_headers("mkr", waiting)[-1]["wall_s"] > died_s,
            description="the new worker",
        )
        assert get_status(run, waiting)["worker"] == new_worker.address
        assert run.wait_for_exit(signal.SIGTERM) == 0

    for camera in cameras:
        assert_continuous(run, camera)
        status = get_status(run, camera)
        assert (status["state"], status["reason"]) == ("offline", "shutdown")
    later_statuses = [
        status for status in run.get_headers("status", unaffected)[:-1] if status["wall_s"] > died_s
    ]
    assert {(status["state"], status["worker"]) for status in later_statuses} == {
        ("online", worker_addresses[unaffected])
    }
    # On a busy machine, its own worker may drop some frames.
    flows = run.get_headers("flow", unaffected)
    assert flows[-1]["last"] + 1 - len(flows) <= get_status(run, unaffected)["dropped"]
    wait_until(lambda: not list_actors(cluster), description="the actors to end")


def test_crashed_group_restarts_reload_applies_and_kill_ends_actors(cluster, clip, tmp_path):
    config, live = tmp_path / "run.toml", {"realtime": True, "loop": True, "web": 8080}
    write_config(config, {"kept": clip, "removed": clip}, **live)
    with cluster.start_command("run", config, "--jsonl") as run:
        wait_until(lambda: get_open_event_ids(run, "kept"), description="an event")
        (actor,) = list_actors(cluster)
        actor.kill()
        died_s = time.time()
        run.wait_for_stderr("kept is offline: its process on worker")
        wait_until(
            lambda: run.get_headers("mkr", "kept")[-1]["wall_s"] > died_s, description="the restart"
        )

        write_config(config, {"kept": clip, "added": clip}, **live, method="mean")
        run.process.send_signal(signal.SIGHUP)
        wait_until(lambda: run.get_headers("fpi", "added"), description="the new camera")
        wait_until(
            lambda: run.get_headers("fpi", "kept")[-1]["method"] == "mean",
            description="the new method",
        )
        assert get_status(run, "removed")["reason"] == "removed"
        assert_continuous(run, "removed")
        assert len(list_actors(cluster)) == 2

        viewer = cluster.start_python(PROGRAM_DIRECTORY / "viewer.py", "kept")
        assert json.loads(viewer.communicate()[0]) == {"live": [90, 160], "fpi": [180, 320]}
        run.wait_for_exit(signal.SIGKILL)
    wait_until(lambda: not list_actors(cluster), description="the actors to end")


def test_reload_makes_group_fit_and_bad_reload_affects_no_other_camera(cluster, clip, tmp_path):
    config, live = tmp_path / "run.toml", {"realtime": True, "loop": True}

    def reload_config(other, **settings):
        write_config(config, {"kept": clip, "other": other}, **live, **settings)
        run.process.send_signal(signal.SIGHUP)

    write_config(config, {"kept": clip, "other": clip}, **live, camera_cpus=4)
    with cluster.start_command("run", config, "--jsonl") as run:
        run.wait_for_stderr("kept is offline: waiting for a worker with 8 CPU free")
        reload_config(clip)
        wait_until(lambda: get_status(run, "kept")["frames"] > 25, description="the group to fit")

        reload_config(clip, window="9000s", stride=1)  # too much memory, at this size and rate
        run.wait_for_stderr("Keeping the old settings")
        reload_config(shutil.copy(clip, cluster.private_directory))
        assert "cannot see" in run.wait_for_stderr("other is offline: worker")
        frames = get_status(run, "kept")["frames"]
        wait_until(
            lambda: get_status(run, "kept")["frames"] > frames + 25, description="more frames"
        )
        assert run.wait_for_exit(signal.SIGTERM) == 0
    assert sum("kept is offline" in line for line in run.stderr_lines) == 1


def test_file_is_not_counted_twice_after_worker_loss(cluster, clip):
    # Nobody subscribes, so the file stops part of the way through.
    with cluster.start_command("run", clip, "--jsonl", "--publish", "tcp://127.0.0.1:5555") as run:
        wait_until(lambda: run.get_headers("flow"), description="the first frames")
        list_actors(cluster)[0].kill()
        with cluster.start_command("watch", joins_cluster=False) as watch:
            assert (run.wait_for_exit(), watch.wait_for_exit()) == (1, 0)
    assert "its process on worker" in run.stderr_lines[-1]
    assert 0 < len(run.get_headers("flow")) < 400


def test_error_names_path_that_workers_cannot_read(cluster, clip):
    unshared_path = shutil.copy(clip, cluster.private_directory)
    with cluster.start_command("run", clip, unshared_path, "--jsonl") as run:
        assert run.wait_for_exit() == 1
    assert len(run.get_headers("flow")) == 400  # the rest of its group
    assert run.stderr_lines[-1].endswith(
        f"cannot see {unshared_path}: mount it there on every worker\n"
    )


def test_passwords_and_results_are_absent_from_network_and_ray_logs(cluster, clip, tmp_path):
    password, capture = "sesame-9f27c1", tmp_path / "capture"
    (tmp_path / "password").write_text(password)
    cameras = {
        "inline": f"http://viewer:{password}@{HEAD_IP}:8000/demo.mp4",
        "from_file": f"http://viewer@{HEAD_IP}:8000/demo.mp4",
        "refused": f"http://viewer:{password}@{HEAD_IP}:8001/demo.mp4",
    }
    config = write_config(tmp_path / "run.toml", cameras, password_file="password")
    camera_server = cluster.start_python(
        PROGRAM_DIRECTORY / "camera_server.py", HEAD_IP, clip, f"viewer:{password}", capture
    )
    with camera_server:
        try:
            assert camera_server.stdout.readline() == "ready\n"
            with cluster.start_command("run", config, "--jsonl") as run:
                assert run.wait_for_exit() == 1
        finally:
            camera_server.terminate()
    assert [get_status(run, camera)["frames"] for camera in cameras] == [400, 400, 0]

    traffic = capture.read_bytes()
    assert b"GET /demo.mp4" in traffic and b"CameraGroup" in traffic
    assert password.encode() not in traffic and b'"kind":"fpi"' not in traffic
    assert len(traffic) < 800 * 320 * 180 * 3 / 4  # the summaries take an eighth of the frames
    logs = b"".join(path.read_bytes() for path in cluster.directory.rglob("*") if path.is_file())
    assert b"CameraGroup" in logs and password.encode() not in logs
    assert password not in "".join(run.stdout_lines + run.stderr_lines)


def test_wrong_token_or_port_prints_one_line(cluster, clip):
    environment = cluster.environment | {"RAY_AUTH_TOKEN": "another"}
    for port, cause in [(6379, "needs its token"), (1, "no Ray head answers")]:
        arguments = ["run", clip, "--cluster", f"{HEAD_IP}:{port}"]
        result = run_flowprofile(*arguments, wrapper=cluster.wrapper, env=environment)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert cause in result.stderr.splitlines()[-1]
