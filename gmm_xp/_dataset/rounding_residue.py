"""Find the columns that contain only rounding residue. A fit treats them as constant."""

from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .blocks import Block, Call, Task
from .row_source import Rows

_BIMODALITY_THRESHOLD, _N_STANDARD_ERRORS = 1.7, 3
"""Kurtosis minus squared skewness is 3 for a Gaussian and 1 for a two-point distribution. A column
has clusters if it is below the threshold, or this many standard errors below 3."""


class ResidueOptions(NamedTuple):
    """Prior information that decides whether a tiny column is rounding residue."""

    has_signal: NumPyArray | bool = False
    """(d,): mask of the columns that are never residue, such as those with measurement errors."""
    reg_covar: float = 0.0
    """A tiny column whose variance is at most this is treated as constant."""


def get_rounding_level(is_float32: bool) -> float:
    """Return the rounding error of a short calculation on numbers near 1."""
    return 5e-7 if is_float32 else 1e-13


def _compute_block_max_magnitudes(backend: Backend, block: Block) -> Array:
    x = backend.cast(block.x, backend.accumulation_dtype)
    return backend.xp.max(backend.xp.where(~backend.xp.isnan(x), backend.xp.abs(x), 0.0), axis=1)


def compute_max_magnitudes(rows: Rows, d: int) -> NumPyArray:
    """Compute the largest absolute value in each column, (g, d)."""
    backend = rows.thread_pool.backend
    return backend.to_host(
        backend.xp.stack(rows.collect(Task(Call(_compute_block_max_magnitudes), 24 * d)))
    ).max(axis=0)


def is_tiny(column_magnitudes: NumPyArray, is_float32: NumPyArray | bool) -> NumPyArray:
    """Test whether magnitudes (g, d) are at rounding level relative to both 1 and their maximum.

    Neither uniformly small data nor a column of ratios next to one of billions is therefore tiny.
    """
    level = np.where(is_float32, get_rounding_level(True), get_rounding_level(False))
    return column_magnitudes <= level * np.minimum(
        1.0, column_magnitudes.max(axis=1, keepdims=True)
    )


def _sum_higher_moments(
    backend: Backend, block: Block, means: Array, standard_deviations: Array
) -> tuple[Array]:
    """Sum 1, z³ and z⁴, and count the values not representable in float32; (4, g, d)."""
    xp, x = backend.xp, backend.cast(block.x, backend.accumulation_dtype)
    weights = backend.cast(~xp.isnan(x), backend.accumulation_dtype)
    if block.weights is not None:
        weights = weights * block.weights[..., None]
    z = xp.where(~xp.isnan(x), (x - means[:, None, :]) / standard_deviations[:, None, :], 0.0)
    needs_float64 = backend.cast(
        xp.abs(backend.cast(backend.cast(x, xp.float32), backend.accumulation_dtype) - x) > 0,
        backend.accumulation_dtype,
    )
    cubes = weights * z * z * z
    return (
        xp.stack(
            [xp.sum(term, axis=1) for term in (weights, cubes, cubes * z, weights * needs_float64)]
        ),
    )


def find_negligible_columns(
    rows: Rows,
    means: NumPyArray,
    variances: NumPyArray,
    origin: NumPyArray,
    is_float32: bool,
    options: ResidueOptions,
) -> tuple[NumPyArray, NumPyArray]:
    """Return masks (g, d) of the columns treated as constant, and of the ambiguous ones among them.

    A column is negligible if it is constant up to rounding error, or if it is ambiguous: tiny, and
    without evidence of clusters.
    """
    backend, uncentered_means = rows.thread_pool.backend, means + origin
    rms_values = np.sqrt(variances + uncentered_means**2)
    is_constant = variances <= (np.finfo("f4" if is_float32 else "f8").eps * uncentered_means) ** 2
    is_candidate = is_tiny(rms_values, True) & ~np.asarray(options.has_signal)
    is_constant |= is_candidate & (variances <= options.reg_covar)
    if not (is_candidate := is_candidate & ~is_constant).any():
        return is_constant, is_candidate
    call = Call(
        _sum_higher_moments, (backend.from_host(means), backend.from_host(np.sqrt(variances)))
    )
    total_weight, third_moments, fourth_moments, n_float64_values = backend.to_host(
        rows.reduce(Task(call, 56 * means.shape[1]))[0]
    )
    # float32 values that were cast to float64 retain float32 rounding residue.
    was_float32 = is_float32 | (n_float64_values == 0)
    has_resolvable_variance = variances > np.where(was_float32, np.finfo("f4").tiny ** 0.75, 0.0)
    threshold = np.maximum(
        _BIMODALITY_THRESHOLD, 3 - _N_STANDARD_ERRORS * np.sqrt(24 / total_weight)
    )
    has_clusters = has_resolvable_variance & (
        fourth_moments / total_weight - (third_moments / total_weight) ** 2 < threshold
    )
    is_ambiguous = is_candidate & is_tiny(rms_values, was_float32) & ~has_clusters
    return is_constant | is_ambiguous, is_ambiguous
