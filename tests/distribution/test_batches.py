"""Batches of mixtures, against SciPy and textbook formulas for each mixture."""

import io
import pickle

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from gmm_xp import Mixture, load
from gmm_xp._distribution import blocks

from ..support import assert_close, compute_log_joint, measure_peak_bytes
from .random_mixtures import (
    assert_autograd_matches_differences,
    build_mixture,
    iterate_dense_parameters,
    make_parameters,
    parametrize_kind,
)

BATCH_SHAPES = {
    "all": ((2, 5), (2, 5), (2, 5)),
    "shared covariances": ((2, 5), (2, 5), ()),
    "only weights": ((2, 5), (), ()),
    "outer": ((), (5,), (2, 1)),
}
parametrize_shapes = pytest.mark.parametrize("shapes", BATCH_SHAPES.values(), ids=BATCH_SHAPES)
X = np.random.default_rng(1).normal(size=(3, 2, 5, 4))


@pytest.fixture(params=[2**17, 50], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", request.param)


def compute_moments(weights, means, covariances):
    mean = weights @ means
    second_moments = covariances + means[:, :, None] * means[:, None, :]
    return mean, np.tensordot(weights, second_moments, 1) - np.outer(mean, mean)


def condition_on_first_features(weights, means, covariances, row):
    c = len(row)
    slopes = covariances[:, c:, :c] @ np.linalg.inv(covariances[:, :c, :c])
    return (
        softmax(compute_log_joint(row[None], weights, means[:, :c], covariances[:, :c, :c])[0]),
        means[:, c:] + (slopes @ (row - means[:, :c])[..., None])[..., 0],
        covariances[:, c:, c:] - slopes @ covariances[:, :c, c:],
    )


@parametrize_kind
@parametrize_shapes
def test_row_outputs_match_scipy(lib, kind, shapes, block_size):
    parameters = make_parameters(kind, shapes)
    batch = build_mixture(kind, parameters, lib)
    assert batch.batch_shape == (2, 5)
    logpdf, probabilities, components, distances = (
        lib.to_numpy(method(lib(X)))
        for method in (batch.logpdf, batch.predict_proba, batch.component_logpdf, batch.mahalanobis)
    )
    for index, (weights, means, covariances) in iterate_dense_parameters(kind, parameters):
        key = (slice(None), *index)
        log_joint = compute_log_joint(X[key], weights, means, covariances)
        assert_close(logpdf[key], logsumexp(log_joint, axis=1))
        assert_close(probabilities[key], softmax(log_joint, axis=1))
        assert_close(components[key], log_joint - np.log(weights))
        log_determinants = np.linalg.slogdet(2 * np.pi * covariances)[1]
        assert_close(distances[key] ** 2, -2 * components[key] - log_determinants)


@parametrize_kind
@parametrize_shapes
def test_algebra_matches_formulas(lib, kind, shapes, block_size):
    parameters, rows = make_parameters(kind, shapes), X[0, ..., :2]
    batch = build_mixture(kind, parameters, lib)
    conditional = batch.conditional([0, 1], lib(rows))
    results = [batch.mean(), batch.covariance(), conditional.mean(), conditional.covariance()]
    results = [lib.to_numpy(array) for array in (*results, *batch.regress([0, 1], lib(rows)))]
    for index, dense in iterate_dense_parameters(kind, parameters):
        regression = compute_moments(*condition_on_first_features(*dense, rows[index]))
        for actual, expected in zip(results, compute_moments(*dense) + 2 * regression, strict=True):
            assert_close(actual[index], expected)
        assert_close(lib.to_numpy(batch[index].covariance()), results[1][index])


@pytest.mark.all_backends
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_conditional_table_gives_prediction_intervals(lib, dtype):
    parameters, rows = make_parameters("full"), X[0, 0, :, :3]
    mixture = build_mixture("full", parameters, lambda array: lib(array, dtype))
    batch = mixture.conditional([0, 1, 2], lib(rows, dtype))
    assert (batch.batch_shape, tuple(batch.covariances.shape)) == ((5,), (3, 1, 1))
    bounds = batch.ppf(lib([[0.05], [0.95]], dtype))
    levels, samples = lib.to_numpy(batch.cdf(bounds)), lib.to_numpy(batch.sample(4000, 0))
    bounds, tolerance = lib.to_numpy(bounds), 1e-10 if dtype == "float64" else 1e-5
    assert bounds.dtype == samples.dtype == dtype
    for i, row in enumerate(rows):
        weights, means, variances = condition_on_first_features(*parameters, row)
        expected = norm.cdf(bounds[:, i, None], means[:, 0], variances[:, 0, 0] ** 0.5) @ weights
        assert_close(expected, [0.05, 0.95], tolerance)
        assert_close(levels[:, i], expected, tolerance)
        assert_close((samples[:, i] < bounds[:, i]).mean(axis=0), expected, 0.015)


def test_ppf_resolves_very_different_scales(rng, block_size):
    weights, means = rng.dirichlet(np.ones(5), 40), rng.normal(size=(40, 5, 1))
    batch = Mixture(weights, means, 10 ** rng.uniform(-12, 20, (40, 5)), "spherical")
    levels = np.array([1e-200, 1e-6, 0.3, 0.5, 0.7, 0.999])[:, None]
    np.testing.assert_allclose(batch.cdf(batch.ppf(levels)) / levels, 1, 1e-7)


@parametrize_kind
@pytest.mark.parametrize("shapes", [((2,), (2,), (2,)), ((2,), (), ())])
def test_sample_has_expected_moments(lib, kind, shapes):
    parameters = make_parameters(kind, shapes)
    samples = lib.to_numpy(build_mixture(kind, parameters, lib).sample(20_000, random_state=0))
    for (i,), dense in iterate_dense_parameters(kind, parameters):
        mean, covariance = compute_moments(*dense)
        assert_close(samples[:, i].mean(axis=0), mean, 0.05)
        assert_close(np.cov(samples[:, i].T), covariance, 0.1)
    assert abs(np.corrcoef(samples[:, :, 0].T)[0, 1]) < 0.03


def test_sample_skips_zero_weights_and_is_reproducible():
    batch = Mixture(np.eye(3), [[0.0], [100.0], [200.0]], np.ones(3), "spherical")
    samples = batch.sample(1000, random_state=0)
    assert ((samples[..., 0] / 100).round() == [0, 1, 2]).all()
    assert (samples == batch.sample(1000, random_state=0)).all()


@parametrize_kind
def test_save_and_pickle_keep_shared_covariances(kind):
    batch, file = build_mixture(kind, make_parameters(kind, ((2, 5), (5,), ()))), io.BytesIO()
    batch.save(file)
    for restored in (load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(batch))):
        assert repr(restored) == repr(batch)
        assert restored.covariances.shape == batch.covariances.shape
        assert (restored.logpdf(X) == batch.logpdf(X)).all()


def test_getitem_selects_like_numpy():
    batch = build_mixture("diag", make_parameters("diag", BATCH_SHAPES["outer"]))
    for key in (1, (-1, 2), (slice(None), 3), (0, slice(1, None, 2)), slice(1)):
        assert_close(batch[key].covariance(), batch.covariance()[key])
    assert [mixture.batch_shape for mixture in batch] == [(5,), (5,)]
    for key in (2, (0, 0, 0), slice(0)):
        with pytest.raises(IndexError):
            batch[key]


def test_row_outputs_for_overflowing_distances():
    batch = Mixture([[0.5, 0.5]], [[0.0], [1.0]], [1.0, 2.0], "spherical")
    assert batch.logpdf([1e200]) == -np.inf
    assert_close(batch.predict_proba([1e200]), [[0, 1]])


def test_row_outputs_stay_lazy_for_dask():
    da = pytest.importorskip("dask.array")
    batch = build_mixture("full", make_parameters("full", ((5,), (5,), ())))
    for rows in (X, X[:, :, :1], X[0, 0, 0]):
        for method in (batch.logpdf, batch.predict_proba):
            result, expected = method(da.from_array(rows, chunks=2)), method(rows)
            assert result.shape == expected.shape
            assert_close(result.compute(), expected)
    marginal = batch.marginal(0)
    assert_close(marginal.cdf(da.from_array(X[..., 0], 2)).compute(), marginal.cdf(X[..., 0]))


def test_conditional_memory_excludes_per_row_covariances(rng):
    mixture = build_mixture("full", make_parameters("full", d=41))
    values = rng.normal(size=(5000, 1))

    def run_calls():
        batch = mixture.conditional([0], values)
        batch.logpdf(batch.sample(1, 0))

    run_calls()  # imports SciPy
    assert measure_peak_bytes(run_calls) < 4 * 8 * 5000 * 3 * 40


@pytest.mark.only("torch", "torch-cuda")
@parametrize_kind
@pytest.mark.parametrize("shapes", [BATCH_SHAPES["all"], BATCH_SHAPES["outer"]])
def test_gradients_match_finite_differences(lib, kind, shapes):
    def compute_loss(rows, *parameters):
        batch = build_mixture(kind, parameters)
        conditional = batch[1].conditional([0, 1, 2], rows[0, 0, :, :3])
        return batch.logpdf(rows).sum() + conditional.ppf(0 * rows[0, 0, :, 0] + 0.2).sum()

    assert_autograd_matches_differences(lib, compute_loss, [X, *make_parameters(kind, shapes)])


@pytest.mark.only("torch", "torch-cuda")
@parametrize_kind
@parametrize_shapes
def test_to_torch_has_same_density(lib, kind, shapes):
    batch = build_mixture(kind, make_parameters(kind, shapes), lib)
    distribution = batch.to_torch()
    assert (distribution.batch_shape, distribution.event_shape) == ((2, 5), (4,))
    assert_close(lib.to_numpy(distribution.log_prob(lib(X))), batch.logpdf(X))


@pytest.mark.only("jax")
def test_batch_passes_through_jit(lib):
    mixture, rows = build_mixture("full", make_parameters("full")), X[0, 0]
    batch = lib.module.jit(lambda x: mixture.conditional([0, 1], x))(lib(rows[:, :2]))
    actual = lib.module.jit(Mixture.logpdf)(batch, lib(rows[:, 2:]))
    assert_close(actual, mixture.logpdf(rows) - mixture.marginal([0, 1]).logpdf(rows[:, :2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: Mixture(b.weights[:2], b.means, b.covariances), "batch axes .* don't broadcast"),
        (lambda b: Mixture(b.weights[:0], b.means[0], b.covariances), "weights should have"),
        (lambda b: Mixture([[1.0], [0.9]], [[0.0]], [[[1.0]]]), "the sum is 0.9"),
        (lambda b: Mixture([1], [[0]], [[1], [0]], "spherical"), r"index \(1,\) is not positive"),
        (lambda b: b.logpdf(X[0, 0, :2]), r"batch_shape=\(5,\).*shape \(2, 1\)"),
        (lambda b: b.logpdf(X * np.nan), "NaN"),
        (lambda b: b.marginal(0).ppf([0.05, 0.95]), r"of q .*shape \(2, 1\)"),
        (lambda b: b.marginal(0).ppf(1.5), "from 0 to 1"),
        (lambda b: b.conditional([0], np.zeros((2, 1))), "of values don't broadcast"),
        (lambda b: b[0].conditional([0], np.zeros(7)), r"reshape\(-1, 1\)"),
        (lambda b: b[0].conditional([0], np.zeros((0, 1))), "values should have"),
        (lambda b: b[0].conditional([0], [[np.nan]]), "values contains NaN"),
        (lambda b: b[0].conditional(["a"], [[0.0]]), "no feature names"),
        (lambda b: b[0].conditional([0], np.broadcast_to(0.0, (10**12, 1))), "GB of memory"),
        (lambda b: b.logpdf(np.broadcast_to(0.0, (10**12, 1, 4))), "GB of memory"),
        (lambda b: b.sample(10**12), "GB of memory"),
        (lambda b: b.sample(0), "1 sample or more"),
        (lambda b: b.statistics(X), "statistics requires a single mixture"),
        (lambda b: b.density_threshold(0.5), "requires a single mixture"),
    ],
)
def test_batch_rejects_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(build_mixture("full", make_parameters("full", ((5,), (5,), ()))))


@pytest.mark.only("torch", "torch-cuda", "jax")
@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_traced_logpdf_matches_untraced(lib, kind, dtype):
    def compute_logpdf(*parameters):
        return Mixture(*parameters, kind).logpdf(lib(X, dtype))

    parameters = make_parameters(kind, ((5,), (5,), (2, 1)))
    leaves = [lib(array, dtype) for array in parameters]
    if lib.name == "jax":
        actual = lib.module.jit(compute_logpdf)(*leaves)
    else:
        actual = compute_logpdf(*(leaf.requires_grad_() for leaf in leaves))
    actual, tolerance = lib.to_numpy(actual), 1e-5 if dtype == "float32" else 1e-12
    assert actual.dtype == dtype
    assert_close(actual, Mixture(*parameters, kind).logpdf(X), tolerance)


@pytest.mark.only("torch", "torch-cuda")
def test_logpdf_gradient_finite_when_float32_softmax_underflows(lib):
    logits = lib([[0, -gap] for gap in (80, 87, 90, 100, 200)], "f4").requires_grad_()
    variances = lib(np.ones((5, 2)), "f4")
    batch = Mixture(logits.softmax(-1), lib([[0], [30]], "f4"), variances, "spherical")
    batch.logpdf(lib([30], "f4")).sum().backward()
    assert_close(lib.to_numpy(logits.grad)[:2], [[-1, 1]] * 2, 1e-5)
    assert np.isfinite(lib.to_numpy(logits.grad)).all()


@pytest.mark.only("torch", "torch-cuda")
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, 2.0, "sum to 1"),
        (1, np.inf, "means contains"),
        (2, np.nan, "covariances contains"),
        (2, 50.0, "not symmetric"),
    ],
)
def test_traced_batch_rejects_invalid_values(lib, position, value, message):
    parameters = make_parameters("full", BATCH_SHAPES["all"])
    parameters[position].flat[1] = value
    with pytest.raises(ValueError, match=message):
        Mixture(*(lib(array).requires_grad_() for array in parameters))


@pytest.mark.only("torch")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_batch_logpdf_compiles_as_one_graph(lib):
    parameters = make_parameters("full", BATCH_SHAPES["all"])
    compiled = lib.module.compile(
        lambda *arrays: Mixture(*arrays[1:]).logpdf(arrays[0]), fullgraph=True, backend="eager"
    )
    assert_close(
        lib.to_numpy(compiled(*map(lib, [X, *parameters]))), Mixture(*parameters).logpdf(X)
    )
