"""A classifier on the workers, with the history and MQTT on the coordinator."""

import json
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from flowprofile.nodes import Filter, History
from support.command import parse_headers, run_flowprofile
from support.models import write_model, write_visits
from support.mqtt import find_program
from support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def visits(tmp_path):
    return write_visits(tmp_path / "door.mp4", "red", "blue")


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.onnx")


@contextmanager
def run_broker(cluster, directory):
    """Mosquitto on the head. Gives a function that returns a topic's payloads so far."""
    config, log = directory / "mosquitto.conf", directory / "received.log"
    config.write_text("user root\nlistener 1883 127.0.0.1\nallow_anonymous true\n")

    def start_program(name, *arguments, **options):
        process = subprocess.Popen([*cluster.wrapper, find_program(name), *arguments], **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def get_payloads(leaf):
        lines = (line.split() for line in log.read_text().splitlines(keepends=True))
        return [
            bytes.fromhex(fields[1])
            for fields in lines
            if fields[2:] and fields[0].endswith(f"/door/{leaf}")
        ]

    with ExitStack() as stack, log.open("w") as file:
        server = start_program("mosquitto", "-c", config, stderr=subprocess.PIPE, text=True)
        assert any("running" in line for line in server.stderr)
        start_program("mosquitto_sub", "-h", "127.0.0.1", "-t", "#", "-F", "%t %x .", stdout=file)
        yield get_payloads


def test_file_labels_equal_local_run(cluster, visits, model):
    def parse_labels(jsonl):
        return [
            [
                (header["last"], header.get("label"), header.get("score"))
                for header in parse_headers(jsonl, kind)
            ]
            for kind in ("label", "event")
        ]

    arguments = ["run", visits, "--classifier", model, "--jsonl", "--device", "cpu"]
    with cluster.start_command(*arguments) as run:
        local = run_flowprofile(*arguments)
        assert run.wait_for_exit() == 0
    assert parse_labels("".join(run.stdout_lines)) == parse_labels(local.stdout)
    ends = [header for header in run.get_headers("event") if header["state"] == "end"]
    assert [header["label"] for header in ends] == ["red", "blue"]


def test_mqtt_and_history_follow_restarted_camera(cluster, visits, model, tmp_path):
    options = ["--classifier", model, "--store", tmp_path / "store", "--mqtt", "mqtt://127.0.0.1"]
    with (
        run_broker(cluster, tmp_path) as get_payloads,
        cluster.start_command("run", visits, "--realtime", "--loop", *options) as run,
    ):
        wait_until(
            lambda: b"red" in get_payloads("label") and get_payloads("image"),
            description="a labelled event",
        )
        assert get_payloads("image")[0].startswith(b"\xff\xd8") and b"ON" in get_payloads("motion")
        (actor,) = (
            actor for host in cluster.workers for actor in host.list_processes("ray::CameraGroup")
        )
        actor.kill()
        expected_availability = [b"online", b"offline", b"online"]
        wait_until(
            lambda: get_payloads("availability")[-3:] == expected_availability,
            description="the camera to come back",
        )
        wait_until(lambda: get_payloads("motion")[-1] == b"ON", description="another event")
        assert run.wait_for_exit(signal.SIGTERM) == 0
        expected_payloads = {"motion": b"OFF", "label": b"None", "availability": b"offline"}
        wait_until(
            lambda: (
                {leaf: get_payloads(leaf)[-1] for leaf in expected_payloads} == expected_payloads
            ),
            description="the last messages",
        )
        ends = [
            header for header in map(json.loads, get_payloads("event")) if header["state"] == "end"
        ]

    with History.open(tmp_path / "store") as history:
        stored = {(event.id, event.reason, event.label) for event in history.events(Filter())}
    assert stored == {(header["id"], header["reason"], header["label"]) for header in ends}
    assert len(ends) > 1 and ends[0]["label"] in ("red", "blue")
