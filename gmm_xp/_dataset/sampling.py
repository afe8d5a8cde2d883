"""Samples of the rows that are small enough to hold in memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._model.parameters import SufficientStatistics
from .._model.pytree import take_on_device, tree_concat, tree_map
from .blocks import Block, Call, Task, build_design_matrix
from .dataset import Dataset, cache_on_dataset
from .rows import ArrayRows

MIN_SAMPLE_ROWS = 3000
"""Smaller data is never sampled. This many rows locate a mean to 2% of a standard deviation."""

_MAX_CACHED_SAMPLES = 4


class _SamplingDistribution(NamedTuple):
    """An equal mixture of uniform and squared-distance sampling, which covers distant clusters."""

    center: Array
    scales: Array | None
    """(g, d): the weight of each squared offset. None draws rows with equal probability."""
    has_missing: bool
    discount_offsets: Callable[[Backend, Block, Array], Array] | None


def _compute_probabilities(
    backend: Backend, block: Block, distribution: _SamplingDistribution
) -> tuple[Array, Array]:
    """Compute each row's unnormalized probability, and its weight if drawn; both (m,)."""
    xp = backend.xp
    weights = (
        backend.full(block.x.shape[1:2], 1.0) if block.weights is None else block.weights[0, :]
    )
    if distribution.scales is None:
        return backend.cast(weights > 0, backend.accumulation_dtype), weights
    offsets = build_design_matrix(
        backend, block.x, distribution.center, backend.accumulation_dtype
    )[0, 1:, :]
    offsets *= offsets
    if distribution.discount_offsets is not None:
        offsets /= distribution.discount_offsets(backend, block, distribution.scales)
    if distribution.has_missing:
        offsets = xp.where(xp.isnan(offsets), 0.0, offsets)
    importance = 1 + (distribution.scales @ offsets)[0, :]
    return importance * weights, 1 / importance


def _sum_probabilities(
    backend: Backend, block: Block, distribution: _SamplingDistribution
) -> Array:
    return backend.xp.sum(_compute_probabilities(backend, block, distribution)[0])


def _draw_rows(
    backend: Backend, block: Block, distribution: _SamplingDistribution, positions: NumPyArray
) -> Block:
    """Select the rows at `positions` on the block's cumulative probability."""
    return backend.jit_compile(_select_rows)(
        backend, block, distribution, backend.from_host(positions)
    )


def _select_rows(
    backend: Backend, block: Block, distribution: _SamplingDistribution, positions: Array
) -> Block:
    xp = backend.xp
    probabilities, weights = _compute_probabilities(backend, block, distribution)
    indices = xp.searchsorted(xp.cumulative_sum(probabilities)[:-1], positions, side="right")
    block = block._replace(weights=xp.where(probabilities > 0, weights, 0.0)[None, :])
    return _cast_block(backend, tree_map(lambda array: backend.take(array, indices, axis=1), block))


def _cast_block(backend: Backend, block: Block) -> Block:
    return block._replace(x=backend.cast(block.x, backend.accumulation_dtype))


def _drop_unweighted_rows(backend: Backend, block: Block) -> Block:
    weights: Array = block.weights
    indices = backend.xp.nonzero(weights[0, :] > 0)[0]
    return tree_map(lambda array: backend.take(array, indices, axis=1), _cast_block(backend, block))


def _draw_block(data: Dataset, distribution: _SamplingDistribution, positions: NumPyArray) -> Block:
    """Draw the rows at the ascending `positions`, which are fractions of the total probability."""
    backend = data.backend
    task = Task(Call(_sum_probabilities, (distribution,)), data.row_bytes)
    block_totals = backend.to_host(backend.xp.stack(data.rows.collect(task))).astype(float)
    edges = np.concatenate([[0.0], np.cumsum(block_totals)])
    positions = positions * edges[-1]
    positions_by_block = np.split(positions, np.searchsorted(positions, edges[1:-1]))
    block_args = [
        block_positions - edge if block_positions.size else None
        for block_positions, edge in zip(positions_by_block, edges, strict=False)
    ]
    blocks = data.rows.collect(
        task._replace(run=Call(_draw_rows, (distribution,)), reads_on_host=True), block_args
    )
    block = tree_concat(backend, blocks, axis=1)
    return block._replace(weights=block.weights * (positions.size / backend.xp.sum(block.weights)))


def _draw_stratified_indices(n: int, size: int) -> NumPyArray:
    """Draw one index from each of `size` strata. A fixed stride could alias periodic rows."""
    edges = np.arange(size + 1) * n // size
    return edges[:-1] + (np.random.default_rng(0).random(size) * np.diff(edges)).astype(int)


@cache_on_dataset
def sample_rows(data: Dataset) -> Block:
    """Draw up to `MIN_SAMPLE_ROWS` rows with their weights, uniformly and without replacement."""
    rows, n, size = data.rows, int(data.max_n_rows), MIN_SAMPLE_ROWS
    if isinstance(rows, ArrayRows) and rows.preprocessing.fill_value is None:  # no pass is needed
        if rows.arrays.x.shape[1] > size:
            indices = _draw_stratified_indices(rows.arrays.x.shape[1], size)
            rows = replace(
                rows, arrays=tree_map(lambda array: take_on_device(array, indices, 1), rows.arrays)
            )
        return _cast_block(data.backend, rows.read_block(slice(None)))
    if n <= size:
        return subsample(data, size, 0).arrays
    distribution = _SamplingDistribution(data.center, None, data.has_missing, None)
    return _draw_block(data, distribution, (_draw_stratified_indices(n, size) + 0.5) / n)


def subsample(data: Dataset, size: int, seed: int) -> Dataset:
    """Draw `size` rows by importance into memory, weighted to represent `data`.

    Data of at most `size` rows, and a batch of data sets, is returned whole. The draw depends on
    the seed and the values, not on blocks, chunks or the backend.
    """
    if data.n_datasets > 1 or data.n_rows[0] <= size:
        return data if data.in_memory else _load_all_rows(data)
    samples = _get_sample_cache(data)
    sample = samples.pop((size, seed), None) or _draw_sample(data, size, seed)
    samples[size, seed] = sample
    if len(samples) > _MAX_CACHED_SAMPLES:
        del samples[next(iter(samples))]
    return sample


@cache_on_dataset
def _get_sample_cache(data: Dataset) -> dict[tuple[int, int], Dataset]:
    """Return the samples by size and seed, least recently used first."""
    return {}


@cache_on_dataset
def _load_all_rows(data: Dataset) -> Dataset:
    backend, rows = data.backend, data.rows
    task = Task(Call(_cast_block), data.row_bytes)
    if data.n_datasets == 1 and rows.preprocessing.fill_value is not None:
        blocks = rows.collect(task._replace(run=Call(_drop_unweighted_rows), reads_on_host=True))
    elif isinstance(rows, ArrayRows):
        blocks = [_cast_block(backend, rows.read_block(slice(None)))]
    else:
        blocks = rows.collect(task)
    return replace(
        data, rows=ArrayRows(rows.thread_pool, tree_concat(backend, blocks, axis=1)), in_memory=True
    )


def _draw_sample(data: Dataset, size: int, seed: int) -> Dataset:
    backend, d = data.backend, data.n_features
    # Dividing by the observed fraction makes a rarely observed column appear in the sample.
    scales = 1 / (data.variances * backend.from_host(d * data.observed_fraction))
    scales = backend.xp.where(data.variances > 0, scales, 0.0)
    distribution = _SamplingDistribution(
        data.center, scales, data.has_missing, data.discount_offsets
    )
    positions = (np.arange(size) + np.random.default_rng(seed).random(size)) / size
    block, n = _draw_block(data, distribution, positions), np.full(1, float(size))
    return replace(
        data,
        rows=ArrayRows(data.rows.thread_pool, block),
        means=backend.jit_compile(compute_column_means)(backend, block),
        n_rows=n,
        n_effective=np.minimum(n, data.n_effective),
        sample_size=np.minimum(n, data.sample_size),
        in_memory=True,
    )


def rescale_statistics(
    statistics: SufficientStatistics, source: Dataset, target: Dataset
) -> SufficientStatistics:
    """Scale the `statistics` of the rows of `source` to the total weight of `target`."""
    if (ratio := target.n_rows / source.n_rows)[0] == 1:
        return statistics
    return statistics.scale_weights(
        target.backend.from_host(ratio.repeat(statistics.counts.shape[0]))
    )


def compute_column_means(backend: Backend, block: Block) -> Array:
    """Compute the weighted mean (g, d) of the non-missing values in each column."""
    x, observed_mask = block.x, backend.cast(~backend.xp.isnan(block.x), backend.accumulation_dtype)
    weights = observed_mask if block.weights is None else observed_mask * block.weights[..., None]
    total_weight = backend.xp.sum(weights, axis=1)
    return backend.xp.sum(
        backend.xp.where(backend.xp.isnan(x), 0.0, x) * weights, axis=1
    ) / backend.xp.where(total_weight > 0, total_weight, 1.0)
