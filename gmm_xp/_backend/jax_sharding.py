"""JAX arrays on several devices: split them into their shards of rows, and join results."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from .base import Array
from .jax_ import get_array_device

T = TypeVar("T")


def is_sharded(array: Array) -> bool:
    """Test whether `array` is on a mesh. Raise ValueError if that spans several processes."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array.sharding, NamedSharding):
        return False
    if not array.is_fully_addressable:
        raise ValueError(
            f"The JAX array of shape {array.shape} is not fully addressable: it has shards on "
            "devices of other processes. Pass an array on devices from jax.local_devices()."
        )
    return True


def has_sharded_rows(array: Array) -> bool:
    return is_sharded(array) and array.sharding.shard_shape(array.shape)[:1] < array.shape[:1]


def gather_to_one_device(array: Array) -> Array:
    """Gather a sharded or replicated array on its first device."""
    if not is_sharded(array):
        return array
    # Passing `array` itself to device_put would keep the mesh as part of its type.
    gathered = array.addressable_data(0) if array.is_fully_replicated else np.asarray(array)
    with jax.ensure_compile_time_eval():
        return jax.device_put(gathered, get_array_device(array))


def _get_leading_sharding(reference: Array, n_axes: int) -> NamedSharding:
    partition_spec = PartitionSpec(*tuple(reference.sharding.spec)[:n_axes])
    return NamedSharding(reference.sharding.mesh, partition_spec)


def apply_sharding(values: Array, reference: Array, n_axes: int) -> Array:
    """Shard `values` like the first `n_axes` axes of `reference`, if that is sharded."""
    if not is_sharded(reference):
        return values
    return jax.device_put(values, _get_leading_sharding(reference, n_axes))


def _reshard_on_devices(values: Array, sharding: NamedSharding) -> Array:
    """Reshard by collective operations. `device_put` would join column shards on the host."""
    if values.sharding.is_equivalent_to(sharding, values.ndim):
        return values
    return jax.jit(jax.numpy.asarray, out_shardings=sharding)(values)


def split_row_shards(values: Array, X: Array) -> list[Array]:
    """Split `values` by the row shards of `X`, in order. JAX arrays move to the shards' devices."""
    if not isinstance(values, jax.Array):
        length = X.sharding.shard_shape(X.shape)[0]
        return [values[start : start + length, ...] for start in range(0, X.shape[0], length)]
    if is_sharded(values) and values.sharding.mesh == X.sharding.mesh:
        values = _reshard_on_devices(values, _get_leading_sharding(X, 1))
    shards = [s for s in apply_sharding(values, X, 1).addressable_shards if s.replica_id == 0]
    return [shard.data for shard in sorted(shards, key=lambda shard: shard.index[0].start)]


def join_row_shards(shards: list[Array], X: Array) -> Array:
    """Join one array for each row shard of `X`, with the sharding of those rows."""
    shape, sharding = (X.shape[0], *shards[0].shape[1:]), _get_leading_sharding(X, 1)
    arrays = [
        jax.device_put(shards[index[0].start // shards[0].shape[0]], device)
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


def move_tree(tree: T, device: Any) -> T:
    """Transfer the JAX arrays in `tree` to `device`, without waiting for their values."""
    return jax.tree.map(
        lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, tree
    )
