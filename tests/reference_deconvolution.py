"""Row-by-row reference implementation of extreme deconvolution (Bovy, Hogg and Roweis)."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from .reference_em import estimate_covariances

CENTERS = np.array([[0.0, 0.0], [0.0, 4.0], [4.0, 0.0]])


def to_matrices(measurement_cov):
    return (
        measurement_cov
        if measurement_cov.ndim == 3
        else np.array([np.diag(row) for row in measurement_cov])
    )


def add_measurement_errors(X, form, low=0.2, high=1.5, seed=0):
    """Return `X` plus Gaussian errors, and their covariances in `form` "variances" or "matrices".

    The error scales are log-uniform between `low` and `high`.
    """
    rng = np.random.default_rng([seed, 7])
    n, d = X.shape
    cov_factors = np.exp(rng.uniform(np.log(low), np.log(high), (n, d, 1))) * np.eye(d)
    if form == "matrices":
        cov_factors = cov_factors @ (np.eye(d) + rng.normal(size=(n, d, d)) / 2)
    measurement_cov = cov_factors @ cov_factors.mT
    X = X + (cov_factors @ rng.normal(size=(n, d, 1)))[..., 0]
    return X, measurement_cov if form == "matrices" else measurement_cov.diagonal(0, 1, 2).copy()


def compute_posterior(X, measurement_cov, weights, means, covariances):
    """Return log(weight · density), (n, k), and the true values' posterior moments by component."""
    (n, d), k = X.shape, len(weights)
    log_joint = np.tile(np.log(weights), (n, 1))
    posterior_means, posterior_covariances = (
        np.tile(means, (n, 1, 1)),
        np.tile(covariances, (n, 1, 1, 1)),
    )
    for i, row_cov in enumerate(to_matrices(measurement_cov)):
        observed_mask = ~np.isnan(X[i])
        R = np.eye(d)[observed_mask]
        for j in range(k if observed_mask.any() else 0):
            T = R @ covariances[j] @ R.T + row_cov[observed_mask][:, observed_mask]
            log_joint[i, j] += multivariate_normal.logpdf(X[i, observed_mask], R @ means[j], T)
            gain = covariances[j] @ R.T @ np.linalg.inv(T)
            posterior_means[i, j] += gain @ (X[i, observed_mask] - R @ means[j])
            posterior_covariances[i, j] -= gain @ R @ covariances[j]
    return log_joint, posterior_means, posterior_covariances


def run_em_step(X, measurement_cov, sample_weight, parameters, covariance_type, labels=None):
    """Return the weights, means and dense covariances after one EM step."""
    log_joint, posterior_means, posterior_covariances = compute_posterior(
        X, measurement_cov, *parameters
    )
    if labels is not None:
        log_joint[
            (labels[:, None] >= 0) & (labels[:, None] != np.arange(log_joint.shape[1]))
        ] = -np.inf
    responsibilities = (
        np.exp(log_joint - logsumexp(log_joint, axis=1, keepdims=True)) * sample_weight[:, None]
    )
    counts = responsibilities.sum(axis=0)
    means = np.einsum("nk,nkd->kd", responsibilities, posterior_means) / counts[:, None]
    offsets = posterior_means - means
    scatter = np.einsum(
        "nk,nkde->kde",
        responsibilities,
        offsets[..., None] * offsets[:, :, None] + posterior_covariances,
    )
    return counts / counts.sum(), means, estimate_covariances(scatter, counts, covariance_type)


def compute_log_likelihood(X, measurement_cov, weights, means, covariances):
    """Return the total log-likelihood. `X` must have no missing values."""
    T = covariances[:, None] + to_matrices(measurement_cov)
    offsets = (X - means[:, None])[..., None]
    squared_distances = (offsets.mT @ np.linalg.solve(T, offsets))[..., 0, 0]
    log_joint = (
        np.log(weights)[:, None] - (np.linalg.slogdet(2 * np.pi * T)[1] + squared_distances) / 2
    )
    return logsumexp(log_joint, axis=0).sum()


def find_nearby_maximum(X, measurement_cov, parameters, covariance_type):
    """Return the total log-likelihood that BFGS reaches when initialized at `parameters`."""
    (k, d), measurement_cov = parameters[1].shape, to_matrices(measurement_cov)
    cholesky_factors = np.linalg.cholesky(parameters[2] + 1e-4 * np.eye(d))
    free_factors = {
        "full": cholesky_factors,
        "tied": cholesky_factors[:1],
        "diag": cholesky_factors.diagonal(0, 1, 2)[..., None],
    }
    free_factors = free_factors.get(covariance_type, cholesky_factors[:, :1, :1])

    def compute_loss(vector):
        log_weights, means, factors = np.split(vector, [k, k + k * d])
        factors = factors.reshape(free_factors.shape) * (
            1 if covariance_type in ("full", "tied") else np.eye(d)
        )
        weights = np.exp(log_weights - logsumexp(log_weights))
        return -compute_log_likelihood(
            X, measurement_cov, weights, means.reshape(k, d), factors @ factors.mT
        )

    initial_vector = np.r_[np.log(parameters[0]), parameters[1].ravel(), free_factors.ravel()]
    return -minimize(compute_loss, initial_vector, method="BFGS", options={"maxiter": 25}).fun
