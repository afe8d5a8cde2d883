"""The cumulative distribution function of a univariate mixture, and its inverse.

No function here reads array values on the host, so autodiff and compilers can trace them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from .._backend import Array, Backend
from .parameters import DistributionParameters

_MAX_Z_SCORE = 39
"""Beyond this many standard deviations, a Gaussian's tail mass is 0 in float64."""
_BISECTION_STEPS = 22
_MAX_NEWTON_STEP = 2.0**-12
"""Relative to the resolution of the bisection. It exceeds the final bracket for any float range."""
_NEWTON_STEPS = 3


class UnivariateMixture(NamedTuple):
    """Each field broadcasts to (k, m), for values (m,). Only a batch has m columns."""

    weights: Array
    means: Array
    stds: Array

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: DistributionParameters, shape: tuple[int, ...]
    ) -> Self:
        """Flatten a batch to match values of `shape`, to which it must broadcast."""
        xp, k = backend.xp, model.means.shape[-2]
        arrays = (
            model.weights,
            model.means[..., 0],
            xp.sqrt(model.compute_variances(backend))[..., 0],
        )
        if max(array.ndim for array in arrays) == 1:
            return cls(*[array[:, None] for array in arrays])
        return cls(
            *[
                backend.copy(xp.reshape(xp.broadcast_to(array, (*shape, k)), (-1, k)).mT)
                for array in arrays
            ]
        )

    def compute_tail_mass(self, backend: Backend, x: Array, tail_sign: Array | float) -> Array:
        """Compute the mass below `x` where `tail_sign` is 1, and above `x` where it is −1."""
        z = tail_sign * (self.means - x) / (math.sqrt(2) * self.stds)
        return backend.xp.sum(self.weights * backend.apply_special_function("erfc", z), axis=0) / 2

    def compute_density(self, backend: Backend, x: Array) -> Array:
        densities = backend.xp.exp(-0.5 * ((x - self.means) / self.stds) ** 2) / self.stds
        return backend.xp.sum(self.weights * densities, axis=0) / math.sqrt(2 * math.pi)


def cdf(backend: Backend, mixture: UnivariateMixture, x: Array) -> Array:
    xp = backend.xp
    # The inner `where` keeps an infinite limit from making every gradient NaN.
    values = mixture.compute_tail_mass(backend, xp.where(xp.isinf(x), xp.zeros_like(x), x), 1.0)
    values = xp.where(values > 1, xp.ones_like(x), values)
    return xp.where(xp.isinf(x), backend.cast(x > 0, x.dtype), values)


def _find_nearest_mean(
    backend: Backend, means: Array, compute_residual: Callable[[Array], Array], q: Array
) -> Array:
    """Find the mean nearest to the root of `compute_residual`, by bisection over the midpoints."""
    xp, (k, n_mixtures) = backend.xp, means.shape
    sorted_means = xp.reshape(xp.sort(means.mT, axis=1), (-1,))
    low = backend.cast(xp.zeros_like(q), backend.index_dtype) + k * backend.arange(n_mixtures)
    high = low + (k - 1)
    for _ in range((k - 1).bit_length()):
        middle = (low + high + 1) // 2
        previous = xp.maximum(middle - 1, low)
        midpoint = (backend.take(sorted_means, previous) + backend.take(sorted_means, middle)) / 2
        is_below = compute_residual(midpoint) < 0
        low, high = xp.where(is_below, middle, low), xp.where(is_below, high, previous)
    return backend.take(sorted_means, low)


def ppf(backend: Backend, mixture: UnivariateMixture, q: Array) -> Array:
    """Find each quantile by bisection. Newton steps then refine it and provide its gradient.

    The bisection is logarithmic in the distance from the nearest mean. Only components that are
    wide relative to that distance contribute there, so it resolves narrow and wide ones alike. A
    quantile above the median is computed from the upper tail, to preserve precision.
    """
    xp, ones = backend.xp, backend.xp.ones_like(q)
    tail_sign, mass = xp.where(q > 0.5, -ones, ones), xp.where(q > 0.5, 1 - q, q)
    is_interior = mass > 0
    mass = xp.where(is_interior, mass, ones / 2)

    def compute_residual(x: Array) -> Array:
        """Compute cdf(x) − q."""
        return tail_sign * (mixture.compute_tail_mass(backend, x, tail_sign) - mass)

    nearest_mean = _find_nearest_mean(backend, mixture.means, compute_residual, q)
    unit = xp.min(mixture.stds, axis=0) / 2
    spread = xp.max(mixture.means, axis=0) - xp.min(mixture.means, axis=0)
    # x = nearest_mean + unit · (t − 1 / t), and the root's t is within the factor `ratio` of t.
    t, ratio = ones, backend.detach((spread + _MAX_Z_SCORE * xp.max(mixture.stds, axis=0)) / unit)
    for _ in range(_BISECTION_STEPS):
        ratio = xp.sqrt(ratio)
        is_below = compute_residual(nearest_mean + unit * (t - 1 / t)) < 0
        t = t * xp.where(is_below, ratio, 1 / ratio)
    t = t * ratio  # the upper end of the bracket, where cdf(x) >= q
    x, max_step = nearest_mean + unit * (t - 1 / t), _MAX_NEWTON_STEP * unit * (t + 1 / t)
    for _ in range(_NEWTON_STEPS):
        residual, slope = compute_residual(x), mixture.compute_density(backend, x)
        # Between distant components the CDF is flat, and a Newton step could diverge.
        is_step_valid = xp.abs(residual) < slope * max_step
        x = x - xp.where(is_step_valid, residual, 0 * ones) / xp.where(is_step_valid, slope, ones)
    boundary_values = xp.where(
        q == 0, -math.inf * ones, xp.where(q == 1, math.inf * ones, math.nan * ones)
    )
    return xp.where(is_interior, x, boundary_values)
