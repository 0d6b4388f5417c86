import platform
import sys

import pytest

from flowprofile.nodes import Pipeline, Settings, load_settings
from flowprofile.nodes.config.services import BrokerOptions, parse_broker_url
from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream.errors import MissingExtraError

CLOSED_ADDRESS = "127.0.0.1:1"  # these runs are refused before they connect


@pytest.mark.parametrize(
    ("url", "broker"),
    [
        ("mqtt://hub.local", BrokerOptions("hub.local", 1883, False, "", "")),
        (" MQTTS://me@hub/ ", BrokerOptions("hub", 8883, True, "me", "")),
        ("192.0.2.5:1884", BrokerOptions("192.0.2.5", 1884, False, "", "")),
        ("mqtt://me@example.org@[::1]:7", BrokerOptions("::1", 7, False, "me@example.org", "")),
        ("mqtt://me:hunter2#/@:?@hub", BrokerOptions("hub", 1883, False, "me", "hunter2#/@:?")),
        ("me%40home:hunter2%23@hub", BrokerOptions("hub", 1883, False, "me@home", "hunter2#")),
    ],
)
def test_broker_url_forms_are_parsed(url, broker):
    assert parse_broker_url(url) == broker
    assert "hunter2" not in repr(Settings(mqtt=url)) + repr(broker)


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"mqtt": "http://me:hunter2@hub"}, "mqtt is a URL such as"),
        ({"mqtt": "mqtt:/me:hunter2@hub"}, "mqtt is a URL such as"),
        ({"mqtt": "mqtt://me:hunter2"}, "mqtt is a URL such as"),
        ({"mqtt": "mqtt://hub/topic"}, "mqtt is a URL such as"),
        ({"mqtt": "mqtt://me:hunter2@hub:99999"}, "a port is"),
        ({"mqtt": "hub", "mqtt_password_env": "hunter2"}, "needs a user"),
        ({"mqtt": "me:hunter2@hub", "mqtt_password_file": "f"}, "password once"),
        ({"mqtt": "mqtt://hub", "mqtt_ca_file": "ca.pem"}, "must start with mqtts://"),
        ({"mqtt_prefix": "a/#"}, "mqtt_prefix is"),
        ({"mqtt_prefix": "$SYS"}, "mqtt_prefix is"),
        ({"mqtt_prefix": "/"}, "mqtt_prefix is"),
        ({"mqtt_discovery": "a\nb"}, "mqtt_discovery is"),
        ({"mqtt_name": "a/b"}, "mqtt_name: 'a/b' cannot be a name"),
        ({"mqtt_interval": "often"}, "mqtt_interval is a time"),
    ],
)
def test_invalid_setting_is_named_without_the_password(overrides, error_pattern):
    with pytest.raises(SettingsError, match=error_pattern) as error_info:
        Settings(**overrides)
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"mqtt_password_env": "hunter2"}, "the variable that mqtt_password_env names is not set"),
        ({"mqtt_password_file": "hunter2"}, "mqtt_password_file: No such file or directory"),
        ({"mqtt_ca_file": "missing.pem"}, "mqtt_ca_file: No such file or directory"),
        ({"mqtt_ca_file": __file__}, "mqtt_ca_file holds no certificate in PEM form"),
    ],
)
def test_missing_password_or_certificate_fails_startup(overrides, error_pattern):
    settings = Settings(mqtt=f"mqtts://me@{CLOSED_ADDRESS}", **overrides)
    with pytest.raises(SettingsError, match=f"^{error_pattern}$"), Pipeline(settings):
        pass


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "paho", None)
    with (
        pytest.raises(MissingExtraError, match=r"\[mqtt\]"),
        Pipeline(Settings(mqtt=CLOSED_ADDRESS)),
    ):
        pass


def test_default_name_combines_host_and_file(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "pi.example.org")
    (path := tmp_path / "shed #2.toml").write_text('mqtt_password_file = "secret"')
    settings = load_settings(path, mqtt="me@hub")
    assert settings.mqtt_name == "pi-shed -2"
    assert settings.mqtt_password_file == str(tmp_path / "secret")
    assert load_settings(path, mqtt="me@hub", mqtt_name="barn").mqtt_name == "barn"
