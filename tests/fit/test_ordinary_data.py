"""Tests of default fits to small, collinear, tied and weighted data with known clusters."""

import copy
import warnings

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn import covariance, mixture
from sklearn.datasets import load_iris, load_sample_image, load_wine
from sklearn.metrics import adjusted_rand_score

from gmm_xp import (
    BayesianGaussianMixture,
    DegenerateFitWarning,
    GaussianMixture,
    GaussianMixtureSearch,
    fit_many,
)

from ..support import (
    assert_close,
    compute_log_density,
    get_parameters,
    is_same_partition,
    make_blobs,
    parametrize_dtype,
)

ignore_degenerate_warning = pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
DIAGONAL_CENTERS = [[0, 0], [10, 10], [20, 20]]


def make_equidistant_blobs(sizes, d, distance=10, seed=0):
    """Return unit-variance clusters with pairwise distance `distance`, and their labels."""
    return make_blobs(np.eye(len(sizes), d) * distance / np.sqrt(2), n=sizes, seed=seed)


def fit_in_batches(k, X, **settings):
    model = GaussianMixture(k, random_state=0, **settings)
    for batch in np.array_split(np.random.default_rng(0).permutation(X), 5):
        model.partial_fit(batch)
    return model


FIT_FUNCTIONS = {
    "default": lambda k, X: GaussianMixture(k, random_state=0).fit(X),
    "n_init=10": lambda k, X: GaussianMixture(k, n_init=10, random_state=0).fit(X),
    "shrink": lambda k, X: GaussianMixture(k, reg_covar="shrink", random_state=0).fit(X),
    "bayesian": lambda k, X: BayesianGaussianMixture(k, random_state=0).fit(X),
    "search": lambda k, X: GaussianMixtureSearch(
        range(1, k + 3), covariance_types="full", random_state=0
    ).fit(X),
    "fit_many": lambda k, X: fit_many(GaussianMixture(k, random_state=0), [X, X[::-1]])[0],
    "stream": fit_in_batches,
}
parametrize_fit_method = pytest.mark.parametrize("fit_method", FIT_FUNCTIONS)


# Few rows per feature


@parametrize_fit_method
@pytest.mark.parametrize(
    ("sizes", "d"), [([6, 6, 6], 3), ([25, 30, 35, 40], 20), ([500, 500, 30], 20)], ids=str
)
def test_fit_with_few_rows_per_feature(fit_method, sizes, d):
    X, labels = make_equidistant_blobs(sizes, d)
    assert is_same_partition(FIT_FUNCTIONS[fit_method](len(sizes), X).predict(X), labels)


@pytest.mark.parametrize("fit_method", ["default", "bayesian"])
def test_fit_with_100_rows_per_cluster_in_384_features(fit_method):
    X, labels = make_equidistant_blobs([100] * 3, 384)
    assert is_same_partition(FIT_FUNCTIONS[fit_method](3, X).predict(X), labels)


@pytest.mark.parametrize("reg_covar", ["auto", "shrink"])
def test_fit_shrinkage_matches_ledoit_wolf_on_held_out_rows(lib, rng, reg_covar):
    """LedoitWolf is fitted to the true clusters. The features share three strong factors."""
    loadings = rng.normal(size=(3, 40))
    X, labels = make_equidistant_blobs([500] * 3, 40, 30)
    X += rng.normal(size=(len(X), 3)) @ loadings
    train = np.arange(len(X)) % 10 == 0
    model = GaussianMixture(3, reg_covar=reg_covar, random_state=0).fit(lib(X[train]))
    baseline_scores = [
        covariance.LedoitWolf().fit(X[train & (labels == j)]).score(X[~train & (labels == j)])
        for j in range(3)
    ]
    assert model.score(lib(X[~train])) > np.mean(baseline_scores) - np.log(3)
    assert (lib.to_numpy(model.shrinkage_) > 0.2).all()


def test_fit_shrinks_only_undersampled_component():
    X, labels = make_equidistant_blobs([400, 400, 21], 10, 20)
    model = GaussianMixture(3, random_state=0).fit(X)
    large, other, small = model.predict(X[[0, 400, 800]])
    assert model.shrinkage_[large] == model.shrinkage_[other] == 0 < model.shrinkage_[small]
    assert_close(model.covariances_[large], np.cov(X[labels == 0].T, bias=True))
    # 21 rows are enough to estimate 10 variances, but not the correlations.
    empirical_covariance = np.cov(X[labels == 2].T, bias=True)
    assert_close(model.covariances_[small].diagonal(), empirical_covariance.diagonal())
    assert (
        np.linalg.eigvalsh(model.covariances_[small])[0]
        > 2 * np.linalg.eigvalsh(empirical_covariance)[0]
    )


def test_fit_applies_no_shrinkage_with_enough_rows():
    X = load_iris().data
    assert not GaussianMixture(3, random_state=0).fit(X).shrinkage_.any()
    assert_close(GaussianMixture().fit(X).covariances_[0], np.cov(X.T, bias=True))
    assert GaussianMixture(3, reg_covar="shrink", random_state=0).fit(X).shrinkage_.all()
    assert not GaussianMixture(3, reg_covar=1e-3, random_state=0).fit(X[::5]).shrinkage_.any()


def test_fit_shrinkage_increases_with_covariance_similarity(rng):
    X, labels = make_equidistant_blobs([60] * 3, 8, 300)
    X_dissimilar = X.copy()
    for j in range(3):
        X_dissimilar[labels == j] += 5 * rng.normal(size=(60, 2)) @ rng.normal(size=(2, 8))
    similar_shrinkage, dissimilar_shrinkage = (
        FIT_FUNCTIONS["shrink"](3, data).shrinkage_.mean() for data in (X, X_dissimilar)
    )
    assert dissimilar_shrinkage < 0.1 < 0.8 < similar_shrinkage


def test_fit_predict_recovers_wine_cultivars():
    X, cultivars = load_wine(return_X_y=True)
    fits = (GaussianMixture(3, random_state=seed).fit_predict(X) for seed in range(5))
    assert np.mean([adjusted_rand_score(cultivars, labels) for labels in fits]) > 0.9


@pytest.mark.parametrize(("n", "d"), [(40, 10), (60, 3), (100, 2), (200, 1)])
@ignore_degenerate_warning
@pytest.mark.slow
def test_bic_selects_one_component_for_small_gaussian_sample(n, d):
    for seed in range(5):
        X = np.random.default_rng(seed).normal(size=(n, d))
        fits = [GaussianMixture(k, random_state=seed).fit(X) for k in range(1, 6)]
        assert min(fits, key=lambda model: model.bic(X)).n_components == 1


# Negligible and redundant columns


@parametrize_dtype
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("scale", [1e-33, 3e-9])
def test_fit_with_roundoff_column(lib, rng, covariance_type, dtype, scale):
    X, labels = make_blobs(DIAGONAL_CENTERS)
    X = np.c_[X, scale * rng.normal(size=len(X))].astype("f4").astype(dtype)
    with pytest.warns(UserWarning, match="as small as rounding errors"):
        model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(lib(X))
    assert is_same_partition(lib.to_numpy(model.predict(lib(X))), labels)
    noisy = X + [0, 0, 1e-7] * rng.normal(size=X.shape)
    assert abs(model.score(lib(noisy, dtype)) - model.score(lib(X))) < 0.01


@pytest.mark.parametrize(
    ("scales", "dtype"), [([1, 1e-20], "f8"), ([1, 1e-9], "f4"), ([1e9, 0.01], "f4")]
)
def test_fit_predict_with_small_scale_informative_column(scales, dtype):
    X, labels = make_blobs([[0, 0], [0, 10]])
    X = (X * scales).astype(dtype)
    assert is_same_partition(GaussianMixture(2, random_state=0).fit_predict(X), labels)


@parametrize_fit_method
@ignore_degenerate_warning
@pytest.mark.parametrize("column_type", ["sum", "duplicates", "one-hot", "binary", "zero-inflated"])
def test_fit_with_uninformative_column(rng, fit_method, column_type):
    X, labels = make_blobs(DIAGONAL_CENTERS, n=200)
    n = len(X)
    column = {
        "sum": X.sum(axis=1),
        "duplicates": np.tile(X, 3),
        "one-hot": np.eye(3)[rng.integers(3, size=n)],
        "binary": rng.integers(2, size=n),
        "zero-inflated": rng.exponential(size=n) * (rng.random(n) < 0.2),
    }[column_type]
    X = np.c_[X, column]
    # GaussianMixtureSearch may assign a separate component to the tail of a skewed column.
    is_bulk = (
        column == 0
        if (fit_method, column_type) == ("search", "zero-inflated")
        else np.ones(n, bool)
    )
    assert is_same_partition(FIT_FUNCTIONS[fit_method](3, X).predict(X)[is_bulk], labels[is_bulk])


@pytest.mark.parametrize("reg_covar", ["auto", 1e-11])
def test_score_samples_with_missing_values_and_sum_column(rng, reg_covar):
    X = make_blobs(np.c_[DIAGONAL_CENTERS, [5, 0, 9]], n=300)[0]
    X = np.c_[X, X.sum(axis=1)]
    model = GaussianMixture(3, missing="marginalize", reg_covar=reg_covar, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        model.fit(X if reg_covar != "auto" else np.where(rng.random(X.shape) < 0.1, np.nan, X))
    rows = np.where(rng.permuted(np.tile([1, 1, 0, 0], (len(X), 1)), axis=1), X, np.nan)
    assert_close(model.score_samples(rows), compute_log_density(rows, *get_parameters(model)), 1e-3)


def test_fit_scale_error_names_column_and_valid_factor():
    pandas = pytest.importorskip("pandas")
    X, labels = make_blobs()
    frame = pandas.DataFrame(X * [1, 1e25], columns=["age", "mass"], dtype="f4")
    with pytest.raises(ValueError, match=r"multiply column 'mass' by 1e-25,"):
        GaussianMixture(3, random_state=0).fit(frame)
    frame["mass"] *= np.float32(1e-25)
    assert is_same_partition(GaussianMixture(3, random_state=0).fit_predict(frame), labels)


# Repeated values


@ignore_degenerate_warning
@pytest.mark.parametrize("fit_method", FIT_FUNCTIONS)
@pytest.mark.parametrize("value", [0, -9999, 1e37])
def test_fit_assigns_component_to_point_mass(rng, fit_method, value):
    labels = rng.choice(3, 1500, p=[0.4, 0.35, 0.25])
    X = rng.normal(np.array([0, 5000, 25000])[labels], np.array([0, 900, 3000])[labels])
    X = np.where(labels == 0, value, X)[:, None]
    # With reg_covar="shrink", a point mass has the pooled variance and absorbs adjacent rows.
    is_identifiable = (labels == 0) | (abs(X[:, 0] - value) > 3000) | (fit_method != "shrink")
    assert is_same_partition(
        FIT_FUNCTIONS[fit_method](3, X).predict(X)[is_identifiable], labels[is_identifiable]
    )


def test_fit_point_mass_warning_names_column_and_value():
    pandas = pytest.importorskip("pandas")
    X, labels = make_blobs()
    X[labels == 1, 1] = -9999
    message = r"Component \d is a point mass: its rows share the value -9999 in column 'b'\. The m"
    with pytest.warns(DegenerateFitWarning, match=message):
        GaussianMixture(3, random_state=0).fit(pandas.DataFrame(X, columns=["a", "b"]))


def test_fit_predict_warns_on_rank_deficient_component():
    X, labels = make_blobs([[0, 0], [30, 0]])
    X[labels == 1, 1] = X[labels == 1, 0]
    with pytest.warns(DegenerateFitWarning, match=r"Component \d is rank-deficient"):
        assert is_same_partition(GaussianMixture(2, random_state=0).fit_predict(X), labels)


@ignore_degenerate_warning
def test_fit_with_overlapping_clusters_and_zero_inflated_column(rng):
    X, labels = make_blobs([[0], [3.5]], n=1000)
    X = np.c_[X, rng.exponential(size=len(X)) * (rng.random(len(X)) < 0.05)]
    model = GaussianMixture(2, random_state=0).fit(X)
    baseline = mixture.GaussianMixture(2, means_init=model.means_, tol=1e-6, random_state=0).fit(X)
    assert adjusted_rand_score(labels, baseline.predict(X)) < 0.1
    assert adjusted_rand_score(labels, model.predict(X)) > 0.75


@ignore_degenerate_warning
def test_fit_predict_with_fill_value_and_missing_values(rng):
    X, labels = make_blobs(np.eye(3, 6) * 30)
    X[::15], labels[::15] = -9999, 3
    X[:, 3:][rng.random((len(X), 3)) < 0.3] = np.nan
    model = GaussianMixture(4, missing="marginalize", random_state=0)
    assert is_same_partition(model.fit_predict(X), labels)


@ignore_degenerate_warning
def test_fit_predict_with_huge_fill_value_in_subsample():
    X, labels = make_blobs(n=10_000)
    X[::10], labels[::10] = 1e37, 3
    assert is_same_partition(GaussianMixture(4, random_state=0).fit_predict(X), labels)


@ignore_degenerate_warning
def test_fit_predict_with_small_cluster_and_zero_inflated_column(rng):
    X, labels = make_blobs([[0], [10]], n=[2900, 70])
    X = np.c_[X, rng.exponential(size=len(X)) * (rng.random(len(X)) < 0.25)]
    predicted = GaussianMixture(2, random_state=0).fit_predict(X)
    # The small component includes the column's tail, but not all of its nonzero rows.
    assert (predicted[labels == 1] == predicted[-1]).all()
    assert np.mean(predicted[labels == 0] == predicted[-1]) < 0.1  # all nonzero rows would be 0.25


# GaussianMixtureSearch


@ignore_degenerate_warning
@pytest.mark.slow
def test_search_fit_selects_n_components_with_point_mass(rng):
    background = np.where(rng.random(1000) < 0.6, rng.normal(50, 10, 1000), 0)[:, None]
    X, labels = make_blobs(DIAGONAL_CENTERS, n=200)
    constant = np.where((labels == 0)[:, None] * [True, False], 0, X)
    for rows, k in ((background, 2), (constant, 3), (np.r_[X, [[1e3, 1e3]]], 4)):
        search = GaussianMixtureSearch(range(1, 7), random_state=0).fit(rows)
        assert search.best_params_["n_components"] == k


@pytest.mark.parametrize("settings", [{}, {"reg_covar": 1e-6, "n_init": 1}])
@ignore_degenerate_warning
def test_search_fit_avoids_near_singular_model(rng, settings):
    train, test = np.split(rng.normal(size=(240, 12)), [40])
    search = GaussianMixtureSearch(
        range(1, 6), covariance_types=["VEI", "EEV", "VEV"], random_state=0, **settings
    )
    assert search.fit(train).score(test) > multivariate_normal(np.zeros(12)).logpdf(test).mean() - 2


@pytest.mark.parametrize(("covariance_type", "cluster_size"), [("full", 100), ("tied", 36)])
def test_search_fit_does_not_split_clusters_into_shrunk_components(
    rng, covariance_type, cluster_size
):
    X = rng.normal(size=(2 * cluster_size, 11))
    X[:cluster_size] += 4
    search = GaussianMixtureSearch(
        range(1, 6), covariance_types=[covariance_type], random_state=0
    ).fit(X)
    assert search.best_params_["n_components"] == 2


def test_search_fair_criterion_equals_bic_for_nondegenerate_fit():
    results = GaussianMixtureSearch([2, 3, 4], random_state=0).fit(make_blobs(n=400)[0]).results_
    assert_close(results["fair_criterion"][:8], results["bic"][:8])


# Variational Bayes


@pytest.mark.parametrize("n_extra_components", [0, 3])
@pytest.mark.parametrize(("sizes", "d", "distance"), [([250] * 4, 50, 17), ([15] * 3, 2, 40)])
def test_bayesian_fit_separates_distant_clusters_with_default_priors(
    sizes, d, distance, n_extra_components
):
    X, labels = make_equidistant_blobs(sizes, max(d, 3), distance)
    model = BayesianGaussianMixture(len(sizes) + n_extra_components, random_state=0)
    assert is_same_partition(model.fit_predict(X), labels)


def test_bayesian_fit_separates_distant_clusters_with_wide_prior():
    """With this covariance_prior, merging the clusters gives a higher lower bound."""
    X, labels = make_equidistant_blobs([250] * 4, 50, 17)
    model = BayesianGaussianMixture(4, covariance_prior=np.cov(X.T), random_state=0)
    assert is_same_partition(model.fit_predict(X), labels)


def test_bayesian_fit_default_priors_match_sklearn_with_enough_rows():
    X, _ = make_blobs(n=300)
    model = BayesianGaussianMixture(5, random_state=0).fit(X)
    assert_close(model.covariance_prior_, np.cov(X.T))
    assert (model.degrees_of_freedom_prior_, model.mean_precision_prior_) == (2, 1)


# Sample weights and convergence


@pytest.mark.parametrize("weight_sum", [1, 1.99, 2.01, 20_000])
def test_fit_is_invariant_to_sample_weight_scale(rng, weight_sum):
    values = rng.normal(7 * rng.choice(3, 20_000, p=[0.5, 0.3, 0.2]), 1)
    counts, edges = np.histogram(values, 60)
    X, weights = (edges[1:] + edges[:-1])[:, None] / 2, counts * (weight_sum / counts.sum())
    search = GaussianMixtureSearch(range(1, 6), covariance_types="full", random_state=0)
    bayesian = BayesianGaussianMixture(3, random_state=0)
    for model in (search, bayesian):
        means = model.fit(X, sample_weight=weights).mixture_.means
        assert_close(np.sort(means[:, 0]) - [0, 7, 14], np.zeros(3), 0.1)


@pytest.mark.parametrize("scale", [1e-6, 0.01, 1, 100])
def test_bic_with_survey_weights_uses_kish_sample_size(rng, scale):
    X, weights = make_blobs()[0], scale * rng.exponential(size=300)
    model = GaussianMixture(3, random_state=0).fit(X)
    n = weights.sum() ** 2 / (weights**2).sum()
    assert_close(model.bic(X, weights), -2 * n * model.score(X, None, weights) + 17 * np.log(n))
    bayesian = BayesianGaussianMixture(reg_covar=0).fit(X, sample_weight=weights)
    assert_close(bayesian.degrees_of_freedom_, [2 + n])


def compute_optimality_gap(model, X):
    converged = GaussianMixture(
        model.n_components,
        tol=1e-12,
        max_iter=600,
        weights_init=model.weights_.astype(float) / model.weights_.astype(float).sum(),
        means_init=model.means_,
        precisions_init=model.precisions_,
    )
    with warnings.catch_warnings(action="ignore"):
        return len(X) * (
            converged.fit(X.astype(float)).score(X.astype(float)) - model.score(X.astype(float))
        )


@parametrize_dtype
@pytest.mark.slow
def test_fit_on_million_rows_stops_within_standard_error(rng, dtype):
    X = (rng.normal(size=10**6) + 3 * (rng.random(10**6) < 0.7)).astype(dtype)[:, None]
    assert compute_optimality_gap(GaussianMixture(2, random_state=0).fit(X), X) < 0.5


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.slow
def test_fit_warm_start_loop_in_float32_reaches_optimum():
    X = make_blobs([[0], [2.5], [60]], n=[60_000, 40_000, 20_000])[0].astype("f4")
    model = GaussianMixture(3, max_iter=1, warm_start=True, means_init=[[-1], [1], [60]])
    assert any(model.fit(X).converged_ for _ in range(500))
    assert compute_optimality_gap(model, X) < 0.5


@pytest.mark.parametrize("seed", [3, 5])
@pytest.mark.slow
def test_fit_in_float32_continues_when_gains_are_below_rounding_error(seed):
    pytest.importorskip("PIL")
    gray = load_sample_image("flower.jpg").reshape(-1, 3).mean(axis=1, keepdims=True)
    X = (gray + np.random.default_rng(0).uniform(-0.17, 0.17, gray.shape)).astype("f4")
    model = GaussianMixture(8, random_state=seed).fit(X)
    converged = copy.deepcopy(model).set_params(warm_start=True).fit(X.astype(float))
    assert len(X) * (converged.score(X.astype(float)) - model.score(X.astype(float))) < 0.5


@pytest.mark.slow
def test_fit_converges_on_flat_likelihood():
    for seed in range(6):
        X, _ = make_blobs([[0], [2], [3.5]], n=[1500, 900, 600], seed=seed)
        assert compute_optimality_gap(GaussianMixture(3, random_state=0).fit(X), X) < 0.5


def test_fit_acceleration_needs_fewer_iterations_than_standard_em():
    X, _ = make_blobs([[0], [2]], n=[7000, 3000])
    accelerated = GaussianMixture(2, n_init=1, random_state=0).fit(X)
    standard = GaussianMixture(
        2, n_init=1, tol=1e-14, max_iter=5 * accelerated.n_iter_, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        assert standard.fit(X).score(X) < accelerated.score(X)


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("estimator", [GaussianMixture, BayesianGaussianMixture])
@pytest.mark.parametrize("n", [8, 200])
def test_fit_warm_start_loop_with_max_iter_1_converges(estimator, n):
    X, _ = make_blobs([[0, 0], [4, 0]], n=n)
    model = estimator(2, max_iter=1, warm_start=True, random_state=0)
    assert any(model.fit(X).converged_ for _ in range(200))


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("max_iter", [1, 49])
def test_fit_max_iter_does_not_limit_initialization(max_iter):
    X, labels = make_blobs([[14 * i, 14 * j] for i in range(6) for j in range(5)], n=40)
    model = GaussianMixture(30, max_iter=max_iter, random_state=0)
    assert is_same_partition(model.fit_predict(X), labels)


@pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")
@pytest.mark.parametrize(
    "case", ["full", "tied", "diag", "spherical", "factor", "missing", "errors", "noise", "many"]
)
def test_fit_with_float32_search_is_independent_of_offset(lib, rng, case):
    """Above 3,000 rows, the search's passes over float64 data run in float32."""
    k = 50 if case == "many" else 4
    labels = np.arange(4200) % k
    X = rng.normal(size=(4200, 6)) + 8 * rng.normal(size=(k, 6))[labels]
    settings = {
        "factor": {"covariance_type": "factor", "n_factors": 1},
        "missing": {"missing": "marginalize"},
        "errors": {},
        "noise": {"noise": True},
        "many": {"covariance_type": "diag"},
    }.get(case, {"covariance_type": case})
    X[::9, 0] = np.nan if case == "missing" else X[::9, 0]
    arguments = {"measurement_cov": lib(np.full(X.shape, 0.1))} if case == "errors" else {}
    model = GaussianMixture(k, random_state=0, **settings)
    expected, actual = (model.fit(lib(X + c), **arguments).lower_bound_ for c in (0, 1e9))
    assert actual == pytest.approx(expected, abs=0.01)
