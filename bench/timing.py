"""Timing, array conversion and table output for the benchmark."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import threadpoolctl

CPU_LIBRARIES = ("numpy", "torch", "jax")
GPU_LIBRARIES = ("cupy", "torch-cuda")
DEVICES = {
    "numpy": "cpu",
    "torch": "torch:cpu",
    "jax": "jax:cpu",
    "cupy": "cuda",
    "torch-cuda": "torch:cuda",
}


class BenchmarkTimeoutError(Exception):
    """The timeout set by `--seconds` has expired."""


class Clock:
    deadline = float("inf")


def is_installed(name):
    return importlib.util.find_spec(name) is not None


def has_gpu():
    if not is_installed("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def _free_memory_pools():
    """Release cached GPU memory, so that the next library can allocate it."""
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def convert_array(X, library):
    """Convert the NumPy array `X` to an array of `library`."""
    if library == "numpy":
        return X
    if library in GPU_LIBRARIES:
        _free_memory_pools()
    if library == "cupy":
        import cupy

        return cupy.asarray(X)
    if library == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        return jax.device_put(X, jax.devices("cpu")[0])
    import torch

    return torch.from_numpy(X).to("cuda" if library == "torch-cuda" else "cpu")


def wait_for_result(result, library):
    if library == "cupy":
        import cupy

        cupy.cuda.Device().synchronize()
    elif library == "torch-cuda":
        import torch

        torch.cuda.synchronize()
    elif library == "jax":
        import jax

        jax.block_until_ready(result)


def measure_seconds(call, library="numpy", budget=0.5):
    """Return the minimum time of `call` over `budget` seconds. JAX and GPUs get a warm-up call."""
    if time.monotonic() > Clock.deadline:
        raise BenchmarkTimeoutError
    if library not in ("numpy", "torch"):
        wait_for_result(call(), library)
    time.sleep(0.12)  # BLAS and OpenMP threads busy-wait after the previous measurement
    times = []
    while sum(times) < budget and len(times) < 200:
        start_time = time.perf_counter()
        wait_for_result(call(), library)
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_baseline_seconds(call):
    """Return the faster of 1 thread and all: scikit-learn's OpenMP and BLAS pools can contend."""
    with threadpoolctl.threadpool_limits(1):
        single_thread_time = measure_seconds(call, budget=0.2)
    return min(single_thread_time, measure_seconds(call, budget=0.2))


@cache
def measure_matmul_flops(library, dtype):
    """Return the FLOP/s of a large matrix product."""
    size = 8192 if library in GPU_LIBRARIES else 2048
    A = convert_array(np.ones((size, size), dtype), library)
    return 2 * size**3 / measure_seconds(lambda: A @ A, library)


@cache
def measure_bandwidth(library):
    """Return the bytes/s read and written by a large elementwise operation."""
    A = convert_array(np.ones(2**28 if library in GPU_LIBRARIES else 2**25, "float32"), library)
    return 8 * A.shape[0] / measure_seconds(lambda: A + 1, library)


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def get_machine_info():
    cpuinfo = Path("/proc/cpuinfo")
    names = (
        [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
        if cpuinfo.exists()
        else []
    )
    packages = "numpy scipy scikit-learn torch jax cupy dask statgpu pomegranate torchgmm gmmx"
    info = {
        "cpu": names[0].split(":")[1].strip() if names else platform.processor(),
        "cores": os.cpu_count(),
        "blas": sorted(
            {
                f"{i['internal_api']} {i['version']} {i.get('architecture', '')}"
                for i in threadpoolctl.threadpool_info()
                if i["user_api"] == "blas"
            }
        ),
        "python": platform.python_version(),
        "versions": {
            d.name: d.version
            for d in importlib.metadata.distributions()
            if d.name.replace("_", "-").split("-cuda")[0] in packages.split()
        },
    }
    if has_gpu():
        import torch

        info["gpu"] = torch.cuda.get_device_name()
    return info


def format_table(rows):
    """Format dictionaries as a Markdown table."""

    def format_value(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    headers = list(dict.fromkeys(key for row in rows for key in row))
    cells = [headers, *([format_value(row.get(key)) for key in headers] for row in rows)]
    cells.insert(1, ["---"] * len(headers))
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
