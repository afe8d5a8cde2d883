"""Reject operations that cannot fit in memory, before they allocate anything."""

from .base import Backend

_MAX_UNCHECKED_BYTES = 2**30


def check_memory(backend: Backend, n_bytes: float, operation: str, hint: str) -> None:
    """Raise ValueError if `n_bytes` exceeds the host's total memory or a GPU's free memory."""
    if n_bytes <= _MAX_UNCHECKED_BYTES:
        return
    limit = backend.query_memory_limit()
    if n_bytes > limit:
        raise ValueError(
            f"{operation} needs about {n_bytes / 1e9:,.1f} GB of memory, but {backend.name} has "
            f"{limit / 1e9:,.1f} GB. {hint}"
        )
