import shutil

import numpy as np
import pytest
import torch

from flowprofile.stream.classify.classifier import Classifier
from flowprofile.stream.classify.metadata import read_model_metadata
from flowprofile.stream.errors import InputError
from flowprofile.stream.learn.backbone import Backbone
from flowprofile.stream.learn.fine_tuning import fine_tune_backbone
from flowprofile.stream.learn.linear_head import fit_head
from support.clips import write_clip
from support.command import parse_headers, run_flowprofile
from support.models import generate_colored_square

pytestmark = pytest.mark.slow


def classify_new_clip(model, color):
    """Return the labels that `run` gives to an unseen clip, at a different frame rate."""
    clip = write_clip(
        model.with_name("new.mp4"), generate_colored_square(color, 60, seed=999), fps=30
    )
    result = run_flowprofile("run", clip, "--classifier", model, "--jsonl")
    return [header["label"] for header in parse_headers(result.stdout, "label")]


def test_trains_and_runs_with_default_backbone_from_hub(clips, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "300")  # the client fails on a timeout over 24 days
    result = run_flowprofile("train", clips, "-o", tmp_path / "m.onnx")
    assert result.returncode == 0, result.stderr
    assert "Accuracy: 100.0%" in result.stdout and "12 of 12 clips" in result.stdout
    assert "\n2 green  0  4  0\n" in result.stdout
    assert "Warning" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Saved")
    metadata = read_model_metadata(tmp_path / "m.onnx")
    assert metadata.labels == ("blue", "green", "red")
    assert (metadata.summaries.window, metadata.preparation.height) == ("1s", 168)
    assert 1 / 3 < metadata.threshold <= 0.9
    assert classify_new_clip(tmp_path / "m.onnx", "green")[-2:] == ["green", None]
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


def test_trains_from_table_with_groups_still_clips_and_custom_settings(
    clips, run_in_process, tmp_path
):
    still = [*generate_colored_square("red", 1)] * 20
    rows = [f"{path};{path.parent.name};{path.stem}" for path in clips.glob("*/*.mp4")]
    for index, label in enumerate(["red", "empty", "empty"]):
        rows.append(f"{write_clip(tmp_path / f'{index}.mp4', still[index:])};{label};{index}")
    (tmp_path / "t.csv").write_text("\n".join(["Path;Label;Group", *rows]), encoding="utf-8-sig")
    result = run_in_process(
        "train", tmp_path / "t.csv", "-o", tmp_path / "m.onnx", "--window", "0.8s", "-r", 2
    )
    assert "12 of 13 clips, with 4 whole groups held out in 4 folds" in result.stdout
    assert "still" in result.stdout and "Leaving out 'empty'" in result.log
    metadata = read_model_metadata(tmp_path / "m.onnx")
    assert metadata.labels == ("blue", "green", "red")
    options = metadata.summaries
    assert (options.r, options.window, options.stride) == (2, "0.8s", "0.2s")


@pytest.mark.parametrize(
    "flags, ignores_color", [([], True), (["--colour"], False), (["--method", "max"], False)]
)
def test_gray_model_ignores_color_shared_by_classes(run_in_process, tmp_path, flags, ignores_color):
    for index, color in enumerate(["red", "blue", "green"]):
        images = np.array([*generate_colored_square(color, 30, seed=index)])
        for name, oriented_images in [("across", images), ("down", images.swapaxes(1, 2).copy())]:
            (tmp_path / name).mkdir(exist_ok=True)
            write_clip(tmp_path / name / f"{index}.mp4", oriented_images)
    run_in_process("train", tmp_path, "-o", tmp_path / "m.onnx", "--fit", "whole", *flags)
    image = next(generate_colored_square("red", 1))[:32, :32].copy()
    image[8:24, 8:24] = (250, 40, 40)
    red, blue = Classifier(tmp_path / "m.onnx").logits([image, image[..., ::-1].copy()])
    assert np.allclose(red, blue, rtol=1e-3, atol=1e-3) == ignores_color


def test_fine_tuned_model_labels_a_run(clips, run_in_process, tmp_path):
    result = run_in_process(
        "train", clips, "-o", tmp_path / "m.onnx", "--fine-tune", 2, "--folds", 2
    )
    assert "6 of 6 clips, with whole clips held out in one fold" in result.stdout
    assert classify_new_clip(tmp_path / "m.onnx", "blue")[-2:] == ["blue", None]


def test_fine_tuning_lowers_loss_without_modifying_original(tiny_backbone):
    backbone = Backbone(tiny_backbone, size=32, fit="whole", device="cpu")
    labels = np.arange(16) % 2
    images = np.random.default_rng(0).integers(256, size=(16, 1, 1, 1, 3), dtype=np.uint8)
    images = images.repeat(32, 2).repeat(32, 3)
    before = backbone.extract_features(images[:, 0])
    head = fit_head(list(before[:, None]), labels, 2)
    tuned_backbone = fine_tune_backbone(
        backbone, head, images.__getitem__, labels, epochs=20, on_progress=lambda _: None
    )
    losses = [
        torch.nn.functional.cross_entropy(torch.tensor(head(features)), torch.tensor(labels))
        for features in (before, tuned_backbone.extract_features(images[:, 0]))
    ]
    assert losses[1] < losses[0]
    np.testing.assert_array_equal(backbone.extract_features(images[:, 0]), before)


@pytest.mark.parametrize(
    "name, message", [("resnet1", "no model"), ("local-dir:gone", "cannot load")]
)
def test_invalid_backbone_raises_input_error(name, message):
    with pytest.raises(InputError, match=message):
        Backbone(name, size=32, fit="whole")


def test_failure_keeps_existing_model(clips, tiny_backbone, tmp_path):
    shutil.copytree(clips, tmp_path / "clips")
    (tmp_path / "clips/red/broken.mp4").write_bytes(b"no video")
    (tmp_path / "m.onnx").write_bytes(b"old")
    result = run_flowprofile(
        "train", tmp_path / "clips", "-o", tmp_path / "m.onnx", "--backbone", tiny_backbone
    )
    assert result.returncode == 1 and "broken.mp4" in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert (tmp_path / "m.onnx").read_bytes() == b"old"
