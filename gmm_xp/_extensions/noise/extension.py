"""The fit plan extension for a noise component."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from ..._backend import Array, Backend
from ..._em.acceleration import Accelerator, Iterate, Proposal
from ..._em.m_step import MaximumLikelihoodMStep
from ..._em.plan import FitPlan
from ..._em.solver import create_momentum
from ..._fit.settings import Extension, FitSettings
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import broadcast_to_models
from .component import N_NOISE_PARAMETERS, NoiseTerm, compute_noise_counts, reserve_noise_count
from .initialization import (
    create_from_labels_with_noise,
    create_trimmed_start_from_means,
    create_trimmed_starts,
    reserve_noise_row,
    reserve_noise_weight,
)
from .support import compute_noise_box


class _NoiseMomentum(NamedTuple):
    """Momentum that at most halves the noise count, which recovers very slowly from near 0."""

    inner: Accelerator

    @property
    def em_statistics(self) -> SufficientStatistics:
        return self.inner.em_statistics

    @property
    def extrapolated(self) -> Array:
        return self.inner.extrapolated

    def propose_step(self, backend: Backend, iterate: Iterate) -> Proposal:
        statistics, inner, *progress = self.inner.propose_step(backend, iterate)
        total_weight = cast(MaximumLikelihoodMStep, iterate.m_step).total_weight
        model_total_weight = broadcast_to_models(backend, total_weight, statistics.counts.shape[0])
        statistics = reserve_noise_count(
            backend,
            statistics,
            model_total_weight,
            compute_noise_counts(backend, inner.em_statistics, model_total_weight) / 2,
        )
        return Proposal(statistics, _NoiseMomentum(inner), *progress)

    def suspend_extrapolation(self, backend: Backend, model_mask: Array) -> "_NoiseMomentum":
        return _NoiseMomentum(self.inner.suspend_extrapolation(backend, model_mask))

    def reset_history(self, backend: Backend, model_mask: Array) -> "_NoiseMomentum":
        return _NoiseMomentum(self.inner.reset_history(backend, model_mask))


def _create_accelerator(plan: FitPlan, statistics: SufficientStatistics) -> Accelerator | None:
    """Create momentum. The L-BFGS gradient, the change in statistics, would omit the noise."""
    momentum = create_momentum(plan, statistics)
    return momentum and _NoiseMomentum(momentum)


@dataclass(frozen=True)
class UniformNoise(Extension):
    """Adds a component that is uniform over the data's bounding box."""

    density: float | None = None
    """If None, the reciprocal of the volume that `compute_noise_box` estimates."""
    priority = 4

    @property
    def supports_column_reduction(self) -> bool:  # type: ignore[override]
        return self.density is None

    def count_parameters(self, settings: FitSettings, d: int) -> int:
        return N_NOISE_PARAMETERS

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        structure = plan.family.structure
        spherical = structure.is_spherical and bool(plan.data.has_constant.any())
        data, box = compute_noise_box(
            plan.data, self.density, settings.reg_covar, spherical, structure.is_dense
        )
        plan = plan.replace_m_step(total_weight=data.total_weight).replace_initializer(
            create_starts=create_trimmed_starts,
            create_from_means=create_trimmed_start_from_means,
            create_from_labels=create_from_labels_with_noise,
            adjust_starts=reserve_noise_row,
            adjust_parameters=reserve_noise_weight,
        )
        row_terms = (NoiseTerm(box), *plan.row_terms)
        return replace(plan, data=data, row_terms=row_terms, create_accelerator=_create_accelerator)
