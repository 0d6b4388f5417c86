"""Live cameras: dropping, stopping and reloading."""

import itertools
import threading
import time

import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.nodes.analysis.base import AnalysisNode
from flowprofile.nodes.runtime import message_queue
from flowprofile.stream import FlowprofileError, OpticalFlow
from support.pipelines import BlockingNode, CollectorNode, make_square_frames
from support.waiting import TIMEOUT_S, wait_until


@pytest.fixture
def overload(monkeypatch):
    """A function that pushes frames while the flow node is blocked, and returns the output."""
    push_batch, gate, collector = OpticalFlow.push_batch, threading.Event(), CollectorNode()
    monkeypatch.setattr(AnalysisNode, "max_wait_s", TIMEOUT_S)
    monkeypatch.setattr(message_queue, "MAX_LIVE_MESSAGES", 1000)

    def push_batch_when_open(*arguments):
        return gate.wait() and push_batch(*arguments)

    def run_overloaded(frames, *, queue_size):
        with Pipeline(Settings(realtime=True), nodes=[collector]) as pipeline:
            monkeypatch.setattr(OpticalFlow, "push_batch", push_batch_when_open)
            pipeline.push(frames[0])
            wait_until(lambda: pipeline.counts()["flow"].received)
            with monkeypatch.context() as patch:
                patch.setattr(message_queue, "MAX_LIVE_MESSAGES", queue_size)
                for frame in frames[1:]:
                    pipeline.push(frame)
            gate.set()
        return collector

    return run_overloaded


def test_overloaded_pipeline_drops_the_oldest_frames_and_counts_them(overload):
    collector = overload(make_square_frames(100), queue_size=30)
    assert collector.get_frame_indices("flow") == [0, *range(70, 100)]
    assert collector.messages[-1].header.items() >= {"frames": 31, "dropped": 69}.items()


def test_segment_changes_even_if_the_restart_frame_is_dropped(overload):
    frames = make_square_frames(100)
    frames[5] = frames[5].replace(restart=True)
    collector = overload(frames, queue_size=30)
    assert collector.get_messages("fpi")[-1].header["first"] == 70
    assert (
        collector.get_messages("flow")[0].header["segment"]
        != collector.get_messages("fpi")[-1].header["segment"]
    )


@pytest.mark.slow
def test_blocked_node_delays_neither_a_live_camera_nor_the_stop(square_clip):
    blocker, collector = BlockingNode(), CollectorNode()
    settings = Settings(cameras={"door": square_clip}, realtime=True, loop=True)
    with Pipeline(settings, nodes=[blocker, collector]) as pipeline:
        wait_until(
            lambda: len(collector.get_messages("fpi")) > 3 and pipeline.counts()["stuck"].dropped
        )
        assert pipeline.counts()["stuck"].waiting <= message_queue.MAX_LIVE_MESSAGES
        pipeline.stop()
    blocker.unblocked.set()
    # Offline, not ended: subscribers wait for the next run.
    last = wait_until(
        lambda: [
            message for message in collector.get_messages("status") if message.header["reason"]
        ]
    )[-1]
    assert (last.header["state"], last.header["reason"]) == ("offline", "shutdown")


def test_stale_partial_stride_of_a_live_camera_is_not_published():
    collector = CollectorNode()
    with Pipeline(Settings(realtime=True), nodes=[collector]) as pipeline:
        while not collector.get_messages("flow"):
            pipeline.push(make_square_frames(1)[0].replace(wall_s=time.time() - 2, restart=True))
            time.sleep(0.05)
    assert collector.get_messages("fpi") == []


@pytest.mark.slow
def test_reload_affects_only_the_changed_cameras(square_clip):
    def make_settings(**cameras):
        tables = {name: {"source": square_clip, **table} for name, table in cameras.items()}
        return Settings(cameras=tables, loop=True)

    def get_latest_summary(camera):
        return (collector.get_messages("fpi", camera) or [None])[-1]

    collector = CollectorNode()
    with Pipeline(
        make_settings(same={}, pooled={}, narrowed={}, removed={}), nodes=[collector]
    ) as pipeline:
        wait_until(lambda: all(map(get_latest_summary, pipeline.settings.cameras)))
        too_long = make_settings(
            same={"window": 50_000, "method": "eigen"}
        )  # for frames of this size
        for invalid in (
            make_settings(same={"source": "absent.mp4"}),
            Settings(publish="ipc://x"),
            too_long,
        ):
            with pytest.raises(FlowprofileError):
                pipeline.reload(invalid)
        pipeline.reload(make_settings(same={}, pooled={"r": 3}, narrowed={"width": 80}, added={}))
        wait_until(
            lambda: (
                get_latest_summary("added") and len(get_latest_summary("pooled").header["top"]) == 3
            )
        )
        wait_until(lambda: get_latest_summary("narrowed").arrays["image"].shape == (60, 80, 3))
        wait_until(
            lambda: collector.get_messages("status", "removed")[-1].header["reason"] == "removed"
        )
    for camera in ("same", "pooled"):
        lasts = collector.get_frame_indices("flow", camera)
        assert lasts == [*range(len(lasts))]
    assert all(
        last % 100 % 8 == 7 or last % 100 == 99
        for last in collector.get_frame_indices("fpi", "same")[:-1]
    )
    for previous, current in itertools.pairwise(
        message.header for message in collector.get_messages("flow", "narrowed")
    ):
        assert previous["last"] < current["last"] and previous["time_s"] <= current["time_s"]
    assert [message for message in collector.messages if message.camera == "removed"][
        -1
    ].kind == "status"
