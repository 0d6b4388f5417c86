"""Periodic changes that are not a machine: on-screen clocks, exposure oscillation and traffic."""

import cv2
import numpy as np
import pytest

from flowprofile.stream import Frame, Motion, OnlineMKR, embed
from flowprofile.tools.synthetic.camera import SyntheticCamera
from flowprofile.tools.synthetic.scenes import SyntheticScene, render_machine

SIZE = (72, 128)


def draw_clock(image, time_s, *, origin=(2, 10), scale=0.3, font=0, decimals=0):
    minutes, seconds = divmod(41234.3 + time_s, 60)
    text = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    text = text[: 8 + decimals + bool(decimals)]
    return cv2.putText(image, text, origin, font, scale, 255, 1, cv2.LINE_AA)


def create_clock_frames(fps, duration_s, **options):
    scene = SyntheticScene(0, size=SIZE)
    return [
        Frame(scene.add_noise(draw_clock(scene.background.copy(), time_s, **options)), time_s)
        for time_s in np.arange(fps * duration_s) / fps
    ]


def count_cycles(frames, **options):
    mkr = OnlineMKR(32, device="cpu")
    mkr.confine("", None, **options)
    return mkr.push_batch(list(frames))[-1].cycles


@pytest.mark.parametrize(
    ("fps", "duration_s", "options"),
    [
        (10, 40, {}),
        (10, 40, {"origin": (40, 68), "scale": 0.55, "font": 2}),
        (5, 40, {"origin": (40, 40)}),
        (25, 12, {"decimals": 1}),
        (30, 12, {"decimals": 3, "scale": 0.4}),
        (1, 150, {}),
    ],
)
def test_clock_is_not_counted(fps, duration_s, options):
    assert count_cycles(create_clock_frames(fps, duration_s, **options)) == 0


def test_clock_is_not_counted_by_embed():
    result = embed(create_clock_frames(5, 45))
    assert (result.cycles, result.period_s) == (0, None)


@pytest.mark.parametrize("period_s", [1, 2])
def test_machine_is_counted_without_the_clock_above_it(period_s):
    times = np.arange(600) / 10
    images = render_machine(
        SyntheticScene(1, size=SIZE), "orbit", np.minimum(times, 20) / period_s, amplitude=0.15
    )
    frames = map(Frame, map(draw_clock, images, times, strict=True), times, strict=True)
    assert count_cycles(frames) == pytest.approx(20 / period_s, abs=0.5)


@pytest.mark.parametrize("period_s", [0.8, 1, 2, 10])
def test_small_machine_in_a_corner_is_counted(period_s):
    scene, times = SyntheticScene(2, size=SIZE), np.arange(400) / 10
    centers = np.rint(7 + 7j + 4 * np.exp(2j * np.pi * times / period_s))
    images = (
        cv2.circle(scene.background.copy(), (int(center.real), int(center.imag)), 2, 255, -1)
        for center in centers
    )
    frames = map(Frame, map(scene.add_noise, images), times, strict=True)
    assert count_cycles(frames) == pytest.approx(times[-1] / period_s, abs=0.5)


def test_lamp_that_toggles_every_second_is_counted():
    scene, times = SyntheticScene(3, size=SIZE), np.arange(300) / 10
    images = (cv2.circle(scene.background.copy(), (8, 8), 4, 255 * int(t % 2), -1) for t in times)
    assert count_cycles(
        map(Frame, map(scene.add_noise, images), times, strict=True)
    ) == pytest.approx(15, abs=1)


@pytest.mark.parametrize(("period_s", "amplitude"), [(1.5, 0.1), (4, 0.2)])
@pytest.mark.parametrize("speed", [0, 0.9])
def test_exposure_oscillation_adds_no_cycles(period_s, amplitude, speed):
    scene, times = SyntheticScene(4, size=SIZE), np.arange(300) / 10
    scene.background[:20] = 250
    gains = 1 + amplitude * np.sin(2 * np.pi * times / period_s)
    images = render_machine(scene, "orbit", speed * times, amplitude=0.2)
    exposed = (
        np.uint8(np.minimum(image * gain, 255)) for image, gain in zip(images, gains, strict=True)
    )
    actual = count_cycles(map(Frame, exposed, times, strict=True))
    assert actual == pytest.approx(speed * times[-1], abs=0.5 * bool(speed))


def test_day_night_mode_switches_are_not_counted():
    scenes, mkr = (
        (SyntheticScene(7, size=SIZE), SyntheticScene(8, size=SIZE)),
        OnlineMKR(32, device="cpu"),
    )
    for index in range(400):
        scene = scenes[index // 30 % 2]
        frame = Frame(scene.add_noise(scene.background), index / 10)
        state = mkr.push(frame, Motion(discontinuity=index % 30 == 0))
    assert state.cycles == 0


@pytest.mark.parametrize(("interval_s", "speed"), [(4, 60), (2, 40), (7, -30)])
def test_traffic_is_counted_only_with_count_crossings(interval_s, speed):
    scene, frames = SyntheticScene(5, size=SIZE), []
    for time_s in np.arange(400) / 10:
        image = scene.background.copy()
        for age_s in time_s % interval_s + interval_s * np.arange(3):
            left = round(speed * age_s) + (-20 if speed > 0 else SIZE[1])
            cv2.rectangle(image, (left, 40), (left + 20, 50), 220, -1)
        frames.append(Frame(scene.add_noise(image), time_s))
    assert count_cycles(frames, count_crossings=False) == 0
    assert count_cycles(frames) == pytest.approx(40 / interval_s, abs=1)


@pytest.mark.parametrize("kind", ["orbit", "wheel", "pendulum", "piston"])
def test_large_machine_is_not_removed_as_traffic(kind):
    times = np.arange(150) / 10
    frames = map(
        Frame,
        render_machine(SyntheticScene(6, size=SIZE), kind, times / 3, amplitude=0.38),
        times,
        strict=True,
    )
    assert count_cycles(frames, count_crossings=False) == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize(("speed", "height", "fps", "shade"), [(25, 30, 15, 10), (90, 24, 30, 250)])
def test_translating_rigid_object_is_not_counted(speed, height, fps, shade):
    camera = SyntheticCamera((180, 320), fps)
    images = camera.render(
        5.5,
        camera.create_walker(
            0, 6, speed=speed, height=height, intensity=shade, start_position=(60, 220)
        ),
    )
    assert count_cycles(Frame(image, index / fps) for index, image in enumerate(images)) == 0
