"""The array libraries under test, accessed independently of gmm_xp's backend layer."""

import importlib
import importlib.util
from contextlib import nullcontext

import array_api_compat as compat
import numpy as np

from . import fake_cupy

LIBRARIES = ("numpy", "strict", "torch", "jax", "cupy", "torch-cuda")
FAKE_CUPY = "fake-cupy"
_MODULES = {"strict": "array_api_strict", "torch-cuda": "torch"}


def is_available(name):
    module = _MODULES.get(name, name)
    if importlib.util.find_spec(module) is None:
        return False
    if name in ("cupy", "torch-cuda"):
        try:
            return importlib.import_module(module).cuda.is_available()
        except (ImportError, RuntimeError):
            return False
    return True


class Library:
    """An array library. Calling an instance converts a NumPy array to that library.

    "strict" and the fake CuPy use a non-default device, to detect device mismatches.
    """

    def __init__(self, name):
        self.name = name
        self.module = importlib.import_module(_MODULES.get(name, name))
        self.device_id = int(name == "cupy" and self.module.ndarray is fake_cupy.ndarray)
        self.device_name = {
            "numpy": "cpu",
            "torch": "torch:cpu",
            "cupy": f"cuda:{self.device_id}",
            "torch-cuda": "torch:cuda",
            "jax": "jax",
        }.get(name)

    def active(self):
        if self.name != "jax":
            return nullcontext()
        jax = self.module  # the oldest supported JAX has only the experimental name
        return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)

    def __call__(self, values, dtype=None):
        values = np.array(values, dtype=dtype)
        if self.name == "numpy":
            values.flags.writeable = False  # detects in-place modification of inputs
            return values
        if self.name == "strict":
            return self.module.asarray(values, device=self.module.Device("device1"))
        if self.name == "jax":
            return self.module.numpy.asarray(values)
        if self.name == "cupy":
            with self.module.cuda.Device(self.device_id):
                return self.module.asarray(values)
        return self.module.from_numpy(values).to("cuda" if self.name == "torch-cuda" else "cpu")

    def to_numpy(self, array):
        """Assert that `array` has this library's namespace and device, and convert it to NumPy."""
        reference_array = self([0.0])
        assert compat.array_namespace(array) is compat.array_namespace(reference_array)
        assert compat.device(array) == compat.device(reference_array)
        if self.name == "cupy":
            return array.get()
        if self.name.startswith("torch"):
            return array.detach().cpu().numpy()
        return np.from_dlpack(array) if self.name == "strict" else np.asarray(array)
