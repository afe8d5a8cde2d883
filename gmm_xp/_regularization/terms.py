"""The three terms that regularize an M-step: a ridge, shrinkage and a variance floor."""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend
from .._dataset.dataset import ColumnProfile, Dataset
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models
from .._preprocessing.collinearity import find_linear_relations
from .._preprocessing.column_profile import get_column_profile


class Ridge(NamedTuple):
    """The diagonal term that keeps covariances positive definite. Each field is (B, d).

    A feature gets the larger of `absolute`, and `relative` times the component's variance, which is
    just above the rounding error. Without the relative term, one component on a few extreme
    outliers would need an absolute amount that dominates all other components' variances.
    """

    absolute: Array
    relative: Array

    def compute_amounts(self, backend: Backend, variances: Array) -> Array:
        """Compute the ridge (B, k, d) of components with these `variances` (B, k, d)."""
        return backend.xp.maximum(self.absolute[:, None, :], self.relative[:, None, :] * variances)


class Shrinkage(NamedTuple):
    """Pseudo-observations that pull each covariance toward a target."""

    counts: Array
    """(B, k): their weight; 0 for maximum likelihood."""
    scatter: Array
    """The target covariances times `counts`."""
    leverage: Array
    """(B, 1): the weight of one observation in the targets."""
    min_counts: Array
    """(B, k): keeps the mixing weight of a shrunk component from decaying to 0."""
    taper: Array
    """(B, k): the fraction of the empirical Bayes intensity that is applied."""

    def compute_log_prior(self, backend: Backend, parameters: MixtureParameters) -> Array:
        """Compute the log-likelihood (B,) of the pseudo-observations, up to a constant."""
        xp, structure = backend.xp, parameters.structure
        traces = structure.compute_product_trace(
            backend, structure.compute_precisions(parameters.precisions_cholesky), self.scatter
        )
        log_determinants = xp.sum(parameters.compute_log_cholesky_diagonals(backend), axis=-1)
        return xp.sum(self.counts * log_determinants - traces / 2, axis=1)


class Regularization(NamedTuple):
    """The terms that differ between the models of a batch."""

    ridge: Ridge | None = None
    shrinkage: Shrinkage | None = None


class VarianceFloor(NamedTuple):
    """The minimum variance of a component that lies on tied values, for g data sets."""

    values: Array
    """(g, d, v): each column's most frequent values."""
    variances: Array
    """(g, d, v): the floor for a component whose rows all have that value."""
    minimum: Array
    """(g, d): the floor for every component."""
    slopes: Array | None = None
    """(g, d, d): a row times this has its collinear columns recomputed from the others."""

    def compute_floors(self, backend: Backend, means: Array, variances: Array) -> Array:
        """Compute the floors (B, k, d) of components with these `means` and `variances`.

        By Cantelli's inequality, at most the fraction s² / (s² + δ²) of a component's rows have a
        value that is δ from its mean. A value's floor fades as that fraction falls to one half.
        """
        xp = backend.xp
        values, floors, minimum = (
            broadcast_to_models(backend, a, means.shape[0])[:, None, ...] for a in self[:3]
        )
        squared_offsets = (means[..., None] - values) ** 2
        variances = xp.abs(variances)[..., None] + 1e-3 * floors
        floors = floors * ((variances - squared_offsets) / (variances + squared_offsets))
        return xp.maximum(xp.max(xp.where(floors > 0, floors, 0.0), axis=3), minimum)

    def _pool_floors(self, backend: Backend, floors: Array) -> Array:
        return backend.xp.min(floors, axis=2, keepdims=True)

    def raise_covariances(
        self,
        backend: Backend,
        statistics: SufficientStatistics,
        covariances: Array,
        variances: Array | None = None,
    ) -> Array:
        """Raise each feature's conditional variance, given the other features, to its floor.

        `variances` are the marginal variances, if those are not the diagonals of `covariances`.
        """
        xp, structure = backend.xp, statistics.structure
        conditional_variances = structure.diagonal(backend, covariances)
        floors = self.compute_floors(
            backend, statistics.means, conditional_variances if variances is None else variances
        )
        if structure.is_tied:
            floors = xp.max(floors, axis=1, keepdims=True)
        if structure.is_spherical:  # a spherical covariance collapses only in all features at once
            floors = self._pool_floors(backend, floors)
            conditional_variances = xp.mean(conditional_variances, axis=2, keepdims=True)
        slopes, margins = None, 1e-3 * floors
        if structure.is_dense:
            if self.slopes is not None:  # no variance is conditioned on a collinear column
                slopes = broadcast_to_models(backend, self.slopes, covariances.shape[0])[
                    :, None, ...
                ]
                is_independent = structure.diagonal(backend, slopes) != 0
                margins = xp.where(is_independent, margins, 1e6 * conditional_variances)
            factors = structure.compute_precision_cholesky(
                backend, structure.add_diagonal(backend, covariances, margins)
            )
            precisions = structure.compute_precision_diagonal(backend, factors)
            conditional_variances = xp.where(precisions > 0, 1 / precisions, conditional_variances)
        deficits = xp.where(floors > conditional_variances, floors - conditional_variances, 0.0)
        if slopes is not None:
            return covariances + structure.symmetrize(slopes.mT @ (deficits[..., None] * slopes))
        return structure.add_diagonal(backend, covariances, deficits)


class DequantizationFloor(VarianceFloor):
    """The floor for ranking fits. It takes precedence over a covariance family's constraint."""

    def _pool_floors(self, backend: Backend, floors: Array) -> Array:
        """Apply the highest floor to a sphere, in full only if half of the features share it."""
        xp = backend.xp
        return xp.minimum(
            xp.max(floors, axis=2, keepdims=True), 2 * xp.mean(floors, axis=2, keepdims=True)
        )


def build_variance_floor(data: Dataset, dequantize: bool, correlated: bool) -> VarianceFloor | None:
    """Build the floor from the widths of the tied values; None if there are none.

    With `dequantize`, as for comparing fits, a value of width w has the variance w²/2π of the
    Gaussian whose highest density is 1/w. Otherwise it has w²/n, the variance that one unseen row
    at the distance w would contribute. The bins of a histogram have at least w²/12 in either case.
    For `correlated` features, the floor keeps the relations among collinear columns.
    """
    backend, profile = data.backend, get_column_profile(data)
    if profile.ties is None and not data.is_histogram:
        return None
    n = data.n_effective[: profile.quantization_step.shape[0], None].clip(min=100)
    divisors = backend.from_host(np.full(n.shape, 2 * math.pi) if dequantize else n)
    floor = backend.jit_compile(_build_floor)(
        backend, profile, data.variances, divisors, data.is_histogram, dequantize
    )
    relations = find_linear_relations(data) if correlated and data.is_exact else []
    if any(relations):
        slopes = [np.eye(data.n_features) if r is None else r.slopes for r in relations]
        floor = floor._replace(slopes=backend.from_host(np.array(slopes)))
    return DequantizationFloor(*floor) if dequantize else floor


def _build_floor(
    backend: Backend,
    profile: ColumnProfile,
    variances: Array,
    divisors: Array,
    binned: bool,
    dequantize: bool,
) -> VarianceFloor:
    xp, step = backend.xp, profile.min_difference if binned else profile.quantization_step
    minimum = 0 * step if binned else step**2 / divisors
    if binned or dequantize:
        # At step²/4, a Gaussian's densities on a lattice sum to its integral within 2%. A column
        # that has nearly all of its rows on one or two values keeps its own variance.
        lattice_variances = xp.minimum(step**2 / (4 if dequantize else 12), variances / 2)
        minimum = xp.maximum(minimum, lattice_variances)
    if profile.ties is None or binned:
        return VarianceFloor(*(0 * minimum[..., None],) * 2, minimum)
    values, widths = profile.ties
    return VarianceFloor(values, widths * widths / divisors[..., None], minimum)
