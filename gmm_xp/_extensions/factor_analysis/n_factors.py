"""`n_factors="auto"`: select the number of factors by held-out log-likelihood.

A subsample is split into training and held-out rows. One start runs a few EM steps with 1, 2, 4, …
factors while the held-out score improves. The intervals around the best number are then bisected,
and the initialization search checks that better clusters do not change the result.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._backend import NumPyArray
from ..._dataset.dataset import Dataset
from ..._dataset.rows import ArrayRows
from ..._dataset.sampling import (
    MIN_SAMPLE_ROWS,
    compute_column_means,
    rescale_statistics,
    subsample,
)
from ..._em.plan import FitPlan
from ..._em.safeguards import compute_expectation, start_from_statistics
from ..._em.solver import SolverOptions, run_em
from ..._em.state import EMState
from ..._em.truncation import MIN_TRUNCATED_COMPONENTS
from ..._fit.planning import build_fit_plan
from ..._fit.settings import Extension, FitSettings
from ..._initialization.search import build_search_plan, search_best_starts
from ..._initialization.starts import InitializationOptions, create_default_starts
from ..._model.families import CovarianceFamily
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import tree_map
from ..._preprocessing.column_profile import get_column_profile, recenter_sample
from .family import FactorAnalysisFamily
from .initialization import reinitialize_loadings
from .plan import FactorCovariances

MAX_AUTO_FACTORS = 64
"""Limits time and memory. More factors require an explicit `n_factors`."""
_HOLDOUT_DIVISOR = 5
"""One row in this many is held out."""
_ROWS_PER_COMPONENT, _MAX_SAMPLE_VALUES = 1000, 2**24
"""Bounds on the size of the subsample, which takes at most 128 MB."""
_N_EM_STEPS = 3
"""EM steps for each number of factors, after its loadings have been initialized."""
_MAX_SEARCHES = 2
"""Searches for better clusters. A search is repeated only if it changed the number of factors."""
_RELATIVE_RESOLUTION = 1 / 4
"""Numbers of factors within this fraction of each other have about the same held-out score."""


class _Candidate(NamedTuple):
    plan: FitPlan
    state: EMState
    score: float

    @property
    def n_factors(self) -> int:
        return self.state.parameters.covariances.shape[2] - 1

    def is_better_than(self, other: "_Candidate") -> bool:
        """Compare the scores. More factors must gain one standard error, √(added loadings) / 2."""
        n_added_loadings = (
            (self.n_factors - other.n_factors) * self.plan.k * self.plan.data.n_features
        )
        return self.score - other.score > math.copysign(
            math.sqrt(abs(n_added_loadings)) / 2, n_added_loadings
        )


def _select_rows(sample: Dataset, row_mask: NumPyArray) -> Dataset:
    backend, row_indices = sample.backend, sample.backend.from_host(np.flatnonzero(row_mask))
    block = tree_map(lambda array: backend.take(array, row_indices, axis=1), sample.arrays)
    weight = (
        row_mask.sum() if block.weights is None else backend.to_host(backend.xp.sum(block.weights))
    )
    fraction = float(weight) / sample.n_rows
    sizes = {name: getattr(sample, name) * fraction for name in ("n_rows", "n_effective")}
    means = backend.jit_compile(compute_column_means)(backend, block)
    rows = ArrayRows(sample.rows.thread_pool, block)
    return replace(sample, rows=rows, means=means, **sizes)


def _evaluate_candidate(
    plan: FitPlan, held_out: Dataset, statistics: SufficientStatistics
) -> _Candidate:
    run = start_from_statistics(plan, statistics)
    run = run_em(plan, run, SolverOptions(_N_EM_STEPS, np.zeros(1)))
    log_likelihood = plan.backend.to_host(
        compute_expectation(plan.bind_dataset(held_out), run).log_likelihood
    )
    return _Candidate(
        plan, run.state, float((log_likelihood / held_out.n_rows * held_out.n_effective)[0])
    )


def _propose_n_factors(evaluated_counts: set[int], best_count: int, max_factors: int) -> int | None:
    """Propose twice or half `best_count`, or the midpoint of an adjacent interval; None to stop."""
    if best_count == max(evaluated_counts) < max_factors:
        return min(2 * best_count, max_factors)
    if best_count == min(evaluated_counts) > 1:
        return best_count // 2
    lower = max((q for q in evaluated_counts if q < best_count), default=best_count)
    upper = min((q for q in evaluated_counts if q > best_count), default=best_count)
    gap, midpoint = max(
        (abs(other - best_count), (other + best_count) // 2) for other in (lower, upper)
    )
    return midpoint if gap > max(1, _RELATIVE_RESOLUTION * best_count) else None


def _search_n_factors(
    best_candidate: _Candidate, held_out: Dataset, max_factors: int
) -> _Candidate:
    """Find the best number of factors for the clusters of `best_candidate`."""
    evaluated_counts = {best_candidate.n_factors}
    while (
        q := _propose_n_factors(evaluated_counts, best_candidate.n_factors, max_factors)
    ) is not None:
        evaluated_counts.add(q)
        plan = best_candidate.plan.replace_m_step(family=FactorAnalysisFamily(n_factors=q))
        candidate = _evaluate_candidate(
            plan, held_out, reinitialize_loadings(plan, plan.data, best_candidate.state)
        )
        best_candidate = candidate if candidate.is_better_than(best_candidate) else best_candidate
    return best_candidate


def _select_n_factors(data: Dataset, settings: FitSettings) -> int:
    k, d, seed = settings.k, data.n_features, settings.seed
    # Cache the profile, so that the subsample inherits it.
    get_column_profile(data)
    sample_size = max(MIN_SAMPLE_ROWS, 4 * k, min(_ROWS_PER_COMPONENT * k, _MAX_SAMPLE_VALUES // d))
    sample, rng = recenter_sample(subsample(data, sample_size, seed)), np.random.default_rng(seed)
    n = sample.arrays.x.shape[1]
    max_factors = min(MAX_AUTO_FACTORS, d - 1, n // (2 * k))
    if max_factors <= 1 or n < _HOLDOUT_DIVISOR:
        return 1
    is_held_out = rng.permutation(n) < n // _HOLDOUT_DIVISOR
    # The selection ignores the labels and the extensions in `settings`.
    extensions = tuple(
        extension for extension in data.extensions if extension.describes_observation
    )
    training = replace(_select_rows(sample, ~is_held_out), extensions=extensions)
    one_factor_settings = FitSettings(
        FactorAnalysisFamily(n_factors=1),
        k,
        reg_covar=settings.reg_covar,
        extensions=(FactorCovariances(),),
    )
    plan = build_search_plan(build_fit_plan(training, one_factor_settings), training)
    held_out, start_sample = (
        _select_rows(sample, is_held_out),
        subsample(plan.data, max(MIN_SAMPLE_ROWS, 8 * k), seed),
    )
    start = create_default_starts(
        plan, start_sample, InitializationOptions("kmeans", 1, seed, varies_metric=True)
    )
    best_candidate = _search_n_factors(
        _evaluate_candidate(plan, held_out, start), held_out, max_factors
    )
    # Extra factors compensate for merged or split clusters, so a search may reduce their number.
    for attempt in range(_MAX_SEARCHES if 1 < k < MIN_TRUNCATED_COMPONENTS else 0):
        search_result = search_best_starts(best_candidate.plan, "kmeans", seed + attempt)
        start = rescale_statistics(search_result.statistics, search_result.plan.data, plan.data)
        previous_n_factors, candidate = (
            best_candidate.n_factors,
            _search_n_factors(
                _evaluate_candidate(best_candidate.plan, held_out, start), held_out, max_factors
            ),
        )
        best_candidate = candidate if candidate.is_better_than(best_candidate) else best_candidate
        if best_candidate.n_factors == previous_n_factors:
            break
    return best_candidate.n_factors


class AutomaticFactorCount(Extension):
    """Selects the number of factors for a single data set."""

    def resolve_settings(self, data: Dataset, settings: FitSettings) -> FitSettings:
        if settings.family != FactorAnalysisFamily():
            return settings
        if settings.initial_parameters.covariances is not None:
            return settings._replace(
                family=FactorAnalysisFamily(
                    n_factors=settings.initial_parameters.covariances.shape[2] - 1
                )
            )
        return settings._replace(
            family=FactorAnalysisFamily(n_factors=_select_n_factors(data, settings))
        )

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        return plan


def get_family_extensions(family: CovarianceFamily) -> tuple[Extension, ...]:
    """Return the extensions that a fit of `family` requires."""
    if not isinstance(family, FactorAnalysisFamily):
        return ()
    return (
        (FactorCovariances(),)
        if family.n_factors
        else (FactorCovariances(), AutomaticFactorCount())
    )
