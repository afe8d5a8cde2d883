"""Predictions use the current fitted attributes, whether assigned or modified in place."""

import copy

import numpy as np
import pytest

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, load

from ..support import (
    assert_close,
    fit_unconverged,
    make_blobs,
    make_initial_settings,
    make_overlapping,
)


@pytest.mark.only("numpy", "strict", "torch", "cupy", "torch-cuda")
@pytest.mark.parametrize(
    ("covariance_type", "n_components", "n_features", "attribute", "index"),
    [
        ("full", 2, 70, "precisions_cholesky_", (1, 3, 60)),
        ("tied", 2, 70, "precisions_cholesky_", (3, 60)),
        ("diag", 70, 70, "means_", (3, 60)),
    ],
)
def test_score_uses_in_place_edit_of_large_attribute(
    lib, covariance_type, n_components, n_features, attribute, index
):
    X = make_overlapping(700, n_features, 2, separation=0.1)
    model = fit_unconverged(
        GaussianMixture(
            **make_initial_settings(X, n_components, covariance_type, 1) | {"reg_covar": 0.1}
        ),
        lib(X),
    )
    original_score = model.score(lib(X))
    getattr(model, attribute)[index] += 1
    assert model.score(lib(X)) == copy.deepcopy(model).score(lib(X)) != original_score


def test_score_uses_edited_posterior():
    X = make_overlapping()
    model = BayesianGaussianMixture(3, random_state=0).fit(X)
    for apply_edit in (
        lambda: setattr(model, "weight_concentration_", (np.array([900.0, 1, 1]), np.ones(3))),
        lambda: model.weight_concentration_[1].fill(500),
        lambda: model.mean_precision_.fill(0.5),
    ):
        original_score = model.score(X)
        apply_edit()
        assert model.score(X) != original_score
        assert_close(model.score_samples(X), model.to_sklearn().score_samples(X))


@pytest.mark.parametrize(
    "base_class", [GaussianMixture, BayesianGaussianMixture, GaussianMixtureSearch]
)
def test_fit_preserves_subclass_attributes(base_class, tmp_path):
    class LabeledMixture(base_class):
        def fit(self, X, y):
            self.classes_ = np.unique(y)
            return super().fit(X)

    X, y = make_blobs()
    model = LabeledMixture(3, random_state=0).fit(X, y)
    model.save(tmp_path / "m")
    assert model.classes_.tolist() == load(tmp_path / "m").classes_.tolist() == [0, 1, 2]
