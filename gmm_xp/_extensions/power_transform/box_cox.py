"""A shifted Box-Cox transform that is a bijection of the real line.

    y = sign(x) · s · ((1 + |x|/s)^λ − 1) / λ

The shift s keeps the slope finite at x = 0. The odd extension makes a Gaussian density of y times
dy/dx integrate to exactly 1, and gives a negative x a finite score. λ = 1 is the identity.

In a column of whole numbers, dy/dx is averaged over [x − 1/2, x + 1/2]. These intervals partition
the line, so the density sums to about 1 over the integers even where the slope changes quickly.
"""

from typing import NamedTuple

import numpy as np

from ..._backend import NumPyArray

_LOGARITHM_POWER = 2.0**-100
"""Replaces λ = 0. With it, expm1(λ·t) / λ is exactly t."""


class BoxCox(NamedTuple):
    """One transform for each of d columns. NaN entries stay NaN."""

    powers: NumPyArray
    """(d,): λ ≥ 0."""
    shifts: NumPyArray
    """(d,): s > 0."""
    steps: NumPyArray
    """(d,): 1 in a column of whole numbers, and 0 in any other."""

    def transform_rows(self, x: NumPyArray) -> tuple[NumPyArray, NumPyArray]:
        """Compute y (n, d), and the log-Jacobian (n,) of each row's observed entries."""
        y, log_jacobians = x.copy(order="K"), np.zeros(len(x))
        for j in np.flatnonzero(self.powers != 1):
            values, log_slopes = transform_column(
                x[:, j], self.powers[j], self.shifts[j], self.steps[j]
            )
            y[:, j] = values
            log_jacobians += log_slopes
        return y, log_jacobians

    def invert_rows(self, y: NumPyArray) -> NumPyArray:
        """Compute x (..., d) from y."""
        x = y.copy()
        for j in np.flatnonzero(self.powers != 1):
            power, shift = self.powers[j], self.shifts[j]
            ratios = abs(y[..., j]) / shift
            with np.errstate(over="ignore"):
                values = shift * np.expm1(np.log1p(power * ratios) / power if power else ratios)
            x[..., j] = np.copysign(values, y[..., j])
        return x


def _transform_magnitudes(
    x: NumPyArray | float, power: NumPyArray | float, shift: NumPyArray | float
) -> NumPyArray:
    power = np.maximum(power, _LOGARITHM_POWER)
    return shift * (np.expm1(power * np.log1p(np.divide(x, shift))) / power)


def compute_log_slopes(
    x: NumPyArray, power: NumPyArray | float, shift: float, step: float
) -> NumPyArray:
    """Compute the log of the mean of dy/dx over [x − step/2, x + step/2]; 0 where `x` is NaN."""
    starts = np.fmax(abs(x) - step / 2, 0)
    with np.errstate(over="ignore"):
        log_slopes = (power - 1) * np.log1p(starts / shift)
    if not step:
        return log_slopes
    # Subtracting y at the two ends would cancel for a large x. The interval of 0 is symmetric.
    widths = np.where(starts > 0, step, step / 2)
    corrections = np.log(_transform_magnitudes(widths, power, shift + starts) / widths)
    return np.where(np.isnan(x), 0.0, log_slopes + corrections)


def transform_column(
    x: NumPyArray, power: NumPyArray | float, shift: float, step: float
) -> tuple[NumPyArray, NumPyArray]:
    """Compute y and the result of `compute_log_slopes`. `power` broadcasts against `x`."""
    with np.errstate(over="ignore"):
        values = _transform_magnitudes(abs(x), power, shift)
    return values * np.sign(x), compute_log_slopes(x, power, shift, step)
