"""Every supported input format gives the same result as a contiguous NumPy array."""

import numpy as np
import pytest

from gmm_xp import GaussianMixture, Mixture

from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_initial_settings,
    make_overlapping,
)

X = (make_overlapping(300, separation=3) * 8 + 80).round()
FEATURE_NAMES = ["a", "b", "c"]


def make_pandas_frame(values=X):
    return pytest.importorskip("pandas").DataFrame(values, columns=FEATURE_NAMES)


def make_polars_frame(values=X):
    return pytest.importorskip("polars").DataFrame(values, schema=FEATURE_NAMES, orient="row")


INPUT_FACTORIES = {
    "list": X.tolist,
    "fortran": lambda: np.asfortranarray(X),
    "strided": lambda: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda: np.broadcast_to(X, X.shape),
    "big-endian": lambda: X.astype(">f8"),
    "objects": lambda: X.astype(int).astype(object),
    "uint8": lambda: X.astype("u1"),
    "uint32": lambda: X.astype("u4"),
    "big-endian int": lambda: X.astype(">i2"),
    "long double": lambda: X.astype(np.longdouble),
    "empty mask": lambda: np.ma.masked_array(X),
    "pandas": make_pandas_frame,
    "pandas mixed": lambda: make_pandas_frame().astype(
        {"a": "int16", "b": "Float64", "c": "Int64"}
    ),
    "polars": make_polars_frame,
}


@pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")
@pytest.mark.parametrize("input_format", INPUT_FACTORIES)
def test_fit_is_independent_of_input_format(lib, input_format):
    expected = GaussianMixture(3, random_state=0).fit(X)
    model = GaussianMixture(3, random_state=0, device=lib.device_name).fit(
        INPUT_FACTORIES[input_format]()
    )
    assert_same_fit(model, expected, 1e-7)
    assert_close(
        model.score_samples(INPUT_FACTORIES[input_format]()), expected.score_samples(X), 1e-7
    )
    assert_close(model.predict(INPUT_FACTORIES[input_format]()[:1]), expected.predict(X[:1]))


@pytest.mark.all_backends
@pytest.mark.parametrize(
    ("dtype", "expected_dtype"),
    [("bool", "f8"), ("int16", "f8"), ("int64", "f8"), ("float16", "f4")],
)
def test_fit_promotes_input_dtype(lib, dtype, expected_dtype):
    if (lib.name, dtype) == ("strict", "float16"):
        dtype = "float32"  # the array API standard has no half precision
    values = (X % 2 if dtype == "bool" else X).astype(dtype)
    settings = make_initial_settings(values.astype(float), 2, iterations=1)
    expected = fit_unconverged(GaussianMixture(**settings), values.astype(expected_dtype))
    model = fit_unconverged(GaussianMixture(**settings), lib(values))
    assert_same_fit(model, expected, 1e-6, lib.to_numpy)
    for name in ("score_samples", "predict_proba", "impute"):
        actual = lib.to_numpy(getattr(model, name)(lib(values)))
        assert actual.dtype == expected_dtype
        assert_close(actual, getattr(expected, name)(values.astype(expected_dtype)), 1e-4)


@pytest.mark.only("torch", "torch-cuda")
def test_fit_ignores_requires_grad_autocast_and_matmul_precision(lib):
    torch = lib.module
    values = make_overlapping(30_000, 8).astype("f4")
    expected = fit_unconverged(GaussianMixture(**make_initial_settings(values)), values)
    rows = lib(values).requires_grad_()
    matmul = (torch.backends.cuda if rows.is_cuda else torch.backends.mkldnn).matmul
    original_precision = matmul.fp32_precision
    try:
        for precision in (original_precision, "tf32" if rows.is_cuda else "bf16"):
            matmul.fp32_precision = precision
            with torch.autocast(rows.device.type, dtype=torch.bfloat16):
                model = fit_unconverged(
                    GaussianMixture(**make_initial_settings(values), n_jobs=2), rows
                )
                scores = model.score_samples(rows)
                assert torch.is_autocast_enabled(rows.device.type)
            assert matmul.fp32_precision == precision
            assert not scores.requires_grad
            assert_same_fit(model, expected, 1e-4, lib.to_numpy)
            assert_close(lib.to_numpy(scores), expected.score_samples(values), 1e-4)
    finally:
        matmul.fp32_precision = original_precision


@pytest.mark.only("torch", "torch-cuda")
def test_predict_proba_with_bfloat16_and_inference_mode(lib):
    rows = lib(np.tile(X, (1000, 1))).to(lib.module.bfloat16)
    with lib.module.inference_mode():
        model = GaussianMixture(3, random_state=0, n_jobs=2).fit(rows)
        expected = model.predict_proba(rows)
    assert_close(lib.to_numpy(model.predict_proba(rows.float())), lib.to_numpy(expected), 1e-6)


@pytest.mark.parametrize("input_format", ["masked", "masked rows", "pandas", "polars", "None"])
def test_fit_treats_masked_and_null_entries_as_missing(input_format):
    mask = np.random.default_rng(0).random(X.shape) < 0.1
    X_missing = np.where(mask, np.nan, X)
    X_input = {
        "masked": lambda: np.ma.masked_array(X.astype(int), mask),
        "masked rows": lambda: list(np.ma.masked_array(X, mask)),
        "pandas": lambda: make_pandas_frame(X_missing).astype("Int64"),
        "polars": lambda: make_polars_frame(X_missing).fill_nan(None).cast(int),
        "None": lambda: np.where(mask, None, X).tolist(),
    }[input_format]()
    with pytest.raises(ValueError, match="missing='marginalize'"):
        GaussianMixture(2).fit(X_input)
    model, expected = (
        GaussianMixture(2, missing="marginalize", random_state=0).fit(data)
        for data in (X_input, X_missing)
    )
    assert_same_fit(model, expected)


@pytest.mark.parametrize("make_frame", [make_pandas_frame, make_polars_frame])
def test_fit_and_predict_validate_dataframe_columns(make_frame):
    frame = make_frame()
    model = GaussianMixture().fit(frame)
    assert model.feature_names_in_.tolist() == FEATURE_NAMES
    with pytest.raises(ValueError, match="order differs"):
        model.predict(frame[["b", "a", "c"]])
    with pytest.raises(ValueError, match=r"Missing: \['c'\]"):
        model.score(frame[["a", "b"]])
    with pytest.raises(ValueError, match=r"Column 'city'.*text"):
        model.fit(type(frame)({"size": [1.0, 2.0], "city": ["1", "2"]}))
    assert model.feature_names_in_.tolist() == FEATURE_NAMES
    assert not hasattr(model.fit(X), "feature_names_in_")


def test_fit_with_arrow_table_records_feature_names(rng):
    X = rng.normal(size=(60, 2)) * [1, 5]
    table = pytest.importorskip("pyarrow").table({"a": X[:, 0], "b": X[:, 1]})
    model = GaussianMixture().fit(table)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert_close(model.score_samples(table.slice(10, 5)), model.mixture_.logpdf(X[10:15]))
    for score in (model.score_samples, model.mixture_.logpdf):
        with pytest.raises(ValueError, match="order differs"):
            score(table.select(["b", "a"]))


def test_logpdf_rejects_reordered_integer_columns(rng):
    frame = pytest.importorskip("pandas").DataFrame(rng.normal(size=(60, 2)) * [1, 5])
    mixture = GaussianMixture().fit(frame).mixture_
    assert_close(mixture.logpdf(frame), mixture.logpdf(frame.set_axis(["a", "b"], axis=1)))
    with pytest.raises(ValueError, match="order differs"):
        mixture.logpdf(frame[[1, 0]])


@pytest.mark.only("torch")
def test_mixture_accepts_weights_normalized_in_bfloat16(lib):
    weights = lib(np.array([0.3, -0.2, 0.9])).bfloat16().softmax(0)
    mixture = Mixture(weights, lib(np.zeros((3, 1))), lib(np.ones(3)), "spherical")
    assert_close(lib.to_numpy(mixture.weights).sum(), 1)
