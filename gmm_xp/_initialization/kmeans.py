"""k-means++ and Lloyd's algorithm for many starts at once, each in its own metric.

Internally, centers (B, k, d) are offsets from the data's center.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.blocks import Block, Call, Task, build_design_matrix
from .._dataset.dataset import Dataset
from .._kernels.base import PreparedBlock, compute_weighted_sums, multiply_by_features
from .._kernels.expanded import TiedKernel
from .._model.pytree import broadcast_to_models, gather_entries
from .._model.structure import CovarianceStructure

MAX_LLOYD_STEPS = 30
"""Well-separated clusters converge in a few steps. Others are refined by EM afterward."""
_LLOYD_TOLERANCE = 5e-4
"""Lloyd's algorithm stops when the centers' squared shift is below this fraction of the
variance."""
_SEEDING_BATCH_DIVISOR = 8
"""Each k-means++ step adds up to min(selected centers, remaining centers) / this, and at least
1."""
_MAX_DISTANCES = 2**22
"""The maximum number of distances between the rows and one step's candidate centers: 32 MB."""
_TIE_BREAKER = 1e-9
"""Rounded data has exact ties. An index-dependent offset breaks them equally on every backend."""


class Metric(NamedTuple):
    """Distance as (x − c)ᵀ P (x − c), for each of B starts."""

    structure: CovarianceStructure
    """Tied or diagonal."""
    precisions_cholesky: Array
    precisions: Array

    @classmethod
    def from_covariances(
        cls, backend: Backend, structure: CovarianceStructure, covariances: Array
    ) -> "Metric":
        factors = structure.compute_precision_cholesky(backend, covariances)
        return cls(structure, factors, structure.compute_precisions(factors))

    def apply_precisions(self, vectors: Array) -> Array:
        return self.structure.matvec(self.precisions, vectors)

    def compute_coefficients(self, backend: Backend, centers: Array) -> Array:
        """Compute θ such that θ·(1, x) is the distance to each center, up to a term in x alone."""
        linear = self.apply_precisions(centers)
        constant = backend.dot_rows(linear, centers)[..., None]
        return backend.xp.concat([constant, -2 * linear], axis=-1)


def _assign_clusters(backend: Backend, theta: Array, z: Array) -> Array:
    """Compute a mask (B, k, m) that is 1 for each row's components of highest θ·z."""
    scores = multiply_by_features(backend, theta, z)
    return backend.mask_equal_(scores, backend.xp.max(scores, axis=1, keepdims=True))


class NearestCenterPartition(NamedTuple):
    """The partition that assigns each row to the component of highest θ·(1, x − center)."""

    theta: Array
    center: Array
    has_missing: bool

    def compute_responsibilities(self, backend: Backend, block: Block) -> Array:
        z = build_design_matrix(backend, block.x, self.center, backend.accumulation_dtype)
        memberships = _assign_clusters(
            backend,
            self.theta,
            backend.xp.where(backend.xp.isnan(z), 0.0, z) if self.has_missing else z,
        )
        memberships /= backend.xp.sum(memberships, axis=1, keepdims=True)
        return memberships


def _compute_score_coefficients(backend: Backend, metric: Metric, centers: Array) -> Array:
    _, k, d = centers.shape
    return backend.get_constant(
        _build_tie_offsets, k, d, backend.get_epsilon(backend.accumulation_dtype)
    ) - metric.compute_coefficients(backend, centers)


def build_nearest_partition(data: Dataset, metric: Metric, means: Array) -> NearestCenterPartition:
    """Build the partition by the nearest of `means`, which are absolute, not offsets."""
    backend = data.backend
    centers = means - broadcast_to_models(backend, data.center, means.shape[0])[:, None, :]
    return NearestCenterPartition(
        backend.jit_compile(_compute_score_coefficients)(backend, metric, centers),
        data.center,
        data.has_missing,
    )


def _build_tie_offsets(k: int, d: int, eps: float) -> NumPyArray:
    return -2e3 * eps * np.arange(k)[:, None] * (np.arange(1 + d) == 0)


def _build_tie_factors(count: int) -> NumPyArray:
    return 1 + _TIE_BREAKER * np.arange(count)


def _compute_flat_offsets(model_count: int, group_count: int, size: int) -> NumPyArray:
    """Compute each model's offset into a flat array of `group_count` groups of `size` entries."""
    return size * (np.arange(model_count) * group_count // model_count)


class _SeedingData(NamedTuple):
    """The rows from which centers are drawn."""

    rows: Array
    """(g·m, d)."""
    z: Array
    """(g, 1 + d, m)."""
    weights: Array
    """(B, 1, m), as is `squared_norms`."""
    squared_norms: Array
    """Reduced by their rounding error, so that even an extreme row has distance 0 from itself."""
    zeros: Array


def _prepare_seeding(backend: Backend, block: Block, center: Array, metric: Metric) -> _SeedingData:
    xp, z = backend.xp, build_design_matrix(backend, block.x, center, backend.accumulation_dtype)
    weights = backend.full(block.x.shape[:2], 1.0) if block.weights is None else block.weights
    set_count, size, m = z.shape
    model_count = metric.precisions_cholesky.shape[0]
    factors = xp.reshape(
        metric.precisions_cholesky, (set_count, -1, *metric.precisions_cholesky.shape[2:])
    )
    squared_norms = metric.structure.compute_squared_mahalanobis(
        backend, factors, z[:, None, 1:, :]
    )
    squared_norms = xp.reshape(squared_norms, (model_count, 1, m))
    weights = broadcast_to_models(backend, weights[:, None, :], model_count)
    if weights.shape[0] < model_count:
        weights = xp.broadcast_to(weights, squared_norms.shape)
    rows = xp.reshape(z[:, 1:, :].mT, (-1, size - 1))
    return _SeedingData(
        rows,
        z,
        weights,
        (1 - 64 * backend.get_epsilon(backend.accumulation_dtype)) * squared_norms,
        backend.full((1, 1, m), 0.0),
    )


def _add_centers(
    backend: Backend,
    seeding_data: _SeedingData,
    metric: Metric,
    min_distances: Array | None,
    draws: Array,
    count: int,
    uniform: bool,
) -> tuple[Array, Array]:
    """Draw candidate rows by `min_distances` (B, 1, m), and keep the `count` that lower it most.

    Return their indices (B, count), and each row's new distance to its nearest center.
    """
    xp = backend.xp
    set_count, _, m = seeding_data.z.shape
    model_count, n_trials = draws.shape
    probabilities = seeding_data.weights
    if min_distances is not None:  # an existing center is drawn only if all rows are centers
        sampling_weights = xp.ones_like(min_distances) if uniform else min_distances
        probabilities = probabilities * xp.where(min_distances > 0, sampling_weights, 1e-30)
    cumulative = xp.cumulative_sum(probabilities[:, 0, :], axis=1)
    indices = indices_in_set = backend.searchsorted_rows(
        cumulative[:, :-1], draws * cumulative[:, -1:]
    )
    if set_count > 1:
        indices = (
            indices
            + backend.get_constant(_compute_flat_offsets, model_count, set_count, m)[:, None]
        )
    candidates = backend.take(seeding_data.rows, xp.reshape(indices, (-1,)))
    distances = multiply_by_features(
        backend,
        metric.compute_coefficients(backend, xp.reshape(candidates, (model_count, n_trials, -1))),
        seeding_data.z,
    )
    distances += seeding_data.squared_norms
    distances = backend.apply_binary_op_(distances, ..., "maximum", distances, seeding_data.zeros)
    if min_distances is not None:
        distances = backend.apply_binary_op_(distances, ..., "minimum", distances, min_distances)
    if n_trials == 1:
        return indices, distances
    inertias = (distances @ seeding_data.weights.mT)[..., 0] * backend.get_constant(
        _build_tie_factors, n_trials
    )
    if min_distances is None or count == 1:
        best = xp.argmin(inertias, axis=1)[:, None]
    else:
        # A candidate is redundant if a better candidate would become its nearest center.
        indices_in_set = backend.cast(indices_in_set, backend.index_dtype)[:, None, :]
        candidate_distances = xp.take_along_axis(
            distances, xp.broadcast_to(indices_in_set, (*inertias.shape, n_trials)), axis=2
        )
        is_nearer = candidate_distances < xp.take_along_axis(min_distances, indices_in_set, axis=2)
        is_redundant = xp.any(is_nearer & (inertias[..., None] < inertias[:, None, :]), axis=1)
        best = xp.argsort(
            xp.where(is_redundant, inertias + xp.max(inertias, axis=1, keepdims=True), inertias)
        )[:, :count]
    best = xp.reshape(
        best
        + backend.get_constant(_compute_flat_offsets, model_count, model_count, n_trials)[:, None],
        (-1,),
    )
    indices = xp.reshape(backend.take(xp.reshape(indices, (-1,)), best), (model_count, count))
    distances = xp.reshape(
        backend.take(xp.reshape(distances, (-1, m)), best), (model_count, count, m)
    )
    return indices, distances if count == 1 else xp.min(distances, axis=1, keepdims=True)


def _count_centers_per_step(k: int, max_count: int) -> list[int]:
    """With many centers, a few new ones seldom compete for the same rows, so they share a step."""
    counts: list[int] = []
    while (total := sum(counts)) < k:
        count = max(1, min(min(total, k - total) // _SEEDING_BATCH_DIVISOR, max_count))
        counts.append(2 ** (count.bit_length() - 1))  # a power of 2 limits recompilation
    return counts


def _split_draws(draws: Array, counts: list[int], n_trials: int) -> list[Array]:
    """Slice the `draws` of each step. The first center needs only one."""
    ends = (n_trials * np.cumsum(counts)).tolist()
    return [draws[:, :1], *(draws[:, start:end] for start, end in pairwise(ends))]


def _gather_centers(backend: Backend, x: Array, step_indices: list[Array]) -> Array:
    xp, indices = backend.xp, backend.xp.concat(step_indices, axis=1)
    return gather_entries(backend, xp.reshape(x, (-1, x.shape[2])), indices)


def seed_centers(sample: Dataset, metric: Metric, draws: NumPyArray, uniform: bool) -> Array:
    """Select rows (B, k, d) by k-means++ or `uniform` sampling. `draws` is (starts, k, trials)."""
    backend, block, (n_starts, k, n_trials) = sample.backend, sample.arrays, draws.shape
    seeding_data = backend.jit_compile(_prepare_seeding)(backend, block, sample.center, metric)
    max_count = 1 if uniform else _MAX_DISTANCES // (n_starts * n_trials * block.x.shape[1])
    counts = _count_centers_per_step(k, max_count)
    device_draws = backend.from_host(np.tile(draws.reshape(n_starts, -1), (sample.n_datasets, 1)))
    draws_by_step = backend.jit_compile(_split_draws)(device_draws, counts, n_trials)
    step_indices, min_distances = [], None
    for count, step_draws in zip(counts, draws_by_step, strict=True):
        indices, min_distances = backend.jit_compile(_add_centers)(
            backend, seeding_data, metric, min_distances, step_draws, count, uniform
        )
        step_indices.append(indices)
    return backend.jit_compile(_gather_centers)(backend, block.x, step_indices)


def _compute_cluster_sums(
    backend: Backend, prepared_block: PreparedBlock, theta: Array
) -> tuple[Array]:
    memberships = _assign_clusters(backend, theta, prepared_block.features)
    weights = prepared_block.per_row.weights
    if weights is not None:
        weights = broadcast_to_models(backend, weights, memberships.shape[0])
    return (compute_weighted_sums(backend, prepared_block.features, memberships, weights),)


def _update_centers(
    backend: Backend, metric: Metric, centers: Array, sums: Array
) -> tuple[Array, Array]:
    """Compute the new centers, and their squared shifts summed over the rows."""
    counts = sums[..., :1]
    new_centers = backend.xp.where(counts > 0, sums[..., 1:] / counts, centers)
    return new_centers, _sum_squared_lengths(backend, metric, new_centers - centers, counts)


def _sum_squared_lengths(backend: Backend, metric: Metric, vectors: Array, counts: Array) -> Array:
    return backend.xp.sum(counts * vectors * metric.apply_precisions(vectors), axis=(1, 2))


def _translate_centers(backend: Backend, centers: Array, origin: Array, sign: int) -> Array:
    return centers + sign * broadcast_to_models(backend, origin, centers.shape[0])[:, None, :]


def _finish_lloyd(
    backend: Backend, metric: Metric, centers: Array, sums: Array, origin: Array
) -> tuple[Array, Array]:
    explained_scatter = _sum_squared_lengths(backend, metric, centers, sums[..., :1])
    return _translate_centers(backend, centers, origin, 1), explained_scatter


def run_lloyd(
    sample: Dataset, metric: Metric, centers: Array, max_steps: int
) -> tuple[Array, Array]:
    """Run up to `max_steps` steps. Return the centers, and the scatter (B,) that they explain."""
    backend = sample.backend
    centers = backend.jit_compile(_translate_centers)(backend, centers, sample.center, -1)
    model_count, k, d = centers.shape
    models_per_set = model_count // sample.n_datasets
    prepare = Call(TiedKernel.prepare_blocks, (sample.center, backend.accumulation_dtype))
    row_bytes = 8 * (1 + d + 2 * k * models_per_set)
    tolerance = _LLOYD_TOLERANCE * d * sample.n_rows.repeat(models_per_set)
    is_running = np.ones(model_count, bool)
    for remaining_steps in reversed(range(max_steps)):
        accumulate = Call(
            _compute_cluster_sums,
            (backend.jit_compile(_compute_score_coefficients)(backend, metric, centers),),
        )
        sums = sample.rows.reduce(Task(accumulate, row_bytes, prepare, 8 * (1 + d), "lloyd"))[0]
        new_centers, shift = backend.jit_compile(_update_centers)(backend, metric, centers, sums)
        if not is_running.all():
            new_centers = backend.xp.where(
                backend.from_host(is_running[:, None, None]), new_centers, centers
            )
        centers = new_centers
        if remaining_steps:
            is_running &= backend.to_host(shift) > tolerance
            if not is_running.any():
                break
    return backend.jit_compile(_finish_lloyd)(backend, metric, centers, sums, sample.center)
