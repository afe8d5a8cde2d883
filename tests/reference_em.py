"""Row-by-row reference implementation of EM with noise, labels and fixed means."""

import numpy as np
from scipy.special import logsumexp

from .support import compute_log_joint


def compute_log_joint_with_noise(X, parameters, widths=None, labels=None):
    """Return log(weight · density), of shape (n, k), or (n, k + 1) if `widths` is given.

    The last column is then uniform noise on a box with sides `widths` and weight 1 - sum(weights).
    """
    log_joint = compute_log_joint(X, *parameters)
    if widths is not None:
        log_joint = np.c_[
            log_joint, np.log(1 - parameters[0].sum()) - ~np.isnan(X) @ np.log(widths)
        ]
    if labels is not None:
        log_joint[
            (labels[:, None] >= 0) & (labels[:, None] != np.arange(log_joint.shape[1]))
        ] = -np.inf
    return log_joint


def compute_log_likelihood(X, parameters, widths=None, labels=None):
    return logsumexp(compute_log_joint_with_noise(X, parameters, widths, labels), axis=1).sum()


def estimate_covariances(scatter, counts, covariance_type):
    """Return the maximum-likelihood covariances for `covariance_type`, as dense matrices."""
    d = scatter.shape[-1]
    empirical_covariances = scatter / counts[:, None, None]
    return {
        "full": empirical_covariances,
        "tied": 0 * empirical_covariances + scatter.sum(axis=0) / counts.sum(),
        "diag": empirical_covariances * np.eye(d),
        "spherical": np.trace(empirical_covariances, axis1=1, axis2=2)[:, None, None]
        / d
        * np.eye(d),
    }[covariance_type]


def run_em_step(
    X, sample_weight, parameters, covariance_type, widths=None, labels=None, fixed_means=()
):
    """Return the weights, means and dense covariances after one EM step."""
    log_joint = compute_log_joint_with_noise(X, parameters, widths, labels)
    responsibilities = (
        np.exp(log_joint - logsumexp(log_joint, axis=1, keepdims=True)) * sample_weight[:, None]
    )
    k, d = parameters[1].shape
    counts, means, scatter = (
        responsibilities.sum(axis=0)[:k],
        parameters[1].copy(),
        np.zeros((k, d, d)),
    )
    for j, (mean, covariance) in enumerate(zip(*parameters[1:], strict=True)):
        imputed = X.copy()
        for i in np.flatnonzero(np.isnan(X).any(axis=1)):
            missing_mask, observed_mask = np.isnan(X[i]), ~np.isnan(X[i])
            coefficients = covariance[missing_mask][:, observed_mask] @ np.linalg.inv(
                covariance[observed_mask][:, observed_mask]
            )
            imputed[i, missing_mask] = mean[missing_mask] + coefficients @ (
                X[i, observed_mask] - mean[observed_mask]
            )
            conditional_covariance = (
                covariance[missing_mask][:, missing_mask]
                - coefficients @ covariance[observed_mask][:, missing_mask]
            )
            scatter[j][np.ix_(missing_mask, missing_mask)] += (
                responsibilities[i, j] * conditional_covariance
            )
        if j not in fixed_means:
            means[j] = responsibilities[:, j] @ imputed / counts[j]
        scatter[j] += (responsibilities[:, j] * (imputed - means[j]).T) @ (imputed - means[j])
    return (
        counts / sample_weight.sum(),
        means,
        estimate_covariances(scatter, counts, covariance_type),
    )
