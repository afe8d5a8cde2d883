"""Highest-density regions of a Student-t mixture, from samples whose radii lie on a grid."""

from collections.abc import Callable

import numpy as np

from ..._backend import NUMPY, NumPyArray
from ..._model.parameters import MixtureParameters

_MAX_SAMPLES, _MAX_ELEMENTS, _MIN_RADII = 2**17, 2**22, 128
_GRID_LIMIT = 4.0
"""The grid's log-odds are sinh(v) for |v| up to this limit: a tail probability of 1e-12."""
_MAX_DEGREES_OF_FREEDOM = 1e9
"""The radii of a larger ν are those of a Gaussian, within the accuracy of the estimate."""


def _build_radius_grid(size: int, d: int, dof: float) -> tuple[NumPyArray, NumPyArray]:
    """Return a grid of Mahalanobis distances r, and their probabilities. r²/d is F(d, ν)."""
    from scipy.special import betaincinv, expit

    v = _GRID_LIMIT * (2 * (np.arange(size) + 0.5) / size - 1)
    lower, upper = expit(np.sinh(v)), expit(-np.sinh(v))
    # Both r² / (ν + r²) and its complement have beta distributions. Each is precise near 0.
    squared_radii = dof * betaincinv(d / 2, dof / 2, lower) / betaincinv(dof / 2, d / 2, upper)
    probabilities = lower * upper * np.cosh(v)
    return np.sqrt(squared_radii).clip(max=1e100), probabilities / probabilities.sum()


def estimate_density_thresholds(
    model: MixtureParameters,
    degrees_of_freedom: NumPyArray,
    compute_log_densities: Callable[[NumPyArray], NumPyArray],
    masses: NumPyArray,
) -> NumPyArray:
    """Estimate the log-density threshold for each of `masses` in (0, 1), with a fixed seed."""
    (_, k, d), weights, rng = (
        model.means.shape,
        np.exp(model.log_weights[0]),
        np.random.default_rng(0),
    )
    sample_count, log_densities, probabilities = min(_MAX_SAMPLES, _MAX_ELEMENTS // d), [], []
    for j in np.flatnonzero(weights):
        radii, radius_probabilities = _build_radius_grid(
            max(_MIN_RADII, int(sample_count * (weights[j] + 1 / k) / 4)),
            d,
            min(degrees_of_freedom[j], _MAX_DEGREES_OF_FREEDOM),
        )
        z = rng.standard_normal((radii.size, d))
        z *= (radii / np.linalg.norm(z, axis=1))[:, None]
        matrices = (a[0, 0 if model.structure.is_tied else j] for a in model[3:5])
        offsets = model.structure.unwhiten_rows(NUMPY, *matrices, np.vstack([z, -z]))  # type: ignore[call-arg]
        log_densities.append(compute_log_densities(model.means[0, j] + offsets))
        probabilities.append(weights[j] * np.tile(radius_probabilities, 2))
    order = (values := np.concatenate(log_densities)).argsort()
    sorted_masses = np.concatenate(probabilities)[order]
    mass_below = (sorted_masses.cumsum() - sorted_masses / 2) / sorted_masses.sum()
    return np.interp(1 - masses, mass_below, values[order])
