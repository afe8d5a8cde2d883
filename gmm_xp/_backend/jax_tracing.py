"""The backend for JAX arrays under `jit`, `grad` and `vmap`."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from .base import Array, Backend, DType, F, NumPyArray
from .inputs import as_array, make_complex_data_error
from .jax_ import JaxBackend
from .jax_compilation import call_compiled
from .selection import move_array
from .tracing_base import TracingBackend


class JaxTracingBackend(TracingBackend, JaxBackend):
    """A tracer has no device, so constants are left uncommitted and follow the traced arrays."""

    def __init__(self) -> None:
        Backend.__init__(self, jnp, None, "jax")

    def jit_compile(self, function: F) -> F:
        return cast(F, partial(call_compiled, False, function))

    def _disable_mesh(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def is_native_array(self, values: Any) -> bool:
        return isinstance(values, jax.Array)

    def convert_input(self, values: Any, name: str) -> Array:
        if not self.is_native_array(values):
            return self.convert_constant(as_array(values, name))
        if jnp.iscomplexobj(values):
            raise make_complex_data_error(name)
        return values

    def convert_constant(self, array: Array) -> Array:
        with jax.ensure_compile_time_eval():
            return move_array(array, self)

    def move_to_device(self, array: Array, device: Any) -> Array:
        return jax.device_put(array, device)

    def is_concrete(self, *values: Any) -> bool:
        return not any(isinstance(value, jax.core.Tracer) for value in values)

    def compute_cholesky(self, matrices: Array) -> tuple[Array, Array]:
        lower = jnp.linalg.cholesky(matrices)
        return lower, jnp.linalg.diagonal(lower)

    def solve_lower_triangular(self, lower: Array, columns: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(lower, columns, lower=True)

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def _to_device(self, values: NumPyArray, dtype: DType) -> Array:
        return jnp.asarray(values.astype(dtype))
