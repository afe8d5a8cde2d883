"""`MixtureImputer` beside scikit-learn's imputers, and the times of `denoise` and merging."""

import time
from functools import partial

import numpy as np
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from threadpoolctl import threadpool_limits

from gmm_xp import GaussianMixture, MixtureImputer, merge_components

from . import real_data
from .timing import convert_array, measure_seconds

TABLES = (
    ("datasets", "airquality"),
    ("palmerpenguins", "penguins"),
    ("ISLR", "Auto"),
    ("MASS", "Boston"),
    ("ISLR", "College"),
    ("datasets", "quakes"),
    ("modeldata", "concrete"),
    ("modeldata", "hotel_rates"),
    ("AER", "CPS1988"),
    ("ggplot2", "diamonds"),
    ("nycflights13", "flights"),
)
MAX_ROWS = 20_000
"""The time of `KNNImputer` is quadratic in the row count."""
MISSING_FRACTION = 0.15
IMPUTERS = {
    "ours": partial(MixtureImputer, random_state=0),
    "KNN": KNNImputer,
    "iterative": partial(IterativeImputer, random_state=0),
}


def measure_imputers(X, names=tuple(IMPUTERS)):
    """Measure the RMSE and CPU seconds of `fit_transform` on standardized columns of `X`."""
    X = X[:, X.std(axis=0) > 0]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    missing_mask = np.random.default_rng(0).random(X.shape) < MISSING_FRACTION
    incomplete, results = np.where(missing_mask, np.nan, X), {}
    for name in names:
        start_time = time.process_time()
        imputed = IMPUTERS[name]().fit_transform(incomplete)
        results[f"{name} s"] = time.process_time() - start_time
        results[f"{name} RMSE"] = float(np.sqrt(np.mean((imputed - X)[missing_mask] ** 2)))
    return results


def benchmark_imputers(options):
    """Imputation of 15% of the entries of standardized public tables, on one core"""
    for package, name in TABLES:
        X = np.random.default_rng(0).permutation(real_data.load_table(package, name))[:MAX_ROWS]
        with threadpool_limits(1):
            results = measure_imputers(X)
        yield {"table": f"{name} {len(X)}x{X.shape[1]}"} | results


def benchmark_denoising(options):
    """Milliseconds to denoise 5x5 gray patches with 16 full components, and to merge those"""
    model = GaussianMixture(16, random_state=0).fit(real_data.sample_patches(10_000, 5, gray=True))
    rng = np.random.default_rng(0)
    for n in (100, 20_000):
        patches = real_data.sample_patches(n, 5, gray=True, seed=1) + rng.normal(0, 20, (n, 25))
        for library in options.libraries:
            X, variances = (
                convert_array(array, library) for array in (patches, rng.uniform(300, 500, (n, 25)))
            )
            calls = {
                "predict_proba": partial(model.predict_proba, X),
                "shared error": partial(model.denoise, X, 400.0),
                "with return_cov": partial(model.denoise, X, 400.0, return_cov=True),
                "error per row": partial(model.denoise, X, variances),
                "merge_components": partial(merge_components, model, X),
            }
            yield {"rows": n, "library": library} | {
                name: 1000 * measure_seconds(call, library) for name, call in calls.items()
            }
