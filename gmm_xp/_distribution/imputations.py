"""Sample missing entries conditional on the observed entries of their rows.

Each draw selects a component by the row's responsibilities, and then samples that component's
conditional Gaussian. The missing-data kernels supply both. The noise component is uniform in its
box.
"""

from functools import partial
from typing import Any

import numpy as np

from .._backend import (
    Array,
    Backend,
    ThreadPoolContext,
    as_array,
    check_memory,
    get_backend,
    is_lazy,
    move_array,
    resolve_compute_backend,
)
from .._dataset.blocks import Block, Call
from .._dataset.rows import ArrayRows
from .._dataset.validation import has_missing
from .._extensions.factor_analysis.structure import LOW_RANK
from .._extensions.missing.conditioning import MissingIndices
from .._extensions.noise.component import NoiseBox
from .._kernels.base import PreparedBlock
from .._kernels.e_step import compute_softmax_terms
from .._model.parameters import MixtureParameters
from .._model.structure import DENSE
from .._validation import derive_seed, is_integer
from .outputs import evaluate_log_joint
from .predictor import Predictor, RuntimeOptions

_BLOCK_ELEMENTS = 2**20
"""Approximate element count of the temporary arrays, which determines the rows per block."""


class _RandomStream:
    """Generates random arrays on one device from one seed."""

    def __init__(self, backend: Backend, seed: int | tuple[int, int]) -> None:
        self.backend, self.seed_generator = backend, np.random.default_rng(seed)

    def draw_normal(self, *shape: int) -> Array:
        return self.backend.sample_normal(
            int(self.seed_generator.integers(2**31)), shape, self.backend.accumulation_dtype
        )

    def draw_uniform(self, *shape: int) -> Array:
        """Draw uniform variates as exp(−(z₁² + z₂²) / 2), since that half sum is exponential."""
        return self.backend.xp.exp(
            -0.5 * self.backend.xp.sum(self.draw_normal(2, *shape) ** 2, axis=0)
        )


def _compute_matrix_roots(backend: Backend, covariances: Array) -> Array:
    """Compute R with R Rᵀ = C, also for numerically singular or badly scaled C."""
    scales = backend.xp.sqrt(DENSE.diagonal(backend, covariances))
    if covariances.shape[-1] == 1:
        return scales[..., None]
    eigenvalues, eigenvectors = backend.eigh(covariances / DENSE.outer(scales, scales))
    return eigenvectors * DENSE.outer(
        scales, backend.xp.sqrt(backend.xp.where(eigenvalues > 0, eigenvalues, 0.0))
    )


def _correlate_normals(
    backend: Backend,
    covariances: Array,
    missing_pattern: MissingIndices,
    component_indices: Array,
    z: Array,
) -> Array:
    """Map standard normal `z` (m, q, t) to deviations (t, d, m) from the conditional means."""
    xp = backend.xp
    m, q, t = z.shape
    roots = _compute_matrix_roots(backend, xp.permute_dims(covariances[0, ...], (0, 3, 1, 2)))
    deviations = roots[0, ...] @ z
    for j in range(1, roots.shape[0]):
        deviations = xp.where(component_indices.mT[:, None, :] == j, roots[j, ...] @ z, deviations)
    flat = xp.reshape(xp.permute_dims(deviations, (2, 1, 0)), (t, q * m))
    padded = xp.concat([flat, backend.full((t, 1), 0.0)], axis=1)
    return xp.reshape(backend.take(padded, missing_pattern.inverse_indices, axis=1), (t, -1, m))


def _draw_prepared_block(
    backend: Backend,
    kernel: Any,
    box: NoiseBox | None,
    prepared_block: PreparedBlock,
    t: int,
    random_stream: _RandomStream,
) -> Array:
    """Draw t samples (t, m, d) for each of m rows. Only the missing entries are meaningful."""
    xp = backend.xp
    log_joint, features = evaluate_log_joint(backend, kernel, prepared_block)
    _, k, d, m = features[0].shape
    joint, _, totals = compute_softmax_terms(backend, log_joint)
    cumulative_probabilities = xp.cumulative_sum((joint / totals)[0, ...], axis=0)[
        : joint.shape[1] - 1, :
    ]
    component_indices = xp.sum(
        backend.cast(
            cumulative_probabilities < random_stream.draw_uniform(t, 1, m), backend.index_dtype
        ),
        axis=1,
    )
    if box is None:
        return _draw_conditional_gaussians(
            backend, kernel.model, features, component_indices, random_stream
        )
    is_noise = component_indices == k
    draws = _draw_conditional_gaussians(
        backend,
        kernel.kernel.model,
        features,
        xp.where(is_noise, 0, component_indices),
        random_stream,
    )
    uniform_draws = box.center + xp.exp(box.log_widths) * (
        random_stream.draw_uniform(t, m, d) - 0.5
    )
    return xp.where(is_noise[..., None], uniform_draws, draws)


def _draw_conditional_gaussians(
    backend: Backend,
    model: MixtureParameters,
    features: Any,
    component_indices: Array,
    random_stream: _RandomStream,
) -> Array:
    """Draw (t, m, d) from the conditional Gaussians of `component_indices` (t, m)."""
    xp, t, (offsets, *conditionals) = backend.xp, component_indices.shape[0], features
    _, k, d, m = offsets.shape
    centers = xp.reshape((offsets[0, ...] + model.means[0, :, :, None]).mT, (k * m, d))
    draws = xp.reshape(
        backend.take(centers, xp.reshape(component_indices * m + backend.arange(m), (-1,))),
        (t, m, d),
    )
    if model.structure.is_low_rank:
        draws = draws + _draw_factor_deviations(
            backend, model, features.covariances, component_indices, random_stream
        )
    if not model.structure.is_dense:
        variances = (
            model.covariances[0, :, 0, :]
            if model.structure.is_low_rank
            else model.covariances[0, ...]
        )
        deviations = backend.take(xp.sqrt(variances), xp.reshape(component_indices, (-1,)))
        return draws + xp.reshape(deviations, (t, m, d)) * random_stream.draw_normal(t, m, d)
    covariances, missing_pattern = conditionals
    if missing_pattern is None:
        return draws
    z = random_stream.draw_normal(m, covariances.shape[2], t)
    return (
        draws + _correlate_normals(backend, covariances, missing_pattern, component_indices, z).mT
    )


def _draw_factor_deviations(
    backend: Backend,
    model: MixtureParameters,
    covariances: Array,
    component_indices: Array,
    random_stream: _RandomStream,
) -> Array:
    """Draw deviations (t, m, d) from the posterior covariance of the latent factors."""
    xp, (t, m), (_, k, q, _, _) = backend.xp, component_indices.shape, covariances.shape
    roots = _compute_matrix_roots(backend, xp.permute_dims(covariances[0, ...], (0, 3, 1, 2)))
    latent = xp.permute_dims(roots @ random_stream.draw_normal(m, q, t), (3, 1, 0, 2))
    one_hot = backend.cast(
        component_indices[..., None] == backend.arange(k), backend.accumulation_dtype
    )
    loadings = xp.reshape(LOW_RANK.unpack_covariances(model.covariances)[1], (k * q, -1))
    return xp.reshape(latent * one_hot[..., None], (t, m, k * q)) @ loadings


def _draw_block(
    backend: Backend,
    block: Block,
    kernel: Any,
    box: NoiseBox | None,
    prepare: Call,
    t: int,
    random_stream: _RandomStream,
) -> Array:
    prepared_blocks = prepare.function(backend, block, *prepare.args)
    draws = backend.xp.concat(
        [
            _draw_prepared_block(backend, kernel, box, prepared_block, t, random_stream)
            for prepared_block in prepared_blocks
        ],
        axis=1,
    )
    if len(prepared_blocks) == 1:
        return draws
    order = backend.xp.argsort(
        backend.xp.concat(
            [prepared_block.per_row.row_indices for prepared_block in prepared_blocks]
        )
    )
    return backend.take(draws, order, axis=1)


def _draw_in_memory(
    predictor: Predictor,
    X: Array,
    n_draws: int,
    seed: int | tuple[int, int],
    options: RuntimeOptions,
) -> Array:
    input_backend, (n, d) = get_backend(X), X.shape
    dtype = input_backend.get_result_dtype(X)
    n_bytes = 2 * n_draws * n * d * input_backend.get_itemsize(dtype)
    check_memory(
        input_backend,
        n_bytes,
        f"Drawing n_draws={n_draws:,} imputations",
        "Pass fewer rows, or draw fewer imputations.",
    )
    with ThreadPoolContext(
        resolve_compute_backend(options.device, input_backend), options.n_jobs
    ) as thread_pool:
        backend = thread_pool.backend
        rows, evaluator, origin = predictor.prepare_rows(thread_pool, options.device, X, None)
        assert isinstance(rows, ArrayRows)
        has_missing(rows, d, None)  # raises for infinite values
        kernel_config, random_stream = (
            evaluator.select_stable_config(True),
            _RandomStream(backend, seed),
        )
        kernel, prepare = (
            evaluator.get_kernel_with_noise(kernel_config),
            evaluator.build_task(kernel_config, Call(abs)).prepare,
        )
        assert prepare is not None
        k, box = predictor.means.shape[0], evaluator.noise.box if evaluator.noise else None
        block_rows, block_results = max(1, _BLOCK_ELEMENTS // (n_draws * (k + d) + k * d)), []
        for start in range(0, n, block_rows):
            span = slice(start, min(n, start + block_rows))
            draws = _draw_block(
                backend, rows.read_block(span), kernel, box, prepare, n_draws, random_stream
            )
            with input_backend.apply_settings():
                input_block = input_backend.cast(input_backend.detach(X[span, :]), dtype)
                draws = move_array(draws, input_backend, dtype)
                draws = draws if origin is None else draws + origin
                block_results.append(
                    input_backend.xp.where(input_backend.xp.isnan(input_block), draws, input_block)
                )
    with input_backend.apply_settings():
        return input_backend.xp.concat(block_results, axis=1)


def _draw_chunk(
    predictor: Predictor,
    n_draws: int,
    seed: int,
    options: RuntimeOptions,
    X: Array,
    block_id: Any = None,
) -> Array:
    X = as_array(X, "X")
    if X.shape[0] == 0:
        return get_backend(X).empty((n_draws, *X.shape), get_backend(X).get_result_dtype(X))
    return _draw_in_memory(predictor, X, n_draws, (seed, block_id[1]), options)


def draw_imputations(
    predictor: Predictor, X: Array, n_draws: int, random_state: Any, options: RuntimeOptions
) -> Array:
    """Return `n_draws` copies (n_draws, n, d) of `X`, with NaN entries sampled. Lazy for Dask."""
    if not is_integer(n_draws, 1):
        raise ValueError(f"n_draws must be an integer of 1 or more. Got {n_draws!r}.")
    n_draws, seed = int(n_draws), derive_seed(random_state)
    if not is_lazy(X):
        return _draw_in_memory(predictor, X, n_draws, seed, options)
    from .._backend import dask_

    X, input_backend = dask_.merge_column_chunks(X), get_backend(X)
    meta = input_backend.empty((0, 0, 0), input_backend.get_result_dtype(X))
    draw = partial(_draw_chunk, predictor, n_draws, seed, options._replace(n_jobs=1))
    return X.map_blocks(draw, new_axis=0, chunks=((n_draws,), *X.chunks), meta=meta)
