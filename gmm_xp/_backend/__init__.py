"""Array backends: the only package that imports an array library other than NumPy.

Other layers use NumPy for the small arrays that control a fit (bounds, indices, random draws). All
operations on data and parameters go through a `Backend`.
"""

from .base import Array, Backend, DType, NumPyArray
from .inputs import (
    as_array,
    as_matrix,
    get_frame_labels,
    get_string_column_names,
    has_sharded_rows,
    is_lazy,
    reshape_array,
    shard_like,
)
from .memory import check_memory
from .selection import (
    NUMPY,
    get_backend,
    get_device_backend,
    match_float_dtype,
    move_array,
    resolve_compute_backend,
    to_device_name,
)
from .threads import ThreadPoolContext, map_matrices
from .tracing import find_tracing_backend, register_pytree
from .tracing_base import TracingBackend

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "DType",
    "NumPyArray",
    "ThreadPoolContext",
    "TracingBackend",
    "as_array",
    "as_matrix",
    "check_memory",
    "find_tracing_backend",
    "get_backend",
    "get_device_backend",
    "get_frame_labels",
    "get_string_column_names",
    "has_sharded_rows",
    "is_lazy",
    "map_matrices",
    "match_float_dtype",
    "move_array",
    "register_pytree",
    "reshape_array",
    "resolve_compute_backend",
    "shard_like",
    "to_device_name",
]
