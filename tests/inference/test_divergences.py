"""`kl_divergence` and `wasserstein_distance`, against quadrature and closed forms."""

import itertools

import numpy as np
import pytest
import scipy.linalg

from gmm_xp import GaussianMixture, Mixture, kl_divergence, wasserstein_distance

from ..distribution.random_mixtures import (
    assert_autograd_matches_differences,
    build_mixture,
    iterate_dense_parameters,
    make_parameters,
    parametrize_kind,
)
from ..support import assert_close, compute_log_density

DIVERGENCES = {
    "kl": lambda p, q: kl_divergence(p, q, 1000, random_state=0),
    "wasserstein": wasserstein_distance,
}
parametrize_divergence = pytest.mark.parametrize("compute", DIVERGENCES.values(), ids=DIVERGENCES)


def make_pair(lib, kinds, **sizes):
    """Return two mixtures, and the dense parameters of each."""
    pairs = [(kind, make_parameters(kind, seed=i, **sizes)) for i, kind in enumerate(kinds)]
    dense = [next(iterate_dense_parameters(*pair))[1] for pair in pairs]
    return [build_mixture(*pair, lib) for pair in pairs], dense


@parametrize_kind
def test_kl_divergence_matches_quadrature(lib, kind):
    mixtures, dense = make_pair(lib, (kind, "full"), d=2)
    grid = np.mgrid[-12:12:0.2, -12:12:0.2].reshape(2, -1).T
    log_p, log_q = (compute_log_density(grid, *parameters) for parameters in dense)
    actual = lib.to_numpy(kl_divergence(*mixtures, 30_000, random_state=0))
    assert_close(actual, 0.2**2 * np.exp(log_p) @ (log_p - log_q), 0.02)


@parametrize_kind
@pytest.mark.parametrize("other_kind", ["full", "diag", "factor"])
def test_kl_divergence_exact_for_gaussians(lib, kind, other_kind):
    mixtures, ((_, mean_p, cov_p), (_, mean_q, cov_q)) = make_pair(lib, (kind, other_kind), k=1)
    ratio, offset = np.linalg.solve(cov_q[0], cov_p[0]), (mean_p - mean_q)[0]
    expected = np.trace(ratio) - 4 - np.linalg.slogdet(ratio)[1]
    expected += offset @ np.linalg.solve(cov_q[0], offset)
    assert_close(lib.to_numpy(kl_divergence(*mixtures)), expected / 2)


@parametrize_kind
@pytest.mark.parametrize("other_kind", ["tied", "diag"])
def test_wasserstein_distance_matches_best_permutation(lib, kind, other_kind):
    pairs = [
        (name, make_parameters(name, k=4, seed=i)) for i, name in enumerate((kind, other_kind))
    ]
    for _, parameters in pairs:
        parameters[0] = np.full(4, 0.25)
    p, q = (next(iterate_dense_parameters(*pair))[1] for pair in pairs)
    costs = np.empty((4, 4))
    for i, j in np.ndindex(4, 4):
        cross_term = scipy.linalg.sqrtm(p[2][i] @ q[2][j]).real
        costs[i, j] = ((p[1][i] - q[1][j]) ** 2).sum() + np.trace(
            p[2][i] + q[2][j] - 2 * cross_term
        )
    expected = min(costs[range(4), order].mean() for order in itertools.permutations(range(4)))
    actual = wasserstein_distance(*(build_mixture(*pair, lib) for pair in pairs))
    assert_close(lib.to_numpy(actual), np.sqrt(expected))


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_wasserstein_distance_splits_weights_at_any_scale(scale):
    p = Mixture([0.5, 0.5], [[0.0], [3 * scale]], np.full(2, scale**2), "spherical")
    q = Mixture([0.2, 0.7, 0.1], scale * np.c_[[1.0, 2.0, 7.0]], [[scale**2]], "tied")
    expected = np.sqrt(0.2 * 1 + 0.3 * 4 + 0.4 * 1 + 0.1 * 16)
    assert_close(wasserstein_distance(p, q) / scale, expected)


def test_wasserstein_distance_with_small_distant_component():
    weights, means = [0.5, 0.5 - 1e-10, 1e-10], np.c_[[0.0, 1.0, 1e5]]
    p, q = (
        Mixture(weights, means, [[1.0]], "tied"),
        Mixture([0.5, 0.5], means[1::-1], [[1.0]], "tied"),
    )
    assert_close(wasserstein_distance(p, q), np.sqrt(1e-10) * (1e5 - 1), 1e-5)


@parametrize_kind
@parametrize_divergence
def test_divergence_from_itself_is_zero(kind, compute):
    mixture = build_mixture(kind, make_parameters(kind, k=6))
    assert 0 <= compute(mixture, mixture) < 1e-13


@pytest.mark.all_backends
@parametrize_divergence
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.slow_on_jax
def test_divergence_broadcasts_batches(lib, compute, k):
    p = build_mixture("full", make_parameters("full", ((), (2, 1), ()), k), lambda a: lib(a, "f4"))
    q = build_mixture("diag", make_parameters("diag", ((3,), (), (3,)), k, seed=1))
    actual = lib.to_numpy(compute(p, q))
    assert (actual.shape, actual.dtype) == ((2, 3), "float32")
    assert_close(actual[1, 2], lib.to_numpy(compute(p[1, 0], q[2])), 1e-5)


@pytest.mark.only("torch")  # on the CPU, float64 samples equal NumPy's
@parametrize_divergence
@pytest.mark.parametrize("kind", ["full", "diag"])
def test_divergence_gradient(lib, compute, kind):
    def compute_loss(*values):
        return compute(Mixture(*values[:3], kind), Mixture(*values[3:], kind))

    values = make_parameters(kind) + make_parameters(kind, k=2, seed=1)
    assert_autograd_matches_differences(lib, compute_loss, values)


@parametrize_divergence
def test_divergence_rejects_incompatible_mixtures(compute):
    parameters = make_parameters("full", ((3,), (), ()), d=2)
    batch = Mixture(*parameters, feature_names=["a", "b"])
    for other, message in (
        (batch.marginal(0), "same dimension"),
        (batch.marginal(["b", "a"]), "same feature_names"),
        (batch[:2], "don't broadcast"),
    ):
        with pytest.raises(ValueError, match=message):
            compute(batch, other)
    with pytest.raises(TypeError, match="Gaussian estimator, pass its mixture_"):
        compute(batch, GaussianMixture())


def test_divergence_rejects_excessive_sizes():
    mixture = Mixture(np.full(10**5, 1e-5), np.zeros((10**5, 1)), [[1.0]], "tied")
    with pytest.raises(ValueError, match="GB of memory"):
        wasserstein_distance(mixture, mixture)
    for n_samples in (0, 0.5, 10**12):
        with pytest.raises(ValueError, match="n_samples must be"):
            kl_divergence(mixture, mixture, n_samples)
