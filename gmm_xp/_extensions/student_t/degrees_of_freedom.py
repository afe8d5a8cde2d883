"""The degrees of freedom ν: the extra parameters of Student-t components, and their update.

EM's own update of ν needs hundreds of iterations, so each E-step proposes one bounded Newton step
on the observed likelihood. The only extra statistic is the proposed log ν.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..._backend import Array, Backend, DType
from ..._dataset.blocks import Task
from ..._kernels.base import Kernel
from ..._kernels.expanded import TiedKernel
from ..._model.extras import ExtendedStatistics
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..missing.kernels import (
    DenseMissingKernel,
    DiagonalMissingKernel,
    ExpandedDiagonalMissingKernel,
)
from .kernels import RadialSums, StudentTKernel, TiedStudentTKernel
from .missing_kernels import DenseMissingStudentTKernel, DiagonalMissingStudentTKernel
from .special import compute_normalizer_derivatives

MIN_ESTIMATE = 1.0
"""The Cauchy distribution. As ν falls to 0, a component can collapse onto any single row."""

MAX_ESTIMATE_PER_FEATURE = 200.0
"""At ν = 200 d, the Kullback-Leibler divergence from a Gaussian is under 1e-4 for every d."""

MAX_FINITE = 1e20
"""Stands for an infinite ν, from which it differs by less than the rounding error."""

_MAX_RELATIVE_STEP = 2 / 3
"""Of 1/ν, in one iteration."""

_ARRAYS_PER_ROW = 3
"""The number of (B, k, m) arrays that a Student-t kernel holds besides the Gaussian kernel's."""

_WRAPPERS: dict[type[Kernel], type[StudentTKernel]] = {
    TiedKernel: TiedStudentTKernel,
    DenseMissingKernel: DenseMissingStudentTKernel,
    DiagonalMissingKernel: DiagonalMissingStudentTKernel,
    ExpandedDiagonalMissingKernel: DiagonalMissingStudentTKernel,
}


class DegreesOfFreedom(NamedTuple):
    """Fixed degrees of freedom. The subclasses estimate them."""

    values: Array
    """(B, k), finite."""
    rank: Array
    """(B, 1): an upper bound on the dimension p. Constant and collinear columns add nothing to a
    distance, so counting them would bias ν and the scales."""

    @property
    def is_large(self) -> bool:
        """Whether a value may exceed the upper bound of the estimates."""
        return False

    def build_kernel(
        self,
        backend: Backend,
        model: MixtureParameters,
        gaussian_class: type[Kernel],
        build_gaussian: Callable[[MixtureParameters], Kernel],
        dtype: DType,
    ) -> Kernel:
        wrapper = _WRAPPERS.get(gaussian_class, StudentTKernel)
        gaussian, log_peaks, totals = backend.jit_compile(wrapper.prepare_arrays)(
            backend, model, dtype
        )
        return wrapper(build_gaussian(gaussian), log_peaks, totals, self.is_large)

    def extend_task(self, task: Task, itemsize: int) -> Task:
        model_count, k = self.values.shape
        return task._replace(
            row_bytes=task.row_bytes + _ARRAYS_PER_ROW * itemsize * model_count * k
        )

    def propose_values(self, backend: Backend, sums: RadialSums) -> Array:
        """Propose the next ν, (B, k)."""
        return self.values

    def compute_statistics(
        self, backend: Backend, weighted: SufficientStatistics, sums: RadialSums
    ) -> ExtendedStatistics:
        """Convert the statistics of the rows, `weighted` by r·u, to those of the M-step.

        Dividing the scatter by the mean of u is parameter-expanded EM (Liu, Rubin and Wu 1998),
        which has the same fixed points and converges much faster.
        """
        xp, structure, dof = backend.xp, weighted.structure, self.values
        counts, proposed = xp.sum(sums.counts, axis=2), self.propose_values(backend, sums)
        # To first order, this is how the most likely scale changes with ν.
        growth = (proposed / dof) ** (2 / (xp.sqrt(dof * proposed) + self.rank))
        numerators, denominators = dof * counts * growth, dof * weighted.counts
        if structure.is_tied:
            numerators, denominators = (
                xp.sum(a, axis=1, keepdims=True) for a in (numerators, denominators)
            )
        factors = numerators / xp.where(denominators > 0, denominators, 1.0)
        scatter = weighted.scatter * structure.expand_scalars(factors)
        return ExtendedStatistics(
            structure, counts, weighted.means, scatter, xp.log(proposed)[..., None]
        )


class _LargeDegreesOfFreedom(DegreesOfFreedom):
    @property
    def is_large(self) -> bool:
        return True


def select_fixed_class(max_value: float, rank: int) -> type[DegreesOfFreedom]:
    """Select the class for fixed degrees of freedom of up to `max_value`."""
    is_large = max_value > MAX_ESTIMATE_PER_FEATURE * rank
    return _LargeDegreesOfFreedom if is_large else DegreesOfFreedom


class EstimatedDegreesOfFreedom(DegreesOfFreedom):
    """One estimate for each component."""

    @staticmethod
    def pool_components(backend: Backend, values: Array) -> Array:
        """Sum `values` (B, k) over the components that share an estimate."""
        return values

    @staticmethod
    def clip_values(backend: Backend, values: Array, rank: Array) -> Array:
        values = backend.xp.minimum(values, MAX_ESTIMATE_PER_FEATURE * rank)
        return backend.xp.where(values > MIN_ESTIMATE, values, MIN_ESTIMATE)

    def propose_values(self, backend: Backend, sums: RadialSums) -> Array:
        """Take a Newton step in 1/ν, in which the log-likelihood is quadratic near the Gaussian."""
        xp, dof = backend.xp, self.values
        first, second = (
            backend.dot_rows(sums.counts, terms)
            for terms in compute_normalizer_derivatives(backend, dof[..., None], sums.dimensions)
        )
        gradient = self.pool_components(backend, first + sums.scores)
        curvature = self.pool_components(backend, dof * (second - sums.squared_deficits))
        curvature = xp.maximum(curvature - 2 * gradient, xp.abs(gradient) / _MAX_RELATIVE_STEP)
        step = gradient / xp.where(curvature > 0, curvature, 1.0)
        return self.clip_values(backend, dof / (1 - step), self.rank)


class TiedDegreesOfFreedom(EstimatedDegreesOfFreedom):
    """One estimate for all components."""

    @staticmethod
    def pool_components(backend: Backend, values: Array) -> Array:
        return backend.xp.sum(values, axis=1, keepdims=True)
