"""Unaccelerated EM, compared with scikit-learn and SciPy, and across backends."""

import numpy as np
import pytest
from sklearn import mixture

from gmm_xp import GaussianMixture

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    assert_same_fit,
    compute_log_density,
    fit_unconverged,
    get_parameters,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    parametrize_dtype,
)


@pytest.mark.all_backends
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_attributes_and_methods_match_sklearn(lib, covariance_type):
    X = make_overlapping()
    settings = make_initial_settings(X, 3, covariance_type) | {"tol": 1e-4, "max_iter": 200}
    expected = mixture.GaussianMixture(**settings).fit(X)
    model = GaussianMixture(**settings).fit(lib(X))
    assert_same_fit(model, expected, to_numpy=lib.to_numpy)
    assert (model.n_iter_, model.converged_) == (expected.n_iter_, True)
    assert_close(model.lower_bounds_, expected.lower_bounds_)
    assert model.lower_bound_ == model.lower_bounds_[-1]
    for name in ("predict", "predict_proba", "score_samples"):
        assert_close(lib.to_numpy(getattr(model, name)(lib(X))), getattr(expected, name)(X))
    for name in ("score", "aic", "bic"):
        value = getattr(model, name)(lib(X))
        assert type(value) is float
        assert_close(value, getattr(expected, name)(X))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(
    ("n", "d", "k", "separation"),
    [
        (300, 1, 2, 2),
        (300, 2, 1, 2),
        (900, 7, 5, 1),
        (900, 12, 2, 1),
        (2500, 40, 3, 0.2),
        pytest.param(2500, 70, 4, 3, marks=pytest.mark.slow),
        pytest.param(40_000, 4, 20, 2, marks=pytest.mark.slow),
    ],
)
def test_fit_matches_sklearn_across_shapes(lib, covariance_type, n, d, k, separation):
    X = make_overlapping(n, d, k, separation=separation)
    settings = make_initial_settings(X, k, covariance_type, 3)
    expected = fit_unconverged(mixture.GaussianMixture(**settings), X)
    model = fit_unconverged(GaussianMixture(**settings), lib(X))
    assert_same_fit(model, expected, to_numpy=lib.to_numpy)
    assert_close(lib.to_numpy(model.score_samples(lib(X))), expected.score_samples(X))
    assert_close(lib.to_numpy(model.predict(lib(X))), expected.predict(X))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_auto_reg_covar_adds_nothing_to_well_conditioned_data(covariance_type):
    X = make_overlapping(600, 5)
    expected = fit_unconverged(
        mixture.GaussianMixture(**make_initial_settings(X, 3, covariance_type) | {"reg_covar": 0}),
        X,
    )
    assert_same_fit(
        fit_unconverged(
            GaussianMixture(**make_initial_settings(X, 3, covariance_type) | {"reg_covar": "auto"}),
            X,
        ),
        expected,
        1e-10,
    )


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@parametrize_dtype
def test_score_samples_matches_scipy(lib, covariance_type, dtype):
    X = make_overlapping(30_000).astype(dtype)
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X, 3, covariance_type)), lib(X))
    actual = lib.to_numpy(model.score_samples(lib(X)))
    assert actual.dtype == lib.to_numpy(model.means_).dtype == dtype
    assert_close(
        actual,
        compute_log_density(X, *get_parameters(model, lib.to_numpy)),
        1e-10 if dtype == "float64" else 2e-5,
    )


@pytest.mark.all_backends
@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random"])
def test_fit_initialization_is_independent_of_backend(lib, init_params):
    X = make_overlapping(6000).round(1)
    model = GaussianMixture(4, init_params=init_params, max_iter=0, random_state=3)
    expected = model.fit(X).means_
    assert_close(lib.to_numpy(model.fit(lib(X)).means_), expected)


@pytest.mark.all_backends
def test_fit_with_defaults_is_independent_of_backend(lib):
    X = make_overlapping()
    expected = GaussianMixture(3, random_state=0).fit(X)
    assert_same_fit(GaussianMixture(3, random_state=0).fit(lib(X)), expected, 1e-7, lib.to_numpy)


def test_fit_reg_covar_is_minimum_for_diagonal_and_additive_for_dense(lib, rng):
    X = rng.normal(size=(500, 2)) * [0.1, 2]
    low_variance, high_variance = X.var(axis=0)

    def fit_covariances(covariance_type):
        return lib.to_numpy(
            GaussianMixture(covariance_type=covariance_type, reg_covar=0.5).fit(lib(X)).covariances_
        )

    assert low_variance < 0.5 < high_variance
    assert_close(fit_covariances("diag"), [[0.5, high_variance]])
    assert_close(fit_covariances("spherical"), [(0.5 + high_variance) / 2])
    assert_close(fit_covariances("tied"), np.cov(X.T, bias=True) + 0.5 * np.eye(2))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_warm_start_resumes_from_previous_fit(lib, covariance_type):
    X = make_overlapping()
    model = GaussianMixture(**make_initial_settings(X, 3, covariance_type, 2), warm_start=True)
    for _ in range(3):
        fit_unconverged(model, lib(X))
    assert_same_fit(
        model,
        fit_unconverged(GaussianMixture(**make_initial_settings(X, 3, covariance_type, 6)), X),
        to_numpy=lib.to_numpy,
    )


def test_fit_n_init_keeps_highest_lower_bound():
    X = make_overlapping(500, 2, 8)
    lower_bounds = [
        GaussianMixture(8, n_init=n_init, tol=1e-4, init_params="random", random_state=0)
        .fit(X)
        .lower_bound_
        for n_init in (1, 4, 16)
    ]
    assert np.diff(lower_bounds).min() > -1e-13  # rounding error depends on the batch size
    assert lower_bounds[2] > lower_bounds[0] + 1e-3


@pytest.mark.parametrize("init_params", ["k-means++", "random", "random_from_data"])
def test_fit_initial_means_are_distinct_rows(lib, init_params):
    X = (
        np.repeat(make_overlapping(6), 20, axis=0)
        if init_params != "k-means++"
        else make_overlapping(60)
    )
    model = GaussianMixture(5, init_params=init_params, reg_covar=0, max_iter=0, random_state=0)
    model.fit(lib(X))
    weights, means, covariances = get_parameters(model, lib.to_numpy)
    assert len(np.unique(means, axis=0)) == 5
    assert all((mean == X).all(axis=1).any() for mean in means)
    if init_params != "k-means++":
        assert_close(weights, np.full(5, 0.2))
        assert_close(covariances[0], np.cov(X.T, bias=True))


def test_fit_kmeans_initialization_uses_cluster_means(lib):
    X, labels = make_blobs()
    model = GaussianMixture(3, max_iter=0, random_state=0).fit(lib(X))
    actual = lib.to_numpy(model.means_)[lib.to_numpy(model.predict(lib(X)))[::100]]
    assert_close(actual, [X[labels == j].mean(axis=0) for j in range(3)])


def test_fit_labels_init_uses_partition_moments(lib, rng):
    X, labels = make_overlapping(), rng.integers(3, size=400)
    model = GaussianMixture(3, max_iter=0).fit(lib(X), labels_init=lib(labels))
    assert_close(lib.to_numpy(model.weights_), np.bincount(labels) / 400)
    assert_close(
        lib.to_numpy(model.covariances_), [np.cov(X[labels == j].T, bias=True) for j in range(3)]
    )


@pytest.mark.all_backends
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_sample_matches_sklearn_format_and_model_moments(lib, covariance_type):
    X = make_overlapping()
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type), random_state=0), lib(X)
    )
    samples, components = map(lib.to_numpy, model.sample(90_000))
    assert (np.diff(components) >= 0).all()
    for j, (weight, mean, covariance) in enumerate(
        zip(*get_parameters(model, lib.to_numpy), strict=True)
    ):
        assert abs(np.mean(components == j) - weight) < 0.01
        assert_close(samples[components == j].mean(axis=0), mean, 0.04)
        assert_close(np.cov(samples[components == j].T), covariance, 0.06)
    assert (lib.to_numpy(model.sample(90_000)[0]) == samples).all()
