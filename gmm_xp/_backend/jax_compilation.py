"""Compile functions of arrays and static values with JAX."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from .base import Array

_MAX_UNOPTIMIZED_SIZE = 2**16
"""On the CPU, optimizing a function takes seconds, and saves little on arrays up to this size."""

_FAST_COMPILATION: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 12):  # later versions have only the slower fusion emitters
    _FAST_COMPILATION["xla_cpu_use_fusion_emitters"] = False

_is_tracing = ContextVar("is_tracing", default=False)


def call_compiled(allows_fast_compilation: bool, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` under jit, treating each non-array leaf of `args` as static.

    Inside another such call it is inlined. JAX rejects `allows_fast_compilation` inside a user's
    transformation.
    """
    if _is_tracing.get():
        return function(*args)
    leaves, tree = jax.tree.flatten(args)
    arrays = [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves]
    constants = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    is_small = allows_fast_compilation and all(
        array is None or array.size <= _MAX_UNOPTIMIZED_SIZE for array in arrays
    )
    return (_call_unoptimized if is_small else _call_optimized)(function, tree, constants, arrays)


def _trace_call(
    function: Callable[..., Any], tree: Any, constants: Any, arrays: list[Array]
) -> Any:
    leaves = [
        constant if array is None else array
        for constant, array in zip(constants, arrays, strict=True)
    ]
    token = _is_tracing.set(True)
    try:
        return function(*jax.tree.unflatten(tree, leaves))
    finally:
        _is_tracing.reset(token)


_call_optimized = jax.jit(_trace_call, static_argnums=(0, 1, 2))
_call_unoptimized = jax.jit(
    _trace_call, static_argnums=(0, 1, 2), compiler_options=_FAST_COMPILATION
)
