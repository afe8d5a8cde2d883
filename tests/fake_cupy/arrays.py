"""The array type, and the kernels behind its operators and methods."""

import sys
from types import SimpleNamespace

import numpy as np

from .cuda import Device, is_called_by_gmm_xp, record_event, resolve_device

_SCALARS = (bool, int, float, complex, np.generic)
_ADD_AT_TYPES = {"int32", "int64", "uint32", "uint64", "float16", "float32", "float64"}
_FLOAT32_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def unwrap_operand(value, device_ids):
    """Return the NumPy values of `value`, and add its device to `device_ids`."""
    if isinstance(value, ndarray):
        device_ids.add(value._id)
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("A NumPy array can't be an operand of a CuPy kernel.")
    if isinstance(value, tuple | list):
        return type(value)(unwrap_operand(part, device_ids) for part in value)
    return value


def launch_kernel(function, *args, **kwargs):
    """Run `function` as a kernel: ignore floating-point errors and return row-major arrays."""
    device_ids, out = set(), kwargs.get("out")
    args = [unwrap_operand(value, device_ids) for value in args]
    kwargs = {name: unwrap_operand(value, device_ids) for name, value in kwargs.items()}
    device = resolve_device(device_ids)
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
    if out is not None:
        return out
    if isinstance(result, tuple):
        return tuple(ndarray(np.asarray(part, order="C"), device) for part in result)
    return ndarray(np.asarray(result, order="C"), device)


def restrict_keywords(function, allowed_keywords):
    """Wrap `function` to reject keywords outside the space-separated `allowed_keywords`."""
    allowed_keywords = set(allowed_keywords.split())

    def check_and_call(*args, **kwargs):
        if not kwargs.keys() <= allowed_keywords:
            raise TypeError(f"Unsupported CuPy keywords: {kwargs.keys() - allowed_keywords}.")
        return function(*args, **kwargs)

    return check_and_call


class Ufunc:
    def __init__(self, function):
        self._function, self.__name__ = function, function.__name__

    def _call_flushing_subnormals(self, *args, **kwargs):
        """CuPy compiles its kernels to flush subnormal float32 values to 0."""
        result = np.asarray(self._function(*args, **kwargs))
        if result.dtype == np.float32:
            np.multiply(result, 0, out=result, where=abs(result) < _FLOAT32_SMALLEST_NORMAL)
        return result

    def __call__(self, *args, **kwargs):
        if not kwargs.keys() <= {"out", "dtype", "casting"}:
            raise TypeError(f"CuPy ufuncs accept only out, dtype and casting, got {list(kwargs)}.")
        for value in args:
            if not isinstance(value, (ndarray, *_SCALARS)):
                raise TypeError(f"A {type(value)} can't be an operand of a CuPy kernel.")
        return launch_kernel(self._call_flushing_subnormals, *args, **kwargs)

    def at(self, array, indices, values):
        if self._function is not np.add:
            raise NotImplementedError(f"fake_cupy does not implement {self.__name__}.at.")
        if array.dtype.name not in _ADD_AT_TYPES:
            raise TypeError(f"CuPy's add.at does not support dtype {array.dtype}.")
        launch_kernel(
            lambda a, i, v: np.add.at(a, i, np.asarray(v, a.dtype)), array, indices, values
        )


def matmul(x, y, out=None):
    """In a batched product CuPy copies each operand that isn't row-major."""
    if not (isinstance(x, ndarray) and isinstance(y, ndarray)):
        raise TypeError("Both operands of matmul must be CuPy arrays.")
    dtype, is_batched = np.promote_types(x.dtype, y.dtype), max(x.ndim, y.ndim) > 2
    for a in (x, y):
        has_supported_layout = a.flags.c_contiguous or (a.flags.f_contiguous and not is_batched)
        if not has_supported_layout or a.dtype != dtype:
            record_event("copies", a.size * dtype.itemsize)
    return launch_kernel(np.matmul, x, y, out=out)


def _make_operator(ufunc, reflected=False, in_place=False):
    kernel = Ufunc(ufunc)

    def method(self, *other):
        operands = (*other, self) if reflected else (self, *other)
        return kernel(*operands, out=self) if in_place else kernel(*operands)

    return method


def _make_kernel(function, allowed_keywords):
    return restrict_keywords(
        lambda *args, **kwargs: launch_kernel(function, *args, **kwargs), allowed_keywords
    )


def _make_view(function):
    return lambda self, *args, **kwargs: ndarray(function(self._values, *args, **kwargs), self._id)


def _forward_attribute(name):
    return property(lambda self: getattr(self._values, name))


def _restore_array(values, device):
    return ndarray(values.copy(order="A"), device)


class ndarray:
    """A device array with no `__index__` and no implicit conversion to a NumPy array or scalar."""

    __module__ = "cupy"
    __slots__ = ("__weakref__", "_id", "_values")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values, device):
        self._values, self._id = values, device

    shape, dtype, ndim, size = map(_forward_attribute, ("shape", "dtype", "ndim", "size"))
    strides, itemsize, nbytes = map(_forward_attribute, ("strides", "itemsize", "nbytes"))
    device = property(lambda self: Device(self._id))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return repr(self._values)

    # Device-to-host transfers

    def get(self):
        record_event("syncs", "get")
        record_event("downloads", self.nbytes)
        return self._values.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    def __reduce__(self):
        return _restore_array, (self.get(), self._id)

    def __deepcopy__(self, memo):
        return _restore_array(self._values, self._id)

    # Dispatch from NumPy functions to CuPy functions

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        cupy_function = getattr(sys.modules["cupy"], ufunc.__name__, None)
        if cupy_function is None or method != "__call__":
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        # A NumPy scalar on the left of a comparison is passed as a 0-d array.
        inputs = (x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in inputs)
        return cupy_function(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        cupy_function = getattr(sys.modules["cupy"], function.__name__, None)
        return NotImplemented if cupy_function is None else cupy_function(*args, **kwargs)

    # Views (independent of the current device) and copies

    T, mT = property(_make_view(np.transpose)), property(_make_view(np.matrix_transpose))
    transpose, swapaxes = _make_view(np.ndarray.transpose), _make_view(np.ndarray.swapaxes)
    diagonal, squeeze = _make_view(np.ndarray.diagonal), _make_view(np.ndarray.squeeze)

    def reshape(self, *shape):
        try:
            return ndarray(self._values.reshape(*shape, copy=False), self._id)
        except ValueError:
            record_event("copies", self.nbytes)
            return launch_kernel(np.ndarray.reshape, self, *shape)

    def ravel(self):
        return self.reshape(-1)

    def astype(self, dtype, order="K", copy=True):
        with np.errstate(all="ignore"):
            values = self._values.astype(dtype, order, copy=copy)
        return self if values is self._values else ndarray(values, resolve_device({self._id}))

    def copy(self, order="C"):
        """Copy to the current device, from any device. See `resolve_device`."""
        return ndarray(self._values.copy(order), Device().id if is_called_by_gmm_xp() else self._id)

    # Indexing

    def _unwrap_key(self, key):
        """Return the NumPy index for `key`, and its arrays' device ids (None without arrays)."""
        parts, device_ids = [], None
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, list | np.ndarray):
                record_event("uploads", np.asarray(part).nbytes)
                device_ids = device_ids or {self._id}
            elif isinstance(part, ndarray):
                part = unwrap_operand(part, device_ids := device_ids or {self._id})
                if part.dtype == bool:
                    record_event("syncs", "mask")
            parts.append(part)
        return (*parts, *(() if any(part is ... for part in parts) else (...,))), device_ids

    def __getitem__(self, key):
        key, device_ids = self._unwrap_key(key)
        if device_ids is None:
            return ndarray(self._values[key], self._id)
        return ndarray(np.asarray(self._values[key], order="C"), resolve_device(device_ids))

    def __setitem__(self, key, value):
        key, device_ids = self._unwrap_key(key)
        if isinstance(value, ndarray):
            value = unwrap_operand(value, device_ids := device_ids or {self._id})
        elif device_ids is None and np.ndim(value):
            raise ValueError("A slice of a CuPy array can't be assigned from a host array.")
        resolve_device(device_ids or {self._id})
        with np.errstate(all="ignore"):
            self._values[key] = value

    def take(self, indices, axis=None):
        """An index that is out of range wraps around, with no error."""
        if isinstance(indices, list | np.ndarray):
            indices = np.asarray(indices, int)
            record_event("uploads", indices.nbytes)
            indices = ndarray(indices, self._id)
        return launch_kernel(np.take, self, indices, axis, mode="wrap")

    def nonzero(self):
        record_event("syncs", "nonzero")
        return launch_kernel(np.nonzero, self)

    # Reductions

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        """CUB parallelizes a contiguous sum over all axes that keeps its dtype."""
        result = launch_kernel(np.sum, self, axis, dtype, out=out, keepdims=keepdims)
        reduces_all_axes = axis is None or np.size(axis) == self.ndim
        is_contiguous = self.flags.c_contiguous or self.flags.f_contiguous
        if result.size == 1 and not (
            reduces_all_axes and is_contiguous and result.dtype == self.dtype
        ):
            record_event("serial_sums", self.size)
        return result

    max, min, any, all, argmax, argmin = (
        _make_kernel(function, "axis out keepdims")
        for function in (np.max, np.min, np.any, np.all, np.argmax, np.argmin)
    )
    mean, prod = (
        _make_kernel(function, "axis dtype out keepdims") for function in (np.mean, np.prod)
    )
    cumsum = _make_kernel(np.cumsum, "axis dtype out")
    clip = _make_kernel(np.clip, "min max out")

    __matmul__ = matmul

    def __rmatmul__(self, other):
        return matmul(other, self)


_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_COMPARISON_AND_UNARY = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}
for name, ufunc in (_ARITHMETIC | _COMPARISON_AND_UNARY).items():
    setattr(ndarray, f"__{name}__", _make_operator(ufunc))
for name, ufunc in _ARITHMETIC.items():
    setattr(ndarray, f"__r{name}__", _make_operator(ufunc, reflected=True))
    setattr(ndarray, f"__i{name}__", _make_operator(ufunc, in_place=True))
