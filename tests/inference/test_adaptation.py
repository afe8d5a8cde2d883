"""Tests of `Mixture.statistics` and `GaussianMixture.adapt` against reference formulas."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.exceptions import NotFittedError

from gmm_xp import GaussianMixture, Mixture, load

from .. import reference_em
from ..support import (
    FITTED_ATTRIBUTES,
    assert_close,
    assert_same_fit,
    compute_log_density,
    compute_log_joint,
    fit_unconverged,
    get_parameters,
    make_initial_settings,
    make_overlapping,
    measure_peak_bytes,
    parametrize_dtype,
    parametrize_type,
    to_dense,
)

X = make_overlapping(600)
X_ADAPT = X[:80] + 0.3
ALL_PARAMETERS = ("weights", "means", "covariances")


def fit_background_model(covariance_type="full", rows=X, **options):
    return fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type), **options), rows
    )


def compute_reference_statistics(rows, model, weights=1.0):
    responsibilities = softmax(compute_log_joint(rows, *model), axis=1) * np.reshape(
        weights, (-1, 1)
    )
    counts = responsibilities.sum(axis=0)
    means = responsibilities.T @ rows / counts[:, None]
    offsets = rows[:, None] - means
    return counts, means, np.einsum("nk,nki,nkj->kij", responsibilities, offsets, offsets)


def compute_covariances(statistics, covariance_type, to_numpy=np.asarray):
    counts, scatter = to_numpy(statistics.counts), to_numpy(statistics.scatter)
    counts = counts.sum() if covariance_type == "tied" else counts[:, None, None]
    return to_dense(scatter, covariance_type, *statistics.means.shape) / counts


@pytest.mark.all_backends
@parametrize_dtype
@parametrize_type
def test_statistics_match_weighted_moments(lib, covariance_type, dtype, rng):
    model, weights = (
        fit_background_model(covariance_type),
        rng.uniform(0, 3, len(X_ADAPT)) * (np.arange(len(X_ADAPT)) > 0),
    )
    actual = model.mixture_.statistics(lib(X_ADAPT, dtype), lib(weights))
    counts, means, scatter = compute_reference_statistics(X_ADAPT, get_parameters(model), weights)
    tol = 1e-9 if dtype == "float64" else 1e-4
    assert lib.to_numpy(actual.scatter).dtype == dtype
    assert actual.scatter.shape == model.covariances_.shape
    assert_close(lib.to_numpy(actual.counts), counts, tol)
    assert_close(lib.to_numpy(actual.means), means, tol)
    expected = reference_em.estimate_covariances(scatter, counts, covariance_type)
    assert_close(compute_covariances(actual, covariance_type, lib.to_numpy), expected, tol)
    assert_close(
        actual.log_likelihood, weights @ compute_log_density(X_ADAPT, *get_parameters(model)), tol
    )


@parametrize_type
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, len(X_ADAPT) - 1), unique=True, min_size=1, max_size=4))
def test_statistics_are_additive(covariance_type, split_indices):
    mixture = fit_background_model(covariance_type).mixture_
    expected = mixture.statistics(X_ADAPT)
    block_statistics = [
        mixture.statistics(block) for block in np.split(X_ADAPT, sorted(split_indices))
    ]
    actual = sum(pickle.loads(pickle.dumps(block_statistics)))
    for name in ("counts", "means", "scatter", "log_likelihood"):
        assert_close(getattr(actual, name), getattr(expected, name))


def test_statistics_addition_rejects_different_shapes():
    with pytest.raises(ValueError, match="one shape"):
        fit_background_model().mixture_.statistics(X_ADAPT) + fit_background_model(
            "diag"
        ).mixture_.statistics(X_ADAPT)


@parametrize_type
def test_statistics_of_empty_component_have_zero_count_and_model_mean(lib, covariance_type):
    covariances = {"full": [np.eye(2)] * 2, "tied": np.eye(2), "diag": np.ones((2, 2))}
    mixture = Mixture(
        [0.5, 0.5],
        [[0.0, 0], [500, 0]],
        covariances.get(covariance_type, [1.0, 1]),
        covariance_type,
    )
    actual = mixture.statistics(lib([[1.0, 2.0]]))
    assert lib.to_numpy(actual.counts).tolist() == [pytest.approx(1), 0]
    assert_close(lib.to_numpy(actual.means), [[1, 2], [500, 0]])
    assert abs(lib.to_numpy(actual.scatter)).max() < 1e-9


@parametrize_type
def test_statistics_scatter_is_accurate_far_from_means(lib, covariance_type):
    rows = (X_ADAPT + 3000).astype("f4")
    mixture = GaussianMixture(covariance_type=covariance_type).fit(X.astype("f4")).mixture_
    expected = reference_em.estimate_covariances(
        np.cov(rows.T, bias=True)[None], np.ones(1), covariance_type
    )
    assert_close(
        compute_covariances(mixture.statistics(lib(rows)), covariance_type, lib.to_numpy),
        expected,
        1e-5,
    )


def test_statistics_and_adapt_with_leading_axes_and_dask(rng):
    mixture, weights = fit_background_model().mixture_, rng.uniform(size=len(X_ADAPT))
    expected = mixture.statistics(X_ADAPT, weights).scatter
    assert_close(
        mixture.statistics(X_ADAPT.reshape(8, 10, 3), weights.reshape(8, 10)).scatter, expected
    )
    X_dask = pytest.importorskip("dask.array").from_array(X_ADAPT, chunks=(30, 2))
    assert_close(mixture.statistics(X_dask, weights).scatter, expected)
    assert_same_fit(
        fit_background_model().adapt(X_dask, 4, ALL_PARAMETERS),
        fit_background_model().adapt(X_ADAPT, 4, ALL_PARAMETERS),
    )


def test_statistics_does_not_store_responsibilities(rng):
    rows = rng.normal(size=(100_000, 4))
    mixture = Mixture(np.full(200, 1 / 200), rows[:200], np.ones((200, 4)), "diag")
    assert measure_peak_bytes(lambda: mixture.statistics(rows)) < 8 * 200 * len(rows) / 4


@pytest.mark.all_backends
@parametrize_type
def test_adapt_matches_reynolds_formulas(lib, covariance_type):
    model = fit_background_model(covariance_type)
    weights, means, covariances = get_parameters(model)
    counts, row_means, scatter = compute_reference_statistics(X_ADAPT, get_parameters(model))
    alpha = counts / (counts + 5)
    new_weights = alpha * counts / len(X_ADAPT) + (1 - alpha) * weights
    new_means = alpha[:, None] * row_means + (1 - alpha[:, None]) * means

    def compute_outer_products(points):
        return points[:, :, None] * points[:, None, :]

    alpha = alpha[:, None, None]
    second_moments = alpha * (scatter / counts[:, None, None] + compute_outer_products(row_means))
    second_moments += (1 - alpha) * (covariances + compute_outer_products(means))
    adapted = model.adapt(lib(X_ADAPT), 5, ALL_PARAMETERS)
    actual = get_parameters(adapted, lib.to_numpy)
    assert_close(actual[0], new_weights / new_weights.sum())
    assert_close(actual[1], new_means)
    scatter = (counts + 5)[:, None, None] * (second_moments - compute_outer_products(new_means))
    assert_close(actual[2], reference_em.estimate_covariances(scatter, counts + 5, covariance_type))
    assert_close(lib.to_numpy(adapted.score_samples(lib(X))), compute_log_density(X, *actual))
    assert_close(get_parameters(model)[1], means, 0)


def test_adapt_updates_only_means_by_default():
    model = GaussianMixture(20, covariance_type="diag", random_state=0).fit(X)
    adapted = model.adapt(X_ADAPT[:1])
    responsibilities = model.predict_proba(X_ADAPT[:1]).T
    assert_close(
        adapted.means_,
        (responsibilities * X_ADAPT[0] + 16 * model.means_) / (responsibilities + 16),
    )
    for name in set(FITTED_ATTRIBUTES) - {"means_"}:
        assert (getattr(adapted, name) == getattr(model, name)).all()
        assert not np.shares_memory(getattr(adapted, name), getattr(model, name))


@pytest.mark.all_backends
@parametrize_type
@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize("first_entry", [0, np.nan])
@pytest.mark.slow_on_jax
def test_adapt_means_are_independent_of_other_parameters(
    lib, covariance_type, noise, first_entry, rng
):
    model, rows = (
        fit_background_model(covariance_type, missing="marginalize", noise=noise),
        X_ADAPT.copy(),
    )
    rows[0, 0] = first_entry
    weights = lib(rng.integers(3, size=len(rows)) + np.eye(len(rows))[0])
    means_only, fully_adapted = (
        model.adapt(lib(rows), 3, names, sample_weight=weights)
        for names in ("means", ALL_PARAMETERS)
    )
    assert_close(lib.to_numpy(means_only.means_), lib.to_numpy(fully_adapted.means_))


@parametrize_dtype
def test_adapt_keeps_precision_with_component_at_fill_value(dtype):
    model = GaussianMixture(2, covariance_type="spherical")
    model.weights_, model.covariances_ = np.full(2, 0.5, dtype), np.ones(2, dtype)
    model.means_ = np.array([[0, 0, 0], [1e37] * 3], dtype)
    expected = [X_ADAPT.sum(axis=0) / (len(X_ADAPT) + 16), model.means_[1]]
    assert_close(model.adapt(X_ADAPT.astype(dtype)).means_, expected, 1e-6)


def test_adapt_covariances_are_translation_invariant():
    expected = fit_background_model().adapt(X_ADAPT, parameters="covariances")
    translated = fit_background_model()
    translated.means_ = translated.means_ + 1000
    assert_close(
        translated.adapt(X_ADAPT + 1000, parameters="covariances").covariances_,
        expected.covariances_,
    )


@pytest.mark.parametrize("family_code", ["EEI", "VEE", "EVV"])
def test_adapt_preserves_covariance_family(family_code):
    model = GaussianMixture(3, covariance_type=family_code, random_state=0).fit(X)
    covariances = get_parameters(model.adapt(X_ADAPT, 2, ALL_PARAMETERS))[2]
    volumes = np.linalg.det(covariances) ** (1 / 3)
    shared = {"EEI": covariances, "VEE": covariances / volumes[:, None, None], "EVV": volumes}[
        family_code
    ]
    assert_close(shared, shared[[0, 0, 0]])


@parametrize_type
@pytest.mark.parametrize("noise", [False, True])
def test_adapt_with_negligible_relevance_matches_em_step(lib, covariance_type, noise, rng):
    density = noise and 1 / np.ptp(X, axis=0).prod()
    model = fit_background_model(covariance_type, missing="marginalize", noise=density)
    rows = np.where(rng.uniform(size=X_ADAPT.shape) < [0, 0.2, 0.2], np.nan, X_ADAPT).clip(
        X.min(axis=0), X.max(axis=0)
    )
    widths = np.ptp(X, axis=0) if noise else None
    weights, *expected_parameters = reference_em.run_em_step(
        rows, np.ones(len(rows)), get_parameters(model), covariance_type, widths
    )
    actual_parameters = get_parameters(model.adapt(lib(rows), 1e-11, ALL_PARAMETERS), lib.to_numpy)
    assert_close(actual_parameters[0], weights / weights.sum() * (1 - model.noise_weight_))
    for actual, expected in zip(actual_parameters[1:], expected_parameters, strict=True):
        assert_close(actual, expected)


def test_adapt_with_integer_weights_matches_repeated_rows():
    weights = np.arange(len(X_ADAPT)) % 3
    weighted = fit_background_model().adapt(X_ADAPT, 4, ALL_PARAMETERS, sample_weight=weights)
    assert_same_fit(
        weighted, fit_background_model().adapt(X_ADAPT.repeat(weights, axis=0), 4, ALL_PARAMETERS)
    )


@parametrize_dtype
def test_adapt_result_supports_save_and_partial_fit(dtype, tmp_path):
    adapted = fit_background_model(rows=X.astype(dtype)).adapt(X_ADAPT, 4, ALL_PARAMETERS)
    adapted.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_same_fit(loaded, adapted, 0)
    assert loaded.means_.dtype == dtype
    assert "components" in str(loaded.summary())
    assert loaded.partial_fit(X_ADAPT).score(X_ADAPT) > adapted.score(X_ADAPT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X_ADAPT, -1), "relevance"),
        ((X_ADAPT, np.nan), "relevance"),
        ((X_ADAPT, 0, ALL_PARAMETERS), "above 0"),
        ((X_ADAPT, 16, ("mean",)), "parameters must name"),
        ((X_ADAPT, 16, ()), "parameters must name"),
        ((X_ADAPT[:, :2],), "features"),
        ((X_ADAPT[:0],), "0 sample"),
        ((X_ADAPT * np.nan,), "NaN"),
        ((X_ADAPT * 1e200,), "overflows"),
    ],
)
def test_adapt_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_background_model().adapt(*arguments)


def test_load_adapted_fixture_matches_adapt():
    """The fixture checks backward compatibility and must not be regenerated."""
    loaded = load(Path(__file__).parents[1] / "fixtures" / "v2" / "adapted.npz")
    assert_same_fit(loaded, fit_background_model().adapt(X_ADAPT, 4, ALL_PARAMETERS))
    assert_close(
        loaded.score_samples(X_ADAPT), compute_log_density(X_ADAPT, *get_parameters(loaded))
    )


def test_adapt_rejects_unfitted_and_fixed_models():
    with pytest.raises(NotFittedError):
        GaussianMixture().adapt(X_ADAPT)
    with pytest.raises(ValueError, match="fixed"):
        fit_background_model(fixed={"means": [0]}).adapt(X_ADAPT)
