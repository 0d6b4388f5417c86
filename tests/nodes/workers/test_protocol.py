"""The assignment that a worker receives."""

import msgspec

from flowprofile.nodes import Settings
from flowprofile.nodes.transport.wire import encode_json
from flowprofile.nodes.workers.protocol import CoordinatorCommand, create_assignment


def test_assignment_has_camera_settings_password_and_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text("p#ss/wörd\n")
    zones = {"gate": [[0, 0], [1, 0], [1, 1]]}
    cameras = {"yard": {"source": "rtsp://me@camera/live", "zones": zones}, "old": "old.mp4"}
    settings = Settings(cameras=cameras, password_file="secret", window="2s", mqtt="mqtt://broker")
    expected_source = settings.get_camera("yard").create_source()
    command = CoordinatorCommand(assignment=create_assignment(settings, settings.sources, {}))
    assignment = msgspec.json.decode(encode_json(command), type=CoordinatorCommand).assignment
    (tmp_path / "secret").unlink()
    for name, password in assignment.passwords.items():
        monkeypatch.setenv(name, password)
    worker_settings = Settings(**assignment.settings)
    assert worker_settings.get_camera("yard").create_source() == expected_source
    assert worker_settings.get_camera("yard").zones == settings.get_camera("yard").zones
    assert (worker_settings.get_camera("old").source, worker_settings.get_camera("old").window) == (
        f"{tmp_path}/old.mp4",
        "2s",
    )
    assert (worker_settings.mqtt, worker_settings.device) == (None, "cpu")
