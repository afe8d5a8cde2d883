"""Divergences between two mixtures."""

import math
from typing import Any

import numpy as np

from .._backend import NUMPY, Array, Backend, check_memory, find_tracing_backend
from .._distribution.batches import (
    check_result_memory,
    compute_covariance_roots,
    count_normals,
    transform_normals,
)
from .._distribution.blocks import get_block_elements
from .._distribution.densities import compute_component_log_densities
from .._distribution.parameters import DistributionParameters
from .._distribution.transport import compute_transport_distance, solve_transport
from .._mixture import Mixture
from .._model.parameters import LOG_2PI
from .._validation import broadcast_shapes, check_dense_memory, derive_seed, is_integer

_MAX_SAMPLES = 10**9
_SOLVER_BYTES_PER_PAIR = 1000
"""The approximate memory of SciPy's solver for each pair of components."""


def _validate_pair(p: Mixture, q: Mixture) -> tuple[int, ...]:
    """Check that `p` and `q` describe the same features, and broadcast their batch shapes."""
    for name, mixture in (("p", p), ("q", q)):
        if not isinstance(mixture, Mixture):
            raise TypeError(
                f"{name} must be a Mixture, which has Gaussian components, got "
                f"{type(mixture).__name__}. For a fitted Gaussian estimator, pass its mixture_."
            )
    if p.n_features != q.n_features:
        raise ValueError(
            f"p and q must have the same dimension, got n_features={p.n_features} and "
            f"n_features={q.n_features}. Select the common features with marginal()."
        )
    if p.feature_names and q.feature_names and p.feature_names != q.feature_names:
        raise ValueError(
            f"p and q must have the same feature_names in the same order, got {p.feature_names} "
            f"and {q.feature_names}. Select or reorder them with marginal()."
        )
    try:
        return broadcast_shapes(p.batch_shape, q.batch_shape)
    except ValueError:
        raise ValueError(
            f"The batch shapes {p.batch_shape} of p and {q.batch_shape} of q don't broadcast."
        ) from None


def _finalize_result(backend: Backend, p: Mixture, values: Array) -> Array:
    values = p._cast_result(backend, values)
    return values[()] if values.ndim == 0 else values


def _compute_gaussian_kl(
    backend: Backend, p: DistributionParameters, q: DistributionParameters
) -> Array:
    """Compute the divergence (..., 1) between mixtures of one component, in closed form."""
    xp, d = backend.xp, p.means.shape[-1]
    if q.structure.has_correlations:
        p, q = p.to_dense(backend), q.to_dense(backend)
        whitened = compute_covariance_roots(backend, p) @ q.precisions_cholesky
        trace = xp.sum(whitened * whitened, axis=(-2, -1))
    else:
        trace = xp.sum(p.compute_variances(backend) / q.covariances, axis=-1)
    log_diagonals = p.structure.compute_log_diagonal(backend, p.precisions_cholesky)
    entropy = d * (1 + LOG_2PI) / 2 - xp.sum(log_diagonals, axis=-1)
    return trace / 2 - compute_component_log_densities(backend, q, p.means[..., 0, :]) - entropy


def _estimate_component_kl(
    backend: Backend,
    model: DistributionParameters,
    p: Mixture,
    q: Mixture,
    batch_shape: tuple[int, ...],
    n_samples: int,
    seed: int,
) -> Array:
    """Estimate the mean (..., k) of log p − log q under each component of `model`, which is p."""
    xp, rng, (k, d) = backend.xp, np.random.default_rng(seed), model.means.shape[-2:]
    roots, n_normals = compute_covariance_roots(backend, model), count_normals(model)
    n_pairs = -(-n_samples // (2 * k))
    block_size = max(1, get_block_elements(backend) // (2 * math.prod(batch_shape) * k * d))
    total = backend.full((), 0.0)
    for start in range(0, n_pairs, block_size):
        shape = (*(1,) * len(batch_shape), k, min(block_size, n_pairs - start), n_normals)
        normals = backend.sample_normal(int(rng.integers(2**31)), shape, backend.accumulation_dtype)
        offsets = transform_normals(model, normals, roots)
        samples = model.means[..., None, :] + xp.concat([offsets, -offsets], axis=-2)
        samples = xp.moveaxis(samples, (-3, -2), (0, 1))  # (k, m, *batch_shape, d)
        total = total + xp.sum(p.logpdf(samples) - q.logpdf(samples), axis=1)
    return xp.moveaxis(total, 0, -1) / (2 * n_pairs)


def kl_divergence(
    p: Mixture, q: Mixture, n_samples: int = 100_000, random_state: Any = None
) -> Array:
    """Estimate the Kullback–Leibler divergence KL(p ‖ q) = E_p[log p − log q], in nats.

    It is exact if both mixtures have one component. Otherwise it has no closed form, and this is a
    Monte Carlo estimate from equally many antithetic samples of each component of `p`. Its error
    falls as 1 / √n_samples. It is never negative, and it is differentiable.

    Parameters
    ----------
    p, q : Mixture
        Over the same features. Their batch shapes broadcast.
    n_samples : int, default=100_000
        The number of samples for each pair of mixtures, at most 10⁹.
    random_state : int, RandomState or Generator, optional

    Returns
    -------
    divergence : array of the batch shape
        With the library, device and dtype of `p`. A scalar if neither mixture is a batch.

    Examples
    --------
    >>> from gmm_xp import Mixture, kl_divergence
    >>> p, q = (Mixture([1.0], [[mean]], [1.0], "spherical") for mean in (0.0, 2.0))
    >>> print(f"{kl_divergence(p, q):.3f}")
    2.000
    """
    batch_shape = _validate_pair(p, q)
    if not is_integer(n_samples, 1) or n_samples > _MAX_SAMPLES:
        raise ValueError(
            f"n_samples must be an integer from 1 to {_MAX_SAMPLES:,}, got {n_samples!r}."
        )
    seed, k, d = derive_seed(random_state), p.n_components, p.n_features
    is_gaussian = k == q.n_components == 1
    tracing = find_tracing_backend(*p._parameter_arrays, *q._parameter_arrays)
    with p._use_parameters(tracing) as (backend, model):
        width = d if is_gaussian and q._family.structure.has_correlations else 2 * k
        check_result_memory(backend, (*batch_shape, width, d), backend.accumulation_dtype)
        if is_gaussian:
            with q._use_parameters(backend) as (_, other_model):
                terms = _compute_gaussian_kl(backend, model, other_model)
        else:
            terms = _estimate_component_kl(backend, model, p, q, batch_shape, n_samples, seed)
        xp = backend.xp
        divergence = xp.broadcast_to(xp.sum(model.weights * terms, axis=-1), batch_shape)
        return _finalize_result(
            backend, p, xp.where(divergence < 0, xp.zeros_like(divergence), divergence)
        )


def wasserstein_distance(p: Mixture, q: Mixture) -> Array:
    """Compute the mixture Wasserstein distance MW₂ of Delon and Desolneux (2020).

    Its square is the minimum cost of transporting the weights of `p` to those of `q`, where a pair
    of components costs their squared 2-Wasserstein distance. It is a metric in the units of the
    features, and an upper bound on the 2-Wasserstein distance between the mixtures.

    SciPy solves the transport problem on the CPU, once for each pair of mixtures. That requires
    concrete parameters: Torch's autograd works, but `torch.func` and JAX's transformations don't.

    Parameters
    ----------
    p, q : Mixture
        Over the same features. Their batch shapes broadcast.

    Returns
    -------
    distance : array of the batch shape
        With the library, device and dtype of `p`. A scalar if neither mixture is a batch.

    Examples
    --------
    >>> from gmm_xp import Mixture, wasserstein_distance
    >>> p = Mixture([0.5, 0.5], [[0.0], [4.0]], [1.0, 1.0], "spherical")
    >>> print(f"{wasserstein_distance(p, p.affine_transform([[1.0]], [3.0])):.3f}")
    3.000
    """
    batch_shape = _validate_pair(p, q)
    n_pairs = p.n_components * q.n_components
    operation = f"A transport problem with {n_pairs:,} pairs of components"
    check_memory(NUMPY, _SOLVER_BYTES_PER_PAIR * n_pairs, operation, "Use fewer components.")
    check_result_memory(NUMPY, batch_shape, np.float64)
    if p._family.structure.has_correlations or q._family.structure.has_correlations:
        check_dense_memory(NUMPY, 2 * (p.n_components + q.n_components), p.n_features)
    tracing = find_tracing_backend(*p._parameter_arrays, *q._parameter_arrays)
    with (
        p._use_parameters(NUMPY) as (_, host_p),
        q._use_parameters(NUMPY) as (_, host_q),
        p._use_parameters(tracing) as (backend, model_p),
        q._use_parameters(backend) as (_, model_q),
    ):
        distances = []
        for index in np.ndindex(batch_shape):
            plan = solve_transport(host_p.select_mixture(index), host_q.select_mixture(index))
            models = model_p.select_mixture(index), model_q.select_mixture(index)
            distances.append(compute_transport_distance(backend, *models, plan))
        return _finalize_result(
            backend, p, backend.xp.reshape(backend.xp.stack(distances), batch_shape)
        )
