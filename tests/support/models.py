"""Minimal ONNX classifiers, and clips for them to classify."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from flowprofile.stream.classify.metadata import ModelMetadata, serialize_model
from flowprofile.stream.classify.preprocessing import Preprocessing
from flowprofile.stream.offline import SummaryOptions

from .clips import write_clip

COLORS = {"red": (250, 40, 40), "blue": (40, 40, 250), "green": (40, 250, 40)}
SUMMARY_OPTIONS = SummaryOptions("fpi", 1, 640, "fast", "1s", "0.5s")
WEIGHTS = np.array([[1, -1], [0, 0], [-1, 1]], np.float32)  # (RGB, classes): red against blue


def _create_textures(rng):
    """Return a gray (96, 128, 3) uint8 background, and the (20, 20, 1) gains of a square."""
    background = np.kron(rng.integers(90, 120, (12, 16, 1)), np.ones((8, 8, 3))).astype(np.uint8)
    return background, np.kron(rng.uniform(0.7, 1, (5, 5, 1)), np.ones((4, 4, 1)))


def generate_colored_square(color, count, *, seed=0, still_count=0):
    """Yield `count` images of an oscillating square, and `still_count` of it at rest."""
    rng = np.random.default_rng(seed)
    background, gains = _create_textures(rng)
    top, start = rng.integers(10, 60, 2)
    for index in [*range(count), *[count - 1] * still_count]:
        left = abs((start + 3 * index) % 200 - 100)
        image = background.copy()
        image[top : top + 20, left : left + 20] = gains * COLORS[color]
        yield image


def write_visits(path, *colors):
    """Write a clip in which a square of each color crosses. It ends during the last crossing."""
    background, gains = _create_textures(np.random.default_rng(0))
    images = []
    for color in colors:
        images += [background] * (150 if images else 50)
        for left in range(0, 108, 2):
            images.append(background.copy())
            images[-1][40:60, left : left + 20] = gains * COLORS[color]
    return write_clip(path, images)


def write_class_directories(root, colors=("red", "blue"), *, clip_count=3, frame_count=30):
    """Write a directory of clips for each color, and return `root`."""
    for class_index, color in enumerate(colors):
        (root / color).mkdir(parents=True)
        for clip_index in range(clip_count):
            images = generate_colored_square(
                color, frame_count, seed=100 * class_index + clip_index
            )
            write_clip(root / color / f"{clip_index}.mp4", images)
    return root


def create_onnx_model(
    shape=("n", 3, 16, 16), input_type=TensorProto.FLOAT, *, weights=WEIGHTS, last="Identity"
):
    """Return a model without metadata: global max pooling, `weights`, and the operator `last`."""
    axes = [1, 2] if shape[-1] == 3 else [2, 3]
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("ReduceMax", ["floats"], ["peaks"], axes=axes, keepdims=0),
            helper.make_node("MatMul", ["peaks", "weights"], ["logits"]),
            helper.make_node(last, ["logits"], ["out"]),
        ],
        "colors",
        [helper.make_tensor_value_info("images", input_type, shape)],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, [shape[0], weights.shape[1]])],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def write_model(path, model=None, **fields):
    """Write a model with the labels "red" and "blue". `fields` override its metadata."""
    defaults = {
        "labels": ("red", "blue"),
        "summaries": SUMMARY_OPTIONS,
        "preparation": Preprocessing(16, 16),
    }
    metadata = ModelMetadata(**defaults | fields)
    path.write_bytes(serialize_model(model or create_onnx_model(), metadata))
    return path
