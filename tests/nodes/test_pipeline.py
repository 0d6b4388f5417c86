"""The lossless path: files and pushed frames."""

import os
import re
import threading
from itertools import groupby
from pathlib import Path

import numpy as np
import psutil
import pytest

from flowprofile.nodes import Node, Pipeline, Settings
from flowprofile.nodes.core.errors import NodeError
from flowprofile.stream import (
    FlowprofileError,
    Frame,
    OnlineMKR,
    OpticalFlow,
    SlidingPool,
    read_frames,
)
from support.clips import generate_moving_square, write_clip
from support.pipelines import (
    BlockingNode,
    BrightnessNode,
    CollectorNode,
    FailingNode,
    assert_messages_equal,
    make_square_frames,
)
from support.waiting import wait_until

STRIDE_END_INDICES = [*range(7, 100, 8), 99]


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """400 frames, which is more than all queues hold together."""
    return write_clip(tmp_path_factory.mktemp("clips") / "long.mp4", generate_moving_square(400))


def run_pipeline(*extra_nodes, frames=(), **settings):
    collector = CollectorNode()
    with Pipeline(Settings(**settings), nodes=[*extra_nodes, collector]) as pipeline:
        for frame in frames:
            pipeline.push(frame, camera="press")
    return collector


def test_file_results_equal_those_of_the_stream_classes(square_clip, device):
    options = {"device": device.name}
    collector = run_pipeline(cameras={"door": square_clip}, window=32, **options)
    flow, pool, mkr = OpticalFlow(**options), SlidingPool(32, **options), OnlineMKR(**options)
    frames = [frame.replace(camera="door") for frame in read_frames(square_clip)]
    motions = [*map(flow.push, frames)]
    summaries = [*filter(None, map(pool.push, frames, motions, strict=True)), pool.flush("door")]
    states = [*map(mkr.push, frames, motions, strict=True)]
    assert [message.header["energy"] for message in collector.get_messages("flow")] == [
        motion.energy for motion in motions
    ]
    assert collector.get_frame_indices("fpi") == STRIDE_END_INDICES
    for message, summary in zip(collector.get_messages("fpi"), summaries, strict=True):
        header = message.header
        assert (header["first"], header["top"]) == (summary.first, summary.top)
        assert header["time_s"] == pytest.approx(header["last"] / 25)
        for name in ("image", "profile", "indices"):
            np.testing.assert_array_equal(message.arrays[name], getattr(summary, name))
    assert collector.get_frame_indices("mkr") == STRIDE_END_INDICES[3:]
    for message in collector.get_messages("mkr"):
        state = states[message.header["last"]]
        assert (message.header["first"], message.header["cycles"]) == (state.first, state.cycles)
        np.testing.assert_allclose(message.arrays["embedding"], state.embedding, atol=1e-3)
    kinds = {message.kind for message in collector.messages}
    assert kinds == {"flow", "fpi", "mkr", "event", "activity", "status"}
    states = dict.fromkeys(message.header["state"] for message in collector.get_messages("status"))
    assert list(states) == ["connecting", "online", "ended"]
    expected = {"state": "ended", "last": 99, "frames": 100, "dropped": 0, "running": 0}
    assert collector.messages[-1].header.items() >= expected.items()


@pytest.mark.slow
def test_cameras_with_different_settings_are_independent(square_clip):
    tables = {
        "a": {},
        "b": {"stride": "1s", "r": 2, "width": 80},
        "c": {"flow": "balanced"},
        "d": {},
    }
    together = run_pipeline(
        cameras={name: {"source": square_clip, **table} for name, table in tables.items()}
    )
    for name, options in tables.items():
        alone = run_pipeline(cameras={name: square_clip}, **options)
        for kind in ("flow", "fpi", "mkr"):
            assert_messages_equal(together.get_messages(kind, name), alone.get_messages(kind))
    assert together.get_frame_indices("fpi", "b") == [24, 49, 74, 99]
    ends = [
        message.header["running"]
        for message in together.get_messages("status")
        if message.header["state"] == "ended"
    ]
    assert ends == [3, 2, 1, 0]


def test_pushed_frames_are_indexed_downscaled_and_flushed():
    collector = run_pipeline(frames=map(Frame, generate_moving_square(100)), width=80)
    assert collector.get_frame_indices("fpi", "press") == STRIDE_END_INDICES
    assert collector.get_messages("fpi")[0].arrays["image"].shape == (60, 80, 3)
    assert collector.messages[-1].header["state"] == "ended"


def test_max_fps_limits_pushed_frames():
    collector = run_pipeline(frames=make_square_frames(51), max_fps=5)
    assert collector.get_frame_indices("flow") == [*range(0, 51, 5)]


def test_pushed_indices_and_times_are_monotonic():
    positions = [(5, 9.0), (8, 9.5), (0, 0.0), (1, 0.5)]
    frames = [Frame(np.zeros((32, 32)), time_s, index=index) for index, time_s in positions]
    messages = run_pipeline(frames=frames).get_messages("flow")
    assert [(message.header["last"], message.header["time_s"]) for message in messages] == [
        (5, 9.0),
        (8, 9.5),
        (9, 9.5),
        (10, 10.0),
    ]


@pytest.mark.parametrize("cause", ["restart", "size"])
def test_discontinuity_ends_the_segment_with_its_partial_stride(cause):
    second = make_square_frames(10, width=120 if cause == "size" else 160)
    second[0] = second[0].replace(restart=cause == "restart")
    messages = run_pipeline(frames=make_square_frames(12) + second).get_messages("fpi")
    spans = [(message.header["first"], message.header["last"]) for message in messages]
    assert spans == [(0, 7), (0, 11), (12, 19), (12, 21)]
    a, b, c, d = (message.header["segment"] for message in messages)
    assert a == b != c == d


def test_stride_that_ends_in_a_gap_has_the_position_of_its_last_frame():
    frames = [
        frame.replace(index=i) for i, frame in enumerate(make_square_frames(40)) if not 20 <= i < 28
    ]
    messages = run_pipeline(frames=frames, stride="1s").get_messages("fpi")
    assert [message.header["last"] for message in messages] == [
        message.arrays["indices"][-1] for message in messages
    ]
    assert (messages[0].header["last"], messages[0].header["time_s"]) == (19, 19 / 25)


def test_frames_and_flow_fields_are_published_on_request():
    frames = make_square_frames(3)
    collector = run_pipeline(frames=frames, publish_frames=True, publish_fields=True)
    np.testing.assert_array_equal(collector.get_messages("frame")[2].arrays["rgb"], frames[2].rgb)
    assert collector.get_messages("flow")[2].arrays["field"].shape == (120, 160, 2)
    assert run_pipeline(frames=frames).get_messages("flow")[2].arrays == {}


def test_user_node_shares_the_frames_and_sends_before_the_last_status():
    frames, node = make_square_frames(20), BrightnessNode()
    collector = run_pipeline(node, frames=frames)
    assert node.newest.frame.rgb is frames[-1].rgb
    assert [message.header["mean"] for message in collector.get_messages("light")] == [
        frame.rgb.mean() for frame in frames
    ]
    assert [message.kind for message in collector.messages if message.kind != "status"][
        -1
    ] == "farewell"
    assert collector.messages[-1].header["state"] == "ended"


def test_warning_appears_in_status_until_it_is_cleared():
    node, collector = Node(), CollectorNode()
    with Pipeline(nodes=[node, collector]) as pipeline:
        pipeline.push(make_square_frames(1)[0])
        node.warn(None, "the disk is full")
        wait_until(
            lambda: any(
                message.header["warnings"] == ["the disk is full"]
                for message in collector.get_messages("status")
            )
        )
        node.warn(None, None)
    assert collector.messages[-1].header["warnings"] == []


def test_local_subscription_receives_messages_and_counts_are_exact(square_clip):
    pipeline = Pipeline(Settings(cameras={"door": square_clip}, events=False))
    messages, abandoned = pipeline.subscribe("fpi/"), pipeline.subscribe("flow/")
    with pipeline:
        next(abandoned)
        abandoned.close()
        assert [message.header["last"] for message in messages] == STRIDE_END_INDICES
        assert pipeline.wait()
        with pytest.raises(FlowprofileError):
            pipeline.subscribe()
    counts = pipeline.counts()
    assert counts["flow"][:4] == (100, 100, 0, 0)
    assert (counts["fpi"].sent, counts["mkr"].sent) == (13, 0)  # mkr has no subscriber
    assert counts["flow"].busy_s > 0


def test_consumer_that_blocks_in_push_causes_no_deadlock_or_loss(tmp_path):
    pipeline = Pipeline(
        Settings(cameras={"a": write_clip(tmp_path / "a.mp4", generate_moving_square(200))})
    )
    file_messages, pushed_messages = pipeline.subscribe("flow/a/"), pipeline.subscribe("flow/b/")
    first, *frames = make_square_frames(200)
    with pipeline:
        pipeline.push(first, "b")
        next(pushed_messages)
        next(file_messages)
        for frame in frames:
            pipeline.push(frame, "b")
    for messages in (file_messages, pushed_messages):
        assert [message.header["last"] for message in messages] == [*range(1, 200)]


def test_files_beyond_the_open_limit_are_read_sequentially(square_clip, monkeypatch):
    monkeypatch.setattr("flowprofile.nodes.capture.decoder.MAX_OPEN_FILES", 1)
    collector = CollectorNode()
    with Pipeline(Settings(cameras=dict.fromkeys("abc", square_clip)), nodes=[collector]):
        pass
    groups = groupby(message.camera for message in collector.get_messages("flow"))
    assert sorted((name, len([*group])) for name, group in groups) == [
        (name, 100) for name in "abc"
    ]


@pytest.mark.slow
def test_open_files_are_interleaved_on_one_core(long_clip, monkeypatch):
    monkeypatch.setattr("flowprofile.nodes.capture.decoder.count_usable_cores", lambda: 1)
    blocker, collector = BlockingNode(), CollectorNode()
    settings = Settings(cameras=dict.fromkeys("abcdefgh", long_clip), device="cpu")
    with Pipeline(settings, nodes=[blocker, collector]) as pipeline:
        wait_until(lambda: pipeline.counts()["stuck"].waiting > 8)
        assert not pipeline.wait(0.5)
        assert pipeline.counts()["decoder"].sent < 4 * 64  # not a batch for each file
        blocker.unblocked.set()
    lasts = [message.header["last"] for message in collector.get_messages("flow")]
    assert len(lasts) == 8 * 400
    assert lasts.index(399) > 4 * 400


def test_lockstep_on_one_core_loses_no_frame(square_clip, monkeypatch):
    monkeypatch.setattr("flowprofile.nodes.graph.count_usable_cores", lambda: 1)
    pipeline = Pipeline(
        Settings(cameras=dict.fromkeys("ab", square_clip)), nodes=[collector := CollectorNode()]
    )
    with pipeline:
        for frame in read_frames(square_clip):
            pipeline.push(frame, "c")
    for camera in "abc":
        assert collector.get_frame_indices("flow", camera) == [*range(100)]


@pytest.mark.slow
def test_stalled_pipe_delays_neither_a_file_nor_its_own_frames(long_clip, tmp_path, monkeypatch):
    monkeypatch.setattr("flowprofile.nodes.capture.decoder.count_usable_cores", lambda: 1)
    os.mkfifo(pipe := tmp_path / "pipe.y4m")
    collector = CollectorNode()
    settings = Settings(cameras={"pipe": pipe, "file": long_clip})
    with Pipeline(settings, nodes=[collector]), pipe.open("wb", buffering=0) as writer:
        writer.write(b"YUV4MPEG2 W64 H64 F25:1 Cmono\n" + 200 * (b"FRAME\n" + bytes(64 * 64)))
        wait_until(
            lambda: (
                sum(message.camera == "file" for message in collector.get_messages("flow")) == 400
            )
        )
        wait_until(
            lambda: (
                sum(message.camera == "pipe" for message in collector.get_messages("flow")) == 200
            )
        )
    assert len(collector.get_messages("flow")) == 600


@pytest.mark.slow
def test_few_file_frames_queue_ahead_of_a_live_camera(long_clip, monkeypatch):
    monkeypatch.setattr("flowprofile.nodes.capture.decoder.count_usable_cores", lambda: 8)
    blocker = BlockingNode()
    cameras = {**dict.fromkeys("abcdefgh", long_clip), "pushed": {"realtime": True}}
    with Pipeline(Settings(cameras=cameras, device="cpu"), nodes=[blocker]) as pipeline:
        wait_until(lambda: pipeline.counts()["stuck"].waiting > 8)
        assert not pipeline.wait(0.5)
        waiting = pipeline.counts()["flow"].waiting
        blocker.unblocked.set()
        pipeline.stop()  # the remaining frames would test nothing further
    assert 8 < waiting < 40


@pytest.mark.slow
def test_slow_node_applies_backpressure_to_a_file(long_clip):
    blocker, collector = BlockingNode(), CollectorNode()
    with Pipeline(
        Settings(cameras={"door": long_clip}, device="cpu"), nodes=[blocker, collector]
    ) as pipeline:
        wait_until(lambda: pipeline.counts()["stuck"].waiting > 8)
        assert not pipeline.wait(0.5)
        assert pipeline.counts()["decoder"].sent < 250
        blocker.unblocked.set()
    assert collector.get_frame_indices("flow") == [*range(400)]


@pytest.mark.parametrize("hook", ["open", "handle", "end", "close"])
def test_node_exception_stops_the_pipeline_and_is_the_cause(square_clip, hook):
    before = set(threading.enumerate())
    with pytest.raises(NodeError) as caught:
        run_pipeline(FailingNode(hook), cameras={"door": square_clip}, loop=hook == "open")
    assert str(caught.value) == "the faulty node failed: ZeroDivisionError: on purpose"
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_failure_unblocks_the_subscriber_and_the_pusher():
    pipeline, frame = Pipeline(nodes=[FailingNode("handle")]), make_square_frames(1)[0]
    messages = pipeline.subscribe("status/")
    with pytest.raises(NodeError), pipeline:
        while True:
            pipeline.push(frame)
    assert list(messages)[-1].header.items() >= {"state": "ended", "reason": "error"}.items()


def test_unreadable_file_fails_the_run_after_the_other_files_end(square_clip, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    collector, settings = (
        CollectorNode(),
        Settings(cameras={"a": tmp_path / "bad.mp4", "b": square_clip}),
    )
    with pytest.raises(FlowprofileError, match=r"bad\.mp4"), Pipeline(settings, nodes=[collector]):
        pass
    assert collector.get_frame_indices("fpi", "b") == STRIDE_END_INDICES


@pytest.mark.slow
def test_run_leaks_no_thread_or_file_descriptor(square_clip):
    def run_and_stop():
        settings = Settings(cameras={"a": square_clip}, realtime=True, publish="tcp://127.0.0.1:*")
        with Pipeline(settings) as pipeline:
            wait_until(lambda: pipeline.counts()["flow"].sent)
            pipeline.stop()
            assert pipeline.wait()

    process, before = psutil.Process(), set(threading.enumerate())
    run_and_stop()
    wait_until(lambda: set(threading.enumerate()) <= before)
    threads, descriptors = process.num_threads(), process.num_fds()
    run_and_stop()
    wait_until(lambda: process.num_threads() <= threads and process.num_fds() <= descriptors)


def test_invalid_use_raises_a_descriptive_error(square_clip):
    frame, pipeline = make_square_frames(1)[0], Pipeline(Settings(cameras={"door": square_clip}))
    with pytest.raises(FlowprofileError, match="not running"):
        pipeline.push(frame)
    with pipeline:
        with pytest.raises(FlowprofileError, match="takes a Frame"):
            pipeline.push(frame.rgb)
        with pytest.raises(FlowprofileError, match="has a source"):
            pipeline.push(frame, "door")
        with pytest.raises(FlowprofileError):
            pipeline.push(frame, "../up")
    with pytest.raises(FlowprofileError, match="not running"):
        pipeline.push(frame)
    with pytest.raises(FlowprofileError, match="'flow'"):
        run_pipeline(nodes={"flo": "process"})


def test_beside_flow_node_runs_on_the_flow_thread():
    class ThreadNameNode(Node):
        topics, beside_flow = ("flow/",), True

        def handle(self, message):
            self.send(message.reply("where", thread=threading.current_thread().name))

    messages = run_pipeline(ThreadNameNode(), frames=make_square_frames(30)).get_messages("where")
    assert len(messages) == 30
    assert messages[0].header["thread"].startswith("node flow fpi mkr")


def test_documented_node_example_runs(square_clip, monkeypatch, tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "nodes.md").read_text()
    (script,) = re.findall(r"```python\n([^`]*class Brightness[^`]*)```", page)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "door.mp4").symlink_to(square_clip)
    exec(script, {})
    assert len(capsys.readouterr().out.splitlines()) == 100
