"""Transfer arrays between the user's library and the host, where tables are encoded."""

from collections.abc import Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from .._backend import NUMPY, Array, Backend, NumPyArray, as_array, get_backend, move_array
from .._validation import validate_per_row_array
from .tabular_frames import InputTable


def to_host(array: Array) -> NumPyArray:
    return move_array(as_array(array, "A fitted attribute"), NUMPY, np.float64)


def move_attributes(
    attributes: dict[str, Any], names: Sequence[str], backend: Backend
) -> dict[str, Any]:
    def move_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(move_value, value))
        return backend.copy(move_array(to_host(value), backend, backend.accumulation_dtype))

    with backend.apply_settings():
        return attributes | {name: move_value(attributes[name]) for name in names}


def get_input_backend(X: Any) -> Backend:
    return get_backend(as_array(X, "X")) if _is_foreign_array(X) else NUMPY


def _is_foreign_array(X: Any) -> bool:
    return compat.is_array_api_obj(X) and not isinstance(X, np.ndarray)


def convert_output(values: NumPyArray, backend: Backend) -> Array:
    with backend.apply_settings():
        return values if backend is NUMPY else move_array(values, backend)


def convert_scores(values: NumPyArray, X: Any, table: InputTable) -> Array:
    """Convert per-row `values` to the library of `X`, in float32 if all of `X` is."""
    if all(column.type.dtype.lower() == "float32" for column in table.columns):
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    return convert_output(values, get_input_backend(X))


def validate_weights(sample_weight: Any, n: int) -> NumPyArray | None:
    if (weights := validate_per_row_array(sample_weight, "sample_weight", n)) is None:
        return None
    weights = to_host(weights)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("sample_weight must be finite and non-negative, and not all zero.")
    return weights
