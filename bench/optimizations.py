"""Disable each hand-written optimization in turn, and time the fits that it is meant for."""

import math
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from unittest import mock

import numpy as np
from array_api_compat import array_namespace
from sklearn import datasets

from gmm_xp import GaussianMixture
from gmm_xp._backend import Backend

from . import real_data
from .data import Shape
from .iterations import ITERATIONS, fit_initial_settings
from .timing import measure_seconds

NUMPY_BACKEND = "_backend.numpy_.NumPyBackend"
CASES = {
    "small patches": (partial(real_data.sample_patches, 10_000, 4), "diag", 256),
    "large patches": (partial(real_data.sample_patches, 5000, 16), "diag", 25),
    "gray patches": (partial(real_data.sample_patches, 10_000, 6, gray=True), "full", 32),
    "color patches": (lambda: real_data.sample_patches(5000, 6).astype("f4"), "full", 8),
    "sentences": (partial(real_data.embed_sentences, 1200, 384), "full", 3),
    "pixels": (partial(real_data.sample_pixels, 50_000), "full", 32),
    "digits": (lambda: datasets.load_digits().data, "full", 10),
    "iris": (lambda: datasets.load_iris().data, "full", 3),
}
"""The loader, covariance type and component count. Iris gets a default fit."""
OPTIMIZATIONS = {
    "scratch buffers": (
        {f"{NUMPY_BACKEND}.reuse_scratch_buffers": Backend.reuse_scratch_buffers},
        ["large patches", "gray patches", "pixels"],
    ),
    "group-centered kernel": (
        {"_kernels.selection._MIN_GROUPING_WORK": math.inf},
        ["small patches", "gray patches"],
    ),
    "blocked kernel": (
        {"_kernels.selection.BlockedFullKernel": None},
        ["color patches", "digits"],
    ),
    "sparse Gram matrices": ({"_kernels.blocked._MAX_SPARSE_DENSITY": 0}, ["color patches"]),
    "NumPy's exponential": ({f"{NUMPY_BACKEND}.exp2_": Backend.exp2_}, ["pixels"]),
    "recursive triangular inverse": (
        {f"{NUMPY_BACKEND}.invert_upper_triangular": Backend.invert_upper_triangular},
        ["digits", "sentences"],
    ),
    "direct calls to NumPy": ({"_backend.NUMPY.xp": array_namespace(np.empty(0))}, ["iris"]),
}
"""For each optimization, the replacements that disable it, and its cases."""


@cache
def build_fit(case):
    """Return the description of `case`, and a function that fits it."""
    load_rows, covariance_type, k = CASES[case]
    X = load_rows()
    shape, settings = Shape(covariance_type, *X.shape, k), {"n_components": k, "random_state": 0}
    if case != "iris":
        settings = fit_initial_settings(X.astype(float), shape) | {"tol": 0, "max_iter": ITERATIONS}
    return f"{case} {shape}", partial(GaussianMixture(**settings).fit, X)


def measure_optimization(name):
    """Return a table row for each case of the optimization `name`."""
    (replacements, cases), rows = OPTIMIZATIONS[name], []
    for description, fit in map(build_fit, cases):
        with ExitStack() as stack:
            enabled_time = measure_seconds(fit)
            for path, value in replacements.items():
                stack.enter_context(mock.patch(f"gmm_xp.{path}", value))
            disabled_time = measure_seconds(fit)
        times = {"with": 1e3 * enabled_time, "without": 1e3 * disabled_time}
        speed_up = disabled_time / enabled_time
        rows.append({"optimization": name, "shape": description, **times, "speed-up": speed_up})
    return rows


def benchmark_optimizations(options):
    """Milliseconds per fit with and without each hand-written optimization"""
    for name in OPTIMIZATIONS:
        yield from measure_optimization(name)
    # Dask starts its workers with this setting of glibc's allocator, which is read at startup.
    with (
        mock.patch.dict(os.environ, MALLOC_TRIM_THRESHOLD_="65536"),
        ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",)
        ) as executor,
    ):
        rows = executor.submit(measure_optimization, "scratch buffers").result()
    for row in rows:
        yield row | {"optimization": "scratch buffers, with a Dask worker's allocator"}
