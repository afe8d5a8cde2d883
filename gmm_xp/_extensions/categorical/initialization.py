"""Starts with level frequencies: from the numeric columns' clusters, and from random rows."""

import numpy as np

from ..._backend import Array, Backend
from ..._dataset.blocks import Block, Call, Task
from ..._dataset.dataset import Dataset
from ..._em.plan import FitPlan
from ..._initialization.starts import InitializationOptions, create_default_starts
from ..._kernels.base import compute_weighted_sums
from ..._kernels.e_step import Partition
from ..._model.extras import ExtendedStatistics
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import tree_concat
from .kernels import LEVELS, add_frequencies, build_indicators


def _count_levels(
    backend: Backend, block: Block, partition: Partition, level_columns: Array
) -> tuple[Array]:
    dtype = backend.accumulation_dtype
    responsibilities = backend.cast(partition.compute_responsibilities(backend, block), dtype)
    indicators = build_indicators(backend, block.extras[LEVELS], level_columns, dtype)
    if block.weights is not None:
        indicators = indicators * block.weights[:, None, :]
    return (compute_weighted_sums(backend, indicators, responsibilities, None),)


def add_partition_frequencies(
    level_columns: Array,
    marginals: Array,
    plan: FitPlan,
    data: Dataset,
    statistics: SufficientStatistics,
    partition: Partition | None,
) -> SufficientStatistics:
    """Add each cluster's level frequencies, or the `marginals` (L,) if there is no `partition`."""
    backend, (model_count, k) = plan.backend, statistics.counts.shape
    if partition is None:
        return add_frequencies(backend, statistics, statistics.counts[..., None] * marginals)
    row_bytes = data.row_bytes + 16 * (marginals.shape[0] + model_count * k)
    (counts,) = data.rows.reduce(Task(Call(_count_levels, (partition, level_columns)), row_bytes))
    return add_frequencies(backend, statistics, counts)


def _create_random_row_starts(
    level_columns: Array, plan: FitPlan, sample: Dataset, options: InitializationOptions
) -> SufficientStatistics:
    """Give all components the same Gaussian, and each a bias toward the levels of a random row."""
    backend, xp, levels = plan.backend, plan.backend.xp, sample.arrays.extras[LEVELS]
    starts = create_default_starts(plan, sample, options._replace(init_params="random"))
    assert isinstance(starts, ExtendedStatistics)
    rng = np.random.default_rng(options.seed)
    indices = backend.from_host(rng.integers(levels.shape[1], size=options.n_starts * plan.k))
    indicators = build_indicators(
        backend, backend.take(levels, indices, axis=1), level_columns, backend.accumulation_dtype
    )
    indicators = xp.reshape(indicators.mT, starts.extras.shape)
    # EM could never separate two components that were seeded with equal rows.
    jitter = backend.from_host(rng.uniform(0.5, 1.5, starts.extras.shape))
    means = xp.zeros_like(starts.means) + sample.means[:, None, :]
    frequencies = (indicators + jitter * starts.extras) / 2
    return ExtendedStatistics(starts.structure, starts.counts, means, starts.scatter, frequencies)


def create_mixed_starts(
    level_columns: Array, plan: FitPlan, sample: Dataset, options: InitializationOptions
) -> SufficientStatistics:
    """Create starts of both kinds, since k-means ignores the categorical columns."""
    if not plan.backend.to_host(sample.variances).any():
        return _create_random_row_starts(level_columns, plan, sample, options)
    starts = [
        create_default_starts(plan, sample, options),
        _create_random_row_starts(level_columns, plan, sample, options),
    ]
    return tree_concat(plan.backend, starts[: min(plan.k, 2)])
