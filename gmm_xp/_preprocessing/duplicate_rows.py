"""Find the rows that equal an earlier row in every feature."""

from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block
from .._dataset.dataset import ColumnProfile, Dataset, cache_on_dataset
from .._dataset.sampling import sample_rows
from .column_profile import get_column_profile


@cache_on_dataset
def find_duplicate_rows(data: Dataset) -> Block | None:
    """Return sampled rows, with zero weight for all but the duplicates; None without duplicates."""
    if not may_have_duplicates(data):
        return None
    backend, duplicates = data.backend, mark_duplicate_rows(data, sample_rows(data))
    return duplicates if backend.to_host(backend.xp.sum(duplicates.weights, axis=1)).any() else None


def may_have_duplicates(data: Dataset) -> bool:
    """Test whether every varying column has tied values, as duplicate rows require."""
    arrays = data.variances, get_column_profile(data).tied_fraction
    return bool(
        data.backend.to_host(data.backend.jit_compile(_are_all_tied)(data.backend, *arrays))
    )


def _are_all_tied(backend: Backend, variances: Array, tied_fraction: Array) -> Array:
    return backend.xp.any(backend.xp.all((tied_fraction > 0) | (variances == 0), axis=1))


def mark_duplicate_rows(data: Dataset, block: Block) -> Block:
    """Return `block` with zero weight for all rows except the duplicates of an earlier row."""
    backend = data.backend
    return backend.jit_compile(_mask_first_occurrences)(backend, _sort_rows(data, block))


def sum_weights_by_distinct_row(
    data: Dataset, column_mask: NumPyArray | None = None
) -> list[NumPyArray]:
    """Return the total weight of each distinct row, in the sample of each data set.

    Rows are compared in the columns of `column_mask` (g, d), or in all columns if it is None.
    """
    backend, rows = data.backend, _sort_rows(data, sample_rows(data), column_mask)
    weights = backend.to_host(rows.sorted_weights)
    totals = map(np.bincount, (~backend.to_host(rows.is_duplicate)).cumsum(axis=1), weights)
    return [row_totals[row_totals > 0] for row_totals in totals]


class _SortedRows(NamedTuple):
    block: Block
    """Has explicit weights and no missing values."""
    order: Array
    """(g, m): a permutation that makes equal rows adjacent."""
    is_duplicate: Array
    """(g, m): whether each row, in that order, equals the previous one."""
    sorted_weights: Array


def _sort_rows(data: Dataset, block: Block, column_mask: NumPyArray | None = None) -> _SortedRows:
    backend, profile = data.backend, get_column_profile(data)
    projection = backend.get_constant(_draw_projection, data.n_features)
    projection = (
        projection
        if column_mask is None
        else backend.xp.where(backend.from_host(column_mask), projection, 0.0)
    )
    return backend.jit_compile(_sort_by_projection)(
        backend, block, profile, data.variances, projection
    )


def _draw_projection(d: int) -> NumPyArray:
    return np.random.default_rng(0).standard_normal(d)


def _sort_by_projection(
    backend: Backend, block: Block, profile: ColumnProfile, variances: Array, projection: Array
) -> _SortedRows:
    """Sort the rows by a random projection, which is equal only for equal rows."""
    xp, center = backend.xp, profile.center[:, None, :]
    coefficients = xp.where(variances > 0, projection / xp.sqrt(profile.scale), 0.0)
    x = xp.where(xp.isnan(block.x), center, block.x)
    weights = xp.ones_like(x[..., 0]) if block.weights is None else block.weights
    keys = xp.where(weights > 0, xp.sum((x - center) * coefficients[:, None, :], axis=2), xp.inf)
    order = xp.argsort(keys, axis=1, stable=True)
    key_differences = xp.diff(
        xp.take_along_axis(keys, order, axis=1), axis=1, prepend=keys[:, :1] - xp.inf
    )
    return _SortedRows(
        Block(x, weights), order, key_differences == 0, xp.take_along_axis(weights, order, axis=1)
    )


def _mask_first_occurrences(backend: Backend, rows: _SortedRows) -> Block:
    is_duplicate = backend.xp.take_along_axis(
        rows.is_duplicate, backend.xp.argsort(rows.order, axis=1), axis=1
    )
    return rows.block._replace(weights=backend.xp.where(is_duplicate, rows.block.weights, 0.0))
