"""Canonical form, added factors and conditioning for factor covariances."""

from ..._backend import Array, Backend
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.structure import DIAGONAL
from .structure import LOW_RANK, keep_principal_factors


def canonicalize_loadings(backend: Backend, covariances: Array) -> Array:
    """Rotate W so that Wᵀ Ψ⁻¹ W is diagonal and each factor's largest loading is positive."""
    xp = backend.xp
    specific_variances, loadings = LOW_RANK.unpack_covariances(
        keep_principal_factors(backend, covariances, covariances.shape[-2] - 1)
    )
    flip_sign = xp.max(loadings, axis=-1, keepdims=True) < -xp.min(loadings, axis=-1, keepdims=True)
    return LOW_RANK.pack_covariances(
        backend, specific_variances, xp.where(flip_sign, -loadings, loadings)
    )


def append_random_factors(backend: Backend, covariances: Array, random_directions: Array) -> Array:
    """Append one factor for each row of the standard normal `random_directions` (count, d).

    Each has a squared norm of about 4 relative to ψ, since EM is slow to increase a weak factor.
    """
    scales = backend.xp.sqrt(
        backend.xp.abs(covariances[..., :1, :]) * (4 / random_directions.shape[-1])
    )
    return backend.xp.concat([covariances, scales * random_directions], axis=-2)


def condition_factor_covariances(
    backend: Backend, covariances: Array, observed_indices: Array, remaining_indices: Array
) -> tuple[Array, Array]:
    """Compute the covariances of the remaining features conditional on the observed ones.

    Also return V (..., q, n_observed). With the loadings W of the conditional covariances, the
    regression coefficients of the remaining features on the observed ones are W V.
    """
    specific_variances, loadings = LOW_RANK.unpack_covariances(
        backend.take(covariances, remaining_indices, axis=3)
    )
    covariance_root, projections = LOW_RANK.compute_latent_posterior(
        backend, backend.take(covariances, observed_indices, axis=3)
    )
    return LOW_RANK.pack_covariances(
        backend, specific_variances, covariance_root.mT @ loadings
    ), projections


def get_specific_parameters(backend: Backend, parameters: MixtureParameters) -> MixtureParameters:
    """Return the diagonal mixture conditional on the factors, with variances ψ."""
    specific_variances = parameters.covariances[..., 0, :]
    return MixtureParameters.from_covariances(
        backend, DIAGONAL, parameters.log_weights, parameters.means, specific_variances
    )


def get_specific_statistics(statistics: SufficientStatistics) -> SufficientStatistics:
    """Return the diagonal statistics of the residuals of the regression on the factors."""
    return statistics._replace(structure=DIAGONAL, scatter=statistics.scatter[..., 0, :])
