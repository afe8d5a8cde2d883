"""Detect degenerate components, whose likelihood depends on the regularization, not the data."""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block
from .._dataset.dataset import ColumnProfile
from .._dataset.sampling import sample_rows
from .._em.m_step import MaximumLikelihoodMStep
from .._em.plan import FitPlan
from .._em.state import EMResult, EMState
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import tree_map
from .._preprocessing.column_profile import summarize_columns
from .._preprocessing.effective_sample_size import compute_min_row_weight
from .._preprocessing.order_statistics import compute_positive_differences, extract_observed_values
from .._regularization.terms import Regularization, Ridge, Shrinkage

_POINT_MASS_DIVISOR = 15
"""In a rounded column, a variance below step² / 15 means that at least 93% of the rows are
equal."""
_SMOOTHING_RIDGE_RATIO = 100
"""A `reg_covar` above this many times the default ridge smooths a point mass, so it is not
flagged."""
_EMPTY_ROW_FRACTION = 0.25
"""A component is empty if its count is below this fraction of the smallest row weight."""

_NEGLIGIBLE_FRACTION = 1e-3
"""Rows whose empirical variance is below this fraction of the fitted one have a single value."""


class FitDiagnosis(NamedTuple):
    """The degeneracy flags of g fits, on the host."""

    point_mass: NumPyArray
    """(g, k, d): the component's rows have a single value in a column that varies."""
    rank_deficient: NumPyArray
    """(g, k): in a direction in which the data varies, the variance is all ridge or floor."""
    empty: NumPyArray
    """(g, k)."""
    reg_covar_raised: NumPyArray
    """(g,): a numeric `reg_covar` had to be raised."""

    @property
    def degenerate(self) -> NumPyArray:
        return (self.point_mass.any(axis=2) | self.rank_deficient | self.empty).sum(axis=1) > 0


def _find_tested_columns(backend: Backend, variances: Array) -> Array:
    """Mask (g, 1, d) the columns that vary, or all columns if none does."""
    is_varying = variances > 0
    return (is_varying | ~backend.xp.any(is_varying, axis=1, keepdims=True))[:, None, :]


def _screen_components(
    backend: Backend, state: EMState, variances: Array, rounding_steps: Array, floor: Array | None
) -> Array:
    """Compute each component's count, and a score that is below 1 if it cannot be degenerate."""
    xp = backend.xp
    parameters, statistics, (ridge, _) = state
    empirical_variances = statistics.structure.diagonal(
        backend, statistics.estimate_covariances(backend)
    )
    thresholds = (
        xp.minimum(rounding_steps * rounding_steps / _POINT_MASS_DIVISOR, variances / 5)
        + 1e-20 * variances
    )
    degeneracy_scores = backend.cast(
        empirical_variances
        <= thresholds[:, None, :] + _NEGLIGIBLE_FRACTION * parameters.compute_variances(backend),
        backend.accumulation_dtype,
    )
    if ridge is not None:
        degeneracy_scores = degeneracy_scores + 10 * parameters.compute_precision_diagonals(
            backend
        ) * ridge.compute_amounts(backend, parameters.compute_variances(backend))
    if floor is not None:
        precisions = parameters.compute_precision_diagonals(backend)
        degeneracy_scores = degeneracy_scores + 10 * precisions * floor[:, None, :]
    degeneracy_scores = xp.where(_find_tested_columns(backend, variances), degeneracy_scores, 0.0)
    return xp.stack([statistics.counts, xp.max(degeneracy_scores, axis=2) + 0 * statistics.counts])


def _count_ridge_directions(
    backend: Backend, family: CovarianceFamily, state: EMState, ridge: Ridge, small_ridge: Array
) -> Array:
    """Estimate how many more directions are all ridge in each covariance than in the data's.

    Such a direction doubles its variance when the part `small_ridge` (g, d) of the ridge doubles.
    """
    parameters, statistics, (_, shrinkage) = state
    doubled_ridge = Ridge(ridge.absolute + small_ridge, 2 * ridge.relative)

    def count_directions(
        family: CovarianceFamily,
        statistics: SufficientStatistics,
        shrinkage: Shrinkage | None,
        previous: MixtureParameters | None,
    ) -> Array:
        before, after = (
            MaximumLikelihoodMStep(family).estimate_parameters(
                backend, statistics, Regularization(trial_ridge, shrinkage), previous
            )
            for trial_ridge in (ridge, doubled_ridge)
        )
        log_ratios = before.compute_log_cholesky_diagonals(
            backend
        ) - after.compute_log_cholesky_diagonals(backend)
        return backend.xp.sum(log_ratios, axis=-1) * (2 / math.log(2))

    unconstrained = CovarianceFamily.from_name(parameters.structure.name)
    return count_directions(family, statistics, shrinkage, parameters) - count_directions(
        unconstrained, statistics.pool_components(backend), None, None
    )


def _detect_degeneracies(
    backend: Backend,
    family: CovarianceFamily,
    state: EMState,
    variances: Array,
    profile: ColumnProfile,
    floor: Array | None,
) -> tuple[Array, Array]:
    """Flag point masses and rank deficiencies. `floor` (g, d) acts on the latter as a ridge."""
    xp = backend.xp
    parameters, statistics, (ridge, shrinkage) = state
    empirical_variances = statistics.structure.diagonal(
        backend, statistics.estimate_covariances(backend)
    )
    # A few rows off the mode are ordinary in a column of two or three values.
    has_many_steps = (
        profile.quantiles[..., -1] - profile.quantiles[..., 0] > 2.5 * profile.quantization_step
    )
    rounding_steps = xp.where(has_many_steps, profile.quantization_step, 0.0)
    thresholds = (
        xp.minimum(rounding_steps**2 / _POINT_MASS_DIVISOR, variances / 5) + 1e-20 * profile.scale
    )
    rank_deficient = empirical_variances[..., 0] < -xp.inf
    if ridge is not None:
        small_ridge = xp.where(
            ridge.absolute < _SMOOTHING_RIDGE_RATIO * profile.ridge, ridge.absolute, 0.0
        )
        small_ridge = xp.where(ridge.relative > 0, ridge.absolute, small_ridge)
        thresholds = xp.where(
            ridge.absolute > small_ridge, -1.0, xp.maximum(thresholds, small_ridge / 10)
        )
        rank_deficient = _count_ridge_directions(backend, family, state, ridge, small_ridge) > 0.5
    if floor is not None:
        floor_ridge = Ridge(floor, 0 * floor)
        if ridge is not None:
            floor_ridge = Ridge(floor + ridge.absolute, ridge.relative)
        rank_deficient = rank_deficient | (
            _count_ridge_directions(backend, family, state, floor_ridge, floor) > 0.5
        )
    is_varying = _find_tested_columns(backend, variances)
    thresholds = thresholds[:, None, :]
    is_point_mass = (
        is_varying
        & (thresholds >= 0)
        & (
            empirical_variances
            <= thresholds + _NEGLIGIBLE_FRACTION * parameters.compute_variances(backend)
        )
    )
    in_all_columns = xp.all(is_point_mass | ~is_varying, axis=2, keepdims=True)
    if parameters.structure.is_spherical:  # its one variance says nothing about any single column
        is_point_mass = is_point_mass & in_all_columns
    if shrinkage is not None:  # a few rows can be equal by chance, and shrinkage adds variance
        is_point_mass = is_point_mass & (in_all_columns | (shrinkage.counts == 0)[..., None])
    return xp.broadcast_to(is_point_mass, parameters.means.shape), xp.broadcast_to(
        rank_deficient, statistics.counts.shape
    )


def _bound_rounding_steps(backend: Backend, block: Block) -> Array:
    """Bound each column's rounding step (g, d) from above, by the differences within 64 rows."""
    block = tree_map(lambda array: array[:, : min(64, array.shape[1]), ...], block)
    sorted_values = backend.xp.sort(extract_observed_values(backend, block), stable=False)
    return backend.xp.min(
        compute_positive_differences(backend, sorted_values, 0 * sorted_values[..., :1]), axis=2
    )


def diagnose_fit(plan: FitPlan, run: EMResult) -> FitDiagnosis:
    """Find the point-mass, rank-deficient and empty components of maximum-likelihood fits."""
    backend, data, constraints, reg_covar = (
        plan.backend,
        plan.data,
        plan.m_step.constraints,
        plan.regularizer.reg_covar,
    )
    state = run.state._replace(
        statistics=constraints.adjust_statistics(backend, run.state.statistics)
    )
    rounding_steps = (
        data.profile.quantization_step
        if data.profile
        else backend.jit_compile(_bound_rounding_steps)(backend, sample_rows(data))
    )
    is_dense = plan.family.structure.is_dense
    floor = plan.m_step.floor.minimum if plan.m_step.floor and is_dense else None
    counts, degeneracy_scores = backend.to_host(
        backend.jit_compile(_screen_components)(
            backend, state, data.variances, rounding_steps, floor
        )
    )
    empty = counts < _EMPTY_ROW_FRACTION * compute_min_row_weight(data)
    point_mass, rank_deficient = (
        np.zeros(state.parameters.means.shape, bool),
        np.zeros(counts.shape, bool),
    )
    # In a histogram, the variance floor spreads a component over its bin.
    if degeneracy_scores.max() >= 1 and not (data.is_histogram and reg_covar is None):
        flags = backend.jit_compile(_detect_degeneracies)(
            backend, plan.family, state, data.variances, summarize_columns(data), floor
        )
        point_mass, rank_deficient = (
            backend.to_host(
                constraints.mask_covariances(backend, backend.cast(a, backend.accumulation_dtype))
            )
            > 0
            for a in flags
        )
    reg_covar_raised = np.zeros(data.n_datasets, bool)
    if reg_covar is not None and state.regularization.ridge is not None:
        reg_covar_raised = backend.to_host(
            backend.xp.any(state.regularization.ridge.relative > 0, axis=1)
        )
    point_mass = point_mass & ~empty[..., None]
    return FitDiagnosis(
        point_mass, rank_deficient & ~empty & ~point_mass.any(axis=2), empty, reg_covar_raised
    )
