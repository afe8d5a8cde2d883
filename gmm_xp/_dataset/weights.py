"""Validate and sum the sample weights, and compute the sample size that they represent.

Whole-number weights are counts, and represent as many observations as their sum. Any other weights
are survey weights, and represent Kish's effective size (Σw)²/Σw², which is scale invariant.
"""

from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .blocks import Block, Call, Task
from .row_source import Rows

_COUNT_RTOL, _COUNT_ATOL = 1e-6, 0.01
"""A count is within both tolerances of an integer, even if it was computed in float32."""
_MAX_TOTAL_COUNT = 2.0**53
"""Every float64 above this is an integer, so larger weights do not indicate counts."""


class WeightTotals(NamedTuple):
    """Sums over the sample weights. Each field has one entry per data set."""

    total: NumPyArray
    n_rows: NumPyArray
    """The number of rows with positive weight."""
    n_invalid: NumPyArray
    n_dropped: NumPyArray
    """The number of rows with zero weight."""

    @property
    def mean(self) -> NumPyArray:
        return self.total / self.n_rows


class SampleSize(NamedTuple):
    """The number of observations that weighted rows represent. Each field is (g,)."""

    total_weight: NumPyArray
    kish_size: NumPyArray
    has_count_weights: NumPyArray

    @property
    def n_observations(self) -> NumPyArray:
        return np.where(self.has_count_weights, self.total_weight, self.kish_size)


def _sum_block_weights(backend: Backend, block: Block) -> tuple[Array]:
    xp = backend.xp
    weights: Array = block.weights
    is_positive = weights > 0
    is_invalid = ~(xp.isfinite(weights) & (weights >= 0))
    terms = [weights, is_positive, is_invalid, ~is_positive]
    return (
        xp.stack(
            [xp.sum(backend.cast(term, backend.accumulation_dtype), axis=1) for term in terms]
        ),
    )


def compute_weight_totals(rows: Rows, d: int) -> WeightTotals:
    backend = rows.thread_pool.backend
    totals = WeightTotals(
        *backend.to_host(rows.reduce(Task(Call(_sum_block_weights), 8 * (d + 4)))[0]).astype(float)
    )
    if totals.n_invalid.any() or not np.isfinite(totals.total).all():
        raise ValueError(
            "sample_weight has negative, NaN, masked or infinite values, or its sum overflows. Use "
            "finite weights of 0 or more; a weight of 0 excludes a row."
        )
    if not totals.n_rows.all():
        raise ValueError(
            "X has no usable rows: every sample weight is zero, or every weighted row is entirely "
            "missing. At least one row must have a non-zero sample_weight and an observed value."
        )
    return totals


def _sum_sample_size_terms(backend: Backend, block: Block, mean_weight: Array) -> tuple[Array]:
    """Sum the squares of the normalized weights, and count the weights that are not integers."""
    xp = backend.xp
    weights: Array = block.weights
    rounding_errors = xp.abs(weights - xp.round(weights))
    is_fractional = (rounding_errors > _COUNT_RTOL * weights) | (rounding_errors > _COUNT_ATOL)
    terms = (weights / mean_weight) ** 2, backend.cast(is_fractional, backend.accumulation_dtype)
    return (xp.stack([xp.sum(term, axis=1) for term in terms]),)


def measure_sample_size(
    rows: Rows, d: int, scaled_total: NumPyArray, mean_weight: NumPyArray
) -> SampleSize:
    """Classify the weights as counts or survey weights, and compute their sample size.

    `rows` yields the weights divided by `mean_weight`, which sum to `scaled_total`.
    """
    backend = rows.thread_pool.backend
    unscaled_rows = rows.replace_preprocessing(rows.preprocessing._replace(weight_scale=None))
    call = Call(_sum_sample_size_terms, (backend.from_host(mean_weight[:, None]),))
    sum_of_squares, n_fractional = backend.to_host(unscaled_rows.reduce(Task(call, 8 * (d + 4)))[0])
    total_weight = scaled_total * mean_weight
    return SampleSize(
        total_weight,
        scaled_total**2 / sum_of_squares,
        (n_fractional == 0) & (total_weight <= _MAX_TOTAL_COUNT),
    )


def compute_sample_size(
    rows: Rows, d: int, scaled_total: NumPyArray, mean_weight: NumPyArray
) -> NumPyArray:
    """Compute the n (g,) of the criteria. The arguments are those of `measure_sample_size`."""
    return measure_sample_size(rows, d, scaled_total, mean_weight).n_observations
