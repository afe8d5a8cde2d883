"""`measurement_cov`: numerical correctness, API and input validation."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import sklearn
from scipy.special import logsumexp, softmax
from sklearn.model_selection import GridSearchCV

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, bootstrap, load

from ..reference_deconvolution import (
    add_measurement_errors,
    compute_posterior,
    run_em_step,
    to_matrices,
)
from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    get_parameters,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    measure_peak_bytes,
    parametrize_type,
    to_dense,
)

parametrize_form = pytest.mark.parametrize("form", ["variances", "matrices"])
X_TRUE = make_overlapping(60)


def add_missing_values(X, measurement_cov):
    """Set about 20% of the entries of `X`, and their `measurement_cov` entries, to NaN."""
    missing_mask = np.random.default_rng(1).random(X.shape) < 0.2
    missing_mask[missing_mask.all(axis=1), 0] = False
    cov_missing_mask = (
        missing_mask
        if measurement_cov.ndim == 2
        else missing_mask[:, None] | missing_mask[..., None]
    )
    return np.where(missing_mask, np.nan, X), np.where(cov_missing_mask, np.nan, measurement_cov)


def make_plain_em_model(X, covariance_type="full", iterations=3, **settings):
    return GaussianMixture(
        **make_initial_settings(X, 3, covariance_type, iterations) | {"reg_covar": 0} | settings
    )


def run_reference_em(model, X, measurement_cov, weights, labels=None):
    covariance_type, d = model.covariance_type, X.shape[1]
    parameters = (
        model.weights_init,
        model.means_init,
        np.linalg.inv(to_dense(model.precisions_init, covariance_type, 3, d)),
    )
    for _ in range(model.max_iter):
        parameters = run_em_step(X, measurement_cov, weights, parameters, covariance_type, labels)
    return parameters


@parametrize_type
@parametrize_form
@pytest.mark.parametrize("with_options", [False, True], ids=["default", "missing-weights-labels"])
def test_fit_with_measurement_cov_matches_reference_em(
    lib, covariance_type, form, with_options, rng
):
    X, measurement_cov = add_measurement_errors(X_TRUE, form)
    weights, labels, fit_params = np.ones(60), None, {}
    if with_options:
        X, measurement_cov = add_missing_values(X, measurement_cov)
        weights, labels = rng.uniform(0.5, 2, 60), np.r_[0, 1, 2, 2, np.full(56, -1)]
        fit_params = {"sample_weight": lib(weights), "labels": lib(labels)}
    model = make_plain_em_model(X, covariance_type, missing="marginalize")
    fit_unconverged(model, lib(X), measurement_cov=lib(measurement_cov), **fit_params)
    expected = run_reference_em(model, X, measurement_cov, weights, labels)
    for actual, expected_value in zip(get_parameters(model, lib.to_numpy), expected, strict=True):
        assert_close(actual, expected_value, 1e-10)


@pytest.mark.all_backends
@pytest.mark.parametrize(("covariance_type", "form"), [("full", "matrices"), ("diag", "variances")])
@pytest.mark.slow_on_jax
def test_fit_predict_with_measurement_cov_matches_across_backends(lib, covariance_type, form):
    X, measurement_cov = add_missing_values(
        *add_measurement_errors(make_blobs([[0, 0], [9, 9]], n=60)[0], form)
    )
    model = GaussianMixture(
        2, covariance_type=covariance_type, missing="marginalize", random_state=0
    )
    expected = sklearn.clone(model).fit(X, measurement_cov=measurement_cov)
    predicted = model.fit_predict(lib(X), measurement_cov=lib(measurement_cov))
    assert_same_fit(model, expected, 1e-5, lib.to_numpy)
    assert (lib.to_numpy(predicted) == expected.predict(X, measurement_cov=measurement_cov)).all()


def test_fit_with_measurement_cov_matches_astroml():
    xdeconv = pytest.importorskip("astroML.density_estimation.xdeconv")
    X, measurement_cov = add_measurement_errors(X_TRUE, "matrices")
    model, reference = (
        fit_unconverged(make_plain_em_model(X, iterations=10), X, measurement_cov=measurement_cov),
        xdeconv.XDGMM(3),
    )
    reference.alpha, reference.mu = model.weights_init, model.means_init
    reference.V = np.linalg.inv(model.precisions_init)
    for _ in range(10):
        reference._EMstep(X, measurement_cov)
    for actual, expected in zip(
        get_parameters(model), (reference.alpha, reference.mu, reference.V), strict=True
    ):
        assert_close(actual, expected, 1e-10)
    assert_close(
        60 * model.score(X, measurement_cov=measurement_cov),
        reference.logL(X, measurement_cov),
        1e-10,
    )


@parametrize_type
@parametrize_form
def test_scoring_methods_with_measurement_cov_match_reference(lib, covariance_type, form, rng):
    model = fit_unconverged(
        make_plain_em_model(X_TRUE, covariance_type, missing="marginalize"), lib(X_TRUE)
    )
    X, measurement_cov = add_missing_values(*add_measurement_errors(X_TRUE, form))
    X[7] = np.nan
    log_joint, posterior_means, _ = compute_posterior(
        X, measurement_cov, *get_parameters(model, lib.to_numpy)
    )
    log_densities, responsibilities, counts = (
        logsumexp(log_joint, axis=1),
        softmax(log_joint, axis=1),
        rng.integers(1, 4, 60),
    )

    def call_method(name, **kwargs):
        return getattr(model, name)(lib(X), measurement_cov=lib(measurement_cov), **kwargs)

    assert_close(lib.to_numpy(call_method("score_samples")), log_densities)
    assert_close(lib.to_numpy(call_method("predict_proba")), responsibilities)
    assert (lib.to_numpy(call_method("predict")) == log_joint.argmax(axis=1)).all()
    imputed = np.where(np.isnan(X), np.einsum("nk,nkd->nd", responsibilities, posterior_means), X)
    assert_close(lib.to_numpy(call_method("impute")), imputed)
    assert_close(call_method("score"), log_densities.mean())
    assert_close(
        call_method("score", sample_weight=lib(counts)), np.average(log_densities, weights=counts)
    )
    n_parameters, deviance = model._n_parameters(), -2 * log_densities.sum()
    assert_close(call_method("aic"), deviance + 2 * n_parameters)
    assert_close(call_method("bic"), deviance + n_parameters * np.log(59))
    assert_close(
        call_method("icl"),
        call_method("bic") - 2 * np.log(np.delete(responsibilities, 7, 0).max(axis=1)).sum(),
    )


@parametrize_type
@pytest.mark.parametrize("shape", [(400, 3), (400, 3, 3)])
def test_fit_with_zero_measurement_cov_matches_fit_without_it(covariance_type, shape):
    X = make_overlapping()
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    expected = sklearn.clone(model).fit(X)
    assert_same_fit(model.fit(X, measurement_cov=np.zeros(shape)), expected, 0)
    assert_close(model.score(X, measurement_cov=np.zeros(shape)), expected.score(X))
    negligible_cov = (
        to_matrices(np.full(X.shape, 1e-14)) if len(shape) == 3 else np.full(shape, 1e-14)
    )
    assert_same_fit(
        fit_unconverged(make_plain_em_model(X, covariance_type), X, measurement_cov=negligible_cov),
        fit_unconverged(make_plain_em_model(X, covariance_type), X),
    )
    assert_close(model.fit(X, measurement_cov=negligible_cov).score(X), expected.score(X), 1e-4)


@parametrize_form
def test_fit_with_measurement_cov_treats_weights_as_row_counts(form, rng):
    X, measurement_cov = add_measurement_errors(X_TRUE, form)
    counts = rng.integers(0, 3, 60)
    expected = fit_unconverged(
        make_plain_em_model(X),
        X.repeat(counts, 0),
        measurement_cov=measurement_cov.repeat(counts, 0),
    )
    measurement_cov[counts == 0] = np.nan
    assert_same_fit(
        fit_unconverged(
            make_plain_em_model(X), X, sample_weight=counts, measurement_cov=measurement_cov
        ),
        expected,
    )


def test_fit_accepts_array_like_measurement_cov(lib):
    pd = pytest.importorskip("pandas")
    measurement_cov = np.random.default_rng(0).integers(0, 3, X_TRUE.shape)
    expected = fit_unconverged(
        make_plain_em_model(X_TRUE), X_TRUE, measurement_cov=measurement_cov.astype(float)
    )
    for equivalent_cov in (
        measurement_cov.tolist(),
        pd.DataFrame(measurement_cov),
        lib(measurement_cov),
        to_matrices(measurement_cov).astype("f4"),
    ):
        assert_same_fit(
            fit_unconverged(
                make_plain_em_model(X_TRUE), lib(X_TRUE), measurement_cov=equivalent_cov
            ),
            expected,
            to_numpy=lib.to_numpy,
        )


@parametrize_form
@pytest.mark.parametrize("chunk_sizes", ["known", pytest.param("unknown", marks=pytest.mark.slow)])
def test_fit_and_predict_with_dask_measurement_cov(form, chunk_sizes):
    da = pytest.importorskip("dask.array")
    X, measurement_cov = add_missing_values(*add_measurement_errors(make_blobs(n=1100)[0], form))
    X_dask, cov_dask = (
        da.from_array(X, chunks=(900, 1)),
        da.from_array(measurement_cov, chunks=(900, 1, 1)[: measurement_cov.ndim]),
    )
    if chunk_sizes == "unknown":
        mask = da.ones(len(X), chunks=900, dtype=bool)
        X_dask, cov_dask = X_dask[mask], cov_dask[mask]
    else:
        cov_dask = cov_dask.rechunk({0: 1700})
    model = GaussianMixture(3, missing="marginalize", random_state=0)
    expected = sklearn.clone(model).fit(X, measurement_cov=measurement_cov)
    assert_same_fit(model.fit(X_dask, measurement_cov=cov_dask), expected, 5e-3)
    for name in ("predict", "predict_proba", "score_samples", "impute"):
        actual = getattr(model, name)(X_dask, measurement_cov=cov_dask)
        assert isinstance(actual, da.Array)
        assert_close(actual.compute(), getattr(model, name)(X, measurement_cov=measurement_cov))
    for pair in ((X_dask, cov_dask), (X_dask, measurement_cov), (X, cov_dask)):
        assert_close(
            model.bic(pair[0], measurement_cov=pair[1]),
            model.bic(X, measurement_cov=measurement_cov),
        )


def test_fit_and_score_samples_on_dask_report_global_row_index():
    da = pytest.importorskip("dask.array")
    measurement_cov = np.ones(X_TRUE.shape)
    measurement_cov[47, 1] = -1
    X_dask, cov_dask = da.from_array(X_TRUE, chunks=20), da.from_array(measurement_cov, chunks=25)
    with pytest.raises(ValueError, match="Row 47 of"):
        GaussianMixture().fit(X_dask, measurement_cov=cov_dask)
    scores = GaussianMixture().fit(X_TRUE).score_samples(X_dask, measurement_cov=cov_dask)
    with pytest.raises(ValueError, match="Row 47 of"):
        scores.compute()


@pytest.mark.slow
@parametrize_form
def test_fit_with_measurement_cov_has_bounded_peak_memory(form):
    X, measurement_cov = add_measurement_errors(make_overlapping(1000), form)
    model, peaks = make_plain_em_model(X, iterations=1, n_jobs=1), []
    for n_repeats in (400, 800):  # both exceed the size limit for caching prepared blocks
        X_repeated, cov_repeated = X.repeat(n_repeats, 0), measurement_cov.repeat(n_repeats, 0)
        peaks.append(
            measure_peak_bytes(
                lambda: fit_unconverged(model, X_repeated, measurement_cov=cov_repeated)  # noqa: B023
            )
        )
    assert peaks[1] < peaks[0] + 2**20 < 40 * 2**20


INVALID_COVARIANCES = {
    "negative variance": [[1, 0], [0, -1e-9]],
    "NaN or infinite": [[1, np.nan], [np.nan, 1]],
    "infinite where X has a value": [[np.inf, 0], [0, 1]],
    "not symmetric": [[1, 0.5], [0, 1]],
    "not positive semi-definite": [[1e-12, 1.01], [1.01, 1e12]],
    "semi-definite": [[0, 0.1], [0.1, 1]],
}


@pytest.mark.parametrize("message", INVALID_COVARIANCES)
def test_fit_predict_and_bic_report_row_of_invalid_measurement_cov(lib, message):
    X = make_blobs(n=10_000)[0]
    model = GaussianMixture().fit(lib(X))
    original_means, measurement_cov = model.means_, np.tile(np.eye(2), (len(X), 1, 1))
    measurement_cov[[25_123, 29_000]] = INVALID_COVARIANCES[message]
    cov_arrays = (
        [measurement_cov, measurement_cov.diagonal(0, 1, 2)]
        if message.startswith(("neg", "inf"))
        else [measurement_cov]
    )
    for method in (model.fit, model.predict, model.bic):
        for cov_array in cov_arrays:
            with pytest.raises(ValueError, match=f"Row 25123 of measurement_cov .*{message}"):
                method(lib(X), measurement_cov=lib(cov_array))
    assert model.means_ is original_means


@pytest.mark.parametrize("shape", [(), (60,), (3, 3), (59, 3), (60, 2), (60, 3, 2), (60, 3, 3, 1)])
def test_fit_and_score_reject_wrong_measurement_cov_shape(shape):
    for method in (
        GaussianMixture().fit(X_TRUE).score,
        GaussianMixture().fit,
        GaussianMixtureSearch().fit,
    ):
        with pytest.raises(ValueError, match=r"\(60, 3\) or matrices of shape \(60, 3, 3\)"):
            method(X_TRUE, measurement_cov=np.ones(shape))


@pytest.mark.parametrize(
    "shared_cov", [0.5, np.ones(3), np.eye(3)], ids=["scalar", "vector", "matrix"]
)
def test_fit_with_shared_measurement_cov_suggests_broadcast_to(shared_cov):
    shape = (60, 3, 3) if np.ndim(shared_cov) == 2 else (60, 3)
    with pytest.raises(ValueError, match=re.escape(f"np.broadcast_to(measurement_cov, {shape})")):
        GaussianMixture().fit(X_TRUE, measurement_cov=shared_cov)
    assert (
        GaussianMixture().fit(X_TRUE, measurement_cov=np.broadcast_to(shared_cov, shape)).converged_
    )


def test_fit_with_series_measurement_cov_suggests_reshape():
    measurement_cov = pytest.importorskip("pandas").Series(np.ones(60))
    with pytest.raises(ValueError, match=re.escape("np.asarray(measurement_cov)[:, None]")):
        GaussianMixture().fit(X_TRUE[:, :1], measurement_cov=measurement_cov)
    GaussianMixture().fit(X_TRUE[:, :1], measurement_cov=np.asarray(measurement_cov)[:, None])


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_fit_and_score_reject_mismatched_measurement_cov_columns(library):
    def make_frame(values, names):
        return pytest.importorskip(library).DataFrame(dict(zip(names, values.T, strict=True)))

    X, measurement_cov = add_measurement_errors(X_TRUE, "variances")
    X, model = make_frame(X, "abc"), GaussianMixture()
    expected = model.fit(X, measurement_cov=measurement_cov).lower_bound_
    for names in ("abc", ["a_err", "b_err", "c_err"]):
        assert_close(
            model.fit(X, measurement_cov=make_frame(measurement_cov, names)).lower_bound_, expected
        )
    for method in (
        model.fit,
        model.score,
        model.predict,
        model.impute,
        GaussianMixtureSearch().fit,
    ):
        with pytest.raises(ValueError, match="measurement_cov has the labels"):
            method(X, measurement_cov=make_frame(measurement_cov, "baz"))


def test_fit_and_score_reject_measurement_cov_passed_as_y(lib):
    X, measurement_cov = add_measurement_errors(X_TRUE, "matrices")
    for model in (GaussianMixture(), GaussianMixtureSearch([1])):
        model.fit(lib(X), lib(X))
        for method in (model.fit, model.fit_predict, model.score):
            for y in (lib(measurement_cov), measurement_cov.tolist()):
                with pytest.raises(ValueError, match="measurement_cov="):
                    method(lib(X), y)


def test_fit_and_score_with_measurement_cov_reject_non_finite_input():
    model, measurement_cov = GaussianMixture().fit(X_TRUE), np.ones(X_TRUE.shape)
    for value, message in ((np.nan, "missing='marginalize'"), (np.inf, "infinity")):
        for method in (model.fit, model.predict, model.score):
            with pytest.raises(ValueError, match=message):
                method(np.r_[X_TRUE[1:], [[0, value, 0]]], measurement_cov=measurement_cov)


def test_fit_and_score_reject_measurement_cov_with_unsupported_options():
    bayesian, noise_model = (
        BayesianGaussianMixture().fit(X_TRUE),
        GaussianMixture(noise=True).fit(X_TRUE),
    )
    for method, message in (
        (bayesian.fit, "cannot be combined with .*(measurement_cov|partial_fit)"),
        (bayesian.predict, "cannot be combined with .*(measurement_cov|partial_fit)"),
        (GaussianMixture().partial_fit, "cannot be combined with .*(measurement_cov|partial_fit)"),
        (noise_model.fit, "noise cannot be combined with measurement_cov"),
        (noise_model.score, "noise cannot be combined with measurement_cov"),
        (GaussianMixtureSearch(noise=True).fit, "noise cannot be combined with measurement_cov"),
    ):
        with pytest.raises(ValueError, match=message):
            method(X_TRUE, measurement_cov=np.ones(X_TRUE.shape))


def test_bootstrap_rejects_model_fitted_with_measurement_cov(tmp_path):
    GaussianMixture().fit(X_TRUE, measurement_cov=np.ones(X_TRUE.shape)).save(tmp_path / "m")
    model = load(tmp_path / "m")
    with pytest.raises(ValueError, match="measurement_cov cannot be combined with bootstrap"):
        bootstrap(model, X_TRUE)
    assert bootstrap(model.fit(X_TRUE), X_TRUE, 5).standard_error.means.shape == (1, 3)


@parametrize_form
def test_grid_search_cv_routes_measurement_cov(form):
    X, measurement_cov = add_measurement_errors(
        np.random.default_rng(0).permutation(make_blobs()[0]), form
    )
    with sklearn.config_context(enable_metadata_routing=True):
        model = GaussianMixture(random_state=0).set_fit_request(measurement_cov=True)
        grid = GridSearchCV(
            model.set_score_request(measurement_cov=True), {"n_components": [1, 3]}, cv=2
        )
        grid.fit(X, measurement_cov=measurement_cov)
    fold_model = GaussianMixture(3, random_state=0).fit(
        X[150:], measurement_cov=measurement_cov[150:]
    )
    assert_close(
        grid.cv_results_["split0_test_score"][1],
        fold_model.score(X[:150], measurement_cov=measurement_cov[:150]),
    )


def test_load_released_deconvolved_model():
    fixture_directory = Path(__file__).parents[1] / "fixtures" / "v2"
    expected = json.loads((fixture_directory / "deconvolved.json").read_text())
    actual = load(fixture_directory / "deconvolved.npz").score_samples(
        expected["rows"], measurement_cov=expected["errors"]
    )
    assert_close(actual, expected["log_density"], 1e-9)
