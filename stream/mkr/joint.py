"""`embed_jointly`: Multiple Manifold Learning (MML), which puts several clips on one helix.

No pixel is compared across clips. Each clip's self-similarity matrix is binned by phase into a
signature, and circular cross-correlation of the signatures aligns the phases.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from flowprofile.stream.errors import InputError
from flowprofile.stream.features.distances import Matrix, compute_squared_distances
from flowprofile.stream.features.thumbnails import ClipFrames

from .clip import Clip, compute_cycle_means
from .graphs import Graph, compute_progress_weights, compute_spatial_weights, sinkhorn_normalize
from .solver import check_xi, find_l_curve_corner, orient_axes, solve_mixture
from .subsampling import MAX_LANDMARK_COUNT, SubsampledClip

MAX_CLIP_COUNT = 64
MIN_LANDMARKS_PER_CLIP = 64  # for any number of clips
EDGE_CONCENTRATION = 10  # κ of the von Mises kernel that connects frames of similar phase
PHASE_BIN_COUNT = 48
BIN_CONCENTRATION = 60  # κ of the von Mises kernel that bins frames; about one bin wide
MIN_PHASE_DIFFERENCE_BINS = 3  # distances at smaller phase differences are dominated by noise
PERIOD_RATIO_TOLERANCE = 0.35  # octaves


def embed_jointly(clips: Iterable[ClipFrames], *, xi_t: float | None = None) -> JointEmbedding:
    """Compute the joint embedding (MML combined with MKR) of 2 to 64 clips of a similar motion.

    The clips may differ in size, length, speed and subject. Each clip and `xi_t` are as for
    `embed`. An aperiodic clip is treated as a single cycle.
    """
    check_xi(xi_t)
    sources = list(clips)
    check_clip_count(len(sources))
    loaded_clips = []
    for index, frames in enumerate(sources):
        try:
            loaded_clips.append(Clip(frames))
        except InputError as error:
            raise InputError(f"clip {index}: {error}") from error
    return JointEmbedding(loaded_clips, xi_t)


def check_clip_count(count: int) -> None:
    """Raise `InputError` unless `count` clips can be embedded jointly."""
    if not 2 <= count <= MAX_CLIP_COUNT:
        raise InputError(f"a joint embedding takes 2 to {MAX_CLIP_COUNT} clips, not {count}")


class JointEmbedding:
    """The result of `embed_jointly`.

    Attributes:
        embeddings: one (n, 3) array for each clip, in a common space.
        phases: one (n,) array for each clip, in unwrapped radians. Equal angles are matching poses.
        matches: for each clip, the correlation of its cycle with the others', from −1 to 1.
        match: the mean of `matches`.
        margins: for each clip, how much lower its best match is at a shift of a quarter cycle or
            more. Near 0, as for a symmetric motion, the alignment may be half a cycle off.
        xi_t: the weight of the temporal graph that was used.
    """

    def __init__(self, clips: Sequence[Clip], xi_t: float | None) -> None:
        subsampled = list(map(SubsampledClip, clips, _allocate_landmarks(clips), strict=True))
        landmarks = [clip.landmark_indices for clip in subsampled]
        phases = [_compute_smoothed_phase(clip) for clip in clips]
        alignment = align_phases(
            list(map(_compute_alignment_distances, clips, landmarks, strict=True)),
            [phase[indices] for phase, indices in zip(phases, landmarks, strict=True)],
            [clip.likely_period_frames or len(clip) for clip in clips],
        )
        self.phases = [
            phase * factor + shift
            for phase, factor, shift in zip(
                phases, alignment.factors, alignment.shifts, strict=True
            )
        ]
        self.matches, self.margins = alignment.matches, alignment.margins
        self.match = float(alignment.matches.mean())

        spatial = _create_joint_spatial_graph(subsampled, self.phases)
        progress = [np.linspace(0, 1, len(indices)) for indices in landmarks]
        temporal = Graph(compute_progress_weights(np.concatenate(progress)))
        self.xi_t = find_l_curve_corner(spatial, temporal) if xi_t is None else float(xi_t)
        vectors = solve_mixture(spatial, temporal, self.xi_t).astype(np.float64)
        clip_starts = np.cumsum([len(indices) for indices in landmarks[:-1]]).tolist()
        points = orient_axes(vectors * np.sqrt(len(vectors)), clip_starts)
        self.embeddings = [
            clip.extend_embedding(clip_points)
            for clip, clip_points in zip(subsampled, np.split(points, clip_starts), strict=True)
        ]

    def poses(self, count: int = 8) -> np.ndarray:
        """Return (clips, count) frame indices: a row is one cycle, and a column is one pose."""
        rows = []
        for phase in self.phases:
            start = 2 * np.pi * np.floor((phase[0] + phase[-1]) / (4 * np.pi))  # the middle cycle
            targets = start + 2 * np.pi * np.arange(count) / count
            offsets = phase - targets[:, None]
            rows.append(np.argmax(np.cos(offsets) - 0.002 * np.abs(offsets), axis=1))
        return np.array(rows)

    def __repr__(self) -> str:
        return f"<JointEmbedding of {len(self.embeddings)} clips, match {self.match:.2f}>"


def _compute_smoothed_phase(clip: Clip) -> np.ndarray:
    """Return the clip's (n,) phase in radians, low-pass filtered to remove tracking jitter."""
    sigma_frames = min((clip.likely_period_frames or len(clip)) / 5, 3)
    padded = np.pad(2 * np.pi * clip.cycle_counts, 12, "reflect", reflect_type="odd")
    return gaussian_filter1d(padded, sigma_frames, radius=12)[12:-12]


def _compute_alignment_distances(clip: Clip, landmarks: np.ndarray) -> Matrix:
    """Return the (m, m) sum of the normalized distances of pose features, pixels and brightness.

    Any one of the three alone can give an alignment that is half a cycle off.
    """
    period = clip.likely_period_frames
    feature_sets = [
        clip.extract_pose_features(period, fit_indices=landmarks) if period else clip.thumbnails
    ]
    if period and not clip.rhythm.tracks_subject:
        brightness = clip.brightness - compute_cycle_means(clip.brightness, period)
        feature_sets += [clip.thumbnails, brightness]
    matrices = [compute_squared_distances(features[landmarks]) for features in feature_sets]
    return np.sum([distances / (distances.mean() or 1) for distances in matrices], axis=0)


def _allocate_landmarks(clips: Sequence[Clip]) -> list[int]:
    """Return each clip's maximum landmark count, by max-min fair allocation."""
    remaining = max(MAX_LANDMARK_COUNT, MIN_LANDMARKS_PER_CLIP * len(clips))
    counts = [0] * len(clips)
    for rank, index in enumerate(np.argsort([len(clip) for clip in clips])):
        counts[index] = min(len(clips[index]), remaining // (len(clips) - rank))
        remaining -= counts[index]
    return counts


def _create_joint_spatial_graph(
    clips: Sequence[SubsampledClip], phases: Sequence[np.ndarray]
) -> Graph:
    """Return the mean of the clips' block-diagonal spatial graphs and a phase-similarity graph."""
    landmark_phases = [
        phase[clip.landmark_indices] for phase, clip in zip(phases, clips, strict=True)
    ]
    angles = (np.concatenate(landmark_phases) % (2 * np.pi)).astype(np.float32)
    weights = sinkhorn_normalize(
        np.exp(EDGE_CONCENTRATION * (np.cos(angles - angles[:, None]) - 1))
    )
    start = 0
    for clip in clips:
        stop = start + len(clip.landmark_indices)
        weights[start:stop, start:stop] += compute_spatial_weights(clip.solution.delay_distances)
        start = stop
    weights /= 2
    return Graph(weights)


class PhaseAlignment(NamedTuple):
    """One value for each clip. Its common phase is its factor × its own phase + its shift."""

    factors: np.ndarray  # 1 or 2
    shifts: np.ndarray  # radians
    matches: np.ndarray  # the correlation of the clip's signature with the mean of the others
    margins: np.ndarray  # how much lower that is at the best shift a quarter cycle or more away


def align_phases(
    distances: Sequence[Matrix], phases: Sequence[np.ndarray], periods: Sequence[float]
) -> PhaseAlignment:
    """Align two or more clips, given each one's (m, m) distances, (m,) phase and period."""
    tables = list(map(_bin_distances_by_phase, distances, phases, strict=True))
    factors = _estimate_phase_factors(tables, np.asarray(periods))
    signatures = [
        _compute_signature(_bin_distances_by_phase(clip_distances, factor * phase))
        for clip_distances, phase, factor in zip(distances, phases, factors, strict=True)
    ]
    return _optimize_shifts(signatures, factors)


def _estimate_phase_factors(tables: Sequence[np.ndarray], periods: np.ndarray) -> np.ndarray:
    """Return 2 for each clip whose cycle is a stride where another's is a step, otherwise 1.

    A stride lasts about twice as long and, unlike a slow step, has two similar halves.
    """
    half, quarter = PHASE_BIN_COUNT // 2, PHASE_BIN_COUNT // 4
    has_similar_halves = np.array(
        [table[:, half].mean() < table[:, quarter].mean() for table in tables]
    )
    octaves = np.log2(periods[:, None] / periods[~has_similar_halves])
    is_double = np.abs(octaves - 1) < PERIOD_RATIO_TOLERANCE
    return np.where(has_similar_halves & is_double.any(axis=1), 2, 1)


def _bin_distances_by_phase(distances: Matrix, phase: np.ndarray) -> np.ndarray:
    """Return the (bins, bins) mean of √D by phase (rows) and by phase difference (columns)."""
    bins = np.arange(PHASE_BIN_COUNT)
    centers = 2 * np.pi * bins[:, None] / PHASE_BIN_COUNT
    weights = np.exp(BIN_CONCENTRATION * (np.cos(phase - centers) - 1))
    weights /= weights.sum(axis=1, keepdims=True)
    pair_weights = 1 - weights @ weights.T  # excludes the pairs of a frame with itself
    table = weights @ np.sqrt(distances) @ weights.T / np.maximum(pair_weights, 1e-9)
    return table[bins[:, None], (bins[:, None] + bins) % PHASE_BIN_COUNT]


def _compute_signature(table: np.ndarray) -> np.ndarray:
    """Return `table` less its component that depends only on the phase difference, normalized."""
    table = table[:, MIN_PHASE_DIFFERENCE_BINS : 1 - MIN_PHASE_DIFFERENCE_BINS]
    return _normalize_l2(table - table.mean(axis=0))


def _optimize_shifts(signatures: Sequence[np.ndarray], factors: np.ndarray) -> PhaseAlignment:
    """Maximize the sum of pairwise correlations over cyclic shifts, by coordinate ascent.

    The ascent is restarted with each clip as the reference. The first clip's shift is 0.
    """
    clips, bins = np.arange(len(signatures)), np.arange(PHASE_BIN_COUNT)
    shifted = np.array(
        [[np.roll(signature, shift, axis=0).ravel() for shift in bins] for signature in signatures]
    )
    # correlations[a, k, b] is that of signature a, shifted by k bins, with signature b.
    correlations = shifted @ shifted[:, 0].T
    correlations[clips, :, clips] = 0

    def score_shifts(clip: int, shifts: np.ndarray) -> np.ndarray:
        return correlations[clip, (bins[:, None] - shifts) % PHASE_BIN_COUNT, clips].sum(axis=1)

    def refine_shifts(shifts: np.ndarray) -> np.ndarray:
        for clip in 4 * clips.tolist():
            shifts[clip] = score_shifts(clip, shifts).argmax()
        return shifts

    def compute_objective(shifts: np.ndarray) -> float:
        return sum(score_shifts(clip, shifts)[shift] for clip, shift in enumerate(shifts))

    shifts = max(
        (refine_shifts(correlations[:, :, reference].argmax(axis=1)) for reference in clips),
        key=compute_objective,
    )
    aligned = shifted[clips, shifts]
    # matches[a, k] is clip a's correlation with the others, k bins away from its best shift.
    matches = np.array(
        [
            np.roll(shifted[clip] @ _normalize_l2(aligned.sum(0) - aligned[clip]), -shifts[clip])
            for clip in clips
        ]
    )
    quarter = PHASE_BIN_COUNT // 4
    margins = matches[:, 0] - matches[:, quarter : 1 - quarter].max(1)
    radians = 2 * np.pi * ((shifts - shifts[0]) % PHASE_BIN_COUNT) / PHASE_BIN_COUNT
    return PhaseAlignment(factors, radians, matches[:, 0], margins)


def _normalize_l2(values: np.ndarray) -> np.ndarray:
    return values / max(float(np.linalg.norm(values)), 1e-9)
