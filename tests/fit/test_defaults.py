"""Tests that a fit with default parameters reaches the optimum of a tuned fit."""

from contextlib import nullcontext

import numpy as np
import pytest
from sklearn.datasets import load_iris, load_sample_image
from sklearn.mixture import GaussianMixture as Baseline

from gmm_xp import DegenerateFitWarning, GaussianMixture

from ..support import is_same_partition, make_blobs, make_overlapping


@pytest.mark.parametrize("seed", range(5))
def test_fit_reaches_best_known_optimum_on_iris(seed):
    X = load_iris().data
    model = GaussianMixture(3, random_state=seed).fit(X)
    assert abs(150 * model.score(X) + 180.1855) < 0.05
    assert model.converged_
    assert (np.diff(model.lower_bounds_) > -1e-12).all()


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_bic_does_not_select_degenerate_fits(seed):
    X, _ = make_blobs([[-4], [0]], np.sqrt([1.2, 1.6]), seed=seed)
    bics = [GaussianMixture(k, random_state=seed).fit(X).bic(X) for k in range(1, 21)]
    assert np.argmin(bics) + 1 == 2


@pytest.mark.parametrize("seed", range(3))
def test_fit_predict_with_parallel_elongated_clusters(seed):
    """k-means cannot separate these clusters."""
    X, labels = make_blobs([[0, 0], [0, 9], [0, 18]], seed=seed)
    X = X * [60, 1] @ np.array([[1, 1], [-1, 1]])
    assert is_same_partition(GaussianMixture(3, random_state=seed).fit_predict(X), labels)


def test_fit_predict_with_many_separated_clusters():
    X, labels = make_blobs([[14 * i, 14 * j] for i in range(6) for j in range(5)], n=40)
    assert is_same_partition(GaussianMixture(30, random_state=0).fit_predict(X), labels)


def test_fit_predict_with_rare_distant_cluster_in_large_sorted_data(lib):
    X, labels = make_blobs([[0, 0], [14, 0], [400, 400]], n=[100_000, 100_000, 25])
    assert is_same_partition(
        lib.to_numpy(GaussianMixture(3, random_state=0).fit_predict(lib(X))), labels
    )


def test_fit_prefers_nondegenerate_solution():
    X, _ = make_blobs([[0], [7]], 1.5, 300)
    X = X.round()
    collapsed = Baseline(
        3, means_init=[[0], [7], [7]], precisions_init=[[[1]], [[0.3]], [[99]]]
    ).fit(X)
    model = GaussianMixture(3, random_state=0).fit(X)
    assert collapsed.score(X) > model.score(X)
    assert collapsed.covariances_.min() < 1e-5 < 0.05 < model.covariances_.min()


def test_fit_with_auto_tol_stops_near_optimum():
    X, _ = make_blobs([[0], [2.5]], n=[1700, 300])
    model = GaussianMixture(2, random_state=0).fit(X)
    converged = Baseline(2, tol=1e-11, max_iter=10**4, means_init=model.means_).fit(X)
    assert len(X) * (converged.score(X) - model.score(X)) < 0.05
    assert model.lower_bound_ == pytest.approx(model.score(X), abs=1e-9)


@pytest.mark.parametrize("dataset", ["photograph", "clusters"])
@pytest.mark.slow
def test_fit_on_large_data_scores_at_least_as_high_as_sklearn(dataset):
    pytest.importorskip("PIL")
    X = (
        load_sample_image("china.jpg").reshape(-1, 3)[::4] / 1.0
        if dataset == "photograph"
        else make_overlapping(60_000, 4, 6, separation=1)
    )
    score, baseline_score = (
        estimator(6, random_state=0).fit(X).score(X) for estimator in (GaussianMixture, Baseline)
    )
    assert score >= baseline_score


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("column", ["counts", "constant up to rounding", "zero-inflated"])
def test_fit_predict_with_non_gaussian_column(covariance_type, column, rng):
    X, labels = make_blobs([[0, 0], [20, 0], [0, 20]], n=1000)
    extra_column = {
        "counts": rng.poisson(np.array([0.1, 2, 5])[labels]),
        "constant up to rounding": rng.dirichlet([1, 1, 1], len(X)).sum(axis=1),
        "zero-inflated": (labels > 0) * rng.exponential(size=len(X)),
    }[column]
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    with pytest.warns(DegenerateFitWarning) if column == "zero-inflated" else nullcontext():
        assert is_same_partition(model.fit_predict(np.c_[X, extra_column]), labels)


@pytest.mark.parametrize("seed", range(4))
def test_fit_predict_whitens_subsample_about_subsample_mean(seed):
    """With distant clusters, centering on the full-data mean gives an indefinite covariance."""
    X, labels = make_blobs(30 * np.eye(3, 12), n=[20_000, 20_000, 30], seed=seed)
    assert is_same_partition(GaussianMixture(3, random_state=0).fit_predict(X), labels)


@pytest.mark.parametrize("seed", range(3))
def test_fit_continues_search_after_small_separated_cluster(seed):
    """Separating two clusters by covariance gains more likelihood than isolating 12 outliers."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(612, 8))
    X[:300, 1:] = X[:300, :1] + 0.15 * X[:300, 1:]
    X[600:, 0] += 30
    labels = np.arange(len(X)) >= 300
    expected = GaussianMixture(2).fit(X, labels_init=labels.astype(int)).score(X)
    assert GaussianMixture(2, random_state=seed).fit(X).score(X) > expected - 0.01
