"""Tests of `save`, `load`, `to`, `to_sklearn` and `from_sklearn`."""

import gzip
import io
import json
import math
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from sklearn import mixture

import gmm_xp
from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, load

from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_initial_settings,
    make_overlapping,
    parametrize_dtype,
    parametrize_type,
)

X = make_overlapping()
NAMED_DEVICE_BACKENDS = ("numpy", "torch", "cupy", "torch-cuda")
FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL_FACTORIES = {
    "full": lambda: GaussianMixture(3, random_state=0),
    "initial_parameters": lambda: GaussianMixture(
        **make_initial_settings(X, 3, "spherical"), random_state=0
    ),
    "VEV": lambda: GaussianMixture(2, covariance_type="vev", random_state=np.random.RandomState(0)),
    "dirichlet_process": lambda: BayesianGaussianMixture(
        4, covariance_type="tied", random_state=np.random.default_rng(0)
    ),
    "dirichlet_distribution": lambda: BayesianGaussianMixture(
        3,
        covariance_type="spherical",
        weight_concentration_prior_type="dirichlet_distribution",
        random_state=0,
    ),
    "search": lambda: GaussianMixtureSearch(
        range(2, 6), covariance_types=("tied",), random_state=0
    ),
}


@pytest.mark.only(*NAMED_DEVICE_BACKENDS)
@parametrize_dtype
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_load_gives_bitwise_identical_predictions(lib, name, dtype, tmp_path):
    rows = lib(X, dtype)
    model = fit_unconverged(MODEL_FACTORIES[name](), rows)
    model.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    loaded = load(tmp_path / "model", lib.device_name)
    assert (type(loaded), vars(loaded).keys()) == (type(model), vars(model).keys())
    for method in ("predict_proba", "score_samples"):
        assert (
            lib.to_numpy(getattr(loaded, method)(rows))
            == lib.to_numpy(getattr(model, method)(rows))
        ).all()
    assert (lib.to_numpy(loaded.sample(5)[0]) == lib.to_numpy(model.sample(5)[0])).all()
    assert type(load(tmp_path / "model").mixture_.means) is np.ndarray
    model.mixture_.save(tmp_path / "model")
    assert (
        lib.to_numpy(load(tmp_path / "model").logpdf(rows))
        == lib.to_numpy(model.mixture_.logpdf(rows))
    ).all()


@pytest.mark.only(*NAMED_DEVICE_BACKENDS, "jax")
def test_to_and_load_set_device(lib, tmp_path):
    model = GaussianMixture(2, random_state=0).fit(X)
    moved = model.to(lib.device_name)
    assert_same_fit(moved, model, 0, lib.to_numpy)
    assert (model.device, moved.device) == ("auto", lib.device_name)
    assert_close(moved.score_samples(X), model.score_samples(X))
    moved.save(tmp_path / "m")
    assert (load(tmp_path / "m").device, load(tmp_path / "m").device_) == ("cpu", "cpu")


def test_partial_fit_resumes_after_load(tmp_path):
    checkpoint_index, batches = 15, np.split(make_overlapping(4000).astype("f4"), 20)
    model = GaussianMixture(3, random_state=0, warm_start=True)
    for batch in batches[:checkpoint_index]:
        model.partial_fit(batch)
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    for batch in batches[checkpoint_index:]:
        assert_same_fit(loaded.partial_fit(batch), model.partial_fit(batch), 0)
    assert_same_fit(loaded.fit(X), model.fit(X), 0)


def test_save_preserves_feature_names(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b", "ç"])
    GaussianMixture().fit(frame).save(str(tmp_path / "m"))
    assert load(tmp_path / "m").feature_names_in_.tolist() == ["a", "b", "ç"]
    with pytest.raises(ValueError, match="order"):
        load(tmp_path / "m").predict(frame.iloc[:, ::-1])


def test_save_failure_preserves_existing_file(tmp_path, monkeypatch):
    GaussianMixture().fit(X).save(tmp_path / "m")
    original_bytes = (tmp_path / "m").read_bytes()

    def raise_disk_full(file, **arrays):
        file.write(b"half a model")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        GaussianMixture(2).fit(X).save(tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


@pytest.mark.parametrize(
    ("key", "modify", "message"),
    [
        ("format_version", lambda version: version + 1, "newer.*Upgrade"),
        ("gmm_xp", None, "not a gmm_xp model"),
        ("gmm_xp", lambda header: str(header)[:-9], "inconsistent"),
        ("gmm_xp", lambda header: str(header).replace("GaussianMixture", "load"), "inconsistent"),
        ("gmm_xp", lambda header: str(header).replace('"n_iter_"', '"n_steps_"'), "lacks"),
        (
            "gmm_xp",
            lambda header: str(header).replace('"_weight_seen": ', '"_weight_seen": -'),
            "must be",
        ),
        ("shrinkage_", lambda array: array + 2, "must be"),
        ("means_", None, "lacks 'means_'"),
        ("means_", lambda array: array[:, :2], "inconsistent"),
        ("means_", lambda array: array * np.nan, "inconsistent"),
        ("means_", lambda array: array.astype(object), "not a gmm_xp model"),
        ("weights_", lambda array: 2 * array, "sum to 1"),
        ("covariances_", lambda array: 2 * array, "match precisions_cholesky"),
        ("precisions_", lambda array: 2 * array, "does not match"),
    ],
)
def test_load_rejects_modified_file(tmp_path, key, modify, message):
    GaussianMixture(2, random_state=0).fit(X).save(path := tmp_path / "m.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    value = arrays.pop(key)
    np.savez(path, **arrays, **({key: modify(value)} if modify else {}))
    with pytest.raises(ValueError, match=message):
        load(path)


def test_load_rejects_truncated_and_non_model_files(tmp_path):
    model = GaussianMixture().fit(X)
    model.save(path := tmp_path / "m")
    original_bytes = path.read_bytes()
    corrupted_bytes = original_bytes.replace(model.means_.tobytes(), (-model.means_).tobytes())
    for content in (
        b"",
        original_bytes[: len(original_bytes) // 2],
        original_bytes[:-30],
        corrupted_bytes,
        b"a,b\n1,2\n",
        pickle.dumps(model),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a gmm_xp model file"):
            load(path)


def test_load_rejects_oversized_array_header(tmp_path):
    GaussianMixture().fit(X).save(path := tmp_path / "m")
    header = io.BytesIO()
    header_fields = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, header_fields)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("huge.npy", header.getvalue())
    with pytest.raises(ValueError, match="declares more data than it holds"):
        load(path)


@pytest.mark.parametrize(
    "modify", [lambda counts: -counts, lambda counts: counts[:1], lambda counts: counts * np.nan]
)
def test_load_rejects_v1_stream_with_invalid_counts(tmp_path, modify):
    with np.load(FIXTURES / "v1" / "stream.npz") as archive:
        arrays = dict(archive)
    np.savez(tmp_path / "m.npz", **arrays | {"_memory.counts": modify(arrays["_memory.counts"])})
    with pytest.raises(ValueError, match="the stream's counts"):
        load(tmp_path / "m.npz")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires os.mkfifo")
def test_save_rejects_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        GaussianMixture().fit(X).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_save_and_load_with_file_objects(tmp_path):
    model = GaussianMixture(2, random_state=0).fit(X)
    for opener in (open, gzip.open):
        with opener(tmp_path / "m", "wb") as file:
            file.write(b"preface")
            model.save(file)
            assert not file.closed
        with opener(tmp_path / "m", "rb") as file:
            assert file.read(7) == b"preface"
            assert (load(file).score_samples(X) == model.score_samples(X)).all()
            assert not file.closed
    model.mixture_.save(buffer := io.BytesIO())
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        load(buffer)
    with pytest.raises(ValueError, match="truncated"):
        load(io.BytesIO(buffer.getvalue()[:-30]))
    for call in (load, model.save):
        with pytest.raises(TypeError, match="binary file"):
            call(io.StringIO())


@pytest.mark.parametrize("tol", [math.inf, np.inf, np.float32("inf")])
def test_save_preserves_infinite_tol(tmp_path, tol):
    GaussianMixture(2, tol=tol, random_state=0).fit(X).save(tmp_path / "m")
    assert load(tmp_path / "m").tol == math.inf


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("name", ["mixture", "gaussian", "stream", "bayesian", "search"])
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_load_reads_released_formats(name, version, tmp_path):
    """Every later release must load these fixtures, so they must not be regenerated."""
    expected_results = json.loads((FIXTURES / version / "expected.json").read_text())
    model = load(FIXTURES / version / f"{name}.npz")
    rows, expected = np.array(expected_results["rows"]), expected_results[name]
    assert type(model) is getattr(gmm_xp, expected["class"])
    scores = model.logpdf(rows) if name == "mixture" else model.score_samples(rows)
    assert_close(scores, expected["log_density"], 1e-9)
    model.save(tmp_path / "m")
    if name != "mixture":
        best_model = model.best_estimator_ if name == "search" else model
        assert best_model.shrinkage_.shape == best_model.weights_.shape
    if name == "search":
        assert np.nanargmin(model.results_["fair_criterion"]) == model.best_index_
    if name == "stream":
        assert model.partial_fit(rows).n_iter_ == expected["n_iter"] + 1


@pytest.mark.parametrize(
    "name", ["batch", "imputer", "student_t", "student_t_search", "student_t_distribution"]
)
def test_load_reads_classes_of_format_version_3(name):
    results = json.loads((FIXTURES / "v3" / "expected.json").read_text())
    model = load(FIXTURES / "v3" / f"{name}.npz")
    assert type(model).__name__ == results[name]["class"]
    scores = getattr(model, "mixture_", model).logpdf(np.array(results["rows"]))
    assert_close(scores, results[name]["log_density"], 1e-9)


@parametrize_type
@pytest.mark.parametrize("estimator_class", [GaussianMixture, BayesianGaussianMixture])
def test_to_sklearn_and_from_sklearn_preserve_predictions(
    lib, covariance_type, estimator_class, tmp_path
):
    fitted_model = fit_unconverged(
        estimator_class(3, covariance_type=covariance_type, n_init=1, random_state=0), lib(X)
    )
    sklearn_model = fit_unconverged(
        getattr(mixture, estimator_class.__name__)(
            n_components=3, covariance_type=covariance_type, random_state=0
        ),
        X,
    )
    estimator_class.from_sklearn(sklearn_model).save(tmp_path / "m")
    for model, counterpart in (
        (fitted_model, fitted_model.to_sklearn()),
        (load(tmp_path / "m"), sklearn_model),
    ):
        assert type(counterpart) is type(sklearn_model)
        assert_close(counterpart.score_samples(X), model.score_samples(X))
        assert_close(counterpart.predict_proba(X), model.predict_proba(X))
        # Refitting checks that scikit-learn accepts the converted parameters.
        assert_close(fit_unconverged(counterpart, X).score(X), model.score(X), 0.05)


def test_to_sklearn_maps_family_and_from_sklearn_rejects_invalid_model():
    model = GaussianMixture(2, covariance_type="EVI", random_state=0).fit(X)
    assert model.to_sklearn().covariance_type == "diag"
    assert_close(model.to_sklearn().score(X), model.score(X))
    with pytest.raises(TypeError, match="GaussianMixture"):
        GaussianMixture.from_sklearn(mixture.BayesianGaussianMixture())
    with pytest.raises(ValueError, match="not fitted"):
        GaussianMixture.from_sklearn(mixture.GaussianMixture())


def test_save_rejects_inconsistent_model(tmp_path):
    model = GaussianMixture().fit(X)
    model.covariances_ = 2 * model.covariances_
    with pytest.raises(ValueError, match="could not be loaded again"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())
