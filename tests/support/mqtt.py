"""A real mosquitto on loopback, and a client that interprets its topics as Home Assistant does."""

import getpass
import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace
from paho.mqtt.client import CallbackAPIVersion, Client

from flowprofile.nodes import Settings
from flowprofile.nodes.mqtt.node import MqttNode
from flowprofile.tools.synthetic.rtsp import find_free_port

from .pipelines import make_message
from .waiting import wait_until

BROKER_DIRECTORY = Path(__file__).resolve().parents[2] / "build/broker"
USER, PASSWORD = "cameras", "hunter2 #@:/ä"


def find_program(name):
    directories = [
        BROKER_DIRECTORY / "sbin",
        BROKER_DIRECTORY / "bin",
        os.environ["PATH"],
        "/usr/sbin",
    ]
    path = shutil.which(name, path=os.pathsep.join(map(str, directories)))
    assert path, f"{name} is missing: run `make servers`"
    return path


class MosquittoBroker:
    """`port` allows anonymous clients. An `authenticated_port` for `USER` can be added."""

    def __init__(self, directory):
        self.directory, self.port, self.process = directory, find_free_port(), None
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._lines = [
            f"user {getpass.getuser()}",
            "per_listener_settings true",
            f"listener {self.port} 127.0.0.1",
            "allow_anonymous true",
        ]
        self._observers = []

    def add_authenticated_listener(self, *, tls=False, topics=("#",)):
        """Restart with a second port, and return its URL. With `tls`, the CA is "ca.pem"."""
        self.kill()
        self.authenticated_port = wait_until(
            lambda: (port := find_free_port()) != self.port and port
        )
        self._run("mosquitto_passwd", "-c", "-b", "users", USER, PASSWORD)
        rules = [f"user {USER}", *(f"topic readwrite {topic}" for topic in topics)]
        (self.directory / "rules").write_text("\n".join(rules) + "\n")
        self._lines += [f"listener {self.authenticated_port} 127.0.0.1", "password_file users"]
        self._lines += ["acl_file rules"]
        if tls:
            # A self-signed CA without a key usage extension, as is common.
            openssl_request = (
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-nodes",
                "-days",
                "2",
            )
            self._run(*openssl_request, "-subj", "/CN=home", "-keyout", "ca.key", "-out", "ca.pem")
            self._run(
                *(
                    *openssl_request,
                    "-subj",
                    "/CN=broker",
                    "-addext",
                    "subjectAltName=IP:127.0.0.1",
                ),
                *("-CA", "ca.pem", "-CAkey", "ca.key", "-keyout", "key.pem", "-out", "cert.pem"),
            )
            self._lines += ["certfile cert.pem", "keyfile key.pem"]
        self.start()
        return f"{'mqtts' if tls else 'mqtt'}://{USER}@127.0.0.1:{self.authenticated_port}"

    def restart_with_option(self, line):
        self.kill()
        self._lines.append(line)
        self.start()

    def start(self):
        (self.directory / "mosquitto.conf").write_text("\n".join(self._lines) + "\n")
        with (self.directory / "mosquitto.log").open("ab") as log:
            command = [find_program("mosquitto"), "-c", "mosquitto.conf"]
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        wait_until(self._is_listening)

    def kill(self):
        """Kill the process, which loses all retained messages."""
        self.process.kill()
        self.process.wait()
        while self._observers:
            self._observers.pop().close()

    def create_observer(self):
        self._observers.append(BrokerObserver(self.port))
        return self._observers[-1]

    def get_retained(self):
        """Return the values that a new subscriber receives."""
        return self.create_observer().synchronize().values

    def _is_listening(self):
        assert self.process.poll() is None, (self.directory / "mosquitto.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def _run(self, name, *arguments):
        command = [find_program(name), *arguments]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)


class BrokerObserver:
    """`log` has every (topic, payload), and `values` the newest of each topic not cleared."""

    def __init__(self, port):
        self.log = []
        self._client = Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        self._client.on_message = lambda _, __, message: self.log.append(
            (message.topic, message.payload)
        )
        self._client.connect("127.0.0.1", port)
        self._client.subscribe("#")
        self._client.loop_start()
        self.synchronize()

    def synchronize(self):
        """Return once every message that the broker has queued for this client has arrived."""
        self.publish("$settle", b"")
        return self

    def publish(self, topic, payload, *, retain=False):
        self._client.publish(topic, payload, qos=1, retain=retain).wait_for_publish(60)

    @property
    def values(self):
        return {topic: payload for topic, payload in dict(self.log[:]).items() if payload}

    def get_payloads(self, topic):
        return [payload for logged_topic, payload in self.log[:] if logged_topic == topic]

    def wait_for_value(self, topic, payload):
        wait_until(lambda: self.values.get(topic) == payload)

    def get_entities(self):
        """Each discovered entity's configuration, by its device's name and its own."""
        configs = [
            json.loads(payload)
            for topic, payload in self.values.items()
            if topic.endswith("/config")
        ]
        return {(config["device"]["name"], config["name"]): config for config in configs}

    def get_state(self, device, name):
        """An entity's state as text, or None if there is no such entity."""
        values, config = self.values, self.get_entities().get((device, name))
        if config is None:
            return None
        if any(values.get(entry["topic"]) != b"online" for entry in config["availability"]):
            return "unavailable"
        return values.get(config["state_topic"], b"unknown").decode()

    def wait_for_state(self, device, name, state):
        wait_until(lambda: self.get_state(device, name) == state)

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


class MqttNodeHarness:
    """An `MqttNode` with no pipeline. `warnings` lists each change of its warning."""

    def __init__(self, url, *, cameras=("door",), **settings):
        tables = cameras if isinstance(cameras, dict) else dict.fromkeys(cameras, "clip.mp4")
        self.settings = Settings(mqtt=url, cameras=tables, **{"mqtt_name": "home"} | settings)
        self.warnings = []
        self.node = MqttNode()
        self.node.attach_context(SimpleNamespace(send=self._collect_warnings))

    def _collect_warnings(self, messages):
        self.warnings += [message.header["text"] for message in messages]

    def __enter__(self):
        self.node.configure(self.settings)
        self.node.open()
        return self

    def __exit__(self, *_):
        self.node.close()

    def reload(self, **changes):
        self.node.configure(replace(self.settings, **changes))

    def send_message(self, kind, camera="door", arrays=None, **fields):
        self.node.process([make_message(kind, camera, arrays=arrays, **fields)])

    def send_status(self, state="online", camera="door"):
        self.send_message("status", camera, state=state)

    def send_activity(self, camera="door", *, levels=None, **fields):
        zones = {
            name: {"level": level, "active": level > 0}
            for name, level in (levels or {"all": 0}).items()
        }
        defaults = {"rhythm": False, "stalled": False, "period_s": None, "cycles": 0.0}
        self.send_message("activity", camera, zones=zones, **defaults | fields)

    def wait_for_warning(self, text):
        return wait_until(
            lambda: next((warning for warning in self.warnings if text in (warning or "")), None)
        )
