"""Rhythm and stall events in a pipeline, including cuts, lost frames and false positives."""

import cv2
import numpy as np
import pytest

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import OnlineMKR
from flowprofile.tools.synthetic.camera import SyntheticCamera
from flowprofile.tools.synthetic.demo_scene import CAMERA_SETTINGS, DemoScene
from flowprofile.tools.synthetic.scenes import (
    SyntheticScene,
    generate_stroke_phases,
    render_machine,
    render_walker,
)
from support.events import (
    LEFT_ZONE,
    RIGHT_ZONE,
    create_frames,
    get_events,
    get_intervals,
    get_received_indices,
    run_pipeline,
)
from support.pipelines import CollectorNode
from support.waiting import wait_until

SIZE = (108, 192)
FPS = 25
LOW_FPS = 10


def analyze_images(images, fps=FPS, **settings) -> CollectorNode:
    return run_pipeline(create_frames(images, fps), **settings)


def get_stall_alert_times(collector):
    starts = get_events(collector, "stall", "start")
    return [pytest.approx(start["time_s"], abs=0.4) for start in starts]


def render_press(*durations_s, period_s=1.2, seed=0):
    """Return the images of a piston that alternately rests and runs for `durations_s`."""
    phase_steps = [
        np.full(FPS * duration_s, index % 2 / FPS / period_s)
        for index, duration_s in enumerate(durations_s)
    ]
    phases = np.concatenate(phase_steps).cumsum()
    return list(render_machine(SyntheticScene(seed, size=SIZE), "piston", phases))


@pytest.mark.slow
def test_processes_and_threads_produce_the_same_events():
    images = render_press(3, 7)

    def get_headers(**placement):
        messages = analyze_images(images, stall_after=2, **placement).get_messages("event")
        fields = "type", "state", "last", "start_s", "end_s"
        return [{name: message.header[name] for name in fields} for message in messages]

    expected = get_headers()
    assert {header["type"] for header in expected} == {"activity", "rhythm", "stall"}
    assert get_headers(processes=True, nodes={"events": "process"}) == expected


def test_a_rhythm_event_covers_the_running_time():
    collector = analyze_images(render_press(2, 12, 4))
    assert get_intervals(collector, "rhythm") == [(2, 14)]
    (end,) = get_events(collector, "rhythm")
    assert (end["cycles"], end["period_s"]) == pytest.approx((10, 1.2), rel=0.05)
    assert end["reason"] == "stopped" and not get_events(collector, "stall", "start")


def test_a_stall_is_timed_from_the_first_frame_and_from_the_last_cycle():
    collector = analyze_images(render_press(7, 8, 8, 5), stall_after="5s")
    assert get_stall_alert_times(collector) == [5, 20]
    assert get_intervals(collector, "stall") == [(0, 7), (15, 23)]
    assert get_intervals(collector, "rhythm") == [(7, 15), (23, 28)]
    reports = [message.header for message in collector.get_messages("activity")]
    assert {report["stalled"] for report in reports if 20.5 < report["time_s"] < 23} == {True}


def test_a_slow_machine_raises_no_stall_before_the_counter_locks():
    collector = analyze_images(render_press(0, 24, 8, period_s=4), stall_after=6)
    assert get_stall_alert_times(collector) == [30]


def test_a_machine_that_rests_between_strokes_raises_no_stall():
    phases = generate_stroke_phases(20, [100] * 5)
    images = render_machine(SyntheticScene(1, size=SIZE), "piston", phases)
    assert get_stall_alert_times(analyze_images(images, stall_after=8)) == []


def test_a_cut_neither_ends_nor_postpones_a_stall():
    images = render_press(3) + render_press(4, seed=1) + render_press(2, seed=2)
    collector = analyze_images(images, stall_after=5)
    assert len({message.header["segment"] for message in collector.get_messages("flow")}) == 3
    assert get_stall_alert_times(collector) == [5]
    assert get_intervals(collector, "stall") == [(0, 9)]


def test_a_gap_in_the_frames_raises_no_stall():
    frames = create_frames(render_press(0, 30), FPS)
    collector = run_pipeline(frames[:200] + frames[500:], stall_after=5)
    assert get_events(collector, "rhythm") and not get_stall_alert_times(collector)


def test_the_rhythm_zone_excludes_an_adjacent_machine():
    image_pairs = zip(render_press(0, 6, 6), render_press(0, 12, period_s=0.7), strict=True)
    zones = {"left": LEFT_ZONE, "right": RIGHT_ZONE}
    collector = analyze_images(
        map(np.hstack, image_pairs), zones=zones, rhythm_zone="left", stall_after=3
    )
    assert get_intervals(collector, "rhythm") == [(0, 6)]
    assert get_stall_alert_times(collector) == [9]
    events = get_events(collector, "rhythm") + get_events(collector, "stall")
    assert {event["zone"] for event in events} == {"left"}


def test_an_adjacent_machine_does_not_postpone_a_stall():
    images = map(np.hstack, zip(render_press(6), render_press(0, 6), strict=True))
    collector = analyze_images(images, zones={"left": LEFT_ZONE}, rhythm_zone="left", stall_after=3)
    assert get_stall_alert_times(collector) == [3]


def test_an_on_screen_clock_is_not_a_machine():
    camera = SyntheticCamera(SIZE, FPS)
    images = list(camera.render(14, camera.create_clock_overlay(scale=1.2, decimals=1)))
    assert analyze_images(images).get_messages("event") == []
    collector = analyze_images(images, stall_after=5)
    assert get_stall_alert_times(collector) == [5]
    assert get_intervals(collector, "stall") == [(0, 14)]


def test_a_walkers_gait_starts_no_rhythm_event():
    collector = analyze_images(render_walker(SyntheticScene(0, size=SIZE), np.arange(300) / 14))
    assert collector.get_messages("mkr")[-1].header["cycles"] > 10
    assert [message.header["type"] for message in collector.get_messages("event")] == [
        "activity"
    ] * 2


@pytest.mark.parametrize(
    ("kind", "period_frames"), [("orbit", 13), ("orbit", 30), ("pendulum", 30)]
)
def test_a_machine_is_activity_only_until_its_rhythm_is_found(kind, period_frames):
    phases = np.arange(FPS * 30) / period_frames
    collector = analyze_images(render_machine(SyntheticScene(0, size=SIZE), kind, phases))
    [rhythm] = get_events(collector, "rhythm", "start")
    assert get_intervals(collector, "rhythm") == [(0, 30)]
    assert all(event["end_s"] < rhythm["time_s"] + 1 for event in get_events(collector, "activity"))


@pytest.mark.slow
def test_a_wheel_does_not_prolong_the_events_of_a_passing_ball():
    scene = DemoScene(320)
    collector = analyze_images(map(scene.draw, range(FPS * 42)), **CAMERA_SETTINGS)
    events = [
        event
        for event in get_events(collector, "activity")
        if event["zone"] == "wheel" and event["start_s"] > 9
    ]
    assert [event["start_s"] for event in events] == pytest.approx([19.2, 35.2], abs=0.5)
    assert all(event["end_s"] - event["start_s"] < 2.5 for event in events)


def test_cars_at_a_steady_interval_are_activity_and_no_machine():
    camera = SyntheticCamera(SIZE, LOW_FPS)
    starts_s = range(3, 45, 6)
    cars = [
        camera.create_walker(start_s, start_s + 3, speed=230, height=90, start_position=(-20, 220))
        for start_s in starts_s
    ]
    collector = analyze_images(camera.render(45, *cars), LOW_FPS)
    actual = [event["start_s"] for event in get_events(collector, "activity")]
    assert actual == pytest.approx(starts_s, abs=0.7)
    assert not get_events(collector, "rhythm")
    assert collector.get_messages("activity")[-1].header["cycles"] == 0


def test_a_small_machine_at_the_top_edge_has_a_rhythm_event():
    scene = SyntheticScene(0, size=SIZE)
    centers_x = np.rint(20 + 8 * np.sin(2 * np.pi * np.arange(200) / 16)).astype(int).tolist()
    images = (cv2.circle(scene.background.copy(), (x, 8), 5, 255, -1) for x in centers_x)
    [event] = get_events(analyze_images(map(scene.add_noise, images), LOW_FPS), "rhythm")
    assert event["cycles"] == pytest.approx(199 / 16, abs=0.5)


def test_rhythm_false_runs_no_mkr_and_keeps_activity(monkeypatch):
    monkeypatch.delattr(OnlineMKR, "measure_batch")
    images = render_machine(SyntheticScene(0), "orbit", np.arange(150) / 15)
    collector = analyze_images(images, LOW_FPS, rhythm=False)
    assert get_events(collector, "activity")
    assert not collector.get_messages("mkr") and not get_events(collector, "rhythm")
    fields = "cycles", "period_s", "rhythm", "rhythm_observed"
    actual = {
        tuple(map(message.header.get, fields)) for message in collector.get_messages("activity")
    }
    assert actual == {(0, None, False, False)}


def test_a_reload_switches_the_rhythm_off_and_on():
    frames = create_frames(render_machine(SyntheticScene(0), "orbit", np.arange(450) / 15), LOW_FPS)
    collector = CollectorNode()
    with Pipeline(nodes=[collector]) as pipeline:
        for start, enabled in ((0, True), (150, False), (300, True)):
            pipeline.reload(Settings(rhythm=enabled))
            for frame in frames[start : start + 150]:
                pipeline.push(frame)
            wait_until(lambda last=start + 140: last in collector.get_frame_indices("activity"))
    events = get_events(collector, "rhythm")
    assert [event["reason"] for event in events] == ["shutdown"] * 2
    assert [event["start_s"] for event in events] == pytest.approx([0, 30], abs=1.5)
    assert not [last for last in collector.get_frame_indices("mkr") if 150 <= last < 290]
    assert collector.get_messages("activity")[-1].header["cycles"] == pytest.approx(20, abs=1.5)


@pytest.mark.parametrize("burst_frames", [1, 40])
def test_lost_frames_cause_no_stop_and_no_miscount(burst_frames):
    images = render_machine(SyntheticScene(1), "pendulum", np.arange(500) / 16.2)
    frames = create_frames(images, LOW_FPS)
    indices = get_received_indices(burst_frames, len(frames))
    collector = run_pipeline([frames[index] for index in indices], stall_after=5)
    [event] = get_events(collector, "rhythm")
    assert event["reason"] == "shutdown" and not get_events(collector, "stall")
    assert event["cycles"] == pytest.approx(np.ptp(indices) / 16.2, abs=1)
    assert event["period_s"] == pytest.approx(1.62, rel=0.02)


def test_the_end_of_a_rhythm_has_the_mean_period():
    phases = np.cumsum(1 / np.linspace(12, 24, 400))
    images = render_machine(SyntheticScene(2), "orbit", phases)
    [event] = get_events(analyze_images(images, LOW_FPS), "rhythm")
    assert event["period_s"] == pytest.approx(40 / phases[-1], rel=0.03)
