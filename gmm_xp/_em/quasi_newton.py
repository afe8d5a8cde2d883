"""Quasi-Newton acceleration of EM.

Measured in standard errors, EM's step is the gradient of the log-likelihood, so EM is steepest
ascent (Jamshidian and Jennrich 1997). L-BFGS learns the curvature from the last few steps. That
gives longer steps, and an estimate of the remaining gain.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import tree_where
from .acceleration import Iterate, Proposal

_HISTORY_SIZE = 12
"""The number of stored curvature pairs. Real data has only a few slow directions at a time."""
_TRUST_RADIUS_FACTOR = 4
"""The trust radius is an accepted step's length times this, or a rejected one's divided by it."""
MIN_CURVATURE = 1e-4
"""The minimum curvature assumed along a step. Unaccelerated EM corresponds to 1."""


class QuasiNewton(NamedTuple):
    """The L-BFGS state of each of B models. Vectors have p entries, in standard errors."""

    steps: Array
    """(B, memory, p), oldest first."""
    gradient_changes: Array
    """The gradient's decrease over each step. Each pair is scaled to an inner product of 1."""
    gradient: Array
    """(B, p), at the last accepted iterate."""
    step: Array
    """(B, p): from the last accepted iterate to the current one."""
    trust_radius: Array
    """(B,): the maximum length of an extrapolation."""
    objective: Array
    """(B,), at the last accepted iterate."""
    extrapolated: Array
    """(B,): whether the current iterate is an extrapolation."""
    em_statistics: SufficientStatistics
    """The statistics of the unaccelerated EM step from the last accepted iterate."""

    @classmethod
    def from_statistics(cls, backend: Backend, statistics: SufficientStatistics) -> "QuasiNewton":
        model_count = statistics.counts.shape[0]
        p = sum(math.prod(array.shape[1:]) for array in statistics[1:])
        empty_history, zero_vectors, zeros = (
            backend.full((model_count, *s), 0.0) for s in ((_HISTORY_SIZE, p), (p,), ())
        )
        return cls(
            empty_history,
            empty_history,
            zero_vectors,
            zero_vectors,
            zeros,
            zeros - math.inf,
            zeros > 0,
            statistics,
        )

    def propose_step(self, backend: Backend, iterate: Iterate) -> Proposal:
        xp = backend.xp
        (parameters, old, _), new = iterate.state, iterate.expectation.statistics
        objective, row_weight = iterate.objective, iterate.get_row_weight(backend)
        accepted = ~self.extrapolated | (objective >= self.objective - iterate.objective_tolerance)
        is_accepted = accepted[:, None]
        gradient = _compute_gradient(backend, parameters, old, new, row_weight)
        steps, gradient_changes = _update_history(backend, self, gradient, is_accepted)
        direction = _compute_lbfgs_direction(backend, steps, gradient_changes, gradient)
        last_length = xp.sqrt(_compute_dot_products(backend, self.step, self.step))
        trust_radius = xp.where(
            is_accepted, _TRUST_RADIUS_FACTOR * last_length, last_length / _TRUST_RADIUS_FACTOR
        )
        extrapolation = direction - gradient
        length = xp.sqrt(_compute_dot_products(backend, extrapolation, extrapolation))
        max_length = xp.maximum(trust_radius, self.trust_radius[:, None])
        is_extrapolating = (
            is_accepted & (length > 0) & (length < xp.inf) & (self.trust_radius[:, None] >= 0)
        )
        extrapolation = xp.where(
            is_extrapolating,
            extrapolation * xp.where(length > max_length, max_length / length, 1.0),
            0.0,
        )
        gradient = xp.where(is_accepted, gradient, self.gradient)
        em_statistics = tree_where(backend, accepted, new, self.em_statistics)
        updated = QuasiNewton(
            steps,
            gradient_changes,
            gradient,
            gradient + extrapolation,
            xp.where(is_extrapolating, max_length, trust_radius)[:, 0],
            xp.where(accepted, objective, self.objective),
            is_extrapolating[:, 0],
            em_statistics,
        )
        statistics = tree_where(
            backend,
            updated.extrapolated,
            _apply_step(backend, parameters, em_statistics, extrapolation, row_weight),
            em_statistics,
        )
        remaining_gain = _compute_dot_products(backend, gradient, direction)[:, 0] / 2
        return Proposal(statistics, updated, accepted, remaining_gain)

    def transfer_curvature(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> "QuasiNewton":
        """Restart at `statistics` of a larger sample. In standard errors, the curvature is
        equal."""
        initial = self.from_statistics(backend, statistics)
        return initial._replace(
            steps=self.steps,
            gradient_changes=self.gradient_changes,
            trust_radius=initial.trust_radius + math.inf,
        )

    def record_step(
        self,
        backend: Backend,
        parameters: MixtureParameters,
        start: SufficientStatistics,
        end: SufficientStatistics,
        row_weight: Array,
    ) -> "QuasiNewton":
        """Record the step from `start` to `end`, which replaces the proposed step."""
        return self._replace(step=_compute_gradient(backend, parameters, start, end, row_weight))

    def suspend_extrapolation(self, backend: Backend, model_mask: Array) -> "QuasiNewton":
        return self._replace(trust_radius=backend.xp.where(model_mask, -1.0, self.trust_radius))

    def reset_history(self, backend: Backend, model_mask: Array) -> "QuasiNewton":
        return tree_where(
            backend, model_mask, self.from_statistics(backend, self.em_statistics), self
        )


def _compute_gradient(
    backend: Backend,
    parameters: MixtureParameters,
    old: SufficientStatistics,
    new: SufficientStatistics,
    row_weight: Array,
) -> Array:
    """Compute the gradient (B, p): EM's step from `old` to `new`, in standard errors."""
    xp, structure = backend.xp, parameters.structure
    mean_scale, covariance_scale = _compute_inverse_standard_errors(backend, old, row_weight)
    covariance_change = structure.transform_covariances(
        new.estimate_covariances(backend) - old.estimate_covariances(backend),
        parameters.precisions_cholesky,
    )
    blocks = (
        2 * (xp.sqrt(new.counts) - xp.sqrt(old.counts)),
        structure.transform_vectors(new.means - old.means, parameters.precisions_cholesky)
        * mean_scale,
        covariance_change * covariance_scale,
    )
    return xp.concat([xp.reshape(block, (block.shape[0], -1)) for block in blocks], axis=1)


def _compute_inverse_standard_errors(
    backend: Backend, statistics: SufficientStatistics, row_weight: Array
) -> tuple[Array, Array]:
    """Compute the inverse standard errors of the whitened means and covariances."""
    half_counts = (statistics.compute_scatter_counts(backend) + row_weight) / 2
    return backend.xp.sqrt(statistics.counts + row_weight)[
        ..., None
    ], statistics.structure.expand_scalars(backend.xp.sqrt(half_counts))


def _apply_step(
    backend: Backend,
    parameters: MixtureParameters,
    statistics: SufficientStatistics,
    step: Array,
    row_weight: Array,
) -> SufficientStatistics:
    """Move `statistics` by a `step` that is measured in standard errors."""
    xp, structure = backend.xp, parameters.structure
    _, k, d = statistics.means.shape
    mean_scale, covariance_scale = _compute_inverse_standard_errors(backend, statistics, row_weight)
    inverse_factors = structure.invert_precision_cholesky(
        parameters.covariances, parameters.precisions_cholesky
    )
    mean_change = xp.reshape(step[:, k : k + k * d], statistics.means.shape) / mean_scale
    covariance_change = (
        xp.reshape(step[:, k + k * d :], statistics.scatter.shape) / covariance_scale
    )
    covariances = statistics.estimate_covariances(backend) + structure.transform_covariances(
        covariance_change, inverse_factors
    )
    counts = (xp.sqrt(statistics.counts) + step[:, :k] / 2) ** 2
    updated = SufficientStatistics(
        structure,
        counts,
        statistics.means + structure.transform_vectors(mean_change, inverse_factors),
        None,
    )
    return updated._replace(
        scatter=covariances * structure.expand_scalars(updated.compute_scatter_counts(backend))
    )


def _compute_dot_products(backend: Backend, x: Array, y: Array) -> Array:
    return backend.dot_rows(x, y)[:, None]


def _update_history(
    backend: Backend, accelerator: QuasiNewton, gradient: Array, is_accepted: Array
) -> tuple[Array, Array]:
    """Append the latest step and gradient change where `is_accepted` (B, 1); drop the oldest."""
    xp = backend.xp
    step, gradient_change = accelerator.step, accelerator.gradient - gradient
    squared_length = _compute_dot_products(backend, step, step)
    slope = _compute_dot_products(backend, step, gradient_change) / squared_length
    # Near a saddle point the curvature is negative. Its magnitude still gives the step length.
    curvature = xp.abs(slope) + MIN_CURVATURE
    gradient_change = gradient_change + (curvature - slope) * step
    pair = xp.stack([step, gradient_change]) / xp.sqrt(curvature * squared_length)
    pair = xp.where(is_accepted & (squared_length > 1e-30), pair, 0.0)[:, :, None, :]
    steps = xp.concat([accelerator.steps[:, 1:, :], pair[0, ...]], axis=1)
    return steps, xp.concat([accelerator.gradient_changes[:, 1:, :], pair[1, ...]], axis=1)


def _build_strict_upper_mask(size: int) -> NumPyArray:
    return np.triu(np.ones((size, size)), 1)


def _compute_lbfgs_direction(
    backend: Backend, steps: Array, gradient_changes: Array, gradient: Array
) -> Array:
    """Compute the L-BFGS direction, with the two-loop recursion as two triangular products."""
    history_size = steps.shape[1]
    inverse = backend.invert_upper_triangular(
        steps @ gradient_changes.mT * backend.get_constant(_build_strict_upper_mask, history_size)
        + backend.eye(history_size)
    )
    alphas = inverse @ (steps @ gradient[..., None])
    residual = gradient[..., None] - gradient_changes.mT @ alphas
    return (residual + steps.mT @ (inverse.mT @ (alphas - gradient_changes @ residual)))[..., 0]
