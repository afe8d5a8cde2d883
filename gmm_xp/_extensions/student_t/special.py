"""The terms of the Student-t log-density that depend only on ν and the dimension p.

They are differences of log-gamma functions and their derivatives, which cancel for a large ν. The
leading terms of Stirling's series are therefore subtracted analytically. With a = ν/2 and h = p/2:

    log t(x) = log N(μ) + `compute_log_normalizers` + (a + h) log u,    u = (ν + p) / (ν + δ)

N(μ) is the density of the Gaussian at its mean, and δ the squared Mahalanobis distance of x.
"""

from ..._backend import Array, Backend
from ..._model.parameters import LOG_2PI

_MIN_SERIES_ARGUMENT = 30.0
"""From here, three terms of Stirling's series have an error below 1e-13."""


def _compute_log_gamma_remainder(backend: Backend, x: Array) -> Array:
    """Compute log Γ(x) − (x − ½) log x + x − ½ log 2π."""
    xp, s = backend.xp, x**-2
    direct = backend.apply_special_function("gammaln", x) - (x - 0.5) * xp.log(x) + x - LOG_2PI / 2
    return xp.where(x < _MIN_SERIES_ARGUMENT, direct, (1 / 12 - s * (1 / 360 - s / 1260)) / x)


def _compute_digamma_remainder(backend: Backend, x: Array) -> Array:
    """Compute ψ(x) − log x + 1/(2x)."""
    xp, s = backend.xp, x**-2
    direct = backend.apply_special_function("digamma", x) - xp.log(x) + 0.5 / x
    return xp.where(x < _MIN_SERIES_ARGUMENT, direct, s * (s * (1 / 120 - s / 252) - 1 / 12))


def compute_log_normalizers(backend: Backend, dof: Array, p: Array) -> Array:
    """Compute the log-density at δ = p, minus that of the Gaussian at δ = 0."""
    remainders = _compute_log_gamma_remainder(backend, _stack_arguments(backend, dof, p))
    return remainders[1, ...] - remainders[0, ...] - (p + backend.xp.log1p(p / dof)) / 2


def compute_normalizer_derivatives(backend: Backend, dof: Array, p: Array) -> tuple[Array, Array]:
    """Compute φ(a + h) − φ(a), where φ(x) = ψ(x) − log x, and minus its derivative in ν.

    The derivative only sets a step length, so an approximation within 1% suffices.
    """
    x = _stack_arguments(backend, dof, p)
    remainders = _compute_digamma_remainder(backend, x)
    slopes = x**-2 / (12 * x + 4 / (1 + x))  # half the derivative of the remainders
    reciprocal_difference = p / (dof * (dof + p))
    return (
        reciprocal_difference + (remainders[1, ...] - remainders[0, ...]),
        reciprocal_difference * (1 / dof + 1 / (dof + p)) + (slopes[0, ...] - slopes[1, ...]),
    )


def _stack_arguments(backend: Backend, dof: Array, p: Array) -> Array:
    """Stack a and a + h."""
    return backend.xp.stack([dof + 0 * p, dof + p]) / 2
