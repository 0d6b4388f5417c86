"""Checks of online MKR and cycle counting, on synthetic clips and on real footage."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, product
from pathlib import Path

import numpy as np

from flowprofile.stream import Frame, MKRState, OnlineMKR, OpticalFlow, embed, read_frames
from flowprofile.tools.datasets import load_weizmann_masks
from flowprofile.tools.synthetic.scenes import (
    MACHINE_KINDS,
    SyntheticScene,
    generate_drifting_phases,
    generate_shift_phases,
    generate_stroke_phases,
    render_drifting_camera,
    render_machine,
)
from flowprofile.tools.synthetic.writer import FPS, create_timed_frames, round_trip_h264

from .metrics import (
    CheckResult,
    compute_subspace_agreement,
    estimate_signal_phase,
    is_helix,
    measure_leg_spread,
)

FIRST_SEED = 7000
COUNT_TOLERANCE_CYCLES = 0.5
# Numbers of Tralie and Perea's clips; model-labelled.
PERIODIC_CLIPS = (0, 2, 4, 9, 11, 15)
APERIODIC_CLIPS = (5, 7, 18)


def run_checks(data_directory: Path) -> Iterator[CheckResult]:
    yield from check_online_embedding()
    yield from check_speed_drift()
    yield from check_period_range()
    yield from check_idle_intervals()
    yield from check_small_part()
    yield from check_stops()
    yield from check_camera_drift()
    yield from check_scene_cut()
    yield from check_long_run()
    yield from check_walkers(data_directory)
    yield from check_real_footage(data_directory)


def track_rhythm(frames: Iterable[Frame]) -> Iterator[MKRState]:
    """Run `frames` through `OpticalFlow` and `OnlineMKR` on the CPU, as a pipeline does."""
    flow, mkr = OpticalFlow(device="cpu"), OnlineMKR(device="cpu")
    return (state for frame in frames if (state := mkr.push(frame, flow.push(frame))))


def check_online_embedding() -> Iterator[CheckResult]:
    agreements, outcomes = [], []
    for seed, (kind, period) in enumerate(product(MACHINE_KINDS, (19.3, 31, 44.6)), FIRST_SEED):
        # The lengths differ, so that the clips end at different times after the last solve.
        phases = np.arange(330 + 7 * (seed - FIRST_SEED)) / period
        images = list(render_machine(SyntheticScene(seed), kind, phases))
        *_, state = track_rhythm(create_timed_frames(images))
        batch_embedding = embed(images[-256:]).embedding
        agreements.append(compute_subspace_agreement(state.embedding, batch_embedding))
        outcomes.append(is_helix(state.embedding, math.tau * phases[-256:]))
    yield _evaluate_pass_rate("Online, on generated motion: a helix", outcomes)
    name, min_agreement = "Online against batch, window of 256", min(agreements)
    yield CheckResult(name, f"{min_agreement:.3f} at worst", "0.98", min_agreement >= 0.98)


def check_speed_drift(clip_count: int = 120) -> Iterator[CheckResult]:
    outcomes = []
    for seed in range(FIRST_SEED, FIRST_SEED + clip_count):
        scene = SyntheticScene(seed)
        period = scene.rng.uniform(10, 60)
        frame_count = int(period * scene.rng.uniform(6, 14))
        phases = generate_drifting_phases(scene.rng, frame_count, period)
        images = render_machine(scene, MACHINE_KINDS[seed % 4], phases)
        outcomes.append(_is_count_correct(create_timed_frames(images), phases))
    name = "Speed drifts by up to 50%: count within half a cycle"
    yield _evaluate_pass_rate(name, outcomes, min_fraction=0.95)


def check_period_range() -> Iterator[CheckResult]:
    outcomes = []
    periods = (6, 6.5, 7.3, 9.5, 13.3, 60, 160, 500, 60 * FPS)
    for seed, (kind, period) in enumerate(product(MACHINE_KINDS, periods), FIRST_SEED):
        phases = np.arange(int(max(200, 4 * period))) / period
        images = render_machine(SyntheticScene(seed), kind, phases)
        *_, state = track_rhythm(create_timed_frames(images))
        period_error = abs((state.period_frames or 0) / period - 1)
        count_error = abs(state.cycles - phases[-1])
        outcomes.append(period_error <= 0.03 and count_error <= COUNT_TOLERANCE_CYCLES)
    name = "Periods from 6 frames to 60 s: period within 3%, and the count"
    yield _evaluate_pass_rate(name, outcomes)


def check_idle_intervals() -> Iterator[CheckResult]:
    outcomes = []
    cases = product(MACHINE_KINDS, ((8, 40), (20, 150), (15, 60 * FPS), (75, 200)))
    for seed, (kind, (stroke_frames, max_idle_frames)) in enumerate(cases, FIRST_SEED):
        scene = SyntheticScene(seed, noise=6)
        phases = generate_stroke_phases(stroke_frames, scene.rng.integers(0, max_idle_frames, 8))
        frames = create_timed_frames(render_machine(scene, kind, phases))
        outcomes.append(_is_count_correct(frames, phases))
    yield _evaluate_pass_rate("Uneven rests of up to 60 s between strokes: the count", outcomes)


def check_small_part() -> Iterator[CheckResult]:
    outcomes = []
    for seed, (kind, period) in enumerate(product(MACHINE_KINDS, (8.4, 27)), FIRST_SEED):
        scene, phases = SyntheticScene(seed, size=(360, 640), noise=10), np.arange(250) / period
        images = render_machine(scene, kind, phases, amplitude=12 / 360)
        outcomes.append(_is_count_correct(round_trip_h264(images), phases))
    name = "A part of 24 pixels in a noisy 640×360 H.264 scene: the count"
    yield _evaluate_pass_rate(name, outcomes)


def check_stops() -> Iterator[CheckResult]:
    """Measure the count's error, and for how many cycles a period is reported after a stop."""
    errors, delays = [], []
    for seed, (kind, period) in enumerate(product(MACHINE_KINDS, (11, 34)), FIRST_SEED):
        speeds = np.repeat([0, 1, 0, 1, 0], [90, int(7.4 * period), 200, int(4.3 * period), 120])
        phases = np.cumsum(speeds) / period
        images = render_machine(SyntheticScene(seed, size=(180, 320)), kind, phases)
        states = list(track_rhythm(round_trip_h264(images)))
        errors.append(abs(states[-1].cycles - phases[-1]))
        last_periodic_index = max(state.last for state in states if state.period_s)
        delays.append((last_periodic_index - np.flatnonzero(speeds)[-1]) / period)
    actual = f"{max(errors):.2f} cycles off; period gone after {max(delays):.2f}"
    passed = max(errors + delays) <= 1
    yield CheckResult("Two starts and stops, H.264", actual, "within 1 cycle", passed)


def check_camera_drift(frame_count: int = 5000) -> Iterator[CheckResult]:
    cases, cycle_count = list(product((3, 10, 30), (0.01, 0.04, 0.15))), 0.0
    for seed, (smoothness, spread) in enumerate(cases, FIRST_SEED):
        scene = SyntheticScene(seed)
        images = render_drifting_camera(scene, frame_count, smoothness=smoothness, spread=spread)
        cycle_count += _count_cycles(create_timed_frames(images))
    name = f"A wandering camera, {len(cases)} clips of {frame_count:,} frames"
    yield CheckResult(name, f"{cycle_count:.0f} cycles", "none", cycle_count == 0)


def check_scene_cut() -> Iterator[CheckResult]:
    """After a cut, no state may include earlier frames or report the earlier period."""
    cut_index = 300
    phases_before, phases_after = np.arange(cut_index) / 20, np.arange(300) / 33
    images = chain(
        render_machine(SyntheticScene(FIRST_SEED, size=(180, 320)), "wheel", phases_before),
        render_machine(SyntheticScene(FIRST_SEED + 1, size=(180, 320)), "pendulum", phases_after),
    )
    states = [state for state in track_rhythm(round_trip_h264(images)) if state.last >= cut_index]
    stale_count = sum(
        state.first < cut_index or abs((state.period_frames or 33) - 33) > 1 for state in states
    )
    error = abs(states[-1].cycles - phases_before[-1] - phases_after[-1])
    actual = f"{stale_count} stale states, {error:.2f} cycles off"
    passed = stale_count == 0 and error <= 1
    yield CheckResult("A cut to another rhythm", actual, "none, within 1", passed)


def check_long_run(hours: float = 8) -> Iterator[CheckResult]:
    scene = SyntheticScene(FIRST_SEED, size=(36, 64))
    indices, phases = generate_shift_phases(scene.rng, int(hours * 3600 * FPS))
    poses = list(render_machine(scene, "piston", np.arange(1000) / 1000))
    images = (poses[int(phase % 1 * 1000)] for phase in phases)
    cycle_count = _count_cycles(create_timed_frames(images, indices.tolist()))
    true_count = phases[-1] - phases[0]
    yield CheckResult(
        f"A shift of {hours:g} hours, with pauses and lost frames",
        f"{cycle_count:,.1f} of {true_count:,.1f} cycles",
        "within 0.5%",
        abs(cycle_count / true_count - 1) <= 0.005,
    )


def check_walkers(data_directory: Path) -> Iterator[CheckResult]:
    """Compare the reported period with the step period that is measured on the legs."""
    centered_clips, outcomes = load_weizmann_masks(data_directory, centered=True), []
    for name, masks in load_weizmann_masks(data_directory).items():
        if "_walk" not in name:
            continue
        true_phase = estimate_signal_phase(measure_leg_spread(centered_clips[name]))
        true_period = math.tau / float(np.diff(true_phase).mean())
        period = _measure_median_period(create_timed_frames(masks)) or 0
        outcomes.append(abs(period / true_period - 1) <= 0.1)
        if name == "ido_walk":
            frames = read_frames(data_directory / "weizmann" / "ido_walk.avi")
            period = _measure_median_period(frames) or 0
            yield CheckResult(
                "`ido_walk.avi`: frames a step",
                f"{period:.1f}",
                f"{true_period:.1f}, within 10%",
                abs(period / true_period - 1) <= 0.1,
            )
    name = "Weizmann walkers who cross the picture: their step"
    yield _evaluate_pass_rate(name, outcomes, min_fraction=0.8)


def check_real_footage(data_directory: Path) -> Iterator[CheckResult]:
    def has_period(clip_number: int) -> bool:
        frames = read_frames(data_directory / "periodic" / f"{clip_number}.ogg", width=640)
        return _measure_median_period(frames) is not None

    outcomes = [has_period(number) for number in PERIODIC_CLIPS]
    yield _evaluate_pass_rate("`periodic`: clips that repeat lock", outcomes)
    outcomes = [not has_period(number) for number in APERIODIC_CLIPS]
    yield _evaluate_pass_rate("`periodic`: the others never do", outcomes)


def _count_cycles(frames: Iterable[Frame]) -> float:
    return max(state.cycles for state in track_rhythm(frames))


def _is_count_correct(frames: Iterable[Frame], phases: np.ndarray) -> bool:
    return abs(_count_cycles(frames) - phases[-1]) <= COUNT_TOLERANCE_CYCLES


def _measure_median_period(frames: Iterable[Frame]) -> float | None:
    """Return the median of the reported periods in frames, or None if there was none."""
    periods = [state.period_frames for state in track_rhythm(frames) if state.period_frames]
    return float(np.median(periods)) if periods else None


def _evaluate_pass_rate(name: str, outcomes: list[bool], min_fraction: float = 1) -> CheckResult:
    expected = "all" if min_fraction == 1 else f"{min_fraction:.0%}"
    passed = sum(outcomes) >= min_fraction * len(outcomes)
    return CheckResult(name, f"{sum(outcomes)} of {len(outcomes)}", expected, passed)
