"""Tests of scikit-learn's API conventions and of input validation messages."""

import io
import os
import pickle
import re
import subprocess
import sys

import array_api_compat as compat
import numpy as np
import pytest
import scipy.sparse
from sklearn import mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, load

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    assert_same_fit,
    is_same_partition,
    make_blobs,
    make_overlapping,
    measure_peak_bytes,
)

X = make_overlapping(60, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        GaussianMixture(),
        GaussianMixture(missing="marginalize"),
        BayesianGaussianMixture(),
        pytest.param(GaussianMixtureSearch(), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_check_estimator_passes(model):
    results = check_estimator(model, on_fail=None)
    assert {
        result["check_name"]: result["exception"]
        for result in results
        if result["status"] == "failed"
    } == {}
    assert sum(result["status"] == "passed" for result in results) > 30


def test_grid_search_cv_with_pipeline_selects_n_components():
    X, labels = make_blobs()
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    order = np.random.default_rng(0).permutation(len(X))
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 2, 3]}).fit(X[order])
    assert search.best_params_ == {"gaussianmixture__n_components": 3}
    assert is_same_partition(search.predict(X), labels)


@pytest.mark.only("numpy", "torch", "jax", "cupy", "torch-cuda")
def test_pickle_and_clone_preserve_model(lib):
    model = GaussianMixture(2, n_init=1, random_state=0)
    labels = lib.to_numpy(model.fit_predict(lib(X)))
    assert (lib.to_numpy(pickle.loads(pickle.dumps(model)).predict(lib(X))) == labels).all()
    assert_same_fit(clone(model).fit(X), model, other_to_numpy=lib.to_numpy)


def test_score_samples_uses_assigned_and_edited_attributes():
    sklearn_model = mixture.GaussianMixture(2, random_state=0).fit(X)
    model = GaussianMixture(2)
    for name in ("weights_", "means_", "covariances_", "precisions_cholesky_"):
        setattr(model, name, getattr(sklearn_model, name).copy())
    assert_close(model.score_samples(X), sklearn_model.score_samples(X))
    for estimator in (model, sklearn_model):
        estimator.means_[0] += 1
    assert_close(model.score_samples(X), sklearn_model.score_samples(X))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("assigned", ["covariances", "cholesky", "lower_cholesky"])
def test_score_samples_with_assigned_covariances_or_cholesky_factors(
    tmp_path, covariance_type, assigned
):
    X = make_overlapping(600, 9, 2)
    reference = mixture.GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(X)
    attributes = {"weights_": reference.weights_.tolist(), "means_": reference.means_}
    if assigned != "cholesky":
        attributes["covariances_"] = reference.covariances_
    if assigned != "covariances":
        is_lower_triangular = assigned == "lower_cholesky" and covariance_type in ("full", "tied")
        attributes["precisions_cholesky_"] = (
            np.linalg.cholesky(reference.precisions_)
            if is_lower_triangular
            else reference.precisions_cholesky_
        )
    model, sklearn_model = (
        estimator_class(2, covariance_type=covariance_type)
        for estimator_class in (GaussianMixture, mixture.GaussianMixture)
    )
    for estimator in (model, sklearn_model):
        vars(estimator).update(attributes)
    model.save(tmp_path / "model")
    copies = (
        load(tmp_path / "model"),
        model.to_sklearn(),
        GaussianMixture.from_sklearn(sklearn_model),
    )
    for estimator in (model, *copies):
        assert_close(estimator.score_samples(X), reference.score_samples(X))
    for estimator in copies:
        assert_close(estimator.precisions_, reference.precisions_)


def test_sample_uses_scaled_covariances():
    model = GaussianMixture(random_state=0).fit(X)
    original_offsets = model.sample(50)[0] - model.means_
    model.covariances_ *= 100
    assert_close(model.sample(50)[0] - model.means_, 10 * original_offsets)


def replace_entry(value):
    return np.where(np.arange(120).reshape(60, 2) == 7, value, X)


@pytest.mark.all_backends
@pytest.mark.parametrize(
    ("X_invalid", "message"),
    [
        (replace_entry(np.nan), "NaN.*missing='marginalize'"),
        (replace_entry(np.inf), "infinity"),
        (replace_entry(-np.inf), "infinity"),
        (X[:0], "empty"),
        (X[:, :0], "empty"),
        (X[:, 0], r"reshape\(-1, 1\)"),
        (X[None], "3D"),
        (X + 1j, "Complex"),
    ],
)
def test_fit_and_predict_reject_invalid_array_and_preserve_model(lib, X_invalid, message):
    for covariance_type in ("full", "tied", "spherical"):
        model = GaussianMixture(2, covariance_type=covariance_type, n_init=1, random_state=0).fit(X)
        original_score = model.score(X)
        for method_name in (
            "fit",
            "partial_fit",
            "predict",
            "predict_proba",
            "score_samples",
            "score",
            "bic",
        ):
            with pytest.raises(ValueError, match=message):
                getattr(model, method_name)(lib(X_invalid))
        assert model.score(X) == original_score


@pytest.mark.parametrize(
    ("X_invalid", "error", "message"),
    [
        (scipy.sparse.csr_array(X), TypeError, "toarray"),
        (X[:2], ValueError, "fewer components"),
        ([[1, 2], [3]], ValueError, "ragged"),
        (X.astype(str), ValueError, "not numbers"),
        (X.astype(str).astype(object), ValueError, "text"),
        (np.zeros((9, 2), "datetime64[s]"), ValueError, "not numbers"),
    ],
)
def test_fit_rejects_unsupported_input(X_invalid, error, message):
    with pytest.raises(error, match=message):
        GaussianMixture(3).fit(X_invalid)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", 0),
        ("n_components", 2.0),
        ("n_components", True),
        ("covariance_type", "round"),
        ("tol", -1),
        ("tol", "tight"),
        ("reg_covar", np.nan),
        ("max_iter", -1),
        ("n_init", 0),
        ("init_params", "ward"),
        ("missing", "drop"),
        ("random_state", "seed"),
        ("warm_start", "yes"),
        ("verbose_interval", 0),
        ("device", "gpu"),
        ("device", None),
        ("n_jobs", 0),
        ("weights_init", [0.5, 0.6]),
        ("weights_init", [1.5, -0.5]),
        ("weights_init", [1.0]),
        ("means_init", np.zeros((2, 3))),
        ("means_init", np.full((2, 2), np.nan)),
        ("precisions_init", np.eye(2)),
        ("precisions_init", [np.eye(2), -np.eye(2)]),
        ("precisions_init", [np.eye(2), [[1, 0.5], [0, 1]]]),
    ],
)
def test_fit_names_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        GaussianMixture(2).set_params(**{name: value}).fit(X)


@pytest.mark.parametrize("labels_init", [np.full(60, 2), np.full(60, -1), np.full(60, 0.5), [0, 1]])
def test_fit_rejects_invalid_labels_init(labels_init):
    with pytest.raises(ValueError, match="labels_init"):
        GaussianMixture(2).fit(X, labels_init=labels_init)


def test_predict_rejects_wrong_feature_count():
    with pytest.raises(ValueError, match=r"X has 1 features.*expecting 2"):
        GaussianMixture().fit(X).predict(X[:, :1])


@pytest.mark.parametrize("model", [GaussianMixture(), GaussianMixtureSearch()], ids=repr)
def test_predict_and_other_methods_raise_when_unfitted(model, tmp_path):
    arguments_by_method = {
        "predict": X,
        "score": X,
        "bic": X,
        "impute": X,
        "sample": 1,
        "to": "cpu",
        "save": tmp_path / "m",
    }
    for method_name, argument in arguments_by_method.items():
        with pytest.raises(NotFittedError, match="Call 'fit'"):
            getattr(model, method_name)(argument)
    assert not hasattr(model, "mixture_")


@pytest.mark.parametrize(("device", "library"), [("cuda:7", "cupy"), ("torch:cuda:7", "torch")])
def test_fit_without_backend_suggests_package(monkeypatch, device, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"pip install {library}"):
        GaussianMixture(device=device).fit(X)


def test_to_cuda_without_cuda_libraries_suggests_package(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").touch()
    (tmp_path / "cupyx.py").write_text("raise ImportError('libcublas.so.12: no such file')")
    program = "import gmm_xp; gmm_xp.Mixture([1], [[0]], [1], 'spherical').to('cuda')"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r"CUDA libraries.*pip install cupy-cuda12x\[ctk]", process.stderr)


@pytest.mark.all_backends
def test_fit_to_and_load_accept_native_device_objects(lib):
    device = compat.device(lib(X))
    model = GaussianMixture(2, n_init=1, random_state=0, device=device).fit(X)
    cloned = clone(model)
    assert cloned.device == device
    assert_same_fit(cloned.fit(X), GaussianMixture(2, n_init=1, random_state=0).fit(X), 1e-6)
    model.save(file := io.BytesIO())
    for moved in (model.to(device), load(io.BytesIO(file.getvalue()), device)):
        assert moved.device_ == model.device_
        assert (lib.to_numpy(moved.means_) == model.means_).all()
    assert (lib.to_numpy(model.mixture_.to(device).means) == model.means_).all()
    assert (pickle.loads(pickle.dumps(model)).predict(X) == model.predict(X)).all()


@pytest.mark.parametrize("settings", [{}, {"tol": 1e-9}, {"n_init": 2}])
def test_fit_warns_at_max_iter(settings):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model = GaussianMixture(4, max_iter=2, random_state=0, **settings).fit(make_overlapping())
    assert (model.n_iter_, model.converged_) == (2, False)


@pytest.mark.parametrize("changed_params", [{"n_components": 3}, {"covariance_type": "diag"}])
def test_fit_with_warm_start_rejects_changed_structure(changed_params):
    model = GaussianMixture(2, warm_start=True, random_state=0).fit(X)
    original_bic = model.bic(X)
    with pytest.raises(ValueError, match="warm_start=False"):
        model.set_params(**changed_params).fit(X)
    assert model.bic(X) == original_bic


@pytest.mark.parametrize("make_random_state", [int, np.random.RandomState, np.random.default_rng])
def test_fit_is_reproducible_for_each_random_state_type(make_random_state):
    first, second = (
        GaussianMixture(3, random_state=make_random_state(5)).fit(make_overlapping())
        for _ in range(2)
    )
    assert_same_fit(first, second, 0)


def test_repr_of_factor_model_allocates_no_square_matrix(rng):
    n_features = 3000
    model = GaussianMixture(covariance_type="factor", n_factors=2).fit(
        rng.normal(size=(30, n_features))
    )
    assert (
        measure_peak_bytes(lambda: (dir(model), model._repr_mimebundle_()))
        < 8 * n_features * n_features / 5
    )
    assert "loadings_" in dir(model)
