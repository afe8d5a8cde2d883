"""Each pair of optional features is either supported or listed in `UNSUPPORTED_COMBINATIONS`."""

import inspect
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

from gmm_xp import BayesianGaussianMixture, GaussianMixture, bootstrap, likelihood_ratio_test
from gmm_xp._estimators.capabilities import ENTRY_POINTS, UNSUPPORTED_COMBINATIONS, Feature

from ..support import assert_close, make_blobs

X, LABELS = make_blobs([[0, 0, 0], [12, 12, 12]], n=60)
PAIRS = [pair for pair in combinations(Feature, 2) if not set(pair) <= ENTRY_POINTS]
SETTINGS = {
    Feature.FACTORS: {"covariance_type": "factor"},
    Feature.NOISE: {"noise": True},
    Feature.FIXED: {"fixed": {"weights": [0]}, "weights_init": [0.5, 0.5]},
    Feature.MISSING: {"missing": "marginalize"},
}
ARGUMENTS = {
    Feature.LABELS: {"labels": np.where(np.arange(len(X)) % 5, -1, LABELS)},
    Feature.MEASUREMENT_COV: {"measurement_cov": np.full(X.shape, 0.1)},
}


def run_with_features(features):
    """Fit with `features` enabled, check any inference result, and return the model."""
    estimator = BayesianGaussianMixture if Feature.BAYESIAN in features else GaussianMixture
    settings, arguments = (
        {name: value for feature in features for name, value in table.get(feature, {}).items()}
        for table in (SETTINGS, ARGUMENTS)
    )
    X_train = X.copy()
    if Feature.MISSING in features:
        X_train[::7, 1] = np.nan
    if Feature.DASK in features:
        X_train = pytest.importorskip("dask.array").from_array(X_train, chunks=(50, 3))
    model = estimator(n_components=2, random_state=0, **settings)
    if Feature.PARTIAL_FIT in features:
        return model.partial_fit(X_train, **arguments)
    model.fit(X_train, **arguments)
    arguments.pop("measurement_cov", None)
    if Feature.BOOTSTRAP in features:
        standard_errors = bootstrap(model, X_train, 20, 0, **arguments).standard_error.means
        assert (abs(standard_errors * np.sqrt(60) - 1) < 0.7).all()
    if Feature.LIKELIHOOD_RATIO_TEST in features:
        assert likelihood_ratio_test(model, X_train, 3, 0, **arguments).pvalue >= 0.25
    return model


def is_absent_from_signature(pair):
    """Return whether the API lacks a parameter or method that `pair` requires."""
    if pair[0] is Feature.BAYESIAN and pair[1] in (Feature.NOISE, Feature.FIXED):
        return pair[1] not in inspect.signature(BayesianGaussianMixture).parameters
    if pair == (Feature.BAYESIAN, Feature.PARTIAL_FIT):
        return not hasattr(BayesianGaussianMixture, "partial_fit")
    if pair == (Feature.LABELS, Feature.LIKELIHOOD_RATIO_TEST):
        return "labels" not in inspect.signature(likelihood_ratio_test).parameters
    return False


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize(
    "pair", [pair for pair in PAIRS if pair not in UNSUPPORTED_COMBINATIONS], ids="+".join
)
def test_fit_with_supported_pair_finds_clusters(pair):
    assert adjusted_rand_score(LABELS, run_with_features(pair).predict(X)) > 0.9


@pytest.mark.parametrize("pair", UNSUPPORTED_COMBINATIONS, ids="+".join)
def test_check_combination_unsupported_pair_suggests_alternative(pair):
    assert pair in PAIRS
    if not is_absent_from_signature(pair):
        with pytest.raises(ValueError, match="cannot be combined") as error:
            run_with_features(pair)
        assert str(error.value).endswith(UNSUPPORTED_COMBINATIONS[pair])


def format_table():
    lines = ["| Feature | Cannot be combined with |", "|---|---|"]
    for feature in Feature:
        incompatible_features = [
            next(iter(set(pair) - {feature}))
            for pair in UNSUPPORTED_COMBINATIONS
            if feature in pair
        ]
        names = [
            f"`{name}`".replace("`a Dask array`", "a Dask array")
            for name in (feature, *incompatible_features)
        ]
        lines.append(f"| {names[0]} | {', '.join(names[1:]) or 'nothing'} |")
    return "\n".join(lines)


def test_unsupported_combinations_match_manual():
    manual_path = Path(__file__).parents[2] / "docs" / "options.md"
    assert format_table() in manual_path.read_text(encoding="utf-8"), format_table()


def test_bayesian_fit_with_missing_values_matches_maximum_likelihood(lib, rng):
    """The prior is negligible at 4,000 samples. Missingness in column 1 depends on column 0."""
    rows = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000)
    rows[rows[:, 0] > 0.5, 1] = np.nan
    actual, expected = (
        estimator(missing="marginalize").fit(lib(rows))
        for estimator in (BayesianGaussianMixture, GaussianMixture)
    )
    assert abs(np.nanmean(rows[:, 1])) > 0.3 > 0.05 > abs(lib.to_numpy(actual.means_)[0, 1])
    assert_close(lib.to_numpy(actual.covariances_), lib.to_numpy(expected.covariances_), 0.01)


def test_bayesian_fit_with_labels_preserves_label_order():
    rows, species = load_iris(return_X_y=True)
    labels = np.where(np.arange(150) % 4, -1, 2 - species)
    for seed in range(5):
        model = BayesianGaussianMixture(3, random_state=seed).fit(rows, labels=labels)
        assert np.mean(model.predict(rows) == 2 - species) > 0.9


def test_partial_fit_with_fixed_mean_matches_fit(lib, rng):
    rows = rng.permutation(make_blobs([[0.3], [5]], n=3000)[0])
    settings = {"means_init": [[6], [0]], "fixed": {"means": [1]}, "random_state": 0}
    expected, actual = GaussianMixture(2, **settings).fit(rows), GaussianMixture(2, **settings)
    for batch in np.split(rows, 30):
        actual.partial_fit(lib(batch))
        assert lib.to_numpy(actual.means_)[1, 0] == 0
    assert_close(lib.to_numpy(actual.covariances_), expected.covariances_, 0.02)
    assert actual.bic(lib(rows)) == pytest.approx(expected.bic(rows), abs=2)


def test_partial_fit_with_labels_estimates_class_means(lib, rng):
    """The classes overlap, so their means can be recovered only from `labels`."""
    rows, labels = make_blobs([[1, 0], [0, 0], [0, 1]], n=2000)
    model = GaussianMixture(3, random_state=0)
    for batch in np.split(rng.permutation(len(rows)), 30):
        model.partial_fit(lib(rows[batch]), labels=lib(labels[batch]))
    assert_close(lib.to_numpy(model.means_), rows.reshape(3, -1, 2).mean(axis=1), 1e-6)
