"""Validation of `measurement_cov`, and the summary of it that a fit needs.

A block stores it as variances (g, m, d) or as matrices (g, m, d, d). Its values at missing entries
of X are ignored.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, Backend, NumPyArray, as_array, has_sharded_rows
from ..._columns import align_features, get_column_labels
from ..._dataset.blocks import Block, Call, Task
from ..._dataset.row_source import Rows

MEASUREMENT_COV = "measurement_cov"
"""The key of the measurement covariances in `Block.extras`."""

_CORRELATION_TOLERANCE = 1e-6
"""Allowed error in a correlation, as in a matrix that was stored in float32."""
_VIOLATION_MESSAGES = (
    "is masked, NaN or infinite where X has a value. For a value that was not measured, put "
    "NaN in X and pass missing='marginalize'",
    "has a negative variance. Pass squared standard errors",
    "is not symmetric. Fill in both triangles of each matrix",
    "is not positive semi-definite. Check that its correlations are possible together, and that "
    "they were multiplied by both standard errors",
)


class MeasurementCovInfo(NamedTuple):
    """A summary of the measurement covariances of one data set."""

    correlated: bool
    """Whether they are matrices instead of variances."""
    min_variances: NumPyArray
    """(d,): the smallest variance in each column."""
    has_error: NumPyArray
    """(d,): whether a column has any positive measurement variance."""


def _format_shape_hint(shape: tuple[int, ...], n: int, d: int) -> str:
    if shape == (n,) and d == 1:
        return " Try np.asarray(measurement_cov)[:, None]."
    if shape in ((), (d,), (1, d), (d, d), (1, d, d)):
        full_shape = (n, d) if shape in ((), (d,), (1, d)) else (n, d, d)
        return f" If all rows have this error, pass np.broadcast_to(measurement_cov, {full_shape})."
    return ""


def check_y_is_not_measurement_cov(y: Any, measurement_cov: Any) -> None:
    """Raise if `y` has the shape of measurement covariances, which astroML takes positionally."""
    shape = tuple(getattr(y, "shape", ()))
    if isinstance(y, list | tuple) and y and isinstance(y[0], list | tuple | np.ndarray):
        shape = (len(y), *np.array(y[0], dtype=object).shape)
    if measurement_cov is None and len(shape) == 3 and shape[1] == shape[2]:
        raise ValueError(
            f"The second argument, y, is ignored, but its shape {shape} is that of measurement "
            "errors. Pass them by keyword, as measurement_cov=..., or omit y."
        )


def align_measurement_cov(values: Any, columns: list[str] | None) -> Any:
    """Reorder a frame of variances, or a list of frames of covariances, like the `columns` of X.

    A frame of variances may have labels of its own, such as "a_err", which match by position.
    """
    if columns is None:
        return values
    labels = get_column_labels(values)
    if labels is None:
        is_square = isinstance(values, list | tuple)
        return align_features(values, MEASUREMENT_COV, columns, True) if is_square else values
    is_misplaced = (
        label != column and label in columns for label, column in zip(labels, columns, strict=False)
    )
    return align_features(values, MEASUREMENT_COV, columns) if any(is_misplaced) else values


def validate_measurement_cov_shape(values: Any, X: Array) -> Array | None:
    """Convert the optional `measurement_cov` of `X` to an array, and validate its shape."""
    if values is None:
        return None
    measurement_cov = as_array(values, "measurement_cov", keep_sharding=has_sharded_rows(X))
    (n, d), shape = X.shape, tuple(measurement_cov.shape)
    if shape[1:] not in ((d,), (d, d)) or (shape[0] != n and np.isfinite(shape[0] + n)):
        raise ValueError(
            f"measurement_cov must hold variances of shape ({n}, {d}) or matrices of shape "
            f"({n}, {d}, {d}), one for each row of X, but has shape {shape}."
            f"{_format_shape_hint(shape, n, d)}"
        )
    return measurement_cov


def get_measurement_variances(backend: Backend, measurement_cov: Array) -> Array:
    """Return the variances (g, m, d): `measurement_cov` itself, or its diagonals."""
    return (
        measurement_cov
        if measurement_cov.ndim == 3
        else backend.xp.linalg.diagonal(measurement_cov)
    )


def extract_measurement_cov(backend: Backend, block: Block) -> Array:
    """Return the first data set's covariances as (d, m) or (d, d, m), with 0 at missing entries."""
    xp, measurement_cov = backend.xp, block.extras[MEASUREMENT_COV]
    observed_mask = (~xp.isnan(block.x))[0, ...].mT
    if measurement_cov.ndim == 3:
        return backend.copy(xp.where(observed_mask, measurement_cov[0, ...].mT, 0.0))
    matrices = backend.copy(xp.permute_dims(measurement_cov[0, ...], (1, 2, 0)))
    return xp.where(observed_mask[:, None, :] & observed_mask, matrices, 0.0)


def _is_indefinite(backend: Backend, correlations: Array) -> Array:
    """Test each matrix of `correlations` (d, d, m) for a nonpositive pivot. The result is (m,)."""
    d = correlations.shape[0]
    schur_complement = correlations + (d * _CORRELATION_TOLERANCE) * backend.eye(d)[..., None]
    is_positive_definite = schur_complement[0, 0, :] > 0
    for _ in range(d - 1):
        column = schur_complement[1:, 0, :]
        schur_complement = schur_complement[1:, 1:, :] - column[:, None, :] * (
            column / schur_complement[0, 0, :]
        )
        is_positive_definite = is_positive_definite & (schur_complement[0, 0, :] > 0)
    return ~is_positive_definite


def _summarize_measurement_cov_block(backend: Backend, block: Block) -> Array:
    """Summarize a block in one vector.

    It holds the row count, the first row index of each violation, and each column's minimum and
    maximum measurement variance.
    """
    xp, measurement_cov, m = backend.xp, extract_measurement_cov(backend, block), block.x.shape[1]
    included_mask = (~xp.isnan(block.x))[0, ...].mT
    variances = xp.where(
        included_mask,
        get_measurement_variances(backend, block.extras[MEASUREMENT_COV])[0, ...].mT,
        0.0,
    )
    violations = [xp.any(~xp.isfinite(xp.reshape(measurement_cov, (-1, m))), axis=0)]
    violations.append(xp.any(variances < 0, axis=0))
    if measurement_cov.ndim == 3:
        standard_errors = xp.sqrt(variances)
        correlations = xp.where(
            measurement_cov == 0,
            0.0,
            measurement_cov / standard_errors[:, None, :] / standard_errors,
        )
        asymmetry = xp.abs(correlations - xp.permute_dims(correlations, (1, 0, 2)))
        violations += [
            xp.any(asymmetry > 2 * _CORRELATION_TOLERANCE, axis=(0, 1)),
            _is_indefinite(backend, correlations),
        ]
    first_indices = xp.min(
        xp.where(
            xp.stack(violations),
            backend.cast(backend.arange(m), backend.accumulation_dtype),
            xp.inf,
        ),
        axis=1,
    )
    if block.weights is not None:
        included_mask = included_mask & (block.weights > 0)
    min_variances = xp.min(xp.where(included_mask, variances, xp.inf), axis=1)
    return xp.concat(
        [backend.full((1,), float(m)), first_indices, min_variances, xp.max(variances, axis=1)]
    )


def validate_measurement_cov_values(
    rows: Rows, shape: tuple[int, ...], first_row: int = 0
) -> MeasurementCovInfo | None:
    """Validate and summarize measurement covariances of this `shape`; return None if all are 0.

    An error message gives the index of the first invalid row, offset by `first_row`.
    """
    backend, d, correlated = rows.thread_pool.backend, shape[1], len(shape) == 3
    block_summaries = rows.collect(
        Task(
            Call(_summarize_measurement_cov_block),
            48 * d * (d if correlated else 1),
            min_block_rows=1,
        )
    )
    if not block_summaries:
        return None
    summaries = backend.to_host(backend.xp.stack(block_summaries)).astype(float)
    lengths, first_indices, min_variances, max_variances = np.split(
        summaries, [1, -2 * d, -d], axis=1
    )
    first_indices = (first_indices + lengths.cumsum(axis=0) - lengths).min(axis=0)
    if first_indices.min() < np.inf:
        row_index, violation = (
            first_row + int(first_indices.min()),
            _VIOLATION_MESSAGES[first_indices.argmin()],
        )
        raise ValueError(f"Row {row_index} of measurement_cov {violation}.")
    has_error = max_variances.max(axis=0) > 0
    return (
        MeasurementCovInfo(correlated, min_variances.min(axis=0), has_error)
        if has_error.any()
        else None
    )
