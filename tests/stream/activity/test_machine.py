"""`MachineEventDetector` across reconnects and lost frames, with a scripted cycle count."""

import numpy as np
import pytest

from flowprofile.stream import Frame, Motion
from flowprofile.stream.activity.event import CycleState
from flowprofile.stream.activity.machine import MachineEventDetector
from flowprofile.stream.rhythm.reason import Reason
from support.events import get_received_indices

FPS = 10
IMAGE = np.arange(64, dtype=np.uint8).reshape(8, 8)
MOVING = Motion(1, moving=0.1, box=(2, 2, 6, 6))


def run_with_reconnects(motion, state):
    """Return the times of stall alerts in 8 s connections that are 2 s apart."""
    detector, alerts_s = MachineEventDetector(stall_after_s=10), []
    searching = state._replace(reason=None)
    for connection in range(6):
        for index in range(8 * FPS):
            time_s = 10 * connection + index / FPS
            frame = Frame(IMAGE, time_s, restart=index == 0)
            events = detector.push(frame, motion, state if index > 30 else searching)
            alerts_s += [time_s for event in events if event.type == "stall"]
        detector.finish("offline")
    return alerts_s


def test_observed_time_adds_up_to_a_stall_across_reconnects():
    actual = run_with_reconnects(Motion(), CycleState(0, reason=Reason.STILL, changed=False))
    assert actual == pytest.approx([12, 22, 32, 42, 52], abs=0.3)


def test_a_machine_too_slow_to_lock_between_reconnects_raises_no_stall():
    assert run_with_reconnects(MOVING, CycleState(0, reason=Reason.NO_REPEAT)) == []


@pytest.mark.parametrize(
    ("motion", "reason", "expected"),
    [(MOVING, Reason.NO_REPEAT, "unobserved"), (Motion(), Reason.STOPPED, "stopped")],
)
def test_a_lock_lost_with_frames_is_unobserved_unless_nothing_moves(motion, reason, expected):
    detector, events = MachineEventDetector("press", stall_after_s=8), []
    for index in get_received_indices(4, 250).tolist():
        locked = MOVING, CycleState(index / 10, period_frames=10, period_s=1)
        unlocked = motion, CycleState(10, reason=reason, changed=bool(motion.box))
        events += detector.push(Frame(IMAGE, index / FPS), *(locked if index <= 100 else unlocked))
    assert [event.reason for event in events if event.end] == [expected]
    assert detector.is_observed == bool(detector.stall_event) == (expected == "stopped")
