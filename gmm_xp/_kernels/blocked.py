"""The kernel for full covariances with too many features to build the quadratic feature map φ.

The E-step multiplies by triangular Cholesky factors, and the M-step accumulates one triangle. Both
are split into row panels and stacked over the components, which gives large dense matrix products
that skip the other triangle.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from .._backend import Array, Backend, DType, NumPyArray
from .._dataset.blocks import build_design_matrix
from .._model.parameters import MixtureParameters
from .._model.structure import DENSE
from .base import (
    LOG2_E,
    Kernel,
    Sums,
    compute_gram_translation,
    compute_mean_offsets,
    compute_weighted_sums,
    gather_candidates,
    multiply_by_features,
    unpack_gram,
)

_MAX_SPARSE_DENSITY = 0.4
"""Above this fraction of significant responsibilities, gathering rows costs more than it saves."""


def _compute_panel_bounds(size: int, n_components: int) -> list[tuple[int, int]]:
    """Split `size` rows into the smallest panels that multiply at full speed once stacked."""
    n_panels = max(1, round(size / max(8, 96 // n_components)))
    return list(pairwise(size * i // n_panels for i in range(n_panels + 1)))


class _WhiteningPanels(NamedTuple):
    log_peaks: Array
    panels: tuple[Array, ...]
    """Row panels of Uᵀ(−μ, I), each (B, k × panel height, number of nonzero columns)."""


class BlockedFullKernel(_WhiteningPanels, Kernel):
    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        return build_design_matrix(backend, x, center, dtype, contiguous=True)

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 1 + d, n_models * k * (2 + _compute_panel_bounds(d, n_models * k)[0][1]), d * d

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        xp = backend.xp
        n_models, k, d = model.means.shape
        whitened_means = (
            compute_mean_offsets(backend, model, center)[..., None, :] @ model.precisions_cholesky
        )
        whitening_matrices = backend.cast(
            math.sqrt(LOG2_E / 2) * xp.concat([-whitened_means, model.precisions_cholesky], axis=2),
            dtype,
        ).mT
        bounds = _compute_panel_bounds(d, k * n_models // center.shape[0])
        panels = (
            xp.reshape(backend.copy(whitening_matrices[..., i:j, : j + 1]), (n_models, -1, j + 1))
            for i, j in bounds
        )
        return cls(
            backend.cast(LOG2_E * model.compute_log_peak_densities(backend), dtype), tuple(panels)
        )

    def select_candidates(self, backend: Backend, candidates: Array) -> Self:
        def take_panel(panel: Array) -> Array:
            rows = gather_candidates(
                backend, backend.xp.reshape(panel, (*self.log_peaks.shape, -1)), candidates
            )
            return backend.xp.reshape(rows, (candidates.shape[0], -1, panel.shape[-1]))

        return type(self)(
            gather_candidates(backend, self.log_peaks, candidates),
            tuple(map(take_panel, self.panels)),
        )

    def translate_means(self, backend: Backend, offsets: Array) -> Self:
        def translate_panel(panel: Array) -> Array:
            width = panel.shape[-1]
            rows = backend.xp.reshape(panel, (*self.log_peaks.shape, -1, width))
            whitened_means = rows[..., 1:] @ offsets[..., : width - 1, None]
            return backend.put_(
                panel, (..., 0), -backend.xp.reshape(whitened_means, panel.shape[:2])
            )

        return self._replace(panels=tuple(map(translate_panel, self.panels)))

    def translate_sums(self, backend: Backend, sums: Array, offsets: Array) -> Array:
        translated = compute_gram_translation(backend, sums[..., 0], offsets)
        translated += sums
        return translated

    def compute_log_joint(self, backend: Backend, features: Array) -> tuple[Array, Any]:
        log_joint = self.log_peaks[..., None]
        for panel in self.panels:
            whitened = multiply_by_features(backend, panel, features[:, : panel.shape[-1], :])
            shape = (*self.log_peaks.shape, -1, features.shape[-1])
            log_joint = log_joint - backend.sum_squares(backend.xp.reshape(whitened, shape))
        return log_joint, features

    def accumulate_sums(
        self, backend: Backend, features: Array, joint: Array, scale: Array | None
    ) -> Sums:
        xp = backend.xp
        n_datasets, size, m = features.shape
        n_models, k, _ = joint.shape
        if scale is not None:
            joint *= scale
        if backend.is_threaded and n_datasets == 1 and size > 32:
            # In high dimensions, most rows have only one responsibility above rounding error.
            is_significant = joint > xp.max(joint, axis=2, keepdims=True) * (
                backend.get_epsilon(joint.dtype) / 64
            )
            if xp.count_nonzero(is_significant) < _MAX_SPARSE_DENSITY * n_models * k * m:
                return (_compute_sparse_grams(backend, features[0, ...], joint, is_significant),)
        joint = xp.reshape(joint, (n_datasets, -1, 1, m))
        lower_grams = backend.full((n_models, k, size, size), 0.0)
        for i, j in _compute_panel_bounds(size, k * n_models // n_datasets):
            weighted = xp.reshape(
                backend.multiply(joint, features[:, None, i:j, :]), (n_models, -1, m)
            )
            sums = xp.reshape(
                compute_weighted_sums(backend, features[:, :j, :], weighted, None),
                (n_models, k, -1, j),
            )
            lower_grams = backend.put_(lower_grams, (..., slice(i, j), slice(j)), sums)
        return (lower_grams,)

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return unpack_gram(
            backend.xp.where(
                backend.get_constant(_build_lower_triangle_mask, d + 1), sums[0], sums[0].mT
            )
        )


def _build_lower_triangle_mask(size: int) -> NumPyArray:
    return np.tri(size, dtype=bool)


def _compute_sparse_grams(
    backend: Backend, z: Array, responsibilities: Array, is_significant: Array
) -> Array:
    """Compute each component's weighted Gram matrix from only its significant rows."""
    xp = backend.xp
    n_models, k, _ = responsibilities.shape
    rows = backend.copy(z.mT)
    grams = backend.empty((n_models, k, z.shape[0], z.shape[0]), backend.accumulation_dtype)
    for i, j in np.ndindex(n_models, k):
        row_indices = xp.nonzero(is_significant[i, j, :])[0]
        weighted = backend.take(rows, row_indices)
        weighted *= xp.sqrt(backend.take(responsibilities[i, j, :], row_indices))[:, None]
        grams[i, j, ...] = DENSE.compute_gram(backend, weighted.mT)
    return grams
