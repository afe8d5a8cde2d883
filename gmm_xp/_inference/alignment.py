"""Permute the components of many fits to match those of a reference fit (label switching)."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from .._backend import Array, Backend, NumPyArray
from .._extensions.constraints.fixed import ParameterConstraints
from .._model.parameters import MixtureParameters


def _compute_matching_costs(
    backend: Backend, reference: MixtureParameters, models: MixtureParameters
) -> Array:
    """Compute (B, k, k): −E log(weight · density) of reference component i under component j."""
    xp, structure = backend.xp, reference.structure
    n_models, k, _ = models.means.shape
    offsets = models.means.mT[:, None, ...] - reference.means[..., None]
    squared_distances = structure.compute_squared_mahalanobis(
        backend, reference.precisions_cholesky, offsets
    )
    if not structure.is_tied:  # a tied covariance adds the same cost to every pair
        precisions = xp.reshape(
            structure.compute_precisions(reference.precisions_cholesky), (1, k, -1)
        )
        squared_distances = (
            squared_distances + precisions @ xp.reshape(models.covariances, (n_models, k, -1)).mT
        )
    return xp.exp(models.log_weights)[:, None, :] * (
        squared_distances / 2 - reference.compute_log_peak_densities(backend)[..., None]
    )


def find_exchangeable_components(
    k: int, fixed: ParameterConstraints, labeled_components: NumPyArray
) -> NumPyArray:
    """Return a mask (k, k) of the pairs that are unlabeled and have equal fixed parameters.

    `labeled_components` lists the components that have at least one labeled row.
    """
    is_unlabeled = ~np.isin(np.arange(k), labeled_components)
    is_exchangeable = is_unlabeled[:, None] & is_unlabeled
    for mask, values in filter(None, fixed):
        fixed_values = np.where(mask.T, values.reshape(mask.size, -1), np.inf)
        is_exchangeable &= np.array([(row == fixed_values).all(axis=1) for row in fixed_values])
    return is_exchangeable | np.eye(k, dtype=bool)


def align_components(
    backend: Backend,
    reference: MixtureParameters,
    models: MixtureParameters,
    allowed_pairs: NumPyArray,
) -> NumPyArray:
    """Return (B, k): for each reference component, the index of its match in each model.

    Among `allowed_pairs` (k, k), the matching minimizes the Kullback-Leibler divergence of the
    weights and Gaussians together.
    """
    costs = backend.to_host(
        backend.jit_compile(_compute_matching_costs)(backend, reference, models)
    ).astype(float)
    costs = np.where(allowed_pairs, np.nan_to_num(costs, nan=1e300, posinf=1e300), np.inf)
    return np.array([linear_sum_assignment(cost_matrix)[1] for cost_matrix in costs])
