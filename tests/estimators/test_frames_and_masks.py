"""Frame arguments are matched by column name, and masked arguments honor their masks."""

import io

import numpy as np
import pytest

from gmm_xp import (
    BayesianGaussianMixture,
    DegenerateFitWarning,
    GaussianMixture,
    GaussianMixtureClassifier,
    bootstrap,
    fit_many,
    load,
)

from ..support import assert_close, assert_same_fit, make_blobs

pd = pytest.importorskip("pandas")

VALUES, LABELS = make_blobs([[0, 50, 100], [9, 59, 109]], n=30)
X = pd.DataFrame(VALUES, columns=["a", "b", "c"])
PERMUTED = ["c", "a", "b"]
MATRIX = pd.DataFrame([[1, 0.1, 0.2], [0.1, 2, 0.3], [0.2, 0.3, 3]], X.columns, X.columns)
MEANS = X.iloc[[0, -1]]
MASK = np.arange(len(X)) % 5 == 0


@pytest.mark.parametrize("form", ["pandas", "polars", "series"])
def test_means_init_frame_is_matched_by_name(form):
    means = MEANS[PERMUTED]
    if form == "polars":
        means = pytest.importorskip("polars").DataFrame(means.to_dict("list"))
    elif form == "series":
        means = [row for _, row in means.iterrows()]
    model = GaussianMixture(2, means_init=means, max_iter=0)
    assert_close(model.fit(X).means_, MEANS.to_numpy())
    assert model.means_init is means
    first, second = fit_many(model, [X, X[PERMUTED]])
    assert_close(first.means_, MEANS.to_numpy())
    assert_close(second.means_, MEANS[PERMUTED].to_numpy())


def test_means_init_frame_stays_matched_when_fixed():
    model = GaussianMixture(2, means_init=MEANS[PERMUTED], fixed={"means": True}).fit(X)
    assert_close(bootstrap(model, X, 2, 0).resamples.means[0], MEANS.to_numpy())
    buffer = io.BytesIO()
    model.save(buffer)
    assert_close(load(io.BytesIO(buffer.getvalue())).fit(X).means_, MEANS.to_numpy())


def test_means_init_frame_in_partial_fit():
    model = GaussianMixture(2, means_init=MEANS[PERMUTED], max_iter=0).partial_fit(X)
    assert_close(model.means_, MEANS.to_numpy())


def test_means_init_with_other_labels():
    with pytest.raises(ValueError, match=r"means_init has the labels.*'z'"):
        GaussianMixture(2, means_init=MEANS.rename(columns={"a": "z"})).fit(X)
    model = GaussianMixture(2, means_init=pd.DataFrame(MEANS.to_numpy()), max_iter=0)
    assert_close(model.fit(X).means_, MEANS.to_numpy())


@pytest.mark.parametrize(
    ("covariance_type", "frame", "expected"),
    [
        ("tied", MATRIX.loc[PERMUTED, PERMUTED], MATRIX),
        ("tied", MATRIX.loc[PERMUTED], MATRIX),
        ("tied", MATRIX.loc[PERMUTED, PERMUTED].reset_index(drop=True), MATRIX),
        ("full", [MATRIX[PERMUTED], MATRIX], [MATRIX, MATRIX]),
        ("diag", MATRIX[PERMUTED][:2], MATRIX[:2]),
        ("spherical", pd.Series([1.0, 2.0], ["first", "second"]), [1, 2]),
    ],
)
def test_precisions_init_frame_is_matched_by_name(covariance_type, frame, expected):
    model = GaussianMixture(2, covariance_type=covariance_type, precisions_init=frame, max_iter=0)
    assert_close(model.fit(X).precisions_, np.array(expected))


def test_bayesian_prior_frames_are_matched_by_name():
    model = BayesianGaussianMixture(
        mean_prior=X[PERMUTED].mean(), covariance_prior=MATRIX.loc[PERMUTED, PERMUTED]
    ).fit(X)
    assert_close(model.mean_prior_, VALUES.mean(axis=0))
    assert_close(model.covariance_prior_, MATRIX.to_numpy())


def test_measurement_cov_frames_are_matched_by_name():
    variances = 0 * X + [0.1, 0.2, 0.3]
    expected = GaussianMixture().fit(X, measurement_cov=variances.to_numpy())
    actual = GaussianMixture().fit(X, measurement_cov=variances[PERMUTED])
    assert_same_fit(actual, expected)
    assert_close(
        actual.score(X, measurement_cov=[MATRIX.loc[PERMUTED, PERMUTED]] * len(X)),
        actual.score(X, measurement_cov=np.tile(MATRIX, (len(X), 1, 1))),
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_error_names_column(value):
    invalid = X.assign(b=np.where(MASK, value, X["b"]))
    model, classifier = GaussianMixture().fit(X), GaussianMixtureClassifier(1).fit(X, LABELS)
    for method in (model.fit, model.predict, model.bic, model.adapt, classifier.predict):
        with pytest.raises(ValueError, match=r"12 value.*column 'b'"):
            method(invalid)


def test_fit_many_warning_names_column():
    tied = X.assign(c=np.where(LABELS, 0.0, X["c"])).rename(columns={"c": "z"})
    with pytest.warns(DegenerateFitWarning, match="column 'z'"):
        fit_many(GaussianMixture(2, random_state=0), [X, tied])


@pytest.mark.parametrize(
    ("classes", "fill_value"),
    [(np.array([0, 1]), -999), (np.array([0.0, 1]), np.nan), (np.array(["a", "b"]), "?")],
)
def test_classifier_excludes_masked_labels(classes, fill_value):
    y = np.ma.array(np.where(MASK, fill_value, classes[LABELS]), mask=MASK)
    actual = GaussianMixtureClassifier(1).fit(VALUES, y)
    expected = GaussianMixtureClassifier(1).fit(VALUES[~MASK], y.compressed())
    assert actual.classes_.tolist() == classes.tolist()
    assert_close(actual.score_samples(VALUES), expected.score_samples(VALUES))
    assert actual.score(VALUES, y) == 1


def test_fit_predict_masked_labels_are_unknown(lib):
    labels = np.ma.array(np.where(MASK, 1 - LABELS, LABELS).astype("u1"), mask=MASK)
    predicted = GaussianMixture(2, random_state=0).fit_predict(lib(VALUES), labels=labels)
    assert lib.to_numpy(predicted).tolist() == LABELS.tolist()


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("name", ["sample_weight", "labels_init", "measurement_cov"])
def test_fit_rejects_masked_required_values(name, is_lazy):
    values = np.ma.array(LABELS, mask=MASK)
    values = np.ma.column_stack([values] * 3) if name == "measurement_cov" else values
    values = pytest.importorskip("dask.array").from_array(values, 20) if is_lazy else values
    with pytest.raises(ValueError, match=f"{name}.*masked"):
        GaussianMixture(2).fit(VALUES, **{name: values})


def test_classifier_masked_dask_rows_are_missing():
    mask = np.outer(MASK, [True, False, False])
    masked = np.ma.array(np.where(mask, 1e9, VALUES), mask=mask)
    expected, actual = (
        GaussianMixtureClassifier(1, missing="marginalize").fit(rows, LABELS)
        for rows in (masked, pytest.importorskip("dask.array").from_array(masked, 20))
    )
    assert_close(actual.score_samples(VALUES), expected.score_samples(VALUES), 1e-6)
