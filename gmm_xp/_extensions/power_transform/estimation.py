"""Estimate Box-Cox shifts and powers, on the host, from a sample of the rows."""

import math

import numpy as np

from ..._backend import NumPyArray
from ..._model.structure import CovarianceStructure
from .box_cox import transform_column

POWERS = np.arange(21) / 10
"""The candidates, from the logarithm to the square."""

_SHIFT_FRACTION = 0.02
"""A shift is the smaller of this quantile and this fraction of the interquartile range."""

_MIN_RELATIVE_VARIANCE = 1e-9
"""Keeps the regression on collinear columns regular, and its residual variance positive."""


def compute_shift(distinct_values: NumPyArray) -> float:
    """Compute a shift that is small beside the ascending, non-negative `distinct_values`.

    It is at least their resolution, so that rounded zeros do not become outliers.
    """
    low, lower, upper = np.quantile(distinct_values, [_SHIFT_FRACTION, 0.25, 0.75])
    return float(max(min(low, _SHIFT_FRACTION * (upper - lower)), np.diff(distinct_values).min()))


def _standardize(values: NumPyArray) -> tuple[NumPyArray, NumPyArray]:
    """Standardize along the last axis, and replace NaN by 0. Also return the scales."""
    offsets = values - np.nanmean(values, axis=-1, keepdims=True)
    offsets[np.isnan(offsets)] = 0
    scales = abs(offsets).mean(axis=-1, keepdims=True)
    scales[scales == 0] = 1
    return offsets / scales, scales[..., 0]


def _compute_regression_likelihoods(
    targets: NumPyArray, predictors: NumPyArray, weights: NumPyArray, is_tied: bool
) -> NumPyArray:
    """Compute the maximum log-likelihood of each of `targets` (t, m), up to a constant.

    Each component has a linear regression on `predictors` (p, m), with the row `weights` (k, m).
    Its residual variance is shrunk toward the pooled one, since p rows can be fitted exactly.
    """
    counts, p = weights.sum(axis=1, keepdims=True), len(predictors)
    ridge, residuals = _MIN_RELATIVE_VARIANCE * counts.sum(), []
    for component_weights in weights:
        weighted = predictors * component_weights
        products = weighted @ targets.T
        slopes = np.linalg.solve(weighted @ predictors.T + ridge * np.eye(p), products)
        residuals.append((targets * targets) @ component_weights - (slopes * products).sum(axis=0))
    squares = np.maximum(residuals, ridge)
    pooled = squares.sum(axis=0) / counts.sum()
    variances = pooled if is_tied else (squares + p * pooled) / (counts + p)
    return -(counts * np.log(variances)).sum(axis=0) / 2


def estimate_powers(
    x: NumPyArray,
    shifts: NumPyArray,
    steps: NumPyArray,
    weights: NumPyArray,
    structure: CovarianceStructure,
) -> NumPyArray:
    """Estimate the powers (d,) that maximize the likelihood of `x` (m, d), given its clusters.

    `weights` (k, m) are the responsibilities times each row's number of observations. Only the
    columns with a shift above 0 are transformed, and only if the power gains its BIC penalty.
    `steps` are those of `BoxCox`.
    Each power is estimated for its column alone and then, for a dense `structure`, given the rest.
    """
    powers, columns = np.ones(x.shape[1]), _standardize(x.T)[0]
    intercept = np.ones((1, len(x)))
    penalties = math.log(max(weights.sum(), 2)) / 2 * (POWERS != 1)
    for is_conditional in (False, True)[: 1 + structure.is_dense]:
        for j in np.flatnonzero(shifts):
            observed_weights = weights * ~np.isnan(x[:, j])
            values, log_slopes = transform_column(
                x[:, j] / shifts[j], POWERS[:, None], 1.0, steps[j] / shifts[j]
            )
            targets, scales = _standardize(values)
            predictors = intercept
            if is_conditional:
                predictors = np.vstack([intercept, columns[:j], columns[j + 1 :]])
            scores = _compute_regression_likelihoods(
                targets, predictors, observed_weights, structure.is_tied
            )
            scores += (log_slopes - np.log(scales)[:, None]) @ observed_weights.sum(axis=0)
            best = np.nanargmax(scores - penalties)
            powers[j], columns[j] = POWERS[best], targets[best]
    return powers
