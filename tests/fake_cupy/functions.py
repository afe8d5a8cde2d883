"""The top-level names. Each function is listed with the keywords that CuPy accepts."""

import numpy as np
import scipy.special

from .arrays import Ufunc, launch_kernel, matmul, ndarray, restrict_keywords
from .cuda import Device, record_event

_FROM_NUMPY = """
    e inf nan newaxis pi dtype finfo iinfo isdtype issubdtype promote_types floating integer
    bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 float16 float32 float64
    complex64 complex128
"""
_UFUNCS = """
    abs absolute add subtract multiply divide floor_divide remainder power negative positive
    reciprocal square sqrt exp exp2 expm1 log log2 log10 log1p logaddexp sign signbit copysign
    floor ceil trunc maximum minimum hypot nextafter sin cos tan sinh cosh tanh arcsin arccos
    arctan arctan2 arcsinh arccosh arctanh isnan isinf isfinite equal not_equal less less_equal
    greater greater_equal logical_and logical_or logical_not logical_xor bitwise_and bitwise_or
    bitwise_xor invert left_shift right_shift
"""
_METHODS = "sum max min any all argmax argmin mean prod cumsum clip take nonzero diagonal swapaxes"
_KERNELS = {
    "arange": "stop step dtype",
    "argpartition": "axis",
    "argsort": "axis kind",
    "array_equal": "equal_nan",
    "concatenate": "axis dtype",
    "count_nonzero": "axis",
    "diff": "n axis prepend append",
    "einsum": "",
    "eye": "M k dtype",
    "full": "dtype",
    "full_like": "dtype shape",
    "linspace": "num endpoint dtype",
    "ones": "dtype",
    "ones_like": "dtype shape",
    "partition": "axis",
    "roll": "axis",
    "round": "decimals",
    "searchsorted": "side sorter",
    "sort": "axis kind",
    "stack": "axis dtype",
    "std": "axis dtype ddof keepdims",
    "take_along_axis": "axis",
    "tensordot": "axes",
    "tile": "",
    "trace": "offset axis1 axis2 dtype",
    "tril": "k",
    "triu": "k",
    "var": "axis dtype ddof keepdims",
    "zeros": "dtype",
    "zeros_like": "dtype shape",
}
_SYNCHRONIZING_KERNELS = {
    "bincount": "weights minlength",
    "unique": "return_index return_inverse return_counts axis equal_nan",
}
_VIEWS = {
    "broadcast_to": "shape",
    "expand_dims": "axis",
    "flip": "axis",
    "moveaxis": "source destination",
    "squeeze": "axis",
    "transpose": "axes",
}


def _make_kernel(name, allowed_keywords):
    def function(*args, **kwargs):
        if name in _SYNCHRONIZING_KERNELS:
            record_event("syncs", name)
        return launch_kernel(getattr(np, name), *args, **kwargs)

    return restrict_keywords(function, allowed_keywords)


def _make_view(name, allowed_keywords):
    def function(array, *args, **kwargs):
        return ndarray(getattr(np, name)(array._values, *args, **kwargs), array._id)

    return restrict_keywords(function, allowed_keywords)


def empty(shape, dtype=float):
    """Fill with sentinel values, because memory from CuPy's pool is uninitialized."""
    return launch_kernel(np.full, shape, np.nan if np.dtype(dtype).kind == "f" else 99, dtype)


def array(values, dtype=None, copy=True, order="K"):
    """Create an array on the current device, from host or device `values`."""
    device = Device().id
    if isinstance(values, ndarray):
        on_device = values if values._id == device else ndarray(values._values.copy(order), device)
        return on_device.astype(dtype or values.dtype, order, bool(copy))
    with np.errstate(all="ignore"):
        values = np.array(values, dtype, order=order)
    if values.dtype.char not in "?bhilqBHILQefdFD" and values.dtype.name != "bfloat16":
        raise ValueError(f"CuPy does not support dtype {values.dtype}.")
    record_event("uploads", values.nbytes)
    return ndarray(values, device)


def asarray(values, dtype=None, order=None):
    return array(values, dtype, None, order or "K")


def repeat(values, repeats, axis=None):
    if isinstance(repeats, ndarray):
        record_event("syncs", "repeat")
    return launch_kernel(np.repeat, values, repeats, axis)


def where(condition, x, y):
    if not isinstance(condition, ndarray):
        raise TypeError("The condition must be a CuPy array.")
    return launch_kernel(np.where, condition, x, y)


def as_strided(values, shape, strides):
    return ndarray(np.lib.stride_tricks.as_strided(values._values, shape, strides), values._id)


class RandomState:
    def __init__(self, seed):
        self._generator = np.random.default_rng(seed)

    def standard_normal(self, size, dtype=float):
        return launch_kernel(self._generator.standard_normal, size, dtype)


NAMES = {
    **{name: getattr(np, name) for name in _FROM_NUMPY.split()},
    **{name: Ufunc(getattr(np, name)) for name in _UFUNCS.split()},
    **{name: getattr(ndarray, name) for name in _METHODS.split()},
    **{
        name: _make_kernel(name, allowed_keywords)
        for name, allowed_keywords in (_KERNELS | _SYNCHRONIZING_KERNELS).items()
    },
    **{name: _make_view(name, allowed_keywords) for name, allowed_keywords in _VIEWS.items()},
    **{function.__name__: function for function in (array, asarray, empty, matmul, repeat, where)},
    "ascontiguousarray": lambda values, dtype=None: values.astype(
        dtype or values.dtype, "C", False
    ),
    "asnumpy": lambda values: values.get() if isinstance(values, ndarray) else np.asarray(values),
    "empty_like": lambda values, dtype=None, shape=None: empty(
        values.shape if shape is None else shape, dtype or values.dtype
    ),
    "ndarray": ndarray,
    "reshape": lambda values, shape: values.reshape(shape),
    "result_type": lambda *operands: np.result_type(
        *(operand.dtype if isinstance(operand, ndarray) else operand for operand in operands)
    ),
}
SPECIAL = {name: Ufunc(getattr(scipy.special, name)) for name in ("digamma", "gammaln", "erfc")}
