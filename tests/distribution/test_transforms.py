"""`affine_transform` and `decision_boundaries`."""

import numpy as np
import pytest
from scipy.stats import norm

from gmm_xp import Mixture

from ..support import assert_close, compute_log_density
from .random_mixtures import (
    assert_autograd_matches_differences,
    build_mixture,
    iterate_dense_parameters,
    make_parameters,
    parametrize_kind,
)

MATRIX, OFFSET = np.random.default_rng(2).normal(size=(2, 4)), np.array([1.0, -2.0])


@parametrize_kind
@pytest.mark.parametrize("shapes", [((), (), ()), ((), (5,), (2, 1))])
def test_affine_transform_matches_formula(lib, kind, shapes):
    parameters, row = make_parameters(kind, shapes), np.array([0.5, -1.0])
    transformed = build_mixture(kind, parameters, lib).affine_transform(lib(MATRIX), OFFSET)
    assert transformed.covariance_type == ("tied" if kind == "tied" else "full")
    actual = lib.to_numpy(transformed.logpdf(lib(row)))
    for index, (weights, means, covariances) in iterate_dense_parameters(kind, parameters):
        expected = weights, means @ MATRIX.T + OFFSET, MATRIX @ covariances @ MATRIX.T
        assert_close(actual[index], compute_log_density(row[None], *expected)[0])


def test_affine_transform_changes_units_by_any_factor():
    mixture, scales = build_mixture("full", make_parameters("full")), np.array([1e-20, 1, 1e20, -1])
    row = np.ones(4)
    assert_close(mixture.affine_transform(np.diag(scales)).logpdf(scales), mixture.logpdf(row))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MATRIX.T,), r"shape \(m, 4\)"),
        ((2.0,), r"shape \(m, 4\)"),
        ((MATRIX, [1, 2, 3]), r"offset should have the shape \(2,\)"),
        ((MATRIX, np.nan), "offset contains NaN"),
        ((MATRIX[[0, 1, 0]],), "3 rows and rank 2"),
        ((np.zeros(4),), "rank 0"),
        ((1e200 * MATRIX,), "covariances"),
    ],
)
def test_affine_transform_rejects_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_mixture("full", make_parameters("full")).affine_transform(*arguments)


@pytest.mark.only("torch", "torch-cuda")
@parametrize_kind
def test_affine_transform_gradient(lib, kind):
    def compute_loss(matrix, offset, *parameters):
        return build_mixture(kind, parameters).affine_transform(matrix, offset).logpdf(2 * offset)

    assert_autograd_matches_differences(lib, compute_loss, [MATRIX, OFFSET, *make_parameters(kind)])


@pytest.mark.parametrize("seed", range(20))
def test_decision_boundaries_match_grid(seed):
    rng, k = np.random.default_rng(seed), 1 + seed % 10
    weights, means, stds = rng.dirichlet(np.ones(k)), rng.normal(0, 3, k), rng.lognormal(size=k)
    boundaries = Mixture(weights, means[:, None], stds**2, "spherical").decision_boundaries()
    grid = np.linspace(-40, 40, 20_001)
    labels = (np.log(weights) + norm.logpdf(grid[:, None], means, stds)).argmax(axis=1)
    expected = grid[np.flatnonzero(np.diff(labels))] + 0.002
    np.testing.assert_allclose(boundaries[abs(boundaries) < 40], expected, rtol=0, atol=0.0021)
    log_joint = np.sort(np.log(weights) + norm.logpdf(boundaries[:, None], means, stds))
    assert_close(log_joint[:, -1], log_joint[:, -min(k, 2)])


@pytest.mark.all_backends
@pytest.mark.parametrize(
    ("weights", "means", "variances", "expected"),
    [
        ([0.2, 0.8], [1e9 + 2, 1e9], [1, 1], [1e9 + 1 + np.log(2)]),
        ([0.5, 0.5], [0, 0], [1, 4], np.array([-1, 1]) * np.sqrt(8 / 3 * np.log(2))),
        ([0.5, 0.5], [0, 0], [1, 1], []),
        ([0.01, 0.99], [0, 0], [1, 4], []),
        ([0.5, 0, 0.5], [0, 1, 2], [1, 9, 1], [1]),
        ([0.3, 0.3, 0.4], [0, 0, 2], [1, 1, 1], [1 + np.log(0.75) / 2]),
    ],
)
def test_decision_boundaries_closed_form(lib, weights, means, variances, expected):
    mixture = Mixture(weights, lib(np.c_[means], float), variances, "spherical")
    assert_close(lib.to_numpy(mixture.decision_boundaries()), expected, 1e-14)


@pytest.mark.only("torch", "torch-cuda")
@pytest.mark.parametrize("kind", ["full", "tied"])
def test_decision_boundaries_gradient(lib, kind):
    def compute_loss(*parameters):
        return build_mixture(kind, parameters).decision_boundaries().sum()

    assert_autograd_matches_differences(lib, compute_loss, make_parameters(kind, d=1))


def test_decision_boundaries_rejects_several_features_or_mixtures():
    batch = build_mixture("full", make_parameters("full", ((2,), (), ())))
    with pytest.raises(ValueError, match="one feature"):
        batch[0].decision_boundaries()
    with pytest.raises(ValueError, match="single mixture"):
        batch.marginal(0).decision_boundaries()
