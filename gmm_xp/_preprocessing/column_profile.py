"""Robust summaries of each column, which all fits to a data set share."""

from dataclasses import replace

from .._backend import Array, Backend
from .._dataset.blocks import Block
from .._dataset.dataset import ColumnProfile, Dataset, cache_on_dataset
from .._dataset.sampling import sample_rows
from .order_statistics import (
    compute_lower_quantile,
    compute_positive_differences,
    count_finite,
    extract_observed_values,
    take_quantiles,
)
from .tied_values import find_tied_values

RELATIVE_RIDGE, _RELATIVE_RIDGE_FLOAT32 = 1e-6, 1e-5
"""The ridge relative to a column's scale: scikit-learn's default on standardized data, and a larger
value that float32 can resolve."""

_QUANTILE_INTERVALS = 16
"""The sorted values are cut into this many intervals, most of which lie within one cluster."""


def get_column_profile(data: Dataset) -> ColumnProfile:
    """Return `data.profile`, computing it on first use."""
    if data.profile is None:
        profile, sorted_values = _profile_sample(data)
        ties = find_tied_values(data, sample_rows(data), sorted_values, profile)
        data.profile = profile._replace(ties=ties)
    return data.profile


@cache_on_dataset
def summarize_columns(data: Dataset) -> ColumnProfile:
    """Return the profile, for a caller that does not read `ties` and need not wait for them."""
    return data.profile or _profile_sample(data)[0]


def _profile_sample(data: Dataset) -> tuple[ColumnProfile, Array]:
    backend = data.backend
    ridge = _RELATIVE_RIDGE_FLOAT32 if data.dtype == backend.xp.float32 else RELATIVE_RIDGE
    return backend.jit_compile(_compute_profile)(
        backend, sample_rows(data), data.variances, ridge, bool(data.has_constant.any())
    )


@cache_on_dataset
def recenter_sample(sample: Dataset) -> Dataset:
    """Return `sample` with a center that outliers cannot move."""
    center = get_column_profile(sample).center
    # A new row source, because the old one caches blocks that were prepared about the old center.
    return replace(sample, rows=replace(sample.rows), center=center)


def _compute_profile(
    backend: Backend, block: Block, variances: Array, relative_ridge: float, has_constant: bool
) -> tuple[ColumnProfile, Array]:
    """Compute the profile without its tied values, and the sorted columns."""
    xp, is_varying = backend.xp, variances > 0
    sorted_values = xp.sort(extract_observed_values(backend, block), axis=2, stable=False)
    value_count = count_finite(backend, sorted_values)
    quantiles = take_quantiles(backend, sorted_values, value_count, _QUANTILE_INTERVALS)
    column_range = quantiles[..., -1:] - quantiles[..., :1]
    # A Gaussian whose densest intervals are this wide has about this variance. It lowers the
    # scale in powers of ten, and usually not at all.
    widths = compute_positive_differences(backend, quantiles, column_range)
    local_variances = (
        _QUANTILE_INTERVALS * compute_lower_quantile(backend, widths, 4)[..., 0]
    ) ** 2 / 8
    decades = xp.floor(xp.log10(local_variances / variances)) + 1
    scale = variances * 10.0 ** xp.where(decades < 0, decades, 0.0)
    if has_constant:  # a constant column has no scale, and takes the median of the others
        median_scale = compute_lower_quantile(backend, xp.where(is_varying, scale, xp.inf), 2)
        scale = xp.where(is_varying, scale, xp.where(median_scale < xp.inf, median_scale, 1.0))

    differences = compute_positive_differences(backend, sorted_values, column_range)
    distinct_count = backend.cast(
        count_finite(backend, differences)[..., 0] + 1, backend.accumulation_dtype
    )
    tied_fraction = xp.where(
        is_varying,
        1 - distinct_count / backend.cast(value_count[..., 0], backend.accumulation_dtype),
        0.0,
    )
    min_difference = xp.min(differences, axis=2)
    step = xp.where((tied_fraction > 0.5) & (min_difference < xp.inf), min_difference, 0.0)

    inner_quantiles = quantiles[..., 1:-1]
    center = xp.take_along_axis(
        inner_quantiles, xp.argmin(xp.abs(inner_quantiles), axis=2, keepdims=True), axis=2
    )
    median, center = (
        xp.where(values < xp.inf, values, 0.0)
        for values in (quantiles[..., _QUANTILE_INTERVALS // 2], center[..., 0])
    )
    ridge = relative_ridge * scale
    profile = ColumnProfile(
        median, center, scale, ridge, step, min_difference, tied_fraction, quantiles
    )
    return profile, sorted_values
