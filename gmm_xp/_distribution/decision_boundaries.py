"""The points of a univariate mixture at which the most probable component changes."""

import numpy as np

from .._backend import NUMPY, Array, Backend, NumPyArray
from .parameters import DistributionParameters


def _compute_log_ratio(
    backend: Backend, model: DistributionParameters, first: Array, second: Array
) -> tuple[Array, Array, Array, Array]:
    """Write log P(second | x) − log P(first | x) as a t² + b t + c, where t = x − origin.

    `first` and `second` are arrays of component indices. Returns the origin, a, b and c.
    """
    xp, means = backend.xp, model.means[:, 0]
    variances = xp.broadcast_to(model.compute_variances(backend)[:, 0], means.shape)
    (weight_1, mean_1, variance_1), (weight_2, mean_2, variance_2) = (
        [backend.take(array, indices) for array in (model.weights, means, variances)]
        for indices in (first, second)
    )
    # The expansion is about the narrower component, whose large terms would otherwise cancel.
    origin = xp.where(variance_1 < variance_2, mean_1, mean_2)
    offset_1, offset_2 = mean_1 - origin, mean_2 - origin
    log_peak_ratio = xp.log(weight_2) - xp.log(weight_1) + xp.log(variance_1 / variance_2) / 2
    return (
        origin,
        (variance_2 - variance_1) / variance_1 / variance_2 / 2,
        offset_2 / variance_2 - offset_1 / variance_1,
        log_peak_ratio + (offset_1**2 / variance_1 - offset_2**2 / variance_2) / 2,
    )


def compute_crossings(
    backend: Backend, model: DistributionParameters, left: Array, right: Array
) -> Array:
    """Find where the component `right` becomes more probable than `left`, as x increases.

    The result is NaN or infinite if there is no such point.
    """
    xp = backend.xp
    origin, a, b, c = _compute_log_ratio(backend, model, left, right)
    slope = xp.sqrt(b * b - 4 * a * c)
    # Of the two forms of the root, select the one without cancellation.
    return origin + xp.where(b > 0, -2 * c, slope - b) / xp.where(b > 0, slope + b, 2 * a)


def find_dominant_components(model: DistributionParameters) -> NumPyArray:
    """List the most probable components from left to right, for parameters in NumPy.

    Components are added one at a time to the upper envelope, which has at most 2k − 1 intervals.
    """
    candidates = np.flatnonzero(model.weights)
    edges, dominant = np.empty(0), candidates[:1]
    for j in candidates[1:]:
        added = np.full_like(dominant, j)
        pairs = np.append(dominant, added), np.append(added, dominant)
        points = np.concatenate([edges, compute_crossings(NUMPY, model, *pairs), model.means[j]])
        points = np.unique(points[np.isfinite(points)])
        # No two components cross between adjacent points, so one probe decides each interval.
        margin = abs(points).max() + np.sqrt(model.covariances.max())
        limits = np.concatenate([points[:1] - margin, points, points[-1:] + margin])
        previous = dominant[edges.searchsorted(limits[:-1], "right")]
        origin, a, b, c = _compute_log_ratio(NUMPY, model, previous, np.full_like(previous, j))
        t = (limits[:-1] + limits[1:]) / 2 - origin
        current = np.where((a * t + b) * t + c > 0, j, previous)
        is_edge = current[1:] != current[:-1]
        edges, dominant = points[is_edge], current[np.append(True, is_edge)]
    return dominant
