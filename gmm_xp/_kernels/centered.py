"""The centered kernel, which subtracts each mean first: slower, but accurate for any means."""

from typing import Any, NamedTuple, Self

from .._backend import Array, Backend, DType
from .._dataset.blocks import build_design_matrix
from .._model.parameters import MixtureParameters
from .._model.pytree import broadcast_to_models
from .._model.structure import CovarianceStructure
from .base import LOG2_E, Kernel, Sums, gather_candidates, unpack_diagonal_sums, unpack_gram


def get_temporary_bytes(backend: Backend) -> int:
    """Return the target size of a temporary array of offsets: a core's cache on a worker thread."""
    return 2**20 if backend.is_threaded else 2**25 if backend.is_cpu else 2**29


class _Parameters(NamedTuple):
    structure: CovarianceStructure
    log_peaks: Array
    means: Array
    precisions_cholesky: Array
    origins: Array


class CenteredKernel(_Parameters, Kernel):
    is_centered = True

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        return build_design_matrix(backend, x, None, dtype, contiguous=True)

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 1 + d, n_models * (2 * k + 2 * d), d * d

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        # A leading 0 preserves the 1 of z = (1, x) when an origin is subtracted.
        origins = backend.xp.concat([backend.full((*origins.shape[:2], 1), 0.0), origins], axis=-1)
        arrays = (
            LOG2_E * model.compute_log_peak_densities(backend),
            model.means,
            model.precisions_cholesky,
            origins,
        )
        return cls(model.structure, *(backend.cast(array, dtype) for array in arrays))

    def select_candidates(self, backend: Backend, candidates: Array) -> Self:
        selected = {
            name: gather_candidates(backend, getattr(self, name), candidates)
            for name in ("log_peaks", "means", "origins")
        }
        factors = (
            self.precisions_cholesky
            if self.structure.is_tied
            else gather_candidates(backend, self.precisions_cholesky, candidates)
        )
        return self._replace(precisions_cholesky=factors, **selected)

    def _split_components(self, backend: Backend, m: int) -> list[slice]:
        """Split the components into slices whose offsets for m rows fit the temporary size."""
        n_models, k, d = self.means.shape
        group_size = max(
            1,
            get_temporary_bytes(backend)
            // (n_models * d * m * backend.get_itemsize(self.means.dtype)),
        )
        return [slice(i, min(k, i + group_size)) for i in range(0, k, group_size)]

    def compute_squared_distances(self, backend: Backend, features: Array) -> Array:
        """Compute the squared Mahalanobis distances, (B, k, m)."""
        x = broadcast_to_models(backend, features[:, None, 1:, :], self.means.shape[0])
        group_distances = []
        for group in self._split_components(backend, x.shape[-1]):
            factors = (
                self.precisions_cholesky
                if self.structure.is_tied
                else self.precisions_cholesky[:, group, ...]
            )
            group_distances.append(
                self.structure.compute_squared_mahalanobis(
                    backend, factors, x - self.means[:, group, :, None]
                )
            )
        return (
            group_distances[0]
            if len(group_distances) == 1
            else backend.xp.concat(group_distances, axis=1)
        )

    def compute_log_joint(self, backend: Backend, features: Array) -> tuple[Array, Any]:
        return self.log_peaks[..., None] - (0.5 * LOG2_E) * self.compute_squared_distances(
            backend, features
        ), features

    def accumulate_sums(
        self, backend: Backend, features: Array, joint: Array, scale: Array | None
    ) -> Sums:
        xp = backend.xp
        joint = joint if scale is None else joint * scale
        z = broadcast_to_models(backend, features[:, None, ...], self.means.shape[0])
        group_sums = []
        for group in self._split_components(backend, z.shape[-1]):
            offsets = z - self.origins[:, group, :, None]
            if self.structure.is_dense:
                offsets *= xp.sqrt(joint[:, group, None, :])
                group_sums.append(self.structure.compute_gram(backend, offsets))
            else:
                first_moments = offsets @ joint[:, group, :, None]
                offsets *= offsets
                second_moments = offsets[..., 1:, :] @ joint[:, group, :, None]
                group_sums.append(xp.concat([first_moments, second_moments], axis=-2)[..., 0])
        return (backend.cast(xp.concat(group_sums, axis=1), backend.accumulation_dtype),)

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        return unpack_gram(sums[0]) if self.structure.is_dense else unpack_diagonal_sums(sums[0], d)
