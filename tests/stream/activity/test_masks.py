"""Which pixels `PeriodicMotionMask` counts as a machine's parts."""

import numpy as np

from flowprofile.stream.activity.masks import PeriodicMotionMask

PRESS = np.s_[2:6, 2:6]
WALKWAY = np.s_[2:6, 20:24]
FAN = np.s_[2:6, 40:44]


def test_frequent_motion_stays_in_the_mask_and_rare_motion_decays():
    parts = PeriodicMotionMask((8, 48), 0)
    for time_s in range(1, 601):
        changed = np.zeros((8, 48), bool)
        changed[PRESS] = time_s % 10 == 5
        changed[WALKWAY] = time_s % 45 == 5
        changed[FAN] = time_s > 500
        parts.update(changed, time_s, is_running=time_s > 8)
        if time_s == 20:
            assert parts.mask[PRESS].all() and parts.mask[WALKWAY].all()
    assert parts.mask[PRESS].all() and parts.mask[FAN].all()
    assert not parts.mask[WALKWAY].any()
