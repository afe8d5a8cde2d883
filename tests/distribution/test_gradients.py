"""Tests of `Mixture` under autograd, `torch.compile` and JAX transformations."""

import copy
import io

import numpy as np
import pytest
from scipy.special import softmax

from gmm_xp import Mixture, load

from ..support import assert_close, compute_log_density, parametrize_type, to_dense
from .test_mixture import COVARIANCES, MEANS, WEIGHTS, X, get_true_parameters, make_mixture

torch_only = pytest.mark.only("torch", "torch-cuda")
jax_only = pytest.mark.only("jax")
ROWS = X[:5]
METHODS = {
    "logpdf": lambda mixture, x: mixture.logpdf(x),
    "pdf": lambda mixture, x: 1e3 * mixture.pdf(x),
    "component_logpdf": lambda mixture, x: mixture.component_logpdf(x[None]),
    "predict_proba": lambda mixture, x: mixture.predict_proba(x[0]),
    "mahalanobis": lambda mixture, x: mixture.mahalanobis(x),
    "mean": lambda mixture, x: mixture.mean() * x,
    "covariance": lambda mixture, x: mixture.covariance() * x[0],
    "precisions_cholesky": lambda mixture, x: mixture.precisions_cholesky * x[0, 0],
    "marginal": lambda mixture, x: mixture.marginal([2, 0]).logpdf(x[:, :2]),
    "conditional": lambda mixture, x: mixture.conditional([3, 1], x[0, :2]).logpdf(x[:, 2:]),
    "regress_mean": lambda mixture, x: mixture.regress([3, 1], x[:, :2])[0],
    "regress_covariance": lambda mixture, x: mixture.regress([3, 1], x[:, :2])[1],
}


def get_inputs(covariance_type):
    return [WEIGHTS, MEANS, COVARIANCES[covariance_type], ROWS]


def make_loss(method, covariance_type):
    return lambda weights, means, covariances, x: (
        METHODS[method](Mixture(weights, means, covariances, covariance_type), x) ** 2
    ).sum()


def assert_gradients(loss, values, gradients):
    """Compare `gradients` with central differences in NumPy along random directions."""
    rng = np.random.default_rng(0)
    for i, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=values[i].shape)
        forward_loss, backward_loss = (
            loss(*values[:i], values[i] + offset, *values[i + 1 :]) for offset in (step, -step)
        )
        assert_close((gradient * step).sum() * 1e6, (forward_loss - backward_loss) / 2e-6, 1e-5)


@torch_only
@parametrize_type
@pytest.mark.parametrize("method", METHODS)
def test_mixture_torch_gradients_match_finite_differences(lib, method, covariance_type):
    loss, leaves = (
        make_loss(method, covariance_type),
        [lib(array).requires_grad_() for array in get_inputs(covariance_type)],
    )
    value = loss(*leaves)
    assert_close(lib.to_numpy(value), loss(*get_inputs(covariance_type)))
    gradients = lib.module.autograd.grad(value, leaves, materialize_grads=True)
    assert_gradients(loss, get_inputs(covariance_type), list(map(lib.to_numpy, gradients)))


@jax_only
@pytest.mark.parametrize(
    ("method", "covariance_type"),
    [*((method, "full") for method in METHODS), ("logpdf", "tied"), ("conditional", "spherical")],
)
def test_mixture_jax_gradients_match_finite_differences(lib, method, covariance_type):
    jax, loss = lib.module, make_loss(method, covariance_type)
    value, gradients = jax.jit(jax.value_and_grad(loss, range(4)))(
        *map(lib, get_inputs(covariance_type))
    )
    assert_close(value, loss(*get_inputs(covariance_type)))
    assert_gradients(loss, get_inputs(covariance_type), list(map(lib.to_numpy, gradients)))


@pytest.mark.only("torch", "torch-cuda", "jax")
@pytest.mark.parametrize("traced_index", range(4))
@pytest.mark.slow_on_jax
def test_regress_gradient_with_single_traced_input(lib, traced_index):
    loss = make_loss("regress_mean", "full")
    values = [WEIGHTS.tolist(), MEANS, COVARIANCES["full"], lib(ROWS)]
    grad = lib.module.grad if lib.name == "jax" else lib.module.func.grad
    values[traced_index] = lib(values[traced_index] if traced_index < 3 else ROWS)
    gradient = lib.to_numpy(grad(loss, traced_index)(*values))
    numpy_inputs = get_inputs("full")
    assert_gradients(
        lambda array: loss(*numpy_inputs[:traced_index], array, *numpy_inputs[traced_index + 1 :]),
        [numpy_inputs[traced_index]],
        [gradient],
    )


@torch_only
def test_mixture_tracks_optimizer_updates(lib):
    torch = lib.module
    means = torch.nn.Parameter(lib(np.zeros((1, 4))))
    mixture = Mixture([1.0], means, [1.0], "spherical")
    with torch.no_grad():
        snapshot = Mixture([1.0], means, [1.0], "spherical")
    optimizer = torch.optim.SGD([means], lr=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        (-mixture.logpdf(lib(X)).mean()).backward()
        optimizer.step()
    expected = compute_log_density(X, [1.0], X.mean(axis=0)[None], np.eye(4)[None])
    file = io.BytesIO()
    mixture.save(file)
    with torch.no_grad():
        assert_close(lib.to_numpy(mixture.logpdf(lib(X))), expected)
    for equivalent in (mixture, mixture.to("cpu"), load(io.BytesIO(file.getvalue()))):
        assert_close(equivalent.logpdf(X), expected)
    assert_close(lib.to_numpy(mixture.sample(10_000, 0)).mean(axis=0), X.mean(axis=0), 0.05)
    assert (lib.to_numpy(snapshot.means) == 0).all()
    assert mixture.to(means.device).logpdf(lib(X)).requires_grad
    copied_means, copied_mixture = copy.deepcopy((means, mixture))
    assert copied_mixture.means is copied_means


@torch_only
def test_mixture_validates_parameters_that_require_grad(lib):
    weights, means, covariances = (lib(array).requires_grad_() for array in get_inputs("diag")[:3])
    with pytest.raises(ValueError, match="sum to 1"):
        Mixture(2 * weights, means, covariances, "diag")
    with pytest.raises(ValueError, match="not positive definite"):
        Mixture(weights, means, -covariances, "diag")
    with pytest.raises(ValueError, match="covariances should have the shape"):
        lib.module.vmap(lambda mapped_means: Mixture(weights, mapped_means, covariances).mean())(
            means[None]
        )
    with pytest.raises(TypeError, match="needs the parameters' values"):
        lib.module.vmap(
            lambda mapped_means: Mixture(weights, mapped_means, covariances, "diag").sample(1)
        )(means[None])


@torch_only
def test_logpdf_gradient_is_finite_when_weight_underflows(lib):
    logits = lib([0.0, 0.0, -1000.0]).requires_grad_()
    Mixture(logits.softmax(0), MEANS, COVARIANCES["full"]).logpdf(lib(X)).sum().backward()
    two_component_mixture = Mixture([0.5, 0.5], MEANS[:2], COVARIANCES["full"][:2])
    assert_close(
        lib.to_numpy(logits.grad), [*(two_component_mixture.predict_proba(X) - 0.5).sum(axis=0), 0]
    )


@pytest.mark.only("torch", "torch-cuda", "jax")
def test_logpdf_under_vmap_with_per_row_parameters(lib, rng):
    weights, means = softmax(rng.normal(size=(5, 3)), axis=1), rng.normal(size=(5, 3, 4))
    covariances = COVARIANCES["full"] * rng.uniform(1, 2, (5, 1, 1, 1))
    values = weights, means, covariances, ROWS
    actual = lib.module.vmap(
        lambda row_weights, row_means, row_covariances, x: Mixture(
            row_weights, row_means, row_covariances
        ).logpdf(x)
    )(*map(lib, values))
    expected = [compute_log_density(x[None], *model)[0] for *model, x in zip(*values, strict=True)]
    assert_close(lib.to_numpy(actual), expected)


@torch_only
@parametrize_type
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_logpdf_compiles_without_graph_breaks(lib, covariance_type):
    torch, loss = lib.module, make_loss("logpdf", covariance_type)
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    named_mixture = Mixture(
        *map(lib, get_inputs(covariance_type)[:3]), covariance_type, feature_names=list("abcd")
    )
    for mixture in (named_mixture, make_mixture(np.asarray, covariance_type)):
        compiled = torch.compile(mixture.logpdf, **options)
        for rows in (X, ROWS):
            assert_close(
                lib.to_numpy(compiled(lib(rows))),
                compute_log_density(rows, *get_true_parameters(covariance_type)),
            )
    leaves = [lib(array).requires_grad_() for array in get_inputs(covariance_type)]
    gradients = torch.autograd.grad(torch.compile(loss, **options)(*leaves), leaves)
    assert_gradients(loss, get_inputs(covariance_type), list(map(lib.to_numpy, gradients)))


@torch_only
@pytest.mark.parametrize("method", ["conditional", "regress_covariance"])
# array_api_compat uses functools.lru_cache.
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a .functools.lru_cache")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_conditional_and_regress_compile_without_graph_breaks(lib, method):
    lib.module.compiler.reset()
    loss = make_loss(method, "full")
    compiled = lib.module.compile(loss, fullgraph=True, backend="eager")
    assert_close(lib.to_numpy(compiled(*map(lib, get_inputs("full")))), loss(*get_inputs("full")))


@jax_only
def test_mixture_is_jax_pytree(lib):
    jax = lib.module
    mixture = Mixture(*get_inputs("diag")[:3], "diag", feature_names=list("abcd"))
    assert [leaf.shape for leaf in jax.tree.leaves(mixture)] == [(3,), (3, 4), (3, 4)]
    assert_close(
        jax.jit(Mixture.logpdf)(mixture, X), compute_log_density(X, *get_true_parameters("diag"))
    )
    gradient = jax.grad(lambda tree: (tree.logpdf(ROWS) ** 2).sum())(mixture)
    gradient_leaves = [gradient.weights, gradient.means, gradient.covariances]
    assert_gradients(make_loss("logpdf", "diag"), get_inputs("diag"), gradient_leaves)
    doubled = jax.tree.map(lambda leaf: 2 * lib(leaf), mixture)
    expected = compute_log_density(
        X, WEIGHTS, 2 * MEANS, 2 * to_dense(COVARIANCES["diag"], "diag", 3, 4)
    )
    assert_close(lib.to_numpy(doubled.logpdf(lib(X))), expected)
    assert jax.jit(lambda tree: tree.marginal(["c"]))(doubled).feature_names == ("c",)
    stacked = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), mixture, doubled)
    assert_close(jax.vmap(lambda tree: tree.logpdf(X))(stacked)[1], expected)


@torch_only
@parametrize_type
def test_to_torch_matches_density_and_gradients(lib, covariance_type):
    distribution = make_mixture(lib, covariance_type).to_torch()
    assert isinstance(distribution, lib.module.distributions.MixtureSameFamily)
    assert (distribution.batch_shape, distribution.event_shape) == ((), (4,))
    assert_close(
        lib.to_numpy(distribution.log_prob(lib(X))),
        compute_log_density(X, *get_true_parameters(covariance_type)),
    )
    assert_close(make_mixture(np.asarray, covariance_type).to_torch().mean.numpy(), WEIGHTS @ MEANS)
    leaves = [lib(array).requires_grad_() for array in get_inputs(covariance_type)]
    value = (Mixture(*leaves[:3], covariance_type).to_torch().log_prob(leaves[3]) ** 2).sum()
    gradients = map(lib.to_numpy, lib.module.autograd.grad(value, leaves))
    assert_gradients(
        make_loss("logpdf", covariance_type), get_inputs(covariance_type), list(gradients)
    )
