"""Tests that sample weights, rounding, point masses and noise do not bias model selection."""

import numpy as np
import pytest
from scipy.stats import norm

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch

from ..support import assert_close, is_same_partition, make_blobs
from ..sweep import check_case, draw_case

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_fit_with_survey_weights_on_few_rows_generalizes(rng):
    """Treating sample_weight as counts would lower the held-out score by about 50 per row."""
    d, n = 30, 40
    mixing = np.eye(d) + rng.normal(size=(d, d)) / d**0.5
    X, X_test = (rng.normal(size=(size, d)) @ mixing for size in (n, 1000))
    weighted = GaussianMixture().fit(X, sample_weight=rng.lognormal(size=n))
    assert weighted.score(X_test) > GaussianMixture().fit(X).score(X_test) - 6


def test_fit_applies_no_shrinkage_to_2d_histogram(rng):
    counts, *edges = np.histogram2d(*rng.normal(size=(2, 5000)), bins=3)
    centers = np.stack(np.meshgrid(*(e[1:] for e in edges), indexing="ij"), axis=-1)
    model = GaussianMixture().fit(centers.reshape(-1, 2), sample_weight=counts.ravel() / 5000)
    assert not model.shrinkage_.any()


@pytest.mark.parametrize("edges", [np.linspace(0, 24, 13), np.geomspace(1, 24, 13)])
@pytest.mark.parametrize("weight_scale", [1, 1e-5])
def test_fit_on_coarse_histogram_matches_repeated_rows(rng, edges, weight_scale):
    counts = np.histogram(np.r_[rng.normal(8, 3, 12_000), rng.normal(18, 2, 8000)], edges)[0]
    centers = (edges[1:] + edges[:-1])[:, None] / 2
    binned = GaussianMixture(2, random_state=0).fit(centers, sample_weight=weight_scale * counts)
    rows = centers.repeat(counts, axis=0)
    assert not binned.shrinkage_.any()
    assert_close(binned.means_, GaussianMixture(2, random_state=0).fit(rows).means_, 0.01)


def test_fit_shrinks_small_weighted_sample(rng):
    model = GaussianMixture(2, random_state=0)
    assert model.fit(rng.normal(size=(14, 1)), sample_weight=rng.uniform(1, 2, 14)).shrinkage_.any()


def test_fit_shrinks_small_weighted_ordinal_sample(rng):
    for _ in range(10):
        X, weights = rng.integers(5, size=(12, 2)), rng.uniform(0.5, 1.5, 12)
        assert GaussianMixture(2, random_state=0).fit(X, sample_weight=weights).shrinkage_.any()


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_fit_can_split_single_row_component(seed, noise):
    X = np.array(
        [
            [0.65, 2.27, 11.09, 0.41, 13.58, 2.04, 0.34, 69.62],
            [0.63, 2.41, 12.09, 0.42, 13.69, 1.56, 0.30, 68.90],
            [0.76, 1.96, 12.53, 0.41, 13.00, 1.87, 0.25, 69.20],
            [0.10, 2.50, 8.10, 0.10, 10.40, 0.90, 0.02, 78.10],
        ]
    )
    model = GaussianMixture(3, noise=noise, random_state=seed).fit(X)
    assert (X.min(axis=0) - 1e-9 <= model.means_).all()
    assert (model.means_ <= X.max(axis=0) + 1e-9).all()


def test_search_fit_keeps_separated_clusters_with_outlier():
    X = np.r_[make_blobs(9 * np.eye(2, 40), n=210)[0], np.full((1, 40), -30.0)]
    model = GaussianMixtureSearch(range(1, 5), covariance_types="full", random_state=0)
    assert is_same_partition(model.fit_predict(X), np.arange(421) // 210)


def test_fit_point_mass_warning_names_observed_value(rng):
    X = np.c_[rng.normal(size=300), np.r_[[34] * 97, [35] * 3, rng.normal(80, 4, 200).round()]]
    with pytest.warns(UserWarning, match="nearly all its rows share the value 34 in column 1"):
        GaussianMixture(2, random_state=0).fit(X)


@pytest.mark.only("numpy")
def test_fit_shrinkage_excludes_distant_point_mass_rounding_error(lib):
    check_case(draw_case(103937), lib)


def test_search_fit_with_few_rows_and_normalized_weights(rng):
    X, labels = make_blobs(12 * np.eye(2, 42), n=23)
    counts = rng.integers(1, 5, len(X))
    model = GaussianMixtureSearch(range(1, 5), covariance_types="full", random_state=0)
    assert is_same_partition(model.fit_predict(X, sample_weight=counts / counts.sum()), labels)


def test_search_fit_keeps_separated_clusters_that_bic_merges():
    X, labels = make_blobs(8 * np.eye(3, 40), n=210)
    model = GaussianMixtureSearch(range(1, 5), covariance_types="full", random_state=0)
    assert is_same_partition(model.fit_predict(X), labels)
    assert model.results_["bic"].argmin() < 2
    assert model.results_["fair_criterion"].argmin() == model.best_index_ == 2
    assert model.bic(X) == pytest.approx(model.results_["bic"][2])


@pytest.mark.parametrize("seed", range(8))
def test_search_fair_criterion_is_finite_for_small_single_cluster(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 25)) @ (np.eye(25) + rng.normal(size=(25, 25)) / 5)
    model = GaussianMixtureSearch(range(1, 5), covariance_types=["full", "tied"], random_state=0)
    assert np.isfinite(model.fit(X).results_["fair_criterion"]).all()


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [21799, 22741, 32165])
def test_fit_finds_separated_clusters_with_many_features(lib, seed):
    check_case(draw_case(seed), lib)


@pytest.mark.only("numpy")
def test_fit_with_n_init_prefers_separated_clusters_to_degenerate_fit(lib):
    check_case(draw_case(200871), lib)


@pytest.mark.only("numpy")
def test_fit_point_mass_score_is_independent_of_shrinkage_target(lib):
    check_case(draw_case(210133), lib)


@pytest.mark.only("numpy")
def test_fit_short_em_continues_despite_identical_starts(lib):
    check_case(draw_case(302397), lib)


def test_search_fit_selects_clusters_on_rounded_values():
    X = (0.5 * make_blobs([[0.6] * 3, [10.8] * 3], n=500)[0]).round()
    model = GaussianMixtureSearch(range(1, 7), covariance_types="full", random_state=0).fit(X)
    assert model.best_params_["n_components"] == 2


def test_search_fair_criterion_gives_point_mass_the_lattice_variance():
    X = np.repeat([0.0, 1.0], 200)[:, None]
    model = GaussianMixtureSearch([1, 2], covariance_types="diag", random_state=0)
    log_likelihood = 400 * np.log(norm.pdf([0, 1], scale=(2 * np.pi) ** -0.5).mean())
    expected = 5 * np.log(400) - 2 * log_likelihood
    assert model.fit(X).results_["fair_criterion"][1] == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("estimator", "d", "k"),
    [(GaussianMixture, 1, 2), (GaussianMixture, 2, 4), (BayesianGaussianMixture, 1, 2)],
)
def test_fit_predict_with_as_many_distinct_rows_as_components(lib, estimator, d, k):
    labels = np.arange(400) % k
    X = (labels[:, None] >> np.arange(d) & 1).astype(float)
    assert is_same_partition(lib.to_numpy(estimator(k, random_state=0).fit_predict(lib(X))), labels)


@pytest.mark.parametrize("seed", range(4))
def test_fit_keeps_small_cluster_with_zero_inflated_column(seed):
    """The small component also includes the column's tail, so only the bulk is compared."""
    rng = np.random.default_rng(seed)
    X, labels = make_blobs(12 * np.eye(2, 4), n=[2900, 35], seed=seed)
    X = np.c_[X, rng.exponential(size=len(X)) * (rng.random(len(X)) < 0.25)]
    actual, is_bulk = GaussianMixture(2, random_state=seed).fit_predict(X), X[:, -1] < 1.5
    assert is_same_partition(actual[is_bulk], labels[is_bulk])


def test_fit_keeps_close_clusters_with_few_outliers():
    X, _ = make_blobs([[0, 0], [4.5, 0], [2, 10]], n=[1480, 1480, 20])
    means = GaussianMixture(2, random_state=0).fit(X.round(1)).means_
    assert means[:, 0] == pytest.approx([0, 4.5], abs=0.2)


def test_partial_fit_in_float32_with_huge_fill_value_in_first_batch():
    X, labels = make_blobs(20 * np.eye(2, 3), n=12)
    X[::5], labels[::5] = 1e37, 2
    X, model = X.astype("f4"), GaussianMixture(3, random_state=0)
    for batch in np.split(X, 4):
        model.partial_fit(batch)
    assert is_same_partition(model.predict(X), labels)


@pytest.mark.only("numpy")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(draw_case(11913), id="n_init=10, missing values, degenerate component"),
        pytest.param(draw_case(30567), id="point mass shrunk in one candidate"),
        pytest.param(draw_case(31381), id="bayesian, few weighted rows"),
        pytest.param(draw_case(40450), id="sorted stream, extra components on binary column"),
    ],
)
def test_fit_on_tied_value_sweep_case(lib, case):
    check_case(case, lib)


def test_fit_spherical_is_not_widened_by_one_coarse_column(rng):
    X, labels = make_blobs(6 * np.eye(3, 12), n=200)
    X = np.c_[X, 4.0 * rng.integers(3, size=len(X)) * (rng.random(len(X)) < 0.2)]
    model = GaussianMixture(3, covariance_type="spherical", random_state=0)
    assert is_same_partition(model.fit_predict(X), labels)
    assert model.covariances_.max() < 1.5
