"""Run every public feature once in one array library, and compare it with NumPy in float64.

    python -m tests.smoke torch-cuda float32

It needs no pytest, and prints each result as soon as it has it.
"""

import argparse
import io
import sys
import time
import traceback
import warnings

import numpy as np

import gmm_xp
from gmm_xp import GaussianMixture

from .libraries import LIBRARIES, Library

TOLERANCES = {"float64": 1e-5, "float32": 5e-3}


def make_clusters(n, d, k, spread=12):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % k
    X = rng.normal(size=(n, d)) + spread * rng.normal(size=(k, d))[labels]
    return X.astype("float32").astype(float), labels  # the same values in both dtypes


X, LABELS = make_clusters(900, 4, 3)
INCOMPLETE = np.where(np.arange(X.size).reshape(X.shape) % 11 == 0, np.nan, X)
POSITIVE = 0.1 + np.arange(X.size).reshape(X.shape) % 3 / 8


def make_model(n_components=3, estimator=GaussianMixture, **settings):
    return estimator(n_components, random_state=0, **settings)


def fit_means(convert, rows=X, arguments=None, **settings):
    arguments = {name: convert(values) for name, values in (arguments or {}).items()}
    return make_model(**settings).fit(convert(rows), **arguments).means_


def score_large_fit(convert, n, d, k, covariance_type, spread=12):
    rows = convert(make_clusters(n, d, k, spread)[0])
    return make_model(k, covariance_type=covariance_type).fit(rows).score(rows)


def fit_model(convert, **settings):
    return make_model(**settings).fit(convert(X))


def fit_stream(convert):
    model = make_model()
    for batch in np.split(X, 3):
        model.partial_fit(convert(batch))
    return model.means_


def reload_means(convert):
    file = io.BytesIO()
    fit_model(convert).save(file)
    return gmm_xp.load(io.BytesIO(file.getvalue())).means_


def count_sample_deviations(convert):
    """Count the whole multiples of five standard errors in the error of a sample's mean."""
    mixture, n = fit_model(convert).mixture_, 20_000
    errors = mixture.sample(n, 0).mean(0) - mixture.mean()
    return abs(errors) // convert(5 * X.std(axis=0) / n**0.5)


def compute_bootstrap_ratio(convert):
    """Round a standard error, as a multiple of its exact value."""
    result = gmm_xp.bootstrap(fit_model(convert), convert(X), 50, 0)
    return round(float(result.standard_error.means.mean()) * (len(X) / 3) ** 0.5)


FEATURES = {
    **{
        f"fit {name}": lambda convert, name=name: fit_means(convert, covariance_type=name)
        for name in ("full", "diag", "tied", "spherical", "VEV", "VVE", "EVI")
    },
    "numeric settings": lambda c: fit_means(c, n_init=2, tol=1e-3, reg_covar=1e-6),
    "predict": lambda c: fit_model(c).predict(c(X)),
    "predict_proba": lambda c: fit_model(c).predict_proba(c(X)),
    "score_samples": lambda c: fit_model(c).score_samples(c(X)),
    "bic": lambda c: fit_model(c).bic(c(X)),
    "sample": count_sample_deviations,
    "large full": lambda c: score_large_fit(c, 100_000, 8, 6, "full"),
    "many components": lambda c: score_large_fit(c, 20_000, 16, 64, "diag"),
    "many narrow components": lambda c: score_large_fit(c, 20_000, 6, 64, "full", 300),
    "shrinkage": lambda c: make_model().fit(c(X[:45])).covariances_,
    "rounded values": lambda c: fit_means(c, X.round()),
    "collinear columns": lambda c: fit_means(c, np.c_[X, 2 * X[:, 0]]),
    "sample_weight": lambda c: fit_means(c, arguments={"sample_weight": POSITIVE[:, 0]}),
    "missing": lambda c: fit_means(c, INCOMPLETE, missing="marginalize"),
    "impute": lambda c: fit_model(c).impute(c(INCOMPLETE)),
    "measurement_cov": lambda c: fit_means(c, arguments={"measurement_cov": POSITIVE}),
    "noise": lambda c: fit_means(c, noise=True),
    "fixed": lambda c: fit_means(c, weights_init=[1 / 3] * 3, fixed={"weights": True}),
    "labels": lambda c: make_model().fit(c(X), labels=np.where(X[:, 0] > 0, LABELS, -1)).means_,
    "factor": lambda c: fit_means(c, covariance_type="factor", n_factors=1),
    "bayesian": lambda c: fit_means(c, estimator=gmm_xp.BayesianGaussianMixture),
    "student_t": lambda c: fit_means(c, estimator=gmm_xp.StudentTMixture, degrees_of_freedom=5),
    "tabular": lambda c: (
        make_model(estimator=gmm_xp.TabularMixture, categorical_features=[-1])
        .fit(c(np.c_[X, LABELS]))
        .means_
    ),
    "partial_fit": fit_stream,
    "adapt": lambda c: fit_model(c).adapt(c(X[:30] + 1)).means_,
    "fit_many": lambda c: gmm_xp.fit_many(make_model(), [c(X[:450]), c(X[450:])])[1].means_,
    "search": lambda c: (
        make_model([2, 3, 4], gmm_xp.GaussianMixtureSearch, covariance_types="diag")
        .fit(c(X))
        .best_estimator_.means_
    ),
    "classifier": lambda c: (
        make_model(1, gmm_xp.GaussianMixtureClassifier).fit(c(X), LABELS).predict_proba(c(X))
    ),
    "bootstrap": compute_bootstrap_ratio,
    "likelihood_ratio_test": lambda c: (
        gmm_xp.likelihood_ratio_test(make_model(2), c(X), 19, 0).pvalue
    ),
    "save and load": reload_means,
    "statistics": lambda c: fit_model(c).mixture_.statistics(c(X)).counts,
    "regress": lambda c: fit_model(c).mixture_.regress([0, 1], c(X[:, :2]))[0],
    "conditional": lambda c: fit_model(c).mixture_.conditional([0], c(X[0, :1])).mean(),
    "batch": lambda c: fit_model(c).mixture_.conditional([0], c(X[:50, :1])).mean(),
    "affine_transform": lambda c: fit_model(c).mixture_.affine_transform(c(X[:2])).means,
    "decision_boundaries": lambda c: fit_model(c).mixture_.marginal([0]).decision_boundaries(),
    "wasserstein_distance": lambda c: float(
        gmm_xp.wasserstein_distance(fit_model(c).mixture_, make_model().fit(c(X + 1)).mixture_)
    ),
    "denoise": lambda c: fit_model(c).denoise(c(X), c(POSITIVE)),
    "imputer": lambda c: make_model(estimator=gmm_xp.MixtureImputer).fit_transform(c(INCOMPLETE)),
    "merge_components": lambda c: gmm_xp.merge_components(fit_model(c), c(X), 3).predict(c(X)),
    "ppf": lambda c: fit_model(c).mixture_.marginal([0]).ppf(c([0.1, 0.5, 0.9])),
}


def compute_error(feature, library, dtype):
    """Compute the largest error of `feature` in `library`, relative to 1 + NumPy's result."""
    expected, actual = feature(np.asarray), feature(lambda values: library(values, dtype))
    if not isinstance(actual, int | float | np.generic) and feature is not reload_means:
        actual = library.to_numpy(actual)  # which also checks its library and device
    return float(np.max(abs(actual - expected) / (1 + abs(expected))))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.smoke", description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("dtype", choices=TOLERANCES)
    parser.add_argument("--shard", nargs=2, type=int, default=[0, 1], metavar=("INDEX", "COUNT"))
    options = parser.parse_args()
    library, failure_count = Library(options.library), 0
    warnings.simplefilter("error", RuntimeWarning)
    for name in list(FEATURES)[options.shard[0] :: options.shard[1]]:
        start, error = time.perf_counter(), np.inf
        try:
            with library.active():
                error = compute_error(FEATURES[name], library, options.dtype)
        except Exception:
            traceback.print_exc(limit=-6, file=sys.stdout)
        has_passed = error < TOLERANCES[options.dtype]
        failure_count += not has_passed
        print(
            f"{'ok' if has_passed else 'FAILED'} {options.library} {options.dtype} {name}: "
            f"error {error:.1e}, {time.perf_counter() - start:.1f} s",
            flush=True,
        )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
