"""Quantiles of columns that are padded with infinity."""

import numpy as np

from .._backend import Array, Backend
from .._dataset.blocks import Block


def extract_observed_values(backend: Backend, block: Block) -> Array:
    """Return the columns (g, d, m + 1), with infinity for NaN, zero weights and padding."""
    xp, x = backend.xp, block.x
    is_excluded = (
        xp.isnan(x) if block.weights is None else (xp.isnan(x)) | (block.weights[..., None] == 0)
    )
    padding = backend.full((x.shape[0], x.shape[2], 1), xp.inf)
    return backend.copy(xp.concat([xp.where(is_excluded, xp.inf, x).mT, padding], axis=2))


def compute_positive_differences(
    backend: Backend, sorted_values: Array, column_range: Array
) -> Array:
    """Compute differences along the last axis; infinity between tied values."""
    lower, upper = sorted_values[..., :-1], sorted_values[..., 1:]
    return backend.xp.where(
        are_distinct(backend, lower, upper, column_range), upper - lower, backend.xp.inf
    )


def are_distinct(backend: Backend, first: Array, second: Array, column_range: Array) -> Array:
    """Test whether values differ by more than rounding, as 0.1 + 0.2 and 0.3 do not.

    The tolerance is that of float32 if either value could have come from it. It never exceeds a
    millionth of the `column_range`.
    """
    xp = backend.xp
    is_float32 = [
        backend.cast(backend.cast(values, xp.float32), backend.accumulation_dtype) == values
        for values in (first, second)
    ]
    magnitude = xp.abs(second)
    tolerance = xp.where(is_float32[0] | is_float32[1], 2e-7 * magnitude, 1e-14 * magnitude) + 1e-13
    return xp.abs(first - second) > xp.minimum(tolerance, 1e-6 * column_range)


def take_quantiles(
    backend: Backend, sorted_values: Array, value_count: Array, n_intervals: int
) -> Array:
    """Take `n_intervals` + 1 equally spaced quantiles of the first `value_count` values."""
    ranks = (
        backend.xp.abs(value_count - 1)
        * backend.get_constant(np.arange, n_intervals + 1)
        // n_intervals
    )
    return backend.xp.take_along_axis(sorted_values, ranks, axis=-1)


def count_finite(backend: Backend, values: Array) -> Array:
    return backend.xp.sum(
        backend.cast(values < backend.xp.inf, backend.index_dtype), axis=-1, keepdims=True
    )


def compute_lower_quantile(backend: Backend, values: Array, divisor: int) -> Array:
    """Compute the 1/`divisor` quantile of the finite values along the last axis, keeping it."""
    rank = backend.xp.abs(count_finite(backend, values) - 1) // divisor
    rank = backend.xp.where(rank < values.shape[-1], rank, 0)
    return backend.xp.take_along_axis(backend.xp.sort(values, axis=-1, stable=False), rank, axis=-1)
