"""The noise volume and equal weights, as defined by mclust."""

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA

from gmm_xp import GaussianMixture

from ..support import assert_close, compute_log_joint, get_parameters, make_blobs


def compute_log_volume(X):
    return np.log(np.ptp(X, axis=0)).sum()


def fit_log_volume(X, sample_weight=None, **settings):
    """Recover log V from the density of a distant row, which is noise weight / V."""
    model = GaussianMixture(noise=True, n_init=1, random_state=0, **settings)
    model = model.fit(X, sample_weight=sample_weight).to("cpu")
    return np.log(model.noise_weight_) - model.score_samples(np.full((1, X.shape[1]), 1e5))[0]


@pytest.mark.parametrize("load_data", [load_iris, load_breast_cancer])
def test_noise_volume_is_principal_box_if_smaller(lib, load_data):
    X = load_data().data
    assert_close(fit_log_volume(lib(X)), compute_log_volume(PCA().fit_transform(X)), 1e-5)


def test_noise_volume_is_axis_aligned_box_if_smaller(rng):
    X = rng.random((500, 3))
    assert_close(fit_log_volume(X), compute_log_volume(X))


def test_noise_volume_is_axis_aligned_for_diagonal_covariances():
    X = load_iris().data
    assert_close(fit_log_volume(X, covariance_type="diag"), compute_log_volume(X))


def test_noise_volume_treats_weights_as_repeated_rows(rng):
    X, counts = load_iris().data, rng.integers(0, 4, 150)
    assert_close(fit_log_volume(X, counts), fit_log_volume(np.repeat(X, counts, axis=0)))


def test_noise_volume_is_continuous_in_missing_values(rng):
    X = load_iris().data
    rows = X.copy()
    rows[70, 1] = np.nan
    assert abs(fit_log_volume(rows, missing="marginalize") - fit_log_volume(X)) < 0.05
    rows[np.arange(150), rng.integers(4, size=150)] = np.nan
    expected = np.log(np.nanmax(rows, axis=0) - np.nanmin(rows, axis=0)).sum()
    assert_close(fit_log_volume(rows, missing="marginalize"), expected)


@pytest.mark.parametrize(("n", "d"), [(12, 10), (40, 10), (60, 30)])
def test_noise_takes_no_row_of_small_clean_clusters(n, d):
    X, _ = make_blobs([[0] * d, [5] * d], n=n // 2)
    assert GaussianMixture(2, noise=True, random_state=0).fit(X).predict(X).min() == 0


@pytest.mark.parametrize("proportions", [[0.5, 0.5], [0.7, 0.3]])
def test_fixed_weights_that_sum_to_one_leave_noise_weight_free(lib, proportions, rng):
    X = np.r_[make_blobs([[0, 0], [9, 0]], n=[250, 150])[0], rng.uniform(-20, 20, (100, 2))]
    settings = {"n_components": 2, "noise": 1 / 1600, "tol": 1e-10, "n_init": 1, "random_state": 0}
    model = GaussianMixture(weights_init=proportions, fixed={"weights": True}, **settings)
    model = model.fit(lib(X)).to("cpu")
    assert_close(model.weights_, np.multiply(proportions, 1 - model.noise_weight_))
    # At the maximum, the noise weight equals its mean responsibility.
    log_noise = np.log(model.noise_weight_ / 1600)
    log_gaussians = logsumexp(compute_log_joint(X, *get_parameters(model)), axis=1)
    responsibilities = np.exp(log_noise - np.logaddexp(log_noise, log_gaussians))
    assert_close(model.noise_weight_, responsibilities.mean(), 1e-5)
    assert abs(model.noise_weight_ - 0.2) < 0.03
    assert_close((model.aic(X) + 2 * len(X) * model.score(X)) / 2, 2 * 5 + 2)
