"""Components that have parameters and statistics besides those of a Gaussian.

The solver and the search treat the two classes here as their base classes, and so carry the extras
without reading them. An extension supplies:

- `ExtraParameters`, which wrap the Gaussian kernel in one that returns `ExtendedStatistics`;
- `MaximumLikelihoodMStep.extras_step`, which estimates them from those statistics;
- `Initializer.complete_statistics`, which adds the extras to each start;
- an accelerator that extrapolates every array of the statistics, such as `Momentum`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from .._backend import Array, Backend, DType
from .parameters import MixtureParameters, SufficientStatistics
from .structure import CovarianceStructure


class ExtraParameters(Protocol):
    """A named tuple of arrays whose first axis indexes models, such as degrees of freedom.

    `Any` stands for the `Kernel` and `Task` of the layers above.
    """

    def build_kernel(
        self,
        backend: Backend,
        model: MixtureParameters,
        gaussian_class: Any,
        build_gaussian: Callable[[MixtureParameters], Any],
        dtype: DType,
    ) -> Any:
        """Build the kernel of `model`. `build_gaussian` builds the selected `gaussian_class`."""

    def extend_task(self, task: Any, itemsize: int) -> Any:
        """Add that kernel's working memory and preparation to the Gaussian kernel's `task`."""


class _ParameterFields(NamedTuple):
    structure: CovarianceStructure
    log_weights: Array
    means: Array
    covariances: Array
    precisions_cholesky: Array
    extras: ExtraParameters


class ExtendedParameters(_ParameterFields, MixtureParameters):  # type: ignore[misc]
    """The parameters of B mixtures, and their `extras`."""

    @classmethod
    def from_gaussian(cls, gaussian: MixtureParameters, extras: ExtraParameters) -> Self:
        return cls(*gaussian[:5], extras)


class _StatisticsFields(NamedTuple):
    structure: CovarianceStructure
    counts: Array
    means: Array
    scatter: Array
    extras: Array
    """(B, k, p): averages over each component's rows, such as the frequencies of categories."""


class ExtendedStatistics(_StatisticsFields, SufficientStatistics):  # type: ignore[misc]
    """Gaussian statistics, and `extras` that scale and merge as the means do."""

    @classmethod
    def from_gaussian(cls, gaussian: SufficientStatistics, extras: Array) -> Self:
        return cls(*gaussian[:4], extras)

    def copy_extras_to(
        self, backend: Backend, target: SufficientStatistics, indices: Array
    ) -> SufficientStatistics:
        return self.from_gaussian(target, backend.take(self.extras, indices, axis=1))

    def select_components(self, backend: Backend, indices: Array) -> SufficientStatistics:
        xp, (model_count, k, p) = backend.xp, self.extras.shape
        flat_indices = xp.reshape(indices + k * backend.arange(model_count)[:, None], (-1,))
        extras = backend.take(xp.reshape(self.extras, (-1, p)), flat_indices)
        return self.from_gaussian(
            super().select_components(backend, indices), xp.reshape(extras, (*indices.shape, p))
        )

    def merge_with(self, backend: Backend, other: SufficientStatistics) -> SufficientStatistics:
        assert isinstance(other, ExtendedStatistics)
        merged = super().merge_with(backend, other)
        fraction = other.counts / backend.xp.where(merged.counts > 0, merged.counts, 1.0)
        return self.from_gaussian(
            merged, self.extras + fraction[..., None] * (other.extras - self.extras)
        )
