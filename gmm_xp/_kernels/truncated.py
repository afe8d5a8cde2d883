"""An E-step that evaluates each row only under the components in its group's candidate set.

It is the E-step of truncated variational EM (Lücke 2019), so its log-likelihood is a lower bound. A
kernel treats each tile of rows as a data set with a small mixture of its own. If the data's center
is too distant for the dtype, each tile is centered on the mean of its group's component.
"""

from typing import NamedTuple

from .._backend import Array, Backend, DType
from .._dataset.blocks import Block, Call, Task
from .._dataset.dataset import Dataset
from .._model.parameters import MixtureParameters
from .._model.pytree import gather_entries
from .base import Kernel
from .candidate_sets import (
    INITIAL_N_CANDIDATES,
    CandidateSets,
    create_candidate_sets,
    update_candidate_sets,
)
from .e_step import EStepResult, compute_softmax_terms, finalize_e_step, get_min_exponent
from .selection import KernelConfig
from .tiling import Stack, StackLimits, split_into_stacks

_TARGET_BLOCK_ROWS = 2**16
"""Long blocks have large groups, which make the matrix products efficient."""
_INDEX_BYTES = 48
"""Working memory per row for sorting a block."""
_DENSITY_BATCH_SIZE = 2**20
"""The number of densities per batch, when the components are evaluated at each other's means."""
_TIE_RATIO = 0.999
"""Components within this factor of a row's maximum are tied. The first of them in the candidate set
is the row's best component, so that rounding error does not break the tie."""


def initialize_candidate_sets(
    data: Dataset, model: MixtureParameters, config: KernelConfig
) -> CandidateSets:
    """Group the rows by a dense pass, and start from the densest components at each mean."""
    backend, k = data.backend, model.means.shape[1]
    kernel = config.build_kernel(backend, model, data.center, config.get_origins(model))
    args = kernel, data.center, config.dtype
    task = config.build_task(backend, model, data.center, Call(_find_best_components, args))
    best_components = data.rows.collect(task._replace(prepare=None))
    batch_size = max(1, _DENSITY_BATCH_SIZE // k)
    nearest_components = [
        backend.jit_compile(_find_nearest_components)(
            backend, model.means[:, start : min(k, start + batch_size), :], *args
        )
        for start in range(0, k, batch_size)
    ]
    return create_candidate_sets(
        backend,
        backend.xp.concat(nearest_components),
        backend.xp.concat(best_components),
        backend.jit_compile(_estimate_tile_cancellation)(backend, model, 0.0),
    )


def _compute_dense_log_joint(
    backend: Backend, x: Array, kernel: Kernel, center: Array, dtype: DType
) -> Array:
    features = kernel.compute_features(backend, x, center, dtype)
    return kernel.compute_log_joint(backend, features)[0][0, ...]


def _find_best_components(
    backend: Backend, block: Block, kernel: Kernel, center: Array, dtype: DType
) -> Array:
    log_joint = _compute_dense_log_joint(backend, block.x, kernel, center, dtype)
    best_components = backend.argmax_columns(log_joint, backend.xp.max(log_joint, axis=0))
    # A column with NaN has no maximum, and may get the index k.
    return backend.cast(best_components % log_joint.shape[0], backend.xp.int32)


def _find_nearest_components(
    backend: Backend, points: Array, kernel: Kernel, center: Array, dtype: DType
) -> Array:
    log_joint = _compute_dense_log_joint(backend, points, kernel, center, dtype)
    ranking = backend.xp.argsort(backend.copy(-log_joint.mT), axis=1, stable=False)
    return backend.copy(ranking[:, :INITIAL_N_CANDIDATES])


def _estimate_tile_cancellation(
    backend: Backend, model: MixtureParameters, offset_terms: Array | float
) -> Array:
    """Compute `estimate_cancellation` (1,), given each component's Σ_j P_jj offset_j²."""
    variance_terms = backend.dot_rows(
        model.compute_precision_diagonals(backend), model.compute_variances(backend)
    )
    return backend.xp.max(variance_terms + offset_terms, axis=1)


class _TileCenters(NamedTuple):
    """Each field is (k, d)."""

    means: Array
    precision_diagonals: Array


class _PassInputs(NamedTuple):
    kernel: Kernel
    """With `tile_centers`, its components all have their mean at the origin."""
    dtype: DType
    candidates: Array
    center: Array
    tile_centers: _TileCenters | None


class _Totals(NamedTuple):
    """The sums over a block's rows. The per-tile terms of a stack have the same fields."""

    log_likelihood: Array
    sums: Array
    """(k, ...): the kernel's sums."""
    overlap: Array
    """(k, c): each candidate's total responsibility for the rows of a group."""
    offset_terms: Array
    """(k,): Σ_j P_jj offset_j² from the tiles' centers, weighted by the responsibilities."""
    best_components: Array
    """(m,)."""


def _evaluate_stack(backend: Backend, block: Block, stack: Stack, inputs: _PassInputs) -> _Totals:
    """Compute the terms of each tile, with the leading axes (t, c), (t,) or (t, length)."""
    xp, (kernel, dtype, all_candidates, centers, tile_centers) = backend.xp, inputs
    x, candidates = (
        gather_entries(backend, block.x[0, ...], stack.rows),
        gather_entries(backend, all_candidates, stack.groups),
    )
    weights = backend.cast(stack.is_valid, dtype)
    if block.weights is not None:
        weights = weights * backend.cast(
            gather_entries(backend, block.weights[0, :], stack.rows), dtype
        )
    kernel = kernel.select_candidates(backend, candidates)
    if tile_centers is not None:
        centers = backend.take(tile_centers.means, stack.groups)
        if x.dtype != centers.dtype:  # the features then subtract a center in `dtype`
            centers = backend.cast(backend.cast(centers, dtype), centers.dtype)
        offsets = gather_entries(backend, tile_centers.means, candidates) - centers[:, None, :]
        rounded_offsets = backend.cast(offsets, dtype)
        kernel = kernel.translate_means(backend, rounded_offsets)

    features = kernel.compute_features(backend, x, centers, dtype)
    log_joint, features = kernel.compute_log_joint(backend, features)
    joint, log_densities, normalizers = compute_softmax_terms(backend, log_joint)
    log_densities += xp.log2(normalizers)
    log_likelihood = backend.accumulate_row_sums(
        xp.reshape(log_densities[:, 0, :] * weights, (1, -1))
    )
    best_components = _select_first_candidates(backend, candidates, joint > _TIE_RATIO)
    scale = weights[:, None, :] / normalizers
    overlap = (joint @ scale.mT)[..., 0]
    (sums,) = kernel.accumulate_sums(backend, features, joint, scale)

    if tile_centers is None:
        offset_terms = xp.zeros_like(overlap)
    else:
        sums = kernel.translate_sums(backend, sums, -offsets)
        precisions = gather_entries(backend, tile_centers.precision_diagonals, candidates)
        offset_terms = overlap * backend.dot_rows(precisions * rounded_offsets, rounded_offsets)
    best_components = xp.where(stack.is_valid, best_components, 0)
    return _Totals(log_likelihood, sums, overlap, offset_terms, best_components)


def _select_first_candidates(backend: Backend, candidates: Array, mask: Array) -> Array:
    """Select each row's first candidate in `mask` (t, c, m). Unlike argmax, this is vectorized."""
    xp, last_slot = backend.xp, candidates.shape[1] - 1
    priorities = backend.cast(last_slot - backend.arange(last_slot + 1), xp.int8)[:, None]
    max_priorities = xp.max(backend.cast(mask, xp.int8) * priorities, axis=1)
    slots = last_slot - backend.cast(max_priorities, backend.index_dtype)
    return xp.take_along_axis(backend.cast(candidates, xp.int32), slots, axis=1)


def _add_stack(
    backend: Backend, totals: _Totals, terms: _Totals, stack: Stack, candidates: Array
) -> _Totals:
    """Add the `terms` of a stack to `totals`, which may be overwritten."""
    xp = backend.xp

    def add_terms(total: Array, indices: Array, values: Array) -> Array:
        values = xp.reshape(backend.cast(values, total.dtype), (-1, *total.shape[1:]))
        return backend.add_at_(total, xp.reshape(indices, (-1,)), values)

    components = backend.take(candidates, stack.groups)
    return _Totals(
        totals.log_likelihood + terms.log_likelihood,
        add_terms(totals.sums, components, terms.sums),
        add_terms(totals.overlap, stack.groups, terms.overlap),
        add_terms(totals.offset_terms, components, terms.offset_terms),
        add_terms(totals.best_components, stack.rows, terms.best_components),
    )


def _accumulate_block(
    backend: Backend, block: Block, inputs: _PassInputs, limits: StackLimits
) -> tuple[Array, Array, Array, Array, list[Array]]:
    """Return the block's `_Totals`. The last is in a list, so that adding blocks concatenates."""
    row_groups, (k, n_candidates) = block.extras["best_components"][0, :], inputs.candidates.shape
    totals = None
    for stack in split_into_stacks(backend, row_groups, (k, n_candidates), limits):
        terms = backend.jit_compile(_evaluate_stack)(backend, block, stack, inputs)
        if totals is None:
            shapes = (1,), (k, *terms.sums.shape[2:]), (k, n_candidates), (k,)
            totals = _Totals._make(
                [backend.full(shape, 0.0) for shape in shapes]
                + [backend.full(row_groups.shape, 0, backend.xp.int32)]
            )
        totals = backend.jit_compile(_add_stack)(backend, totals, terms, stack, inputs.candidates)
    assert totals is not None
    return *totals[:4], [totals.best_components]


def _build_task(
    data: Dataset, model: MixtureParameters, config: KernelConfig, inputs: _PassInputs
) -> Task:
    backend, d, n_candidates = data.backend, data.n_features, inputs.candidates.shape[1]
    feature_size, working_size, sum_size, min_stack_rows = inputs.kernel.get_truncated_sizes(
        model, n_candidates
    )
    stack_bytes = data.rows.block_bytes
    stack_size = stack_bytes // backend.get_itemsize(config.dtype)
    limits = StackLimits(
        max(min_stack_rows, stack_size // (d + feature_size + working_size)),
        max(1, stack_bytes // (16 * n_candidates * sum_size)),
    )
    task = config.build_task(backend, model, data.center, Call(_accumulate_block, (inputs, limits)))
    preprocessing = data.rows.preprocessing  # without preprocessing, a block is a view of the rows
    is_copied = (
        data.source.backend is not backend
        or preprocessing.fill_value is not None
        or data.origin is not None
    )
    # Longer blocks exceed a CPU's cache, which is faster only for a kernel that requests them.
    counts_row_bytes = is_copied or (backend.is_cpu and task.min_block_rows is None)
    return Task(
        task.run,
        8 * d * counts_row_bytes + _INDEX_BYTES,
        reads_on_host=True,  # compile one stack, instead of the unrolled loop over all of them
        fixed_bytes=task.fixed_bytes + 2 * stack_bytes,
        min_block_rows=min(
            _TARGET_BLOCK_ROWS, -(-int(data.max_n_rows) // data.rows.thread_pool.n_threads)
        ),
        max_working_bytes=task.max_working_bytes,
    )


def _build_zero_mean_kernel(
    backend: Backend, kernel_class: type[Kernel], model: MixtureParameters, dtype: DType
) -> tuple[Kernel, _TileCenters]:
    zeros = backend.xp.zeros_like(model.means)
    kernel = kernel_class.from_parameters(
        backend, model._replace(means=zeros), zeros[:, 0, :], None, dtype
    )
    precisions = backend.cast(model.compute_precision_diagonals(backend), dtype)
    return kernel, _TileCenters(model.means[0, ...], precisions[0, ...])


def _finalize_pass(
    backend: Backend,
    totals: _Totals,
    inputs: _PassInputs,
    model: MixtureParameters,
    origins: Array,
    data_totals: Array | None,
    candidate_sets: CandidateSets,
) -> EStepResult:
    xp, kernel, sums = backend.xp, inputs.kernel, totals.sums[None, ...]
    # As in a full pass, every component gets the minimum responsibility for every row.
    if inputs.tile_centers is None:
        all_sums = xp.sum(sums, axis=1, keepdims=True)
    else:
        offsets = origins - inputs.center[:, None, :]
        all_sums = xp.sum(kernel.translate_sums(backend, sums, offsets), axis=1, keepdims=True)
        all_sums = kernel.translate_sums(backend, xp.broadcast_to(all_sums, sums.shape), -offsets)
    sums = sums + 2.0 ** get_min_exponent(backend, inputs.dtype) * all_sums
    expectation = finalize_e_step(
        backend, kernel, (totals.log_likelihood, sums), model, origins, data_totals
    )
    # The added row keeps the negligible responsibilities of an empty component from counting.
    offset_terms = totals.offset_terms / (1 + expectation.statistics.counts)
    candidate_sets = candidate_sets._replace(
        best_components=totals.best_components,
        cancellation=xp.maximum(
            candidate_sets.cancellation, _estimate_tile_cancellation(backend, model, offset_terms)
        ),
    )
    return expectation._replace(
        candidate_sets=update_candidate_sets(backend, candidate_sets, totals.overlap)
    )


def run_truncated_e_step(
    data: Dataset,
    model: MixtureParameters,
    config: KernelConfig,
    origins: Array | None,
    candidate_sets: CandidateSets,
) -> EStepResult:
    """Run a truncated E-step. Requires one model, complete rows and an ungrouped kernel.

    Only a centered kernel accepts `origins`. See `run_full_e_step`.
    """
    backend = data.backend
    origins = config.get_origins(model) if origins is None else origins
    if config.centers_tiles:
        kernel, tile_centers = backend.jit_compile(_build_zero_mean_kernel)(
            backend, config.kernel, model, config.dtype
        )
    else:
        kernel, tile_centers = config.build_kernel(backend, model, data.center, origins), None
    inputs = _PassInputs(kernel, config.dtype, candidate_sets.candidates, data.center, tile_centers)
    rows = data.rows.add_extra("best_components", candidate_sets.best_components)
    *sums, best_components = rows.reduce(_build_task(data, model, config, inputs))
    return backend.jit_compile(_finalize_pass)(
        backend,
        _Totals._make([*sums, backend.xp.concat(best_components)]),
        inputs,
        model,
        data.center[:, None, :] if origins is None else origins,
        kernel.get_data_totals(data),
        candidate_sets,
    )
