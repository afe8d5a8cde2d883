"""Choose the fastest kernel and precision whose rounding error is acceptable."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, DType
from .._dataset.blocks import Call, Task
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters
from .._model.structure import CovarianceStructure
from .base import Kernel
from .blocked import BlockedFullKernel
from .centered import CenteredKernel
from .expanded import DiagonalKernel, FullKernel, SphericalKernel, TiedKernel
from .group_centered import (
    ComponentMoments,
    GroupCenteredKernel,
    GroupingPlan,
    estimate_single_group_cost,
    plan_component_groups,
)

_MIN_GROUPING_WORK = 2**19
"""Rows × components × features. Below this, planning groups would take longer than the pass."""


def estimate_cancellation(
    backend: Backend, precisions: Array, variances: Array, offsets: Array
) -> Array:
    """Compute the maximum of Σ_j P_jj (offset_j² + Σ_jj) over each model's components, (B,).

    This is the magnitude of the terms that cancel when a density or a covariance is computed about
    an origin at `offsets` from the means. Times the machine epsilon, it estimates the absolute
    error of the log-density and the relative error of the covariance.
    """
    return backend.xp.max(backend.dot_rows(precisions, offsets * offsets + variances), axis=1)


class KernelConfig(NamedTuple):
    """A kernel and the precision to run it in."""

    kernel: type[Kernel]
    dtype: DType
    plan: GroupingPlan | None = None
    """Set only for `GroupCenteredKernel`."""
    centers_tiles: bool = False
    """Whether a truncated pass centers each tile of rows, and sums about the components' means."""

    def get_origins(self, model: MixtureParameters) -> Array | None:
        """Return the origin of each component's sums, or None for the data's center."""
        if self.plan is not None:
            return self.plan.origins
        return model.means if self.kernel.is_centered or self.centers_tiles else None

    def build_kernel(
        self, backend: Backend, model: MixtureParameters, center: Array, origins: Array | None
    ) -> Kernel:
        if model.extras is not None:
            build_gaussian = partial(self.build_kernel, backend, center=center, origins=origins)
            return model.extras.build_kernel(
                backend, model, self.kernel, build_gaussian, self.dtype
            )
        if self.plan is not None:
            return GroupCenteredKernel.from_plan(backend, model, self.plan, self.dtype)
        return backend.jit_compile(self.kernel.from_parameters)(
            backend, model, center, origins, self.dtype
        )

    def build_task(
        self, backend: Backend, model: MixtureParameters, center: Array, run: Call
    ) -> Task:
        kernel = self.kernel if self.plan is None else self.plan.groups[0].kernel
        task = self._build_base_task(backend, model.means.shape, center, run)
        if model.extras is not None:
            task = model.extras.extend_task(task, backend.get_itemsize(self.dtype))
        return kernel.reserve_memory(task, model, center.shape[0])

    def _build_base_task(
        self, backend: Backend, shape: tuple[int, int, int], center: Array, run: Call
    ) -> Task:
        if self.plan is None:
            return self.kernel.build_task(backend, shape, center, self.dtype, run)
        working_size, sum_size = self.plan.get_buffer_sizes(shape[2])
        prepare = Call(GroupCenteredKernel.prepare_blocks, (center, self.dtype))
        return Task(
            run,
            backend.get_itemsize(self.dtype) * working_size,
            prepare,
            fixed_bytes=16 * shape[1] * sum_size,
        )


def compute_rounding_tolerance(backend: Backend, dtype: DType, d: int, n: float = 1) -> float:
    """Return the rounding tolerance for `dtype`, well below the standard error from n rows.

    It grows as √d, because the features' errors add in quadrature while `cancellation` sums them.
    """
    return min(2.5e-4 if dtype == backend.xp.float32 else 3e-10, 0.2 / math.sqrt(n)) * math.sqrt(d)


class KernelSelector:
    """Selects kernels for complete, exact rows. Extensions subclass it for other cases."""

    supports_grouping = True
    """Whether its kernels can run on subsets of the components, as grouping and truncation need."""
    supports_truncation = True
    """False rules out truncation even if `supports_grouping`."""

    def get_fast_kernel(
        self, structure: CovarianceStructure, n_components: float, d: int
    ) -> type[Kernel] | None:
        """Return the fastest kernel, if any, given the number of `components` per row."""
        if not structure.is_dense:
            return SphericalKernel if structure.is_spherical else DiagonalKernel
        if structure.is_tied:
            return TiedKernel
        # Building the quadratic features costs about d²/2 per row, for any component count.
        return FullKernel if d <= max(6, min(48, 2.5 * n_components)) else BlockedFullKernel

    def get_stable_kernel(self, structure: CovarianceStructure) -> type[Kernel]:
        """Return the kernel whose accuracy does not depend on the locations of the components."""
        return CenteredKernel

    def count_row_operations(self, family: CovarianceFamily, d: int) -> float:
        """Count the multiplications per row and component, at the speed of a matrix product."""
        return family.count_row_operations(d)

    def select_stable_kernel(
        self, backend: Backend, structure: CovarianceStructure
    ) -> KernelConfig:
        return KernelConfig(self.get_stable_kernel(structure), backend.accumulation_dtype)

    def select_fastest_kernel(
        self,
        backend: Backend,
        structure: CovarianceStructure,
        n_components: float,
        d: int,
        dtype: DType,
        cancellation: float,
        tolerance: float,
    ) -> KernelConfig:
        """Select the fastest kernel and precision whose rounding error is within `tolerance`."""
        if (kernel := self.get_fast_kernel(structure, n_components, d)) is not None:
            for precision in (dtype, backend.accumulation_dtype):
                has_full_precision = (
                    precision == backend.accumulation_dtype or backend.has_exact_float32()
                )
                if (
                    has_full_precision
                    and backend.get_epsilon(precision) * cancellation <= tolerance
                ):
                    return KernelConfig(kernel, precision)
        return self.select_stable_kernel(backend, structure)

    def select_tiled_kernel(
        self,
        backend: Backend,
        untiled: KernelConfig,
        structure: CovarianceStructure,
        shape: tuple[int, int],
        dtype: DType,
        cancellations: tuple[float, Array],
        tolerance: float,
    ) -> KernelConfig:
        """Select per-tile centers for a truncated pass, if that is faster than `untiled`.

        `shape` is (k, d). `cancellations` are about the data's center, and about the tiles' (1,).
        """
        if structure.is_tied or (untiled.dtype == dtype and not untiled.kernel.is_centered):
            return untiled
        # The first term keeps the coefficients of a distant candidate far from overflow.
        cancellation = np.maximum(
            backend.get_epsilon(backend.xp.float32) * cancellations[0],
            backend.to_host(cancellations[1])[0],
        )
        tiled = self.select_fastest_kernel(
            backend, structure, *shape, dtype, float(cancellation), tolerance
        )
        if tiled == untiled or tiled.kernel.is_centered:
            return untiled
        return tiled._replace(centers_tiles=True)

    def select_grouped_kernel(
        self,
        backend: Backend,
        ungrouped: KernelConfig,
        parameters: MixtureParameters,
        n: float,
        dtype: DType,
        tolerance: float,
    ) -> KernelConfig:
        """Select per-group centers for n rows of `dtype`, if that is faster than `ungrouped`.

        `parameters` holds one mixture, before and possibly after an iteration.
        """
        structure, (_, k, d) = parameters.structure, parameters.means.shape
        is_fast = ungrouped.dtype == dtype and not ungrouped.kernel.is_centered
        if (
            is_fast
            or structure.is_tied
            or backend.is_jit_compiled
            or n * k * d < _MIN_GROUPING_WORK
        ):
            return ungrouped
        kernel = self.get_fast_kernel(structure, k, d)
        if kernel is None or not self.supports_grouping:
            return ungrouped
        moments, kernels = (
            ComponentMoments.from_parameters(backend, parameters),
            (kernel, self.get_stable_kernel(structure)),
        )
        for precision in dict.fromkeys(
            (
                dtype if backend.has_exact_float32() else backend.accumulation_dtype,
                backend.accumulation_dtype,
            )
        ):
            if precision == backend.accumulation_dtype and not ungrouped.kernel.is_centered:
                break
            plan = plan_component_groups(
                backend,
                kernels,
                precision,
                moments,
                structure,
                tolerance / backend.get_epsilon(precision),
            )
            if plan and (
                precision == backend.accumulation_dtype or plan.cost < estimate_single_group_cost(k)
            ):
                return KernelConfig(GroupCenteredKernel, precision, plan)
        return ungrouped


DEFAULT_KERNELS = KernelSelector()
