"""The connection to a broker that restarts, freezes, refuses the login or has a second run."""

import signal
import socket
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from flowprofile.nodes.mqtt import connection, session
from support.command import suspend_process
from support.mqtt import PASSWORD, MqttNodeHarness
from support.waiting import TIMEOUT_S, wait_until

pytestmark = pytest.mark.slow

ROOT = "flowprofile/home"
MOTION_LEVELS = {"all": 0.1}


@pytest.fixture(autouse=True)
def shorten_retry_delay(monkeypatch):
    monkeypatch.setattr(connection, "MIN_RETRY_DELAY_S", 0.05)
    monkeypatch.setattr(connection, "MAX_RETRY_DELAY_S", 0.2)


def send_motion(run):
    run.send_status()
    run.send_activity(levels=MOTION_LEVELS)


def test_late_or_restarted_broker_receives_full_state(broker):
    broker.kill()
    with MqttNodeHarness(broker.url) as run:
        send_motion(run)
        assert run.wait_for_warning("cannot be reached") == (
            f"the MQTT broker at 127.0.0.1:{broker.port} cannot be reached: Connection refused"
        )
        broker.start()
        broker.create_observer().wait_for_state("door", "Motion", "ON")
        wait_until(lambda: run.warnings[-1] is None)
        before = broker.get_retained()
        broker.kill()
        wait_until(lambda: run.warnings[-1])
        run.send_activity()
        broker.start()
        observer = broker.create_observer()
        observer.wait_for_state("door", "Motion", "OFF")
        assert broker.get_retained() == before | {f"{ROOT}/door/motion": b"OFF"}
        assert observer.get_payloads(f"{ROOT}/door/motion") == [b"OFF"]


def test_birth_message_triggers_full_republish(broker):
    with MqttNodeHarness(broker.url) as run:
        send_motion(run)
        observer = broker.create_observer()
        observer.wait_for_state("door", "Motion", "ON")
        retained = broker.get_retained()
        observer.log.clear()
        observer.publish("homeassistant/status", b"online")
        wait_until(lambda: retained.items() <= observer.values.items())


def test_republishes_online_after_stale_last_will(broker):
    with MqttNodeHarness(broker.url):
        observer = broker.create_observer()
        observer.wait_for_value(f"{ROOT}/availability", b"online")
        observer.publish(f"{ROOT}/availability", b"offline", retain=True)
        expected = [b"online", b"offline", b"online"]
        wait_until(lambda: observer.get_payloads(f"{ROOT}/availability") == expected)


def test_stale_motion_is_cleared_before_online(broker):
    observer = broker.create_observer()
    observer.publish(f"{ROOT}/availability", b"online", retain=True)
    observer.publish(f"{ROOT}/door/motion", b"ON", retain=True)
    observer.synchronize().log.clear()
    with MqttNodeHarness(broker.url):
        observer.wait_for_value(f"{ROOT}/availability", b"online")
    off, online = (f"{ROOT}/door/motion", b"OFF"), (f"{ROOT}/availability", b"online")
    assert observer.log.index(off) < observer.log.index(online)


def test_second_run_with_same_name_waits_and_warns(broker, monkeypatch):
    observer = broker.create_observer()
    with MqttNodeHarness(broker.url) as first:
        send_motion(first)
        observer.wait_for_state("door", "Motion", "ON")
        monkeypatch.setattr(
            session, "NAME_CONFLICT_TIMEOUT_S", 8.0
        )  # time for the first on a busy machine
        second = MqttNodeHarness(broker.url, cameras=["yard"]).__enter__()
        second.wait_for_warning(f"has another run at {ROOT}: give this one an mqtt_name")
        assert observer.synchronize().get_payloads(f"{ROOT}/availability") == [b"online"]
        assert observer.get_state("door", "Motion") == "ON"
        assert observer.get_state("yard", "Motion") is None
        assert not first.warnings
        monkeypatch.setattr(session, "NAME_CONFLICT_TIMEOUT_S", 0.1)
    second.send_status("online", "yard")
    observer.wait_for_state("yard", "Motion", "OFF")
    second.node.close()


def test_older_run_wins_simultaneous_name_conflict(broker):
    broker.kill()
    with (
        MqttNodeHarness(broker.url) as first,
        MqttNodeHarness(broker.url, cameras=["yard"]) as second,
    ):
        send_motion(first)
        broker.start()
        second.wait_for_warning("another run")
        observer = broker.create_observer()
        observer.wait_for_state("door", "Motion", "ON")
        observer.wait_for_state("yard", "Motion", None)


def test_frozen_broker_is_detected_with_bounded_memory(broker, monkeypatch):
    monkeypatch.setattr(connection, "KEEPALIVE_S", 1)
    noise = np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8)
    with MqttNodeHarness(broker.url) as run:
        send_motion(run)
        observer = broker.create_observer()
        observer.wait_for_state("door", "Motion", "ON")
        suspend_process(broker.process)
        tracemalloc.start()
        try:
            for index in range(500):  # 20 MB of JPEG
                run.send_message("event", arrays={"image": np.roll(noise, index)}, id=index)
                run.send_activity(levels=MOTION_LEVELS if index % 2 else None)
            assert tracemalloc.get_traced_memory()[1] < 4e6
        finally:
            tracemalloc.stop()
        run.wait_for_warning("has gone away")
        broker.process.send_signal(signal.SIGCONT)
        wait_until(lambda: b'"id":499' in observer.values.get(f"{ROOT}/door/last_event", b""))
        observer.wait_for_state("door", "Motion", "ON")


def test_refused_login_warns_until_password_file_is_fixed(broker, tmp_path, caplog):
    url, file = broker.add_authenticated_listener(), tmp_path / "password"
    file.write_text("hunter2\n")
    with MqttNodeHarness(url, mqtt_password_file=file) as run:
        run.wait_for_warning("refuses the login (not authorized)")
        file.write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
        broker.create_observer().wait_for_value(f"{ROOT}/availability", b"online")
        wait_until(lambda: run.warnings[-1] is None)
    assert "refuses the login" in caplog.text
    assert "hunter2" not in caplog.text + str(run.warnings)


@pytest.mark.parametrize(("allowed", "denied"), [("homeassistant", ROOT), (ROOT, "homeassistant")])
def test_missing_permission_warning_names_the_prefix(broker, monkeypatch, allowed, denied):
    monkeypatch.setattr(session, "ECHO_TIMEOUT_S", 0.1)
    url = broker.add_authenticated_listener(topics=[f"{allowed}/#"]).replace("@", f":{PASSWORD}@")
    with MqttNodeHarness(url) as run:
        run.wait_for_warning(f"does not let this user write and read {denied}/#")


def test_tls_requires_trusted_certificate_with_matching_host(broker, tmp_path, monkeypatch):
    monkeypatch.setenv("BROKER_PASSWORD", PASSWORD)
    url, login = (
        broker.add_authenticated_listener(tls=True),
        {"mqtt_password_env": "BROKER_PASSWORD"},
    )
    trusted_login = {**login, "mqtt_ca_file": tmp_path / "ca.pem"}
    for address, options, error_pattern in [
        (url, login, "is not trusted (unable to get local issuer"),
        (url.replace("127.0.0.1", "localhost"), trusted_login, "is not trusted (Hostname mismatch"),
        (url.replace("mqtts", "mqtt"), login, "if it wants TLS, use mqtts://"),
        (broker.url.replace("mqtt", "mqtts"), {}, "if it has no TLS, use mqtt://"),
    ]:
        with MqttNodeHarness(address, **options) as run:
            run.wait_for_warning(error_pattern)
    assert broker.get_retained() == {}
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    for _ in range(2):  # the second run has to read that image back
        with MqttNodeHarness(url, **trusted_login) as run:
            run.send_message("event", arrays={"image": noise})
            observer = broker.create_observer()
            observer.wait_for_value(f"{ROOT}/availability", b"online")
            assert 1e5 < len(observer.values[f"{ROOT}/door/image"]) < 1e6
        observer.wait_for_value(f"{ROOT}/availability", b"offline")


def test_non_mqtt_server_gives_warning_and_leaks_no_thread_or_descriptor():
    def count_descriptors():
        return len(list(Path("/dev/fd").iterdir()))

    threads, descriptor_counts = set(threading.enumerate()), []
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_S)
        with MqttNodeHarness(f"mqtt://127.0.0.1:{server.getsockname()[1]}") as run:
            for _ in range(8):
                with server.accept()[0] as peer:
                    peer.recv(1024)
                    descriptor_counts.append(count_descriptors())
                    peer.sendall(b"\x30\x01\x00")  # a PUBLISH too short for its topic length
                    peer.recv(1024)
            run.wait_for_warning("the MQTT broker at 127.0.0.1")
    assert descriptor_counts[-1] <= descriptor_counts[0] + 3
    wait_until(lambda: set(threading.enumerate()) <= threads)
