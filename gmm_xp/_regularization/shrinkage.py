"""Covariances for components with few rows, by empirical Bayes.

A component with n rows and scatter S gets m pseudo-observations of covariance T:

    Σ = (S + m·T) / (n + m)

The target T is the components' pooled covariance, rescaled to this component. The pooled
covariance is shrunk in the same way toward its own diagonal. Both strengths maximize the
inverse-Wishart marginal likelihood, which needs only the eigenvalues of T⁻¹S.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.dataset import Dataset
from .._model.families import CovarianceFamily
from .._model.parameters import SufficientStatistics
from .._model.pytree import broadcast_to_models
from .._preprocessing.column_profile import get_column_profile
from .._preprocessing.column_reduction import ColumnReduction, reduce_columns_for_structure
from .._preprocessing.effective_sample_size import compute_min_row_weight
from .terms import Shrinkage

ShrinkageMode: TypeAlias = Literal["none", "tapered", "full", "search"]
"""Shrink no covariance; those with few rows; all; or all, with a strength for ranking fits."""

_ROWS_PER_PARAMETER = 2.8
"""Shrinkage tapers to 0 at this many rows for each parameter of a mean and covariance..."""

_MAX_ROWS_PER_FEATURE = 20
"""...or at this many rows for each feature, whichever is fewer."""

_SIZE_PRIOR_STRENGTH = 10
"""Prior strength, in values, that shrinks a component's log size toward that of the others."""

_MIN_ROWS_FOR_UNSHRUNK_VARIANCES = 20
"""From this many rows, only the correlations of a dense covariance are shrunk, not its
variances."""

_SEARCH_ROWS_PER_FEATURE = 3
"""In a search, the strength falls as 1/n above this many rows per feature. k-means clusters have
similar covariances, and a strong prior would keep EM from differentiating them."""


def count_sufficient_rows(dimension: float) -> float:
    """Return the row count from which a covariance of this `dimension` is not shrunk by default."""
    return (dimension + 1) * min(_ROWS_PER_PARAMETER * (dimension + 2) / 2, _MAX_ROWS_PER_FEATURE)


def compute_taper(family: CovarianceFamily, d: int, row_counts: NumPyArray) -> NumPyArray:
    """Compute the applied fraction of the shrinkage for components with these `row_counts` (B, k).

    It falls continuously from 1 without rows to 0 where they suffice. A tied result is (B, 1).
    """
    deficit = np.zeros((len(row_counts), 1))
    if family.structure.is_dense and family.code[2] == "E":  # all rows estimate the common axes
        deficit = 1 - (
            row_counts.sum(axis=1, keepdims=True) - row_counts.shape[1] + 1
        ) / count_sufficient_rows(d)
    if not family.structure.is_tied:
        sufficient_rows = count_sufficient_rows(family.count_jointly_estimated_features(d))
        component_deficit = 1 - row_counts / max(
            sufficient_rows, family.count_min_sufficient_rows(d)
        )
        deficit = np.maximum(deficit, family.has_variable_covariance * component_deficit)
    return np.sqrt(deficit.clip(0, 1))


def has_too_few_rows(family: CovarianceFamily, d: int, row_counts: NumPyArray) -> NumPyArray:
    """Test which covariances have less than half of the sufficient row count."""
    return compute_taper(family, d, row_counts) ** 2 > 0.5


class _PooledStatistics(NamedTuple):
    """The components' statistics and their pooled covariance, in units of one observation."""

    scatter: Array
    row_counts: Array
    """(B, k), as is `dof`."""
    dof: Array
    covariance: Array
    """(B, 1, ...): pooled after each component has been scaled to a typical size."""
    scales: Array
    """(B, k, d): each target's standard deviations, relative to the pooled ones."""


def _pool_covariances(
    backend: Backend, statistics: SufficientStatistics, row_weight: Array, floor: Array
) -> _PooledStatistics:
    xp, structure = backend.xp, statistics.structure
    model_count, k = statistics.counts.shape
    row_weight = broadcast_to_models(backend, row_weight, model_count)[:, None]
    row_counts = statistics.compute_scatter_counts(backend) / row_weight
    scatter = statistics.scatter / structure.expand_scalars(row_weight)
    dof = row_counts - (k if structure.is_tied else 1)
    # With a few large weights, every scatter can have less than one observation. Use dof = 0.5.
    has_no_dof = xp.all(dof <= 0.5, axis=1, keepdims=True)
    dof = xp.where(dof > 0.5, dof, 0.5 * backend.cast(has_no_dof, backend.accumulation_dtype))
    sums_of_squares = structure.diagonal(backend, scatter)
    floor = broadcast_to_models(backend, floor, model_count)[:, None, :]

    # Sizes are compared on the log scale, where no outlier can dominate. A feature that is
    # constant in a component says nothing about its size or shape.
    weights = xp.where(sums_of_squares > floor * dof[..., None], dof[..., None], 0.0)
    is_varying = weights > 0
    log_variances = xp.where(is_varying, xp.log(sums_of_squares / weights) + 1 / weights, 0.0)
    mean_log_variances = xp.sum(weights * log_variances, axis=1, keepdims=True)
    mean_log_variances = mean_log_variances / xp.sum(weights, axis=1, keepdims=True)
    ratios = xp.sum(
        xp.where(is_varying, sums_of_squares * xp.exp(-mean_log_variances), 0.0), axis=2
    )
    value_counts = xp.sum(weights, axis=2)
    dof = xp.where((value_counts > 0) | xp.all(value_counts == 0, axis=1, keepdims=True), dof, 0.0)
    pooling_weights = xp.where(value_counts > 0, value_counts / ratios, 0.0)
    pooling_weights = pooling_weights / (xp.sum(dof, axis=1, keepdims=True) + 1e-30)
    covariance = xp.sum(structure.expand_scalars(pooling_weights) * scatter, axis=1, keepdims=True)

    pooled_variances = structure.diagonal(backend, covariance)
    log_ratios = xp.where(is_varying, log_variances - xp.log(pooled_variances), 0.0)
    log_sizes = (xp.sum(weights * log_ratios, axis=2) / (value_counts + _SIZE_PRIOR_STRENGTH))[
        ..., None
    ]
    if structure.is_dense:
        unshrunk_fraction = xp.where(
            row_counts < _MIN_ROWS_FOR_UNSHRUNK_VARIANCES,
            row_counts / _MIN_ROWS_FOR_UNSHRUNK_VARIANCES,
            1.0,
        )
        component_log_ratios = xp.log(sums_of_squares / (row_counts[..., None] * pooled_variances))
        log_sizes = log_sizes + xp.where(
            is_varying, unshrunk_fraction[..., None] * (component_log_ratios - log_sizes), 0.0
        )
    return _PooledStatistics(scatter, row_counts, dof, covariance, xp.exp(log_sizes / 2))


def _build_strength_grid(pooled: bool) -> NumPyArray:
    """Build the candidate strengths. The smallest `pooled` ones preserve near-collinearity."""
    return 3.0 ** np.arange(-16, 9) if pooled else 2.0 ** np.arange(-2, 13)


def _select_strength(
    backend: Backend, eigenvalues: Array, dof: Array, dense: bool, pooled: bool
) -> Array:
    """Select m (B, 1), from the `eigenvalues` (B, k, d) of T⁻¹S and the `dof` (B, k) of S."""
    xp, d = backend.xp, eigenvalues.shape[2]
    grid = backend.get_constant(_build_strength_grid, pooled)
    m, dof = grid[:, None, None], dof[None, ...]
    # The inverse Wishart with scale m·T has the mean T. Each variance alone is its 1-D case.
    prior_dof = m + (d + 1 if dense else 2)
    dimension_indices = backend.get_constant(np.arange, 0.0, d if dense else 1)
    normalizers = backend.apply_special_function(
        "gammaln", ((prior_dof + dof)[..., None] - dimension_indices) / 2
    )
    normalizers = normalizers - backend.apply_special_function(
        "gammaln", (prior_dof[..., None] - dimension_indices) / 2
    )
    log_determinants = xp.sum(xp.log1p(xp.abs(eigenvalues) / m[..., None]), axis=3)
    terms = d * (xp.mean(normalizers, axis=3) - dof / 2 * xp.log(m))
    terms = terms - (prior_dof + dof) / 2 * log_determinants
    log_marginal_likelihood = xp.sum(xp.where(dof > 0, terms, 0.0), axis=2)
    # Break near-ties in favor of the largest strength, so that rounding cannot decide.
    return backend.take(
        grid, xp.argmax(log_marginal_likelihood + 1e-6 * xp.log(m[..., 0]), axis=0)
    )[:, None]


class _ShrinkageTargets(NamedTuple):
    pooled: _PooledStatistics
    covariance: Array
    """(B, 1, ...): the pooled covariance after its own shrinkage."""
    strength: Array
    """(B, 1): m, in observations."""
    leverage: Array
    """(B, 1)."""


def _estimate_targets(
    backend: Backend,
    statistics: SufficientStatistics,
    row_weight: Array,
    floor: Array,
    stride: int,
    is_common: bool,
) -> _ShrinkageTargets:
    """Estimate the shrinkage targets and strengths.

    Every `stride`-th model sets the strengths for itself and those that follow it. If `is_common`,
    the target is the shrunk pooled covariance itself, not rescaled to any component.
    """
    xp, structure = backend.xp, statistics.structure
    model_count, k, d = statistics.means.shape
    pooled = _pool_covariances(backend, statistics, row_weight, floor)
    scales = xp.ones_like(pooled.scales) if is_common else pooled.scales
    ridge = structure.from_diagonal(
        backend, broadcast_to_models(backend, floor, model_count // stride)[:, None, :]
    )
    total_dof = xp.sum(pooled.dof, axis=1, keepdims=True)
    covariance, pooled_strength = pooled.covariance, 0 * total_dof
    if structure.is_dense and d > 1:
        strided_covariance = covariance[::stride, ...] + ridge
        inverse_deviations = structure.diagonal(backend, strided_covariance) ** -0.5
        correlations = strided_covariance * structure.outer(inverse_deviations, inverse_deviations)
        dof = total_dof[::stride, :]
        eigenvalues = structure.compute_eigenvalues(backend, correlations) * dof[..., None]
        pooled_strength += broadcast_to_models(
            backend, _select_strength(backend, eigenvalues, dof, True, True), model_count
        )
    leverage = 1 / (total_dof + pooled_strength + 1e-9)
    diagonal = structure.from_diagonal(backend, structure.diagonal(backend, covariance))
    is_single = structure.is_tied or k == 1  # a single covariance is shrunk to its diagonal
    if is_single and not is_common:
        return _ShrinkageTargets(pooled, diagonal, pooled_strength, 0 * leverage)
    covariance = covariance + structure.expand_scalars(pooled_strength * leverage) * (
        diagonal - covariance
    )
    if is_single:
        return _ShrinkageTargets(pooled, covariance, pooled_strength, 0 * leverage)
    inverse_scales = 1 / scales[::stride, ...]
    standardized = pooled.scatter[::stride, ...] * structure.outer(inverse_scales, inverse_scales)
    factors = structure.compute_precision_cholesky(backend, covariance[::stride, ...] + ridge)
    eigenvalues = structure.compute_eigenvalues(
        backend, structure.transform_covariances(standardized, factors)
    )
    strength = _select_strength(
        backend, eigenvalues, pooled.dof[::stride, :], structure.is_dense, False
    )
    return _ShrinkageTargets(
        pooled,
        covariance,
        0 * leverage + broadcast_to_models(backend, strength, model_count),
        leverage,
    )


def _build_shrinkage(
    backend: Backend,
    statistics: SufficientStatistics,
    row_weight: Array,
    floor: Array,
    stride: int,
    taper: Array,
    limits: Array,
) -> Shrinkage:
    """Build the pseudo-observations of each covariance.

    `limits` (g, 2) holds the maximum of strength × rows, and the smallest row weight.
    """
    xp, structure, model_count = backend.xp, statistics.structure, statistics.counts.shape[0]
    pooled, covariance, strength, leverage = _estimate_targets(
        backend, statistics, row_weight, floor, stride, False
    )
    limits = broadcast_to_models(backend, limits, model_count)
    max_strength, min_row_weight = limits[:, :1] / (pooled.row_counts + 1), limits[:, 1:]
    strength = xp.minimum(strength, xp.where(max_strength > 0.25, max_strength, 0.25))
    # These pseudo-counts have `taper` times the intensity m / (n + m).
    counts = taper * strength * pooled.row_counts / (pooled.row_counts + (1 - taper) * strength)
    counts = (
        xp.where(taper < 1, counts, strength)
        * broadcast_to_models(backend, row_weight, model_count)[:, None]
    )
    scatter_scales = pooled.scales * xp.sqrt(counts)[..., None]
    is_supported = (counts > 0) & (statistics.counts > 0.01 * min_row_weight)
    min_counts = backend.cast(is_supported, backend.accumulation_dtype) * min_row_weight
    return Shrinkage(
        counts,
        covariance * structure.outer(scatter_scales, scatter_scales),
        leverage,
        min_counts,
        taper,
    )


def estimate_shrinkage(
    data: Dataset,
    family: CovarianceFamily,
    statistics: SufficientStatistics,
    taper: NumPyArray,
    is_searching: bool = False,
) -> Shrinkage:
    """Estimate the shrinkage of each covariance, of which the fraction `taper` (B, k) applies.

    In a search, the first model of each data set sets the strengths for all of that set's models.
    """
    backend, structure, model_count = data.backend, statistics.structure, statistics.counts.shape[0]
    if not is_searching and (reduced := reduce_columns_for_structure(data, structure)):
        statistics = backend.jit_compile(ColumnReduction.restrict_statistics)(
            reduced.reduction, backend, statistics
        )
        shrinkage = estimate_shrinkage(reduced.data, family, statistics, taper)
        restore_args = backend, structure, shrinkage.scatter, shrinkage.counts
        return shrinkage._replace(
            scatter=backend.jit_compile(ColumnReduction.restore_scatter)(
                reduced.reduction, *restore_args
            )
        )
    threshold = _SEARCH_ROWS_PER_FEATURE * (data.n_features + 1 if structure.is_dense else 2)
    max_product = np.full(data.n_datasets, threshold**2 if is_searching else np.inf)
    limits = backend.from_host(np.column_stack([max_product, compute_min_row_weight(data)]))
    stride = model_count // data.n_datasets if is_searching else 1
    args = data.row_weight, get_column_profile(data).ridge, stride, backend.from_host(taper), limits
    return backend.jit_compile(_build_shrinkage)(backend, statistics, *args)


def estimate_common_target(data: Dataset, statistics: SufficientStatistics) -> tuple[Array, Array]:
    """Estimate one positive definite target (g, 1, ...) for all components, and its strength."""
    backend, structure, floor = data.backend, statistics.structure, get_column_profile(data).ridge
    targets = backend.jit_compile(_estimate_targets)(
        backend, statistics, data.row_weight, floor, 1, True
    )
    covariance = structure.add_diagonal(backend, targets.covariance, floor[:, None, :])
    if structure.is_tied or statistics.counts.shape[1] == 1:
        return covariance, targets.strength / statistics.counts.shape[1]
    # The evidence for similar covariances is limited by the dof outside the largest component.
    dof = targets.pooled.dof
    other_dof = backend.xp.sum(dof, axis=1, keepdims=True) - backend.xp.max(
        dof, axis=1, keepdims=True
    )
    return covariance, backend.xp.minimum(targets.strength, other_dof + 0.25)
