"""Sort a block's rows into tiles, each with rows of one group, and batch the tiles into stacks.

The number of tiles and their length depend only on the shape of the block. Where a shape is free to
change and reading a value costs nothing, most of the padding is trimmed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend
from .._model.pytree import gather_entries
from .candidate_sets import sort_into_groups

_ROWS_PER_CANDIDATE = 4
"""Gathering a candidate's parameters and scattering its sums cost as much as this many rows."""


class StackLimits(NamedTuple):
    """Upper bounds on the size of a stack, which bound its working memory."""

    max_rows: int
    max_tiles: int


class Stack(NamedTuple):
    """A batch of t tiles, each padded to the same length."""

    groups: Array
    """(t,)."""
    rows: Array
    """(t, length): row indices in the block."""
    is_valid: Array
    """(t, length): False for padding, which repeats a row of the tile's group."""


def split_into_stacks(
    backend: Backend, row_groups: Array, candidates_shape: tuple[int, int], limits: StackLimits
) -> Iterator[Stack]:
    """Yield stacks that contain each row once, given each row's group in `row_groups` (m,)."""
    (k, n_candidates), m = candidates_shape, row_groups.shape[0]
    trims_padding = backend.is_cpu and not backend.is_jit_compiled
    # This length balances the cost of padding each group against the fixed cost of each tile.
    balanced_length = 2 ** round(math.log2(1 + _ROWS_PER_CANDIDATE * n_candidates * m / k) / 2)
    length = min(m, limits.max_rows, m if trims_padding else balanced_length)
    n_tiles = (m + min(k, m) * (length - 1)) // length
    n_stacks = -(-n_tiles // min(limits.max_rows // length, limits.max_tiles))
    stack_size = -(-n_tiles // n_stacks)
    order, tiles = backend.jit_compile(_build_tiles)(
        backend, row_groups, k, n_stacks * stack_size, length
    )
    batches = (
        _batch_by_length(backend, tiles, limits)
        if trims_padding
        else ((tiles[i * stack_size : (i + 1) * stack_size, :], length) for i in range(n_stacks))
    )
    for batch, batch_length in batches:
        yield backend.jit_compile(_build_stack)(backend, order, batch, batch_length)


def _build_tiles(
    backend: Backend, row_groups: Array, k: int, n_tiles: int, length: int
) -> tuple[Array, Array]:
    """Return the order of the rows, and each tile's group, start in that order and row count.

    Surplus tiles have no rows, and otherwise equal the last tile that has.
    """
    xp = backend.xp
    order, row_bounds = sort_into_groups(backend, row_groups, k)
    tile_counts = (row_bounds[1:] - row_bounds[:-1] + (length - 1)) // length
    tile_ends = xp.cumulative_sum(tile_counts)
    is_used = backend.arange(n_tiles) < tile_ends[-1]
    indices = xp.where(is_used, backend.arange(n_tiles), tile_ends[-1] - 1)
    groups = backend.cast(xp.searchsorted(tile_ends, indices, side="right"), backend.index_dtype)
    starts = length * indices + backend.take(
        row_bounds[:-1] - length * (tile_ends - tile_counts), groups
    )
    n_remaining = backend.take(row_bounds[1:], groups) - starts
    row_counts = xp.where(is_used, xp.where(n_remaining < length, n_remaining, length), 0)
    return order, xp.stack([groups, starts, row_counts], axis=1)


def _batch_by_length(
    backend: Backend, tiles: Array, limits: StackLimits
) -> Iterator[tuple[Array, int]]:
    """Yield batches of nonempty tiles with similar row counts, and the largest count of each."""
    row_counts = backend.to_host(tiles)[:, 2]
    remaining = np.argsort(-row_counts, kind="stable")[: np.count_nonzero(row_counts)]
    while remaining.size:
        length = int(row_counts[remaining[0]])
        batch, remaining = np.split(remaining, [min(limits.max_rows // length, limits.max_tiles)])
        yield backend.take(tiles, backend.from_host(batch)), length


def _build_stack(backend: Backend, order: Array, tiles: Array, length: int) -> Stack:
    offsets = backend.arange(length)
    is_valid = offsets < tiles[:, 2:]
    rows = gather_entries(backend, order, tiles[:, 1:2] + backend.xp.where(is_valid, offsets, 0))
    return Stack(tiles[:, 0], rows, is_valid)
