"""The baselines of `flowprofile bench`: the same work, written efficiently with other libraries."""

import warnings
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from sklearn.manifold import SpectralEmbedding

# The pipeline's defaults.
WINDOW_FRAMES = 64
STRIDE_FRAMES = 8
ANALYSIS_WIDTH = 640

NO_ARRAY: Any = None  # for an array argument that OpenCV's type stubs wrongly require


class SpectralEmbedder:
    """scikit-learn's Laplacian eigenmaps of the last 256 thumbnails, solved every 32 frames."""

    def __init__(self) -> None:
        self._thumbnails: deque[np.ndarray] = deque(maxlen=256)
        self._frame_count = 0

    def push(self, gray: np.ndarray) -> None:
        thumbnail = cv2.resize(gray, (64, 36), interpolation=cv2.INTER_AREA)
        self._thumbnails.append(thumbnail.ravel() / np.float32(255))
        self._frame_count += 1
        if self._frame_count % 32 == 0:
            with warnings.catch_warnings(action="ignore"):  # of a disconnected graph
                SpectralEmbedding(3, n_neighbors=8).fit_transform(np.array(self._thumbnails))


def decode_video(path: Path) -> None:
    """Decode on one thread, with no color conversion or scaling: a lower bound for any program."""
    with av.open(path.resolve()) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass


def run_opencv_pipeline(path: Path) -> None:
    """The "expert's script": OpenCV capture, DIS ultrafast, NumPy running sums and scikit-learn."""
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    window: deque[tuple[float, np.ndarray]] = deque()  # (energy, image)
    embedder, previous_gray = SpectralEmbedder(), None
    for index, image in enumerate(_read_images(path)):
        if image.shape[1] > ANALYSIS_WIDTH:
            size = (ANALYSIS_WIDTH, round(image.shape[0] * ANALYSIS_WIDTH / image.shape[1]))
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        if previous_gray is None:
            energy, running_sum = 0.0, np.zeros(image.shape, np.int32)
        else:
            energy = cv2.norm(dis.calc(previous_gray, gray, NO_ARRAY), cv2.NORM_L2SQR)
        previous_gray = gray
        window.append((energy, image))
        running_sum += image
        if len(window) > WINDOW_FRAMES:
            running_sum -= window.popleft()[1]
        if (index + 1) % STRIDE_FRAMES == 0:
            top_image = max(window, key=lambda entry: entry[0])[1]
            _normalize_min_max(len(window) * top_image.astype(np.int32) - running_sum)
        embedder.push(gray)


def summarize_with_farneback(input_directory: Path, output_directory: Path) -> None:
    """Write an FPI of each clip as the paper defines it, with Farnebäck's flow and NumPy."""
    for path in input_directory.iterdir():
        images = list(_read_images(path))
        grays = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in images]
        energies = [0.0]
        for first, second in pairwise(grays):
            field = cv2.calcOpticalFlowFarneback(first, second, NO_ARRAY, 0.5, 3, 15, 3, 5, 1.2, 0)
            energies.append(cv2.norm(field, cv2.NORM_L2SQR))
        summary = images[np.argmax(energies)] - np.mean(images, axis=0, dtype=np.float32)
        cv2.imwrite(str(output_directory / f"{path.stem}.png"), _normalize_min_max(summary))


def _read_images(path: Path) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    while (image := capture.read()[1]) is not None:
        yield image


def _normalize_min_max(values: np.ndarray) -> np.ndarray:
    return cv2.normalize(values, NO_ARRAY, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
