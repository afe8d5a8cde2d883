"""The row source for an array whose rows are sharded over several devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

from .._backend import Array, ThreadPoolContext, get_backend
from .blocks import BlockPreprocessing, Task
from .rows import ArrayRows, ElementwiseTuple, build_single_dataset_block, sum_results


@dataclass
class ShardedRows:
    """Each shard is an `ArrayRows` on its own device. Only tasks and their results move.

    Dispatch is asynchronous, so the devices work concurrently.
    """

    thread_pool: ThreadPoolContext
    shards: list[ArrayRows]
    preprocessing: BlockPreprocessing = field(default_factory=BlockPreprocessing)

    @classmethod
    def from_arrays(
        cls, thread_pool: ThreadPoolContext, X: Array, per_row: dict[str, Array | None]
    ) -> Self:
        from .._backend.jax_sharding import split_row_shards

        per_row_shards = {
            name: split_row_shards(array, X) for name, array in per_row.items() if array is not None
        }
        shards, computes_in_place = [], thread_pool.backend is get_backend(X)
        for i, x in enumerate(split_row_shards(X, X)):
            arrays = {name: array_shards[i] for name, array_shards in per_row_shards.items()}
            with get_backend(x).apply_settings():
                block = build_single_dataset_block(x, arrays)
            shard_pool = ThreadPoolContext(get_backend(x)) if computes_in_place else thread_pool
            shards.append(ArrayRows(shard_pool, block))
        return cls(thread_pool, shards)

    @property
    def block_bytes(self) -> int:
        return self.shards[0].block_bytes

    def replace_preprocessing(self, preprocessing: BlockPreprocessing) -> Self:
        shards = [
            shard.replace_preprocessing(self._move_tree(preprocessing, shard))
            for shard in self.shards
        ]
        return replace(self, shards=shards, preprocessing=preprocessing)

    def move_to_device(self) -> Self:
        return self

    def add_extra(self, name: str, values: Array) -> Self:
        length = self.shards[0].arrays.x.shape[1]
        shards = [
            shard.add_extra(name, self._move_tree(values[i * length : (i + 1) * length], shard))
            for i, shard in enumerate(self.shards)
        ]
        return replace(self, shards=shards)

    def _move_tree(self, tree: Any, shard: ArrayRows | None = None) -> Any:
        """Move `tree` to the device that processes `shard`, or else to that of the fit."""
        if self.shards[0].thread_pool is self.thread_pool:
            return tree
        from .._backend.jax_sharding import move_tree

        return move_tree(tree, (shard or self).thread_pool.backend.device)

    def reduce(self, task: Task) -> Any:
        results = [shard.reduce(self._move_tree(task, shard)) for shard in self.shards]
        return sum_results(
            self._move_tree(tuple(result) if isinstance(result, ElementwiseTuple) else result)
            for result in results
        )

    def collect(self, task: Task, block_args: Sequence[Any] | None = None) -> list[Any]:
        """Return the task's result for each block, like `ArrayRows.collect`."""
        results, remaining = [], iter(block_args or ())
        for shard in self.shards:
            shard_args = block_args and list(islice(remaining, shard.count_blocks(task)))
            results += shard.collect(self._move_tree(task, shard), shard_args)
        return self._move_tree(results)
