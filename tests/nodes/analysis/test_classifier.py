"""The classifier node: smoothing, clearing, batching, and the settings that a model defines."""

import itertools
import os
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from flowprofile.nodes import Message, Pipeline, Settings, load_settings
from flowprofile.nodes.analysis.classifier import ClassifierNode
from flowprofile.nodes.core.errors import SettingsError
from flowprofile.stream import Frame
from flowprofile.stream.classify.metadata import read_model_metadata
from flowprofile.stream.classify.onnx_model import OnnxModel
from flowprofile.stream.classify.preprocessing import Preprocessing
from flowprofile.stream.learn.windows import extract_moving_windows
from flowprofile.stream.offline import ExecutionOptions, SummaryOptions
from support.clips import write_clip
from support.models import COLORS, generate_colored_square, write_model

pytestmark = pytest.mark.onnxruntime

PUSH_INTERVAL_S = 0.001  # paces a live source, so that the flow node drops few frames


def call_before(monkeypatch, method_name, callback):
    """Make the `OnnxModel` method call `callback` with its first argument before it runs."""
    method = getattr(OnnxModel, method_name)

    def wrapper(self, first_argument, *arguments):
        callback(first_argument)
        return method(self, first_argument, *arguments)

    monkeypatch.setattr(OnnxModel, method_name, wrapper)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "m.onnx", threshold=0.7)


@pytest.fixture
def batches(monkeypatch):
    """Every batch of images that reaches a model."""
    recorded = []
    call_before(monkeypatch, "__call__", recorded.append)
    return recorded


@pytest.fixture
def node(model):
    """A configured node, whose output is in `sent`."""
    with closing(ClassifierNode()) as node:
        node.sent = []
        node.attach_context(SimpleNamespace(send=node.sent.extend))
        node.configure(Settings(classifier=model))
        yield node


def create_message(kind, time_s, camera, segment, live, arrays=None, **fields):
    position = {"camera": camera, "segment": segment, "last": int(25 * time_s), "time_s": time_s}
    return Message({"kind": kind, **position, "wall_s": 0, **fields}, arrays, live=live)


def create_window(color, time_s, camera="a", segment="one", live=False):
    """Return an `fpi` message of one `color`, or without motion if that is "still"."""
    arrays = {"image": np.full((4, 4, 3), COLORS.get(color, 128), np.uint8)}
    is_still = color == "still"
    return create_message("fpi", time_s, camera, segment, live, arrays, first=0, still=is_still)


def format_labels(messages):
    """Return each label or, for a null label, its reason in parentheses."""
    return [message.header["label"] or f"({message.header['reason']})" for message in messages]


def collect_labels(settings):
    pipeline = Pipeline(settings)
    labels = pipeline.subscribe("label/")
    with pipeline:
        return list(labels)


def test_one_outlier_window_does_not_change_the_label(node):
    colors = ["red"] * 3 + ["blue"] + ["red"] * 3 + ["blue"] * 3
    node.process([create_window(color, index / 2) for index, color in enumerate(colors)])
    assert format_labels(node.sent) == ["red"] * 8 + ["unknown", "blue"]


def test_still_windows_clear_the_label_once_and_are_not_classified(node, batches):
    colors = ["still", "red", "red", "still", "still", "blue"]
    node.process([create_window(color, index / 4) for index, color in enumerate(colors)])
    node.end("a")
    node.end("a")
    assert format_labels(node.sent) == ["red", "red", "(still)", "blue", "(ended)"]
    assert [*map(len, batches)] == [3]


def test_a_new_segment_resets_the_smoothing(node):
    node.process([create_window("red", 0), create_window("red", 0.5)])
    node.process([create_window("blue", 1, segment="two")])
    assert format_labels(node.sent) == ["red", "red", "blue"]


def test_offline_clears_the_label_and_a_late_window_does_not_restore_it(node):
    offline = create_message("status", 0, "a", "one", True, state="offline")
    late = create_window("red", 1, live=True)
    reconnected = create_window("blue", 9, segment="two", live=True)
    for message in [create_window("red", 0, live=True), offline, late, offline, reconnected]:
        node.process([message])
    assert format_labels(node.sent) == ["red", "(offline)", "blue"]


def test_live_cameras_share_a_batch_of_their_newest_windows(node, batches):
    windows = itertools.product((1, 2, 3), "abc")
    node.process([create_window("red", time_s, camera, live=True) for time_s, camera in windows])
    actual = [(message.camera, message.header["time_s"]) for message in node.sent]
    assert actual == [("a", 3), ("b", 3), ("c", 3)]
    assert [*map(len, batches)] == [3]


def test_only_the_inference_thread_runs_at_a_lower_priority(node, monkeypatch):
    base_niceness, actual = os.nice(0), []
    call_before(monkeypatch, "__call__", lambda _: actual.append(os.nice(0)))
    node.process([create_window("red", 0)])
    assert actual == [min(19, base_niceness + 10) if sys.platform == "linux" else base_niceness]
    assert os.nice(0) == base_niceness


@pytest.mark.parametrize(("core_count", "expected"), [(1, 1), (6, 3), (64, 4)])
def test_the_model_uses_half_of_the_usable_cores(model, monkeypatch, core_count, expected):
    sessions = []
    call_before(monkeypatch, "__init__", sessions.append)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    with closing(ClassifierNode()) as node:
        node.configure(Settings(classifier=model))
    actual = [session.get_session_options().intra_op_num_threads for session in sessions]
    assert actual == [expected]


def test_every_window_of_a_file_is_labelled(node):
    node.process([create_window("red", time_s) for time_s in range(20)])
    assert [message.header["time_s"] for message in node.sent] == list(range(20))


def test_a_reload_loads_the_model_only_if_its_file_changed(node, model):
    node.process([create_window("red", 0)])
    node.configure(Settings(classifier=model))
    node.process([create_window("red", 0.5)])
    node.configure(Settings(classifier=write_model(model, labels=("rouge", "bleu"))))
    node.process([create_window("blue", 1)])
    assert format_labels(node.sent) == ["red", "red", "(reloaded)", "bleu"]


@pytest.mark.parametrize(
    "placement",
    [{}, pytest.param({"classifier": "process", "fpi": "process"}, marks=pytest.mark.slow)],
)
def test_a_pipeline_labels_each_camera(tmp_path, model, placement):
    clips = {
        color: write_clip(
            tmp_path / f"{color}.mp4", generate_colored_square(color, 50, still_count=count)
        )
        for color, count in [("red", 0), ("blue", 75)]
    }
    labels = collect_labels(Settings(cameras=clips, classifier=model, nodes=placement))
    red = format_labels(message for message in labels if message.camera == "red")
    blue = format_labels(message for message in labels if message.camera == "blue")
    assert red == ["red"] * 4 + ["(ended)"]
    assert set(blue[:-1]) == {"blue"} and blue[-1] == "(still)"


@pytest.mark.parametrize(
    ("options", "fps"),
    [
        (SummaryOptions("fpi", 1, 640, "fast", "1s", "0.5s"), 25),
        (SummaryOptions("fpi", 3, 96, "balanced", "0.9s", "0.3s"), 30),
        (SummaryOptions("dynamic", 1, 640, "fast", "16", "8"), 10),
    ],
)
def test_pipeline_images_equal_training_images(tmp_path, batches, options, fps):
    before_cut = generate_colored_square("red", 43, still_count=40)
    after_cut = (255 - image for image in generate_colored_square("blue", 31, seed=5))
    clip = write_clip(tmp_path / "a.mp4", itertools.chain(before_cut, after_cut), fps=fps)
    preprocessing = Preprocessing(16, 16, "motion")
    model = write_model(tmp_path / "m.onnx", summaries=options, preparation=preprocessing)
    metadata = read_model_metadata(model)
    expected = extract_moving_windows(
        clip, metadata.summaries, metadata.preparation, ExecutionOptions()
    )
    labels = collect_labels(Settings(cameras={"a": clip}, classifier=model))
    assert len(expected.images) > 5
    np.testing.assert_array_equal(np.concatenate(batches), expected.images)
    times_s = [message.header["time_s"] for message in labels if message.header["label"]]
    assert times_s == list(expected.times_s)


@pytest.mark.slow
def test_a_blocked_model_does_not_block_a_live_pipeline(model, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def block_inference(_):
        entered.set()
        released.wait()

    call_before(monkeypatch, "__call__", block_inference)
    with Pipeline(Settings(classifier=model, realtime=True)) as pipeline:
        try:
            for index, image in enumerate(generate_colored_square("red", 1_000_000)):
                pipeline.push(Frame(image, index / 25))
                if index % 25 == 24 and entered.is_set() and pipeline.counts()["fpi"].sent > 40:
                    break
                time.sleep(PUSH_INTERVAL_S)
        finally:
            released.set()
    window_count = pipeline.counts()["fpi"].sent
    assert window_count > 40 and 1 <= pipeline.counts()["classifier"].sent < window_count / 2


def test_the_model_defines_the_summary_settings(tmp_path):
    write_model(tmp_path / "m.onnx", summaries=SummaryOptions("fpi", 3, 320, "fine", "2s", "0.5s"))
    (tmp_path / "a.toml").write_text('classifier = "m.onnx"\n[cameras.door]\nsource = "a.mp4"')
    door = load_settings(tmp_path / "a.toml").get_camera("door")
    actual = door.r, door.width, door.flow, door.window, door.stride
    assert actual == (3, 320, "fine", "2s", "0.5s")


@pytest.mark.parametrize(
    "options", [{"window": 64}, {"r": 2}, {"method": "max"}, {"stride": 8}, {"stride": "0.3s"}]
)
def test_a_setting_that_conflicts_with_the_model_is_named(model, options):
    ((name, value),) = options.items()
    pattern = f"trained with {name} .*, not {value}"
    with pytest.raises(SettingsError, match=pattern):
        Settings(classifier=model, **options)
    with pytest.raises(SettingsError, match=f"camera 'door'.*{pattern}"):
        Settings(classifier=model, cameras={"door": options})


def test_settings_that_give_the_same_images_do_not_conflict(model):
    assert Settings(classifier=model, window="1.0s", r="1", stride="0.25s").stride == "0.25s"


def test_a_reload_cannot_add_a_classifier(model):
    settings = Settings(classifier=model)
    with (
        Pipeline(replace(settings, classifier=None)) as pipeline,
        pytest.raises(SettingsError, match="classifier cannot be turned on or off"),
    ):
        pipeline.reload(settings)
