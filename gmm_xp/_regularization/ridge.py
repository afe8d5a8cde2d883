"""Singularity thresholds for covariances, and the ridge that is added to singular ones."""

from typing import NamedTuple

from .._backend import Array, Backend
from .._dataset.dataset import Dataset, cache_on_dataset
from .._dataset.rounding_residue import get_rounding_level
from .._model.parameters import MixtureParameters
from .._model.pytree import broadcast_to_models
from .._model.structure import CovarianceStructure
from .terms import Ridge


class SingularityLimits(NamedTuple):
    """Singularity thresholds, derived from the data's scale and precision."""

    center: Array
    row_weight: Array
    zero_variance: Array
    """(g, d): the variance below which each column is treated as constant."""
    resolution: float
    """The fraction of a feature's variance that the other features must leave unexplained."""
    is_auto_reg_covar: bool
    """Whether `reg_covar` is "auto"."""


@cache_on_dataset
def compute_singularity_limits(
    data: Dataset, structure: CovarianceStructure, is_auto_reg_covar: bool
) -> SingularityLimits:
    """Compute the singularity limits. `is_auto_reg_covar` means that `reg_covar` is not a number.

    With "auto", a covariance must stay positive definite when rounded to the dtype of the results.
    A numeric `reg_covar` is used unchanged unless it is too small for the accumulation dtype.
    """
    backend, xp = data.backend, data.backend.xp
    is_float32 = (data.dtype if is_auto_reg_covar else backend.accumulation_dtype) == xp.float32
    resolution = get_rounding_level(is_float32) * (
        2 if backend.accumulation_dtype == xp.float32 else 1
    )
    resolution = max(resolution, structure.get_min_variance_fraction(backend))
    zero_variance = backend.jit_compile(_compute_zero_variance)(
        backend, data.center, data.variances
    )
    return SingularityLimits(
        data.center, data.row_weight, zero_variance, resolution, is_auto_reg_covar
    )


def _compute_zero_variance(backend: Backend, center: Array, variances: Array) -> Array:
    # Deviations below 1e-10 of a column's, or in a constant's last digits, are rounding error.
    rounding_variance = (4 * backend.get_epsilon(backend.accumulation_dtype) * center) ** 2
    return backend.xp.where(variances > 0, 1e-20 * variances, rounding_variance)


def compute_min_variances(
    backend: Backend, variances: Array, ridge: Ridge | None, limits: SingularityLimits
) -> Array:
    """Compute the minimum conditional variances (B, k, d) of a non-singular covariance."""
    zero_variance = broadcast_to_models(backend, limits.zero_variance, variances.shape[0])
    if ridge is not None:
        zero_variance = backend.xp.where(ridge.absolute > 0, 0.0, zero_variance)
    return limits.resolution * variances + zero_variance[:, None, :]


def build_ridge(
    backend: Backend, amounts: Array, limits: SingularityLimits, reg_covar: float | None
) -> Ridge:
    """Build a ridge from `amounts` (B, d). Those above `reg_covar` also get a relative term."""
    is_raised = backend.cast(amounts > (reg_covar or 0.0), backend.accumulation_dtype)
    return Ridge(amounts, (4 * limits.resolution) * is_raised)


def build_column_ridge(
    backend: Backend,
    column_ridge: Array | None,
    model_count: int,
    limits: SingularityLimits,
    reg_covar: float | None,
) -> Ridge:
    """Build each model's ridge from `reg_covar` and `column_ridge` (g, d), whichever is larger."""
    amounts = backend.full((model_count, limits.center.shape[1]), reg_covar or 0.0)
    if column_ridge is not None:
        column_ridge = broadcast_to_models(backend, column_ridge, model_count)
        amounts = backend.xp.maximum(amounts, column_ridge)
    return build_ridge(backend, amounts, limits, reg_covar)


def raise_ridge(
    backend: Backend,
    parameters: MixtureParameters,
    ridge: Ridge | None,
    limits: SingularityLimits,
    min_ridge: Array,
    failed: Array,
) -> Array:
    """Raise the ridge of the `failed` models (B,), in the features of each singular direction.

    All components share the returned amounts for the rest of the run, or EM would collapse again.
    """
    xp, structure = backend.xp, parameters.structure
    model_count, _, d = parameters.means.shape
    amounts = backend.full((model_count, d), 0.0) if ridge is None else ridge.absolute
    min_ridge = broadcast_to_models(backend, min_ridge, model_count)
    # With 1/8 of the minimum variance added, the singular features are still below the minimum.
    min_variances = xp.abs(
        compute_min_variances(backend, parameters.compute_variances(backend), ridge, limits)
    )
    min_variances = min_variances + 1e-12 * min_ridge[:, None, :]
    min_variances = structure.singular_margin * min_variances
    probe_factors = structure.compute_precision_cholesky(
        backend, structure.add_diagonal(backend, parameters.covariances, min_variances / 8)
    )
    is_singular = xp.any(
        ~(structure.compute_precision_diagonal(backend, probe_factors) * min_variances < 0.8),
        axis=1,
    )
    is_singular = is_singular | ~xp.any(is_singular, axis=1, keepdims=True)
    return xp.where(failed[:, None] & is_singular, xp.maximum(min_ridge, 10 * amounts), amounts)
