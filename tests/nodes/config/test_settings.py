import pickle
import re
import traceback
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from rich.pretty import pretty_repr

from flowprofile.nodes.config.settings import Settings
from flowprofile.nodes.config.validators import check_name, make_unique_names, sanitize_name
from flowprofile.nodes.core.errors import SettingsError

URL = "rtsp://admin:hunter2@127.0.0.1/live"


def test_cameras_inherit_the_defaults_that_they_do_not_override():
    settings = Settings(window=32, r=2, cameras={"a": "a.mp4", "b": {"source": 0, "r": 3}, "c": {}})
    assert [(c.name, c.source, c.window, c.r) for c in settings.sources] == [
        ("a", "a.mp4", 32, 2),
        ("b", "0", 32, 3),
    ]
    assert (settings.get_camera("pushed").window, settings.get_camera("pushed").source) == (
        32,
        None,
    )
    assert [camera.live for camera in settings.sources] == [False, True]
    assert msgspec.structs.replace(settings, window=16).get_camera("b").window == 16


def test_values_are_converted_to_their_types():
    converted = Settings(
        window="32", stride=" 0.5 S", width=np.int64(320), r=2.0, max_fps="7.5", flow="Fine",
        loop="true", out=Path("~/images"), cameras={"a": Path("a.mp4")},
    )  # fmt: skip
    expected = Settings(
        window=32, stride="0.5s", width=320, r=2, max_fps=7.5, flow="fine",
        loop=True, out=str(Path.home() / "images"), cameras={"a": "a.mp4"},
    )  # fmt: skip
    assert converted == expected
    assert pickle.loads(pickle.dumps(converted)) == expected
    assert msgspec.json.decode(msgspec.json.encode(converted), type=Settings) == expected


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"windwo": 3}, "unknown setting 'windwo'; did you mean 'window'?"),
        ({"mkr-window": 3}, "did you mean 'mkr_window'?"),
        ({"transport": "udp"}, "did you mean 'rtsp_transport'?"),
        ({"cameras": {"a": {"sorce": "x"}}}, "camera 'a': unknown setting 'sorce'; did you mean"),
        ({"cameras": {"a": {"out": "x"}}}, "camera 'a': out holds for the whole run"),
        ({"cameras": {"a": {"r": 0}}}, "camera 'a': r must be a whole number from 1 to"),
        ({"cameras": {"a": "x", "A": "y"}}, "differ only in case"),
        ({"width": "wide"}, "width must be a whole number from 16 to 8192, not 'wide'"),
        ({"width": True}, "width must be a whole number"),
        ({"window": 2.5}, "window must be a number of frames, or seconds"),
        ({"window": "2,5s"}, "window is a whole number of frames"),
        ({"stride": 0}, "stride is a whole number of frames"),
        ({"flow": "best"}, "flow must be one of balanced, fast, fine, not 'best'"),
        ({"max_fps": float("nan")}, "max_fps must be a number above 0"),
        ({"out": ""}, "out must be a non-empty string"),
        ({"mkr_window": 10**6}, "mkr_window must be a whole number from"),
        ({"window": 10**9}, "over the limit"),
        ({"window": 5000, "method": "exact"}, "'exact' takes at most"),
        ({"password_env": "A", "password_file": "b"}, "not both"),
    ],
)
def test_invalid_value_error_names_the_setting(values, text):
    with pytest.raises(SettingsError, match=re.escape(text)):
        Settings(**values)


@pytest.mark.parametrize(
    "values",
    [
        {"password": "hunter2"},
        {"password_env": ["hunter2"]},
        {"window": URL},
        {"width": URL},
        {URL: 1},
        {"cameras": [URL]},
        {"cameras": {URL: "a.mp4"}},
        {"cameras": {"a": [URL]}},
        {"cameras": {"a": {"source": "rtsp://me@127.0.0.1/", "password_env": "hunter2"}}},
        {"cameras": {"a": {"source": "rtsp://me@127.0.0.1/", "password_file": "hunter2"}}},
    ],
)
def test_errors_never_contain_a_password(values):
    with pytest.raises(SettingsError) as caught:
        Settings(**values).get_camera("a").create_source()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_repr_redacts_passwords():
    settings = Settings(cameras={"a": URL})
    for text in (repr(settings), str(settings.sources), pretty_repr(settings)):
        assert "rtsp://admin:***@127.0.0.1/live" in text
        assert "hunter2" not in text


def test_shared_password_applies_only_to_urls_with_a_user_and_no_password(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMERA_PASSWORD", "p#1")
    (tmp_path / "own").write_bytes(b"\xef\xbb\xbf p/2\r\n")
    cameras = {
        "shared": "rtsp://me@127.0.0.1/a",
        "own": {"source": "rtsp://me@127.0.0.1/a", "password_file": tmp_path / "own"},
        "inline": "rtsp://me:p3@127.0.0.1/a",
        "open": "rtsp://127.0.0.1/a",
        "file": "me@home.mp4",
    }
    settings = Settings(password_env="CAMERA_PASSWORD", cameras=cameras)
    assert [camera.create_source().get_addresses()[0] for camera in settings.sources] == [
        "rtsp://me:p%231@127.0.0.1/a",
        "rtsp://me:%20p%2F2@127.0.0.1/a",
        "rtsp://me:p3@127.0.0.1/a",
        "rtsp://127.0.0.1/a",
        "me@home.mp4",
    ]


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", "a\\b", "C:", "a\n", "#", "x" * 101])
def test_name_that_escapes_its_directory_or_topic_is_rejected(name):
    with pytest.raises(SettingsError, match="cannot be a name"):
        Settings(cameras={name: "a.mp4"})


@pytest.mark.parametrize("name", ["front door", "Küche", "दरवाज़ा", "cam.1", "[red]"])
def test_valid_names_are_unchanged(name):
    assert Settings(cameras={name: "a.mp4"}).sources[0].name == name


@pytest.mark.slow
@hypothesis_settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text(max_size=150) | st.text("aA-2./", max_size=4)))
def test_sanitized_names_are_valid_and_unique(texts):
    names = make_unique_names(texts)
    assert len({name.casefold() for name in names}) == len(texts)
    for name in [*names, *map(sanitize_name, texts)]:
        assert Path("/out", check_name(name)).resolve().parent == Path("/out")
