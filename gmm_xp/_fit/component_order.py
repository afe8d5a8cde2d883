"""A canonical order of the components, independent of the initialization."""

import numpy as np

from .._backend import NumPyArray
from .fit import FitResult

_TIE_STANDARD_DEVIATIONS = 1e-6
"""Two means are equal if they differ by fewer standard deviations than this."""
_TIE_ROUNDING_ERRORS = 16
"""Two means are also equal if they differ by less than this many times their rounding error."""


def compute_component_order(result: FitResult) -> NumPyArray | None:
    """Compute the indices (g, k) that sort each fit's components lexicographically by mean.

    Return None to keep the order: if the user's initial parameters or labels define it, or if a
    Bayesian fit's prior depends on it.
    """
    if not result.plan.sorts_components or result.plan.k == 1:
        return None
    backend, data, parameters = result.plan.backend, result.plan.data, result.run.state.parameters
    means, variances, center = map(
        backend.to_host, (parameters.means, parameters.compute_variances(backend), data.center)
    )
    # In a constant column, or a binary one with equal means, rounding would decide the order.
    rounding_error = backend.get_epsilon(data.dtype) * abs(
        means - center[:, None, :]
    ) + backend.get_epsilon(backend.accumulation_dtype) * abs(means)
    tolerances = (
        _TIE_STANDARD_DEVIATIONS * np.sqrt(variances) + _TIE_ROUNDING_ERRORS * rounding_error
    )
    return np.lexsort(_rank_with_ties(means, tolerances).transpose(2, 0, 1)[::-1])


def _rank_with_ties(values: NumPyArray, tolerances: NumPyArray) -> NumPyArray:
    """Rank `values` along axis 1. Adjacent values within both their `tolerances` share a rank."""
    order, (set_count, _, d) = values.argsort(axis=1), values.shape
    set_indices, feature_indices = np.arange(set_count)[:, None, None], np.arange(d)
    values, tolerances = (
        values[set_indices, order, feature_indices],
        tolerances[set_indices, order, feature_indices],
    )
    is_increase = values[:, 1:] - values[:, :-1] > np.minimum(tolerances[:, 1:], tolerances[:, :-1])
    ranks = np.zeros(order.shape, int)
    ranks[set_indices, order[:, 1:], feature_indices] = is_increase.cumsum(axis=1)
    return ranks
