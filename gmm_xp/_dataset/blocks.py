"""Blocks of rows, and the tasks that process them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend import Array, Backend, DType


class Block(NamedTuple):
    """Consecutive rows of g data sets, with their weights and other per-row arrays."""

    x: Array
    """(g, m, d), of any real dtype."""
    weights: Array | None = None
    """(g, m)."""
    extras: dict[str, Array] = {}  # noqa: RUF012
    """Arrays (g, m, ...) by argument name, such as "labels_init". Never modified in place."""

    def add_extras(self, **arrays: Array) -> "Block":
        return self._replace(extras=self.extras | arrays)


class BlockPreprocessing(NamedTuple):
    """The transformations applied to each block when it is read."""

    weight_scale: Array | None = None
    """(g, 1): scales the weights to a mean of 1, which prevents overflow and underflow in sums."""
    fill_value: Array | None = None
    """(g, 1, d): replaces zero-weight rows, whose values could overflow or be NaN."""
    skip_all_missing: bool = False
    """Whether to give zero weight to rows in which every value is missing."""
    origin: Array | None = None
    """(g, 1, d), on the input backend: subtracted before transfer to a device without float64."""
    columns: Array | None = None
    """(g, r): indices of the columns to select, the same for each data set."""


class Call(NamedTuple):
    """The call `function(backend, block, *args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()


class Task(NamedTuple):
    """A computation on each block, with the memory requirements that determine the block size."""

    run: Call
    row_bytes: int
    """Working memory per row of one data set."""
    prepare: Call | None = None
    """Converts a block to the prepared blocks for `run`. Must not depend on the model
    parameters."""
    prepared_bytes: int = 0
    """Size per row of the prepared blocks."""
    cache_key: Any = None
    """Identifies `prepare` in the cache of prepared blocks. None disables caching."""
    reads_on_host: bool = False
    """Whether a call reads array values on the host, which prevents compiling it."""
    fixed_bytes: int = 0
    """Working memory per thread that is independent of the block size."""
    min_block_rows: int | None = None
    """Overrides the default minimum block size, for a task that does its own cache blocking."""
    max_working_bytes: int = 0
    """Raises the memory limit for all threads' blocks together, for a very large model."""


def build_design_matrix(
    backend: Backend,
    x: Array,
    center: Array | None,
    dtype: DType,
    n_extra_rows: int = 0,
    contiguous: bool = False,
) -> Array:
    """Build z = (1, x − center) for each row, as the columns of (g, 1 + d + `n_extra_rows`, m).

    The extra rows are uninitialized. Unless `contiguous`, the result may be a transposed view.
    """
    n_datasets, m, d = x.shape
    if center is not None:
        if x.dtype == center.dtype != dtype:  # rounding before centering would lose a large offset
            x, center = x - center[:, None, :], None
        else:
            center = backend.cast(center, dtype)
    is_transposed = d >= backend.min_row_major_features and not contiguous
    z = (
        backend.allocate_scratch((n_datasets, m, 1 + d + n_extra_rows), dtype).mT
        if is_transposed
        else backend.allocate_scratch((n_datasets, 1 + d + n_extra_rows, m), dtype)
    )
    z = backend.put_(z, (slice(None), 0, slice(None)), 1.0)
    feature_index = (slice(None), slice(1, 1 + d), slice(None))
    if center is not None and (is_transposed or d == 1) and x.dtype == dtype:
        return backend.apply_binary_op_(z, feature_index, "subtract", x.mT, center[..., None])
    z = backend.put_(z, feature_index, x.mT)
    return (
        z
        if center is None
        else backend.apply_binary_op_(
            z, feature_index, "subtract", z[feature_index], center[..., None]
        )
    )
