"""Initialization with a noise component: trim the most isolated rows, and cluster the others.

Without trimming, k-means would assign a cluster to the outliers. As in Byers and Raftery (1998),
the isolation of a row is its distance to one of its nearest neighbors.
"""

import math
from dataclasses import replace

import numpy as np

from ..._backend import Array, NumPyArray
from ..._dataset.dataset import Dataset, cache_on_dataset
from ..._dataset.rows import ArrayRows
from ..._dataset.sampling import (
    MIN_SAMPLE_ROWS,
    compute_column_means,
    rescale_statistics,
    subsample,
)
from ..._em.plan import FitPlan
from ..._initialization.starts import (
    METRIC_COUNT,
    InitializationOptions,
    create_default_starts,
    create_start_from_labels,
    create_start_from_means,
)
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import tree_concat
from ..._preprocessing.column_profile import get_column_profile
from .component import reserve_noise_count

INITIAL_NOISE_WEIGHT = 0.1
"""The default initial mixing weight of the noise component."""
_TRIM_FRACTIONS = (INITIAL_NOISE_WEIGHT, 0.3, 0.01, 0.6)
"""Fractions of rows that successive starts trim. The smallest keeps small or sparse clusters."""
_NEIGHBOR_RANK, _MAX_REFERENCE_ROWS = 5, 1000
"""Isolation is the distance to the fifth nearest of at most 1000 reference rows."""


@cache_on_dataset
def _sort_by_isolation(sample: Dataset) -> NumPyArray:
    """Return the row indices of an imputed `sample`, most isolated first."""
    from scipy.spatial import KDTree

    backend, profile = sample.backend, get_column_profile(sample)
    z = backend.to_host(
        (sample.arrays.x[0, ...] - profile.center) / backend.xp.sqrt(profile.scale)
    ).astype(float)
    reference_rows = z[np.random.default_rng(0).permutation(len(z))[:_MAX_REFERENCE_ROWS]]
    distances = KDTree(reference_rows).query(z, [min(_NEIGHBOR_RANK + 1, len(reference_rows))])[0][
        :, 0
    ]
    # Round to float32, so that rounding error does not break ties between equally isolated rows.
    return np.argsort(-np.log1p(distances).astype("f4"), kind="stable")


def trim_sample(plan: FitPlan, sample: Dataset, fraction: float) -> Dataset:
    """Impute `sample`, and set the weights of the most isolated `fraction` of its rows to 0."""
    sample = plan.initializer.complete_rows(sample)
    backend, block, order = sample.backend, sample.arrays, _sort_by_isolation(sample)
    weights = (
        np.ones(order.size) if block.weights is None else backend.to_host(block.weights)[0].copy()
    )
    weights[order[: min(int(fraction * order.size), order.size - plan.k)]] = 0
    block = block._replace(weights=backend.from_host(weights[None]))
    return replace(
        sample,
        rows=ArrayRows(sample.rows.thread_pool, block),
        means=backend.jit_compile(compute_column_means)(backend, block),
        n_rows=weights.sum(keepdims=True, dtype=float),
    )


def _reserve_noise_fraction(
    data: Dataset, statistics: SufficientStatistics, fraction: float
) -> SufficientStatistics:
    backend, total_weight = data.backend, data.total_weight
    return backend.jit_compile(reserve_noise_count)(
        backend, statistics, total_weight, fraction * total_weight
    )


def create_trimmed_starts(
    plan: FitPlan, sample: Dataset, options: InitializationOptions
) -> SufficientStatistics:
    """Run `create_default_starts` on trimmed copies of `sample`, for a single data set."""
    if options.varies_metric and options.n_starts > 1:
        # Combine each trim fraction with each metric.
        options = options._replace(n_starts=len(_TRIM_FRACTIONS) * METRIC_COUNT)
    starts, starts_per_fraction = [], -(-options.n_starts // len(_TRIM_FRACTIONS))
    for fraction, start_index in zip(
        _TRIM_FRACTIONS, range(0, options.n_starts, starts_per_fraction), strict=False
    ):
        fraction_options = options._replace(
            n_starts=min(starts_per_fraction, options.n_starts - start_index),
            seed=options.seed + start_index,
        )
        statistics = create_default_starts(
            plan, trim_sample(plan, sample, fraction), fraction_options
        )
        starts.append(_reserve_noise_fraction(plan.data, statistics, fraction))
    return tree_concat(plan.backend, starts)


def create_trimmed_start_from_means(plan: FitPlan, means: Array, seed: int) -> SufficientStatistics:
    """Run `create_start_from_means` on a trimmed subsample, for a single data set."""
    data = plan.data
    sample = subsample(data, max(MIN_SAMPLE_ROWS, 4 * plan.k), seed)
    sample = trim_sample(plan, sample, INITIAL_NOISE_WEIGHT)
    statistics = rescale_statistics(
        create_start_from_means(plan.bind_dataset(sample), means), sample, data
    )
    return _reserve_noise_fraction(data, statistics, INITIAL_NOISE_WEIGHT)


def create_from_labels_with_noise(plan: FitPlan) -> SufficientStatistics:
    """Initialize from `labels_init`, and reserve a noise weight if no row is labeled as noise."""
    data, statistics = plan.data, create_start_from_labels(plan)
    if data.backend.to_host(statistics.counts).sum() < data.n_rows[0] * 0.999999:
        return statistics
    return _reserve_noise_fraction(data, statistics, INITIAL_NOISE_WEIGHT)


def reserve_noise_row(plan: FitPlan, starts: SufficientStatistics) -> SufficientStatistics:
    """Reserve a noise count of at least one row, since EM cannot increase a weight of 0."""
    return _reserve_noise_fraction(plan.data, starts, float(1 / plan.data.n_rows[0]))


def reserve_noise_weight(data: Dataset, parameters: MixtureParameters) -> MixtureParameters:
    """Scale down initial weights that sum to 1, so that the noise weight is positive."""
    backend, log_weights = data.backend, parameters.log_weights
    sums_to_one = backend.xp.sum(
        backend.xp.exp(log_weights), axis=1, keepdims=True
    ) > 1 - 4 * backend.get_epsilon(data.dtype)
    scaled_log_weights = log_weights + math.log1p(-INITIAL_NOISE_WEIGHT)
    return parameters._replace(
        log_weights=backend.xp.where(sums_to_one, scaled_log_weights, log_weights)
    )
