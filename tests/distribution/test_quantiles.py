"""Tests of `Mixture.cdf`, `ppf` and `density_threshold` against SciPy and Monte Carlo samples."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import chi2, multivariate_normal, norm

from gmm_xp import Mixture

from ..support import assert_close, parametrize_dtype

WEIGHTS, MEANS, STANDARD_DEVIATIONS = np.array([[0.2, 0.5, 0.3], [-3, 0, 4], [0.5, 1, 2]])
MIXTURE = Mixture(WEIGHTS, MEANS[:, None], STANDARD_DEVIATIONS**2, "V")


def compute_reference_cdf(x, function=norm.cdf):
    return function(np.asarray(x, float)[..., None], MEANS, STANDARD_DEVIATIONS) @ WEIGHTS


@pytest.mark.all_backends
@parametrize_dtype
def test_cdf_and_ppf_preserve_shape_dtype_and_backend(lib, dtype):
    x = np.linspace(-5, 7, 12).reshape(2, 3, 2)
    q = MIXTURE.cdf(lib(x, dtype))
    assert lib.to_numpy(q).dtype == dtype
    assert_close(lib.to_numpy(q), compute_reference_cdf(x), 1e-14 if dtype == "float64" else 1e-6)
    assert_close(lib.to_numpy(MIXTURE.ppf(q)), x, 1e-12 if dtype == "float64" else 1e-5)


def test_cdf_and_ppf_are_accurate_in_tails():
    q = np.array([1e-300, 1e-100, 1e-10])
    assert_close(compute_reference_cdf(MIXTURE.ppf(q)) / q, np.ones(3), 1e-10)
    assert_close(MIXTURE.cdf(MIXTURE.ppf(q)) / q, np.ones(3), 1e-10)
    assert compute_reference_cdf(MIXTURE.ppf(1 - 2.0**-50), norm.sf) * 2.0**50 == pytest.approx(
        1, rel=1e-10
    )


def test_cdf_and_ppf_with_limits_scalars_and_empty_or_large_arrays():
    assert MIXTURE.cdf([-np.inf, np.inf]).tolist() == [0, 1]
    assert MIXTURE.ppf([0, 1]).tolist() == [-np.inf, np.inf]
    assert isinstance(MIXTURE.cdf(1), float)
    assert MIXTURE.ppf(np.empty((0, 2))).shape == (0, 2)
    x = np.linspace(-5, 5, 200_000)  # more than one block
    assert_close(MIXTURE.cdf(x), compute_reference_cdf(x))


def test_ppf_with_narrow_distant_and_tied_components():
    multiscale = Mixture([0.5, 0.5, 0], [[0], [1e9], [5]], [1e-18, 1e6, 1], "spherical")
    assert multiscale.ppf(0.1) == pytest.approx(norm.ppf(0.2) * 1e-9, rel=1e-12, abs=0)
    assert multiscale.ppf(0.9) == pytest.approx(1e9 + norm.ppf(0.8) * 1e3, abs=1e-5)
    assert multiscale.cdf(multiscale.ppf(0.5)) == 0.5
    tied = Mixture([0.5, 0.5], [[-1], [1]], [[4]], "tied")
    assert tied.ppf(0.5) == pytest.approx(0, abs=1e-14)


def test_ppf_with_dask_is_lazy():
    q = pytest.importorskip("dask.array").linspace(0.1, 0.9, 6, chunks=4)
    assert_close(compute_reference_cdf(MIXTURE.ppf(q).compute()), q.compute())


@pytest.mark.only("torch")
def test_cdf_and_ppf_pass_gradcheck(lib):
    def compute_ppf_and_cdf(weights, means, variances, q):
        mixture = Mixture(weights / weights.sum(), means, variances, "spherical")
        return mixture.ppf(q), mixture.cdf(q)

    inputs = (WEIGHTS, MEANS[:, None], STANDARD_DEVIATIONS**2, [0.05, 0.5, 0.99])
    assert lib.module.autograd.gradcheck(
        compute_ppf_and_cdf, [lib(array).requires_grad_() for array in inputs]
    )


@pytest.mark.only("jax")
def test_ppf_gradient_under_jit(lib):
    gradient = lib.module.jit(lib.module.grad(MIXTURE.ppf))(0.3)
    assert float(gradient) == pytest.approx(1 / compute_reference_cdf(MIXTURE.ppf(0.3), norm.pdf))


@pytest.mark.parametrize("n_features", [1, 2, pytest.param(30, marks=pytest.mark.slow)])
def test_density_threshold_of_single_gaussian_matches_chi_squared(n_features):
    masses, covariance = np.array([0.01, 0.5, 0.95, 1 - 1e-9]), np.eye(n_features) + 0.5
    max_log_density = multivariate_normal(np.ones(n_features), covariance).logpdf(
        np.ones(n_features)
    )
    levels = Mixture([1], np.ones((1, n_features)), [covariance]).density_threshold(masses)
    assert_close(levels, max_log_density - chi2.ppf(masses, n_features) / 2, 1e-4)


@pytest.mark.slow
def test_density_threshold_with_one_feature_matches_integral():
    level = MIXTURE.density_threshold(0.999)
    bounds = [
        brentq(lambda x: np.log(compute_reference_cdf(x, norm.pdf)) - level, 0, bracket_limit)
        for bracket_limit in (-20, 20)
    ]
    assert 1 - np.diff(compute_reference_cdf(bounds))[0] == pytest.approx(0.001, rel=1e-3)


def test_density_threshold_region_contains_requested_mass(lib, rng):
    means, covariance_factors = rng.normal(size=(3, 4)), np.eye(4) + rng.normal(size=(3, 4, 4)) / 3
    labels = rng.choice(3, 400_000, p=WEIGHTS)
    draws = means[labels] + np.einsum(
        "nij,nj->ni", covariance_factors[labels], rng.normal(size=(400_000, 4))
    )
    mixture = Mixture(lib(WEIGHTS), lib(means), lib(covariance_factors @ covariance_factors.mT))
    levels = lib.to_numpy(mixture.density_threshold(lib([0.1, 0.5, 0.95])))
    coverage = (mixture.logpdf(draws) >= levels[:, None]).mean(axis=1)
    assert abs(coverage - [0.1, 0.5, 0.95]).max() < 0.003


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MIXTURE.ppf([0.5, 1.01]), "from 0 to 1"),
        (lambda: MIXTURE.ppf(np.nan), "from 0 to 1"),
        (lambda: MIXTURE.cdf([np.nan]), "NaN"),
        (lambda: MIXTURE.density_threshold(95), "between 0 and 1"),
        (lambda: Mixture([1], [[0, 0]], [1], "spherical").cdf(0), "one feature"),
        (lambda: Mixture([1], [[0, 0]], [1], "E"), "one feature"),
    ],
)
def test_cdf_ppf_and_density_threshold_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
