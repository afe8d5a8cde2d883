"""Read the columns of a data frame or an array, and write columns back in the same form."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import array_api_compat as compat
import narwhals as nw
import numpy as np

from .._backend import NUMPY, NumPyArray, as_array, as_matrix, get_backend, is_lazy, move_array

_LABEL_TYPES = (str, bytes, bool, np.bool_)
_TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_FLOAT_ALIASES = {"halffloat[pyarrow]": "float16", "float[pyarrow]": "float32"}

INFERRED_DTYPE = "Unknown"
"""The `ColumnType.dtype` of a column whose library infers the dtype from the values."""


class ColumnType(NamedTuple):
    """What is needed to recreate a column, as plain values that can be saved."""

    name: Any
    """The label in a frame, or the index in an array."""
    dtype: str
    """The name in pandas or NumPy; for any other frame, that in narwhals, with the precision and
    scale of a decimal appended: "Decimal 10 2"."""
    declared_categories: list[Any] | None = None
    """Those of a pandas category or a Polars enum."""
    is_ordered: bool = False


@dataclass(frozen=True, eq=False)
class Column:
    """One column of the input."""

    type: ColumnType
    values: Any
    """A narwhals series or a NumPy array."""
    is_missing: NumPyArray
    is_categorical: bool
    """Whether it holds categories, text or booleans."""
    float_dtype: str
    """The name of the NumPy dtype to which its floats were rounded; "float64" if it has none."""

    @cached_property
    def factorization(self) -> tuple[list[Any], NumPyArray]:
        """The distinct values, and each cell's index (n,) into them, which is −1 if missing."""
        if not isinstance(self.values, np.ndarray) and self.values.implementation.is_pandas():
            indices, distinct = self.values.to_native().factorize()
            return distinct.tolist(), np.where(self.is_missing, -1, indices)
        objects = self.to_objects()
        distinct = [value for value in dict.fromkeys(objects) if value is not None]
        index_by_value = {value: i for i, value in enumerate(distinct)} | {None: -1}
        return distinct, np.fromiter(map(index_by_value.__getitem__, objects), "i4", len(objects))

    def to_objects(self) -> list[Any]:
        """Convert to Python objects, with None for a missing cell."""
        values = self.values
        objects = values.tolist() if isinstance(values, np.ndarray) else values.to_list()
        for i in np.flatnonzero(self.is_missing).tolist():
            objects[i] = None
        return objects

    def to_numbers(self) -> NumPyArray:
        """Convert to float64, with NaN for a missing cell."""
        values, name = self.values, f"Column {self.type.name!r} of X"
        if not isinstance(values, np.ndarray):
            is_numeric = values.dtype.is_numeric()
            values = values.cast(nw.Float64).to_numpy() if is_numeric else None
        if values is None or values.dtype.kind not in "fiub":
            values = np.fromiter(self.to_objects(), object)
            if any(isinstance(value, str | bytes) for value in values):
                raise ValueError(
                    f"{name} contains text, but is modeled as numeric. List it in "
                    "categorical_features, or convert it to numbers."
                )
        numbers = np.asarray(as_array(values, name), np.float64)
        if np.isinf(numbers).any():
            raise ValueError(f"{name} contains infinity. Replace it by a finite value or NaN.")
        return numbers


class InputTable(NamedTuple):
    """The columns of the input, and its library."""

    columns: list[Column]
    library: str | None
    """The module of a data frame; None for an array."""


def _build_time_error(name: Any) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds dates, times or durations. Drop it, or convert it to a "
        "number such as days since a fixed date."
    )


def _get_float_dtype(dtype_name: str) -> str:
    """Return "float16" or "float32" for any library's name of that dtype, and else "float64"."""
    name = _FLOAT_ALIASES.get(dtype_name, dtype_name.lower())
    return name if name in ("float16", "float32") else "float64"


def _read_objects(column_type: ColumnType, values: NumPyArray, is_missing: NumPyArray) -> Column:
    element_types = set(map(type, values[~is_missing]))
    if any(issubclass(cls, _TIME_TYPES) or cls.__name__ == "Period" for cls in element_types):
        raise _build_time_error(column_type.name)
    has_labels = any(issubclass(cls, _LABEL_TYPES) for cls in element_types)
    float_dtype = min((_get_float_dtype(cls.__name__) for cls in element_types), default="float64")
    return Column(column_type, values, is_missing, has_labels, float_dtype)


def _read_series(series: Any) -> Column:
    name, dtype = series.name, series.dtype
    if series.implementation.is_pandas():
        native = series.to_native().dtype
        column_type = ColumnType(name, str(native))
        if column_type.dtype == "category":
            column_type = ColumnType(name, "category", native.categories.tolist(), native.ordered)
        elif column_type.dtype == "string":  # the name omits the storage
            column_type = ColumnType(name, f"string[{native.storage}]")
        elif column_type.dtype == "string[pyarrow]":  # pandas parses this as another dtype
            column_type = ColumnType(name, "utf8[pyarrow]")
    elif dtype == nw.Decimal and hasattr(dtype, "scale"):  # older narwhals omits the scale
        column_type = ColumnType(name, f"Decimal {dtype.precision} {dtype.scale}")
    else:
        categories = list(dtype.categories) if dtype == nw.Enum else None
        column_type = ColumnType(name, type(dtype).__name__, categories)
    if dtype.is_temporal():
        raise _build_time_error(name)
    if dtype.is_nested():
        raise ValueError(f"Column {name!r} of X has the nested dtype {dtype}. Drop or flatten it.")
    is_missing = np.asarray(series.is_null().to_numpy(), bool)
    if dtype.is_float():  # Polars distinguishes NaN from null
        is_missing = is_missing | np.isnan(series.cast(nw.Float64).to_numpy())
    is_categorical = dtype in (nw.String, nw.Categorical, nw.Enum, nw.Boolean)
    if is_categorical or dtype.is_numeric():
        dtype_name = column_type.dtype
        if dtype_name == "category":
            dtype_name = str(series.to_native().dtype.categories.dtype)
        return Column(column_type, series, is_missing, is_categorical, _get_float_dtype(dtype_name))
    return _read_objects(column_type, np.fromiter(series.to_list(), object), is_missing)


def _is_missing_object(value: Any) -> bool:
    return (
        value is None
        or type(value).__name__ == "NAType"  # pandas.NA, which has no truth value
        or (isinstance(value, float | np.floating) and bool(np.isnan(value)))
    )


def _read_array(X: Any) -> list[Column]:
    if is_lazy(X) or hasattr(type(X), "to_dask_array") or hasattr(type(X), "collect"):
        raise TypeError(
            f"TabularMixture requires data in memory, but X is a lazy {type(X).__name__}. Call "
            "X.compute() or X.collect() first."
        )
    if isinstance(X, list | tuple):
        objects = np.array(X, object)
        X = objects if any(isinstance(value, _LABEL_TYPES) for value in objects.flat) else X
    if isinstance(X, np.ndarray) and X.dtype.kind in "OUSMm":
        as_matrix(np.broadcast_to(0.0, X.shape))  # validates the shape
        if X.dtype.kind in "Mm":
            raise _build_time_error(0)
        objects = np.where(np.ma.getmaskarray(X), np.array(None), np.asarray(X, object))
        is_missing = np.frompyfunc(_is_missing_object, 1, 1)(objects).astype(bool)
        return [
            _read_objects(ColumnType(j, "object"), objects[:, j], is_missing[:, j])
            for j in range(X.shape[1])
        ]
    matrix = as_matrix(X)
    matrix = move_array(get_backend(matrix).detach(matrix), NUMPY)
    name = matrix.dtype.name
    return [
        Column(
            ColumnType(j, name), values, np.isnan(values), name == "bool", _get_float_dtype(name)
        )
        for j, values in enumerate(matrix.T)
    ]


def read_table(X: Any) -> InputTable:
    """Split a frame or an array into columns on the host."""
    frame = None if compat.is_array_api_obj(X) else nw.from_native(X, pass_through=True)
    if nw.dependencies.is_into_series(X):
        raise ValueError(
            "X must be a 2D table, but is a Series. For one column, pass X.to_frame(). For one "
            "row of a pandas frame, pass frame.iloc[[index]]."
        )
    if not isinstance(frame, nw.DataFrame):
        return InputTable(_read_array(X), None)
    as_matrix(np.broadcast_to(0.0, frame.shape))  # validates the shape
    columns = [_read_series(frame.get_column(name)) for name in frame.columns]
    return InputTable(columns, nw.get_native_namespace(frame).__name__)


def get_integer_range(column_type: ColumnType) -> tuple[float, float] | None:
    """Return the least and greatest floats that an integer dtype holds; None for other dtypes."""
    name = column_type.dtype.lower().removesuffix("[pyarrow]")
    if name not in {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64, 128)}:
        return None
    sign, bits = name.split("int")
    limit = 2.0 ** (int(bits) - (not sign))
    return 0.0 if sign else -limit, float(np.floor(np.nextafter(limit, 0)))


def get_float_range(column_type: ColumnType) -> tuple[float, float]:
    """Return the least and greatest finite values of a dtype that is not an integer dtype."""
    name = column_type.dtype.lower()
    if name.startswith("decimal "):
        precision, scale = map(int, name.split()[1:])
        limit = 10.0 ** (precision - scale) * (1 - 10.0 ** -min(precision, 15))
    else:
        limit = float(np.finfo(_get_float_dtype(name)).max)
    return -limit, limit


def _build_series(library: str, column_type: ColumnType, values: NumPyArray) -> Any:
    """Build a native series of `column_type` from `values`, none of which is missing."""
    name, dtype_name, categories, is_ordered = column_type
    if categories is not None:
        categories = list(dict.fromkeys([*categories, *values.tolist()]))
    if library == "pandas":  # narwhals does not distinguish its nullable and NumPy dtypes
        pandas = import_module(library)
        if dtype_name == INFERRED_DTYPE:
            return pandas.Series(values.tolist(), name=name)
        dtype = (
            dtype_name if categories is None else pandas.CategoricalDtype(categories, is_ordered)
        )
        return pandas.Series(values, name=name, dtype=values.dtype).astype(dtype)
    objects = values.tolist()
    dtype = None
    if get_integer_range(column_type):
        objects, dtype = list(map(int, objects)), getattr(nw, dtype_name)
    elif dtype_name.startswith("Float") or dtype_name == "Decimal":
        objects = list(map(float, objects))
    elif dtype_name.startswith("Decimal"):
        precision, scale = map(int, dtype_name.split()[1:])
        objects = [Decimal(f"{Decimal(value):.{scale}f}") for value in objects]
        dtype = nw.Decimal(precision, scale)
    series = nw.new_series(name, objects, dtype, backend=library)
    if categories is not None:
        series = series.cast(nw.Enum(categories))
    elif dtype is None and dtype_name not in (INFERRED_DTYPE, "Decimal", "Object"):
        series = series.cast(getattr(nw, dtype_name))
    return series.to_native()


def build_table(
    library: str | None, types: Sequence[ColumnType], columns: Sequence[NumPyArray]
) -> Any:
    """Build a frame of `library`, or a NumPy array if that is None."""
    if library is None:
        return np.stack([v.astype(t.dtype) for t, v in zip(types, columns, strict=True)], axis=1)
    series = {
        column_type.name: _build_series(library, column_type, values)
        for column_type, values in zip(types, columns, strict=True)
    }
    return nw.from_dict(series, backend=library).to_native()


def replace_columns(
    X: Any, library: str, replacements: Sequence[tuple[ColumnType, NumPyArray]]
) -> Any:
    """Copy the frame `X`, with new values in the named columns."""
    frame = nw.from_native(X, eager_only=True).clone()
    for column_type, values in replacements:
        series = _build_series(library, column_type, values)
        if library == "pandas":
            native = frame.to_native()
            native[column_type.name] = series.set_axis(native.index)
        else:
            series = nw.from_native(series, series_only=True)
            frame = frame.with_columns(series.alias(column_type.name))
    return frame.to_native()
