"""`partial_fit`."""

import pickle

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

from gmm_xp import GaussianMixture, load

from ..support import (
    FITTED_ATTRIBUTES,
    assert_close,
    assert_same_fit,
    is_same_partition,
    make_blobs,
    make_overlapping,
    parametrize_type,
)


def fit_batches(model, batches):
    for batch in batches:
        model.partial_fit(batch)
    return model


@parametrize_type
@pytest.mark.parametrize("n", [pytest.param(3000, marks=pytest.mark.slow), 30_000])
def test_partial_fit_single_pass_approximates_batch_fit(covariance_type, n):
    X = make_overlapping(n, 4, 5, seed=n)
    model = fit_batches(
        GaussianMixture(5, covariance_type=covariance_type, random_state=0), np.split(X, 100)
    )
    assert (
        model.score(X)
        > GaussianMixture(5, covariance_type=covariance_type, random_state=0).fit(X).score(X) - 0.02
    )
    assert len(pickle.dumps(model)) < 10_000  # the buffered warm-up rows have been released


def test_partial_fit_with_missing_values_matches_across_backends(lib, rng):
    X = make_overlapping(4000)
    X[rng.random(X.shape) < 0.1] = np.nan
    X[3000:3500, 0] = np.nan
    settings = {"n_components": 3, "missing": "marginalize", "n_init": 1, "random_state": 0}
    model = fit_batches(GaussianMixture(**settings), map(lib, np.split(X, 8)))
    assert_same_fit(
        model, fit_batches(GaussianMixture(**settings), np.split(X, 8)), 1e-6, lib.to_numpy
    )
    assert model.score(X) > GaussianMixture(**settings).fit(X).score(X) - 0.02


@pytest.mark.parametrize(
    "covariance_type",
    [
        "full",
        pytest.param("tied", marks=pytest.mark.slow),
        pytest.param("diag", marks=pytest.mark.slow),
        pytest.param("spherical", marks=pytest.mark.slow),
    ],
)
def test_partial_fit_after_fit_tracks_single_row_batches(covariance_type):
    X, _ = make_blobs([[0, 0], [12, 0]], n=50)
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(X)
    X_shifted = np.random.default_rng(0).permutation(make_blobs([[0, 1], [12, 1]], n=300)[0])
    assert_close(fit_batches(model, X_shifted[:, None]).means_[:, 1], np.ones(2), 0.2)


def test_partial_fit_treats_weights_as_row_counts(rng):
    X, counts = make_overlapping(), rng.integers(0, 4, 400)
    weighted, repeated = (GaussianMixture(3, random_state=0).fit(X[:200]) for _ in range(2))
    assert_same_fit(
        weighted.partial_fit(X, sample_weight=counts),
        repeated.partial_fit(np.repeat(X, counts, axis=0)),
    )


@pytest.mark.parametrize("n_batches_seen", [1, pytest.param(9, marks=pytest.mark.slow)])
def test_partial_fit_with_rejected_batch_preserves_state(n_batches_seen):
    batches = np.split(make_overlapping(3000), 10)
    model = fit_batches(GaussianMixture(3, random_state=0), batches[:n_batches_seen])
    for invalid_batch in (batches[0] * np.inf, batches[0][:, :2], batches[0] * 1e200):
        with pytest.raises(ValueError, match=r"infinity|features|Rescale"):
            model.partial_fit(invalid_batch)
    assert_same_fit(
        fit_batches(model, batches[n_batches_seen:]),
        fit_batches(GaussianMixture(3, random_state=0), batches),
        0,
    )


@pytest.mark.slow
def test_partial_fit_keeps_constant_column_variance_small():
    X = np.c_[make_overlapping(6000, 2), np.ones(6000)].astype("f4")
    model = fit_batches(GaussianMixture(3, random_state=0), np.split(X, 60))
    assert model.covariances_[:, 2, 2].max() < 1e-3


@pytest.mark.parametrize(
    "covariance_type", ["full", "diag", pytest.param("EVI", marks=pytest.mark.slow)]
)
def test_partial_fit_preserves_constant_column_across_warm_ups(covariance_type):
    X, labels = make_blobs(n=3000)
    X = np.c_[X, np.full(len(X), 3.7)]
    model = fit_batches(
        GaussianMixture(3, covariance_type=covariance_type, random_state=0), np.split(X, 9)
    )
    assert is_same_partition(model.predict(X), labels)
    assert_close(model.means_[:, 2], np.full(3, 3.7), 1e-12)


@parametrize_type
@pytest.mark.parametrize(
    "batch_size",
    [pytest.param(50, marks=pytest.mark.slow), pytest.param(1000, marks=pytest.mark.slow), 5000],
)
def test_partial_fit_with_stream_sorted_by_cluster(covariance_type, batch_size):
    X, labels = make_blobs(n=[5000, 10_000, 5000])
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    predicted = fit_batches(model, np.split(X, len(X) // batch_size)).predict(X)
    assert is_same_partition(predicted, labels)
    assert_close(model.weights_[predicted[[0, 5000, -1]]], [0.25, 0.5, 0.25], 0.01)


def test_partial_fit_with_late_cluster_preserves_component_indices(rng):
    X, labels = make_blobs([[0, 0], [12, 0], [0, 12], [40, 40]], n=[9000, 9000, 9000, 300])
    early_indices = rng.permutation(27_000)
    model = fit_batches(GaussianMixture(4, random_state=0), np.split(X[early_indices[:-3000]], 24))
    labels_before = model.predict(X)
    late_indices = rng.permutation(np.r_[early_indices[-3000:], np.flatnonzero(labels == 3)])
    labels_after = fit_batches(model, np.split(X[late_indices], 33)).predict(X)
    assert is_same_partition(labels_after, labels)
    assert np.mean(labels_before == labels_after) > 0.75


@pytest.mark.slow
def test_partial_fit_accepts_batches_smaller_than_n_components(rng):
    X, labels = make_blobs()
    model = GaussianMixture(3, random_state=0).partial_fit(X[:1])
    assert model.predict_proba(X).shape == (300, 3)
    assert is_same_partition(fit_batches(model, rng.permutation(X)[:, None]).predict(X), labels)


@pytest.mark.parametrize("n_batches", [1, 2, pytest.param(30, marks=pytest.mark.slow)])
def test_save_and_pickle_after_partial_fit_store_no_rows(tmp_path, n_batches):
    X = make_overlapping(2 * n_batches + 400)
    model = fit_batches(GaussianMixture(3, random_state=0), np.split(X[400:], n_batches))
    model.save(tmp_path / "m")
    for content in (pickle.dumps(model), (tmp_path / "m").read_bytes()):
        assert not any(value.tobytes() in content for value in X.ravel())
    # The loaded model has no buffered rows, and must still converge.
    resumed = fit_batches(load(tmp_path / "m"), np.split(X[:400], 10))
    assert resumed.score(X) > GaussianMixture(3, random_state=0).fit(X).score(X) - 0.1


@pytest.mark.parametrize("n", [600, 6000])
def test_partial_fit_preserves_manual_component_order(rng, n):
    X = rng.permutation(make_blobs(n=n)[0])
    model = fit_batches(GaussianMixture(3, random_state=0), np.split(X[300:], 3))
    for name in FITTED_ATTRIBUTES:
        setattr(model, name, getattr(model, name)[[2, 0, 1]])
    means = model.means_
    model.partial_fit(X[:300])
    assert_close(model.means_, means, 0.1)
    assert_close(model.covariances_, np.tile(np.eye(2), (3, 1, 1)), 0.15)


def test_partial_fit_adds_numeric_reg_covar_once():
    X = make_overlapping(6000, 2, 1)
    model = fit_batches(GaussianMixture(reg_covar=0.5), np.split(X, 60))
    assert_close(model.covariances_[0], np.cov(X.T, bias=True) + 0.5 * np.eye(2))


@pytest.mark.parametrize(
    "batch_size",
    [pytest.param(1, marks=pytest.mark.slow), pytest.param(5, marks=pytest.mark.slow), 20],
)
def test_partial_fit_with_pickling_after_each_batch(rng, batch_size):
    X, labels = make_blobs([[0, 0, 0], [9, 0, 9], [0, 9, 0]], n=40)
    X *= [1, 0.01, 1000]
    model = GaussianMixture(3, random_state=0)
    for rows in np.split(rng.permutation(X), len(X) // batch_size):
        model = pickle.loads(pickle.dumps(model.partial_fit(rows)))
    assert is_same_partition(model.predict(X), labels)


@pytest.mark.parametrize(
    "seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)]
)
def test_partial_fit_on_short_sorted_stream_recovers_classes(seed):
    X, classes = load_wine(return_X_y=True)
    order = np.lexsort([np.random.default_rng(seed).random(len(X)), classes])
    model = GaussianMixture(3, random_state=seed)
    for batch in np.array_split(X[order], 36):
        model.partial_fit(batch)
    assert adjusted_rand_score(classes, model.predict(X)) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("pickled_batches", [[8], range(16)], ids=["once", "always"])
def test_partial_fit_with_pickling_keeps_narrow_components_of_skewed_stream(
    rng, covariance_type, pickled_batches
):
    X = np.c_[rng.normal(size=8000), rng.lognormal(0, 2.5, 8000)]
    X[4000, 0] = 300  # this outlier triggers another warm-up
    reference, model = (
        GaussianMixture(5, covariance_type=covariance_type, random_state=0) for _ in range(2)
    )
    for i, batch in enumerate(np.split(X, 16)):
        reference.partial_fit(batch), model.partial_fit(batch)
        model = pickle.loads(pickle.dumps(model)) if i in pickled_batches else model
    assert model.score(X) > reference.score(X) - 0.25
