"""`n_init="auto"`: short EM on a sample ranks starts; split-and-merge moves improve the best."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.dataset import Dataset
from .._dataset.sampling import MIN_SAMPLE_ROWS, rescale_statistics, subsample
from .._em.convergence import compute_auto_tolerance
from .._em.plan import FitPlan
from .._em.safeguards import start_from_statistics
from .._em.solver import SolverOptions, run_em
from .._em.state import EMResult, EMState, concat_in_order, concat_results, select_results
from .._em.truncation import MIN_TRUNCATED_COMPONENTS, can_truncate, enable_truncation
from .._model.parameters import SufficientStatistics
from .._model.pytree import broadcast_to_models, tree_concat, tree_take
from .._model.separation import OVERLAP_DISTANCE, compute_squared_separations
from .._preprocessing.column_profile import recenter_sample
from .budget import MAX_CANDIDATES, MAX_SHORT_EM_STEPS, SearchBudget, compute_budget
from .kmeans import MAX_LLOYD_STEPS
from .moves import propose_moves
from .score import MIN_SCORE_GAIN, compute_scores, find_best_fits, select_fits
from .starts import InitializationOptions

_MAX_ROUNDS = 10
"""The maximum number of rounds of moves, whatever the budget."""


_MIN_GAIN_PER_PARAMETER = 0.2
"""With many components some move always gains, so their rounds end below this gain."""


_LLOYD_STEPS = 2
"""Few steps keep the starts diverse. EM refines them."""


class SearchResult(NamedTuple):
    plan: FitPlan
    """On the sample, with shrinkage and dequantization."""
    statistics: SufficientStatistics
    """Of the best fit to each data set."""


def build_search_plan(plan: FitPlan, sample: Dataset) -> FitPlan:
    """Return the plan under which fits to `sample` are ranked."""
    sample = recenter_sample(sample)
    plan = replace(plan.bind_dataset(sample), progress_callback=None).replace_regularizer(
        shrinkage_mode="search"
    )
    return plan.replace_m_step(floor=plan.build_floor(dequantize=True))


def compute_component_cost(plan: FitPlan) -> NumPyArray | None:
    """Compute the BIC penalty (g,) per component beyond the score's, if components may be empty."""
    if not plan.initializer.allows_empty_components:
        return None
    parameter_count = plan.family.count_component_parameters(plan.data.n_features)
    return parameter_count * (np.log(plan.data.n_effective) / 2 - 1).clip(min=0)


def _count_overlapping(backend: Backend, state: EMState, row_weight: Array) -> Array:
    """Count the non-empty components (B,) that overlap one with a higher count."""
    xp, counts = backend.xp, state.statistics.counts
    overlaps = (
        compute_squared_separations(backend, state.parameters, counts, row_weight)
        < OVERLAP_DISTANCE**2
    )
    overlaps_larger = xp.any(overlaps & (counts[:, None, :] > counts[..., None]), axis=2)
    is_nonempty = counts > 0.25 * broadcast_to_models(backend, row_weight, counts.shape[0])[:, None]
    return xp.count_nonzero(overlaps_larger & is_nonempty, axis=1)


def run_short_em(
    plan: FitPlan,
    statistics: SufficientStatistics,
    max_steps: int = MAX_SHORT_EM_STEPS,
    skipped: NumPyArray | None = None,
) -> tuple[EMResult, NumPyArray]:
    """Run short EM on all but the `skipped` candidates, and compute the scores (g, c).

    A candidate stops early once it cannot reach the best bound of its data set.
    """
    backend, model_count = plan.backend, statistics.counts.shape[0]
    tol = compute_auto_tolerance(plan.n_parameters, plan.data.n_effective)
    tol = np.maximum(tol, MIN_SCORE_GAIN / plan.data.n_effective)
    options = SolverOptions(max_steps, tol, is_accelerated=True, eliminates_candidates=True)
    run = start_from_statistics(plan, statistics)
    if skipped is not None:
        run = run._replace(converged=skipped.ravel())
    if can_truncate(plan):  # a truncated E-step takes one model
        runs = (run.take(backend, i) for i in np.arange(model_count)[:, None])
        run = concat_results(
            backend,
            [
                run_em(enable_truncation(plan, single_run), single_run, options)
                for single_run in runs
            ],
        )
    else:
        run = run_em(plan, run, options)
    scores = compute_scores(plan, run)
    if (cost := compute_component_cost(plan)) is not None:
        # Well-separated clusters get no penalty, or they would merge given few rows per feature.
        counts = backend.to_host(
            backend.jit_compile(_count_overlapping)(backend, run.state, plan.data.row_weight)
        )
        scores = scores - cost[:, None] * counts.reshape(scores.shape)
    return run, scores


def interleave_batches(
    backend: Backend, batches: list[SufficientStatistics], set_count: int
) -> SufficientStatistics:
    """Join batches so that the models of each data set stay consecutive."""
    joined = backend.jit_compile(tree_concat)(backend, batches)
    if set_count == 1:
        return joined
    ends = np.cumsum([batch.counts.shape[0] for batch in batches])
    indices = np.split(np.arange(ends[-1]), ends[:-1])
    return tree_take(
        backend,
        joined,
        np.hstack([batch_indices.reshape(set_count, -1) for batch_indices in indices]).ravel(),
    )


def _run_move_round(
    plan: FitPlan, best: EMResult, budget: SearchBudget, seed: tuple[int, int]
) -> tuple[EMResult, NumPyArray, NumPyArray]:
    """Compare each data set's `best` fit with its moves, by short EM runs.

    Return the best fits, the scores (g, 2) of the previous and the new ones, and the step counts.
    """
    backend, set_count = plan.backend, plan.data.n_datasets
    moves, is_promising = propose_moves(plan, best, budget, compute_component_cost(plan), seed)
    has_moves = is_promising.sum(axis=1) > 0
    if not has_moves.any():
        return best, np.zeros((set_count, 2)), np.zeros(set_count)
    candidates = [best.state.statistics, plan.initializer.adjust_starts(plan, moves)]
    skipped = ~np.column_stack([has_moves, is_promising])
    run, scores = run_short_em(
        plan, interleave_batches(backend, candidates, set_count), skipped=skipped
    )
    best_indices = find_best_fits(scores, MIN_SCORE_GAIN)
    best = select_results(backend, best, select_fits(backend, run, best_indices), has_moves)
    # Proposing the moves costs about as much as one short run.
    step_counts = run.n_iter.reshape(set_count, -1).sum(axis=1) + MAX_SHORT_EM_STEPS
    scores = np.column_stack([scores[:, 0], scores[np.arange(set_count), best_indices]])
    return best, scores, step_counts


def _improve_by_moves(plan: FitPlan, best: EMResult, budget: SearchBudget, seed: int) -> EMResult:
    """Run rounds of moves on each data set, until they stop gaining or the budget is spent.

    Each round estimates the shrinkage again, which can lower the score of the last winner. A gain
    is therefore measured from the highest score so far, or the same move could win every round.
    """
    backend, set_indices, finished = plan.backend, np.arange(plan.data.n_datasets), []
    step_counts, top_scores = np.zeros(set_indices.size), np.full(set_indices.size, -np.inf)
    min_gain = MIN_SCORE_GAIN
    if plan.k >= MIN_TRUNCATED_COMPONENTS:
        min_gain = _MIN_GAIN_PER_PARAMETER * plan.n_parameters
    # Merge-only moves double the candidates of a round.
    max_steps = budget.max_steps * (1 + plan.initializer.allows_empty_components)
    for round_index in range(_MAX_ROUNDS):
        best, scores, steps = _run_move_round(plan, best, budget, (seed, round_index))
        step_counts[set_indices] += steps
        gains = scores[:, 1] - np.maximum(scores[:, 0], top_scores[set_indices])
        top_scores[set_indices] = scores[:, 1]
        is_active = (gains > min_gain) & (step_counts[set_indices] < max_steps)
        if not is_active.any():
            break
        if not is_active.all():
            finished.append(
                (set_indices[~is_active], best.take(backend, np.flatnonzero(~is_active)))
            )
            indices = np.flatnonzero(is_active)
            set_indices, plan, best = (
                set_indices[indices],
                plan.select_datasets(indices),
                best.take(backend, indices),
            )
    return concat_in_order(backend, [*finished, (set_indices, best)])


def search_best_starts(plan: FitPlan, init_params: str, seed: int) -> SearchResult:
    """Find the best start for each data set."""
    backend, data, k = plan.backend, plan.data, plan.k
    budget = compute_budget(plan.family, plan.kernels, int(data.max_n_rows), k, data.n_features)
    options = InitializationOptions(init_params, budget.n_starts, seed, True, _LLOYD_STEPS)
    if not budget.n_moves:
        options = options._replace(max_lloyd_steps=MAX_LLOYD_STEPS, n_kmeans_runs=MAX_CANDIDATES)
    # Starts differ so much that fewer rows can rank them.
    start_sample = subsample(data, max(MIN_SAMPLE_ROWS, 8 * k), seed)
    start_plan = build_search_plan(plan, start_sample)
    starts = plan.initializer.create_starts(start_plan, start_sample, options)
    if starts.counts.shape[0] == data.n_datasets and not budget.n_moves:
        return SearchResult(start_plan, starts)
    run, scores = run_short_em(start_plan, starts)
    best, search_plan = select_fits(backend, run, find_best_fits(scores)), start_plan
    if budget.n_moves and (sample := subsample(data, budget.sample_size, seed)) is not start_sample:
        search_plan = build_search_plan(plan, sample)
        statistics = rescale_statistics(best.state.statistics, start_sample, sample)
        if k >= MIN_TRUNCATED_COMPONENTS:  # the first sample had too few rows for each component
            best = run_short_em(search_plan, statistics)[0]
        else:
            best = start_from_statistics(search_plan, statistics)
    if budget.n_moves:
        best = _improve_by_moves(search_plan, best, budget, seed)
    return SearchResult(search_plan, best.state.statistics)
