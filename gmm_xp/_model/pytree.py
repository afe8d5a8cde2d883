"""Operations on pytrees: nested named tuples of arrays whose first axis indexes models."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._backend import Array, Backend, NumPyArray, get_backend

T = TypeVar("T")
_NEW_AXES = [(..., *(None,) * count) for count in range(6)]


def tree_map(function: Callable[..., Array], tree: T, *other_trees: T) -> T:
    """Apply `function` to corresponding arrays of nested named tuples and dicts; skip None."""
    if isinstance(tree, dict):
        trees = cast(tuple[dict[str, Any], ...], (tree, *other_trees))
        return cast(T, {key: tree_map(function, *(node[key] for node in trees)) for key in tree})
    if not isinstance(tree, tuple):
        return tree if tree is None else function(tree, *other_trees)
    if not tree:
        return tree
    # Leaves are handled inline, because call overhead dominates small fits.
    children = [
        tree_map(function, *nodes)
        if nodes[0] is None or isinstance(nodes[0], (tuple, dict))
        else function(*nodes)
        for nodes in zip(tree, *other_trees, strict=True)
    ]
    return tuple.__new__(type(tree), children)


def _take_leaves(backend: Backend, tree: T, indices: Array) -> T:
    return tree_map(lambda array: backend.take(array, indices), tree)


def tree_take(backend: Backend, tree: T, indices: NumPyArray) -> T:
    """Select `indices` along the first axis of every array in `tree`."""
    return backend.jit_compile(_take_leaves)(backend, tree, backend.from_host(indices))


def take_on_device(array: Array, indices: NumPyArray, axis: int = 0) -> Array:
    """Select `indices` along `axis` of one array, using the backend of that array."""
    backend = get_backend(array)
    with backend.apply_settings():
        return backend.take(array, backend.from_host(indices), axis)


def gather_entries(backend: Backend, values: Array, indices: Array) -> Array:
    """Compute `values[indices]` for `indices` of any shape."""
    selected = backend.take(values, backend.xp.reshape(indices, (-1,)))
    return backend.xp.reshape(selected, (*indices.shape, *values.shape[1:]))


def tree_concat(backend: Backend, trees: list[T], axis: int = 0) -> T:
    if len(trees) == 1:
        return trees[0]
    return tree_map(lambda *arrays: backend.xp.concat(arrays, axis=axis), *trees)


def tree_where(backend: Backend, mask: Array, if_true: T, if_false: T) -> T:
    """Select from `if_true` or `if_false` by `mask`, which spans the leading axes."""
    return tree_map(
        lambda x, y: backend.xp.where(expand_dims_like(mask, x), x, y), if_true, if_false
    )


def expand_dims_like(values: Array, reference: Array) -> Array:
    """Append axes to `values` so that it broadcasts against `reference`."""
    return values[_NEW_AXES[reference.ndim - values.ndim]]


def broadcast_to_models(backend: Backend, values: Array, n_models: int) -> Array:
    """Expand `values`, with one entry per data set, to broadcast against per-model arrays."""
    n_datasets = values.shape[0]
    if n_datasets in (1, n_models):
        return values
    repeated = backend.xp.broadcast_to(
        values[:, None, ...], (n_datasets, n_models // n_datasets, *values.shape[1:])
    )
    return backend.xp.reshape(repeated, (n_models, *values.shape[1:]))
