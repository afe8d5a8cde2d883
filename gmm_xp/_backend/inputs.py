"""Convert user inputs to arrays, without copying inputs that already are arrays."""

import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from .base import Array

_TEXT_HINT = " To model text columns as categories, use gmm_xp.TabularMixture."


def is_lazy(array: Any) -> bool:
    """Return whether `array` is a Dask array."""
    return not isinstance(array, np.ndarray) and compat.is_dask_array(array)


def get_frame_labels(X: Any) -> list[Any] | None:
    """Return a data frame's column labels, or None. An Arrow table's `columns` are its values."""
    labels = X.column_names if hasattr(type(X), "column_names") else getattr(X, "columns", None)
    return None if labels is None else list(labels)


def get_string_column_names(X: Any) -> list[str] | None:
    """Return a data frame's column names if all of them are strings, and otherwise None."""
    names = get_frame_labels(X)
    return names if names and all(isinstance(name, str) for name in names) else None


def as_matrix(X: Any, name: str = "X", keep_sharding: bool = False) -> Array:
    """Convert `X` to a non-empty real array of shape (n_samples, n_features)."""
    X = as_array(X, name, keep_sharding)
    shape = tuple(X.shape)
    if len(shape) != 2:
        hint = (
            f"Reshape your data with {name}.reshape(-1, 1) if it has a single feature, or "
            f"{name}.reshape(1, -1) if it is a single sample."
            if len(shape) < 2
            else "Reshape your data to (n_samples, n_features), or use fit_many for a stack."
        )
        raise ValueError(f"Expected a 2D array for {name}, got a {len(shape)}D array. {hint}")
    for size, axis_name in zip(shape, ("sample", "feature"), strict=True):
        if size == 0:
            raise ValueError(
                f"{name} is empty: it has 0 {axis_name}(s) (shape={shape}) while a minimum of 1 is "
                f"required. Pass at least one {axis_name}."
            )
    return X


def as_array(values: Any, name: str, keep_sharding: bool = False) -> Array:
    """Convert `values` to a real array. Masked and null entries become NaN.

    The result is on one device, unless its rows are sharded and `keep_sharding` is set.
    """
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values
    sparse = sys.modules.get("scipy.sparse")
    # Look up attributes on the class, since a data frame would also search its columns.
    layout = str(values.layout) if hasattr(type(values), "layout") else ""
    if "sparse" in layout or (sparse and sparse.issparse(values)):
        raise TypeError(
            f"{name} is sparse, but a Gaussian mixture needs dense data. Convert it with "
            ".toarray() or .to_dense()."
        )
    if hasattr(type(values), "to_dask_array"):
        values = values.to_dask_array()
    if isinstance(values, np.ndarray | np.generic) or not compat.is_array_api_obj(values):
        return _to_numpy(values, name)
    if "complex" in str(values.dtype):
        raise make_complex_data_error(name)
    if is_lazy(values) and np.ma.isMaskedArray(values._meta):
        return values.map_blocks(_to_numpy, name, meta=_to_numpy(values._meta, name))
    if not _may_be_sharded(values) or (keep_sharding and has_sharded_rows(values)):
        return values
    from .jax_sharding import gather_to_one_device

    return gather_to_one_device(values)


def _may_be_sharded(values: Any) -> bool:
    return type(values).__module__.startswith("jax")


def has_sharded_rows(values: Any) -> bool:
    """Return whether `values` is a JAX array whose rows are split among several devices."""
    if not _may_be_sharded(values):
        return False
    from . import jax_sharding

    return jax_sharding.has_sharded_rows(values)


def shard_like(values: Array, X: Any, n_row_axes: int) -> Array:
    """If `X` is sharded, shard `values` over its devices like its first `n_row_axes` axes."""
    if not _may_be_sharded(X):
        return values
    from .jax_sharding import apply_sharding

    return apply_sharding(values, X, n_row_axes)


def reshape_array(array: Array, shape: tuple[int, ...]) -> Array:
    """Reshape an array of any library, including a lazy or traced one."""
    if hasattr(array, "reshape"):
        return array.reshape(shape)
    return compat.array_namespace(array).reshape(array, shape)


def _to_numpy(values: Any, name: str) -> Array:
    if hasattr(values, "columns") and hasattr(values, "dtypes"):
        return _from_frame(values, name)
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.stack(values)
    if isinstance(values, np.ma.MaskedArray):
        filled = _to_numpy(values.filled(0), name)
        dtype = np.result_type(filled, np.nan)
        return np.where(np.ma.getmaskarray(values), dtype.type(np.nan), filled)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: all rows must have equal length. ({error})") from None
    if array.dtype.kind == "c":
        raise make_complex_data_error(name)
    if array.dtype.kind == "O":
        return _from_objects(array, name)
    if array.dtype.kind not in "fiub" and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # an extension dtype, such as bfloat16 or float8
    if array.dtype.kind not in "fiub":
        raise ValueError(
            f"{name} contains {array.dtype} values, not numbers. Convert or encode them as numbers."
            + _TEXT_HINT * (array.dtype.kind in "US")
        )
    return array


def _from_objects(array: Array, name: str) -> Array:
    element_types = set(map(type, array.flat))
    if any(issubclass(cls, str | bytes) for cls in element_types):
        raise ValueError(
            f"{name} contains text, not numbers. Drop it, or encode it as numbers.{_TEXT_HINT}"
        )
    if any(issubclass(cls, complex | np.complexfloating) for cls in element_types):
        raise make_complex_data_error(name)
    pandas = sys.modules.get("pandas")
    if pandas:  # pandas.NA, unlike None, cannot be converted to float
        array = np.where(pandas.isna(array), np.nan, array)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must hold only numbers: {error}") from None


def _from_frame(frame: Any, name: str) -> Array:
    if not len(frame.columns):
        return np.empty((len(frame), 0))
    dtypes = {dtype if isinstance(dtype, np.dtype) else None for dtype in frame.dtypes}
    if (
        len(dtypes) == 1
        and (common_dtype := dtypes.pop()) is not None
        and common_dtype.kind in "fiub"
    ):
        return frame.to_numpy()  # usually a view
    series = (column for _, column in frame.items()) if hasattr(frame, "items") else frame
    columns = [
        _to_numpy(column.to_numpy(), f"Column {label!r} of {name}")
        for label, column in zip(frame.columns, series, strict=True)
    ]
    return np.stack(columns).T


def make_complex_data_error(name: str) -> ValueError:
    return ValueError(
        f"Complex data not supported: {name} must be real. Use its real and imaginary parts as "
        "separate features."
    )
