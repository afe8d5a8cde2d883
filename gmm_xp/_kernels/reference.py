"""The reference implementation of the E-step. Every kernel is tested against it.

It allocates an n × k × d array, and uses no in-place operations or host reads. It is therefore also
the implementation for automatic differentiation and tracing.
"""

from .._backend import Array, Backend
from .._model.parameters import MixtureParameters, SufficientStatistics


def compute_reference_squared_distances(
    backend: Backend, model: MixtureParameters, X: Array
) -> Array:
    """Compute (x − μ)ᵀ Σ⁻¹ (x − μ) for each component and each row of `X` (n, d), as (B, k, n)."""
    return model.structure.compute_squared_mahalanobis(
        backend, model.precisions_cholesky, X.mT - model.means[..., None]
    )


def compute_reference_log_joint(backend: Backend, model: MixtureParameters, X: Array) -> Array:
    """Compute log(weight · density), as (B, k, n)."""
    return (
        model.compute_log_peak_densities(backend)[..., None]
        - compute_reference_squared_distances(backend, model, X) / 2
    )


def compute_softmax(backend: Backend, log_values: Array) -> tuple[Array, Array]:
    """Compute the softmax along axis 1, and the log-sum-exp, in which that axis has length 1."""
    xp = backend.xp
    maxima = xp.max(log_values, axis=1, keepdims=True)
    terms = xp.exp(log_values - maxima)
    totals = xp.sum(terms, axis=1, keepdims=True)
    return terms / totals, maxima + xp.log(totals)


def compute_reference_posterior(
    backend: Backend, model: MixtureParameters, X: Array
) -> tuple[Array, Array]:
    """Compute the responsibilities (B, k, n) and the log-densities (B, n)."""
    log_joint = compute_reference_log_joint(backend, model, X)
    responsibilities, log_densities = compute_softmax(backend, log_joint)
    return responsibilities, log_densities[:, 0, :]


def run_reference_e_step(
    backend: Backend, model: MixtureParameters, X: Array, weights: Array
) -> tuple[SufficientStatistics, Array]:
    """Compute the sufficient statistics and the total log-likelihood (B,) under `model`."""
    xp = backend.xp
    responsibilities, log_densities = compute_reference_posterior(backend, model, X)
    responsibilities = responsibilities * weights
    counts = xp.sum(responsibilities, axis=2)
    means = responsibilities @ X / counts[..., None]
    offsets = (X.mT - means[..., None]) * xp.sqrt(responsibilities)[:, :, None, :]
    statistics = SufficientStatistics(
        model.structure, counts, means, model.structure.compute_gram(backend, offsets)
    )
    return statistics.to_tied(
        backend
    ) if model.structure.is_tied else statistics, log_densities @ weights
