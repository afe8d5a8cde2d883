"""Draw rows from a mixture, on its device."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend import (
    NUMPY,
    Array,
    Backend,
    DType,
    NumPyArray,
    ThreadPoolContext,
    match_float_dtype,
)
from .._extensions.factor_analysis.structure import LOW_RANK
from .._extensions.noise.component import NoiseBox
from .._model.parameters import MixtureParameters

_CPU_CHUNK_ELEMENTS = 2**17
"""Elements per chunk. Each chunk has its own seed, so results don't depend on the thread count."""
_MAX_HOST_VARIATES = 2**14
"""Up to this many variates come from NumPy's generator, and so are the same in every library.

That takes about as long as the overhead of a call. Larger draws use the faster native generator.
"""


class ColoringTransform(NamedTuple):
    """Maps standard normal rows z to z U⁻¹ + μ, whose covariance is (U Uᵀ)⁻¹."""

    means: Array
    """(k, 1, d)."""
    scale_factors: Array
    """U⁻¹: (k, d, d), or (k, 1, d) if diagonal. k is 1 if tied."""
    loadings: Array | None = None
    """(k, q, d), for factor analysis. They map q additional entries of z to the features."""

    @property
    def n_normals(self) -> int:
        """The number of standard normal variates per sample: the length of z."""
        return self.means.shape[2] + (0 if self.loadings is None else self.loadings.shape[1])

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, dtype: DType
    ) -> "ColoringTransform":
        """Factorize `model.covariances`, which the user may have edited, as scikit-learn does."""
        if model.structure.is_low_rank:
            specific_variances, loadings = LOW_RANK.unpack_covariances(model.covariances[0, ...])
            arrays = (
                model.means[0, :, None, :],
                backend.xp.sqrt(specific_variances)[:, None, :],
                loadings,
            )
            return cls(*(backend.cast(array, dtype) for array in arrays))
        precisions_cholesky = model.structure.compute_precision_cholesky(backend, model.covariances)
        precisions_cholesky = backend.xp.where(
            backend.xp.isfinite(backend.xp.sum(precisions_cholesky)),
            precisions_cholesky,
            model.precisions_cholesky,
        )[0, ...]
        scale_factors = (
            1 / precisions_cholesky[:, None, :]
            if not model.structure.is_dense
            else backend.invert_upper_triangular(precisions_cholesky)
        )
        return cls(
            backend.cast(model.means[0, :, None, :], dtype), backend.cast(scale_factors, dtype)
        )

    def transform_normals(
        self, backend: Backend, normals: Array, component_indices: Array
    ) -> Array:
        """Map `normals` (t, m, n_normals) to samples of the components `component_indices` (t,)."""
        scale_factors = (
            self.scale_factors
            if self.scale_factors.shape[0] == 1
            else backend.take(self.scale_factors, component_indices)
        )
        d = scale_factors.shape[2]
        rows = (
            normals[..., :d] * scale_factors
            if scale_factors.shape[1] == 1
            else normals @ scale_factors
        )
        if self.loadings is not None:
            rows += normals[..., d:] @ backend.take(self.loadings, component_indices)
        rows += backend.take(self.means, component_indices)
        return rows


def draw_rows(
    thread_pool: ThreadPoolContext,
    coloring: ColoringTransform,
    counts: NumPyArray,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Draw `counts[j]` rows from each component j in order. Also return each row's component."""
    is_small = int(counts.sum()) * coloring.n_normals <= _MAX_HOST_VARIATES
    draw = _draw_in_chunks if thread_pool.backend.is_threaded else _draw_in_tiles
    return draw(thread_pool, coloring, counts, rng, is_small)


def draw_permutation(backend: Backend, n: int, rng: np.random.Generator) -> Array:
    """Draw a permutation of `n` row indices."""
    seed = int(rng.integers(2**31))
    if n <= _MAX_HOST_VARIATES:
        return backend.from_host(NUMPY.sample_permutation(seed, n))
    return backend.sample_permutation(seed, n)


def _draw_host_normals(backend: Backend, seed: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """Draw standard normal values that do not depend on `backend`."""
    host_dtype = match_float_dtype(dtype, backend, NUMPY)
    return backend.from_host(NUMPY.sample_normal(seed, shape, host_dtype), dtype)


def draw_uniform_noise(box: NoiseBox, n: int, rng: np.random.Generator) -> NumPyArray:
    """Draw `n` rows uniformly from a single `box` of NumPy arrays."""
    return box.center + np.exp(box.log_widths) * (rng.random((n, box.center.shape[1])) - 0.5)


def _draw_in_chunks(
    thread_pool: ThreadPoolContext,
    coloring: ColoringTransform,
    counts: NumPyArray,
    rng: np.random.Generator,
    use_host_generator: bool,
) -> tuple[Array, Array]:
    backend, (k, _, d), dtype = thread_pool.backend, coloring.means.shape, coloring.means.dtype
    component_indices = backend.from_host(np.arange(k).repeat(counts))
    n, chunk_size = component_indices.shape[0], max(1, _CPU_CHUNK_ELEMENTS // d)
    component_ends = counts.cumsum()
    seeds = rng.integers(2**31, size=-(-n // chunk_size)).tolist()
    X = backend.empty((1, n, d), dtype)
    draw_normals = (
        partial(_draw_host_normals, backend) if use_host_generator else backend.sample_normal
    )

    def fill_chunks(chunk_indices: Iterable[int]) -> None:
        for chunk_index in chunk_indices:
            start, stop = chunk_index * chunk_size, min(n, (chunk_index + 1) * chunk_size)
            normals = draw_normals(seeds[chunk_index], (1, stop - start, coloring.n_normals), dtype)
            i = start
            while i < stop:
                j = min(stop, int(component_ends[component_ends.searchsorted(i, "right")]))
                X[:, i:j, :] = coloring.transform_normals(
                    backend, normals[:, i - start : j - start, :], component_indices[i : i + 1]
                )
                i = j

    if len(seeds) == 1:
        fill_chunks([0])
    else:
        thread_pool.map_partitions(fill_chunks, range(len(seeds)))
    return X[0, ...], component_indices


def _draw_in_tiles(
    thread_pool: ThreadPoolContext,
    coloring: ColoringTransform,
    counts: NumPyArray,
    rng: np.random.Generator,
    use_host_generator: bool,
) -> tuple[Array, Array]:
    """Draw whole tiles per component, so that kernel launches are few and shapes deterministic."""
    backend, k, dtype = thread_pool.backend, coloring.means.shape[0], coloring.means.dtype
    n = int(counts.sum())
    # Each tile gets a copy of its component's scale factor, which should not exceed it in size.
    tile_rows = max(
        n // (4 * k), coloring.scale_factors.shape[1] if coloring.scale_factors.shape[0] > 1 else 1
    )
    tile_counts = -(-counts // tile_rows)
    tile_components = np.resize(np.arange(k).repeat(tile_counts), min(n, n // tile_rows + k))
    padding = tile_counts * tile_rows - counts
    padding_offsets = padding.cumsum() - padding
    seed, shape = int(rng.integers(2**31)), (tile_components.size, tile_rows, coloring.n_normals)
    if use_host_generator:
        # Give each row the variates that it has in `_draw_in_chunks`. Padding repeats row 0.
        row_indices = np.zeros(tile_components.size * tile_rows, int)
        row_indices[np.arange(n) + padding_offsets.repeat(counts)] = np.arange(n)
        normals = _draw_host_normals(backend, seed, (n, coloring.n_normals), dtype)
        normals = backend.xp.reshape(backend.take(normals, backend.from_host(row_indices)), shape)
    else:
        normals = backend.sample_normal(seed, shape, dtype)
    tile_components, component_ends, padding_offsets = map(
        backend.from_host, (tile_components, counts.cumsum(), padding_offsets)
    )
    return backend.jit_compile(_gather_tiled_samples)(
        backend, coloring, normals, tile_components, component_ends, padding_offsets, n
    )


def _gather_tiled_samples(
    backend: Backend,
    coloring: ColoringTransform,
    normals: Array,
    tile_components: Array,
    component_ends: Array,
    padding_offsets: Array,
    n: int,
) -> tuple[Array, Array]:
    rows = backend.xp.reshape(
        coloring.transform_normals(backend, normals, tile_components), (-1, coloring.means.shape[2])
    )
    row_indices = backend.arange(n)
    component_indices = backend.cast(
        backend.xp.searchsorted(component_ends, row_indices, side="right"), backend.index_dtype
    )
    return backend.take(
        rows, row_indices + backend.take(padding_offsets, component_indices)
    ), component_indices
