"""Posterior means and covariances of the true values behind rows of any library."""

import math
from functools import partial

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
from .._dataset.blocks import Block, Call, Task
from .._dataset.dask_rows import check_chunk_lengths
from .._dataset.rows import ArrayRows
from .._dataset.validation import has_missing
from .._extensions.deconvolution.posterior import build_denoising_task
from .._extensions.deconvolution.validation import MEASUREMENT_COV, validate_measurement_cov_values
from .predictor import Predictor, RuntimeOptions


def _count_differing_rows(backend: Backend, block: Block, first_cov: Array) -> tuple[Array]:
    """Count the rows whose measurement covariance is not finite, or differs from `first_cov`."""
    xp = backend.xp
    differences = xp.reshape(block.extras[MEASUREMENT_COV] - first_cov, (block.x.shape[1], -1))
    return (xp.count_nonzero(xp.any(differences != 0, axis=1)),)


def _find_shared_cov(rows: ArrayRows) -> Array | None:
    """Return the measurement covariance if several rows all have the same one, or else None."""
    first_cov = rows.read_block(slice(0, 1)).extras[MEASUREMENT_COV][0, 0, ...]
    task = Task(Call(_count_differing_rows, (first_cov,)), 16 * math.prod(first_cov.shape))
    if rows.arrays.x.shape[1] == 1 or rows.thread_pool.backend.to_host(rows.reduce(task)[0]):
        return None
    return first_cov


def _validate_shared_cov(thread_pool: ThreadPoolContext, shared_cov: Array, first_row: int) -> None:
    """Validate `shared_cov`, (d,) or (d, d), as the error of a single complete row."""
    row = thread_pool.backend.full((1, 1, shared_cov.shape[0]), 0.0)
    rows = ArrayRows(thread_pool, Block(row, extras={MEASUREMENT_COV: shared_cov[None, None, ...]}))
    validate_measurement_cov_values(rows, (1, *shared_cov.shape), first_row)


def _build_empty_output(X: Array, return_cov: bool) -> Array:
    backend, d = get_backend(X), X.shape[1]
    return backend.empty((0, d + return_cov * d * d), backend.get_result_dtype(X))


def _denoise_chunk(
    X: Array,
    row_covs: Array | None = None,
    first_row: int = 0,
    *,
    predictor: Predictor,
    options: RuntimeOptions,
    shared_cov: Array | None,
    return_cov: bool,
) -> Array:
    """Compute the packed moments of an in-memory `X`, whose first row has index `first_row`."""
    X = as_array(X, "X")
    check_chunk_lengths(X, {MEASUREMENT_COV: row_covs})
    input_backend, (n, d), empty_output = (
        get_backend(X),
        X.shape,
        _build_empty_output(X, return_cov),
    )
    if not n:
        return empty_output
    n_columns, dtype = empty_output.shape[1], empty_output.dtype
    n_bytes = n * n_columns * input_backend.get_itemsize(dtype)
    check_memory(input_backend, n_bytes, "The result", "Pass fewer rows at a time.")
    with ThreadPoolContext(
        resolve_compute_backend(options.device, input_backend), options.n_jobs
    ) as thread_pool:
        backend = thread_pool.backend
        rows, evaluator, origin = predictor.prepare_rows(
            thread_pool, options.device, X, None, row_covs
        )
        assert isinstance(rows, ArrayRows)
        if shared_cov is None:
            shared_cov = _find_shared_cov(rows)
        if shared_cov is None:
            error_shape = tuple(rows.arrays.extras[MEASUREMENT_COV].shape[2:])
            validate_measurement_cov_values(rows, (n, *error_shape), first_row)
        else:
            shared_cov = move_array(shared_cov, backend, backend.accumulation_dtype)
            _validate_shared_cov(thread_pool, shared_cov, first_row)
            error_shape = tuple(shared_cov.shape)
            rows = ArrayRows(thread_pool, Block(rows.arrays.x), rows.preprocessing)
        task = build_denoising_task(
            backend,
            evaluator.model,
            evaluator.center,
            shared_cov,
            correlated=len(error_shape) == 2,
            has_missing=has_missing(rows, d, options.nan_advice),
            return_cov=return_cov,
        )
        moments, checksum = rows.map(task, (n_columns,), dtype)
        if not math.isfinite(backend.to_host(checksum)):
            raise ValueError(
                "The posterior is not finite: a row of X is so far from every component that its "
                "distance overflows, or measurement_cov is singular and too large for the "
                "precision of the model's covariances."
            )
    if origin is None:
        return moments
    return input_backend.xp.concat([moments[:, :d] + origin, moments[:, d:]], axis=1)


def compute_posterior_moments(
    predictor: Predictor,
    X: Array,
    options: RuntimeOptions,
    *,
    row_covs: Array | None,
    shared_cov: Array | None,
    return_cov: bool,
) -> Array:
    """Compute the means (n, d), followed by d² covariance columns if `return_cov`.

    One of `row_covs` (n, d) or (n, d, d), and `shared_cov` (d,) or (d, d), is None. The result is
    lazy for a Dask array.
    """
    denoise_chunk = partial(
        _denoise_chunk, predictor=predictor, shared_cov=shared_cov, return_cov=return_cov
    )
    if not is_lazy(X):
        return denoise_chunk(X, row_covs, options=options)
    from .._backend import dask_

    # Dask's threads already use the cores.
    denoise_chunk = partial(denoise_chunk, options=options._replace(n_jobs=1))
    return dask_.map_row_chunks(denoise_chunk, X, _build_empty_output(X, return_cov), row_covs)
