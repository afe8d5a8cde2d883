"""Torch's accelerator operations, counted on the CPU. This module measures no times.

A launch is an operation that computes or copies. Its bytes are those of its operands and results,
each counted once, assuming no caching. Every upload and read synchronizes with the host.
"""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

from gmm_xp import GaussianMixture
from gmm_xp._backend import get_backend

from . import data, timing
from .data import Shape

DEVICE_MEMORY_BYTES = 80 * 10**9
ITERATION_CASES = [
    (Shape("full", 4_000_000, 16, 16), "float32"),
    (Shape("full", 4_000_000, 16, 16), "float64"),
    (Shape("diag", 2_000_000, 39, 256), "float32"),
    (Shape("spherical", 1_000_000, 128, 1024), "float32"),
]
RECORDING_ROWS = 20_000

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_WRITE_ONLY = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros"}
_LOOKUPS = {"gather", "index", "index_select"}
_READS = {"_local_scalar_dense", "equal"}
_IMPLICIT_READS = {"_linalg_check_errors", "_linalg_eigh", "nonzero", "bincount", "masked_select"}


@dataclass
class Traffic:
    launches: int = 0
    uploads: int = 0
    reads: int = 0
    bytes: int = 0
    values: list = field(default_factory=list)
    """The values read by the host, in order."""

    def counts(self):
        return np.array([self.launches, self.uploads, self.reads, self.bytes])


def _count_tensor_bytes(tensor):
    """Return the bytes of `tensor`, counting each element of a broadcast view once."""
    dimensions = list(zip(tensor.shape, tensor.stride(), strict=True))
    distinct = math.prod(length for length, stride in dimensions if stride)
    extent = 1 + sum((length - 1) * stride for length, stride in dimensions)
    return max(0, min(distinct, extent)) * tensor.element_size()


def _count_operation_bytes(name, args, result):
    from torch.utils._pytree import tree_leaves

    def sum_bytes(values):
        return sum(
            _count_tensor_bytes(leaf) for leaf in tree_leaves(values) if hasattr(leaf, "stride")
        )

    if name in _LOOKUPS:
        return sum_bytes(args[1:]) + 2 * sum_bytes(result)
    return sum_bytes(args[1:] if name in _WRITE_ONLY else args) + sum_bytes(result)


@contextmanager
def count_operations(device="cpu", replay=()):
    """Make a Torch device take the accelerator code paths, and count its operations.

    Meta tensors have no values, so reads from them return successive items of `replay`.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    traffic, recorded = Traffic(), iter(replay)

    def record_read(function, tensor, *args, **kwargs):
        with _disable_current_modes():
            value = next(recorded) if tensor.is_meta else function(tensor, *args, **kwargs)
        traffic.reads += 1
        traffic.values.append(np.copy(value) if isinstance(value, np.ndarray) else value)
        return value

    class CountingMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.overloadpacket.__name__, kwargs or {}
            if name in _READS:
                return record_read(function, *args, **kwargs)
            result = function(*args, **kwargs)
            traffic.reads += name in _IMPLICIT_READS
            # Host values become a tensor by `lift_fresh`. One that fills an array isn't uploaded.
            traffic.uploads += name == "lift_fresh"
            traffic.uploads -= function is torch.ops.aten.fill_.Tensor and args[1].is_cpu
            if not function.is_view and name not in _ALLOCATIONS:
                traffic.launches += 1
                traffic.bytes += _count_operation_bytes(name, args, result)
            return result

    def wrap_read(original):
        return lambda *args, **kwargs: record_read(original, *args, **kwargs)

    backend = get_backend(torch.empty(0, device=device))
    with ExitStack() as stack:
        device_attributes = {
            "is_cpu": False,
            "is_threaded": False,
            "query_free_memory": lambda: DEVICE_MEMORY_BYTES,
        }
        stack.enter_context(patch.multiple(backend, **device_attributes))
        for name in ("numpy", "tolist"):
            stack.enter_context(
                patch.object(torch.Tensor, name, wrap_read(getattr(torch.Tensor, name)))
            )
        with CountingMode():
            yield traffic


def count_iteration_operations(shape, dtype):
    """Return the counts for one standard EM iteration on meta tensors.

    A recorded fit to `RECORDING_ROWS` real rows supplies the values that the fit reads.
    """
    import torch

    X = data.make_clusters(RECORDING_ROWS, shape.d, shape.k, dtype)
    start = data.make_initial_parameters(X, shape._replace(n=RECORDING_ROWS))
    real = torch.from_numpy(X)
    meta = torch.empty((shape.n, shape.d), dtype=real.dtype, device="meta")

    def count_iterations(iterations):
        model = GaussianMixture(**start, tol=0, max_iter=iterations)
        with count_operations() as recording:
            model.fit(real)
        with count_operations("meta", recording.values) as traffic:
            model.fit(meta)
        return traffic.counts()

    count_iterations(1)  # constant tables are uploaded once in a process
    return count_iterations(2) - count_iterations(1)


def count_fit_operations(X, **settings):
    """Return the counts for a complete fit to `X`."""
    import torch

    rows = torch.from_numpy(X)
    with count_operations() as traffic:
        GaussianMixture(**settings, random_state=0).fit(rows)
    return traffic.counts()


def benchmark_launches(options):
    """Torch's operations on an 80 GB accelerator, counted on the CPU"""

    def make_row(work, counts):
        launches, uploads, reads, size = counts.tolist()
        columns = {"launches": launches, "uploads": uploads, "reads": reads, "GB": size / 1e9}
        return {"work": work} | columns

    if not timing.is_installed("torch"):
        return
    for shape, dtype in ITERATION_CASES:
        yield make_row(f"iteration: {shape} {dtype}", count_iteration_operations(shape, dtype))
    noise = np.random.default_rng(0).normal(size=(4000, 16))
    yield make_row("default fit: noise 4000x16 k=4", count_fit_operations(noise, n_components=4))
    X = data.make_clusters(200_000, 16, 16, "float32")
    yield make_row(
        "default fit: clusters 200000x16 k=16 float32", count_fit_operations(X, n_components=16)
    )
    seeding = {"covariance_type": "diag", "init_params": "k-means++", "n_init": 1, "max_iter": 0}
    X = data.make_clusters(20_000, 16, 64, "float32")
    yield make_row(
        "k-means++: 20000x16 k=1024 float32", count_fit_operations(X, n_components=1024, **seeding)
    )
