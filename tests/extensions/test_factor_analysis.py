"""Factor covariances: the distribution, interaction with other options, and serialization."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from gmm_xp import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureClassifier,
    GaussianMixtureSearch,
    Mixture,
    bootstrap,
    fit_many,
    likelihood_ratio_test,
    load,
)

from ..factor_models import (
    DEFINING,
    LABELS,
    TRUTH,
    X,
    add_missing_values,
    assert_same_factor_fit,
    make_factor_model,
    make_factor_parameters,
    make_fitted_model,
    sample_factor_rows,
    to_dense_parameters,
)
from ..support import (
    assert_close,
    compute_log_density,
    compute_log_joint,
    fit_unconverged,
    is_same_partition,
    parametrize_dtype,
)

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v2"


# Distribution


@pytest.mark.all_backends
@parametrize_dtype
@pytest.mark.slow_on_jax
def test_from_factors_densities_match_dense_mixture(lib, dtype):
    parameters = [array.astype(dtype) for array in make_factor_parameters(separation=0.5)]
    rows, tol = (
        sample_factor_rows(50, *parameters)[0].astype(dtype),
        1e-10 if dtype == "float64" else 1e-4,
    )
    mixture, dense = (
        Mixture.from_factors(*map(lib, parameters)),
        to_dense_parameters(*map(np.float64, parameters)),
    )
    assert_close(lib.to_numpy(mixture.logpdf(lib(rows))), compute_log_density(rows, *dense), tol)
    responsibilities = softmax(compute_log_joint(rows, *dense), axis=1)
    assert_close(lib.to_numpy(mixture.predict_proba(lib(rows))), responsibilities, tol)
    assert_close(lib.to_numpy(mixture.covariances), dense[2], tol)
    assert lib.to_numpy(mixture.loadings).dtype == dtype


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_from_factors_derived_quantities_match_dense_mixture(lib):
    parameters = make_factor_parameters(separation=0.5)
    mixture, dense = (
        Mixture.from_factors(*map(lib, parameters)),
        Mixture(*to_dense_parameters(*parameters)),
    )
    rows = sample_factor_rows(20, *parameters)[0]
    for method in ("mahalanobis", "component_logpdf"):
        assert_close(
            lib.to_numpy(getattr(mixture, method)(lib(rows))), getattr(dense, method)(rows)
        )
    assert_close(lib.to_numpy(mixture.covariance()), dense.covariance())
    assert_close(lib.to_numpy(mixture.precisions_cholesky), dense.precisions_cholesky)
    for actual, expected in zip(
        mixture.regress([4, 1], lib(rows[:, :2])), dense.regress([4, 1], rows[:, :2]), strict=True
    ):
        assert_close(lib.to_numpy(actual), expected)
    for derive in (lambda m: m.marginal([5, 0, 2]), lambda m: m.conditional([6, 1], [0.5, -1.0])):
        actual, expected = derive(mixture), derive(dense)
        assert (actual.covariance_type, actual.loadings.shape[2]) == ("factor", 2)
        for name in ("weights", "means", "covariances"):
            assert_close(lib.to_numpy(getattr(actual, name)), getattr(expected, name))
    assert_close(
        lib.to_numpy(mixture.marginal(3).ppf(lib([0.1, 0.7]))), dense.marginal(3).ppf([0.1, 0.7])
    )


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_sample_matches_factor_mixture_moments(lib):
    parameters = make_factor_parameters(separation=0.5)
    mixture, dense = (
        Mixture.from_factors(*map(lib, parameters)),
        Mixture(*to_dense_parameters(*parameters)),
    )
    rows = lib.to_numpy(mixture.sample(60_000, 0))
    assert_close(np.cov(rows.T), dense.covariance(), 0.08)
    in_region = dense.logpdf(rows) >= mixture.density_threshold(0.8)
    assert in_region.mean() == pytest.approx(0.8, abs=0.01)


def test_statistics_are_additive_with_diagonal_scatter(lib):
    mixture, expected = (
        Mixture.from_factors(*TRUTH),
        Mixture(*to_dense_parameters(*TRUTH)).statistics(X),
    )
    actual = mixture.statistics(lib(X[:100])) + mixture.statistics(lib(X[100:]))
    assert_close(lib.to_numpy(actual.means), expected.means)
    assert_close(lib.to_numpy(actual.scatter), np.diagonal(expected.scatter, axis1=1, axis2=2))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (2, np.ones((3, 8)), "loadings should have the shape"),
        (2, np.ones((3, 8, 0)), "one factor or more"),
        (2, np.full((3, 8, 2), np.nan), "loadings contains NaN"),
        (3, np.ones(8), "specific_variances should have the shape"),
        (3, np.zeros((3, 8)), "must be above 0"),
    ],
)
def test_from_factors_rejects_invalid_parameters(index, value, message):
    with pytest.raises(ValueError, match=message):
        Mixture.from_factors(*TRUTH[:index], value, *TRUTH[index + 1 :])


@pytest.mark.only("torch")
def test_logpdf_tracks_in_place_torch_parameter_updates(lib):
    leaves = [lib(array).requires_grad_() for array in TRUTH]
    mixture, rows, torch = Mixture.from_factors(*leaves), lib(X[:20]), lib.module
    with torch.no_grad():
        leaves[2] *= 1.5
    actual, reference = mixture.logpdf(rows).sum(), mixture.to_torch().log_prob(rows).sum()
    expected = compute_log_density(X[:20], *to_dense_parameters(*map(lib.to_numpy, leaves))).sum()
    assert_close(lib.to_numpy(actual), expected)
    for pair in zip(*(torch.autograd.grad(v, leaves) for v in (actual, reference)), strict=True):
        assert_close(*map(lib.to_numpy, pair))
    assert mixture.conditional([0], [1.0]).loadings.requires_grad


@pytest.mark.only("jax")
def test_logpdf_is_differentiable_as_jax_pytree(lib):
    jax, mixture = lib.module, Mixture.from_factors(*map(lib, TRUTH))
    gradient = jax.jit(jax.grad(lambda m: m.logpdf(lib(X[:20])).sum()))(mixture)
    perturbed = [to_dense_parameters(*TRUTH[:2], TRUTH[2] + h, TRUTH[3]) for h in (1e-6, -1e-6)]
    finite_difference = (
        np.subtract(*(compute_log_density(X[:20], *model).sum() for model in perturbed)) / 2e-6
    )
    assert_close(lib.to_numpy(gradient.loadings).sum(), finite_difference, 1e-6)


# Interaction with other options


def test_fit_factor_treats_weights_as_row_counts():
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    settings = {"tol": 0, "max_iter": 5, "reg_covar": 0, "warm_start": True}
    weighted = fit_unconverged(make_fitted_model(TRUTH, **settings), X, sample_weight=counts)
    assert_same_factor_fit(
        weighted, fit_unconverged(make_fitted_model(TRUTH, **settings), X.repeat(counts, axis=0))
    )


@pytest.mark.parametrize(("q", "n_covariance_parameters"), [(1, 16), (2, 23), (8, 36), (11, 36)])
def test_aic_counts_identifiable_factor_parameters(q, n_covariance_parameters):
    model = make_fitted_model(make_factor_parameters(q=q))
    assert model.aic(X) + 2 * len(X) * model.score(X) == pytest.approx(
        2 * (2 + 3 * (8 + n_covariance_parameters))
    )


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_impute_matches_dense_model(lib):
    parameters = make_factor_parameters(separation=0.5)
    model, rows = (
        make_fitted_model(parameters, missing="marginalize"),
        add_missing_values(sample_factor_rows(12, *parameters)[0]),
    )
    dense = GaussianMixture(3, missing="marginalize", random_state=0)
    dense.weights_, dense.means_, dense.covariances_ = to_dense_parameters(*parameters)
    assert_close(lib.to_numpy(model.impute(lib(rows))), dense.impute(rows))
    row = np.r_[rows[0, :1], np.full(7, np.nan)][None]
    imputations = lib.to_numpy(model.sample_imputations(lib(row), 40_000))[:, 0, 1:]
    assert_close(
        np.cov(imputations.T), dense.mixture_.conditional([0], row[0, :1]).covariance(), 0.1
    )


def test_fit_factor_with_noise_labels_fixed_weights_and_means_init():
    X_with_outliers = np.r_[X, np.random.default_rng(0).uniform(-40, 40, (20, 8))]
    assert is_same_partition(
        make_factor_model(noise=True).fit_predict(X_with_outliers), np.r_[LABELS, [-1] * 20]
    )
    partial_labels = np.where(np.arange(len(X)) < 15, LABELS, -1)
    assert (make_factor_model(q="auto").fit(X, labels=partial_labels).predict(X) == LABELS).all()
    assert (make_factor_model(means_init=TRUTH[1]).fit_predict(X) == LABELS).all()
    model = make_factor_model(weights_init=[0.2, 0.3, 0.5], fixed={"weights": True}).fit(X)
    assert_close(model.weights_, [0.2, 0.3, 0.5])


def test_fit_with_warm_start_keeps_n_factors():
    model = make_factor_model(q="auto", warm_start=True).fit(X)
    assert model.fit(X).n_iter_ <= 3
    with pytest.raises(ValueError, match="n_factors has changed"):
        model.set_params(n_factors=3).fit(X)
    model.set_params(covariance_type="diag", warm_start=False).fit(X)
    assert not hasattr(model, "loadings_")
    assert not hasattr(model.mixture_, "loadings")


@pytest.mark.parametrize("q", [2, "auto"])
def test_fit_many_factor_matches_individual_fits(q):
    for model, rows in zip(
        fit_many(make_factor_model(q=q), [X, X[:500]]), [X, X[:500]], strict=True
    ):
        assert_same_factor_fit(model, make_factor_model(q=q).fit(rows), 1e-5)


def test_search_and_classifier_accept_factor_covariance_type():
    search = GaussianMixtureSearch(range(2, 5), covariance_types=["diag", "factor"], random_state=0)
    assert search.fit(X).best_params_ == {"n_components": 3, "covariance_type": "factor"}
    assert search.results_["bic"][search.best_index_] == pytest.approx(search.bic(X))
    rows, labels = sample_factor_rows(600, *make_factor_parameters(d=30, separation=0.0))
    classifier = GaussianMixtureClassifier(covariance_type="factor", random_state=0)
    assert classifier.fit(rows[:300], labels[:300]).score(rows[300:], labels[300:]) > 0.95
    assert classifier.mixtures_[0].loadings.shape[1] == 30


def test_precisions_to_sklearn_summary_adapt_and_plot_with_factor_model():
    model = make_factor_model().fit(X)
    assert_close(model.precisions_ @ model.covariances_, np.tile(np.eye(8), (3, 1, 1)))
    assert_close(model.to_sklearn().score_samples(X), model.score_samples(X))
    assert "factor: 2 factors" in str(model.summary())
    adapted = model.adapt(X[:30] + 0.5)
    assert_close(adapted.loadings_, model.loadings_)
    assert_close(
        adapted.means_, GaussianMixture.from_sklearn(model.to_sklearn()).adapt(X[:30] + 0.5).means_
    )
    assert pytest.importorskip("gmm_xp.plot").mixture(model, add_missing_values(X)).patches


def test_score_samples_uses_edited_loadings_and_rejects_edited_covariances():
    model = make_factor_model().fit(X)
    model.score(X)
    model.loadings_[0] *= 2
    expected = compute_log_density(
        X, *to_dense_parameters(*(getattr(model, name) for name in DEFINING))
    )
    assert_close(model.score_samples(X), expected)
    model.covariances_ = 2 * model.covariances_
    with pytest.raises(ValueError, match="covariances_ was assigned manually"):
        model.score(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_factor_model(q=0).fit(X), "'n_factors' parameter"),
        (lambda: make_factor_model(q=10**9).fit(X), "n_factors must be at most 7"),
        (lambda: make_factor_model().fit(X, measurement_cov=X**2), "with measurement_cov"),
        (lambda: make_fitted_model(TRUTH).score(X, measurement_cov=X**2), "with measurement_cov"),
        (lambda: make_factor_model().partial_fit(X), "with partial_fit"),
        (
            lambda: make_factor_model(precisions_init=np.tile(np.eye(8), (3, 1, 1))).fit(X),
            "precisions_init does",
        ),
        (
            lambda: make_factor_model(means_init=TRUTH[1], fixed={"means": True}).fit(X),
            "Fixing means",
        ),
        (
            lambda: make_fitted_model(TRUTH).adapt(X, parameters="covariances"),
            "Adapting covariances",
        ),
        (lambda: bootstrap(make_fitted_model(TRUTH), X), "with bootstrap"),
        (lambda: likelihood_ratio_test(make_factor_model(), X), "with likelihood_ratio_test"),
        (lambda: BayesianGaussianMixture(covariance_type="factor").fit(X), "with covariance_type"),
        (lambda: Mixture(*to_dense_parameters(*TRUTH), "factor"), "Mixture.from_factors"),
    ],
)
def test_factor_model_rejects_invalid_or_unsupported_options(call, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        call()


# Serialization


@pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")
@parametrize_dtype
def test_save_and_pickle_preserve_factor_scores(lib, dtype, tmp_path):
    rows = lib(X, dtype)
    model = make_factor_model().fit(rows)
    expected = lib.to_numpy(model.score_samples(rows))
    model.save(tmp_path / "model"), model.mixture_.save(tmp_path / "mixture")
    for score in (
        load(tmp_path / "model", lib.device_name).score_samples,
        load(tmp_path / "mixture", lib.device_name).logpdf,
        pickle.loads(pickle.dumps(model)).score_samples,
        pickle.loads(pickle.dumps(model.mixture_)).logpdf,
    ):
        assert (lib.to_numpy(score(rows)) == expected).all()


@pytest.mark.parametrize("name", ["factor", "factor_mixture"])
def test_load_released_factor_files(name, tmp_path):
    """The fixture files pin a released format and must not be regenerated."""
    model, rows = load(FIXTURES / f"{name}.npz"), [[0.0] * 8, [1.0, -2.0] * 4]
    scores = getattr(model, "mixture_", model).logpdf(rows)
    assert_close(scores, [-28.836153070717547, -40.88685708217817], 1e-9)
    with np.load(FIXTURES / f"{name}.npz") as archive:
        arrays = {key: -a if key.startswith("specific") else a for key, a in archive.items()}
    np.savez(tmp_path / "m.npz", **arrays)
    with pytest.raises(ValueError, match="specific_variances must be above 0"):
        load(tmp_path / "m.npz")
