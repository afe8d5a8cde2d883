"""Limits, unsupported uses in scikit-learn's meta-estimators, and `random_state` in `sample`."""

import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from gmm_xp import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureClassifier,
    GaussianMixtureSearch,
    bootstrap,
    likelihood_ratio_test,
)

from ..support import assert_same_fit, make_blobs

X, LABELS = make_blobs([[0, 0, 0], [9, 9, 9]], n=30)
VARIANCES = np.full(X.shape, 0.1)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (GaussianMixture(covariance_type="factor", n_factors=3), "n_factors must be at most 2"),
        (GaussianMixtureSearch(covariance_types="factor", n_factors=10**12), "at most 2"),
        (GaussianMixtureClassifier(covariance_type="factor", n_factors=3), "at most 2"),
        (GaussianMixture(2, n_init=10**12), "n_init.*1,000,000"),
        (BayesianGaussianMixture(2, n_init=10**12), "n_init.*1,000,000"),
        (GaussianMixtureSearch(n_init=10**12), "n_init.*1,000,000"),
        (GaussianMixtureClassifier(n_init=10**12), "n_init.*1,000,000"),
        (GaussianMixtureClassifier(range(1, 10**10)), "each of the 2 classes"),
    ],
)
def test_fit_error_names_limit(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, LABELS)


@pytest.mark.parametrize("function", [bootstrap, likelihood_ratio_test])
def test_n_resamples_error_names_limit(function):
    with pytest.raises(ValueError, match=r"n_resamples.*1,000,000"):
        function(GaussianMixture().fit(X), X, 10**12)


def test_cross_validation_of_measurement_cov_requires_routing():
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        GridSearchCV(GaussianMixture(), {"n_components": [1, 2]}).fit(X, measurement_cov=VARIANCES)
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        cross_val_predict(GaussianMixtureSearch([1]), X, params={"measurement_cov": VARIANCES})


def test_pipeline_with_transformer_rejects_measurement_cov():
    model = GaussianMixture()
    pipeline = Pipeline([("scaler", StandardScaler()), ("model", model)])
    with pytest.raises(ValueError, match="'scaler' transforms X but not measurement_cov"):
        pipeline.fit(X, model__measurement_cov=VARIANCES)
    with pytest.raises(ValueError, match="'scaler' transforms X"):
        pipeline.fit(X).predict(X, measurement_cov=VARIANCES)
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(measurement_cov=True)
        with pytest.raises(ValueError, match="'scaler' transforms X"):
            pipeline.fit(X, measurement_cov=VARIANCES)
        pipeline.set_params(scaler="passthrough").fit(X, measurement_cov=VARIANCES)
    assert_same_fit(model, GaussianMixture().fit(X, measurement_cov=VARIANCES))


class MixtureSubclass(GaussianMixture):
    def fit(self, X, y=None, measurement_cov=None):
        return super().fit(X, measurement_cov=measurement_cov)


class MixtureWrapper(BaseEstimator):
    def fit(self, X, y=None, **arguments):
        self.model_ = GaussianMixture().fit(X, **arguments)
        return self

    def score(self, X, y=None):
        return self.model_.score(X)


class PackedErrorsMixture(GaussianMixture):
    """Takes the values and their error variances as the two halves of the columns of `X`."""

    def fit(self, X, y=None):
        return super().fit(X[:, :3], measurement_cov=X[:, 3:])

    def score(self, X, y=None):
        return super().score(X[:, :3], measurement_cov=X[:, 3:])


@pytest.mark.parametrize("cls", [MixtureSubclass, MixtureWrapper])
def test_meta_estimators_reject_measurement_cov_through_user_code(cls):
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        GridSearchCV(cls(), {}).fit(X, measurement_cov=VARIANCES)
    pipeline = Pipeline([("scaler", StandardScaler()), ("model", cls())])
    with pytest.raises(ValueError, match="'scaler' transforms X"):
        pipeline.fit(X, model__measurement_cov=VARIANCES)


def test_meta_estimators_accept_measurement_cov_derived_from_input(rng):
    pipeline = Pipeline([("copy", FunctionTransformer(np.copy)), ("model", PackedErrorsMixture())])
    search = GridSearchCV(pipeline, {"model__n_components": [1, 2]}, cv=2, error_score="raise")
    search.fit(rng.permutation(np.c_[X, VARIANCES]))
    assert search.best_params_ == {"model__n_components": 2}


def test_pipeline_with_transformer_rejects_aliased_measurement_cov():
    with sklearn.config_context(enable_metadata_routing=True):
        model = GaussianMixture().set_predict_request(measurement_cov="errors")
        pipeline = Pipeline([("scaler", StandardScaler()), ("model", model)]).fit(X)
        with pytest.raises(ValueError, match="'scaler' transforms X"):
            pipeline.predict(X, errors=VARIANCES)


@pytest.mark.parametrize("cls", [GaussianMixture, BayesianGaussianMixture, GaussianMixtureSearch])
def test_sample_random_state_overrides_estimator(lib, cls):
    model = cls(1, random_state=0).fit(lib(X))
    default, seed_0, seed_1 = (
        lib.to_numpy(model.sample(5, random_state=seed)[0]) for seed in (None, 0, 1)
    )
    assert (default == seed_0).all()
    assert (default != seed_1).all()


def test_search_missing_attribute_refers_to_best_estimator():
    search = GaussianMixtureSearch([1])
    with pytest.raises(NotFittedError):
        _ = search.mixture_
    with pytest.raises(AttributeError, match=r"best_estimator_\.means_"):
        _ = search.fit(X).means_
