"""Test data generators, reference implementations and assertion helpers."""

import tracemalloc
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
TRIANGLE = [[0, 0], [12, 0], [0, 12]]
FITTED_ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_")
parametrize_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
parametrize_dtype = pytest.mark.parametrize("dtype", ["float64", "float32"])


def make_blobs(centers=TRIANGLE, sd=1.0, n=100, seed=0):
    centers = np.array(centers, float)
    labels = np.repeat(np.arange(len(centers)), n)
    noise = np.random.default_rng(seed).normal(size=(len(labels), centers.shape[1]))
    return centers[labels] + noise * np.broadcast_to(sd, len(centers))[labels, None], labels


def make_overlapping(n=400, d=3, k=3, seed=0, separation=2.0):
    rng = np.random.default_rng(seed)
    covariance_factors = np.eye(d) + rng.normal(size=(k, d, d)) * 0.4 / np.sqrt(d)
    means = rng.normal(size=(k, d)) * separation + 3
    labels = rng.integers(k, size=n)
    X = rng.normal(size=(n, d))
    for j in range(k):
        X[labels == j] = X[labels == j] @ covariance_factors[j] + means[j]
    return X


def make_initial_settings(X, k=3, covariance_type="full", iterations=6):
    """Return fully initialized, unaccelerated EM settings that scikit-learn also accepts."""
    d = X.shape[1]
    precisions = {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }[covariance_type]
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "weights_init": np.full(k, 1 / k),
        "means_init": (np.nan_to_num(X[:k]) + np.nanmean(X, axis=0)) / 2,
        "precisions_init": precisions / 4,
        "reg_covar": 1e-6 if covariance_type in ("full", "tied") else 1e-14,
        "tol": 0,
        "max_iter": iterations,
    }


@contextmanager
def ignore_convergence_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*did not converge", ConvergenceWarning)
        yield


def fit_unconverged(model, *args, **kwargs):
    """Fit `model`, ignoring the ConvergenceWarning from an intentionally low `max_iter`."""
    with ignore_convergence_warning():
        return model.fit(*args, **kwargs)


def to_dense(covariances, covariance_type, k, d):
    if covariance_type in ("diag", "spherical"):
        return np.reshape(covariances, (k, -1, 1)) * np.eye(d)
    return np.broadcast_to(covariances, (k, d, d))


def get_parameters(model, to_numpy=np.asarray):
    """Return the weights, means and dense covariances in float64."""
    weights, means, covariances = (
        to_numpy(getattr(model, name)).astype(float) for name in FITTED_ATTRIBUTES[:3]
    )
    return weights, means, to_dense(covariances, model.mixture_.covariance_type, *means.shape)


def compute_log_joint(X, weights, means, covariances):
    """Return the (n, k) log joint densities, marginalizing over the NaN entries of `X`."""
    log_joint = np.tile(np.log(weights), (len(X), 1))
    for observed_mask in np.unique(~np.isnan(X), axis=0):
        row_mask = (~np.isnan(X) == observed_mask).all(axis=1)
        for j in range(len(weights) if observed_mask.any() else 0):
            marginal = multivariate_normal(
                means[j, observed_mask], covariances[j][np.ix_(observed_mask, observed_mask)]
            )
            log_joint[row_mask, j] += marginal.logpdf(X[row_mask][:, observed_mask])
    return log_joint


def compute_log_density(X, *parameters):
    return logsumexp(compute_log_joint(X, *parameters), axis=1)


def assert_close(actual, expected, tol=1e-8):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol)


def assert_same_fit(model, reference, tol=1e-8, to_numpy=np.asarray, other_to_numpy=np.asarray):
    for name in FITTED_ATTRIBUTES:
        assert_close(to_numpy(getattr(model, name)), other_to_numpy(getattr(reference, name)), tol)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def is_same_partition(labels, other_labels):
    return (
        len(set(zip(labels, other_labels, strict=True)))
        == len(set(labels))
        == len(set(other_labels))
    )
