"""`labels`: semi-supervised fits, in which some rows have a known component."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gmm_xp import GaussianMixture
from gmm_xp._model.families import FAMILY_CODES

from .. import reference_em
from ..support import assert_close, assert_same_fit, get_parameters, make_blobs

X, SPECIES = load_iris(return_X_y=True)
LABEL_STRING = (
    "---------0-0-0-0---------00--000-0----00-0------0-"
    "-1---1-111--------1---11-1-1---------111------1-1-"
    "-2---222--2----222-2------22----------22--2-2----2"
)
LABELS = np.array([-1 if c == "-" else int(c) for c in LABEL_STRING])
# From MclustSSC in mclust 6.0.0: the log-likelihood, the weights and the second mean.
# Its EEE fit stops 1e-6 below the maximum, which changes the fifth decimal of the parameters.
MCLUST = {
    "VVV": (-183.324188, [0.333333, 0.322419, 0.344248], [5.943187, 2.762509, 4.242377, 1.313028]),
    "EEE": (-257.577701, [0.333333, 0.326857, 0.339810], [5.946370, 2.763346, 4.253110, 1.316040]),
}


@pytest.mark.parametrize("code", MCLUST)
def test_fit_with_labels_matches_mclust(lib, code):
    model = GaussianMixture(3, covariance_type=code, tol=1e-12, random_state=0)
    model.fit(lib(X), labels=lib(LABELS))
    log_likelihood, weights, mean = MCLUST[code]
    assert_close(150 * model.lower_bound_, log_likelihood)
    assert_close(lib.to_numpy(model.weights_), weights, 1e-4)
    assert_close(lib.to_numpy(model.means_)[1], mean, 1e-4)


@pytest.mark.parametrize("code", FAMILY_CODES)
def test_fit_with_labels_reports_joint_log_likelihood(code):
    labels = np.where(LABELS < 0, -1, 2 - LABELS)  # differs from the sort order of the means
    model = GaussianMixture(3, covariance_type=code, random_state=0).fit(X, labels=labels)
    expected = reference_em.compute_log_likelihood(X, get_parameters(model), labels=labels)
    assert abs(150 * model.lower_bound_ - expected) < 0.05
    assert np.mean(model.predict(X) == 2 - SPECIES) > 0.88


def test_fit_predict_with_all_rows_labeled_gives_class_moments():
    labels = np.arange(150) % 3  # independent of the clusters
    model = GaussianMixture(3)
    assert (model.fit_predict(X, labels=labels) == labels).all()
    for j in range(3):
        assert_close(model.means_[j], X[labels == j].mean(axis=0))
        assert_close(model.covariances_[j], np.cov(X[labels == j].T, bias=True))


def test_fit_with_no_labeled_rows_matches_unsupervised_fit_and_ignores_y():
    expected = GaussianMixture(3, random_state=0).fit(X)
    model = GaussianMixture(3, random_state=0).fit(X, 2 - SPECIES, labels=np.full(150, -1))
    assert_same_fit(model, expected, 0)


@pytest.mark.parametrize("n", [30, 4000])
@pytest.mark.parametrize("n_init", ["auto", 2])
def test_fit_with_one_label_per_class_sets_component_indices(n, n_init):
    rows, true_labels = make_blobs([[0, 0], [12, 0], [0, 12], [12, 12]], n=n)
    labels = np.full(4 * n, -1)
    labels[[0, n]] = 3, 1
    predicted = (
        GaussianMixture(4, n_init=n_init, random_state=0).fit(rows, labels=labels).predict(rows)
    )
    assert (predicted[true_labels == 0] == 3).all()
    assert (predicted[true_labels == 1] == 1).all()
    assert {(*set(predicted[true_labels == j]),) for j in (2, 3)} == {(0,), (2,)}


def test_fit_follows_labels_over_better_separated_clusters(rng):
    rows, blob_labels = make_blobs([[0, 0], [0, 6], [30, 0], [30, 6]])
    labels = np.where(rng.random(400) < 0.3, blob_labels % 2, -1)
    predicted = GaussianMixture(2, random_state=0).fit(rows, labels=labels).predict(rows)
    assert np.mean(predicted == blob_labels % 2) > 0.98


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("reg_covar", ["auto", 1e-6, 0])
def test_fit_with_single_row_class_is_positive_definite(reg_covar):
    model = GaussianMixture(4, reg_covar=reg_covar).fit(X, labels=np.r_[3, SPECIES[1:]])
    assert_close(model.means_[3], X[0])
    assert np.linalg.eigvalsh(model.covariances_).min() > 0
    assert np.isfinite(model.score(X))


def test_fit_prefers_labels_over_labels_init():
    model = GaussianMixture(3, tol=1e-12).fit(X, labels_init=np.roll(SPECIES, 3), labels=LABELS)
    assert_close(150 * model.lower_bound_, MCLUST["VVV"][0])


@pytest.mark.parametrize("invalid_label", [3, -2, 0.5, np.nan])
def test_fit_rejects_invalid_labels_and_preserves_model(invalid_label):
    model = GaussianMixture(3, random_state=0).fit(X)
    original_score = model.score(X)
    with pytest.raises(
        ValueError, match=f"labels must hold integers from 0 .* but has {invalid_label}"
    ):
        model.fit(X, labels=np.r_[invalid_label, LABELS[1:]])
    assert model.score(X) == original_score


def test_fit_rejects_wrong_labels_length_and_zero_weight_class():
    with pytest.raises(ValueError, match="labels must have one value per row"):
        GaussianMixture(3).fit(X, labels=LABELS[1:])
    with pytest.raises(ValueError, match="weights_init gives no weight"):
        GaussianMixture(3, weights_init=[0.5, 0.5, 0]).fit(X, labels=LABELS)


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("rate", [0.03, 0.1])
def test_fit_with_labels_and_unrelated_binary_column(rng, rate):
    X_with_binary = np.c_[X, rng.random(150) < rate]
    labels = np.where(np.arange(150) % 7 == 0, SPECIES, -1)
    model = GaussianMixture(3, random_state=0).fit(X_with_binary, labels=labels)
    assert (model.predict(X_with_binary) == SPECIES).mean() > 0.93
