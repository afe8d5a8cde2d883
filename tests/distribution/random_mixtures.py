"""Random parameters with batch axes, and their dense equivalents."""

import numpy as np
import pytest

from gmm_xp import Mixture

parametrize_kind = pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical", "factor"])


def make_parameters(kind, batch_shapes=((), (), ()), k=3, d=4, seed=0):
    """Return constructor arguments. The weights, means and covariances have `batch_shapes`."""
    rng, shape = np.random.default_rng(seed), batch_shapes[2]
    roots = np.eye(d) + 0.4 * rng.normal(size=(*shape, k, d, d))
    full = roots @ roots.mT + 0.1 * np.eye(d)
    covariances = {
        "full": [full],
        "tied": [full[..., 0, :, :]],
        "diag": [full.diagonal(0, -2, -1)],
        "spherical": [full[..., 0, 0]],
        "factor": [roots[..., :2], rng.uniform(0.5, 1, (k, d))],
    }[kind]
    weights = rng.dirichlet(np.full(k, 3.0), batch_shapes[0])
    return [weights, rng.normal(size=(*batch_shapes[1], k, d)), *covariances]


def build_mixture(kind, parameters, lib=lambda array: array):
    arrays = map(lib, parameters)
    return Mixture.from_factors(*arrays) if kind == "factor" else Mixture(*arrays, kind)


def iterate_dense_parameters(kind, parameters):
    """Yield each batch index, with that mixture's weights, means and covariances (k, d, d)."""
    weights, means, covariances, *specific_variances = parameters
    k, d = means.shape[-2:]
    if kind == "factor":
        covariances = covariances @ covariances.mT + specific_variances[0][..., None] * np.eye(d)
    elif kind == "tied":
        covariances = covariances[..., None, :, :]
    elif kind != "full":
        covariances = covariances[(..., *[None] * (1 if kind == "diag" else 2))] * np.eye(d)
    shape = np.broadcast_shapes(weights.shape[:-1], means.shape[:-2], covariances.shape[:-3])
    pairs = (weights, (k,)), (means, (k, d)), (covariances, (k, d, d))
    for index in np.ndindex(shape):
        yield index, [np.broadcast_to(array, shape + core)[index] for array, core in pairs]


def assert_autograd_matches_differences(lib, compute_loss, values, tolerance=1e-5):
    """Compare Torch's gradients with central differences in NumPy, along random directions."""
    rng, leaves = np.random.default_rng(0), [lib(value).requires_grad_() for value in values]
    gradients = lib.module.autograd.grad(compute_loss(*leaves), leaves)
    for i, gradient in enumerate(map(lib.to_numpy, gradients)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        upper, lower = (
            compute_loss(*values[:i], values[i] + s, *values[i + 1 :]) for s in (step, -step)
        )
        np.testing.assert_allclose(
            (gradient * step).sum() / 1e-6, (upper - lower) / 2e-6, tolerance, tolerance
        )
