"""Default fits to real data of 5,000 to 1,000,000 rows, compared with scikit-learn's."""

import time

import numpy as np
from sklearn.mixture import GaussianMixture as Baseline

from gmm_xp import GaussianMixture

from . import real_data
from .timing import compute_geometric_mean

HELD_OUT_ROWS = 5000


def dequantize_table(package, name):
    """Load a table's columns of 25 values or more, with uniform noise of one rounding step."""
    X = real_data.load_table(package, name)
    columns = [column for column in X.T if len(np.unique(column)) >= 25]
    steps = np.array([np.median(np.diff(np.unique(column))) for column in columns])
    rng = np.random.default_rng(0)
    X = rng.permutation(np.column_stack(columns))
    return X + steps * rng.uniform(-0.5, 0.5, X.shape)


def generate_cases():
    """Yield a name, the training rows, held-out rows, the covariance type and k."""
    flights = dequantize_table("nycflights13", "flights")
    diamonds = dequantize_table("ggplot2", "diamonds")
    wages = dequantize_table("AER", "CPS1988")
    hotels = dequantize_table("modeldata", "hotel_rates")

    def take_patches(n, side, gray=False):
        return real_data.sample_patches(n + HELD_OUT_ROWS, side, gray)

    # Three distant groups of pixels, so that half of the components are redundant.
    groups = take_patches(30_000, 2) + 1000 * (np.arange(35_000) % 3)[:, None]
    cases = [
        ("pixels", take_patches(1_000_000, 1), [("full", 8), ("spherical", 20)]),
        ("pixels", take_patches(50_000, 1), [("full", 5), ("tied", 12)]),
        ("5x5 gray patches", take_patches(10_000, 5, True), [("full", 10), ("spherical", 16)]),
        ("4x4 color patches", take_patches(100_000, 4), [("diag", 20), ("tied", 10)]),
        ("8x8 gray patches", take_patches(30_000, 8, True), [("full", 6)]),
        ("12x12 color patches", take_patches(5000, 12), [("diag", 12), ("tied", 5)]),
        ("three groups of patches", groups, [("full", 6), ("diag", 9)]),
        ("flights", flights, [("full", 8), ("diag", 16), ("spherical", 5)]),
        ("diamonds", diamonds, [("full", 12), ("diag", 5), ("tied", 20)]),
        ("wages", wages, [("full", 5), ("spherical", 10)]),
        ("hotel rates", hotels, [("diag", 8), ("tied", 6)]),
    ]
    for name, X, models in cases:
        for covariance_type, k in models:
            yield name, X[HELD_OUT_ROWS:], X[:HELD_OUT_ROWS], covariance_type, k


def measure_fits(estimator, train, test, covariance_type, k, seeds=range(3)):
    """Return the mean seconds, held-out score and iteration count over the seeds."""
    measurements = []
    for seed in seeds:
        time.sleep(0.1)  # BLAS and OpenMP threads busy-wait after the previous fit
        start = time.perf_counter()
        model = estimator(k, covariance_type=covariance_type, random_state=seed).fit(train)
        measurements.append((time.perf_counter() - start, model.score(test), model.n_iter_))
    return np.mean(measurements, axis=0)


def benchmark_whole_fits(options):
    """Default fits to real data: means over three seeds, with 5,000 rows held out"""
    ratios = []
    for name, train, test, covariance_type, k in generate_cases():
        measured, baseline = (
            measure_fits(estimator, train, test, covariance_type, k)
            for estimator in (GaussianMixture, Baseline)
        )
        ratios.append(baseline[0] / measured[0])
        yield {
            "data": f"{name} {covariance_type} {len(train)}x{train.shape[1]} k={k}",
            "ours s": measured[0],
            "sklearn s": baseline[0],
            "x sklearn": ratios[-1],
            "held-out gain per row": measured[1] - baseline[1],
        }
    yield {"data": "geometric mean", "x sklearn": compute_geometric_mean(ratios)}
    yield {"data": "minimum", "x sklearn": min(ratios)}
