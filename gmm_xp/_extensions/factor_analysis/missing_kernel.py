"""The kernel for factor covariances and rows with missing entries. It supports a single data set.

The features are conditionally independent given the factors. The observed entries of a row
therefore define a q × q linear system for the factors, which determine the missing entries. The
cost is O(d·q²) per component.
"""

from functools import partial
from typing import Any, NamedTuple, Self

from ..._backend import Array, Backend, DType
from ..._kernels.base import LOG2_E, Kernel, Sums
from ..._model.parameters import LOG_2PI, MixtureParameters
from ..missing.conditioning import solve_by_sweeps
from ..missing.kernels import DiagonalMissingKernel
from .kernels import pack_quadratic_sums, reserve_factor_memory
from .structure import LOW_RANK


class _ImputedFeatures(NamedTuple):
    offsets: Array
    """(B, k, d, m): rows minus means, with conditional means in the missing entries."""
    observed_mask: Array
    """(d, m): 1 for an observed entry, 0 for a missing one."""
    latent: Array
    """(B, k, q, m): the factors' conditional means."""
    covariances: Array
    """(B, k, q, q, m): their conditional covariances."""


class _KernelArrays(NamedTuple):
    model: MixtureParameters
    information: Array
    """(B, k, q², d): each feature's information about the factors, w wᵀ / ψ."""
    shifts: Array
    """(B, k, d): the means minus the origins of the sums."""


class FactorMissingKernel(_KernelArrays, Kernel):
    """Always uses the accumulation dtype."""

    is_centered = True
    compute_features = staticmethod(DiagonalMissingKernel.compute_features)
    reserve_memory = staticmethod(partial(reserve_factor_memory, has_missing=True))

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 2 * d, 4 * n_models * k * (d + 1), 2 * d

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        n_models, k, d = model.means.shape
        specific_variances, loadings = LOW_RANK.unpack_covariances(model.covariances)
        outer_products = (loadings / specific_variances[..., None, :])[..., None, :] * loadings[
            ..., None, :, :
        ]
        return cls(
            model, backend.xp.reshape(outer_products, (n_models, k, -1, d)), model.means - origins
        )

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        xp, (columns, observed_mask), model = backend.xp, features, self.model
        specific_variances, loadings = LOW_RANK.unpack_covariances(model.covariances)
        n_models, k, q, _ = loadings.shape
        offsets = (columns - model.means[..., None]) * observed_mask
        information = xp.reshape(self.information @ observed_mask, (n_models, k, q, q, -1))
        information += backend.eye(q)[..., None]
        projected = (loadings / specific_variances[..., None, :]) @ offsets
        covariances, log_det, latent = solve_by_sweeps(backend, information, projected)
        reconstruction = loadings.mT @ latent
        residuals = (offsets - reconstruction) * observed_mask
        distances = ((1 / specific_variances)[..., None, :] @ (residuals * residuals))[:, :, 0, :]
        log_peaks = model.log_weights[..., None] - 0.5 * (
            (xp.log(specific_variances) + LOG_2PI) @ observed_mask
        )
        log_joint = LOG2_E * (log_peaks - 0.5 * (distances + backend.sum_squares(latent) - log_det))
        return log_joint, _ImputedFeatures(
            offsets + reconstruction * (1 - observed_mask), observed_mask, latent, covariances
        )

    def complete_features(self, backend: Backend, features: Any) -> Any:
        return self.compute_log_joint(backend, features)[1]

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        xp, (offsets, observed_mask, latent, covariances) = backend.xp, features
        specific_variances, loadings = LOW_RANK.unpack_covariances(self.model.covariances)
        n_models, k, q, d = loadings.shape
        joint = joint if scale is None else joint * scale
        offsets, weighted = offsets + self.shifts[..., None], latent * joint[:, :, None, :]
        # The conditional variance of a missing entry is that of the factors, mapped by its
        # loadings, plus its ψ.
        weighted_covariances, missing_mask = (
            covariances * joint[:, :, None, None, :],
            (1 - observed_mask).mT,
        )
        column_covariances = (
            xp.reshape(weighted_covariances, (n_models, k, q * q, -1)) @ missing_mask
        )
        column_covariances = xp.reshape(column_covariances, (n_models, k, q, q, d))
        cross_sums = xp.sum(column_covariances * loadings[..., None, :, :], axis=-2)
        linear_sums, square_sums = (
            (a @ joint[..., None])[..., 0] for a in (offsets, offsets * offsets)
        )
        square_sums = (
            square_sums
            + specific_variances * (joint @ missing_mask)
            + xp.sum(cross_sums * loadings, axis=-2)
        )
        latent_sums = (
            xp.sum(weighted, axis=-1, keepdims=True),
            weighted @ offsets.mT + cross_sums,
            weighted @ latent.mT + xp.sum(weighted_covariances, axis=-1),
        )
        return (
            xp.sum(joint, axis=-1),
            linear_sums,
            pack_quadratic_sums(backend, square_sums, xp.concat(latent_sums, axis=-1)),
        )

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return sums[0], sums[1], sums[2]
