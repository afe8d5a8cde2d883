"""Tests that constant, sum and duplicate columns do not change the fit of the other columns."""

import numpy as np
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, fit_many
from gmm_xp._estimators.inputs import build_source, open_dataset
from gmm_xp._preprocessing.column_reduction import find_independent_columns

from ..support import (
    assert_close,
    get_parameters,
    is_same_partition,
    make_blobs,
    measure_peak_bytes,
)
from ..sweep import check_case, draw_case

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WINE = load_wine().data[::2]  # 89 rows in 13 features, so every covariance is shrunk
REDUNDANT_COLUMNS = {
    "sum": lambda X: X.sum(axis=1),
    "rescaled": lambda X: 1.8 * X + 32,
    "constants": lambda X: np.full((len(X), 5), 3.7),
    "nested sums": lambda X: np.c_[X[:, :2].sum(1), X[:, 2:].sum(1), X.sum(1)],
}
parametrize_column_type = pytest.mark.parametrize("column_type", REDUNDANT_COLUMNS)


def append_columns(X, column_type):
    return np.c_[X, REDUNDANT_COLUMNS[column_type](X)]


def assert_same_marginal(augmented, original, to_numpy=np.asarray):
    """Compare the original columns' parameters, up to the ridge added to collinear columns."""
    weights, means, covariances = get_parameters(original, to_numpy)
    d, std = means.shape[1], np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    actual = get_parameters(augmented, to_numpy)
    assert_close(actual[0], weights, 1e-3)
    assert abs((actual[1][:, :d] - means) / std).max() < 5e-3
    assert abs((actual[2][:, :d, :d] - covariances) / std[:, None] / std[..., None]).max() < 5e-3


@parametrize_column_type
@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("reg_covar", ["auto", "shrink"])
@pytest.mark.parametrize("estimator", [GaussianMixture, BayesianGaussianMixture])
def test_fit_marginal_is_invariant_to_redundant_columns(
    estimator, reg_covar, covariance_type, column_type
):
    original, augmented = (
        estimator(3, covariance_type=covariance_type, reg_covar=reg_covar, random_state=0).fit(X)
        for X in (WINE, append_columns(WINE, column_type))
    )
    assert_same_marginal(augmented, original)


def test_fit_with_sum_column_on_each_backend(lib):
    X = make_blobs(n=8)[0]
    original, augmented = (
        GaussianMixture(3, random_state=0).fit(lib(Z)) for Z in (X, append_columns(X, "sum"))
    )
    assert_same_marginal(augmented, original, lib.to_numpy)


def test_fit_predict_with_rounded_rescaled_columns():
    original, augmented = (
        GaussianMixture(3, random_state=0).fit_predict(X)
        for X in (WINE, np.c_[WINE, (2.54 * WINE).round(2)])
    )
    assert adjusted_rand_score(original, augmented) > 0.9


def test_fit_with_sample_weight_and_sum_of_rounded_columns(rng):
    X, weights = load_iris().data[::2], rng.lognormal(size=75)
    original, augmented = (
        GaussianMixture(3, random_state=0).fit(Z, sample_weight=weights)
        for Z in (X, append_columns(X, "sum"))
    )
    assert list(augmented.shrinkage_ > 0) == list(original.shrinkage_ > 0)
    assert is_same_partition(augmented.predict(append_columns(X, "sum")), original.predict(X))


def test_bayesian_fit_warm_start_is_stable_with_sum_column():
    X = append_columns(load_iris().data, "sum")
    model = BayesianGaussianMixture(5, warm_start=True, random_state=0)
    assert adjusted_rand_score(model.fit_predict(X), model.fit_predict(X)) > 0.95


def test_search_fit_diag_allocates_no_matrix_for_constant_columns(rng):
    X = np.c_[rng.normal(size=(40, 3000)), np.zeros((40, 3000))]
    search = GaussianMixtureSearch([1, 2], covariance_types="diag", random_state=0)
    assert (
        measure_peak_bytes(lambda: search.fit(X, sample_weight=1 + rng.random(40)))
        < 8 * 3000 * 3000
    )


def test_fit_diag_is_invariant_to_constant_columns():
    original, augmented = (
        GaussianMixture(3, covariance_type="diag", reg_covar="shrink", random_state=0).fit(X)
        for X in (WINE, append_columns(WINE, "constants"))
    )
    assert_same_marginal(augmented, original)


@parametrize_column_type
def test_search_fit_ranking_is_invariant_to_redundant_columns(column_type):
    original, augmented = (
        GaussianMixtureSearch(range(1, 5), covariance_types=["full", "tied"], random_state=0).fit(X)
        for X in (WINE, append_columns(WINE, column_type))
    )
    assert augmented.best_params_ == original.best_params_
    # With more than 3 components, the two searches may reach different local optima.
    is_identified = original.results_["n_components"] <= 3
    differences = augmented.results_["fair_criterion"] - original.results_["fair_criterion"]
    assert abs(differences[is_identified]).max() < 1


def test_fit_shrinkage_preserves_linear_constraint():
    X, labels = make_blobs([[0, 0, 0], [12, 0, 0]], n=200)
    X = append_columns(X[:212], "sum")
    model = GaussianMixture(2, random_state=0).fit(X)
    assert is_same_partition(model.predict(X), labels[:212])
    assert list(model.shrinkage_ > 0) == [False, True]
    constraint_variances = model.covariances_ @ [1, 1, 1, -1] @ [1, 1, 1, -1]
    assert constraint_variances[1] == pytest.approx(constraint_variances[0], rel=1e-3)


@pytest.mark.slow
def test_fit_with_sum_column_and_missing_values():
    X, species = load_iris(return_X_y=True)
    X = append_columns(X, "sum")
    rand_indices = []
    for seed in range(12):
        X_missing = np.where(np.random.default_rng(seed).random(X.shape) < 0.1, np.nan, X)
        model = GaussianMixture(3, missing="marginalize", random_state=seed).fit(X_missing)
        rand_indices.append(adjusted_rand_score(species, model.predict(X)))
    assert np.median(rand_indices) > 0.85  # about 1 in 4 missing masks merges two species


def test_find_independent_columns_ignores_chance_collinearity(rng):
    X = np.c_[rng.normal(size=(200, 2)), np.zeros((200, 2))]
    X[0, 2:] = 1.3, 2.9
    with open_dataset(X, build_source(X, None), GaussianMixture()._build_options()) as data:
        assert find_independent_columns(data, correlated=True).all()
    X[:20, 2] = rng.normal(size=20)
    X[:, 3] = 2 * X[:, 2]
    with open_dataset(X, build_source(X, None), GaussianMixture()._build_options()) as data:
        assert find_independent_columns(data, correlated=True).tolist() == [
            [True, True, True, False]
        ]


def test_fit_many_detects_collinearity_per_dataset(rng):
    X = WINE[:, :6]
    datasets = [append_columns(X, "sum"), np.c_[X, rng.normal(size=len(X))], np.c_[X, X[:, 2]]]
    models = fit_many(GaussianMixture(4, random_state=0), datasets)
    for model, dataset in zip(models, datasets, strict=True):
        assert_close(model.means_, GaussianMixture(4, random_state=0).fit(dataset).means_, 1e-5)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [2490, 2659, 40182, 80361, 100229])
@pytest.mark.slow
def test_fit_on_collinear_sweep_case(lib, seed):
    check_case(draw_case(seed), lib)
