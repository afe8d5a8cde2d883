"""Device selection, output array types, and accelerator operation counts."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest

from bench.data import Shape
from bench.launches import count_iteration_operations, count_operations
from gmm_xp import DegenerateFitWarning, GaussianMixture
from gmm_xp._backend import NUMPY, Backend, get_backend
from gmm_xp._kernels.expanded import FullKernel

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    assert_same_fit,
    fit_unconverged,
    ignore_convergence_warning,
    is_same_partition,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    parametrize_dtype,
)

DEVICE_BACKENDS = ("numpy", "torch", "jax", "cupy", "torch-cuda")
TORCH_BACKENDS = ("torch", "torch-cuda")
X = make_overlapping()


@pytest.mark.only(*TORCH_BACKENDS)
def test_fit_selects_default_torch_device_for_numpy_input(lib):
    X = np.random.default_rng(0).normal(size=(4000, 16))
    gmm = GaussianMixture(
        n_components=4, covariance_type="full", random_state=0, device="torch"
    ).fit(X)
    assert gmm.device_ == ("torch:cuda:0" if lib.module.cuda.is_available() else "torch:cpu")
    assert (gmm.predict(X) == gmm.predict_proba(X).argmax(axis=1)).all()
    assert -23 < gmm.score(X) < -22


@pytest.mark.only(*DEVICE_BACKENDS)
def test_fit_and_predict_return_input_array_type_on_any_device(lib):
    expected = fit_unconverged(GaussianMixture(**make_initial_settings(X)), X)
    device_model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X), device=lib.device_name), X
    )
    cpu_model = fit_unconverged(GaussianMixture(**make_initial_settings(X), device="cpu"), lib(X))
    assert device_model.device_.startswith(lib.device_name)
    assert cpu_model.device_ == "cpu"
    assert type(device_model.means_) is np.ndarray
    assert_same_fit(device_model, expected)
    assert_same_fit(cpu_model, expected, to_numpy=lib.to_numpy)
    for model in (
        device_model,
        cpu_model,
        fit_unconverged(GaussianMixture(**make_initial_settings(X)), lib(X)),
    ):
        assert type(model.predict(X)) is np.ndarray
        assert_close(lib.to_numpy(model.predict_proba(lib(X))), expected.predict_proba(X))
        assert model.score_samples(X.astype("f4")).dtype == "f4"


@pytest.mark.only(*TORCH_BACKENDS)
def test_fit_rejects_unavailable_torch_device(lib):
    with pytest.raises(RuntimeError, match="cuda:99"):
        GaussianMixture(device="torch:cuda:99").fit(X)


@pytest.mark.only("torch", "cupy", "torch-cuda")
@pytest.mark.parametrize("free_bytes", [2**20, 2**30])
def test_fit_streams_data_larger_than_device_memory(lib, monkeypatch, free_bytes):
    """On the CPU, Torch emulates an accelerator: large blocks, no threads."""
    X = make_overlapping(40_000)
    backend = get_backend(lib([0.0]))
    uploads = []
    original = type(backend)._to_device
    monkeypatch.setattr(
        type(backend),
        "_to_device",
        lambda self, values, dtype: uploads.append(values.size) or original(self, values, dtype),
    )
    monkeypatch.setattr(type(backend), "query_free_memory", lambda _: free_bytes)
    monkeypatch.setattr(backend, "is_cpu", False)
    monkeypatch.setattr(backend, "is_threaded", False)
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X), device=lib.device_name), X)
    assert_same_fit(model, fit_unconverged(GaussianMixture(**make_initial_settings(X)), X))
    assert 8 * max(uploads) < free_bytes / 3
    assert (sum(uploads) > 6 * X.size) == (free_bytes < 3 * X.nbytes)
    assert_close(model.score_samples(X), model.to("cpu").score_samples(X))


def measure_torch_traffic(lib, function):
    """Count the device operations of `function`. A CPU device emulates an accelerator."""
    with count_operations(lib([0.0]).device) as traffic:
        function()
    return traffic


@pytest.mark.only(*TORCH_BACKENDS)
@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_iteration_reads_once_with_bounded_launches(lib, covariance_type, has_missing):
    X = make_overlapping(50_000).astype("f4")
    X[5::7, 1] = np.nan if has_missing else 0

    def count_fit_operations(iterations):
        model = GaussianMixture(
            **make_initial_settings(X, 3, covariance_type, iterations), missing="marginalize"
        )
        return measure_torch_traffic(lib, lambda: fit_unconverged(model, lib(X))).counts()

    count_fit_operations(1)
    launches, uploads, reads, _ = (count_fit_operations(13) - count_fit_operations(3)) / 10
    assert (uploads, reads) == (0, 1)
    assert launches <= (150 if has_missing else 80)


@pytest.mark.only(*TORCH_BACKENDS)
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_accelerated_iteration_synchronizes_once(lib, covariance_type):
    X = make_overlapping(3000, k=5, separation=0.3)

    def count_fit_operations(iterations):
        model = GaussianMixture(
            **make_initial_settings(X, 5, covariance_type, iterations) | {"tol": "auto"}
        )
        counts = measure_torch_traffic(lib, lambda: fit_unconverged(model, lib(X))).counts()
        assert model.n_iter_ == iterations
        return counts

    count_fit_operations(5)
    increments = np.diff([count_fit_operations(iterations) for iterations in range(5, 11)], axis=0)
    _, uploads, reads, _ = np.median(increments, axis=0)  # a retried step adds reads
    assert (uploads, reads) == (0, 1)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("covariance_type", "n_expanded_features"), [("diag", 17), ("spherical", 10), ("tied", 9)]
)
def test_fit_iteration_accesses_responsibilities_five_times(
    lib, covariance_type, n_expanded_features
):
    n, k = 3_000_000, 128
    with ignore_convergence_warning():
        launches, uploads, reads, n_bytes = count_iteration_operations(
            Shape(covariance_type, n, 8, k), "float32"
        )
    assert (uploads, reads) == (0, 1)
    assert launches < 100
    assert 5 * k < n_bytes / (4 * n) - 2 * n_expanded_features < 5.2 * k


@pytest.mark.only(*TORCH_BACKENDS)
def test_compute_features_writes_quadratic_features_once(lib):
    x = lib(make_overlapping(20_000, 24)[None])
    backend, features = get_backend(x), []
    traffic = measure_torch_traffic(
        lib, lambda: features.append(FullKernel.compute_features(backend, x, x[:, 0], x.dtype))
    )
    assert traffic.bytes < 2 * features[0].nbytes


@pytest.mark.only("torch", "cupy", "torch-cuda")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@parametrize_dtype
def test_fit_on_accelerator_matches_cpu(lib, monkeypatch, rng, covariance_type, dtype):
    X = make_overlapping(20_000)
    weights = rng.random(len(X))
    monkeypatch.setattr(get_backend(lib(X)), "is_cpu", False)
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type)),
        lib(X, dtype),
        sample_weight=lib(weights),
    )
    expected = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type)), X, sample_weight=weights
    )
    tol = 1e-10 if dtype == "float64" else 2.5e-4  # the kernels' error tolerance
    assert_same_fit(model, expected, tol, lib.to_numpy)
    assert_close(float(model.lower_bound_), expected.lower_bound_, tol)


@pytest.mark.only("torch", "cupy", "torch-cuda")
@parametrize_dtype
def test_fit_on_accelerator_moves_empty_component_to_data_mean(lib, monkeypatch, dtype):
    X = make_overlapping(20_000)
    settings = make_initial_settings(X, 3, "diag", 1)
    settings["means_init"][2] += 10 if dtype == "float32" else 60
    settings["precisions_init"][2] = 2
    monkeypatch.setattr(get_backend(lib(X)), "is_cpu", False)
    with pytest.warns(DegenerateFitWarning):
        model = fit_unconverged(GaussianMixture(**settings), lib(X, dtype))
    assert 0 < lib.to_numpy(model.weights_)[2] < 1e-25
    assert_close(lib.to_numpy(model.means_)[2], X.mean(axis=0), 1e-3)


@pytest.mark.only("torch")
def test_mps_backend_reports_memory_and_runs_eigh_on_cpu(lib, monkeypatch):
    torch, backend = lib.module, copy.copy(get_backend(lib([0.0])))
    backend.device = torch.device("mps")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * 2**30)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 2**30)
    assert backend.query_free_memory() == 11 * 2**30
    moved_tensors = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: moved_tensors.append(tensor) or tensor)
    matrix = lib([[[2.0, 1], [1, 2]]])
    results = backend.eigh(matrix)[0], backend.eigvalsh(matrix)
    assert len(moved_tensors) == 2
    assert_close([eigenvalues.numpy() for eigenvalues in results], [[[1, 3]]] * 2)


@pytest.mark.only(*TORCH_BACKENDS)
@pytest.mark.parametrize("has_sum_column", [False, True])
def test_fit_and_predict_keep_data_on_device(lib, has_sum_column):
    X = make_overlapping(20_000)
    rows = lib(np.c_[X, X.sum(axis=1)] if has_sum_column else X)

    def fit_and_predict():
        model = GaussianMixture(3, random_state=0).fit(rows, sample_weight=rows[:, 0] ** 2)
        model.predict(rows), model.predict_proba(rows), model.bic(rows), model.sample(5000)

    assert max(map(np.size, measure_torch_traffic(lib, fit_and_predict).values)) < 500


@pytest.mark.only("strict")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_on_device_without_float64(lib, covariance_type):
    X, labels = make_blobs([[-1e4, 0], [1e4, 0]])
    rows = lib.module.asarray(X.astype("f4"), device=lib.module.Device("no_float64"))
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(rows)
    assert model.means_.device == rows.device
    assert is_same_partition(np.from_dlpack(model.predict(rows)), labels)
    assert abs(np.from_dlpack(model.covariances_).max() - 1) < 0.2


@pytest.mark.only("jax")
def test_fit_on_jax_float32_does_not_recompile(lib, caplog):
    jax = lib.module
    X = make_overlapping(400_000).astype("f4")
    with jax.enable_x64(False):
        rows = lib(X)
        fit_unconverged(GaussianMixture(**make_initial_settings(X, iterations=2)), rows)
        with jax.log_compiles():
            model = fit_unconverged(GaussianMixture(**make_initial_settings(X)), rows)
        assert "Compiling" not in caplog.text
        assert_same_fit(
            model,
            fit_unconverged(GaussianMixture(**make_initial_settings(X)), X),
            1e-3,
            lib.to_numpy,
        )


@pytest.mark.only("jax")
def test_score_samples_keeps_input_dtype_unsupported_by_device(lib):
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X)), X).set_params(device="jax")
    with lib.module.enable_x64(False):
        for rows in (X[:9], np.tile(X, (1000, 1))):
            assert model.score_samples(rows).dtype == np.float64


@pytest.mark.only("jax")
def test_query_free_memory_uses_jax_memory_stats(lib):
    backend = copy.copy(get_backend(lib([0.0])))
    backend.device = Mock(memory_stats=lambda: {"bytes_limit": 60 * 10**9, "bytes_in_use": 10**9})
    assert backend.query_free_memory() == 59 * 10**9


@pytest.mark.only("jax")
def test_sample_on_jax_does_not_recompile(lib, caplog):
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X)), lib(X))
    model.sample(1000)
    with lib.module.log_compiles():
        counts = {tuple(np.bincount(lib.to_numpy(model.sample(1000)[1]))) for _ in range(4)}
    assert len(counts) > 1
    assert "Compiling" not in caplog.text


@pytest.mark.only(*TORCH_BACKENDS)
@pytest.mark.parametrize("n", [1, 7, 199, 20_001])
def test_sample_uses_few_launches_and_matches_component_means(lib, n):
    k = 200
    model = GaussianMixture(k, random_state=0)
    model.weights_ = lib(np.arange(k) % 3 / (np.arange(k) % 3).sum())
    model.means_ = lib(100 * np.c_[np.arange(k), np.ones(k)])
    model.covariances_ = model.precisions_cholesky_ = lib(np.tile(np.eye(2), (k, 1, 1)))
    outputs = []
    launches = measure_torch_traffic(lib, lambda: outputs.extend(model.sample(n))).launches
    samples, components = map(lib.to_numpy, outputs)
    assert launches < 80
    assert len(np.unique(samples, axis=0)) == n
    assert (components % 3 > 0).all()
    assert abs(samples - lib.to_numpy(model.means_)[components]).max() < 6


@pytest.mark.all_backends
def test_compute_inverse_cholesky_returns_nan_only_for_failed_matrices(lib):
    positive_definite = np.array([[2.0, 1], [1, 3]])
    matrices = lib(
        [
            [
                positive_definite,
                [[1, 2], [2, 1]],
                np.full((2, 2), np.nan),
                np.zeros((2, 2)),
                positive_definite,
            ]
        ]
    )
    backend = get_backend(matrices)
    with backend.apply_settings():
        factors = lib.to_numpy(backend.compute_inverse_cholesky(matrices))[0]
    assert np.isfinite(factors).all(axis=(1, 2)).tolist() == [True, False, False, False, True]
    assert_close(factors[4] @ factors[4].T, np.linalg.inv(positive_definite))


@pytest.mark.parametrize("fill_value", [0.0, 1.0, np.nan])
def test_fit_detects_silent_cholesky_failure(monkeypatch, fill_value):
    """On failure, CuPy's `cholesky` returns unspecified values and does not raise."""
    failures = []

    def compute_unchecked_cholesky(_, matrices):
        lower = np.zeros_like(matrices)
        for index in np.ndindex(matrices.shape[:-2]):
            try:
                lower[index] = np.linalg.cholesky(matrices[index])
            except np.linalg.LinAlgError:
                failures.append(index)
                lower[index] = np.tril(np.full(matrices.shape[-2:], fill_value))
        return lower

    monkeypatch.setattr(type(NUMPY), "_cholesky", compute_unchecked_cholesky)
    monkeypatch.setattr(type(NUMPY), "compute_inverse_cholesky", Backend.compute_inverse_cholesky)
    X, labels = make_blobs([[0, 0], [20, 5]], sd=[1, 0])
    with pytest.warns(DegenerateFitWarning):
        model = GaussianMixture(2, reg_covar=0, random_state=0).fit(X)
    assert failures
    assert is_same_partition(model.predict(X), labels)
    assert_close(model.covariances_ @ model.precisions_, [np.eye(2)] * 2, 1e-6)


@pytest.mark.only("jax")
def test_fit_centers_float64_data_before_casting_to_float32(lib):
    X = make_overlapping() + 1e12
    settings = make_initial_settings(X) | {"missing": "marginalize"}
    expected = fit_unconverged(GaussianMixture(**settings), X)
    X_missing = np.where(np.eye(3), np.nan, X[:3])
    with lib.module.enable_x64(False):
        model = fit_unconverged(GaussianMixture(**settings, device="jax"), X)
        assert_close(model.means_ - 1e12, expected.means_ - 1e12, 1e-3)
        assert_close(model.covariances_, expected.covariances_, 1e-3)
        assert_close(model.score_samples(X), expected.score_samples(X), 1e-3)
        assert_close(model.impute(X_missing) - 1e12, expected.impute(X_missing) - 1e12, 1e-2)
        assert_close(model.sample(9000)[0].std(axis=0), X.std(axis=0), 0.05)
