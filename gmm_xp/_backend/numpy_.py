"""The NumPy backend, and the base class that it shares with the CuPy backend."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from .base import Array, Backend, DType, NumPyArray
from .scratch import allocate_scratch, reuse_scratch_buffers

_MAX_SCATTERED_ROW_SIZE = 512
"""Above this size, a loop that adds whole rows is faster than `add.at` on their elements."""


class NumPyLikeBackend(Backend):
    """A backend for a library with NumPy's ufuncs and array methods."""

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype, copy=False)

    def copy(self, array: Array) -> Array:
        return array.copy(order="C")

    def put_(self, array: Array, index: Any, values: Array | float) -> Array:
        array[index] = values
        return array

    def apply_binary_op_(
        self, array: Array, index: Any, operation: str, x: Array, y: Array
    ) -> Array:
        getattr(self.xp, operation)(x, y, out=array[index])
        return array

    def exp2_(self, array: Array, min_exponent: float) -> Array:
        array.clip(min_exponent, 0.0, out=array)
        if array.dtype != self.xp.float32:
            return self.xp.exp2(array, out=array)
        array *= math.log(2)  # without AVX-512, only `exp` is vectorized
        return self.xp.exp(array, out=array)

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        return array.take(indices, axis=axis)

    def make_sliding_windows(self, array: Array, length: int) -> Array:
        (g, r, m), (batch_stride, row_stride, column_stride) = array.shape, array.strides
        return self._as_strided(
            array,
            (g, r - length + 1, length, m),
            (batch_stride, row_stride, row_stride, column_stride),
        )

    def _as_strided(self, array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        return self.xp.lib.stride_tricks.as_strided(array, shape, strides)


def _full(shape: tuple[int, ...], value: float, dtype: DType, device: str) -> Array:
    array = np.empty(shape, dtype)
    array.fill(value)
    return array


def _cumulative_sum(x: Array, axis: int | None = None, include_initial: bool = False) -> Array:
    if include_initial:
        return np.cumulative_sum(x, axis=axis, include_initial=True)
    return x.cumsum(axis)


def _sort(x: Array, axis: int = -1, stable: bool = True) -> Array:
    return np.sort(x, axis, stable=stable)


@lru_cache(maxsize=64)
def _compute_row_offsets(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1) * shape[-1]


def _take_along_axis(x: Array, indices: Array, axis: int) -> Array:
    """Apply `np.take_along_axis` to `indices` that are known to be non-negative."""
    if axis in (-1, x.ndim - 1) and x.flags.c_contiguous and x.size < 2**16:
        return x.take(indices + _compute_row_offsets(x.shape))
    return np.take_along_axis(x, indices, axis)


def _bypass_dispatch(xp: Any) -> Any:
    """Copy `xp`, with its most frequent functions calling C directly. They dominate small fits."""

    def make_reduction(ufunc: Any) -> Callable[..., Array]:
        return lambda x, axis=None, dtype=None, keepdims=False: ufunc.reduce(
            x, axis, dtype, None, keepdims
        )

    reduce_sum = make_reduction(np.add)
    overrides = {
        "sum": reduce_sum,
        "max": make_reduction(np.maximum),
        "min": make_reduction(np.minimum),
        "any": make_reduction(np.logical_or),
        "all": make_reduction(np.logical_and),
        "mean": lambda x, axis, keepdims=False: reduce_sum(x, axis, None, keepdims) / x.shape[axis],
        "full": _full,
        "cumulative_sum": _cumulative_sum,
        "take_along_axis": _take_along_axis,
        "sort": _sort,
        "argsort": lambda x, axis=-1, stable=True: x.argsort(axis, stable=stable),
        "argmin": np.ndarray.argmin,
        "reshape": np.ndarray.reshape,
        "stack": lambda arrays, axis=0: np.stack(arrays, axis) if axis else np.array(arrays),
        "linalg": SimpleNamespace(
            **vars(xp.linalg)
            | {"diagonal": lambda x: x.diagonal(0, -2, -1), "cholesky": np.linalg.cholesky}
        ),
    }
    return SimpleNamespace(**vars(xp) | overrides)


class NumPyBackend(NumPyLikeBackend):
    is_threaded = True
    min_row_major_features = 48

    def __init__(self) -> None:
        super().__init__(_bypass_dispatch(array_namespace(np.empty(0))), "cpu", "cpu")

    def _to_device(self, values: NumPyArray, dtype: DType) -> Array:
        return values.astype(dtype, copy=False)

    def to_host(self, array: Array) -> NumPyArray:
        return np.asarray(array)

    def get_result_dtype(self, array: Array) -> DType:
        fits_float32 = array.dtype.kind == "f" and array.dtype.itemsize <= 4
        return np.float32 if fits_float32 else np.float64

    def copy_read_only(self, array: Array) -> Array:
        array = self.copy(array)
        array.flags.writeable = False
        return array

    def is_unchanged(self, array: Array, snapshot: Array) -> bool:
        if array.size > 4096:  # `tobytes` would copy them
            return np.array_equal(array, snapshot)
        return array.shape == snapshot.shape and array.tobytes() == snapshot.tobytes()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def allocate_scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return allocate_scratch(shape, dtype)

    def reuse_scratch_buffers(self) -> AbstractContextManager[Any]:
        return reuse_scratch_buffers()

    def multiply(self, x: Array, y: Array) -> Array:
        return np.multiply(x, y, out=allocate_scratch(tuple(map(max, x.shape, y.shape)), x.dtype))

    def add(self, x: Array, y: Array) -> Array:
        return np.add(x, y, out=allocate_scratch(tuple(map(max, x.shape, y.shape)), x.dtype))

    def sample_normal(self, seed: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.random.default_rng(seed).standard_normal(shape, dtype=dtype)

    def sample_permutation(self, seed: int, n: int) -> Array:
        return np.random.default_rng(seed).permutation(n)

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        if array.flags.c_contiguous:  # otherwise `take` would first copy the whole array
            return array.take(indices, axis)
        return array[(*(slice(None),) * axis, indices)]

    def _as_strided(self, array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        return np.ndarray(shape, array.dtype, array, 0, strides)

    def sum_by_index(self, values: Array, indices: Array, size: int) -> Array:
        return np.stack([np.bincount(indices, row, size) for row in values])

    def add_at_(self, array: Array, indices: Array, values: Array) -> Array:
        if (row_size := array[0].size) > _MAX_SCATTERED_ROW_SIZE:
            for index, row in zip(indices.tolist(), values, strict=True):
                array[index] += row
        else:  # `add.at` is fast only in one dimension
            flat_indices = indices[:, None] * row_size + np.arange(row_size)
            np.add.at(array.reshape(-1), flat_indices.ravel(), values.ravel())
        return array

    def searchsorted_rows(self, sorted_rows: Array, values: Array) -> Array:
        if len(values) > 1 and sorted_rows.shape[1] * values.shape[1] < 1024:
            return super().searchsorted_rows(sorted_rows, values)
        return np.array(
            [a.searchsorted(v, "right") for a, v in zip(sorted_rows, values, strict=True)]
        )

    def mask_equal_(self, array: Array, values: Array) -> Array:
        return np.equal(array, values, out=array)

    def argmax_columns(self, array: Array, maxima: Array) -> Array:
        # argmax over axis 0 isn't vectorized; these three passes are, and take a third of the time.
        k = array.shape[0]
        rank = np.arange(k, 0, -1, dtype=np.min_scalar_type(k))[:, None]
        return k - ((array == maxima) * rank).max(axis=0).astype(np.intp)

    def matmul(self, x: Array, y: Array) -> Array:
        (batch_size, n_rows, _), n_columns = x.shape, y.shape[2]
        if batch_size == 1 and n_rows * n_columns <= 500:
            return np.dot(x[0], y[0])[None]  # matmul holds the GIL for a result this small
        return np.matmul(x, y, out=allocate_scratch((batch_size, n_rows, n_columns), x.dtype))

    def matmul_transposed(self, x: Array, y: Array) -> Array:
        # OpenBLAS is faster if the operand with more rows comes first.
        if y.shape[1] > x.shape[1] and y.strides[2] == y.itemsize:
            return self.matmul(y, x.mT).mT
        return self.matmul(x, y.mT)

    def sum_squares(self, array: Array) -> Array:
        return np.einsum("...dm,...dm->...m", array, array)

    def dot_rows(self, x: Array, y: Array) -> Array:
        return np.vecdot(x, y)

    def sum_products(self, x: Array, y: Array) -> Array:
        return np.einsum("j...,j...->...", x, y)

    def compute_inverse_cholesky(self, matrices: Array) -> Array:
        if matrices.shape[-1] == 1:
            return matrices**-0.5
        return self.invert_upper_triangular(self._cholesky(matrices).mT)

    def invert_upper_triangular(self, upper: Array) -> Array:
        # NumPy has no triangular inverse, and LU needs eight times as many operations.
        d = upper.shape[-1]
        if d == 1:
            return 1 / upper
        if upper.size < 256 * d.bit_length():
            try:
                return np.linalg.inv(upper)
            except np.linalg.LinAlgError:  # with inf or NaN, the pivot search can select a zero
                pass
        half = d // 2
        blocks = upper[..., :half, :half], upper[..., half:, half:]
        top_left, bottom_right = (
            map(self.invert_upper_triangular, blocks)
            if d % 2
            else self.invert_upper_triangular(np.array(blocks))
        )
        inverse = np.zeros(upper.shape, upper.dtype)
        inverse[..., :half, :half], inverse[..., half:, half:] = top_left, bottom_right
        inverse[..., :half, half:] = -(top_left @ upper[..., :half, half:]) @ bottom_right
        return inverse
