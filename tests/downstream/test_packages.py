"""Third-party packages that use `sklearn.mixture`, run with gmm_xp's estimators."""

import numpy as np
import pandas as pd
import pytest
from astroML.classification import GMMBayes
from astroML.density_estimation import XDGMM, GaussianMixture1D
from pyod.models.gmm import GMM
from rdt.transformers import ClusterBasedNormalizer
from scipy.stats import norm
from skimage.feature import fisher_vector, learn_gmm
from sklego import mixture as lego
from sklego import naive_bayes

from gmm_xp import BayesianGaussianMixture, GaussianMixture

from ..support import assert_close, make_blobs

X, LABELS = make_blobs()
CLASSES = (LABELS == 0).astype(int)
OUTLIERS = np.array([[6.0, 6.0], [-9.0, 20.0]])


def test_rdt_cluster_based_normalizer_round_trip():
    table = pd.DataFrame({"x": X[:, 0]})
    normalizer = ClusterBasedNormalizer()
    encoded = normalizer.fit_transform(table, "x")
    assert type(normalizer._bgm_transformer) is BayesianGaussianMixture
    assert (
        encoded["x.component"].groupby(LABELS == 1).agg(lambda column: column.mode()[0]).nunique()
        == 2
    )
    assert_close(normalizer.reverse_transform(encoded).x, table.x)


@pytest.mark.parametrize(
    "classifier",
    [
        lego.GMMClassifier,
        lego.BayesianGMMClassifier,
        naive_bayes.GaussianMixtureNB,
        naive_bayes.BayesianGaussianMixtureNB,
    ],
)
def test_sklego_classifier_predicts_classes(classifier):
    model = classifier(n_components=2, random_state=0).fit(X, CLASSES)
    fitted_mixtures = np.ravel(list(model.gmms_.values()))
    assert {type(gmm) for gmm in fitted_mixtures} <= {GaussianMixture, BayesianGaussianMixture}
    assert model.score(X, CLASSES) > 0.99
    assert_close(model.predict_proba(X).sum(axis=1), np.ones(len(X)))


@pytest.mark.parametrize("detector", [lego.GMMOutlierDetector, lego.BayesianGMMOutlierDetector])
def test_sklego_outlier_detector_flags_outliers(detector):
    model = detector(n_components=3, random_state=0).fit(X)
    assert type(model.gmm_) in (GaussianMixture, BayesianGaussianMixture)
    assert model.predict(np.vstack([OUTLIERS, [[0, 0], [12, 0]]])).tolist() == [-1, -1, 1, 1]


def test_skimage_fisher_vector_vanishes_on_training_data():
    gmm = learn_gmm([X[::2], X[1::2]], n_modes=3)
    assert type(gmm) is GaussianMixture
    # A Fisher vector is a gradient of the likelihood, which vanishes only on the training data.
    assert abs(fisher_vector(X, gmm)).max() < 1e-4
    assert abs(fisher_vector(X + 1, gmm)).max() > 0.1


def test_pyod_gmm_flags_outliers():
    detector = GMM(n_components=3, random_state=0).fit(X)
    assert type(detector.detector_) is GaussianMixture
    assert detector.predict(np.vstack([OUTLIERS, [[0, 0], [12, 0]]])).tolist() == [1, 1, 0, 0]
    assert_close(detector.decision_function(X), -detector.detector_.to_sklearn().score_samples(X))


def test_astroml_gmm_bayes_predicts_classes():
    model = GMMBayes(2).fit(X, CLASSES)
    assert {type(gmm) for gmm in model.gmms_} == {GaussianMixture}
    assert (model.predict(X) == CLASSES).all()


def test_astroml_gaussian_mixture_1d_pdf_and_seeded_sample():
    density, grid = GaussianMixture1D([0, 5], [1, 2], [1, 3]), np.linspace(-3, 9, 7)
    assert type(density._gmm) is GaussianMixture
    assert_close(density.pdf(grid), (norm.pdf(grid) + 3 * norm.pdf(grid, 5, 2)) / 4)
    samples = []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        samples.append(density.sample(20)[0])
    assert (samples[0] == samples[1]).all()


def test_astroml_xdgmm_subtracts_measurement_covariance():
    measurement_cov = np.broadcast_to(np.eye(2) / 2, (len(X), 2, 2))
    model = XDGMM(3, max_iter=50).fit(X, measurement_cov)
    assert_close(model.V.diagonal(0, 1, 2).mean(), 0.5, 0.1)
