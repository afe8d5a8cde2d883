"""Closed-form operations on mixtures: moments, marginals, conditionals and regressions."""

import math

from .._backend import Array, Backend, DType
from .._extensions.factor_analysis.algebra import condition_factor_covariances
from .._extensions.factor_analysis.structure import LOW_RANK
from .._model.structure import DENSE
from .batches import compute_covariance_roots
from .blocks import map_in_blocks
from .densities import compute_responsibilities, map_columns
from .parameters import DistributionParameters


def compute_batch_moment(
    backend: Backend, model: DistributionParameters, order: int, dtype: DType
) -> Array:
    """Compute the mean (`order` 1) or the covariance (`order` 2) of each mixture, in blocks."""
    function, (k, d) = (
        (compute_mixture_mean, compute_mixture_covariance)[order - 1],
        model.means.shape[-2:],
    )

    def compute_block(*arrays: Array) -> Array:
        return backend.cast(
            function(backend, DistributionParameters(model.structure, *arrays)), dtype
        )

    return map_in_blocks(
        backend, compute_block, model[1:], model.core_ndims, k * d + d**order, (d,) * order
    )


def compute_mixture_mean(backend: Backend, model: DistributionParameters) -> Array:
    """Compute the mean (..., d) of the mixture."""
    return (model.weights[..., None, :] @ model.means)[..., 0, :]


def compute_mixture_covariance(backend: Backend, model: DistributionParameters) -> Array:
    """Compute the covariance (..., d, d) of the mixture: within plus between components."""
    xp, structure, weights = backend.xp, model.structure, model.weights[..., None, :]
    offsets, d = model.means - weights @ model.means, model.means.shape[-1]
    between = DENSE.symmetrize((offsets * weights.mT).mT @ offsets)
    if structure.is_tied:
        return model.covariances[..., 0, :, :] + between
    if structure.is_dense:
        within = weights @ xp.reshape(model.covariances, (*model.covariances.shape[:-2], d * d))
        return xp.reshape(within, (*within.shape[:-2], d, d)) + between
    variances = model.covariances
    if structure.is_low_rank:  # all components' loadings as one matrix
        variances, loadings = LOW_RANK.unpack_covariances(model.covariances)
        left, right = (
            xp.reshape(array, (*array.shape[:-3], -1, d))
            for array in (LOW_RANK.expand_scalars(model.weights) * loadings, loadings)
        )
        between = between + DENSE.symmetrize(left.mT @ right)
    return DENSE.add_diagonal(backend, between, (weights @ variances)[..., 0, :])


def transform_parameters(
    backend: Backend, model: DistributionParameters, matrix: Array, offset: Array
) -> DistributionParameters:
    """Return the parameters of `matrix` (m, d) @ x + `offset` (m,), with dense covariances."""
    structure, roots = model.structure, compute_covariance_roots(backend, model)
    if structure.is_low_rank:
        stds, loadings = LOW_RANK.unpack_covariances(roots)
        roots = backend.xp.concat([stds[..., None] * matrix.mT, loadings @ matrix.mT], axis=-2)
    else:
        roots = roots @ matrix.mT if structure.is_dense else roots[..., None] * matrix.mT
    return model._replace(structure=structure if structure.is_dense else DENSE).replace_components(
        backend, model.means @ matrix.mT + offset, DENSE.symmetrize(roots.mT @ roots)
    )


def get_remaining_features(d: int, observed_features: list[int]) -> list[int]:
    observed_set = set(observed_features)
    return [j for j in range(d) if j not in observed_set]


def _take_features(backend: Backend, array: Array, features: list[int], axis: int = -1) -> Array:
    return backend.take(array, backend.from_host(features), axis=array.ndim + axis)


def marginalize_parameters(
    backend: Backend, model: DistributionParameters, features: list[int]
) -> DistributionParameters:
    """Return the parameters of the marginal distribution of `features`."""
    covariances = _take_features(backend, model.covariances, features)
    if model.structure.is_dense:
        covariances = _take_features(backend, covariances, features, axis=-2)
    means = _take_features(backend, model.means, features)
    return model.replace_components(backend, means, covariances)


def compute_regression_parameters(
    backend: Backend, model: DistributionParameters, observed_features: list[int]
) -> tuple[DistributionParameters, list[Array]]:
    """Condition each component on `observed_features` being equal to their means.

    Also returns the matrices (..., k, r, c) whose product is the regression slopes on those
    features: none for diagonal covariances, and two for factor covariances.
    """
    xp, structure = backend.xp, model.structure
    remaining_features = get_remaining_features(model.means.shape[-1], observed_features)
    if structure.is_low_rank:
        shape = tuple(model.covariances.shape)
        covariances, projections = (
            xp.reshape(array, (*shape[:-2], *array.shape[2:]))
            for array in condition_factor_covariances(
                backend,
                xp.reshape(model.covariances, (-1, *shape[-3:])),
                backend.from_host(observed_features),
                backend.from_host(remaining_features),
            )
        )
        slope_factors = [LOW_RANK.unpack_covariances(covariances)[1].mT, projections]
    elif structure.is_dense:
        # With the precision P, the covariance is P_rr⁻¹ and the slopes are −P_rr⁻¹ P_ro.
        remaining_rows, observed_rows = (
            _take_features(backend, model.precisions_cholesky, features, axis=-2)
            for features in (remaining_features, observed_features)
        )
        root = backend.compute_inverse_cholesky(remaining_rows @ remaining_rows.mT)
        covariances = DENSE.symmetrize(root @ root.mT)
        slope_factors = [-root @ (root.mT @ (remaining_rows @ observed_rows.mT))]
    else:
        covariances = _take_features(backend, model.covariances, remaining_features)
        slope_factors = []
    means = _take_features(backend, model.means, remaining_features)
    return model.replace_components(backend, means, covariances), slope_factors


def compute_conditional_means(
    backend: Backend, means: Array, observed_means: Array, X: Array, *slope_factors: Array
) -> Array:
    """Compute `means` (..., k, r) plus the slopes times (`X` − `observed_means`)."""
    if not slope_factors:
        return means
    shifts = X[..., None, :] - observed_means
    for factor in reversed(slope_factors):
        shifts = map_columns(backend, lambda matrices, columns: matrices @ columns, factor, shifts)
    return means + shifts


def condition_parameters(
    backend: Backend,
    model: DistributionParameters,
    observed_features: list[int],
    X: Array,
    dtype: DType,
) -> DistributionParameters:
    """Condition each component on rows `X` (..., c), keeping the weights.

    The means have `dtype`. The covariances don't depend on `X`, and are shared by its rows.
    """
    conditional, slope_factors = compute_regression_parameters(backend, model, observed_features)
    if not slope_factors:
        return conditional

    def compute_block(*arrays: Array) -> Array:
        return backend.cast(backend.jit_compile(compute_conditional_means)(backend, *arrays), dtype)

    observed_means = _take_features(backend, model.means, observed_features)
    means = map_in_blocks(
        backend,
        compute_block,
        (conditional.means, observed_means, X, *slope_factors),
        (2, 2, 1) + (3,) * len(slope_factors),
        math.prod(model.means.shape[-2:]),
        tuple(conditional.means.shape[-2:]),
    )
    return conditional._replace(means=means)


def compute_regression_moments(
    backend: Backend, model: DistributionParameters, X: Array, observed_features: list[int]
) -> Array:
    """Compute the conditional mean and covariance of r other features, packed as (..., r + r²)."""
    marginal = marginalize_parameters(backend, model, observed_features)
    conditional, slope_factors = compute_regression_parameters(backend, model, observed_features)
    conditional = conditional._replace(
        weights=compute_responsibilities(backend, marginal, X),
        means=compute_conditional_means(
            backend, conditional.means, marginal.means, X, *slope_factors
        ),
    )
    mean = compute_mixture_mean(backend, conditional)
    covariance = compute_mixture_covariance(backend, conditional)
    return backend.xp.concat(
        [mean, backend.xp.reshape(covariance, (*mean.shape[:-1], -1))], axis=-1
    )
