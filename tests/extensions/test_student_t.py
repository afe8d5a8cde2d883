"""Fits of `StudentTMixture`, against SciPy, textbook EM and known clusters."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import adjusted_rand_score

from gmm_xp import DegenerateFitWarning, GaussianMixture, StudentTMixture, StudentTMixtureSearch

from ..reference_student_t import (
    compute_t_log_density,
    compute_t_log_joint,
    get_t_parameters,
    make_student_t,
    run_t_em_step,
)
from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    fit_unconverged,
    make_overlapping,
    parametrize_type,
)

X, LABELS = make_student_t([[0, 0, 0], [7, 1, 0]], [200, 100], dof=[3, 6])
X_MISSING = np.where((np.random.default_rng(0).random(X.shape) < [0, 0.2, 0.2]), np.nan, X)
EXACT_SETTINGS = {"tol": 1e-13, "reg_covar": 0, "missing": "marginalize"}


def assert_stationary(model, X, sample_weight, tol):
    """Assert that neither a textbook EM step nor another ν improves the fit."""
    parameters = get_t_parameters(model)
    updated = run_t_em_step(X, sample_weight, model.covariance_type, *parameters)
    for actual, expected in zip(parameters, updated, strict=True):
        assert_close(actual, expected, tol)
    if not isinstance(model.degrees_of_freedom, str):
        return
    *others, dof = parameters
    log_likelihood = sample_weight @ compute_t_log_density(X, *parameters)
    for direction in np.eye(len(dof)) if model.degrees_of_freedom == "auto" else [1]:
        for step in (-0.01, 0.01):
            changed = (dof * np.exp(step * direction)).clip(1, 200 * X.shape[1])
            assert (
                sample_weight @ compute_t_log_density(X, *others, changed) < log_likelihood + 1e-6
            )


@pytest.mark.parametrize("seed", range(24))
def test_fit_random_problem_is_stationary(seed):
    rng = np.random.default_rng(seed)
    k, d, covariance_type = (
        rng.integers(1, 4),
        rng.choice([1, 2, 4, 12]),
        COVARIANCE_TYPES[seed % 4],
    )
    means = 8 * np.arange(k)[:, None] + rng.normal(size=(k, d))
    X, labels = make_student_t(means, rng.integers(80, 200, k), rng.uniform(1.5, 9, k), seed)
    X = X @ (np.eye(d) + 0.1 * rng.normal(size=(d, d))) + rng.choice([0, 1e5])
    if rng.random() < 0.4:
        X[:, 1:3][rng.random(X[:, 1:3].shape) < 0.25] = np.nan
    weights = rng.integers(1, 4, len(X)) if rng.random() < 0.5 else np.ones(len(X))
    dof = ["auto", "tied", 2.5][seed % 3]
    model = StudentTMixture(
        k, covariance_type=covariance_type, degrees_of_freedom=dof, **EXACT_SETTINGS
    )
    model.fit(X, sample_weight=weights, labels_init=labels)
    assert_stationary(model, X, weights, 1e-5)
    assert np.diff(model.lower_bounds_).min() > -1e-9
    expected = compute_t_log_density(X, *get_t_parameters(model))
    assert_close(model.score_samples(X), expected)
    assert_close(model.lower_bound_, np.average(expected, weights=weights))


def test_fit_many_features_keeps_outliers_in_scatter():
    X, labels = make_student_t(20 * np.eye(3, 40), [600, 150, 150], dof=4)
    X[:2, 0] = 1e11, -1e11  # a symmetric pair keeps the data's center, and so the fast kernel
    settings = EXACT_SETTINGS | {"degrees_of_freedom": 4, "tol": 0, "max_iter": 40}
    model = fit_unconverged(StudentTMixture(3, **settings), X, labels_init=labels)
    assert_stationary(model, X, np.ones(len(X)), 1e-5)


@pytest.mark.slow
def test_fit_distant_cluster_with_grouped_kernel_is_stationary():
    X, labels = make_student_t(20 * np.eye(6, 8), 2000, dof=4)
    X[labels == 0] += 1e6
    model = StudentTMixture(6, **EXACT_SETTINGS | {"tol": 1e-11}).fit(X, labels_init=labels)
    assert_stationary(model, X, np.ones(len(X)), 1e-5)


def test_fit_duplicate_rows_in_many_features_is_finite():
    rng = np.random.RandomState(42)
    X = rng.rand(15, 30).repeat([3, 3, 4, 0, 0, 2, 4, 3, 0, 3, 0, 0, 0, 4, 1], axis=0)
    with pytest.warns(DegenerateFitWarning):
        model = StudentTMixture(6, covariance_type="diag", random_state=0).fit(X)
    assert np.isfinite(model.score(X))


def test_fit_one_feature_matches_scipy():
    x = 3 + 2 * np.random.default_rng(0).standard_t(4, 500)
    model, (dof, location, scale) = StudentTMixture().fit(x[:, None]), stats.t.fit(x)
    assert_close(model.score(x[:, None]), stats.t.logpdf(x, dof, location, scale).mean(), 1e-5)
    assert_close(model.degrees_of_freedom_, [dof], 0.02)


@parametrize_type
@pytest.mark.parametrize("data", [X, X_MISSING], ids=["complete", "missing"])
def test_fit_every_library_matches_numpy(lib, covariance_type, data):
    settings = {"covariance_type": covariance_type, "missing": "marginalize", "random_state": 0}
    model, expected = StudentTMixture(2, **settings), StudentTMixture(2, **settings).fit(data)
    parameters = get_t_parameters(model.fit(lib(data)), lib.to_numpy)
    for actual_array, expected_array in zip(parameters, get_t_parameters(expected), strict=True):
        assert_close(actual_array, expected_array, 1e-5)
    log_joint = compute_t_log_joint(data, *parameters)
    assert_close(lib.to_numpy(model.predict_proba(lib(data))), softmax(log_joint, axis=1))
    assert (lib.to_numpy(model.predict(lib(data))) == log_joint.argmax(axis=1)).all()


@pytest.mark.all_backends
def test_fit_float32_keeps_dtype(lib):
    model = StudentTMixture(2).fit(lib(X, "f4"), labels_init=lib(LABELS))
    for array in (model.scales_, model.degrees_of_freedom_, model.sample(3)[0]):
        assert lib.to_numpy(array).dtype == np.float32
    expected = StudentTMixture(2).fit(X, labels_init=LABELS).score_samples(X)
    assert_close(lib.to_numpy(model.score_samples(lib(X, "f4"))), expected, 1e-3)


@pytest.mark.parametrize("data", [X, X_MISSING], ids=["complete", "missing"])
def test_fit_dask_matches_numpy(data):
    chunked = pytest.importorskip("dask.array").from_array(data, chunks=(110, -1))
    model, expected = (
        StudentTMixture(2, missing="marginalize", random_state=0).fit(rows)
        for rows in (chunked, data)
    )
    assert_close(model.score_samples(chunked).compute(), expected.score_samples(data), 1e-6)
    assert_close(model.bic(chunked), expected.bic(data), 1e-6)


@parametrize_type
def test_fit_infinite_degrees_of_freedom_is_gaussian(covariance_type):
    settings = {"covariance_type": covariance_type, "random_state": 0}
    model = StudentTMixture(2, degrees_of_freedom=math.inf, **settings).fit(X)
    gaussian = GaussianMixture(2, **settings).fit(X)
    assert (model.scales_ == gaussian.covariances_).all()
    assert model.bic(X) == pytest.approx(gaussian.bic(X), rel=1e-14)
    assert np.isinf(model.degrees_of_freedom_).all()


def test_fit_huge_degrees_of_freedom_is_nearly_gaussian():
    model = StudentTMixture(2, degrees_of_freedom=1e15, **EXACT_SETTINGS)
    gaussian = GaussianMixture(2, **EXACT_SETTINGS).fit(X, labels_init=LABELS)
    assert_close(model.fit(X, labels_init=LABELS).scales_, gaussian.covariances_)
    assert_close(model.score_samples(X), gaussian.score_samples(X))


@pytest.mark.parametrize("d", [2, 20])
def test_fit_gaussian_data_loses_nothing_held_out(d):
    train, test = np.split(make_overlapping(4000, d, separation=3), 2)
    model, gaussian = (
        cls(3, random_state=0).fit(train) for cls in (StudentTMixture, GaussianMixture)
    )
    assert model.score(test) > gaussian.score(test) - 0.002


@pytest.mark.parametrize("seed", range(4))
def test_fit_distant_unequal_clusters_stay_apart(seed):
    X, labels = make_student_t([[0, 0], [40, 0], [40, 25]], [3000, 150, 60], dof=2, seed=seed)
    model, gaussian = (cls(3, random_state=seed) for cls in (StudentTMixture, GaussianMixture))
    assert adjusted_rand_score(labels, model.fit_predict(X)) > 0.97
    assert adjusted_rand_score(labels, gaussian.fit_predict(X)) < 0.97


@pytest.mark.parametrize(("size", "magnitude"), [(40, 1e3), (40, 1e9), (1500, 1e6)])
@pytest.mark.parametrize("has_total", [False, True])
def test_fit_gross_errors_take_no_component(size, magnitude, has_total):
    X, labels = make_student_t([[0, 0], [9, 0], [0, 30]], size, dof=30)
    X[:3] = magnitude * np.random.default_rng(0).normal(size=(3, 2))
    X = np.column_stack([X, X.sum(axis=1)]) if has_total else X
    predicted = StudentTMixture(3, random_state=0).fit_predict(X)
    assert adjusted_rand_score(labels[3:], predicted[3:]) > 0.95


def make_table_with_fill_rows(fill_count, fill_value=-9999.0, size=30):
    """Return three clusters in 8 features, followed by `fill_count` rows with the label 3."""
    X, labels = make_student_t(14 * np.eye(3, 8), size, dof=100)
    return np.r_[X, np.full((fill_count, 8), fill_value)], np.r_[labels, [3] * fill_count]


@parametrize_type
@pytest.mark.parametrize(
    ("fill_count", "fill_value", "size"), [(3, -9999, 30), (5, 1e37, 30), (4, -9999, 9)]
)
def test_fit_fill_rows_without_spare_component_do_not_move_clusters(
    covariance_type, fill_count, fill_value, size
):
    X, labels = make_table_with_fill_rows(fill_count, fill_value, size)
    model = StudentTMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    assert adjusted_rand_score(labels[labels < 3], model.predict(X[labels < 3])) == 1
    cluster_means = np.array([X[labels == j].mean(axis=0) for j in range(3)])
    assert_close(model.means_[model.predict(cluster_means)], cluster_means, 0.3)
    assert_close(model.lower_bound_, model.score(X), 1e-9)
    assert model.lower_bounds_[-1] == model.lower_bound_


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@parametrize_type
@pytest.mark.parametrize("fill_count", [3, 5])
def test_fit_fill_rows_take_spare_component(covariance_type, fill_count):
    X, labels = make_table_with_fill_rows(fill_count)
    model = StudentTMixture(4, covariance_type=covariance_type, random_state=0).fit(X)
    assert adjusted_rand_score(labels, model.predict(X)) == 1
    assert_close(model.lower_bound_, model.score(X), 1e-6)


@pytest.mark.parametrize("settings", [{}, {"tol": 1e-6, "n_init": 2}, {"degrees_of_freedom": 4}])
def test_fit_weighted_fill_rows_with_missing_cells_keep_clusters(lib, settings):
    X, labels = make_table_with_fill_rows(4)
    X[np.arange(0, 94, 2), np.arange(47) % 8] = np.nan
    X, weights = lib(X), lib(np.linspace(1.5, 0.5, 94))
    model = StudentTMixture(3, missing="marginalize", random_state=0, **settings)
    predicted = lib.to_numpy(model.fit(X, sample_weight=weights).predict(X))
    assert adjusted_rand_score(labels[:90], predicted[:90]) == 1
    assert_close(model.lower_bound_, model.score(X, sample_weight=weights), 1e-6)


@pytest.mark.filterwarnings("ignore:The best model has the largest")
@pytest.mark.parametrize("max_count", [3, 5])
def test_search_fill_rows_take_no_component(max_count):
    X, labels = make_table_with_fill_rows(4)
    search = StudentTMixtureSearch(range(2, max_count + 1), covariance_types="diag", random_state=0)
    assert search.fit(X).best_params_["n_components"] == 3
    assert adjusted_rand_score(labels[:90], search.predict(X[:90])) == 1
    assert_close(search.results_["bic"][search.best_index_], search.bic(X), 1e-9)


def test_fit_small_distant_cluster_keeps_its_component():
    X, labels = make_student_t([[0, 0], [10, 0], [5000, 0]], [1000, 1000, 12], dof=30)
    predicted = StudentTMixture(3, random_state=0).fit_predict(X)
    assert ((predicted == predicted[-1]) == (labels == 2)).all()


def test_fit_constant_and_collinear_columns_change_nothing():
    extended = np.column_stack([X, X.sum(axis=1), np.ones(len(X))])
    model, expected = (StudentTMixture(2, random_state=0).fit(rows) for rows in (extended, X))
    assert_close(model.degrees_of_freedom_, expected.degrees_of_freedom_, 0.01)
    assert_close(model.predict_proba(extended), expected.predict_proba(X), 0.01)
    assert_close(model.mixture_.marginal([0, 1, 2]).logpdf(X), expected.score_samples(X), 0.01)
    assert_close(model.score(extended), model.lower_bound_, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dof", [3, 1e6])
def test_fit_float32_many_rows_matches_float64(dof):
    X, _ = make_student_t(5 * np.eye(3, 10), 10_000, dof)
    model, expected = (StudentTMixture(3, random_state=0).fit(rows) for rows in (X.astype("f4"), X))
    assert model.n_iter_ < 20
    assert abs(model.score(X) - expected.score(X)) < 1e-4


def test_fit_integer_weights_equal_repeated_rows():
    counts, model = np.arange(len(X)) % 3, StudentTMixture(2, **EXACT_SETTINGS)
    expected = model.fit(X.repeat(counts, 0), labels_init=LABELS.repeat(counts)).score_samples(X)
    model.fit(X, sample_weight=counts, labels_init=LABELS)
    assert_close(model.score_samples(X), expected, 1e-6)


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random"])
def test_fit_restarts_reach_the_default_optimum(init_params):
    model = StudentTMixture(2, n_init=3, init_params=init_params, random_state=0).fit(X)
    assert_close(model.score(X), StudentTMixture(2, random_state=0).fit(X).score(X), 1e-4)


@pytest.mark.slow
def test_fit_many_components_finds_every_cluster():
    means = 30.0 * np.array(list(np.ndindex(7, 7)))
    X, labels = make_student_t(means, 60, dof=3)
    model = StudentTMixture(49, degrees_of_freedom="tied", random_state=0)
    assert adjusted_rand_score(labels, model.fit_predict(X)) > 0.97
