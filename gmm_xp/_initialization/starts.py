"""Initial statistics from k-means, random rows, or the user's labels or means."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block
from .._dataset.dataset import Dataset, cache_on_dataset
from .._dataset.sampling import rescale_statistics
from .._em.plan import FitPlan
from .._kernels.e_step import Partition, compute_partition_statistics
from .._kernels.selection import DEFAULT_KERNELS, KernelConfig
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models, tree_take
from .._model.structure import DIAGONAL, TIED, CovarianceStructure
from .._preprocessing.column_profile import get_column_profile, recenter_sample
from .kmeans import (
    MAX_LLOYD_STEPS,
    Metric,
    build_nearest_partition,
    run_lloyd,
    seed_centers,
)

METRIC_COUNT = 3
"""The number of distance metrics through which the starts cycle with `varies_metric`."""
_WHITENING_RIDGE = 1e-3
"""The relative ridge before whitening, so that nearly collinear columns do not amplify noise."""


class InitializationOptions(NamedTuple):
    """Options for creating starts from the data."""

    init_params: str
    n_starts: int
    seed: int
    varies_metric: bool = False
    """Whether the starts cycle through distances in the raw, standardized and whitened data."""
    max_lloyd_steps: int = MAX_LLOYD_STEPS
    """Fewer steps keep the starts more diverse."""
    n_kmeans_runs: int = 1
    """The number of k-means runs for a single start. The one with the lowest inertia is used."""


def compute_sample_covariance(sample: Dataset, structure: CovarianceStructure) -> Array:
    """Compute the covariance (g, 1, ...) of each data set."""
    if not structure.is_dense:
        return sample.variances[:, None, :]
    arrays = sample.second_moments, sample.total_weight, sample.means, sample.center
    return sample.backend.jit_compile(_normalize_second_moments)(structure, *arrays)


def _normalize_second_moments(
    structure: CovarianceStructure, sums: Array, total_weight: Array, means: Array, center: Array
) -> Array:
    shift = (means - center)[:, None, :]
    return sums / total_weight[:, None, None, None] - structure.outer(shift, shift)


def _build_metric_indicators(n_starts: int) -> NumPyArray:
    return np.eye(METRIC_COUNT)[np.arange(n_starts) % METRIC_COUNT].T


def _build_varied_metrics(
    backend: Backend, structure: CovarianceStructure, scale: Array, covariance: Array, n_starts: int
) -> Metric:
    """Build the raw, standardized and whitened metrics in turn, since each suits different data.

    `scale` (g, d) is each column's robust variance, from the column profile.
    """
    indicators = backend.get_constant(_build_metric_indicators, n_starts)
    is_raw, is_standardized, is_whitened = (indicators[i, :] for i in range(METRIC_COUNT))
    scale = scale[:, None, :]
    mean_variance = backend.xp.mean(scale, axis=-1, keepdims=True)
    variances = backend.xp.maximum(scale, structure.diagonal(backend, covariance))
    diagonal = (
        is_raw[:, None] * mean_variance
        + is_standardized[:, None] * scale
        + _WHITENING_RIDGE * is_whitened[:, None] * variances
    )
    covariances = (
        structure.from_diagonal(backend, diagonal)
        + structure.expand_scalars(is_whitened) * covariance
    )
    return Metric.from_covariances(
        backend, structure, backend.xp.reshape(covariances, (-1, 1, *covariances.shape[2:]))
    )


def _build_euclidean_metric(backend: Backend, variances: Array, n_starts: int) -> Metric:
    mean_variance = backend.xp.mean(variances, axis=-1)[:, None, None]
    isotropic_variances = backend.xp.where(mean_variance > 0, mean_variance, 1.0) * backend.full(
        (n_starts, variances.shape[-1]), 1.0
    )
    return Metric.from_covariances(
        backend, DIAGONAL, backend.xp.reshape(isotropic_variances, (-1, 1, variances.shape[-1]))
    )


def _build_metric(
    sample: Dataset, options: InitializationOptions, whiten: bool, variances: Array
) -> Metric:
    backend = sample.backend
    if not options.varies_metric:
        return backend.jit_compile(_build_euclidean_metric)(backend, variances, options.n_starts)
    structure = TIED if whiten else DIAGONAL
    covariance = compute_sample_covariance(sample, structure)
    return backend.jit_compile(_build_varied_metrics)(
        backend, structure, variances, covariance, options.n_starts
    )


@cache_on_dataset
def _find_centers(
    sample: Dataset, k: int, options: InitializationOptions, whiten: bool
) -> tuple[Array, Metric]:
    """Find centers (B, k, d) among complete rows, and the metrics in which they were found."""
    backend = sample.backend
    is_robust = options.varies_metric or options.n_starts > 1
    variances = get_column_profile(sample).scale if is_robust else sample.variances
    metric = _build_metric(sample, options, whiten, variances)
    n_kmeans_runs = options.n_kmeans_runs if options.init_params == "kmeans" else 1
    run_metric = (
        metric
        if n_kmeans_runs == 1
        else tree_take(backend, metric, np.arange(sample.n_datasets).repeat(n_kmeans_runs))
    )
    uniform = options.init_params.startswith("random")
    n_trials = 1 if uniform else 2 + int(math.log(k))  # as Arthur and Vassilvitskii suggest
    draws = np.random.default_rng(options.seed).random(
        (options.n_starts * n_kmeans_runs, k, n_trials)
    )
    centers = seed_centers(sample, run_metric, draws, uniform)
    if options.init_params != "kmeans":
        return centers, metric
    centers, explained_variance = run_lloyd(sample, run_metric, centers, options.max_lloyd_steps)
    if n_kmeans_runs == 1:
        return centers, metric
    explained_variance = backend.to_host(explained_variance).astype("f4")
    best = explained_variance.reshape(-1, n_kmeans_runs).argmax(axis=1) + n_kmeans_runs * np.arange(
        sample.n_datasets
    )
    return tree_take(backend, centers, best), metric


def _sum_partition(
    data: Dataset,
    structure: CovarianceStructure,
    kernel_config: KernelConfig,
    means: Array,
    partition: Partition,
) -> SufficientStatistics:
    """Compute a partition's statistics. Latent values come from independent features at `means`."""
    variances = get_column_profile(data).scale if data.extensions else None
    parameters = data.backend.jit_compile(_build_independent_model)(
        data.backend, structure, means, variances
    )
    return compute_partition_statistics(data, parameters, kernel_config, partition)


def _build_independent_model(
    backend: Backend, structure: CovarianceStructure, means: Array, variances: Array | None
) -> MixtureParameters:
    """Build a model with these `means`, whose components share `variances` (g, d), or 1."""
    model_count, k, d = means.shape
    variances = backend.full((1, d), 1.0) if variances is None else variances
    variances = backend.xp.broadcast_to(
        broadcast_to_models(backend, variances, model_count)[:, None, :],
        (model_count, 1 if structure.is_tied else k, d),
    )
    matrices = (structure.from_diagonal(backend, v) for v in (variances, variances**-0.5))
    return MixtureParameters(structure, backend.full((model_count, k), 0.0), means, *matrices)


def _sum_partition_stably(
    plan: FitPlan, means: Array, partition: Partition, n_passes: int
) -> SufficientStatistics:
    """Compute a partition's statistics in `n_passes`, each centered on the previous one's means."""
    structure = plan.family.structure.additive_structure
    kernel_config = plan.kernels.select_stable_kernel(plan.backend, structure)
    for _ in range(n_passes):
        statistics = _sum_partition(plan.data, structure, kernel_config, means, partition)
        means = statistics.means
    return statistics


def _complete_statistics(
    plan: FitPlan, data: Dataset, statistics: SufficientStatistics, partition: Partition | None
) -> SufficientStatistics:
    complete = plan.initializer.complete_statistics
    return statistics if complete is None else complete(plan, data, statistics, partition)


def _compute_within_variances(backend: Backend, statistics: SufficientStatistics) -> Array:
    """Compute each feature's pooled within-cluster variance (B, 1, d)."""
    total = backend.xp.sum(
        statistics.structure.diagonal(backend, statistics.scatter), axis=1, keepdims=True
    )
    return total / backend.xp.sum(statistics.counts, axis=1)[:, None, None]


def _has_precision_loss(backend: Backend, statistics: SufficientStatistics, center: Array) -> Array:
    """Test whether the rounding error of sums about `center` is significant for any variance."""
    offsets = (
        statistics.means
        - broadcast_to_models(backend, center, statistics.counts.shape[0])[:, None, :]
    )
    rounding_error = backend.get_epsilon(backend.accumulation_dtype) * offsets * offsets
    return backend.xp.any(
        backend.get_epsilon(backend.accumulation_dtype) ** 0.5
        * _compute_within_variances(backend, statistics)
        < rounding_error
    )


def _add_pseudo_observations(
    backend: Backend,
    statistics: SufficientStatistics,
    variances: Array,
    row_weight: Array,
    min_rows: float,
) -> SufficientStatistics:
    xp, structure = backend.xp, statistics.structure
    model_count = statistics.counts.shape[0]
    variances = broadcast_to_models(backend, variances, model_count)[:, None, :]
    within_variances = _compute_within_variances(backend, statistics.to_additive(backend))
    pseudo_variances = xp.where(within_variances > 0, within_variances, variances)
    row_weight = broadcast_to_models(backend, row_weight, model_count)[:, None]
    pseudo_counts = row_weight * backend.cast(
        statistics.counts < min_rows * row_weight, backend.accumulation_dtype
    )
    pseudo_scatter = pseudo_counts[..., None] * pseudo_variances
    pseudo_scatter = (
        xp.sum(pseudo_scatter, axis=1, keepdims=True) if structure.is_tied else pseudo_scatter
    )
    scatter = structure.add_diagonal(backend, statistics.scatter, pseudo_scatter)
    return statistics._replace(counts=statistics.counts + pseudo_counts, scatter=scatter)


def _regularize_small_clusters(
    plan: FitPlan, data: Dataset, statistics: SufficientStatistics, min_rows: float
) -> SufficientStatistics:
    """Add a pseudo-observation to each cluster of fewer than `min_rows` rows, to avoid singularity.

    It has the within-cluster variances. Where shrinkage can count the cluster's rows, only empty
    clusters get one.
    """
    backend, has_all_rows = data.backend, data.n_rows[0] == plan.data.n_rows[0]
    if plan.is_searching or (plan.regularizer.reg_covar is None and has_all_rows):
        min_rows = 1e-9
    return backend.jit_compile(_add_pseudo_observations)(
        backend, statistics, data.variances, data.row_weight, min_rows
    )


def create_default_starts(
    plan: FitPlan, sample: Dataset, options: InitializationOptions
) -> SufficientStatistics:
    """Create `options.n_starts` starts for each data set, from a `sample` in memory."""
    backend, k, structure = sample.backend, plan.k, plan.family.structure.additive_structure
    if (
        options.n_starts > 1 or options.varies_metric
    ):  # too expensive for one start in the raw metric
        sample = recenter_sample(sample)
    sample = plan.initializer.complete_rows(sample)
    whiten = options.varies_metric and options.n_starts >= METRIC_COUNT and structure.is_dense
    centers, metric = _find_centers(sample, k, options, whiten)
    model_count, _, d = centers.shape
    if options.init_params.startswith("random"):
        covariances = broadcast_to_models(
            backend, compute_sample_covariance(sample, structure), model_count
        )
        parameters = MixtureParameters(
            structure, backend.full((model_count, k), 0.0), centers, covariances, None
        )
        statistics = parameters.compute_expected_statistics(
            backend, backend.from_host(sample.n_rows.repeat(options.n_starts))
        )
        return rescale_statistics(
            _complete_statistics(plan, sample, statistics, None), sample, plan.data
        )
    partition, component_count = (
        build_nearest_partition(sample, metric, centers),
        k * options.n_starts,
    )
    kernel = DEFAULT_KERNELS.get_fast_kernel(
        structure if structure.is_dense else DIAGONAL, component_count, d
    )
    assert kernel is not None
    statistics = _sum_partition(
        sample, structure, KernelConfig(kernel, backend.accumulation_dtype), centers, partition
    )
    if backend.to_host(
        backend.jit_compile(_has_precision_loss)(backend, statistics, sample.center)
    ):
        complete_plan = replace(plan, data=sample, kernels=DEFAULT_KERNELS)
        statistics = _sum_partition_stably(complete_plan, statistics.means, partition, n_passes=2)
    statistics = _complete_statistics(plan, sample, statistics, partition)
    statistics = _regularize_small_clusters(plan, sample, statistics, math.inf if k > 1 else 0)
    if options.init_params == "k-means++":
        statistics = statistics._replace(means=centers)
    return rescale_statistics(statistics, sample, plan.data)


class LabelPartition(NamedTuple):
    """The partition given by the labels in `Block.extras[name]`."""

    k: int
    name: str

    def compute_responsibilities(self, backend: Backend, block: Block) -> Array:
        components = backend.cast(backend.arange(self.k), backend.accumulation_dtype)[:, None]
        return backend.cast(
            block.extras[self.name][:, None, :] == components, backend.accumulation_dtype
        )


def compute_label_statistics(plan: FitPlan, name: str) -> SufficientStatistics:
    """Compute the statistics of the partition in the rows' extra `name`."""
    data, partition = plan.data, LabelPartition(plan.k, name)
    center = get_column_profile(data).center if data.extensions else data.center
    means = data.backend.xp.broadcast_to(center[:, None, :], (1, plan.k, data.n_features))
    statistics = _sum_partition_stably(plan, means, partition, n_passes=2)
    return _complete_statistics(plan, data, statistics, partition)


def create_start_from_labels(plan: FitPlan) -> SufficientStatistics:
    """Create the start that `labels_init` gives."""
    data, statistics = plan.data, compute_label_statistics(plan, "labels_init")
    return _regularize_small_clusters(
        plan, data, statistics, plan.family.count_min_rows(data.n_features) - 0.5
    )


def create_start_from_means(plan: FitPlan, means: Array, seed: int = 0) -> SufficientStatistics:
    """Create a start from the rows nearest to each mean, in standardized units."""
    data, backend = plan.data, plan.backend
    means = backend.xp.broadcast_to(means, (data.n_datasets, *means.shape[1:]))
    variances = backend.xp.where(data.variances > 0, data.variances, backend.xp.inf)
    partition = build_nearest_partition(
        data, Metric.from_covariances(backend, DIAGONAL, variances[:, None, :]), means
    )
    statistics = _sum_partition_stably(plan, means, partition, n_passes=1)
    statistics = _complete_statistics(plan, data, statistics, partition)
    return _regularize_small_clusters(
        plan, data, statistics, plan.family.count_min_rows(data.n_features) + 0.5
    )
