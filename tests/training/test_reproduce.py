import numpy as np
import pytest

from flowprofile.stream import read_frames, summarize
from flowprofile.stream.learn.backbone import Backbone
from flowprofile.stream.learn.cross_validation import make_folds
from flowprofile.stream.offline import SummaryOptions
from flowprofile.tools.training.comparison import (
    VARIANTS,
    VARIANTS_BY_METHOD,
    VARIANTS_BY_R,
    VariantComparison,
    extract_variant_features,
)
from flowprofile.tools.training.readers import read_clip_set

pytestmark = pytest.mark.slow


def parse_table_rows(result):
    lines = [line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("| ")]
    return {cells[0].strip(): [cell.strip() for cell in cells[1:]] for cells in lines}


def test_variant_features_match_summarize(clips, tiny_backbone):
    backbone = Backbone(tiny_backbone, size=32, fit="whole", device="cpu")
    clip = clips / "red/0.mp4"
    (actual,) = extract_variant_features(
        [clip], SummaryOptions("fpi", 1, 640, "fast"), backbone, device="cpu", cores=1
    )
    images = [summarize(read_frames(clip), method=method, r=r) for method, r in VARIANTS]
    expected = backbone.extract_features(np.stack([*map(backbone.preprocessing.resize, images)]))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    assert len(np.unique(actual, axis=0)) == 9


def test_each_row_uses_features_of_its_variant(clips):
    clip_set = read_clip_set(clips, clips)
    features = np.zeros((12, len(VARIANTS), 3))
    for variant in [("eigen", 1), ("fpi", 4)]:
        features[:, VARIANTS.index(variant)] = np.eye(3)[clip_set.labels]
    comparison = VariantComparison(features, clip_set, make_folds(clip_set.labels, clip_set.groups))
    actual = comparison.estimate_accuracies(VARIANTS_BY_METHOD | VARIANTS_BY_R)
    assert [name for name, estimate in actual.items() if estimate.value > 0.5] == ["eigen", "4"]
    assert "| eigen | 100.0 (75.8 to 100.0) | +66.7 (" in str(comparison)


def test_prints_both_tables_and_saves_figure(clips, run_in_process, tmp_path):
    actual = parse_table_rows(run_in_process("reproduce", clips, "-o", tmp_path / "figure.png"))
    assert [*actual] == ["method", "---", "fpi", "dynamic", "eigen", "mean", "max", "r", *"12345"]
    assert actual["fpi"] == actual["1"]
    assert float(actual["fpi"][0].split()[0]) > 60  # chance is 33, and the backbone is untrained
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_split_files_select_test_clips(clips, run_in_process, tmp_path):
    names = [path.relative_to(clips).as_posix() for path in clips.glob("*/*.mp4")]
    (tmp_path / "trainlist01.txt").write_text(
        "".join(f"{name} 1\n" for name in names if "0." not in name)
    )
    (tmp_path / "testlist01.txt").write_text("".join(f"{name}\n" for name in names if "0." in name))
    result = run_in_process("reproduce", clips, "--splits", tmp_path)
    assert len(parse_table_rows(result)["fpi"][2].split()) == 1
    assert "on 3 held-out clips" in result.stdout
