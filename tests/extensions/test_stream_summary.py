"""Drifting streams, which maintain a summary with more components than the model."""

import io

import numpy as np
import pytest
from sklearn.datasets import load_sample_image

from gmm_xp import GaussianMixture, load

from ..support import assert_close, assert_same_fit, make_blobs


def make_drifting_batches():
    """Return batches in which a third cluster starts a second warm-up, which then completes."""
    X, _ = make_blobs([[0, 0], [12, 0], [60, 0]], n=[1000, 1000, 2400])
    return np.split(X, [2000, 4000, 4200])


def fit_batches(model, batches):
    for batch in batches:
        model.partial_fit(batch)
    return model


@pytest.mark.slow
def test_partial_fit_on_pixels_in_scan_order_approximates_batch_fit(rng):
    pixels = load_sample_image("china.jpg")[::3, ::3].reshape(-1, 3)
    X = pixels + rng.random(pixels.shape)
    model = fit_batches(GaussianMixture(6, random_state=0), np.array_split(X, 30))
    assert model.score(X) > GaussianMixture(6, random_state=0).fit(X).score(X) - 0.1


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_partial_fit_summary_has_moments_of_all_rows(lib, dtype):
    batches = make_drifting_batches()
    model = GaussianMixture(2, n_init=1, random_state=0)
    summary = fit_batches(model, (lib(batch, dtype) for batch in batches))._summary
    X = np.concatenate(batches)
    assert not model._warming_up
    assert summary.means.shape == (6, 2)
    assert_close(summary.mean(), X.mean(axis=0), 1e-3)
    assert_close(summary.covariance(), np.cov(X.T, bias=True), 1e-2)


def test_partial_fit_with_summary_resumes_exactly_from_file():
    *batches, last_batch = make_drifting_batches()
    live = fit_batches(GaussianMixture(2, random_state=0), batches)
    live.save(buffer := io.BytesIO())
    restored = load(io.BytesIO(buffer.getvalue()))
    remaining_batches = [last_batch, last_batch + 500]  # the second starts a warm-up
    assert_same_fit(*(fit_batches(model, remaining_batches) for model in (live, restored)), 0)


def test_partial_fit_with_summary_accepts_labels_and_missing_values():
    model = GaussianMixture(2, missing="marginalize", random_state=0)
    batches = make_drifting_batches()
    for batch in batches:
        labels = np.where(np.arange(len(batch)) % 5, -1, batch[:, 0] > 30)
        batch[::7, 1] = np.nan
        model.partial_fit(batch, labels=labels)
    assert_close(model.means_[:, 0], [6, 60], 0.02)
    assert_close(model._summary.mean()[0], np.concatenate(batches)[:, 0].mean(), 1e-3)


def test_partial_fit_summary_does_not_store_outlier():
    batches = make_drifting_batches()[:2]
    batches[1][0] = outlier = [30.123, 17.456]
    summary = fit_batches(GaussianMixture(2, random_state=0), batches)._summary
    assert 1e-3 < abs(summary.means - outlier).max(axis=1).min() < 5


def test_fit_discards_summary():
    batches = make_drifting_batches()
    model = fit_batches(GaussianMixture(2, random_state=0), batches[:2])
    assert "_summary" in vars(model)
    assert "_summary" not in vars(model.fit(batches[0]).partial_fit(batches[0]))
