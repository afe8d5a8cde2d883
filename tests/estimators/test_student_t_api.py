"""The interfaces of `StudentTMixture`, `StudentTMixtureSearch` and `StudentTDistribution`."""

import io
import math
import pickle
import warnings

import numpy as np
import pytest
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

from gmm_xp import (
    GaussianMixtureSearch,
    Mixture,
    StudentTDistribution,
    StudentTMixture,
    StudentTMixtureSearch,
    load,
)

from ..reference_student_t import (
    compute_t_log_density,
    compute_t_log_joint,
    get_t_parameters,
    make_student_t,
)
from ..support import assert_close, parametrize_dtype, parametrize_type, to_dense

X, LABELS = make_student_t([[0, 0], [12, 0]], [300, 150], dof=2.5)
WEIGHTS, MEANS, DOF = np.array([0.3, 0.7]), np.array([[0.0, 1, 2], [4, 0, -1]]), np.array([0.7, 90])
MATRIX = np.array([[2, 0.5, 0], [0.5, 1, -0.3], [0, -0.3, 3]])
SCALES = {
    "full": np.array([MATRIX, MATRIX[::-1, ::-1] / 2]),
    "tied": MATRIX,
    "diag": np.array([[1.0, 2, 3], [0.5, 4, 1]]),
    "spherical": np.array([2, 0.5]),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        StudentTMixture(),
        StudentTMixture(missing="marginalize", degrees_of_freedom="tied"),
        StudentTMixtureSearch([1], covariance_types=("full", "diag")),
    ],
    ids=repr,
)
def test_check_estimator_passes(model):
    results = check_estimator(model, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_check_estimator_search_over_n_components_passes():
    reason = (
        "With 9 distinct rows in 30 features, the variance floor decides the selection, and it "
        "differs between repeated and weighted rows."
    )
    check_estimator(
        StudentTMixtureSearch([1, 2]),
        expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason},
    )


@parametrize_type
@parametrize_dtype
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_logpdf_matches_scipy(lib, rng, covariance_type, dtype, missing_fraction):
    rows = (3 * rng.standard_cauchy((50, 3))).astype(dtype)
    rows[rng.random(rows.shape) < missing_fraction] = np.nan
    distribution = StudentTDistribution(
        WEIGHTS, lib(MEANS), SCALES[covariance_type], DOF, covariance_type
    )
    parameters = WEIGHTS, MEANS, to_dense(SCALES[covariance_type], covariance_type, 2, 3), DOF
    tol, exact_rows = 1e-10 if dtype == "float64" else 1e-4, rows.astype(float)
    actual = lib.to_numpy(distribution.logpdf(lib(rows)))
    assert actual.dtype == dtype
    assert_close(actual, compute_t_log_density(exact_rows, *parameters), tol)
    actual = lib.to_numpy(distribution.component_logpdf(lib(rows)))
    assert_close(actual, compute_t_log_joint(exact_rows, *parameters) - np.log(WEIGHTS), tol)
    actual = lib.to_numpy(distribution.marginal([2, 0]).logpdf(lib(rows[:, [2, 0]])))
    assert_close(actual, compute_t_log_density(exact_rows * [1, np.nan, 1], *parameters), tol)


def test_component_logpdf_infinite_degrees_of_freedom_is_gaussian(rng):
    rows = rng.normal(size=(20, 3))
    distribution = StudentTDistribution(WEIGHTS, MEANS, SCALES["full"], [math.inf, 3])
    expected = Mixture(WEIGHTS, MEANS, SCALES["full"]).component_logpdf(rows)
    assert_close(distribution.component_logpdf(rows)[:, 0], expected[:, 0], 1e-12)


def test_predict_proba_extreme_row_goes_to_heaviest_tail():
    distribution = StudentTDistribution(WEIGHTS, MEANS, SCALES["full"], DOF)
    rows = np.array([[1e30, 0, 0], [0, -1e200, 0]])
    assert_close(distribution.predict_proba(rows), [[1, 0], [1, 0]])
    assert (distribution.logpdf(rows) < -200).all()


@parametrize_type
def test_sample_matches_marginal_cdf(lib, covariance_type):
    distribution = StudentTDistribution(
        WEIGHTS, lib(MEANS), SCALES[covariance_type], DOF, covariance_type
    )
    direction = np.array([1, 2, -1])
    scales = np.sqrt(
        to_dense(SCALES[covariance_type], covariance_type, 2, 3) @ direction @ direction
    )

    def compute_cdf(x):
        return stats.t.cdf(x[:, None], DOF, MEANS @ direction, scales) @ WEIGHTS

    rows = lib.to_numpy(distribution.sample(10_000, random_state=0))
    assert stats.kstest(rows @ direction, compute_cdf).pvalue > 1e-3


@parametrize_type
def test_density_threshold_encloses_mass(covariance_type):
    distribution = StudentTDistribution(
        WEIGHTS, MEANS, SCALES[covariance_type], DOF, covariance_type
    )
    masses = np.array([0.1, 0.5, 0.95])
    log_densities = distribution.logpdf(distribution.sample(200_000, random_state=0))
    enclosed = (log_densities[:, None] >= distribution.density_threshold(masses)).mean(axis=0)
    assert abs(enclosed - masses).max() < 0.004


@pytest.mark.parametrize("dof", [1, 5, math.inf])
def test_density_threshold_one_component_is_exact(dof):
    distribution = StudentTDistribution([1.0], [[0.0]], [1.0], dof, "spherical")
    expected = stats.t.logpdf(stats.t.isf(5e-6, dof), dof)
    assert_close(distribution.density_threshold(1 - 1e-5), expected, 1e-4)


@pytest.mark.parametrize(("dof", "count"), [("auto", 13), ("tied", 12), (4, 11)])
def test_criteria_count_degrees_of_freedom(dof, count):
    model = StudentTMixture(2, degrees_of_freedom=dof, random_state=0).fit(X)
    deviance = -2 * compute_t_log_density(X, *get_t_parameters(model)).sum()
    entropy = -np.log(model.predict_proba(X).max(axis=1)).sum()
    assert_close(model.aic(X), deviance + 2 * count)
    assert_close(model.bic(X), deviance + count * math.log(len(X)))
    assert_close(model.icl(X), model.bic(X) + 2 * entropy)
    assert f"{model.bic(X):.2f}" in str(model.summary())
    assert f"{model.degrees_of_freedom_[1]:.3g}" in str(model.summary())


def test_search_selects_true_count_where_gaussians_do_not():
    settings = {"n_components": range(1, 6), "covariance_types": "spherical", "random_state": 0}
    search = StudentTMixtureSearch(**settings).fit(X)
    assert search.best_params_ == {"n_components": 2, "covariance_type": "spherical"}
    assert_close(search.results_["bic"][search.best_index_], search.bic(X))
    assert "degrees of freedom" in str(search.summary())
    with warnings.catch_warnings(action="ignore"):  # it gives outliers their own components
        assert GaussianMixtureSearch(**settings).fit(X).best_params_["n_components"] > 2


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: StudentTMixture(2, random_state=0).fit(np.c_[X, X.sum(axis=1)]),
        lambda: StudentTMixture(2, degrees_of_freedom=math.inf, random_state=0).fit(X),
        lambda: StudentTMixture(2, covariance_type="tied", random_state=0).fit(X.astype("f4")),
        lambda: StudentTMixtureSearch([2], covariance_types="diag", random_state=0).fit(X),
    ],
)
def test_save_and_pickle_preserve_results(build_model, tmp_path):
    model = build_model()
    rows = model.sample(20)[0]
    model.save(tmp_path / "model.npz")
    for restored in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert (restored.score_samples(rows) == model.score_samples(rows)).all()
        assert str(restored.summary()) == str(model.summary())
    model.mixture_.save(file := io.BytesIO())
    for restored in (load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model.mixture_))):
        assert (restored.logpdf(rows) == model.score_samples(rows)).all()


@pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")
def test_to_moves_fitted_arrays(lib):
    search = StudentTMixtureSearch([2], covariance_types="full", random_state=0).fit(X)
    moved = search.to(lib.device_name)
    assert_close(lib.to_numpy(moved.mixture_.scales), search.best_estimator_.scales_)
    assert_close(lib.to_numpy(moved.score_samples(lib(X))), search.score_samples(X))


def test_score_samples_follows_edited_attributes():
    model = StudentTMixture(2, random_state=0).fit(X)
    model.score(X)
    model.degrees_of_freedom_[0], model.scales_[1] = 9, np.eye(2)
    assert_close(model.score_samples(X), compute_t_log_density(X, *get_t_parameters(model)))


def test_fit_data_frame_names_features():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b"])
    model = StudentTMixture(2, random_state=0).fit(frame)
    assert_close(model.mixture_.marginal("b").means, model.means_[:, 1:])
    with pytest.raises(ValueError, match="order"):
        model.predict(frame[["b", "a"]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("degrees_of_freedom", value) for value in (0, -1, math.nan, "free", True, [3, 4])),
        *(("covariance_type", value) for value in ("VEV", "factor", None)),
        ("n_components", 0),
    ],
)
def test_fit_invalid_parameter_keeps_previous_fit(name, value):
    model = StudentTMixture(2, random_state=0).fit(X)
    expected = model.bic(X)
    with pytest.raises(ValueError, match=name.replace("_", ".")):
        model.set_params(**{name: value}).fit(X)
    assert model.bic(X) == expected


def test_distribution_invalid_parameters_raise():
    with pytest.raises(ValueError, match="degrees_of_freedom must be one number above 0, or 2"):
        StudentTDistribution(WEIGHTS, MEANS, SCALES["full"], [1, 0])
    with pytest.raises(ValueError, match="scales must be symmetric and positive definite"):
        StudentTDistribution(WEIGHTS, MEANS, -SCALES["full"], 3)
    with pytest.raises(ValueError, match="rank must be an integer from 1 to n_features=3"):
        StudentTDistribution(WEIGHTS, MEANS, SCALES["full"], 3, rank=4)


@pytest.mark.parametrize("model", [StudentTMixture(), StudentTMixtureSearch()], ids=repr)
def test_predict_unfitted_raises(model):
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("estimator_class", [StudentTMixture, StudentTMixtureSearch])
def test_student_t_estimators_share_gaussian_interface(estimator_class, rng):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"])
    model = estimator_class(1, random_state=0).fit(frame)
    np.testing.assert_equal(model.sample(5), model.sample(5, random_state=0))
    assert (model.sample(5)[0] != model.sample(5, random_state=1)[0]).all()
    for method in (model.fit, model.predict, model.score, model.bic, model.mixture_.logpdf):
        with pytest.raises(ValueError, match="column 'b'"):
            method(frame.assign(b=np.inf))
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match="sample_weight"):
            method(frame, sample_weight=np.ma.masked_equal(np.arange(1.0, 41.0), 3))
    with pytest.raises(ValueError, match="n_init"):
        estimator_class(1, n_init=10**12).fit(frame)


@pytest.mark.parametrize("name", ["weights_", "means_", "scales_", "degrees_of_freedom_"])
def test_search_attribute_error_refers_to_best_estimator(name):
    with pytest.raises(AttributeError, match=f"use best_estimator_.{name}"):
        getattr(StudentTMixtureSearch(), name)
