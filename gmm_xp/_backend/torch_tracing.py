"""The backend for Torch tensors under autograd, `torch.func` and `torch.compile`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch

from .base import Array, DType
from .inputs import as_array, make_complex_data_error
from .selection import move_array
from .torch_ import TorchBackend
from .tracing_base import TracingBackend


def _is_transformed(tensor: Array) -> bool:
    """Return whether `tensor` is abstract, under `torch.compile` or a `torch.func` transform."""
    return torch.compiler.is_compiling() or torch.func.debug_unwrap(tensor) is not tensor


def is_traced(tensor: Array) -> bool:
    """Return whether autodiff or a compiler traces `tensor`."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or _is_transformed(tensor)
        or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


class TorchTracingBackend(TracingBackend, TorchBackend):
    def __init__(self, device: torch.device) -> None:
        self.xp, self.device, self.name = xp, device, f"torch:{device}"
        self.accumulation_dtype = torch.float32 if device.type == "mps" else torch.float64
        self.index_dtype = torch.int64

    def apply_settings(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        # Autocast does not affect float64, and the compiler cannot trace `np.errstate`.
        return nullcontext() if torch.compiler.is_compiling() else super().apply_settings()

    def is_native_array(self, values: Any) -> bool:
        return isinstance(values, torch.Tensor)

    def convert_input(self, values: Any, name: str) -> Array:
        if self.is_native_array(values):
            if values.is_complex():
                raise make_complex_data_error(name)
            return values.to(self.device)
        if torch.compiler.is_compiling():
            return self.from_host(values, self.accumulation_dtype)
        return move_array(as_array(values, name), self)

    def move_to_device(self, array: Array, device: Any) -> Array:
        return array.to(device)

    def is_concrete(self, *values: Any) -> bool:
        return not any(_is_transformed(value) for value in values if self.is_native_array(value))

    def detach(self, array: Array) -> Array:
        return array.detach()

    def compute_cholesky(self, matrices: Array) -> tuple[Array, Array]:
        lower, error_codes = torch.linalg.cholesky_ex(torch.lerp(matrices, matrices.mT, 0.5))
        return lower, lower.diagonal(0, -2, -1).masked_fill(error_codes[..., None] != 0, torch.nan)

    def solve_lower_triangular(self, lower: Array, columns: Array) -> Array:
        return torch.linalg.solve_triangular(lower, columns, upper=False)

    def from_host(self, values: Any, dtype: DType = None) -> Array:
        if not torch.compiler.is_compiling():
            return super().from_host(values, dtype)
        tensor = torch.as_tensor(np.asarray(values))  # the compiler can't read NumPy's dtypes
        return tensor.to(
            self.device, dtype or (self.accumulation_dtype if tensor.is_floating_point() else None)
        )
