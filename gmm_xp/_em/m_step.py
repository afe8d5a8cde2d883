"""The M-step: from sufficient statistics to the next parameters."""

from typing import Any, NamedTuple, Protocol, Self, cast

from .._backend import Array, Backend, NumPyArray
from .._dataset.dataset import Dataset
from .._kernels.e_step import EStepResult
from .._model.extras import ExtendedParameters, ExtendedStatistics
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models, tree_take
from .._model.structure import StaticNode
from .._regularization.terms import DequantizationFloor, Regularization, VarianceFloor
from .state import EMState


class Constraints(StaticNode):
    """The absence of constraints. An extension's named tuple with these methods replaces it."""

    def adjust_statistics(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> SufficientStatistics:
        """Return the statistics, centered on the constrained means."""
        return statistics

    def estimate_weights(self, backend: Backend, counts: Array, background: Array | None) -> Array:
        """Estimate the weights (B, k). `background` (B, 1) is a background component's count."""
        total = backend.xp.sum(counts, axis=1, keepdims=True)
        return counts / (total if background is None else total + background)

    def constrain_covariances(
        self,
        backend: Backend,
        family: CovarianceFamily,
        covariances: Array,
        counts: Array,
        previous: Array | None,
    ) -> Array:
        """Return the most likely permitted covariances, given the unconstrained ones."""
        return family.constrain_covariances(backend, covariances, counts, previous)

    def mask_covariances(self, backend: Backend, values: Array) -> Array:
        """Set `values` (B, k, ...) to 0 for the covariances that the M-step cannot change."""
        return values


class ExtrasMStep(Protocol):
    """A named tuple that estimates the components' parameters besides the Gaussian ones."""

    def estimate_extras(self, backend: Backend, statistics: ExtendedStatistics) -> Any:
        """Estimate the `ExtraParameters`."""


class MStep(Protocol):
    """A named tuple that estimates parameters, and defines the objective that EM raises."""

    @property
    def family(self) -> CovarianceFamily: ...

    @property
    def constraints(self) -> Constraints: ...

    @property
    def floor(self) -> VarianceFloor | None: ...

    def _replace(self, *, floor: VarianceFloor | None) -> "MStep": ...

    def estimate_parameters(
        self,
        backend: Backend,
        statistics: SufficientStatistics,
        regularization: Regularization,
        previous: MixtureParameters | None,
    ) -> MixtureParameters:
        """Estimate the parameters."""

    def compute_bound(
        self,
        backend: Backend,
        expectation: EStepResult,
        regularization: Regularization,
        parameters: MixtureParameters,
    ) -> Array:
        """Compute the total lower bound (B,), from an E-step with `parameters`."""

    def compute_weights(self, backend: Backend, state: EMState) -> Array:
        """Compute the reported mixing weights (B, k)."""

    def compute_intensities(self, backend: Backend, state: EMState) -> Array:
        """Compute the fraction (B, k) of each covariance that its rows do not determine."""

    def bind_dataset(self, data: Dataset, set_indices: NumPyArray | None = None) -> "MStep":
        """Return this M-step for a sample of the rows, or for a subset of the data sets."""


class MaximumLikelihoodMStep(NamedTuple):
    """Maximum likelihood within a covariance family, with optional regularization."""

    family: CovarianceFamily
    constraints: Constraints = Constraints()
    floor: VarianceFloor | None = None
    total_weight: Array | None = None
    """(g,): the total row weight, if a background component has the remaining mixing weight."""
    extras_step: ExtrasMStep | None = None
    """If set, the statistics must be `ExtendedStatistics`."""

    def regularize_covariances(
        self, backend: Backend, statistics: SufficientStatistics, regularization: Regularization
    ) -> tuple[Array, Array]:
        """Estimate each covariance before the family's constraint, and its total count.

        A ridge is added to dense covariances, and is a lower bound for diagonal ones.
        """
        structure, (ridge, shrinkage) = statistics.structure, regularization
        counts, scatter = statistics.compute_scatter_counts(backend), statistics.scatter
        if shrinkage is not None:
            counts, scatter = counts + shrinkage.counts, scatter + shrinkage.scatter
        covariances = scatter / structure.expand_scalars(counts)
        if ridge is not None and structure.is_dense:
            amounts = ridge.compute_amounts(backend, structure.diagonal(backend, covariances))
            covariances += structure.from_diagonal(backend, amounts)
        elif ridge is not None:
            covariances = backend.xp.maximum(covariances, ridge.absolute[:, None, :])
        if self.floor is not None:
            covariances = self.floor.raise_covariances(backend, statistics, covariances)
        return covariances, counts

    def estimate_parameters(
        self,
        backend: Backend,
        statistics: SufficientStatistics,
        regularization: Regularization,
        previous: MixtureParameters | None,
    ) -> MixtureParameters:
        xp, constraints, shrinkage = backend.xp, self.constraints, regularization.shrinkage
        statistics = constraints.adjust_statistics(backend, statistics)
        estimates, counts = self.regularize_covariances(backend, statistics, regularization)
        covariances = constraints.constrain_covariances(
            backend,
            self.family,
            estimates,
            counts,
            None if previous is None else previous.covariances,
        )
        if isinstance(self.floor, DequantizationFloor) and covariances is not estimates:
            raised = self.floor.raise_covariances(backend, statistics, covariances)
            covariances = covariances + constraints.mask_covariances(backend, raised - covariances)
        counts, background = statistics.counts, None
        if shrinkage is not None:
            counts = xp.maximum(counts, shrinkage.min_counts)
        if self.total_weight is not None:
            total = broadcast_to_models(backend, self.total_weight, counts.shape[0])
            background = compute_remainder(backend, total, statistics.counts)[:, None]
            # If the background takes every row, the Gaussians' weights must not round to 0.
            counts = xp.maximum(
                counts, backend.get_epsilon(backend.accumulation_dtype) * background
            )
        log_weights = xp.log(constraints.estimate_weights(backend, counts, background))
        parameters = MixtureParameters.from_covariances(
            backend, statistics.structure, log_weights, statistics.means, covariances
        )
        if self.extras_step is None:
            return parameters
        extras = self.extras_step.estimate_extras(backend, cast(ExtendedStatistics, statistics))
        return ExtendedParameters.from_gaussian(parameters, extras)

    def compute_bound(
        self,
        backend: Backend,
        expectation: EStepResult,
        regularization: Regularization,
        parameters: MixtureParameters,
    ) -> Array:
        return expectation.log_likelihood

    def compute_weights(self, backend: Backend, state: EMState) -> Array:
        return backend.xp.exp(state.parameters.log_weights)

    def compute_intensities(self, backend: Backend, state: EMState) -> Array:
        statistics, shrinkage = state.statistics, state.regularization.shrinkage
        zeros = backend.full(statistics.counts.shape, 0.0)
        if shrinkage is None:
            return zeros
        return zeros + shrinkage.counts / (
            shrinkage.counts + statistics.compute_scatter_counts(backend)
        )

    def bind_dataset(self, data: Dataset, set_indices: NumPyArray | None = None) -> Self:
        floor = self.floor
        if set_indices is not None and floor is not None and floor.minimum.shape[0] > 1:
            floor = tree_take(data.backend, floor, set_indices)
        total_weight = None if self.total_weight is None else data.total_weight
        return self._replace(floor=floor, total_weight=total_weight)


def compute_remainder(backend: Backend, total: Array | float, counts: Array) -> Array:
    """Compute `total` minus the sum of `counts` (B, k), kept positive since EM cannot raise 0."""
    remainder, minimum = (
        total - backend.xp.sum(counts, axis=1),
        total * backend.get_epsilon(backend.accumulation_dtype),
    )
    return backend.xp.where(remainder > minimum, remainder, minimum)
