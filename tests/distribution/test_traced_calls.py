"""Gradients of `statistics`, gradients at a weight of 0, and constants inside transformations."""

import numpy as np
import pytest

from gmm_xp import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureClassifier,
    Mixture,
)

from ..support import assert_close, make_overlapping

pytestmark = pytest.mark.only("torch", "torch-cuda", "jax")
WEIGHTS = np.array([0.2, 0.3, 0.5])
MEANS = make_overlapping(3, 3, seed=5, separation=1)
ROOTS = np.eye(3) + np.random.default_rng(1).normal(size=(3, 3, 3)) * 0.3
FULL = ROOTS @ ROOTS.mT
COVARIANCES = {
    "full": FULL,
    "tied": FULL[0],
    "diag": FULL.diagonal(0, 1, 2),
    "spherical": FULL[:, 0, 0],
    "factor": ROOTS[..., :2],
}
X = make_overlapping(8, 3, separation=1)
OUTPUTS = {
    "logpdf": lambda m, x: m.logpdf(x),
    "predict_proba": lambda m, x: m.predict_proba(x),
    "mean": lambda m, x: m.mean(),
    "covariance": lambda m, x: m.covariance(),
    "cdf": lambda m, x: m.marginal(0).cdf(x),
    "ppf": lambda m, x: m.marginal(0).ppf(0 * x[0, :1] + 0.3),
    "conditional": lambda m, x: m.conditional([0], x[0, :1]).logpdf(x[:, 1:]),
    "regress": lambda m, x: m.regress([0], x[:, :1])[1],
    "statistics": lambda m, x: m.statistics(x).counts,
}


def build_mixture(weights, means, covariances, kind):
    if kind == "factor":
        return Mixture.from_factors(weights, means, covariances, COVARIANCES["diag"])
    return Mixture(weights, means, covariances, kind)


def compute_gradients(lib, loss, *values):
    indices, leaves = tuple(range(len(values))), [lib(value) for value in values]
    if lib.name == "jax":
        gradients = lib.module.jit(lib.module.grad(loss, indices))(*leaves)
    else:
        leaves = [leaf.requires_grad_() for leaf in leaves]
        gradients = lib.module.autograd.grad(loss(*leaves), leaves)
    return [lib.to_numpy(gradient) for gradient in gradients]


@pytest.mark.parametrize("kind", COVARIANCES)
@pytest.mark.slow_on_jax
def test_statistics_gradient_matches_finite_differences(lib, rng, kind):
    def compute_loss(weights, means, covariances, rows, sample_weight):
        mixture = build_mixture(weights, means, covariances, kind)
        stats = sum(mixture.statistics(rows[s], sample_weight[s]) for s in (slice(3), slice(3, 8)))
        arrays = stats.counts, stats.means, stats.scatter
        return sum((array**2).sum() for array in arrays) + stats.log_likelihood

    values = [WEIGHTS, MEANS, COVARIANCES[kind], X, rng.uniform(1, 2, 8)]
    for i, gradient in enumerate(compute_gradients(lib, compute_loss, *values)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        upper, lower = (
            compute_loss(*values[:i], values[i] + s, *values[i + 1 :]) for s in (step, -step)
        )
        assert_close((gradient * step).sum() * 1e6, (upper - lower) / 2e-6, 1e-5)


def test_statistics_gradient_finite_with_empty_component(lib):
    def compute_loss(means):
        stats = Mixture(WEIGHTS, means, FULL).statistics(lib(X))
        return stats.means.sum() + stats.scatter.sum()

    for distance in (20.0, 1000.0):
        (gradient,) = compute_gradients(lib, compute_loss, MEANS + np.array([[0], [0], [distance]]))
        assert np.isfinite(gradient).all()


@pytest.mark.only("jax")
def test_statistics_returned_from_jit(lib):
    mixture = Mixture(WEIGHTS, MEANS, FULL)
    actual, expected = lib.module.jit(mixture.statistics)(lib(X)), mixture.statistics(X)
    assert_close(lib.to_numpy((actual + expected).scatter), 2 * expected.scatter)
    assert_close(actual.log_likelihood, expected.log_likelihood)


@pytest.mark.parametrize("method", OUTPUTS)
def test_gradient_at_zero_weight_matches_forward_difference(lib, method):
    def compute_loss(weights, rows):
        return ((OUTPUTS[method](Mixture(weights, MEANS, FULL), rows) + 1) ** 2).sum()

    weights, step = np.array([0.4, 0.6, 0.0]), np.array([0, 0, 1e-9])
    (gradient,) = compute_gradients(lib, lambda w: compute_loss(w, lib(X)), weights)
    expected = (compute_loss(weights + step, X) - compute_loss(weights, X)) / 1e-9
    assert_close(gradient[2], expected, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logpdf_gradient_finite_at_mean_of_distant_zero_weight_component(lib, dtype):
    def compute_loss(weights, means):
        return Mixture(weights, means, [1.0, 1.0], "spherical").logpdf(lib([1e3], dtype))

    gradients = compute_gradients(
        lib, compute_loss, np.array([1, 0], dtype), np.array([[0], [1e3]], dtype)
    )
    assert 1e15 < gradients[0][1] < np.inf
    assert_close(gradients[1], [[1e3], [0]], 1e-6)


def test_mahalanobis_gradient_finite_at_mean(lib):
    mixture = Mixture(WEIGHTS, MEANS, FULL)
    (gradient,) = compute_gradients(lib, lambda x: mixture.mahalanobis(x)[0], MEANS[0])
    assert_close(gradient, np.zeros(3))


@pytest.mark.parametrize("estimator", ["full", "factor", "bayesian", "classifier"])
@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_mixture_attribute_first_read_inside_transform(lib, estimator, transform):
    rows = make_overlapping(60, 3)
    model = {
        "full": GaussianMixture(),
        "factor": GaussianMixture(covariance_type="factor", n_factors=1),
        "bayesian": BayesianGaussianMixture(n_components=1),
        "classifier": GaussianMixtureClassifier(n_components=1),
    }[estimator].fit(rows, np.arange(60) % 2)
    model = model.to(lib.device_name)

    def compute_loss(row):
        mixture = model.mixtures_[0] if estimator == "classifier" else model.mixture_
        loss = mixture.logpdf(row) + mixture.logpdf(rows[0]).item()
        if estimator == "full" and transform == "grad":  # Torch's vmap rejects random draws
            loss += mixture.sample(2, 0).sum() + mixture.density_threshold(0.5)
            loss += mixture.statistics(rows).log_likelihood + mixture.marginal(0).logpdf(row[:1])
        return loss

    functions = lib.module if lib.name == "jax" else lib.module.func
    transformed = getattr(functions, transform)(compute_loss)
    argument = lib(X if transform == "vmap" else X[0])
    first, second = (lib.to_numpy(transformed(argument)) for _ in range(2))
    assert_close(first, second)
    expected = model.mixture_.to("cpu").logpdf(X)
    assert_close(lib.to_numpy(model.mixture_.logpdf(lib(X))), expected)


@pytest.mark.only("torch", "torch-cuda")
def test_statistics_rejects_negative_traced_sample_weight(lib):
    with pytest.raises(ValueError, match="sample_weight must not be negative"):
        Mixture(WEIGHTS, MEANS, FULL).statistics(X, lib(-np.ones(8)).requires_grad_())


@pytest.mark.only("torch", "torch-cuda")
@pytest.mark.parametrize("transform", ["jacrev", "jacfwd"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_score_samples_rejects_differentiated_rows(lib, transform):
    model = GaussianMixture().fit(lib(X))
    with pytest.raises(TypeError, match="mixture_"):
        getattr(lib.module.func, transform)(model.score_samples)(lib(X))
