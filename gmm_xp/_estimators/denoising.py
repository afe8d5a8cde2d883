"""The arguments and results of `denoise`."""

from typing import Any

import numpy as np

from .._backend import (
    NUMPY,
    Array,
    NumPyArray,
    as_array,
    get_backend,
    is_lazy,
    move_array,
    reshape_array,
    shard_like,
)
from .._columns import align_features, get_column_labels
from .._dataset.validation import name_columns_in_errors
from .._distribution.denoising import compute_posterior_moments
from .._validation import to_finite_array
from .capabilities import Feature, check_combination
from .mixture_estimator import MixtureEstimator


def _is_shared(errors: Array, n: float, d: int) -> bool:
    """Test whether `errors` is one error for all rows. `n` is NaN for an unknown row count."""
    shape = tuple(errors.shape)
    if shape == (n, d) == (d, d) and d > 1:
        values = move_array(errors.compute() if is_lazy(errors) else errors, NUMPY)
        if np.allclose(values, values.T, atol=0):
            raise ValueError(
                f"measurement_cov of shape {shape} is ambiguous, because it is symmetric and X has "
                f"{d} rows. Pass shape (1, {d}, {d}) for one matrix shared by all rows, or "
                f"diagonal matrices of shape ({d}, {d}, {d}) for one error per row."
            )
    if shape in ((n, d), (n, d, d)):
        return False
    if shape in ((), (d,), (d, d), (1, d), (1, d, d)):
        return True
    if shape[1:] in ((d,), (d, d)) and np.isnan(shape[0] + n):
        return False
    raise ValueError(
        f"measurement_cov must have shape (), ({d},) or ({d}, {d}) for one error shared by all "
        f"rows, or ({n}, {d}) or ({n}, {d}, {d}) for one error per row. Got shape {shape}."
    )


def _convert_shared_cov(errors: Any, d: int) -> NumPyArray:
    """Convert a shared error to variances (d,) or a matrix (d, d)."""
    values = to_finite_array(errors, "measurement_cov")
    if values.ndim < 2:
        return np.broadcast_to(values, (d,))
    return values[0] if values.shape[0] == 1 else values


def _unpack_moments(moments: Array, d: int) -> tuple[Array, Array]:
    """Split `moments` (n, d + d²) into means (n, d) and covariances (n, d, d)."""
    if is_lazy(moments):  # Dask cannot reshape an array of unknown length
        chunks = (moments.chunks[0], (d,), (d,))
        return moments[:, :d], moments[:, d:].map_blocks(
            reshape_array, (-1, d, d), new_axis=2, chunks=chunks, dtype=moments.dtype
        )
    backend = get_backend(moments)
    with backend.apply_settings():
        # Copy the means, so that they do not keep the covariances in memory.
        return backend.copy(moments[:, :d]), reshape_array(moments[:, d:], (-1, d, d))


def denoise_rows(
    model: MixtureEstimator, X: Any, measurement_cov: Any, return_cov: bool
) -> Array | tuple[Array, Array]:
    """Implement `GaussianMixture.denoise`."""
    predictor, matrix = model._get_derived_state()["predictor"], model._check_predict_input(X)
    check_combination(Feature.MEASUREMENT_COV, *model._list_features(fitted=True))
    if measurement_cov is None:
        raise ValueError("denoise requires measurement_cov, the error covariance of the rows.")
    if not isinstance(return_cov, bool | np.bool_):
        raise ValueError(f"return_cov must be True or False, got {return_cov!r}.")
    errors, d = as_array(measurement_cov, "measurement_cov"), matrix.shape[1]
    if is_lazy(matrix) and np.isnan(matrix.shape[0]) and errors.shape == (d, d):
        matrix = matrix.copy().compute_chunk_sizes()  # the row count decides what `errors` means
    row_covs = shared_cov = None
    if _is_shared(errors, *matrix.shape):
        if columns := model._get_column_names(X):
            is_square = errors.shape[-2:] == (d, d)
            measurement_cov = align_features(measurement_cov, "measurement_cov", columns, is_square)
        shared_cov = _convert_shared_cov(measurement_cov, d)
    else:
        row_covs = model._check_measurement_cov(measurement_cov, X, matrix)
    with name_columns_in_errors(get_column_labels(X)):
        moments = compute_posterior_moments(
            predictor,
            matrix,
            model._build_options(),
            row_covs=row_covs,
            shared_cov=shared_cov,
            return_cov=bool(return_cov),
        )
    if not return_cov:
        return shard_like(moments, X, 1)
    means, covariances = _unpack_moments(moments, d)
    return shard_like(means, X, 1), shard_like(covariances, X, 1)
