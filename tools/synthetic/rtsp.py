"""Simulated IP cameras: a mediamtx RTSP server on loopback, and clips that are published to it."""

import itertools
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av

from flowprofile.stream.errors import FlowprofileError

from .writer import FPS, create_packet, read_packets

VIEWER_USER = "viewer"
PUBLISHER_USER = "publisher"  # also that user's password
RTP_CLOCK_HZ = 90_000
STARTUP_POLL_INTERVAL_S = 0.02
RECONNECT_DELAY_S = 0.1
SOCKET_TIMEOUT_US = 2_000_000


def find_mediamtx(checkout: Path = Path()) -> str:
    """Return the absolute path of mediamtx, from `checkout`/build/servers/bin or else PATH."""
    local_path = shutil.which("mediamtx", path=checkout / "build/servers/bin")
    if not (path := local_path or shutil.which("mediamtx")):
        raise FlowprofileError(
            "mediamtx is not in build/servers/bin or on PATH: "
            "run micromamba create -y -p build/servers -c conda-forge mediamtx"
        )
    return str(Path(path).absolute())


def find_free_port() -> int:
    """Return a TCP port that was unused on loopback at the time of the call."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RtspServer:
    """A mediamtx process that listens on loopback only.

    Args:
        directory: receives its configuration and its log.
        password: that of `VIEWER_USER`.
        settings: override keys of the mediamtx configuration.
    """

    def __init__(self, executable: str, directory: Path, *, password: str, **settings: Any) -> None:
        self.port = find_free_port()
        self.log_path = directory / "mediamtx.log"
        users = [
            {"user": VIEWER_USER, "pass": password, "permissions": [{"action": "read"}]},
            {
                "user": PUBLISHER_USER,
                "pass": PUBLISHER_USER,
                "permissions": [{"action": "publish"}],
            },
        ]
        configuration = {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "authInternalUsers": users,
            "paths": {"all_others": {}},
        }
        configuration_path = directory / "mediamtx.yml"
        configuration_path.write_text(json.dumps(configuration | settings))  # JSON is valid YAML
        self._command = [executable, str(configuration_path)]

    def get_url(self, path: str, login: str = VIEWER_USER) -> str:
        """Return the URL of the stream `path`. `login` is USER or USER:PASSWORD."""
        return f"rtsp://{login}@127.0.0.1:{self.port}/{path}"

    def start(self) -> None:
        """Start the process, and block until it accepts connections."""
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                self._command, stdout=log_file, stderr=log_file, cwd=self.log_path.parent
            )
        while self.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(STARTUP_POLL_INTERVAL_S)
        raise FlowprofileError(
            f"mediamtx did not start: {self.log_path.read_text().splitlines()[-1]}"
        )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class RtspPublisher:
    """Publishes a clip in a loop from a thread, and reconnects after a failure, as a camera does.

    Attributes:
        clip: a video without B-frames. A change applies from the next connection.
        fps: the rate at which packets are sent. A change applies immediately.
        connected: set while the server accepts the stream.
    """

    def __init__(self, server: RtspServer, path: str, clip: Path, *, fps: float = FPS) -> None:
        self.clip, self.fps = clip, fps
        self.connected = threading.Event()
        self._url = server.get_url(path, f"{PUBLISHER_USER}:{PUBLISHER_USER}")
        self._stopped, self._interrupted = threading.Event(), threading.Event()

    def start(self) -> None:
        self._stopped.clear()
        self._thread = threading.Thread(
            target=self._run_with_reconnect, name="publisher", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def interrupt(self) -> None:
        """Close the connection for `RECONNECT_DELAY_S`, which disconnects every reader."""
        self._interrupted.set()

    def _run_with_reconnect(self) -> None:
        while not self._stopped.is_set():
            with suppress(av.FFmpegError):
                self._publish_clip()
            self.connected.clear()
            self._interrupted.clear()
            self._stopped.wait(RECONNECT_DELAY_S)

    def _publish_clip(self) -> None:
        options = {"rtsp_transport": "tcp", "timeout": str(SOCKET_TIMEOUT_US)}
        with av.open(self.clip) as clip, av.open(self._url, "w", "rtsp", options) as output:
            stream = output.add_stream_from_template(clip.streams.video[0])
            packets = read_packets(clip)
            output.start_encoding()
            self.connected.set()
            start_s, time_s = time.monotonic(), 0.0
            for data, is_keyframe in itertools.cycle(packets):
                is_stopped = self._stopped.wait(max(0, start_s + time_s - time.monotonic()))
                if is_stopped or self._interrupted.is_set():
                    return
                pts = round(time_s * RTP_CLOCK_HZ)
                output.mux(create_packet(stream, data, is_keyframe, pts, Fraction(1, RTP_CLOCK_HZ)))
                time_s += 1 / self.fps

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
