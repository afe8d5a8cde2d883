"""Densities and posterior probabilities of rows (..., d) that broadcast against the parameters.

No function here reads array values on the host, so autodiff and compilers can trace them.
"""

from collections.abc import Callable

from .._backend import Array, Backend, TracingBackend
from .._model.parameters import LOG_2PI
from .parameters import DistributionParameters

_MAX_LOG_DENSITY_RATIO = 40.0
"""Bounds the derivative at a weight of 0, so that its sum over rows is finite in float32."""


def map_columns(
    backend: Backend, function: Callable[[Array, Array], Array], matrices: Array, vectors: Array
) -> Array:
    """Apply `function(matrices, columns)` to `vectors` (..., k, d), and return (..., k, r).

    `function` maps columns (..., k, d, m) to (..., k, r, m). The leading axes along which
    `matrices` (..., k, p, d) is shared become the columns, so that no matrix is repeated.
    """
    xp, n_axes = backend.xp, max(matrices.ndim - 3, vectors.ndim - 2)
    matrix_shape = (1,) * (n_axes + 3 - matrices.ndim) + tuple(matrices.shape)
    vector_shape = (1,) * (n_axes + 2 - vectors.ndim) + tuple(vectors.shape)
    batch_axes = [axis for axis in range(n_axes) if matrix_shape[axis] != 1]
    shared_axes = [axis for axis in range(n_axes) if matrix_shape[axis] == 1]
    order = [*batch_axes, n_axes, n_axes + 1, *shared_axes]
    columns = xp.permute_dims(xp.reshape(vectors, vector_shape), tuple(order))
    result = function(
        xp.reshape(matrices, (*[matrix_shape[axis] for axis in batch_axes], *matrix_shape[-3:])),
        xp.reshape(columns, (*columns.shape[: len(batch_axes) + 2], -1)),
    )
    result = xp.reshape(result, (*result.shape[:-1], *[vector_shape[axis] for axis in shared_axes]))
    return xp.permute_dims(result, tuple(order.index(axis) for axis in range(n_axes + 2)))


def _compute_deviances_from_covariances(
    backend: TracingBackend, model: DistributionParameters, offsets: Array
) -> Array:
    """Compute the squared distances plus log|Σ|, for one use of each dense or diagonal Σ."""
    xp, covariances = backend.xp, model.covariances
    if not model.structure.is_dense:
        return xp.sum(offsets * (offsets / covariances) + xp.log(covariances), axis=-1)

    def compute_column_distances(lower: Array, columns: Array) -> Array:
        return backend.sum_squares(backend.solve_lower_triangular(lower, columns))[..., None, :]

    lower, pivots = backend.compute_cholesky(covariances)
    distances = map_columns(backend, compute_column_distances, lower, offsets)[..., 0]
    return distances + 2 * xp.sum(xp.log(pivots), axis=-1)


def _compute_squared_distances(backend: Backend, model: DistributionParameters, X: Array) -> Array:
    structure, offsets = model.structure, X[..., None, :] - model.means
    if not structure.has_correlations:
        whitened = offsets * model.precisions_cholesky
        return backend.dot_rows(whitened, whitened)

    def compute_column_distances(factors: Array, columns: Array) -> Array:
        return structure.compute_squared_mahalanobis(backend, factors, columns)[..., None, :]

    return map_columns(backend, compute_column_distances, model.precisions_cholesky, offsets)[
        ..., 0
    ]


def compute_distances(backend: Backend, model: DistributionParameters, X: Array) -> Array:
    """Compute the Mahalanobis distances (..., k)."""
    return compute_safe_sqrt(backend, _compute_squared_distances(backend, model, X))


def compute_safe_sqrt(backend: Backend, values: Array) -> Array:
    """Compute the square root, with a gradient of 0 instead of NaN where `values` is 0."""
    is_zero = backend.cast(values == 0, values.dtype)
    return backend.xp.sqrt(values + is_zero) * (1 - is_zero)


def compute_component_log_densities(
    backend: Backend, model: DistributionParameters, X: Array
) -> Array:
    """Compute each component's log-density (..., k), without its weight."""
    if model.precisions_cholesky is None:
        assert isinstance(backend, TracingBackend)
        offsets = X[..., None, :] - model.means
        deviances = _compute_deviances_from_covariances(backend, model, offsets)
    else:
        log_diagonals = model.structure.compute_log_diagonal(backend, model.precisions_cholesky)
        distances = _compute_squared_distances(backend, model, X)
        deviances = distances - 2 * backend.xp.sum(log_diagonals, axis=-1)
    return -0.5 * (deviances + X.shape[-1] * LOG_2PI)


def compute_scaled_joint(
    backend: Backend, model: DistributionParameters, X: Array
) -> tuple[Array, Array]:
    """Compute weight · density / exp(shift), as (..., k), and the shift (...,) of each row.

    The result is linear in the weights, so its gradient is also correct at a weight of 0.
    """
    xp, log_densities = backend.xp, compute_component_log_densities(backend, model, X)
    weights = backend.detach(model.weights)
    min_normal = 2.0 ** (-126 if weights.dtype == xp.float32 else -1022)
    # A subnormal weight counts as 0, since its reciprocal, the gradient, could overflow.
    is_zero = backend.cast(weights < min_normal, weights.dtype)
    log_joint = backend.detach(log_densities) + xp.log(weights + is_zero)
    shift = xp.max(log_joint - is_zero / min_normal, axis=-1, keepdims=True)
    shift = xp.maximum(shift, xp.full_like(shift, -1 / min_normal))  # finite if distances overflow
    # Only the exponent of a component with a weight of 0 can reach this bound.
    exponents = log_densities - xp.maximum(shift, log_joint - _MAX_LOG_DENSITY_RATIO)
    return model.weights * xp.exp(exponents), shift[..., 0]


def compute_log_density(backend: Backend, model: DistributionParameters, X: Array) -> Array:
    """Compute the log-density (...,) of the mixture."""
    joint, shift = compute_scaled_joint(backend, model, X)
    return backend.xp.log(backend.xp.sum(joint, axis=-1)) + shift


def compute_responsibilities(backend: Backend, model: DistributionParameters, X: Array) -> Array:
    """Compute the posterior probability (..., k) of each component."""
    xp = backend.xp
    # Beyond `limit`, squares would overflow and only the row's direction matters.
    limit = 1e12 if X.dtype == xp.float32 else 1e100
    excess = xp.max(xp.abs(backend.detach(X)), axis=-1, keepdims=True) / limit
    joint, _ = compute_scaled_joint(
        backend, model, X / xp.where(excess > 1, excess, xp.ones_like(excess))
    )
    return joint / xp.sum(joint, axis=-1, keepdims=True)
