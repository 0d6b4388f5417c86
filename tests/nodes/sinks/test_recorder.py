"""The recorder: PNG encoding, atomic writes and the size cap."""

import errno
import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from flowprofile.nodes import Message, Settings
from flowprofile.nodes.core import filesystem
from flowprofile.nodes.sinks import recorder as recorder_module
from flowprofile.nodes.sinks.recorder import RecorderNode
from flowprofile.stream.imaging.codecs import encode_png

NOISE = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
FIVE_IMAGES_GB = 5.5 * len(encode_png(NOISE)) / 1e9


def open_recorder(directory, **options):
    node = RecorderNode()
    node.configure(Settings(out=directory, **options))
    node.open()
    return node


def make_summary(last=7, *, camera="door", live=False, still=False, image=NOISE):
    header = {"kind": "fpi", "camera": camera, "last": last, "still": still}
    return Message(header, {"image": image}, live=live)


def list_files(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("image", [NOISE, NOISE[:1, :1], NOISE[::2, ::-3], NOISE[:, :1]])
def test_pillow_decodes_the_png(image):
    data = encode_png(image, title="Küche/1.png")
    Image.open(io.BytesIO(data)).verify()
    decoded = Image.open(io.BytesIO(data))
    assert decoded.info["Title"] == "Küche/1.png"
    np.testing.assert_array_equal(decoded, image)


@pytest.mark.slow
def test_png_bytes_do_not_depend_on_the_thread():
    """The compressor's address depends on the thread, and once affected 1 in 1000 such images."""
    images = np.tile(
        np.random.default_rng(0).integers(0, 256, (20_000, 1, 64, 3), np.uint8), (3, 1)
    )
    expected = list(map(encode_png, images))
    with ThreadPoolExecutor(1) as thread:
        actual = thread.submit(list, map(encode_png, images)).result()
    assert sum(first != second for first, second in zip(expected, actual, strict=True)) == 0


def test_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def fail_to_replace(self, target):
        assert not target.exists()
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Path, "replace", fail_to_replace)
    assert open_recorder(tmp_path).save_summary(make_summary()) is None
    assert list_files(tmp_path) == set()


def test_no_file_is_overwritten_when_the_clock_is_frozen(tmp_path, monkeypatch):
    noon = datetime(2030, 1, 2, 12, tzinfo=UTC)
    monkeypatch.setattr(recorder_module, "datetime", SimpleNamespace(now=lambda zone: noon))
    first = open_recorder(tmp_path).save_summary(make_summary())
    assert first == tmp_path / "door/20300102-120000.000Z_000007.png"
    first.write_text("mine now")
    second = open_recorder(tmp_path).save_summary(make_summary())
    assert first.read_text() == "mine now"
    np.testing.assert_array_equal(Image.open(second), NOISE)


def test_only_live_still_windows_are_skipped(tmp_path):
    node = open_recorder(tmp_path)
    assert node.save_summary(make_summary(live=True, still=True)) is None
    assert {
        node.save_summary(make_summary(still=True)),
        node.save_summary(make_summary(live=True)),
    } == list_files(tmp_path)


def test_looping_file_is_capped_like_a_live_camera(tmp_path):
    node = open_recorder(tmp_path, loop=True, cameras={"door": "a.mp4"}, out_max_gb=FIVE_IMAGES_GB)
    saved = [node.save_summary(make_summary(last)) for last in range(9)]
    assert list_files(tmp_path) == set(saved[-5:])


@pytest.mark.parametrize("camera", ["..", "../up", "/tmp/up", "a\0b", "x" * 999])
def test_untrusted_camera_name_stays_inside_the_directory(tmp_path, camera):
    path = open_recorder(tmp_path / "out").save_summary(make_summary(camera=camera))
    assert path.resolve().parent.parent == (tmp_path / "out").resolve()


@pytest.mark.parametrize("image", [NOISE[..., 0], NOISE / 255, NOISE[:0]])
def test_non_rgb_array_is_skipped(tmp_path, image):
    assert open_recorder(tmp_path).save_summary(make_summary(image=image)) is None


@pytest.mark.parametrize("queue_size", [2, 10_000])
def test_size_cap_keeps_the_newest_images_across_runs(tmp_path, monkeypatch, queue_size):
    monkeypatch.setattr(recorder_module, "EVICTION_QUEUE_SIZE", queue_size)
    saved = []
    for _ in range(2):
        node = open_recorder(tmp_path, out_max_gb=FIVE_IMAGES_GB)
        for _ in range(12):
            saved.append(
                node.save_summary(make_summary(len(saved), camera="ab"[len(saved) % 2], live=True))
            )
            assert list_files(tmp_path) == set(saved[-5:])


def test_size_cap_deletes_only_unmodified_live_images(tmp_path):
    node = open_recorder(tmp_path, out_max_gb=FIVE_IMAGES_GB)
    oldest = node.save_summary(make_summary(0, live=True))
    (tmp_path / "keep").mkdir()
    protected = {
        node.save_summary(make_summary(0)),
        shutil.copy(oldest, tmp_path / "keep" / oldest.name),
        shutil.copy(oldest, oldest.with_name("renamed.png")),
        shutil.copy(oldest, oldest.with_name("live_20000101-000000.000Z_000001.png")),
    }
    saved = [node.save_summary(make_summary(last, live=True)) for last in range(1, 30)]
    assert list_files(tmp_path) == protected | set(saved[-5:])


def test_full_disk_is_reported_and_writing_resumes(tmp_path, monkeypatch):
    usage = SimpleNamespace(total=10**11, free=filesystem.RESERVE_BYTES + 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: usage)
    node, warnings = open_recorder(tmp_path), []
    node.send = lambda message: warnings.append((message.camera, message.header["text"]))
    assert [node.save_summary(make_summary(live=live)) for live in (True, True, False)] == [
        None
    ] * 3
    usage.free += 10**6
    assert {node.save_summary(make_summary())} == list_files(tmp_path)
    expected_text = "images are not being saved: the disk is full (250 MB are kept free)"
    assert warnings == [("door", expected_text), ("door", None)]
    assert node.lost_image_count == 1


def test_removed_output_directory_is_recreated(tmp_path):
    node = open_recorder(tmp_path / "out")
    node.save_summary(make_summary(live=True))
    shutil.rmtree(tmp_path / "out")
    assert {node.save_summary(make_summary(live=True))} == list_files(tmp_path)
