"""The CuPy backend."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat.cupy as xp
import cupy
import cupyx
import cupyx.scipy.linalg
import cupyx.scipy.special
import numpy as np

from .base import _MATMUL_CHUNK_SIZE, Array, DType, NumPyArray
from .numpy_ import NumPyLikeBackend

_MAX_JACOBI_SIZE = 32
"""The largest matrix size for which CUDA's batched Jacobi eigensolver is reported to be fast."""


class CuPyBackend(NumPyLikeBackend):
    is_cpu = False
    min_row_major_features = (
        sys.maxsize
    )  # CuPy's kernels are row-major, and slow on transposed views

    def __init__(self, index: int) -> None:
        super().__init__(xp, cupy.cuda.Device(index), f"cuda:{index}")

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        # CuPy computes and allocates on the current device, regardless of the operands' device.
        with (
            cupy.cuda.Device(self.device.id),
            cupyx.errstate(linalg="ignore"),
            np.errstate(all="ignore"),
        ):
            yield

    def has_exact_float32(self) -> bool:
        return int(os.environ.get("CUPY_TF32", "0")) == 0

    def query_free_memory(self) -> int:
        with self.apply_settings():  # the pool reports on the current device
            pool = cupy.get_default_memory_pool()
            free_bytes, limit = self.device.mem_info[0] + pool.free_bytes(), pool.get_limit()
            return min(free_bytes, limit - pool.used_bytes()) if limit else free_bytes

    def query_memory_limit(self) -> int:
        return self.query_free_memory()

    def is_floating(self, array: Array) -> bool:
        return "float" in array.dtype.name  # `isdtype` raises for bfloat16

    def get_result_dtype(self, array: Array) -> DType:
        return (
            xp.float32
            if self.is_floating(array) and array.itemsize <= 4
            else self.accumulation_dtype
        )

    def copy(self, array: Array) -> Array:
        with self.apply_settings():
            return super().copy(array)

    def to_host(self, array: Array) -> NumPyArray:
        values = cupy.asnumpy(array)
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values

    def sample_normal(self, seed: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return cupy.random.RandomState(seed).standard_normal(shape, dtype=dtype)

    def exp2_(self, array: Array, min_exponent: float) -> Array:
        return (
            cupy.exp2(array, out=array)
            if min_exponent == -math.inf
            else super().exp2_(array, min_exponent)
        )

    def accumulate_row_sums(self, array: Array) -> Array:
        # CUB parallelizes a sum over the GPU only if it keeps the dtype and reduces all axes.
        upcast = self.cast(array, self.accumulation_dtype)
        return upcast.sum()[None] if array.shape[0] == 1 else upcast.sum(axis=1)

    def sum_by_index(self, values: Array, indices: Array, size: int) -> Array:
        sums = cupy.zeros((size, values.shape[0]), values.dtype)
        cupy.add.at(sums, indices, values.T)
        return sums.T

    def add_at_(self, array: Array, indices: Array, values: Array) -> Array:
        cupy.add.at(array, indices, values)
        return array

    def matmul_transposed(self, x: Array, y: Array) -> Array:
        if x.shape[0] == 1 or x.shape[2] < 4 * _MATMUL_CHUNK_SIZE:
            return super().matmul_transposed(x, y)
        # A batched `@` would copy its long operands, unless they are row-major.
        return xp.concat(
            [self.matmul_transposed(x[i : i + 1], y[i : i + 1]) for i in range(x.shape[0])]
        )

    def _matmul_chunks(self, x: Array, y: Array, n_chunks: int, chunk_size: int) -> Array:
        # A batched `@` would copy both operands, while cuBLAS reads the chunks in place.
        # cuBLAS is column-major, so compute the transposed products, y @ x.T.
        cublas, dtype = cupy.cuda.cublas, np.promote_types(x.dtype, y.dtype)
        x, y = (a.astype(dtype, "F" if a.flags.f_contiguous else "C", copy=False) for a in (x, y))
        products = cupy.empty((n_chunks, x.shape[0], y.shape[0]), dtype)
        one, zero = np.ones((), dtype), np.zeros((), dtype)
        gemm = cublas.sgemmStridedBatched if dtype == np.float32 else cublas.dgemmStridedBatched
        gemm(
            self.device.cublas_handle,
            cublas.CUBLAS_OP_N if y.flags.f_contiguous else cublas.CUBLAS_OP_T,
            cublas.CUBLAS_OP_T if x.flags.f_contiguous else cublas.CUBLAS_OP_N,
            *(y.shape[0], x.shape[0], chunk_size),
            *(
                one.ctypes.data,
                *_get_chunk_layout(y, chunk_size),
                *_get_chunk_layout(x, chunk_size),
                zero.ctypes.data,
            ),
            *(products.data.ptr, y.shape[0], x.shape[0] * y.shape[0]),
            n_chunks,
        )
        return products

    def invert_upper_triangular(self, upper: Array) -> Array:
        flat = cupy.ascontiguousarray(upper).reshape(-1, *upper.shape[-2:])
        eye = cupy.tile(cupy.eye(upper.shape[-1], dtype=upper.dtype), (flat.shape[0], 1, 1))
        return cupyx.scipy.linalg.solve_triangular(flat, eye).reshape(upper.shape)

    def _solve_eigenproblems(self, solver: Callable[[Array], Any], matrices: Array) -> list[Array]:
        # CuPy passes any stack to the Jacobi solver, and a 2-D array to divide and conquer.
        *batch_shape, _, d = matrices.shape
        if d <= _MAX_JACOBI_SIZE or not matrices.size:
            return super()._solve_eigenproblems(solver, matrices)
        results = [solver(matrix) for matrix in matrices.reshape(-1, d, d)]
        return [
            xp.stack(arrays).reshape(*batch_shape, *arrays[0].shape)
            for arrays in zip(*results, strict=True)
        ]

    def apply_special_function(self, name: str, array: Array) -> Array:
        return getattr(cupyx.scipy.special, name)(array)


def _get_chunk_layout(matrix: Array, chunk_size: int) -> tuple[int, int, int]:
    """Return a contiguous matrix's address, leading dimension and stride between column chunks."""
    n_rows, n_columns = matrix.shape
    if matrix.flags.f_contiguous:
        return matrix.data.ptr, n_rows, n_rows * chunk_size
    return matrix.data.ptr, n_columns, chunk_size


def parse_device_index(index_text: str) -> int:
    """Parse and validate a GPU index. An empty string selects the current GPU."""
    try:
        n_devices = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CuPy finds no GPU ({error}). Install an NVIDIA driver, or use device='cpu'."
        ) from error
    index = int(index_text) if index_text else cupy.cuda.Device().id
    if index >= n_devices:
        raise RuntimeError(f"There is no GPU cuda:{index}. Use a device index below {n_devices}.")
    return index
