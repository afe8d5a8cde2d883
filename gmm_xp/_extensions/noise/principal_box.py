"""The volume of the bounding box along the principal components, as in mclust's `hypvol`."""

import numpy as np

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.blocks import Block, Call, Task
from ..._dataset.dataset import Dataset

_MIN_ROWS_PER_AXIS = 10
"""With fewer rows, the minor axes overfit, and the noise would take rows from clean clusters."""


def _center_complete_rows(backend: Backend, block: Block, center: Array) -> tuple[Array, Array]:
    """Return x − `center` (g, m, d) and the weights (g, m, 1), both 0 for an incomplete row."""
    xp = backend.xp
    offsets = backend.cast(block.x, backend.accumulation_dtype) - center[:, None, :]
    is_complete = xp.all(~xp.isnan(offsets), axis=2, keepdims=True)
    weights = backend.cast(is_complete, offsets.dtype)
    if block.weights is not None:
        weights = weights * block.weights[..., None]
    return xp.where(is_complete, offsets, 0.0), weights


def _sum_moments(backend: Backend, block: Block, center: Array) -> tuple[Array, Array, Array]:
    offsets, weights = _center_complete_rows(backend, block, center)
    weighted_offsets = weights * offsets
    return (
        backend.xp.sum(weights, axis=(1, 2)),
        backend.xp.sum(weighted_offsets, axis=1),
        backend.matmul(weighted_offsets.mT, offsets),
    )


def _compute_extremes(backend: Backend, block: Block, center: Array, axes: Array) -> Array:
    """Compute the maxima and negated minima (2, g, 2d) of the columns and the scores on `axes`."""
    xp = backend.xp
    offsets, weights = _center_complete_rows(backend, block, center)
    values = xp.concat([offsets, backend.matmul(offsets, axes)], axis=2)
    return xp.stack([xp.max(xp.where(weights > 0, v, -xp.inf), axis=1) for v in (values, -values)])


def compute_log_volume_ratios(
    data: Dataset, column_mask: NumPyArray, ridge: NumPyArray
) -> NumPyArray:
    """Compute the log (g,) of the smaller box's volume over that of the axis-aligned box.

    Both boxes bound the complete rows, in the columns of `column_mask` (g, d). The result tapers to
    0 as those rows become few, or a small fraction of all rows. No principal axis is narrower than
    a Gaussian with the variances `ridge` (g, d).
    """
    backend, d = data.backend, data.n_features
    counts, sums, products = (
        backend.to_host(array).astype(float)
        for array in data.rows.reduce(Task(Call(_sum_moments, (data.center,)), 32 * d))
    )
    axes, is_full_rank = np.zeros(products.shape), np.zeros(data.n_datasets, bool)
    for i, mask in enumerate(column_mask):
        scatter = (products[i] - np.outer(sums[i], sums[i] / counts[i]))[np.ix_(mask, mask)]
        scales = np.sqrt(scatter.diagonal())
        correlations = scatter / np.outer(scales, scales)
        if mask.any() and np.isfinite(correlations).all():
            rank = np.linalg.matrix_rank(correlations, hermitian=True)
            is_full_rank[i] = rank == mask.sum()
            axes[i][np.ix_(mask, mask)] = np.linalg.eigh(scatter)[1]
    task = Task(Call(_compute_extremes, (data.center, backend.from_host(axes))), 80 * d)
    extremes = backend.to_host(backend.xp.stack(data.rows.collect(task))).astype(float)
    column_widths, axis_widths = np.split(extremes.max(axis=0).sum(axis=0), 2, axis=1)
    min_widths = np.sqrt(2 * np.pi * np.sum(ridge[..., None] * axes**2, axis=1))
    log_ratios = np.log(np.maximum(axis_widths, min_widths) / column_widths)
    log_ratios = np.sum(log_ratios, axis=1, where=column_mask & is_full_rank[:, None])
    complete_fractions, n_axes = counts / data.n_rows, column_mask.sum(axis=1).clip(min=1)
    rows_per_axis = complete_fractions * data.n_effective / n_axes
    tapers = np.interp(rows_per_axis, (1, _MIN_ROWS_PER_AXIS), (0, 1)) ** 2
    return log_ratios.clip(max=0) * complete_fractions * tapers
