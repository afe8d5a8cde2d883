"""Find the backend for an array or a `device`, and move arrays between backends."""

import re
import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np

from .base import Array, Backend, DType
from .numpy_ import NumPyBackend
from .versions import UnsupportedVersionError

NUMPY: Backend = NumPyBackend()

_NUMPY_TYPES = (np.ndarray, np.generic)
_DEVICE_PATTERN = re.compile(r"cpu|cuda(:\d+)?|(torch|jax)(:[a-z]+(:\d+)?)?")
_INSTALL_HINTS = {
    "cupy": (
        "CuPy and the CUDA libraries",
        "pip install cupy-cuda12x[ctk] (or cupy-cuda13x[ctk] for CUDA 13; zsh needs quotes)",
    ),
    "torch": ("Torch", "pip install torch"),
    "jax": ("JAX", "pip install jax"),
}


def _import_adapter(library: str) -> ModuleType:
    """Import the module that defines the backend for `library`."""
    try:
        import_module(library)
        # CuPy itself imports without the CUDA libraries, but the parts that we use don't.
        return import_module(f"{__package__}.{library}_")
    except UnsupportedVersionError:
        raise
    except ImportError as error:
        requirement, command = _INSTALL_HINTS[library]
        raise ImportError(
            f"This device needs {requirement}, which could not be imported ({error}). "
            f"Run {command}, or use device='cpu'."
        ) from error


@cache
def _import_jax_adapter() -> ModuleType:
    return _import_adapter("jax")


@cache
def _get_library_backend(library: str, device: Any, _x64_enabled: bool = False) -> Backend:
    """Create the backend once per device. `_x64_enabled` is only part of the cache key."""
    class_names = {"cupy": "CuPyBackend", "torch": "TorchBackend", "jax": "JaxBackend"}
    return getattr(_import_adapter(library), class_names[library])(device)


@cache
def _get_array_api_backend(xp: Any, device: Any) -> Backend:
    return Backend(xp, device, f"{xp.__name__}:{device}")


def get_backend(array: Array) -> Backend:
    """Return the backend for the library and device of `array`, or of a Dask array's chunks."""
    if isinstance(array, _NUMPY_TYPES):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _get_library_backend("torch", array.device)
    if compat.is_cupy_array(array):
        return _get_library_backend("cupy", array.device.id)
    if compat.is_jax_array(array):
        jax = _import_jax_adapter()
        return _get_library_backend("jax", jax.get_array_device(array), jax.is_x64_enabled())
    if compat.is_dask_array(array):
        return get_backend(array._meta)
    return _get_array_api_backend(compat.array_namespace(array), compat.device(array))


def to_device_name(device: Any) -> Any:
    """Convert a Torch, CuPy or JAX device object to a string. Return other values unchanged."""
    if isinstance(device, str):
        return device
    torch, cupy, jax = map(sys.modules.get, ("torch", "cupy", "jax"))
    if torch and isinstance(device, torch.device):
        return f"torch:{device}"
    if cupy and isinstance(device, cupy.cuda.Device):
        return f"cuda:{device.id}"
    if jax and isinstance(device, jax.sharding.Sharding):  # the `device` of a sharded array
        device = min(device.device_set, key=lambda member: member.id)
    if jax and isinstance(device, jax.Device):
        return f"jax:{device.platform}:{device.id}"
    return device


def get_device_backend(device: Any) -> Backend:
    """Return the backend for a device object, or for a device string other than "auto"."""
    device = to_device_name(device)
    xp = sys.modules.get(type(device).__module__.partition(".")[0])
    info = getattr(xp, "__array_namespace_info__", None)
    if info and xp is not np and any(device == candidate for candidate in info().devices()):
        return _get_array_api_backend(xp, device)
    if not isinstance(device, str) or not _DEVICE_PATTERN.fullmatch(device):
        raise ValueError(
            f"device={device!r} is not known. Use 'cpu' (NumPy), 'cuda' or 'cuda:1' (CuPy), "
            "'torch', 'torch:cpu', 'torch:cuda:1', 'torch:mps', 'jax', or an array's device; an "
            "estimator also takes 'auto'."
        )
    library, _, device_spec = device.partition(":")
    if library == "cuda":
        return _get_library_backend("cupy", _import_adapter("cupy").parse_device_index(device_spec))
    if library == "torch":
        return _get_library_backend("torch", _import_adapter("torch").parse_device(device_spec))
    if library == "jax":
        jax = _import_adapter("jax")
        return _get_library_backend("jax", jax.parse_device(device_spec), jax.is_x64_enabled())
    return NUMPY


def resolve_compute_backend(device: Any, input_backend: Backend) -> Backend:
    """Return the backend to compute on: that of `device`, or `input_backend` for "auto"."""
    return (
        input_backend
        if isinstance(device, str) and device == "auto"
        else get_device_backend(device)
    )


def move_array(array: Array, target: Backend, dtype: DType = None) -> Array:
    """Transfer `array` to `target`. Without `dtype`, floats keep their width where supported."""
    source = get_backend(array)
    if source is target:
        return array if dtype is None else target.cast(array, dtype)
    if dtype is None and source.is_floating(array):
        dtype = match_float_dtype(source.get_result_dtype(array), source, target)
    # Copy through the host: DLPack aborts on negative strides, and Torch misreads JAX's buffers.
    with target.apply_settings():
        return target.from_host(source.to_host(array), dtype)


def match_float_dtype(dtype: DType, source: Backend, target: Backend) -> DType:
    """Return the float dtype of `target` that corresponds to the float `dtype` of `source`."""
    return target.xp.float32 if dtype == source.xp.float32 else target.accumulation_dtype
