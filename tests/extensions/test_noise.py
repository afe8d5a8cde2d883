"""`noise`: a uniform component for outliers."""

import io

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

from gmm_xp import DegenerateFitWarning, GaussianMixture, GaussianMixtureSearch, load
from gmm_xp._model.families import FAMILY_CODES

from .. import reference_em
from ..support import assert_close, get_parameters, make_blobs, make_overlapping, parametrize_type

IRIS, SPECIES = load_iris(return_X_y=True)
UNIFORM = """
    5.087 3.1934 3.8231 2.1333    5.5476 3.8267 4.6549 -0.0728   6.4147 4.6167 3.9043 1.2344
    7.8635 2.8545 1.7284 1.9691   4.8113 3.999 6.2678 1.8551     7.821 4.452 5.1427 1.2355
    8.021 2.371 6.0332 2.3403     6.7946 3.6368 1.1742 1.1217    6.6578 2.1216 5.5339 0.565
    4.2069 2.5296 3.3218 0.0636   4.8298 2.872 6.2223 0.1465     4.7027 1.7986 4.9912 0.7709
    6.9079 2.8613 5.9532 1.3537   5.5993 4.2647 4.3255 1.7666    7.2657 2.7402 4.1604 1.0317
"""
X = np.r_[IRIS, np.array(UNIFORM.split(), float).reshape(-1, 4)]
PARTITION = np.r_[SPECIES, np.full(15, -1)]
# From mclust 6.0.0 initialized with PARTITION. DENSITY is its Vinv. MCLUST holds the
# log-likelihood, BIC and weights, with the noise weight last.
DENSITY = 0.00612905453933384
MCLUST = {
    "VVV": (-301.190866, 837.255223, [0.301672, 0.271936, 0.333985, 0.092406]),
    "EEE": (-375.567345, 883.889273, [0.294362, 0.294519, 0.279615, 0.131503]),
    "VVI": (-414.981550, 972.929574, [0.298520, 0.249055, 0.305728, 0.146696]),
}


@pytest.mark.parametrize(("code", "noise"), [("VVV", True), ("EEE", DENSITY), ("VVI", True)])
def test_fit_with_noise_matches_mclust_from_same_partition(lib, code, noise):
    model = GaussianMixture(3, covariance_type=code, noise=noise, tol=1e-12)
    model.fit(lib(X), labels_init=lib(PARTITION))
    log_likelihood, bic, weights = MCLUST[code]
    assert_close([165 * model.score(lib(X)), model.bic(lib(X))], [log_likelihood, bic], 1e-8)
    assert_close([*lib.to_numpy(model.weights_), model.noise_weight_], weights, 1e-5)


@pytest.mark.parametrize("settings", [{}, {"n_init": 8}, {"means_init": IRIS[[0, 70, 140]]}])
def test_fit_with_noise_recovers_iris_clusters_among_outliers(settings):
    model = GaussianMixture(3, noise=True, random_state=0, **settings).fit(X)
    assert adjusted_rand_score(SPECIES, model.predict(IRIS)) > 0.88
    assert 165 * model.score(X) > MCLUST["VVV"][0] - 0.5
    assert (model.predict(X[150:]) == -1).sum() >= 12


@pytest.mark.parametrize("code", FAMILY_CODES)
def test_fit_with_noise_converges_monotonically_for_each_family(code):
    settings = {"covariance_type": code, "noise": True, "reg_covar": 0}
    unaccelerated = GaussianMixture(3, tol=1e-8, **settings).fit(X, labels_init=PARTITION)
    assert np.diff(unaccelerated.lower_bounds_).min() > -1e-12
    expected = reference_em.compute_log_likelihood(
        X, get_parameters(unaccelerated), np.ptp(X, axis=0)
    )
    assert_close(165 * unaccelerated.score(X), expected)
    accelerated = GaussianMixture(3, **settings).fit(X, labels_init=PARTITION)
    assert 165 * accelerated.score(X) > expected - 0.5


@pytest.mark.parametrize(
    ("k", "n", "noise_fraction"), [(3, 100, 0.5), (3, 3000, 0.1), (1, 200, 0.3)]
)
def test_fit_recovers_noise_weight(rng, k, n, noise_fraction):
    rows, _ = make_blobs([[0, 0], [12, 0], [0, 12]][:k], n=n)
    rows = np.r_[
        rows, rng.uniform(-30, 40, (round(len(rows) * noise_fraction / (1 - noise_fraction)), 2))
    ]
    model = GaussianMixture(k, noise=True, random_state=0).fit(rows.astype("float32"))
    assert abs(model.noise_weight_ - noise_fraction) < 0.03
    assert abs(model.covariances_ - np.eye(2)).max() < 0.45


def test_fit_on_clean_data_gives_negligible_noise_weight():
    rows = make_overlapping(600, d=4)
    model = GaussianMixture(3, noise=True, random_state=0).fit(rows)
    assert model.noise_weight_ < 0.01
    assert model.score(rows) > GaussianMixture(3, random_state=0).fit(rows).score(rows) - 0.5 / 600


@parametrize_type
def test_fit_predict_with_noise_constant_column_and_outlier(covariance_type):
    rows, true_labels = make_blobs(n=50)
    rows = np.c_[np.r_[rows, [[-9999, -9999]]], np.full(151, 3.7)]
    predicted = GaussianMixture(
        3, covariance_type=covariance_type, noise=True, random_state=0
    ).fit_predict(rows)
    assert predicted[-1] == -1
    assert adjusted_rand_score(true_labels, predicted[:-1]) == 1


def test_fit_excludes_zero_weight_rows_from_noise_bounding_box():
    model = GaussianMixture(3, noise=True, tol=1e-12)
    rows, weights = np.r_[X, np.full((1, 4), 1e6)], np.r_[np.ones(165), 0]
    model.fit(rows, sample_weight=weights, labels_init=np.r_[PARTITION, 0])
    assert_close(165 * model.score(X), MCLUST["VVV"][0])


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(3, noise=True, random_state=0).fit(X)


def test_mixture_attribute_excludes_noise_and_components_are_sorted(model):
    assert_close(model.mixture_.weights, model.weights_ / (1 - model.noise_weight_))
    total_density = (1 - model.noise_weight_) * model.mixture_.pdf(
        X
    ) + model.noise_weight_ * DENSITY
    assert_close(model.score_samples(X), np.log(total_density))
    assert (np.diff(model.means_[:, 0]) > 0).all()
    assert GaussianMixture(1).fit(X).noise_weight_ == 0


def test_predict_labels_distant_rows_as_noise_and_rejects_infinity(model):
    distant_rows = np.array([[1e3, 0, 0, 0], [1e200, 0, 0, 0]])
    assert (model.predict(distant_rows) == -1).all()
    assert_close(
        model.score_samples(distant_rows), np.full(2, np.log(model.noise_weight_ * DENSITY))
    )
    with pytest.raises(ValueError, match="infinit"):
        model.predict(np.r_[X, [[np.inf, 0, 0, 0]]])


def test_impute_uses_bounding_box_center_for_noise_row(model):
    assert_close(model.impute([[50, np.nan, 3, 1]])[0, 1], (X[:, 1].min() + X[:, 1].max()) / 2)


def test_sample_includes_noise_component(lib):
    model = GaussianMixture(3, noise=True, random_state=0).fit(lib(X), labels_init=PARTITION)
    rows, components = map(lib.to_numpy, model.sample(20_000))
    noise_rows = rows[components == -1]
    assert abs(len(noise_rows) / 20_000 - model.noise_weight_) < 0.01
    assert abs(noise_rows.min(axis=0) - X.min(axis=0)).max() < 0.05
    assert abs(noise_rows.max(axis=0) - X.max(axis=0)).max() < 0.05
    assert abs(rows[components == 0].mean(axis=0) - lib.to_numpy(model.means_)[0]).max() < 0.03


def test_search_with_noise_selects_true_n_components(rng):
    rows = np.r_[make_blobs(n=60)[0], rng.uniform(-30, 40, (30, 2))]
    search = GaussianMixtureSearch(range(1, 6), covariance_types="full", noise=True, random_state=0)
    assert search.fit(rows).best_params_["n_components"] == 3
    assert_close(search.results_["bic"][2], search.bic(rows))
    assert search.results_["n_parameters"][2] == 17 + 2
    file = io.BytesIO()
    search.save(file)
    assert (load(io.BytesIO(file.getvalue())).predict(rows[180:]) == -1).sum() > 25


@pytest.mark.parametrize("noise", [0, -1.0, np.inf, "yes", None])
def test_fit_rejects_invalid_noise_density(noise):
    with pytest.raises(ValueError, match="'noise' parameter"):
        GaussianMixture(noise=noise).fit(X)


def test_to_sklearn_rejects_noise_and_fit_rejects_invalid_noise_labels(model):
    with pytest.raises(ValueError, match="to_sklearn can't convert a model with noise"):
        model.to_sklearn()
    with pytest.raises(ValueError, match=r"labels_init must hold .* but has -1"):
        GaussianMixture(3).fit(X, labels_init=PARTITION)
    with pytest.raises(ValueError, match="contains only -1"):
        GaussianMixture(3, noise=True).fit(X, labels_init=np.full(165, -1))


@pytest.mark.parametrize("reg_covar", ["auto", 1e-6])
def test_fit_warns_when_all_rows_are_noise(reg_covar):
    model = GaussianMixture(2, noise=1e60, reg_covar=reg_covar, random_state=0)
    with pytest.warns(DegenerateFitWarning, match="are empty"):
        model.fit(X.astype("float32"))
    assert (model.predict(X) == -1).all()
    assert (model.sample(5)[1] == -1).all()
    assert_close(model.mixture_.weights.sum(), 1, 1e-6)


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_fit_noise_weight_is_unaffected_by_collinear_column(lib, rng, jitter):
    rows = X + rng.uniform(-jitter, jitter, X.shape)
    baseline, collinear_model = (
        GaussianMixture(3, noise=True, random_state=0).fit(lib(data))
        for data in (rows, np.c_[rows, rows[:, 0] + rows[:, 1]])
    )
    assert 0.07 < float(baseline.noise_weight_) < 0.13
    assert abs(float(collinear_model.noise_weight_) - float(baseline.noise_weight_)) < 0.02
