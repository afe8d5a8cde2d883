"""Gaussian conditioning on observed features, for missing values, `conditional` and `regress`.

With precision P and missing features h, the missing part has covariance C = (P_hh)⁻¹ and offset −C
(P y)_h from its mean, where y is the row's offset from the mean with 0 in the missing entries. The
missing features may differ between rows, but their number q must be the same.
"""

from typing import NamedTuple

from ..._backend import Array, Backend


class MissingIndices(NamedTuple):
    """The q missing entries in each column of a (d, m) array, as indices into flattened arrays."""

    observed_mask: Array
    """(d, m): 1 for an observed entry, 0 for a missing one."""
    entry_indices: Array
    """(q·m,) into (d, m)."""
    pair_indices: Array
    """(q·q·m,) into (d, d), or (q·q,) if all columns have the same missing features."""
    inverse_indices: Array
    """(d·m,) into (q, m). An observed entry has the index q·m, one past the end."""

    @classmethod
    def from_mask(
        cls, backend: Backend, missing_mask: Array, q: int, same_pattern: bool = False
    ) -> "MissingIndices":
        """Build the indices from `missing_mask` (d, m), which has `q` True entries per column."""
        xp = backend.xp
        d, m = missing_mask.shape
        missing_flags = backend.cast(missing_mask, backend.index_dtype)
        feature_indices = xp.argsort(-missing_flags, axis=0, stable=True)[:q, :]
        column_indices = backend.arange(m)
        inverse_indices = xp.where(
            missing_mask, (xp.cumulative_sum(missing_flags, axis=0) - 1) * m + column_indices, q * m
        )
        patterns = feature_indices[:, :1] if same_pattern else feature_indices
        pair_indices = patterns[:, None, :] * d + patterns[None, :, :]
        flat_indices = (
            xp.reshape(a, (-1,))
            for a in (feature_indices * m + column_indices, pair_indices, inverse_indices)
        )
        return cls(1 - backend.cast(missing_flags, backend.accumulation_dtype), *flat_indices)


class ConditionalMoments(NamedTuple):
    offsets: Array
    """(B, k, d, m): rows minus means, with conditional means in the missing entries."""
    covariances: Array
    """(B, k, q, q, m): conditional covariances of the missing entries."""
    log_det: Array
    """(B, k, m): log-determinants of `covariances`."""


def condition_on_observed(
    backend: Backend,
    columns: Array,
    missing_indices: MissingIndices,
    means: Array,
    precisions: Array,
) -> ConditionalMoments:
    """Condition each component on the observed entries of the finite array `columns` (d, m)."""
    xp = backend.xp
    n_models, k, d = means.shape
    m = columns.shape[-1]
    q = missing_indices.entry_indices.shape[0] // m
    offsets = columns - means[..., None]
    offsets *= backend.cast(missing_indices.observed_mask, offsets.dtype)
    precision_blocks = backend.take(
        xp.reshape(precisions, (n_models, -1, d * d)), missing_indices.pair_indices, axis=2
    )
    precision_blocks = xp.reshape(precision_blocks, (*precision_blocks.shape[:2], q, q, -1))
    gradients = backend.take(
        xp.reshape(precisions @ offsets, (n_models, k, d * m)),
        missing_indices.entry_indices,
        axis=2,
    )
    covariances, log_det, shift = solve_by_sweeps(
        backend, precision_blocks, xp.reshape(gradients, (n_models, k, q, m))
    )
    zero = backend.full((n_models, k, 1), 0.0, shift.dtype)
    padded = xp.concat([-xp.reshape(shift, (n_models, k, -1)), zero], axis=2)
    imputed_offsets = xp.reshape(
        backend.take(padded, missing_indices.inverse_indices, axis=2), offsets.shape
    )
    # Do not modify `offsets` in place: automatic differentiation needs it.
    imputed_offsets += offsets
    return ConditionalMoments(imputed_offsets, covariances, log_det)


def solve_by_sweeps(
    backend: Backend, matrices: Array, vectors: Array
) -> tuple[Array, Array, Array]:
    """Compute A⁻¹, log|A⁻¹| and A⁻¹v for positive definite A (..., q, q, m) and v (..., q, m).

    For many small matrices, q vectorized sweep operations are faster than one LAPACK call per
    matrix. The vectors are swept too, since multiplying by the inverse would lose all accuracy for
    collinear features.
    """
    xp = backend.xp
    q = matrices.shape[-2]
    if q == 1:
        pivot = matrices[..., 0, :, :]
        return 1 / matrices, -xp.log(pivot[..., 0, :]), vectors / pivot
    log_det: Array = 0.0
    eye = backend.cast(backend.eye(q), matrices.dtype)
    for j in range(q):
        basis_vector = eye[j, :, None]
        off_pivot_mask = 1 - basis_vector
        pivot = matrices[..., j, j, :]
        column = matrices[..., j, :, :] * off_pivot_mask - basis_vector
        scaled_column = column / pivot[..., None, :]
        matrices = matrices * (off_pivot_mask[:, None, :] * off_pivot_mask)
        matrices -= column[..., :, None, :] * scaled_column[..., None, :, :]
        vectors = vectors * off_pivot_mask - scaled_column * vectors[..., j : j + 1, :]
        log_det = log_det - xp.log(pivot)
    return -matrices, log_det, vectors
