"""The fit plan extension for Student-t components."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from ..._backend import Backend
from ..._em.plan import FitPlan
from ..._fit.settings import Extension, FitSettings
from ..._kernels.base import Kernel
from ..._kernels.blocked import BlockedFullKernel
from ..._kernels.selection import KernelSelector
from ..._model.extras import ExtendedStatistics
from ..._model.structure import CovarianceStructure
from ..._preprocessing.column_reduction import count_independent_columns
from .acceleration import create_accelerator
from .degrees_of_freedom import (
    DegreesOfFreedom,
    EstimatedDegreesOfFreedom,
    TiedDegreesOfFreedom,
    select_fixed_class,
)
from .initialization import (
    INITIAL_DEGREES_OF_FREEDOM,
    add_initial_extras,
    create_trimmed_starts,
    ignore_offsets,
    select_rows_without_gross_errors,
)
from .kernels import RowScaledBlockedKernel

DegreesOfFreedomOption = Literal["auto", "tied"] | float


class _DegreesOfFreedomStep(NamedTuple):
    """Converts the proposed log ν of the statistics to valid parameters."""

    option: DegreesOfFreedomOption
    rank: int

    def estimate_extras(self, backend: Backend, statistics: ExtendedStatistics) -> DegreesOfFreedom:
        shape = statistics.counts.shape
        rank = backend.full((shape[0], 1), float(self.rank))
        if not isinstance(self.option, str):
            return select_fixed_class(self.option, self.rank)(
                backend.full(shape, self.option), rank
            )
        cls = TiedDegreesOfFreedom if self.option == "tied" else EstimatedDegreesOfFreedom
        return cls(cls.clip_values(backend, backend.xp.exp(statistics.extras[..., 0]), rank), rank)


class _CompleteRowKernels(KernelSelector):
    """Groups the components, but does not truncate: heavy tails leave few of them negligible."""

    supports_truncation = False

    def get_fast_kernel(
        self, structure: CovarianceStructure, n_components: float, d: int
    ) -> type[Kernel] | None:
        kernel = super().get_fast_kernel(structure, n_components, d)
        return RowScaledBlockedKernel if kernel is BlockedFullKernel else kernel


def count_free_degrees_of_freedom(option: DegreesOfFreedomOption, k: int) -> int:
    return {"auto": k, "tied": 1}[option] if isinstance(option, str) else 0


@dataclass(frozen=True)
class StudentTComponents(Extension):
    """Replaces the Gaussian components. The family then constrains their scale matrices."""

    degrees_of_freedom: DegreesOfFreedomOption
    """A number must be finite."""
    searches_influential_groups: bool = False
    """Whether a group of gross errors that the tails cannot absorb may take a component."""
    priority = 5

    @property
    def nominal_degrees_of_freedom(self) -> float:
        """The fixed ν, or the initial value of an estimated one."""
        option = self.degrees_of_freedom
        return INITIAL_DEGREES_OF_FREEDOM if isinstance(option, str) else option

    def count_parameters(self, settings: FitSettings, d: int) -> int:
        return count_free_degrees_of_freedom(self.degrees_of_freedom, settings.k)

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        rank = count_independent_columns(plan.data, plan.family.structure)
        dof = self.nominal_degrees_of_freedom if self.searches_influential_groups else None
        plan = plan.replace_m_step(
            extras_step=_DegreesOfFreedomStep(self.degrees_of_freedom, rank)
        ).replace_initializer(
            create_starts=create_trimmed_starts,
            complete_statistics=add_initial_extras,
            select_search_rows=partial(select_rows_without_gross_errors, kept_groups_dof=dof),
        )
        kernels = plan.kernels if plan.data.has_missing else _CompleteRowKernels()
        data = replace(plan.data, discount_offsets=ignore_offsets)
        return replace(plan, data=data, kernels=kernels, create_accelerator=create_accelerator)
