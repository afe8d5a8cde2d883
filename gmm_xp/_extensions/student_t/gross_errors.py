"""Find gross errors, and omit them from a data set."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._backend import NumPyArray
from ..._dataset.dataset import Dataset
from ..._dataset.rows import ArrayRows
from ..._dataset.sampling import compute_column_means, subsample
from ..._model.pytree import take_on_device, tree_map
from ..._preprocessing.column_profile import get_column_profile

_GROSS_ERROR_RATIO = 10
"""A gross error is over this many times as far from the median as the typical radius."""

_TYPICAL_QUANTILE_RANGE = 0.75, 0.9
"""The typical radius is the highest quantile in this range that one group cannot reach."""

_MAX_GROSS_ERROR_FRACTION, _MAX_GROUP_SIZE = 0.02, 5
"""Gross errors are among this fraction of the most distant rows. A larger group is a cluster."""

_SMALL_CLUSTER_FRACTION = 0.1
"""A group is influential if it exceeds the breakdown point of a cluster with this weight. It is
independent of k, so that all candidates of a model search are compared on the same rows."""

_MAX_ENTRIES = 2**22
"""The size of the largest data set that is loaded to find influential groups."""


class GrossErrors(NamedTuple):
    """Distant, isolated rows. Each is in a group with the distant rows near it."""

    indices: NumPyArray
    group_sizes: NumPyArray
    """The number of observations in each row's group."""
    group_shares: NumPyArray
    """Each row's fraction of the weight of its group."""

    def find_influential(self, sample: Dataset, degrees_of_freedom: float) -> NumPyArray:
        """Return a mask of the errors whose group could make a component's scale unbounded.

        That takes 1 / (ν + d) of the component's weight, all in one direction. A single
        observation is not a group.
        """
        breakdown_point = 1 / (degrees_of_freedom + sample.n_features)
        max_size = breakdown_point * _SMALL_CLUSTER_FRACTION * sample.sample_size[0]
        return self.group_sizes > max(max_size, 1.5)


def _get_weights(sample: Dataset) -> NumPyArray:
    x, weights = sample.arrays.x, sample.arrays.weights
    return np.ones(x.shape[1]) if weights is None else sample.backend.to_host(weights)[0]


def _find_neighbors(offsets: NumPyArray) -> NumPyArray:
    """Test which pairs (m, m) are closer than half their radius, in their common columns."""
    is_observed = ~np.isnan(offsets)
    offsets = np.where(is_observed, offsets, 0.0)
    squared_radii = offsets**2 @ is_observed.T
    squared_distances = squared_radii + squared_radii.T - 2 * offsets @ offsets.T
    return squared_distances < squared_radii / 4


def find_gross_errors(sample: Dataset) -> GrossErrors:
    """Find the gross errors among the rows of `sample`, which is in memory."""
    backend, profile, xp = sample.backend, get_column_profile(sample), sample.backend.xp
    offsets = (sample.arrays.x[0, ...] - profile.median) / xp.sqrt(profile.scale)
    z, weights = xp.where(xp.isnan(offsets), 0.0, offsets), _get_weights(sample)
    radii = np.sqrt(backend.to_host(backend.dot_rows(z, z)).astype(float))
    # In a small table, one group can be over a tenth of the rows.
    level = np.clip(1 - (_MAX_GROUP_SIZE + 0.5) / sample.sample_size[0], *_TYPICAL_QUANTILE_RANGE)
    typical_radius = np.quantile(radii, level, weights=weights, method="inverted_cdf")
    max_count = max(_MAX_GROUP_SIZE, int(_MAX_GROSS_ERROR_FRACTION * radii.size))
    indices = np.argsort(-radii, kind="stable")[: max_count + _MAX_GROUP_SIZE]
    indices = indices[
        (radii[indices] > _GROSS_ERROR_RATIO * typical_radius) & (weights[indices] > 0)
    ]
    if not (indices.size and typical_radius):
        return GrossErrors(indices[:0], np.empty(0), np.empty(0))
    distant_offsets = backend.to_host(backend.take(offsets, backend.from_host(indices)))
    is_neighbor = _find_neighbors(distant_offsets.astype(float)) | np.eye(indices.size, dtype=bool)
    group_weights = is_neighbor @ weights[indices]
    group_sizes = group_weights * (sample.sample_size[0] / sample.n_rows[0])
    selected = np.flatnonzero(group_sizes < _MAX_GROUP_SIZE + 0.5)[:max_count]
    group_shares = weights[indices] / group_weights
    return GrossErrors(indices[selected], group_sizes[selected], group_shares[selected])


def omit_rows(sample: Dataset, omitted_indices: NumPyArray) -> Dataset:
    """Return `sample`, which is in memory, without the rows at `omitted_indices`."""
    backend, weights = sample.backend, _get_weights(sample)
    indices = np.delete(np.arange(weights.size), omitted_indices)
    block = tree_map(lambda array: take_on_device(array, indices, axis=1), sample.arrays)
    if block.weights is not None:
        block = block._replace(weights=block.weights * float(1 / weights[indices].mean()))
    fraction = indices.size / weights.size
    return replace(
        sample,
        rows=ArrayRows(sample.rows.thread_pool, block),
        means=backend.jit_compile(compute_column_means)(backend, block),
        n_rows=np.full(1, float(indices.size)),
        n_effective=fraction * sample.n_effective,
        sample_size=fraction * sample.sample_size,
    )


def omit_influential_groups(data: Dataset, degrees_of_freedom: float) -> tuple[Dataset, int]:
    """Return `data` without its influential groups of gross errors, and the number of groups."""
    row_count, d = int(data.n_rows[0]), data.n_features
    max_sample_size = (_MAX_GROUP_SIZE + 0.5) * (degrees_of_freedom + d) / _SMALL_CLUSTER_FRACTION
    if data.sample_size[0] > max_sample_size or row_count * d > _MAX_ENTRIES:
        return data, 0
    get_column_profile(data)  # before the rows are loaded, so that they inherit it
    rows = subsample(data, row_count, seed=0)
    errors = find_gross_errors(rows)
    if not (is_influential := errors.find_influential(rows, degrees_of_freedom)).any():
        return data, 0
    group_count = max(1, round(errors.group_shares[is_influential].sum()))
    return omit_rows(rows, errors.indices[is_influential]), group_count
