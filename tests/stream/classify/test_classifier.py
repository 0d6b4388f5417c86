"""`Classifier`, its model files and their metadata, and label selection."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

from flowprofile.stream import Classifier
from flowprofile.stream.classify.classifier import LogitSmoother, select_label, softmax
from flowprofile.stream.classify.metadata import ModelMetadata, read_model_metadata
from flowprofile.stream.classify.preprocessing import Preprocessing
from flowprofile.stream.errors import InputError
from support.models import SUMMARY_OPTIONS, WEIGHTS, create_onnx_model, write_model

pytestmark = pytest.mark.onnxruntime

IMAGES = np.random.default_rng(0).integers(256, size=(5, 1, 1, 3), dtype=np.uint8).repeat(9, 1)
LOGITS = (IMAGES[:, 0, 0] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225] @ WEIGHTS


@pytest.mark.parametrize("input_type", [TensorProto.FLOAT, TensorProto.FLOAT16])
@pytest.mark.parametrize(
    "shape",
    [("n", 3, 16, 16), (1, 3, 16, 16), (2, 16, 16, 3), ("n", 3, "h", "w"), ("n", "h", "w", 3)],
)
def test_every_layout_gives_the_same_logits(tmp_path, shape, input_type):
    classifier = Classifier(write_model(tmp_path / "m.onnx", create_onnx_model(shape, input_type)))
    np.testing.assert_allclose(classifier.logits(IMAGES), LOGITS, atol=0.01)


def test_a_uint8_model_receives_unnormalized_pixels(tmp_path):
    classifier = Classifier(
        write_model(tmp_path / "m.onnx", create_onnx_model(input_type=TensorProto.UINT8))
    )
    np.testing.assert_array_equal(classifier.logits(IMAGES), IMAGES[:, 0, 0] @ WEIGHTS)


@pytest.mark.parametrize(
    "weights, last, outputs",
    [
        (WEIGHTS, "Softmax", "probabilities"),
        (2 * WEIGHTS[:, 1:], "Sigmoid", "probabilities"),
        (2 * WEIGHTS[:, 1:], "Identity", "logits"),
    ],
)
def test_every_form_of_output_gives_the_same_scores(tmp_path, weights, last, outputs):
    path = write_model(
        tmp_path / "m.onnx", create_onnx_model(weights=weights, last=last), outputs=outputs
    )
    np.testing.assert_allclose(softmax(Classifier(path).logits(IMAGES)), softmax(LOGITS), atol=1e-5)


def test_cached_metadata_is_reread_when_the_file_changes(tmp_path):
    path = write_model(tmp_path / "m.onnx", labels=("a", "ü <b>"), threshold=0.7)
    assert read_model_metadata(path) == ModelMetadata(
        ("a", "ü <b>"), SUMMARY_OPTIONS, Preprocessing(16, 16), 0.7
    )
    assert read_model_metadata(write_model(path)).labels == ("red", "blue")


def serialize_newer_model():
    model = create_onnx_model()
    helper.set_model_props(model, {"flowprofile": '{"format": 2}'})
    return model.SerializeToString()


@pytest.mark.parametrize(
    "content, expected_text",
    [
        (None, "no such model file"),
        (b"", "not a usable ONNX model"),
        (b"PK\3\4 a checkpoint", "not a usable ONNX model"),
        (create_onnx_model().SerializeToString(), "flowprofile adopt"),
        (serialize_newer_model(), "this version cannot use"),
    ],
    ids=["missing", "empty", "not onnx", "no metadata", "newer format"],
)
@pytest.mark.parametrize("load", [read_model_metadata, Classifier])
def test_an_invalid_file_raises_a_one_line_error(tmp_path, capfd, load, content, expected_text):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=rf"m\.onnx.*{expected_text}[^\n]*\Z"):
        load(tmp_path / "m.onnx")
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_runs_without_pytorch_and_without_telemetry(tmp_path):
    code = """
import os, sys, numpy
class ImportGuard:
    def find_spec(self, name, *rest):
        assert name != "torch"
        if name == "onnxruntime" and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            sys.exit("telemetry is on")
sys.meta_path.insert(0, ImportGuard())
import flowprofile.nodes.analysis.classifier as node
print(node.Classifier(sys.argv[1]).logits([numpy.zeros((9, 9, 3), "u1")]).shape)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    command = [sys.executable, "-c", code, write_model(tmp_path / "m.onnx")]
    assert subprocess.check_output(command, env=environment, text=True) == "(1, 2)\n"


def test_smoothing_spans_a_duration_and_not_a_window_count():
    smoother = LogitSmoother(2)
    times_s = [0.48, 0.96, 1.48, 1.96, 2.47, 9, 1]
    actual = [
        smoother.add_logits(time_s, np.array([index]))[0] for index, time_s in enumerate(times_s)
    ]
    assert actual == [0, 0.5, 1, 1.5, 2.5, 5, 6]


def test_a_low_or_nan_score_selects_unknown():
    metadata = ModelMetadata(("a", "b"), SUMMARY_OPTIONS, Preprocessing(1, 1), threshold=0.7)
    assert select_label(np.log([0.2, 0.8]), metadata) == ("b", pytest.approx(0.8))
    assert select_label(np.log([0.6, 0.4]), metadata) == ("unknown", pytest.approx(0.6))
    assert select_label(np.array([np.nan, 1]), metadata) == ("unknown", 0)
