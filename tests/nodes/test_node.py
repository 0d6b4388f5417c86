"""What the base class does for every node."""

from types import SimpleNamespace

import pytest

from flowprofile.nodes import Node, Settings

SETTINGS = Settings(
    cameras={"door": "rtsp://me:hunter2@127.0.0.1/a", "clip": "http://127.0.0.1/a.mp4"},
    mqtt="mqtt://me:swordfish@127.0.0.1",
)


def test_warn_sends_only_changes():
    node, messages = Node(), []
    node.attach_context(SimpleNamespace(send=messages.extend))
    calls = [("a", None), ("a", "x"), ("a", "x"), (None, "x"), ("a", "y"), ("a", None), ("a", None)]
    assert [node.warn(*call) for call in calls] == [False, True, False, True, True, True, False]
    actual = [(message.camera, message.header["text"]) for message in messages]
    assert actual == [("a", "x"), ("*", "x"), ("a", "y"), ("a", None)]
    node.attach_context(SimpleNamespace(send=messages.extend))
    assert node.warn(None, "x")  # a new run has not seen it


@pytest.mark.parametrize("required_settings", [(), ("sources",), ("mqtt",)])
def test_exported_settings_have_only_the_required_passwords(required_settings):
    node = Node()
    node.required_settings = required_settings
    exported = str(node.export_settings(SETTINGS))
    assert ("hunter2" in exported) == ("sources" in required_settings)
    assert ("swordfish" in exported) == ("mqtt" in required_settings)


@pytest.mark.parametrize("has_warm_up", [False, True])
def test_exported_settings_keep_which_cameras_are_live(has_warm_up):
    node = Node()
    node.has_warm_up = has_warm_up
    exported = Settings(**node.export_settings(SETTINGS))
    assert [exported.get_camera(name).live for name in ("door", "clip")] == [True, has_warm_up]
