"""The cost of JAX's compilation, each case in a new process."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from sklearn import datasets

from gmm_xp import GaussianMixture
from gmm_xp._backend import get_backend

from . import real_data, timing

CASES = {
    "iris": (lambda: datasets.load_iris().data, "full", 3),
    "wine": (lambda: datasets.load_wine().data, "diag", 3),
    "pixels": (lambda: real_data.sample_pixels(50_000), "full", 8),
}


def measure_fits(name):
    """Fit a case twice in float32. Count the first fit's compilations and the second's reads."""
    import jax

    load_rows, covariance_type, k = CASES[name]
    X, events, seconds = jax.numpy.asarray(load_rows()), [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    backend = get_backend(X)
    for _ in range(2):
        with patch.object(backend, "to_host", wraps=backend.to_host) as to_host:
            start = time.perf_counter()
            GaussianMixture(k, covariance_type=covariance_type, random_state=0).fit(X)
            seconds.append(time.perf_counter() - start)
    return {
        "data": f"{name} {covariance_type} {X.shape[0]}x{X.shape[1]} k={k}",
        "first fit s": seconds[0],
        "compilations": events.count("/jax/core/compile/backend_compile_duration"),
        "second fit s": seconds[1],
        "reads": to_host.call_count,
    }


def benchmark_first_fits(options):
    """JAX's first and second default fit"""
    for name in CASES if timing.is_installed("jax") else ():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            yield executor.submit(measure_fits, name).result()
