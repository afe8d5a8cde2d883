"""Default fits with many components, on real data."""

import time
import tracemalloc
from functools import partial

import numpy as np
from sklearn.mixture import GaussianMixture as Baseline

from gmm_xp import GaussianMixture
from gmm_xp._distribution.predictor import RuntimeOptions
from gmm_xp._estimators.inputs import build_source, open_dataset
from gmm_xp._kernels.e_step import run_full_e_step
from gmm_xp._kernels.selection import DEFAULT_KERNELS, KernelConfig
from gmm_xp._kernels.truncated import initialize_candidate_sets, run_truncated_e_step
from gmm_xp._model.families import CovarianceFamily
from gmm_xp._model.parameters import MixtureParameters

from . import data, real_data
from .launches import count_operations
from .timing import compute_geometric_mean, convert_array, is_installed, measure_seconds

HELD_OUT_ROWS = 10_000


def _time_call(call):
    start_time = time.perf_counter()
    return call(), time.perf_counter() - start_time


def _time_baseline_iteration(model, X):
    """Return scikit-learn's seconds per iteration from two fits, after one warm-up fit."""
    start = {
        f"{parameter}_init": getattr(model, f"{parameter}_")
        for parameter in ("weights", "means", "precisions")
    }
    settings = {"covariance_type": model.covariance_type, "tol": 0, **start}
    _, short_time, long_time = (
        measure_seconds(
            partial(Baseline(model.n_components, max_iter=n, **settings).fit, X), budget=1e-9
        )
        for n in (1, 1, 3)
    )
    return (long_time - short_time) / 2


def _measure_vamm(X, X_test, covariance_type, k):
    """Time VAMM's default fit. VAMM is not on PyPI and must be built from source."""
    from vamm import Gaussian

    model = Gaussian(
        k, X.shape[1], covariance_type={"diag": "diagonal"}.get(covariance_type, covariance_type)
    )
    _, elapsed = _time_call(lambda: model.fit(X, rng=np.random.default_rng(0)))
    return {"VAMM s": elapsed, "VAMM held out": f"{model.ll(X_test) / len(X_test):.2f}"}


def benchmark_many_components(options):
    """Default fits with many components, and the held-out log-likelihood per row"""
    for name, rows, covariance_type, k in (
        ("4x4 color patches", real_data.sample_patches(100_000 + HELD_OUT_ROWS, 4), "diag", 512),
        (
            "6x6 gray patches",
            real_data.sample_patches(60_000 + HELD_OUT_ROWS, 6, gray=True),
            "full",
            100,
        ),
        ("pixels with noise", real_data.sample_patches(100_000 + HELD_OUT_ROWS, 1), "full", 256),
    ):
        X_test, X = np.split(rows, [HELD_OUT_ROWS])
        model = GaussianMixture(k, covariance_type=covariance_type, random_state=0)
        row = {"data": f"{name} {data.Shape(covariance_type, *X.shape, k)}"}
        for library in options.libraries[:2]:
            for dtype in options.dtypes:
                X_device = convert_array(X.astype(dtype), library)
                _, row[f"{library} {dtype} s"] = _time_call(partial(model.fit, X_device))
                row[f"{library} {dtype} held out"] = f"{model.score(X_test):.2f}"
        tracemalloc.start()
        model.fit(X)
        row["peak MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        row["sklearn s per iteration"] = _time_baseline_iteration(model, X)
        if options.peers and is_installed("vamm"):
            row |= _measure_vamm(X, X_test, covariance_type, k)
        for method in ("predict", "score_samples"):
            elapsed, baseline_time = (
                measure_seconds(partial(getattr(m, method), X[:30_000]))
                for m in (model, model.to_sklearn())
            )
            row[f"{method} x sklearn"] = baseline_time / elapsed
        yield row


def benchmark_growth_in_k(options):
    """Default fits to 100,000 4x4 color patches, with diagonal covariances"""
    X_test, X = np.split(
        real_data.sample_patches(100_000 + HELD_OUT_ROWS, 4, seed=1), [HELD_OUT_ROWS]
    )
    for k in (100, 400, 1000, 4000):
        model = GaussianMixture(k, covariance_type="diag", random_state=0)
        row = {"k": k, "fit s": _time_call(partial(model.fit, X))[1]}
        row["held out"] = f"{model.score(X_test):.2f}"
        # Shift the means away from the optimum. The two fits differ only in truncated iterations.
        start = {
            f"{parameter}_init": getattr(model, f"{parameter}_")
            for parameter in ("weights", "precisions")
        }
        model.set_params(means_init=model.means_ + 3, **start)
        short, long = (
            (_time_call(partial(model.set_params(max_iter=n).fit, X))[1], model.n_iter_)
            for n in (3, 9)
        )
        yield row | {
            "ms per truncated iteration": 1e3 * (long[0] - short[0]) / (long[1] - short[1])
        }


def benchmark_default_fits(options):
    """Default fits of a few seconds against scikit-learn's, with the held-out log-likelihood"""
    ratios = []
    for name, rows, covariance_type, k in (
        ("4x4 color patches", real_data.sample_patches(25_000, 4, seed=2), "diag", 32),
        ("4x4 color patches", real_data.sample_patches(25_000, 4, seed=2), "spherical", 50),
        ("4x4 color patches", real_data.sample_patches(12_500, 4, seed=2), "tied", 20),
        ("6x6 gray patches", real_data.sample_patches(12_500, 6, gray=True, seed=2), "full", 16),
        ("16x16 color patches", real_data.sample_patches(6_250, 16, seed=2), "diag", 20),
        ("pixels", real_data.sample_pixels(37_500, seed=2), "full", 40),
        ("clusters", data.make_clusters(25_000, 2, 10), "full", 1000),
    ):
        X_test, X = np.split(rows, [len(rows) // 5])
        (model, elapsed), (baseline_model, baseline_time) = (
            _time_call(
                partial(estimator(k, covariance_type=covariance_type, random_state=0).fit, X)
            )
            for estimator in (GaussianMixture, Baseline)
        )
        ratios.append(baseline_time / elapsed)
        yield {
            "data": f"{name} {data.Shape(covariance_type, *X.shape, k)}",
            "ours s": elapsed,
            "sklearn s": baseline_time,
            "x sklearn": ratios[-1],
            "gain per row": model.score(X_test) - baseline_model.score(X_test),
        }
    yield {"data": "geometric mean", "x sklearn": compute_geometric_mean(ratios)}


def _count_pass_operations(dataset, shape, traffic):
    """Yield the name and the operation counts of each kind of float32 E-step."""
    backend, structure = (
        dataset.backend,
        CovarianceFamily.from_name(shape.covariance_type).structure,
    )
    k, d = shape.k, shape.d
    covariances = backend.full((1, k, d, d) if structure.is_dense else (1, k, d), 1.0)
    log_weights, means = backend.full((1, k), 0.0), backend.full((1, k, d), 0.0)
    model = MixtureParameters(structure, log_weights, means, covariances, covariances)
    config = KernelConfig(DEFAULT_KERNELS.get_fast_kernel(structure, k, d), backend.xp.float32)
    candidate_sets = initialize_candidate_sets(dataset, model, config)
    run_truncated = partial(run_truncated_e_step, origins=None, candidate_sets=candidate_sets)
    for name, run_pass, centers_tiles in (
        ("dense", run_full_e_step, False),
        ("truncated", run_truncated, False),
        ("truncated, centered tiles", run_truncated, True),
    ):
        for _ in range(2):  # the first pass uploads constant tables
            start = traffic.counts()
            run_pass(dataset, model, config._replace(centers_tiles=centers_tiles))
        yield name, (traffic.counts() - start).tolist()


def benchmark_truncated_launches(options):
    """Torch's operations per E-step on an 80 GB accelerator, counted on the CPU"""
    if not is_installed("torch"):
        return
    import torch

    def open_rows(rows):
        return open_dataset(rows, build_source(rows, None), RuntimeOptions(), None)

    for shape in (
        data.Shape("spherical", 1_000_000, 128, 1024),
        data.Shape("diag", 2_000_000, 39, 256),
        data.Shape("full", 1_000_000, 25, 256),
    ):
        sample = torch.from_numpy(data.make_clusters(1000, shape.d, 4, "float32"))
        with count_operations() as recording, open_rows(sample):
            rows = torch.empty((shape.n, shape.d), dtype=sample.dtype, device="meta")
        with count_operations("meta", recording.values) as traffic, open_rows(rows) as dataset:
            counts = dict(_count_pass_operations(dataset, shape, traffic))
        for name, (launches, uploads, reads, size) in counts.items():
            columns = {"launches": launches, "uploads": uploads, "reads": reads, "GB": size / 1e9}
            yield {"work": f"{shape}: {name}"} | columns
