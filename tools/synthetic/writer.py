"""Encodes arrays as video files, with PyAV."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np

from flowprofile.stream import Frame, read_frames

FPS = 25  # of synthetic video, unless a scene sets its own rate


def write_video(
    destination: Path | io.BytesIO,
    images: Iterable[np.ndarray],
    options: Mapping[str, str | int] | None = None,
    *,
    fps: int = FPS,
    codec: str = "libx264",
    pixel_format: str = "yuv420p",
) -> None:
    """Encode `images` at a constant frame rate.

    Args:
        destination: a path, whose suffix selects the container, or a buffer, which receives MP4.
        images: uint8 arrays of one shape, (H, W) gray or (H, W, 3) RGB.
        options: FFmpeg encoder options, such as `crf`, `g` (keyframe interval) and `b` (bit rate).
    """
    if isinstance(destination, Path):
        container = av.open(f"file:{destination}", "w")  # a colon in the name is not a protocol
    else:
        container = av.open(destination, "w", format="mp4")
    with container:
        encoder_options = {name: str(value) for name, value in (options or {}).items()}
        stream = container.add_stream(codec, fps, encoder_options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.pix_fmt = pixel_format
        for index, image in enumerate(images):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
            image_format = "gray" if image.ndim == 2 else "rgb24"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, image_format)))
        container.mux(stream.encode())


def encode_mp4(
    images: Iterable[np.ndarray], options: Mapping[str, str | int], *, fps: int = FPS
) -> bytes:
    """Return the H.264 MP4 file that `write_video` writes for these arguments."""
    buffer = io.BytesIO()
    write_video(buffer, images, options, fps=fps)
    return buffer.getvalue()


def read_packets(container: av.container.InputContainer) -> list[tuple[bytes, bool]]:
    """Return (data, is_keyframe) for each packet of the first video stream."""
    packets = container.demux(video=0)
    return [(bytes(packet), packet.is_keyframe) for packet in packets if packet.size]


def create_packet(
    stream: av.stream.Stream, data: bytes, is_keyframe: bool, pts: int, time_base: Fraction
) -> av.Packet:
    """Create a packet for a stream without B-frames, in which the DTS equals the PTS."""
    packet: av.Packet = av.Packet(data)
    packet.stream, packet.time_base = stream, time_base
    packet.pts, packet.dts, packet.is_keyframe = pts, pts, is_keyframe
    return packet


def loop_video(source: Path, destination: Path, frame_count: int) -> None:
    """Repeat the packets of `source`, which must have no B-frames, without re-encoding."""
    with av.open(source) as input_container, av.open(destination, "w") as output_container:
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        packets = islice(cycle(read_packets(input_container)), frame_count)
        for index, (data, is_keyframe) in enumerate(packets):
            output_container.mux(create_packet(stream, data, is_keyframe, index, Fraction(1, FPS)))


def create_timed_frames(
    images: Iterable[np.ndarray], indices: Iterable[int] | None = None
) -> Iterator[Frame]:
    """Wrap `images` as frames of a stream at `FPS`. Gaps in `indices` simulate lost frames."""
    indexed = enumerate(images) if indices is None else zip(indices, images, strict=True)
    return (Frame(image, index / FPS, index=index) for index, image in indexed)


def round_trip_h264(images: Iterable[np.ndarray], *, crf: int = 28) -> Iterator[Frame]:
    """Encode `images` at a constant rate factor, with a keyframe every second, and decode them."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "clip.mp4"
        write_video(path, images, {"preset": "superfast", "crf": crf, "g": FPS, "threads": 1})
        yield from read_frames(path)
