"""Mixtures of factor analyzers: comparisons with `full` and VAMM, and memory on wide data."""

import time
import tracemalloc
from functools import partial

import numpy as np

from gmm_xp import GaussianMixture

from . import real_data
from .timing import convert_array, is_installed, measure_seconds

HELD_OUT_ROWS = 2000


def _make_factor_data(n, d, k, q, dtype="float64"):
    """Return rows drawn from k factor analyzers with q factors, and their labels."""
    rng = np.random.default_rng(0)
    labels, X = rng.integers(k, size=n), np.empty((n, d), dtype)
    for j in range(k):
        indices = np.flatnonzero(labels == j)
        noise = rng.standard_normal((indices.size, d)) * rng.uniform(0.5, 1.2, d)
        factor_terms = rng.standard_normal((indices.size, q)) @ rng.normal(0, 0.3, (q, d))
        X[indices] = rng.normal(0, 0.5, d) + factor_terms + noise
    return X, labels


def _time_call(call):
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def _time_iteration(covariance_type, X, labels, library):
    """Return seconds per iteration, from the difference between two warm-started fits."""
    settings = {"n_factors": 16, "reg_covar": 1e-3, "tol": 0, "max_iter": 1, "warm_start": True}
    model = GaussianMixture(labels.max() + 1, covariance_type=covariance_type, **settings)
    X_device = convert_array(X, library)
    model.fit(X_device, labels_init=labels)
    short_time, long_time = (
        measure_seconds(partial(model.set_params(max_iter=n).fit, X_device), library, 1e-9)
        for n in (1, 4)
    )
    return (long_time - short_time) / 3


def benchmark_iterations(options):
    """Milliseconds per iteration on 8,000 rows of 768 features, with k=8 and 16 factors"""
    X, labels = _make_factor_data(8000, 768, 8, 16)
    for library in options.libraries[:2]:
        for dtype in options.dtypes:
            full_time, factor_time = (
                _time_iteration(covariance_type, X.astype(dtype), labels, library)
                for covariance_type in ("full", "factor")
            )
            row = {
                "library": library,
                "dtype": dtype,
                "full": 1e3 * full_time,
                "factor": 1e3 * factor_time,
            }
            yield row | {"x full": full_time / factor_time}


def _measure_vamm(X, X_test, k, q):
    """Time VAMM's default fit. VAMM is not on PyPI and must be built from source."""
    from vamm import Gaussian

    model = Gaussian(k, X.shape[1], covariance_type="mfa", H=q)
    elapsed = _time_call(partial(model.fit, X, rng=np.random.default_rng(0)))
    return {"VAMM s": elapsed, "VAMM held out": f"{model.ll(X_test) / len(X_test):.2f}"}


def benchmark_default_fits(options):
    """Default fits, and the held-out log-likelihood per row"""
    for name, rows, k, q in (
        ("8x8 color patches", real_data.sample_patches(20_000 + HELD_OUT_ROWS, 8), 20, 8),
        (
            "12x12 gray patches",
            real_data.sample_patches(40_000 + HELD_OUT_ROWS, 12, gray=True),
            100,
            5,
        ),
        ("16x16 color patches", real_data.sample_patches(15_000 + HELD_OUT_ROWS, 16), 16, 16),
        ("factor analyzers", _make_factor_data(20_000 + HELD_OUT_ROWS, 256, 64, 8)[0], 64, 8),
    ):
        X_test, X = np.split(rows, [HELD_OUT_ROWS])
        model = GaussianMixture(k, covariance_type="factor", n_factors=q, random_state=0)
        row = {"data": f"{name} {len(X):,}x{X.shape[1]}, k={k}, q={q}"}
        row |= {
            "ours s": _time_call(partial(model.fit, X)),
            "held out": f"{model.score(X_test):.2f}",
        }
        yield row | (
            _measure_vamm(X, X_test, k, q) if options.peers and is_installed("vamm") else {}
        )


def benchmark_memory(options):
    """A default fit to 50,000 float32 rows of 4,096 features, with k=64 and 16 factors"""
    X, _ = _make_factor_data(50_000, 4096, 64, 16, "float32")
    model = GaussianMixture(64, covariance_type="factor", n_factors=16, random_state=0)
    tracemalloc.start()
    elapsed, peak = _time_call(partial(model.fit, X)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield {"input MB": X.nbytes / 1e6, "peak MB": peak / 1e6, "s": elapsed, "steps": model.n_iter_}
