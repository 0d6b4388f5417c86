"""Certificate verification for `https://` and `rtsps://`."""

import time
from contextlib import contextmanager

import pytest

from flowprofile.nodes import Settings
from flowprofile.nodes.capture.sequencer import get_source_options
from flowprofile.stream import Source, SourceError, read_frames
from flowprofile.tools.synthetic.rtsp import find_free_port
from support.clips import generate_moving_square, write_clip
from support.http_server import create_certificate, serve_http
from support.rtsp import LOGIN, SECRET, create_rtsp_server, publish_clip, write_camera_clip

pytestmark = pytest.mark.slow

FAULTS = {
    "self_signed": "self-signed",
    "unknown": "unknown authority",
    "expired": "has expired",
    "wrong_host": "another host name",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    authority = create_certificate(directory / "authority.pem")
    create_certificate(directory / "expired.pem", issuer=authority, days=0)
    expiry_s = time.time() + 1
    create_certificate(directory / "valid.pem", issuer=authority)
    create_certificate(directory / "wrong_host.pem", issuer=authority, host="DNS:camera.invalid")
    self_signed = create_certificate(directory / "self_signed.pem")
    create_certificate(directory / "unknown.pem", issuer=self_signed)
    write_clip(
        directory / "a.mp4", generate_moving_square(10), container_options={"movflags": "faststart"}
    )
    write_clip(directory / "a.m3u8", generate_moving_square(10))
    time.sleep(max(0, expiry_s - time.time()))
    return directory


@contextmanager
def serve_over_tls(kind, directory, certificate_name):
    """Yield the URL of a source whose video comes from a server with this certificate."""
    certificate = directory / f"{certificate_name}.pem"
    if kind == "rtsps":
        address = f"127.0.0.1:{find_free_port()}"
        settings = {
            "rtspEncryption": "optional",
            "rtspsAddress": address,
            "rtspServerCert": str(certificate),
            "rtspServerKey": str(certificate.with_suffix(".key")),
        }
        with (
            create_rtsp_server(directory, **settings) as server,
            publish_clip(server, "cam", write_camera_clip(directory)),
        ):
            yield f"rtsps://{LOGIN}@{address}/cam"
        return
    with serve_http(lambda request: request.send_file(directory), certificate=certificate) as url:
        if kind == "segments":
            playlist = (directory / "a.m3u8").read_text().replace("a0.ts", f"{url}/a0.ts")
            with serve_http(lambda request: request.send_body(playlist.encode())) as playlist_url:
                yield f"{playlist_url}/a.m3u8"
        elif kind == "redirect":
            with serve_http(
                lambda request: request.send_head(302, Location=f"{url}/a.mp4")
            ) as first_url:
                yield f"{first_url}/a.mp4"
        else:
            yield f"{url}/a.{kind}"


@pytest.mark.parametrize("kind", ["mp4", "redirect", "m3u8", "segments", "rtsps"])
def test_trusts_ca_file_or_system_authorities(directory, monkeypatch, kind):
    authority = directory / "authority.pem"
    with serve_over_tls(kind, directory, "valid") as url:
        assert next(read_frames(url, ca_file=authority)).size == (120, 160)
        with pytest.raises(SourceError, match="unknown authority"):
            next(read_frames(url))
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        assert next(read_frames(url)).size == (120, 160)


@pytest.mark.parametrize("kind", ["mp4", "rtsps"])
def test_self_signed_certificate_can_be_its_own_ca_file(directory, kind):
    with serve_over_tls(kind, directory, "self_signed") as url:
        assert next(read_frames(Source(url, ca_file=directory / "self_signed.pem"))).index == 0


@pytest.mark.parametrize("kind", ["mp4", "segments", "rtsps"])
@pytest.mark.parametrize("fault", FAULTS)
def test_certificate_fault_is_named(directory, kind, fault):
    with serve_over_tls(kind, directory, fault) as url, pytest.raises(SourceError) as caught:
        next(read_frames(url, ca_file=directory / "authority.pem"))
    assert FAULTS[fault] in str(caught.value) and SECRET not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(("name", "cause"), [("absent.pem", "No such file"), ("a.mp4", "no PEM")])
def test_unusable_ca_file_is_rejected_before_connecting(directory, name, cause):
    with pytest.raises(SourceError, match=f"ca_file .*{cause}"):
        read_frames("https://127.0.0.1:1/a.mp4", ca_file=directory / name)


def test_ca_file_setting_reaches_source_and_forces_reopen():
    before, after = (
        Settings(cameras={"a": {"source": "rtsps://127.0.0.1/a", "ca_file": name}}).get_camera("a")
        for name in ("old.pem", "new.pem")
    )
    assert after.create_source().ca_file == "new.pem" and get_source_options(
        before
    ) != get_source_options(after)
