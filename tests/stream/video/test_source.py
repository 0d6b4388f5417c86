import logging
import pickle
import string
from urllib.parse import quote, unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.stream import Source, SourceError, read_frames
from flowprofile.stream.redaction import redact_credentials

NOISE = st.lists(st.sampled_from([*string.punctuation, " ", "é", "7", "%41", "key=", "://"]))


@settings(derandomize=True, max_examples=500, deadline=None)
@given(NOISE, NOISE, NOISE, st.sampled_from(["raw", "quoted", "separate"]))
def test_any_password_is_sent_unchanged_and_redacted(before, between, after, encoding):
    password = "".join([*before, "SECRET", *between, "WORD", *after])
    if encoding == "separate":
        source = Source("rtsp://admin@host:554/live", password=password)
    else:
        text = password if encoding == "raw" else quote(password, safe="")
        source = Source(f"rtsp://admin:{text}@host:554/live")
    displayed = f"{source} {source!r} {source.name}"
    assert "SECRET" not in displayed and "WORD" not in displayed
    logins = [address.removesuffix("@host:554/live") for address in source.get_addresses()]
    assert f"rtsp://admin:{password}" in map(unquote, logins)
    assert not any(set(login.removeprefix("rtsp://admin:")) & set("@/?# ") for login in logins)


@pytest.mark.parametrize(
    "text",
    [
        "http://host/video.cgi?user=admin&pwd=SECRET&more",
        "http://host:81/video.cgi?user=admin&pwd=a@SECRET",
        "rtsp://host:554/user=admin_password=SECRET_channel=1.sdp",
        "https://host/live.m3u8?token=SECRET",
        "rtps://admin:SECRET@host/live",
        "rtsp:/admin:SECRET@host/live",
        "rtsp//admin:SECRET@host/live",
        "admin:SECRET@host",
        "rtsp://admin:SECRET@",
        "rtsp://me@example.org:SECRET@host",
    ],
)
def test_password_in_query_or_mistyped_url_is_redacted(text):
    source = Source(text)
    assert "SECRET" not in f"{source} {source!r} {source.name} {redact_credentials(text)}"


def test_password_need_not_be_utf8():
    for source in Source("rtsp://a:%E9@host"), Source("rtsp://a@host", password="\udce9"):
        assert source.get_addresses()[0] == "rtsp://a:%E9@host"


def test_at_sign_in_query_is_not_a_login():
    url = "http://host:81/video.cgi?user=me@example.org"
    assert Source(url).get_addresses() == (url,)


def test_ffmpeg_log_is_redacted_after_any_open(tmp_path, caplog):
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(SourceError):
        next(read_frames(tmp_path / "empty.mp4"))
    logging.getLogger("libav.hls").error("Opening '%s' for reading", "http://a:SECRET@host/1.ts")
    assert caplog.messages == ["Opening 'http://a:***@host/1.ts' for reading"]


@pytest.mark.parametrize(
    ("location", "name", "live"),
    [
        ("clips/door 1.mp4", "door-1", False),
        ("rtsp://admin:pw@10.0.0.5:554/main/1?x=1", "10.0.0.5-main-1", True),
        (" RTSP://host\n", "host", True),
        ("http://host/clip.MP4?v=2", "host-clip.MP4", False),
        ("http://host/live.m3u8", "host-live.m3u8", True),
        ("file:///clips/a%20b.mp4", "a-b", False),
        (0, "camera0", True),
        ("2", "camera2", True),
        ("/dev/video4", "camera4", True),
    ],
)
def test_name_and_live_follow_from_location(location, name, live):
    source = Source(location)
    assert (source.name, source.live) == (name, live)
    assert pickle.loads(pickle.dumps(source)) == source


def test_directory_with_numeric_name_is_not_a_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "0").mkdir()
    assert (Source("0").kind, Source(0).kind) == ("directory", "camera")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("no/such.mp4", "no such file"),
        ("rtps://host", "starts with one of"),
        ("rtsp://", "host"),
        ("rtsp://a:b@host:55x/live", "port"),
    ],
)
def test_invalid_location_is_rejected_before_iteration(location, cause):
    with pytest.raises(SourceError, match=cause):
        read_frames(location)


def test_password_requires_user_name():
    with pytest.raises(SourceError, match="needs a user name"):
        Source("rtsp://host/live", password="pw")
