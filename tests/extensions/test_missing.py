"""`missing="marginalize"` and `impute`."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax

from gmm_xp import GaussianMixture

from ..support import (
    assert_close,
    assert_same_fit,
    compute_log_density,
    compute_log_joint,
    fit_unconverged,
    get_parameters,
    is_same_partition,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    parametrize_type,
    to_dense,
)


def add_missing_values(X, missing_fraction=0.25):
    return np.where(np.random.default_rng(2).random(X.shape) < missing_fraction, np.nan, X)


def compute_conditional(row, mean, covariance):
    """Return the mean and covariance of one Gaussian given the observed entries of `row`."""
    missing_mask = np.isnan(row)
    gain = covariance[:, ~missing_mask] @ np.linalg.inv(
        covariance[np.ix_(~missing_mask, ~missing_mask)]
    )
    return mean + gain @ (row - mean)[~missing_mask], covariance - gain @ covariance[~missing_mask]


def run_reference_step(X, weights, covariance_type, parameters):
    responsibilities = softmax(compute_log_joint(X, *parameters), axis=1) * weights[:, None]
    counts, means, scatter = responsibilities.sum(axis=0), [], []
    for responsibility, mean, covariance in zip(responsibilities.T, *parameters[1:], strict=True):
        imputed, conditional_covariances = map(
            np.array, zip(*(compute_conditional(row, mean, covariance) for row in X), strict=True)
        )
        means.append(responsibility @ imputed / responsibility.sum())
        scatter.append(
            (imputed - means[-1]).T * responsibility @ (imputed - means[-1])
            + np.tensordot(responsibility, conditional_covariances, 1)
        )
    full = np.array(scatter) / counts[:, None, None]
    diag = full.diagonal(0, 1, 2)
    covariances = {
        "full": full,
        "tied": sum(scatter) / counts.sum(),
        "diag": diag,
        "spherical": diag.mean(axis=1),
    }[covariance_type]
    return (
        counts / counts.sum(),
        np.array(means),
        to_dense(covariances, covariance_type, *diag.shape),
    )


@parametrize_type
def test_fit_step_with_missing_values_matches_reference_em(lib, covariance_type, rng):
    X = add_missing_values(make_overlapping(120, 5), 0.35)
    X = X[~np.isnan(X).all(axis=1)]
    weights = rng.random(len(X))
    settings = make_initial_settings(X, 3, covariance_type) | {
        "missing": "marginalize",
        "reg_covar": 0,
    }
    before, after = (
        fit_unconverged(
            GaussianMixture(**settings | {"max_iter": i}), lib(X), sample_weight=weights
        )
        for i in (2, 3)
    )
    expected = run_reference_step(X, weights, covariance_type, get_parameters(before, lib.to_numpy))
    for actual, expected_value in zip(get_parameters(after, lib.to_numpy), expected, strict=True):
        assert_close(actual, expected_value)


@pytest.mark.all_backends
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.slow_on_jax
def test_predict_score_and_impute_use_observed_entries(lib, covariance_type):
    X = add_missing_values(make_overlapping(80), 0.4)
    X[5] = np.nan
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 2, covariance_type), missing="marginalize"),
        lib(X),
    )
    parameters = get_parameters(model, lib.to_numpy)
    responsibilities = softmax(compute_log_joint(X, *parameters), axis=1)
    assert_close(lib.to_numpy(model.score_samples(lib(X))), compute_log_density(X, *parameters))
    assert_close(model.score(lib(X)), compute_log_density(X, *parameters).mean())
    assert_close(lib.to_numpy(model.predict_proba(lib(X))), responsibilities)
    assert_close(lib.to_numpy(model.predict(lib(X))), responsibilities.argmax(axis=1))
    conditional_means = [
        [compute_conditional(row, *component)[0] for component in zip(*parameters[1:], strict=True)]
        for row in X
    ]
    imputed = lib.to_numpy(model.impute(lib(X)))
    assert_close(imputed, np.einsum("nk,nkd->nd", responsibilities, conditional_means))
    assert (imputed == X)[~np.isnan(X)].all()


def test_fit_with_missing_values_matches_scipy_minimize():
    X = add_missing_values(make_blobs([[0, 0], [3, 2]], n=50)[0] @ [[1, 0.5], [0, 1]], 0.2)

    def compute_loss(vector):
        cholesky_factors = np.array(
            [[[np.exp(a), 0], [b, np.exp(c)]] for a, b, c in vector[5:].reshape(2, 3)]
        )
        return -compute_log_density(
            X,
            softmax([0, vector[0]]),
            vector[1:5].reshape(2, 2),
            cholesky_factors @ cholesky_factors.mT,
        ).sum()

    optimum = minimize(compute_loss, np.r_[0, 0, 0, 3, 3.5, np.zeros(6)])
    model = GaussianMixture(2, missing="marginalize", tol=1e-12, means_init=[[0, 0], [3, 3.5]]).fit(
        X
    )
    assert_close(len(X) * model.score(X), -optimum.fun, 1e-8)
    assert_close(model.means_.ravel(), optimum.x[1:5], 1e-3)


@parametrize_type
def test_fit_ignores_all_missing_rows(covariance_type):
    X = add_missing_values(make_overlapping(200, 5), 0.1)
    padded = np.r_[X, np.full((50, 5), np.nan)]
    model, expected = (
        fit_unconverged(
            GaussianMixture(**make_initial_settings(X, 3, covariance_type), missing="marginalize"),
            data,
        )
        for data in (padded, X)
    )
    assert_same_fit(model, expected)
    assert_close(model.bic(padded), expected.bic(X))
    assert_close(model.predict_proba(padded)[-1], model.weights_)


def test_fit_rejects_all_missing_column(lib):
    with pytest.raises(ValueError, match=r"\[1\] of X are wholly missing"):
        GaussianMixture(missing="marginalize").fit(lib(make_overlapping() * [1, np.nan, 1]))


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fit_predict_with_distinct_missing_pattern_per_row(lib, covariance_type, dtype):
    X, labels = make_blobs([np.zeros(30), np.full(30, 3.0)], n=400)
    model = GaussianMixture(
        2, covariance_type=covariance_type, missing="marginalize", random_state=0
    )
    assert is_same_partition(
        lib.to_numpy(model.fit_predict(lib(add_missing_values(X + 1e4), dtype))), labels
    )


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_fit_with_rarely_observed_column(covariance_type, rng):
    X, labels = make_blobs([[0, 0], [20, 0], [0, 20]], n=10_000)
    y = np.where(rng.random(len(X)) < 0.005, rng.normal(5 * labels), np.nan)
    model = GaussianMixture(
        3, covariance_type=covariance_type, missing="marginalize", random_state=0
    )
    predicted = model.fit_predict(np.c_[X, y])
    assert_close(model.means_[:, 2], [np.nanmean(y[predicted == j]) for j in range(3)], 0.1)
    assert_close(
        get_parameters(model)[2][:, 2, 2], [np.nanvar(y[predicted == j]) for j in range(3)], 0.1
    )


def test_fit_shrinks_component_with_few_observed_values(lib):
    """Six values fit the other six columns exactly, so maximum likelihood would never converge."""
    X, _ = make_blobs(20 * np.eye(2, 7), n=300)
    X[306:, 6] = np.nan
    model = GaussianMixture(2, missing="marginalize", random_state=0).fit(lib(X))
    complete_component, sparse_component = lib.to_numpy(model.predict(lib(X[[0, 300]])))
    assert (
        lib.to_numpy(model.shrinkage_)[complete_component]
        == 0
        < lib.to_numpy(model.shrinkage_)[sparse_component]
    )
    assert np.linalg.eigvalsh(lib.to_numpy(model.covariances_)).min() > 1e-3


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.parametrize(("offset", "residual_scale"), [(0, 1), (1e4, 1), (0, 1e-4)])
def test_fit_with_missing_values_in_float32_matches_float64(
    lib, rng, covariance_type, offset, residual_scale
):
    X = make_overlapping(4000)
    X[:, 2] = X[:, 0] + residual_scale * X[:, 2]
    X = (X + offset).astype("f4")
    settings = make_initial_settings(X.astype(float), 3, covariance_type, 4) | {
        "missing": "marginalize",
        "reg_covar": 0,
    }
    X[rng.random(X.shape) < 0.1] = np.nan
    float32_model, float64_model = (
        fit_unconverged(GaussianMixture(**settings), rows) for rows in (lib(X), X.astype(float))
    )
    assert_close(float32_model.lower_bound_, float64_model.lower_bound_, 1e-5)
    assert_close(lib.to_numpy(float32_model.covariances_), float64_model.covariances_, 1e-4)
