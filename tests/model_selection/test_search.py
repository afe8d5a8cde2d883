"""Tests of `GaussianMixtureSearch` and `icl`."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gmm_xp import DegenerateFitWarning, GaussianMixture, GaussianMixtureSearch

from ..support import assert_close, assert_same_fit, make_blobs, make_overlapping


@pytest.mark.slow
def test_search_matches_mclust_on_iris():
    X = load_iris().data
    search = GaussianMixtureSearch(covariance_types="all", random_state=0).fit(X)
    assert search.best_params_ == {"n_components": 2, "covariance_type": "VEV"}
    assert_close([search.bic(X), search.icl(X)], [561.7285, 561.7289], 1e-4)  # mclust 6.0.0
    assert {len(column) for column in search.results_.values()} == {9 * 14}


def test_icl_adds_classification_penalty_to_bic(lib):
    X = make_overlapping(separation=1)
    model = GaussianMixture(3, n_init=1, random_state=0).fit(X)
    assert_close(
        model.icl(lib(X)), model.bic(X) - 2 * np.log(model.predict_proba(X).max(axis=1)).sum()
    )


@pytest.mark.parametrize(
    "criterion",
    [
        "bic",
        pytest.param("aic", marks=pytest.mark.slow),
        pytest.param("icl", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:The best model has the largest")
def test_search_results_match_individual_fits(lib, criterion, rng):
    X, weights = make_overlapping(), rng.integers(3, size=400)
    X[::9, 1] = np.nan
    settings = {"n_init": 1, "tol": 1e-3, "missing": "marginalize", "random_state": 0}
    search = GaussianMixtureSearch(
        [1, 3], covariance_types=["diag", "EEE", "vev"], criterion=criterion, **settings
    )
    results = search.fit(lib(X), sample_weight=weights).results_
    candidates = zip(results["n_components"], results["covariance_type"], strict=True)
    models = [
        GaussianMixture(n_components, covariance_type=covariance_type, **settings).fit(
            X, sample_weight=weights
        )
        for n_components, covariance_type in candidates
    ]
    for name in ("bic", "aic", "icl"):
        assert_close(
            results[name], [getattr(model, name)(X, sample_weight=weights) for model in models]
        )
    assert_close(results["aic"], 2 * (results["n_parameters"] - results["log_likelihood"]))
    best_model = models[results[criterion].argmin()]
    assert_same_fit(search.best_estimator_, best_model, to_numpy=lib.to_numpy)
    for name in ("predict", "predict_proba", "score_samples", "impute"):
        assert_close(lib.to_numpy(getattr(search, name)(lib(X))), getattr(best_model, name)(X))
    assert_close(search.score(lib(X)), best_model.score(X))


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"n_init": 1, "reg_covar": 1e-6}, marks=pytest.mark.slow)]
)
def test_search_flags_and_excludes_degenerate_candidates(settings):
    X = np.random.default_rng(0).normal(10, 1.5, (500, 1)).round()
    search = GaussianMixtureSearch(random_state=0, **settings).fit(X)
    results = search.results_
    assert search.best_params_["n_components"] == 1
    assert results["degenerate"][results["bic"].argmin()]


def test_search_skips_infeasible_candidates():
    search = GaussianMixtureSearch([1, 50], random_state=0).fit(make_overlapping(20))
    infeasible_mask = search.results_["n_components"] == 50
    assert (search.results_["degenerate"] == infeasible_mask).all()
    assert np.isnan(search.results_["bic"][infeasible_mask]).all()
    with pytest.raises(ValueError, match="smaller n_components"):
        search.set_params(n_components=[50]).fit(make_overlapping(20))
    assert search.best_params_["n_components"] == 1


def test_search_emits_warnings_and_progress(capsys):
    with pytest.warns(UserWarning, match="largest n_components tried, 2"):
        GaussianMixtureSearch([1, 2], verbose=1).fit(make_blobs()[0])
    assert "8/8" in capsys.readouterr().err
    with pytest.warns(DegenerateFitWarning, match="point mass"):
        GaussianMixtureSearch(2).fit(np.ones((30, 2)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", []),
        ("n_components", [0]),
        ("covariance_types", []),
        ("covariance_types", ["XYZ"]),
        ("criterion", "hqc"),
        ("tol", -1),
    ],
)
def test_search_rejects_invalid_parameters(name, value):
    with pytest.raises(ValueError, match=name.removesuffix("s")):
        GaussianMixtureSearch(**{name: value}).fit(make_overlapping())


def test_search_with_one_feature_and_reg_covar_matches_individual_fits():
    X = make_overlapping(d=1)
    results = GaussianMixtureSearch(2, reg_covar=0.5, random_state=0).fit(X).results_
    for covariance_type, bic in zip(results["covariance_type"], results["bic"], strict=True):
        model = GaussianMixture(2, covariance_type=covariance_type, reg_covar=0.5, random_state=0)
        assert_close(bic, model.fit(X).bic(X), 1e-5)
