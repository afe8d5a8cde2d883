"""Tests of each stage of the default fit, on data where that stage determines the result."""

from contextlib import contextmanager

import numpy as np
import pytest

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch
from gmm_xp._dataset.sampling import subsample
from gmm_xp._distribution.predictor import RuntimeOptions
from gmm_xp._em.safeguards import start_from_statistics
from gmm_xp._em.solver import SolverOptions, run_em
from gmm_xp._estimators.inputs import build_source, open_dataset
from gmm_xp._fit.planning import build_fit_plan
from gmm_xp._fit.settings import FitSettings
from gmm_xp._initialization import search
from gmm_xp._initialization.budget import SearchBudget
from gmm_xp._initialization.moves import propose_moves
from gmm_xp._initialization.score import count_effective_parameters
from gmm_xp._initialization.search import build_search_plan
from gmm_xp._initialization.starts import create_start_from_labels
from gmm_xp._model.families import CovarianceFamily

from ..support import assert_close, is_same_partition, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")


@contextmanager
def initialize_from_labels(X, labels):
    """Yield a fit plan and an EM result initialized from `labels`."""
    with open_dataset(X, build_source(X, None), RuntimeOptions(), None, labels) as data:
        plan = build_fit_plan(
            data, FitSettings(CovarianceFamily.from_name("full"), labels.max() + 1)
        )
        yield plan, start_from_statistics(plan, create_start_from_labels(plan))


def test_count_effective_parameters_decreases_with_shrinkage():
    """There are 41 parameters, of which 21 are weights, means and variances."""
    counts = []
    for n in (2000, 15):
        with initialize_from_labels(*make_blobs(30 * np.eye(2, 5), n=n)) as (plan, result):
            counts.append(count_effective_parameters(plan, result.state).item())
    assert counts[0] == 41 > counts[1] >= 21


def test_fit_initializes_incomplete_fill_value_rows_in_one_component(rng):
    X, labels = make_blobs(np.eye(3, 20) * 20 + np.arange(3)[:, None] * 5, n=30)
    X[::9], labels[::9] = -9999, 3
    X[rng.random(X.shape) < 0.15] = np.nan
    model = GaussianMixture(4, missing="marginalize", max_iter=0, random_state=0).fit(X)
    assert np.isclose(model.means_, -9999).all(axis=1).sum() == 1
    assert is_same_partition(model.predict(X), labels)


def test_run_em_with_momentum_exceeds_standard_em_bound():
    X, _ = make_blobs([[0], [3]], n=[700, 300])
    with initialize_from_labels(X, (X[:, 0] > -1).astype(int)) as (fit_plan, result):
        standard, accelerated = (
            run_em(
                build_search_plan(fit_plan, fit_plan.data),
                result,
                SolverOptions(12, np.zeros(1), accelerate),
            )
            for accelerate in (False, True)
        )
    assert accelerated.bound > standard.bound + 1e-3


def test_propose_moves_splits_merged_clusters_first():
    X, labels = make_blobs(8 * np.eye(3, 60), n=150)
    initial_labels = np.where(labels < 2, 0, 1 + np.arange(450) % 2)
    with initialize_from_labels(X, initial_labels) as (fit_plan, result):
        plan = build_search_plan(fit_plan, subsample(fit_plan.data, 3000, 0))
        result = start_from_statistics(plan, result.state.statistics)
        means = propose_moves(plan, result, SearchBudget(3000, 1, 1, 100, 320), None, (0, 0))[
            0
        ].means[0]
    assert is_same_partition(((X[:, None] - means) ** 2).sum(axis=2).argmin(axis=1), labels)
    assert_close(np.sort(means[:, :3].max(axis=1)), np.full(3, 8.0), 0.15)


def test_fit_with_many_features_restarts_kmeans():
    for seed in range(4):
        X, labels = make_blobs(8 * np.eye(5, 300), n=40, seed=seed)
        assert is_same_partition(GaussianMixture(5, random_state=seed).fit_predict(X), labels)


def test_fit_shrinkage_preserves_component_scale():
    X, _ = make_blobs(900 * np.eye(3, 12), sd=[0.01, 1, 30], n=8)
    model = GaussianMixture(3, random_state=0).fit(X)
    scales = np.sort(np.sqrt(model.covariances_.diagonal(0, 1, 2).mean(axis=1)))
    assert_close(np.log(scales / [0.01, 1, 30]), np.zeros(3), 0.4)


def test_fit_shrinks_variance_that_is_zero_by_chance(rng):
    X, _ = make_blobs(20 * np.eye(2, 10), n=20)
    X[:, 9] = np.arange(40) > 35
    model = GaussianMixture(2, random_state=0).fit(X)
    assert model.covariances_[:, 9, 9].min() > 1e-3


def test_fit_tiny_component_has_bounded_effect_on_shared_shape():
    X, labels = make_blobs(40 * np.eye(3, 4), n=[300, 300, 4])
    shrunk, unregularized = (
        GaussianMixture(3, covariance_type="VEE", reg_covar=reg_covar).fit(X, labels_init=labels)
        for reg_covar in ("auto", 0)
    )
    assert 0 < shrunk.shrinkage_[2] < 0.8
    pseudo_count = 4 * shrunk.shrinkage_[2] / (1 - shrunk.shrinkage_[2])
    assert_close(
        shrunk.covariances_[0], unregularized.covariances_[0], 0.25 * pseudo_count / len(X)
    )


def test_fit_stops_early_when_all_components_are_shrunk():
    datasets = (np.random.default_rng(seed).normal(size=(40, 10)) for seed in range(10))
    assert np.mean([GaussianMixture(4, random_state=0).fit(X).n_iter_ for X in datasets]) < 7


def test_fit_shrinkage_follows_final_assignments():
    X, labels = make_blobs(12 * np.eye(2, 6), n=[12, 200])
    initial_labels = np.where(np.arange(212) < 100, 0, 1)
    model = GaussianMixture(2).fit(X, labels_init=initial_labels)
    assert is_same_partition(model.predict(X), labels)
    assert model.shrinkage_[1] == 0 < model.shrinkage_[0]


def test_fit_applies_no_shrinkage_to_histogram_tail():
    counts, edges = np.histogram(make_blobs([[0], [9]], [1, 1.5], [99_900, 100])[0], 70)
    X = (edges[1:] + edges[:-1])[:, None] / 2
    assert not GaussianMixture(2, random_state=0).fit(X, sample_weight=counts).shrinkage_.any()


@pytest.mark.slow
def test_refine_on_sample_saves_iterations_on_all_rows(monkeypatch):
    X = make_blobs([[0, 0], [2.5, 0], [0, 2.5]], n=[100_000, 60_000, 40_000])[0]

    def count_iterations():
        return sum(GaussianMixture(3, random_state=seed).fit(X).n_iter_ for seed in range(5))

    with_sample = count_iterations()
    monkeypatch.setattr("gmm_xp._fit.final_run._SAMPLE_DIVISOR", len(X))
    assert with_sample < 0.9 * count_iterations()


def test_bayesian_fit_prior_is_not_inflated_by_fill_value(rng):
    X = np.r_[rng.normal(size=(500, 2)), np.full((40, 2), -9999)]
    assert BayesianGaussianMixture(2, random_state=0).fit(X).covariances_.max() < 1.5


def test_bayesian_fit_on_few_rows_generalizes(rng):
    train, test = np.split(rng.normal(size=(230, 40)), [30])
    true_score = -20 * np.log(2 * np.pi * np.e)
    assert (
        BayesianGaussianMixture(random_state=0).fit(train).mixture_.logpdf(test).mean()
        > true_score - 3
    )


def test_search_fit_does_not_penalize_shrunk_correlations():
    X, _ = make_blobs(8 * np.eye(3, 20), n=30)
    search = GaussianMixtureSearch(range(1, 5), covariance_types="full", random_state=0).fit(X)
    assert search.best_params_["n_components"] == 3
    assert search.results_["bic"].argmin() == 0


def test_partial_fit_refits_immediately_for_new_cluster():
    X, labels = make_blobs(n=[500, 500, 20])
    model = GaussianMixture(3, random_state=0).partial_fit(X[:1000]).partial_fit(X[1000:])
    assert is_same_partition(model.predict(X), labels)


def test_partial_fit_keeps_model_when_refit_is_worse():
    X, labels = make_blobs(n=1000)
    model = GaussianMixture(3, random_state=0).fit(X)
    model.set_params(init_params="random", max_iter=0).partial_fit([[-9.0, -9.0]])
    assert is_same_partition(model.predict(X), labels)
    assert model.covariances_.max() < 1.3


@pytest.mark.parametrize("estimator", [GaussianMixture, BayesianGaussianMixture])
def test_fit_uses_all_rows_of_cluster_rare_in_subsample(estimator):
    X, labels = make_blobs(16 * np.eye(3, 12), n=[20_000, 20_000, 70])
    model = estimator(3, random_state=0).fit(X)
    assert is_same_partition(model.predict(X), labels)
    assert np.linalg.eigvalsh(model.covariances_).min() > 0.25


def test_improve_by_moves_stops_when_the_top_score_is_not_raised(monkeypatch):
    """The incumbent's score falls in each round, so the same move wins again."""
    rounds = []

    def run_round(plan, best, budget, seed):
        rounds.append(seed)
        return best, np.array([[-10.0, -5.0]]), np.ones(1)

    monkeypatch.setattr(search, "_run_move_round", run_round)
    GaussianMixture(3, random_state=0).fit(make_blobs()[0])
    assert len(rounds) == 2
