"""`fixed`: parameters that keep their initial values."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import norm
from sklearn.datasets import load_iris

from gmm_xp import GaussianMixture
from gmm_xp._model.families import FAMILY_CODES

from ..support import assert_close, get_parameters, make_blobs, parametrize_type

IRIS, SPECIES = load_iris(return_X_y=True)


def count_parameters(model, X):
    return round((model.bic(X) - model.aic(X)) / (np.log(len(X)) - 2))


def test_fit_with_fixed_null_component_matches_scipy_minimize(lib, rng):
    z = np.r_[rng.normal(size=900), rng.normal(2.5, 1.3, 100)]

    def compute_loss(vector):
        weight, mean, std = expit(vector[0]), vector[1], np.exp(vector[2])
        return -np.log((1 - weight) * norm.pdf(z) + weight * norm.pdf(z, mean, std)).sum()

    optimum = minimize(compute_loss, [-2, 2, 0])
    model = GaussianMixture(
        2,
        covariance_type="spherical",
        means_init=[[0], [1]],
        precisions_init=[1, 1],
        fixed={"means": [0], "covariances": [0]},
    ).fit(lib(z[:, None]))
    assert (lib.to_numpy(model.means_)[0, 0], lib.to_numpy(model.covariances_)[0]) == (0, 1)
    assert abs(1000 * model.score(lib(z[:, None])) + optimum.fun) < 0.05
    assert_close(model.aic(lib(z[:, None])), 2 * optimum.fun + 2 * 3, 1e-4)


@pytest.mark.parametrize("code", FAMILY_CODES)
@pytest.mark.parametrize("parameter", ["weights", "means", "covariances"])
def test_fit_with_parameter_fixed_at_optimum_recovers_optimum(code, parameter):
    """Free components must take the family's shared parameters from the fixed component."""
    settings = {"covariance_type": code, "reg_covar": 0, "tol": 1e-7}
    unconstrained = GaussianMixture(3, **settings).fit(IRIS, labels_init=SPECIES)
    init_name = "precisions" if parameter == "covariances" else parameter
    settings |= {
        "fixed": {parameter: [1]},
        f"{init_name}_init": getattr(unconstrained, f"{init_name}_"),
    }
    model = GaussianMixture(3, **settings).fit(IRIS, labels_init=SPECIES)
    assert np.diff(model.lower_bounds_).min() > -1e-9
    assert abs(150 * (model.score(IRIS) - unconstrained.score(IRIS))) < 0.01
    i = ("weights", "means", "covariances").index(parameter)
    assert_close(get_parameters(model)[i][1], get_parameters(unconstrained)[i][1], 1e-12)
    parameter_counts = zip(code, (1, 3, 6), strict=True)  # volume, shape, orientation
    n_fixed = (1, 4, sum(size for letter, size in parameter_counts if letter != "I"))[i]
    assert count_parameters(model, IRIS) == count_parameters(unconstrained, IRIS) - n_fixed


@pytest.mark.parametrize("code", ["EII", "EVI", "VEI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"])
def test_fit_shares_volume_shape_and_orientation_with_fixed_covariance(code):
    diagonal_precisions = {"II": np.ones(3), "EI": np.tile([1, 2, 4, 8], (3, 1))}
    diagonal_precisions |= {"VI": diagonal_precisions["EI"]}
    dense_precisions = np.tile(np.linalg.inv(np.cov(IRIS.T)), (3, 1, 1))
    model = GaussianMixture(
        3,
        covariance_type=code,
        precisions_init=9 * diagonal_precisions.get(code[1:], dense_precisions),
        fixed={"covariances": [2]},
    ).fit(IRIS, labels_init=SPECIES)
    free_covariance, _, fixed_covariance = covariances = get_parameters(model)[2]
    volumes = np.linalg.det(covariances) ** 0.25
    shapes = np.linalg.eigvalsh(covariances) / volumes[:, None]
    assert np.allclose(volumes, volumes[2]) == (code[0] == "E")
    assert np.allclose(shapes, shapes[2]) == (code[1] != "V")
    assert np.allclose(free_covariance @ fixed_covariance, fixed_covariance @ free_covariance) == (
        code[2] != "V"
    )


@pytest.mark.parametrize("weights", [[0.6, 0.1, 0.3], [0.1, 0.3, 0.6]])
def test_fit_assigns_fixed_weights_to_clusters_of_matching_size(weights):
    X, true_labels = make_blobs(n=[30, 90, 180])
    model = GaussianMixture(3, weights_init=weights, fixed={"weights": True}, random_state=0)
    assert_close(np.bincount(model.fit_predict(X)) / len(true_labels), weights)
    assert_close(model.weights_, weights, 1e-15)
    assert count_parameters(model, X) == 15


@pytest.mark.parametrize("component", range(3))
def test_fit_assigns_fixed_variance_to_cluster_of_matching_variance(component):
    X, true_labels = make_blobs(sd=[1, 0.2, 1.5])
    settings = {"precisions_init": np.full((3, 2), 25), "fixed": {"covariances": [component]}}
    model = GaussianMixture(3, covariance_type="diag", random_state=0, **settings)
    assert (model.fit_predict(X)[true_labels == 1] == component).all()


def test_fit_splits_remaining_weight_between_free_components_and_noise():
    X = np.r_[make_blobs(n=[50, 30, 60])[0], 1e3 * np.c_[np.cos(range(10)), np.sin(range(10))]]
    settings = {"weights_init": [0.5, 0.25, 0.25], "fixed": {"weights": [0]}, "noise": True}
    model = GaussianMixture(3, means_init=[[0, 0], [12, 0], [0, 12]], **settings).fit(X)
    assert_close([*model.weights_, model.noise_weight_], [0.5, 0.15, 0.3, 0.05], 1e-3)
    assert count_parameters(model, X) == 17 + 2 - 1


@parametrize_type
@pytest.mark.parametrize("reg_covar", ["auto", "shrink", 0.5])
def test_fit_does_not_regularize_fixed_covariances(covariance_type, reg_covar):
    X = np.repeat([[0.0, 0], [9, 9]], 3, axis=0)
    identity_precisions = {
        "full": [np.eye(2)] * 2,
        "tied": np.eye(2),
        "diag": np.ones((2, 2)),
        "spherical": [1, 1],
    }
    settings = {
        "precisions_init": identity_precisions[covariance_type],
        "fixed": {"covariances": True},
    }
    model = GaussianMixture(
        2, covariance_type=covariance_type, reg_covar=reg_covar, **settings
    ).fit(X)
    assert_close(model.covariances_, np.array(identity_precisions[covariance_type]), 0)
    assert_close(model.means_, X[2:4])
    assert not model.shrinkage_.any()
    assert_close(model.to_sklearn().score(X), model.score(X))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed": {"means": True}}, "means_init is None"),
        ({"fixed": {"weights": [0]}}, "weights_init is None"),
        ({"fixed": {"covariances": [0]}}, "precisions_init is None"),
        ({"fixed": "means"}, "fixed must be None, or map"),
        ({"fixed": {"precisions": True}}, "fixed must be None, or map"),
        ({"fixed": {"means": [2]}}, "list of components from 0 to"),
        ({"fixed": {"means": [True, False]}}, "list of components from 0 to"),
        ({"fixed": {"means": 0}}, "list of components from 0 to"),
        ({"fixed": {"weights": [0]}, "weights_init": [1, 0], "noise": True}, "for the noise"),
        (
            {"fixed": {"covariances": True}, "precisions_init": [1, 2], "covariance_type": "EII"},
            "violate the equality constraints of covariance_type='EII'",
        ),
    ],
)
def test_fit_rejects_invalid_fixed_before_validating_input(settings, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(2, **settings).fit(np.full((10, 2), np.nan))


def test_fit_with_means_fixed_at_zero_gives_scale_mixture(lib, rng):
    z = np.r_[rng.normal(0, 0.5, 2000), rng.normal(0, 2, 1000)][:, None]
    model = GaussianMixture(2, means_init=[[0], [0]], fixed={"means": True}, random_state=0)
    deviations = np.sort(lib.to_numpy(model.fit(lib(z)).covariances_).ravel()) ** 0.5
    assert np.allclose(deviations, [0.5, 2], rtol=0.1)
    assert not lib.to_numpy(model.means_).any()


def test_fit_accepts_placeholder_means_init_for_free_components():
    means = np.zeros((3, 4))
    means[1] = IRIS[SPECIES == 2].mean(axis=0)
    model = GaussianMixture(3, means_init=means, fixed={"means": [1]}, random_state=0).fit(IRIS)
    assert (model.predict(IRIS) == np.array([0, 2, 1])[SPECIES]).mean() > 0.95


def test_fit_rejects_fixed_values_instead_of_component_indices():
    with pytest.raises(ValueError, match="list of components"):
        GaussianMixture(2, means_init=IRIS[:2], fixed={"means": {0: IRIS[5]}}).fit(IRIS)
