"""Steps that always end in valid, accurate models.

A step is repeated only if its diagnostics require it: without extrapolation, with a more stable
kernel, or with a higher ridge, in that order.
"""

import math

import numpy as np

from .._backend import Array, NumPyArray
from .._dataset.dataset import Dataset
from .._dataset.validation import build_overflow_error
from .._kernels.e_step import EStepResult, has_background
from .._kernels.selection import KernelConfig, compute_rounding_tolerance
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import tree_concat
from .._model.structure import DIAGONAL
from .._preprocessing.column_profile import get_column_profile
from .._preprocessing.column_reduction import count_independent_columns, find_independent_columns
from .._regularization.ridge import build_column_ridge, build_ridge, raise_ridge
from .._regularization.shrinkage import compute_taper
from .._regularization.terms import Regularization, Ridge, Shrinkage
from .acceleration import Accelerator
from .plan import FitPlan
from .state import EMResult, EMState
from .step import (
    StepDiagnostics,
    StepResult,
    compute_cancellation,
    estimate_state,
    run_e_step,
    run_m_step,
)

_RANKING_ERROR_RATIO = 20
"""Fits that are only ranked may have this many times the rounding error of a float32 result."""

_MAX_RETRIES = 24
"""Each retry raises a ridge tenfold, so together they span more than the digits of a float64."""


def compute_error_tolerance(plan: FitPlan) -> float:
    backend, data = plan.backend, plan.data
    dtype = backend.xp.float32 if plan.is_searching or plan.candidate_sets else data.dtype
    tolerance = compute_rounding_tolerance(backend, dtype, data.n_features, data.max_n_rows)
    return _RANKING_ERROR_RATIO * tolerance if plan.is_searching else tolerance


def select_kernel(
    plan: FitPlan,
    parameters: MixtureParameters,
    cancellation: NumPyArray,
    updated: MixtureParameters | None = None,
) -> KernelConfig:
    """Select the fastest accurate E-step for `parameters`, whose M-step may give `updated`."""
    backend, data, kernels, structure = plan.backend, plan.data, plan.kernels, parameters.structure
    if structure.is_tied and has_background(plan.row_terms):  # the fast kernel omits a common term
        return kernels.select_stable_kernel(backend, structure)
    model_count, k, d = parameters.means.shape
    if structure.is_spherical and plan.regularizer.reg_covar:  # it applies feature by feature
        structure = DIAGONAL
    dtype, tolerance = plan.pass_dtype, compute_error_tolerance(plan)
    components_per_set, max_cancellation = (
        k * model_count / data.n_datasets,
        max(cancellation.max(), 0.0),
    )
    kernel_config = kernels.select_fastest_kernel(
        backend, structure, components_per_set, d, dtype, max_cancellation, tolerance
    )
    if plan.candidate_sets and updated is None:
        cancellations = max_cancellation, plan.candidate_sets.cancellation
        return kernels.select_tiled_kernel(
            backend, kernel_config, structure, (k, d), dtype, cancellations, tolerance
        )
    if plan.candidate_sets or model_count > 1 or not math.isfinite(max_cancellation):
        return kernel_config
    combined = parameters if updated is None else tree_concat(backend, [parameters, updated])
    combined = combined._replace(structure=structure)
    return kernels.select_grouped_kernel(
        backend, kernel_config, combined, data.n_rows[0], dtype, tolerance
    )


def find_failures(
    diagnostics: StepDiagnostics, running: Array, tolerance: Array | float
) -> tuple[Array, Array]:
    """Find the `running` models that became singular, and those whose sums were inaccurate."""
    # The margin keeps a model at the edge of a kernel's range from repeating every step.
    is_accurate = diagnostics.avoidable_error <= 4 * tolerance
    return running & ~(diagnostics.singularity < 1), running & ~is_accurate


def run_safeguarded_step(
    plan: FitPlan,
    state: EMState,
    cancellation: NumPyArray,
    accelerator: Accelerator | None,
    running: NumPyArray,
) -> StepResult:
    """Run an E-step and an M-step, and repeat them until the `running` models' results are valid
    and accurate."""
    backend, parameters = plan.backend, state.parameters
    kernel_config, origins = select_kernel(plan, parameters, cancellation), None
    expectation = run_e_step(plan, parameters, kernel_config)
    for _ in range(_MAX_RETRIES):
        step = run_m_step(plan, state, expectation, kernel_config, accelerator, origins)
        diagnostics = step.diagnostics
        failed, is_inaccurate = find_failures(diagnostics, running, compute_error_tolerance(plan))
        if not (failed if origins is not None else failed | is_inaccurate).any():
            return step
        if (
            accelerator
            and step.accelerator
            and (failed & backend.to_host(step.accelerator.extrapolated)).any()
        ):
            accelerator = accelerator.suspend_extrapolation(backend, backend.from_host(failed))
        elif origins is None:
            required_cancellation = np.maximum(
                np.where(failed, np.inf, np.where(running, diagnostics.cancellation, 0.0)),
                cancellation,
            )
            kernel_config = select_kernel(
                plan, parameters, required_cancellation, step.state.parameters
            )
            if kernel_config.kernel.is_centered and not kernel_config.plan:
                # Sums about the new means have no cancellation.
                means = expectation.statistics.means
                origins = backend.xp.where(backend.xp.isfinite(means), means, parameters.means)
            expectation = run_e_step(plan, parameters, kernel_config, origins)
        else:
            state = state._replace(regularization=_raise_ridge(plan, step.state, failed))
            accelerator = accelerator and accelerator.reset_history(
                backend, backend.from_host(failed)
            )
    raise _build_range_error(plan.data)


def _raise_ridge(plan: FitPlan, state: EMState, failed: NumPyArray) -> Regularization:
    backend, regularization = plan.backend, state.regularization
    args = plan.limits, get_column_profile(plan.data).ridge, backend.from_host(failed)
    amounts = backend.jit_compile(raise_ridge)(
        backend, state.parameters, regularization.ridge, *args
    )
    ridge = build_ridge(backend, amounts, plan.limits, plan.regularizer.reg_covar)
    return regularization._replace(ridge=ridge)


def build_initial_ridge(plan: FitPlan, model_count: int) -> Ridge | None:
    """Build the ridge from `reg_covar`, and for the columns that are known to be singular."""
    backend, data, regularizer = plan.backend, plan.data, plan.regularizer
    reg_covar, correlated = regularizer.reg_covar, regularizer.ridge_collinear_columns
    needs_ridge = np.array(plan.is_searching)
    if reg_covar is None and not plan.is_searching and (correlated or data.has_constant.any()):
        needs_ridge = ~find_independent_columns(data, correlated)
    if not (reg_covar or needs_ridge.any()):
        return None
    ridge = get_column_profile(data).ridge if needs_ridge.any() else None
    if needs_ridge.any() and not needs_ridge.all():
        ridge = backend.xp.where(backend.from_host(needs_ridge), ridge, 0.0)
    args = ridge, model_count, plan.limits, reg_covar
    return backend.jit_compile(build_column_ridge)(backend, *args)


def run_safeguarded_m_step(
    plan: FitPlan,
    statistics: SufficientStatistics,
    regularization: Regularization,
    previous: MixtureParameters | None,
) -> EMResult:
    """Run an M-step on `statistics`, raising the ridge until the covariances are valid."""
    for _ in range(_MAX_RETRIES):
        state, (singularity, cancellation) = estimate_state(
            plan, statistics, regularization, previous
        )
        if not (failed := ~(singularity < 1)).any():
            return EMResult.from_state(state, cancellation)
        regularization = _raise_ridge(plan, state, failed)
    raise _build_range_error(plan.data)


def compute_plan_taper(plan: FitPlan, counts: Array) -> NumPyArray:
    """Compute the applied fraction of the shrinkage, for components with these `counts` (B, k)."""
    backend, data, family, mode = (
        plan.backend,
        plan.data,
        plan.family,
        plan.regularizer.shrinkage_mode,
    )
    model_count, k = counts.shape
    if mode != "tapered":
        taper = np.full((model_count, 1 if family.structure.is_tied else k), float(mode != "none"))
    else:
        rows_per_weight = (data.n_effective / data.n_rows).repeat(model_count // data.n_datasets)
        row_counts = backend.to_host(counts) * rows_per_weight[:, None]
        if (taper := compute_taper(family, data.n_features, row_counts)).any():
            taper = compute_taper(
                family, count_independent_columns(data, family.structure), row_counts
            )
    if not plan.m_step.constraints:
        return taper
    return backend.to_host(
        plan.m_step.constraints.mask_covariances(backend, backend.from_host(taper))
    )


def estimate_plan_shrinkage(
    plan: FitPlan, statistics: SufficientStatistics, taper: NumPyArray
) -> Shrinkage | None:
    if not taper.any():
        return None
    estimate = plan.regularizer.estimate_shrinkage
    return estimate(plan.data, plan.family, statistics, taper, plan.is_searching)


def start_from_statistics(
    plan: FitPlan, statistics: SufficientStatistics, taper: NumPyArray | None = None
) -> EMResult:
    """Begin runs with an M-step on `statistics`, with newly estimated regularization."""
    taper = compute_plan_taper(plan, statistics.counts) if taper is None else taper
    ridge = build_initial_ridge(plan, statistics.counts.shape[0])
    regularization = Regularization(ridge, estimate_plan_shrinkage(plan, statistics, taper))
    return run_safeguarded_m_step(plan, statistics, regularization, None)


def start_from_parameters(plan: FitPlan, parameters: MixtureParameters) -> EMResult:
    """Begin runs with exactly these valid `parameters`, and without shrinkage."""
    backend, data, model_count = plan.backend, plan.data, parameters.means.shape[0]
    total = backend.from_host(data.n_rows.repeat(model_count // data.n_datasets))
    if has_background(plan.row_terms):
        total = total * backend.xp.sum(backend.xp.exp(parameters.log_weights), axis=1)
    regularization = Regularization(build_initial_ridge(plan, model_count))
    state = EMState(
        parameters, parameters.compute_expected_statistics(backend, total), regularization
    )
    return EMResult.from_state(state, compute_cancellation(plan, state))


def compute_expectation(plan: FitPlan, run: EMResult) -> EStepResult:
    """Run an E-step alone."""
    parameters = run.state.parameters
    return run_e_step(plan, parameters, select_kernel(plan, parameters, run.cancellation))


def evaluate_bound(plan: FitPlan, run: EMResult) -> NumPyArray:
    """Compute the bound per unit of weight (B,) of the current parameters of `run`."""
    backend, data, (parameters, _, regularization) = plan.backend, plan.data, run.state
    totals = backend.jit_compile(type(plan.m_step).compute_bound)(
        plan.m_step, backend, compute_expectation(plan, run), regularization, parameters
    )
    return backend.to_host(totals) / data.n_rows.repeat(run.bound.size // data.n_datasets)


def _build_range_error(data: Dataset) -> ValueError:
    backend = data.backend
    deviations = np.sqrt(backend.to_host(data.variances))
    log_magnitudes = abs(np.log(np.where(deviations > 0, deviations, 1.0)))
    is_extreme = log_magnitudes == log_magnitudes.max()
    return build_overflow_error(
        data.source.format_column_name,
        is_extreme,
        deviations,
        backend.accumulation_dtype == backend.xp.float32,
    )
