"""A penalty that keeps deconvolved variances away from 0 where measurement errors dominate.

The likelihood is often maximal at a singular covariance, though only slightly above its value at a
positive definite one, and such a model assigns zero density to nearly all true values. The penalty
is that of Chung, Rabe-Hesketh, Dorie, Gelman and Liu (2013), a multiple of log|Σ|, restricted here
to the poorly determined directions.

The *reliability* r of a direction is its true variance divided by its observed variance. n rows
have as much information about that variance as n·r² error-free rows. The gradient of the penalty in
log r is proportional to 1 − r, so it is 0 for error-free rows. It is also 0 once n·r² rows are
sufficient for maximum likelihood.
"""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._em.m_step import MStep
from ..._model.families import CovarianceFamily
from ..._model.parameters import MixtureParameters

_SUFFICIENT_ROWS_RATIO = 5
"""The penalty is 0 once n·r² reaches this multiple of the minimum row count of a covariance."""

_PENALTY_STRENGTH = 2
"""The multiple of (d + 1)/2 · log|Σ|, the term that moves the mode under a flat prior to log Σ's.

The gradient decreases from this multiple at r = 0 to 0, so the multiple is 1 on average.
"""


class BoundaryPenalty(NamedTuple):
    """The penalty on each covariance, per row."""

    gradient: Array
    """Twice the gradient of the penalty in Σ."""
    observed: MixtureParameters
    """The observed components, adjusted to include the information in the penalty."""
    intensities: Array
    """(B, k): the penalty's fraction of the information, averaged over the directions."""


def is_penalized(model: MixtureParameters, automatic: bool) -> bool:
    """Exclude k = d = 1, which is a meta-analysis, where a variance of 0 is a valid result."""
    return automatic and model.means.shape[1:] != (1, 1)


def _compute_sharing_factor(family: CovarianceFamily, k: int, d: int) -> float:
    """Compute the gain in rows per parameter from sharing across components or features."""
    if family.structure.is_tied:
        return 1.0
    unconstrained_family = CovarianceFamily.from_name(
        "full" if family.structure.is_dense else "diag"
    )
    n_other_parameters = k * d + k - 1
    return (unconstrained_family.count_parameters(k, d) - n_other_parameters) / (
        family.count_parameters(k, d) - n_other_parameters
    )


def compute_boundary_penalty(
    backend: Backend,
    m_step: MStep,
    model: MixtureParameters,
    observed: MixtureParameters,
    row_counts: Array,
    data_variances: Array,
) -> BoundaryPenalty:
    """Compute the penalty from `row_counts` (B, k) and `data_variances` (1, d)."""
    xp, structure, (_, k, d) = backend.xp, model.structure, model.means.shape
    min_rows = d + 1 if structure.is_dense else 2
    row_counts = _compute_sharing_factor(m_step.family, k, d) * row_counts[..., None]
    variances = model.compute_variances(backend)
    if structure.is_spherical:
        data_variances = xp.mean(data_variances, axis=-1, keepdims=True)
    scales = 2 / (variances + data_variances[:, None, :])
    r = structure.transform_covariances(model.covariances, observed.precisions_cholesky)
    if structure.is_dense:
        r, eigenvectors = backend.eigh(r)
        dual_axes = observed.precisions_cholesky @ eigenvectors
        axes = observed.covariances @ dual_axes

    def compute_ramp(x: Array) -> Array:
        return xp.where(x < 1, 1 - x, 0.0)

    r = xp.where(
        r > backend.get_epsilon(backend.accumulation_dtype),
        r,
        backend.get_epsilon(backend.accumulation_dtype),
    )
    activation = compute_ramp(r) * compute_ramp(
        r * xp.sqrt(row_counts / (_SUFFICIENT_ROWS_RATIO * min_rows))
    )
    activation = m_step.constraints.mask_covariances(backend, activation)
    # The strength is below 1, so the penalty never outweighs the rows.
    strength = _PENALTY_STRENGTH * min_rows / (row_counts + _PENALTY_STRENGTH * min_rows)
    gradient = strength * activation / r
    # The square root approximately bounds the curvature, and vanishes where the gradient does.
    data_fraction = 1 / (1 + strength * xp.sqrt(activation) / (r * r))
    # In directions without information, the gradient vanishes at the variance of the whole data.
    if structure.is_dense:
        # That ramp is a matrix function. Its diagonal in the axes of r would be discontinuous where
        # two reliabilities are equal, and would make the iterates cycle.
        relative_axes = axes * xp.sqrt(r[..., None, :] * scales[..., None])
        relative_variances, rotation = backend.eigh(relative_axes.mT @ relative_axes)
        factors = (dual_axes * xp.sqrt(gradient)[..., None, :]) @ rotation
        gradient = (factors * compute_ramp(relative_variances)[..., None, :]) @ factors.mT
        covariances = (axes * xp.sqrt(data_fraction)[..., None, :]) @ axes.mT
    else:
        gradient, covariances = (
            gradient * compute_ramp(variances * scales) / observed.covariances,
            observed.covariances * xp.sqrt(data_fraction),
        )
    observed = MixtureParameters.from_covariances(
        backend, structure, model.log_weights, model.means, covariances
    )
    return BoundaryPenalty(gradient, observed, 1 - xp.mean(data_fraction, axis=-1))
