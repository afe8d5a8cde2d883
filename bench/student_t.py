"""Student-t mixtures: time per iteration, and default fits to heavy-tailed clusters."""

import contextlib
import io
import time
from functools import partial

import numpy as np
from sklearn.metrics import adjusted_rand_score

from gmm_xp import GaussianMixture, StudentTMixture

from .timing import compute_geometric_mean, is_installed, measure_seconds

SHAPES = (
    ("full", 100_000, 2, 8),
    ("full", 100_000, 10, 8),
    ("full", 50_000, 20, 16),
    ("full", 20_000, 50, 8),
    ("tied", 100_000, 20, 8),
    ("diag", 100_000, 20, 16),
    ("diag", 20_000, 200, 16),
    ("spherical", 100_000, 20, 16),
)


def draw_clusters(rng, n, means, weights, dof):
    labels = rng.choice(len(means), n, p=weights)
    factors = np.sqrt(dof / rng.chisquare(dof, (n, 1)))
    return means[labels] + factors * rng.normal(size=(n, means.shape[1])), labels


def measure_iteration_milliseconds(fit, iterations):
    """Time `fit(max_iter)` at two values of `max_iter`, which cancels the initialization."""
    short, long = (measure_seconds(partial(fit, count)) for count in (1, 1 + iterations))
    return 1e3 * (long - short) / iterations


def fit_from_labels(estimator, X, labels, covariance_type, max_iter):
    settings = {"covariance_type": covariance_type, "tol": 0, "reg_covar": 1e-6}
    estimator(labels.max() + 1, max_iter=max_iter, **settings).fit(X, labels_init=labels)


def fit_peer(X, k, max_iter):
    from studenttmixture import EMStudentMixture

    with contextlib.redirect_stdout(io.StringIO()):
        EMStudentMixture(k, tol=1e-300, max_iter=max_iter, fixed_df=False, init_type="k++").fit(X)


def benchmark_iterations(options):
    """Student-t iterations with estimated degrees of freedom, in ms"""
    ratios = []
    for covariance_type, n, d, k in SHAPES:
        rng = np.random.default_rng(0)
        X, labels = draw_clusters(rng, n, 2 * rng.normal(size=(k, d)), None, 5)
        for dtype in ("float64", "float32"):
            student, gaussian = (
                measure_iteration_milliseconds(
                    partial(fit_from_labels, estimator, X.astype(dtype), labels, covariance_type),
                    10,
                )
                for estimator in (StudentTMixture, GaussianMixture)
            )
            ratios.append(student / gaussian)
            row = {"shape": f"{covariance_type} {n}x{d} k={k}", "dtype": dtype}
            row |= {"Student-t": student, "Gaussian": gaussian, "cost ratio": ratios[-1]}
            if (covariance_type, dtype) == ("full", "float64") and is_installed("studenttmixture"):
                peer = measure_iteration_milliseconds(partial(fit_peer, X, k), 3)
                row |= {"studenttmixture": peer, "x studenttmixture": peer / student}
            yield row
    yield {"shape": "geometric mean", "cost ratio": compute_geometric_mean(ratios)}


def benchmark_default_fits(options):
    """Default fits to 2,000 rows of five unequal t-distributed clusters: means over ten seeds"""
    for dof, error_count in ((2, 0), (4, 0), (4, 4), (1000, 0), (1000, 4)):
        row = {"degrees of freedom": dof, "gross errors": error_count}
        for name, estimator in (("Student-t", StudentTMixture), ("Gaussian", GaussianMixture)):
            measurements = []
            for seed in range(10):
                rng = np.random.default_rng(seed)
                means, weights = 10 * rng.normal(size=(5, 4)), [0.6, 0.2, 0.1, 0.06, 0.04]
                X, labels = draw_clusters(rng, 7000, means, weights, dof)
                X[:error_count] = 1e4 * rng.normal(size=(error_count, 4))
                start = time.perf_counter()
                model = estimator(5, random_state=seed).fit(X[:2000])
                seconds = time.perf_counter() - start
                ari = adjusted_rand_score(labels[2000:], model.predict(X[2000:]))
                measurements.append((ari, model.score(X[2000:]), seconds))
            columns = (f"{name} {column}" for column in ("ARI", "held out", "s"))
            row |= dict(zip(columns, np.mean(measurements, axis=0), strict=True))
        yield row
