"""`embed`: the MKR of a whole clip, a curve in three dimensions."""

from functools import cached_property

import numpy as np

from flowprofile.stream.features.thumbnails import ClipFrames

from .clip import Clip
from .graphs import Graph, compute_spatial_weights, get_temporal_graph
from .solver import LCurve, check_xi, compute_l_curve, solve_mkr
from .subsampling import SubsampledClip


def embed(arrays: ClipFrames, *, xi_t: float | None = None) -> Embedding:
    """Compute the Multi-Kernel Representation (MKR) of a clip of 16 to 100,000 frames.

    Args:
        arrays: (H, W) gray or (H, W, 3) RGB arrays, or `Frame`s, which are read one at a time.
        xi_t: the weight of the temporal graph, from 0 (Laplacian Eigenmaps) to 1. The default is
            the corner of the L-curve.
    """
    check_xi(xi_t)
    return Embedding(Clip(arrays), xi_t)


class Embedding:
    """The result of `embed`.

    Attributes:
        embedding: (n, 3) float64. A periodic motion turns counterclockwise in the first two
            columns, once per cycle, and increases in the third. All zero if nothing moves.
        xi_t: the weight of the temporal graph that was used.
        cycles: the number of cycles; 0 without a rhythm.
        period_frames, period_s: None without a rhythm. `period_s` needs `Frame`s with timestamps.
        phase: (n,) unwrapped radians, or None without a rhythm.
        confidence: in the rhythm, from 0 to 1.
        reason: why there is no rhythm, or None.
        solved: the indices of the frames in the graphs. The other frames are interpolated.
    """

    def __init__(self, clip: Clip, xi_t: float | None) -> None:
        self._subsampled = subsampled = SubsampledClip(clip)
        solution = subsampled.solution
        if xi_t is not None:
            solution = solve_mkr(subsampled.distances, xi_t=xi_t)
        self.embedding = subsampled.extend_embedding(solution.embedding)
        self.xi_t = float(solution.xi_t)
        self.solved = subsampled.landmark_indices
        rhythm = clip.rhythm
        self.cycles, self.confidence, self.reason = rhythm.cycles, rhythm.confidence, rhythm.reason
        self.period_frames, self.period_s = rhythm.period_frames, clip.period_s
        self.phase = None if rhythm.reason else rhythm.phase

    @cached_property
    def eigenmaps(self) -> np.ndarray:
        """(n, 3) plain Laplacian Eigenmaps, which is the embedding at ξt = 0."""
        solution = solve_mkr(self._subsampled.distances, xi_t=0)
        return self._subsampled.extend_embedding(solution.embedding)

    @cached_property
    def l_curve(self) -> LCurve:
        """The spatial and temporal errors for ξt from 0 to 1."""
        distances = self._subsampled.solution.delay_distances
        spatial = Graph(compute_spatial_weights(distances))
        return compute_l_curve(spatial, get_temporal_graph(len(distances)), self.xi_t)

    def __repr__(self) -> str:
        rhythm = self.reason or f"{self.cycles:.1f} cycles"
        return f"<Embedding of {len(self.embedding)} frames, xi_t {self.xi_t:.2f}, {rhythm}>"
