"""Tests of `bootstrap` against analytic formulas, scikit-learn and mclust."""

import copy
import doctest
import importlib

import numpy as np
import pytest
import sklearn.mixture
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError

from gmm_xp import (
    BayesianGaussianMixture,
    DegenerateFitWarning,
    GaussianMixture,
    GaussianMixtureSearch,
    bootstrap,
)
from gmm_xp._backend import NUMPY
from gmm_xp._extensions.constraints.fixed import FixedParameter, ParameterConstraints
from gmm_xp._inference.alignment import align_components, find_exchangeable_components
from gmm_xp._model.parameters import MixtureParameters
from gmm_xp._model.structure import DENSE

from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_blobs,
    measure_peak_bytes,
    parametrize_dtype,
    parametrize_type,
)

BOOTSTRAP_MODULE = importlib.import_module("gmm_xp._estimators.bootstrap")
X_OVERLAPPING = make_blobs([[0, 0], [4, 1]], sd=[1, 0.7], n=80)[0]
# MclustBootstrap of mclust 6.0.0 on the iris dataset, with two components and 9,999 resamples:
# the standard errors of the weights, the means and the variances.
MCLUST_STANDARD_ERRORS = {
    "VVV": (
        [0.0388, 0.0388],
        [[0.0499, 0.0534, 0.0246, 0.0149], [0.0665, 0.0333, 0.0826, 0.0423]],
        [[0.0221, 0.0327, 0.00692, 0.00281], [0.0592, 0.0171, 0.0856, 0.0178]],
    ),
    "EEE": (
        [0.0386, 0.0386],
        [[0.0497, 0.0533, 0.0242, 0.0148], [0.0662, 0.0331, 0.0825, 0.0424]],
        [0.0423, 0.0157, 0.0629, 0.0136],
    ),
}


def materialize_resamples(X, n_resamples, seed=0):
    """Return the resamples of `X` that `bootstrap` draws with `random_state=seed`."""
    rng = np.random.default_rng(seed)
    return [X[np.sort(rng.integers(len(X), size=len(X)))] for _ in range(n_resamples)]


def assert_resamples_match_refits(model, X, refit, n_resamples=3, tol=1e-5):
    actual = bootstrap(model, X, n_resamples, 0).resamples
    for i, rows in enumerate(materialize_resamples(X, n_resamples)):
        expected = refit(rows)
        for name, values in actual._asdict().items():
            assert_close(values[i], getattr(expected, name + "_"), tol)


def make_warm_start_refit(model):
    return lambda rows: copy.deepcopy(model).set_params(warm_start=True).fit(rows)


@parametrize_type
def test_bootstrap_resamples_match_sklearn_fits(covariance_type):
    settings = {"covariance_type": covariance_type, "tol": 1e-13, "reg_covar": 0, "max_iter": 1000}
    model = GaussianMixture(2, random_state=0, **settings).fit(X_OVERLAPPING)
    sklearn_model = sklearn.mixture.GaussianMixture(2, means_init=model.means_, **settings)
    assert_resamples_match_refits(model, X_OVERLAPPING, sklearn_model.fit)


@pytest.mark.parametrize(
    "family_code", ["EII", "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"]
)
def test_bootstrap_preserves_covariance_family(family_code):
    X = X_OVERLAPPING @ [[1, 0.6], [0, 1]]
    model = GaussianMixture(2, covariance_type=family_code, tol=1e-13, random_state=0).fit(X)
    assert_resamples_match_refits(model, X, make_warm_start_refit(model))


@parametrize_type
def test_bootstrap_with_missing_values(covariance_type, rng):
    X = X_OVERLAPPING.copy()
    X[np.arange(0, len(X), 4), rng.integers(2, size=len(X) // 4)] = np.nan
    settings = {"covariance_type": covariance_type, "missing": "marginalize", "tol": 1e-13}
    model = GaussianMixture(2, random_state=0, **settings).fit(X)
    assert_resamples_match_refits(model, X, make_warm_start_refit(model))


@pytest.mark.parametrize(
    ("centers", "cluster_size", "reg_covar"),
    [
        pytest.param([[0, 0], [1e7, 0]], 50, "auto", id="well_separated"),
        pytest.param([[0] * 12, [6] * 12], 150, "auto", id="many_features"),
        pytest.param([[0, 0], [9, 0]], 4000, "auto", id="many_samples"),
        pytest.param([[0] * 6, [9] * 6], 12, "auto", id="small_sample_shrinkage"),
        pytest.param([[0] * 3, [9] * 3], 50, "shrink", id="forced_shrinkage"),
        pytest.param([[20 * j] for j in range(24)], 40, "auto", id="many_components"),
    ],
)
def test_bootstrap_resamples_match_warm_start_fits(centers, cluster_size, reg_covar):
    X = make_blobs(centers, n=cluster_size)[0]
    model = GaussianMixture(len(centers), reg_covar=reg_covar, tol=1e-12, random_state=0).fit(X)
    # `bootstrap` treats each draw as a distinct sample. Jitter stops `fit` detecting duplicates.
    jitter = 1e-9 * np.random.default_rng(0).normal(size=X.shape)
    assert_resamples_match_refits(
        model, X, lambda rows: make_warm_start_refit(model)(rows + jitter)
    )


@parametrize_type
def test_bootstrap_keeps_noise_density_and_refits_noise_weight(covariance_type, rng):
    X = np.vstack([X_OVERLAPPING, rng.uniform(-15, 15, size=(20, 2))])
    model = GaussianMixture(
        2, covariance_type=covariance_type, noise=True, tol=1e-13, random_state=0
    ).fit(X)
    fixed_density_model = copy.deepcopy(model).set_params(noise=1 / np.ptp(X, axis=0).prod())
    assert_resamples_match_refits(model, X, make_warm_start_refit(fixed_density_model))


@pytest.mark.slow
def test_bootstrap_can_increase_zero_noise_weight():
    X = make_blobs([[0]], n=200)[0]
    # The noise weight is positive only if the mean ratio of noise to Gaussian density exceeds 1.
    density = 0.95 / np.exp(-GaussianMixture().fit(X).score_samples(X)).mean()
    model = GaussianMixture(noise=density, tol=1e-14, max_iter=10**4).fit(X)
    assert model.noise_weight_ < 1e-9
    assert (1 - bootstrap(model, X, 50, 0).resamples.weights).max() > 0.01


def test_bootstrap_standard_error_is_zero_for_fixed_parameters():
    settings = {"weights_init": [0.5, 0.5], "means_init": [[0, 0], [4, 1]], "tol": 1e-13}
    model = GaussianMixture(2, fixed={"weights": True, "means": [0]}, **settings).fit(X_OVERLAPPING)
    assert_resamples_match_refits(model, X_OVERLAPPING, make_warm_start_refit(model))
    weights, means, _ = bootstrap(model, X_OVERLAPPING, 20, 0).standard_error
    assert max(*weights, *means[0]) < 1e-15 < 0.03 < means[1].min()


def test_bootstrap_resamples_labels_with_rows(lib):
    labels = np.where(np.arange(160) % 3, -1, np.arange(160) < 80)
    model = GaussianMixture(2, tol=1e-13, random_state=0).fit(X_OVERLAPPING, labels=labels)
    actual = bootstrap(model, lib(X_OVERLAPPING), 3, 0, labels=lib(labels)).resamples
    for i, indices in enumerate(materialize_resamples(np.arange(160), 3)):
        expected = clone(model).fit(X_OVERLAPPING[indices], labels=labels[indices])
        assert_close(lib.to_numpy(actual.means)[i], expected.means_, 1e-5)


def test_bootstrap_with_univariate_mclust_code():
    X = X_OVERLAPPING[:, :1]
    model = GaussianMixture(2, covariance_type="E", tol=1e-13, random_state=0).fit(X)
    assert_resamples_match_refits(model, X, make_warm_start_refit(model))


def test_bootstrap_of_single_gaussian_matches_analytic_errors(rng):
    X = rng.normal(5, 3, size=(500, 1))
    result = bootstrap(GaussianMixture().fit(X), X, 3999, 0)
    mean_error, variance_error = X.std() / 500**0.5, ((X - X.mean()) ** 2).std() / 500**0.5
    assert result.standard_error.weights == 0
    assert result.standard_error.means == pytest.approx(mean_error, rel=0.04)
    assert result.standard_error.covariances == pytest.approx(variance_error, rel=0.04)
    for level, z_score in ((0.95, 1.96), (0.5, 0.674)):
        bounds = [
            (bound.means.item() - X.mean()) / mean_error
            for bound in result.confidence_interval(level)
        ]
        assert bounds == pytest.approx([-z_score, z_score], abs=0.12)
    assert_close(result.confidence_interval()[0].means, np.sort(result.resamples.means, 0)[99])


@pytest.mark.parametrize("family_code", MCLUST_STANDARD_ERRORS)
def test_bootstrap_matches_mclust_on_iris(family_code):
    X = load_iris().data
    model = GaussianMixture(2, covariance_type=family_code, random_state=0).fit(X)
    weights, means, covariances = bootstrap(model, X, 1999, 0).standard_error
    for actual, expected in zip(
        (weights, means, covariances.diagonal(0, -2, -1)),
        MCLUST_STANDARD_ERRORS[family_code],
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=0.06)


def test_bootstrap_standard_error_is_independent_of_model_tol():
    X = make_blobs([[0], [3]], n=200)[0]
    model = GaussianMixture(2, covariance_type="tied", tol=1e-10, random_state=0).fit(X)
    tight_tol_errors = bootstrap(model, X, 200, 0).standard_error
    loose_tol_errors = bootstrap(model.set_params(tol=0.1, max_iter=1), X, 200, 0).standard_error
    for actual, expected in zip(loose_tol_errors, tight_tol_errors, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_align_components_uses_means_and_covariances(rng):
    def make_parameters(weights, means, variances):
        arrays = np.log(weights), means[..., None], variances[..., None, None]
        return MixtureParameters.from_covariances(NUMPY, DENSE, *arrays)

    values = np.array([[0.2, 0.3, 0.5], [0, 0, 4], [1, 9, 1]])
    permutations = np.array([rng.permutation(3) for _ in range(20)])
    shuffled = values[:, permutations] + 0.02 * rng.normal(size=(3, 20, 3))
    pair = make_parameters(*values[:, None]), make_parameters(*shuffled)
    assert (
        align_components(NUMPY, *pair, np.ones((3, 3), bool)) == permutations.argsort(axis=1)
    ).all()
    assert (align_components(NUMPY, *pair, np.eye(3, dtype=bool)) == [0, 1, 2]).all()


def test_find_exchangeable_components_excludes_labeled_and_fixed():
    weights = FixedParameter(np.ones((1, 5), bool), np.array([[0.1, 0.1, 0.1, 0.1, 0.6]]))
    means = FixedParameter(np.arange(5)[None] == 0, np.zeros((1, 5, 2)))
    tied = FixedParameter(np.ones((1, 1), bool), np.eye(2)[None, None])
    exchangeable_mask = find_exchangeable_components(
        5, ParameterConstraints(weights, means, tied), np.array([3])
    )
    assert np.argwhere(np.triu(exchangeable_mask, 1)).tolist() == [[1, 2]]


def test_bootstrap_aligns_components_with_equal_means():
    X = make_blobs([[0], [0]], sd=[1, 5], n=200)[0]
    model = GaussianMixture(2, random_state=0).fit(X)
    variances = bootstrap(model, X, 200, 0).resamples.covariances[..., 0, 0]
    assert (variances.argmax(axis=1) == model.covariances_.argmax()).all()


def test_bootstrap_with_integer_weights_matches_repeated_rows(rng):
    counts = rng.integers(6, size=len(X_OVERLAPPING))
    repeated, X = (
        X_OVERLAPPING.repeat(counts, axis=0),
        np.where(counts[:, None], X_OVERLAPPING, 1e300),
    )
    model = GaussianMixture(2, random_state=0).fit(repeated)
    weighted = bootstrap(model, X, 1500, 0, sample_weight=counts).standard_error
    for actual, expected in zip(
        weighted, bootstrap(model, repeated, 1500, 1).standard_error, strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0.1)


def test_bootstrap_with_fractional_weights_uses_kish_sample_size(rng):
    X, weights = rng.normal(size=(400, 1)), rng.random(400) / 1000
    model = GaussianMixture().fit(X, sample_weight=weights)
    actual = bootstrap(model, X, 2000, 0, sample_weight=weights).standard_error.means.item()
    effective_sample_size = weights.sum() ** 2 / (weights**2).sum()
    assert actual == pytest.approx(
        (model.covariances_.item() / effective_sample_size) ** 0.5, rel=0.05
    )


def test_bootstrap_is_independent_of_batch_size(monkeypatch):
    model = GaussianMixture(2, random_state=0).fit(X_OVERLAPPING)
    single_batch = bootstrap(model, X_OVERLAPPING, 7, 0).resamples
    monkeypatch.setattr(BOOTSTRAP_MODULE, "_CPU_BATCH_ELEMENTS", 1)
    for actual, expected in zip(
        bootstrap(model, X_OVERLAPPING, 7, 0).resamples, single_batch, strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.slow
def test_bootstrap_has_bounded_peak_memory():
    X = make_blobs([[0] * 50, [5] * 50], n=100_000)[0]
    model = GaussianMixture(2, covariance_type="diag", n_init=1, random_state=0).fit(X)
    assert measure_peak_bytes(lambda: bootstrap(model, X, 40, 0)) < 0.75 * X.nbytes


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_bootstrap_returns_arrays_of_input_backend(lib):
    X = make_blobs([[0], [9]], n=30)[0]
    model = GaussianMixture(2, covariance_type="diag", random_state=0).fit(X)
    expected, actual = bootstrap(model, X, 9, 0), bootstrap(model, lib(X), 9, 0)
    for get_arrays in (
        lambda result: result.standard_error,
        lambda result: result.confidence_interval(0.5)[0],
    ):
        for actual_array, expected_array in zip(
            get_arrays(actual), get_arrays(expected), strict=True
        ):
            assert_close(lib.to_numpy(actual_array), expected_array)


@parametrize_dtype
@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_bootstrap_resamples_match_across_backends(lib, covariance_type, dtype, rng):
    X, weights = X_OVERLAPPING.copy(), rng.integers(3, size=len(X_OVERLAPPING))
    X[::9, 0] = np.nan
    settings = {
        "covariance_type": covariance_type,
        "missing": "marginalize",
        "tol": 1e-6,
        "random_state": 0,
    }
    model = GaussianMixture(2, **settings).fit(lib(X, dtype), sample_weight=lib(weights))
    actual = bootstrap(model, lib(X, dtype), 5, 0, sample_weight=lib(weights)).resamples
    expected = bootstrap(model, X, 5, 0, sample_weight=weights).resamples
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert lib.to_numpy(actual_array).dtype == dtype
        assert_close(lib.to_numpy(actual_array), expected_array, 1e-3)


def test_bootstrap_of_search_uses_best_estimator_without_mutation(capsys):
    search = GaussianMixtureSearch(range(1, 4), random_state=0).fit(X_OVERLAPPING)
    original = copy.deepcopy(search.best_estimator_)
    actual = bootstrap(search, X_OVERLAPPING, 5, 0)
    assert_same_fit(search.best_estimator_, original, 0)
    assert not capsys.readouterr().err
    assert_close(
        actual.resamples.means, bootstrap(original, X_OVERLAPPING, 5, 0, verbose=1).resamples.means
    )
    assert "5/5" in capsys.readouterr().err


def test_bootstrap_warns_on_unreliable_results():
    model = GaussianMixture(2, random_state=0).fit(X_OVERLAPPING)
    with pytest.warns(UserWarning, match="not at a maximum for these rows"):
        result = bootstrap(model, X_OVERLAPPING + 0.5, 9, 0)
    with pytest.warns(UserWarning, match="n_resamples=39 or more"):
        result.confidence_interval()
    X = np.vstack([X_OVERLAPPING, [[60, 0], [61, 2], [63, 1]]])
    model = fit_unconverged(GaussianMixture(3, reg_covar=1e-6, n_init=1, random_state=0), X)
    with pytest.warns(DegenerateFitWarning, match="of 20 resamples"):
        assert np.isfinite(bootstrap(model, X, 20, 0).standard_error.covariances).all()


def test_bootstrap_rejects_invalid_arguments():
    X = X_OVERLAPPING
    model = GaussianMixture(2, random_state=0).fit(X)
    for error, message, call in [
        (NotFittedError, "not fitted", lambda: bootstrap(clone(model), X)),
        (TypeError, "BayesianGaussianMixture", lambda: bootstrap(BayesianGaussianMixture(), X)),
        (TypeError, "not sklearn", lambda: bootstrap(model.to_sklearn(), X)),
        (ValueError, "n_resamples", lambda: bootstrap(model, X, 1)),
        (ValueError, "1,000,000", lambda: bootstrap(model, X, 10**14)),
        (ValueError, "random_state", lambda: bootstrap(model, X, 9, "a")),
        (ValueError, "1 features", lambda: bootstrap(model, X[:, :1])),
        (ValueError, "NaN", lambda: bootstrap(model, np.where(X > 5, np.nan, X))),
        (ValueError, "labels", lambda: bootstrap(model, X, labels=np.full(160, 2))),
        (ValueError, "level", lambda: bootstrap(model, X, 9).confidence_interval(95)),
        (ValueError, "has changed", lambda: bootstrap(model.set_params(n_components=3), X)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_bootstrap_rejects_dask():
    X = pytest.importorskip("dask.array").from_array(X_OVERLAPPING)
    with pytest.raises(TypeError, match="Dask"):
        bootstrap(GaussianMixture().fit(X_OVERLAPPING), X)


def test_bootstrap_docstring_example():
    runner = doctest.DocTestRunner()
    runner.run(*doctest.DocTestFinder().find(bootstrap, globs={}))
    assert (runner.failures, runner.tries > 0) == (0, True)
