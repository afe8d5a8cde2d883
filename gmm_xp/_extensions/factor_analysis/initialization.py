"""Initial loadings for the clusters of a start, by a few EM steps with fixed assignments."""

from typing import cast

import numpy as np

from ..._backend import Array, Backend
from ..._dataset.dataset import Dataset
from ..._em.plan import FitPlan
from ..._em.state import EMState
from ..._kernels.e_step import Partition, build_posterior, compute_partition_statistics
from ..._kernels.selection import KernelConfig, compute_rounding_tolerance, estimate_cancellation
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import broadcast_to_models, tree_where
from ..._preprocessing.column_profile import get_column_profile
from ..._regularization.terms import Shrinkage
from .algebra import append_random_factors
from .family import FactorAnalysisFamily
from .selection import FactorKernelSelector
from .shrinkage import estimate_factor_shrinkage
from .structure import LOW_RANK, keep_principal_factors

_MIN_STEPS = 3
"""Each step is one power iteration. Reassigning rows earlier would use nearly random loadings."""
_MAX_STEPS, _LOG_SPECIFIC_TOLERANCE = 30, 0.1
"""Iteration continues while a step decreases the mean log ψ by more than the tolerance.

That happens if the factors explain nearly all variance. Stopping earlier would rank the starts by
the convergence of their ψ instead of by their clusters.
"""


def _add_factors(
    backend: Backend, statistics: SufficientStatistics, random_directions: Array
) -> SufficientStatistics:
    covariances = statistics.estimate_covariances(backend)
    covariances = (
        covariances
        if statistics.structure.is_low_rank
        else backend.xp.abs(covariances)[..., None, :]
    )
    scatter = LOW_RANK.expand_scalars(statistics.counts) * append_random_factors(
        backend, covariances, random_directions
    )
    return statistics._replace(structure=LOW_RANK, scatter=scatter)


def _drop_factors(
    backend: Backend, statistics: SufficientStatistics, q: int
) -> SufficientStatistics:
    covariances = keep_principal_factors(backend, statistics.estimate_covariances(backend), q)
    return statistics._replace(scatter=LOW_RANK.expand_scalars(statistics.counts) * covariances)


def resize_factors(
    backend: Backend, statistics: SufficientStatistics, q: int
) -> SufficientStatistics:
    """Resize to `q` factors: drop the weakest, or append random ones with a fixed seed."""
    current_q = statistics.scatter.shape[2] - 1 if statistics.structure.is_low_rank else 0
    if q <= current_q:
        return backend.jit_compile(_drop_factors)(backend, statistics, q)
    random_directions = np.random.default_rng(current_q).standard_normal(
        (q - current_q, statistics.means.shape[2])
    )
    return backend.jit_compile(_add_factors)(
        backend, statistics, backend.from_host(random_directions)
    )


def _build_regularized_model(
    backend: Backend, statistics: SufficientStatistics, floor: Array
) -> MixtureParameters:
    floor = broadcast_to_models(backend, floor, statistics.counts.shape[0])[:, None, :]
    covariances = LOW_RANK.add_diagonal(backend, statistics.estimate_covariances(backend), floor)
    return MixtureParameters.from_covariances(
        backend, LOW_RANK, 0 * statistics.counts, statistics.means, covariances
    )


def _compute_mean_log_specific(backend: Backend, model: MixtureParameters, counts: Array) -> Array:
    mean_logs = backend.xp.mean(
        backend.xp.log(LOW_RANK.unpack_covariances(model.covariances)[0]), axis=-1
    )
    return backend.xp.sum(counts * mean_logs, axis=1) / backend.xp.sum(counts, axis=1)


def _estimate_factor_cancellation(
    backend: Backend, model: MixtureParameters, center: Array
) -> Array:
    offsets = model.means - broadcast_to_models(backend, center, model.means.shape[0])[:, None, :]
    return estimate_cancellation(
        backend,
        model.compute_precision_diagonals(backend),
        model.compute_variances(backend),
        offsets,
    )


def _select_factor_kernel(data: Dataset, model: MixtureParameters) -> KernelConfig:
    """Select the fastest kernel with float32 accuracy, which is sufficient for initialization."""
    backend, (_, k, d) = data.backend, model.means.shape
    max_cancellation = backend.to_host(
        backend.jit_compile(_estimate_factor_cancellation)(backend, model, data.center)
    ).max()
    tolerance = compute_rounding_tolerance(backend, backend.xp.float32, d)
    return FactorKernelSelector(data.has_missing).select_fastest_kernel(
        backend, LOW_RANK, k, d, backend.accumulation_dtype, max_cancellation, tolerance
    )


def _apply_shrinkage(
    backend: Backend, statistics: SufficientStatistics, shrinkage: Shrinkage
) -> SufficientStatistics:
    specific_scatter, loadings = LOW_RANK.unpack_covariances(statistics.scatter)
    data_fraction = statistics.counts / (statistics.counts + shrinkage.counts)
    specific_scatter = data_fraction[..., None] * (specific_scatter + shrinkage.scatter)
    return statistics._replace(
        scatter=LOW_RANK.pack_covariances(backend, specific_scatter, loadings)
    )


def initialize_loadings(
    plan: FitPlan, data: Dataset, statistics: SufficientStatistics, partition: Partition | None
) -> SufficientStatistics:
    """Fit the plan's number of factors to the `statistics` of a `partition` of `data`."""
    backend, family = data.backend, cast(FactorAnalysisFamily, plan.family)
    statistics = resize_factors(backend, statistics, family.n_factors)
    if partition is None:
        return statistics
    is_active = np.ones(statistics.counts.shape[0], bool)
    previous_log_specific = np.full(is_active.size, np.inf)
    for step in range(_MAX_STEPS):
        model = backend.jit_compile(_build_regularized_model)(
            backend, statistics, get_column_profile(data).ridge
        )
        log_specific = backend.to_host(
            backend.jit_compile(_compute_mean_log_specific)(backend, model, statistics.counts)
        )
        is_active = is_active & (
            (step < _MIN_STEPS) | (previous_log_specific - log_specific > _LOG_SPECIFIC_TOLERANCE)
        )
        if not is_active.any():
            break
        new_statistics = compute_partition_statistics(
            data, model, _select_factor_kernel(data, model), partition
        )
        statistics, previous_log_specific = (
            tree_where(backend, backend.from_host(is_active), new_statistics, statistics),
            log_specific,
        )
    if data.n_rows[0] == plan.data.n_rows[0]:
        return statistics
    # The statistics of a subsample are used for the full data, where the factors would overfit
    # less, so shrink ψ.
    shrinkage = estimate_factor_shrinkage(
        data, family, statistics, np.ones(statistics.counts.shape), plan.is_searching
    )
    return backend.jit_compile(_apply_shrinkage)(backend, statistics, shrinkage)


def reinitialize_loadings(plan: FitPlan, data: Dataset, state: EMState) -> SufficientStatistics:
    """Refit the clusters of `state`, a fit to `data`, with the plan's number of factors."""
    posterior, _ = build_posterior(
        data, state.parameters, _select_factor_kernel(data, state.parameters)
    )
    return initialize_loadings(plan, data, state.statistics, posterior)
