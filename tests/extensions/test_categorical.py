"""Fits with categorical columns, against the EM equations and the true parameters."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, softmax
from sklearn.metrics import adjusted_rand_score

from gmm_xp import TabularMixture

from ..reference_tabular import (
    compute_reference_log_joint,
    draw_categories,
    draw_latent_classes,
    make_mixed_frame,
)
from ..support import assert_close, fit_unconverged, to_dense


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_fit_reaches_fixed_point_of_em(covariance_type, missing_fraction, rng):
    frame = make_mixed_frame(missing_fraction=missing_fraction)[0].drop(columns="claim")
    frame = frame.dropna(how="all")
    weights = rng.integers(1, 4, len(frame))
    settings = {"tol": 1e-12, "reg_covar": 0, "n_init": 1, "power_transform": None}
    model = TabularMixture(2, covariance_type=covariance_type, random_state=0, **settings)
    model.fit(frame, sample_weight=weights)
    counts = weights[:, None] * softmax(compute_reference_log_joint(model, frame), axis=1)
    assert_close(model.weights_, counts.sum(axis=0) / weights.sum(), 1e-5)
    tables = zip(model.categories_, model.category_probabilities_, strict=True)
    for name, (categories, actual) in zip(["color", "size", "member"], tables, strict=True):
        totals = np.array([counts[frame[name].isin([c])].sum(axis=0) for c in categories]).T
        totals += totals.sum(axis=0) / totals.sum() / 2
        assert_close(actual, totals / totals.sum(axis=1, keepdims=True), 1e-5)
    if not missing_fraction:
        x = frame[["real", "income", "visits"]].to_numpy(float)
        assert_close(model.means_, counts.T @ x / counts.sum(axis=0)[:, None], 1e-5)
        variances = np.array([np.cov(x.T, aweights=w, bias=True).diagonal() for w in counts.T])
        if covariance_type == "tied":
            variances[:] = model.weights_ @ variances
        covariances = to_dense(model.covariances_, covariance_type, 2, 3)
        assert_close(covariances.diagonal(axis1=1, axis2=2), variances, 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_fit_latent_classes_exceeds_true_likelihood(seed):
    codes, true_log_densities = draw_latent_classes(np.random.default_rng(seed), 1500, 2 + seed, 7)
    model = TabularMixture(2 + seed, categorical_features=range(7), random_state=0).fit(codes)
    assert model.score(codes) > true_log_densities.mean()
    every_row = np.array(list(itertools.product(range(3), repeat=7)))
    assert_close(logsumexp(model.score_samples(every_row)), 0.0)
    assert model._n_parameters() == (2 + seed) * 15 - 1


@pytest.mark.parametrize("seed", range(3))
def test_fit_finds_clusters_that_only_categories_separate(seed):
    rng = np.random.default_rng(seed)
    labels, probabilities = rng.integers(4, size=1000), np.array([[0.9, 0.1], [0.1, 0.9]] * 2)
    codes = [draw_categories(rng, probabilities, labels) for _ in range(7)]
    X = np.column_stack([*codes, rng.normal(10.0 * (labels // 2) - 5), rng.normal(size=1000)])
    model = TabularMixture(4, categorical_features=range(7), random_state=seed)
    assert adjusted_rand_score(labels, model.fit_predict(X)) > 0.95


def test_fit_uses_rows_without_numbers():
    frame = pd.DataFrame({"x": [*np.linspace(-1, 1, 20), *[np.nan] * 60], "c": list("abbb" * 20)})
    frame.loc[:19, "c"] = "a"
    model = TabularMixture().fit(frame)
    assert_close(model.category_probabilities_[0], [[35 / 80, 45 / 80]])
    assert_close(model.covariances_, [[[np.linspace(-1, 1, 20).var()]]], 0.01)


def test_score_samples_unseen_category_is_finite_and_uninformative():
    frame, _ = make_mixed_frame(300)
    model = TabularMixture(2, random_state=0).fit(frame)
    unseen, missing = frame.assign(color="mauve"), frame.assign(color=None)
    assert_close(model.score_samples(unseen), model.score_samples(missing) - np.log(301))
    assert_close(model.predict_proba(unseen), model.predict_proba(missing))


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]
)
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
def test_fit_random_tables_match_reference_density(seed):
    rng = np.random.default_rng(seed)
    k, n = int(rng.integers(1, 5)), int(rng.choice([60, 400, 3500], p=[0.3, 0.6, 0.1]))
    frame, _ = make_mixed_frame(n, k, seed, rng.choice([0, 0.05, 0.3]))
    frame = frame[rng.permutation(frame.columns)[: rng.integers(1, 8)]].dropna(how="all")
    weights = rng.integers(1, 4, len(frame)) if rng.random() < 0.3 else None
    covariance_type = str(rng.choice(["full", "tied", "diag"]))
    model = TabularMixture(k, covariance_type=covariance_type, random_state=seed)
    fit_unconverged(model, frame, sample_weight=weights)
    log_joint = compute_reference_log_joint(model, frame)
    log_densities = logsumexp(log_joint, axis=1)
    assert_close(model.score_samples(frame), log_densities, 1e-7)
    assert_close(model.predict_proba(frame), softmax(log_joint, axis=1), 1e-7)
    assert_close(model.lower_bound_, np.average(log_densities, weights=weights), 1e-7)
    for result in (model.sample(50)[0], model.impute(frame)):
        assert result.dtypes.equals(frame.dtypes)
        assert result.notna().all(axis=None)
        assert np.isfinite(model.score_samples(result)).all()
