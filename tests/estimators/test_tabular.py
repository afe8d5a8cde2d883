"""The interface of `TabularMixture`: frames, dtypes, errors and files."""

import doctest
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.utils.estimator_checks import check_estimator

import gmm_xp
from gmm_xp import GaussianMixture, TabularMixture

from ..reference_tabular import make_mixed_frame
from ..support import assert_close


def convert_to_polars(frame):
    columns = {name: [None if pd.isna(v) else v for v in c.tolist()] for name, c in frame.items()}
    dtypes = {"size": pl.Enum(["S", "M", "L"]), "visits": pl.UInt8}
    return pl.DataFrame(columns, schema_overrides=dtypes)


def save_and_load(model):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return gmm_xp.load(file)


@pytest.fixture(scope="module")
def frame():
    frame = make_mixed_frame(missing_fraction=0.1)[0]
    return frame.set_axis(np.arange(len(frame))[::-1] // 2)


@pytest.fixture(scope="module")
def model(frame):
    return TabularMixture(2, random_state=0).fit(frame)


def test_fit_infers_column_kinds(model):
    assert model.is_categorical_.tolist() == [False, True, False, False, True, False, True]
    expected = [["blue", "green", "red"], ["S", "M", "L"], [False, True]]
    assert [categories.tolist() for categories in model.categories_] == expected
    assert model.zero_probabilities_.any(axis=0).tolist() == [False, False, False, True]
    assert model.lambdas_[:2].tolist() == [1, 0]


def test_fit_other_forms_give_same_model(frame, model):
    objects = frame.astype(object)
    for X in (convert_to_polars(frame), objects, objects.to_numpy(), objects.to_numpy().tolist()):
        other = TabularMixture(2, random_state=0).fit(X)
        assert_close(other.score_samples(X), model.score_samples(frame), 1e-3)
        assert type(other.impute(X)) is (np.ndarray if isinstance(X, list) else type(X))


@pytest.mark.parametrize("features", [["b"], [1], [-1], [False, True], np.array([False, True])])
def test_fit_categorical_features_forms(features, rng):
    frame = pd.DataFrame({"a": rng.normal(size=40), "b": np.arange(40) % 3 * 10})
    model = save_and_load(TabularMixture(categorical_features=features).fit(frame))
    assert model.categories_[0].tolist() == [0, 10, 20]
    assert model.sample(5)[0].dtypes.equals(frame.dtypes)


def test_sample_matches_training_distribution(frame, model):
    samples, labels = model.sample(10_000)
    assert samples.dtypes.equals(frame.dtypes)
    assert (samples[["income", "visits", "claim"]] >= 0).all(axis=None)
    assert np.mean(model.predict(samples) == labels) > 0.99
    assert (samples.claim == 0).mean() == pytest.approx(
        (frame.claim.dropna() == 0).mean(), abs=0.02
    )
    assert samples.visits.mean() == pytest.approx(frame.visits.mean(), rel=0.03)
    assert samples.income.median() == pytest.approx(frame.income.median(), rel=0.15)
    difference = samples.color.value_counts(True) - frame.color.value_counts(True)
    assert difference.abs().max() < 0.02


def test_sample_and_impute_keep_polars_schema(frame):
    X = convert_to_polars(frame).with_columns(pl.col("color").cast(pl.Categorical))
    model = save_and_load(TabularMixture(2, random_state=0).fit(X))
    for result in (model.sample(20)[0], model.impute(X)):
        assert result.schema == X.schema
        assert not any(result.null_count().row(0))


def test_impute_keeps_observed_cells_and_beats_column_statistics(frame, model):
    original, truth = frame.copy(), make_mixed_frame()[0].set_axis(frame.index)
    imputed = model.impute(frame)
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_frame_equal(imputed.mask(frame.isna().to_numpy()), frame)
    for name in ("real", "visits"):
        baseline = frame[name].astype(float).fillna(frame[name].mean())
        assert abs(imputed[name] - truth[name]).sum() < 0.7 * abs(baseline - truth[name]).sum()
    assert (imputed.member == truth.member)[frame.member.isna()].mean() > 0.7


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_impute_without_transform_equals_conditional_mean(covariance_type, rng):
    X = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 3)) + 9 * rng.integers(2, size=(300, 1))
    X[::3, 0] = X[::5, 1] = np.nan
    settings = {"n_components": 2, "covariance_type": covariance_type, "random_state": 0}
    expected = GaussianMixture(missing="marginalize", **settings).fit(X).impute(X)
    assert_close(TabularMixture(**settings).fit(X).impute(X), expected)


def test_impute_wholly_missing_columns_get_fitted_dtypes(frame, model):
    imputed = model.impute(pd.DataFrame(np.nan, index=[7], columns=frame.columns))
    assert imputed.dtypes.equals(frame.dtypes)
    assert imputed.color[7] == frame.color.mode()[0]


@pytest.mark.parametrize("dtype", ["int8", "Int64", "float64", "object"])
def test_fit_binary_column_equals_boolean_column(frame, dtype):
    X = frame.assign(member=frame.member.fillna(False))
    expected = TabularMixture(2, random_state=0).fit(X).score_samples(X)
    X = X.assign(member=(X.member.astype(int) + 1).astype(dtype))
    model = save_and_load(TabularMixture(2, random_state=0).fit(X))
    assert_close(model.score_samples(X), expected)
    samples = model.sample(500)[0].member
    assert (set(samples), samples.dtype) == ({1, 2}, dtype)


@pytest.mark.parametrize(("fitted", "scored"), [(str, int), (int, str), (bool, str)])
def test_score_category_of_other_type_raises(fitted, scored):
    X = pd.DataFrame({"year": [0, 1] * 10})
    model = TabularMixture().fit(X.astype(fitted))
    with pytest.raises(ValueError, match=f"'year' .* {scored.__name__},.* {fitted.__name__} in"):
        model.score(X.astype(scored))


@pytest.mark.parametrize("library", [pd, pl])
def test_fit_series_raises(library):
    with pytest.raises(ValueError, match=r"is a Series.*to_frame"):
        TabularMixture().fit(library.Series(list("ffm" * 5)))


def test_score_category_of_other_numeric_type_is_equal():
    X = pd.DataFrame({"flag": [0, 1, 1] * 10})
    model = TabularMixture().fit(X)
    assert model.score(X.astype(bool)) == model.score(X.astype(float)) == model.score(X)


COLUMN_BUILDERS = {
    "array": lambda x: x[:, None],
    "objects": lambda x: np.fromiter(x, object)[:, None],
    "pandas": lambda x: pd.DataFrame({"dose": x}),
    "nullable": lambda x: pd.DataFrame({"dose": pd.array(x)}),
    "category": lambda x: pd.DataFrame({"dose": pd.Categorical(x)}),
    "polars": lambda x: pl.DataFrame({"dose": x}),
}


@pytest.mark.parametrize(
    ("form", "fitted", "scored"),
    [
        *((form, *dtypes) for form in COLUMN_BUILDERS for dtypes in (("f8", "f4"), ("f4", "f8"))),
        ("array", "f8", "f2"),
        ("pandas", "f2", "f4"),
    ],
)
def test_score_samples_category_in_other_float_dtype_is_equal(form, fitted, scored):
    build_column, doses = COLUMN_BUILDERS[form], np.array([0.1, 1 / 3, 2.0, 0.11, np.nan])
    X = build_column(doses[:3].repeat([10, 20, 70]).astype(fitted))
    model = save_and_load(TabularMixture(categorical_features=[0]).fit(X))
    densities = np.exp(model.score_samples(build_column(doses.astype(scored))))
    assert_close(densities, [0.1, 0.2, 0.7, 1 / 101, 1], 1e-6)


def test_score_categories_equal_in_float32_raises():
    X = np.repeat([[2**24], [2**24 + 1], [7]], 5, axis=0)
    model = TabularMixture(categorical_features=[0]).fit(X)
    assert_close(model.score(np.float32([[7]])), np.log(1 / 3))
    with pytest.raises(ValueError, match=r"float32 cannot distinguish .*16777216, 16777217"):
        model.score(X.astype("f4"))


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("fit_library", [pd, pl])
def test_impute_wholly_missing_text_in_other_library(fit_library):
    model = TabularMixture().fit(fit_library.DataFrame({"sex": list("ffm" * 5), "x": range(15)}))
    for library in (pd, pl):
        imputed = model.impute(library.DataFrame({"sex": [np.nan], "x": [3]}))
        assert imputed["sex"].to_list() == ["f"]
    assert model.impute(np.array([[np.nan, 3]])).tolist() == [["f", 3]]


def test_sample_constant_columns_are_constant(rng):
    X = np.column_stack([rng.normal(size=50), np.tile([5, -2.5, 0], (50, 1))])
    assert (TabularMixture().fit(X).sample(500)[0][:, 1:] == [5, -2.5, 0]).all()


def test_sample_float16_is_finite(rng):
    X = rng.uniform(-65_000, 65_000, (100, 1)).astype("float16")
    assert np.isfinite(TabularMixture(random_state=0).fit(X).sample(500)[0]).all()


@pytest.mark.parametrize("dtype", [pl.Int128, pl.Decimal(4, 2)])
def test_sample_and_impute_keep_wide_polars_dtypes(dtype, rng):
    X = pl.DataFrame({"x": [None, *rng.uniform(0, 99, 50).tolist()]}).cast(dtype)
    model = save_and_load(TabularMixture(random_state=0).fit(X))
    assert model.sample(500)[0].schema == model.impute(X).schema == X.schema
    assert model.impute(X)[1:].equals(X[1:])


@pytest.mark.parametrize("dtype", ["string[python]", "string[pyarrow]", "utf8[pyarrow]"])
def test_sample_and_impute_keep_text_storage(dtype):
    pytest.importorskip("pyarrow")
    X = pd.DataFrame({"text": ["a", "b", None] * 5}, dtype=dtype)
    model = TabularMixture().fit(X)
    assert model.sample(5)[0].text.dtype == model.impute(X).text.dtype == X.text.dtype


def test_fit_point_mass_warning_names_column(rng):
    X = pd.DataFrame({"price": np.r_[rng.lognormal(size=200), [30.5] * 100]})
    with pytest.warns(gmm_xp.DegenerateFitWarning, match=r"1 is a point mass .*'price'.* Reduce"):
        TabularMixture(2, random_state=0).fit(X)


def test_bic_counts_parameters_and_weights(frame, model):
    parameter_count = 1 + 2 * (4 + 10) + 2 * (2 + 2 + 1 + 1) + (model.lambdas_ != 1).sum()
    expected = -2 * model.score_samples(frame).sum() + parameter_count * np.log(len(frame))
    assert_close(model.bic(frame), expected)
    assert f"{expected:.2f}" in repr(model.summary())
    weights = np.arange(len(frame)) % 3
    assert_close(model.bic(frame, weights), model.bic(frame.iloc[np.arange(600).repeat(weights)]))


def test_summary_reports_original_units(model):
    *_, quartiles, probabilities = model.summary().tables
    medians = [float(cell.split()[0]) for cell in quartiles.rows[1][1:]]
    np.testing.assert_allclose(medians, np.exp([0, 2]), rtol=0.15)
    assert {"size = M", "claim = 0"} <= {row[0] for row in probabilities.rows}


@pytest.mark.parametrize("names", [slice(None), ["color", "size", "member"]])
def test_save_round_trip(frame, names):
    X = frame.loc[:, names]
    model = TabularMixture(2, random_state=0).fit(X)
    for restored in (save_and_load(model), pickle.loads(pickle.dumps(model)), model.to("cpu")):
        assert_close(restored.score_samples(X), model.score_samples(X), 1e-14)
        pd.testing.assert_frame_equal(restored.sample(9)[0], model.sample(9)[0])
        assert repr(restored.summary()) == repr(model.summary())


def test_load_version_3_fixture_scores_and_samples():
    model = gmm_xp.load(Path(__file__).parents[1] / "fixtures" / "v3" / "tabular.npz")
    row = {"real": 3.0, "color": "red", "income": 7.5, "visits": 14, "size": "M", "claim": 0.0}
    assert_close(model.score(pd.DataFrame([row | {"member": True}])), -10.942505383462676)
    assert model.sample(3)[0].dtypes.equals(make_mixed_frame()[0].dtypes)


def test_docstring_example_passes():
    (example,) = doctest.DocTestFinder(recurse=False).find(TabularMixture, globs={})
    result = doctest.DocTestRunner().run(example)
    assert (result.failed, result.attempted > 0) == (0, True)


def test_save_rejects_invalid_model(model):
    altered = model.to("cpu")
    altered.category_probabilities_[0] *= 2
    with pytest.raises(ValueError, match="must be probabilities"):
        save_and_load(altered)
    with pytest.raises(ValueError, match="Column 'bin' has the category Interval"):
        save_and_load(TabularMixture().fit(pd.DataFrame({"bin": pd.cut(np.arange(30), 3)})))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"id{i}" for i in range(600)], "600 categories"),
        (pd.date_range("2020-01-01", periods=600), "dates"),
        (pd.date_range("2020-01-01", periods=600).date, "dates"),
        (pd.period_range("2020", periods=600, freq="D"), "dates"),
        (np.nan, "wholly missing"),
        (np.inf, "infinity"),
    ],
)
def test_fit_invalid_column_is_named_and_keeps_previous_fit(frame, model, values, message):
    model = model.to("cpu")
    with pytest.raises(ValueError, match=f"Column 'extra' of X .*{message}"):
        model.fit(frame.assign(extra=values))
    assert_close(model.score(frame), model.lower_bound_)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"categorical_features": None}, "'color' of X contains text"),
        ({"categorical_features": "color"}, "'from_dtype', None, or a list"),
        ({"categorical_features": ["colour"]}, "Invalid categorical_features"),
        ({"categorical_features": [True]}, "mask of length 1"),
        ({"power_transform": True}, "power_transform"),
        ({"covariance_type": "spherical"}, "covariance_type"),
        ({"n_components": 0}, "n_components"),
    ],
)
def test_fit_invalid_parameter_raises(frame, parameters, message):
    with pytest.raises(ValueError, match=message):
        TabularMixture(**parameters).fit(frame)


def test_predict_invalid_input_raises(frame, model):
    with pytest.raises(ValueError, match="order differs"):
        model.predict(frame[frame.columns[::-1]])
    with pytest.raises(TypeError, match="collect"):
        model.predict(convert_to_polars(frame).lazy())


def test_gaussian_mixture_text_error_names_tabular_mixture(frame):
    with pytest.raises(ValueError, match=r"'color'.*TabularMixture"):
        GaussianMixture().fit(frame)


@pytest.mark.all_backends
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fit_array_returns_input_library(lib, dtype, rng):
    labels = rng.integers(2, size=200)
    columns = rng.normal(8.0 * labels), rng.lognormal(labels), labels + rng.integers(2, size=200)
    X = np.column_stack(columns).astype(dtype)
    X[::9, 2] = np.nan
    settings = {"categorical_features": [2], "random_state": 0}
    model, expected = (TabularMixture(2, **settings).fit(rows) for rows in (lib(X), X))
    assert_close(lib.to_numpy(model.means_), expected.means_, 1e-6)
    assert (lib.to_numpy(model.predict(lib(X))) == labels).all()
    for name in ("score_samples", "predict_proba", "impute"):
        actual = lib.to_numpy(getattr(model, name)(lib(X)))
        assert actual.dtype == dtype
        assert_close(actual, getattr(expected, name)(X), 1e-5)
    assert lib.to_numpy(model.sample(5)[0]).dtype == dtype
    assert_close(save_and_load(model).score(X), expected.score(X), 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_check_estimator_passes():
    check_estimator(TabularMixture())
