"""A variance floor for columns of whole numbers, in their transformed units.

A count stands for an interval of width 1, so its density approximates its probability. The density
of a component that is narrower than that interval sums to more than 1 over the integers, and would
dominate every criterion.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.dataset import Dataset
from ..._em.plan import FitPlan
from ..._fit.settings import Extension, FitSettings
from ..._regularization.terms import VarianceFloor
from .box_cox import BoxCox, compute_log_slopes

_KNOT_COUNT = 16

_MIN_COUNT_VARIANCE = 1 / 3
"""A Gaussian density with the variance v sums to at most about 1 + 2·exp(−2π²v) over the integers:
1.003 for this value, but 1.38 for the variance 1/12 of a uniform rounding error. The curvature of a
transform adds about 0.01."""


class _CountFloor(VarianceFloor):
    """The floor of one data set. The last `_KNOT_COUNT` entries of `values` and `variances` are
    ascending knots, between which the log-floor is linear in a component's mean."""

    def compute_floors(self, backend: Backend, means: Array, variances: Array) -> Array:
        xp = backend.xp
        tie_floor = VarianceFloor(
            self.values[..., :-_KNOT_COUNT], self.variances[..., :-_KNOT_COUNT], self.minimum
        )
        knots, floors = self.values[..., -_KNOT_COUNT:], self.variances[..., -_KNOT_COUNT:]
        logs, gaps = xp.log(xp.where(floors > 0, floors, 1.0)), knots[..., 1:] - knots[..., :-1]
        fractions = (means[..., None] - knots[..., :-1]) / xp.where(gaps > 0, gaps, 1.0)
        fractions = xp.where(fractions > 0, xp.where(fractions < 1, fractions, 1.0), 0.0)
        increments = (logs[..., 1:] - logs[..., :-1]) * fractions
        return xp.maximum(
            floors[..., 0] * xp.exp(xp.sum(increments, axis=-1)),
            tie_floor.compute_floors(backend, means, variances),
        )


@dataclass(frozen=True, eq=False)
class CountColumns(Extension):
    """Keeps each component's variance above `_MIN_COUNT_VARIANCE`, in the original units."""

    knots: NumPyArray
    """(`_KNOT_COUNT`, d): transformed values that span each column."""
    variances: NumPyArray
    """The floors at `knots`; 0 in a column that is constant or not whole."""

    @classmethod
    def from_rows(cls, x: NumPyArray, transform: BoxCox) -> Self:
        """Build the extension for the untransformed rows `x` (n, d)."""
        low, high, shifts = np.nanmin(x, axis=0), np.nanmax(x, axis=0), transform.shifts
        ranges = (high - low) * transform.steps
        knots = low + shifts * np.expm1(np.linspace(0, np.log1p(ranges / shifts), _KNOT_COUNT))
        slopes = np.exp(list(map(compute_log_slopes, knots.T, *transform))).T
        variances = np.where(ranges > 0, slopes**2 * _MIN_COUNT_VARIANCE, 0.0)
        return cls(transform.transform_rows(knots)[0], variances)

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        build_default_floor = plan.regularizer.build_floor

        def build_floor(data: Dataset, dequantize: bool, correlated: bool) -> VarianceFloor | None:
            floor, backend = build_default_floor(data, dequantize, correlated), data.backend
            if floor is None or dequantize or data.is_reduced:  # no ties, or a search's own floor
                return floor
            knots = data.convert_points(self.knots[None]).mT
            variances = backend.from_host(self.variances.T[None])
            return _CountFloor(
                backend.xp.concat([floor.values, knots], axis=2),
                backend.xp.concat([floor.variances, variances], axis=2),
                floor.minimum,
                floor.slopes,
            )

        return plan.replace_regularizer(build_floor=build_floor)
