"""`fit`: from data and settings to one finished model per data set."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend import Array, NumPyArray
from .._dataset.dataset import Dataset
from .._dataset.sampling import MIN_SAMPLE_ROWS, rescale_statistics, subsample
from .._em.acceleration import Accelerator
from .._em.plan import FitPlan
from .._em.safeguards import compute_expectation, start_from_parameters, start_from_statistics
from .._em.state import EMResult, concat_results, select_results
from .._em.truncation import can_truncate
from .._initialization.score import (
    MIN_SCORE_GAIN,
    compute_scores,
    dequantize_fits,
    find_best_fits,
    find_degenerate_fits,
    select_fits,
)
from .._initialization.search import (
    SearchResult,
    interleave_batches,
    run_short_em,
    search_best_starts,
)
from .._initialization.starts import InitializationOptions
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models
from .._preprocessing.column_reduction import ColumnReduction, restore_columns
from .diagnostics import FitDiagnosis
from .final_run import (
    build_solver_options,
    compute_bound_scale,
    evaluate_last_step,
    refine_on_sample,
    run_to_convergence,
)
from .planning import build_fit_plan, reduce_columns
from .settings import FitSettings, InitialParameters

_BATCH_ENTRIES = 2**20
"""Starts are batched until their covariances, or their distances to the rows, have this size."""


_MAX_SCORE_LOSS = 0.015
"""Per row. A final run that loses more of the search's score has collapsed onto tied values."""


class FitResult(NamedTuple):
    """One fit for each data set of `plan`."""

    plan: FitPlan
    run: EMResult
    diagnosis: FitDiagnosis | None

    @classmethod
    def from_run(cls, plan: FitPlan, run: EMResult) -> "FitResult":
        return cls(plan, run, plan.diagnose_fit and plan.diagnose_fit(plan, run))

    @property
    def weights(self) -> Array:
        return self._call_m_step(type(self.plan.m_step).compute_weights)

    @property
    def shrinkage(self) -> Array:
        """(g, k): the fraction of each covariance that its rows do not determine."""
        return self._call_m_step(type(self.plan.m_step).compute_intensities)

    def _call_m_step(self, method: Callable[..., Array]) -> Array:
        backend = self.plan.backend
        return backend.jit_compile(method)(self.plan.m_step, backend, self.run.state)


def fit_mixtures(
    data: Dataset, settings: FitSettings, progress_callback: Callable[[float], None] | None = None
) -> FitResult:
    """Fit a mixture to each data set. No set's result depends on the others.

    `progress_callback` is called with the bound after each iteration of the final run.
    """
    if data.n_rows.min() < settings.k:
        raise ValueError(
            f"Expected n_samples >= n_components but got n_components = {settings.k}, n_samples = "
            f"{data.n_rows.min():.0f} (not counting rows that have no weight or no values). "
            "Use fewer components or more rows."
        )
    settings = resolve_settings(data, settings)
    plan = build_fit_plan(data, settings)
    plan = plan if progress_callback is None else replace(plan, progress_callback=progress_callback)
    if settings.initial_parameters.is_complete:
        return FitResult.from_run(*_fit_from_parameters(plan, settings))
    if settings.has_labels_init:
        return FitResult.from_run(
            *_fit_from_starts(plan, settings, plan.initializer.create_from_labels(plan))
        )
    if settings.initial_parameters.means is not None:
        return FitResult.from_run(*_fit_from_means(plan, settings))
    return FitResult.from_run(*_fit_without_start(plan, settings))


def resolve_settings(data: Dataset, settings: FitSettings) -> FitSettings:
    for extension in settings.extensions:
        settings = extension.resolve_settings(data, settings)
    return settings


def _fit_without_start(plan: FitPlan, settings: FitSettings) -> tuple[FitPlan, EMResult]:
    return (_fit_from_search if settings.uses_search else _fit_from_restarts)(plan, settings)


def apply_initial_parameters(
    plan: FitPlan, initial_parameters: InitialParameters, estimated: MixtureParameters | None
) -> MixtureParameters:
    """Override `estimated` with `initial_parameters`. If those are complete, it may be None."""
    backend, data = plan.backend, plan.data
    model_count = data.n_datasets if estimated is None else estimated.means.shape[0]
    arrays = data.convert_parameters(*initial_parameters)
    for i, array in enumerate(arrays):
        if array is not None:
            arrays[i] = backend.xp.broadcast_to(
                broadcast_to_models(backend, array, model_count), (model_count, *array.shape[1:])
            )
        elif estimated is not None:
            arrays[i] = estimated[1 + i]
    return plan.initializer.adjust_parameters(
        data, MixtureParameters(plan.family.structure, *arrays)
    )


def _prepare_final_run(
    plan: FitPlan, starts: SufficientStatistics
) -> tuple[FitPlan, SufficientStatistics]:
    return (
        (plan, starts) if plan.prepare_final_run is None else plan.prepare_final_run(plan, starts)
    )


def _fit_from_parameters(plan: FitPlan, settings: FitSettings) -> tuple[FitPlan, EMResult]:
    parameters = apply_initial_parameters(plan, settings.initial_parameters, None)
    run = start_from_parameters(plan, parameters)
    if plan.prepare_final_run is not None:
        statistics = (
            run.state.statistics
            if settings.reg_covar
            else compute_expectation(plan, run).statistics
        )
        plan, _ = plan.prepare_final_run(plan, statistics)
        run = start_from_parameters(plan, parameters)
    if settings.tol is None:
        # With repeated max_iter=1 calls, only the gain in the bound is known; float32 would hide
        # it.
        plan = replace(plan, forces_accumulation_dtype=settings.max_iter == 1)
    elif settings.previous_bound is not None:
        run = run._replace(bound=settings.previous_bound / compute_bound_scale(plan))
    return plan, run_to_convergence(plan, lambda: run, build_solver_options(plan, settings))


def _create_run(
    plan: FitPlan, initial_parameters: InitialParameters, starts: SufficientStatistics
) -> EMResult:
    run = start_from_statistics(plan, starts)
    if all(array is None for array in initial_parameters):
        return run
    _, _, regularization = run.state
    run = start_from_parameters(
        plan, apply_initial_parameters(plan, initial_parameters, run.state.parameters)
    )
    return run._replace(state=run.state._replace(regularization=regularization))


def _fit_from_starts(
    plan: FitPlan,
    settings: FitSettings,
    starts: SufficientStatistics,
    accelerator: Accelerator | None = None,
) -> tuple[FitPlan, EMResult]:
    plan, _ = _prepare_final_run(plan, starts)
    if any(array is not None for array in settings.initial_parameters):
        accelerator = None  # its history does not apply to the initial parameters
    create_start = partial(_create_run, plan, settings.initial_parameters, starts)
    options = build_solver_options(plan, settings)
    return plan, run_to_convergence(plan, create_start, options, accelerator)


def _fit_from_means(plan: FitPlan, settings: FitSettings) -> tuple[FitPlan, EMResult]:
    start = plan.initializer.create_from_means(
        plan, plan.data.convert_points(settings.initial_parameters.means), settings.seed
    )
    final_plan, run = _fit_from_starts(plan, settings, start)
    if (
        plan.initializer.searches_from_means
        and settings.n_init != 1
        and settings.k > 1
        and settings.max_iter
    ):
        _, search_run = _fit_without_start(
            plan, settings._replace(initial_parameters=InitialParameters())
        )
        run = _select_best_fits(
            final_plan, concat_results(plan.backend, [run, search_run]), MIN_SCORE_GAIN
        )
    return final_plan, run


def _fit_from_search(plan: FitPlan, settings: FitSettings) -> tuple[FitPlan, EMResult]:
    backend, data = plan.backend, plan.data
    reduced = reduce_columns(data, settings, plan.family.structure)
    columns = reduced and reduced.reduction
    search_plan = plan if reduced is None else build_fit_plan(reduced.data, settings)
    search_data = search_plan.initializer.select_search_rows(search_plan, settings.seed)
    search_result = search_best_starts(
        search_plan if search_data is search_plan.data else build_fit_plan(search_data, settings),
        settings.init_params,
        settings.seed,
    )
    start = rescale_statistics(
        restore_columns(backend, columns, search_result.statistics), search_result.plan.data, data
    )
    if search_result.plan.data.n_rows[0] < data.n_rows[0]:  # the sample may have missed rare rows
        start = plan.initializer.adjust_starts(plan, start)
    plan, start = _prepare_final_run(plan, start)
    _, run = _fit_from_starts(plan, settings, *refine_on_sample(plan, settings, start))
    if not (has_collapsed := _find_collapsed_fits(search_result, run, data, columns)).any():
        return plan, run
    return plan, select_results(
        backend, run, _finish_dequantized(plan, settings, start), has_collapsed
    )


def _find_collapsed_fits(
    search_result: SearchResult, run: EMResult, data: Dataset, columns: ColumnReduction | None
) -> NumPyArray:
    """Test whether each final run (g,) collapsed from the search's clusters onto tied values."""
    plan, (parameters, statistics, _) = search_result.plan, run.state
    backend, floor = plan.backend, plan.m_step.floor
    if floor is not None and columns is not None:
        parameters, statistics = (
            columns.marginalize_parameters(backend, parameters),
            columns.restrict_statistics(backend, statistics),
        )
    if not (is_degenerate := find_degenerate_fits(floor, backend, parameters)).any():
        return is_degenerate
    candidates = [search_result.statistics, rescale_statistics(statistics, data, plan.data)]
    _, scores = run_short_em(
        plan, interleave_batches(backend, candidates, data.n_datasets), max_steps=1
    )
    max_loss = np.maximum(_MAX_SCORE_LOSS * plan.data.n_effective, MIN_SCORE_GAIN)
    return is_degenerate & (scores[:, 0] - scores[:, 1] > max_loss)


def _finish_dequantized(
    plan: FitPlan, settings: FitSettings, start: SufficientStatistics
) -> EMResult:
    """Converge with dequantization, and end with one M-step and evaluation without it."""
    options = build_solver_options(plan, settings)
    m_step = plan.m_step._replace(floor=plan.build_floor(dequantize=True))
    dequantized_plan = replace(plan, m_step=m_step, progress_callback=None)
    run = run_to_convergence(
        dequantized_plan, partial(start_from_statistics, dequantized_plan, start), options
    )
    final_run = start_from_statistics(plan, run.state.statistics)._replace(
        history=run.history, bound=run.bound
    )
    return evaluate_last_step(plan, final_run, options.tol)._replace(converged=run.converged)


def _select_best_fits(plan: FitPlan, run: EMResult, margin: float = 0.0) -> EMResult:
    """Select each data set's best fit: by its score, or by its bound without shrinkage."""
    data = plan.data
    if run.bound.size == data.n_datasets:
        return run
    if plan.regularizer.shrinkage_mode == "none":
        scores = run.bound.reshape(data.n_datasets, -1) * data.n_effective[:, None]
    else:
        scores = compute_scores(plan, dequantize_fits(plan, run))
    return select_fits(plan.backend, run, find_best_fits(scores, margin))


def _fit_from_restarts(plan: FitPlan, settings: FitSettings) -> tuple[FitPlan, EMResult]:
    """Run each of the `n_init` starts to convergence, as scikit-learn does."""
    backend, data, k, d = plan.backend, plan.data, settings.k, plan.data.n_features
    # k-means needs some dozens of rows per cluster; a random start estimates nothing per cluster.
    rows_per_cluster = 0 if settings.init_params.startswith("random") else 64
    sample_size = max(
        4 * k, MIN_SAMPLE_ROWS, min(max(4096, rows_per_cluster * k), 2 * _BATCH_ENTRIES // d)
    )
    sample = subsample(data, sample_size, settings.seed)
    n_init = settings.n_init if settings.n_init and settings.max_iter and k > 1 else 1
    entries = max(settings.family.count_parameters(k, d), sample_size * max(d, 8) // 2)
    batch_size = 1 if can_truncate(plan) else max(1, _BATCH_ENTRIES // entries)
    interleaved_indices, best = np.arange(2 * data.n_datasets).reshape(2, -1).T.ravel(), None
    final_plan = plan
    for start_index in range(0, n_init, batch_size):
        options = InitializationOptions(
            settings.init_params, min(batch_size, n_init - start_index), settings.seed + start_index
        )
        starts = plan.initializer.create_starts(plan, sample, options)
        final_plan, run = _fit_from_starts(final_plan, settings, starts)
        run = _select_best_fits(final_plan, run)
        best = (
            run
            if best is None
            else _select_best_fits(
                final_plan, concat_results(backend, [best, run]).take(backend, interleaved_indices)
            )
        )
    assert best is not None
    return final_plan, best
