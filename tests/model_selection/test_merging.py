"""`merge_components`, compared with an exhaustive greedy search."""

from itertools import combinations

import numpy as np
import pytest
from scipy.special import entr, softmax
from sklearn.datasets import make_circles, make_moons
from sklearn.exceptions import NotFittedError

from gmm_xp import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureClassifier,
    GaussianMixtureSearch,
    Mixture,
    TabularMixture,
    merge_components,
)
from gmm_xp._estimators import merging

from ..support import (
    assert_close,
    compute_log_joint,
    is_same_partition,
    make_blobs,
    measure_peak_bytes,
)


def make_mixture(seed=0, k=6):
    rng = np.random.default_rng(seed)
    covariances = np.eye(2) * rng.uniform(0.3, 2, (k, 1, 2))
    return Mixture(rng.dirichlet(np.full(k, 5)), rng.normal(scale=3, size=(k, 2)), covariances)


MIXTURE = make_mixture()
X = MIXTURE.sample(200, random_state=0)


def compute_reference_hierarchy(mixture, X):
    """Return the cluster probabilities for 1 to k clusters, trying every pair at each step."""
    log_joint = compute_log_joint(X, mixture.weights, mixture.means, mixture.covariances)
    levels = [softmax(log_joint, axis=1)]
    while (n_clusters := levels[-1].shape[1]) > 1:
        candidates = []
        for i, j in combinations(range(n_clusters), 2):
            merged = levels[-1].copy()
            merged[:, i] += merged[:, j]
            candidates.append(np.delete(merged, j, axis=1))
        levels.append(min(candidates, key=lambda candidate: entr(candidate).sum()))
    return levels[::-1]


def assert_matches_reference(lib, mixture, X, n_clusters, dtype="float64"):
    levels, tol = compute_reference_hierarchy(mixture, X), 1e-8 if dtype == "float64" else 1e-4
    merged = merge_components(mixture, lib(X, dtype), n_clusters)
    probabilities = lib.to_numpy(merged.predict_proba(lib(X, dtype)))
    assert probabilities.dtype == dtype
    assert_close(probabilities, levels[n_clusters - 1], tol)
    assert_close(lib.to_numpy(merged.predict(lib(X, dtype))), levels[n_clusters - 1].argmax(axis=1))
    assert_close(merged.entropies, [entr(level).sum() for level in levels], tol)
    assert_close(merged.component_labels, merged.hierarchy[n_clusters - 1])
    for labels, level in zip(merged.hierarchy, levels, strict=True):
        assert_close(levels[-1] @ np.eye(level.shape[1])[labels], level)


@pytest.mark.parametrize("seed", range(6))
def test_merge_components_matches_exhaustive_search(lib, seed):
    mixture = make_mixture(seed)
    assert_matches_reference(lib, mixture, mixture.sample(200, random_state=seed), seed + 1)


@pytest.mark.all_backends
def test_merge_components_float32_preserves_dtype(lib):
    assert_matches_reference(lib, make_mixture(k=3), X, 2, "float32")


def test_merge_components_small_batches_give_same_result(lib, monkeypatch):
    monkeypatch.setattr(merging, "MAX_CACHE_BYTES", 8 * 6 * 70)
    assert_matches_reference(lib, MIXTURE, X, 3)


def test_merge_components_frame_in_batches_matches_array(monkeypatch, rng):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, index=rng.random(200), columns=["a", "b"])
    model = GaussianMixture(4, n_init=1, random_state=0).fit(frame)
    kwargs = {"sample_weight": rng.random(200), "measurement_cov": frame.abs()}
    expected = merge_components(model, frame, **kwargs)
    monkeypatch.setattr(merging, "MAX_CACHE_BYTES", 8 * 4 * 70)
    assert_close(merge_components(model, frame, **kwargs).entropies, expected.entropies)
    probabilities = model.predict_proba(frame, measurement_cov=frame.abs())
    assert_close(expected.entropies[-1], kwargs["sample_weight"] @ entr(probabilities).sum(axis=1))


def test_merge_components_dask_matches_numpy():
    da = pytest.importorskip("dask.array")
    chunked, expected = da.from_array(X, chunks=(70, 1)), merge_components(MIXTURE, X, 3)
    merged = merge_components(MIXTURE, chunked, 3)
    assert_close(merged.entropies, expected.entropies)
    assert_close(merged.predict(chunked).compute(), expected.predict(X))
    assert_close(merged.predict_proba(chunked).compute(), expected.predict_proba(X))


def test_merge_components_integer_weights_equal_repeated_rows(rng):
    counts = rng.integers(4, size=len(X))
    merged = merge_components(MIXTURE, X, sample_weight=counts)
    expected = merge_components(MIXTURE, X.repeat(counts, axis=0))
    assert_close(merged.entropies, expected.entropies)
    assert_close(merged.component_labels, expected.component_labels)


@pytest.mark.parametrize(
    ("dataset", "k"),
    [
        (make_moons(600, noise=0.06, random_state=2), 10),
        (make_circles(800, noise=0.05, factor=0.4, random_state=2), 16),
        (make_blobs(), 3),
        (make_blobs([[0, 0], [12, 0]]), 2),
        (make_blobs([[0, 0]]), 1),
        ((np.random.default_rng(0).random((500, 2)), np.zeros(500)), 4),
    ],
    ids=["moons", "circles", "three blobs", "two blobs", "one blob", "square"],
)
def test_merge_components_auto_recovers_clusters(dataset, k):
    rows, labels = dataset
    merged = merge_components(GaussianMixture(k, random_state=0).fit(rows), rows)
    assert is_same_partition(merged.predict(rows), labels)
    assert merged.n_clusters == len(set(labels))


@pytest.mark.parametrize(
    "model",
    [
        BayesianGaussianMixture(n_components=6, random_state=0),
        GaussianMixtureSearch([3], covariance_types="diag", random_state=0),
    ],
    ids=["bayesian", "search"],
)
@pytest.mark.parametrize("n_clusters", ["auto", 3])
def test_merge_components_accepts_other_estimators(model, n_clusters):
    rows, labels = make_blobs()
    merged = merge_components(model.fit(rows), rows, n_clusters)
    assert merged.n_clusters == 3
    assert is_same_partition(merged.predict(rows), labels)


def test_merge_components_empty_component_is_no_cluster():
    mixture = Mixture([0.5, 0.5, 0], [[0.0], [6], [50]], np.ones((3, 1, 1)))
    merged = merge_components(mixture, mixture.sample(200, random_state=0))
    assert merged.component_labels.tolist() == [0, 1, 1]


def test_merge_components_zero_gains_merge_nearest_pair():
    mixture = Mixture(np.full(3, 1 / 3), [[0.0], [5000], [5500]], np.ones((3, 1, 1)))
    merged = merge_components(mixture, mixture.sample(60, random_state=0), 2)
    assert merged.component_labels.tolist() == [0, 1, 1]


def test_merge_components_keeps_noise_separate(rng):
    rows = np.r_[make_blobs()[0], rng.uniform(-30, 40, (20, 2))]
    model = GaussianMixture(3, noise=True, random_state=0).fit(rows)
    merged, noise_probabilities = merge_components(model, rows, 1), model.predict_proba(rows)[:, -1]
    assert_close(merged.predict_proba(rows), np.c_[1 - noise_probabilities, noise_probabilities])
    assert_close(merged.predict(rows), np.where(noise_probabilities > 0.5, -1, 0))
    assert (noise_probabilities > 0.5).any()


def test_merge_components_is_unaffected_by_refit():
    model = GaussianMixture(3, n_init=1, random_state=0).fit(X)
    merged = merge_components(model, X, 2)
    expected = merged.predict_proba(X)
    model.fit(X + 5)
    assert_close(merged.predict_proba(X), expected)


@pytest.mark.slow
def test_merge_components_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(merging, "MAX_CACHE_BYTES", 2**20)
    rows = MIXTURE.sample(600_000, random_state=0)
    peak_bytes = measure_peak_bytes(lambda: merge_components(MIXTURE, rows))
    assert peak_bytes < 8 * len(rows) * MIXTURE.n_components / 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n_clusters": 0}, ValueError, "from 1 to the model's 6 components. Got 0"),
        ({"n_clusters": 7}, ValueError, "Got 7"),
        ({"n_clusters": 2.0}, ValueError, "Got 2.0"),
        ({"X": X[:, :1]}, ValueError, "feature"),
        ({"X": X[0]}, ValueError, r"shape \(n_samples, n_features\)"),
        ({"X": X[:0]}, ValueError, "empty"),
        ({"X": X * np.nan}, ValueError, "NaN"),
        ({"sample_weight": np.ones(3)}, ValueError, "one value per row"),
        ({"sample_weight": -np.ones(200)}, ValueError, "must not be negative"),
        ({"model": GaussianMixture()}, NotFittedError, "not fitted"),
        ({"model": GaussianMixtureClassifier()}, TypeError, "Got GaussianMixtureClassifier"),
        ({"model": TabularMixture()}, TypeError, "Gaussian or Student-t .* Got TabularMixture"),
        ({"model": X}, TypeError, "Got ndarray"),
    ],
)
def test_merge_components_invalid_input_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        merge_components(**{"model": MIXTURE, "X": X} | arguments)
