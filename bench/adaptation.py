"""`adapt` and `statistics`, compared with equivalent code on scikit-learn's `predict_proba`."""

import copy

import numpy as np

from gmm_xp import GaussianMixture

from . import real_data
from .timing import convert_array, measure_baseline_seconds, measure_seconds

K, D, RELEVANCE = 512, 39, 16


def _adapt_with_sklearn(background, X):
    responsibilities = background.predict_proba(X)
    adapted = copy.copy(background)
    counts = responsibilities.sum(axis=0)[:, None]
    adapted.means_ = (responsibilities.T @ X + RELEVANCE * background.means_) / (counts + RELEVANCE)
    return adapted


def _compute_statistics_with_sklearn(background, X):
    responsibilities = background.predict_proba(X)
    return responsibilities.sum(axis=0), responsibilities.T @ X, responsibilities.T @ X**2


def benchmark_adaptation(options):
    """Milliseconds for 512 diagonal components, on 39 principal components of color patches"""
    patches = real_data.sample_patches(150_000, 4)
    patches -= patches.mean(axis=0)
    rows = patches @ np.linalg.eigh(patches.T @ patches)[1][:, -D:]
    for dtype in options.dtypes:
        model = GaussianMixture(K, covariance_type="diag", random_state=0)
        model.fit(rows[:50_000].astype(dtype))
        sklearn_model = model.to_sklearn()
        for n in (300, 3000, 100_000):
            X = rows[-n:].astype(dtype)
            difference = abs(
                model.adapt(X).means_ - _adapt_with_sklearn(sklearn_model, X).means_
            ).max()
            if dtype == "float64" and difference > 1e-6:
                raise AssertionError(f"The adapted means differ by {difference}.")
            calls = {
                "adapt": (model.adapt, _adapt_with_sklearn),
                "statistics": (model.mixture_.statistics, _compute_statistics_with_sklearn),
            }
            for name, (method, baseline) in calls.items():
                baseline_time = measure_baseline_seconds(
                    lambda f=baseline, t=sklearn_model, x=X: f(t, x)
                )
                row = {"call": name, "rows": n, "dtype": dtype, "sklearn": 1e3 * baseline_time}
                for library in options.libraries:
                    X_device = convert_array(X, library)
                    elapsed = measure_seconds(lambda f=method, x=X_device: f(x), library)
                    row |= {library: 1e3 * elapsed, f"{library} x sklearn": baseline_time / elapsed}
                yield row
