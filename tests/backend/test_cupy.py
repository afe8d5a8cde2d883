"""Operations issued by the CuPy backend, as recorded by `fake_cupy`."""

import numpy as np
import pytest

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, fit_many
from gmm_xp._backend import get_backend

from ..fake_cupy import cuda, record_operations
from ..libraries import FAKE_CUPY
from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    assert_same_fit,
    fit_unconverged,
    is_same_partition,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    parametrize_dtype,
)

pytestmark = pytest.mark.only(FAKE_CUPY)


def record_call(function, *args):
    with record_operations() as record:
        function(*args)
    return record


@pytest.mark.parametrize(
    ("operation", "error_type"),
    [
        (lambda cupy, a: np.asarray(a), TypeError),
        (lambda cupy, a: a + np.ones(2), TypeError),
        (lambda cupy, a: np.ones(2) * a, TypeError),
        (lambda cupy, a: a @ np.ones(2), TypeError),
        (lambda cupy, a: cupy.concatenate([a, np.ones(2)]), TypeError),
        (lambda cupy, a: cupy.exp(a, where=a > 0), TypeError),
        (lambda cupy, a: cupy.count_nonzero(a, keepdims=True), TypeError),
        (lambda cupy, a: cupy.add.at(a > 0, a.astype(int), True), TypeError),
        (lambda cupy, a: range(a.astype(int)[0]), TypeError),
        (lambda cupy, a: hash(a.device), TypeError),
        (lambda cupy, a: cupy.vecdot(a, a), AttributeError),
        (lambda cupy, a: a.__setitem__(..., np.ones(2)), ValueError),
        (lambda cupy, a: get_backend(a).sum_squares(a[None]), ValueError),  # on the wrong device
    ],
)
def test_fake_cupy_rejects_unsupported_operations(lib, operation, error_type):
    with pytest.raises(error_type):
        operation(lib.module, lib([0.0, 1.0]))


def test_fake_cupy_records_slow_operations_and_ignores_cholesky_failure(lib):
    a = lib(np.ones((2, 3, 3), "f4"))
    with record_operations() as record:
        lower = lib.module.linalg.cholesky(a)
        a @ a.mT, a[a > 0], float(a.sum(dtype="f8"))
    assert (record.syncs, record.copies, record.serial_sums) == (["mask", "get"], [72], [18])
    assert np.isfinite(lib.to_numpy(lower)).all()


@pytest.mark.parametrize(("tol", "has_missing"), [(0, False), (0, True), ("auto", False)])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_iteration_synchronizes_once_without_uploads(lib, covariance_type, tol, has_missing):
    X = make_overlapping(3000, k=5, separation=0.3)
    X[5::7, 1] = np.nan if has_missing else X[5::7, 1]

    def count_transfers(iterations):
        settings = make_initial_settings(X, 5, covariance_type, iterations) | {
            "tol": tol,
            "missing": "marginalize",
        }
        record = record_call(fit_unconverged, model := GaussianMixture(**settings), lib(X))
        assert model.n_iter_ == iterations
        return len(record.syncs), len(record.uploads)

    increments = np.diff([count_transfers(iterations) for iterations in range(5, 11)], axis=0)
    assert np.median(increments, axis=0).tolist() == [1, 0]  # a retried step adds syncs


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@parametrize_dtype
@pytest.mark.parametrize(
    ("d", "k"),
    [
        (4, 8),
        pytest.param(30, 16, marks=pytest.mark.slow),
        pytest.param(60, 3, marks=pytest.mark.slow),
    ],
)
def test_fit_iteration_copy_size_is_independent_of_n_samples(lib, covariance_type, dtype, d, k):
    X = make_overlapping(5 * 4096 + 100, d, k, separation=0.5).astype(dtype)

    def measure_copied_bytes(rows):
        models = (
            GaussianMixture(**make_initial_settings(X, k, covariance_type, iterations))
            for iterations in (1, 2)
        )
        one_iteration_bytes, two_iteration_bytes = (
            sum(record_call(fit_unconverged, model, lib(rows)).copies) for model in models
        )
        return two_iteration_bytes - one_iteration_bytes

    assert measure_copied_bytes(X) == measure_copied_bytes(
        X[4096:]
    )  # only the 100 remainder rows are copied


@parametrize_dtype
def test_fit_and_score_avoid_long_serial_sums(lib, dtype):
    rows = lib(make_overlapping(50_000), dtype)
    model = GaussianMixture(**make_initial_settings(make_overlapping()))
    methods = (
        lambda X: fit_unconverged(model, X),
        model.score,
        model.bic,
        model.score_samples,
        model.predict,
    )
    for method in methods:
        assert max(record_call(method, rows).serial_sums, default=0) < 1000


@pytest.mark.parametrize("estimator", [GaussianMixture, BayesianGaussianMixture])
def test_fit_and_predict_keep_data_on_device(lib, estimator):
    rows = lib(make_overlapping(20_000))
    with record_operations() as record:
        model = estimator(3, random_state=0).fit(rows, sample_weight=rows[:, 0] ** 2)
        model.predict(rows), model.predict_proba(rows), model.score(rows), model.sample(5000)
    assert max(record.downloads) < 4000


def test_search_partial_fit_and_fit_many_on_second_device(lib):
    X, labels = make_blobs()
    order = np.random.default_rng(0).permutation(len(X))
    online_model = GaussianMixture(3, random_state=0)
    for batch in np.split(order, 3):
        online_model.partial_fit(lib(X[batch]))
    search = GaussianMixtureSearch((2, 3, 4), covariance_types=["VEV"], random_state=0).fit(lib(X))
    batched_models = fit_many(GaussianMixture(3, random_state=0), lib([X, X[order]]))
    for model in (online_model, search, *batched_models):
        assert is_same_partition(lib.to_numpy(model.predict(lib(X))), labels)


def test_query_free_memory_respects_device_pool_limit(lib, monkeypatch):
    backend = get_backend(lib([0.0]))
    monkeypatch.setattr(cuda.POOL, "used", [0, 300])
    monkeypatch.setattr(cuda.POOL, "cached", [0, 50])
    assert backend.query_free_memory() == cuda.MEMORY_BYTES + 50
    monkeypatch.setattr(cuda.POOL, "limits", [0, 1000])
    assert backend.query_free_memory() == backend.query_memory_limit() == 700


def test_has_exact_float32_detects_tf32(lib, monkeypatch):
    backend = get_backend(lib([0.0]))
    assert backend.has_exact_float32()
    monkeypatch.setenv("CUPY_TF32", "1")
    assert not backend.has_exact_float32()


def test_fit_rejects_unavailable_cuda_device(lib):
    with pytest.raises(RuntimeError, match="no GPU cuda:2"):
        GaussianMixture(device="cuda:2").fit(make_overlapping())


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda:0"])
def test_fit_with_bfloat16_returns_float32(lib, device):
    import ml_dtypes

    X = make_overlapping().astype(ml_dtypes.bfloat16)
    X_float32 = X.astype("f4")
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X_float32), device=device), lib(X)
    )
    expected = fit_unconverged(GaussianMixture(**make_initial_settings(X_float32)), X_float32)
    assert model.means_.dtype == model.score_samples(lib(X)).dtype == "f4"
    assert_same_fit(model, expected, 1e-5, lib.to_numpy)
    assert_close(lib.to_numpy(model.score_samples(lib(X))), expected.score_samples(X_float32), 1e-5)
