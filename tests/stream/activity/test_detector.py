"""`ActivityDetector`: what starts an event, what does not, and when it ends."""

import tracemalloc

import numpy as np
import pytest

from flowprofile.stream import ActivityDetector, Frame, Motion, OpticalFlow, read_frames
from flowprofile.stream.activity.polygons import FULL_FRAME_POLYGON
from flowprofile.tools.synthetic.camera import SyntheticCamera
from support.clips import generate_moving_square
from support.events import assert_intervals, create_frames

LEFT_HALF = ((0, 0), (0.5, 0), (0.5, 1), (0, 1))
RIGHT_HALF = ((0.5, 0), (1, 0), (1, 1), (0.5, 1))
CAMERA = SyntheticCamera((108, 192), 15)
ROAD_CAMERA = SyntheticCamera((180, 320), 10)


def detect_in_frames(frames, **options):
    """Return the completed events, after checking that each had a matching start."""
    flow, detector = OpticalFlow(device="cpu"), ActivityDetector(**options)
    events = [event for frame in frames for event in detector.push(frame, flow.push(frame))]
    events += detector.finish()
    starts = {(event.id, event.start) for event in events if event.state == "start"}
    ends = [event for event in events if event.state == "end"]
    assert starts == {(event.id, event.start) for event in ends}
    return ends


def detect_events(images, fps=CAMERA.fps, **options):
    frames = (Frame(image, index / fps) for index, image in enumerate(images))
    return detect_in_frames(frames, **options)


@pytest.mark.parametrize(
    ("size", "fps"), [((48, 64), 25), ((192, 108), 5), ((120, 160), 60), ((720, 1280), 3)]
)
def test_detects_a_walker_at_any_size_and_frame_rate(size, fps):
    camera = SyntheticCamera(size, fps)
    (event,) = detect_events(
        camera.render(7, camera.create_walker(2, 4.5, speed=90, height=90)), fps
    )
    assert_intervals([event], [(2, 4.5)])
    assert (event.type, event.zone, event.reason) == ("activity", "all", "stopped")
    assert event.start.index <= 2 * fps <= event.top[0] <= event.end.index
    assert event.image.shape == (*size, 3)


def test_detects_an_object_that_crosses_in_half_a_second():
    camera = SyntheticCamera((108, 192), 25)
    images = camera.render(5, camera.create_walker(2.1, 2.6, speed=900, height=40))
    assert_intervals(detect_events(images, 25), [(2.1, 2.6)])


def test_detects_a_small_slow_walker_in_heavy_noise():
    camera = SyntheticCamera((180, 320), 15, noise=10)
    images = camera.render(11, camera.create_walker(2, 9, speed=8, height=24, intensity=20))
    assert_intervals(detect_events(images), [(2, 9)])


def test_back_and_forth_motion_is_one_event():
    assert_intervals(detect_events(generate_moving_square(400, speed=6), 25), [(0, 16)])


def test_two_separate_walkers_are_two_events():
    images = CAMERA.render(11, CAMERA.create_walker(1, 3), CAMERA.create_walker(6, 8))
    assert_intervals(detect_events(images), [(1, 3), (6, 8)])


def test_a_parked_object_ends_its_event_and_a_swaying_one_does_not():
    draw_parking = CAMERA.create_walker(1, 3, height=140, stays=True)

    def draw_swaying(image, time_s):
        return draw_parking(image, min(time_s, 2.95 + 0.03 * np.sin(2 * time_s)))

    assert_intervals(detect_events(CAMERA.render(12, draw_parking)), [(1, 3)])
    (event,) = detect_events(CAMERA.render(12, draw_swaying))
    assert event.reason == "shutdown" and event.end.time_s > 10


def test_sustained_motion_in_one_position_starts_an_event():
    poses = np.random.default_rng(0).uniform(-70, 70, (100, 3, 2)) + np.array([300, 180])

    def draw_limbs(image, time_s):
        for position in [(300, 200), *poses[int(6 * np.clip(time_s, 4, 9))]]:
            image = CAMERA.create_walker(0, 1, height=130, start_position=position)(image, 0)
        return image

    assert_intervals(detect_events(CAMERA.render(14, draw_limbs)), [(4, 9)])


@pytest.mark.slow
def test_jumping_jacks_start_an_event(data):
    images = [frame.gray for frame in read_frames(data / "weizmann" / "eli_jack.avi")]
    (event,) = detect_events([images[0]] * 100 + images, 25)
    assert event.start.time_s == pytest.approx(4, abs=0.7)


def test_a_single_change_in_one_position_starts_no_event():
    assert detect_events(CAMERA.render(9, CAMERA.create_walker(4, 9, speed=0, height=140))) == []


def test_each_zone_has_its_own_event_and_level():
    images = CAMERA.render(9, CAMERA.create_walker(1, 6, speed=88))  # at the center after 3.5 s
    sky = ((0, 0), (1, 0), (1, 0.3), (0, 0.3))
    events = detect_events(images, zones={"left": LEFT_HALF, "right": RIGHT_HALF, "sky": sky})
    assert [event.zone for event in events] == ["left", "right"]
    assert_intervals(events, [(1, 3.5), (3.5, 6)])
    walker_fraction = np.pi * 12 * 30 / (320 * 360)
    assert all(walker_fraction / 2 < event.strength < 2 * walker_fraction for event in events)


def test_a_mask_hides_a_walker():
    images = CAMERA.render(9, CAMERA.create_walker(1, 6, speed=88))
    assert_intervals(detect_events(images, masks={"road": LEFT_HALF}), [(3.5, 6)])


def test_the_image_shows_the_walker_on_a_flat_background():
    (event,) = detect_events(CAMERA.render(7, CAMERA.create_walker(1, 4, speed=120, height=90)))
    x = round((100 + 120 * (event.top[0] / CAMERA.fps - 1)) * 0.3)
    assert event.image[66, x].max() < 70
    assert event.image[:40].min() > 120 and event.image[:40].std() < 10


@pytest.mark.parametrize("cause", ["restart", "size"])
def test_a_restart_or_size_change_ends_the_event(cause):
    frames = create_frames(CAMERA.render(4, CAMERA.create_walker(1, 4)), CAMERA.fps)
    image = frames[-1].rgb[: 100 if cause == "size" else None]
    (event,) = detect_in_frames([*frames, Frame(image, 4, restart=cause == "restart")])
    assert (event.reason, event.end.index) == ("cut", 59)


def test_frames_without_timestamps_count_as_25_fps():
    camera = SyntheticCamera((108, 192), 25)
    assert_intervals(
        detect_in_frames(map(Frame, camera.render(6, camera.create_walker(1, 3)))), [(1, 3)]
    )


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (1, 50_000), (50_000, 1), (7, 9)])
def test_accepts_degenerate_frame_sizes(size):
    rng, detector = np.random.default_rng(0), ActivityDetector({"left": LEFT_HALF})
    for index in range(12):
        detector.push(Frame(rng.integers(0, 256, size), index / 3), Motion(1.0))
    assert all(event.end for event in detector.finish())


@pytest.mark.slow
def test_memory_does_not_grow_during_a_long_event():
    images, detector = list(generate_moving_square(29, speed=10)), ActivityDetector()
    events, traced_bytes = [], []
    tracemalloc.start()
    for index in range(1500):
        events += detector.push(Frame(images[index % len(images)], index / 5), Motion(1.0))
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert [event.state for event in events] == ["start"]
    assert max(traced_bytes[750:]) < 1.05 * max(traced_bytes[:300])


@pytest.fixture(scope="module")
def tree_images(data):
    """The images of `fall` in which only the tree moves."""
    return [frame.gray for frame in read_frames(data / "cdnet" / "fall.mp4", width=640)][40:455]


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda images: images[31:],
        lambda images: images[103:],
        lambda images: images[::-1],
        lambda images: images[::3],
        lambda images: [images[62]] * 200 + images[62:],
        lambda images: [image[:240, :320] for image in images],
    ],
    ids=["late start", "start in a gust", "reversed", "faster", "after a still scene", "cropped"],
)
def test_a_swaying_tree_starts_no_event(tree_images, transform):
    assert detect_events(transform(tree_images), 25) == []


@pytest.mark.parametrize(("zone", "expected_count"), [("all", 2), ("road", 1)])
def test_crossing_a_machines_parts_is_activity_outside_a_rhythm_zone(zone, expected_count):
    walkers = [
        CAMERA.create_walker(start_s, start_s + 3, speed=110, height=120) for start_s in (1, 7)
    ]
    flow, detector = OpticalFlow(device="cpu"), ActivityDetector({zone: FULL_FRAME_POLYGON})
    events = []
    for frame in create_frames(CAMERA.render(12, *walkers), CAMERA.fps):
        rhythm_zone = zone if frame.time_s > 4.5 else None
        events += detector.push(frame, flow.push(frame), rhythm_zone=rhythm_zone)
    assert sum(event.state == "start" for event in events) == expected_count


@pytest.mark.parametrize(("interval_s", "speed"), [(1.6, 90), (1.2, 110)])
def test_dense_traffic_of_identical_cars_is_one_event(interval_s, speed):
    start_s, duration_s, car_length = 2, 26, 44

    def draw_cars(image, time_s):
        distances = (time_s - start_s) * speed - np.arange(ROAD_CAMERA.size[1])
        image = image.copy()
        image[110:130, (distances > 0) & (distances % (interval_s * speed) < car_length)] = 235
        return image

    events = detect_events(ROAD_CAMERA.render(duration_s, draw_cars), ROAD_CAMERA.fps)
    assert_intervals(events, [(start_s, duration_s)])


def test_the_event_of_a_fast_object_ends_when_it_parks():
    car = ROAD_CAMERA.create_walker(2, 4, speed=180, height=90, intensity=235, stays=True)
    events = detect_events(ROAD_CAMERA.render(12, car), ROAD_CAMERA.fps)
    assert_intervals(events, [(2, 4)], tolerance_s=0.5)
