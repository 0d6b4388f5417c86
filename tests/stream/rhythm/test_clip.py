"""The rhythm of a whole clip."""

import numpy as np
import pytest

from flowprofile.stream.errors import InputError
from flowprofile.stream.rhythm.clip import measure_rhythm
from flowprofile.stream.rhythm.reason import Reason
from support.periodic_clips import create_linear_phase, render_blob, render_two_blobs


@pytest.mark.parametrize("reciprocating", [False, True])
def test_phase_is_backfilled_before_detection(reciprocating):
    phase = create_linear_phase(300, 31) + 1.5 * np.sin(np.arange(300) / 50)
    rhythm = measure_rhythm(255 * render_blob(phase, reciprocating=reciprocating))
    assert rhythm.cycles == pytest.approx(np.ptp(phase) / 2 / np.pi, abs=0.15)
    assert rhythm.period_frames == pytest.approx(31, rel=0.15)
    assert np.abs(rhythm.phase - phase).max() < 0.7
    assert (rhythm.reason, rhythm.tracks_subject) == (None, False)


def test_nearly_symmetric_object_counts_full_revolutions():
    rhythm = measure_rhythm(render_two_blobs(np.arange(216) / 72, 0.85))
    assert (rhythm.cycles, rhythm.period_frames) == pytest.approx((3, 72), rel=0.05)


def test_too_few_cycles_give_tentative_phase_and_no_count():
    phase = create_linear_phase(50, 28)
    rhythm = measure_rhythm(255 * render_blob(phase))
    assert (rhythm.cycles, rhythm.period_frames, rhythm.reason) == (0, None, Reason.UNSURE)
    assert np.abs(rhythm.phase - phase).max() < 0.6


def test_reason_is_still_only_if_no_frame_changes():
    phase = np.clip(create_linear_phase(200, 80), 0, 3)
    assert measure_rhythm(255 * render_blob(phase)).reason == Reason.NO_REPEAT
    assert measure_rhythm(255 * render_blob(0 * phase)).reason == Reason.STILL


def test_empty_clip_is_rejected():
    with pytest.raises(InputError, match="at least one frame"):
        measure_rhythm([])
