"""One mixture per class, with shrinkage shared between the classes.

The number of components is first selected for each class separately. EM then runs on all components
jointly: the E-step assigns a row only to the components of its class, while the M-step uses all
components. Anything that the family or shrinkage pools is therefore pooled across classes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.dataset import Dataset
from .._em.plan import FitPlan
from .._em.safeguards import (
    compute_expectation,
    run_safeguarded_m_step,
    start_from_parameters,
    start_from_statistics,
)
from .._em.state import EMResult
from .._fit.final_run import build_solver_options
from .._fit.fit import FitResult, fit_mixtures
from .._fit.planning import build_fit_plan
from .._fit.settings import FitSettings
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import tree_concat
from .._model.separation import compute_squared_separations
from .._regularization.shrinkage import has_too_few_rows
from .criteria import (
    compute_effective_bic,
    use_criterion_sample_size,
)

_MAX_SIZES_WITHOUT_IMPROVEMENT = 2
"""Stop adding components to a class after this many consecutive sizes fail to lower its BIC."""
_MAX_COMPONENTS = 9
"""The largest number of components tried per class by default, as in a search."""
_SHRINKAGE_ITERATIONS = 4
"""Shrinkage is re-estimated for this many iterations, and then fixed so that EM converges."""


def _is_bic_reliable(result: FitResult) -> bool:
    """Check that every component has enough rows for BIC, or that all are well separated."""
    backend, data, (parameters, statistics, _) = (
        result.plan.backend,
        result.plan.data,
        result.run.state,
    )
    effective_counts = backend.to_host(statistics.counts) * data.n_effective / data.n_rows
    if not has_too_few_rows(result.plan.family, data.n_features, effective_counts).any():
        return True
    squared_separations = backend.to_host(
        backend.jit_compile(compute_squared_separations)(
            backend, parameters, statistics.counts, data.row_weight
        )
    )[0]
    # The halves of a uniform cluster are √12 apart, and those of any other unimodal one closer.
    return bool(squared_separations[np.triu_indices(result.plan.k, 1)].min() >= 12)


def _fit_single_class(data: Dataset, settings: FitSettings, n_components: int | None) -> FitResult:
    """Fit one class. If `n_components` is None, select by BIC among the sizes its rows support."""
    best = fit_mixtures(data, settings._replace(k=n_components or 1))
    min_rows = settings.family.count_min_rows(data.n_features) + 1
    max_components = int(
        min(_MAX_COMPONENTS, data.n_rows[0] // min_rows, data.n_effective[0] // min_rows)
    )
    if n_components or max_components < 2:
        return best
    best_bic = compute_effective_bic(best, settings)
    for k in range(2, max_components + 1):
        if k > best.plan.k + _MAX_SIZES_WITHOUT_IMPROVEMENT:
            break
        result = fit_mixtures(data, settings._replace(k=k))
        if _is_bic_reliable(result) and (bic := compute_effective_bic(result, settings)) < best_bic:
            best, best_bic = result, bic
    return best


class _ClassPlan(NamedTuple):
    """One class's fit plan. Its rows have their own weight scale and, on some devices, origin."""

    plan: FitPlan
    weight_scale: float
    """The class's mean sample weight, relative to that of the full dataset."""
    origin_offset: Array
    """(1, 1, d): the class's origin, relative to that of the full dataset."""

    @classmethod
    def from_plan(cls, plan: FitPlan, full_data: Dataset) -> "_ClassPlan":
        class_data, origin_offset = plan.data, np.zeros((1, full_data.n_features))
        if class_data.origin is not None:
            origin_offset = class_data.origin - full_data.origin
        weight_scale = float(class_data.mean_weight[0] / full_data.mean_weight[0])
        return cls(plan, weight_scale, full_data.backend.from_host(origin_offset[:, None, :]))

    def convert_to_global(self, statistics: SufficientStatistics) -> SufficientStatistics:
        """Convert `statistics` to the weight scale and origin of the full dataset."""
        factor = self.plan.backend.full((1,), self.weight_scale)
        return statistics.scale_weights(factor)._replace(
            means=statistics.means + self.origin_offset
        )

    def run_e_step(
        self, model: MixtureParameters, first_component: int
    ) -> tuple[SufficientStatistics, Array]:
        """Return the class's statistics and log-likelihood.

        Its components in `model` start at the index `first_component`.
        """
        xp, class_slice = (
            self.plan.backend.xp,
            slice(first_component, first_component + self.plan.k),
        )
        matrices = (m if model.structure.is_tied else m[:, class_slice, ...] for m in model[3:])
        means = model.means[:, class_slice, :] - self.origin_offset
        class_model = MixtureParameters(
            model.structure, model.log_weights[:, class_slice], means, *matrices
        )
        expectation = compute_expectation(self.plan, start_from_parameters(self.plan, class_model))
        return self.convert_to_global(expectation.statistics), self.weight_scale * xp.sum(
            expectation.log_likelihood
        )


def _concat_statistics(
    backend: Backend, class_statistics: list[SufficientStatistics]
) -> SufficientStatistics:
    statistics = tree_concat(backend, class_statistics, axis=1)
    return statistics.to_tied(backend) if statistics.structure.is_tied else statistics


def _run_joint_em(
    plan: FitPlan,
    settings: FitSettings,
    class_plans: list[_ClassPlan],
    initial_statistics: SufficientStatistics,
) -> EMResult:
    backend, data = plan.backend, plan.data
    first_components = np.cumsum(
        [0, *(class_plan.plan.k for class_plan in class_plans[:-1])]
    ).tolist()
    tol = build_solver_options(plan, settings).tol[0]
    run, lower_bounds, converged = (
        start_from_statistics(plan, initial_statistics),
        [-math.inf],
        False,
    )
    while len(lower_bounds) <= settings.max_iter and not converged:
        model, _, regularization = run.state
        e_step_results = [
            class_plan.run_e_step(model, first_component)
            for class_plan, first_component in zip(class_plans, first_components, strict=True)
        ]
        statistics = _concat_statistics(backend, [statistics for statistics, _ in e_step_results])
        lower_bounds.append(
            float(
                backend.to_host(sum(log_likelihood for _, log_likelihood in e_step_results))
                / data.n_rows[0]
            )
        )
        converged = abs(lower_bounds[-1] - lower_bounds[-2]) < tol
        if len(lower_bounds) <= _SHRINKAGE_ITERATIONS:
            run = start_from_statistics(plan, statistics)
        else:
            run = run_safeguarded_m_step(plan, statistics, regularization, model)
    history = np.array([lower_bounds[1:]])
    return run._replace(
        history=history, bound=np.array(lower_bounds[-1:]), converged=np.array([converged])
    )


def fit_class_mixtures(
    full_data: Dataset,
    class_datasets: Sequence[Dataset],
    settings: FitSettings,
    requested_counts: Sequence[int | None],
    n_distinct_rows: int | None,
) -> tuple[FitResult, NumPyArray]:
    """Fit all classes as one mixture, ordered by class. Also return each class's component count.

    `class_datasets` holds each class's rows of `full_data`. An entry of None in `requested_counts`
    is selected by BIC. `n_distinct_rows` is given only if there are too few distinct rows to
    determine a covariance. Each then counts once, since duplicates would otherwise be taken as
    evidence that the covariances are singular.
    """
    full_data, class_plans, initial_statistics = use_criterion_sample_size(full_data), [], []
    if n_distinct_rows and settings.family.structure.is_dense:
        full_data = replace(full_data, n_effective=np.array([float(n_distinct_rows)]))
        requested_counts = [n_components or 1 for n_components in requested_counts]
    for data, n_components in zip(class_datasets, requested_counts, strict=True):
        class_result = _fit_single_class(use_criterion_sample_size(data), settings, n_components)
        class_plans.append(
            _ClassPlan.from_plan(replace(class_result.plan, candidate_sets=None), full_data)
        )
        initial_statistics.append(
            class_plans[-1].convert_to_global(class_result.run.state.statistics)
        )
    component_counts = np.array([class_plan.plan.k for class_plan in class_plans])
    plan = replace(
        build_fit_plan(full_data, settings._replace(k=int(component_counts.sum()))),
        sorts_components=False,
    )
    run = _run_joint_em(
        plan, settings, class_plans, _concat_statistics(full_data.backend, initial_statistics)
    )
    # With shrinkage, even a class of one row has a positive definite covariance: do not warn.
    return FitResult(plan, run, None) if settings.always_shrink else FitResult.from_run(
        plan, run
    ), component_counts
