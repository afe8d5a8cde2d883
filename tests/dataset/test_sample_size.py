"""Whole-number weights are counts, and any others are survey weights, for every estimator."""

import numpy as np
import pytest
from sklearn.datasets import load_wine

from gmm_xp import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureClassifier,
    GaussianMixtureSearch,
    bootstrap,
    likelihood_ratio_test,
)

from ..support import assert_close, make_blobs

X = np.random.default_rng(0).normal(size=(300, 2))
COUNTS = np.random.default_rng(1).integers(0, 5, len(X))
SURVEY_WEIGHTS = np.random.default_rng(2).lognormal(size=len(X))


def compute_kish_size(weights):
    return weights.sum() ** 2 / (weights**2).sum()


@pytest.mark.all_backends
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        *((s * SURVEY_WEIGHTS, compute_kish_size(SURVEY_WEIGHTS)) for s in (1e-9, 1e3, 1e9, 1e30)),
        (COUNTS / 2, compute_kish_size(COUNTS)),
        (COUNTS, COUNTS.sum()),
        (COUNTS / 49 * 49, COUNTS.sum()),
        (COUNTS.astype("f4") / 41 * 41, COUNTS.sum()),
    ],
)
@pytest.mark.slow_on_jax
def test_sample_size_is_shared_by_criteria_and_priors(lib, weights, expected):
    rows, sample_weight = lib(X), lib(weights.astype(float))
    search = GaussianMixtureSearch([1], covariance_types="full", reg_covar=0)
    search.fit(rows, sample_weight=sample_weight)
    penalty_difference = search.bic(rows, sample_weight) - search.aic(rows, sample_weight)
    assert_close(penalty_difference, 5 * (np.log(expected) - 2), 1e-5)
    assert_close(search.results_["bic"][0], search.bic(rows, sample_weight))
    bayesian = BayesianGaussianMixture(reg_covar=0).fit(rows, sample_weight=sample_weight)
    assert_close(lib.to_numpy(bayesian.degrees_of_freedom_), [2 + expected], 1e-5)


@pytest.mark.parametrize("scale", [1e-4, 1000])
def test_bootstrap_survey_weights_match_linearized_standard_error(lib, scale):
    """The weights depend on the values, so Kish's size alone would give another standard error."""
    weights = np.exp(X[:, 0] / 2) * (COUNTS > 0)
    model = GaussianMixture().fit(X, sample_weight=weights)
    result = bootstrap(model, lib(X), 999, 0, sample_weight=lib(scale * weights))
    expected = np.sqrt(weights**2 @ (X - model.means_) ** 2) / weights.sum()
    np.testing.assert_allclose(lib.to_numpy(result.standard_error.means)[0], expected, rtol=0.08)


def test_bootstrap_histogram_requires_counts(rng):
    values = rng.normal(size=5000)
    counts, edges = np.histogram(values, 30)
    centers = (edges[1:] + edges[:-1])[:, None] / 2
    model = GaussianMixture().fit(centers, sample_weight=counts)
    result = bootstrap(model, centers, 500, 0, sample_weight=counts)
    assert result.standard_error.means.item() == pytest.approx(5000**-0.5, rel=0.1)
    with pytest.raises(ValueError, match="count of each bin"):
        bootstrap(model, centers, sample_weight=counts / counts.sum())


def test_fit_large_histogram_of_densities_keeps_small_component():
    grid = np.stack(np.meshgrid(*[np.linspace(-10, 10, 80)] * 2), axis=-1).reshape(-1, 2)
    densities = (
        np.exp(-2 * (grid**2).sum(axis=1)) + np.exp(-((grid - 6) ** 2).sum(axis=1) / 2) / 400
    )
    model = GaussianMixture(2, random_state=0).fit(grid, sample_weight=densities)
    assert_close(model.covariances_, [np.eye(2) / 4, np.eye(2)], 0.01)


def test_likelihood_ratio_test_accepts_counts_with_rounding_error():
    expected, actual = (
        likelihood_ratio_test(GaussianMixture(), X[:60], 1, 0, sample_weight=weights[:60])
        for weights in (COUNTS, COUNTS / 49 * 49)
    )
    assert_close(actual.statistic, expected.statistic, 1e-4)


@pytest.mark.parametrize("weight", [0.01, 100])
def test_classifier_constant_weight_equals_no_weight(weight):
    rows, y = load_wine(return_X_y=True)
    expected, actual = (
        GaussianMixtureClassifier(random_state=0).fit(rows[::2], y[::2], weights)
        for weights in (None, np.full(89, weight))
    )
    assert actual.n_components_.tolist() == expected.n_components_.tolist()
    assert_close(actual.predict_proba(rows), expected.predict_proba(rows), 1e-3)


def test_classifier_survey_weights_are_whole_numbers_in_one_class(rng):
    rows, y = make_blobs([[0], [3]], n=15)
    weights = np.where(y == 0, 100 * rng.integers(1, 4, len(y)), rng.uniform(100, 300, len(y)))
    expected, actual = (
        GaussianMixtureClassifier(random_state=0).fit(rows, y, scale * weights)
        for scale in (np.pi, 1)
    )
    assert_close(actual.predict_proba(rows), expected.predict_proba(rows), 1e-6)


@pytest.mark.parametrize("scale", [1e-4, 1000])
def test_adapt_survey_weights_use_kish_size(lib, scale):
    background, n = GaussianMixture().fit(X + 5), compute_kish_size(SURVEY_WEIGHTS)
    adapted = background.adapt(lib(X), 16, sample_weight=lib(scale * SURVEY_WEIGHTS))
    expected = (n * np.average(X, 0, SURVEY_WEIGHTS) + 16 * background.means_) / (n + 16)
    assert_close(lib.to_numpy(adapted.means_), expected)
