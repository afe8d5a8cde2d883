"""Selection of the row source for an input array."""

from .._backend import (
    Array,
    ThreadPoolContext,
    as_array,
    has_sharded_rows,
    is_lazy,
)
from .dask_rows import DaskRows
from .rows import ArrayRows, build_single_dataset_block
from .sharded_rows import ShardedRows

Rows = ArrayRows | DaskRows | ShardedRows


def build_row_source(
    thread_pool: ThreadPoolContext,
    device: str,
    X: Array,
    weights: Array | None = None,
    **extras: Array | None,
) -> Rows:
    """Wrap a matrix, its weights and other per-row arrays as a source of blocks."""
    per_row = {"sample_weight": weights} | {
        name: array for name, array in extras.items() if array is not None
    }
    is_sharded = has_sharded_rows(X)
    per_row = {
        name: array if array is None else as_array(array, name, keep_sharding=is_sharded)
        for name, array in per_row.items()
    }
    if not is_lazy(X):
        computed = {
            name: array if array is None or not is_lazy(array) else array.compute()
            for name, array in per_row.items()
        }
        if is_sharded:
            return ShardedRows.from_arrays(thread_pool, X, computed)
        return ArrayRows(thread_pool, build_single_dataset_block(X, computed))
    from .._backend import dask_

    chunks, persisted = dask_.split_into_chunks(X, per_row)
    return DaskRows(thread_pool, chunks, tuple(per_row), persisted, device)
