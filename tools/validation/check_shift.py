"""An end-to-end check: a synthetic eight-hour shift through the pipeline, history and recap."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream import Frame
from flowprofile.tools.recap.sources import open_history
from flowprofile.tools.synthetic.scenes import SyntheticScene, render_machine

from .metrics import CheckResult

FPS = 2
PERIOD_S = 6.0
FRAME_SIZE = (36, 64)  # (height, width)
START_S = 1_780_000_000.0  # Unix time
DURATION_S = 8 * 3600
# (start, duration) in minutes. The machine stops in a pause, and keeps running in a camera outage.
PAUSES = ((50, 5), (120, 15), (171, 0.75), (240, 30), (333, 2), (410, 8))
OUTAGES = ((80, 3), (200, 0.5), (300, 10), (450, 1))
RESTART_OUTAGE_INDEX = 2  # during this outage the pipeline is stopped, and a new one started
FRAME_LOSS_FRACTION = 0.01  # lost singly, outside the outages


class SyntheticShift:
    """The ground truth of the shift: one array element per frame, including the lost ones."""

    def __init__(self, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.times_s = np.arange(DURATION_S * FPS + 1) / FPS
        self.is_paused = self._create_mask(PAUSES)
        self.is_offline = self._create_mask(OUTAGES)
        speed_factors = 1 + 0.1 * np.sin(self.times_s / 900 + seed)
        phase_steps = np.where(self.is_paused, 0, speed_factors / (PERIOD_S * FPS))
        self.phases = np.cumsum(phase_steps)  # the cumulative cycle count
        self.observed_cycles = float(phase_steps[~self.is_offline].sum())
        self.is_received = ~self.is_offline & (rng.random(len(phase_steps)) >= FRAME_LOSS_FRACTION)
        self.restart_s = 60 * OUTAGES[RESTART_OUTAGE_INDEX][0]

    def _create_mask(self, intervals: tuple[tuple[float, float], ...]) -> np.ndarray:
        minutes = self.times_s / 60
        masks = [(start <= minutes) & (minutes < start + length) for start, length in intervals]
        return np.any(masks, axis=0)


def run_checks(data_directory: Path) -> Iterator[CheckResult]:
    """This group is entirely synthetic, so it reads nothing from `data_directory`."""
    shift = SyntheticShift()
    with tempfile.TemporaryDirectory() as store_directory:
        record_shift(shift, store_directory)
        yield from evaluate_history(shift, store_directory)


def record_shift(shift: SyntheticShift, store_directory: str, seed: int = 0) -> None:
    """Push the received frames through two successive pipelines that write one history."""
    settings = Settings(store=store_directory, stall_after=30, device="cpu")
    indices = np.flatnonzero(shift.is_received)
    images = render_machine(SyntheticScene(seed, size=FRAME_SIZE), "wheel", shift.phases[indices])
    restart_position = np.searchsorted(shift.times_s[indices], shift.restart_s)
    for run_indices in np.split(indices, [restart_position]):
        previous_index = run_indices[0]
        with Pipeline(settings) as pipeline:
            for index, image in zip(run_indices.tolist(), images, strict=False):
                time_s = shift.times_s[index]
                restart = bool(shift.is_offline[previous_index:index].any())
                frame = Frame(image, time_s, index=index, restart=restart, wall_s=START_S + time_s)
                pipeline.push(frame, camera="press")
                previous_index = index


def evaluate_history(shift: SyntheticShift, store_directory: str) -> Iterator[CheckResult]:
    """Compare the recap of the history in `store_directory` with the ground truth."""
    with open_history(store_directory, since=None, until=None, camera=None, zone=None) as query:
        [report] = query.build_reports(moment_count=0)
    error = report.cycles / shift.observed_cycles - 1
    actual = f"{report.cycles:,.0f} of {shift.observed_cycles:,.0f}, {error:+.2%}"
    yield CheckResult("eight-hour shift: cycles", actual, "within 0.5%", abs(error) <= 0.005)

    actual, passed = f"{len(report.stops)} of {len(PAUSES)}", len(report.stops) == len(PAUSES)
    if passed:
        true_bounds_s = START_S + 60 * np.cumsum(PAUSES, axis=1)
        error_s = np.abs(np.array(report.stops)[:, :2] - true_bounds_s).max()
        actual, passed = f"{actual}, ends within {error_s:.1f} s", bool(error_s <= 2 * PERIOD_S)
    yield CheckResult("eight-hour shift: stops", actual, f"all, within {2 * PERIOD_S:g} s", passed)

    outage_s, reported_s = int(shift.is_offline.sum()) / FPS, report.unobserved.total_s
    actual = f"{reported_s:.0f} s of {outage_s:.0f} s"
    passed = abs(reported_s / outage_s - 1) <= 0.01
    yield CheckResult("eight-hour shift: unobserved", actual, "within 1%", passed)
