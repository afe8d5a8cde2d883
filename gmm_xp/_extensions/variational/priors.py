"""Data-dependent defaults for the priors of a variational fit.

scikit-learn's default priors have the covariance of the whole data set, which is harmless if the
component counts dominate them. If they would make separated clusters overlap, the priors are
estimated from the clusters instead.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.sampling import MIN_SAMPLE_ROWS, subsample
from ..._em.plan import FitPlan
from ..._em.safeguards import start_from_statistics
from ..._fit.planning import build_fit_plan
from ..._fit.settings import Extension, FitSettings
from ..._initialization.starts import compute_sample_covariance
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import tree_take, tree_where
from ..._model.separation import OVERLAP_DISTANCE, compute_squared_separations
from ..._preprocessing.column_profile import get_column_profile
from ..._preprocessing.column_reduction import (
    ColumnReduction,
    reduce_columns_for_structure,
    restore_columns,
)
from ..._regularization.shrinkage import estimate_common_target, has_too_few_rows
from .m_step import NormalWishartPrior, VariationalMStep, compute_observations_per_weight

_MAX_VARIANCE_INFLATION = 100
"""A prior that inflates a cluster's variance by more than this factor is rejected."""
_MAX_OUTLIER_VARIANCE_RATIO = 1e6
"""Approximate bound on an outlier component's variance over a cluster's. Fits in float32."""
_PRIOR_RIDGE_FRACTION = 1e-3
"""Fraction of the ridge to add to the prior covariance.

The full ridge would cost each component about ½ in the lower bound per collinear column.
"""


_MIN_CLUSTER_ROWS = 5.5
"""Up to five rows can be close by chance. A component with more is a cluster."""


class PriorParameters(NamedTuple):
    """The user-specified priors. A field that is None is estimated from the data."""

    is_dirichlet_process: bool
    concentration: float
    mean: NumPyArray | None
    mean_precision: float | None
    degrees_of_freedom: float | None
    covariance: NumPyArray | None


def _compute_min_variances(plan: FitPlan, covariance: Array) -> Array:
    """Compute the minimum conditional variances that keep `covariance` numerically nonsingular."""
    variances = plan.family.structure.diagonal(plan.backend, covariance)
    return 4 * plan.limits.resolution * variances


def _compute_data_covariance(plan: FitPlan) -> Array:
    """Compute the unbiased covariance of the data, and add a ridge if it is singular."""
    backend, data, structure = plan.backend, plan.data, plan.family.structure
    xp, n = backend.xp, data.sample_size
    bessel_correction = backend.from_host((n / np.maximum(n - 1, n / 2))[:, None])
    imputed_data = (
        plan.initializer.complete_rows(subsample(data, MIN_SAMPLE_ROWS, 0))
        if data.has_missing
        else data
    )
    covariance = structure.expand_scalars(bessel_correction) * compute_sample_covariance(
        imputed_data, structure
    )
    if structure.is_spherical:
        covariance = xp.mean(covariance, axis=-1, keepdims=True) + 0 * covariance
    min_variances = _compute_min_variances(plan, covariance)
    precisions = structure.compute_precision_diagonal(
        backend, structure.compute_precision_cholesky(backend, covariance)
    )
    is_positive_definite = xp.all(precisions * min_variances < 1, axis=2) & (
        structure.is_spherical | ~backend.from_host(data.has_constant[:, None])
    )
    if backend.to_host(is_positive_definite).all():
        return covariance
    ridge = xp.where(
        is_positive_definite[..., None],
        0.0,
        xp.maximum(min_variances, get_column_profile(data).ridge[:, None, :]),
    )
    return covariance + structure.from_diagonal(backend, ridge)


def _build_global_prior(plan: FitPlan, priors: PriorParameters) -> NormalWishartPrior:
    """Build the prior from `priors`, with scikit-learn's defaults for the fields that are None."""
    backend, data = plan.backend, plan.data
    n_datasets, d = data.n_datasets, data.n_features

    def broadcast_to_sets(values: Array) -> Array:
        return backend.xp.broadcast_to(values, (n_datasets, *values.shape[1:]))

    covariance_prior = priors.covariance
    return NormalWishartPrior(
        data.means[:, None, :]
        if priors.mean is None
        else broadcast_to_sets(data.convert_points(priors.mean[None, None, :])),
        backend.full((n_datasets, 1), priors.mean_precision or 1.0),
        backend.full((n_datasets, 1), float(priors.degrees_of_freedom or d)),
        _compute_data_covariance(plan)
        if covariance_prior is None
        else broadcast_to_sets(backend.from_host(covariance_prior)),
    )


def _build_cluster_prior(
    plan: FitPlan, mean: Array | None, statistics: SufficientStatistics
) -> NormalWishartPrior:
    """Build a prior from the clusters' center and pooled covariance that covers their means.

    Outliers are not covered, so the standard deviation of an outlier component is about its
    distance, and new outliers get a moderate density. A tied covariance must not be inflated in
    this way, so its prior covers all components.
    """
    backend, d, structure = plan.backend, plan.data.n_features, statistics.structure
    xp, counts = backend.xp, statistics.counts
    target, pseudo_counts = estimate_common_target(plan.data, statistics)
    if structure.is_spherical:
        target = xp.mean(target, axis=-1, keepdims=True) + 0 * target
    is_covered = (
        counts > (0 if structure.is_tied else _MIN_CLUSTER_ROWS) * plan.data.row_weight[:, None]
    )
    is_covered = is_covered | ~xp.any(is_covered, axis=1, keepdims=True)
    precision_cholesky = structure.compute_precision_cholesky(backend, target)
    if mean is None:
        # Use the data mean, unless outliers have displaced it from the clusters.
        weights, mean = xp.where(is_covered, counts, 0.0)[:, None, :], plan.data.means[:, None, :]
        center = weights @ statistics.means / xp.sum(weights, axis=2, keepdims=True)
        is_displaced = (
            structure.compute_squared_mahalanobis(
                backend, precision_cholesky, (center - mean)[..., None]
            )
            > OVERLAP_DISTANCE**2
        )
        mean = xp.where(is_displaced, center, mean)
    distances = (
        structure.compute_squared_mahalanobis(
            backend, precision_cholesky, (statistics.means - mean).mT[:, None, ...]
        )[:, 0, :]
        / d
    )
    max_distance = xp.max(
        xp.where(is_covered, distances, distances / _MAX_OUTLIER_VARIANCE_RATIO),
        axis=1,
        keepdims=True,
    )
    dof = pseudo_counts + d
    return NormalWishartPrior(
        mean,
        1 / xp.where(max_distance > 1, max_distance, 1.0),
        dof,
        structure.expand_scalars(dof) * target,
    )


def _is_oversmoothed(
    backend: Backend,
    global_fit: MixtureParameters,
    cluster_fit: MixtureParameters,
    counts: Array,
    row_weight: Array,
) -> Array:
    """Test whether the global prior oversmooths each data set (g,).

    It does if components that are separated in `cluster_fit` overlap in `global_fit`, or if it
    inflates a variance by more than `_MAX_VARIANCE_INFLATION`.
    """
    xp = backend.xp
    is_nonempty = counts > row_weight[:, None] / 2
    cluster_separations, global_separations = (
        compute_squared_separations(backend, model, counts, row_weight)
        for model in (cluster_fit, global_fit)
    )
    is_merged = (
        (cluster_separations > OVERLAP_DISTANCE**2)
        & (global_separations < OVERLAP_DISTANCE**2)
        & (2 * global_separations < cluster_separations)
    )
    is_inflated = xp.any(
        global_fit.compute_variances(backend)
        > _MAX_VARIANCE_INFLATION * cluster_fit.compute_variances(backend),
        axis=2,
    )
    return xp.any(
        is_nonempty & (is_inflated | xp.any(is_merged & is_nonempty[:, None, :], axis=2)), axis=1
    )


def _is_undersampled(plan: FitPlan, statistics: SufficientStatistics) -> NumPyArray:
    """Test whether most rows of each data set (g,) are in components with too few rows."""
    data = plan.data
    row_counts = plan.backend.to_host(statistics.counts) * (data.n_effective / data.n_rows)[:, None]
    return (row_counts * has_too_few_rows(plan.family, data.n_features, row_counts)).sum(
        axis=1
    ) > data.n_effective / 2


def _apply_prior(
    plan: FitPlan, settings: FitSettings, prior: NormalWishartPrior, d: int
) -> FitPlan:
    """Return `plan` with the variational M-step for `prior` and `d` independent features."""
    priors, observations_per_weight = (
        _get_priors(settings),
        compute_observations_per_weight(plan.data),
    )
    args = (
        settings.family,
        priors.is_dirichlet_process,
        priors.concentration,
        settings.reg_covar or 0.0,
    )
    plan = plan.replace_regularizer(
        shrinkage_mode="none", ridge_collinear_columns=plan.family.structure.is_dense
    )
    m_step = VariationalMStep(*args, prior, observations_per_weight, d, plan.m_step.floor)
    return replace(plan, m_step=m_step, prepare_final_run=None)


def _has_default_priors(settings: FitSettings) -> bool:
    priors = _get_priors(settings)
    user_values = (
        priors.mean_precision,
        priors.degrees_of_freedom,
        priors.covariance,
        settings.reg_covar,
    )
    return all(value is None for value in user_values)


def _select_prior(
    plan: FitPlan, settings: FitSettings, starts: SufficientStatistics
) -> NormalWishartPrior:
    """Select the global prior or the cluster prior for each data set."""
    backend, data, priors = plan.backend, plan.data, _get_priors(settings)
    global_prior = _build_global_prior(plan, priors)
    if not _has_default_priors(settings):
        return global_prior
    n_models = starts.counts.shape[0]
    statistics = tree_take(backend, starts, np.arange(0, n_models, n_models // data.n_datasets))
    cluster_prior = _build_cluster_prior(
        plan, None if priors.mean is None else global_prior.mean, statistics
    )
    if settings.always_shrink:
        return cluster_prior
    global_fit, cluster_fit = (
        start_from_statistics(
            _apply_prior(plan, settings, prior, data.n_features), statistics
        ).state.parameters
        for prior in (global_prior, cluster_prior)
    )
    is_oversmoothed = backend.jit_compile(_is_oversmoothed)(
        backend, global_fit, cluster_fit, statistics.counts, data.row_weight
    )
    return tree_where(
        backend,
        is_oversmoothed | backend.from_host(_is_undersampled(plan, statistics)),
        cluster_prior,
        global_prior,
    )


def _restore_prior_columns(
    plan: FitPlan, columns: ColumnReduction, prior: NormalWishartPrior
) -> NormalWishartPrior:
    """Extend `prior` to all columns.

    The result is only just positive definite. The ridge regularizes the restored columns.
    """
    backend, structure = plan.backend, plan.family.structure
    prior_statistics = SufficientStatistics(
        structure, prior.degrees_of_freedom, prior.mean, prior.covariance
    )
    _, _, mean, covariance = restore_columns(backend, columns, prior_statistics)
    min_variances = (
        _compute_min_variances(plan, covariance)
        + _PRIOR_RIDGE_FRACTION * get_column_profile(plan.data).ridge[:, None, :]
    )
    return prior._replace(
        mean=mean, covariance=structure.add_diagonal(backend, covariance, min_variances)
    )


def build_variational_plan(
    plan: FitPlan, settings: FitSettings, starts: SufficientStatistics
) -> FitPlan:
    """Return `plan` with the variational M-step.

    The clusters for the prior are those of each data set's first model in `starts`.
    """
    priors, reduced = (
        _get_priors(settings),
        reduce_columns_for_structure(plan.data, plan.family.structure),
    )
    # Keep all columns if `reg_covar` is a number, which must reproduce scikit-learn's iterates, or
    # if the user gave priors, which cover all columns.
    user_values = priors.mean, priors.degrees_of_freedom, priors.covariance, settings.reg_covar
    if reduced is None or any(value is not None for value in user_values):
        prior = _select_prior(plan, settings, starts)
        return _apply_prior(plan, settings, prior, plan.data.n_features)
    reduced_plan, columns = build_fit_plan(reduced.data, settings), reduced.reduction
    prior = _select_prior(reduced_plan, settings, columns.restrict_statistics(plan.backend, starts))
    return _apply_prior(
        plan, settings, _restore_prior_columns(plan, columns, prior), reduced_plan.data.n_features
    )


def _prepare_final_run(
    plan: FitPlan, starts: SufficientStatistics, settings: FitSettings
) -> tuple[FitPlan, SufficientStatistics]:
    """Set the priors, and sort the components by decreasing count for the stick-breaking prior."""
    backend = plan.backend
    if not plan.row_terms:
        # Skipped with row terms, since labels determine the component order.
        order = backend.xp.argsort(
            -backend.cast(starts.counts, backend.xp.float32), axis=1, stable=True
        )
        starts = backend.jit_compile(SufficientStatistics.select_components)(starts, backend, order)
    return build_variational_plan(plan, settings, starts), starts


@dataclass(frozen=True, eq=False)
class VariationalBayes(Extension):
    """Runs variational Bayes last, after a search that may leave surplus components empty."""

    priors: PriorParameters
    supports_batches = True

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        return replace(
            plan.replace_initializer(allows_empty_components=True),
            prepare_final_run=partial(_prepare_final_run, settings=settings),
            # The prior prevents degenerate components, and empty components are expected.
            diagnose_fit=None,
            sorts_components=False,
            reports_total_bound=True,
        )


def _get_priors(settings: FitSettings) -> PriorParameters:
    return cast(VariationalBayes, settings.get_extension(VariationalBayes)).priors
