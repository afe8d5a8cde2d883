"""Property-based tests of EM invariants."""

import numpy as np
import pytest

from gmm_xp import GaussianMixture
from gmm_xp._dataset import rows
from gmm_xp._model.families import FAMILY_CODES

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_initial_settings,
    make_overlapping,
)

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
given = hypothesis.given
hypothesis_settings = hypothesis.settings(
    max_examples=30, deadline=None, derandomize=True, database=None
)
datasets = st.builds(
    make_overlapping,
    st.integers(300, 600),
    st.integers(1, 9),
    st.integers(2, 4),
    st.integers(0, 999),
)
covariance_types = st.sampled_from(COVARIANCE_TYPES)
pytestmark = pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")


@hypothesis_settings
@given(datasets, covariance_types, st.integers(1, 100), st.integers(1, 4), st.booleans())
def test_fit_is_independent_of_block_size_and_n_jobs(
    X, covariance_type, block_rows, n_jobs, has_missing
):
    X[5::3, 0] = np.nan if has_missing and X.shape[1] > 1 else 0.5 * X[5::3, 0]
    settings = make_initial_settings(X, 3, covariance_type, 3) | {"missing": "marginalize"}
    expected = fit_unconverged(GaussianMixture(**settings, n_jobs=1), X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "CPU_BLOCK_BYTES", 1)
        patch.setattr(rows, "MIN_BLOCK_ROWS", block_rows)
        model = fit_unconverged(GaussianMixture(**settings, n_jobs=n_jobs), X)
        responsibilities = model.predict_proba(X)
    assert_same_fit(model, expected, 1e-9)
    assert_close(responsibilities, expected.predict_proba(X), 1e-9)


@hypothesis_settings
@given(datasets, covariance_types, st.floats(-1e4, 1e4), st.integers(-30, 30))
@pytest.mark.slow
def test_fit_is_equivariant_to_shift_and_scale(X, covariance_type, shift, exponent):
    scale = 3.0**exponent

    def fit_original_and_transformed(**settings):
        settings |= {"covariance_type": covariance_type, "random_state": 0}
        return (
            fit_unconverged(GaussianMixture(3, **settings), X_input)
            for X_input in (X, (X + shift) * scale)
        )

    expected, model = fit_original_and_transformed(
        max_iter=6
    )  # initialization and a few accelerated steps
    assert_close(model.weights_, expected.weights_, 1e-8)
    assert_close(model.means_ / scale - shift, expected.means_, 1e-8)
    assert_close(model.covariances_ / scale**2, expected.covariances_, 1e-8)
    # Many iterations on a flat likelihood amplify rounding error, so compare only lower_bound_.
    expected, model = fit_original_and_transformed()
    difference = model.lower_bound_ + X.shape[1] * np.log(scale) - expected.lower_bound_
    assert len(X) * abs(difference) < 0.01


@hypothesis_settings
@given(datasets, st.sampled_from(FAMILY_CODES), st.booleans())
def test_fit_lower_bounds_are_monotonic_without_regularization(X, family_code, has_missing):
    if has_missing:
        X[np.random.default_rng(0).random(X.shape) < 0.15] = np.nan
    model = GaussianMixture(
        3,
        covariance_type=family_code,
        reg_covar=0,
        tol=0,
        max_iter=25,
        n_init=1,
        missing="marginalize",
        random_state=0,
    )
    assert (np.diff(fit_unconverged(model, X).lower_bounds_) > -1e-11).all()


@hypothesis_settings
@given(datasets, covariance_types, st.sampled_from(["f4", "f8"]), st.integers(0, 36))
def test_predict_proba_sums_to_one(X, covariance_type, dtype, exponent):
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type)), X.astype(dtype)
    )
    responsibilities = model.predict_proba((X * 10.0**exponent).astype(dtype))
    assert (responsibilities >= 0).all()
    assert_close(responsibilities.sum(axis=1), np.ones(len(X)), 4 * np.finfo(dtype).eps)


@hypothesis_settings
@given(
    st.integers(1, 30),
    st.integers(1, 6),
    st.integers(1, 5),
    st.sampled_from(FAMILY_CODES),
    st.sampled_from(["f4", "f8"]),
    st.integers(0, 999),
)
def test_fit_with_small_integer_data(n, d, k, family_code, dtype, seed):
    X = np.random.default_rng(seed).poisson(0.7, (n + k, d)).astype(dtype)
    model = fit_unconverged(GaussianMixture(k, covariance_type=family_code, random_state=seed), X)
    assert np.isfinite(model.score_samples(X)).all()
    assert_close(model.weights_.sum(), 1.0, 1e-6)
