"""Evaluate and sample a batch of mixtures, in bounded memory."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from .._backend import Array, Backend, DType, check_memory
from .._dataset.validation import NonFiniteError
from .._extensions.factor_analysis.structure import LOW_RANK
from .._validation import broadcast_shapes
from .blocks import map_in_blocks
from .parameters import DistributionParameters

RowFunction: TypeAlias = Callable[..., Array]
"""Maps (backend, parameters, rows (..., d), *args) to a value or a vector for each row."""


def check_result_memory(backend: Backend, shape: tuple[int, ...], dtype: DType) -> None:
    """Check that a result of `shape` fits in memory, together with the blocks that it joins."""
    n_bytes = 2 * math.prod(shape) * backend.get_itemsize(dtype)
    check_memory(
        backend, n_bytes, f"A result of shape {shape}", "Pass fewer rows or mixtures at a time."
    )


def check_finite_rows(
    backend: Backend,
    X: Array,
    name: str = "X",
    advice: str = "Use marginal() for the features that are present.",
) -> None:
    """Raise a `NonFiniteError` for the first column of `X` (..., d) that has NaN or infinity."""
    xp = backend.xp
    if not backend.to_host(xp.all(is_finite := xp.isfinite(X))):
        is_finite_column = xp.all(xp.reshape(is_finite, (-1, X.shape[-1])), axis=0)
        raise NonFiniteError(
            f"{name} contains NaN or infinity in column {{column}}. {advice}",
            int(backend.to_host(is_finite_column).argmin()),
        )


def broadcast_with_batch(
    leading_shape: tuple[int, ...], batch_shape: tuple[int, ...], name: str
) -> tuple[int, ...]:
    """Broadcast the `leading_shape` of the argument `name` against `batch_shape`."""
    try:
        return broadcast_shapes(leading_shape, batch_shape)
    except ValueError:
        raise ValueError(
            f"The leading axes {leading_shape} of {name} don't broadcast against "
            f"batch_shape={batch_shape}. To evaluate every mixture at every entry, give them the "
            f"shape {leading_shape + (1,) * len(batch_shape)}."
        ) from None


def _convert_batch_index(index: Any) -> int:
    # Torch converts any tensor of one element to an index, including a mask.
    is_mask = isinstance(index, bool) or "bool" in str(getattr(index, "dtype", ""))
    if not is_mask and not getattr(index, "ndim", 0):
        with suppress(TypeError):
            return operator.index(index)
    raise TypeError(
        "A Mixture supports an integer or a slice as the index of each batch axis, as in "
        f"mixture[0] or mixture[2:5, 1]. Got {type(index).__name__}. To select by a list, an "
        "integer array or a mask, index the parameter arrays and build a new Mixture."
    )


def validate_batch_key(key: Any, batch_shape: tuple[int, ...]) -> list[int | slice]:
    """Convert `key` to one in-range integer or non-empty slice for each batch axis."""
    keys = key if isinstance(key, tuple) else (key,)
    if len(keys) > len(batch_shape):
        error_type = IndexError if batch_shape else TypeError
        raise error_type(f"Too many indices for a Mixture with batch_shape={batch_shape}.")
    indices: list[int | slice] = []
    for index, size in zip(keys, batch_shape, strict=False):
        if isinstance(index, slice):
            start, stop, step = index.indices(size)
            if start >= stop or step < 0:
                raise IndexError(f"{index} must be non-empty and increasing for the size {size}.")
            indices.append(slice(start, stop, step))
        elif -size <= (integer := _convert_batch_index(index)) < size:
            indices.append(integer)
        else:
            raise IndexError(f"Index {index} is out of range for batch_shape={batch_shape}.")
    return indices + [slice(None)] * (len(batch_shape) - len(keys))


def evaluate_in_blocks(
    backend: Backend,
    function: RowFunction,
    model: DistributionParameters,
    X: Array,
    item_shape: tuple[int, ...],
    dtype: DType,
    *args: Any,
) -> Array:
    """Apply `function` to rows `X` (..., d). Each row's result has `item_shape` and `dtype`."""

    def evaluate_block(rows: Array, *arrays: Array) -> Array:
        block_model = DistributionParameters(model.structure, *arrays)
        rows = backend.cast(rows, backend.accumulation_dtype)
        return backend.cast(backend.jit_compile(function)(backend, block_model, rows, *args), dtype)

    k, d = model.means.shape[-2:]
    item_elements = k * d + math.prod(item_shape)
    return map_in_blocks(
        backend, evaluate_block, (X, *model[1:]), (1, *model.core_ndims), item_elements, item_shape
    )


def compute_covariance_roots(backend: Backend, model: DistributionParameters) -> Array:
    """Compute R in the layout of the covariances, for `transform_normals`.

    For dense covariances, RᵀR = Σ. Otherwise, variances are replaced by standard deviations.
    """
    if model.structure.is_low_rank:
        specific_variances, loadings = LOW_RANK.unpack_covariances(model.covariances)
        return LOW_RANK.pack_covariances(backend, backend.xp.sqrt(specific_variances), loadings)
    if model.structure.is_dense:
        return backend.invert_upper_triangular(model.precisions_cholesky)
    return backend.xp.sqrt(model.covariances)


def count_normals(model: DistributionParameters) -> int:
    """Count the standard normal variates that one sample requires."""
    n_factors = model.covariances.shape[-2] - 1 if model.structure.is_low_rank else 0
    return model.means.shape[-1] + n_factors


def transform_normals(model: DistributionParameters, normals: Array, roots: Array) -> Array:
    """Map `normals` (..., m, n_normals) to offsets (..., m, d) from a component's mean."""
    if model.structure.is_low_rank:
        d = roots.shape[-1]
        return normals[..., :d] * roots[..., :1, :] + normals[..., d:] @ roots[..., 1:, :]
    return normals @ roots if model.structure.is_dense else normals * roots[..., None, :]


def _select_components(backend: Backend, array: Array, core_ndim: int, components: Array) -> Array:
    """Gather entry `components` (...,) along the component axis of each mixture in `array`."""
    xp, axis = backend.xp, array.ndim - core_ndim
    batch_shape, k, item_shape = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if k == 1:  # tied, or one component
        return xp.reshape(array, (*batch_shape, *item_shape))
    indices = components + k * xp.reshape(backend.arange(math.prod(batch_shape)), batch_shape)
    selected = backend.take(xp.reshape(array, (-1, *item_shape)), xp.reshape(indices, (-1,)))
    return xp.reshape(selected, (*indices.shape, *item_shape))


def sample_batch(
    backend: Backend, model: DistributionParameters, n: int, seed: int, dtype: DType
) -> Array:
    """Draw independent samples (n, *batch_shape, d)."""
    xp, rng, (k, d) = backend.xp, np.random.default_rng(seed), model.means.shape[-2:]
    roots, core_ndims = compute_covariance_roots(backend, model), (0, *model.core_ndims[:3])
    n_normals = count_normals(model)

    def sample_block(template: Array, weights: Array, means: Array, roots: Array) -> Array:
        variates = backend.sample_normal(
            int(rng.integers(2**31)), (*template.shape, 1 + n_normals), backend.accumulation_dtype
        )
        uniforms = backend.apply_special_function("erfc", variates[..., :1] / math.sqrt(2)) / 2
        cumulative = xp.cumulative_sum(weights, axis=-1)
        is_beyond = cumulative[..., :-1] < uniforms * cumulative[..., -1:]
        components = xp.sum(backend.cast(is_beyond, backend.index_dtype), axis=-1)
        roots = _select_components(backend, roots, core_ndims[3], components)
        offsets = transform_normals(model, variates[..., None, 1:], roots)[..., 0, :]
        return backend.cast(_select_components(backend, means, 2, components) + offsets, dtype)

    template = xp.broadcast_to(backend.full((), 0.0), (n, *model.batch_shape))
    item_elements = k + math.prod(roots.shape[roots.ndim + 1 - core_ndims[3] :])
    arrays = template, model.weights, model.means, roots
    return map_in_blocks(backend, sample_block, arrays, core_ndims, item_elements, (d,))
