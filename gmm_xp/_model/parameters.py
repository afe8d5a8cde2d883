"""The parameters of a batch of mixtures, and the statistics that they are estimated from."""

import math
from typing import Any, NamedTuple

from .._backend import Array, Backend, get_backend
from .structure import DENSE, TIED, CovarianceStructure

LOG_2PI = math.log(2 * math.pi)


class MixtureParameters(NamedTuple):
    """The parameters of B mixtures, in the form that an E-step needs."""

    structure: CovarianceStructure
    log_weights: Array
    """(B, k). Not necessarily normalized, because variational Bayes adds its offsets here."""
    means: Array
    """(B, k, d)."""
    covariances: Array
    precisions_cholesky: Array

    @property
    def extras(self) -> Any:
        """The parameters besides the Gaussian ones, if any. See `ExtendedParameters`."""
        return None

    @classmethod
    def from_covariances(
        cls,
        backend: Backend,
        structure: CovarianceStructure,
        log_weights: Array,
        means: Array,
        covariances: Array,
    ) -> "MixtureParameters":
        """Compute the precision factors, which are NaN for a non-positive-definite covariance."""
        return cls(
            structure,
            log_weights,
            means,
            covariances,
            structure.compute_precision_cholesky(backend, covariances),
        )

    def compute_variances(self, backend: Backend) -> Array:
        return self.structure.diagonal(backend, self.covariances)

    def compute_precision_diagonals(self, backend: Backend) -> Array:
        """Compute diag(Σ⁻¹): the reciprocal of each feature's variance given all the others."""
        return self.structure.compute_precision_diagonal(backend, self.precisions_cholesky)

    def compute_log_cholesky_diagonals(self, backend: Backend) -> Array:
        """Compute the log diagonals of the precision factors, which sum to −½ log|Σ|."""
        return self.structure.compute_log_diagonal(backend, self.precisions_cholesky)

    def compute_log_peak_densities(self, backend: Backend) -> Array:
        """Compute the log of each component's weighted density at its mean, (B, k)."""
        constant = 0.5 * self.means.shape[-1] * LOG_2PI
        return self.log_weights + (
            backend.xp.sum(self.compute_log_cholesky_diagonals(backend), axis=-1) - constant
        )

    def compute_expected_log_joint(
        self, backend: Backend, statistics: "SufficientStatistics"
    ) -> Array:
        """Compute EM's Q function (B,): Σ r log(weight · density) over the rows of `statistics`."""
        xp, structure = backend.xp, self.structure
        precisions = structure.compute_precisions(self.precisions_cholesky)
        offsets = statistics.means - self.means
        squared_distances = backend.dot_rows(structure.matvec(precisions, offsets), offsets)
        terms = xp.where(
            statistics.counts > 0,
            statistics.counts * (self.compute_log_peak_densities(backend) - squared_distances / 2),
            0.0,
        )
        scatter_terms = structure.compute_product_trace(backend, precisions, statistics.scatter)
        return xp.sum(terms, axis=1) - xp.sum(scatter_terms, axis=1) / 2

    def compute_expected_statistics(
        self, backend: Backend, n_rows: Array
    ) -> "SufficientStatistics":
        """Compute the expected sufficient statistics of `n_rows` (B,) draws from each model."""
        weights = backend.xp.exp(self.log_weights)
        counts = weights * (n_rows / backend.xp.sum(weights, axis=1))[:, None]
        statistics = SufficientStatistics(self.structure, counts, self.means, self.covariances)
        scatter = (
            self.structure.expand_scalars(statistics.compute_scatter_counts(backend))
            * self.covariances
        )
        return statistics._replace(scatter=scatter)

    def to_additive(self, backend: Backend) -> "MixtureParameters":
        """Convert to the additive structure, keeping each feature's variance."""
        if (structure := self.structure.additive_structure) == self.structure:
            return self
        return self.from_covariances(
            backend, structure, self.log_weights, self.means, self.compute_variances(backend)
        )

    def to_untied(self, backend: Backend) -> "MixtureParameters":
        """Convert a tied structure to a dense one, whose statistics have per-component scatter."""
        if not self.structure.is_tied:
            return self
        shape = (*self.means.shape, self.means.shape[-1])
        matrices = (
            backend.xp.broadcast_to(m, shape) for m in (self.covariances, self.precisions_cholesky)
        )
        return MixtureParameters(DENSE, self.log_weights, self.means, *matrices)


class SufficientStatistics(NamedTuple):
    """Weighted counts, means, and scatter about those means.

    `+` merges the statistics of two sets of rows.
    """

    structure: CovarianceStructure
    counts: Array
    """(B, k)."""
    means: Array
    """(B, k, d)."""
    scatter: Array
    """Summed over the components if the structure is tied."""

    @classmethod
    def from_sums(
        cls,
        backend: Backend,
        structure: CovarianceStructure,
        origins: Array,
        counts: Array,
        linear_sums: Array,
        quadratic_sums: Array,
    ) -> "SufficientStatistics":
        """Build the statistics from each component's sums of 1, x − origin and its square."""
        shift = linear_sums / backend.xp.where(counts > 0, counts, 1.0)[..., None]
        scatter = structure.center_sums(backend, counts, linear_sums, quadratic_sums)
        # Copy `counts`, which may be a view that would keep the whole array of sums in memory.
        return cls(structure, backend.copy(counts), origins + shift, scatter)

    def compute_scatter_counts(self, backend: Backend) -> Array:
        """Return the total row weight of each scatter matrix."""
        return (
            backend.xp.sum(self.counts, axis=1, keepdims=True)
            if self.structure.is_tied
            else self.counts
        )

    def estimate_covariances(self, backend: Backend) -> Array:
        """Estimate the covariances by maximum likelihood, constrained only by the structure."""
        counts = self.compute_scatter_counts(backend)
        return self.scatter / self.structure.expand_scalars(
            backend.xp.where(counts > 0, counts, 1.0)
        )

    def to_additive(self, backend: Backend) -> "SufficientStatistics":
        """Convert to the additive structure, keeping each feature's variance."""
        if (structure := self.structure.additive_structure) == self.structure:
            return self
        variances = self.structure.diagonal(backend, self.estimate_covariances(backend))
        return self._replace(structure=structure, scatter=self.counts[..., None] * variances)

    def select_components(self, backend: Backend, indices: Array) -> "SufficientStatistics":
        """Gather the components `indices` (B, j) of each model. A tied scatter is unchanged."""
        xp, (model_count, k) = backend.xp, self.counts.shape
        flat_indices = xp.reshape(indices + k * backend.arange(model_count)[:, None], (-1,))

        def gather_components(array: Array) -> Array:
            flat = xp.reshape(array, (model_count * k, *array.shape[2:]))
            return xp.reshape(backend.take(flat, flat_indices), (*indices.shape, *array.shape[2:]))

        scatter = self.scatter if self.structure.is_tied else gather_components(self.scatter)
        return SufficientStatistics(
            self.structure, gather_components(self.counts), gather_components(self.means), scatter
        )

    def copy_extras_to(
        self, backend: Backend, target: "SufficientStatistics", indices: Array
    ) -> "SufficientStatistics":
        """Give the j components of `target` any extras of the components `indices` (j,)."""
        return target

    def to_tied(self, backend: Backend) -> "SufficientStatistics":
        return self._replace(
            structure=TIED, scatter=backend.xp.sum(self.scatter, axis=1, keepdims=True)
        )

    def to_untied(self, backend: Backend) -> "SufficientStatistics":
        """Distribute a tied scatter among the components, in proportion to their counts."""
        if not self.structure.is_tied:
            return self
        scatter = DENSE.expand_scalars(self.counts) * self.estimate_covariances(backend)
        return self._replace(structure=DENSE, scatter=scatter)

    def pool_components(self, backend: Backend) -> "SufficientStatistics":
        """Pool all components into one Gaussian."""
        xp = backend.xp
        structure, counts, means, scatter = self[:4]
        total = xp.sum(counts, axis=1, keepdims=True)
        offsets = means - means[:, :1, :]
        shift = xp.sum(counts[..., None] * offsets, axis=1, keepdims=True) / total[..., None]
        offsets = offsets - shift
        scatter = xp.sum(scatter, axis=1, keepdims=True)
        scatter = (
            scatter
            + structure.compute_gram(backend, (xp.sqrt(counts)[..., None] * offsets).mT)[
                :, None, ...
            ]
        )
        return SufficientStatistics(structure, total, means[:, :1, :] + shift, scatter)

    def scale_weights(self, factor: Array) -> "SufficientStatistics":
        """Multiply the weight of each row by its model's `factor` (B,)."""
        factor = factor[:, None]
        scatter = self.scatter * self.structure.expand_scalars(factor)
        return self._replace(counts=self.counts * factor, scatter=scatter)

    def __add__(self, other: "SufficientStatistics") -> "SufficientStatistics":  # type: ignore[override]
        return self.merge_with(get_backend(self.counts), other)

    def merge_with(self, backend: Backend, other: "SufficientStatistics") -> "SufficientStatistics":
        """Compute the statistics of the union of both sets of rows."""
        counts = self.counts + other.counts
        fraction = other.counts / backend.xp.where(counts > 0, counts, 1.0)
        mean_difference = other.means - self.means
        means = self.means + mean_difference * fraction[..., None]
        # Update from the group with the larger count, to preserve the precision of its mean.
        means = backend.xp.where(
            (fraction > 0.5)[..., None],
            other.means - mean_difference * (1 - fraction)[..., None],
            means,
        )
        scatter = self.structure.merge_scatter(
            backend, (self.scatter, other.scatter), (self.counts, other.counts), mean_difference
        )
        return SufficientStatistics(self.structure, counts, means, scatter)
