"""`denoise`, compared with a per-row computation in information form."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.exceptions import NotFittedError

from gmm_xp import GaussianMixture, GaussianMixtureSearch
from gmm_xp._dataset import rows
from gmm_xp._extensions.deconvolution.kernels import DenseDeconvolutionKernel

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    fit_unconverged,
    get_parameters,
    make_initial_settings,
    make_overlapping,
    measure_peak_bytes,
)

X = make_overlapping(200)
N, D = 14, 3
ROWS = make_overlapping(N, seed=1)
INCOMPLETE_ROWS = np.where(np.random.default_rng(2).random((N, D)) < 0.3, np.nan, ROWS)
INCOMPLETE_ROWS[3] = np.nan
_ROOTS = np.random.default_rng(3).normal(size=(N, D, D))
MATRICES = _ROOTS @ _ROOTS.mT / D + 0.1 * np.eye(D)
VARIANCES = np.linalg.diagonal(MATRICES)
ERRORS = {
    "scalar": (0.7, 0.7 * np.eye(D)),
    "shared variances": (VARIANCES[0], np.diag(VARIANCES[0])),
    "shared matrix": (MATRICES[0], MATRICES[0]),
    "row variances": (VARIANCES, VARIANCES[..., None] * np.eye(D)),
    "row matrices": (MATRICES, MATRICES),
}
"""Each form of `measurement_cov`, and its dense equivalent."""


def fit_model(covariance_type="full", training_rows=X, missing="marginalize"):
    settings = make_initial_settings(X, covariance_type=covariance_type, iterations=3)
    return fit_unconverged(GaussianMixture(missing=missing, **settings), training_rows)


def compute_reference_posterior(measured_rows, errors, weights, means, covariances):
    """Add each row's error precision to each component's precision, and mix the results."""
    d, results = means.shape[1], []
    for x, error in zip(
        measured_rows, np.broadcast_to(errors, (len(measured_rows), d, d)), strict=True
    ):
        selection = np.eye(d)[~np.isnan(x)]
        values, error = x[~np.isnan(x)], selection @ error @ selection.T
        information = selection.T @ np.linalg.inv(error)
        log_joint, first_moments, second_moments = np.log(weights), [], []
        for j, precision in enumerate(np.linalg.inv(covariances)):
            covariance = np.linalg.inv(precision + information @ selection)
            mean = covariance @ (precision @ means[j] + information @ values)
            first_moments.append(mean)
            second_moments.append(covariance + np.outer(mean, mean))
            if values.size:
                marginal_cov = selection @ covariances[j] @ selection.T + error
                log_joint[j] += multivariate_normal(selection @ means[j], marginal_cov).logpdf(
                    values
                )
        mean = softmax(log_joint) @ first_moments
        results.append(
            (mean, np.tensordot(softmax(log_joint), second_moments, 1) - np.outer(mean, mean))
        )
    return tuple(map(np.array, zip(*results, strict=True)))


def assert_matches_reference(lib, covariance_type, form, measured_rows, dtype="float64"):
    model, (errors, dense_errors) = fit_model(covariance_type), ERRORS[form]
    expected = compute_reference_posterior(measured_rows, dense_errors, *get_parameters(model))
    actual = model.denoise(lib(measured_rows, dtype), lib(errors, dtype), return_cov=True)
    for values, expected_values in zip(map(lib.to_numpy, actual), expected, strict=True):
        assert values.dtype == dtype
        assert_close(values, expected_values, 1e-9 if dtype == "float64" else 1e-5)
    means = model.denoise(lib(measured_rows, dtype), lib(errors, dtype))
    assert_close(lib.to_numpy(means), lib.to_numpy(actual[0]), 1e-12)


@pytest.mark.parametrize("measured_rows", [ROWS, INCOMPLETE_ROWS], ids=["complete", "incomplete"])
@pytest.mark.parametrize("form", ERRORS)
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_denoise_matches_information_form(lib, covariance_type, form, measured_rows):
    assert_matches_reference(lib, covariance_type, form, measured_rows)


@pytest.mark.all_backends
@pytest.mark.parametrize("form", ["shared matrix", "row matrices"])
@pytest.mark.slow_on_jax
def test_denoise_float32_preserves_dtype(lib, form):
    assert_matches_reference(lib, "full", form, ROWS, "float32")


@pytest.mark.parametrize("form", ERRORS)
def test_denoise_small_blocks_give_same_result(monkeypatch, form):
    monkeypatch.setattr(rows, "CPU_BLOCK_BYTES", 1)
    monkeypatch.setattr(rows, "MAX_WORKING_BYTES", 20_000)
    model, (errors, dense_errors) = fit_model(), ERRORS[form]
    expected = compute_reference_posterior(INCOMPLETE_ROWS, dense_errors, *get_parameters(model))
    means, covariances = model.denoise(INCOMPLETE_ROWS, errors, return_cov=True)
    assert_close(means, expected[0])
    assert_close(covariances, expected[1])


@pytest.mark.parametrize("has_known_length", [True, False])
@pytest.mark.parametrize("form", ERRORS)
def test_denoise_dask_is_lazy_and_matches_numpy(form, has_known_length):
    da = pytest.importorskip("dask.array")
    model, errors = fit_model(), ERRORS[form][0]
    chunked = da.from_array(INCOMPLETE_ROWS, chunks=((6, 1, 7), 2))
    if not has_known_length:
        chunked = chunked[da.ones(N, dtype=bool, chunks=((6, 1, 7),))]
    actual = model.denoise(chunked, errors, return_cov=True)
    for values, expected in zip(actual, model.denoise(INCOMPLETE_ROWS, errors, True), strict=True):
        assert_close(values.compute(), expected)


@pytest.mark.parametrize(
    "errors",
    [MATRICES[0], MATRICES[:1], np.broadcast_to(MATRICES[0], (N, D, D)), MATRICES[[0] * N]],
    ids=["matrix", "leading axis", "broadcast", "repeated"],
)
def test_denoise_equal_errors_skip_per_row_factorization(monkeypatch, errors):
    model = fit_model()
    monkeypatch.delattr(DenseDeconvolutionKernel, "_factorize_matrices")
    expected = compute_reference_posterior(INCOMPLETE_ROWS, MATRICES[0], *get_parameters(model))
    assert_close(model.denoise(INCOMPLETE_ROWS, errors), expected[0])


@pytest.mark.parametrize("form", ["shared variances", "row variances"])
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_denoise_extreme_errors_reach_limits(covariance_type, form):
    model, errors = fit_model(covariance_type), ERRORS[form][0]
    means, covariances = model.denoise(INCOMPLETE_ROWS, 0 * errors, return_cov=True)
    assert_close(means, model.impute(INCOMPLETE_ROWS))
    assert np.linalg.diagonal(covariances).min() >= 0
    covariances = model.denoise(ROWS, 1e-18 * errors, return_cov=True)[1]
    assert_close(1e18 * np.linalg.diagonal(covariances), errors * np.ones((N, D)), 1e-6)
    means, covariances = model.denoise(ROWS, 1e30 * errors, return_cov=True)
    assert_close(means, np.tile(model.mixture_.mean(), (N, 1)))
    assert_close(covariances, np.tile(model.mixture_.covariance(), (N, 1, 1)))


def test_denoise_posterior_variance_matches_squared_error(rng):
    model = fit_model()
    true_rows = model.mixture_.sample(20_000, random_state=0)
    measured_rows = true_rows + rng.multivariate_normal(np.zeros(D), MATRICES[0], len(true_rows))
    means, covariances = model.denoise(measured_rows, MATRICES[0], return_cov=True)
    assert_close(np.cov((means - true_rows).T), covariances.mean(axis=0), 0.02)


def test_denoise_ignores_errors_of_missing_entries():
    model, errors = fit_model(), np.where(np.isnan(INCOMPLETE_ROWS), np.nan, VARIANCES)
    assert_close(model.denoise(INCOMPLETE_ROWS, errors), model.denoise(INCOMPLETE_ROWS, VARIANCES))


def test_denoise_square_variances_are_per_row_unless_symmetric():
    model = fit_model()
    assert_close(model.denoise(ROWS[:D], VARIANCES[:D]), model.denoise(ROWS, VARIANCES)[:D])
    with pytest.raises(ValueError, match=r"ambiguous.*\(1, 3, 3\)"):
        model.denoise(ROWS[:D], MATRICES[0])


def test_denoise_single_feature_matches_shrinkage_formula():
    model = GaussianMixture().fit(X[:, :1])
    mean, variance = model.means_[0, 0], model.covariances_[0, 0, 0]
    expected = mean + variance / (variance + 2) * (ROWS[:, :1] - mean)
    assert_close(model.denoise(ROWS[:, :1], 2), expected)
    assert_close(model.denoise(ROWS[:1, :1], [[2]]), expected[:1])


@pytest.mark.only("jax")
def test_denoise_float32_device_keeps_float64_offset(lib):
    model = GaussianMixture(covariance_type="diag").fit(X + 1e8)
    expected = model.denoise(ROWS + 1e8, 0.7, return_cov=True)
    with lib.module.enable_x64(False):
        actual = model.set_params(device="jax").denoise(ROWS + 1e8, 0.7, return_cov=True)
    assert_close(actual[0] - 1e8, expected[0] - 1e8, 1e-4)
    assert_close(actual[1], expected[1], 1e-4)


def test_search_denoise_uses_best_estimator():
    search = GaussianMixtureSearch(2, covariance_types="diag", random_state=0).fit(X)
    expected = compute_reference_posterior(ROWS, MATRICES, *get_parameters(search.best_estimator_))
    assert_close(search.denoise(ROWS, MATRICES, return_cov=True)[1], expected[1])


def test_denoise_memory_is_bounded(rng):
    training_rows, measured_rows = rng.normal(size=(400, 8)), rng.normal(size=(100_000, 8))
    model = fit_unconverged(GaussianMixture(16, n_init=1, max_iter=1, n_jobs=1), training_rows)
    peak_bytes = measure_peak_bytes(lambda: model.denoise(measured_rows, 0.5))
    assert peak_bytes < 5 * measured_rows.nbytes  # one (n, k, d) array would be 16 times as large


@pytest.mark.parametrize(
    ("measured_rows", "errors", "message"),
    [
        (ROWS, None, "requires measurement_cov"),
        (ROWS, VARIANCES[:5], r"\(14, 3\) or \(14, 3, 3\).*Got shape \(5, 3\)"),
        (ROWS, np.ones(N), r"Got shape \(14,\)"),
        (ROWS, -1.0, "negative variance"),
        (ROWS, np.nan, "NaN or infinity"),
        (ROWS, np.triu(MATRICES[0]), "not symmetric"),
        (ROWS, 2 - np.eye(D), "not positive semi-definite"),
        (ROWS, np.where(np.arange(N)[:, None] == 5, -1, VARIANCES), "Row 5 .* negative"),
        (ROWS[:, :2], 1.0, "expecting 3 features"),
        (INCOMPLETE_ROWS, 1.0, "missing='marginalize'"),
        (ROWS + np.inf, 1.0, "infinity"),
        (ROWS * 1e200, 1.0, "distance overflows"),
    ],
)
def test_denoise_invalid_input_raises(measured_rows, errors, message):
    with pytest.raises(ValueError, match=message):
        fit_model(missing="raise").denoise(measured_rows, errors)


def test_denoise_unsupported_model_raises():
    with pytest.raises(NotFittedError):
        GaussianMixture().denoise(ROWS, 1.0)
    with pytest.raises(ValueError, match="noise cannot be combined with measurement_cov"):
        GaussianMixture(noise=True, random_state=0).fit(X).denoise(ROWS, 1.0)


def test_denoise_matches_error_labels_by_name():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=list("abc"))
    model = fit_model(training_rows=frame)
    assert_close(model.denoise(frame, frame.cov()), fit_model().denoise(X, np.cov(X.T)))
    reordered = frame[list("cba")]
    assert_close(model.denoise(frame, reordered.cov()), model.denoise(frame, frame.cov()))
    assert_close(model.denoise(frame, reordered.var()), model.denoise(frame, X.var(axis=0, ddof=1)))
    assert_close(model.denoise(frame, reordered**2), model.denoise(frame, X**2))
