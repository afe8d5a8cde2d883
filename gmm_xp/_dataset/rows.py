"""Row sources, which split the data into blocks, run a `Task` on each and combine the results."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from .._backend import (
    Array,
    DType,
    ThreadPoolContext,
    get_backend,
    match_float_dtype,
    move_array,
)
from .._model.pytree import expand_dims_like, tree_concat, tree_map
from .blocks import Block, BlockPreprocessing, Call, Task

CPU_BLOCK_BYTES = 2**22
"""Working memory of a block on a worker thread: about the size of a per-core cache."""
MIN_BLOCK_ROWS = 256
"""Matrix products are inefficient on fewer rows, so a block may exceed the cache to reach this."""
MAX_WORKING_BYTES = 96 * 2**20
"""Upper bound on the working memory of all threads' blocks together."""
MAX_CACHE_BYTES = 48 * 2**20
"""Upper bound on the size of the prepared blocks that are cached for the next pass."""


class ElementwiseTuple(tuple[Array, ...]):
    """A tuple of arrays whose `+` is elementwise addition."""

    def __add__(self, other: Any) -> "ElementwiseTuple":
        return ElementwiseTuple(map(operator.add, self, other))


def sum_results(results: Iterable[Any]) -> Any:
    """Sum tuples of arrays elementwise, or other values with their own `+`."""
    accumulated = None
    for result in results:
        result = ElementwiseTuple(result) if type(result) is tuple else result
        accumulated = result if accumulated is None else accumulated + result
    return accumulated


@dataclass
class ArrayRows:
    """In-memory or memory-mapped arrays of any library. Blocks are moved to the pool's backend."""

    thread_pool: ThreadPoolContext
    arrays: Block
    preprocessing: BlockPreprocessing = field(default_factory=BlockPreprocessing)
    _prepared_cache: dict[Any, list[Any]] = field(default_factory=dict, init=False)

    def replace_preprocessing(self, preprocessing: BlockPreprocessing) -> Self:
        return replace(self, preprocessing=preprocessing)

    def add_extra(self, name: str, values: Array) -> Self:
        rows = replace(self, arrays=self.arrays.add_extras(**{name: values[None, ...]}))
        rows._memory_budget = self._memory_budget  # a new query could change the block shapes
        return rows

    @property
    def block_bytes(self) -> int:
        """The target for the working memory of one block."""
        return self._memory_budget[0]

    @cached_property
    def _memory_budget(self) -> tuple[int, int, int]:
        """In bytes: the target for one block, the limit for all blocks, and the cache limit."""
        backend = self.thread_pool.backend
        if backend.is_cpu:
            return (
                CPU_BLOCK_BYTES * (1 if backend.is_threaded else 4),
                MAX_WORKING_BYTES,
                MAX_CACHE_BYTES,
            )
        free_bytes = backend.query_free_memory()
        block_bytes = min(free_bytes // 8, 2**30)
        return block_bytes, block_bytes, max(4 * block_bytes, free_bytes // 4)

    def _split_rows(self, task: Task) -> tuple[list[slice], int]:
        """Return the row slice of each block, and the number of threads that fit in memory."""
        n_datasets, n = self.arrays.x.shape[:2]
        target_bytes, max_bytes, _ = self._memory_budget
        max_bytes, row_bytes = max(max_bytes, task.max_working_bytes), task.row_bytes * n_datasets
        m = max(
            target_bytes // row_bytes,
            min(task.min_block_rows or MIN_BLOCK_ROWS, max_bytes // 4 // row_bytes),
            1,
        )
        if n <= m:
            return [slice(0, n)], 1
        max_threads = max(1, max_bytes // (m * row_bytes + task.fixed_bytes))
        # Use blocks of equal size, and the same number of blocks for each thread.
        n_threads = min(self.thread_pool.n_threads, max_threads, -(-n // m))
        m = -(-n // (n_threads * -(-n // (m * n_threads))))
        if m >= MIN_BLOCK_ROWS:  # an odd number of cache lines is aligned and avoids set conflicts
            m += (16 - m) % 32
        return [slice(start, min(n, start + m)) for start in range(0, n, m)], max_threads

    def count_blocks(self, task: Task) -> int:
        return len(self._split_rows(task)[0])

    def read_block(self, span: slice) -> Block:
        """Read the rows in `span`, move them to the compute backend and apply `preprocessing`."""
        backend = self.thread_pool.backend
        xp = backend.xp
        x, extras = self.arrays.x, self.arrays.extras
        weights: Array = self.arrays.weights
        weight_scale, fill_value, skip_all_missing, origin, columns = self.preprocessing
        x, input_backend = x[:, span, :], get_backend(x)
        if origin is not None:
            x = input_backend.cast(x, input_backend.accumulation_dtype) - origin
        if input_backend is not backend:
            x = move_array(
                x,
                backend,
                match_float_dtype(input_backend.get_result_dtype(x), input_backend, backend),
            )
        if weights is not None:
            weights = move_array(weights[:, span], backend, backend.accumulation_dtype)
        extras = {
            name: move_array(array[:, span, ...], backend, backend.accumulation_dtype)
            for name, array in extras.items()
        }
        if weight_scale is not None:
            weights = weights * weight_scale
        if skip_all_missing:
            has_observed = backend.cast(xp.any(~xp.isnan(x), axis=-1), backend.accumulation_dtype)
            weights = has_observed if weights is None else weights * has_observed
        if fill_value is not None:
            extras = tree_map(
                lambda extra: xp.where(expand_dims_like(weights > 0, extra), extra, 0.0), extras
            )
            x = xp.where(
                weights[..., None] > 0, backend.cast(x, backend.accumulation_dtype), fill_value
            )
        return Block(
            x if columns is None else backend.take(x, columns[0, :], axis=2), weights, extras
        )

    def _execute_call(self, task: Task, call: Call, block: Any, *extra_args: Any) -> Any:
        backend = self.thread_pool.backend
        function = call.function if task.reads_on_host else backend.jit_compile(call.function)
        return function(backend, block, *call.args, *extra_args)

    def _prepare_blocks(self, task: Task, span: slice) -> list[Any]:
        block = self.read_block(span)
        return [block] if task.prepare is None else self._execute_call(task, task.prepare, block)

    def _get_cached_blocks(self, task: Task, spans: list[slice]) -> list[Any] | None:
        """Return each span's prepared blocks, or None for those not yet prepared.

        Return None if they cannot be cached.
        """
        n_datasets, n = self.arrays.x.shape[:2]
        if task.cache_key is None or task.prepared_bytes * n_datasets * n > self._memory_budget[2]:
            return None
        key = (task.cache_key, spans[0].stop)
        if key not in self._prepared_cache:
            self._prepared_cache = {key: [None] * len(spans)}
        return self._prepared_cache[key]

    def prepare_single_block(self, task: Task) -> list[Any] | None:
        """Return the prepared blocks of all rows, if they are one span that can be cached."""
        spans, _ = self._split_rows(task)
        if len(spans) > 1 or (cache := self._get_cached_blocks(task, spans)) is None:
            return None
        cache[0] = cache[0] or self._prepare_blocks(task, spans[0])
        return cache[0]

    def reduce(self, task: Task) -> Any:
        """Sum the task's results, which are tuples of arrays or have their own `+`."""
        spans, max_threads = self._split_rows(task)
        cache = self._get_cached_blocks(task, spans)
        cached_blocks, use_cache = cache or [None] * len(spans), cache is not None

        # Fast path for small data, where the call overhead is a large part of a fit.
        if len(spans) == 1 and cached_blocks[0] and len(cached_blocks[0]) == 1:
            return self._execute_call(task, task.run, cached_blocks[0][0])

        def get_prepared_blocks(i: int) -> list[Any]:
            prepared_blocks = cached_blocks[i] or self._prepare_blocks(task, spans[i])
            if use_cache:
                cached_blocks[i] = prepared_blocks
            return prepared_blocks

        def reduce_blocks(indices: Iterable[int]) -> Any:
            return sum_results(
                self._execute_call(task, task.run, prepared_block)
                for i in indices
                for prepared_block in get_prepared_blocks(i)
            )

        return sum_results(
            self.thread_pool.map_partitions(reduce_blocks, range(len(spans)), max_threads)
        )

    def collect(self, task: Task, block_args: Sequence[Any] | None = None) -> list[Any]:
        """Return the task's result for each block.

        `block_args` holds one additional argument for each block, or None to skip that block.
        """
        spans, max_threads = self._split_rows(task)
        calls = [
            (span, () if block_args is None else (block_args[i],))
            for i, span in enumerate(spans)
            if block_args is None or block_args[i] is not None
        ]

        def collect_blocks(batch: Iterable[tuple[slice, tuple[Any, ...]]]) -> list[Any]:
            return [
                self._execute_call(task, task.run, self.read_block(span), *extra_args)
                for span, extra_args in batch
            ]

        return [
            result
            for batch in self.thread_pool.map_partitions(collect_blocks, calls, max_threads)
            for result in batch
        ]

    def map(self, task: Task, shape: tuple[int, ...], dtype: DType) -> tuple[Array, Array]:
        """Run a task that returns (an array of `shape` per row, a scalar) for each block.

        Return the concatenation of the arrays and the sum of the scalars.
        """
        spans, max_threads = self._split_rows(task)
        input_backend = get_backend(self.arrays.x)

        def run_block(span: slice) -> tuple[Array, Array]:
            values, scalar = self._execute_call(task, task.run, self.read_block(span))
            return move_array(values, input_backend, dtype), scalar

        if len(spans) == 1:
            values, scalar = run_block(spans[0])
            return input_backend.copy(values), scalar
        if input_backend.is_jit_compiled:  # its arrays are immutable
            block_outputs, scalars = zip(*map(run_block, spans), strict=True)
            return input_backend.xp.concat(block_outputs), sum(scalars)
        with input_backend.apply_settings():
            output = input_backend.empty((spans[-1].stop, *shape), dtype)

        def write_blocks(batch: Iterable[slice]) -> Array:
            scalar_sum = 0.0
            for span in batch:
                output[span, ...], scalar = run_block(span)
                scalar_sum = scalar_sum + scalar
            return scalar_sum

        return output, sum(self.thread_pool.map_partitions(write_blocks, spans, max_threads))

    def move_to_device(self) -> "ArrayRows":
        """Copy the rows to the accelerator if they need at most a third of its free memory.

        Otherwise return `self`, which transfers one block at a time.
        """
        backend, x = self.thread_pool.backend, self.arrays.x
        input_backend = get_backend(x)
        dtype = match_float_dtype(input_backend.get_result_dtype(x), input_backend, backend)
        n_bytes = x.shape[0] * x.shape[1] * x.shape[2] * backend.get_itemsize(dtype)
        n_bytes += sum(
            math.prod(array.shape) for array in self.arrays.extras.values()
        ) * backend.get_itemsize(backend.accumulation_dtype)
        if input_backend is backend or backend.is_cpu or n_bytes > backend.query_free_memory() // 3:
            return self
        n, block_rows = x.shape[1], max(1, x.shape[1] * MAX_CACHE_BYTES // n_bytes)
        blocks = [
            self.read_block(slice(i, min(n, i + block_rows))) for i in range(0, n, block_rows)
        ]
        return ArrayRows(self.thread_pool, tree_concat(backend, blocks, axis=1))


def build_single_dataset_block(x: Array, per_row: dict[str, Array | None]) -> Block:
    extras = {name: array for name, array in per_row.items() if array is not None}
    weights = extras.pop("sample_weight", None)
    return tree_map(
        lambda array: get_backend(array).detach(array)[None, ...], Block(x, weights, extras)
    )
