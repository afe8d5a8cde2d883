"""The score that ranks starts, moves, finished fits and the candidates of a model search.

It estimates the total log-likelihood that a fit would give its rows if each were left out:

    score = log-likelihood − effective parameters

The likelihood is that of the dequantized fit, in which no component is narrower than the tied
values that it lies on. A model search weighs the same two terms as its criterion does.
"""

from collections.abc import Callable

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._em.plan import FitPlan
from .._em.safeguards import (
    compute_plan_taper,
    estimate_plan_shrinkage,
    evaluate_bound,
    run_safeguarded_m_step,
)
from .._em.state import EMResult, EMState, select_results
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters
from .._model.pytree import broadcast_to_models
from .._regularization.terms import VarianceFloor

MIN_SCORE_GAIN = 0.5
"""A fit replaces the current one only if its score is higher by this much."""

_TIE_BREAKER = 1e-5
"""Scores often differ only by backend-dependent rounding. The earlier fit is then selected."""


def count_effective_parameters(plan: FitPlan, state: EMState) -> NumPyArray:
    """Count the effective parameters (B,): the optimism if shrunk, otherwise the nominal count."""
    backend, data, shrinkage = plan.backend, plan.data, state.regularization.shrinkage
    model_count = state.statistics.counts.shape[0]
    if shrinkage is None:
        return np.full(model_count, float(plan.n_parameters))
    nominal_count = plan.family.count_parameters(plan.k, data.n_features)
    args = plan.regularizer.compute_optimism, plan.family, state, data.row_weight, nominal_count
    return (
        backend.to_host(
            backend.jit_compile(_blend_optimism)(
                backend, *args, plan.initializer.allows_empty_components
            )
        )
        + plan.parameter_offset
    )


def _blend_optimism(
    backend: Backend,
    compute_optimism: Callable[..., Array],
    family: CovarianceFamily,
    state: EMState,
    row_weight: Array,
    nominal_count: int,
    allows_empty: bool,
) -> Array:
    xp, (parameters, statistics, (_, shrinkage)) = backend.xp, state
    assert shrinkage is not None
    optimism = compute_optimism(backend, family, parameters, statistics, shrinkage, row_weight)
    nominal_per_covariance = nominal_count / optimism.shape[1]
    counts = shrinkage.taper * optimism + (1 - shrinkage.taper) * nominal_per_covariance
    # Leaving one row out does not reveal that EM chose each component's rows, so a weight, a mean
    # and variances always count in full.
    min_count = float(min(nominal_per_covariance, 2 * parameters.means.shape[2] + 1))
    counts = xp.where(counts < min_count, min_count, counts)
    if allows_empty:
        row_counts = (
            statistics.counts / broadcast_to_models(backend, row_weight, counts.shape[0])[:, None]
        )
        counts = counts * xp.where(row_counts < 0.5, 2 * row_counts, 1.0)
    return xp.mean(counts, axis=1) * optimism.shape[1]


def compute_scores(plan: FitPlan, run: EMResult) -> NumPyArray:
    """Compute the scores (g, fits per set) of fits whose bounds are already dequantized."""
    shape, n = (plan.data.n_datasets, -1), plan.data.n_effective[:, None]
    penalties = count_effective_parameters(plan, run.state).reshape(shape)
    return np.fmax(n * run.bound.reshape(shape) - penalties, -np.inf)  # replaces NaN by −∞


def find_best_fits(scores: NumPyArray, margin: NumPyArray | float = 0.0) -> NumPyArray:
    """Find the index (g,) of each set's best fit. The first stays unless beaten by `margin`."""
    scores = scores - _TIE_BREAKER * np.arange(scores.shape[1])
    scores[:, 0] += margin
    return scores.argmax(axis=1)


def select_fits(backend: Backend, run: EMResult, indices: NumPyArray) -> EMResult:
    """Select the fit at `indices` (g,) among those of each data set."""
    return run.take(backend, indices + run.bound.size // indices.size * np.arange(indices.size))


def find_degenerate_fits(
    floor: VarianceFloor | None, backend: Backend, parameters: MixtureParameters
) -> NumPyArray:
    """Test whether each model (B,) has a component that is narrower than `floor`."""
    if floor is None:
        return np.zeros(parameters.means.shape[0], bool)
    return backend.to_host(
        backend.jit_compile(_has_variance_below_floor)(backend, floor, parameters)
    )


def _has_variance_below_floor(
    backend: Backend, floor: VarianceFloor, parameters: MixtureParameters
) -> Array:
    floors = floor.compute_floors(backend, parameters.means, parameters.compute_variances(backend))
    return backend.xp.any(floors * parameters.compute_precision_diagonals(backend) > 1, axis=(1, 2))


def dequantize_fits(plan: FitPlan, run: EMResult) -> EMResult:
    """Re-estimate and re-evaluate the fits that are below the floor or have too few rows."""
    backend, (parameters, statistics, regularization) = plan.backend, run.state
    floor = plan.build_floor(dequantize=True)
    plan, is_degenerate = (
        plan.replace_m_step(floor=floor),
        find_degenerate_fits(floor, backend, parameters),
    )
    if plan.regularizer.shrinkage_mode == "none":
        plan = plan.replace_regularizer(shrinkage_mode="tapered")
        taper = compute_plan_taper(plan, statistics.counts)
        is_degenerate = is_degenerate | taper.any(axis=1)
        regularization = regularization._replace(
            shrinkage=estimate_plan_shrinkage(plan, statistics, taper)
        )
    if not is_degenerate.any():
        return run
    dequantized = run_safeguarded_m_step(plan, statistics, regularization, parameters)
    return select_results(
        backend, run, dequantized._replace(bound=evaluate_bound(plan, dequantized)), is_degenerate
    )
