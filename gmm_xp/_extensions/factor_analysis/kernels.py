"""Kernels for factor covariances, with a cost of O(d·q) per row and component.

By the Woodbury identity, a squared Mahalanobis distance is the one under diag(ψ) minus |u|², for
the q projections u = V (x − μ). These are also the conditional means of the factors, in coordinates
where their conditional covariance is I. Each kernel therefore extends a diagonal kernel by two
matrix products: one for u in the E-step, and one for the sums of u times (1, x, u) in the M-step.
"""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from ..._backend import Array, Backend, DType
from ..._dataset.blocks import Task
from ..._kernels.base import (
    LOG2_E,
    Kernel,
    Sums,
    compute_mean_offsets,
    compute_weighted_sums,
    gather_candidates,
    multiply_by_features,
    unpack_diagonal_sums,
)
from ..._kernels.centered import CenteredKernel
from ..._kernels.expanded import DiagonalKernel
from ..._model.parameters import MixtureParameters
from ..._model.pytree import broadcast_to_models
from .structure import LOW_RANK

_MIN_SPARSE_OPERATIONS = 2**19
"""Multiplications per component above which a loop over its significant rows is faster."""
_MIN_BLOCK_ROWS = 2048
"""Amortizes the k·q·d sums that every block accumulates, regardless of its row count."""
_MAX_MEMORY_RATIO = 8
"""Bound on the memory of the blocks, as a multiple of that of one model's loadings."""


def reserve_factor_memory(
    task: Task, parameters: MixtureParameters, n_datasets: int, has_missing: bool = False
) -> Task:
    """Add to a diagonal kernel's `task` the memory of the projections and their sums."""
    model_count, k, packed_size, d = parameters.covariances.shape
    values_per_pair = 4 * packed_size * packed_size if has_missing else packed_size
    return task._replace(
        row_bytes=task.row_bytes + 8 * values_per_pair * k * model_count // n_datasets,
        fixed_bytes=task.fixed_bytes + 8 * model_count * k * packed_size * d,
        min_block_rows=None if has_missing else _MIN_BLOCK_ROWS,
        max_working_bytes=_MAX_MEMORY_RATIO * 8 * k * packed_size * d,
    )


class FactorKernelMixin(Kernel):
    """The memory requirements shared by the kernels for rows without missing entries."""

    reserve_memory = staticmethod(reserve_factor_memory)

    @classmethod
    def get_truncated_sizes(
        cls, parameters: MixtureParameters, n_candidates: int
    ) -> tuple[int, int, int, int]:
        """Use long stacks: copying the candidates' loadings costs as much as about 100 rows."""
        feature_size, working_size, *_ = super().get_truncated_sizes(parameters, n_candidates)
        packed_size, d = parameters.covariances.shape[2:]
        return feature_size, working_size * packed_size, d * packed_size, 512


def pack_quadratic_sums(backend: Backend, square_sums: Array, latent_sums: Array) -> Array:
    """Stack the sums of x² above those of z times (1, x, z).

    The result is the `quadratic_sums` argument of `estimate_factor_covariances`.
    """
    *batch_shape, q, _ = latent_sums.shape
    left_padding, right_padding = (backend.full((*batch_shape, count), 0.0) for count in (1, q))
    return backend.xp.concat(
        [
            backend.xp.concat([left_padding, square_sums, right_padding], axis=-1)[..., None, :],
            latent_sums,
        ],
        axis=-2,
    )


def _pack_sums(backend: Backend, diagonal_sums: Array, latent_sums: Array) -> Sums:
    flat_latent_sums = backend.xp.reshape(
        backend.cast(latent_sums, backend.accumulation_dtype), (*diagonal_sums.shape[:2], -1)
    )
    return (backend.xp.concat([diagonal_sums, flat_latent_sums], axis=-1),)


def _unpack_sums(backend: Backend, sums: Array, d: int, q: int) -> tuple[Array, Array, Array]:
    counts, linear_sums, square_sums = unpack_diagonal_sums(sums[..., : 1 + 2 * d], d)
    latent_sums = backend.xp.reshape(sums[..., 1 + 2 * d :], (*counts.shape, q, -1))
    quadratic_sums = pack_quadratic_sums(backend, square_sums, latent_sums)
    latent_block_index = (..., slice(1, None), slice(1 + d, None))
    conditional_covariance_sums = LOW_RANK.expand_scalars(counts) * backend.eye(q)
    return (
        counts,
        linear_sums,
        backend.put_(
            quadratic_sums,
            latent_block_index,
            quadratic_sums[latent_block_index] + conditional_covariance_sums,
        ),
    )


class _KernelArrays(NamedTuple):
    diagonal: DiagonalKernel
    projections: Array
    """(B, k, q, 1 + d): V (−μ, I)."""


class WoodburyKernel(_KernelArrays, FactorKernelMixin):
    """Expands the distances about one center, and projects all components in one matrix product."""

    compute_features = staticmethod(DiagonalKernel.compute_features)
    get_buffer_sizes = staticmethod(DiagonalKernel.get_buffer_sizes)

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        offsets, precisions = (
            compute_mean_offsets(backend, model, center),
            model.compute_precision_diagonals(backend),
        )
        linear = precisions * offsets
        constant = model.compute_log_peak_densities(backend) - 0.5 * backend.xp.sum(
            linear * offsets, axis=-1
        )
        theta = DiagonalKernel.assemble_coefficients(
            backend, constant[..., None], linear, precisions
        )
        projections = LOW_RANK.get_projections(model.precisions_cholesky)
        column_blocks = [
            backend.cast(array, dtype)
            for array in (-(projections @ offsets[..., None]), projections)
        ]
        return cls(
            DiagonalKernel(backend.cast(theta, dtype)), backend.xp.concat(column_blocks, axis=-1)
        )

    def select_candidates(self, backend: Backend, candidates: Array) -> Self:
        return type(self)(
            self.diagonal.select_candidates(backend, candidates),
            gather_candidates(backend, self.projections, candidates),
        )

    def translate_means(self, backend: Backend, offsets: Array) -> Self:
        projected_means = (self.projections[..., 1:] @ offsets[..., None])[..., 0]
        return type(self)(
            self.diagonal.translate_means(backend, offsets),
            backend.put_(self.projections, (..., 0), -projected_means),
        )

    def translate_sums(self, backend: Backend, sums: Array, offsets: Array) -> Array:
        xp, d, q = backend.xp, offsets.shape[-1], self.projections.shape[2]
        latent_sums = xp.reshape(sums[..., 1 + 2 * d :], (*sums.shape[:2], q, -1))
        padding = backend.full((*sums.shape[:2], q), 0.0)
        shift = xp.concat([padding[..., :1], offsets, padding], axis=-1)
        translated = latent_sums[..., :1] * shift[..., None, :]
        translated += latent_sums
        diagonal_sums = self.diagonal.translate_sums(backend, sums[..., : 1 + 2 * d], offsets)
        return _pack_sums(backend, diagonal_sums, translated)[0]

    def _project_rows(self, backend: Backend, features: Array) -> Array:
        """Compute the projections u, of shape (B, k, q, m)."""
        n_models, k, q, n_columns = self.projections.shape
        stacked_projections = backend.xp.reshape(self.projections, (n_models, k * q, n_columns))
        return backend.xp.reshape(
            multiply_by_features(backend, stacked_projections, features[:, :n_columns, :]),
            (n_models, k, q, -1),
        )

    def compute_log_joint(self, backend: Backend, features: Array) -> tuple[Array, Any]:
        log_joint, projected = (
            self.diagonal.compute_log_joint(backend, features)[0],
            self._project_rows(backend, features),
        )
        log_joint += (0.5 * LOG2_E) * backend.sum_squares(projected)
        return log_joint, (features, projected)

    def complete_features(self, backend: Backend, features: Array) -> Any:
        return features, None

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        xp, (features, projected) = backend.xp, features
        n_models, k, q, n_columns = self.projections.shape
        z, m = features[:, :n_columns, :], features.shape[-1]
        if scale is not None:
            joint *= scale
        (diagonal_sums,) = self.diagonal.accumulate_sums(backend, features, joint, None)
        if (
            backend.is_cpu
            and not backend.is_jit_compiled
            and q * n_columns * m > _MIN_SPARSE_OPERATIONS
        ):
            # In high dimensions most rows have one significant responsibility, and the others are
            # below rounding error.
            is_significant = joint > xp.max(joint, axis=1, keepdims=True) * (
                backend.get_epsilon(joint.dtype) / 64
            )
            if int(xp.count_nonzero(is_significant)) < 0.4 * n_models * k * m:
                return (
                    self._compute_sparse_sums(
                        backend, z, projected, joint, is_significant, diagonal_sums
                    ),
                )
        projected = self._project_rows(backend, features) if projected is None else projected
        weighted = projected * joint[:, :, None, :]
        cross_sums = compute_weighted_sums(
            backend, z, xp.reshape(weighted, (n_models, k * q, m)), None
        )
        latent_sums = (
            xp.reshape(cross_sums, (n_models, k, q, n_columns)),
            backend.cast(weighted @ projected.mT, backend.accumulation_dtype),
        )
        return _pack_sums(backend, diagonal_sums, xp.concat(latent_sums, axis=-1))

    def _compute_sparse_sums(
        self,
        backend: Backend,
        z: Array,
        projected: Array | None,
        joint: Array,
        is_significant: Array,
        diagonal_sums: Array,
    ) -> Array:
        """Compute each component's sums over the rows where `is_significant` (B, k, m) is True."""
        xp, n_diagonal_sums = backend.xp, diagonal_sums.shape[-1]
        n_models, k, q, n_columns = self.projections.shape
        sums = backend.full((n_models, k, n_diagonal_sums + q * (n_columns + q)), 0.0)
        sums[..., :n_diagonal_sums] = diagonal_sums
        for i, j in np.argwhere(backend.to_host(xp.any(is_significant, axis=2))).tolist():
            row_indices = xp.nonzero(is_significant[i, j, :])[0]
            rows = backend.take(z[i * z.shape[0] // n_models, ...].mT, row_indices)
            if projected is None:
                u = self.projections[i, j, ...] @ rows.mT
            else:
                u = backend.take(projected[i, j, ...], row_indices, axis=1)
            weighted = u * backend.take(joint[i, j, :], row_indices)
            latent_sums = xp.concat([weighted @ rows, weighted @ u.mT], axis=1)
            sums = backend.put_(
                sums, (i, j, slice(n_diagonal_sums, None)), xp.reshape(latent_sums, (-1,))
            )
        return sums

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return _unpack_sums(backend, sums[0], d, self.projections.shape[2])


class CenteredFactorKernel(FactorKernelMixin, CenteredKernel):
    """Centers on each mean, and avoids the cancellation in the Woodbury identity for small ψ.

    A squared distance is Σ ε² / ψ + |z|², where z is the conditional mean of the factors and ε is
    the residual. `factors` therefore holds 1 / ψ, followed by q rows each of V, of the regression
    coefficients of z, and of Wᵀ.
    """

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        covariance_root, projections = LOW_RANK.compute_latent_posterior(backend, model.covariances)
        loadings = LOW_RANK.unpack_covariances(model.covariances)[1]
        row_blocks = (
            model.precisions_cholesky[..., :1, :],
            projections,
            covariance_root @ projections,
            loadings,
        )
        kernel = super().from_parameters(backend, model, center, origins, dtype)
        return kernel._replace(
            precisions_cholesky=backend.cast(backend.xp.concat(row_blocks, axis=-2), dtype)
        )

    def _split_factors(self, group: slice) -> list[Array]:
        q = self.precisions_cholesky.shape[2] // 3
        boundaries = pairwise((0, 1, 1 + q, 1 + 2 * q, 1 + 3 * q))
        return [self.precisions_cholesky[:, group, i:j, :] for i, j in boundaries]

    def compute_squared_distances(self, backend: Backend, features: Array) -> Array:
        x = broadcast_to_models(backend, features[:, None, 1:, :], self.means.shape[0])
        group_distances = []
        for group in self._split_components(backend, x.shape[-1]):
            precisions, _, coefficients, loadings = self._split_factors(group)
            residuals = x - self.means[:, group, :, None]
            latent = coefficients @ residuals
            residuals -= loadings.mT @ latent
            residuals *= residuals
            group_distances.append(
                (precisions @ residuals)[..., 0, :] + backend.sum_squares(latent)
            )
        return backend.xp.concat(group_distances, axis=1)

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return *CenteredKernel.get_buffer_sizes(n_models, k, d)[:2], 1 + 2 * d

    def accumulate_sums(
        self, backend: Backend, features: Array, joint: Array, scale: Array | None
    ) -> Sums:
        xp = backend.xp
        joint = joint if scale is None else joint * scale
        z = broadcast_to_models(backend, features[:, None, ...], self.means.shape[0])
        group_sums = []
        for group in self._split_components(backend, z.shape[-1]):
            offsets = z - self.origins[:, group, :, None]
            # Computing u about the origin shifts it by a constant, which changes no covariance.
            u = self._split_factors(group)[1] @ offsets[..., 1:, :]
            weighted = u * joint[:, group, None, :]
            group_sums.append(xp.concat([weighted @ offsets.mT, weighted @ u.mT], axis=-1))
        (diagonal_sums,) = super().accumulate_sums(backend, features, joint, None)
        return _pack_sums(backend, diagonal_sums, xp.concat(group_sums, axis=1))

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return _unpack_sums(backend, sums[0], d, self.precisions_cholesky.shape[2] // 3)
