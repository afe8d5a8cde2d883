"""With `measurement_cov`, the default fit recovers the distribution of the true values."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

from gmm_xp import GaussianMixture, GaussianMixtureSearch
from gmm_xp._model.families import FAMILY_CODES

from .. import sweep_errors
from ..reference_deconvolution import (
    CENTERS,
    add_measurement_errors,
    compute_log_likelihood,
    find_nearby_maximum,
)
from ..support import (
    assert_close,
    fit_unconverged,
    get_parameters,
    make_blobs,
    parametrize_dtype,
    parametrize_type,
)

parametrize_form = pytest.mark.parametrize("form", ["variances", "matrices"])
X_TRUE, LABELS = make_blobs(CENTERS, sd=0.5, n=700, seed=1)


def fit_deconvolved(X, measurement_cov, k=3, **settings):
    model = GaussianMixture(k, random_state=0, **settings).fit(X, measurement_cov=measurement_cov)
    assert model.converged_
    return model


def assert_recovered(model, tol=0.1, origin=0.0, units=1.0, centers=CENTERS, to_numpy=np.asarray):
    weights, means, covariances = get_parameters(model, to_numpy)
    means = (means - origin) / units
    order = np.linalg.norm(means - centers[:, None], axis=2).argmin(axis=1)
    assert abs(weights - 1 / len(centers)).max() < tol / 2
    assert abs(means[order] - centers).max() < 1.5 * tol
    assert abs(covariances.diagonal(0, 1, 2) ** 0.5 / units - 0.5).max() < tol


@parametrize_type
@parametrize_form
def test_fit_recovers_covariances_under_large_heteroscedastic_errors(covariance_type, form):
    X, measurement_cov = add_measurement_errors(
        make_blobs(CENTERS, sd=0.5, n=5000)[0], form, 0.1, 30
    )
    assert_recovered(fit_deconvolved(X, measurement_cov, covariance_type=covariance_type), 0.05)


@pytest.mark.parametrize("code", FAMILY_CODES)
def test_fit_reaches_em_fixed_point_for_each_family(code):
    X, measurement_cov = add_measurement_errors(X_TRUE[::2] @ [[1.3, 0.4], [0, 1]], "matrices")
    model = fit_deconvolved(X, measurement_cov, covariance_type=code)
    initial_score = model.score(X, measurement_cov=measurement_cov)
    fit_unconverged(
        model.set_params(warm_start=True, tol=0, max_iter=60), X, measurement_cov=measurement_cov
    )
    assert -1e-6 < (model.score(X, measurement_cov=measurement_cov) - initial_score) * len(X) < 0.05


@parametrize_type
@parametrize_form
@pytest.mark.parametrize("intrinsic_std", [0.0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_fit_converges_quickly_when_errors_exceed_intrinsic_scatter(
    covariance_type, form, intrinsic_std
):
    X, measurement_cov = add_measurement_errors(
        make_blobs([[0, 0], [15, 0]], sd=intrinsic_std, n=100)[0], form, 2, 4
    )
    assert fit_deconvolved(X, measurement_cov, 2, covariance_type=covariance_type).n_iter_ < 60
    model = fit_deconvolved(X, measurement_cov, 2, covariance_type=covariance_type, reg_covar=0)
    parameters = get_parameters(model)
    assert not model.shrinkage_.any()
    assert model.n_iter_ < 60
    assert (
        find_nearby_maximum(X, measurement_cov, parameters, covariance_type)
        < compute_log_likelihood(X, measurement_cov, *parameters) + 0.1
    )


@pytest.mark.parametrize("load_dataset", [load_iris, load_wine])
@pytest.mark.parametrize("settings", [{}, {"reg_covar": "shrink"}, {"n_init": 3}], ids=str)
def test_fit_on_real_data_outperforms_ignoring_measurement_cov(load_dataset, settings):
    X_true, classes = load_dataset(return_X_y=True)
    X_true = X_true / X_true.std(axis=0)
    X, measurement_cov = add_measurement_errors(X_true, "variances", 0.1, 1)
    model = fit_deconvolved(X, measurement_cov, **settings)
    baseline = GaussianMixture(3, random_state=0, **settings).fit(X)
    assert model.score(X_true) > baseline.score(X_true)
    model_ari, baseline_ari = (
        adjusted_rand_score(classes, m.predict(X_true)) for m in (model, baseline)
    )
    assert model_ari > baseline_ari - 0.1


@pytest.mark.parametrize("code", FAMILY_CODES)
@parametrize_form
def test_fit_keeps_error_dominated_variances_positive(code, form):
    X_true = make_blobs([[0, 0, 0], [30, 0, 0]], sd=0.5, n=80)[0]
    X, measurement_cov = add_measurement_errors(X_true, form, 2, 3)
    model = fit_deconvolved(X, measurement_cov, 2, covariance_type=code)
    assert np.linalg.eigvalsh(get_parameters(model)[2]).min() > 0.25 / 5
    assert model.score(X_true) > GaussianMixture(2, covariance_type=code).fit(X).score(X_true) + 1
    if form == "variances":  # each full error matrix has a direction of low variance
        assert ((model.shrinkage_ > 0.05) & (model.shrinkage_ < 1)).all()
    assert model.n_iter_ < 100


def test_fit_sets_error_dominated_variance_near_its_standard_error(rng):
    for n in (100, 10_000):
        X = rng.normal(size=(n, 2))
        X = (X - X.mean(axis=0)) / X.std(axis=0) * [1, 3]  # column 0 has only error variance
        model = fit_deconvolved(X, np.ones((n, 2)), 1, covariance_type="diag")
        dominated_variance, resolved_variance = model.covariances_[0]
        assert 0.5 < dominated_variance / np.sqrt(2 / n) < 2
        assert_close(resolved_variance, 8, 1e-3)


@parametrize_type
@parametrize_form
def test_fit_matches_maximum_likelihood_for_well_determined_variances(covariance_type, form):
    X, measurement_cov = add_measurement_errors(X_TRUE, form)
    model, unregularized = (
        fit_deconvolved(X, measurement_cov, covariance_type=covariance_type, reg_covar=r)
        for r in ("auto", 0)
    )
    assert not model.shrinkage_.any()
    assert abs(model.lower_bound_ - unregularized.lower_bound_) * len(X) < 0.02
    assert_close(model.covariances_, unregularized.covariances_, 5e-3)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [16, 24, 26, 43, 46])
def test_fit_with_shrinkage_converges_on_few_high_dimensional_rows(lib, seed):
    case, form, covariance_type = sweep_errors.draw_case(seed)
    _, data, measurement_cov = sweep_errors.make_observations(case, form, covariance_type)
    assert sweep_errors.fit_case(case, data, measurement_cov, lib).n_iter_ < 100


def test_fit_bounds_variance_of_unmeasured_column(rng):
    X, measurement_cov = add_measurement_errors(X_TRUE[::10], "variances")
    X, measurement_cov = (
        np.c_[X, rng.normal(size=len(X))],
        np.c_[measurement_cov, np.full(len(X), 1e12)],
    )
    assert fit_deconvolved(X, measurement_cov).covariances_[:, 2, 2].max() < 3


@pytest.mark.parametrize(("dtype", "unit"), [("float64", 1e-17), ("float32", 1e-9)])
def test_fit_keeps_small_scale_column_with_measurement_cov(dtype, unit, rng):
    X, measurement_cov = add_measurement_errors(
        np.c_[X_TRUE, rng.normal(0, 0.5, len(X_TRUE))], "variances"
    )
    units = np.array([1, 1, unit])
    model = fit_deconvolved((X * units).astype(dtype), (measurement_cov * units**2).astype(dtype))
    assert_recovered(model, units=units, centers=np.c_[CENTERS, np.zeros(3)])


@parametrize_dtype
def test_fit_recovers_collinear_true_values(dtype, rng):
    X, measurement_cov = add_measurement_errors(
        rng.normal(size=(3000, 1)) * [1, 2, -1], "variances", 0.1, 1
    )
    eigenvalues, eigenvectors = np.linalg.eigh(
        fit_deconvolved(X.astype(dtype), measurement_cov, 1).covariances_[0]
    )
    assert 0 < eigenvalues[0] <= eigenvalues[1] < 0.01
    assert_close(abs(eigenvectors[:, 2]) * eigenvalues[2] ** 0.5, [1, 2, 1], 0.03)


@pytest.mark.parametrize("n", [2, 5, 13, 200])
@pytest.mark.parametrize("between_variance", [0.0, 0.3])
def test_fit_univariate_single_component_matches_random_effects_meta_analysis(
    n, between_variance, rng
):
    variances = rng.uniform(0.05, 0.5, n) ** 2
    effects = rng.normal(-0.7, np.sqrt(between_variance + variances))

    def compute_pooled_mean(tau2):
        return np.average(effects, weights=1 / (tau2 + variances))

    def compute_deviance(tau2):
        return np.sum(
            np.log(tau2 + variances)
            + (effects - compute_pooled_mean(tau2)) ** 2 / (tau2 + variances)
        )

    expected_tau2 = minimize_scalar(compute_deviance, bounds=(0, 5), options={"xatol": 1e-9}).x
    model = fit_deconvolved(effects[:, None], variances[:, None], 1)
    assert_close(model.covariances_.item(), expected_tau2, 1e-3)
    assert_close(model.means_.item(), compute_pooled_mean(expected_tau2), 1e-3)


@parametrize_form
def test_search_with_measurement_cov_selects_true_n_components(form):
    X, measurement_cov = add_measurement_errors(X_TRUE[::3], form, 0.1, 5)
    search = GaussianMixtureSearch(range(1, 6), covariance_types=["full", "diag"], random_state=0)
    predicted = search.fit_predict(X, measurement_cov=measurement_cov)
    assert search.best_params_["n_components"] == 3
    assert_recovered(search.best_estimator_, 0.15)
    assert (
        predicted == search.predict_proba(X, measurement_cov=measurement_cov).argmax(axis=1)
    ).all()
    assert_close(
        search.results_["bic"][search.best_index_], search.bic(X, measurement_cov=measurement_cov)
    )


@pytest.mark.parametrize(
    ("value", "variance"), [(0, 1e12), (-9999, 1e12), (0, 1e300), (None, 1e30)]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"n_init": 5}, marks=pytest.mark.slow),
        pytest.param({"means_init": CENTERS}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_fit_treats_huge_error_variance_as_missing_value(value, variance, settings, rng):
    X, measurement_cov = add_measurement_errors(X_TRUE, "variances")
    missing_mask = rng.random(X.shape) < 0.3
    fill_value = rng.normal(0, variance**0.5, X.shape) if value is None else value
    model = fit_deconvolved(
        np.where(missing_mask, fill_value, X),
        np.where(missing_mask, variance, measurement_cov),
        **settings,
    )
    X[missing_mask] = np.nan
    expected = fit_deconvolved(X, measurement_cov, missing="marginalize")
    model.missing = "marginalize"
    assert_close(*(m.score(X, measurement_cov=measurement_cov) for m in (model, expected)), 2e-5)


@pytest.mark.parametrize("error_scale", [3, 1e4])
@parametrize_dtype
def test_fit_with_rank_one_measurement_cov(error_scale, dtype, rng):
    directions = rng.normal(size=(*X_TRUE.shape, 1)) * (
        error_scale if dtype == "float64" else min(error_scale, 30)
    )
    X = X_TRUE + directions[..., 0] * rng.normal(size=(len(X_TRUE), 1))
    assert_recovered(fit_deconvolved(X.astype(dtype), (directions @ directions.mT).astype(dtype)))


@pytest.mark.parametrize("exact_index", [np.s_[::2], np.s_[:, 0], np.s_[1:], np.s_[:1]], ids=str)
def test_fit_with_partly_zero_measurement_cov(exact_index):
    X, measurement_cov = add_measurement_errors(X_TRUE, "variances")
    X[exact_index], measurement_cov[exact_index] = X_TRUE[exact_index], 0
    assert_recovered(fit_deconvolved(X, measurement_cov))


def test_fit_with_error_free_binary_column(rng):
    X, measurement_cov = add_measurement_errors(X_TRUE, "variances")
    model = fit_deconvolved(
        np.c_[X, rng.integers(2, size=len(X))], np.c_[measurement_cov, 0 * X[:, 0]]
    )
    assert abs(model.means_[:, 2] - 0.5).max() < 0.1


def test_fit_finds_cluster_with_large_errors(rng):
    centers = np.array([[0, 0, 0], [0, 2, 1], [6, 5, -6]])
    X_true, labels = make_blobs(centers, sd=0.5, n=600)
    deviations = np.array([0.05, 0.4, 4])[labels, None] * rng.uniform(0.7, 1.4, X_true.shape)
    X, measurement_cov = rng.normal(X_true, deviations), deviations**2
    true_parameters = np.full(3, 1 / 3), centers, np.tile(np.eye(3) / 4, (3, 1, 1))
    parameters = get_parameters(fit_deconvolved(X, measurement_cov))
    assert compute_log_likelihood(X, measurement_cov, *parameters) > compute_log_likelihood(
        X, measurement_cov, *true_parameters
    )


@pytest.mark.parametrize(
    ("dtype", "origin", "units"),
    [("float32", 1e4, 1), ("float64", 1e10, 1), ("float64", 0, 1e-9), ("float32", 0, [1e-5, 1e5])],
)
def test_fit_with_measurement_cov_across_dtypes_offsets_and_scales(lib, dtype, origin, units):
    X, measurement_cov = add_measurement_errors(X_TRUE, "matrices")
    units = np.broadcast_to(units, 2)
    X, measurement_cov = (
        lib(X * units + origin, dtype),
        lib(measurement_cov * np.outer(units, units), dtype),
    )
    model = fit_deconvolved(X, measurement_cov)
    assert_recovered(model, origin=origin, units=units, to_numpy=lib.to_numpy)
    assert lib.to_numpy(model.score_samples(X, measurement_cov=measurement_cov)).dtype == dtype


@pytest.mark.only("strict")
def test_fit_with_measurement_cov_on_device_without_float64(lib):
    X, measurement_cov = add_measurement_errors(X_TRUE, "matrices")
    model = fit_deconvolved(X + 1e8, measurement_cov, device=lib.module.Device("no_float64"))
    assert_recovered(model, origin=1e8)


@pytest.mark.parametrize("name", ["weights", "means", "covariances"])
def test_fit_with_measurement_cov_and_fixed_parameters_matches_plain_em(name):
    X, measurement_cov = add_measurement_errors(X_TRUE[::3], "matrices")
    settings = {"weights_init": [0.3, 0.3, 0.4], "means_init": CENTERS + 0.2}
    settings |= {"precisions_init": np.tile(3 * np.eye(2), (3, 1, 1)), "fixed": {name: [0]}}
    model = fit_deconvolved(X, measurement_cov, **settings)
    expected = fit_unconverged(
        GaussianMixture(3, tol=1e-10, **settings), X, measurement_cov=measurement_cov
    )
    assert_close(getattr(model, f"{name}_")[0], getattr(expected, f"{name}_")[0], 1e-12)
    assert_close(model.lower_bound_ * len(X), expected.lower_bound_ * len(X), 1e-5)


def test_fit_with_measurement_cov_and_labels_or_labels_init():
    X, measurement_cov = add_measurement_errors(X_TRUE, "variances", 0.1, 30)
    partial_labels = np.where(np.arange(len(X)) % 20, -1, LABELS)
    for fit_params in ({"labels": partial_labels}, {"labels_init": LABELS}):
        model = GaussianMixture(3, random_state=0).fit(
            X, measurement_cov=measurement_cov, **fit_params
        )
        assert_recovered(model, 0.15)
        assert abs(model.means_ - CENTERS).max() < 0.3


def test_fit_with_measurement_cov_converges_in_warm_start_loop():
    X, measurement_cov = add_measurement_errors(X_TRUE, "variances", 0.1, 5)
    model = GaussianMixture(3, warm_start=True, max_iter=1, random_state=0)
    assert any(
        fit_unconverged(model, X, measurement_cov=measurement_cov).converged_ for _ in range(30)
    )
    assert_recovered(model)


@pytest.mark.slow
def test_fit_with_measurement_cov_and_many_components():
    centers = 8.0 * np.indices((8, 8)).reshape(2, -1).T
    X, measurement_cov = add_measurement_errors(
        make_blobs(centers, sd=0.5, n=100)[0], "variances", 0.1, 3
    )
    model = fit_deconvolved(X, measurement_cov, 64)
    assert np.linalg.norm(model.means_ - centers[:, None], axis=2).min(axis=1).max() < 0.4
    assert abs(model.covariances_.diagonal(0, 1, 2).mean() - 0.25) < 0.02
