"""Estimate the effective sample size, which a fit uses to decide whether it has enough data.

It is the sample size of the weights, with two exceptions. Copies of a row, as duplicates or as a
count, are no additional evidence about a covariance. A histogram of proportions or densities
represents far more observations than it has bins.
"""

import math
from dataclasses import replace

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.dataset import Dataset, cache_on_dataset
from .._dataset.sampling import MIN_SAMPLE_ROWS, sample_rows
from .column_reduction import find_independent_columns, reduce_columns
from .duplicate_rows import may_have_duplicates, sum_weights_by_distinct_row

ASSUMED_SAMPLE_SIZE = 1e6
"""Unequal weights may be proportions of any number of observations. This many are assumed."""
_HISTOGRAM_SIGNIFICANCE = 0.01
"""Upper bound on the fraction of small, rounded samples that are misclassified as histograms."""
_MAX_BIN_WIDTH_RATIO = 1.5
"""Upper bound on the median ratio between the widths of adjacent histogram bins."""
_MIN_DISTINCT_FRACTION = 0.5
"""Values have high resolution if half of the columns distinguish more than this fraction of the
distinct rows."""
_MIN_DISTINCT_ROWS = 12
"""Fewer distinct rows cannot show high resolution: they may be levels of a categorical variable."""
_TUKEY_FENCE_FACTOR = 3
"""Tukey's fence, in interquartile ranges above the upper quartile."""
_INTEGER_TOLERANCE = 0.01
"""Normalized counts, even in float32, are this close to integer multiples of the smallest one."""
_MAX_COUNT = 1e12
"""Above this, any floating-point number would pass the integer test."""


def _estimate_multiplicity(
    weights: NumPyArray, row_weight: float, sampled_fraction: float
) -> float:
    """Estimate the typical total weight of a distinct row, Σw²/Σw, from a sample's `weights`.

    `row_weight` is that ratio before duplicates are merged. A sample sees `sampled_fraction` of a
    row's duplicates. Outlying counts are clipped, because a point mass leaves the other rows as
    informative as before.
    """
    counts = weights / weights.min()
    if counts.max() < _MAX_COUNT and abs(counts - counts.round()).max() < _INTEGER_TOLERANCE:
        lower, upper = np.sort(weights)[[counts.size // 4, 3 * counts.size // 4]]
        weights = weights.clip(max=upper * (upper / lower) ** _TUKEY_FENCE_FACTOR)
    multiplicity = (weights * weights).sum() / weights.sum()
    return multiplicity + max(0.0, multiplicity - row_weight) * (1 / sampled_fraction - 1)


def _has_high_resolution(data: Dataset, n_distinct: NumPyArray) -> NumPyArray:
    """Test (g,) whether each half of the columns distinguishes most of the distinct rows.

    If so, equal rows are true duplicates rather than coincidences.
    """
    is_independent = find_independent_columns(data, correlated=True)
    is_odd = is_independent.cumsum(axis=1) % 2 == 1
    has_high_resolution = n_distinct >= _MIN_DISTINCT_ROWS
    for column_mask in (is_independent & is_odd, is_independent & ~is_odd):
        if has_high_resolution.any():
            has_high_resolution &= (
                np.array(
                    [weights.size for weights in sum_weights_by_distinct_row(data, column_mask)]
                )
                > _MIN_DISTINCT_FRACTION * n_distinct
            )
    return has_high_resolution


def _estimate_independent_row_count(data: Dataset) -> NumPyArray:
    """Estimate Kish's effective size (g,) over the distinct rows, if they have unequal counts.

    Otherwise return infinity, as also where values are so coarse that observations can coincide.
    """
    has_counts = data.has_count_weights and data.has_unequal_weights.any()
    if data.n_features == 1 or not (has_counts or may_have_duplicates(data)):
        return np.full(data.n_datasets, np.inf)
    distinct_totals, row_weights = sum_weights_by_distinct_row(data), sample_rows(data).weights
    row_weight, sampled_fraction = 1.0, min(1.0, MIN_SAMPLE_ROWS / data.max_n_rows)
    if sampled_fraction < 1 and row_weights is not None:
        row_weights = data.backend.to_host(row_weights)
        row_weight = float((row_weights * row_weights).sum() / row_weights.sum())
    n = data.n_rows / [
        _estimate_multiplicity(totals, row_weight, sampled_fraction) for totals in distinct_totals
    ]
    if (is_applicable := data.has_unequal_weights | (n < data.n_rows - 0.5)).any():
        is_applicable &= _has_high_resolution(
            data, np.array([totals.size for totals in distinct_totals])
        )
    return np.where(is_applicable, n, np.inf)


def _find_min_positive_weight(backend: Backend, weights: Array) -> Array:
    return backend.xp.min(backend.xp.where(weights > 0, weights, backend.xp.inf), axis=1)


@cache_on_dataset
def compute_min_row_weight(data: Dataset) -> NumPyArray:
    """Return the smallest weight (g, 1) of a component that holds one row or one observation."""
    backend, min_weight = data.backend, (data.n_rows / data.n_effective).clip(max=1)
    if data.has_unequal_weights.any() and (weights := sample_rows(data).weights) is not None:
        min_weight = np.minimum(
            min_weight,
            backend.to_host(backend.jit_compile(_find_min_positive_weight)(backend, weights)),
        )
    return min_weight[:, None]


def _is_evenly_spaced(values: NumPyArray) -> bool:
    log_width_ratios = abs(np.diff(np.log(np.diff(values))))
    return log_width_ratios.size == 0 or bool(
        np.median(log_width_ratios) < math.log(_MAX_BIN_WIDTH_RATIO)
    )


def _is_histogram(data: Dataset) -> bool:
    """Test whether the rows are distinct points of a regular grid, where a sample has ties."""
    if data.has_missing or not data.is_exact:
        return False
    if data.max_n_rows <= MIN_SAMPLE_ROWS and (reduced := reduce_columns(data, correlated=True)):
        data = reduced.data
    backend, block = data.backend, sample_rows(data)
    rows = backend.to_host(block.x)[0, backend.to_host(block.weights)[0] > 0]
    grid_axes = [np.unique(column) for column in rows.T]
    cell_probability = math.prod(1 / values.size for values in grid_axes)
    no_collision_probability = (1 - cell_probability * np.arange(len(rows))).prod()
    if no_collision_probability > _HISTOGRAM_SIGNIFICANCE or len(np.unique(rows, axis=0)) < len(
        rows
    ):
        return False
    return all(map(_is_evenly_spaced, grid_axes))


def assign_effective_sample_size(data: Dataset) -> Dataset:
    """Return `data` with its final `n_effective` and `is_histogram`. Equal weights are ignored."""
    if ((n := _estimate_independent_row_count(data)) < np.inf).any():
        return replace(data, n_effective=np.where(n < np.inf, n, data.n_effective))
    if data.n_datasets > 1 or not data.has_unequal_weights[0]:
        return data
    is_histogram = _is_histogram(data)
    is_size_unknown = is_histogram and not data.has_count_weights
    n = np.array([ASSUMED_SAMPLE_SIZE]) if is_size_unknown else data.sample_size
    return replace(data, n_effective=n, is_histogram=is_histogram)
