"""The base backend: operations missing from the array API standard, implemented on top of it."""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""An array of any supported library."""
NumPyArray: TypeAlias = NDArray[Any]
"""A small NumPy array that is used for control flow."""
DType: TypeAlias = Any
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_MATMUL_CHUNK_SIZE = 4096
"""Number of terms in one sum of a matrix product on an accelerator."""
_MAX_EIGH_BATCH_SIZE = 2**14
"""Matrices per call. CUDA's batched eigensolver is reported to fail above about 32,000."""


class Backend:
    """One array library on one device. Subclasses override methods with faster or safer calls.

    A method whose name ends in an underscore may overwrite its first argument.
    """

    is_cpu = True
    """Whether the device is a CPU: blocks should fit its cache, and host transfers are free."""
    is_threaded = False
    """Whether blocks should run in a `ThreadPoolContext`'s worker threads."""
    is_jit_compiled = False
    """Whether each new array shape triggers a compilation."""
    min_row_major_features = 24
    """Minimum number of features at which rows vectorize well without a transpose."""

    def __init__(self, xp: Any, device: Any, name: str) -> None:
        self.xp, self.device, self.name = xp, device, name
        info = xp.__array_namespace_info__()
        self.accumulation_dtype = info.dtypes(device=device, kind="real floating").get(
            "float64", xp.float32
        )
        self.index_dtype = info.default_dtypes(device=device)["indexing"]
        self.get_constant = lru_cache(maxsize=256)(self._build_constant)

    # Settings

    def apply_settings(self) -> AbstractContextManager[Any]:
        """Return a context manager with the thread-local settings that all computation requires."""
        return np.errstate(all="ignore")

    def disable_tracing(self) -> AbstractContextManager[Any]:
        """Apply the settings, and keep values concrete even inside a caller's compiled function."""
        return self.apply_settings()

    def has_exact_float32(self) -> bool:
        """Return False if reduced-precision float32 products (TF32, bfloat16) are enabled."""
        return True

    def get_thread_limit(self) -> int | None:
        """Return the library's thread limit, or None if it follows that of BLAS."""
        return None

    def query_free_memory(self) -> int:
        """Return the number of bytes available on an accelerator."""
        return 2**31

    def query_memory_limit(self) -> int:
        """Return the maximum bytes for one call; by default, the total memory of the host."""
        import psutil

        return psutil.virtual_memory().total

    def jit_compile(self, function: F) -> F:
        """Compile `function` if the library needs that for speed. It must not read array values."""
        return function

    def run_while(self, condition: Callable[[T], Array], step: Callable[[T], T], carry: T) -> T:
        """Apply `step`, which keeps the shapes of `carry`, while the scalar `condition` holds."""
        while condition(carry):
            carry = step(carry)
        return carry

    # Dtypes and transfers

    def get_epsilon(self, dtype: DType) -> float:
        return 2.0**-23 if dtype == self.xp.float32 else 2.0**-52

    def get_itemsize(self, dtype: DType) -> int:
        return 4 if dtype == self.xp.float32 else 8

    def is_floating(self, array: Array) -> bool:
        return self.xp.isdtype(array.dtype, "real floating")

    def get_result_dtype(self, array: Array) -> DType:
        """Return the float dtype of results that are computed from `array`."""
        xp = self.xp
        if self.is_floating(array) and xp.finfo(array.dtype).bits <= 32:
            return xp.float32
        return self.accumulation_dtype

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def from_host(self, values: Any, dtype: DType = None) -> Array:
        """Transfer `values` to the device, by default in the accumulation, index or bool dtype."""
        values = np.asarray(values)
        if dtype is None:
            dtype = {"b": self.xp.bool, "f": self.accumulation_dtype}.get(
                values.dtype.kind, self.index_dtype
            )
        return self._to_device(values, dtype)

    def _to_device(self, values: NumPyArray, dtype: DType) -> Array:
        return self.xp.asarray(_normalize_host_array(values), dtype=dtype, device=self.device)

    def to_host(self, array: Array) -> NumPyArray:
        """Transfer `array` to NumPy. On an accelerator, this waits for all queued work."""
        return np.from_dlpack(array, device="cpu")

    def _build_constant(self, build: Callable[..., NumPyArray], *args: Hashable) -> Array:
        """Transfer `build(*args)` to the device. Call it through `get_constant`, its cache."""
        return self.from_host(build(*args))

    def detach(self, array: Array) -> Array:
        """Detach `array` from any gradient computation."""
        return array

    def copy_read_only(self, array: Array) -> Array:
        """Copy `array`, and make the copy read-only if the library supports that."""
        return self.copy(array)

    def copy(self, array: Array) -> Array:
        """Copy `array` in row-major order."""
        return self.xp.asarray(array, copy=True)

    def is_unchanged(self, array: Array, snapshot: Array) -> bool:
        """Return whether `array` still equals `snapshot`, an earlier copy of it."""
        with self.disable_tracing():
            return array.shape == snapshot.shape and bool(self.xp.all(array == snapshot))

    # Array creation

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        dtype = self.accumulation_dtype if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def allocate_scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Allocate an uninitialized temporary array for one block."""
        return self.empty(shape, dtype)

    def reuse_scratch_buffers(self) -> AbstractContextManager[Any]:
        """Return a context manager in which one thread's blocks may share scratch memory."""
        return nullcontext()

    def arange(self, n: int) -> Array:
        return self.xp.arange(n, dtype=self.index_dtype, device=self.device)

    def eye(self, d: int) -> Array:
        return self.get_constant(np.eye, d)

    def sample_normal(self, seed: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Draw standard normal values without using the library's global generator."""
        return self.from_host(np.random.default_rng(seed).standard_normal(shape), dtype)

    def sample_permutation(self, seed: int, n: int) -> Array:
        return self.xp.argsort(self.sample_normal(seed, (n,), self.accumulation_dtype))

    # Operations that benefit from in-place execution or scratch buffers

    def put_(self, array: Array, index: Any, values: Array | float) -> Array:
        """Assign `array[index] = values`, cast to the dtype of `array`."""
        array[index] = values if isinstance(values, float) else self.cast(values, array.dtype)
        return array

    def apply_binary_op_(
        self, array: Array, index: Any, operation: str, x: Array, y: Array
    ) -> Array:
        """Assign `array[index] = operation(x, y)`, where `operation` names a function of `xp`."""
        return self.put_(array, index, getattr(self.xp, operation)(x, y))

    def multiply(self, x: Array, y: Array) -> Array:
        """Compute `x * y` as a scratch array. The operands have equal dtype and ndim."""
        return x * y

    def add(self, x: Array, y: Array) -> Array:
        """Compute `x + y` as a scratch array. The operands have equal dtype and ndim."""
        return x + y

    def exp2_(self, array: Array, min_exponent: float) -> Array:
        """Compute `2 ** max(array, min_exponent)` for values of at most 0."""
        return 2.0 ** self.xp.where(array < min_exponent, min_exponent, array)

    # Sums and softmax

    def accumulate_row_sums(self, array: Array) -> Array:
        """Sum each long row of `array` (B, m) in the accumulation dtype."""
        return self.xp.sum(array, axis=1, dtype=self.accumulation_dtype)

    def compute_softmax_terms_(
        self, array: Array, min_exponent: float
    ) -> tuple[Array, Array, Array]:
        """Compute the unnormalized base-2 softmax over axis 1 of `array` (B, k, m).

        Returns 2 ** max(array − maxima, min_exponent), the maxima (B, 1, m) and the sums (B, 1, m).
        """
        maxima = self.xp.max(array, axis=1, keepdims=True)
        array -= maxima
        powers = self.exp2_(array, min_exponent)
        return powers, maxima, self.xp.sum(powers, axis=1, keepdims=True)

    def compute_product_softmax(
        self, x: Array, y: Array, k: int
    ) -> tuple[Array, Array | None, Array]:
        """Compute the unclipped base-2 softmax over each group of k rows of `matmul(x, y)`.

        Returns the terms (B, k, m); the factors (B, 1, m) that normalize their columns, or None if
        they are already normalized; and log₂ Σ 2^product, (B, 1, m).
        """
        product = self.xp.reshape(self.matmul(x, y), (-1, k, y.shape[-1]))
        powers, maxima, totals = self.compute_softmax_terms_(product, -math.inf)
        return powers, totals**-1, maxima + self.xp.log2(totals)

    # Indexing

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        """Apply `xp.take` to `indices` that are known to be in range and non-negative."""
        return self.xp.take(array, indices, axis=axis)

    def make_sliding_windows(self, array: Array, length: int) -> Array:
        """Return windows of `length` rows: (g, r, m) to (g, r − length + 1, length, m)."""
        starts = range(array.shape[1] - length + 1)
        return self.xp.stack([array[:, s : s + length, :] for s in starts], axis=1)

    def sum_by_index(self, values: Array, indices: Array, size: int) -> Array:
        """Sum the columns of `values` (r, m) into `size` output columns, by `indices` (m,)."""
        return values @ self.cast(indices[:, None] == self.arange(size), values.dtype)

    def add_at_(self, array: Array, indices: Array, values: Array) -> Array:
        """Add each `values[i]` to `array[indices[i]]`. `array` is row-major; indices may repeat."""
        sums = self.to_host(array).copy()  # the standard has no scatter operation
        np.add.at(sums, self.to_host(indices), self.to_host(values))
        return self.from_host(sums, array.dtype)

    def searchsorted_rows(self, sorted_rows: Array, values: Array) -> Array:
        """Count the entries of `sorted_rows` (B, m) that are ≤ each of `values` (B, t), by row."""
        return self.xp.count_nonzero(sorted_rows[:, None, :] <= values[..., None], axis=2)

    def mask_equal_(self, array: Array, values: Array) -> Array:
        """Return 1 where `array` equals `values` and 0 elsewhere, in the dtype of `array`."""
        return self.cast(array == values, array.dtype)

    def argmax_columns(self, array: Array, maxima: Array) -> Array:
        """Find the first argmax of each column of (k, m), given `maxima`. May overwrite `array`."""
        return self.xp.argmax(array, axis=0)

    # Linear algebra

    def matmul(self, x: Array, y: Array) -> Array:
        """Multiply two batches of matrices with equal batch sizes."""
        if x.shape[0] == 1:  # batched products are slower, and CuPy's copy transposed operands
            return (x[0, ...] @ y[0, ...])[None, ...]
        return x @ y

    def matmul_transposed(self, x: Array, y: Array) -> Array:
        """Compute `matmul(x, y.mT)` for long rows, possibly in the accumulation dtype.

        A block on an accelerator has millions of rows. A single product could leave most of the GPU
        idle and would accumulate float32 rounding error, so it is split into a batch of chunks.
        """
        batch_size, _, m = x.shape
        if self.is_cpu or batch_size > 1 or m < 4 * _MATMUL_CHUNK_SIZE:
            return self.matmul(x, y.mT)
        n_chunks = (m - 1) // _MATMUL_CHUNK_SIZE
        chunk_products = self._matmul_chunks(x[0, ...], y[0, ...], n_chunks, _MATMUL_CHUNK_SIZE)
        remainder = self.matmul(
            x[..., n_chunks * _MATMUL_CHUNK_SIZE :], y[..., n_chunks * _MATMUL_CHUNK_SIZE :].mT
        )
        return self.xp.sum(chunk_products, axis=0, dtype=self.accumulation_dtype) + remainder

    def _matmul_chunks(self, x: Array, y: Array, n_chunks: int, chunk_size: int) -> Array:
        """Stack `x @ y.T` for each of the first `n_chunks` chunks of `chunk_size` columns."""
        xp = self.xp
        left, right = (
            xp.permute_dims(
                xp.reshape(a[:, : n_chunks * chunk_size], (-1, n_chunks, chunk_size)), (1, 0, 2)
            )
            for a in (x, y)
        )
        return left @ right.mT

    def sum_squares(self, array: Array) -> Array:
        """Compute the squared norm of each column: (..., d, m) to (..., m)."""
        return self.xp.sum(array * array, axis=-2)

    def dot_rows(self, x: Array, y: Array) -> Array:
        """Sum `x * y` over the last axis. Some libraries' `vecdot` runs many tiny products."""
        return self.xp.sum(x * y, axis=-1)

    def sum_products(self, x: Array, y: Array) -> Array:
        """Sum `x * y` over the first axis."""
        return self.xp.sum(x * y, axis=0)

    def compute_inverse_cholesky(self, matrices: Array) -> Array:
        """Compute upper-triangular U with U Uᵀ = A⁻¹, or NaN if A is not positive definite.

        CuPy's Cholesky factorization fails silently, so each factor is checked against its matrix.
        """
        xp = self.xp
        lower = self._cholesky(matrices)
        diagonal_ratio = xp.sum(lower * lower, axis=-1) / xp.linalg.diagonal(matrices)
        is_valid = (xp.abs(diagonal_ratio - 1) < 1e-3) & (xp.linalg.diagonal(lower) > 0)
        is_valid = xp.all(is_valid, axis=-1)[..., None, None]
        eye = self.cast(self.eye(matrices.shape[-1]), matrices.dtype)
        return xp.where(
            is_valid, self.invert_upper_triangular(xp.where(is_valid, lower.mT, eye)), xp.nan
        )

    def _cholesky(self, matrices: Array) -> Array:
        """Compute lower Cholesky factors, with NaN for each matrix that raises LinAlgError."""
        try:
            return self.xp.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:  # raised for the whole batch if one matrix fails
            xp = self.xp
            # The determinant's sign identifies nearly all failures; bisection finds the others.
            has_positive_det = (xp.linalg.slogdet(matrices).sign > 0)[..., None, None]
            if not xp.all(has_positive_det):
                eye = self.cast(self.eye(matrices.shape[-1]), matrices.dtype)
                return xp.where(
                    has_positive_det,
                    self._cholesky(xp.where(has_positive_det, matrices, eye)),
                    xp.nan,
                )
            flat = xp.reshape(matrices, (-1, *matrices.shape[-2:]))
            half = flat.shape[0] // 2
            if half == 0:
                return xp.full_like(matrices, xp.nan)
            halves = [self._cholesky(flat[:half, ...]), self._cholesky(flat[half:, ...])]
            return xp.reshape(xp.concat(halves), matrices.shape)

    def invert_upper_triangular(self, upper: Array) -> Array:
        # LU does not pivot on an upper-triangular matrix, so the zeros remain exact.
        return self.xp.linalg.inv(upper)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Compute ascending eigenvalues (NaN for a non-finite matrix) and eigenvectors."""
        xp = self.xp
        is_finite = xp.all(xp.isfinite(matrices), axis=(-2, -1))[..., None]
        eigenvalues, eigenvectors = self._solve_eigenproblems(
            xp.linalg.eigh, xp.where(is_finite[..., None], matrices, 0.0)
        )
        return xp.where(is_finite, eigenvalues, xp.nan), eigenvectors

    def eigvalsh(self, matrices: Array) -> Array:
        """Compute ascending eigenvalues (0 for a non-finite matrix)."""
        xp = self.xp
        is_finite = xp.all(xp.isfinite(matrices), axis=(-2, -1), keepdims=True)
        matrices = xp.where(is_finite, matrices, 0.0)
        return self._solve_eigenproblems(lambda stack: [xp.linalg.eigvalsh(stack)], matrices)[0]

    def _solve_eigenproblems(self, solver: Callable[[Array], Any], matrices: Array) -> list[Array]:
        """Apply `solver` to `matrices` (..., d, d) in batches of limited size."""
        xp, batch_shape = self.xp, matrices.shape[:-2]
        n_matrices, batch_size = math.prod(batch_shape), _MAX_EIGH_BATCH_SIZE
        if n_matrices <= batch_size:
            return list(solver(matrices))
        flat = xp.reshape(matrices, (n_matrices, *matrices.shape[-2:]))
        batch_results = [
            solver(flat[i : min(n_matrices, i + batch_size), ...])
            for i in range(0, n_matrices, batch_size)
        ]
        outputs = [xp.concat(arrays) for arrays in zip(*batch_results, strict=True)]
        return [xp.reshape(output, (*batch_shape, *output.shape[1:])) for output in outputs]

    def apply_special_function(self, name: str, array: Array) -> Array:
        """Apply the SciPy function `name`: "digamma", "gammaln" or "erfc"."""
        import scipy.special

        return self.from_host(getattr(scipy.special, name)(self.to_host(array)), array.dtype)


def _normalize_host_array(values: NumPyArray) -> NumPyArray:
    """Convert `values` to a native-endian, row-major, writable array of a portable dtype."""
    kind, n_bytes = values.dtype.kind, values.dtype.itemsize
    is_unsupported = n_bytes > 8 or (kind == "u" and n_bytes > 1)
    dtype = np.dtype(np.float64) if is_unsupported else values.dtype.newbyteorder("=")
    normalized = np.require(values, dtype, ["C", "A", "W", "E"])
    # A reversed axis of length 1 counts as contiguous, and Torch rejects its negative stride.
    return normalized.copy() if min(normalized.strides, default=0) < 0 else normalized
