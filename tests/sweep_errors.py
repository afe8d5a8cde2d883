"""The sweep with measurement errors added to the data. Each seed defines one case.

    python -m tests.sweep_errors --cases 3000 --first 0 --backends numpy,torch

A fit must have valid parameters, match the reference log-densities, and recover the clusters
whenever the fit to the true values does.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

from gmm_xp import GaussianMixture, GaussianMixtureSearch

from . import sweep
from .reference_deconvolution import add_measurement_errors, compute_posterior
from .support import get_parameters
from .sweep_runner import run_sweep

ESTIMATORS = ("default", "n_init=10", "shrink", "search")
PERTURBATIONS = ("none", "large offset", "rounded", "constant in a cluster")
ERROR_PATTERNS = ("small", "unequal", "some exact", "some rows huge")
MAX_FEATURES, MAX_CLUSTER_SIZE = 12, 400


def draw_case(seed):
    """Return a size-limited sweep case, the format of measurement_cov and the error pattern."""
    rng, case = np.random.default_rng([seed, 2]), sweep.draw_case(seed)
    estimator, perturbation, error_format, error_pattern = (
        options[rng.integers(len(options))]
        for options in (ESTIMATORS, PERTURBATIONS, ("variances", "matrices"), ERROR_PATTERNS)
    )
    sizes = tuple(min(size, MAX_CLUSTER_SIZE) for size in case.sizes)
    d = min(case.d, MAX_FEATURES)
    return (
        replace(case, estimator=estimator, perturbation=perturbation, sizes=sizes, d=d),
        error_format,
        error_pattern,
    )


def make_observations(case, error_format, error_pattern):
    """Return the true data, the observed data and measurement_cov."""
    true_data = sweep.make_table(case)
    error_range = (0.01, 0.1) if error_pattern == "small" else (0.05, 0.7)
    X, measurement_cov = add_measurement_errors(
        true_data.X.astype(float), error_format, *error_range, seed=case.seed
    )
    is_modified, is_identifiable = np.arange(len(X)) % 4 == 0, true_data.is_identifiable
    if error_pattern == "some exact":
        X[is_modified], measurement_cov[is_modified] = true_data.X[is_modified], 0
    elif error_pattern == "some rows huge":
        X[is_modified] += 1e4 * (X - true_data.X)[is_modified]
        measurement_cov[is_modified] *= 1e8
        is_identifiable = is_identifiable & ~is_modified
    return (
        true_data,
        replace(true_data, X=X.astype(case.dtype), is_identifiable=is_identifiable),
        measurement_cov.astype(case.dtype),
    )


def fit_case(case, data, measurement_cov, lib):
    settings = {"random_state": case.seed, "missing": "marginalize" if case.missing else "raise"}
    weights = None if data.weights is None else lib(data.weights)
    fit_arguments = {"X": lib(data.X), "sample_weight": weights, "measurement_cov": measurement_cov}
    if case.estimator == "search":
        model = GaussianMixtureSearch(
            case.n_components, covariance_types=[case.covariance_type], **settings
        )
        return model.fit(**fit_arguments).best_estimator_
    estimator_settings = {"n_init=10": {"n_init": 10}, "shrink": {"reg_covar": "shrink"}}
    settings |= estimator_settings.get(case.estimator, {})
    return GaussianMixture(case.k, covariance_type=case.covariance_type, **settings).fit(
        **fit_arguments
    )


def compute_rand_index(case, data, model, measurement_cov, lib):
    expected = data.labels[data.is_identifiable]
    actual = lib.to_numpy(model.predict(lib(data.X), measurement_cov=measurement_cov))[
        data.is_identifiable
    ]
    if case.may_split:  # map each component to its majority cluster
        actual = [np.bincount(expected[actual == j]).argmax() for j in actual]
    return adjusted_rand_score(expected, actual)


def check_case(seed, lib):
    """Raise an AssertionError, or the exception from the fit, if the case for `seed` fails."""
    case, error_format, error_pattern = draw_case(seed)
    true_data, data, measurement_cov = make_observations(case, error_format, error_pattern)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("ignore", UserWarning)
        model = fit_case(case, data, lib(measurement_cov), lib)
        sweep.check_parameters(case, model, lib)
        X, row_covariances = data.X[:8], measurement_cov[:8]
        scores = lib.to_numpy(model.score_samples(lib(X), measurement_cov=lib(row_covariances)))
        log_joint = compute_posterior(
            X.astype(float), row_covariances.astype(float), *get_parameters(model, lib.to_numpy)
        )[0]
        tol = 1e-4 if case.dtype == "float32" else 1e-7
        assert np.allclose(scores, logsumexp(log_joint, axis=1), tol, tol), "wrong score"
        if (
            rand_index := compute_rand_index(case, data, model, lib(measurement_cov), lib)
        ) <= sweep.RAND_INDEX_THRESHOLD:
            if error_pattern == "some rows huge":  # those rows carry no information
                fields = {
                    name: value if value is None else value[data.is_identifiable]
                    for name, value in vars(true_data).items()
                }
                true_data = sweep.CaseData(**fields)
            error_free_rand_index = compute_rand_index(
                case, true_data, fit_case(case, true_data, None, lib), None, lib
            )
            assert error_free_rand_index <= sweep.RAND_INDEX_THRESHOLD, (
                f"clusters lost: adjusted Rand index {rand_index:.2f}"
            )


def main():
    return run_sweep("python -m tests.sweep_errors", __doc__, 3000, draw_case, check_case)


if __name__ == "__main__":
    sys.exit(main())
