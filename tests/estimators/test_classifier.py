"""Tests of `GaussianMixtureClassifier` against discriminant analysis and Bayes' rule."""

import io

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import check_estimator

from gmm_xp import GaussianMixture, GaussianMixtureClassifier, load
from gmm_xp._model.families import FAMILY_CODES

from ..support import (
    assert_close,
    compute_log_density,
    make_blobs,
    make_overlapping,
    parametrize_dtype,
    to_dense,
)

X, CLUSTERS = make_blobs([[0, 0], [9, 9], [0, 5]], n=60)
Y = np.array([7, 7, 3])[CLUSTERS]
IRIS, SPECIES = datasets.load_iris(return_X_y=True)


def make_classifier(*args, **settings):
    return GaussianMixtureClassifier(*args, **{"random_state": 0, **settings})


def compute_class_posteriors(model, rows, to_numpy=np.asarray):
    log_densities = [
        compute_log_density(
            rows,
            to_numpy(mixture.weights),
            to_numpy(mixture.means),
            to_dense(to_numpy(mixture.covariances), mixture.covariance_type, *mixture.means.shape),
        )
        for mixture in model.mixtures_
    ]
    return softmax(np.transpose(log_densities) + np.log(to_numpy(model.class_prior_)), axis=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_check_estimator_passes():
    results = check_estimator(GaussianMixtureClassifier(), on_fail=None)
    assert {
        result["check_name"]: result["exception"]
        for result in results
        if result["status"] == "failed"
    } == {}
    assert "check_classifiers_train" in {result["check_name"] for result in results}


@pytest.mark.parametrize(
    ("dataset_name", "min_accuracy"),
    [
        pytest.param("digits", 0.96, marks=pytest.mark.slow),
        ("wine", 0.98),
        pytest.param("breast_cancer", 0.95, marks=pytest.mark.slow),
    ],
)
def test_score_with_defaults_reaches_min_accuracy(dataset_name, min_accuracy):
    dataset = getattr(datasets, f"load_{dataset_name}")(return_X_y=True)
    assert cross_val_score(make_classifier(), *dataset, cv=5).mean() >= min_accuracy


@pytest.mark.parametrize(
    ("covariance_type", "sklearn_model"),
    [("tied", LinearDiscriminantAnalysis(solver="lsqr")), ("diag", GaussianNB(var_smoothing=0))],
)
def test_predict_proba_with_one_component_matches_sklearn(covariance_type, sklearn_model):
    rows, species = IRIS[20:], SPECIES[20:]
    model = make_classifier(1, covariance_type=covariance_type, reg_covar=0).fit(rows, species)
    assert_close(model.predict_proba(IRIS), sklearn_model.fit(rows, species).predict_proba(IRIS))


def test_fit_without_shrinkage_matches_per_class_fits():
    rows, settings = make_overlapping(300, 2), {"reg_covar": 0, "tol": 1e-12, "random_state": 0}
    model = make_classifier([2, 1], **settings).fit(rows, np.arange(300) >= 200)
    expected = GaussianMixture(2, **settings).fit(rows[:200])
    assert_close(model.mixtures_[0].logpdf(rows), expected.score_samples(rows), 1e-4)
    assert_close(model.mixtures_[1].covariances[0], np.cov(rows[200:].T, bias=True))


@parametrize_dtype
def test_fit_selects_n_components_by_bic(lib, dtype):
    model = make_classifier(n_init=2).fit(lib(X, dtype), lib(Y))
    assert (model.classes_.tolist(), model.n_components_.tolist()) == ([3, 7], [1, 2])
    assert_close(lib.to_numpy(model.class_prior_), [1 / 3, 2 / 3], 1e-6)
    actual = lib.to_numpy(model.predict_proba(lib(X, dtype)))
    assert actual.dtype == dtype
    assert_close(
        actual,
        compute_class_posteriors(model, X, lib.to_numpy),
        1e-4 if dtype == "float32" else 1e-8,
    )
    assert_close(np.exp(lib.to_numpy(model.predict_log_proba(lib(X, dtype)))), actual, 1e-4)
    assert (
        lib.to_numpy(model.predict(lib(X, dtype))) == model.classes_[actual.argmax(axis=1)]
    ).all()
    assert model.score(lib(X, dtype), lib(Y)) > 0.97


@pytest.mark.only("jax")
def test_to_jax_preserves_predictions(lib):
    model = make_classifier(1, covariance_type="diag").fit(X[60:], lib(Y[60:])).to("jax")
    assert (lib.to_numpy(model.predict(lib(X[60:]))) == Y[60:]).all()


@pytest.mark.parametrize(
    "family_code",
    [
        code if code in ("EII", "EEE", "VVI", "VVV") else pytest.param(code, marks=pytest.mark.slow)
        for code in FAMILY_CODES
    ],
)
def test_fit_with_single_sample_class_uses_pooled_covariance(family_code):
    model = make_classifier(n_init=1, covariance_type=family_code).fit(
        np.r_[X, [[20, 0]]], np.r_[Y, 9]
    )
    assert model.predict([[19, 1], [0, 0], [0, 5]]).tolist() == [9, 7, 3]
    variances = np.diag(model.mixtures_[2].covariance())
    assert 0.5 < variances.min() <= variances.max() < 2
    if family_code[0] == "E":  # The equal-volume constraint also applies across classes.
        assert_close(
            *(np.linalg.det(model.mixtures_[class_index].covariance()) for class_index in (0, 2))
        )


def test_fit_with_sample_weight_and_rescaling_matches_repeated_rows(rng):
    counts = rng.integers(4, size=150)
    repeated = make_classifier(1).fit(IRIS.repeat(counts, axis=0), SPECIES.repeat(counts))
    scales = np.array([1e-4, 1, 1e5, 3])
    weighted = make_classifier(1).fit(IRIS * scales + 10, SPECIES, sample_weight=counts)
    assert_close(weighted.predict_proba(IRIS * scales + 10), repeated.predict_proba(IRIS), 1e-6)
    assert make_classifier(1).fit(IRIS, SPECIES, SPECIES != 1).classes_.tolist() == [0, 2]


def test_fit_shrinkage_is_invariant_to_uniform_sample_weight(rng):
    rows, y = rng.normal(size=(12, 30)), np.arange(12) % 2
    unweighted, weighted = (
        make_classifier().fit(rows, y, np.full(12, weight)) for weight in (1, 50)
    )
    assert_close(weighted.mixture_.covariances, unweighted.mixture_.covariances)
    assert np.linalg.eigvalsh(unweighted.mixture_.covariances).min() > 0.05


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_fit_and_predict_proba_with_missing_values(rng, covariance_type):
    X_missing = np.where(rng.random(IRIS.shape) < 0.15, np.nan, IRIS)
    X_missing[0] = np.nan
    model = make_classifier(1, covariance_type=covariance_type, missing="marginalize").fit(
        X_missing, SPECIES
    )
    assert_close(model.predict_proba(X_missing), compute_class_posteriors(model, X_missing))
    assert_close(
        np.exp(model.predict_log_proba(X_missing)), compute_class_posteriors(model, X_missing)
    )
    assert np.isfinite(model.predict_log_proba([[1e3, 0, 0, 0]])).all()
    assert model.score(IRIS, SPECIES) > 0.94
    X_missing[SPECIES == 1, 2] = np.nan
    with pytest.raises(ValueError, match=r"Class 1 has no value in column\(s\) \[2\]"):
        model.fit(X_missing, SPECIES)


def test_fit_with_dask_and_string_labels():
    da = pytest.importorskip("dask.array")
    rows, labels = da.from_array(X, (70, 1)), np.where(Y == 7, "seven", "three")
    model, numpy_model = (make_classifier([2, 1]).fit(data, labels) for data in (rows, X))
    assert_close(model.predict_proba(rows).compute(), numpy_model.predict_proba(X), 1e-4)
    assert_close(
        np.exp(model.predict_log_proba(rows).compute()), numpy_model.predict_proba(X), 1e-4
    )
    assert (model.predict(rows).compute() == numpy_model.predict(X)).all()
    assert model.score(rows, labels) == numpy_model.score(X, labels)


@pytest.mark.parametrize(
    "labels", [Y, Y == 7, np.where(Y == 7, "<a>", "b")], ids=["int", "bool", "str"]
)
def test_save_and_summary_preserve_class_labels(lib, labels):
    model, file = make_classifier(1).fit(lib(X), labels), io.BytesIO()
    model.save(file)
    loaded = load(io.BytesIO(file.getvalue()))
    assert (loaded.predict(X) == model.predict(X)).all()
    assert (loaded.predict_proba(X) == model.to("cpu").predict_proba(X)).all()
    assert str(loaded.summary()) == str(model.summary())
    assert f"\n{labels[0]!s}  " in str(model.summary())
    assert "<a>" not in model.summary()._repr_html_()
    model.n_components_ = np.array([1, 2])
    with pytest.raises(ValueError, match="sum to the number of components"):
        model.save(file)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"n_components": [1, 2, 3]}, Y, "one for each of the 2 classes"),
        ({"n_components": 0}, Y, "'n_components' parameter"),
        ({"n_components": 2}, np.r_[Y[1:], 9], r"Class 9 has 1 row\(s\)"),
        ({"reg_covar": "more"}, Y, "'reg_covar' parameter of GaussianMixtureClassifier"),
        ({}, Y[1:], "179 labels"),
        ({}, X[:, 0], "Unknown label type"),
        ({}, [None, *["a"] * 179], "missing labels"),
    ],
)
def test_fit_rejects_invalid_input_and_preserves_model(settings, y, message):
    model = make_classifier(1).fit(X, Y)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**settings).fit(X, y)
    assert (model.predict_proba(X) == expected).all()
