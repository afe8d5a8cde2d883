"""Time, coverage and type I error rate of `bootstrap` and `likelihood_ratio_test`."""

import shutil
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import threadpoolctl
from sklearn import mixture

from gmm_xp import GaussianMixture, Mixture, bootstrap, likelihood_ratio_test

from . import data
from .timing import measure_seconds

RESAMPLES = 999
BASELINE_RESAMPLES = 50
"""scikit-learn's loops run this many resamples, and their time is scaled up."""

_MCLUST_SCRIPT = """
suppressMessages(library(mclust)); set.seed(0); arguments <- commandArgs(TRUE)
X <- as.matrix(read.csv(arguments[1], header=FALSE)); k <- as.integer(arguments[2])
fit <- Mclust(X, k, "VVV", verbose=FALSE)
cat(system.time(MclustBootstrap(fit, 999, "bs", verbose=FALSE))[["elapsed"]], "")
cat(system.time(mclustBootstrapLRT(X, "VVV", nboot=999, maxG=1, verbose=FALSE))[["elapsed"]])
"""


def _time_mclust(X, k):
    """Return mclust's times for a bootstrap of k components and a test of 1 against 2."""
    if shutil.which("Rscript") is None:
        return None, None
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(path := Path(directory) / "data.csv", X, delimiter=",")
        command = ["Rscript", "-e", _MCLUST_SCRIPT, path, str(k)]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
    return (None, None) if process.returncode else map(float, process.stdout.split())


def _run_sklearn_bootstrap(model, X):
    """Refit scikit-learn from `model`, as `bootstrap` does, but without matching components."""
    rng = np.random.default_rng(0)
    start = {
        f"{name}_init": getattr(model, f"{name}_") for name in ("weights", "means", "precisions")
    }
    sklearn_model = mixture.GaussianMixture(
        model.n_components, tol=model.tol, max_iter=1000, **start
    )
    for _ in range(BASELINE_RESAMPLES):
        sklearn_model.fit(X[rng.integers(len(X), size=len(X))])


def _run_sklearn_test(X, tol):
    rng = np.random.default_rng(0)
    sklearn_models = [
        mixture.GaussianMixture(k, tol=tol, max_iter=1000, random_state=0) for k in (1, 2)
    ]
    for _ in range(BASELINE_RESAMPLES):
        rows = rng.multivariate_normal(X.mean(axis=0), np.cov(X.T), len(X))
        for sklearn_model in sklearn_models:
            sklearn_model.fit(rows).score(rows)


def _measure_row(name, call, baseline, mclust_time):
    row = {
        "call": name,
        "gmm_xp": measure_seconds(call),
        "scikit-learn": None,
        "mclust": mclust_time,
    }
    if baseline:
        row["scikit-learn"] = measure_seconds(baseline) * RESAMPLES / BASELINE_RESAMPLES
    return row | {
        f"{peer} x": row[peer] and row[peer] / row["gmm_xp"] for peer in ("scikit-learn", "mclust")
    }


def benchmark_resampling(options):
    """Seconds for 999 resamples on one thread, all at mclust's default tolerance"""
    for n, d, k in ((300, 2, 2), (1000, 4, 3)):
        X, shape = data.make_clusters(n, d, k, seed=1), f"{n}x{d}"
        # mclust stops at a relative log-likelihood change of 1e-5.
        tol = 1e-5 * abs(GaussianMixture(k, random_state=0).fit(X).score(X))
        model = GaussianMixture(k, tol=tol, random_state=0).fit(X)
        mclust_bootstrap_time, mclust_test_time = _time_mclust(X, k)
        with threadpoolctl.threadpool_limits(1):
            call = partial(bootstrap, model, X, RESAMPLES, 0)
            rows = [
                _measure_row(
                    f"bootstrap {shape} k={k}",
                    call,
                    partial(_run_sklearn_bootstrap, model, X),
                    mclust_bootstrap_time,
                )
            ]
            for name, estimator, baseline in (
                (
                    "one start",
                    GaussianMixture(n_init=1, tol=tol),
                    partial(_run_sklearn_test, X, tol),
                ),
                ("default search and tol", GaussianMixture(), None),
            ):
                call = partial(likelihood_ratio_test, estimator, X, RESAMPLES, 0)
                rows.append(
                    _measure_row(
                        f"test of 1 against 2, {shape}, {name}", call, baseline, mclust_test_time
                    )
                )
        yield from rows


_COVARIANCES = [[[1, 0.4], [0.4, 1]], [[0.6, -0.2], [-0.2, 1.5]]]
TRUE_MIXTURES = {
    "one": Mixture([1.0], [[0.0, 0.0]], _COVARIANCES[:1]),
    "two, separated": Mixture([0.4, 0.6], [[0.0, 0.0], [6, 2]], _COVARIANCES),
    "two, overlapping": Mixture([0.4, 0.6], [[0.0, 0.0], [3, 1]], _COVARIANCES),
}


def _simulate_datasets(name, n, trials):
    """Yield datasets from a known mixture, sampled with NumPy rather than `Mixture.sample`."""
    true_mixture, rng = TRUE_MIXTURES[name], np.random.default_rng(0)
    cholesky_factors = np.linalg.cholesky(true_mixture.covariances)
    for _ in range(trials):
        labels = rng.choice(true_mixture.n_components, n, p=true_mixture.weights)
        yield (
            true_mixture.means[labels]
            + (cholesky_factors[labels] @ rng.normal(size=(n, 2, 1)))[..., 0]
        )


def benchmark_coverage(options):
    """Percentage of 1,000 datasets whose 95% interval covers the true value (standard error 0.7)"""
    for name, n in (("two, separated", 500), ("two, overlapping", 500), ("two, separated", 100)):
        true_mixture, hits = TRUE_MIXTURES[name], {"weights": [], "means": [], "covariances": []}
        for seed, X in enumerate(_simulate_datasets(name, n, 1000)):
            with warnings.catch_warnings(action="ignore"):
                model = GaussianMixture(2, random_state=seed).fit(X)
                low, high = bootstrap(model, X, 199, seed).confidence_interval(0.95)
            for parameter, is_covered in hits.items():
                value = getattr(true_mixture, parameter)
                is_covered.append(
                    (getattr(low, parameter) <= value) & (value <= getattr(high, parameter))
                )
        rates = {
            parameter: 100 * np.mean(is_covered, axis=0) for parameter, is_covered in hits.items()
        }
        ranges = {
            parameter: f"{rate.min():.1f} to {rate.max():.1f}" for parameter, rate in rates.items()
        }
        yield {"components": name, "rows": n} | ranges


def benchmark_test_size(options):
    """Percentage of 500 data sets of 200 rows in which a true k is rejected, by level"""
    single_start = {"n_init": 1, "tol": 1e-3}
    for name, settings in (
        ("one", {}),
        ("one", single_start),
        ("two, separated", {}),
        ("two, separated", single_start),
    ):
        estimator = GaussianMixture(TRUE_MIXTURES[name].n_components, **settings)
        with warnings.catch_warnings(action="ignore"):
            pvalues = np.array(
                [
                    likelihood_ratio_test(estimator, X, 19, seed).pvalue
                    for seed, X in enumerate(_simulate_datasets(name, 200, 500))
                ]
            )
        rates = {f"{level:.0%}": 100 * np.mean(pvalues <= level) for level in (0.05, 0.1, 0.5)}
        yield {"components": name, "settings": "one start" if settings else "default"} | rates
