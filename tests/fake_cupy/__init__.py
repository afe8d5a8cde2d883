"""A NumPy-based fake of CuPy 14, so that the CuPy backend runs without a GPU.

It rejects the inputs that CuPy's source rejects, fails silently where CuPy does, and records
slow operations. It implements a subset of CuPy: before adding a name or a keyword, check that CuPy
has it. It does not test the CUDA libraries or performance.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import cuda, functions, linalg
from .arrays import ndarray
from .cuda import record_operations

__all__ = ["install", "ndarray", "record_operations"]


def install():
    """Register the fake in `sys.modules`, so that `import cupy` returns it in this process."""
    modules = {
        "cupy": functions.NAMES | {"get_default_memory_pool": lambda: cuda.POOL},
        "cupy.cuda": {"Device": cuda.Device, "is_available": lambda: True},
        "cupy.cuda.cublas": linalg.CUBLAS,
        "cupy.cuda.device": {"Device": cuda.Device},
        "cupy.cuda.runtime": cuda.RUNTIME,
        "cupy.fft": {},
        "cupy.lib": {},
        "cupy.lib.stride_tricks": {"as_strided": functions.as_strided},
        "cupy.linalg": linalg.NAMES,
        "cupy.random": {"RandomState": functions.RandomState},
        "cupyx": {"errstate": linalg.errstate},
        "cupyx.scipy": {},
        "cupyx.scipy.linalg": {"solve_triangular": linalg.solve_triangular},
        "cupyx.scipy.special": functions.SPECIAL,
    }
    for name, contents in modules.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(contents, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
