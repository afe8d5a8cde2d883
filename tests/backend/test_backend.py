"""Optimized backend operations, compared with their NumPy equivalents."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from gmm_xp._backend import NUMPY, ThreadPoolContext, get_backend, threads
from gmm_xp._model.structure import DENSE

from ..support import (
    assert_close,
)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize(
    ("n_matrices", "d"), [(3, 1), (900, 2), (90, 7), (2, 37), (5, 160), (1, 300)]
)
def test_compute_precision_cholesky_inverts_matrices_with_threads(lib, rng, n_matrices, d):
    rows = rng.normal(size=(1, n_matrices + 1, d, 2 * d + 3))
    matrices = rows @ rows.mT
    matrices[0, -1] *= -1
    with ThreadPoolContext(get_backend(lib(matrices)), 4) as thread_pool:
        precisions_cholesky = lib.to_numpy(
            DENSE.compute_precision_cholesky(thread_pool.backend, lib(matrices))
        )[0]
    assert not np.isfinite(precisions_cholesky[-1]).all()
    assert not np.tril(precisions_cholesky[:-1], -1).any()
    assert_close(
        precisions_cholesky[:-1] @ precisions_cholesky[:-1].mT,
        np.linalg.inv(matrices[0, :-1]),
        1e-10,
    )


@pytest.mark.only("torch", "cupy", "torch-cuda")
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("n_columns", [2**14, 4_000_001])
def test_matmul_transposed_is_accurate_for_long_float32_sums(
    lib, monkeypatch, rng, n_columns, orders
):
    x, y = (np.asarray(rng.random((2 + i, n_columns), "f4"), order=orders[i]) for i in range(2))
    backend = get_backend(lib(x))
    monkeypatch.setattr(backend, "is_cpu", False)
    with backend.apply_settings():
        actual = lib.to_numpy(backend.matmul_transposed(lib(x)[None], lib(y)[None]))[0]
    np.testing.assert_allclose(actual, x.astype(float) @ y.T, rtol=3e-6)


def test_eigh_limits_batch_size(lib, monkeypatch, rng):
    roots = rng.normal(size=(3, 12_000, 2, 2))
    matrices = roots @ roots.mT
    backend, batch_sizes = get_backend(lib(matrices)), []

    def record_batch_sizes(solver):
        return lambda stack: batch_sizes.append(np.prod(stack.shape[:-2])) or solver(stack)

    for name in ("eigh", "eigvalsh"):
        monkeypatch.setattr(
            backend.xp.linalg, name, record_batch_sizes(getattr(backend.xp.linalg, name))
        )
    with backend.apply_settings():
        eigenvalues, eigenvectors = map(lib.to_numpy, backend.eigh(lib(matrices)))
        assert_close(lib.to_numpy(backend.eigvalsh(lib(matrices))), eigenvalues)
    assert_close(eigenvectors * eigenvalues[..., None, :] @ eigenvectors.mT, matrices)
    assert max(batch_sizes) < 32_000


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("5,2", 5), ("", 16), ("many", 16)])
def test_thread_pool_context_reads_omp_num_threads_without_blas(monkeypatch, value, expected):
    monkeypatch.setattr(threads, "_get_controller", lambda _: SimpleNamespace(lib_controllers=[]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert ThreadPoolContext(NUMPY).n_threads == expected


@pytest.mark.parametrize("n_columns", [5, 3000])
def test_argmax_columns_returns_first_maximum(lib, rng, n_columns):
    values = rng.integers(3, size=(300, n_columns)).astype("f4")
    backend = get_backend(lib(values))
    with backend.apply_settings():
        actual = backend.argmax_columns(lib(values.copy()), lib(values.max(axis=0)))
    assert (lib.to_numpy(actual) == values.argmax(axis=0)).all()


@pytest.mark.parametrize(("n_models", "n_columns"), [(1, 9), (4, 9), (4, 3000)])
def test_searchsorted_rows_counts_equal_values(lib, rng, n_models, n_columns):
    ascending = np.sort(rng.integers(9, size=(n_models, n_columns))).astype(float)
    values = rng.integers(-1, 10, size=(n_models, 3)).astype(float)
    backend = get_backend(lib(values))
    with backend.apply_settings():
        actual = backend.searchsorted_rows(lib(ascending), lib(values))
    assert_close(lib.to_numpy(actual), (ascending[:, None] <= values[..., None]).sum(axis=2), 0)
