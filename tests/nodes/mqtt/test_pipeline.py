"""Whole pipelines and commands, from video to the broker."""

import json
import signal

import pytest
from msgspec.structs import replace

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.core.errors import SettingsError
from flowprofile.tools.synthetic.camera import SyntheticCamera
from support.command import BackgroundCommand, run_flowprofile, suspend_process
from support.dashboard import LiveClient, fetch
from support.models import write_model, write_visits
from support.mqtt import PASSWORD
from support.pipelines import CollectorNode
from support.waiting import wait_until

pytestmark = pytest.mark.slow

ROOT = "flowprofile/home"
TOP_ZONE = [[0, 0], [1, 0], [1, 0.05], [0, 0.05]]
BOTTOM_ZONE = [[0, 0.1], [1, 0.1], [1, 1], [0, 1]]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    yard, path = SyntheticCamera((108, 192), 25), tmp_path_factory.mktemp("clips") / "yard.mp4"
    path.write_bytes(yard.encode(10, yard.create_walker(2, 4)))
    return path


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_file_is_published_to_its_end(broker, clip, placement):
    cameras = {"yard": {"source": clip, "zones": {"sky": TOP_ZONE, "path": BOTTOM_ZONE}}}
    observer = broker.create_observer()
    settings = Settings(
        cameras=cameras, mqtt=broker.url, mqtt_name="home", nodes={"mqtt": placement}
    )
    with Pipeline(settings):
        pass
    observer.wait_for_value(f"{ROOT}/availability", b"offline")
    events = [json.loads(payload) for payload in observer.get_payloads(f"{ROOT}/yard/event")]
    assert [(event["zone"], event["state"]) for event in events] == [
        ("path", "start"),
        ("path", "end"),
    ]
    retained = broker.get_retained()
    assert retained[f"{ROOT}/yard/image"].startswith(b"\xff\xd8")
    assert retained[f"{ROOT}/yard/zones/path/motion"] == b"OFF"
    assert retained[f"{ROOT}/yard/availability"] == b"offline"


@pytest.mark.parametrize("placement", ["thread", "process"])
@pytest.mark.onnxruntime
def test_labels_reach_events_dashboard_and_broker(broker, tmp_path, placement):
    observer = broker.create_observer()
    settings = Settings(
        cameras={"yard": write_visits(tmp_path / "a.mp4", "red")},
        classifier=write_model(tmp_path / "m.onnx"),
        realtime=True,
        loop=True,
        web=0,
        mqtt=broker.url,
        mqtt_name="home",
        nodes={"mqtt": placement},
    )
    with Pipeline(settings) as pipeline, LiveClient(url := pipeline.web_url) as viewer:
        viewer.wait_for_part("yard", "state", lambda state: state.get("label") == "red")
        observer.wait_for_state("yard", "Label", "red")
        wait_until(
            lambda: any(
                b'"label":"red"' in payload
                for payload in observer.get_payloads(f"{ROOT}/yard/event")
            )
        )
        wait_until(
            lambda: (
                "red"
                in [
                    event["label"] for event in json.loads(fetch(url, "/api/events").data)["events"]
                ]
            )
        )


def test_reload_removes_running_camera(broker, clip):
    live = {"realtime": True, "loop": True, "mqtt": broker.url}
    settings, observer = (
        Settings(cameras={"door": clip, "yard": clip}, **live),
        broker.create_observer(),
    )
    with Pipeline(settings, nodes=[collector := CollectorNode()]) as pipeline:
        observer.wait_for_state("yard", "Connection", "online")
        with pytest.raises(SettingsError, match="mqtt_prefix cannot change"):
            pipeline.reload(replace(settings, mqtt_prefix="other"))
        pipeline.reload(replace(settings, cameras={"door": clip}))
        wait_until(lambda: collector.get_messages("status", "yard")[-1].header["state"] == "ended")
    assert {device for device, _ in broker.create_observer().get_entities()} == {"door"}
    assert not [topic for topic in broker.get_retained() if "/yard/" in topic]


def test_frozen_broker_does_not_block_file(broker, clip):
    suspend_process(broker.process)
    with Pipeline(
        Settings(cameras={"yard": clip}, mqtt=broker.url), nodes=[collector := CollectorNode()]
    ) as run:
        run.wait()
        run.stop()
    assert len(collector.get_messages("flow")) == 250


def test_killed_run_goes_offline_without_affecting_another(broker, clip, tmp_path):
    text = f"mqtt = '{broker.url}'\npublish = 'off'\nrealtime = true\nloop = true\n"
    for name in ("house", "shed"):
        (tmp_path / f"{name}.toml").write_text(f"{text}cameras.door = '{clip}'\n")
    observer = broker.create_observer()

    def get_values(run, subtopic):
        return [
            payload
            for topic, payload in observer.values.items()
            if topic.endswith(f"-{run}/{subtopic}")
        ]

    with (
        BackgroundCommand("run", tmp_path / "house.toml") as house,
        BackgroundCommand("run", tmp_path / "shed.toml") as shed,
    ):
        wait_until(lambda: get_values("shed", "availability") == [b"online"])
        wait_until(lambda: get_values("house", "door/motion") == [b"ON"])
        house.wait_for_exit(signal.SIGKILL)
        wait_until(lambda: get_values("house", "availability") == [b"offline"])
        assert get_values("shed", "availability") == [b"online"]
        assert shed.wait_for_exit(signal.SIGTERM) == 0
    wait_until(lambda: get_values("shed", "availability") == [b"offline"])
    assert observer.get_state("door", "Motion") == "unavailable"
    assert len([topic for topic in observer.values if topic.endswith("/config")]) == 14


def test_refused_login_appears_in_status_and_run_continues(broker, clip):
    url = broker.add_authenticated_listener().replace("@", f":{PASSWORD}!@")
    with BackgroundCommand(
        "run", clip, "--mqtt", url, "--jsonl", "--realtime", "--loop", "--publish", "off"
    ) as run:
        run.wait_until(lambda: any("refuses the login" in line for line in run.stdout_lines))
        frame_count = len(run.get_headers("flow"))
        run.wait_until(lambda: len(run.get_headers("flow")) > frame_count + 10)
        assert run.wait_for_exit(signal.SIGTERM) == 0
    assert "hunter2" not in "".join(run.stdout_lines + run.stderr_lines)


def test_invalid_url_prints_one_line(clip):
    result = run_flowprofile("run", clip, "--mqtt", "ws://me:hunter2@hub")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "mqtt is a URL" in result.stderr
