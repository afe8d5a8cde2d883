"""Time and memory by row count: in memory, memory-mapped, and on a Dask cluster."""

import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np

from gmm_xp import GaussianMixture

from . import data
from .data import Shape
from .timing import is_installed, measure_seconds


def _measure_peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def benchmark_row_scaling(options):
    """Three iterations of full covariance, d=16, k=64, and the memory beyond the input"""
    rows = []
    X_full = data.make_clusters(4_000_000, 16, 64)
    with tempfile.TemporaryDirectory() as directory:
        mapped = np.memmap(Path(directory) / "rows", "float16", "w+", shape=X_full.shape)
        mapped[:] = X_full
        for name, X in (
            ("array", X_full[:40_000]),
            ("array", X_full[:400_000]),
            ("array", X_full),
            ("float16 memmap", mapped),
        ):
            model = GaussianMixture(64, n_init=1, tol=0, max_iter=3, random_state=0)
            initialized_model = GaussianMixture(
                **data.make_initial_parameters(X_full[:40_000], Shape("full", 40_000, 16, 64)),
                tol=0,
                max_iter=3,
            )
            rows.append(
                {
                    "input": name,
                    "rows": len(X),
                    "ns per row and iteration": 1e9
                    * measure_seconds(lambda m=initialized_model, x=X: m.fit(x))
                    / 3
                    / len(X),
                    "peak MB, with initialization": _measure_peak_megabytes(
                        lambda m=model, x=X: m.fit(x)
                    ),
                }
            )
        del mapped, X
    return rows


def _time_iteration(X, start):
    short_time, long_time = (
        measure_seconds(lambda n=n: GaussianMixture(**start, tol=0, max_iter=n).fit(X))
        for n in (1, 4)
    )
    return (long_time - short_time) / 3


def benchmark_dask_cluster(options):
    """20,000,000x16 float64, full covariance, k=8: two worker processes against two threads"""
    if not is_installed("distributed"):
        return [{"location": "Dask is not is_installed"}]
    import dask
    import dask.array as da
    import psutil
    from distributed import Client, LocalCluster

    n_chunks, chunk_rows, shape = 20, 1_000_000, Shape("full", 1000, 16, 8)
    start = data.make_initial_parameters(data.make_clusters(*shape[1:]), shape) | {"n_jobs": 2}
    local_cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, protocol="tcp", host="127.0.0.1", dashboard_address=None
    )
    with local_cluster, Client(local_cluster) as client:
        chunks = [
            dask.delayed(data.make_clusters)(chunk_rows, 16, 8, seed=seed)
            for seed in range(n_chunks)
        ]
        X = da.concatenate(
            [da.from_delayed(chunk, (chunk_rows, 16), float) for chunk in chunks]
        ).persist()
        X.sum().compute()
        processes = [
            psutil.Process(),
            *map(psutil.Process, client.run(lambda: psutil.Process().pid).values()),
        ]
        initial_rss = np.array([p.memory_info().rss for p in processes])
        peak_rss, is_monitoring = initial_rss.copy(), True

        def monitor_memory():
            while is_monitoring:
                np.maximum(peak_rss, [p.memory_info().rss for p in processes], out=peak_rss)
                time.sleep(0.05)

        monitor_thread = threading.Thread(target=monitor_memory)
        monitor_thread.start()
        try:
            dask_time = _time_iteration(X, start)
        finally:
            is_monitoring = False
            monitor_thread.join()
    X = np.concatenate(
        [data.make_clusters(chunk_rows, 16, 8, seed=seed) for seed in range(n_chunks)]
    )
    rows = [
        {"location": "in memory", "s per iteration": _time_iteration(X, start)},
        {"location": "Dask", "s per iteration": dask_time},
    ]
    for name, initial_mb, peak_mb in zip(
        ("client", "worker 1", "worker 2"), initial_rss / 2**20, peak_rss / 2**20, strict=True
    ):
        rows.append({"location": name, "MB before the fit": initial_mb, "peak MB": peak_mb})
    return rows
