"""Generated video files."""

import itertools
from fractions import Fraction

import av
import cv2
import numpy as np


def generate_moving_square(count, *, width=160, height=120, side=16, speed=2):
    """Yield (height, width, 3) uint8 images of a square that oscillates over a static texture."""
    rng = np.random.default_rng(0)
    coarse = rng.integers(40, 140, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    background = cv2.resize(coarse, (width, height))
    square = cv2.resize(rng.integers(160, 256, (4, 4, 3), np.uint8), (side, side))
    top, max_left = (height - side) // 2, width - side
    for index in range(count):
        left = max_left - abs(index * speed % (2 * max_left) - max_left)
        image = background.copy()
        image[top : top + side, left : left + side] = square
        yield image


def write_clip(
    path,
    images,
    *,
    fps=25,
    times_s=None,
    codec="libx264",
    pixel_format="yuv420p",
    keyframe_every=25,
    options=None,
    container_options=None,
    prepare=None,
):
    """Encode gray or RGB uint8 arrays, and return `path`.

    `times_s` gives each image's time, and `prepare(stream)` may set metadata before encoding.
    """
    images = iter(images)
    first = next(images)
    defaults = {
        "libx264": {"preset": "veryfast", "crf": "18"},
        "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    }
    time_base = Fraction(1, 1000) if times_s else 1 / Fraction(fps)
    with av.open(f"file:{path}", "w", container_options=container_options or {}) as container:
        stream = container.add_stream(
            codec, rate=fps, options=defaults.get(codec, {}) | (options or {})
        )
        encoder = stream.codec_context
        encoder.height, encoder.width = first.shape[:2]
        encoder.pix_fmt, encoder.gop_size, encoder.time_base = (
            pixel_format,
            keyframe_every,
            time_base,
        )
        encoder.thread_count = 1
        if pixel_format.startswith("yuv"):
            encoder.colorspace = 6  # BT.601, which PyAV converts with; untagged HD is BT.709
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(itertools.chain([first], images)):
            frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
            frame.pts = round(times_s[index] / time_base) if times_s else index
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux_clip(input_path, output_path, transform):
    """Copy a video. `transform(index, packet)` modifies each packet, or returns a replacement."""
    with av.open(input_path) as reader, av.open(output_path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for index, packet in enumerate(p for p in reader.demux(video=0) if p.size):
            packet = transform(index, packet) or packet
            packet.stream = stream
            writer.mux(packet)
    return output_path
