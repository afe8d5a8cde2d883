"""The row source for Dask arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from .._backend import (
    Array,
    NumPyArray,
    ThreadPoolContext,
    as_array,
    get_backend,
    resolve_compute_backend,
)
from .blocks import Block, BlockPreprocessing, Task
from .rows import MAX_WORKING_BYTES, ArrayRows, build_single_dataset_block


@dataclass
class DaskRows:
    """The chunks of a Dask array. Each is processed as an `ArrayRows` on its worker."""

    thread_pool: ThreadPoolContext
    chunks: list[tuple[Any, ...]]
    """For each chunk, its rows followed by its slice of each per-row array."""
    names: tuple[str, ...]
    """The names of the per-row arrays, starting with "sample_weight"."""
    persisted: Any
    device: str
    preprocessing: BlockPreprocessing = field(default_factory=BlockPreprocessing)
    _block_counts: list[int] = field(default_factory=list, init=False)

    def replace_preprocessing(self, preprocessing: BlockPreprocessing) -> Self:
        return replace(self, preprocessing=preprocessing)

    def move_to_device(self) -> Self:
        return self

    @cached_property
    def _chunk_ends(self) -> NumPyArray:
        from .._backend import dask_

        return np.cumsum(
            dask_.run_tasks(
                _count_chunk_rows, None, [chunk[:1] for chunk in self.chunks], sum_results=False
            )
        )

    @cached_property
    def block_bytes(self) -> int:
        return ArrayRows(self.thread_pool, Block(None)).block_bytes

    def add_extra(self, name: str, values: Array) -> Self:
        pairs = zip(self.chunks, pairwise([0, *self._chunk_ends.tolist()]), strict=True)
        chunks = [(*chunk, values[start:stop, ...]) for chunk, (start, stop) in pairs]
        return replace(self, chunks=chunks, names=(*self.names, name))

    def _run_task(self, task: Task, calls: list[tuple[Any, ...]], should_sum: bool) -> Any:
        from .._backend import dask_

        self.thread_pool.limit_blas_threads()  # for Dask's threads in this process
        return dask_.run_tasks(
            _run_task_on_chunk,
            (task, self.names, self.preprocessing, self.device, should_sum),
            calls,
            should_sum,
        )

    def reduce(self, task: Task) -> Any:
        return self._run_task(task, [(*chunk, None) for chunk in self.chunks], should_sum=True)

    def collect(self, task: Task, block_args: Sequence[Any] | None = None) -> list[Any]:
        """Return the task's result for each block, like `ArrayRows.collect`.

        A call with `block_args` must follow a call without them that has the same block size.
        """
        calls: list[tuple[Any, ...]] = [(*chunk, None) for chunk in self.chunks]
        if block_args is not None:
            remaining = iter(block_args)
            args_by_chunk = (
                [next(remaining) for _ in range(count)] for count in self._block_counts
            )
            calls = [
                (*chunk, per_block)
                for chunk, per_block in zip(self.chunks, args_by_chunk, strict=True)
            ]
        results = self._run_task(task, calls, should_sum=False)
        if block_args is None:
            self._block_counts = [len(per_block) for per_block in results]
        return [result for per_block in results for result in per_block]


def _count_chunk_rows(_: None, x: Array) -> int:
    return x.shape[0]


def check_chunk_lengths(x: Array, per_row: dict[str, Array | None]) -> None:
    for name, values in per_row.items():
        if values is not None and values.shape[0] != x.shape[0]:
            raise ValueError(
                f"The chunks of {name} don't match those of X. Call compute_chunk_sizes() on both."
            )


def _run_task_on_chunk(shared_args: Any, x: Array, *chunk_args: Any) -> Any:
    (task, names, preprocessing, device, should_sum), (*per_row, block_args) = (
        shared_args,
        chunk_args,
    )
    arrays = dict(zip(names, per_row, strict=True))
    check_chunk_lengths(x, arrays)
    if x.shape[0] == 0:
        return None if should_sum else []
    x = as_array(x, "X")
    with ThreadPoolContext(resolve_compute_backend(device, get_backend(x)), 1) as thread_pool:
        rows = ArrayRows(thread_pool, build_single_dataset_block(x, arrays), preprocessing)
        if should_sum:
            return rows.reduce(task._replace(cache_key=None))
        # A fixed budget makes the block boundaries independent of the free memory.
        rows._memory_budget = (MAX_WORKING_BYTES // 8, MAX_WORKING_BYTES, 0)
        return rows.collect(task, block_args)
