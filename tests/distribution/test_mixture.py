"""Tests of `Mixture` against SciPy and probability identities."""

import pickle

import numpy as np
import pytest
from scipy.special import softmax

from gmm_xp import GaussianMixture, GaussianMixtureSearch, Mixture, load

from ..support import (
    assert_close,
    compute_log_density,
    compute_log_joint,
    make_overlapping,
    parametrize_type,
    to_dense,
)

WEIGHTS = np.array([0.2, 0.3, 0.5])
MEANS = make_overlapping(3, 4, seed=5, separation=1)
_COVARIANCE_FACTORS = np.eye(4) + np.random.default_rng(1).normal(size=(3, 4, 4)) * 0.3
_FULL_COVARIANCES = _COVARIANCE_FACTORS @ _COVARIANCE_FACTORS.mT
COVARIANCES = {
    "full": _FULL_COVARIANCES,
    "tied": _FULL_COVARIANCES[0],
    "diag": _FULL_COVARIANCES.diagonal(0, 1, 2),
    "spherical": _FULL_COVARIANCES[:, 0, 0],
}
X = make_overlapping(40, 4, separation=1)


def make_mixture(lib, covariance_type="full"):
    return Mixture(lib(WEIGHTS), lib(MEANS), lib(COVARIANCES[covariance_type]), covariance_type)


def get_true_parameters(covariance_type="full"):
    return WEIGHTS, MEANS, to_dense(COVARIANCES[covariance_type], covariance_type, 3, 4)


@pytest.mark.all_backends
@parametrize_type
def test_logpdf_pdf_predict_proba_and_mahalanobis_match_scipy(lib, covariance_type):
    mixture = make_mixture(lib, covariance_type)
    assert_close(
        lib.to_numpy(mixture.logpdf(lib(X))),
        compute_log_density(X, *get_true_parameters(covariance_type)),
    )
    assert_close(
        np.log(lib.to_numpy(mixture.pdf(lib(X)))),
        compute_log_density(X, *get_true_parameters(covariance_type)),
    )
    assert_close(
        lib.to_numpy(mixture.predict_proba(lib(X))),
        softmax(compute_log_joint(X, *get_true_parameters(covariance_type)), axis=1),
    )
    offsets = X[:, None] - MEANS
    squared_distances = np.einsum(
        "nki,kij,nkj->nk", offsets, np.linalg.inv(get_true_parameters(covariance_type)[2]), offsets
    )
    assert_close(lib.to_numpy(mixture.mahalanobis(lib(X))), np.sqrt(squared_distances))


@pytest.mark.all_backends
@parametrize_type
def test_component_logpdf_excludes_weights(lib, covariance_type):
    mixture = Mixture(
        lib([0, 0.5, 0.5]), lib(MEANS), lib(COVARIANCES[covariance_type]), covariance_type
    )
    expected = compute_log_joint(X, np.ones(3), *get_true_parameters(covariance_type)[1:])
    assert_close(lib.to_numpy(mixture.component_logpdf(lib(X))), expected)


@pytest.mark.all_backends
@pytest.mark.parametrize("leading_shape", [(), (1,), (2, 3), (3, 1, 2)])
def test_mixture_methods_preserve_leading_axes(lib, leading_shape):
    mixture, rows = make_mixture(lib), X[: int(np.prod(leading_shape))]
    methods = [mixture.logpdf, mixture.pdf, mixture.component_logpdf, mixture.predict_proba]
    methods += [mixture.mahalanobis]
    methods += [lambda array, i=i: mixture.regress([3, 0], array[..., :2])[i] for i in (0, 1)]
    for method in methods:
        expected, actual = method(rows), lib.to_numpy(method(lib(rows.reshape(*leading_shape, 4))))
        assert_close(actual, expected.reshape((*leading_shape, *expected.shape[1:])))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_feature_names_are_preserved_and_validated(library, tmp_path):
    names = ("a", "b", "c", "d")
    frame = pytest.importorskip(library).DataFrame(dict(zip(names, X.T, strict=True)))
    model = GaussianMixture(2, random_state=0).fit(frame)
    mixture, unnamed_mixture = model.mixture_, GaussianMixture(2, random_state=0).fit(X).mixture_
    assert unnamed_mixture.feature_names is None
    mixture.save(tmp_path / "mixture")
    model.save(tmp_path / "model")
    for equivalent in (
        mixture.to("cpu"),
        pickle.loads(pickle.dumps(mixture)),
        load(tmp_path / "mixture"),
        load(tmp_path / "model").mixture_,
        GaussianMixtureSearch([1]).fit(frame).mixture_,
    ):
        assert equivalent.feature_names == names
    assert_close(mixture.logpdf(frame), unnamed_mixture.logpdf(frame))
    assert_close(mixture.logpdf(X), unnamed_mixture.logpdf(X))
    for features in (["c", "a"], ["c", 0], np.array(["c", "a"]), frame[["c", "a"]].columns):
        marginal = mixture.marginal(features)
        assert marginal.feature_names == ("c", "a")
        assert_close(marginal.means, unnamed_mixture.means[:, [2, 0]])
    conditional = mixture.conditional("b", 1.0)
    assert conditional.feature_names == ("a", "c", "d")
    assert_close(conditional.means, unnamed_mixture.conditional(1, 1.0).means)
    means, _ = mixture.regress(["d", "a"], frame[["d", "a"]])
    assert_close(means, unnamed_mixture.regress([3, 0], X[:, [3, 0]])[0])
    swapped = frame[["b", "a", "c", "d"]]
    calls = [lambda: mixture.logpdf(swapped), lambda: mixture.component_logpdf(swapped)]
    calls += [lambda: mixture.regress(["d", "a"], frame[["a", "d"]])]
    if library == "pandas":
        assert_close(mixture.logpdf(frame.iloc[0]), unnamed_mixture.logpdf(X[0]))
        calls += [lambda: mixture.logpdf(swapped.iloc[0])]
        calls += [lambda: mixture.conditional(["a", "b"], swapped.iloc[0, :2])]
    for call in calls:
        with pytest.raises(ValueError, match="order differs"):
            call()
    with pytest.raises(ValueError, match=r"names in \['a', 'b', 'c', 'd'\].*not 'e'"):
        mixture.marginal(["a", "e"])
    assert model.fit(X).mixture_.feature_names is None


@parametrize_type
def test_sample_is_shuffled_and_matches_moments(lib, covariance_type):
    mixture = make_mixture(lib, covariance_type)
    draws = lib.to_numpy(mixture.sample(200_000, random_state=0))
    assert_close(lib.to_numpy(mixture.mean()), WEIGHTS @ MEANS)
    assert_close(draws[:40_000].mean(axis=0), WEIGHTS @ MEANS, 0.02)
    assert_close(np.cov(draws.T), lib.to_numpy(mixture.covariance()), 0.03)
    assert (lib.to_numpy(mixture.sample(5, 1)) == lib.to_numpy(mixture.sample(5, 1))).all()
    assert (lib.to_numpy(mixture.sample(5)) != lib.to_numpy(mixture.sample(5))).all()


@parametrize_type
@pytest.mark.parametrize("observed_indices", [[2], [3, 0], [1, -1, 0]])
def test_marginal_times_conditional_equals_joint(lib, covariance_type, observed_indices):
    mixture = make_mixture(lib, covariance_type)
    remaining_indices = np.setdiff1d(range(4), np.mod(observed_indices, 4))
    marginal = lib.to_numpy(mixture.marginal(observed_indices).logpdf(lib(X[:, observed_indices])))
    assert_close(
        marginal,
        compute_log_density(
            np.where(np.isin(range(4), remaining_indices), np.nan, X),
            *get_true_parameters(covariance_type),
        ),
    )
    means, covariances = map(
        lib.to_numpy, mixture.regress(observed_indices, lib(X[:, observed_indices]))
    )
    for i in range(3):
        conditional = mixture.conditional(observed_indices, lib(X[i, observed_indices]))
        assert conditional.covariance_type == covariance_type
        assert_close(
            marginal[i] + conditional.logpdf(X[i : i + 1, remaining_indices]),
            compute_log_density(X[i : i + 1], *get_true_parameters(covariance_type)),
        )
        assert_close(means[i], lib.to_numpy(conditional.mean()))
        assert_close(covariances[i], lib.to_numpy(conditional.covariance()))


def compute_logpdf_gradient():
    component_gradients = np.einsum(
        "kij,nkj->nki", np.linalg.inv(_FULL_COVARIANCES), MEANS - X[:, None]
    )
    return np.einsum(
        "nk,nki->ni",
        softmax(compute_log_joint(X, *get_true_parameters()), axis=1),
        component_gradients,
    )


@pytest.mark.only("torch", "torch-cuda")
def test_logpdf_is_differentiable_in_torch(lib):
    for mixture in (make_mixture(lib), make_mixture(np.asarray)):
        with lib.module.inference_mode():
            mixture.logpdf(lib(X))
        rows = lib(X).requires_grad_()
        values = mixture.logpdf(rows)
        values.sum().backward()
        assert_close(lib.to_numpy(values), compute_log_density(X, *get_true_parameters()))
        assert_close(lib.to_numpy(rows.grad), compute_logpdf_gradient())
    func, logpdf = lib.module.func, make_mixture(lib).logpdf
    assert_close(
        lib.to_numpy(func.vmap(func.grad(lambda x: logpdf(x[None])[0]))(lib(X))),
        compute_logpdf_gradient(),
    )


@pytest.mark.only("jax")
def test_logpdf_under_jit_and_grad(lib):
    jax = lib.module
    for mixture in (make_mixture(lib), make_mixture(np.asarray)):
        assert_close(
            jax.jit(mixture.logpdf)(lib(X)), compute_log_density(X, *get_true_parameters())
        )
        assert_close(
            jax.jit(jax.grad(lambda x, m=mixture: m.logpdf(x).sum()))(lib(X)),
            compute_logpdf_gradient(),
        )
        # An eager call fails if a tracer was cached.
        assert_close(mixture.logpdf(lib(X)), compute_log_density(X, *get_true_parameters()))
    assert_close(
        lib.to_numpy(make_mixture(lib).regress([0], lib(X[:, :1]))[0]),
        make_mixture(np.asarray).regress([0], X[:, :1])[0],
    )
    assert_close(
        lib.to_numpy(make_mixture(lib).conditional([0], [3]).mean()),
        make_mixture(np.asarray).conditional([0], [3]).mean(),
    )


@pytest.mark.only("numpy", "torch", "jax", "cupy", "torch-cuda")
def test_to_and_pickle_preserve_parameters(lib):
    moved = pickle.loads(pickle.dumps(make_mixture(np.asarray).to(lib.device_name)))
    assert (lib.to_numpy(moved.covariances) == make_mixture(np.asarray).covariances).all()
    assert (moved.to("cpu").means == MEANS).all()


def test_mixture_is_immutable():
    means = MEANS.copy()
    mixture = Mixture(WEIGHTS, means, _FULL_COVARIANCES)
    means += 1
    assert (mixture.means == MEANS).all()
    with pytest.raises(AttributeError, match="immutable"):
        mixture.means = means
    with pytest.raises(ValueError, match="read-only"):
        mixture.means[0] = 0


def test_predict_proba_is_zero_for_zero_weight():
    mixture = Mixture([0, 0.5, 0.5], MEANS, _FULL_COVARIANCES)
    assert (mixture.predict_proba(X)[:, 0] == 0).all()
    assert_close(
        mixture.logpdf(X), compute_log_density(X, [0.5, 0.5], MEANS[1:], _FULL_COVARIANCES[1:])
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mixture: Mixture(2 * WEIGHTS, MEANS, _FULL_COVARIANCES), "sum to 1"),
        (
            lambda mixture: Mixture(WEIGHTS, MEANS[0], _FULL_COVARIANCES),
            "means should have the shape",
        ),
        (lambda mixture: Mixture(WEIGHTS, MEANS * np.nan, _FULL_COVARIANCES), "means contains NaN"),
        (
            lambda mixture: Mixture(WEIGHTS, MEANS, _FULL_COVARIANCES, "diag"),
            "covariances should have the shape",
        ),
        (lambda mixture: Mixture(WEIGHTS, MEANS, _COVARIANCE_FACTORS), "not symmetric"),
        (
            lambda mixture: Mixture(WEIGHTS, MEANS, [1, 0, 1], "spherical"),
            "1 is not positive definite",
        ),
        (lambda mixture: mixture.logpdf(X[:, :3]), "3 features"),
        (lambda mixture: mixture.logpdf(X * np.nan), "NaN"),
        (lambda mixture: mixture.marginal([4]), "from 0 to 3"),
        (
            lambda mixture: Mixture(WEIGHTS, MEANS, _FULL_COVARIANCES, feature_names="abcd"),
            "list one string per feature",
        ),
        (
            lambda mixture: Mixture(WEIGHTS, MEANS, _FULL_COVARIANCES, "full", ["a"] * 4).marginal(
                "a"
            ),
            "Several",
        ),
        (lambda mixture: mixture.marginal(0).logpdf(X[:, 0]), r"reshape\(-1, 1\)"),
        (lambda mixture: mixture.logpdf(X[None, :0]), "empty"),
        (lambda mixture: mixture.marginal("a"), "no feature names"),
        (lambda mixture: mixture.marginal([0.0]), "integers"),
        (lambda mixture: mixture.marginal([True]), "integers"),
        (lambda mixture: mixture.marginal([]), "one or more"),
        (lambda mixture: mixture.marginal([1, 1]), "twice"),
        (lambda mixture: mixture.conditional([0, 1, 2, 3], X[0]), "leave at least one"),
        (lambda mixture: mixture.conditional([0], [1, 2]), "values should have the shape"),
        (lambda mixture: mixture.sample(0), "1 sample or more"),
    ],
)
def test_mixture_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_mixture(np.asarray))


def test_mixture_normalizes_weights_within_tolerance():
    assert (
        abs(Mixture([0.50004, 0.50004], [[0], [1]], [1, 1], "spherical").weights.sum() - 1) < 1e-15
    )
