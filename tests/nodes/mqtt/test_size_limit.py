"""A real broker that limits the size of messages."""

import json

import cv2
import numpy as np
import pytest

from flowprofile.nodes.mqtt import connection
from support.history import create_test_image
from support.mqtt import MqttNodeHarness
from support.waiting import wait_until

pytestmark = pytest.mark.slow

DOOR = "flowprofile/home/door"
OPTIONS = ("max_packet_size", "message_size_limit")


@pytest.fixture(autouse=True)
def shorten_retry_delay(monkeypatch):
    monkeypatch.setattr(connection, "MIN_RETRY_DELAY_S", 0.05)
    monkeypatch.setattr(connection, "MAX_RETRY_DELAY_S", 0.2)


def create_image(seed):
    """About 300 kB as JPEG."""
    noise = np.random.default_rng(seed).normal(0, 25, (720, 1280, 1))
    return (create_test_image(seed, (720, 1280)) + noise).clip(0, 255).astype(np.uint8)


def is_image_of(jpeg, seed):
    if not jpeg:
        return False
    actual = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    return np.abs(actual.astype(int) - create_test_image(seed, actual.shape[:2])).mean() < 25


def get_event_ids(observer):
    return [json.loads(payload)["id"] for payload in observer.get_payloads(f"{DOOR}/event")]


def count_connections(broker):
    return (broker.directory / "mosquitto.log").read_text().count(" as flowprofile")


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("limit_bytes", [200_000, 10_000])
def test_oversized_image_is_downscaled_and_blocks_nothing(broker, option, limit_bytes):
    broker.restart_with_option(f"{option} {limit_bytes}")
    observer = broker.create_observer()
    with MqttNodeHarness(broker.url) as run:
        run.send_status()
        observer.wait_for_state("door", "Motion", "OFF")
        run.send_message("event", arrays={"image": create_image(0)}, id=0)
        run.send_activity(levels={"all": 0.1})
        wait_until(lambda: is_image_of(observer.values.get(f"{DOOR}/image"), 0))
        observer.wait_for_state("door", "Motion", "ON")
        assert option in run.wait_for_warning("images are sent smaller")
        connection_count = count_connections(broker)
        run.send_message("event", arrays={"image": create_image(1)}, id=1)
        wait_until(lambda: is_image_of(observer.values.get(f"{DOOR}/image"), 1))
        wait_until(lambda: get_event_ids(observer) == [0, 1])
        assert count_connections(broker) == connection_count <= 4
        assert limit_bytes / 10 < len(observer.values[f"{DOOR}/image"]) < limit_bytes


@pytest.mark.parametrize("option", OPTIONS)
def test_last_messages_of_a_run_survive_an_oversized_image(broker, monkeypatch, option):
    monkeypatch.setattr("flowprofile.nodes.mqtt.node.FLUSH_TIMEOUT_S", 60)  # for a busy machine
    broker.restart_with_option(f"{option} 20000")
    observer = broker.create_observer()
    with MqttNodeHarness(broker.url) as run:
        run.send_message("event", arrays={"image": create_image(0)}, id=0)
    assert get_event_ids(observer.synchronize()) == [0]
    assert is_image_of(observer.values[f"{DOOR}/image"], 0)


def test_oversized_text_is_discarded_and_blocks_nothing(broker):
    broker.restart_with_option("max_packet_size 2000")
    observer = broker.create_observer()
    with MqttNodeHarness(broker.url) as run:
        run.send_message("event", id=0, label="x" * 3000)
        run.send_message("event", id=1)
        wait_until(lambda: get_event_ids(observer) == [1])
        run.wait_for_warning("larger ones are not sent")
        assert run.node.dropped_messages == {"*": 1}


def test_full_size_returns_after_the_limit_is_raised(broker):
    broker.restart_with_option("max_packet_size 100000")
    with MqttNodeHarness(broker.url) as run:
        run.send_message("event", arrays={"image": create_image(0)}, id=0)
        run.wait_for_warning("images are sent smaller")
        broker.kill()
        run.wait_for_warning("cannot be reached")
        broker.restart_with_option("max_packet_size 1000000")
        observer = broker.create_observer()
        wait_until(lambda: len(observer.values.get(f"{DOOR}/image", b"")) > 200_000)
        wait_until(lambda: run.warnings[-1] is None)
