"""Each optimized kernel against the reference implementation, and that against SciPy."""

import numpy as np
import pytest
from scipy.special import softmax

from gmm_xp._backend import NUMPY, get_backend
from gmm_xp._distribution.predictor import RuntimeOptions
from gmm_xp._em.m_step import MaximumLikelihoodMStep
from gmm_xp._estimators.inputs import build_source, open_dataset
from gmm_xp._extensions.missing.kernels import (
    DenseMissingKernel,
    DiagonalMissingKernel,
    ExpandedDiagonalMissingKernel,
)
from gmm_xp._kernels import reference
from gmm_xp._kernels.blocked import BlockedFullKernel
from gmm_xp._kernels.centered import CenteredKernel
from gmm_xp._kernels.e_step import run_full_e_step
from gmm_xp._kernels.expanded import DiagonalKernel, FullKernel, SphericalKernel, TiedKernel
from gmm_xp._kernels.selection import KernelConfig
from gmm_xp._model.families import CovarianceFamily
from gmm_xp._model.parameters import MixtureParameters
from gmm_xp._preprocessing.column_profile import get_column_profile
from gmm_xp._regularization.optimism import compute_optimism
from gmm_xp._regularization.terms import Regularization

from ..support import (
    assert_close,
    compute_log_density,
    compute_log_joint,
    make_overlapping,
    to_dense,
)

KERNELS = {
    "full": [FullKernel, BlockedFullKernel, CenteredKernel, DenseMissingKernel],
    "tied": [TiedKernel, CenteredKernel, DenseMissingKernel],
    "diag": [DiagonalKernel, CenteredKernel, DiagonalMissingKernel, ExpandedDiagonalMissingKernel],
    "spherical": [SphericalKernel, DiagonalKernel, CenteredKernel],
}


def make_random_parameters(lib, covariance_type, X, rng, n_models=2, k=3):
    d = X.shape[1]
    roots = rng.normal(size=(n_models, 1 if covariance_type == "tied" else k, d, 2 * d))
    covariances = roots @ roots.mT / d
    if covariance_type in ("diag", "spherical"):
        variances = covariances.diagonal(0, 2, 3)
        covariances = (
            variances if covariance_type == "diag" else variances[..., :1].repeat(d, axis=2)
        )
    arrays = np.log(rng.dirichlet([5] * k, n_models)), rng.choice(X, (n_models, k)), covariances
    backend = get_backend(lib(X))
    with backend.apply_settings():
        return MixtureParameters.from_covariances(
            backend, CovarianceFamily.from_name(covariance_type).structure, *map(lib, arrays)
        )


@pytest.mark.parametrize("covariance_type", KERNELS)
def test_compute_reference_posterior_matches_scipy(rng, covariance_type):
    X = make_overlapping(50)
    model = make_random_parameters(np.asarray, covariance_type, X, rng, 1)
    parameters = np.exp(model.log_weights[0]), model.means[0]
    parameters += (
        to_dense(
            model.covariances[0],
            "diag" if covariance_type == "spherical" else covariance_type,
            3,
            3,
        ),
    )
    responsibilities, log_densities = reference.compute_reference_posterior(NUMPY, model, X)
    assert_close(log_densities[0], compute_log_density(X, *parameters))
    assert_close(responsibilities[0].T, softmax(compute_log_joint(X, *parameters), axis=1))


@pytest.mark.parametrize("d", [1, 4, 37])
@pytest.mark.parametrize(
    ("covariance_type", "kernel"),
    [
        (covariance_type, kernel)
        for covariance_type in KERNELS
        for kernel in KERNELS[covariance_type]
    ],
)
def test_run_full_e_step_matches_reference(lib, rng, covariance_type, kernel, d):
    X, weights = make_overlapping(200, d, separation=0.5), rng.random(200)
    model, weights = (
        make_random_parameters(lib, covariance_type, X, rng),
        lib(weights / weights.mean()),
    )
    with open_dataset(lib(X), build_source(lib(X), None), RuntimeOptions(), weights) as dataset:
        backend = dataset.backend
        actual = run_full_e_step(dataset, model, KernelConfig(kernel, backend.accumulation_dtype))
        expected = reference.run_reference_e_step(backend, model, lib(X), weights)
    assert_close(lib.to_numpy(actual.log_likelihood), lib.to_numpy(expected[1]))
    assert actual.statistics.structure == expected[0].structure
    for name in ("counts", "means", "scatter"):
        actual_value, expected_value = (
            lib.to_numpy(getattr(statistics, name))
            for statistics in (actual.statistics, expected[0])
        )
        if kernel is SphericalKernel and name == "scatter":
            actual_value, expected_value = actual_value.sum(axis=2), expected_value.sum(axis=2)
        assert_close(actual_value, expected_value)


def test_find_tied_values_width_matches_density_of_other_values(lib, rng):
    n = 3000
    flag, zero_inflated = rng.integers(2, size=n), rng.uniform(0, 4, n) * (np.arange(n) % 3 > 0)
    X = lib(np.c_[flag, zero_inflated, rng.normal(size=n), np.where(flag, 0.3, 0.6)])
    with open_dataset(X, build_source(X, None), RuntimeOptions()) as dataset:
        values, widths = (lib.to_numpy(a)[0] for a in get_column_profile(dataset).ties)
    assert_close(widths[[0, 3], :2], [[1, 1], [0.3, 0.3]])
    assert values[1, 0] == 0
    assert_close(widths[1], [1, 0, 0, 0], 0.1)  # (0, 1] has half as many rows as the value 0
    assert not widths[2].any()


@pytest.mark.parametrize(
    ("covariance_type", "n", "d"), [("full", 60, 4), ("full", 90, 20), ("diag", 40, 9)]
)
def test_compute_optimism_matches_leave_one_out(covariance_type, n, d):
    family, estimates, expected = CovarianceFamily.from_name(covariance_type), [], []

    def fit_gaussian(X):
        ones = np.ones((1, 1, d, d) if covariance_type == "full" else (1, 1, d))
        initial_model = MixtureParameters(
            family.structure, np.zeros((1, 1)), X[None, :1], ones, 0.1 + 0 * ones
        )
        statistics, _ = reference.run_reference_e_step(NUMPY, initial_model, X, np.ones(len(X)))
        return MaximumLikelihoodMStep(family).estimate_parameters(
            NUMPY, statistics, Regularization(), None
        ), statistics

    for seed in range(8):
        X = np.random.default_rng(seed).normal(size=(n, d))
        model, statistics = fit_gaussian(X)
        estimates.append(
            compute_optimism(NUMPY, family, model, statistics, None, np.ones(1)).item()
        )
        leave_one_out_models = (fit_gaussian(np.delete(X, i, axis=0))[0] for i in range(n))
        held_out_log_likelihood = sum(
            reference.compute_reference_posterior(NUMPY, fold_model, X[[i]])[1]
            for i, fold_model in enumerate(leave_one_out_models)
        )
        expected.append(
            reference.compute_reference_posterior(NUMPY, model, X)[1].sum()
            - held_out_log_likelihood.item()
        )
    assert abs(np.mean(estimates) / np.mean(expected) - 1) < 0.1
