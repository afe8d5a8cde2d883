"""`noise`, `fixed` and `labels` together, and with weights, missing values, Dask and saving."""

import io
import pickle

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from gmm_xp import GaussianMixture, fit_many, load

from .. import reference_em
from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    get_parameters,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    parametrize_type,
)

OPTIONS = ("noise", "fixed", "labels")


def make_case(options, covariance_type, missing, n=120, iterations=3):
    """Return `X`, `sample_weight`, `labels` and the settings for unaccelerated EM."""
    rng = np.random.default_rng(1)
    X = make_overlapping(n)
    X[-10:] = rng.uniform(-8, 14, (10, 3))
    if missing:
        X[np.arange(3, n, 4), rng.integers(3, size=len(range(3, n, 4)))] = np.nan
    settings = make_initial_settings(X, 3, covariance_type, iterations) | {
        "reg_covar": 0,
        "missing": "marginalize",
    }
    if "noise" in options:
        density = 1 / np.prod(np.nanmax(X, axis=0) - np.nanmin(X, axis=0))
        settings |= {"noise": density, "weights_init": np.full(3, 0.3)}
    if "fixed" in options:
        settings["fixed"] = {"means": [1]}
    labels = np.where(rng.random(n) < 0.2, rng.integers(3, size=n), -1)
    return X, rng.uniform(0.5, 2, n), labels if "labels" in options else None, settings


def assert_matches_reference_em(lib, options, covariance_type, missing, dtype="float64", tol=1e-8):
    X, weights, labels, settings = make_case(options, covariance_type, missing)
    model = fit_unconverged(
        GaussianMixture(**settings),
        lib(X.astype(dtype)),
        sample_weight=lib(weights),
        labels=None if labels is None else lib(labels),
    )
    widths = np.nanmax(X, axis=0) - np.nanmin(X, axis=0) if "noise" in options else None
    expected = settings["weights_init"], settings["means_init"], np.tile(4 * np.eye(3), (3, 1, 1))
    for _ in range(3):
        fixed_means = [1] * ("fixed" in options)
        expected = reference_em.run_em_step(
            X, weights, expected, covariance_type, widths, labels, fixed_means
        )
    for actual, expected_value in zip(get_parameters(model, lib.to_numpy), expected, strict=True):
        assert_close(actual, expected_value, tol)
    assert_close(model.noise_weight_, 1 - expected[0].sum(), tol)
    joint = np.exp(reference_em.compute_log_joint_with_noise(X, expected, widths))
    rows = lib(X.astype(dtype))
    assert_close(lib.to_numpy(model.score_samples(rows)), np.log(joint.sum(axis=1)), tol)
    assert_close(lib.to_numpy(model.predict_proba(rows)), joint / joint.sum(axis=1)[:, None], tol)
    assert (
        lib.to_numpy(model.predict(rows)) == np.array([0, 1, 2, -1])[joint.argmax(axis=1)]
    ).all()


@pytest.mark.only("numpy")
@parametrize_type
@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("option", OPTIONS)
def test_fit_with_single_option_matches_reference_em(lib, option, covariance_type, missing):
    assert_matches_reference_em(lib, [option], covariance_type, missing)


@parametrize_type
@pytest.mark.parametrize("missing", [False, True])
def test_fit_with_all_options_matches_reference_em(lib, covariance_type, missing):
    assert_matches_reference_em(lib, OPTIONS, covariance_type, missing)


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_fit_with_all_options_in_float32(lib):
    assert_matches_reference_em(lib, OPTIONS, "diag", False, "float32", 1e-4)


def test_fit_predict_with_all_options_and_default_initialization(lib):
    X, true_labels = make_blobs(n=40)
    X = np.r_[X, [[60, 60], [-50, 40], [40, -50]]]
    labels = np.full(len(X), -1)
    labels[[0, 40]] = 2, 0
    model = GaussianMixture(
        3,
        noise=True,
        fixed={"covariances": True},
        precisions_init=np.tile(np.eye(2), (3, 1, 1)),
        random_state=0,
    )
    predicted = lib.to_numpy(model.fit_predict(lib(X), labels=lib(labels)))
    assert (predicted == np.r_[np.array([2, 0, 1])[true_labels], -1, -1, -1]).all()


@pytest.mark.only("numpy")
@pytest.mark.parametrize("missing", [False, True])
def test_fit_with_all_options_on_dask_matches_numpy(lib, missing):
    da = pytest.importorskip("dask.array")
    X, weights, labels, settings = make_case(OPTIONS, "full", missing)
    expected = fit_unconverged(GaussianMixture(**settings), X, sample_weight=weights, labels=labels)
    X_dask, labels_dask = da.from_array(X, chunks=(50, 3)), da.from_array(labels, chunks=35)
    model = fit_unconverged(
        GaussianMixture(**settings), X_dask, sample_weight=weights, labels=labels_dask
    )
    assert_same_fit(model, expected)
    assert_close(model.predict_proba(X_dask).compute(), expected.predict_proba(X))
    assert_close(model.bic(X_dask), expected.bic(X))


@pytest.mark.only("numpy")
@pytest.mark.parametrize("filtered", [False, True])
def test_fit_predict_on_dask_with_default_initialization(lib, filtered):
    da = pytest.importorskip("dask.array")
    X, true_labels = make_blobs(n=40)
    X[-1], labels = 70, np.where(np.arange(120) % 10, -1, 2 - true_labels)
    X_dask, labels_dask = da.from_array(X, chunks=(70, 2)), da.from_array(labels, chunks=70)
    if filtered:  # boolean indexing makes the chunk sizes unknown
        X_dask, labels_dask = X_dask[labels_dask < 5], labels_dask[labels_dask < 5]
    predicted = GaussianMixture(3, noise=True, random_state=0).fit_predict(
        X_dask, labels=labels_dask
    )
    assert (predicted.compute() == np.r_[2 - true_labels[:-1], -1]).all()


def test_save_pickle_and_to_preserve_predictions_bic_and_samples():
    X, _, labels, settings = make_case(OPTIONS, "full", True)
    model = fit_unconverged(GaussianMixture(**settings, random_state=0), X, labels=labels)
    file = io.BytesIO()
    model.save(file)
    for restored in (
        load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(model)),
        model.to("cpu"),
    ):
        assert (restored.noise, restored.fixed) == (model.noise, {"means": [1]})
        assert (restored.predict_proba(X) == model.predict_proba(X)).all()
        assert (restored.sample(50)[0] == model.sample(50)[0]).all()
        assert restored.bic(X) == model.bic(X)


def test_fit_with_warm_start_matches_single_longer_fit():
    X, _, labels, settings = make_case(OPTIONS, "full", False)
    resumed = GaussianMixture(**settings, warm_start=True)
    fit_unconverged(fit_unconverged(resumed, X, labels=labels), X, labels=labels)
    assert_same_fit(
        resumed, fit_unconverged(GaussianMixture(**settings | {"max_iter": 6}), X, labels=labels)
    )


@pytest.mark.parametrize(
    "settings", [{"noise": True}, {"fixed": {"weights": True}, "weights_init": [0.5, 0.2, 0.3]}]
)
def test_fit_many_matches_individual_fits(settings):
    datasets = [make_blobs(n=30, seed=seed)[0] for seed in range(2)]
    model = GaussianMixture(3, **settings, random_state=0)
    for X, actual in zip(datasets, fit_many(model, datasets), strict=True):
        assert_same_fit(actual, model.fit(X))
        assert actual.bic(X) == model.bic(X)


@pytest.mark.parametrize("option", OPTIONS)
def test_fit_with_option_and_many_components(option):
    k = 49  # by default, initialization changes at k >= 24 and the E-step is truncated at k >= 48
    X, true_labels = make_blobs(12 * np.indices((7, 7)).reshape(2, -1).T, n=20)
    X, labels, settings = np.r_[X, X[:5] + 500 * np.eye(5, 2)], None, {"noise": True}
    if option == "fixed":
        X, settings = X[:-5], {"fixed": {"weights": True}, "weights_init": np.full(k, 1 / k)}
    elif option == "labels":
        X, labels, settings = X[:-5], np.where(np.arange(20 * k) % 4, -1, k - 1 - true_labels), {}
        labels[1] = 0  # far from component 0, which is outside this row's candidate set
    model = GaussianMixture(k, covariance_type="spherical", random_state=0, **settings)
    predicted = model.fit(X, labels=labels).predict(X)
    assert adjusted_rand_score(true_labels, predicted[: len(true_labels)]) > 0.98
    widths = np.ptp(X, axis=0) if option == "noise" else None
    expected = reference_em.compute_log_likelihood(X, get_parameters(model), widths, labels)
    assert abs(len(X) * model.lower_bound_ - expected) < 0.5
    if option == "noise":
        assert predicted[-5] == predicted[-4] == -1
    elif option == "fixed":
        assert_close(model.weights_, settings["weights_init"], 1e-14)
    else:
        assert np.mean(predicted == k - 1 - true_labels) > 0.98
