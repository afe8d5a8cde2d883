"""The expanded kernels, which use one matrix product for all densities and one for all sums.

A log-density is θ·φ(x), with φ(x) = (1, x, x_i·x_j) taken about the data's center, and the sums of
φ are the sufficient statistics. Large terms cancel for a component far from that center: see
`selection.py`.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from .._backend import Array, Backend, DType, NumPyArray
from .._dataset.blocks import build_design_matrix
from .._dataset.dataset import Dataset
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models
from .._model.structure import DENSE, TIED
from .base import (
    LOG2_E,
    Kernel,
    Sums,
    compute_gram_translation,
    compute_mean_offsets,
    compute_weighted_sums,
    gather_candidates,
    multiply_by_features,
    unpack_diagonal_sums,
    unpack_gram,
)


class _Coefficients(NamedTuple):
    theta: Array
    """(B, k, p)."""
    precisions_cholesky: Array | None = None
    """The precision Cholesky factor of a tied covariance, for the common term."""


class ExpandedKernel(_Coefficients, Kernel):
    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        offsets = compute_mean_offsets(backend, model, center)
        precisions = model.structure.compute_precisions(model.precisions_cholesky)
        linear = model.structure.matvec(precisions, offsets)
        constant = model.compute_log_peak_densities(backend) - 0.5 * backend.dot_rows(
            linear, offsets
        )
        theta = cls.assemble_coefficients(backend, constant[..., None], linear, precisions)
        factors = (
            backend.cast(model.precisions_cholesky, dtype) if model.structure.is_tied else None
        )
        return cls(backend.cast(theta, dtype), factors)

    @staticmethod
    def assemble_coefficients(
        backend: Backend, constant: Array, linear: Array, precisions: Array
    ) -> Array:
        """Assemble θ, in base 2 and in the order of the features."""
        raise NotImplementedError

    def select_candidates(self, backend: Backend, candidates: Array) -> Self:
        return self._replace(theta=gather_candidates(backend, self.theta, candidates))

    def translate_means(self, backend: Backend, offsets: Array) -> Self:
        """Translate θ for φ = (1, x, x²) or (1, x, |x|²)."""
        d = offsets.shape[-1]
        half_linear = self.theta[..., 1 + d :] * offsets
        constant = self.theta[..., 0] + backend.dot_rows(half_linear, offsets)
        theta = backend.put_(self.theta, (..., 0), constant)
        return self._replace(theta=backend.put_(theta, (..., slice(1, 1 + d)), -2 * half_linear))

    def compute_log_joint(self, backend: Backend, features: Array) -> tuple[Array, Any]:
        return multiply_by_features(backend, self.theta, features), features

    def accumulate_sums(
        self, backend: Backend, features: Array, joint: Array, scale: Array | None
    ) -> Sums:
        return (compute_weighted_sums(backend, features, joint, scale),)


def _build_pair_indices(d: int) -> tuple[NumPyArray, NumPyArray]:
    """Index the two entries of z = (1, x) that each quadratic feature multiplies."""
    shift, first_index = np.divmod(np.arange(((d + 1) // 2 + 1) * (d + 1)), d + 1)
    return first_index, (first_index + shift) % (d + 1)


def _build_coefficient_indices(d: int) -> NumPyArray:
    """Locate each feature's coefficient in (constant, linear, flattened precision)."""
    i, j = np.sort(_build_pair_indices(d), axis=0)
    return np.where(i == 0, j, d + i * d + j - d)


def _build_coefficient_scales(d: int) -> NumPyArray:
    i, j = np.sort(_build_pair_indices(d), axis=0)
    multiplicity = 1 + (2 * (j - i) == d + 1)  # a shift of (d + 1) / 2 yields each pair twice
    return LOG2_E * np.where(i == 0, 1.0, np.where(i == j, -0.5, -1.0)) / multiplicity


def _build_gram_indices(d: int) -> NumPyArray:
    """Return the index of the feature that holds each entry of the flattened z zᵀ."""
    i, j = _build_pair_indices(d)
    indices = np.empty((d + 1, d + 1), int)
    indices[i, j] = np.arange(i.size)
    indices[j, i] = indices[i, j]
    return np.maximum(indices, indices.T).ravel()


def _build_linear_indices(d: int) -> NumPyArray:
    """Locate each feature's coefficient in (constant, linear, 0), where 0 is for the squares."""
    return np.minimum(_build_coefficient_indices(d), d + 1)


def _build_precision_indices(d: int) -> NumPyArray:
    """Return the index of the feature whose coefficient holds each entry of the precision."""
    return _build_gram_indices(d).reshape(d + 1, d + 1)[1:, 1:].ravel()


def _build_feature_indices(d: int) -> NumPyArray:
    """Return the index of each feature in the flattened z zᵀ."""
    return np.ravel_multi_index(_build_pair_indices(d), (d + 1, d + 1))


class FullKernel(ExpandedKernel):
    """For full covariances.

    Multiplying z = (1, x) by its cyclic shifts of up to half its length gives every product of two
    entries, in a single array operation.
    """

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        n_datasets, m, d = x.shape
        max_shift = (d + 1) // 2
        z = build_design_matrix(backend, x, center, dtype, n_extra_rows=max_shift, contiguous=True)
        z = backend.put_(z, (slice(None), slice(d + 1, None), slice(None)), z[:, :max_shift, :])
        return backend.xp.reshape(
            backend.multiply(backend.make_sliding_windows(z, d + 1), z[:, None, : d + 1, :]),
            (n_datasets, -1, m),
        )

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        p = ((d + 1) // 2 + 1) * (d + 1)
        return p, n_models * (k + 3), p

    @staticmethod
    def assemble_coefficients(
        backend: Backend, constant: Array, linear: Array, precisions: Array
    ) -> Array:
        n_models, k, d = linear.shape
        terms = backend.xp.concat(
            [constant, linear, backend.xp.reshape(precisions, (n_models, k, -1))], axis=-1
        )
        theta = backend.take(terms, backend.get_constant(_build_coefficient_indices, d), axis=2)
        return theta * backend.get_constant(_build_coefficient_scales, d)

    def translate_means(self, backend: Backend, offsets: Array) -> Self:
        xp, d = backend.xp, offsets.shape[-1]
        scales = backend.cast(backend.get_constant(_build_coefficient_scales, d), offsets.dtype)
        precisions = backend.take(
            self.theta / scales, backend.get_constant(_build_precision_indices, d), axis=2
        )
        linear = DENSE.matvec(xp.reshape(precisions, (*offsets.shape, d)), offsets)
        constant = -0.5 * backend.dot_rows(linear, offsets)[..., None]
        terms = xp.concat([constant, linear, xp.zeros_like(constant)], axis=-1)
        theta = backend.take(terms, backend.get_constant(_build_linear_indices, d), axis=2)
        theta *= scales
        theta += self.theta
        return self._replace(theta=theta)

    def translate_sums(self, backend: Backend, sums: Array, offsets: Array) -> Array:
        d = offsets.shape[-1]
        indices = backend.get_constant(_build_gram_indices, d)[: d + 1]
        change = compute_gram_translation(backend, backend.take(sums, indices, axis=2), offsets)
        change = backend.xp.reshape(change, (*sums.shape[:2], -1))
        return sums + backend.take(change, backend.get_constant(_build_feature_indices, d), axis=2)

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        gram = backend.take(sums[0], backend.get_constant(_build_gram_indices, d), axis=2)
        return unpack_gram(backend.xp.reshape(gram, (*gram.shape[:2], d + 1, d + 1)))


class DiagonalKernel(ExpandedKernel):
    """For diagonal covariances: φ = (1, x, x²)."""

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        d = x.shape[-1]
        z = build_design_matrix(backend, x, center, dtype, n_extra_rows=d)
        x = z[:, 1 : 1 + d, :]
        return backend.apply_binary_op_(
            z, (slice(None), slice(1 + d, None), slice(None)), "multiply", x, x
        )

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 1 + 2 * d, n_models * (k + 3), 1 + 2 * d

    @staticmethod
    def assemble_coefficients(
        backend: Backend, constant: Array, linear: Array, precisions: Array
    ) -> Array:
        return LOG2_E * backend.xp.concat([constant, linear, -0.5 * precisions], axis=-1)

    def translate_sums(self, backend: Backend, sums: Array, offsets: Array) -> Array:
        counts, linear, squares = unpack_diagonal_sums(sums, offsets.shape[-1])
        translated = linear + counts[..., None] * offsets
        squares = squares + (linear + translated) * offsets
        return backend.xp.concat([counts[..., None], translated, squares], axis=-1)

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return unpack_diagonal_sums(sums[0], d)


class SphericalKernel(ExpandedKernel):
    """For spherical covariances: φ = (1, x, |x|²). The scatter is split equally among features."""

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        z = build_design_matrix(backend, x, center, dtype, n_extra_rows=1)
        return backend.put_(z, (slice(None), -1, slice(None)), backend.sum_squares(z[:, 1:-1, :]))

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 2 + d, n_models * (k + 3), 2 + d

    @staticmethod
    def assemble_coefficients(
        backend: Backend, constant: Array, linear: Array, precisions: Array
    ) -> Array:
        return LOG2_E * backend.xp.concat([constant, linear, -0.5 * precisions[..., :1]], axis=-1)

    def translate_sums(self, backend: Backend, sums: Array, offsets: Array) -> Array:
        counts, linear, squares = unpack_diagonal_sums(sums, offsets.shape[-1])
        translated = linear + counts[..., None] * offsets
        squares = squares + backend.dot_rows(linear + translated, offsets)[..., None]
        return backend.xp.concat([counts[..., None], translated, squares], axis=-1)

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        counts, first_moments = sums[0][..., :1], sums[0][..., 1:-1]
        between_scatter = first_moments * first_moments / backend.xp.where(counts > 0, counts, 1.0)
        within_scatter = sums[0][..., -1:] - backend.xp.sum(between_scatter, axis=-1, keepdims=True)
        return counts[..., 0], first_moments, between_scatter + within_scatter / d


class TiedKernel(ExpandedKernel):
    """For a tied covariance: φ = (1, x).

    All components share the quadratic term, whose sums are the data's second moments.
    """

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        return build_design_matrix(backend, x, center, dtype)

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 1 + d, n_models * (k + 3), 1 + d

    @staticmethod
    def assemble_coefficients(
        backend: Backend, constant: Array, linear: Array, precisions: Array
    ) -> Array:
        return LOG2_E * backend.xp.concat([constant, linear], axis=-1)

    def add_common_term(self, backend: Backend, features: Array, log_densities: Array) -> Array:
        factors: Array = self.precisions_cholesky
        distances = TIED.compute_squared_mahalanobis(
            backend, factors[:, 0, ...], features[:, 1:, :]
        )
        return log_densities - (0.5 * LOG2_E) * distances

    @staticmethod
    def get_data_totals(data: Dataset) -> Array:
        return data.second_moments

    def compute_statistics(
        self,
        backend: Backend,
        sums: Sums,
        model: MixtureParameters,
        origins: Array,
        totals: Array | None,
    ) -> tuple[SufficientStatistics, Array]:
        counts, first_moments = sums[0][..., 0], sums[0][..., 1:]
        second_moments = broadcast_to_models(backend, totals, counts.shape[0])
        mean_shift = first_moments / backend.xp.where(counts > 0, counts, 1.0)[..., None]
        scatter = second_moments - TIED.symmetrize(first_moments.mT @ mean_shift)[:, None, ...]
        distances = TIED.compute_product_trace(
            backend, TIED.compute_precisions(model.precisions_cholesky), second_moments
        )[:, 0]
        return SufficientStatistics(TIED, counts, origins + mean_shift, scatter), -0.5 * distances
