"""The final run: EM on all rows, from a start to the returned model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._backend import NumPyArray
from .._dataset.sampling import MIN_SAMPLE_ROWS, rescale_statistics, subsample
from .._em.acceleration import Accelerator
from .._em.convergence import compute_auto_tolerance
from .._em.plan import FitPlan
from .._em.quasi_newton import QuasiNewton
from .._em.safeguards import (
    compute_expectation,
    compute_plan_taper,
    estimate_plan_shrinkage,
    evaluate_bound,
    start_from_statistics,
)
from .._em.solver import Solver, SolverOptions, run_em
from .._em.state import EMResult, select_results
from .._em.truncation import can_truncate, enable_truncation
from .._model.parameters import SufficientStatistics
from .._model.pytree import tree_where
from .._preprocessing.column_reduction import count_independent_columns
from .._preprocessing.effective_sample_size import ASSUMED_SAMPLE_SIZE
from .settings import FitSettings

_MAX_SHRINKAGE_ESTIMATES = 3
"""Shrinkage is held fixed while EM runs, and estimated again if the fit has changed."""

_MAX_BOUND_CHANGE = 0.005
"""Per row. The shrinkage is estimated again after a run that changed the bound by more."""

_SAMPLE_DIVISOR, _MAX_SAMPLE_ENTRIES = 8, 2**22
"""Most iterations of a large fit run on a sample of n divided by this, and of at most 32 MB."""

_SAMPLE_TOLERANCE = 0.1


def compute_bound_scale(plan: FitPlan) -> NumPyArray:
    """Compute the factor (g,) from the bound per unit of weight to the reported bound."""
    return plan.data.sample_size if plan.reports_total_bound else np.ones(plan.data.n_datasets)


def build_solver_options(plan: FitPlan, settings: FitSettings) -> SolverOptions:
    data = plan.data
    if settings.tol is not None:
        return SolverOptions(settings.max_iter, settings.tol / compute_bound_scale(plan))
    n = np.maximum(
        data.sample_size, np.where(data.has_unequal_weights, ASSUMED_SAMPLE_SIZE, data.n_rows)
    )
    parameter_count = plan.n_parameters
    if settings.reg_covar is None:  # constant and collinear columns add nothing to estimate
        feature_count = count_independent_columns(data, plan.family.structure)
        parameter_count = (
            plan.family.count_parameters(plan.k, feature_count) + plan.parameter_offset
        )
    # EM moves a column's parameters at the rate at which the column is observed.
    tol = compute_auto_tolerance(parameter_count, n) * data.observed_fraction.min(axis=1)
    return SolverOptions(settings.max_iter, tol, is_accelerated=True)


def _compute_run_taper(plan: FitPlan, run: EMResult) -> NumPyArray:
    count_rows = plan.regularizer.count_rows
    if count_rows is None or plan.regularizer.shrinkage_mode != "tapered":
        return compute_plan_taper(plan, run.state.statistics.counts)
    return compute_plan_taper(plan, count_rows(plan, run))


def _add_shrinkage(plan: FitPlan, run: EMResult, taper: NumPyArray) -> EMResult:
    """Estimate the shrinkage from an E-step, and leave the parameters as they are."""
    shrinkage = estimate_plan_shrinkage(plan, compute_expectation(plan, run).statistics, taper)
    regularization = run.state.regularization._replace(shrinkage=shrinkage)
    return run._replace(state=run.state._replace(regularization=regularization))


def _compute_em_statistics(
    plan: FitPlan, run: EMResult, options: SolverOptions
) -> SufficientStatistics:
    """Replace any extrapolated statistics, which may be valid only with the present shrinkage."""
    backend, statistics = plan.backend, run.state.statistics
    if not (options.is_accelerated and run.converged.any()):
        return statistics
    e_step_statistics = compute_expectation(plan, run).statistics
    return backend.jit_compile(tree_where)(
        backend, backend.from_host(run.converged), e_step_statistics, statistics
    )


def _iterate_with_shrinkage(
    plan: FitPlan, run: EMResult, options: SolverOptions, accelerator: Accelerator | None
) -> EMResult:
    backend, taper = plan.backend, _compute_run_taper(plan, run)
    needs_estimate = run.state.regularization.shrinkage is None or plan.regularizer.count_rows
    if needs_estimate and taper.any():
        run = _add_shrinkage(plan, run, taper)
    for remaining_estimates in reversed(range(_MAX_SHRINKAGE_ESTIMATES)):
        first_step, solver = run.history.shape[1], Solver(plan, run, options, accelerator)
        del run  # frees the initial state of a high-dimensional model
        run, accelerator = solver.solve(), None
        plan = replace(plan, candidate_sets=solver.plan.candidate_sets)
        del solver
        if not remaining_estimates or run.history.shape[1] == first_step:
            break
        new_taper = _compute_run_taper(plan, run)
        has_bound_changed = abs(run.bound - run.history[:, first_step]) > _MAX_BOUND_CHANGE
        is_stale = has_bound_changed & new_taper.any(axis=1)
        is_stale |= ((new_taper == 0) != (taper == 0)).any(axis=1)
        if not is_stale.any():
            break
        taper = np.where(is_stale[:, None], new_taper, taper)
        restarted = start_from_statistics(plan, _compute_em_statistics(plan, run, options), taper)
        # With no iterations left, only the last M-step is repeated.
        is_finished = (
            run.converged & (run.n_iter >= options.max_iter) & (not options.is_accelerated)
        )
        run = select_results(
            backend,
            run,
            restarted._replace(history=run.history, bound=run.bound, converged=is_finished),
            is_stale,
        )
    return run


def evaluate_last_step(plan: FitPlan, run: EMResult, tol: NumPyArray) -> EMResult:
    """Replace the last bound of each unconverged fit by that of its returned parameters."""
    if run.converged.all():
        return run
    bound, history = evaluate_bound(plan, run), run.history.copy()
    has_converged = abs(bound - run.bound) < tol.repeat(run.bound.size // tol.size)
    bound = np.where(run.converged, run.bound, bound)
    last_steps = history.shape[1] - 1 - (~np.isnan(history))[:, ::-1].argmax(axis=1)
    history[np.arange(bound.size), last_steps] = bound
    return run._replace(history=history, bound=bound, converged=run.converged | has_converged)


def run_to_convergence(
    plan: FitPlan,
    create_start: Callable[[], EMResult],
    options: SolverOptions,
    accelerator: Accelerator | None = None,
) -> EMResult:
    """Run EM until it stops. An accelerated run truncates its E-steps if it can, except the last.

    The start is created here so that no caller keeps a high-dimensional model's copy in memory.
    """
    if not options.max_iter:
        return create_start()
    if not options.is_accelerated:
        return _iterate_with_shrinkage(plan, create_start(), options, None)
    if options.max_iter > 1 and can_truncate(plan):
        run, truncated_options = create_start(), options._replace(max_iter=options.max_iter - 1)
        run = _iterate_with_shrinkage(enable_truncation(plan, run), run, truncated_options, None)
        # The first dense step also gains what truncation left out.
        run = run._replace(converged=np.zeros_like(run.converged))
        run = run_em(plan, run, options._replace(tol=4 * options.tol))
    else:
        run = _iterate_with_shrinkage(plan, create_start(), options, accelerator)
    return evaluate_last_step(plan, run, options.tol)


def refine_on_sample(
    plan: FitPlan, settings: FitSettings, start: SufficientStatistics
) -> tuple[SufficientStatistics, Accelerator | None]:
    """Run EM on a sample of a large data set, to bring `start` close to convergence.

    Also return the accelerator for the final run, if it has estimated the curvature on the sample.
    """
    backend, data = plan.backend, plan.data
    sample_size = min(
        int(data.n_rows[0]) // _SAMPLE_DIVISOR, _MAX_SAMPLE_ENTRIES // data.n_features
    )
    if settings.tol is not None or sample_size < 2 * MIN_SAMPLE_ROWS or can_truncate(plan):
        return start, None
    sample = subsample(data, sample_size, settings.seed)
    sample_plan = replace(plan.bind_dataset(sample), progress_callback=None)
    run = start_from_statistics(sample_plan, rescale_statistics(start, data, sample))
    tol = np.maximum(
        compute_auto_tolerance(plan.n_parameters, sample.n_rows), _SAMPLE_TOLERANCE / sample_size
    )
    solver = Solver(sample_plan, run, SolverOptions(settings.max_iter, tol, is_accelerated=True))
    start = rescale_statistics(solver.solve().state.statistics, sample, data)
    accelerator = solver.accelerator
    return start, accelerator.transfer_curvature(backend, start) if isinstance(
        accelerator, QuasiNewton
    ) else None
