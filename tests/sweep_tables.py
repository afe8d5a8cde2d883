"""The sweep with `StudentTMixture`, its search and `TabularMixture`. Each seed defines one case.

    python -m tests.sweep_tables --cases 400 --first 0 --backends numpy,torch

A fit must have finite results in the input's dtype, match the reference log-densities, and recover
the clusters whenever scikit-learn's default fit does.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from gmm_xp import StudentTMixture, StudentTMixtureSearch, TabularMixture

from . import sweep
from .reference_student_t import compute_t_log_density, get_t_parameters
from .reference_tabular import compute_reference_log_joint
from .sweep_runner import run_sweep

ESTIMATORS = ("student-t", "tabular", "student-t", "tabular", "search")
"""The sweep's checks treat the name "search" as an estimator that selects n_components."""
WELL_CONDITIONED_PERTURBATIONS = ("none", "rounded", "binary", "zero-inflated", "outlier")
"""For the others, the references' own rounding errors exceed the tolerance."""

KNOWN_FAILURES = {
    27: "With spherical scales and mixed units, a merge and a split have the higher likelihood.",
    190: "With missing cells and 29 rows in 60 features, no start separates the clusters.",
    234: "A search splits a cluster, so that one part has heavy tails for the outlier.",
    387: "BIC prefers two spheres for an ellipsoid, so no component is spare for the fill rows.",
}
"""The cause of each failure that the default fit is not expected to avoid, by seed."""


def draw_case(seed):
    """Return the sweep's case for `seed`, with a covariance type that the estimator supports."""
    case, estimator = sweep.draw_case(seed), ESTIMATORS[seed % len(ESTIMATORS)]
    type_name = sweep.NEAREST_SKLEARN_TYPE.get(case.covariance_type, case.covariance_type)
    if (estimator, type_name) == ("tabular", "spherical"):
        type_name = "diag"
    return replace(case, estimator=estimator, covariance_type=type_name)


def make_table(case):
    """Make the sweep's table. For `TabularMixture`, its first column may become log-normal."""
    data = sweep.make_table(case)
    if case.estimator == "tabular" and case.perturbation in ("none", "binary", "zero-inflated"):
        data.X[:, 0] = np.exp(data.X[:, 0] / 3)
    return data


def remove_gross_errors(case, data):
    """Return `case` and `data` without the rows to which a Student-t fit need give no component.

    Those are the outlier, and for a search the fill rows. A fixed n_components counts the latter.
    """
    perturbations = {"student-t": ["outlier"], "search": sweep.OUTLIER_VALUES, "tabular": []}
    if case.perturbation not in perturbations[case.estimator]:
        return case, data
    is_inlier = data.labels < len(case.sizes)
    fields = {name: rows[is_inlier] for name, rows in vars(data).items() if rows is not None}
    return replace(case, perturbation="none"), replace(data, **fields)


def fit_case(case, data, lib):
    settings = {"random_state": case.seed}
    if case.estimator == "tabular":
        model = TabularMixture(case.k, covariance_type=case.covariance_type, **settings)
    else:
        settings["missing"] = "marginalize" if case.missing else "raise"
        # With a fixed value, a search would validly split the Gaussian clusters.
        options = ("auto", "tied") if case.estimator == "search" else ("auto", "tied", 4)
        settings["degrees_of_freedom"] = options[case.seed % len(options)]
        model = StudentTMixture(case.k, covariance_type=case.covariance_type, **settings)
    if case.estimator == "search":
        types = [case.covariance_type]
        model = StudentTMixtureSearch(case.n_components, covariance_types=types, **settings)
    model.fit(lib(data.X), sample_weight=None if data.weights is None else lib(data.weights))
    return model.best_estimator_ if case.estimator == "search" else model


def check_scores(case, data, model, lib):
    scores = lib.to_numpy(model.score_samples(lib(data.X)))
    assert scores.dtype == case.dtype, f"wrong dtype: the scores are {scores.dtype}"
    assert np.isfinite(scores).all(), "scores not finite"
    if case.perturbation not in WELL_CONDITIONED_PERTURBATIONS:
        return
    X = data.X[:8].astype(float)
    if case.estimator == "tabular":
        # The reference infers the columns of whole numbers, so it needs all rows.
        log_joint = compute_reference_log_joint(model.to("cpu"), pd.DataFrame(data.X, dtype=float))
        expected = logsumexp(log_joint[:8], axis=1)
    else:
        expected = compute_t_log_density(X, *get_t_parameters(model, lib.to_numpy))
    tol = 1e-3 if case.dtype == "float32" else 1e-6
    assert np.allclose(scores[:8], expected, tol, tol), f"wrong score: {scores[:8]}, not {expected}"


def check_case(case, lib):
    """Raise an AssertionError, or the exception from the fit, if `case` fails."""
    data = make_table(case)
    inlier_case, inlier_data = remove_gross_errors(case, data)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("ignore", UserWarning)  # expected for many of these cases
        model = fit_case(inlier_case, data, lib)
        check_scores(case, data, model, lib)
        sweep.check_clusters(inlier_case, inlier_data, model, lib)


def main():
    def check_seed(seed, lib):
        check_case(draw_case(seed), lib)

    program = "python -m tests.sweep_tables"
    return run_sweep(program, __doc__, 400, draw_case, check_seed, KNOWN_FAILURES)


if __name__ == "__main__":
    sys.exit(main())
