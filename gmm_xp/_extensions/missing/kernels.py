"""Kernels for rows with missing entries. They support a single data set.

A row's density is the marginal density of its observed entries. In the sums, a missing entry is
replaced by its conditional mean and its conditional covariance is added to the scatter, so EM is
exact.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ..._backend import Array, Backend, DType
from ..._dataset.blocks import Block, Call, Task, build_design_matrix
from ..._kernels.base import LOG2_E, Kernel, PerRowArrays, PreparedBlock, Sums, compute_mean_offsets
from ..._kernels.centered import get_temporary_bytes
from ..._kernels.expanded import ExpandedKernel
from ..._model.parameters import LOG_2PI, MixtureParameters, SufficientStatistics
from ..._model.pytree import tree_map
from ..._model.structure import DENSE
from .conditioning import ConditionalMoments, MissingIndices, condition_on_observed


def _center_if_low_precision(backend: Backend, points: Array, center: Array, dtype: DType) -> Array:
    """Subtract `center` if `dtype` is not the accumulation dtype, to keep the means accurate."""
    return (
        points
        if dtype == backend.accumulation_dtype
        else backend.cast(points - backend.cast(center, points.dtype), dtype)
    )


def _zero_fill_missing(
    backend: Backend, x: Array, center: Array, dtype: DType
) -> tuple[Array, Array]:
    """Transpose `x` (m, d), set its missing entries to 0, and also return their mask."""
    x = x if x.dtype == backend.accumulation_dtype else backend.cast(x, dtype)
    columns = _center_if_low_precision(backend, backend.copy(x.mT), center.mT, dtype)
    missing_mask = backend.xp.isnan(columns)
    return backend.xp.where(missing_mask, 0.0, columns), missing_mask


class _KernelArrays(NamedTuple):
    model: MixtureParameters
    log_peaks: Array
    means: Array
    precisions_cholesky: Array
    precisions: Array
    shifts: Array | None
    """(B, k, d): the means minus the origins of the sums; None if they are the same."""


class MissingKernel(_KernelArrays, Kernel):
    """Base class. The first feature from `compute_log_joint` is the imputed rows minus each
    mean."""

    is_centered = True

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        means = _center_if_low_precision(backend, model.means, center[:, None, :], dtype)
        arrays = (
            model.compute_log_peak_densities(backend),
            means,
            model.precisions_cholesky,
            model.structure.compute_precisions(model.precisions_cholesky),
        )
        shifts = None if origins is model.means else backend.cast(model.means - origins, dtype)
        log_peaks, means, precisions_cholesky, precisions = (
            backend.cast(array, dtype) for array in arrays
        )
        return cls(model, log_peaks, means, precisions_cholesky, precisions, shifts)

    def complete_features(self, backend: Backend, features: Any) -> Any:
        return self.compute_log_joint(backend, features)[1]

    def _shift_to_origins(self, offsets: Array) -> Array:
        if self.shifts is not None:
            offsets += self.shifts[..., None]
        return offsets


class DenseMissingKernel(MissingKernel):
    """Groups the rows by their number of missing entries, regardless of the pattern."""

    @classmethod
    def build_task(
        cls, backend: Backend, shape: tuple[int, int, int], center: Array, dtype: DType, run: Call
    ) -> Task:
        # Use long blocks for sorting, then split them to fit the temporary memory limit.
        n_models, k, d = shape
        prepare = Call(cls._prepare_sorted_blocks, (n_models * k, center, dtype))
        return Task(run, 8 * d, prepare, 8 * (4 * d + 2), (cls, n_models * k, dtype), True, 2**24)

    @staticmethod
    def _prepare_sorted_blocks(
        backend: Backend, block: Block, n_components: int, center: Array, dtype: DType
    ) -> list[PreparedBlock]:
        xp = backend.xp
        x, per_row = block.x[0, ...], PerRowArrays.from_block(backend, block, dtype)
        d = x.shape[1]
        missing_counts = xp.sum(backend.cast(x != x, backend.index_dtype), axis=1)
        order = xp.argsort(missing_counts, stable=True)
        group_ends = backend.to_host(
            xp.searchsorted(
                backend.take(missing_counts, order), backend.arange(d + 1), side="right"
            )
        )

        def prepare_rows(row_indices: Array, q: int) -> PreparedBlock:
            columns, missing_mask = _zero_fill_missing(
                backend, backend.take(x, row_indices), center, dtype
            )
            selected_per_row = tree_map(
                lambda values: backend.take(values, row_indices, axis=2), per_row
            )
            missing_indices = MissingIndices.from_mask(backend, missing_mask, q) if q else None
            missing_indices = missing_indices and missing_indices._replace(
                observed_mask=backend.cast(missing_indices.observed_mask, dtype)
            )
            return PreparedBlock(
                (columns, missing_indices), selected_per_row._replace(row_indices=row_indices)
            )

        prepared_blocks = []
        for q in np.flatnonzero(np.diff(group_ends, prepend=0)).tolist():
            start, end = int(group_ends[q - 1]) if q else 0, int(group_ends[q])
            chunk_size = max(
                1,
                get_temporary_bytes(backend)
                // (backend.get_itemsize(dtype) * n_components * (d + q * q)),
            )
            prepared_blocks += [
                prepare_rows(order[i : min(end, i + chunk_size)], q)
                for i in range(start, end, chunk_size)
            ]
        return prepared_blocks

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        (columns, missing_indices), means, log_peaks = (
            features,
            self.means,
            self.log_peaks[..., None],
        )
        if missing_indices is None:
            conditional = ConditionalMoments(columns - means[..., None], None, None)
        else:
            conditional = condition_on_observed(
                backend, columns, missing_indices, means, self.precisions
            )
            # p(observed) = p(observed, conditional mean) / p(conditional mean | observed)
            log_peaks = log_peaks + 0.5 * (
                conditional.log_det + conditional.covariances.shape[2] * LOG_2PI
            )
        distances = DENSE.compute_squared_mahalanobis(
            backend, self.precisions_cholesky, conditional.offsets
        )
        return LOG2_E * (log_peaks - 0.5 * distances), (
            conditional.offsets,
            conditional.covariances,
            missing_indices,
        )

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        xp = backend.xp
        offsets, covariances, missing_indices = features
        n_models, k, d = self.model.means.shape
        joint = joint if scale is None else joint * scale
        offsets = self._shift_to_origins(offsets)
        quadratic_sums = (offsets * joint[:, :, None, :]) @ offsets.mT
        if missing_indices is not None:
            weighted_covariances = xp.reshape(
                covariances * joint[:, :, None, None, :], (n_models * k, -1)
            )
            quadratic_sums = quadratic_sums + xp.reshape(
                backend.sum_by_index(weighted_covariances, missing_indices.pair_indices, d * d),
                quadratic_sums.shape,
            )
        sums = xp.sum(joint, axis=-1), (offsets @ joint[..., None])[..., 0], quadratic_sums
        return tuple(backend.cast(array, backend.accumulation_dtype) for array in sums)

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return sums[0], sums[1], DENSE.symmetrize(sums[2])


class DiagonalMissingKernel(MissingKernel):
    """Masks the missing entries, as the features are independent. Uses the accumulation dtype."""

    @staticmethod
    def compute_features(
        backend: Backend, x: Array, center: Array, dtype: DType
    ) -> tuple[Array, Array]:
        columns, missing_mask = _zero_fill_missing(backend, x[0, ...], center, dtype)
        return columns, backend.cast(~missing_mask, backend.accumulation_dtype)

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 2 * d, 2 * n_models * k * (d + 1), 2 * d

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        (columns, observed_mask), model = features, self.model
        offsets = columns - model.means[..., None]
        offsets *= observed_mask
        distances = (self.precisions[..., None, :] @ (offsets * offsets))[:, :, 0, :]
        feature_constants = model.compute_log_cholesky_diagonals(backend) - 0.5 * LOG_2PI
        log_peaks = model.log_weights[..., None] + feature_constants @ observed_mask
        return LOG2_E * (log_peaks - 0.5 * distances), (offsets, observed_mask)

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        offsets, observed_mask = features
        joint = joint if scale is None else joint * scale
        offsets = self._shift_to_origins(offsets)
        linear_sums, quadratic_sums = (
            (a @ joint[..., None])[..., 0] for a in (offsets, offsets * offsets)
        )
        missing_variance_sums = self.model.covariances * (joint @ (1 - observed_mask).mT)
        return backend.xp.sum(joint, axis=-1), linear_sums, quadratic_sums + missing_variance_sums

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return sums[0], sums[1], sums[2]


class ExpandedDiagonalMissingKernel(ExpandedKernel):
    """`DiagonalMissingKernel` in expanded form: φ = (1, s·x, s·x², s), where s is the observed
    mask."""

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        d = x.shape[-1]
        z = build_design_matrix(backend, x, center, dtype, n_extra_rows=2 * d, contiguous=True)
        linear_index, square_index, mask_index = (
            (slice(None), slice(i, i + d), slice(None)) for i in range(1, 3 * d + 1, d)
        )
        observed_mask = z[linear_index] == z[linear_index]
        z = backend.put_(
            backend.put_(z, mask_index, observed_mask),
            linear_index,
            backend.xp.where(observed_mask, z[linear_index], 0.0),
        )
        return backend.apply_binary_op_(
            z, square_index, "multiply", z[linear_index], z[linear_index]
        )

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 1 + 3 * d, n_models * (k + 3), 1 + 3 * d

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        offsets, precisions = (
            compute_mean_offsets(backend, model, center),
            model.compute_precision_diagonals(backend),
        )
        linear = precisions * offsets
        feature_constants = model.compute_log_cholesky_diagonals(backend) - 0.5 * (
            LOG_2PI + linear * offsets
        )
        theta = backend.xp.concat(
            [model.log_weights[..., None], linear, -0.5 * precisions, feature_constants], axis=-1
        )
        return cls(backend.cast(LOG2_E * theta, dtype))

    def compute_statistics(
        self,
        backend: Backend,
        sums: Sums,
        model: MixtureParameters,
        origins: Array,
        totals: Array | None,
    ) -> tuple[SufficientStatistics, float]:
        d, counts, offsets = model.means.shape[-1], sums[0][..., 0], model.means - origins
        linear_sums, quadratic_sums, observed_counts = (
            sums[0][..., i : i + d] for i in range(1, 3 * d + 1, d)
        )
        missing_counts = counts[..., None] - observed_counts
        linear_sums = linear_sums + missing_counts * offsets
        quadratic_sums = quadratic_sums + missing_counts * (offsets * offsets + model.covariances)
        return SufficientStatistics.from_sums(
            backend, model.structure, origins, counts, linear_sums, quadratic_sums
        ), 0.0
