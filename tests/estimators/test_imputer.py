"""`MixtureImputer`: its formula, its accuracy, and scikit-learn's transformer interface."""

import io
import pickle

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from gmm_xp import GaussianMixture, MixtureImputer, load

from ..support import (
    assert_close,
    compute_log_density,
    compute_log_joint,
    make_blobs,
    make_overlapping,
    measure_peak_bytes,
)


def add_missing_values(X, fraction=0.2, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


COMPLETE = make_overlapping(150)
X = add_missing_values(COMPLETE)


def get_mixture_parameters(mixture, to_numpy=np.asarray):
    arrays = mixture.weights, mixture.means, mixture.covariances
    return [to_numpy(array).astype(float) for array in arrays]


def compute_reference_imputation(X, weights, means, covariances):
    """Average each component's linear regression on the observed entries, row by row."""
    responsibilities = softmax(compute_log_joint(X, weights, means, covariances), axis=1)
    imputed = np.array(X)
    for x, probabilities in zip(imputed, responsibilities, strict=True):
        missing, observed = np.isnan(x), ~np.isnan(x)
        x[missing] = probabilities @ [
            mean[missing]
            + cov[missing][:, observed]
            @ np.linalg.solve(cov[observed][:, observed], (x - mean)[observed])
            for mean, cov in zip(means, covariances, strict=True)
        ]
    return imputed


def compute_rmse(imputed, complete):
    return np.sqrt(np.mean((imputed - complete) ** 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_components", ["auto", 1])
def test_check_estimator_passes(n_components):
    results = check_estimator(MixtureImputer(n_components), on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert "check_transformer_general" in {result["check_name"] for result in results}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("n_components", ["auto", 2])
def test_transform_matches_regression_formula(lib, n_components, dtype):
    rows = X.astype(dtype)
    imputer = MixtureImputer(n_components, random_state=0).fit(lib(rows))
    imputed = lib.to_numpy(imputer.transform(lib(rows)))
    parameters = get_mixture_parameters(imputer.mixture_, lib.to_numpy)
    tol = 1e-8 if dtype == "float64" else 1e-4
    assert imputed.dtype == dtype
    assert_close(imputed, compute_reference_imputation(rows.astype(float), *parameters), tol)
    np.testing.assert_array_equal(imputed[~np.isnan(X)], rows[~np.isnan(X)])
    assert_close(imputer.score(lib(rows)), compute_log_density(X, *parameters).mean(), tol)


@pytest.mark.slow
@pytest.mark.all_backends
def test_fit_transform_matches_numpy(lib):
    rows = X[:12, :2]
    actual = MixtureImputer().fit_transform(lib(rows))
    assert_close(lib.to_numpy(actual), MixtureImputer().fit_transform(rows), 1e-6)


def test_fit_transform_dask_matches_numpy():
    da = pytest.importorskip("dask.array")
    rows = add_missing_values(make_overlapping(4000, 2))
    actual = MixtureImputer(random_state=0).fit_transform(da.from_array(rows, chunks=(1500, 2)))
    assert_close(actual.compute(), MixtureImputer(random_state=0).fit_transform(rows), 1e-6)


def test_fit_integer_n_components_matches_gaussian_mixture():
    expected = GaussianMixture(3, missing="marginalize", random_state=0).fit(X).impute(X)
    assert_close(MixtureImputer(3, random_state=0).fit_transform(X), expected)


@pytest.mark.parametrize(("n_rows", "n_components"), [(1, 1), (7, 1), (8, 3), (16, 7), (150, 15)])
def test_fit_auto_limits_components_by_row_count(n_rows, n_components):
    imputer = MixtureImputer().fit(COMPLETE[:n_rows])
    assert imputer.n_components_ == n_components
    assert np.isfinite(imputer.transform(X)).all()


def test_fit_transform_is_equivariant_to_column_units():
    scales, offsets = np.array([1e-6, 1, -1e5]), np.array([0, 1e4, 3])
    actual = (MixtureImputer().fit_transform(X * scales + offsets) - offsets) / scales
    assert_close(actual, MixtureImputer().fit_transform(X), 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_fit_transform_approaches_true_model(seed):
    centers = np.random.default_rng(seed).normal(scale=4, size=(4, 4))
    complete = make_blobs(centers, n=300, seed=seed)[0]
    rows = add_missing_values(complete, seed=seed)
    optimal = compute_reference_imputation(rows, np.full(4, 0.25), centers, [np.eye(4)] * 4)
    error = compute_rmse(MixtureImputer().fit_transform(rows), complete)
    assert error < 1.1 * compute_rmse(optimal, complete)
    assert error < compute_rmse(KNNImputer().fit_transform(rows), complete)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fit_transform_recovers_constant_and_collinear_columns(dtype):
    complete = np.c_[COMPLETE, COMPLETE.sum(axis=1), np.full(150, 7.0), COMPLETE[:, 0] > 3]
    rows = complete.astype(dtype)
    rows[np.arange(50), np.arange(50) % 5] = np.nan
    assert_close(MixtureImputer().fit_transform(rows), complete, 0.02)


def test_fit_zero_weights_exclude_rows():
    weights = np.r_[np.ones(150), np.zeros(20)]
    imputer = MixtureImputer().fit(np.r_[X, 100 + X[:20]], sample_weight=weights)
    assert_close(imputer.transform(X), MixtureImputer().fit_transform(X), 1e-6)


def test_pipeline_with_pandas_output_keeps_labels():
    pytest.importorskip("pandas")
    frame, y = load_iris(return_X_y=True, as_frame=True)
    frame = frame.mask(np.isnan(add_missing_values(frame.to_numpy()))).set_axis(frame.index + 5)
    pipeline = make_pipeline(MixtureImputer(), LogisticRegression(max_iter=500))
    assert pipeline.set_output(transform="pandas").fit(frame, y).score(frame, y) > 0.9
    imputed = pipeline[0].transform(frame)
    assert imputed.index.equals(frame.index)
    assert list(imputed) == list(pipeline[0].get_feature_names_out()) == list(frame)
    with pytest.raises(ValueError, match="order differs"):
        pipeline[0].transform(frame.iloc[:, ::-1])


def test_copies_give_same_result():
    imputer, file = MixtureImputer().fit(X), io.BytesIO()
    imputer.save(file)
    file.seek(0)
    for restored in (load(file), pickle.loads(pickle.dumps(imputer)), imputer.to("cpu")):
        assert_close(restored.transform(X), imputer.transform(X))


@pytest.mark.slow
def test_fit_transform_memory_is_bounded(rng):
    rows = add_missing_values(rng.normal(size=(400_000, 4)))
    peak_bytes = measure_peak_bytes(lambda: MixtureImputer(n_jobs=1).fit_transform(rows))
    assert peak_bytes < 5 * rows.nbytes  # one (n, k, d) array would be 15 times as large


@pytest.mark.parametrize(
    ("parameters", "rows", "message"),
    [
        ({"n_components": 0}, X, "'n_components' parameter of MixtureImputer must be 'auto' or"),
        ({"n_jobs": 0}, X, "'n_jobs' parameter of MixtureImputer"),
        ({}, X * [1, np.nan, 1], r"Column\(s\) \[1\] of X are wholly missing"),
        ({}, X + np.inf, "infinity"),
        ({}, X[:, 0], "Expected a 2D array"),
    ],
)
def test_fit_invalid_input_raises_and_keeps_model(parameters, rows, message):
    imputer = MixtureImputer().fit(X[:10])
    expected = imputer.transform(X)
    with pytest.raises(ValueError, match=message):
        imputer.set_params(**parameters).fit(rows)
    assert_close(imputer.transform(X), expected)


def test_transform_unfitted_raises():
    with pytest.raises(NotFittedError):
        MixtureImputer().transform(X)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "n_observed"), [(2000, 100), (12_000, 400), (12_000, 60)])
def test_fit_transform_with_mostly_missing_column(n, n_observed, rng):
    predictors = rng.normal(size=(n, 3))
    target = predictors @ [2, -1, 1] + rng.normal(scale=0.1, size=n)
    rows = np.c_[predictors, np.where(np.arange(n) < n_observed, target, np.nan)]
    errors = MixtureImputer(random_state=0).fit_transform(rows)[:, -1] - target
    assert np.sqrt(np.mean(errors[n_observed:] ** 2)) < 0.13  # the noise alone gives 0.1
