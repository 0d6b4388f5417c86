"""Activity events in a pipeline: their messages, settings and end reasons."""

import itertools
from contextlib import ExitStack

import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.tools.synthetic.camera import SyntheticCamera
from support.clips import write_clip
from support.events import LEFT_ZONE, create_frames, get_events, get_intervals, run_pipeline
from support.pipelines import CollectorNode
from support.rtsp import LOGIN, create_rtsp_server, publish_clip, write_camera_clip
from support.waiting import wait_until

CAMERA = SyntheticCamera((108, 192), 25)


def test_a_walker_produces_start_end_and_activity_messages(tmp_path):
    clip = write_clip(tmp_path / "a.mp4", CAMERA.render(7, CAMERA.create_walker(2, 4)))
    collector = CollectorNode()
    with Pipeline(Settings(cameras={"door": clip}), nodes=[collector]):
        pass
    start, end = collector.get_messages("event", "door")
    shared = {"type": "activity", "zone": "all", "id": end.header["id"]}
    shared |= {name: end.header[name] for name in ("first", "start_s", "start_wall_s")}
    assert start.header.items() >= (shared | {"state": "start", "end_s": None}).items()
    assert end.header.items() >= (shared | {"state": "end", "reason": "stopped"}).items()
    assert get_intervals(collector, "activity") == [(2, 4)]
    assert end.header["first"] <= 50 <= end.header["top"][0] <= 100 <= end.header["final"]
    assert (start.arrays, end.arrays["image"].shape) == ({}, (108, 192, 3))
    states = [message.header["zones"]["all"] for message in collector.get_messages("activity")]
    assert [key for key, _ in itertools.groupby(state["active"] for state in states)] == [0, 1, 0]
    assert states[0]["level"] == states[-1]["level"] == 0 < max(state["level"] for state in states)
    assert 7 <= len(states) <= 10


def test_events_false_disables_event_and_activity_messages():
    frames = create_frames(CAMERA.render(4, CAMERA.create_walker(1, 4)), CAMERA.fps)
    collector = run_pipeline(frames, events=False)
    assert (
        collector.get_messages("flow")
        and not collector.get_messages("event")
        and not collector.get_messages("activity")
    )


def test_a_mask_excludes_its_pixels_from_the_flow_energy():
    frames = create_frames(CAMERA.render(3, CAMERA.create_clock_overlay(scale=2)), CAMERA.fps)
    top_band = [[0, 0], [1, 0], [1, 0.3], [0, 0.3]]
    unmasked = run_pipeline(frames).get_messages("flow")
    masked = run_pipeline(frames, masks={"clock": top_band}).get_messages("flow")
    assert any(message.header["energy"] for message in unmasked)
    assert not any(message.header["energy"] for message in masked)


@pytest.mark.slow
def test_a_camera_going_offline_ends_its_events(tmp_path):
    clip, collector = write_camera_clip(tmp_path), CollectorNode()
    with create_rtsp_server(tmp_path) as server, ExitStack() as camera:
        camera.enter_context(publish_clip(server, "door", clip))
        with Pipeline(Settings(cameras={"door": server.get_url("door", LOGIN)}), nodes=[collector]):
            wait_until(lambda: get_events(collector, "activity", "start"))
            camera.close()
            wait_until(lambda: get_events(collector, "activity"))
    assert [event["reason"] for event in get_events(collector, "activity")] == ["offline"]
    assert not collector.get_messages("activity")[-1].header["zones"]["all"]["active"]


def test_a_reload_ends_only_the_changed_cameras_events_and_a_stop_ends_the_rest():
    frames = create_frames(CAMERA.render(6, CAMERA.create_walker(1, 6, speed=30)), CAMERA.fps)
    collector = CollectorNode()
    with Pipeline(nodes=[collector]) as pipeline:

        def push_and_wait(next_frames, start_count):
            for frame, camera in itertools.product(next_frames, "ab"):
                pipeline.push(frame, camera)
            wait_until(lambda: len(get_events(collector, "activity", "start")) == start_count)

        push_and_wait(frames[:75], 2)
        pipeline.reload(Settings(cameras={"b": {"zones": {"left": LEFT_ZONE}}}))
        push_and_wait(frames[75:], 3)
        pipeline.stop()
    events = get_events(collector, "activity")
    ends = [(event["camera"], event["zone"], event["reason"]) for event in events]
    assert ends[0] == ("b", "all", "shutdown")
    assert sorted(ends[1:]) == [("a", "all", "shutdown"), ("b", "left", "shutdown")]
