"""Student-t mixtures by SciPy and the textbook formulas, and data to fit."""

import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_t

from .support import to_dense


def make_student_t(means, sizes, dof=3.0, seed=0):
    """Draw clusters with identity scale matrices, and return them with their labels."""
    rng, means = np.random.default_rng(seed), np.array(means, float)
    labels = np.repeat(np.arange(len(means)), sizes)
    dof = np.broadcast_to(dof, len(means))[labels, None]
    offsets = rng.normal(size=(len(labels), means.shape[1])) * np.sqrt(dof / rng.chisquare(dof))
    return means[labels] + offsets, labels


def get_t_parameters(model, to_numpy=np.asarray):
    """Return the weights, means, dense scale matrices and degrees of freedom in float64."""
    weights, means, scales, dof = (
        to_numpy(getattr(model, name)).astype(float)
        for name in ("weights_", "means_", "scales_", "degrees_of_freedom_")
    )
    return weights, means, to_dense(scales, model.covariance_type, *means.shape), dof


def compute_t_log_joint(X, weights, means, scales, dof):
    """Compute log(weight · density) (n, k) from each row's observed entries."""
    log_joint = np.tile(np.log(weights), (len(X), 1))
    for observed in np.unique(~np.isnan(X), axis=0):
        rows = (~np.isnan(X) == observed).all(axis=1)
        for j in range(len(weights) if observed.any() else 0):
            marginal = multivariate_t(means[j, observed], scales[j][observed][:, observed], dof[j])
            log_joint[rows, j] += marginal.logpdf(X[rows][:, observed])
    return log_joint


def compute_t_log_density(X, *parameters):
    return logsumexp(compute_t_log_joint(X, *parameters), axis=1)


def run_t_em_step(X, sample_weight, covariance_type, weights, means, scales, dof):
    """Run one iteration of McLachlan and Peel's EM with fixed `dof`, and return the parameters."""
    (k, d), log_joint = means.shape, compute_t_log_joint(X, weights, means, scales, dof)
    responsibilities = softmax(log_joint, axis=1) * sample_weight[:, None]
    new_means, scatter = np.zeros((k, d)), np.zeros((k, d, d))
    for j, r in enumerate(responsibilities.T):
        completed, u = X.copy(), np.empty(len(X))
        for observed in np.unique(~np.isnan(X), axis=0):
            rows = (~np.isnan(X) == observed).all(axis=1)
            offsets = X[rows][:, observed] - means[j, observed]
            precision = np.linalg.inv(scales[j][observed][:, observed])
            distances = ((offsets @ precision) * offsets).sum(axis=1)
            u[rows] = (dof[j] + observed.sum()) / (dof[j] + distances)
            slopes = precision @ scales[j][observed]
            completed[rows] = means[j] + offsets @ slopes
            scatter[j] += r[rows].sum() * (scales[j] - scales[j][:, observed] @ slopes)
        new_means[j] = (r * u) @ completed / (r @ u)
        scatter[j] += (r * u * (completed - new_means[j]).T) @ (completed - new_means[j])
    counts = responsibilities.sum(axis=0)
    new_scales = scatter / counts[:, None, None]
    if covariance_type == "tied":
        new_scales[:] = scatter.sum(axis=0) / counts.sum()
    elif covariance_type != "full":
        variances = np.diagonal(new_scales, axis1=1, axis2=2)
        variances = (
            variances if covariance_type == "diag" else variances.mean(axis=1, keepdims=True)
        )
        new_scales = variances[..., None] * np.eye(d)
    return counts / counts.sum(), new_means, new_scales, dof
