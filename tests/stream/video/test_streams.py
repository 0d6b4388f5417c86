"""`read_frames` against real servers on loopback."""

import base64
import hashlib
import logging
import signal
import string
import traceback
from itertools import islice
from urllib.parse import quote

import av
import numpy as np
import psutil
import pytest

from flowprofile.stream import Source, SourceError, read_frames
from flowprofile.stream.video.reader import open_input
from flowprofile.stream.video.source import LoginError
from flowprofile.tools.synthetic.rtsp import VIEWER_USER, find_free_port
from support.command import suspend_process
from support.rtsp import (
    LOGIN,
    SECRET,
    create_rtsp_server,
    publish_clip,
    serve_mjpeg,
    write_camera_clip,
)

pytestmark = pytest.mark.slow


def read_until_error(source):
    """Read until the `SourceError`, check that it does not contain the password, and return it."""
    with pytest.raises(SourceError) as caught:
        for _ in read_frames(source) if isinstance(source, str) else source:
            pass
    error = caught.value
    assert error.__context__ is None and error.__cause__ is None
    assert SECRET not in repr(error) + "".join(traceback.format_exception(error))
    return error


@pytest.mark.parametrize(
    ("codec", "transport"), [("libx264", "tcp"), ("libx265", "tcp"), ("libx264", "udp")]
)
def test_rtsp_frames_match_published_clip(tmp_path, caplog, codec, transport):
    clip, rtp = write_camera_clip(tmp_path, codec=codec), find_free_port() & ~1
    udp = {"rtpAddress": f"127.0.0.1:{rtp}", "rtcpAddress": f"127.0.0.1:{rtp + 1}"}
    settings = {"rtspTransports": ["tcp", "udp"], **udp} if transport == "udp" else {}
    with create_rtsp_server(tmp_path, **settings) as server, publish_clip(server, "cam", clip):
        frames = list(islice(read_frames(server.get_url("cam", LOGIN), transport=transport), 15))
        sockets = psutil.Process(server.process.pid).net_connections()
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert f"is reading from path 'cam', with {transport.upper()}" in server.log_path.read_text()
    sent = {frame.rgb.tobytes() for frame in read_frames(clip)}
    assert all(frame.rgb.tobytes() in sent for frame in frames)  # no half-decoded first frames
    assert np.diff([frame.time_s for frame in frames]) == pytest.approx(0.04)
    assert not caplog.records


def test_low_latency_decoder_delays_no_frame(tmp_path):
    clip = write_camera_clip(tmp_path, width=1280, height=720)
    with open_input(Source(clip), low_latency=True) as video_input:
        assert [
            len(video_input.decode_packet(packet))
            for packet in islice(video_input.read_packets(), 5)
        ] == [1] * 5


def test_rtsp_password_may_contain_unencoded_punctuation(tmp_path):
    password = SECRET + string.punctuation.replace(":", "") + " é"  # mediamtx splits at a colon
    hashed = "sha256:" + base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()
    with (
        create_rtsp_server(tmp_path, password=hashed) as server,
        publish_clip(server, "cam", write_camera_clip(tmp_path)),
    ):
        assert next(read_frames(server.get_url("cam", f"{VIEWER_USER}:{password}"))).size == (
            120,
            160,
        )


def test_rtsp_digest_login_succeeds(tmp_path):
    with (
        create_rtsp_server(tmp_path, rtspAuthMethods=["digest"]) as server,
        publish_clip(server, "cam", write_camera_clip(tmp_path)),
    ):
        assert next(read_frames(server.get_url("cam", LOGIN))).size == (120, 160)


@pytest.mark.parametrize("password", [string.punctuation, "a%41", "a+b c"])
def test_http_password_may_be_raw_encoded_or_separate(password):
    with serve_mjpeg(password, fps=100) as host:
        for source in [
            Source(f"http://{VIEWER_USER}:{password}@{host}/"),
            Source(f"http://{VIEWER_USER}:{quote(password, safe='')}@{host}/"),
            Source(f"http://{VIEWER_USER}@{host}/", password=password),
        ]:
            assert next(read_frames(source)).size == (120, 160)


def test_each_failure_names_its_cause_and_not_the_password(tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    av.logging.set_level(av.logging.TRACE)
    try:
        with create_rtsp_server(tmp_path) as server:
            assert isinstance(read_until_error(server.get_url("cam", f"{LOGIN}x")), LoginError)
            assert "no stream at this path" in str(read_until_error(server.get_url("cam", LOGIN)))
            assert "no stream at this path" in str(
                read_until_error(server.get_url("no such", LOGIN))
            )
        assert "refused" in str(read_until_error(server.get_url("cam", LOGIN)))
    finally:
        av.logging.set_level(None)
    output = caplog.text + "".join(capfd.readouterr())
    assert "libav" in output and SECRET not in output
    assert base64.b64encode(LOGIN.encode())[:16].decode() not in output


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_suspended_server_is_an_error(tmp_path, monkeypatch, fault):
    monkeypatch.setattr("flowprofile.stream.video.timeouts.READ_TIMEOUT_S", 1)
    monkeypatch.setattr("flowprofile.stream.video.timeouts.INITIAL_TIMEOUT_S", 1)
    with (
        create_rtsp_server(tmp_path) as server,
        publish_clip(server, "cam", write_camera_clip(tmp_path)),
    ):
        frames = read_frames(server.get_url("cam", LOGIN))
        next(frames)
        server.process.send_signal(fault)
        assert ("no answer" if fault == signal.SIGSTOP else "stopped") in str(
            read_until_error(frames)
        )
        server.kill()


def test_open_times_out_on_suspended_server(tmp_path, monkeypatch):
    monkeypatch.setattr("flowprofile.stream.video.timeouts.OPEN_TIMEOUT_S", 0.3)
    with create_rtsp_server(tmp_path) as server:
        suspend_process(server.process)
        assert "no answer" in str(read_until_error(server.get_url("cam", LOGIN)))
