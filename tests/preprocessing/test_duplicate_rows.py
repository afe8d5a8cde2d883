"""Tests that duplicate or heavily weighted rows do not inflate the effective sample size."""

import numpy as np
import pytest

from gmm_xp import GaussianMixture, GaussianMixtureSearch, fit_many

from ..support import assert_close, assert_same_fit, is_same_partition, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore:.*point mass:gmm_xp.DegenerateFitWarning")

CENTERS = 4 * np.eye(3, 30)[:, np.arange(30) % 3]
X, LABELS = make_blobs(CENTERS, n=15)
X_TEST = make_blobs(CENTERS, n=200, seed=1)[0]
COUNTS = np.random.default_rng(0).integers(1, 5, len(X))
TRUE_SCORE = -15 * (1 + np.log(2 * np.pi)) - np.log(3)


def make_estimator(k=3):
    return GaussianMixture(k, random_state=0)


def test_fit_is_invariant_to_tiling_rows(lib):
    expected, actual = (make_estimator().fit(lib(rows)) for rows in (X, np.tile(X, (4, 1))))
    assert_same_fit(actual, expected, 1e-4, lib.to_numpy, lib.to_numpy)


@pytest.mark.parametrize("estimator", ["default", "search", "fit_many"])
def test_fit_on_oversampled_rows_generalizes(estimator):
    rows = X.repeat(COUNTS, axis=0)
    model = {
        "default": lambda: make_estimator().fit(rows),
        "search": lambda: GaussianMixtureSearch(
            range(1, 6), covariance_types="full", random_state=0
        ).fit(rows),
        "fit_many": lambda: fit_many(make_estimator(), [X_TEST[::5], rows])[1],
    }[estimator]()
    assert is_same_partition(model.predict(X), LABELS)
    assert model.score(X_TEST) > TRUE_SCORE - 4  # estimating the means accounts for about 1.3


def test_fit_with_count_weights_matches_repeated_rows(lib):
    weighted = make_estimator().fit(lib(X), sample_weight=lib(COUNTS))
    assert_same_fit(weighted, make_estimator().fit(X.repeat(COUNTS, axis=0)), 1e-4, lib.to_numpy)


@pytest.mark.parametrize("n_levels", [2, 6])
def test_fit_treats_chance_duplicates_as_independent(n_levels, rng):
    rows = rng.integers(n_levels, size=(400, 2)) @ [[1.0, 0], [0, 2]]
    model = GaussianMixture().fit(rows)
    assert model.shrinkage_ == 0
    assert_close(model.covariances_[0], np.cov(rows.T, bias=True))


@pytest.mark.parametrize("representation", ["rows", "weight"])
@pytest.mark.parametrize("value", [-5, -9999])
def test_fit_with_point_mass_preserves_other_components(representation, value):
    point_mass, n = np.full((1, 30), value), len(X)
    if representation == "rows":
        model = make_estimator(4).fit(np.r_[X, point_mass.repeat(n, axis=0)])
    else:
        model = make_estimator(4).fit(np.r_[X, point_mass], sample_weight=np.r_[np.ones(n), n])
    assert model.score(X_TEST) + np.log(2) > make_estimator().fit(X).score(X_TEST) - 0.05


@pytest.mark.parametrize("counts", [[1, 14, 200], np.arange(1, 15) ** 2])
def test_fit_preserves_weight_of_low_weight_point(counts, rng):
    points, proportions = rng.normal(size=(len(counts), 4)), counts / np.sum(counts)
    for rows, weights in (
        (points, counts),
        (points, proportions),
        (points.repeat(counts, 0), None),
    ):
        model = make_estimator(len(counts)).fit(rows, sample_weight=weights)
        assert_close(np.sort(model.weights_), proportions)


@pytest.mark.parametrize("seed", range(5))
def test_fit_weights_match_responsibilities_with_skewed_sample_weight(seed):
    rows = make_blobs([[0] * 4, [8] * 4, [16] * 4], n=20, seed=seed)[0]
    weights = np.random.default_rng(seed).lognormal(0, 3, len(rows))
    model = make_estimator().fit(rows, sample_weight=weights)
    assert_close(model.weights_, np.average(model.predict_proba(rows), 0, weights), 1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_fit_shrinkage_excludes_point_mass_rounding_error(seed):
    rows = np.r_[make_blobs(CENTERS, n=12, seed=seed)[0], np.full((1, 30), 1e3)].repeat(10, axis=0)
    model = GaussianMixture(4, n_init=10, random_state=seed).fit(rows)
    assert_close(model.precisions_ @ model.covariances_, np.tile(np.eye(30), (4, 1, 1)), 1e-7)


@pytest.mark.filterwarnings("ignore:.*largest n_components")
def test_search_fit_with_extreme_sample_weight_range():
    weights = np.r_[1e-250, np.ones(len(X) - 1)]
    search = GaussianMixtureSearch([1, 3], covariance_types="diag", random_state=0)
    assert is_same_partition(search.fit(X, sample_weight=weights).predict(X), LABELS)
