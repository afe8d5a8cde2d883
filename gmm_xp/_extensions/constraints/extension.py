"""The fit plan extensions for fixed parameters and for labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from ..._backend import Array, Backend
from ..._dataset.blocks import Task
from ..._dataset.dataset import Dataset
from ..._em.plan import FitPlan
from ..._em.safeguards import compute_expectation, start_from_parameters, start_from_statistics
from ..._em.solver import create_accelerator, create_momentum
from ..._fit.settings import Extension, FitSettings
from ..._initialization.starts import InitializationOptions, compute_label_statistics
from ..._kernels.base import PerRowArrays
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import broadcast_to_models, tree_concat
from ..._model.structure import StaticNode
from ..noise.extension import UniformNoise
from .fixed import FixedParameter, ParameterConstraints
from .matching import match_components


class LabelTerm(StaticNode):
    """The row term that restricts each labeled row to the component of its label."""

    adds_component = False

    def bind_parameters(self, backend: Backend, parameters: MixtureParameters) -> "LabelTerm":
        return self

    def extend_task(self, task: Task) -> Task:
        return task

    def apply(self, backend: Backend, log_joint: Array, per_row: PerRowArrays) -> Array:
        labels = broadcast_to_models(backend, per_row.extras["labels"], log_joint.shape[0])
        components = backend.cast(backend.arange(log_joint.shape[1]), labels.dtype)[:, None]
        return backend.xp.where((labels < 0) | (labels == components), log_joint, -math.inf)


def _add_component_matching(
    plan: FitPlan, get_class_statistics: Callable[[], SufficientStatistics | None]
) -> FitPlan:
    """Make `plan` permute the components of its starts and moves to match the constraints."""
    initializer = plan.initializer

    def create_starts(
        plan: FitPlan, sample: Dataset, options: InitializationOptions
    ) -> SufficientStatistics:
        return match_components(
            plan, initializer.create_starts(plan, sample, options), get_class_statistics()
        )

    def adjust_starts(plan: FitPlan, starts: SufficientStatistics) -> SufficientStatistics:
        return match_components(
            plan, initializer.adjust_starts(plan, starts), get_class_statistics()
        )

    plan = plan.replace_initializer(create_starts=create_starts, adjust_starts=adjust_starts)
    return replace(plan, sorts_components=False)


@dataclass(frozen=True, eq=False)
class FixedParametersExtension(Extension):
    """Keeps some weights, means or covariances at their initial values."""

    fixed: ParameterConstraints
    """As NumPy arrays."""
    priority = 5

    @property
    def supports_column_reduction(self) -> bool:  # type: ignore[override]
        return not (self.fixed.means or self.fixed.covariances)

    def count_parameters(self, settings: FitSettings, d: int) -> int:
        has_noise = settings.get_extension(UniformNoise) is not None
        return -self.fixed.count_fixed_parameters(settings.family, settings.k, d, has_noise)

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        backend, values = (
            plan.backend,
            plan.data.convert_parameters(
                *(parameter and parameter.values for parameter in self.fixed)
            ),
        )
        pairs = zip(self.fixed, values, strict=True)
        fixed = ParameterConstraints(
            *(
                parameter and FixedParameter(backend.from_host(parameter.mask), value)
                for parameter, value in pairs
            )
        )
        plan = plan.replace_m_step(constraints=fixed)
        # To fix one mean, the user must pass all of them, so the free ones may be placeholders.
        plan = plan.replace_initializer(searches_from_means=fixed.means is not None)
        if plan.create_accelerator is create_accelerator:
            # L-BFGS would include the fixed directions.
            plan = replace(plan, create_accelerator=create_momentum)
        return _add_component_matching(plan, lambda: None)


def _create_class_start(
    plan: FitPlan, class_statistics: SufficientStatistics
) -> SufficientStatistics:
    """Compute the statistics of all rows under the model fitted to the labeled rows."""
    without_background = plan.replace_m_step(total_weight=None)
    parameters = start_from_statistics(without_background, class_statistics).state.parameters
    run = start_from_parameters(plan, plan.initializer.adjust_parameters(plan.data, parameters))
    return compute_expectation(plan, run).statistics


class LabelsExtension(Extension):
    """Restricts each row whose `extras["labels"]` is not −1 to that component."""

    priority = 6

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        backend, data = plan.backend, plan.data
        plan = replace(plan, row_terms=(*plan.row_terms, LabelTerm()))
        get_class_statistics = cache(partial(compute_label_statistics, plan, "labels"))
        plan = _add_component_matching(plan, get_class_statistics)
        create_matched_starts = plan.initializer.create_starts

        def create_starts(
            plan: FitPlan, sample: Dataset, options: InitializationOptions
        ) -> SufficientStatistics:
            """Add starts from the classes, which may differ from the dominant clusters."""
            class_statistics, starts = get_class_statistics(), []
            counts = backend.to_host(class_statistics.counts)[0]
            if counts.min() > 0:
                starts.append(_create_class_start(plan, class_statistics))
            if not starts or counts.sum() < data.n_rows[0] * (1 - 1e-6):
                # A class is empty, or some rows are unlabeled.
                starts.append(matched_starts := create_matched_starts(plan, sample, options))
                means = backend.xp.where(
                    class_statistics.counts[..., None] > 0,
                    class_statistics.means,
                    matched_starts.means[:1, ...],
                )
                starts.append(plan.initializer.create_from_means(plan, means, options.seed))
            return tree_concat(backend, starts)

        return plan.replace_initializer(create_starts=create_starts)
