"""Live sources for tests, all on loopback: mediamtx for RTSP and HLS, and an MJPEG camera."""

import base64
import itertools
import time
from contextlib import contextmanager
from pathlib import Path

import cv2

from flowprofile.tools.synthetic.rtsp import VIEWER_USER, RtspPublisher, RtspServer, find_mediamtx
from support.clips import generate_moving_square, write_clip
from support.http_server import serve_http

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SECRET = "hunter2"
PASSWORD = f"{SECRET}#@!$&"  # mediamtx allows only some punctuation in a plain password
LOGIN = f"{VIEWER_USER}:{PASSWORD}"


def create_rtsp_server(directory, **settings):
    """Return a context manager that runs mediamtx."""
    return RtspServer(
        find_mediamtx(REPOSITORY_ROOT), directory, **{"password": PASSWORD} | settings
    )


def write_camera_clip(directory, *, width=160, height=120, codec="libx264", keyframe_every=12):
    """Write a seamlessly looping clip with a camera's encoder settings."""
    return write_clip(
        directory / f"{codec}-{width}.mp4",
        generate_moving_square(
            144, width=width, height=height, side=width // 10, speed=width // 80
        ),
        codec=codec,
        keyframe_every=keyframe_every,
        options={"tune": "zerolatency"},
    )


@contextmanager
def publish_clip(server, path, clip, **options):
    with RtspPublisher(server, path, clip, **options) as publisher:
        assert publisher.connected.wait(30)
        yield publisher


@contextmanager
def serve_mjpeg(password, *, fps=10):
    """Yield the HOST:PORT of an MJPEG camera that accepts VIEWER_USER with `password`."""
    jpegs = [cv2.imencode(".jpg", image)[1].tobytes() for image in generate_moving_square(20)]
    authorization = "Basic " + base64.b64encode(f"{VIEWER_USER}:{password}".encode()).decode()

    def handle_get(request):
        if request.headers["Authorization"] != authorization:
            request.send_head(401, WWW_Authenticate='Basic realm="camera"')
            return
        request.send_head(Content_Type="multipart/x-mixed-replace; boundary=frame")
        start_s = time.monotonic()
        for index, jpeg in enumerate(itertools.cycle(jpegs)):
            time.sleep(max(0, start_s + index / fps - time.monotonic()))
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}"
            request.wfile.write(header.encode() + b"\r\n\r\n" + jpeg + b"\r\n")

    with serve_http(handle_get) as url:
        yield url.removeprefix("http://")
