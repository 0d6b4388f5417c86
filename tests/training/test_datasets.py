import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.dataset import LiveSummaryDataset
from flowprofile.stream import read_frames, summarize
from flowprofile.stream.classify.preprocessing import Preprocessing
from flowprofile.stream.errors import FlowprofileError, InputError
from flowprofile.stream.learn.dataset import SummaryDataset
from flowprofile.stream.learn.pytorch import convert_to_tensor
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions, generate_summaries
from support.clips import write_clip
from support.models import generate_colored_square

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

TIMEOUT_S = 200


def test_tensor_shares_memory_unless_array_is_read_only():
    image = np.zeros((4, 5, 3), np.uint8)
    assert convert_to_tensor(image).data_ptr() == image.ctypes.data
    assert convert_to_tensor(image).shape == (3, 4, 5)
    image.flags.writeable = False
    convert_to_tensor(image).add_(1)
    assert not image.any()


@pytest.mark.parametrize("worker_count, start_method", [(0, None), (3, "fork"), (2, "spawn")])
def test_yields_each_clip_once_for_any_worker_count(clips, worker_count, start_method):
    videos = sorted(clips.glob("*/*.mp4"))
    expected = [Preprocessing(48, 48).resize(summarize(read_frames(path), r=2)) for path in videos]
    dataset = SummaryDataset(videos, size=48, r=2)
    loader = DataLoader(
        dataset, 5, shuffle=True, num_workers=worker_count, multiprocessing_context=start_method
    )
    images, indices = map(torch.cat, zip(*loader, strict=True))
    assert sorted(indices.tolist()) == list(range(12))
    np.testing.assert_array_equal(images[indices.argsort()].permute(0, 2, 3, 1), expected)


def test_samples_windows_evenly_from_long_clip(tmp_path):
    source_images = [*generate_colored_square("red", 200), *generate_colored_square("blue", 200)]
    long_clip = write_clip(tmp_path / "long.mp4", source_images)
    still_clip = write_clip(tmp_path / "still.mp4", source_images[:1] * 9)
    options = {"window": 8, "stride": 4, "size": 32, "transform": lambda image: image / 255}
    (images, label), (still_images, _) = SummaryDataset([long_clip, still_clip], "ab", **options)
    assert (images.shape, label) == ((4, 3, 32, 32), "a")
    assert images.amax(dim=(2, 3)).argmax(dim=1).tolist() == [0, 0, 2, 2]
    assert still_images.shape == images.shape and (still_images == 128 / 255).all()


def test_constructor_rejects_invalid_arguments(clips):
    with pytest.raises(FlowprofileError, match=r"gone\.mp4"):
        SummaryDataset([clips / "gone.mp4"])
    with pytest.raises(InputError, match="2 labels for 1 videos"):
        SummaryDataset([clips / "red/0.mp4"], [0, 1])
    with pytest.raises(InputError, match="list of videos"):
        SummaryDataset(clips)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_live_dataset_yields_every_window_with_motion(tmp_path, worker_count):
    clip = write_clip(tmp_path / "a.mp4", generate_colored_square("red", 40, still_count=60))
    summaries = list(
        generate_summaries(
            clip, SummaryOptions("fpi", 1, 640, "fast", "16", "8"), ExecutionOptions()
        )
    )
    expected = [summary for summary in summaries if not summary.still]
    with Pipeline(
        Settings(cameras={"a": clip}, window=16, publish="tcp://127.0.0.1:*")
    ) as pipeline:
        dataset = LiveSummaryDataset(pipeline.address, timeout_s=TIMEOUT_S)
        ((images, metadata),) = DataLoader(dataset, 100, num_workers=worker_count)
    assert len(expected) < len(summaries)
    assert metadata["last"].tolist() == [summary.last for summary in expected]
    np.testing.assert_array_equal(
        images.permute(0, 2, 3, 1), [summary.image for summary in expected]
    )


def test_live_dataset_rejects_multiple_workers(tmp_path):
    loader = DataLoader(LiveSummaryDataset(f"ipc://{tmp_path}/none"), num_workers=2)
    with pytest.raises(InputError, match="num_workers"):
        next(iter(loader))
