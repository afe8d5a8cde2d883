"""Replace the buffered rows of a stream by surrogate rows that can be saved.

Each distinct row forms a group with its two nearest distinct neighbors, and the group is replaced
by three rows that depend only on its total weight, mean, scatter and numbers of copies, and on the
model. This resembles condensation (Aggarwal and Yu 2004). Copies of a row share one surrogate,
which changes again only as the neighbor of a new row, so repeated saving adds no error of its own.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._backend import NUMPY, NumPyArray
from ..._kernels.reference import compute_reference_log_joint
from ..._model.parameters import MixtureParameters

GROUP_SIZE = 3
"""The minimum number of distinct rows that cannot be recovered from their mean and scatter."""
_N_ANGLES = 13
"""The number of candidate rotations of a group. A multiple of 3 would repeat sets of rows."""
_ISOLATION_THRESHOLD = 10
"""In interquartile ranges of its column, the distance at which a value is a gross outlier."""


class WeightedRows(NamedTuple):
    """Rows (n, d) with weights (n,) and labels (n,), as NumPy arrays."""

    rows: NumPyArray
    weights: NumPyArray
    labels: NumPyArray


def _compute_log_joint(model: MixtureParameters, rows: NumPyArray) -> NumPyArray:
    """Compute log(weight · density) as (k, n), with a finite minimum in place of overflow."""
    log_joint = compute_reference_log_joint(NUMPY, model, rows)[0]
    return np.nan_to_num(log_joint, nan=-1e300, neginf=-1e300)


def _find_distinct_rows(rows: NumPyArray) -> tuple[NumPyArray, NumPyArray]:
    """Return the distinct rows in order of first occurrence, and each row's index in them (n,)."""
    _, first_indices, inverse = np.unique(
        np.nan_to_num(rows, nan=np.inf), axis=0, return_index=True, return_inverse=True
    )
    first_indices, indices = np.unique(first_indices[inverse], return_inverse=True)
    return rows[first_indices], indices


def count_distinct_rows(rows: NumPyArray) -> int:
    return len(_find_distinct_rows(rows)[0])


def _compute_contrasts(weights: NumPyArray) -> NumPyArray:
    """Compute (3, 2) columns with mean 0 and identity covariance under `weights`."""
    root_fractions = np.sqrt(weights / weights.sum())[:, None]
    return np.linalg.qr(root_fractions, mode="complete")[0][:, 1:] / root_fractions


def _draw_group(
    rows: NumPyArray,
    weights: NumPyArray,
    copy_counts: NumPyArray,
    model: MixtureParameters,
    rng: np.random.Generator,
) -> tuple[NumPyArray, NumPyArray]:
    """Draw three rows that, weighted by `copy_counts`, have the moments of the weighted `rows`.

    The solutions are rotations and reflections of one another. One is drawn in proportion to its
    likelihood under `model`, so that a group that spans two clusters leaves no rows in the gap
    between them. Return the rows and their components.
    """
    fractions = weights / weights.sum()
    # Relative to the first row, a column of equal values stays exactly constant.
    offsets = rows - rows[0]
    mean_offset = fractions @ offsets
    covariance_root = (fractions * _compute_contrasts(weights).T) @ (offsets - mean_offset)
    angles = 2 * np.pi * (np.arange(_N_ANGLES) + rng.random()) / _N_ANGLES
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    directions = _compute_contrasts(copy_counts) @ np.concatenate([rotations, rotations * [1, -1]])
    candidates = rows[0] + (mean_offset + directions.reshape(-1, 2) @ covariance_root)
    log_joint = _compute_log_joint(model, candidates)
    log_likelihoods = np.logaddexp.reduce(log_joint, axis=0).reshape(-1, GROUP_SIZE).sum(axis=1)
    solution_index = np.argmax(log_likelihoods + rng.gumbel(size=log_likelihoods.size))
    selected = solution_index * GROUP_SIZE + np.arange(GROUP_SIZE)
    return candidates[selected], log_joint[:, selected].argmax(axis=0)


def round_to_scale(values: NumPyArray, scales: NumPyArray) -> NumPyArray:
    """Round `values` to the centers of bins whose width is the largest power of 2 ≤ `scales`."""
    steps = 2.0 ** np.floor(np.log2(scales))
    return (np.floor(values / steps) + 0.5) * steps


def _round_isolated_values(rows: NumPyArray) -> NumPyArray:
    """Round each gross outlier to about its column's interquartile range. Other cells become NaN.

    A rotation would spread such a value, which has no two neighbors, over all rows of its group.
    """
    result = np.full(rows.shape, np.nan)
    for j, column in enumerate(rows.T):
        order = np.argsort(column)[: np.count_nonzero(~np.isnan(column))]
        values, n = column[order], order.size
        if n < GROUP_SIZE or not (spread := values[-1 - n // 4] - values[n // 4]):
            continue
        # Each value is in three windows of consecutive values. Find the narrowest.
        widths = np.pad(values[2:] - values[:-2], 2, constant_values=np.inf)
        min_widths = np.minimum.reduce([widths[:-2], widths[1:-1], widths[2:]])
        indices = order[min_widths > _ISOLATION_THRESHOLD * spread]
        result[indices, j] = round_to_scale(column[indices], spread)
    return result


def _find_shared_categories(rows: NumPyArray) -> NumPyArray:
    """Mask the discrete cells of the distinct `rows` whose combination occurs in at least three.

    Such cells identify no row, and rotating them would destroy the ties that a fit relies on. A
    column is discrete if a quarter of its values are equal.
    """
    n = len(rows)
    sorted_rows, shift = np.sort(rows, axis=0), max(GROUP_SIZE, n // 4) - 1
    is_discrete = (sorted_rows[shift:] == sorted_rows[:-shift]).any(axis=0)
    combinations = np.nan_to_num(rows[:, is_discrete], nan=np.inf)
    _, indices, counts = np.unique(combinations, axis=0, return_inverse=True, return_counts=True)
    return (counts[indices, None] >= GROUP_SIZE) & is_discrete


def anonymize_rows(
    data: WeightedRows,
    n_surrogates: int,
    model: MixtureParameters,
    impute_rows: Callable[[NumPyArray], NumPyArray],
) -> WeightedRows:
    """Replace all rows by surrogates, given that the first `n_surrogates` already are surrogates.

    `data` has at least `GROUP_SIZE` distinct rows, and `model` holds NumPy arrays. Missing values
    and gross outliers are imputed for the rotation only. A label is retained if `model` assigns its
    surrogate row to the same component.
    """
    original_rows, indices = _find_distinct_rows(data.rows)
    rows, weights, labels = original_rows.copy(), data.weights.copy(), data.labels.copy()
    copy_counts, is_new = (
        np.bincount(indices),
        np.isin(np.arange(len(rows)), indices[n_surrogates:]),
    )
    # Anyone who knew the seed could invert the rotations, so derive it from the input rows.
    rng = np.random.default_rng(list(hashlib.sha256(rows.tobytes()).digest()))
    variances = np.broadcast_to(model.compute_variances(NUMPY)[0], model.means.shape[1:])
    masked_values = _round_isolated_values(rows)
    is_masked = np.isnan(rows) | ~np.isnan(masked_values)
    masked_values[~is_new] = rows[~is_new]
    if is_masked.any():
        rows[is_masked] = np.nan
        # A component that contains an outlier would impute values far outside the other rows.
        low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
        rows = np.where(is_masked, np.fmax(low, np.fmin(high, impute_rows(rows))), rows)
    is_pending = is_new & ~is_masked.all(axis=1)
    for row_index in np.flatnonzero(is_pending):
        if not is_pending[row_index]:
            continue
        component = _compute_log_joint(model, rows[row_index, None]).argmax()
        distances = np.square(rows - rows[row_index]) @ (1 / variances[component])
        distances[row_index] = -1
        group = np.argpartition(distances, GROUP_SIZE - 1)[:GROUP_SIZE]
        copies, members = np.nonzero(indices[:, None] == group)
        rows[group], components = _draw_group(
            rows[group], np.bincount(members, weights[copies]), copy_counts[group], model, rng
        )
        weights[copies] = weights[copies].mean()
        labels[copies] = np.where(labels[copies] == components[members], labels[copies], -1)
        is_pending[group] = False
    is_shared = _find_shared_categories(original_rows)
    # If a group differs only in its categories, restoring them would restore the whole row.
    is_shared &= ((rows != original_rows) & ~is_shared & ~is_masked).any(axis=1, keepdims=True)
    rows = np.where(is_masked, masked_values, np.where(is_shared, original_rows, rows))
    return WeightedRows(rows[indices], weights, labels)
