"""`sample_weight`."""

import numpy as np
import pytest
import sklearn
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch

from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    parametrize_type,
)

X = make_overlapping()
COUNTS = np.random.default_rng(1).integers(0, 4, len(X))


@pytest.mark.all_backends
@parametrize_type
def test_fit_and_score_treat_integer_weights_as_row_counts(lib, covariance_type):
    repeated = np.repeat(X, COUNTS, axis=0)
    X_with_outliers = np.where(COUNTS[:, None] == 0, 1e300, X)
    expected = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type)), repeated
    )
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type)),
        lib(X_with_outliers),
        sample_weight=lib(COUNTS),
    )
    assert_same_fit(model, expected, to_numpy=lib.to_numpy)
    assert_close(model.lower_bounds_, expected.lower_bounds_)
    for name in ("score", "aic", "bic", "icl"):
        assert_close(
            getattr(model, name)(lib(X_with_outliers), sample_weight=COUNTS.tolist()),
            getattr(expected, name)(repeated),
        )


@pytest.mark.parametrize("init", ["kmeans", "k-means++", "random"])
@pytest.mark.parametrize("n", [100, 9000])
def test_fit_initialization_ignores_zero_weight_rows(lib, init, n):
    X, labels = make_blobs([[0, 0], [9, 0], [500, 500]], n=n)
    model = GaussianMixture(2, init_params=init, max_iter=0, random_state=0)
    assert lib.to_numpy(model.fit(lib(X), sample_weight=lib(labels < 2)).means_).max() < 15


@pytest.mark.parametrize("scale", [1, 1e-6, 1e-40, 1e30])
def test_fit_histogram_is_invariant_to_weight_scale(scale):
    values = make_blobs([[0], [3.5], [9]], [1, 1, 0.5], [60_000, 38_000, 2000])[0]
    counts, edges = np.histogram(values, 70)
    centers = (edges[1:] + edges[:-1])[:, None] / 2
    model = GaussianMixture(3, random_state=0).fit(
        centers.astype("f4"), sample_weight=counts * scale
    )
    order = model.means_[:, 0].argsort()
    assert_close(model.weights_[order], [0.6, 0.38, 0.02], 0.004)
    assert_close(model.means_[order, 0], [0, 3.5, 9], 0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scale", [1, 1e-9])
@pytest.mark.parametrize(
    "model",
    [
        GaussianMixture(4),
        BayesianGaussianMixture(n_components=8),
        pytest.param(GaussianMixtureSearch(), marks=pytest.mark.slow),
    ],
    ids=["default", "bayesian", "search"],
)
def test_fit_histogram_bounds_variance_by_bin_width(model, scale):
    values = make_blobs([[0], [5], [12]], [0.3, 1.5, 0.2], [9000, 12_000, 3000])[0]
    counts, edges = np.histogram(values, 10)
    centers = (edges[1:] + edges[:-1])[:, None] / 2
    model.set_params(random_state=0).fit(centers, sample_weight=scale * counts)
    assert model.mixture_.covariances.min() > 0.99 * (edges[1] - edges[0]) ** 2 / 12
    # At scale=1e-9, the Bayesian model counts the weights as about three observations.
    if scale == 1 or not isinstance(model, BayesianGaussianMixture):
        assert model.score(values) > GaussianMixture().fit(values).score(values) - 0.05


def test_fit_single_component_matches_variance_of_concentrated_histogram():
    centers, counts = np.arange(9.0)[:, None], [1, 2, 3, 5, 9000, 5, 3, 2, 1]
    model = GaussianMixture().fit(centers, sample_weight=counts)
    assert_close(model.covariances_[0, 0, 0], centers.repeat(counts).var())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-COUNTS, "negative"),
        (np.where(COUNTS, 1, np.nan), "NaN"),
        (np.where(COUNTS, 1, np.inf), "infinite"),
        (0 * COUNTS, "zero"),
        (COUNTS[1:], "one value per row"),
        (COUNTS[:, None], "one value per row"),
    ],
)
def test_fit_and_score_reject_invalid_weights(lib, weights, message):
    model = GaussianMixture().fit(X)
    for method in (model.fit, model.partial_fit, model.score, model.bic):
        with pytest.raises(ValueError, match=message):
            method(lib(X), sample_weight=lib(weights))


def test_pipeline_routes_sample_weight():
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            GaussianMixture()
            .set_fit_request(sample_weight=True)
            .set_score_request(sample_weight=True)
        )
        scaler = StandardScaler(with_mean=False, with_std=False).set_fit_request(
            sample_weight=False
        )
        score = (
            make_pipeline(scaler, model).fit(X, sample_weight=COUNTS).score(X, sample_weight=COUNTS)
        )
    assert_close(model.means_[0], np.average(X, axis=0, weights=COUNTS))
    assert_close(score, np.average(model.score_samples(X), weights=COUNTS))


def test_bic_and_aic_keep_penalty_with_normalized_weights():
    normalized_weights = np.full(len(X), 1 / len(X))
    unweighted, weighted = (
        GaussianMixtureSearch(range(1, 6), covariance_types="full", random_state=0).fit(
            X, sample_weight=weights
        )
        for weights in (None, normalized_weights)
    )
    assert weighted.best_params_ == unweighted.best_params_
    assert_close(weighted.results_["bic"].min(), unweighted.bic(X), 1e-4)
    assert_close(unweighted.aic(X, normalized_weights), unweighted.aic(X))
