"""The remaining public methods, compared with scikit-learn where it has an equivalent."""

import itertools
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import mixture
from sklearn.base import clone

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, fit_many

from . import data
from .data import Shape
from .timing import DEVICES, convert_array, measure_baseline_seconds, measure_seconds

SINGLE_START = {"n_init": 1, "tol": 1e-3, "random_state": 0}


def compare_calls(name, X, function, baseline, options, n_calls=1):
    """Return milliseconds for `baseline(X)` on NumPy and for `function(X)` on each library.

    `function` may be a dictionary that maps each library to a function.
    """
    row = {"call": name, "dtype": str(X.dtype)}
    row["baseline"] = baseline and 1e3 * measure_baseline_seconds(lambda: baseline(X)) / n_calls
    for library in options.libraries:
        call = partial(
            function[library] if isinstance(function, dict) else function, convert_array(X, library)
        )
        row[library] = 1e3 * measure_seconds(call, library, 0.2) / n_calls
    return row | {
        f"{library} x": baseline and row["baseline"] / row[library]
        for library in options.libraries[:2]
    }


def _make_sampler(model, n):
    return lambda _: model.sample(n)


def benchmark_methods(options):
    """Milliseconds per call on a fitted model; the baseline is scikit-learn"""
    shapes = [Shape("full", 1_000_000, 2, 4), *(data.REFERENCE_SHAPES[i] for i in (1, 4, 6, 7))]
    for shape, dtype in itertools.product(shapes, options.dtypes):
        X = data.make_clusters(*shape[1:], dtype)
        model = GaussianMixture(**data.make_initial_parameters(X, shape), max_iter=3).fit(X)
        sklearn_model = model.to_sklearn()
        for n in (shape.n, 1):
            batch_shape = shape._replace(n=n)
            for name in ("predict", "predict_proba", "score_samples"):
                pair = getattr(model, name), getattr(sklearn_model, name)
                yield compare_calls(f"{name} {batch_shape}", X[:n], *pair, options)
            samplers = {
                library: _make_sampler(model.to(DEVICES[library]), n)
                for library in options.libraries
            }
            yield compare_calls(
                f"sample {batch_shape}", X[:1], samplers, _make_sampler(sklearn_model, n), options
            )


def _make_fit_functions(k, n_seeds, **settings):
    """Return fit functions for gmm_xp and scikit-learn. The iteration count varies by seed."""

    def fit(estimator, X):
        return [estimator(k, **settings | {"random_state": seed}).fit(X) for seed in range(n_seeds)]

    return partial(fit, GaussianMixture), partial(fit, mixture.GaussianMixture)


def benchmark_small_fits(options):
    """Milliseconds per small fit with n_init=1, tol=1e-3; the baseline is scikit-learn"""
    shapes = (200, 1, 2), (500, 2, 3), (1000, 4, 4), (2000, 8, 5), (4000, 16, 4)
    for (n, d, k), dtype in itertools.product(shapes, options.dtypes):
        X = data.make_clusters(n, d, k, dtype)
        yield compare_calls(
            f"fit {n}x{d} k={k}", X, *_make_fit_functions(k, 5, **SINGLE_START), options, n_calls=5
        )


def _run_sklearn_search(X):
    types = ("full", "tied", "diag", "spherical")
    return [
        mixture.GaussianMixture(k, covariance_type=t, **SINGLE_START).fit(X).bic(X)
        for k in range(1, 10)
        for t in types
    ]


def _fit_in_batches(X):
    model = GaussianMixture(8, random_state=0)
    for i in range(0, X.shape[0], 2000):
        model.partial_fit(X[i : i + 2000])


def _generate_feature_cases():
    """Yield each case's name, data, gmm_xp function and baseline function."""
    for n, d, k in ((500, 2, 3), (100_000, 8, 8)):
        yield f"default fit {n}x{d} k={k}", data.make_clusters(n, d, k), *_make_fit_functions(k, 1)
    for n, d, k in ((200_000, 16, 16), (50_000, 64, 256)):
        X = data.make_clusters(n, d, k)
        for init in ("kmeans", "k-means++", "random_from_data"):
            pair = _make_fit_functions(
                k, 1, covariance_type="diag", init_params=init, max_iter=0, **SINGLE_START
            )
            yield f"start {init} {n}x{d} k={k}", X, *pair
    for shape in (Shape("full", 100_000, 8, 5), Shape("full", 20_000, 30, 5)):
        X = data.make_clusters(*shape[1:])
        model = GaussianMixture(
            **data.make_initial_parameters(X, shape), tol=0, max_iter=20, missing="marginalize"
        )
        yield f"20 iterations, complete, {shape}", X, model.fit, None
        X = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
        yield f"20 iterations, 10% missing, {shape}", X, model.fit, None
        yield f"impute, 10% missing, {shape}", X, clone(model).fit(X).impute, None
    yield (
        "partial_fit, 100 batches of 2000x8 k=8",
        data.make_clusters(200_000, 8, 8),
        _fit_in_batches,
        None,
    )
    search = GaussianMixtureSearch(**SINGLE_START)
    yield (
        "search, 36 single-start fits, 9000x4",
        data.make_clusters(9000, 4, 6),
        search.fit,
        _run_sklearn_search,
    )
    yield (
        "fit_many, 1000 single-start fits, 500x2 k=3",
        np.stack([data.make_clusters(500, 2, 3, seed=seed) for seed in range(1000)]),
        lambda datasets: fit_many(GaussianMixture(3, **SINGLE_START), datasets),
        lambda datasets: [mixture.GaussianMixture(3, **SINGLE_START).fit(X) for X in datasets],
    )
    settings = SINGLE_START | {"init_params": "random_from_data", "max_iter": 8, "tol": 0}
    estimators = BayesianGaussianMixture, mixture.BayesianGaussianMixture
    for n, d, k in ((1_000_000, 1, 10), (100_000, 16, 16)):
        pair = (estimator(n_components=k, **settings).fit for estimator in estimators)
        yield f"Bayesian, 8 iterations, {n}x{d} k={k}", data.make_clusters(n, d, k), *pair


def benchmark_features(options):
    """Milliseconds per call; the baseline is scikit-learn, or a loop over it"""
    for name, X, function, baseline in _generate_feature_cases():
        for dtype in options.dtypes:
            yield compare_calls(name, X.astype(dtype), function, baseline, options)


_MCLUST_SCRIPT = """
suppressMessages(library(mclust)); data(GvHD); set.seed(0)
write.csv(GvHD.pos, commandArgs(TRUE)[1], row.names=FALSE)
elapsed <- system.time(fit <- Mclust(GvHD.pos, verbose=FALSE))[["elapsed"]]
cat(elapsed, -fit$bic, fit$modelName, fit$G)
"""


def benchmark_mclust(options):
    """All 14 families with k = 1 to 9 on GvHD.pos (Brinkman et al. 2007), against R's mclust"""
    if shutil.which("Rscript") is None:
        return [{"library": "R with benchmark_mclust is not is_installed"}]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "data.csv"
        process = subprocess.run(
            ["Rscript", "-e", _MCLUST_SCRIPT, path], capture_output=True, text=True, check=True
        )
        X = np.loadtxt(path, delimiter=",", skiprows=1)
    mclust_time, bic, name, k = process.stdout.split()
    search = GaussianMixtureSearch(covariance_types="all", random_state=0)
    elapsed = measure_seconds(lambda: search.fit(X))
    selected = "{covariance_type} {n_components}".format(**search.best_params_)
    return [
        {
            "library": "mclust",
            "seconds": float(mclust_time),
            "BIC": float(bic),
            "selected": f"{name} {k}",
        },
        {"library": "gmm_xp", "seconds": elapsed, "BIC": search.bic(X), "selected": selected},
    ]
