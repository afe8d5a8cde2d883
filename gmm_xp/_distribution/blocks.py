"""Apply a function to arrays whose leading axes broadcast, in blocks of bounded size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._backend import Array, Backend, TracingBackend
from .._validation import broadcast_shapes

_CPU_BLOCK_ELEMENTS = 2**17


def get_block_elements(backend: Backend) -> int:
    """Return the target number of elements of each temporary array in a block."""
    return _CPU_BLOCK_ELEMENTS * (1 if backend.is_cpu else 128)


def map_in_blocks(
    backend: Backend,
    function: Callable[..., Array],
    arrays: Sequence[Array],
    core_ndims: Sequence[int],
    item_elements: int,
    item_shape: tuple[int, ...],
) -> Array:
    """Compute `function(*arrays)`, of shape (*broadcast leading axes, *item_shape).

    The last `core_ndims` axes of each array belong to one item, for which `function` allocates
    about `item_elements` elements. A traced call is one block, since autodiff would keep them all.
    """
    shape = broadcast_shapes(
        *[array.shape[: array.ndim - ndim] for array, ndim in zip(arrays, core_ndims, strict=True)]
    )
    n_items, max_items = math.prod(shape), max(1, get_block_elements(backend) // item_elements)
    if isinstance(backend, TracingBackend) or n_items <= max_items:
        result = function(*arrays)
        if tuple(result.shape) == shape + item_shape:
            return result
        return backend.copy(backend.xp.broadcast_to(result, shape + item_shape))
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    step, results = max(1, max_items * shape[axis] // n_items), []
    for start in range(0, shape[axis], step):
        index = slice(start, min(shape[axis], start + step))
        blocks = [
            _index_broadcast_axis(array, axis - len(shape) - ndim, index)
            for array, ndim in zip(arrays, core_ndims, strict=True)
        ]
        results.append(
            map_in_blocks(backend, function, blocks, core_ndims, item_elements, item_shape)
        )
    return backend.xp.concat(results, axis=axis)


def _index_broadcast_axis(array: Array, axis: int, index: int | slice) -> Array:
    """Index the negative `axis`. An array that is shared along that axis remains shared."""
    if array.ndim < -axis:
        return array
    if array.shape[axis] == 1:
        index = slice(None) if isinstance(index, slice) else 0
    return array[(..., index, *[slice(None)] * (-axis - 1))]


def index_batch_axes(array: Array, core_ndim: int, indices: Sequence[int | slice]) -> Array:
    """Apply one of `indices` to each batch axis, aligned at the right as in broadcasting."""
    for position, index in enumerate(indices):
        array = _index_broadcast_axis(array, position - len(indices) - core_ndim, index)
    return array


def map_lazy_chunks(
    function: Callable[[Array], Array],
    X: Array,
    batch_shape: tuple[int, ...],
    item_shape: tuple[int, ...],
    meta: Array,
) -> Array:
    """Apply `function`, which broadcasts rows against `batch_shape`, to a Dask array (..., d)."""
    n_axes = max(X.ndim - 1, len(batch_shape))
    X, sizes = X[(None,) * (n_axes + 1 - X.ndim)], (1,) * (n_axes - len(batch_shape)) + batch_shape
    X = X.rechunk({axis: -1 for axis, size in enumerate((*sizes, 0)) if size != 1})
    chunks = [X.chunks[axis] if size == 1 else (size,) for axis, size in enumerate(sizes)]
    layout: dict[str, Any] = {} if item_shape else {"drop_axis": n_axes}
    return X.map_blocks(function, chunks=(*chunks, *item_shape), meta=meta, **layout)
