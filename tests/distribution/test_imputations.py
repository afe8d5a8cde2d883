"""Tests of `sample_imputations` against analytic conditional distributions."""

import numpy as np
import pytest
from scipy.special import softmax

from gmm_xp import GaussianMixture, GaussianMixtureSearch

from ..support import (
    assert_close,
    compute_log_joint,
    get_parameters,
    make_overlapping,
    parametrize_type,
)

X = make_overlapping(300, 3, separation=1.2)
ROWS = np.array([[3, np.nan, np.nan], [1, 2, 3], [np.nan, 2, 4], [np.nan] * 3, [np.nan, 3, np.nan]])


def compute_conditional_moments(row, weights, means, covariances):
    observed_mask = ~np.isnan(row)
    probabilities = softmax(compute_log_joint(row[None], weights, means, covariances)[0])
    first_moment, second_moment = 0, 0
    for probability, mean, covariance in zip(probabilities, means, covariances, strict=True):
        coefficients = covariance[:, observed_mask] @ np.linalg.inv(
            covariance[np.ix_(observed_mask, observed_mask)]
        )
        conditional_mean = mean + coefficients @ (row - mean)[observed_mask]
        first_moment += probability * conditional_mean
        second_moment += probability * (
            covariance
            - coefficients @ covariance[observed_mask]
            + np.outer(conditional_mean, conditional_mean)
        )
    return first_moment, second_moment - np.outer(first_moment, first_moment)


@parametrize_type
def test_sample_imputations_matches_conditional_moments(lib, covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, n_init=1, random_state=0).fit(X)
    draws = lib.to_numpy(model.sample_imputations(lib(ROWS), 40_000))
    assert draws.shape == (40_000, 5, 3)
    assert (draws[:, ~np.isnan(ROWS)] == ROWS[~np.isnan(ROWS)]).all()
    for i, row in enumerate(ROWS):
        mean, covariance = compute_conditional_moments(row, *get_parameters(model))
        assert_close(draws[:, i].mean(axis=0) - mean, np.zeros(3), 0.04)
        assert_close(np.cov(draws[:, i].T), covariance, 0.04)


def test_sample_imputations_preserves_variance(rng):
    X_complete = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 20_000)
    X_missing = np.where(rng.random(X_complete.shape) < 0.2, np.nan, X_complete)
    search = GaussianMixtureSearch(1, covariance_types="full", missing="marginalize").fit(X_missing)
    search.best_estimator_.random_state = 0
    assert search.impute(X_missing).var(axis=0).max() < 0.87
    draws = search.sample_imputations(X_missing, 30)  # more than one block
    assert_close(np.cov(draws[7].T), np.cov(X_complete.T), 0.02)
    assert (draws == search.sample_imputations(X_missing, 30)).all()


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_sample_imputations_preserves_float32(lib):
    model = GaussianMixture(2, n_init=1, random_state=0).fit(X)
    draws = lib.to_numpy(model.sample_imputations(lib(ROWS[:1], "float32"), 2))
    assert (draws.dtype, np.isfinite(draws).all()) == (np.float32, True)


def test_sample_imputations_preserves_collinearity():
    model = GaussianMixture(random_state=0, reg_covar=1e-10).fit(np.c_[X[:, :2], 2 * X[:, 1]])
    draws = model.sample_imputations(ROWS[:1], 100)[:, 0]
    assert_close(draws[:, 2], 2 * draws[:, 1], 1e-3)
    assert draws[:, 1].std() > 0.5


def test_sample_imputations_with_dask_is_lazy_and_chunks_are_independent():
    da = pytest.importorskip("dask.array")
    model = GaussianMixture(2, n_init=1, random_state=0).fit(X)
    lazy_draws = model.sample_imputations(
        da.from_array(np.tile(ROWS, (2, 1)), ((5, 0, 5), (2, 1))), 4
    )
    draws = lazy_draws.compute()
    assert lazy_draws.shape == draws.shape == (4, 10, 3)
    assert ((draws[:, :5] == draws[:, 5:]) == ~np.isnan(ROWS)).all()
    assert (draws == lazy_draws.compute()).all()


@pytest.mark.parametrize(
    ("rows", "n_draws", "message"),
    [
        (ROWS, 0, "n_draws"),
        (ROWS, 2.5, "n_draws"),
        (ROWS, 10**13, "draw fewer"),
        (ROWS[:, :2], 1, "expecting 3 features"),
        ([[np.inf, np.nan, 0]], 1, "infinity"),
    ],
)
def test_sample_imputations_rejects_invalid_arguments(rows, n_draws, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture().fit(X).sample_imputations(rows, n_draws)


@parametrize_type
def test_sample_imputations_of_outlier_is_uniform_in_bounding_box(lib, covariance_type):
    X_contaminated = np.r_[X, [[-40, -30, -20], [40, 50, 60]]]
    model = GaussianMixture(
        3, covariance_type=covariance_type, noise=80.0**-3, n_init=1, random_state=0
    )
    rows = np.array([[35, np.nan, 0], [3, np.nan, 3]])
    draws = lib.to_numpy(model.fit(X_contaminated).sample_imputations(lib(rows), 20_000))[:, :, 1]
    assert abs(np.quantile(draws[:, 0], [0, 0.25, 0.5, 1]) - [-30, -10, 10, 50]).max() < 1
    assert abs(draws[:, 1].mean() - model.impute(rows)[1, 1]) < 0.05
