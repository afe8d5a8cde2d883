"""Propose splits of every component on its own rows, all in one batch.

Each component's rows are whitened by its covariance. Two children then differ in their mean along
one axis, in their variance along it, and in their scale across it. That model costs O(d) per row
and needs no factorization, whatever the covariance family.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, DType, NumPyArray
from .._dataset.blocks import Block, Call
from .._dataset.rows import ArrayRows
from .._dataset.sampling import MIN_SAMPLE_ROWS
from .._em.m_step import MaximumLikelihoodMStep
from .._em.plan import FitPlan
from .._em.safeguards import select_kernel
from .._em.state import EMResult, EMState
from .._kernels.e_step import PosteriorPartition, build_posterior
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters
from .._model.pytree import broadcast_to_models, gather_entries
from .._regularization.terms import VarianceFloor

_EM_STEPS = 4
"""Of the two children of each proposal."""

_POWER_ITERATIONS = 8
"""They find the principal axis, even if its variance is only 1.5 times that of the others."""


_MAX_SEEDS = 512
"""The maximum number of candidate centers of a dense group: 1/4 the most distant rows, the rest
random."""

_NEIGHBOR_GROUPS, _NEIGHBOR_RANK = 8, 3
"""A seed's radius is the order statistic of this rank among its distances to the nearest row of
each of this many groups."""

_DENSE_VOLUME_RATIO = 4
"""The dense group starts in this many times the volume of that radius."""

_SCALE_PRIOR_STRENGTH = 2
"""A child's variance is shrunk toward its parent's, on the log scale, by this many values."""


class Tiles(NamedTuple):
    """Up to m rows of each of the g·k components, as offsets from their weighted mean."""

    offsets: Array
    """(g·k, m, d), with zeros in the padding."""
    weights: Array
    """(g·k, 1, m)."""


class _TileInputs(NamedTuple):
    rows: Array
    """(g, n, d)."""
    indices: Array
    """(g·k, m), into the flattened rows."""
    weights: Array
    """(g·k, m)."""
    mask: Array
    """(g·k, m): 0 in the padding, else 1."""
    jitter: Array | None
    """(m, d), standard normal."""


class Splits(NamedTuple):
    """q splits of each component."""

    gains: Array
    """(g, k, q): the estimated gain in the total log-likelihood of new rows."""
    counts: Array
    """(g, k·q·2): of the children."""
    means: Array
    covariances: Array
    """Those of the parents if the structure is tied."""


def _draw_labels(backend: Backend, block: Block, posterior: PosteriorPartition) -> Array:
    cumulative = backend.xp.cumulative_sum(
        posterior.compute_responsibilities(backend, block), axis=1
    )[:, :-1, :]
    return backend.xp.count_nonzero(cumulative < block.extras["uniform"][:, None, :], axis=1)


def _sort_by_label(
    backend: Backend, blocks: list[Array], weights: Array | None, priorities: Array, k: int
) -> tuple[Array, Array]:
    """Sort the flat row indices by data set, label and priority. Also return each group's end."""
    xp, labels = backend.xp, backend.xp.concat(blocks, axis=1)
    if weights is not None:
        labels = xp.where(weights > 0, labels, k)
    # The label k collects rows that have no weight or belong to a background component.
    set_count, dtype = labels.shape[0], priorities.dtype
    groups = backend.cast(labels, dtype) + backend.cast(
        (k + 1) * backend.arange(set_count)[:, None], dtype
    )
    order = xp.argsort(xp.reshape(groups + priorities / 2, (-1,)), stable=False)
    group_ids = backend.cast(backend.arange(set_count * (k + 1)), dtype)
    sorted_groups = backend.take(xp.reshape(groups, (-1,)), order)
    return order, xp.searchsorted(sorted_groups, group_ids, side="right")


def _index_tiles(
    plan: FitPlan, run: EMResult, tile_rows: int, seed: tuple[int, int]
) -> tuple[Array, NumPyArray]:
    """Assign each row to a component at random, by its responsibilities.

    Return the flat row indices (g·k, m) of each component's tile, and a mask without the padding.
    """
    backend, data, k, parameters = plan.backend, plan.data, plan.k, run.state.parameters
    set_count, n, _ = data.arrays.x.shape
    uniform, priorities = np.random.default_rng(seed).random((n, 2)).T
    kernel_config = select_kernel(plan, parameters, run.cancellation)
    posterior, task = build_posterior(data, parameters, kernel_config, plan.row_terms)
    rows = ArrayRows(
        data.rows.thread_pool, data.arrays.add_extras(uniform=backend.from_host(uniform[None]))
    )
    blocks = rows.collect(task._replace(run=Call(_draw_labels, (posterior,))))
    order, ends = backend.jit_compile(_sort_by_label)(
        backend, blocks, data.arrays.weights, backend.from_host(priorities), k
    )
    sizes = np.diff(backend.to_host(ends), prepend=0)
    start_offsets, sizes = (
        a.reshape(set_count, k + 1)[:, :k].reshape(-1, 1) for a in (sizes.cumsum() - sizes, sizes)
    )
    if not backend.is_jit_compiled:  # a label-dependent length would force recompilation
        tile_rows = min(tile_rows, _NEIGHBOR_GROUPS * (int(sizes.max()) // _NEIGHBOR_GROUPS + 1))
    indices = backend.jit_compile(_take_ranges)(
        backend, order, backend.from_host(start_offsets), tile_rows
    )
    return indices, np.arange(tile_rows) < sizes


def _take_ranges(backend: Backend, values: Array, starts: Array, length: int) -> Array:
    """Take `length` consecutive `values` from each of `starts` (t, 1), padded with the last."""
    indices, size = starts + backend.arange(length), values.shape[0]
    return gather_entries(backend, values, backend.xp.where(indices < size, indices, size - 1))


def gather_rows(backend: Backend, array: Array, indices: Array) -> Array:
    """Gather the rows of `array` (g, n, ...) at the flat `indices` (g·k, m)."""
    return gather_entries(backend, backend.xp.reshape(array, (-1, *array.shape[2:])), indices)


def _build_tiles(
    backend: Backend,
    inputs: _TileInputs,
    floor: VarianceFloor | None,
    parameters: MixtureParameters,
    dtype: DType,
) -> Tiles:
    """Gather the tiles. Tied values are dequantized."""
    xp, (rows, indices, row_weights, mask, jitter) = backend.xp, inputs
    set_count, k, d = parameters.means.shape
    variances = xp.broadcast_to(parameters.compute_variances(backend), (set_count, k, d))
    offsets = gather_rows(backend, rows, indices)
    offsets -= xp.reshape(parameters.means, (-1, 1, d))
    if floor is not None:
        floors = floor.compute_floors(backend, parameters.means, variances)
        offsets += xp.reshape(xp.sqrt(floors), (-1, 1, d)) * jitter
    offsets *= mask[..., None]
    weights = row_weights[:, None, :]
    offsets -= weights @ offsets / (xp.sum(weights, axis=2, keepdims=True) + 1e-30)
    offsets *= mask[..., None]
    return Tiles(offsets, backend.cast(weights, dtype))


def _split_by_density(
    backend: Backend, z: Array, norms: Array, mask: Array, seed_count: int
) -> Array:
    """Select the rows (g·k, 1, m) around the seed whose neighbors are nearest for its density."""
    xp, (tile_count, m, d) = backend.xp, z.shape
    count = min(seed_count, m)
    distant_indices = xp.argsort(-backend.cast(norms[:, 0, :], xp.float32), axis=1, stable=True)[
        :, : count // 4
    ]
    indices = xp.concat(
        [
            distant_indices,
            xp.broadcast_to(backend.arange(count - count // 4), (tile_count, count - count // 4)),
        ],
        axis=1,
    )
    indices = xp.reshape(indices + m * backend.arange(tile_count)[:, None], (-1,))
    seeds = xp.reshape(backend.take(xp.reshape(z, (-1, d)), indices), (tile_count, -1, d))
    padded_norms = xp.where(mask, norms, xp.inf)
    seed_norms = xp.reshape(
        backend.take(xp.reshape(padded_norms, (-1,)), indices), (tile_count, -1)
    )
    distances = z @ (-2 * seeds.mT)
    distances += padded_norms.mT
    min_distances = xp.min(xp.reshape(distances, (tile_count, -1, _NEIGHBOR_GROUPS, count)), axis=1)
    radii = (
        xp.abs(xp.sort(min_distances, axis=1, stable=False)[:, _NEIGHBOR_RANK, :] + seed_norms)
        + 1e-9
    )
    # Chernoff's bound on −2 log P(a standard normal row lies within the radius of the seed).
    tilt = (d + xp.sqrt(d * d + 4 * radii * seed_norms)) / (2 * radii)
    surprisal = xp.where(
        tilt > 1, d * xp.log(tilt) + (tilt - 1) * (seed_norms / tilt - radii), -xp.inf
    )
    best = xp.argmax(backend.cast(surprisal, xp.float32), axis=1)
    is_best = best[:, None] == backend.arange(count)
    seed = backend.cast(is_best, z.dtype)[:, None, :] @ seeds
    radius = xp.sum(xp.where(is_best, radii, 0.0), axis=1)[:, None, None]
    return (
        norms - 2 * (seed @ z.mT) + backend.dot_rows(seed, seed)[..., None]
        <= _DENSE_VOLUME_RATIO ** (2 / d) * radius
    )


def _propose_memberships(
    backend: Backend, tiles: Tiles, z: Array, norms: Array, direction: Array, seed_count: int
) -> Array:
    """Propose five subsets (g·k, 5, m) of each tile as the first child.

    They lie on one side of the principal axis or of a random axis; far from the mean or near it;
    or around the densest row. `direction` (d,) is standard normal.
    """
    xp, (offsets, weights), d = backend.xp, tiles, z.shape[2]
    projections = (offsets @ direction)[:, None, :]
    for _ in range(_POWER_ITERATIONS):
        projections = ((projections * weights) @ offsets) @ offsets.mT
        projections = projections / (xp.max(xp.abs(projections), axis=2, keepdims=True) + 1e-30)
    mean_norms = backend.dot_rows(norms, weights) / xp.sum(weights, axis=2)
    memberships = [
        projections > 0,
        (z @ direction)[:, None, :] > 0,
        norms > (mean_norms * (1 + 2 * math.sqrt(2 / d)))[..., None],
        norms < mean_norms[..., None],
        _split_by_density(backend, z, norms, weights > 0, seed_count),
    ]
    return backend.cast(xp.concat(memberships, axis=1), z.dtype)


def _shrink_variance(backend: Backend, squares: Array, dof: Array, target: Array | float) -> Array:
    ratio = (backend.xp.abs(squares) + 1e-9) / ((dof + 1e-9) * target)
    return target * ratio ** (dof / (dof + _SCALE_PRIOR_STRENGTH))


def _estimate_variances(
    backend: Backend,
    family: CovarianceFamily,
    d: int,
    squares: tuple[Array, Array],
    dof: Array,
    target: Array | float,
) -> tuple[Array, Array]:
    """Estimate variances along and across the axis, from the sums of `squares` in both."""
    (axial, radial), correlated = squares, family.structure.has_correlations
    if family.code[0] == "E":
        scale = backend.xp.ones_like(dof)
    elif correlated and d > 1:
        scale = _shrink_variance(backend, radial, (d - 1) * dof, target)
    else:
        scale = _shrink_variance(backend, axial + radial, d * dof, target)
        return scale, scale
    if not family.has_variable_covariance:  # both children get the variance within them
        axial, dof = (backend.xp.sum(a, axis=0, keepdims=True) + 0 * a for a in (axial, dof))
    return _shrink_variance(backend, axial, dof, scale) if correlated else scale, scale


class _Children(NamedTuple):
    """The two children of each proposal, in whitened units. Fields are (2, g·k, 5) by default."""

    gains: Array
    """(g·k, 5)."""
    axes: Array
    """(g·k, 5, d)."""
    weight_fractions: Array
    shifts: Array
    axial: Array
    radial: Array


def _run_local_em(
    backend: Backend,
    family: CovarianceFamily,
    z: Array,
    norms: Array,
    weights: Array,
    memberships: Array,
) -> _Children:
    xp, d = backend.xp, z.shape[2]
    total, total_norm = xp.sum(weights, axis=2) + 1e-6, backend.dot_rows(weights, norms)
    parent_scale = 1.0 if family.code[0] == "E" else (total_norm + d) / (d * total + d)
    features = xp.concat([xp.ones_like(norms).mT, norms.mT, z], axis=2)
    signs = backend.cast(backend.get_constant(np.array, (1.0, -1.0)), z.dtype)[:, None, None]
    responsibilities = memberships * weights
    for _ in range(_EM_STEPS):
        sums = responsibilities @ features
        sum_norms = xp.sqrt(backend.dot_rows(sums[..., 2:], sums[..., 2:])) + 1e-30
        axes = sums[..., 2:] / sum_norms[..., None]
        projections = axes @ z.mT
        squared_projections = projections * projections
        total_axial, first_axial = (
            (squared_projections @ weights.mT)[..., 0],
            backend.dot_rows(squared_projections, responsibilities),
        )
        counts = xp.abs(xp.stack([sums[..., 0], total - sums[..., 0]])) + 1e-6
        axial = xp.stack([first_axial, total_axial - first_axial])
        radial = xp.stack([sums[..., 1], total_norm - sums[..., 1]]) - axial
        shifts = signs * sum_norms / counts
        squares, dof = (
            (axial - counts * shifts * shifts, radial),
            xp.where(counts > 1, counts - 1, 0.0),
        )
        axial, radial = _estimate_variances(backend, family, d, squares, dof, parent_scale)
        # Twice each child's log joint density, as coefficients of (1, t, t², |z|²).
        linear = shifts / axial
        constant = xp.log(counts * counts / axial) - (d - 1) * xp.log(radial) - shifts * linear
        theta = xp.stack([constant, 2 * linear, 1 / radial - 1 / axial, -1 / radial])
        odds_coefficients = 0.5 * (theta[:, 1, ..., None] - theta[:, 0, ..., None])
        log_odds = (
            odds_coefficients[0, ...]
            + odds_coefficients[1, ...] * projections
            + odds_coefficients[2, ...] * squared_projections
            + odds_coefficients[3, ...] * norms
        )
        responsibilities = weights / (1 + xp.exp(log_odds))
    # log p = log p₁ + softplus(log_odds), where the first term is linear in the tile's totals.
    softplus = xp.where(log_odds > 30, log_odds, xp.log(1 + xp.exp(log_odds)))
    first_child_term = (
        theta[0, 0, ...] * total + theta[2, 0, ...] * total_axial + theta[3, 0, ...] * total_norm
    )
    log_likelihood = first_child_term / 2 + (softplus @ weights.mT)[..., 0] - total * xp.log(total)
    squares = total_axial[None, ...], (total_norm - total_axial)[None, ...]
    parent = _estimate_variances(backend, family, d, squares, total + 0 * squares[0], parent_scale)
    parent_axial, parent_radial = (
        a[0, ...] if family.has_variable_covariance else xp.ones_like(total) for a in parent
    )
    baseline = total * (xp.log(parent_axial) + (d - 1) * xp.log(parent_radial))
    baseline = baseline + total_axial / parent_axial + (total_norm - total_axial) / parent_radial
    gains = xp.where(total > 2.5, (log_likelihood + baseline / 2 - (d + 3)) / total, -xp.inf)
    gains = xp.where(xp.isnan(gains), -xp.inf, gains)
    return _Children(gains, axes, counts / total, shifts, axial, radial)


def _compute_splits(
    backend: Backend,
    m_step: MaximumLikelihoodMStep,
    state: EMState,
    inputs: _TileInputs,
    direction: Array,
    seed_count: int,
    split_count: int,
    gain_offset: float,
    dtype: DType,
) -> Splits:
    xp, parameters, counts = backend.xp, state.parameters, state.statistics.counts
    structure, (set_count, k, d) = parameters.structure, parameters.means.shape
    offsets, weights = _build_tiles(backend, inputs, m_step.floor, parameters, dtype)
    matrices, variances = (
        (parameters.covariances, parameters.precisions_cholesky),
        parameters.compute_variances(backend),
    )
    z = structure.whiten_rows(backend, *matrices, xp.reshape(offsets, (set_count, k, -1, d)))
    z = backend.cast(xp.reshape(z, offsets.shape), dtype)
    norms = backend.dot_rows(z, z)[:, None, :]
    median_variances = xp.sort(variances, axis=1)[:, variances.shape[1] // 2, None, :]
    offsets *= broadcast_to_models(backend, median_variances**-0.5, set_count * k)
    tiles = Tiles(backend.cast(offsets, dtype), weights)
    memberships = _propose_memberships(
        backend, tiles, z, norms, backend.cast(direction, dtype), seed_count
    )
    children = _run_local_em(backend, m_step.family, z, norms, weights, memberships)
    gains, axes, *per_child = (
        backend.cast(array, backend.accumulation_dtype) for array in children
    )

    best = xp.argsort(-backend.cast(gains, xp.float32), axis=1, stable=True)[:, :split_count]
    best = xp.reshape(best + gains.shape[1] * backend.arange(set_count * k)[:, None], (-1,))
    gains = xp.reshape(backend.take(xp.reshape(gains, (-1,)), best), (set_count, k, -1))
    axes = xp.reshape(backend.take(xp.reshape(axes, (-1, d)), best), (set_count, k, -1, d))
    axes = structure.unwhiten_rows(backend, *matrices, axes)[..., None, :]
    stacked = backend.take(xp.reshape(xp.stack(per_child), (4, 2, -1)), best, axis=2).mT
    weight_fractions, shifts, axial, radial = (
        xp.reshape(stacked[i, ...], (set_count, k, -1, 2)) for i in range(4)
    )
    means = parameters.means[:, :, None, None, :] + shifts[..., None] * axes
    covariances = parameters.covariances
    if not structure.is_tied:
        covariances = covariances[:, :, None, None, ...]
        covariances = structure.rescale_covariances(backend, covariances, axes, axial, radial)
        covariances = xp.reshape(covariances, (set_count, -1, *covariances.shape[4:]))
    return Splits(
        (gains + gain_offset) * counts[..., None],
        xp.reshape(weight_fractions * counts[..., None, None], (set_count, -1)),
        xp.reshape(means, (set_count, -1, d)),
        covariances,
    )


def propose_splits(
    plan: FitPlan, run: EMResult, tile_rows: int, split_count: int, seed: tuple[int, int]
) -> Splits:
    """Find the `split_count` best splits of each component of one fit per data set."""
    backend, d, m_step = plan.backend, plan.data.n_features, plan.m_step
    assert isinstance(m_step, MaximumLikelihoodMStep)
    indices, mask = _index_tiles(plan, run, tile_rows, seed)
    rng = np.random.default_rng((*seed, 1))
    direction, jitter = backend.from_host(rng.standard_normal(d)), None
    if m_step.floor is not None:
        jitter = backend.from_host(rng.standard_normal((mask.shape[1], d)))
    rows, row_weights, _ = plan.initializer.complete_rows(plan.data).arrays
    weights = device_mask = backend.from_host(1.0 * mask)
    if row_weights is not None:
        weights = device_mask * backend.jit_compile(gather_rows)(backend, row_weights, indices)
    weights = plan.initializer.adjust_split_weights(
        plan.data, run.state.parameters, indices, weights
    )
    inputs = _TileInputs(rows, indices, weights, device_mask, jitter)
    seed_count = min(_MAX_SEEDS, max(8, tile_rows // 8))
    # Proposals need few digits, but on few rows float32 would save no time.
    dtype = (
        backend.xp.float32 if plan.data.max_n_rows > MIN_SAMPLE_ROWS else backend.accumulation_dtype
    )
    args = inputs, direction, seed_count, split_count, plan.initializer.split_gain_offset, dtype
    return backend.jit_compile(_compute_splits)(backend, m_step, run.state, *args)
