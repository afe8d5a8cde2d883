"""Tests of `likelihood_ratio_test` against a reference implementation and mclust."""

import doctest
import importlib

import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from gmm_xp import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    fit_many,
    likelihood_ratio_test,
)

from ..support import (
    assert_close,
    compute_log_density,
    get_parameters,
    make_blobs,
    parametrize_dtype,
    parametrize_type,
)

LIKELIHOOD_RATIO_MODULE = importlib.import_module("gmm_xp._estimators.likelihood_ratio")
FAST_SETTINGS = {"n_init": 1, "tol": 1e-3, "random_state": 0}
X_TWO_CLUSTERS = make_blobs([[0, 0], [6, 1]], sd=[1, 0.5], n=60)[0][20:]
# mclustBootstrapLRT of mclust 6.0.0 on the iris dataset, 1 versus 2 components.
MCLUST_STATISTICS = {"VVV": 331.119852, "EEE": 166.934111}


def compute_reference_statistics(datasets, n_components, **settings):
    """Compute likelihood ratio statistics from separate fits and SciPy's densities."""
    log_likelihoods = [
        [
            compute_log_density(X, *get_parameters(model)).sum()
            for model, X in zip(models, datasets, strict=True)
        ]
        for models in (
            fit_many(GaussianMixture(component_count, **settings), datasets)
            for component_count in (n_components, n_components + 1)
        )
    ]
    return 2 * np.diff(log_likelihoods, axis=0)[0].clip(min=0)


@pytest.fixture
def simulated_datasets(monkeypatch):
    """Record the datasets sampled from the null model."""
    recorded, sample_datasets = [], LIKELIHOOD_RATIO_MODULE._NullModel.sample_datasets

    def record_datasets(*args):
        recorded.extend(datasets := sample_datasets(*args))
        return datasets

    monkeypatch.setattr(LIKELIHOOD_RATIO_MODULE._NullModel, "sample_datasets", record_datasets)
    return recorded


@pytest.mark.parametrize("family_code", MCLUST_STATISTICS)
def test_likelihood_ratio_test_matches_mclust_on_iris(family_code):
    estimator = GaussianMixture(1, covariance_type=family_code)
    result = likelihood_ratio_test(estimator, load_iris().data, 19, 0)
    assert result.statistic == pytest.approx(MCLUST_STATISTICS[family_code], abs=0.01)
    assert result.pvalue == 1 / 20
    assert not hasattr(estimator, "means_")


@pytest.mark.parametrize(
    "settings", [FAST_SETTINGS, {"random_state": 0}], ids=["single_init", "default"]
)
def test_likelihood_ratio_test_fits_simulated_and_observed_data_identically(
    settings, simulated_datasets
):
    result = likelihood_ratio_test(GaussianMixture(2, n_jobs=1, **settings), X_TWO_CLUSTERS, 9, 0)
    observed, *simulated = compute_reference_statistics(
        [X_TWO_CLUSTERS, *simulated_datasets], 2, **settings
    )
    assert_close(result.statistic, observed, 1e-6)
    assert_close(result.null_distribution, simulated, 1e-6)
    assert result.pvalue == (1 + (np.array(simulated) >= observed).sum()) / 10


@parametrize_type
def test_likelihood_ratio_test_samples_from_null_model(covariance_type, simulated_datasets):
    X = X_TWO_CLUSTERS @ [[1, 0.8], [0, 1]]
    model = GaussianMixture(2, covariance_type=covariance_type, **FAST_SETTINGS).fit(X)
    likelihood_ratio_test(model, X, 200, 0)
    pooled = GaussianMixture(2, covariance_type=covariance_type, **FAST_SETTINGS).fit(
        np.vstack(simulated_datasets) + X.mean(0)
    )
    assert np.shape(simulated_datasets) == (200, *X.shape)
    for actual, expected in zip(get_parameters(pooled), get_parameters(model), strict=True):
        assert_close(actual, expected, 0.04)


@pytest.mark.slow
def test_likelihood_ratio_test_null_distribution_matches_true_model(rng):
    """For n_components=1 the statistic is pivotal, so the test has its nominal size."""
    datasets = rng.normal(7, 3, size=(400, 80, 1))
    result = likelihood_ratio_test(GaussianMixture(1, **FAST_SETTINGS), datasets[0], 999, 0)
    assert (
        ks_2samp(
            result.null_distribution, compute_reference_statistics(datasets, 1, **FAST_SETTINGS)
        ).pvalue
        > 0.01
    )


def test_likelihood_ratio_test_preserves_missing_values_and_constant_columns(simulated_datasets):
    X = np.column_stack([X_TWO_CLUSTERS, np.full(len(X_TWO_CLUSTERS), 3.0)])
    X[::7, 0], X[1] = np.nan, np.nan
    settings = FAST_SETTINGS | {"missing": "marginalize"}
    result = likelihood_ratio_test(GaussianMixture(1, **settings), X, 3, 0)
    null_log_likelihood, alternative_log_likelihood = (
        GaussianMixture(n_components, **settings).fit(X).score_samples(X).sum()
        for n_components in (1, 2)
    )
    assert_close(result.statistic, 2 * (alternative_log_likelihood - null_log_likelihood), 1e-6)
    assert (np.isnan(simulated_datasets) == np.isnan(np.delete(X, 1, axis=0))).all()
    assert np.ptp(np.array(simulated_datasets)[..., 2]) == 0


def test_likelihood_ratio_test_with_sample_weight_matches_repeated_rows(rng):
    counts, X = rng.integers(4, size=len(X_TWO_CLUSTERS)), X_TWO_CLUSTERS.copy()
    X[::7, 0] = np.nan
    settings = {"covariance_type": "spherical", "missing": "marginalize", "tol": 1e-5}
    estimator = GaussianMixture(1, **FAST_SETTINGS | settings)
    weighted = likelihood_ratio_test(estimator, X, 2, 0, sample_weight=counts)
    repeated = likelihood_ratio_test(estimator, X.repeat(counts, axis=0), 2, 0)
    assert_close(weighted.statistic, repeated.statistic, 1e-6)
    assert_close(weighted.null_distribution, repeated.null_distribution, 1e-6)


@pytest.mark.parametrize(
    ("n_components", "cluster_size"), [(23, 20), (1, 2000)], ids=["many_components", "many_samples"]
)
def test_likelihood_ratio_test_with_unbatched_fits(n_components, cluster_size):
    X = make_blobs([[30 * j] for j in range(n_components + 1)], n=cluster_size)[0]
    estimator = GaussianMixture(n_components, covariance_type="spherical")
    result = likelihood_ratio_test(estimator, X, 3, 0)
    assert result.statistic > 3 * result.null_distribution.max()


def test_likelihood_ratio_test_is_independent_of_batch_size_and_n_jobs(monkeypatch, capsys):
    first = likelihood_ratio_test(GaussianMixture(2, n_jobs=1), X_TWO_CLUSTERS, 6, 0)
    assert not capsys.readouterr().err
    monkeypatch.setattr(LIKELIHOOD_RATIO_MODULE, "_CPU_BATCH_ELEMENTS", 1)
    second = likelihood_ratio_test(GaussianMixture(2, n_jobs=2, verbose=1), X_TWO_CLUSTERS, 6, 0)
    assert "6/6" in capsys.readouterr().err
    assert_close(second.null_distribution, first.null_distribution, 1e-5)


@parametrize_dtype
def test_likelihood_ratio_test_matches_across_backends(lib, dtype):
    estimator = GaussianMixture(1, **FAST_SETTINGS)
    actual, expected = (
        likelihood_ratio_test(estimator, X, 5, 0)
        for X in (lib(X_TWO_CLUSTERS, dtype), X_TWO_CLUSTERS)
    )
    assert lib.to_numpy(actual.null_distribution).dtype == dtype
    assert_close(lib.to_numpy(actual.null_distribution), expected.null_distribution, 1e-4)
    assert_close([actual.statistic, actual.pvalue], [expected.statistic, expected.pvalue], 1e-4)


def test_likelihood_ratio_test_warns_on_unconverged_fits():
    with pytest.warns(ConvergenceWarning) as caught:
        likelihood_ratio_test(GaussianMixture(2, tol=0, max_iter=2), X_TWO_CLUSTERS, 4, 0)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "With 3 component(s)" in messages
    assert "4 of 4 resamples" in messages


@pytest.mark.parametrize(
    ("error", "message", "estimator", "arguments"),
    [
        (TypeError, "BayesianGaussianMixture", BayesianGaussianMixture(), {}),
        (NotFittedError, "GaussianMixtureSearch", GaussianMixtureSearch(), {}),
        (ValueError, "means_init", GaussianMixture(means_init=[[0, 0]]), {}),
        (
            ValueError,
            "fixed cannot",
            GaussianMixture(means_init=[[0, 0]], fixed={"means": True}),
            {},
        ),
        (ValueError, "noise cannot", GaussianMixture(noise=True), {}),
        (ValueError, "n_components", GaussianMixture("two"), {}),
        (ValueError, "n_samples = 100", GaussianMixture(100), {}),
        (ValueError, "n_resamples", GaussianMixture(), {"n_resamples": 0}),
        (ValueError, "whole numbers", GaussianMixture(), {"sample_weight": np.full(100, 0.5)}),
        (ValueError, "negative", GaussianMixture(), {"sample_weight": np.full(100, -1)}),
    ],
)
def test_likelihood_ratio_test_rejects_invalid_arguments(error, message, estimator, arguments):
    with pytest.raises(error, match=message):
        likelihood_ratio_test(estimator, X_TWO_CLUSTERS, **arguments)


def test_likelihood_ratio_test_rejects_dask():
    X = pytest.importorskip("dask.array").from_array(X_TWO_CLUSTERS)
    with pytest.raises(TypeError, match="Dask"):
        likelihood_ratio_test(GaussianMixture(), X)


def test_likelihood_ratio_test_docstring_example():
    runner = doctest.DocTestRunner()
    runner.run(*doctest.DocTestFinder().find(likelihood_ratio_test, globs={}))
    assert (runner.failures, runner.tries > 0) == (0, True)


@pytest.mark.slow
def test_likelihood_ratio_test_null_distribution_ignores_collinear_column(rng):
    X = rng.normal(size=(120, 2))
    expected, actual = (
        likelihood_ratio_test(GaussianMixture(n_init=1), rows, 199, 0).null_distribution
        for rows in (X, np.c_[X, X.sum(axis=1)])
    )
    assert ks_2samp(expected, actual).pvalue > 0.01
