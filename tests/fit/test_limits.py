"""Tests that requests exceeding memory fail early, with the size and a remedy in the message."""

import numpy as np
import pytest

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, fit_many

from ..support import make_blobs, measure_peak_bytes

WIDE_X = np.broadcast_to(np.arange(100.0)[:, None], (100, 10**6))


def is_rejected_before_allocation(call, message):
    def assert_raises():
        with pytest.raises(ValueError, match=message):
            call()

    assert_raises()  # the first call imports psutil
    return measure_peak_bytes(assert_raises) < 2**20


@pytest.mark.parametrize(
    "call",
    [
        GaussianMixture().fit,
        GaussianMixture().partial_fit,
        BayesianGaussianMixture().fit,
        GaussianMixtureSearch(1).fit,
        lambda X: fit_many(GaussianMixture(), [X]),
    ],
)
def test_fit_rejects_covariances_exceeding_memory(call):
    assert is_rejected_before_allocation(
        lambda: call(WIDE_X), r"needs about 80,000.\d GB.*covariance_type='diag'"
    )


def test_sample_and_predict_proba_reject_outputs_exceeding_memory():
    model = GaussianMixture(3, random_state=0).fit(make_blobs()[0])
    assert is_rejected_before_allocation(
        lambda: model.sample(10**12), "24,000.0 GB.*fewer at a time"
    )
    assert is_rejected_before_allocation(lambda: model.mixture_.sample(10**12), "fewer at a time")
    rows = np.broadcast_to(0.0, (10**12, 2))
    assert is_rejected_before_allocation(
        lambda: model.predict_proba(rows), "24,000.0 GB.*fewer rows"
    )


def test_search_fit_rejects_too_many_candidates():
    search = GaussianMixtureSearch(range(1, 10**9))
    assert is_rejected_before_allocation(
        lambda: search.fit(make_blobs()[0]), "at most 10,000 values.*999,999,999.*coarse"
    )


def test_fit_peak_memory_with_many_features(rng):
    X = rng.normal(size=(100, 1100)) + 1.5 * (np.arange(100) % 2)[:, None]
    model = GaussianMixture(2, random_state=0)
    assert measure_peak_bytes(lambda: model.fit(X)) < 10 * model.covariances_.nbytes + 2**24
