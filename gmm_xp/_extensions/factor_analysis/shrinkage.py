"""Shrinkage and leave-one-out penalties for factor covariances.

Each feature is regressed on an intercept and q factors, and ψ is the residual variance. With few
rows, the regression uses most of the degrees of freedom, and ψ greatly underestimates the error on
new rows. ψ is therefore shrunk like a diagonal covariance with the residual degrees of freedom.
"""

from dataclasses import replace

import numpy as np

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.blocks import Block
from ..._dataset.dataset import Dataset
from ..._model.families import CovarianceFamily
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import broadcast_to_models
from ..._model.structure import DIAGONAL
from ..._preprocessing.column_profile import get_column_profile
from ..._preprocessing.duplicate_rows import find_duplicate_rows
from ..._regularization.shrinkage import estimate_shrinkage
from ..._regularization.terms import Shrinkage
from .algebra import get_specific_parameters, get_specific_statistics
from .structure import LOW_RANK, compute_min_specific_fraction

_SINGLE_ROW_DISTANCE = 10
"""The squared distance per feature of a left-out row that is alone in its component."""


class FactorShrinkage(Shrinkage):
    """Shrinkage whose `scatter` is the target for ψ only."""

    def compute_log_prior(self, backend: Backend, parameters: MixtureParameters) -> Array:
        return super().compute_log_prior(backend, get_specific_parameters(backend, parameters))


def _count_effective_factors(statistics: SufficientStatistics) -> int:
    *_, packed_size, d = statistics.scatter.shape
    return min(packed_size - 1, d - 1)


def _compute_distinct_row_weight(
    backend: Backend,
    statistics: SufficientStatistics,
    row_weight: Array,
    duplicates: Block,
    floor: Array,
) -> Array:
    """Compute the weight (B, k) of a row with its duplicates, which a factor fits simultaneously.

    Duplicates are assigned to the nearest component. In a component with more distinct rows than
    features, they may occur by chance, and are ignored.
    """
    xp, (n_models, k, d) = backend.xp, statistics.means.shape
    n_datasets, m, _ = duplicates.x.shape
    variances = statistics.to_additive(backend).estimate_covariances(backend)
    variances = (
        xp.where(variances > 0, variances, 0.0)
        + broadcast_to_models(backend, floor, n_models)[:, None, :]
    )
    origin = duplicates.x[:, :1, :]
    x, means = (
        (duplicates.x - origin).mT,
        statistics.means - broadcast_to_models(backend, origin, n_models),
    )
    quadratic_terms, cross_terms = (
        xp.reshape(xp.reshape(coefficients, (n_datasets, -1, d)) @ values, (n_models, k, m))
        for coefficients, values in ((1 / variances, x * x), (means / variances, x))
    )
    constant = xp.sum(means * means / variances + xp.log(variances), axis=2, keepdims=True)
    nearest_component = xp.argmin(
        quadratic_terms - 2 * cross_terms + constant, axis=1, keepdims=True
    )
    membership = backend.cast(
        nearest_component == backend.arange(k)[:, None], backend.accumulation_dtype
    )
    distinct_counts = (
        statistics.counts
        - (membership @ broadcast_to_models(backend, duplicates.weights, n_models)[..., None])[
            ..., 0
        ]
    )
    distinct_counts = xp.maximum(distinct_counts, xp.minimum(statistics.counts, row_weight))
    # A `row_weight` above 1 may already include the duplicates.
    weight_with_duplicates = xp.maximum(
        row_weight, xp.where(row_weight < 1, row_weight, 1.0) * statistics.counts / distinct_counts
    )
    return xp.where(
        (distinct_counts > 0) & (distinct_counts <= d * row_weight),
        weight_with_duplicates,
        row_weight,
    )


def _compute_residual_statistics(
    backend: Backend,
    statistics: SufficientStatistics,
    row_weight: Array,
    duplicates: Block | None,
    floor: Array,
) -> SufficientStatistics:
    """Compute the diagonal statistics of the residuals, with their degrees of freedom as counts.

    The factors interpolate a component with very few rows. Such a component is assigned the
    residual variance fraction of the other components, or a fraction of 1 if there are none.
    """
    xp, counts = backend.xp, statistics.counts
    effective_row_weight = broadcast_to_models(backend, row_weight, counts.shape[0])[:, None]
    if duplicates is not None:
        effective_row_weight = _compute_distinct_row_weight(
            backend, statistics, effective_row_weight, duplicates, floor
        )
    residual_counts = counts - _count_effective_factors(statistics) * effective_row_weight
    is_estimable = residual_counts > 2 * effective_row_weight
    specific_scatter, marginal_scatter = (
        get_specific_statistics(statistics).scatter,
        statistics.to_additive(backend).scatter,
    )
    fractions = (
        xp.mean(xp.where(marginal_scatter > 0, specific_scatter / marginal_scatter, 1.0), axis=-1)
        * counts
        / residual_counts
    )
    log_fractions = xp.where(is_estimable & (fractions > 0), xp.log(fractions), 0.0)
    # Weight by inverse count, since small components are most similar to the interpolated ones.
    component_weights = xp.where(is_estimable, 1 / counts, 0.0)
    total_weight = xp.sum(component_weights, axis=1, keepdims=True)
    mean_fraction = xp.exp(
        xp.sum(component_weights * log_fractions, axis=1, keepdims=True)
        / xp.where(total_weight > 0, total_weight, 1.0)
    )
    scatter = xp.where(
        is_estimable[..., None], specific_scatter, mean_fraction[..., None] * marginal_scatter
    )
    # Rounding error can make the scatter of a point mass negative.
    scatter = xp.where(scatter > 0, scatter, 0.0)
    return SufficientStatistics(
        DIAGONAL, xp.where(is_estimable, residual_counts, counts), statistics.means, scatter
    )


def _compute_predictive_shrinkage(
    backend: Backend,
    statistics: SufficientStatistics,
    residuals: SufficientStatistics,
    diagonal_shrinkage: Shrinkage,
    taper: Array,
    row_weight: Array,
    floor: Array,
) -> Shrinkage:
    """Compute the pseudo-observations that make ψ equal to the residual variance of a new row.

    That is the unbiased estimate, times 1 + (q + 1) / n for the estimation error of the regression.
    """
    xp, n = backend.xp, statistics.counts
    model_row_weight = broadcast_to_models(backend, row_weight, n.shape[0])[:, None]
    regression_dof = (1 + _count_effective_factors(statistics)) * model_row_weight
    dof = (
        xp.maximum(residuals.counts, model_row_weight)
        - model_row_weight
        + diagonal_shrinkage.counts
    )
    dof = xp.where(dof > 0, dof, model_row_weight)
    inflation = 1 + regression_dof / xp.maximum(n, regression_dof)
    pseudo_counts = diagonal_shrinkage.counts + regression_dof
    target_variances = (inflation / dof)[..., None] * (
        residuals.scatter + diagonal_shrinkage.scatter
    )
    # The floor applies to the marginal variance: to constant features, not to those that the
    # factors explain.
    communalities = backend.sum_squares(
        LOW_RANK.unpack_covariances(statistics.estimate_covariances(backend))[1]
    )
    target_variances = xp.maximum(
        target_variances,
        broadcast_to_models(backend, floor, n.shape[0])[:, None, :] - communalities,
    )
    scatter = (n + pseudo_counts)[..., None] * target_variances - get_specific_statistics(
        statistics
    ).scatter
    min_counts = xp.where(taper > 0, diagonal_shrinkage.min_counts, 0.0)
    return FactorShrinkage(
        pseudo_counts * taper,
        scatter * taper[..., None],
        diagonal_shrinkage.leverage,
        min_counts,
        taper,
    )


def estimate_factor_shrinkage(
    data: Dataset,
    family: CovarianceFamily,
    statistics: SufficientStatistics,
    taper: NumPyArray,
    searching: bool = False,
) -> Shrinkage:
    """Estimate the shrinkage of ψ, as `estimate_shrinkage` does for other covariance types."""
    backend, profile, row_weight = data.backend, get_column_profile(data), data.row_weight
    residuals = backend.jit_compile(_compute_residual_statistics)(
        backend, statistics, row_weight, find_duplicate_rows(data), profile.ridge
    )
    # A feature's residual variance can be far below the ridge for its marginal variance.
    ridge = backend.xp.minimum(
        profile.ridge, compute_min_specific_fraction(backend) * profile.scale
    )
    residual_data = replace(data, profile=profile._replace(ridge=ridge), is_reduced=True)
    diagonal_shrinkage = estimate_shrinkage(
        residual_data,
        CovarianceFamily.from_name("diag"),
        residuals,
        np.ones(taper.shape),
        searching,
    )
    args = diagonal_shrinkage, backend.from_host(taper), row_weight, profile.ridge
    return backend.jit_compile(_compute_predictive_shrinkage)(backend, statistics, residuals, *args)


def compute_factor_optimism(
    backend: Backend,
    family: CovarianceFamily,
    model: MixtureParameters,
    statistics: SufficientStatistics,
    shrinkage: Shrinkage | None,
    row_weight: Array,
) -> Array:
    """Compute each component's in-sample minus leave-one-out log-likelihood (B, k).

    Leaving out a row scales its residual by 1 / (1 − leverage), and the mean leverage is (q + 1) /
    n. For any n, the result is capped at the residual of a model without factors.
    """
    xp, (n_models, _, d) = backend.xp, model.means.shape
    model_row_weight = broadcast_to_models(backend, row_weight, n_models)[:, None]
    n, precisions = statistics.counts / model_row_weight, model.compute_precision_diagonals(backend)
    covariances = statistics.estimate_covariances(backend)
    residual_distances, marginal_distances = (
        xp.sum(precisions * variances, axis=-1)
        for variances in (
            LOW_RANK.unpack_covariances(covariances)[0],
            LOW_RANK.diagonal(backend, covariances),
        )
    )
    leverage_complement = 1 - (1 + _count_effective_factors(statistics)) / n
    marginal_distances = (
        xp.where(marginal_distances > d, marginal_distances, float(d))
        * (1 + 1 / xp.where(n > 1, n, 1.0)) ** 2
    )
    loo_distances = xp.where(
        leverage_complement > 0,
        xp.minimum(
            residual_distances / (leverage_complement * leverage_complement), marginal_distances
        ),
        marginal_distances,
    )
    # A single row that is left out has no component, and counts as a distant outlier.
    loo_distances = xp.maximum(loo_distances, (2 - n) * (_SINGLE_ROW_DISTANCE * d))
    pseudo_counts = 0.0 if shrinkage is None else shrinkage.counts / model_row_weight
    return n * (loo_distances - residual_distances) / 2 + d * n / (n + pseudo_counts)
