"""Plots classification accuracies with their confidence intervals."""

import io

import numpy as np
from matplotlib.figure import Figure

from flowprofile.stream.learn.cross_validation import Estimate


def render_accuracies(by_method: dict[str, Estimate], by_r: dict[str, Estimate]) -> bytes:
    """Return a PNG of the accuracy by pooling method and by FPI parameter r, on one y axis."""
    figure = Figure(figsize=(8, 3.2), dpi=150, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    panels = [(left, by_method, "method", "o"), (right, by_r, "r", "o-")]
    for axes, estimates, label, line_format in panels:
        values, lower_bounds, upper_bounds = 100 * np.array(list(estimates.values())).T
        errors = np.abs([values - lower_bounds, upper_bounds - values])
        axes.errorbar(list(estimates), values, errors, fmt=line_format, capsize=4)
        axes.set_xlabel(label)
        axes.grid(axis="y", alpha=0.3)
    left.set_ylabel("accuracy, % (95% interval)")
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
