"""`BayesianGaussianMixture`."""

import numpy as np
import pytest
from sklearn import mixture
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

from gmm_xp import BayesianGaussianMixture

from ..support import (
    FITTED_ATTRIBUTES,
    assert_close,
    assert_same_fit,
    fit_unconverged,
    is_same_partition,
    make_blobs,
    make_overlapping,
    parametrize_type,
)

parametrize_prior = pytest.mark.parametrize(
    "prior", ["dirichlet_process", "dirichlet_distribution"]
)
POSTERIOR_ATTRIBUTES = ("weight_concentration_", "mean_precision_", "degrees_of_freedom_")
PRIOR_ATTRIBUTES = (
    "weight_concentration_prior_",
    "mean_precision_prior_",
    "mean_prior_",
    "degrees_of_freedom_prior_",
    "covariance_prior_",
)
X = make_overlapping()
LABELS = np.random.default_rng(3).integers(4, size=len(X))


class LabelInitializedMixture(mixture.BayesianGaussianMixture):
    def _initialize_parameters(self, X, random_state, xp=None):
        self._initialize(X, np.eye(4)[LABELS])


def assert_matches_sklearn(lib, **settings):
    settings |= {"n_components": 4, "tol": 0.05, "reg_covar": 1e-3, "max_iter": 40}
    reference = fit_unconverged(LabelInitializedMixture(**settings), X)
    model = fit_unconverged(BayesianGaussianMixture(**settings), lib(X), labels_init=LABELS)

    def convert_to_numpy(value):
        if isinstance(value, tuple):
            return [convert_to_numpy(item) for item in value]
        return value if isinstance(value, float) else lib.to_numpy(value)

    for name in (*FITTED_ATTRIBUTES, *POSTERIOR_ATTRIBUTES, *PRIOR_ATTRIBUTES):
        assert_close(convert_to_numpy(getattr(model, name)), getattr(reference, name), 1e-7)
    assert_close(model.lower_bounds_, np.ravel(reference.lower_bounds_), 1e-7)
    assert model.lower_bound_ == model.lower_bounds_[-1]
    for name in ("predict", "predict_proba", "score_samples"):
        assert_close(lib.to_numpy(getattr(model, name)(lib(X))), getattr(reference, name)(X), 1e-7)
    assert_close(model.score(lib(X)), reference.score(X), 1e-7)


@parametrize_type
@parametrize_prior
def test_bayesian_fit_matches_sklearn(lib, covariance_type, prior):
    assert_matches_sklearn(
        lib, covariance_type=covariance_type, weight_concentration_prior_type=prior
    )


@pytest.mark.only("jax")
@pytest.mark.slow_on_jax
def test_bayesian_fit_matches_sklearn_on_jax(lib):
    assert_matches_sklearn(lib)


@parametrize_type
def test_bayesian_fit_with_explicit_priors_matches_sklearn(lib, covariance_type):
    assert_matches_sklearn(
        lib,
        covariance_type=covariance_type,
        weight_concentration_prior=3.0,
        mean_precision_prior=0.2,
        mean_prior=[1.0, 2, 3],
        degrees_of_freedom_prior=6.5,
        covariance_prior={"diag": np.array([1.0, 2, 3]), "spherical": 2.0}.get(
            covariance_type, np.eye(3) + 0.5
        ),
    )


@parametrize_type
@parametrize_prior
@pytest.mark.parametrize("settings", [{}, {"n_init": 1, "tol": 0, "max_iter": 60}])
def test_bayesian_fit_lower_bound_is_monotonic(covariance_type, prior, settings):
    model = BayesianGaussianMixture(
        6,
        covariance_type=covariance_type,
        weight_concentration_prior_type=prior,
        random_state=0,
        **settings,
    )
    assert (np.diff(fit_unconverged(model, X).lower_bounds_) > -1e-8).all()


@parametrize_type
@parametrize_prior
@pytest.mark.parametrize(
    ("centers", "n"),
    [
        ([[0, 0], [12, 0], [0, 12]], 200),
        pytest.param([[0], [15], [30], [45]], 10_000, marks=pytest.mark.slow),
    ],
)
def test_bayesian_fit_prunes_redundant_components(covariance_type, prior, centers, n):
    X, labels = make_blobs(centers, n=n)
    model = BayesianGaussianMixture(
        10, covariance_type=covariance_type, weight_concentration_prior_type=prior, random_state=0
    ).fit(X)
    assert (model.weights_ > 0.01).sum() == len(centers)
    assert is_same_partition(model.predict(X), labels)


@parametrize_type
def test_bayesian_fit_treats_weights_as_row_counts(covariance_type, rng):
    counts = rng.integers(0, 5, len(X))
    weighted, repeated = (
        BayesianGaussianMixture(4, covariance_type=covariance_type, tol=0, max_iter=5)
        for _ in range(2)
    )
    fit_unconverged(weighted, X, sample_weight=counts, labels_init=LABELS)
    fit_unconverged(repeated, np.repeat(X, counts, axis=0), labels_init=np.repeat(LABELS, counts))
    assert_same_fit(weighted, repeated)
    assert_close(weighted.lower_bounds_, repeated.lower_bounds_)


def test_bayesian_fit_with_warm_start_matches_single_longer_fit():
    resumed = fit_unconverged(
        BayesianGaussianMixture(4, tol=0, max_iter=3, warm_start=True), X, labels_init=LABELS
    )
    assert_same_fit(
        fit_unconverged(resumed, X),
        fit_unconverged(BayesianGaussianMixture(4, tol=0, max_iter=6), X, labels_init=LABELS),
    )


@parametrize_type
def test_bayesian_fit_in_float32_with_offset_and_constant_column(lib, covariance_type):
    X, labels = make_blobs()
    X = np.c_[X + 1e4, np.ones(len(X))].astype("f4")
    model = BayesianGaussianMixture(6, covariance_type=covariance_type, random_state=0)
    assert is_same_partition(lib.to_numpy(model.fit_predict(lib(X))), labels)
    assert lib.to_numpy(model.weights_).dtype == "f4"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("covariance_type", "VEV"),
        ("weight_concentration_prior_type", "flat"),
        ("weight_concentration_prior", 0),
        ("mean_precision_prior", -1),
        ("mean_prior", [0, 0]),
        ("degrees_of_freedom_prior", 2),
        ("covariance_prior", -np.eye(3)),
    ],
)
def test_bayesian_fit_rejects_invalid_parameters(name, value):
    with pytest.raises(ValueError, match=name):
        BayesianGaussianMixture(**{name: value}).fit(X)


def test_bayesian_fit_prunes_redundant_components_with_rare_cluster():
    X, labels = make_blobs([[0], [30]], n=[100_000, 60])
    assert is_same_partition(BayesianGaussianMixture(10, random_state=0).fit_predict(X), labels)


@pytest.mark.parametrize("seed", range(3))
def test_bayesian_fit_tied_keeps_parallel_elongated_clusters(seed):
    X = make_blobs([[0, 0, 0], [0, 6, 0], [0, 0, 6]], n=60, seed=seed)[0]
    X[:, 1:] += 15 * X[:, :1]
    model = BayesianGaussianMixture(n_components=3, covariance_type="tied", random_state=seed)
    assert model.fit(X).weights_.min() > 0.02


@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
@pytest.mark.parametrize("seed", range(3))
def test_bayesian_score_samples_is_bounded_on_heavy_tailed_data(covariance_type, seed):
    rng = np.random.default_rng(seed)
    X = np.r_[rng.normal(50, 15, 40), 900, 3000, 5500, 9400, 17_000][:, None]
    model = BayesianGaussianMixture(
        n_components=8, covariance_type=covariance_type, random_state=seed
    ).fit(X)
    assert model.score_samples([[1800], [7000], [12_000]]).min() > -20
    assert model.score([[50]]) > -5  # the main cluster's variance is not inflated


@pytest.mark.parametrize("fill_value", [-9999, 1e9])
def test_bayesian_fit_with_fill_value_does_not_merge_clusters(lib, fill_value):
    X, labels = load_wine(return_X_y=True)
    X_with_fill = np.r_[X, np.c_[np.full(12, fill_value), X[::15, 1:]]]
    model = BayesianGaussianMixture(n_components=6, covariance_type="tied", random_state=0)
    predicted = lib.to_numpy(model.fit(lib(X_with_fill)).predict(lib(X)))
    assert adjusted_rand_score(labels, predicted) > 0.6
