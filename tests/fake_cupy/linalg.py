"""Linear algebra, which in CuPy reports failures only under `errstate(linalg="raise")`."""

import ctypes
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
from scipy.linalg import get_lapack_funcs

from .arrays import launch_kernel
from .cuda import Device, record_event


class _ErrorState(threading.local):
    mode = "ignore"


_error_state = _ErrorState()


@contextmanager
def errstate(*, linalg):
    previous_mode, _error_state.mode = _error_state.mode, linalg
    try:
        yield
    finally:
        _error_state.mode = previous_mode


def _report_status(failed):
    if _error_state.mode == "raise":
        record_event("syncs", "linalg")
        if failed:
            raise np.linalg.LinAlgError("cuSOLVER reported a failure.")


def _compute_cholesky(matrices):
    """A failed factorization stops early and returns a partial, possibly finite, result."""
    lower, failed = np.empty_like(matrices), False
    potrf = get_lapack_funcs("potrf", [matrices])
    for index in np.ndindex(matrices.shape[:-2]):
        lower[index], info = potrf(matrices[index], lower=True)
        failed |= info != 0
    _report_status(failed)
    return lower


def _wrap_solver(function):
    def solve(matrices):
        _report_status(False)
        return function(matrices)

    return partial(launch_kernel, solve)


def _back_substitute(upper, rhs):
    solution = np.zeros_like(rhs)
    for i in reversed(range(upper.shape[-1])):
        partial_sum = upper[..., i : i + 1, i + 1 :] @ solution[..., i + 1 :, :]
        solution[..., i, :] = (rhs[..., i, :] - partial_sum[..., 0, :]) / upper[..., i, i, None]
    return solution.mT


def solve_triangular(upper, rhs):
    """Batch axes don't broadcast, values are not validated, and the result is column-major."""
    if upper.shape[:-1] != rhs.shape[:-1] or upper.shape[-1] != upper.shape[-2]:
        raise ValueError(f"The shapes {upper.shape} and {rhs.shape} don't match.")
    return launch_kernel(_back_substitute, upper, rhs).mT


def _view_column_major(dtype, address, leading_dimension, stride, shape):
    """Return a view of the batch of column-major matrices at `address`."""
    batch_count, n_rows, n_columns = shape
    if leading_dimension < n_rows:
        raise ValueError(f"leading_dimension={leading_dimension} is less than n_rows={n_rows}.")
    itemsize = np.dtype(dtype).itemsize
    extent = (batch_count - 1) * stride + (n_columns - 1) * leading_dimension + n_rows
    memory = (ctypes.c_char * (itemsize * extent)).from_address(address)
    return np.ndarray(
        shape, dtype, memory, strides=(itemsize * stride, itemsize, itemsize * leading_dimension)
    )


def _run_strided_batched_gemm(dtype, handle, transpose_a, transpose_b, m, n, k, alpha, *args):
    """C = alpha A B + beta C for each batch element, where A and B may be stored transposed."""
    a, b, beta, c, (batch_count,) = args[:3], args[3:6], args[6], args[7:10], args[10:]
    if handle != Device().cublas_handle:
        raise ValueError(f"handle={handle} does not belong to the current device.")

    def view_matrices(layout, n_rows, n_columns, transposed=False):
        if transposed:
            return _view_column_major(dtype, *layout, (batch_count, n_columns, n_rows)).mT
        return _view_column_major(dtype, *layout, (batch_count, n_rows, n_columns))

    alpha, beta = (_view_column_major(dtype, address, 1, 0, (1, 1, 1)) for address in (alpha, beta))
    result = view_matrices(c, m, n)
    product = alpha * (view_matrices(a, m, k, transpose_a) @ view_matrices(b, k, n, transpose_b))
    result[...] = product + beta * result if beta else product


NAMES = {
    "LinAlgError": np.linalg.LinAlgError,
    "cholesky": partial(launch_kernel, _compute_cholesky),
    **{name: _wrap_solver(getattr(np.linalg, name)) for name in ("eigh", "eigvalsh", "slogdet")},
    "lstsq": partial(launch_kernel, np.linalg.lstsq),  # array-api-compat imports it by name
}
CUBLAS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "sgemmStridedBatched": partial(_run_strided_batched_gemm, np.float32),
    "dgemmStridedBatched": partial(_run_strided_batched_gemm, np.float64),
}
