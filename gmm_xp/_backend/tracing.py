"""Detect arrays that are traced by autodiff or a compiler, and register JAX pytrees.

`torch.compile` traces this module too, so it uses no cache and imports no unused library.
"""

import sys
from typing import Any

from .tracing_base import TracingBackend


def find_tracing_backend(*values: Any) -> TracingBackend | None:
    """Return the backend of the first traced array in `values`, or None if there is none."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    for value in values:
        if torch is not None and isinstance(value, torch.Tensor):
            from .torch_tracing import TorchTracingBackend, is_traced  # checks Torch's version

            if is_traced(value):
                return TorchTracingBackend(value.device)
        elif jax is not None and isinstance(value, jax.core.Tracer):
            from .jax_tracing import JaxTracingBackend

            return JaxTracingBackend()
    return None


_registered_pytrees: set[type] = set()


def register_pytree(cls: Any) -> None:
    """Register `cls` as a pytree through `_flatten` and `_unflatten`, if JAX is imported."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax is None or (torch is not None and torch.compiler.is_dynamo_compiling()):
        return
    if cls not in _registered_pytrees:
        _registered_pytrees.add(cls)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
