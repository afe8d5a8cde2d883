"""Find linearly dependent columns, such as a total or the last column of a one-hot encoding."""

from typing import NamedTuple

import numpy as np

from .._backend import NUMPY, Array, Backend, NumPyArray
from .._dataset.blocks import Block
from .._dataset.dataset import Dataset, cache_on_dataset
from .._dataset.sampling import sample_rows
from .column_profile import get_column_profile
from .duplicate_rows import mark_duplicate_rows

_RELATIVE_RIDGE, _MIN_RIDGE_FRACTION = 1e-6, 0.9
"""The ridge added to each variance, relative to the column's scale, as for a singular covariance. A
column is dependent if the ridge then exceeds this fraction of its conditional variance."""
_ROUNDING_RIDGE_FACTOR, _MAX_RELATIVE_RIDGE = 1.5, 1e-2
"""A rounded column also gets this factor times its squared step, which allows for twice the
rounding variance. That term is capped at this fraction of the scale, or every binary column would
be dependent."""
_MAX_COLUMNS = 512
"""With more columns, the check could cost more than a diagonal fit. It is also skipped if there are
too few rows to identify many relations."""
_MIN_RESIDUAL_DOF = 5
"""Any m rows satisfy some relation among m columns. Ruling out chance takes this many more rows."""
_MIN_TERM_FRACTION = 1e-3
"""A column is in a relation if its term exceeds this fraction of the dependent column's spread."""


class LinearRelations(NamedTuple):
    """The linear relations among the columns of one data set, as NumPy arrays."""

    columns: NumPyArray
    """(d,): mask of the dependent columns. It excludes constant columns."""
    slopes: NumPyArray
    """(d, d): `row @ slopes + intercepts` recomputes the dependent columns from the others."""
    intercepts: NumPyArray
    residual_variances: NumPyArray
    """(d,): the residual variance of each relation, which is due to rounding."""
    covariance: NumPyArray

    def compute_conditional_variances(self, ridge: NumPyArray) -> NumPyArray:
        """Compute each column's variance (d,) given the preceding ones, after adding `ridge`.

        The dependent columns are ordered last.
        """
        order = self.columns.argsort(kind="stable")
        regularized = (self.covariance + np.diag(ridge))[order][:, order]
        return (NUMPY.compute_inverse_cholesky(regularized).diagonal() ** -2)[order.argsort()]


@cache_on_dataset
def find_linear_relations(data: Dataset) -> list[LinearRelations | None]:
    """Find the collinear columns of each data set, from its complete rows.

    Of the columns in a relation, the one with most missing values is dependent, or else the last.
    """
    if 1 < data.n_features <= min(2 * data.max_n_rows, _MAX_COLUMNS):
        return _find_relations(data)
    return [None] * data.n_datasets


class _CompleteRows(NamedTuple):
    """The rows of a sample that have no missing values, unweighted and on the device."""

    mask: Array
    """(g, m, 1): 1 for a complete row, and 0 for any other."""
    offsets: Array
    """(g, m, d): x − `means` for a complete row, and 0 for any other."""
    means: Array
    """(g, 1, d)."""
    covariances: Array


def _center_complete_rows(backend: Backend, block: Block, center: Array) -> _CompleteRows:
    xp, offsets = backend.xp, block.x - center[:, None, :]
    is_complete = xp.all(~xp.isnan(offsets), axis=2, keepdims=True)
    is_complete = (
        is_complete if block.weights is None else is_complete & (block.weights[..., None] > 0)
    )
    mask, offsets = (
        backend.cast(is_complete, backend.accumulation_dtype),
        xp.where(is_complete, offsets, 0.0),
    )
    n = xp.sum(mask, axis=1, keepdims=True)
    shift = mask.mT @ offsets / n
    offsets = (offsets - shift) * mask
    return _CompleteRows(mask, offsets, center[:, None, :] + shift, offsets.mT @ offsets / n)


def _find_dependent_columns(data: Dataset, covariances: NumPyArray) -> NumPyArray:
    """Mask (g, d) the columns that depend on preceding ones, in order of increasing missingness."""
    backend, profile, order = (
        data.backend,
        get_column_profile(data),
        (-data.observed_fraction[0]).argsort(kind="stable"),
    )
    scale, step = (
        backend.to_host(array)[:, order] for array in (profile.scale, profile.min_difference)
    )
    # The larger ridge alone would bias the regression, and could hide an exact relation.
    base_ridge, rounding_ridge = (
        _RELATIVE_RIDGE * scale,
        np.minimum(_ROUNDING_RIDGE_FACTOR * step**2, _MAX_RELATIVE_RIDGE * scale),
    )
    ridges = (
        [base_ridge, base_ridge + rounding_ridge]
        if (rounding_ridge > base_ridge).any()
        else [base_ridge]
    )
    ridge = np.array(ridges, float)[:, :, None, :]
    regularized = covariances[:, order[:, None], order] + ridge * NUMPY.eye(order.size)
    # Column j of a factor is proportional to minus the regression of j on the preceding columns.
    precisions_cholesky = NUMPY.compute_inverse_cholesky(regularized)
    return (
        (ridge @ (precisions_cholesky * precisions_cholesky)).max(axis=(0, 2)) > _MIN_RIDGE_FRACTION
    )[:, order.argsort()]


def _fit_regressions(
    covariance: NumPyArray, is_dependent: NumPyArray, is_independent: NumPyArray
) -> NumPyArray:
    """Regress the dependent columns on the independent ones. Other entries of (d, d) are 0."""
    slopes, submatrix_index = np.zeros_like(covariance), np.ix_(is_independent, is_dependent)
    if is_dependent.any():
        scales = np.sqrt(covariance.diagonal()[is_independent, None])
        correlations = covariance[np.ix_(is_independent, is_independent)] / scales / scales.T
        slopes[submatrix_index] = (
            np.linalg.lstsq(correlations, covariance[submatrix_index] / scales)[0] / scales
        )
    return slopes


def _count_supporting_rows(
    backend: Backend,
    duplicates: Block,
    rows: _CompleteRows,
    medians: Array,
    slopes: Array,
    predictor_mask: Array,
) -> tuple[Array, Array, Array]:
    """Return the distinct row count (g, 1), and each relation's support and squared error (g, d).

    Two rare binary columns can coincide by chance, so a row supports a relation only if it differs
    from the median in at least one of the relation's predictors.
    """
    xp = backend.xp
    duplicate_weights: Array = duplicates.weights
    distinct_mask = rows.mask * backend.cast(
        duplicate_weights[..., None] == 0, backend.accumulation_dtype
    )
    off_median_mask = backend.cast(duplicates.x != medians[:, None, :], backend.accumulation_dtype)
    n_supporting = xp.sum(
        distinct_mask
        * backend.cast(off_median_mask @ predictor_mask > 0, backend.accumulation_dtype),
        axis=1,
    )
    errors = rows.offsets - rows.offsets @ slopes
    return xp.sum(distinct_mask, axis=1), n_supporting, xp.sum(errors * errors, axis=1)


def _find_relations(data: Dataset) -> list[LinearRelations | None]:
    backend, block, profile = data.backend, sample_rows(data), get_column_profile(data)
    rows = backend.jit_compile(_center_complete_rows)(backend, block, profile.center)
    covariances, is_varying = (
        np.asarray(backend.to_host(rows.covariances), float),
        backend.to_host(data.variances) > 0,
    )
    relations: list[LinearRelations | None] = [None] * len(is_varying)
    if not (is_dependent := _find_dependent_columns(data, covariances) & is_varying).any():
        return relations
    is_independent, n = (
        is_varying & ~is_dependent,
        backend.to_host(backend.xp.sum(rows.mask, axis=1)),
    )
    n_independent = is_independent.sum(axis=1, keepdims=True)
    if not (
        is_dependent := is_dependent & (n_independent > 0) & (n - n_independent > _MIN_RESIDUAL_DOF)
    ).any():
        return relations
    slopes = np.array(list(map(_fit_regressions, covariances, is_dependent, is_independent)))
    scales = np.sqrt(covariances.diagonal(0, 1, 2))
    is_predictor = abs(slopes) * scales[..., None] > _MIN_TERM_FRACTION * scales[:, None, :]
    args = profile.median, backend.from_host(slopes), backend.from_host(is_predictor.astype(float))
    support = backend.jit_compile(_count_supporting_rows)(
        backend, mark_duplicate_rows(data, block), rows, *args
    )
    n_distinct, n_supporting, squared_errors = map(backend.to_host, support)
    residual_dof = np.minimum(n_distinct - n_independent, n_supporting - is_predictor.sum(axis=1))
    is_confirmed, means = (
        is_dependent & (residual_dof > _MIN_RESIDUAL_DOF),
        backend.to_host(rows.means)[:, 0, :],
    )
    for i in np.flatnonzero(is_confirmed.any(axis=1)):
        transform = np.where(is_confirmed[i], slopes[i], np.eye(data.n_features))
        residual_variances = np.where(
            is_confirmed[i], squared_errors[i] / (n[i] - n_independent[i] - 1), 0.0
        )
        relations[i] = LinearRelations(
            is_confirmed[i],
            transform,
            means[i] - means[i] @ transform,
            residual_variances,
            covariances[i],
        )
    return relations
