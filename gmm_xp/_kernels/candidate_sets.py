"""Candidate sets for truncated EM: the few components that are evaluated for each row.

Rows with the same most responsible component form a *group*. Each group has a candidate set: the
components that overlap most with the group, and a few exploratory ones.
"""

from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._model.pytree import gather_entries

INITIAL_N_CANDIDATES = 16
"""The initial size of a candidate set. Evaluating it costs about as much as building features."""
_CANDIDATE_COUNTS = (12, 16, 24, 32, 48)
"""The sizes of a candidate set. There are few, because each may trigger a compilation."""
_MAX_OMITTED_WEIGHT = 1e-3
"""The candidate sets are sized to cover all but this fraction of the total responsibility."""
_N_EXPLORATORY = 4
"""Slots for neighbors of neighbors, which let a candidate set adapt as the components move."""
_N_WALKS = 3 * _N_EXPLORATORY
"""Random walks per component. Most end at a component that is already a candidate."""
_MODULUS, _MULTIPLIER = 65521, 17364
"""A full-period multiplicative congruential generator, whose products fit in int32."""


class CandidateSets(NamedTuple):
    """The state between truncated passes, on the device. A pass preserves its shapes and dtypes."""

    candidates: Array
    """(k, c): each group's own component, its neighbors by overlap, then the exploratory ones."""
    best_components: Array
    """(n,), int32: each row's most responsible component."""
    random_state: Array
    """(k, 2 × `_N_WALKS` + 1): the states of independent generators."""
    n_significant: Array
    """(1,): the number of candidates per group that covered the last pass's responsibility."""
    cancellation: Array
    """(1,): the largest cancellation about the tiles' centers in any pass so far."""

    @property
    def n_candidates(self) -> int:
        return self.candidates.shape[1]


def create_candidate_sets(
    backend: Backend, nearest_components: Array, best_components: Array, cancellation: Array
) -> CandidateSets:
    """Create the state from each component's `nearest_components` (k, c), the nearest first."""
    k, n_candidates = nearest_components.shape
    candidate_sets = CandidateSets(
        nearest_components,
        best_components,
        backend.get_constant(_draw_seeds, k),
        backend.full((1,), 0, backend.index_dtype),
        cancellation,
    )
    overlap = backend.get_constant(_build_initial_overlap, k, n_candidates)
    return backend.jit_compile(update_candidate_sets)(backend, candidate_sets, overlap)


def _draw_seeds(k: int) -> NumPyArray:
    return np.random.default_rng(0).integers(1, _MODULUS, (k, 2 * _N_WALKS + 1))


def _build_initial_overlap(k: int, n_candidates: int) -> NumPyArray:
    return np.tile(0.5 ** np.arange(n_candidates), (k, 1))


def update_candidate_sets(
    backend: Backend, candidate_sets: CandidateSets, overlap: Array
) -> CandidateSets:
    """Draw new sets, given each candidate's total responsibility `overlap` (k, c) for its group."""
    xp, n_candidates = backend.xp, candidate_sets.n_candidates
    random_state = candidate_sets.random_state * _MULTIPLIER % _MODULUS
    neighbors = _select_distinct(
        backend,
        _rank_neighbors(backend, candidate_sets.candidates, overlap),
        n_candidates - _N_EXPLORATORY,
    )
    cumulative_overlap = xp.cumulative_sum(xp.sum(xp.sort(overlap, axis=1), axis=0))
    is_significant = cumulative_overlap > _MAX_OMITTED_WEIGHT * cumulative_overlap[-1]
    return candidate_sets._replace(
        candidates=_add_exploratory(backend, neighbors, random_state, n_candidates),
        random_state=random_state,
        n_significant=xp.sum(backend.cast(is_significant, backend.index_dtype), keepdims=True),
    )


def resize_candidate_sets(backend: Backend, candidate_sets: CandidateSets) -> CandidateSets:
    """Adapt the size of the sets to the last pass. This reads a value on the host."""
    candidates, (k, n_candidates) = candidate_sets.candidates, candidate_sets.candidates.shape
    n_required = int(backend.to_host(candidate_sets.n_significant)[0]) + _N_EXPLORATORY
    counts = [count for count in _CANDIDATE_COUNTS if count <= max(k // 2, INITIAL_N_CANDIDATES)]
    new_count = next((count for count in counts if count >= n_required), counts[-1])
    if new_count == n_candidates:
        return candidate_sets
    neighbors = candidates[:, : min(n_candidates, new_count - _N_EXPLORATORY)]
    return candidate_sets._replace(
        candidates=backend.jit_compile(_add_exploratory)(
            backend, neighbors, candidate_sets.random_state, new_count
        )
    )


def _rank_neighbors(backend: Backend, candidates: Array, overlap: Array) -> Array:
    """List each component, then its neighbors by descending overlap, with duplicates.

    Its neighbors are its candidates, and the c groups for which it has the most responsibility.
    """
    xp, (k, n_candidates) = backend.xp, candidates.shape
    # Compare in float32, so that rounding error does not break ties between equal overlaps.
    distances = backend.cast(-xp.log(overlap), xp.float32)
    flat_distances, targets = xp.reshape(distances, (-1,)), xp.reshape(candidates, (-1,))
    edges = xp.argsort(flat_distances)
    order, bounds = sort_into_groups(backend, backend.take(targets, edges), k)
    positions = bounds[:-1, None] + backend.arange(n_candidates)
    is_edge = positions < bounds[1:, None]
    incoming = gather_entries(backend, backend.take(edges, order), xp.where(is_edge, positions, 0))
    components = backend.arange(k)[:, None]
    neighbors = [candidates, xp.where(is_edge, incoming // n_candidates, components)]
    ranking = xp.argsort(
        xp.concat([distances, gather_entries(backend, flat_distances, incoming)], axis=1), axis=1
    )
    ranked_neighbors = xp.take_along_axis(xp.concat(neighbors, axis=1), ranking, axis=1)
    return xp.concat([components, ranked_neighbors], axis=1)


def _add_exploratory(
    backend: Backend, neighbors: Array, random_state: Array, n_candidates: int
) -> Array:
    """Extend `neighbors` (k, count) to `n_candidates` distinct components, by random walks."""
    xp, (k, count) = backend.xp, neighbors.shape
    hops = 1 + random_state[:, 1:] % (count - 1)
    first_neighbors = xp.take_along_axis(neighbors, hops[:, :_N_WALKS], axis=1)
    second_neighbors = gather_entries(
        backend, xp.reshape(neighbors, (-1,)), count * first_neighbors + hops[:, _N_WALKS:]
    )
    # Without this, the candidates could never leave a connected component of the overlap graph.
    random_component = backend.arange(k)[:, None] + random_state[:, :1]
    fallback = random_component + backend.arange(n_candidates)
    pool = [neighbors, random_component % k, second_neighbors, fallback % k]
    return _select_distinct(backend, xp.concat(pool, axis=1), n_candidates)


def _select_distinct(backend: Backend, values: Array, count: int) -> Array:
    """Select the first `count` distinct entries of each row of `values`, which has that many."""
    xp, width = backend.xp, values.shape[1]
    keys = xp.sort(values * width + backend.arange(width), axis=1, stable=False)
    sorted_values, columns = keys // width, keys % width
    is_duplicate = sorted_values[:, 1:] == sorted_values[:, :-1]
    columns = xp.concat([columns[:, :1], xp.where(is_duplicate, width, columns[:, 1:])], axis=1)
    return xp.take_along_axis(values, xp.sort(columns, axis=1, stable=False)[:, :count], axis=1)


def sort_into_groups(backend: Backend, groups: Array, k: int) -> tuple[Array, Array]:
    """Return the stable order (m,) of `groups`, and the bounds (k + 1,) of each group in it."""
    xp = backend.xp
    dtype = xp.int16 if k < 2**15 else xp.int32  # short keys allow a fast radix sort
    keys = backend.cast(groups, dtype)
    order = xp.argsort(keys)
    bounds = xp.searchsorted(backend.take(keys, order), backend.cast(backend.arange(k + 1), dtype))
    return order, backend.cast(bounds, backend.index_dtype)
