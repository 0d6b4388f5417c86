"""The reasons for which no period is reported."""

from enum import StrEnum


class Reason(StrEnum):
    """Why there is no period. The values appear in messages and saved files."""

    STILL = "nothing moves"
    NO_REPEAT = "the motion does not repeat"
    UNSURE = "too few clear cycles to be sure"
    TOO_FAST = "too fast for the frame rate"
    STOPPED = "the rhythm has stopped"
    UNTIMED = "the frames have no times"
