"""Find each column's most frequent values, and their dequantization widths.

A Gaussian that collapses onto a tied value has unbounded likelihood, whether or not the value marks
a cluster. The value's width is the distance within which half as many other rows lie: spread over
that width, its density is about that of its neighborhood. `VarianceFloor` applies the widths.
"""

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block
from .._dataset.dataset import ColumnProfile, Dataset, TiedValues
from .order_statistics import (
    are_distinct,
    compute_lower_quantile,
    compute_positive_differences,
    count_finite,
    extract_observed_values,
    take_quantiles,
)

_GRID_INTERVALS = 128
"""Widths are measured on this many quantiles, so a tied value holds at least 1% of the weight."""

_VALUES_PER_COLUMN = 4


_MIN_WIDTH_LIMIT = 16
"""A width is capped so that the value's density is at least that of the column's dense regions,
with its mass counted as at least this many grid points. The cap lets a separate component for an
isolated point mass increase the likelihood."""

_MIN_OTHER_ROWS = 10
"""If fewer rows differ from a column's mode, its width is shrunk toward that of other columns."""

_MAX_WIDTH_INFLATION = 30.0


def find_tied_values(
    data: Dataset, block: Block, sorted_values: Array, profile: ColumnProfile
) -> TiedValues | None:
    """Find the tied values of `block`, given its sorted columns; None if there are none."""
    backend, is_weighted = data.backend, bool(data.has_unequal_weights.any())
    if not is_weighted and backend.to_host(profile.tied_fraction).max() < 1 / _GRID_INTERVALS:
        return None
    mean_counts = backend.from_host((data.sample_size / data.n_rows).clip(min=1)[:, None, None])
    ties, has_ties = backend.jit_compile(_measure_ties)(
        backend, block, sorted_values, profile, data.variances, mean_counts, is_weighted
    )
    return ties if backend.to_host(has_ties) else None


def _take_weighted_grid(backend: Backend, block: Block, sorted_values: Array) -> Array:
    xp, (n_datasets, d, m) = backend.xp, sorted_values.shape
    order = xp.argsort(extract_observed_values(backend, block), axis=2, stable=False)
    weights = xp.concat([block.weights, backend.full((n_datasets, 1), 0.0)], axis=1)[:, None, :]
    weights = xp.take_along_axis(backend.copy(xp.broadcast_to(weights, order.shape)), order, axis=2)
    cumulative = xp.cumulative_sum(xp.where(sorted_values < xp.inf, weights, 0.0), axis=2)
    cumulative = xp.reshape(cumulative, (n_datasets * d, m))
    ranks = backend.searchsorted_rows(
        cumulative[:, :-1], cumulative[:, -1:] * backend.get_constant(_build_grid_levels)
    )
    ranks = xp.reshape(backend.cast(ranks, backend.index_dtype), (n_datasets, d, -1))
    return xp.take_along_axis(sorted_values, ranks, axis=2)


def _build_grid_levels() -> NumPyArray:
    return np.linspace(0, 1, _GRID_INTERVALS + 1).clip(1e-6, 1 - 1e-6)


def _measure_ties(
    backend: Backend,
    block: Block,
    sorted_values: Array,
    profile: ColumnProfile,
    variances: Array,
    mean_counts: Array,
    is_weighted: bool,
) -> tuple[TiedValues, Array]:
    """Measure the ties. Also test whether there are any, or a rounded column."""
    xp, value_count = backend.xp, count_finite(backend, sorted_values)
    if is_weighted:
        grid = _take_weighted_grid(backend, block, sorted_values)
    else:
        grid = take_quantiles(backend, sorted_values, value_count, _GRID_INTERVALS)
    column_range = grid[..., -1:] - grid[..., :1]
    gaps = compute_positive_differences(backend, grid, column_range)
    values, is_equal = _find_most_frequent_values(backend, grid, gaps)
    masses = xp.count_nonzero(is_equal, axis=3)
    widths = _compute_widths(backend, grid, gaps, values, is_equal)
    # In a short column, one row fills several grid points.
    observation_counts = (
        backend.cast(masses * value_count, backend.accumulation_dtype) * mean_counts
    )
    is_tied = (masses > 1) & (observation_counts > 2.5 * _GRID_INTERVALS) & (widths < xp.inf)
    widths = xp.where(is_tied & (variances > 0)[..., None], widths, 0.0)
    is_other = are_distinct(backend, sorted_values, values[..., :1], column_range)
    other_count = count_finite(backend, xp.where(is_other, sorted_values, xp.inf))
    other_count = xp.where(
        (variances > 0)[..., None], backend.cast(other_count, backend.accumulation_dtype), 0.0
    )
    mode_widths = _shrink_widths_to_median(backend, widths[..., :1], other_count)
    widths = xp.concat([mode_widths, widths[..., 1:]], axis=2)
    return TiedValues(values, widths), xp.any(widths > 0) | xp.any(profile.quantization_step > 0)


def _find_most_frequent_values(backend: Backend, grid: Array, gaps: Array) -> tuple[Array, Array]:
    """Return the most frequent values (g, d, v), and a mask of the grid points that equal each."""
    xp, stride = backend.xp, _GRID_INTERVALS // 16
    run_ids = xp.cumulative_sum(backend.cast(gaps < xp.inf, xp.int16), axis=2, include_initial=True)
    candidates = run_ids[..., ::stride]
    masses = xp.count_nonzero(run_ids[..., None, :] == candidates[..., None], axis=3)
    is_new = xp.diff(candidates, axis=2, prepend=candidates[..., :1] - 1) > 0
    order = xp.argsort(xp.where(is_new, -masses, 0), axis=2, stable=True)[..., :_VALUES_PER_COLUMN]
    values, candidates = (
        xp.take_along_axis(array, order, axis=2) for array in (grid[..., ::stride], candidates)
    )
    return xp.where(values < xp.inf, values, 0.0), run_ids[..., None, :] == candidates[..., None]


def _compute_widths(
    backend: Backend, grid: Array, gaps: Array, values: Array, is_equal: Array
) -> Array:
    xp, masses = backend.xp, backend.xp.count_nonzero(is_equal, axis=3)
    distances = xp.where(is_equal, xp.inf, xp.abs(grid[..., None, :] - values[..., None]))
    n_other_points = _GRID_INTERVALS + 1 - masses
    rank = xp.minimum(masses // 2, n_other_points * 7 // 8)[..., None]
    widths = xp.take_along_axis(xp.sort(distances, axis=3, stable=False), rank, axis=3)[..., 0]
    # Take about the lower quartile of the gaps, skipping two that stray values could cause.
    gap_count = count_finite(backend, gaps)
    rank = xp.minimum(gap_count // 4 + 2, xp.abs(gap_count - 1))
    small_gap = xp.take_along_axis(xp.sort(gaps, axis=2, stable=False), rank, axis=2)
    n_points = xp.where(masses > _MIN_WIDTH_LIMIT, masses, _MIN_WIDTH_LIMIT)
    gaps_spanned = backend.cast(n_points * gap_count, backend.accumulation_dtype) / backend.cast(
        n_other_points, backend.accumulation_dtype
    )
    return xp.minimum(widths, small_gap * xp.where(gaps_spanned > 1, gaps_spanned, 1.0))


def _shrink_widths_to_median(backend: Backend, widths: Array, other_count: Array) -> Array:
    """Increase the widths (g, d, 1) that few rows support toward the median of the tied columns."""
    xp = backend.xp
    median = compute_lower_quantile(backend, xp.where(widths > 0, widths, xp.inf)[..., 0], 2)[
        ..., None
    ]
    median = xp.where(median < xp.inf, median, 0.0)
    ratio = xp.where(median < _MAX_WIDTH_INFLATION * widths, median / widths, _MAX_WIDTH_INFLATION)
    exponent = 1 - other_count / _MIN_OTHER_ROWS
    inflated_widths = xp.where((ratio > 1) & (exponent > 0), widths * ratio**exponent, widths)
    return xp.where(other_count > 0, inflated_widths, median)
