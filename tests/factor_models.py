"""Mixtures of factor analyzers with known parameters, and samples drawn from them."""

import numpy as np

from gmm_xp import (
    GaussianMixture,
)

from .support import (
    assert_close,
    get_parameters,
)

DEFINING = ("weights_", "means_", "loadings_", "specific_variances_")


def make_factor_parameters(k=3, d=8, q=2, separation=4.0, seed=0):
    rng = np.random.default_rng(seed)
    means, loadings = separation * rng.normal(size=(k, d)), rng.normal(size=(k, d, q))
    return np.full(k, 1 / k), means, loadings, rng.uniform(0.3, 1.5, (k, d))


def sample_factor_rows(n, weights, means, loadings, specific_variances, seed=1):
    rng, (k, d, q) = np.random.default_rng(seed), loadings.shape
    labels = rng.permutation(n) % k
    common_part = np.einsum("ndq,nq->nd", loadings[labels], rng.normal(size=(n, q)))
    return means[labels] + common_part + rng.normal(size=(n, d)) * specific_variances[
        labels
    ] ** 0.5, labels


def to_dense_parameters(weights, means, loadings, specific_variances):
    return (
        weights,
        means,
        loadings @ loadings.mT + specific_variances[..., None] * np.eye(means.shape[1]),
    )


def add_missing_values(X):
    return np.where(np.random.default_rng(2).random(X.shape) < 0.15, np.nan, X)


def make_factor_model(k=3, q=2, **settings):
    return GaussianMixture(k, covariance_type="factor", n_factors=q, random_state=0, **settings)


def make_fitted_model(parameters, **settings):
    model = make_factor_model(len(parameters[0]), parameters[2].shape[2], **settings)
    for name, value in zip(DEFINING, parameters, strict=True):
        setattr(model, name, value)
    return model


def assert_same_factor_fit(model, reference, tol=1e-7, to_numpy=np.asarray):
    for actual, expected in zip(
        get_parameters(model, to_numpy), get_parameters(reference), strict=True
    ):
        assert_close(actual, expected, tol)


TRUTH = make_factor_parameters()
X, LABELS = sample_factor_rows(600, *TRUTH)
