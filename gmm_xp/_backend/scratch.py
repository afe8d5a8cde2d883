"""Reuse the memory of one block's large temporary arrays for the next block.

An allocator may return freed memory to the operating system, as it is configured to in Dask
workers. The page faults on reallocation then take longer than all the arithmetic.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .base import Array, DType

_MIN_POOLED_BYTES = 2**16
_CACHE_LINE_BYTES = 64
"""Buffer alignment. A vector load that spans two cache lines takes twice as long."""
_thread_state = threading.local()


@contextmanager
def reuse_scratch_buffers() -> Iterator[None]:
    """Let this thread's scratch arrays reuse the buffers of those that are no longer referenced."""
    _thread_state.buffers = []
    try:
        yield
    finally:
        _thread_state.buffers = None


def allocate_scratch(shape: tuple[int, ...], dtype: DType) -> Array:
    """Allocate an array like `np.empty`, from a pooled buffer inside `reuse_scratch_buffers`."""
    buffers: list[tuple[Any, Any]] | None = getattr(_thread_state, "buffers", None)
    if (
        buffers is None
        or (n_bytes := math.prod(shape) * np.dtype(dtype).itemsize) < _MIN_POOLED_BYTES
    ):
        return np.empty(shape, dtype)
    for i, (buffer, array_ref) in enumerate(buffers):
        if n_bytes <= len(buffer) < 2 * n_bytes and array_ref() is None:
            del buffers[i]
            break
    else:
        memory = np.empty(n_bytes + _CACHE_LINE_BYTES, np.uint8)
        buffer = memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:n_bytes].data
    array = np.frombuffer(buffer[:n_bytes], dtype)  # every view of it keeps this object alive
    buffers.insert(0, (buffer, weakref.ref(array)))
    del buffers[16:]
    return array.reshape(shape)
