"""Distances between the components of a mixture."""

from .._backend import Array, Backend
from .parameters import MixtureParameters
from .pytree import broadcast_to_models

OVERLAP_DISTANCE = 5.0
"""Components overlap if their means are within this many standard deviations."""


def compute_squared_separations(
    backend: Backend, parameters: MixtureParameters, counts: Array, row_weight: Array
) -> Array:
    """Compute squared Mahalanobis distances (B, k, k) between means, minus their sampling error.

    Each pair uses the covariance of its wider component.
    """
    d, means = parameters.means.shape[-1], parameters.means
    distances = parameters.structure.compute_squared_mahalanobis(
        backend, parameters.precisions_cholesky, means.mT[:, None, ...] - means[..., None]
    )
    mean_variances = broadcast_to_models(backend, row_weight, counts.shape[0])[:, None] / counts
    chi2_bound = d + 3 * (2 * d) ** 0.5  # three standard deviations above the mean of a χ²
    return backend.xp.minimum(distances, distances.mT) - chi2_bound * (
        mean_variances[..., None] + mean_variances[:, None, :]
    )
