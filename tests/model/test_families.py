"""The fourteen covariance families."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gmm_xp import GaussianMixture

from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    get_parameters,
    make_overlapping,
)

# Log-likelihoods and parameter counts of mclust 6.0.0 on the iris data, initialized with PARTITION.
PARTITION = np.array(
    list(
        "11111111111111111111111111111111111111111111111111"
        "00200000000000000000000000020000000000000000000000"
        "20222202222220022220202022002222202222022202220220"
    ),
    int,
)
MCLUST = {
    "EII": (-401.8022, 15),
    "VII": (-384.3141, 17),
    "EEI": (-361.4255, 18),
    "VEI": (-339.4687, 20),
    "EVI": (-338.7888, 24),
    "VVI": (-307.1776, 26),
    "EEE": (-256.3540, 24),
    "VEE": (-237.5602, 26),
    "EVE": (-234.1402, 30),
    "VVE": (-215.2409, 32),
    "EEV": (-214.8504, 36),
    "VEV": (-186.0733, 38),
    "EVV": (-205.5359, 42),
    "VVV": (-180.1855, 44),
}
parametrize_code = pytest.mark.parametrize("code", MCLUST)


@parametrize_code
def test_fit_on_iris_matches_mclust_log_likelihood(lib, code):
    X = lib(load_iris().data)
    model = GaussianMixture(3, covariance_type=code, tol=1e-9).fit(X, labels_init=PARTITION)
    expected, n_parameters = MCLUST[code]
    difference = 150 * model.score(X) - expected
    assert difference > -0.01
    assert difference < 0.01 or code == "VVE"  # for VVE, mclust stops below the maximum
    assert_close((model.bic(X) - model.aic(X)) / (np.log(150) - 2), n_parameters)


@parametrize_code
@pytest.mark.parametrize("d", [2, 5])
def test_fit_covariances_satisfy_family_constraints(code, d):
    model = GaussianMixture(3, covariance_type=code.lower(), reg_covar=0.05, random_state=0).fit(
        make_overlapping(d=d)
    )
    shape = {"II": (3,), "EI": (3, d), "VI": (3, d)}.get(
        code[1:], (d, d) if code == "EEE" else (3, d, d)
    )
    assert model.covariances_.shape == model.precisions_cholesky_.shape == shape
    covariances = get_parameters(model)[2]
    volumes = np.linalg.det(covariances) ** (1 / d)
    shapes = np.linalg.eigvalsh(covariances) / volumes[:, None]
    common_axes = all(np.allclose(a @ b, b @ a) for a in covariances for b in covariances)
    assert np.allclose(volumes, volumes[0]) == (code[0] == "E")
    assert np.allclose(shapes, shapes[0]) == (code[1] != "V")
    assert np.allclose(shapes, 1) == (code[1] == "I")
    assert common_axes == (code[2] != "V")


@pytest.mark.parametrize(
    ("code", "name"), [("VII", "spherical"), ("VVI", "diag"), ("EEE", "tied"), ("VVV", "full")]
)
def test_fit_with_family_code_matches_named_covariance_type(code, name):
    actual, expected = (
        GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(make_overlapping())
        for covariance_type in (code, name)
    )
    assert_same_fit(actual, expected, 0)


@parametrize_code
def test_fit_family_treats_weights_as_row_counts(code, rng):
    X, counts, labels = make_overlapping(), rng.integers(0, 4, 400), rng.integers(3, size=400)
    weighted, repeated = (
        GaussianMixture(3, covariance_type=code, tol=0, max_iter=5) for _ in range(2)
    )
    fit_unconverged(weighted, X, sample_weight=counts, labels_init=labels)
    assert_same_fit(
        weighted,
        fit_unconverged(
            repeated, np.repeat(X, counts, axis=0), labels_init=np.repeat(labels, counts)
        ),
    )


@pytest.mark.only("jax")
@pytest.mark.parametrize("code", ["VEI", "VVE", "VEV", "EVV"])
@pytest.mark.slow_on_jax
def test_fit_iterative_families_on_jax_matches_numpy(lib, code):
    X = load_iris().data
    actual, expected = (
        fit_unconverged(
            GaussianMixture(3, covariance_type=code, tol=0, max_iter=3), data, labels_init=PARTITION
        )
        for data in (lib(X), X)
    )
    assert_same_fit(actual, expected, to_numpy=lib.to_numpy)


@pytest.mark.parametrize("code", ["EEV", "VEV", "EVE", "VVE"])
def test_fit_estimates_orientation_with_very_different_feature_scales(code):
    X = load_iris().data * [1e-8, 1, 1e8, 1]
    model, tied_model = (
        GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
        for covariance_type in (code, "EEE")
    )
    assert model.score(X) > tied_model.score(X)


@pytest.mark.parametrize(("code", "equivalent_type"), [("E", "tied"), ("V", "full")])
def test_fit_with_univariate_family_codes(code, equivalent_type):
    x = np.random.default_rng(0).normal([0, 9], [1, 2], (200, 2)).reshape(-1, 1)
    model, reference = (
        GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(x)
        for covariance_type in (code, equivalent_type)
    )
    assert model.bic(x) == pytest.approx(reference.bic(x), abs=0.01)
    with pytest.raises(ValueError, match=f"'{code}' is for one feature, but there are 2"):
        model.fit(np.c_[x, x**2])
