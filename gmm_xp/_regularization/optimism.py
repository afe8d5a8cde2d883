"""The optimism of a fit: its training log-likelihood minus the leave-one-out log-likelihood."""

from .._backend import Array, Backend
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models
from .terms import Shrinkage

_MIN_DETERMINANT_RATIO = 0.01
"""Keeps a leave-one-out covariance non-singular: the fraction of a variance that must remain."""


def compute_optimism(
    backend: Backend,
    family: CovarianceFamily,
    parameters: MixtureParameters,
    statistics: SufficientStatistics,
    shrinkage: Shrinkage | None,
    row_weight: Array,
) -> Array:
    """Estimate the leave-one-out optimism (B, k) of each covariance's log-likelihood.

    This is generalized cross-validation: the closed form for leaving one row out, with the mean
    leverage for every row. It tends to the number of parameters as the row count grows.
    """
    xp, structure = backend.xp, parameters.structure
    model_count, k, d = parameters.means.shape
    row_weight = broadcast_to_models(backend, row_weight, model_count)[:, None]
    precisions = structure.compute_precisions(parameters.precisions_cholesky)
    n = statistics.compute_scatter_counts(backend) / row_weight
    n = xp.where(n > 1, n, 1.0)
    n_means = k if structure.is_tied else 1
    dof = xp.where(n > n_means, n - n_means, 0.0)
    squared_distances = (
        structure.compute_product_trace(backend, precisions, statistics.scatter) / row_weight
    )
    # This bound holds once the parameters match the statistics.
    squared_distances = xp.minimum(squared_distances, n * d)
    m, target_distance, leverage = 0.0, float(d), 0 * n
    if shrinkage is not None:
        m, leverage = shrinkage.counts / row_weight, shrinkage.leverage
        target_distance = (
            structure.compute_product_trace(backend, precisions, shrinkage.scatter)
            / shrinkage.counts
        )
        target_distance = xp.where(m > 0, target_distance, float(d))
    unshared_fraction = 1.0 if structure.is_tied else family.compute_unshared_fraction(d)
    influence = unshared_fraction * (1 + m * leverage) / (n + m)
    influence = influence + (1 - unshared_fraction) * xp.where(
        leverage > 0, leverage, 1 / xp.sum(n, axis=1, keepdims=True)
    )
    influence = xp.where(
        influence < 1 - _MIN_DETERMINANT_RATIO, influence, 1 - _MIN_DETERMINANT_RATIO
    )
    # With one or two rows, the distance cannot be estimated, so use that of the shrinkage target.
    missing_dof = xp.where(dof < 1, 1 - dof, 0.0)
    mean_distance = (squared_distances + missing_dof * target_distance) / (dof + missing_dof)
    block_count = 1 if structure.is_dense else d  # groups of jointly estimated features
    determinant_ratio = 1 - influence * squared_distances / ((dof + missing_dof) * block_count)
    determinant_ratio = xp.where(
        determinant_ratio > _MIN_DETERMINANT_RATIO, determinant_ratio, _MIN_DETERMINANT_RATIO
    )
    held_out_distance = mean_distance * (1 + n_means / n) * (1 - influence) / determinant_ratio
    log_det = block_count * xp.log(determinant_ratio) - d * xp.log(1 - influence)
    # The variation in leverage adds about 1 for each component-specific variance.
    return (
        n * (held_out_distance + log_det) - squared_distances
    ) / 2 + d * unshared_fraction * n / (n + m)
