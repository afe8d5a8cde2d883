"""The support of the noise component."""

import math
from dataclasses import replace

from ..._backend import Array, Backend
from ..._dataset.blocks import Block, Call, Task
from ..._dataset.dataset import Dataset, cache_on_dataset
from ..._preprocessing.collinearity import find_linear_relations
from ..._preprocessing.column_profile import get_column_profile
from ..._regularization.terms import build_variance_floor
from .component import NoiseBox
from .principal_box import compute_log_volume_ratios


def _compute_column_extremes(backend: Backend, block: Block) -> Array:
    """Compute each column's maximum and negated minimum, stacked as (2, g, d)."""
    xp, x = backend.xp, backend.cast(block.x, backend.accumulation_dtype)
    return xp.stack([xp.max(xp.where(~xp.isnan(x), values, -xp.inf), axis=1) for values in (x, -x)])


@cache_on_dataset
def compute_noise_box(
    data: Dataset, density: float | None, reg_covar: float | None, spherical: bool, dense: bool
) -> tuple[Dataset, NoiseBox]:
    """Compute the bounding box, and scale all widths equally to the volume of the noise component.

    That is 1 / `density` if given. Otherwise, for `dense` covariances, it is the smaller volume of
    the axis-aligned and the principal-component box, as in mclust. Diagonal Gaussians cannot model
    correlations, so with a principal-component box they would lose whole clusters to the noise.

    A constant column would make the noise density infinite, and a collinear column the Gaussian
    densities. Such a column gets the width at which both densities are equal, so it favors neither.
    Also return `data` with a new row source, whose cached blocks will hold this box's densities.
    """
    backend, xp, d = data.backend, data.backend.xp, data.n_features
    extremes = xp.max(
        xp.stack(data.rows.collect(Task(Call(_compute_column_extremes), 32 * d))), axis=0
    )
    low, high = -extremes[1, ...], extremes[0, ...]
    ridge = get_column_profile(data).ridge
    if (
        reg_covar is None
        and (floor := build_variance_floor(data, dequantize=False, correlated=False)) is not None
    ):
        ridge = xp.maximum(
            ridge, xp.where(data.variances > 0, floor.minimum, floor.variances[..., 0])
        )
    variances = (
        xp.maximum(ridge, xp.mean(data.variances, axis=1, keepdims=True)) if spherical else ridge
    )
    if reg_covar:
        variances, ridge = (
            xp.where(variances > reg_covar, variances, reg_covar),
            0 * ridge + reg_covar,
        )
    uses_range = data.variances > 0
    if dense and (relations := find_linear_relations(data)[0]):
        is_collinear = backend.from_host(relations.columns)
        residual_variances = backend.from_host(
            relations.compute_conditional_variances(backend.to_host(ridge)[0])
        )
        uses_range, variances = (
            uses_range & ~is_collinear,
            xp.where(is_collinear, residual_variances, variances),
        )
    log_widths = xp.log(xp.where(uses_range, high - low, xp.sqrt(2 * math.pi * variances)))
    if density is not None:
        log_widths = (
            log_widths - (xp.sum(log_widths, axis=1, keepdims=True) + math.log(density)) / d
        )
    elif dense and d > 1:
        column_mask = backend.to_host(uses_range)
        log_ratios = compute_log_volume_ratios(data, column_mask, backend.to_host(ridge))
        log_factors = column_mask * (log_ratios / column_mask.sum(axis=1).clip(min=1))[:, None]
        log_widths = log_widths + backend.from_host(log_factors)
    return replace(data, rows=replace(data.rows)), NoiseBox((low + high) / 2, log_widths)
