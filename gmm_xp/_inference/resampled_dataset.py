"""Bootstrap resamples as a batch of datasets that share one array of rows.

A resample is a weight per row: the number of times that it was drawn, times any survey weight.
The rows, their center and their column profile keep a batch axis of length 1, so a block's features
are built once for all resamples.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block, Call, Task
from .._dataset.dataset import Dataset, share_cached_result
from .._dataset.rows import ArrayRows
from .._model.pytree import take_on_device
from .._preprocessing.collinearity import find_linear_relations
from .._preprocessing.column_profile import get_column_profile


@dataclass
class _ResampledRows(ArrayRows):
    counts: Array = None
    """(g, n): the weight of each row in each resample. It replaces the user's weights."""

    def read_block(self, span: slice) -> Block:
        return super().read_block(span)._replace(weights=self.counts[:, span])


class _ResampledDataset(Dataset):
    def take(self, indices: NumPyArray) -> Dataset:
        if indices.size == self.n_datasets:
            return self
        assert isinstance(self.rows, _ResampledRows)
        return build_resampled_dataset(self, take_on_device(self.rows.counts, indices))


def build_resampled_dataset(data: Dataset, counts: Array) -> Dataset:
    """Build one dataset per row of `counts` (g, n). Each row must sum to `get_resample_size`."""
    rows, n_resamples = data.rows, counts.shape[0]
    assert isinstance(rows, ArrayRows)
    total_weights = np.full(n_resamples, float(get_resample_size(data)))
    original = _ResampledDataset(**{f.name: getattr(data, f.name) for f in fields(data) if f.init})
    batch = replace(
        original,
        rows=_ResampledRows(rows.thread_pool, rows.arrays, rows.preprocessing, counts),
        n_rows=total_weights,
        n_effective=data.n_effective[:1].repeat(n_resamples),
        sample_size=data.sample_size[:1].repeat(n_resamples),
        profile=get_column_profile(data),
        mean_weight=np.ones(n_resamples),
    )
    share_cached_result(find_linear_relations, data, batch)
    return batch


def get_resample_size(data: Dataset) -> int:
    """Return the number of draws per resample: the total count, or the number of survey rows."""
    return round(float((data.sample_size if data.has_count_weights else data.n_rows)[0]))


def _get_block_weights(backend: Backend, block: Block) -> Array:
    return None if block.weights is None else block.weights[0, :]


def collect_row_weights(data: Dataset) -> NumPyArray | None:
    """Return each row's fraction (n,) of the total weight, or None if the rows are unweighted."""
    backend = data.backend
    block_weights = data.rows.collect(Task(Call(_get_block_weights), 8 * (data.n_features + 4)))
    if block_weights[0] is None:
        return None
    weights = np.concatenate([backend.to_host(block) for block in block_weights]).astype(float)
    return weights / weights.sum()


def draw_resample_weights(
    rng: np.random.Generator, data: Dataset, row_weights: NumPyArray | None, n_resamples: int
) -> NumPyArray:
    """Draw rows with replacement, and return their weights (n_resamples, n) in each resample.

    Rows are drawn in proportion to counts. Rows with survey weights are drawn uniformly, and keep
    their weights. `row_weights` is the result of `collect_row_weights`.
    """
    total_weight = get_resample_size(data)
    if row_weights is not None and data.has_count_weights:
        return rng.multinomial(total_weight, row_weights, n_resamples).astype(float)
    n = total_weight if row_weights is None else np.count_nonzero(row_weights)
    counts = np.empty((n_resamples, n))
    for resample_counts in counts:
        resample_counts[:] = np.bincount(rng.integers(n, size=n), minlength=n)
    if row_weights is None:
        return counts
    weights, is_positive = np.zeros((n_resamples, row_weights.size)), row_weights > 0
    weights[:, is_positive] = counts * row_weights[is_positive]
    return weights * (total_weight / weights.sum(axis=1, keepdims=True))
