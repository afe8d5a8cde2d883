"""Fixed parameters, and the constrained M-step for the free ones."""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._model.families import CovarianceFamily
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import expand_dims_like

_FREE_COVARIANCE_WEIGHT = 1e-10
"""The weight of the free covariances in parameters that they share with a fixed one.

It only determines what the fixed covariance does not, such as the orientation if that is spherical.
"""
MAX_PARTIAL_WEIGHT = 1 - 1e-6
"""Fixed weights with a larger sum are proportions of the weight that the noise leaves."""


class FixedParameter(NamedTuple):
    """The weights, means or covariances, with a batch size of 1."""

    mask: Array
    """(1, k): True for the fixed components; (1, 1) for a tied covariance."""
    values: Array


class ParameterConstraints(NamedTuple):
    """The fixed parameters. A field is None if it is free in every component."""

    weights: FixedParameter | None = None
    means: FixedParameter | None = None
    covariances: FixedParameter | None = None

    def count_fixed_parameters(
        self, family: CovarianceFamily, k: int, d: int, has_noise: bool
    ) -> int:
        """Count the parameters of `family` that are fixed. The masks must be NumPy arrays."""
        n_weights, n_means, n_covariances = (
            int(parameter.mask.sum()) if parameter else 0 for parameter in self
        )
        can_fix_noise = (
            has_noise
            and self.weights is not None
            and self.weights.values.sum() <= MAX_PARTIAL_WEIGHT
        )
        # The last weight is determined by the others.
        count = min(n_weights, k - 1 + can_fix_noise) + n_means * d
        if n_covariances:
            # A fixed covariance also fixes the parameters that all components share.
            count += family.count_parameters(n_covariances, d) - n_covariances * (d + 1) + 1
        return count

    def adjust_statistics(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> SufficientStatistics:
        """Substitute the fixed means, and recenter the scatter on them."""
        if self.means is None:
            return statistics
        structure, counts = statistics.structure, statistics.counts
        means = backend.xp.where(self.means.mask[..., None], self.means.values, statistics.means)
        offsets = statistics.means - means
        offset_scatter = structure.outer(counts[..., None] * offsets, offsets)
        if structure.is_tied:
            offset_scatter = backend.xp.sum(offset_scatter, axis=1, keepdims=True)
        return statistics._replace(means=means, scatter=statistics.scatter + offset_scatter)

    def estimate_weights(self, backend: Backend, counts: Array, background: Array | None) -> Array:
        """Divide the free weight among the free components and `background` (B, 1) by count."""
        xp = backend.xp
        free_counts = counts if self.weights is None else xp.where(self.weights.mask, 0.0, counts)
        total_count = xp.sum(free_counts, axis=1, keepdims=True)
        weights = free_counts / (total_count if background is None else total_count + background)
        if self.weights is None:
            return weights
        mask, values = self.weights
        fixed_weight = xp.sum(xp.where(mask, values, 0.0))
        if background is not None:
            gaussian_count = xp.sum(counts, axis=1, keepdims=True)
            gaussian_weight = gaussian_count / (gaussian_count + background)
            values = xp.where(fixed_weight > MAX_PARTIAL_WEIGHT, gaussian_weight * values, values)
        return xp.where(mask, values, weights * xp.abs(1 - fixed_weight))

    def constrain_covariances(
        self,
        backend: Backend,
        family: CovarianceFamily,
        covariances: Array,
        counts: Array,
        previous: Array | None,
    ) -> Array:
        """Apply `family.constrain`. Fixed covariances set a shared volume, shape or orientation."""
        if self.covariances is None:
            return family.constrain_covariances(backend, covariances, counts, previous)
        xp, (mask, values) = backend.xp, self.covariances
        fixed_mask = family.structure.expand_scalars(mask)
        component_weights = xp.where(
            mask, 1.0, _FREE_COVARIANCE_WEIGHT * counts / xp.sum(counts, axis=1, keepdims=True)
        )
        constrained = family.constrain_covariances(
            backend, xp.where(fixed_mask, values, covariances), component_weights, previous
        )
        return xp.where(fixed_mask, values, constrained)

    def mask_covariances(self, backend: Backend, values: Array) -> Array:
        if self.covariances is None:
            return values
        return backend.xp.where(expand_dims_like(self.covariances.mask, values), 0.0, values)
