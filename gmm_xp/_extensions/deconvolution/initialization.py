"""Preprocessing of rows with measurement errors for k-means, which does not model the errors."""

from dataclasses import replace

import numpy as np

from ..._backend import Array, Backend
from ..._dataset.blocks import Block, Call
from ..._dataset.dataset import Dataset, cache_on_dataset
from ..._dataset.rows import ArrayRows
from ..._dataset.sampling import compute_column_means
from ..._em.safeguards import start_from_statistics
from ..._em.solver import SolverOptions, run_em
from ..._fit.planning import build_fit_plan
from ..._fit.settings import FitSettings
from ..._model.families import CovarianceFamily
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import tree_concat
from ..._model.structure import DIAGONAL
from .kernels import DenseDeconvolutionKernel
from .validation import MEASUREMENT_COV

_N_ITERATIONS = 24
"""Iterations to estimate a column's variance, which need only be accurate to a factor of 2."""
_MAX_PRECISION_RATIO = 10
"""An entry is dropped if the most precise entry of its row exceeds its precision by this factor."""
_MIN_PRECISION = 0.01
"""An entry of lower precision is dropped, since its outlying value could become a k-means center.
"""


def _decorrelate_block(
    backend: Backend, block: Block, kernel: DenseDeconvolutionKernel, center: Array
) -> Block:
    (prepared_block,) = kernel.prepare_blocks(backend, block, center, backend.accumulation_dtype)
    u, precisions = (
        array[0, ...].mT[None, ...]
        for array in kernel.compute_entry_terms(backend, prepared_block.features)
    )
    x = backend.xp.where(
        ~backend.xp.isnan(block.x), kernel.model.means + u / precisions, backend.xp.nan
    )
    return block._replace(x=x).add_extras(measurement_cov=1 / precisions - kernel.model.covariances)


def _decorrelate_errors(sample: Dataset) -> Block:
    """Approximate correlated errors by independent ones, under one diagonal Gaussian.

    Each entry becomes the row's measurement of that feature with the other features marginalized. A
    large error in one direction inflates every marginal variance, although the other directions
    remain precise.
    """
    backend, counts = sample.backend, sample.total_weight[:, None]
    # Labels do not apply to the single-component fit.
    sample = replace(
        sample, extensions=tuple(e for e in sample.extensions if e.describes_observation)
    )
    settings = FitSettings(CovarianceFamily.from_name("diag"), 1)
    plan = build_fit_plan(replace(sample), settings, profile_columns=False).replace_regularizer(
        shrinkage_mode="none"
    )
    scatter = (counts * sample.variances)[:, None, :]
    run = start_from_statistics(
        plan, SufficientStatistics(DIAGONAL, counts, sample.means[:, None, :], scatter)
    )
    solver_options = SolverOptions(_N_ITERATIONS, np.ones(1) / sample.n_rows, is_accelerated=True)
    model = run_em(plan, run, solver_options).state.parameters
    kernel = DenseDeconvolutionKernel.from_parameters(
        backend, model, sample.center, model.means, backend.accumulation_dtype
    )
    block_call = Call(_decorrelate_block, (kernel, sample.center))
    task = DenseDeconvolutionKernel.build_task(
        backend, model.means.shape, sample.center, backend.accumulation_dtype, block_call
    )
    return tree_concat(backend, sample.rows.collect(task), axis=1)


def _mask_imprecise_entries(backend: Backend, block: Block) -> tuple[Block, Array]:
    """Set imprecise entries to NaN. Also return the precision-weighted column variances (1, d)."""
    xp, observed_mask = backend.xp, ~backend.xp.isnan(block.x)
    x = xp.where(observed_mask, block.x, 0.0)
    measurement_variances = xp.where(observed_mask, block.extras[MEASUREMENT_COV], xp.inf)
    row_weights = backend.full(x.shape[:2], 1.0) if block.weights is None else block.weights
    precision = backend.cast(observed_mask, backend.accumulation_dtype)
    for _ in range(_N_ITERATIONS):
        weights = row_weights[..., None] * precision * precision
        weights = weights / (xp.sum(weights, axis=1, keepdims=True) + 1e-30)
        offsets = x - xp.sum(weights * x, axis=1, keepdims=True)
        column_variances = xp.sum(weights * offsets * offsets, axis=1, keepdims=True)
        precision = xp.where(
            measurement_variances > 0,
            column_variances / (column_variances + measurement_variances),
            1.0,
        )
    max_precision = xp.max(xp.where(observed_mask, precision, 0.0), axis=2, keepdims=True)
    is_precise = (
        observed_mask
        & (_MAX_PRECISION_RATIO * precision >= max_precision)
        & (precision > _MIN_PRECISION)
    )
    min_precision = xp.min(xp.where(is_precise, precision, 1.0), axis=2)
    weights = row_weights * xp.where(xp.any(is_precise, axis=2), min_precision, _MIN_PRECISION**4)
    weights = weights * (xp.sum(row_weights) / xp.sum(weights))
    extras = {name: array for name, array in block.extras.items() if name != MEASUREMENT_COV}
    return Block(xp.where(is_precise, x, xp.nan), weights, extras), column_variances[:, 0, :]


@cache_on_dataset
def drop_imprecise_entries(sample: Dataset) -> Dataset:
    """Convert an in-memory `sample` to error-free rows in which imprecise entries are missing.

    The precision of an entry is 1 / (1 + measurement variance / column variance). Each row is
    weighted by its least precise remaining entry. Rows that are imprecise in all entries are kept,
    since they may form a separate cluster.
    """
    backend, block = sample.backend, sample.arrays
    if block.extras[MEASUREMENT_COV].ndim == 4:
        block = _decorrelate_errors(sample)
    block, variances = backend.jit_compile(_mask_imprecise_entries)(backend, block)
    return replace(
        sample,
        rows=ArrayRows(sample.rows.thread_pool, block),
        means=backend.jit_compile(compute_column_means)(backend, block),
        variances=backend.xp.where(
            (sample.variances > 0) & (variances > 0), variances, sample.variances
        ),
        has_missing=bool(backend.to_host(backend.xp.any(backend.xp.isnan(block.x)))),
        discount_offsets=None,
        profile=None,
    )
