"""Run blocks in a thread pool with BLAS limited to one thread, and restore the limit on exit."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import takewhile
from typing import Any, Self, TypeVar

from threadpoolctl import ThreadpoolController

from .base import Array, Backend

_MIN_PARALLEL_OPERATIONS = 2**24
"""Minimum n_matrices × d³ at which multithreading outweighs its overhead."""
T = TypeVar("T")
R = TypeVar("R")


class _BlasLimit:
    """The process-wide BLAS limit. It has one owner: only the thread that set it may restore it."""

    lock = threading.Lock()
    owner: "ThreadPoolContext | None" = None
    original_threads = 1
    """The number of BLAS threads before `owner` set the limit."""
    limiter: Any = None


class _ThreadState(threading.local):
    thread_pool: "ThreadPoolContext | None" = None


_thread_state = _ThreadState()


def _restore_limit_after_fork() -> None:
    """Restore the BLAS limit in a forked child, which does not inherit the owning thread."""
    _BlasLimit.lock = threading.Lock()
    if _BlasLimit.owner:
        _BlasLimit.owner = None
        _BlasLimit.limiter.restore_original_limits()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _BlasLimit.lock.acquire(),
        after_in_parent=lambda: _BlasLimit.lock.release(),
        after_in_child=_restore_limit_after_fork,
    )


@cache
def _get_controller(_device: str) -> ThreadpoolController:
    """Create one controller per backend, since it only detects already loaded libraries."""
    return ThreadpoolController()


def _read_omp_num_threads() -> int:
    """Return `OMP_NUM_THREADS`, or 0 if unset, for a BLAS that cannot be queried (Apple's)."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


class ThreadPoolContext:
    """The thread pool of one call, as a context manager that applies the backend's settings."""

    def __init__(self, backend: Backend, n_jobs: int | None = None) -> None:
        self.backend = backend
        self._n_jobs = n_jobs
        self._n_threads = 0
        self._executor: ThreadPoolExecutor | None = None
        self._is_stopped = False
        self._outer_context: ThreadPoolContext | None = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self.backend.apply_settings())
        self._outer_context, _thread_state.thread_pool = _thread_state.thread_pool, self
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped, _thread_state.thread_pool = True, self._outer_context
        self._exit_stack.close()

    @property
    def n_threads(self) -> int:
        """The maximum number of threads, including the calling thread."""
        if not self._n_threads:
            self._n_threads = self._resolve_n_threads() if self.backend.is_threaded else 1
        return self._n_threads

    def _resolve_n_threads(self) -> int:
        if self._n_jobs is not None and self._n_jobs > 0:
            return self._n_jobs
        affinity = getattr(os, "sched_getaffinity", None)
        n_cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        if self._n_jobs is not None:
            return max(1, n_cores + 1 + self._n_jobs)
        with _BlasLimit.lock:
            n_blas_threads = (
                _BlasLimit.original_threads if _BlasLimit.owner else self._count_blas_threads()
            )
        return min(n_blas_threads or n_cores, self.backend.get_thread_limit() or n_cores)

    def _count_blas_threads(self) -> int:
        libraries = _get_controller(self.backend.name).lib_controllers
        counts = [lib.num_threads for lib in libraries if lib.user_api == "blas"]
        return min(counts) if counts else _read_omp_num_threads()

    def limit_blas_threads(self) -> None:
        """Limit BLAS to one thread until this context exits, unless it is already limited."""
        if _BlasLimit.owner or not self.backend.is_threaded or not self.n_threads:
            return
        self.backend.get_thread_limit()  # Torch's lazy thread initialization would reset the limit
        with _BlasLimit.lock:
            if _BlasLimit.owner is None:
                self._exit_stack.callback(self._release_blas_limit)
                _BlasLimit.owner, _BlasLimit.original_threads = self, self._count_blas_threads()
                _BlasLimit.limiter = _get_controller(self.backend.name).limit(limits=1)
                self._exit_stack.enter_context(_BlasLimit.limiter)

    def _release_blas_limit(self) -> None:
        with _BlasLimit.lock:
            _BlasLimit.owner = None

    def map_partitions(
        self, function: Callable[[Iterable[T]], R], items: Sequence[T], max_threads: int = 2**30
    ) -> list[R]:
        """Call `function` on contiguous partitions of `items`, one per thread."""
        self.limit_blas_threads()
        n_partitions = max(1, min(self.n_threads, len(items), max_threads))
        if len(items) < 2:
            return [function(items)]
        if self._executor is None and n_partitions > 1:
            executor = ThreadPoolExecutor(self.n_threads - 1, "gmm_xp", self._initialize_worker)
            self._executor = self._exit_stack.enter_context(executor)

        def iterate_partition(i: int) -> Iterator[T]:
            partition = items[i * len(items) // n_partitions : (i + 1) * len(items) // n_partitions]
            return takewhile(lambda _: not self._is_stopped, partition)

        def run_partition(i: int) -> R:
            with self.backend.apply_settings(), self.backend.reuse_scratch_buffers():
                return function(iterate_partition(i))

        futures = [
            self._executor.submit(run_partition, i)
            for i in range(1, n_partitions)
            if self._executor
        ]
        return [run_partition(0), *(future.result() for future in futures)]

    def _initialize_worker(self) -> None:
        # These limits are thread-local, so they need not be restored.
        self.backend.get_thread_limit()
        _get_controller(self.backend.name).select(internal_api=["openmp", "mkl"]).limit(limits=1)


def map_matrices(backend: Backend, function: Callable[[Array], Array], matrices: Array) -> Array:
    """Apply `function` to `matrices` (..., d, d), in the active thread pool if there is one."""
    thread_pool, d = _thread_state.thread_pool, matrices.shape[-1]
    n_matrices = math.prod(matrices.shape[:-2])
    if (
        n_matrices * d**3 < _MIN_PARALLEL_OPERATIONS
        or thread_pool is None
        or thread_pool.backend is not backend
        or thread_pool.n_threads == 1
    ):
        return function(matrices)
    flat, batch_size = (
        backend.xp.reshape(matrices, (n_matrices, d, d)),
        -(-n_matrices // thread_pool.n_threads),
    )
    batches = [flat[i : i + batch_size, ...] for i in range(0, n_matrices, batch_size)]
    results = thread_pool.map_partitions(
        lambda partition: [function(batch) for batch in partition], batches
    )
    return backend.xp.reshape(
        backend.xp.concat([batch for partition in results for batch in partition]), matrices.shape
    )
