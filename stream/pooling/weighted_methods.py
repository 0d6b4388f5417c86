"""The methods whose image is Σ w_t V_t: `weighted`, `exact`, `dynamic` and `eigen`.

Adding a constant to every weight does not change the image, because Σ V_t = 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.compute import Array, Device

from .buffers import (
    FLOAT64_SUM_ERROR,
    BufferPool,
    ImageBlend,
    WeightedSumBatch,
    compute_inner_products,
    normalize_min_max,
)
from .recipe import PoolingConfig
from .sum_methods import Pooler, RunningSumPooler
from .window import Block, Window

Weights = NDArray[np.float64]  # (n,)

EIGEN_POLYNOMIAL_DEGREE = 7  # approximates the half cosine to within 2e-6


def compute_eigen_weights(n: int) -> Weights:
    """Return the weights of eigen evolution pooling: the first non-constant DCT-II vector."""
    return np.cos(np.pi * (np.arange(n) + 0.5) / n)


def compute_dynamic_weights(n: int) -> Weights:
    """Return the weights α_t of approximate rank pooling, which gives a dynamic image."""
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, n + 1))])
    return 2 * (n - np.arange(n)) - (n + 1) * (harmonic[n] - harmonic[:n])


def compute_exact_weights(gram: NDArray[np.int64], energies: Weights, ridge: float) -> Weights:
    """Solve ridge regression in its dual form: (V Vᵀ + λ I)⁺ e, up to a factor.

    `gram` is the (n, n) matrix F Fᵀ, `energies` is e, and `ridge` is λ.
    """
    n, sums = len(gram), gram.sum(axis=0)
    # Center in integers, so that a repeated frame gives an eigenvalue of 0, not of rounding error.
    centered = n * n * gram - n * (sums[:, None] + sums) + sums.sum()
    eigenvalues, eigenvectors = np.linalg.eigh(centered / (n * n))
    projections = eigenvectors.T @ (energies / energies.max())
    is_significant = eigenvalues > eigenvalues[-1] * n * np.finfo(float).eps
    is_significant &= np.abs(projections) > FLOAT64_SUM_ERROR * n
    coefficients = projections[is_significant] / (eigenvalues[is_significant] + ridge)
    return eigenvectors[:, is_significant] @ coefficients


class WeightBasis(NamedTuple):
    """Weights in the separable form w_t = Σ_k c_k(n) φ_k(t, e_t).

    Each moment Σ_t φ_k F_t can then be accumulated before n is known.
    """

    evaluate_functions: Callable[[int, float], Sequence[float]]  # φ(t, e_t)
    compute_coefficients: Callable[[int], Sequence[float]]  # c(n)


ENERGY_BASIS = WeightBasis(lambda t, energy: [energy], lambda n: [1])


def create_dynamic_basis() -> WeightBasis:
    """Express α_t as −2 t + (n + 1) H_t plus a constant. Evaluate it in order, from t = 0."""
    harmonic = 0.0  # H_t

    def evaluate_functions(t: int, energy: float) -> Sequence[float]:
        nonlocal harmonic
        harmonic = harmonic + 1 / t if t else 0.0
        return [t, harmonic]

    return WeightBasis(evaluate_functions, lambda n: [-2, n + 1])


def create_eigen_basis(frame_count: int | None) -> WeightBasis:
    """Use the cosine if `frame_count` is known, else a polynomial at seven times the cost."""
    if frame_count is not None:
        weights = compute_eigen_weights(frame_count)
        return WeightBasis(lambda t, energy: [weights[t]], lambda n: [1])
    powers = np.arange(1.0, EIGEN_POLYNOMIAL_DEGREE + 1)
    series = np.polynomial.Chebyshev.interpolate(
        lambda fraction: np.cos(np.pi * fraction), EIGEN_POLYNOMIAL_DEGREE, [0, 1]
    )
    coefficients = series.convert(kind=np.polynomial.Polynomial).coef[1:]
    return WeightBasis(
        lambda t, energy: ((t + 0.5) ** powers).tolist(), lambda n: coefficients / n**powers
    )


class MomentPooler(RunningSumPooler):
    """Computes Σ w F − mean(w) ΣF from each block's moments Σ φ_k F, without storing frames.

    It serves `weighted`, and `dynamic` and `eigen` of a whole clip. The moments are floats, so
    they are summed again for each image: a running total would retain the rounding error of a
    large energy after that had left the window.
    """

    def __init__(
        self, config: PoolingConfig, size: tuple[int, int], device: Device, basis: WeightBasis
    ) -> None:
        super().__init__(config, size, device)
        self._basis = basis
        moment_count = self.peak_block_count * len(basis.compute_coefficients(1))
        self._moments = BufferPool(device, self.buffer_shape, np.float64, moment_count)
        self._moment_updates = WeightedSumBatch()

    def stage_frame(self, window: Window, block: Block, batch_index: int) -> None:
        super().stage_frame(window, block, batch_index)
        values = self._basis.evaluate_functions(window.appended_count - 1, window.energies[-1])
        if is_first := block.frame_count == 1:
            block.slots = [self._moments.acquire() for _ in values]
            block.basis_sums = [[0.0, 0.0] for _ in values]
        for slot, value, sums in zip(block.slots, values, block.basis_sums, strict=True):
            if is_first or value:
                self._moment_updates.add_term(slot, batch_index, value, overwrite=is_first)
                sums[0] += value
                sums[1] += abs(value)

    def accumulate_batch(self, rgb_rows: Array) -> None:
        super().accumulate_batch(rgb_rows)
        self._moment_updates.apply_terms(self.device, self._moments.array, rgb_rows)

    def slide_window(self, window: Window, evicted_blocks: Sequence[Block]) -> None:
        super().slide_window(window, evicted_blocks)
        self._moments.release_all(slot for block in evicted_blocks for slot in block.slots)

    def render_images(self, windows: Sequence[Window]) -> Array:
        sums, additions = self.allocate_scratch(len(windows), np.float64), WeightedSumBatch()
        terms = []
        for index, total_slot in enumerate(self.update_totals(windows)):
            window = windows[index]
            coefficients = np.array(self._basis.compute_coefficients(len(window)), float)
            for block in window.blocks:
                for slot, coefficient in zip(block.slots, coefficients, strict=True):
                    additions.add_term(index, slot, coefficient, overwrite=index not in additions)
            signed, absolute = np.sum([block.basis_sums for block in window.blocks], axis=0).T
            scale = 1 / (np.abs(coefficients) @ absolute or 1)  # as `normalize_min_max` requires
            terms.append((index, scale, total_slot, -scale * (coefficients @ signed) / len(window)))
        additions.apply_terms(self.device, sums, self._moments.array)
        blend = ImageBlend(sums, self.window_totals.array, terms, np.float64)
        return normalize_min_max(self.device, blend)

    def release_window(self, window: Window) -> None:
        super().release_window(window)
        self._moments.release_all(slot for block in window.blocks for slot in block.slots)


class FrameBufferPooler(Pooler):
    """Stores every frame, for the methods whose weights all change when the window slides.

    It serves `exact`, and `dynamic` and `eigen` of a sliding window.
    """

    def __init__(self, config: PoolingConfig, size: tuple[int, int], device: Device) -> None:
        super().__init__(config, size, device)
        self._frames = BufferPool(device, self.buffer_shape, np.uint8, self.peak_frame_count)
        self._frame_copies = WeightedSumBatch()

    def stage_frame(self, window: Window, block: Block, batch_index: int) -> None:
        block.slots.append(self._frames.acquire())
        self._frame_copies.add_term(block.slots[-1], batch_index, overwrite=True)

    def accumulate_batch(self, rgb_rows: Array) -> None:
        self._frame_copies.apply_terms(self.device, self._frames.array, rgb_rows)

    def slide_window(self, window: Window, evicted_blocks: Sequence[Block]) -> None:
        slots = [slot for block in evicted_blocks for slot in block.slots]
        self._frames.release_all(slots)
        window.gram = window.gram[len(slots) :, len(slots) :]

    def render_images(self, windows: Sequence[Window]) -> Array:
        window_slots = [
            [slot for block in window.blocks for slot in block.slots] for window in windows
        ]
        if self.config.method == "exact":
            self._extend_gram_matrices(windows, window_slots)
        sums, additions = self.allocate_scratch(len(windows), np.float64), WeightedSumBatch()
        for index, window in enumerate(windows):
            weights = self._compute_weights(window)
            weights -= weights.mean()
            weights /= np.abs(weights).sum() or 1
            for slot, weight in zip(window_slots[index], weights.tolist(), strict=True):
                additions.add_term(index, slot, weight, overwrite=index not in additions)
        additions.apply_terms(self.device, sums, self._frames.array)
        terms = [(index, 1, index, 0) for index in range(len(windows))]
        return normalize_min_max(self.device, ImageBlend(sums, sums, terms, np.float64))

    def release_window(self, window: Window) -> None:
        self.slide_window(window, window.blocks)

    def _compute_weights(self, window: Window) -> Weights:
        if self.config.method == "exact":
            return compute_exact_weights(window.gram, np.array(window.energies), self.config.ridge)
        if self.config.method == "dynamic":
            return compute_dynamic_weights(len(window))
        return compute_eigen_weights(len(window))

    def _extend_gram_matrices(
        self, windows: Sequence[Window], window_slots: Sequence[list[int]]
    ) -> None:
        """Extend each window's F Fᵀ by the frames that were appended since its last image."""
        missing_entries, slot_pairs = [], []  # of the lower triangle
        for window, slots in zip(windows, window_slots, strict=True):
            known_count = len(window.gram)
            rows, columns = np.nonzero(np.tri(len(slots) - known_count, len(slots), known_count))
            missing_entries.append((rows + known_count, columns))
            slot_pairs.append(np.array(slots, np.int32)[np.stack(missing_entries[-1], axis=1)])
        frames = self._frames.array
        products = compute_inner_products(self.device, frames, np.concatenate(slot_pairs))
        for window, (rows, columns) in zip(windows, missing_entries, strict=True):
            gram = window.gram = np.pad(window.gram, (0, len(window) - len(window.gram)))
            gram[rows, columns] = gram[columns, rows] = products[: len(rows)]
            products = products[len(rows) :]
