"""The JAX backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax.sharding import Mesh

from .base import Array, Backend, DType, F, NumPyArray, T
from .jax_compilation import call_compiled
from .versions import check_library_version

check_library_version(jax)


class JaxBackend(Backend):
    is_jit_compiled = True

    def __init__(self, device: Any) -> None:
        super().__init__(jnp, device, f"jax:{device.platform}:{device.id}")
        self.is_cpu = device.platform == "cpu"

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            np.errstate(all="ignore"),
            self._disable_mesh(),
        ):
            yield

    @contextmanager
    def _disable_mesh(self) -> Iterator[None]:
        """Unset any user-defined mesh, which would forbid computation on a single device."""
        if jax.sharding.get_abstract_mesh().empty:
            yield
            return
        # Older versions of `set_mesh` reject None.
        with jax.core.eval_context(), jax.set_mesh(Mesh(np.empty((), object), ())):
            yield

    @contextmanager
    def disable_tracing(self) -> Iterator[None]:
        with self.apply_settings(), jax.ensure_compile_time_eval():
            yield

    def query_free_memory(self) -> int:
        stats = self.device.memory_stats()  # None on the CPU
        return (
            stats["bytes_limit"] - stats["bytes_in_use"] if stats else super().query_free_memory()
        )

    def jit_compile(self, function: F) -> F:
        return cast(F, partial(call_compiled, self.is_cpu, function))

    def run_while(self, condition: Callable[[T], Array], step: Callable[[T], T], carry: T) -> T:
        return jax.lax.while_loop(condition, step, carry)

    def _to_device(self, values: NumPyArray, dtype: DType) -> Array:
        with jax.ensure_compile_time_eval():
            return jax.device_put(values.astype(dtype), self.device)

    def to_host(self, array: Array) -> NumPyArray:
        return np.array(array, dtype=np.float32 if array.dtype == jnp.bfloat16 else None)

    def copy(self, array: Array) -> Array:
        return array

    def is_unchanged(self, array: Array, snapshot: Array) -> bool:
        return array is snapshot or super().is_unchanged(array, snapshot)  # they are immutable

    def sample_normal(self, seed: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return jax.random.normal(jax.device_put(jax.random.key(seed), self.device), shape, dtype)

    def put_(self, array: Array, index: Any, values: Array | float) -> Array:
        return array.at[index].set(jnp.asarray(values, dtype=array.dtype))

    def exp2_(self, array: Array, min_exponent: float) -> Array:
        return jnp.exp2(jnp.maximum(array, min_exponent))

    def sum_by_index(self, values: Array, indices: Array, size: int) -> Array:
        return jnp.zeros((values.shape[0], size), values.dtype).at[:, indices].add(values)

    def add_at_(self, array: Array, indices: Array, values: Array) -> Array:
        return array.at[indices].add(values)

    def apply_special_function(self, name: str, array: Array) -> Array:
        return getattr(jax.scipy.special, name)(array)


def get_array_device(array: Array) -> Any:
    """Return the first device of `array`, or the default device for a tracer, which has none."""
    if isinstance(array, jax.core.Tracer):
        return parse_device("")
    return min(array.devices(), key=lambda device: device.id)


def parse_device(device_name: str) -> Any:
    """Return the device for "platform:index". An empty name selects JAX's default device."""
    default_device = jax.config.jax_default_device  # a device, a platform or None
    if not device_name and isinstance(default_device, jax.Device):
        return default_device
    platform, _, index = (device_name or default_device or "").partition(":")
    devices = jax.devices(platform or None)
    if int(index or 0) >= len(devices):
        raise RuntimeError(f"JAX has no device {device_name!r}; choose one of {devices}.")
    return devices[int(index or 0)]


def is_x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64
