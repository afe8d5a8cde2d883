"""Kernel selection for factor covariances."""

from dataclasses import dataclass

from ..._kernels.base import Kernel
from ..._kernels.centered import CenteredKernel
from ..._kernels.selection import KernelSelector
from ..._model.families import CovarianceFamily
from ..._model.structure import CovarianceStructure
from ..missing.kernels import DiagonalMissingKernel
from .kernels import CenteredFactorKernel, WoodburyKernel
from .missing_kernel import FactorMissingKernel


@dataclass(frozen=True)
class FactorKernelSelector(KernelSelector):
    has_missing: bool = False

    @property
    def supports_grouping(self) -> bool:  # type: ignore[override]
        return not self.has_missing

    def get_fast_kernel(
        self, structure: CovarianceStructure, n_components: float, d: int
    ) -> type[Kernel] | None:
        return None if self.has_missing else WoodburyKernel

    def get_stable_kernel(self, structure: CovarianceStructure) -> type[Kernel]:
        if not structure.is_low_rank:
            # The initial statistics of a start are diagonal.
            return DiagonalMissingKernel if self.has_missing else CenteredKernel
        return FactorMissingKernel if self.has_missing else CenteredFactorKernel

    def count_row_operations(self, family: CovarianceFamily, d: int) -> float:
        return family.count_row_operations(d) * (10 if self.has_missing else 1)
