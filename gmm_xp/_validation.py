"""Validate external parameters: initial values, priors, `Mixture` arguments and saved files."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._backend import (
    NUMPY,
    Array,
    Backend,
    NumPyArray,
    TracingBackend,
    as_array,
    check_memory,
    get_backend,
    is_lazy,
    move_array,
)
from ._model.families import CovarianceFamily

_SYMMETRY_TOLERANCE = 2e-3
"""The maximum difference between a matrix and its symmetric part, as a correlation."""


def check_shape(array: Array, name: str, shape: tuple[int, ...]) -> None:
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} should have the shape {shape}, but has {tuple(array.shape)}.")


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcast `shapes`. Unlike NumPy's function, `torch.compile` can trace it."""
    result: tuple[int, ...] = ()
    for shape in map(tuple, shapes):
        if not result or not shape or shape == result:
            result = result or shape
            continue
        first, second = (
            (1,) * (max(len(result), len(shape)) - len(s)) + s for s in (result, shape)
        )
        if any(a != b and a != 1 and b != 1 for a, b in zip(first, second, strict=True)):
            raise ValueError(f"The shapes {result} and {shape} don't broadcast.")
        result = tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))
    return result


def get_core_ndims(family: CovarianceFamily) -> tuple[int, ...]:
    """Return the number of axes of each of the family's `fields` that belong to one mixture."""
    if family.structure.is_low_rank:
        return 1, 2, 3, 2
    covariance_ndim = len(family.get_covariance_shape(1, 1))
    return 1, 2, covariance_ndim, covariance_ndim


def _infer_sizes(means: Array) -> tuple[int, int]:
    if means.ndim < 2 or 0 in means.shape:
        raise ValueError(
            "means should have the shape (n_components, n_features), after any batch axes, but "
            f"has {tuple(means.shape)}."
        )
    return means.shape[-2], means.shape[-1]


def _check_batched_shapes(**parameters: tuple[Array, tuple[int, ...]]) -> None:
    """Check that each array ends in its expected shape, and that the leading axes broadcast."""
    batch_shapes = {}
    for name, (array, core_shape) in parameters.items():
        shape = tuple(array.shape)
        if shape[-len(core_shape) :] != core_shape or 0 in shape:
            raise ValueError(
                f"{name} should have the shape {core_shape}, after any batch axes, but has {shape}."
            )
        batch_shapes[name] = shape[: -len(core_shape)]
    try:
        broadcast_shapes(*batch_shapes.values())
    except ValueError:
        raise ValueError(
            f"The batch axes of the parameters don't broadcast: {batch_shapes}."
        ) from None


def check_mixture_shapes(
    family: CovarianceFamily, weights: Array, means: Array, covariances: Array
) -> tuple[int, int]:
    """Check the shapes of a mixture's parameters, and return (n_components, n_features)."""
    k, d = _infer_sizes(means)
    _check_batched_shapes(
        weights=(weights, (k,)),
        means=(means, (k, d)),
        covariances=(covariances, family.get_covariance_shape(k, d)),
    )
    return k, d


def check_factor_shapes(
    weights: Array, means: Array, loadings: Array, specific_variances: Array
) -> tuple[int, int]:
    """Check the shapes of a mixture of factor analyzers, and return (n_components, n_features)."""
    k, d = _infer_sizes(means)
    if tuple(loadings.shape[-3:-1]) != (k, d) or not loadings.shape[-1]:
        raise ValueError(
            f"loadings should have the shape ({k}, {d}, n_factors), with one factor or more, but "
            f"has {tuple(loadings.shape)}."
        )
    _check_batched_shapes(
        weights=(weights, (k,)),
        means=(means, (k, d)),
        loadings=(loadings, (k, d, loadings.shape[-1])),
        specific_variances=(specific_variances, (k, d)),
    )
    return k, d


def check_dense_memory(backend: Backend, k: int, d: int) -> None:
    operation = f"Building {k:,} dense matrices of {d:,} × {d:,}"
    check_memory(
        backend, 3 * 8 * k * d * d, operation, "Use the loadings and the specific variances."
    )


def to_finite_array(values: Any, name: str, shape: tuple[int, ...] | None = None) -> NumPyArray:
    """Convert `values` to a float64 NumPy array, and check its shape and that it is finite."""
    array = as_array(values, name)
    array = move_array(array.compute() if is_lazy(array) else array, NUMPY, np.float64)
    if shape is not None:
        check_shape(array, name, shape)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity; pass finite values.")
    return array


def validate_mixing_weights(values: Any, name: str, k: int, noise: bool = False) -> NumPyArray:
    """Validate mixing weights (k,), and renormalize them to remove rounding error in their sum.

    With `noise`, they may sum to less than 1: the noise component has the remaining weight.
    """
    weights = to_finite_array(values, name, (k,))
    if noise and weights.min() >= 0 and 0 < weights.sum() < 1:
        return weights
    return _normalize_weights(weights, name, _get_weight_tolerance(values))


def _get_weight_tolerance(weights: Any) -> float:
    is_half_precision = str(getattr(weights, "dtype", "")).endswith("float16")  # e.g. from autocast
    return 1e-2 if is_half_precision else 1e-4


def _normalize_weights(weights: NumPyArray, name: str, tolerance: float) -> NumPyArray:
    """Check that `weights` (..., k) sum to 1 within `tolerance`, and remove the difference."""
    sums = weights.sum(axis=-1, keepdims=True)
    errors = abs(sums - 1)
    if weights.min() < 0 or errors.max() > tolerance:
        raise ValueError(
            f"{name} must not be negative and must sum to 1, but the smallest is {weights.min():g} "
            f"and the sum is {sums.flat[errors.argmax()]:g}. Normalize them."
        )
    # Weights that sum to 1 within float64 rounding error are returned unchanged.
    return weights if errors.max() < 1e-15 else weights / sums


def _flatten_batch(family: CovarianceFamily, matrices: NumPyArray, k: int, d: int) -> NumPyArray:
    """Convert public covariances or precision factors to the family's structure, (B, k, ...)."""
    structure = family.structure
    if structure.is_dense:
        return matrices.reshape(-1, 1 if structure.is_tied else k, d, d)
    variances = matrices.reshape(-1, k, 1 if structure.is_spherical else d)
    return np.broadcast_to(variances, (len(variances), k, d))


def validate_spd_matrices(
    values: Any,
    name: str,
    family: CovarianceFamily,
    k: int,
    d: int,
    batch_shape: tuple[int, ...] = (),
) -> tuple[NumPyArray, NumPyArray]:
    """Validate covariances or precisions, and return them in the family's structure.

    Also returns the Cholesky factors of their inverses. `batch_shape` is flattened to one axis.
    """
    shape = batch_shape + family.get_covariance_shape(k, d)
    matrices = _flatten_batch(family, to_finite_array(values, name, shape), k, d)
    structure = family.structure
    with NUMPY.apply_settings():
        sqrt_diagonal = np.sqrt(structure.diagonal(NUMPY, matrices))
        symmetric = structure.symmetrize(matrices)
        asymmetric_mask = abs(matrices - symmetric) > _SYMMETRY_TOLERANCE * structure.outer(
            sqrt_diagonal, sqrt_diagonal
        )
        inverse_cholesky = structure.compute_precision_cholesky(NUMPY, symmetric)
    for invalid_mask, requirement in (
        (asymmetric_mask, "symmetric"),
        (~np.isfinite(inverse_cholesky), "positive definite"),
    ):
        if invalid_mask.any():
            flat_index, component = np.argwhere(invalid_mask)[0][:2]
            index = tuple(map(int, np.unravel_index(flat_index, batch_shape)))
            location = f" at the batch index {index}" if batch_shape else ""
            raise ValueError(
                f"{name} must be symmetric and positive definite, but the matrix of component "
                f"{component}{location} is not {requirement}."
            )
    return symmetric, inverse_cholesky


def _validate_weights_and_means(weights: Array, means: Array) -> list[NumPyArray]:
    host_weights, tolerance = to_finite_array(weights, "weights"), _get_weight_tolerance(weights)
    return [_normalize_weights(host_weights, "weights", tolerance), to_finite_array(means, "means")]


def validate_mixture_parameters(
    family: CovarianceFamily, weights: Any, means: Any, covariances: Any
) -> list[Array]:
    """Validate and copy the parameters, and append the precision factors.

    The results have the backend and dtype of `means`, and keep their batch axes.
    """
    weights, means = as_array(weights, "weights"), as_array(means, "means")
    covariances = as_array(covariances, "covariances")
    k, d = check_mixture_shapes(family, weights, means, covariances)
    values, shape = _validate_weights_and_means(weights, means), tuple(covariances.shape)
    batch_shape = shape[: -get_core_ndims(family)[2]]
    matrices = validate_spd_matrices(covariances, "covariances", family, k, d, batch_shape)
    values += [family.to_public_shape(m).reshape(shape) for m in matrices]
    return _copy_like(means, values)


def check_traced_parameters(
    backend: TracingBackend, family: CovarianceFamily, *parameters: Array
) -> None:
    """Check concrete weights, means and covariances on their device, in each training step.

    Only a failure transfers them to `validate_mixture_parameters`, which names the cause.
    """
    xp, (weights, means, covariances) = backend.xp, map(backend.detach, parameters)
    pivots, is_symmetric = covariances, True
    if family.structure.is_dense:
        covariances = backend.cast(covariances, backend.get_result_dtype(covariances))
        pivots = backend.compute_cholesky(covariances)[1]
        scales = xp.linalg.diagonal(covariances) ** -0.5
        asymmetry = covariances - covariances.mT
        asymmetry *= scales[..., None]
        asymmetry *= scales[..., None, :]
        is_symmetric = float(asymmetry.max()) <= 2 * _SYMMETRY_TOLERANCE
    is_definite = float(pivots.min()) > 0
    if not (
        is_symmetric
        and is_definite
        and float(weights.min()) >= 0
        and float(abs(weights.sum(-1) - 1).max()) <= _get_weight_tolerance(weights)
        and math.isfinite(float(means.sum()) + float(covariances.sum()))
    ):
        validate_mixture_parameters(family, *parameters)
    # A batch is evaluated in its own precision, and a single mixture in the widest one.
    if not is_definite and covariances.ndim > get_core_ndims(family)[2]:
        raise ValueError(
            f"covariances must be positive definite in {covariances.dtype}, but a matrix is "
            "singular to that precision. Add a multiple of the identity, or use float64."
        )


def validate_factor_parameters(*parameters: Any) -> list[Array]:
    """Validate and copy weights, means, loadings and specific variances.

    The results have the backend and dtype of the means, and keep their batch axes.
    """
    names = "weights", "means", "loadings", "specific_variances"
    arrays = [as_array(values, name) for values, name in zip(parameters, names, strict=True)]
    check_factor_shapes(*arrays)
    values = _validate_weights_and_means(*arrays[:2])
    values += map(to_finite_array, arrays[2:], names[2:])
    backend = get_backend(arrays[1])
    min_variance = np.finfo(
        "f4" if backend.get_result_dtype(arrays[1]) == backend.xp.float32 else "f8"
    ).tiny
    if (invalid_indices := np.argwhere(values[3] < min_variance)).size:
        index = tuple(invalid_indices[0])
        raise ValueError(
            f"specific_variances must be above 0, but component {index[-2]} has "
            f"{values[3][index]:g} for feature {index[-1]}."
        )
    return _copy_like(arrays[1], values)


def check_full_row_rank(matrix: NumPyArray) -> None:
    """Check that the rows of `matrix` (m, d) are linearly independent, whatever their scales."""
    for axis in (0, 1):
        scales = abs(matrix).max(axis=axis, keepdims=True)
        matrix = matrix / np.where(scales > 0, scales, 1)
    if (rank := np.linalg.matrix_rank(matrix)) < len(matrix):
        raise ValueError(
            f"matrix must have linearly independent rows, but has {len(matrix)} rows and rank "
            f"{rank}. The transformed covariances would be singular."
        )


def _copy_like(means: Array, values: list[NumPyArray]) -> list[Array]:
    """Make read-only copies of `values` with the backend and float dtype of `means`."""
    backend = get_backend(means)
    with backend.disable_tracing():
        return [
            backend.copy_read_only(backend.from_host(v, backend.get_result_dtype(means)))
            for v in values
        ]


def check_saved_parameters(
    family: CovarianceFamily,
    *arrays: NumPyArray,
    noise_weight: float = 0.0,
    allow_batch: bool = False,
) -> None:
    """Check that the saved `arrays`, one per parameter name of `family`, are consistent."""
    weights, means, covariances, precisions_cholesky = arrays
    if not allow_batch and tuple(array.ndim for array in arrays) != get_core_ndims(family):
        raise ValueError(f"the parameters have the wrong shapes {[a.shape for a in arrays]}")
    k, d = _infer_sizes(to_finite_array(means, "means"))
    noise_weights = np.full((*weights.shape[:-1], 1), noise_weight)
    all_weights = np.append(to_finite_array(weights, "weights"), noise_weights, axis=-1)
    _normalize_weights(all_weights, "weights", _get_weight_tolerance(all_weights))
    if {array.dtype for array in arrays} not in ({np.dtype("f4")}, {np.dtype("f8")}):
        raise ValueError("the parameter arrays are not all float32 or all float64")
    if family.structure.is_low_rank:
        validate_factor_parameters(np.full(weights.shape, 1 / k), *arrays[1:])
        return
    check_mixture_shapes(family, weights, means, covariances)
    covariances, precisions_cholesky = (
        _flatten_batch(family, to_finite_array(m, name, covariances.shape), k, d)
        for m, name in ((covariances, "covariances"), (precisions_cholesky, "precisions_cholesky"))
    )
    # Check that Uᵀ Σ U = I, within the rounding error of the terms of that product.
    structure = family.structure
    identity = structure.from_diagonal(NUMPY, np.ones(d))
    tolerance = 1e-4 * (
        1 + structure.transform_covariances(abs(covariances), abs(precisions_cholesky))
    )
    is_positive = (structure.diagonal(NUMPY, precisions_cholesky) > 0).all()
    is_consistent = (
        abs(structure.transform_covariances(covariances, precisions_cholesky) - identity)
        <= tolerance
    ).all()
    if not (is_positive and is_consistent):
        raise ValueError("the covariances don't match precisions_cholesky")


def is_integer(value: Any, min_value: int) -> bool:
    return (
        isinstance(value, numbers.Integral)
        and not isinstance(value, bool)
        and int(value) >= min_value
    )


def derive_seed(random_state: Any) -> int:
    """Derive an integer seed. None uses NumPy's global generator, so `np.random.seed` applies."""
    if is_integer(random_state, 0):
        return int(random_state)
    if random_state is None:
        return int(np.random.randint(2**31 - 1))  # noqa: NPY002
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    raise ValueError(
        f"random_state={random_state!r} is not valid. Use None, a non-negative integer, or a "
        "NumPy RandomState or Generator."
    )


def validate_per_row_array(values: Any, name: str, n: float, keep_sharding: bool = False) -> Any:
    """Validate an optional array of shape (n,). `n` is NaN for a Dask array of unknown length."""
    if values is None:
        return None
    array = as_array(values, name, keep_sharding)
    shape = tuple(array.shape)
    if len(shape) != 1 or (shape[0] != n and np.isfinite(shape[0] + n)):
        raise ValueError(
            f"{name} must have one value per row, shape ({n},), but has shape {shape}."
        )
    return array
