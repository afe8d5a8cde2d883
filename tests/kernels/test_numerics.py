"""Numerical stability on ill-conditioned and degenerate data."""

from contextlib import nullcontext

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.mixture import GaussianMixture as SklearnGaussianMixture

from gmm_xp import DegenerateFitWarning, GaussianMixture

from ..support import (
    COVARIANCE_TYPES,
    TRIANGLE,
    assert_close,
    compute_log_density,
    fit_unconverged,
    get_parameters,
    is_same_partition,
    make_blobs,
    make_overlapping,
    parametrize_dtype,
)


def assert_cluster_moments(lib, X, labels, covariance_type, features=slice(None), **settings):
    """For well-separated clusters, the maximum-likelihood estimate is their sample moments."""
    k = labels.max() + 1
    model = GaussianMixture(k, covariance_type=covariance_type, random_state=0, **settings).fit(
        lib(X)
    )
    predicted_labels = lib.to_numpy(model.predict(lib(X)))
    assert is_same_partition(predicted_labels, labels)
    clusters = [X[predicted_labels == j].astype(np.longdouble) for j in range(k)]
    expected = np.array([(cluster - cluster[0]).var(axis=0) for cluster in clusters], float)
    if covariance_type == "tied":
        expected[:] = np.bincount(predicted_labels) @ expected / len(X)
    if covariance_type == "spherical":
        expected[:] = expected.mean(axis=1, keepdims=True)
    variances = get_parameters(model, lib.to_numpy)[2].diagonal(0, 1, 2)
    np.testing.assert_allclose(variances[:, features], expected[:, features], rtol=0.01)
    return model


OFFSET_AND_SCALE_CASES = {
    "offset": ("f4", np.add(TRIANGLE, 1e5), 1),
    "timestamps": ("f8", np.add(TRIANGLE, 1.7e12), 1),
    "large separation": ("f4", [[-1e4, -1e4], [1e4, 1e4]], 1),
    "extreme separation": ("f8", [[-1e9, 0], [1e9, 0], [1e9, 1e4]], 1),
    "unequal variances": ("f4", [[0, 0], [1e4, 1e4]], [1e-3, 10]),
    "scale 1e-12": ("f4", np.multiply(TRIANGLE, 1e-12), 1e-12),
    "scale 1e17": ("f4", np.multiply(TRIANGLE, 1e17), 1e17),
    "scale 1e-100": ("f8", np.multiply(TRIANGLE, 1e-100), 1e-100),
}


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("n", [100, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", OFFSET_AND_SCALE_CASES)
def test_fit_with_extreme_offset_and_scale(lib, covariance_type, case, n):
    dtype, centers, std = OFFSET_AND_SCALE_CASES[case]
    X, labels = make_blobs(centers, std, n)
    X = X.astype(dtype)
    model = assert_cluster_moments(
        lib, X, labels, covariance_type, n_init="auto" if n < 1000 else 1
    )
    expected = compute_log_density(X[::50].astype(float), *get_parameters(model, lib.to_numpy))
    assert_close(lib.to_numpy(model.score_samples(lib(X[::50]))), expected, 1e-4)


@pytest.mark.only("jax")
@pytest.mark.parametrize("case", ["large separation", "collinear"])
@pytest.mark.slow_on_jax
def test_fit_on_jax_without_float64(lib, case):
    X, labels = make_blobs([[-1e4, 0], [1e4, 0]] if case == "large separation" else TRIANGLE)
    X = np.c_[X, X.sum(axis=1)] if case == "collinear" else X
    with lib.module.enable_x64(False):
        assert_cluster_moments(lib, X.astype("f4"), labels, "full", n_init=1)


@parametrize_dtype
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_fit_with_mixed_column_scales(lib, covariance_type, dtype):
    X, labels = make_blobs([[0, 0, 0], [0, 10, 10]])
    assert_cluster_moments(lib, (X * [1e6, 1, 1e-6]).astype(dtype), labels, covariance_type)


@parametrize_dtype
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
@pytest.mark.parametrize("separation", [1, 1000])
@pytest.mark.parametrize("column_type", ["constant", "sum", "copy"])
def test_fit_with_constant_or_collinear_column(
    lib, covariance_type, dtype, column_type, separation
):
    X, labels = make_blobs(np.multiply(TRIANGLE, separation))
    column = {"constant": np.full(len(X), 0.1), "sum": X.sum(axis=1), "copy": X[:, 0]}[column_type]
    model = assert_cluster_moments(
        lib, np.c_[X, column].astype(dtype), labels, covariance_type, slice(2)
    )
    assert np.isfinite(np.linalg.cholesky(get_parameters(model, lib.to_numpy)[2])).all()


@parametrize_dtype
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_fit_with_more_features_than_samples(lib, covariance_type, dtype):
    X, labels = make_blobs([np.zeros(40), np.full(40, 50.0)], 5, 20)
    assert_cluster_moments(lib, X.astype(dtype), labels, covariance_type)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_with_extreme_outlier_preserves_covariances(covariance_type):
    X, labels = make_blobs()
    with pytest.warns(DegenerateFitWarning) if covariance_type != "tied" else nullcontext():
        model = GaussianMixture(4, covariance_type=covariance_type, random_state=0).fit(
            np.r_[X, [[1e7, -1e7]]]
        )
    assert is_same_partition(model.predict(X), labels)
    assert get_parameters(model)[2].max() < 1.5


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@parametrize_dtype
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("fill_value", [pytest.param(1e12, marks=pytest.mark.slow), 9.96921e36])
@pytest.mark.parametrize("index", [np.s_[5, 1], np.s_[5], np.s_[5::20]], ids=str)
def test_fit_isolates_fill_values_in_one_component(covariance_type, dtype, fill_value, index):
    X, labels = make_blobs([[0, 0, 0], [8, 8, 8]])
    X[index] = fill_value
    labels[(fill_value == X).any(axis=1)] = 2
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X.astype(dtype))
    assert is_same_partition(model.predict(X.astype(dtype)), labels)
    assert get_parameters(model)[2].max() < 1.5


@parametrize_dtype
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("magnitude", [1e4, 1e12])
def test_fit_with_two_outliers_in_one_component_preserves_others(lib, rng, dtype, magnitude):
    X, labels = make_blobs([[0, 0, 0, 0], [8, 8, 8, 8]], n=300)
    rows = lib(np.r_[X, magnitude * rng.normal(size=(2, 4))], dtype)
    model = GaussianMixture(3, random_state=0).fit(rows)
    assert is_same_partition(lib.to_numpy(model.predict(rows)), np.r_[labels, 2, 2])
    assert np.sort(lib.to_numpy(model.covariances_).max(axis=(1, 2)))[1] < 1.5


@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
def test_fit_predict_separates_point_mass_from_distant_cluster(covariance_type):
    labels = np.arange(3).repeat(100)
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(300, 3))
        X = 12 * np.eye(3)[labels] + noise * (labels > 0)[:, None]
        with pytest.warns(DegenerateFitWarning):
            predicted_labels = GaussianMixture(
                3, covariance_type=covariance_type, random_state=seed
            ).fit_predict(X)
        assert is_same_partition(predicted_labels, labels)


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
def test_fit_with_fill_value_and_one_component():
    X = np.r_[make_overlapping(), [[9.96921e36] * 3]]
    model = GaussianMixture().fit(X)
    np.testing.assert_allclose(model.covariances_[0], np.cov(X.T, bias=True), rtol=1e-9)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@parametrize_dtype
@pytest.mark.parametrize("n_distinct", [1, 2])
def test_fit_with_more_components_than_distinct_rows(lib, covariance_type, dtype, n_distinct):
    X = np.repeat([[50.0, 60.0], [55.0, 70.0]][:n_distinct], 40, axis=0).astype(dtype)
    with pytest.warns(DegenerateFitWarning, match=r"Component \d") as caught:
        model = GaussianMixture(4, covariance_type=covariance_type, random_state=0).fit(lib(X))
    assert len(caught) == 1
    weights, means, _ = get_parameters(model, lib.to_numpy)
    assert_close(weights.sum(), 1.0, 1e-6)
    assert (means > 49).all()
    origin_score, nearby_score = lib.to_numpy(model.score_samples(lib([[0, 0], [50.1, 60]], dtype)))
    assert -np.inf < origin_score < nearby_score


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_warns_of_empty_component_and_keeps_mean_in_data_range(lib, covariance_type):
    X, labels = make_blobs([[50, 50], [70, 50]])
    model = GaussianMixture(
        3, covariance_type=covariance_type, reg_covar=1e-6, warm_start=True, random_state=0
    )
    model.fit(lib(make_blobs([[50, 50], [70, 50], [900, 900]])[0]))
    distant_index = lib.to_numpy(model.means_)[:, 0].argmax()
    with pytest.warns(DegenerateFitWarning, match=f"Component {distant_index} is empty") as caught:
        model.fit(lib(X))
    assert len(caught) == 1
    means = lib.to_numpy(model.means_)
    assert_close(means.clip(X.min(axis=0), X.max(axis=0)), means)
    assert is_same_partition(lib.to_numpy(model.predict(lib(X))), labels)


def test_fit_warns_and_regularizes_singular_data_with_zero_reg_covar(lib):
    X = np.tile(make_overlapping(d=1), 2)
    with pytest.warns(DegenerateFitWarning, match="reg_covar=0 left a covariance singular"):
        model = GaussianMixture(2, reg_covar=0, random_state=0).fit(lib(X))
    assert np.isfinite(model.score(lib(X)))


def test_fit_warns_of_point_mass_with_explicit_reg_covar():
    X, _ = make_blobs([[0, 0], [9, 9]], [1, 0])
    with pytest.warns(DegenerateFitWarning, match="Component 1 is a point mass.* 9 in column 0"):
        model = GaussianMixture(2, reg_covar=1e-6, means_init=[[0, 0], [9, 9]]).fit(X)
    assert_close(model.covariances_[1], 1e-6 * np.eye(2), 1e-12)


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.slow
def test_score_exceeds_sklearn_on_held_out_digits(covariance_type):
    X = np.random.default_rng(0).permutation(load_digits().data)
    model, sklearn_model = (
        estimator(10, covariance_type=covariance_type, random_state=0).fit(X[:1400])
        for estimator in (GaussianMixture, SklearnGaussianMixture)
    )
    assert model.score(X[1400:]) > sklearn_model.score(X[1400:])


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@parametrize_dtype
def test_predict_and_score_with_distant_rows(lib, covariance_type, dtype):
    X, _ = make_blobs([[-5, 0], [5, 0]])
    model = GaussianMixture(2, covariance_type=covariance_type, n_init=1, random_state=0).fit(
        lib(X, dtype)
    )
    X_distant = np.array(
        [[0, 1e4], [1e9, 1e9], [-1e25, 3], [np.finfo(dtype).max, 1], [5, 0]], dtype
    )
    responsibilities = lib.to_numpy(model.predict_proba(lib(X_distant)))
    assert_close(responsibilities.sum(axis=1), np.ones(5), 1e-6)
    assert (
        responsibilities[np.arange(5), lib.to_numpy(model.predict(lib(X_distant)))]
        == responsibilities.max(axis=1)
    ).all()
    scores = lib.to_numpy(model.score_samples(lib(X_distant)))
    assert_close(
        scores[[0, 1, 4]],
        compute_log_density(
            X_distant[[0, 1, 4]].astype(float), *get_parameters(model, lib.to_numpy)
        ),
        1e-5,
    )
    assert scores[3] == -np.inf
    assert model.score(lib(X_distant)) < -1e40


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e25), ("f4", 1e-25), ("f8", 1e200), ("f8", 1e-200)]
)
def test_fit_rejects_variances_outside_dtype_range(lib, covariance_type, dtype, scale):
    with pytest.raises(ValueError, match="Rescale X"):
        GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(
            lib(make_blobs()[0] * scale, dtype)
        )


@pytest.mark.parametrize("parameter_name", ["weights_init", "means_init", "precisions_init"])
def test_fit_preserves_partial_initial_parameters(lib, parameter_name):
    asymmetric_precision = np.array([[4, 1.0001], [1, 2]])
    value = {
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": TRIANGLE,
        "precisions_init": [asymmetric_precision] * 3,
    }[parameter_name]
    model = GaussianMixture(3, max_iter=0, random_state=0, **{parameter_name: lib(value)}).fit(
        lib(make_blobs()[0])
    )
    assert_close(lib.to_numpy(getattr(model, parameter_name.removesuffix("init"))), value, 1e-4)
    assert (model.n_iter_, model.converged_, model.lower_bounds_) == (0, False, [])
    assert is_same_partition(
        lib.to_numpy(model.set_params(max_iter=99).fit_predict(lib(make_blobs()[0]))),
        make_blobs()[1],
    )


def test_fit_step_from_distant_initialization_keeps_precision(lib):
    X = make_overlapping()
    settings = {"means_init": [[1e8] * 3], "weights_init": [1], "precisions_init": [np.eye(3)]}
    model = fit_unconverged(GaussianMixture(max_iter=1, **settings), lib(X))
    assert_close(lib.to_numpy(model.covariances_)[0], np.cov(X.T, bias=True), 1e-10)
