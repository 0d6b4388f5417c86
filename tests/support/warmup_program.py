"""Starts a live camera, prints `ONLINE_MARKER`, and then runs every kind of setting beside it.

Usage: python -m support.warmup_program DIRECTORY threads|processes start|reload
"""

import itertools
import sys
from pathlib import Path
from typing import get_args

import cv2
import numpy as np

from flowprofile.nodes import Node, Pipeline, Settings
from flowprofile.nodes.config.settings import Method, Preset
from flowprofile.stream import Frame, Motion, SlidingPool
from flowprofile.stream.imaging.delta_codec import compress_image, decompress_image, warm_up_codec

from .clips import generate_moving_square, write_clip
from .waiting import wait_until

ONLINE_MARKER = "the live camera is online"
LEFT_HALF = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]
CORNER = [[0.8, 0.8], [1, 0.8], [1, 1], [0.8, 1]]
# (height, width). NumPy flags an array with an axis of length 1 as contiguous in both orders.
SIZES = [(1, 1), (1, 40), (40, 1), (3, 5), (4, 4), (9, 200), (200, 9), (17, 33), (97, 131)]
PIXEL_FORMATS = ["yuv420p", "yuv444p", "yuv420p10le", "gray", "bgr0"]
# (window, stride) at one frame a second: 16-bit and 32-bit sums, of strides and of windows.
WINDOWS_AND_STRIDES = [
    (1, 1),
    (12, 3),
    (300, 3),
    ("6s", "2s"),
    ("12s", "3s"),
    (12, "3s"),
    ("12s", 3),
]


class KindCollector(Node):
    topics = ("",)
    max_wait_s = 600

    def __init__(self):
        self.online_cameras, self.kinds = set(), set()

    def handle(self, message):
        header = message.header
        self.kinds.add(" ".join(filter(None, (message.kind, header.get("type")))))
        if message.kind == "status" and header["state"] == "online":
            self.online_cameras.add(message.camera)


def generate_machine_images(count, height, width):
    """Yield a square that oscillates with a period of 10 frames, and stops for the last third."""
    for index in range(count):
        image = np.full((60, 80, 3), 60, np.uint8)
        left = round(14 + 10 * np.sin(2 * np.pi * min(index, 2 * count // 3) / 10))
        image[20:36, left : left + 14] = 220
        yield cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def create_pushed_cameras():
    """Return (settings, images) by camera name. None is live, so that no frame is dropped."""
    cameras = {}
    options = zip(itertools.cycle(get_args(Method)), itertools.cycle(get_args(Preset)))
    for (height, width), (method, preset) in zip(SIZES, options, strict=False):
        settings = {"method": method, "flow": preset, "mkr_window": 32, "r": 1 + height % 3}
        cameras[f"size{height}x{width}"] = settings, generate_machine_images(70, height, width)
    zones = {"zones": {"left": LEFT_HALF}, "masks": {"corner": CORNER}}
    machine = {**zones, "rhythm_zone": "left", "stall_after": "2s", "window": "3s", "stride": "1s"}
    cameras["machine"] = machine, generate_machine_images(300, 120, 160)
    cameras["walker"] = {"width": 101, "max_fps": 8}, generate_moving_square(120, speed=3)
    cameras["gray"] = zones, (image[..., 0] / 255 for image in generate_moving_square(40))
    return cameras


def create_file_cameras(directory):
    cameras = {}
    for pixel_format, width in zip(PIXEL_FORMATS, (64, 96, 71, 16, 640), strict=True):
        images = generate_moving_square(12, width=192, height=144)
        path = directory / f"{pixel_format}.mkv"
        write_clip(path, images, codec="ffv1", pixel_format=pixel_format)
        cameras[pixel_format] = {"source": path, "width": width}
    return cameras


def run_pooling_combinations():
    """Batch sizes select kernels, and in a pipeline they depend on timing."""
    images = np.random.default_rng(0).integers(0, 256, (33, 2, 3, 3), np.uint8)
    frames = [Frame(image, index) for index, image in enumerate(images)]
    # The still interval makes the pooler rebuild its totals from several strides.
    motions = [Motion(float(not 3 < index < 24)) for index in range(len(frames))]
    combinations = itertools.product(get_args(Method), WINDOWS_AND_STRIDES, (1, 2, 3), (1, 2, 11))
    for method, durations, r, batch_size in combinations:
        pool = SlidingPool(*durations, method=method, r=r, device="cpu")
        for start in range(0, len(frames), batch_size):
            pool.push_batch(frames[start:][:batch_size], motions[start:][:batch_size])
    count = 4500  # window × r × 255 × 2 exceeds 32 bits
    pool = SlidingPool(count, count, r=1000, device="cpu")
    assert pool.push_batch([Frame(images[0])] * count, [Motion(1)] * count)[-1]


def run_cluster_codec():
    for size, writable in itertools.product(SIZES, (False, True)):
        image = next(generate_machine_images(1, *size))
        image.flags.writeable = writable
        compressed = compress_image(image)
        for buffer in (compressed, bytes(compressed)):
            assert np.array_equal(decompress_image(buffer, image.shape), image)


def main(directory, placement, live_from):
    outputs = {"publish": "tcp://127.0.0.1:*", "publish_frames": True, "publish_fields": True}
    outputs |= {"web": "127.0.0.1:0", "out": directory / "out", "store": directory / "store"}
    shared = {"device": "cpu", "processes": placement == "processes", **outputs}
    clip = write_clip(
        directory / "live.mp4", generate_moving_square(20, width=320, height=240), fps=5
    )
    live = {"live": {"source": clip, "realtime": True, "loop": True, "width": 160}}
    if live_from == "reload":
        del shared["publish"]  # without a live camera, it would wait for a subscriber
    pushed, collector = create_pushed_cameras(), KindCollector()
    cameras = live | create_file_cameras(directory)
    cameras |= {name: settings for name, (settings, _) in pushed.items()}
    warm_up_codec()
    settings = Settings(cameras=live if live_from == "start" else {}, **shared)
    with Pipeline(settings, nodes=[collector]) as pipeline:
        pipeline.reload(Settings(cameras=live, **shared))
        wait_until(lambda: pipeline.wait(0) or "live" in collector.online_cameras)
        print(ONLINE_MARKER, flush=True)
        pipeline.reload(Settings(cameras=cameras, **shared))
        for name, (_, images) in pushed.items():
            for index, image in enumerate(images):
                pipeline.push(Frame(image, index / 10), name)
    expected = {"frame", "fpi", "mkr", "event activity", "event rhythm", "event stall"}
    assert expected <= collector.kinds, expected - collector.kinds
    if placement == "threads":
        run_pooling_combinations()
    run_cluster_codec()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
