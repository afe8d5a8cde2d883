"""Dask support: apply a function to each chunk of rows, using the active scheduler."""

import operator
import uuid
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import dask
import dask.array as da
import numpy as np

from .base import Array
from .inputs import is_lazy
from .selection import get_backend

_FAN_IN = 8


def merge_column_chunks(X: Array) -> Array:
    """Rechunk `X` so that each chunk spans all columns."""
    if np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def split_into_chunks(
    X: Array, row_arrays: dict[str, Array | None]
) -> tuple[list[tuple[Any, ...]], Any]:
    """Split `X` and `row_arrays` into one tuple of delayed objects for each chunk of rows.

    Also returns the Dask arrays. A cluster keeps their chunks in memory while they are referenced.
    """
    X = merge_column_chunks(X)
    extra_arrays = [v for v in row_arrays.values() if v is not None]
    # Unknown sizes can only be matched chunk by chunk, e.g. for arrays filtered by the same mask.
    has_matching_chunks = all(
        is_lazy(v) and np.isnan(v.shape[0]) and v.numblocks[0] == X.numblocks[0]
        for v in extra_arrays
    )
    if np.isnan(X.shape[0]) and not has_matching_chunks:
        X = X.copy().compute_chunk_sizes()
    arrays = [X, *(None if v is None else _align_chunks(v, X, k) for k, v in row_arrays.items())]
    if _is_distributed():  # otherwise each pass would transfer or recompute the chunks
        arrays = list(dask.persist(*arrays))
    delayed_chunks = [
        [None] * X.numblocks[0] if a is None else a.to_delayed().ravel() for a in arrays
    ]
    return list(zip(*delayed_chunks, strict=True)), arrays


def _align_chunks(values: Array, X: Array, name: str) -> Array:
    """Rechunk `values` to match the row chunks of `X`, with one chunk along each other axis."""
    trailing_chunks = dict.fromkeys(range(1, values.ndim), -1)
    if np.isnan(X.shape[0]):
        return values.rechunk(trailing_chunks) if trailing_chunks else values
    if is_lazy(values) and np.isnan(values.shape[0]):
        values = values.copy().compute_chunk_sizes()
    if values.shape[0] != X.shape[0]:
        raise ValueError(
            f"{name} has {values.shape[0]} entries but X has {X.shape[0]} rows; pass one per row."
        )
    return da.asarray(values).rechunk({0: X.chunks[0], **trailing_chunks})


def _is_distributed() -> bool:
    return hasattr(getattr(dask.base.get_scheduler(), "__self__", None), "scheduler_info")


def run_tasks(
    function: Callable[..., Any], shared_argument: Any, calls: Sequence[Any], sum_results: bool
) -> Any:
    """Compute `function(shared_argument, *call)` for each of `calls`.

    Returns the list of results or, if `sum_results`, their sum over a fixed reduction tree.
    """
    # A closure is opaque to Dask, which would otherwise search and rebuild nested tuples.
    delayed_argument = dask.delayed(lambda: shared_argument, pure=False)()
    task = dask.delayed(function, pure=False)
    results = [task(delayed_argument, *call) for call in calls]
    if not sum_results:
        return list(dask.compute(*results, optimize_graph=False))
    delayed_sum = dask.delayed(_sum_results, pure=False)
    while len(results) > 1:
        results = [delayed_sum(*results[i : i + _FAN_IN]) for i in range(0, len(results), _FAN_IN)]
    return results[0].compute(optimize_graph=False)


def _sum_results(*results: Any) -> Any:
    non_null = [result for result in results if result is not None]
    if not non_null:
        return None
    with get_backend(
        _find_first_array(non_null[0])
    ).apply_settings():  # CuPy adds on the current device
        return reduce(operator.add, non_null)


def _find_first_array(value: Any) -> Array:
    """Find the first array in nested tuples. All arrays of one result share a device."""
    if not isinstance(value, tuple):
        return value if hasattr(value, "dtype") else None
    return next((array for array in map(_find_first_array, value) if array is not None), None)


class _NamedFunction:
    """A function that Dask tokenizes by a unique name, instead of hashing its closure."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = function
        self.name = f"gmm_xp-{uuid.uuid4().hex}"

    def __call__(self, chunk: Array, *args: Array) -> Array:
        return self.function(chunk, *args)

    def __dask_tokenize__(self) -> str:
        return self.name


def _map_with_measurement_cov(
    function: _NamedFunction, X: Array, measurement_cov: Array, meta: Array
) -> Array:
    if np.isnan(X.shape[0]):
        X = X.copy().compute_chunk_sizes()
    measurement_cov = _align_chunks(measurement_cov, X, "measurement_cov")
    row_offsets = da.from_array(np.cumsum((0, *X.chunks[0][:-1])), chunks=1)
    return da.blockwise(
        _NamedFunction(lambda x, chunk_cov, offset: function(x, chunk_cov, int(offset[0]))),
        "ic"[: meta.ndim],
        *(X, "ij", measurement_cov, "ikl"[: measurement_cov.ndim], row_offsets, "i"),
        new_axes={"c": meta.shape[1]} if meta.ndim > 1 else None,
        adjust_chunks={"i": X.chunks[0]},
        align_arrays=False,
        concatenate=True,
        meta=meta,
        name=function.name,
    )


def map_row_chunks(
    function: Callable[..., Array], X: Array, meta: Array, measurement_cov: Array | None = None
) -> Array:
    """Apply `function` lazily to each chunk of `X`. `meta` is its result for zero rows.

    If `measurement_cov` is given, `function` also receives the matching chunk of it, and the index
    of the chunk's first row.
    """
    X = merge_column_chunks(X)
    named_function = _NamedFunction(function)
    if measurement_cov is not None:
        return _map_with_measurement_cov(named_function, X, measurement_cov, meta)
    if meta.ndim == 1:
        return X.map_blocks(
            named_function, drop_axis=1, dtype=meta.dtype, meta=meta, name=named_function.name
        )
    chunks = (X.chunks[0], (meta.shape[1],))
    return X.map_blocks(
        named_function, chunks=chunks, dtype=meta.dtype, meta=meta, name=named_function.name
    )
