"""`fit` prints nothing and preserves global state, including on KeyboardInterrupt."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gmm_xp import GaussianMixture
from gmm_xp._backend import NUMPY, ThreadPoolContext
from gmm_xp._kernels import e_step

from ..support import (
    assert_same_fit,
    fit_unconverged,
    make_initial_settings,
    make_overlapping,
    measure_peak_bytes,
)

X = make_overlapping(60_000, 6, 5)


def get_global_state(lib):
    torch_threads = lib.module.get_num_threads() if lib.name == "torch" else None
    torch_rng_state = lib.module.get_rng_state().tolist() if lib.name == "torch" else None
    numpy_rng_state = np.random.get_state()  # noqa: NPY002
    thread_limits = {info["filepath"]: info["num_threads"] for info in threadpool_info()}
    worker_threads = [
        thread for thread in threading.enumerate() if thread.name.startswith("gmm_xp")
    ]
    return (
        torch_threads,
        torch_rng_state,
        numpy_rng_state[1].tolist(),
        numpy_rng_state[2],
        thread_limits,
        np.geterr(),
        worker_threads,
    )


@pytest.mark.only("numpy", "torch")
@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_fit_is_thread_safe_and_preserves_global_state(lib, capsys):
    def fit_model(_):
        return GaussianMixture(**make_initial_settings(X, 5), random_state=0, n_jobs=2).fit(lib(X))

    expected, initial_state = fit_model(0), get_global_state(lib)
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(fit_model, range(9)):
            assert_same_fit(model, expected, 1e-12)
    GaussianMixture(2, random_state=0).fit(lib(X[:300])).sample(10)
    assert get_global_state(lib) == initial_state
    assert capsys.readouterr() == ("", "")


@pytest.mark.only("numpy", "torch")
def test_fit_preserves_model_and_global_state_on_interrupt(lib, monkeypatch):
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 5), random_state=0, n_jobs=2), lib(X)
    )
    score, initial_state = model.score(lib(X)), get_global_state(lib)
    call_counter, original = iter(range(10**6)), e_step.compute_softmax_terms

    def raise_interrupt(*args):
        if next(call_counter) >= 12 and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(e_step, "compute_softmax_terms", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(lib(X + 1))
    assert get_global_state(lib) == initial_state
    assert model.score(lib(X)) == score


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_limit_blas_threads_is_reverted_in_forked_child():
    program = """
import os
from threadpoolctl import threadpool_info, threadpool_limits
from gmm_xp._backend import NUMPY, ThreadPoolContext
def get_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}
threadpool_limits(2)
with ThreadPoolContext(NUMPY) as thread_pool:
    thread_pool.limit_blas_threads()
    if os.fork() == 0:
        print(get_thread_counts(), flush=True)
        os._exit(0)
    os.wait()
    print(get_thread_counts())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.split() == ["{2}", "{1}"]


def test_thread_pool_context_defaults_to_blas_thread_count():
    with threadpool_limits(1), ThreadPoolContext(NUMPY) as thread_pool:
        assert thread_pool.n_threads == 1


def test_fit_verbose_shows_lower_bound_in_progress_bar(capsys):
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X[:300]), verbose=1), X[:300])
    assert f"lower_bound={model.lower_bound_:.6g}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "dtype",
    [
        "int16",
        pytest.param("float16", marks=pytest.mark.slow),
        pytest.param(">f4", marks=pytest.mark.slow),
    ],
)
def test_fit_with_memmap_is_exact_in_bounded_memory(tmp_path, dtype):
    rows = (np.tile(X, (40, 2)) * 8).astype(dtype)
    rows[:, 6:] = rows[::-1, 6:]
    rows.tofile(tmp_path / "rows")
    X_memmap = np.memmap(tmp_path / "rows", dtype, "r", shape=rows.shape)
    model = GaussianMixture(8, n_init=1, max_iter=2, random_state=0, n_jobs=2)
    assert (
        measure_peak_bytes(lambda: fit_unconverged(model, X_memmap).score(X_memmap))
        < rows.nbytes / 2
    )
    X_in_memory = rows.astype(model.means_.dtype)
    assert_same_fit(
        model, fit_unconverged(GaussianMixture(**model.get_params()), X_in_memory), 1e-12
    )


@pytest.mark.slow
def test_fit_shares_memory_budget_between_threads():
    rows = np.tile(X, (10, 1))
    model = GaussianMixture(64, n_init=1, max_iter=1, random_state=0, n_jobs=128)
    assert measure_peak_bytes(lambda: fit_unconverged(model, rows)) < 256 * 2**20


def test_import_defers_heavy_dependencies(tmp_path):
    program = f"""
import sys, gmm_xp
gmm_xp.Mixture([1.0], [[0.0]], [[[1.0]]]).save({str(tmp_path / "m")!r})
mixture = gmm_xp.load({str(tmp_path / "m")!r})
mixture.logpdf(mixture.sample(5))
assert "sklearn" not in sys.modules
gmm_xp.GaussianMixture().fit(mixture.sample(5))
print(sorted({{"torch", "cupy", "jax", "dask", "matplotlib"}} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[]\n", "")
