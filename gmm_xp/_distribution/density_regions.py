"""Highest-density regions: the density threshold that encloses a given mass (Hyndman 1996).

The threshold is a quantile of the log-density of samples from the mixture. Here the samples have
random directions from their component's mean, but their radii lie on a weighted grid. They
therefore cover the far tails, and a single Gaussian has no sampling error.
"""

import numpy as np

from .._backend import NUMPY, NumPyArray
from .outputs import compute_row_log_density
from .predictor import Predictor, RuntimeOptions
from .sampling import ColoringTransform

_MAX_SAMPLES, _MAX_ELEMENTS, _MIN_RADII = 2**18, 2**23, 128
_GRID_LIMIT = 4.3
"""The grid's log-odds are sinh(u) for |u| up to this limit: a tail probability of 1e-16."""


def _build_radius_grid(n_radii: int, d: int) -> tuple[NumPyArray, NumPyArray]:
    """Return a grid of norms of a d-dimensional standard normal, and their probability masses."""
    from scipy.special import expit, gammainccinv, gammaincinv

    u = _GRID_LIMIT * (2 * (np.arange(n_radii) + 0.5) / n_radii - 1)
    tail_probabilities = expit(-abs(np.sinh(u)))
    half_squared_radii = np.where(
        u < 0, gammaincinv(d / 2, tail_probabilities), gammainccinv(d / 2, tail_probabilities)
    )
    probabilities = tail_probabilities * (1 - tail_probabilities) * np.cosh(u)
    return np.sqrt(2 * half_squared_radii), probabilities / probabilities.sum()


def estimate_density_thresholds(predictor: Predictor, masses: NumPyArray) -> NumPyArray:
    """Estimate the log-density threshold for each of `masses` in (0, 1), with a fixed seed."""
    with NUMPY.apply_settings():
        model = predictor.to_parameters(NUMPY)
        coloring = ColoringTransform.from_parameters(NUMPY, model, NUMPY.accumulation_dtype)
    weights, k, d = np.exp(model.log_weights[0]), model.means.shape[1], coloring.n_normals
    n_samples, rng = min(_MAX_SAMPLES, _MAX_ELEMENTS // d), np.random.default_rng(0)
    component_log_densities, component_masses = [], []
    for j in np.flatnonzero(weights):
        radii, probabilities = _build_radius_grid(
            max(_MIN_RADII, int(n_samples * (weights[j] + 1 / k) / 4)), d
        )
        z = rng.standard_normal((radii.size, d))
        z *= (radii / np.linalg.norm(z, axis=1))[:, None]
        samples = coloring.transform_normals(NUMPY, np.vstack([z, -z])[None], np.array([j]))[0]
        component_log_densities.append(
            predictor.evaluate_rows(samples, compute_row_log_density, RuntimeOptions())
        )
        component_masses.append(weights[j] * np.tile(probabilities, 2))
    log_densities, sample_masses = (
        np.concatenate(component_log_densities),
        np.concatenate(component_masses),
    )
    order = log_densities.argsort()
    log_densities, sample_masses = log_densities[order], sample_masses[order] / sample_masses.sum()
    # Accumulate each tail from its own end, which preserves the precision of small masses.
    mass_below, mass_above = (
        ordered_masses.cumsum() - ordered_masses / 2
        for ordered_masses in (sample_masses, sample_masses[::-1])
    )
    return np.where(
        masses > 0.5,
        np.interp(1 - masses, mass_below, log_densities),
        np.interp(masses, mass_above, log_densities[::-1]),
    )
