"""The Torch backend, for any Torch device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch.autograd import forward_ad

from .base import Array, Backend, DType, NumPyArray, _normalize_host_array
from .versions import check_library_version

check_library_version(torch)


class TorchBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(xp, device, f"torch:{device}")
        self.is_cpu = self.is_threaded = device.type == "cpu"

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        device_type = self.device.type
        is_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        no_autocast = torch.autocast(device_type, enabled=False) if is_autocast else nullcontext()
        # Inference-mode tensors can't be written by worker threads or used by autograd.
        no_inference = (
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        )
        with no_autocast, no_inference, np.errstate(all="ignore"):
            yield

    @contextmanager
    def disable_tracing(self) -> Iterator[None]:
        # Under `torch.func`, even operations on constants return wrapped tensors without storage.
        with self.apply_settings(), torch._C._DisableFuncTorch():
            yield

    def has_exact_float32(self) -> bool:
        library = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        return library.matmul.fp32_precision in ("none", "ieee")

    def get_thread_limit(self) -> int:
        return torch.get_num_threads()

    def query_free_memory(self) -> int:
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        if self.device.type != "cuda":
            return super().query_free_memory()
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(
            self.device
        )
        return torch.cuda.mem_get_info(self.device)[0] + cached_bytes

    def query_memory_limit(self) -> int:
        return (
            self.query_free_memory() if self.device.type == "cuda" else super().query_memory_limit()
        )

    def get_result_dtype(self, array: Array) -> DType:
        fits_float32 = array.is_floating_point() and array.element_size() <= 4
        return torch.float32 if fits_float32 else self.accumulation_dtype

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype is dtype else array.to(dtype)

    def _to_device(self, values: NumPyArray, dtype: DType) -> Array:
        return torch.from_numpy(_normalize_host_array(values)).to(self.device, dtype)

    def to_host(self, array: Array) -> NumPyArray:
        with torch._C._DisableFuncTorch():  # see `disable_tracing`
            # NumPy has no bfloat16.
            return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def detach(self, array: Array) -> Array:
        # Autograd reports a missing gradient, but `torch.func` would return zeros.
        if (
            not torch.compiler.is_compiling()
            and torch.func.debug_unwrap(array) is not array
            and (array.requires_grad or forward_ad.unpack_dual(array).tangent is not None)
        ):
            raise TypeError(
                "This call has no gradient, but torch.func differentiates its input. Use the "
                "methods of an estimator's mixture_, or detach the input."
            )
        return array.detach()

    def copy(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def is_unchanged(self, array: Array, snapshot: Array) -> bool:
        return torch.equal(array, snapshot)

    def _create_generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def sample_normal(self, seed: int, shape: tuple[int, ...], dtype: DType) -> Array:
        if self.is_cpu and dtype is torch.float64:  # Torch vectorizes only its float32 draws
            return super().sample_normal(seed, shape, dtype)
        return torch.randn(
            shape, generator=self._create_generator(seed), dtype=dtype, device=self.device
        )

    def sample_permutation(self, seed: int, n: int) -> Array:
        return torch.randperm(n, generator=self._create_generator(seed), device=self.device)

    def put_(self, array: Array, index: Any, values: Array | float) -> Array:
        array[index] = values
        return array

    def apply_binary_op_(
        self, array: Array, index: Any, operation: str, x: Array, y: Array
    ) -> Array:
        getattr(torch, operation)(x, y, out=array[index])
        return array

    def multiply(self, x: Array, y: Array) -> Array:
        # Without `out`, the product inherits the strides of x, and reshaping it may then copy it.
        return torch.mul(x, y, out=x.new_empty(tuple(map(max, x.shape, y.shape))))

    def exp2_(self, array: Array, min_exponent: float) -> Array:
        return array.clamp_min_(min_exponent).exp2_()

    def compute_product_softmax(self, x: Array, y: Array, k: int) -> tuple[Array, None, Array]:
        # Torch's softmax is one kernel. It works in base e, and is fastest along the last axis.
        batch_size, _, m = y.shape
        product = torch.baddbmm(x.new_empty(()), y.mT, x.mT, beta=0, alpha=math.log(2))
        product = product.view(batch_size, m, -1, k)
        maxima, indices = product.max(dim=-1, keepdim=True)
        softmax = product.softmax(dim=-1)
        log_totals = (maxima - softmax.gather(-1, indices).log_()) / math.log(2)
        softmax, log_totals = (a.movedim(1, -1).flatten(0, 1) for a in (softmax, log_totals))
        return softmax, None, log_totals

    def take(self, array: Array, indices: Array, axis: int = 0) -> Array:
        if 0 < axis == array.ndim - 1:  # on the last axis, CPU index_select is ten times slower
            return array.gather(axis, indices.expand(*array.shape[:-1], -1))
        return array.index_select(axis, indices)

    def make_sliding_windows(self, array: Array, length: int) -> Array:
        return array.unfold(1, length, 1).mT

    def sum_by_index(self, values: Array, indices: Array, size: int) -> Array:
        return values.new_zeros((values.shape[0], size)).index_add_(1, indices, values)

    def add_at_(self, array: Array, indices: Array, values: Array) -> Array:
        return array.index_add_(0, indices, values)

    def searchsorted_rows(self, sorted_rows: Array, values: Array) -> Array:
        return torch.searchsorted(sorted_rows.contiguous(), values.contiguous(), right=True)

    def mask_equal_(self, array: Array, values: Array) -> Array:
        return array.eq_(values)

    def argmax_columns(self, array: Array, maxima: Array) -> Array:
        k, m = array.shape
        if not self.is_cpu or m < 64:
            return array.argmax(dim=0)
        # On the CPU argmax isn't vectorized; these three passes are, and are four times faster.
        rank = torch.arange(k, 0, -1, dtype=array.dtype, device=self.device)[:, None]
        return k - array.eq_(maxima).mul_(rank).amax(dim=0).long()

    def matmul_transposed(self, x: Array, y: Array) -> Array:
        if self.is_cpu and y.shape[1] < x.shape[1]:  # MKL is faster with fewer rows on the left
            return self.matmul(y, x.mT).mT
        return super().matmul_transposed(x, y)

    def compute_inverse_cholesky(self, matrices: Array) -> Array:
        lower, error_codes = torch.linalg.cholesky_ex(matrices)  # unlike cholesky, it doesn't sync
        eye = self.eye(matrices.shape[-1]).to(matrices.dtype)
        inverse = torch.linalg.solve_triangular(lower, eye, upper=False).mT
        return inverse.masked_fill((error_codes != 0)[..., None, None], torch.nan)

    def invert_upper_triangular(self, upper: Array) -> Array:
        eye = self.eye(upper.shape[-1]).to(upper.dtype)
        return torch.linalg.solve_triangular(upper, eye, upper=True)  # unlike inv, it doesn't sync

    def _solve_eigenproblems(self, solver: Callable[[Array], Any], matrices: Array) -> list[Array]:
        if self.device.type == "mps":  # MPS has no eigensolver
            return [output.to(matrices.device) for output in solver(matrices.cpu())]
        return super()._solve_eigenproblems(solver, matrices)

    def apply_special_function(self, name: str, array: Array) -> Array:
        return getattr(torch.special, name)(array)


def parse_device(device_name: str) -> torch.device:
    """Return the named device, with its index. An empty name selects CUDA if it is available."""
    try:
        return torch.empty(
            0, device=device_name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise RuntimeError(
            f"Torch cannot use the device {device_name!r} ({reason}). Install a Torch build for "
            "it, or use device='torch' to select the best available device."
        ) from error
