"""Home Assistant discovery, and the entity states that result."""

import json
import re
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.nodes.mqtt import node
from flowprofile.nodes.mqtt.topics import create_identifier
from support.models import write_model
from support.mqtt import MqttNodeHarness
from support.waiting import wait_until

pytestmark = pytest.mark.slow

ROOT = "flowprofile/home"
AREA = [[0, 0], [1, 0], [1, 1]]
YARD = {"source": "clip.mp4", "zones": {"gate": AREA, "path": AREA}, "stall_after": 30}
CONFIG_TOPIC = r"homeassistant/(binary_sensor|sensor|image)/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=1000.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(node, "time", clock)
    return clock


def wait_for_online(broker):
    observer = broker.create_observer()
    observer.wait_for_value(f"{ROOT}/availability", b"online")
    return observer


@pytest.mark.onnxruntime
def test_entities_match_each_cameras_settings(broker, tmp_path):
    cameras = {"door": "clip.mp4", "yard": YARD, "hall": {"source": "clip.mp4", "events": False}}
    write_model(model := tmp_path / "model.onnx")
    with MqttNodeHarness(broker.url, cameras=cameras, classifier=model):
        entities = wait_for_online(broker).get_entities()
    common_names = {"Connection", "Label"}
    default_names = common_names | {
        "Motion",
        "Activity",
        "Last event",
        "Rhythm",
        "Period",
        "Cycles",
    }
    zones = {f"{kind} in {zone}" for kind in ("Motion", "Activity") for zone in ("gate", "path")}
    names = {camera: {name for device, name in entities if device == camera} for camera in cameras}
    assert names == {
        "door": default_names,
        "yard": default_names | zones | {"Stalled"},
        "hall": common_names,
    }
    assert entities["yard", "Motion in gate"]["state_topic"] == f"{ROOT}/yard/zones/gate/motion"
    assert {config["availability_mode"] for config in entities.values()} == {"all"}


@pytest.mark.onnxruntime
def test_states_follow_messages_and_reset_when_camera_goes_offline(broker, tmp_path):
    write_model(model := tmp_path / "model.onnx")
    with MqttNodeHarness(broker.url, cameras={"yard": YARD}, classifier=model) as run:
        observer = wait_for_online(broker)
        assert observer.get_state("yard", "Motion") == "unavailable"
        run.send_status("online", "yard")
        machine = {"rhythm": True, "stalled": True, "period_s": 1.23456, "cycles": 1234567.8}
        run.send_activity("yard", levels={"gate": 0.1234, "path": 0}, **machine)
        run.send_message("label", "yard", label="{{ 1 }} ä" + "x" * 300)
        expected_states = {
            **dict.fromkeys(("Motion", "Motion in gate", "Rhythm", "Stalled"), "ON"),
            "Motion in path": "OFF",
            "Activity": "12.3",
            "Activity in path": "0",
            "Period": "1.23",
            "Cycles": "1234567",
            "Label": "{{ 1 }} ä" + "x" * 246,
        }
        for name, state in expected_states.items():
            observer.wait_for_state("yard", name, state)
        run.send_status("offline", "yard")
        observer.wait_for_state("yard", "Connection", "offline")
        assert {observer.get_state("yard", name) for name in expected_states} == {"unavailable"}
        run.send_status("online", "yard")
        observer.wait_for_state("yard", "Connection", "online")
        actual_states = [observer.get_state("yard", name) for name in expected_states]
        assert actual_states == [*["OFF"] * 5, "0", "0", "None", "1234567", "None"]


def test_sensors_are_rate_limited_to_peak_but_motion_is_immediate(broker, clock):
    with MqttNodeHarness(broker.url) as run:
        observer = wait_for_online(broker)
        for second, level in enumerate([0.01, 0.02, 0.5, 0.03, *[0] * 18]):
            clock.now_s += 1
            run.send_activity(levels={"all": level}, cycles=second)
            observer.wait_for_value(f"{ROOT}/door/motion", b"ON" if level else b"OFF")
            observer.wait_for_value(f"{ROOT}/door/cycles", b"%d" % (second // 10 * 10))
    observer.wait_for_value(f"{ROOT}/availability", b"offline")
    assert observer.get_payloads(f"{ROOT}/door/activity") == [b"0", b"1.0", b"50.0", b"0"]
    assert observer.get_payloads(f"{ROOT}/door/cycles") == [b"None", b"0", b"10", b"20", b"21"]


@pytest.mark.onnxruntime
def test_pending_label_is_flushed_by_next_status(broker, clock, tmp_path):
    write_model(model := tmp_path / "model.onnx")
    with MqttNodeHarness(broker.url, classifier=model) as run:
        observer = wait_for_online(broker)
        for label in ("red", "blue", None):
            run.send_message("label", label=label)
        observer.wait_for_value(f"{ROOT}/door/label", b"red")
        clock.now_s += 1
        run.send_status()
        observer.wait_for_value(f"{ROOT}/door/label", b"None")
        assert b"blue" not in observer.get_payloads(f"{ROOT}/door/label")


def test_last_image_keeps_its_colors_and_outlives_the_run(broker):
    red = np.full((36, 64, 3), (250, 0, 0), np.uint8)
    with MqttNodeHarness(broker.url) as run:
        observer = wait_for_online(broker)
        run.send_message("event", state="start", id="a")
        run.send_message("event", arrays={"image": red}, state="end", id="a")
    wait_until(lambda: len(observer.get_payloads(f"{ROOT}/door/event")) == 2)
    assert [
        json.loads(payload)["state"] for payload in observer.get_payloads(f"{ROOT}/door/event")
    ] == [
        "start",
        "end",
    ]
    with MqttNodeHarness(broker.url):
        later_observer = wait_for_online(broker)
    config = later_observer.get_entities()["door", "Last event"]
    image = cv2.imdecode(np.frombuffer(later_observer.values[config["image_topic"]], np.uint8), 1)
    np.testing.assert_allclose(image[..., ::-1], red, atol=3)
    assert json.loads(later_observer.values[config["json_attributes_topic"]])["id"] == "a"
    assert f"{ROOT}/door/event" not in later_observer.values


def test_special_characters_give_distinct_ids_and_valid_topics(broker):
    names = ["a b", "a_b", "a-b", "门", "窗", "$SYS", "availability", "zones", "{{ x }}~", "é" * 50]
    table = {"source": "clip.mp4", "zones": dict.fromkeys(names, AREA)}
    with MqttNodeHarness(broker.url, cameras=dict.fromkeys(names, table)) as run:
        observer = wait_for_online(broker)
        run.send_status("online", "a b")
        run.send_activity("a b", levels={"门": 0.5, "窗": 0})
        observer.wait_for_state("a b", "Motion in 门", "ON")
        assert observer.get_state("a b", "Motion in 窗") == "OFF"
        assert observer.get_state("a_b", "Motion in 门") == "unavailable"
    configs = observer.get_entities().values()
    assert len({config["unique_id"] for config in configs}) == len(names) * (7 + 2 * len(names))
    assert len({config["device"]["identifiers"][0] for config in configs}) == len(names)
    assert all(
        re.fullmatch(CONFIG_TOPIC, topic)
        for topic in observer.values
        if topic.startswith("homeass")
    )


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text(), min_size=2))
def test_any_text_gives_valid_and_distinct_id(texts):
    ids = {create_identifier(text) for text in texts}
    assert len(ids) == len(texts)
    assert all(re.fullmatch(r"[a-zA-Z0-9_]{1,64}", identifier) for identifier in ids)


def test_identifier_is_stable_across_releases():
    assert (
        create_identifier("flowprofile/home/door/motion")
        == "flowprofile_home_door_motion_d23fd0a72393"
    )


def test_reload_removes_zones_and_cameras_permanently(broker):
    with MqttNodeHarness(broker.url, cameras={"door": "clip.mp4", "yard": YARD}) as run:
        observer = wait_for_online(broker)
        run.send_message("event", arrays={"image": np.zeros((8, 8, 3), np.uint8)})
        run.send_activity("yard", levels={"gate": 0.1, "path": 0.1})
        run.reload(cameras={"yard": {"source": "clip.mp4", "zones": {"gate": AREA}}})
        run.send_activity(
            "yard", levels={"gate": 0.1, "path": 0.1}, stalled=True
        )  # still in flight
        run.send_status("ended", "door")
        run.send_status("online", "yard")
        observer.wait_for_state("yard", "Motion in gate", "ON")
        assert len(observer.get_entities()) == 9
        assert not [
            topic for topic in broker.get_retained() if re.search("door|path|stalled", topic)
        ]


def test_startup_clears_only_its_own_stale_topics(broker):
    with MqttNodeHarness(broker.url, cameras={"door": "clip.mp4", "yard": YARD}):
        observer = wait_for_online(broker)
    with MqttNodeHarness(broker.url, mqtt_name="shed", cameras=["yard"]):
        observer.wait_for_value("flowprofile/shed/availability", b"online")
    observer.publish(f"{ROOT}/yard/note", b"mine", retain=True)
    shed_topics = {
        topic: payload for topic, payload in broker.get_retained().items() if "shed" in topic
    }
    with MqttNodeHarness(broker.url):
        remaining = wait_for_online(broker).values
    assert [topic for topic in remaining if "yard" in topic and topic not in shed_topics] == [
        f"{ROOT}/yard/note"
    ]
    assert shed_topics.items() < remaining.items()


def test_pushed_camera_appears_on_first_message_and_survives_restart(broker):
    with MqttNodeHarness(broker.url, cameras=[]) as run:
        run.send_status("online", "press")
        broker.create_observer().wait_for_state("press", "Motion", "OFF")
    with MqttNodeHarness(broker.url, cameras=[]):
        assert wait_for_online(broker).get_state("press", "Motion") == "unavailable"


def test_prefixes_are_configurable_and_discovery_is_optional(broker):
    with MqttNodeHarness(broker.url, mqtt_prefix="site/video/", mqtt_discovery="off"):
        broker.create_observer().wait_for_value("site/video/home/availability", b"online")
    assert all(topic.startswith("site/video/home/") for topic in broker.get_retained())
    with MqttNodeHarness(broker.url, mqtt_discovery="ha"):
        assert {topic.split("/")[0] for topic in wait_for_online(broker).values} == {
            "site",
            "ha",
            "flowprofile",
        }
