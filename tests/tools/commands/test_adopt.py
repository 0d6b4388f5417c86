import subprocess
import sys

import pytest

from flowprofile.stream.classify.metadata import read_model_metadata
from flowprofile.stream.errors import InputError
from flowprofile.tools.commands.summarize import summarize
from flowprofile.tools.training.adoption import adopt_model
from support.command import parse_headers, run_flowprofile
from support.models import WEIGHTS, create_onnx_model, write_class_directories

pytestmark = [pytest.mark.onnxruntime, pytest.mark.slow]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("adopt")
    write_class_directories(root / "clips", clip_count=2, frame_count=51)
    summarize([str(root / "clips")], root / "whole", r=2)
    return root


@pytest.fixture
def run_adopt(root, tmp_path):
    def run_adopt(model=None, labels="red\nblue", size=None):
        (tmp_path / "in.onnx").write_bytes((model or create_onnx_model()).SerializeToString())
        (tmp_path / "labels.txt").write_bytes(labels.encode())
        paths = tmp_path / "in.onnx", tmp_path / "labels.txt", root / "whole"
        (tmp_path / "out.onnx").write_bytes(
            adopt_model(*paths, size=size, preprocessing_options={}, threshold=0)
        )
        return read_model_metadata(tmp_path / "out.onnx")

    return run_adopt


def test_adopted_model_labels_a_run(root):
    (root / "theirs.onnx").write_bytes(
        create_onnx_model((1, 32, 32, 3), last="Softmax").SerializeToString()
    )
    (root / "labels.txt").write_text("red\nblue\n")
    summarize([str(root / "clips")], root / "sliding", window="20", stride="10")
    rejected = run_flowprofile("run", "clips/blue/0.mp4", "--classifier", "theirs.onnx", cwd=root)
    assert rejected.returncode == 1 and "flowprofile adopt" in rejected.stderr
    flags = ["--labels", "labels.txt", "--manifest", "sliding/manifest.jsonl", "-o", "ours.onnx"]
    result = run_flowprofile("adopt", "theirs.onnx", *flags, cwd=root)
    assert "directory for 24 of 24" in result.stderr

    run = ["run", "clips/blue/0.mp4", "--classifier", "ours.onnx"]
    labels = parse_headers(run_flowprofile(*run, "--jsonl", cwd=root).stdout, "label")
    assert [header["label"] for header in labels] == ["blue"] * 6 + [None]
    assert (labels[3]["first"], labels[3]["last"]) == (20, 39)
    assert "labels: blue 100%" in run_flowprofile(*run, cwd=root).stderr
    conflict = run_flowprofile(*run, "--window", 64, cwd=root)
    assert conflict.returncode == 1 and "trained with window 20, not 64" in conflict.stderr


def test_window_is_median_duration_of_whole_clips(run_adopt):
    options = run_adopt().summaries
    assert (options.r, options.window, options.stride) == (2, "2s", "0.5s")


@pytest.mark.parametrize(
    "labels", ["\ufeffred\r\nblue \r\n\r\n", "red, blue", '["red", "blue"]', "red\rblue"]
)
def test_accepts_common_label_file_formats(run_adopt, labels):
    assert run_adopt(labels=labels).labels == ("red", "blue")


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, "logits"),
        ({"last": "Softmax"}, "probabilities"),
        ({"last": "Sigmoid"}, "probabilities"),
        ({"last": "Sigmoid", "weights": WEIGHTS[:, 1:]}, "probabilities"),
        ({"weights": WEIGHTS[:, 1:]}, "logits"),
    ],
)
def test_distinguishes_probabilities_from_logits(run_adopt, options, expected):
    assert run_adopt(create_onnx_model(**options)).outputs == expected


def test_log_reveals_wrong_label_order(run_adopt, caplog):
    with caplog.at_level("INFO", "flowprofile"):
        run_adopt(labels="blue\nred")
    assert "directory for 0 of 4" in caplog.text


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"labels": "a\nb\nc"}, "has 3 labels, but .* has 2 outputs"),
        ({"model": create_onnx_model(("n", 3, "h", "w"))}, "--size"),
        ({"size": 99}, "drop --size"),
    ],
)
def test_rejects_arguments_that_do_not_match_model(run_adopt, arguments, message):
    with pytest.raises(InputError, match=message):
        run_adopt(**arguments)


@pytest.mark.parametrize(
    "missing_module, arguments, extra",
    [
        ("torch", "train clips -o m.onnx", "train"),
        ("onnxruntime", "train clips -o m.onnx", "train"),
        ("charset_normalizer", "train clips -o m.onnx", "train"),
        ("sklearn", "reproduce clips", "train"),
        ("onnxruntime", "run clips/red/0.mp4 --classifier whole/manifest.jsonl", "classify"),
    ],
)
def test_error_names_missing_extra(root, missing_module, arguments, extra):
    code = f"""
import sys
class ImportBlocker:
    def find_spec(self, name, *rest):
        if name == {missing_module!r}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker())
from flowprofile.tools.cli import main
main()
"""
    command = [sys.executable, "-c", code, *arguments.split()]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f'pip install ".[{extra}]"' in result.stderr.splitlines()[-1]
