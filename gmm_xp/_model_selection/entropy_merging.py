"""Hierarchical merging of components by entropy (Baudry, Raftery, Celeux, Lo and Gottardo 2010).

A cluster's probability is the sum of its components' responsibilities. Each step merges the two
clusters whose union most reduces the total entropy −Σ p log p of the rows' cluster probabilities.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block, Call, Task

RowReducer = Callable[[Task], NumPyArray]
"""Sums a task's single result over blocks whose `x` holds responsibilities (1, m, k)."""

_MIN_OVERLAP = 0.08
"""Entropy reduction per row of the smaller of two components, below which they are separated.

It is that of two equal Gaussians whose means are 4.35 standard deviations apart. Adjacent
pieces of one cluster are closer: the halves of a uniform distribution are √12 ≈ 3.5 apart.
"""


class MergeHierarchy(NamedTuple):
    """The partitions of k components into 1 to k clusters. Index i is that with i + 1 clusters."""

    labels: NumPyArray
    """(k, k): each component's cluster. Clusters are ordered by their first component."""
    entropies: NumPyArray
    """(k,)."""
    n_separated: int
    """The cluster count at which the next step would first merge clusters that do not overlap."""


def _compute_xlogx(backend: Backend, values: Array) -> Array:
    return values * backend.xp.log(backend.xp.where(values > 0, values, 1.0))


def _sum_rows(backend: Backend, block: Block, values: Array) -> Array:
    """Sum `values` (m, c) over the rows, with the weights of `block`."""
    return backend.xp.sum(values, axis=0) if block.weights is None else block.weights[0, :] @ values


def _sum_component_terms(backend: Backend, block: Block, k: int) -> tuple[Array]:
    """Sum each component's count, its entropy, and the gains of merging it, as (2 + k, k)."""
    probabilities = backend.cast(block.x[0, :, :k], backend.accumulation_dtype)
    terms = _compute_xlogx(backend, probabilities)
    sums = [_sum_rows(backend, block, probabilities), -_sum_rows(backend, block, terms)]
    sums += [_sum_gains(backend, block, probabilities, terms, j) for j in range(k)]
    return (backend.xp.stack(sums),)


def _sum_gains(backend: Backend, block: Block, probabilities: Array, terms: Array, j: int) -> Array:
    """Sum the entropy reductions (c,) of merging column `j` of `probabilities` with each one."""
    merged_terms = _compute_xlogx(backend, probabilities + probabilities[:, j : j + 1])
    return _sum_rows(backend, block, merged_terms - terms[:, j : j + 1] - terms)


def _sum_merge_entropy_gains(
    backend: Backend, block: Block, membership: NumPyArray, j: int
) -> tuple[Array]:
    """Apply `_sum_gains` to the clusters of the one-hot matrix `membership` (k, c)."""
    responsibilities = backend.cast(block.x[0, :, : len(membership)], backend.accumulation_dtype)
    probabilities = responsibilities @ backend.from_host(membership)
    return (_sum_gains(backend, block, probabilities, _compute_xlogx(backend, probabilities), j),)


def _merge_entries(matrix: NumPyArray, i: int, j: int, combine: np.ufunc) -> NumPyArray:
    """Combine row and column `j` of a symmetric `matrix` into `i`, and delete them."""
    matrix = matrix.copy()
    matrix[i, :] = matrix[:, i] = combine(matrix[i], matrix[j])
    return np.delete(np.delete(matrix, j, axis=0), j, axis=1)


def build_hierarchy(
    reduce_rows: RowReducer, distances: NumPyArray, row_weight: float
) -> MergeHierarchy:
    """Merge k components down to one cluster, with one pass over the rows per step.

    `distances` (k, k) between the components breaks ties, as when responsibilities underflow to 0.
    A component with less than half of `row_weight` is empty, and is merged first: it has no
    entropy, so it would otherwise remain a cluster while real clusters are merged.
    """
    k = len(distances)

    def run_pass(function: Callable[..., tuple[Array]], *args: object) -> NumPyArray:
        return reduce_rows(Task(Call(function, args), 48 * k, reads_on_host=True))

    counts, entropies, *gain_rows = run_pass(_sum_component_terms, k)
    gains = np.maximum(gain_rows, np.transpose(gain_rows))
    is_empty = counts < min(row_weight / 2, counts.max())
    overlaps = gains / np.maximum(np.minimum.outer(counts, counts), row_weight)
    labels, n_separated = np.arange(k), 1
    partitions, total_entropies = [labels], [entropies.sum()]
    for n_clusters in range(k, 1, -1):
        first, second = np.triu_indices(n_clusters, 1)
        is_eligible = is_empty[first] != is_empty[second] if is_empty.any() else first < second
        first, second = first[is_eligible], second[is_eligible]
        best = np.lexsort((distances[first, second], -gains[first, second]))[0]
        i, j = int(first[best]), int(second[best])
        if not is_empty.any() and overlaps[i, j] < _MIN_OVERLAP:
            n_separated = max(n_separated, n_clusters)
        labels = np.where(labels == j, i, labels - (labels > j))
        partitions.append(labels)
        total_entropies.append(max(total_entropies[-1] - gains[i, j], 0.0))
        is_empty[i] = False
        is_empty = np.delete(is_empty, j)
        distances = _merge_entries(distances, i, j, np.minimum)
        overlaps = _merge_entries(overlaps, i, j, np.maximum)
        gains = np.delete(np.delete(gains, j, axis=0), j, axis=1)
        if n_clusters > 2:
            membership = np.eye(n_clusters - 1)[labels]
            gains[i, :] = gains[:, i] = run_pass(_sum_merge_entropy_gains, membership, i)
    return MergeHierarchy(np.array(partitions[::-1]), np.array(total_entropies[::-1]), n_separated)
