"""Split-and-merge moves: apply the best splits, and merge the pairs that lose least.

A *node* is a component of the current fit, a child of one of its proposed splits, or the empty
component. Nodes are numbered in that order. Each component of a move is the union of two nodes.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._em.plan import FitPlan
from .._em.state import EMResult, EMState
from .._model.families import CovarianceFamily
from .._model.parameters import SufficientStatistics
from .._model.pytree import broadcast_to_models, tree_map
from .._model.structure import DIAGONAL
from .._preprocessing.effective_sample_size import compute_min_row_weight
from .budget import SearchBudget
from .splits import Splits, propose_splits

_NEIGHBOR_COUNT = 4
"""The number of nearest components with which a component or one of its children may merge."""

_OVERLAP_EXPONENT = 3
"""See `_compute_merge_losses`."""

_MAX_OVERLAP_RATIO = 1.5
"""Two components overlap if W < this · H, as in `_compute_merge_losses`. For equal components, that
is a distance of 5 standard deviations."""

_RECOVERABLE_LOSS = 0.3
"""Per row of an average component: the loss of a merge that EM may recover without any split."""
_MAX_LOSS_RATIO = 4
"""A move is evaluated only if its merge loses less than this many times what its split gains."""

_MOVE_VARIANTS = np.array([(0, 0, 0), (0, 0, 1), (1, 0, 0), (0, 1, 0), (1, 0, 1), (2, 0, 0)])
"""For each move: the ranks of its first split and first merge, and whether a child merges."""

_BATCH_ENTRIES = 2**19
"""The maximum size of the distances or covariances that are processed together."""


def _find_neighbors(means: NumPyArray, variances: NumPyArray, is_empty: NumPyArray) -> NumPyArray:
    """Find the nearest non-empty components (g, k, j), in units of the median variances."""
    set_count, k, _ = means.shape
    neighbor_count = min(_NEIGHBOR_COUNT, k - 1)
    if neighbor_count == k - 1:
        other_indices = (np.arange(k)[:, None] + np.arange(1, k)) % k
        return np.broadcast_to(other_indices, (set_count, k, neighbor_count))
    means = means - np.median(means, axis=1, keepdims=True)
    means = means / np.sqrt(np.median(variances, axis=1, keepdims=True))
    norms = np.where(is_empty, 1e300, (means * means).sum(axis=2))[:, None, :]
    batch_neighbors, batch_size = [], max(1, _BATCH_ENTRIES // k)
    for start in range(0, k, batch_size):
        components = np.arange(start, min(k, start + batch_size))
        distances = norms - 2 * means[:, components] @ means.mT
        distances[:, components - start, components] = np.inf
        batch_neighbors.append(
            np.sort(distances.argpartition(neighbor_count, axis=2)[..., :neighbor_count], axis=2)
        )
    # Empty components all have the data's mean, so a move could merge only j of them with their
    # nearest components. Any other component absorbs them without loss.
    next_indices = (np.arange(k)[:, None] + np.arange(1, 1 + neighbor_count)) % k
    return np.where(is_empty[..., None], next_indices, np.concatenate(batch_neighbors, axis=1))


def _build_parent_indices(k: int, node_count: int) -> NumPyArray:
    """Index the component from which each node derives."""
    return np.r_[np.arange(k), np.arange(k).repeat(node_count // k - 1), 0]


def _build_nodes(
    backend: Backend, state: EMState, splits: Splits
) -> tuple[SufficientStatistics, Array]:
    """Build the nodes' statistics, and their regularized covariances.

    A tied structure's nodes have diagonal placeholders for both.
    """
    xp, (parameters, statistics, _) = backend.xp, state
    structure, covariances = statistics.structure, parameters.covariances
    counts = xp.concat([statistics.counts, splits.counts, 0 * statistics.counts[:, :1]], axis=1)
    means = xp.concat([statistics.means, splits.means, statistics.means[:, :1, :]], axis=1)
    parents = backend.get_constant(
        _build_parent_indices, statistics.counts.shape[1], counts.shape[1]
    )
    if structure.is_tied:
        nodes = SufficientStatistics(DIAGONAL, counts, means, 0 * means)
        return statistics.copy_extras_to(backend, nodes, parents), xp.ones_like(means)
    child_scatter = structure.expand_scalars(splits.counts) * splits.covariances
    scatter = xp.concat([statistics.scatter, child_scatter, 0 * covariances[:, :1, ...]], axis=1)
    covariances = xp.concat([covariances, splits.covariances, covariances[:, :1, ...]], axis=1)
    nodes = SufficientStatistics(structure, counts, means, scatter)
    return statistics.copy_extras_to(backend, nodes, parents), covariances


def _compute_merge_losses(
    backend: Backend,
    nodes: SufficientStatistics,
    log_determinants: Array | None,
    first: Array,
    second: Array,
) -> Array:
    """Estimate the log-likelihood that merging each pair (g, j) loses, and whether it overlaps.

    Well-separated components lose W, due to the inflation of their covariances, minus the entropy H
    of their labels. Overlapping ones lose little, as their labels carry less information than H.
    (W³ + H³)^⅓ − H approximates the Kullback-Leibler divergence between these limits. The `scatter`
    of `nodes` holds their covariances. Without `log_determinants`, all share the identity
    covariance.
    """
    xp, structure = backend.xp, nodes.structure
    left, right = (nodes.select_components(backend, indices) for indices in (first, second))
    total = left.counts + right.counts + 1e-30
    if log_determinants is None:
        offsets = left.means - right.means
        inflation = left.counts * right.counts / total * backend.dot_rows(offsets, offsets) / 2
    else:
        pair = (
            node._replace(scatter=structure.expand_scalars(node.counts) * node.scatter)
            for node in (left, right)
        )
        merged = next(pair).merge_with(backend, next(pair))
        # Without this ridge, rounding makes the union of two very distant nodes singular.
        covariances = merged.estimate_covariances(backend)
        ridge = 64 * backend.get_epsilon(total.dtype) * structure.diagonal(backend, covariances)
        covariances = structure.add_diagonal(backend, covariances, ridge)
        inflation = total * structure.compute_log_determinants(backend, covariances)
        for node, indices in ((left, first), (right, second)):
            inflation = inflation - node.counts * xp.take_along_axis(
                log_determinants, indices, axis=1
            )
        inflation = xp.where(
            xp.isfinite(inflation), xp.where(inflation > 0, inflation / 2, 0.0), xp.inf
        )
    entropy = sum(node.counts * xp.log(total / (node.counts + 1e-30)) for node in (left, right))
    inflation, entropy = inflation / total, xp.abs(entropy) / total
    norm = (inflation**_OVERLAP_EXPONENT + entropy**_OVERLAP_EXPONENT) ** (1 / _OVERLAP_EXPONENT)
    return xp.stack(
        [
            total * (norm - entropy),
            backend.cast(inflation < _MAX_OVERLAP_RATIO * entropy, backend.accumulation_dtype),
        ]
    )


def _prepare_nodes(
    backend: Backend, family: CovarianceFamily, state: EMState, splits: Splits
) -> tuple[SufficientStatistics, SufficientStatistics, Array | None]:
    """Build the nodes' statistics, and the first two arguments of `_compute_merge_losses`."""
    nodes, covariances = _build_nodes(backend, state, splits)
    if family.has_variable_covariance:
        log_determinants = nodes.structure.compute_log_determinants(backend, covariances)
        return nodes, nodes._replace(scatter=covariances), log_determinants
    parameters = state.parameters
    means = parameters.structure.transform_vectors(
        nodes.means, parameters.precisions_cholesky[:, :1, ...]
    )
    return nodes, SufficientStatistics(DIAGONAL, nodes.counts, means, means), None


def _combine_nodes(
    backend: Backend, nodes: SufficientStatistics, statistics: SufficientStatistics, pairs: Array
) -> SufficientStatistics:
    """Build g·c models, whose components are the unions of the nodes `pairs` (2, g, c, k)."""
    xp, (_, set_count, move_count, k) = backend.xp, pairs.shape
    first, second = (
        nodes.select_components(backend, xp.reshape(pairs[i, ...], (set_count, -1))) for i in (0, 1)
    )
    moves = tree_map(
        lambda a: xp.reshape(a, (-1, k, *a.shape[2:])), first.merge_with(backend, second)
    )
    if not statistics.structure.is_tied:
        return moves
    shape = (set_count * move_count, *statistics.scatter.shape[1:])
    scatter = xp.broadcast_to(broadcast_to_models(backend, statistics.scatter, shape[0]), shape)
    return moves._replace(structure=statistics.structure, scatter=scatter)


class _MoveCandidates(NamedTuple):
    """The splits and merges from which moves are composed, on the host."""

    gains: NumPyArray
    """(g, k, q)."""
    neighbors: NumPyArray
    """(g, k, j)."""
    losses: NumPyArray
    """(g, k, j): of merging each component with each of its neighbors."""
    child_losses: NumPyArray
    """(g, k, q, 2, j): of merging each child with each neighbor of its parent."""
    overlaps: NumPyArray
    """(g, k, j): whether both components of a pair have rows, and overlap."""
    loss_allowance: NumPyArray
    """(g,): the loss of a merge that EM may recover."""


def _compose_moves(
    move_candidates: _MoveCandidates, move_count: int, component_cost: NumPyArray | None
) -> tuple[NumPyArray, NumPyArray]:
    """Compose each move greedily. Return its pairs of nodes (2, g, c, k), and if it is promising.

    Moves differ in the ranks of their first split and merge. Every second move then adds all the
    profitable ones that involve other components. With a `component_cost` (g,), half of the moves
    only merge overlapping pairs, and gain that cost for each component that they empty.
    """
    set_count, k, q, _, j = move_candidates.child_losses.shape
    set_indices, move_indices = np.divmod(np.arange(set_count * move_count), move_count)
    merges_only = (
        np.zeros(move_indices.size, bool)
        if component_cost is None
        else move_indices < move_count // 2
    )
    variants = move_indices - (move_count // 2) * (component_cost is not None) * ~merges_only
    split_ranks, merge_ranks, merges_child = _MOVE_VARIANTS[variants].T
    if k == 2:  # a split leaves no pair of components to merge
        merge_ranks, merges_child = merge_ranks + 1 - merges_child, np.ones_like(merges_child)
    merge_ranks = np.where(merges_only, variants, merge_ranks)
    is_other_kind = (np.arange(k + 2) >= k) != (merges_child * ~merges_only)[:, None]
    neighbors, gains = (
        move_candidates.neighbors[set_indices],
        move_candidates.gains[set_indices].reshape(-1, k * q),
    )
    losses = np.where(
        merges_only[:, None, None] & ~move_candidates.overlaps[set_indices],
        np.inf,
        move_candidates.losses[set_indices],
    )
    costs = 0.0 if component_cost is None else component_cost[set_indices]
    slack = move_candidates.loss_allowance[set_indices] * (merges_only & (variants == 0))
    empty_node, rows = k * (1 + 2 * q), np.arange(move_indices.size)
    pairs = np.stack(
        [np.tile(np.arange(k), (move_indices.size, 1)), np.full((move_indices.size, k), empty_node)]
    )
    is_used, is_extending, is_promising = (
        np.zeros((move_indices.size, k), bool),
        np.ones(move_indices.size, bool),
        None,
    )
    while is_extending.any():
        is_first = is_promising is None
        split = _find_at_rank(
            np.where(is_used.repeat(q, axis=1), np.inf, -gains), split_ranks * is_first
        )
        parent = split // q
        gain = np.where(
            merges_only, costs, np.where(is_used[rows, parent], -np.inf, gains[rows, split])
        )
        is_used[rows, parent] |= ~merges_only
        is_blocked = is_used[rows[:, None, None], neighbors]
        child_losses = move_candidates.child_losses[set_indices, parent, split % q]
        child_losses = np.where(
            is_blocked[rows, parent, None] | merges_only[:, None, None], np.inf, child_losses
        )
        merge_losses = np.concatenate(
            [np.where(is_blocked | is_used[..., None], np.inf, losses), child_losses], axis=1
        )
        if is_first:
            merge_losses[is_other_kind] = np.inf
        merge_losses = merge_losses.reshape(move_indices.size, -1)
        merge = _find_at_rank(merge_losses, merge_ranks * is_first)
        loss, (node, neighbor_index) = merge_losses[rows, merge], np.divmod(merge, j)
        is_extending &= (loss < np.inf) & (gain > -np.inf) & (is_first | (gain + slack > loss))
        if is_first:
            is_promising = is_extending & (
                loss
                < _MAX_LOSS_RATIO * gain.clip(min=0) + move_candidates.loss_allowance[set_indices]
            )
        is_child, first_child = node >= k, k + 2 * split
        component = np.where(is_child, parent, node)
        neighbor = neighbors[rows, component, neighbor_index]
        # The neighbor absorbs the node, whose slot gets the remaining child or stays empty.
        absorbed_node = np.where(is_child, first_child + node - k, node)
        remaining_node = np.where(merges_only, empty_node, first_child + 1 - is_child * (node - k))
        needs_first_child = is_extending & ~merges_only & ~is_child
        pairs[0, rows[needs_first_child], parent[needs_first_child]] = first_child[
            needs_first_child
        ]
        pairs[0, rows[is_extending], component[is_extending]] = remaining_node[is_extending]
        pairs[1, rows[is_extending], neighbor[is_extending]] = absorbed_node[is_extending]
        is_used[rows, component] = is_used[rows, neighbor] = True
        is_extending &= (variants % 2 == 0) & (k > 3 or component_cost is not None)
    assert is_promising is not None
    return pairs.reshape(2, set_count, move_count, k), is_promising.reshape(set_count, move_count)


def _find_at_rank(values: NumPyArray, ranks: NumPyArray) -> NumPyArray:
    """Find the index of each row's value at its ascending rank, ignoring rounding errors."""
    values = values.astype("f4")
    if not ranks.any():
        return values.argmin(axis=1)
    order = values.argsort(axis=1, kind="stable")
    return order[np.arange(len(values)), ranks.clip(max=values.shape[1] - 1)]


def propose_moves(
    plan: FitPlan,
    run: EMResult,
    budget: SearchBudget,
    component_cost: NumPyArray | None,
    seed: tuple[int, int],
) -> tuple[SufficientStatistics, NumPyArray]:
    """Propose moves from one fit per data set. Also return which of them (g, c) are promising."""
    backend, k, state, set_count = plan.backend, plan.k, run.state, plan.data.n_datasets
    move_count = budget.n_moves * (1 if component_cost is None else 2)
    split_count = 2 if k <= 3 else 1  # few components offer too few different moves
    splits = propose_splits(plan, run, budget.tile_rows, split_count, seed)
    nodes, regularized_nodes, log_determinants = backend.jit_compile(_prepare_nodes)(
        backend, plan.family, state, splits
    )
    is_empty = backend.to_host(state.statistics.counts) < 0.25 * compute_min_row_weight(plan.data)
    means, variances = map(
        backend.to_host, (state.parameters.means, state.parameters.compute_variances(backend))
    )
    neighbors = _find_neighbors(means, variances, is_empty)

    j, child_count = neighbors.shape[2], 2 * split_count
    second = np.concatenate([neighbors, neighbors.repeat(child_count, axis=1)], axis=1)
    second = second.reshape(set_count, -1)
    first = np.tile(np.arange(k * (1 + child_count)).repeat(j), (set_count, 1))
    batch_size = max(1, _BATCH_ENTRIES // (set_count * math.prod(nodes.scatter.shape[2:])))
    batch_results = [
        backend.jit_compile(_compute_merge_losses)(
            backend,
            regularized_nodes,
            log_determinants,
            *(backend.from_host(a[:, i : i + batch_size]) for a in (first, second)),
        )
        for i in range(0, first.shape[1], batch_size)
    ]
    losses, overlaps = backend.to_host(backend.xp.concat(batch_results, axis=2)).reshape(
        2, set_count, -1, j
    )
    losses = np.where(np.isnan(losses), np.inf, losses)
    set_indices, components = np.arange(set_count)[:, None, None], np.arange(k)[:, None]
    is_duplicate = (neighbors < components) & (
        neighbors[set_indices, neighbors] == components[..., None]
    ).any(axis=3)
    move_candidates = _MoveCandidates(
        backend.to_host(splits.gains),
        neighbors,
        np.where(is_duplicate, np.inf, losses[:, :k]),
        losses[:, k:].reshape(set_count, k, split_count, 2, j),
        (overlaps[:, :k] > 0) & ~is_empty[..., None] & ~is_empty[set_indices, neighbors],
        _RECOVERABLE_LOSS * plan.data.n_rows / k,
    )
    pairs, is_promising = _compose_moves(move_candidates, move_count, component_cost)
    if set_count == 1 and is_promising.any() and not backend.is_jit_compiled:
        pairs, is_promising = pairs[:, :, is_promising[0]], is_promising[:, is_promising[0]]
    return backend.jit_compile(_combine_nodes)(
        backend, nodes, state.statistics, backend.from_host(pairs)
    ), is_promising
