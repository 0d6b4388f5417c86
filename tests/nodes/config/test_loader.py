import re
from pathlib import Path

import pytest

from flowprofile.nodes.config.loader import create_settings_for_sources, load_settings
from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.core.errors import SettingsError

ROOT = Path(__file__).resolve().parents[3]
TEXT = """\
window = 32
max_fps = 7.5
out = "images"
[cameras."Küche"]
source = "clips/a.mp4"
window = 16
[cameras.usb]
source = 0
"""


def load_text(directory, text, encoding="utf-8", **overrides):
    (directory / "run.toml").write_bytes(text.encode(encoding))
    return load_settings(directory / "run.toml", **overrides)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_every_example_file_loads(path):
    assert load_settings(path).sources


def test_documentation_lists_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8"),
        (TEXT.replace("\n", "\r\n").rstrip(), "utf-8-sig"),
        (re.sub(r"= ([\d.]+)", r'= "\1"', TEXT), "utf-8"),
    ],
    ids=["clean", "notepad", "quoted numbers"],
)
def test_accepts_byte_order_mark_crlf_and_quoted_numbers(tmp_path, text, encoding):
    settings = load_text(tmp_path, text, encoding)
    assert settings.out == str(tmp_path / "images")
    assert [(c.name, c.source, c.window, c.max_fps) for c in settings.sources] == [
        ("Küche", str(tmp_path / "clips/a.mp4"), 16, 7.5),
        ("usb", "0", 32, 7.5),
    ]


def test_urls_and_absolute_paths_are_not_resolved(tmp_path):
    text = '[cameras]\na = "rtsp://127.0.0.1/a"\nb = "/dev/video1"\nc = "~/c.mp4"\nd = "d:1.mp4"'
    assert [camera.source for camera in load_text(tmp_path, text).sources] == [
        "rtsp://127.0.0.1/a",
        "/dev/video1",
        str(Path.home() / "c.mp4"),
        str(tmp_path / "d:1.mp4"),
    ]


def test_overrides_replace_top_level_and_camera_values(tmp_path):
    settings = load_text(tmp_path, TEXT, window="2s", out="here")
    assert [camera.window for camera in settings.sources] == ["2s", "2s"]
    assert settings.out == "here"


def test_password_override_replaces_both_password_keys(tmp_path):
    text = 'password_env = "A"\n[cameras.a]\nsource = "rtsp://me@127.0.0.1"\npassword_env = "B"'
    (camera,) = load_text(tmp_path, text, password_file="secret").sources
    assert (camera.password_env, camera.password_file) == (None, "secret")


def test_invalid_override_is_not_reported_as_a_file_error(tmp_path):
    with pytest.raises(SettingsError, match=r"^width must be"):
        load_text(tmp_path, TEXT, width=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nwindow = 2.5s\n", "line 2, column 13); text goes in quotes"),
        ("[cameras.a]\nsource = rtsp://me:hunter2@127.0.0.1\n", "text goes in quotes"),
        ("flow = “fine”\n", "curly quotes"),
        ("window =\xa032\n", "non-breaking"),
        ("max_fps = 7,5\n", "no comma"),
        ('out = "C:\\Users\\me"\n', "'single quotes'"),
        (r'out = "D:\temp"', "'single quotes'"),
        (r'cameras.a = "c:\events.mp4"', "'single quotes'"),  # an escape from TOML 1.1 on
        ("r = 1\nr = 2\n", "line 2"),
        ('[camera.a]\nsource = "a.mp4"', "did you mean 'cameras'?"),
        ('[[cameras]]\nsource = "a.mp4"', "[cameras.NAME]"),
        ('source = "a.mp4"', "[cameras.NAME]"),
        ('[cameras]\nsource = "a.mp4"\nwindow = 32', "[cameras.NAME]"),
    ],
)
def test_syntax_error_gives_the_file_name_and_a_hint(tmp_path, text, cause):
    with pytest.raises(SettingsError, match=rf"run\.toml: .*{re.escape(cause)}") as caught:
        load_text(tmp_path, text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf8_encoding_is_reported(tmp_path, encoding):
    with pytest.raises(SettingsError, match="save it again as UTF-8"):
        load_text(tmp_path, TEXT, encoding)


def test_sources_with_the_same_file_name_get_unique_names():
    settings = create_settings_for_sources(
        ["a/clip.mp4", "b/Clip.mp4", "clip-2.avi", "rtsp://me:pw@127.0.0.1/x"]
    )
    assert list(settings.cameras) == ["clip", "Clip-3", "clip-2", "127.0.0.1-x"]
