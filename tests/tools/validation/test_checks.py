"""The methods meet the targets of `flowprofile check`. The long checks run at a reduced size."""

from functools import partial

import pytest

from flowprofile.tools.synthetic.camera import SyntheticCamera
from flowprofile.tools.validation import check_embedding, check_events, check_rhythm
from flowprofile.tools.validation.check_events import (
    EMPTY_SCENARIOS,
    WALKER_SCENARIOS,
    matches_walk,
    run_scenario,
)

pytestmark = pytest.mark.slow

CAMERA = SyntheticCamera((180, 320), 12, seed=5)  # not one of those that the command uses


def get_check_id(check):
    function = getattr(check, "func", check)
    return f"{function.__module__.rpartition('_')[2]}-{function.__name__}"


def assert_all_passed(results):
    results = list(results)
    assert results
    assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize(
    "check",
    [
        check_embedding.check_rotating_objects,
        check_embedding.check_actions,
        check_embedding.check_joint_embedding,
        check_rhythm.check_walkers,
        check_rhythm.check_real_footage,
        check_events.check_real_footage,
    ],
    ids=get_check_id,
)
def test_meets_targets_on_public_data(data, check):
    assert_all_passed(check(data))


@pytest.mark.parametrize(
    "check",
    [
        check_rhythm.check_online_embedding,
        partial(check_rhythm.check_speed_drift, clip_count=20),
        check_rhythm.check_small_part,
        check_rhythm.check_stops,
        partial(check_rhythm.check_camera_drift, frame_count=1000),
        check_rhythm.check_scene_cut,
        partial(check_rhythm.check_long_run, hours=0.25),
    ],
    ids=get_check_id,
)
def test_meets_targets_on_synthetic_clips(check):
    assert_all_passed(check())


@pytest.mark.parametrize("name", EMPTY_SCENARIOS)
def test_disturbance_causes_no_event(name):
    assert run_scenario(CAMERA, EMPTY_SCENARIOS[name]) == []


@pytest.mark.parametrize("name", WALKER_SCENARIOS)
def test_walker_causes_one_event(name):
    events = run_scenario(CAMERA, WALKER_SCENARIOS[name])
    assert matches_walk(events), events
