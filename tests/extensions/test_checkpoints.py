"""Streams that are saved during a warm-up, and float32 streams."""

import copy
import io
import pickle

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

from gmm_xp import GaussianMixture, Mixture, load
from gmm_xp._backend import NUMPY
from gmm_xp._extensions.online.anonymization import WeightedRows, anonymize_rows

from ..support import assert_close, assert_same_fit, is_same_partition, make_blobs, make_overlapping


def pickle_and_restore(model):
    return pickle.loads(pickle.dumps(model))


def save_to_bytes(model):
    model.save(buffer := io.BytesIO())
    return buffer.getvalue()


def save_and_load(model):
    return load(io.BytesIO(save_to_bytes(model)))


def make_parameters(means):
    k = len(means)
    return Mixture(np.full(k, 1 / k), means, np.ones(k), "spherical")._predictor.to_parameters(
        NUMPY
    )


@pytest.mark.parametrize("seed", range(8))
def test_anonymize_rows_preserves_weighted_moments(seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(3, 60), rng.integers(1, 6)
    rows, weights = np.c_[make_overlapping(n, d, seed=seed), np.full(n, 3.7)], rng.lognormal(size=n)
    data = WeightedRows(rows, weights, np.full(n, -1))
    result = anonymize_rows(data, 0, make_parameters(rows[:2] + 0.1), np.nan_to_num)
    assert_close(result.weights.sum(), weights.sum())
    assert_close(result.weights @ result.rows, weights @ rows)
    assert_close((result.weights * result.rows.T) @ result.rows, (weights * rows.T) @ rows)
    assert (result.rows[:, -1] == 3.7).all()
    assert cdist(rows, result.rows).min() > 1e-9


def test_anonymize_rows_keeps_surrogates_that_are_no_neighbors():
    rows = make_overlapping(41)
    data = WeightedRows(rows, np.ones(41), np.full(41, -1))
    result = anonymize_rows(data, 40, make_parameters(rows[:2]), np.nan_to_num)
    assert (result.rows != rows).any(axis=1).sum() == 3


def test_anonymize_rows_leaves_no_row_between_clusters():
    rows = np.array([[0.3, -0.5], [0.1, 0.8], [20.2, 0.4]])
    data = WeightedRows(rows, np.ones(3), np.full(3, -1))
    result = anonymize_rows(data, 0, make_parameters([[0.0, 0.0], [20.0, 0.0]]), np.nan_to_num)
    assert_close(np.sort(result.rows[:, 0]).round(-1), [0, 0, 20])


@pytest.mark.parametrize("outlier", [-9999.25, 1e37])
def test_anonymize_rows_confines_outlier_to_one_row(outlier, rng):
    rows = rng.normal(size=(12, 3))
    rows[4, 1] = outlier
    data = WeightedRows(rows, np.ones(12), np.full(12, -1))
    result = anonymize_rows(data, 0, make_parameters(rows[:2]), np.nan_to_num)
    assert np.argwhere(abs(result.rows) > 5).tolist() == [[4, 1]]
    assert_close(result.rows[4, 1], outlier, 1e-3)
    assert not np.isin(rows[abs(rows) < 5], result.rows).any()


def test_anonymize_rows_keeps_only_shared_categories(rng):
    rows = np.c_[rng.normal(size=(40, 8)), np.eye(3)[np.arange(40) % 3]]
    rows[0, 8:] = 1
    data = WeightedRows(rows, np.ones(40), np.full(40, -1))
    result = anonymize_rows(data, 0, make_parameters(rows[:2]), np.nan_to_num)
    assert (result.rows[1:, 8:] == rows[1:, 8:]).all()
    assert (result.rows[0] != rows[0]).any()
    assert not np.isin(rows[:, :8], result.rows).any()


@pytest.mark.slow
@pytest.mark.parametrize("restore", [pickle_and_restore, save_and_load])
def test_partial_fit_with_checkpoints_matches_live_stream(restore):
    losses = []
    for seed in range(4):
        X = np.random.default_rng(seed).permutation(load_iris().data)
        live, restored = (GaussianMixture(3, random_state=seed) for _ in range(2))
        for batch in np.split(X, 15):
            live.partial_fit(batch)
            restored = restore(restored.partial_fit(batch))
        losses.append(live.score(X) - restored.score(X))
    assert np.mean(losses) < 0.02


@pytest.mark.parametrize("n_earlier_rows", [0, 2500])
@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_save_during_warm_up_stores_no_value(n_earlier_rows, batch_size, rng):
    model = GaussianMixture(2, n_init=1, random_state=0)
    model.partial_fit(rng.normal(size=(n_earlier_rows or 2, 3)))
    X = rng.normal(size=(4 * batch_size, 3)) * [1, 1, 30]
    X[0] += 12  # starts another warm-up
    for batch in np.split(X, 4):
        content = save_to_bytes(model.partial_fit(batch))
        assert not any(value.tobytes() in content for value in X[1:].ravel())
        model = load(io.BytesIO(content))
        assert not np.isin(X, model._warm_up["rows"]).any()


@pytest.mark.parametrize("seed", range(8))
def test_anonymize_rows_with_copies_preserves_moments_and_ties(seed):
    rng = np.random.default_rng(seed)
    distinct_rows = make_overlapping(rng.integers(3, 30), seed=seed)
    copy_counts = rng.choice([1, 3, 50], len(distinct_rows))
    rows = rng.permutation(distinct_rows.repeat(copy_counts, axis=0))
    data = WeightedRows(rows, np.ones(len(rows)), np.full(len(rows), -1))
    result = anonymize_rows(data, 0, make_parameters(distinct_rows[:2] + 0.1), np.nan_to_num)
    assert (result.weights == 1).all()
    assert_close(result.rows.sum(axis=0), rows.sum(axis=0))
    assert_close(result.rows.T @ result.rows, rows.T @ rows)
    assert ((cdist(result.rows, result.rows) == 0) == (cdist(rows, rows) == 0)).all()
    assert cdist(rows, result.rows).min() > 1e-9


REPEATED_ROWS = {
    "iris": load_iris().data[::5].repeat(3, axis=0),
    "two rows": np.array([[1.0, 2.0], [3.0, 7.0]]).repeat(5, axis=0),
    "binary": np.random.default_rng(0).integers(2, size=(90, 3)).astype(float),
    "equal values in each category": np.c_[np.eye(3)[np.arange(27) % 3], np.arange(27) // 3 * 99],
    "outlier": np.r_[make_overlapping(20), [[0.1, 9999.3, 0.2]]].repeat(4, axis=0),
}


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("name", REPEATED_ROWS)
def test_save_with_repeated_rows_stores_no_row(name):
    X, model = REPEATED_ROWS[name], GaussianMixture(random_state=0)
    for _ in range(2):
        model = save_and_load(model.partial_fit(X))
        assert cdist(X, model._warm_up["rows"]).min() > 1e-9


@pytest.mark.parametrize("copy_model", [copy.copy, copy.deepcopy, lambda model: model.to("cpu")])
def test_partial_fit_on_copy_in_memory_matches_original(copy_model):
    X = make_overlapping(80)
    original = GaussianMixture(3, random_state=0).partial_fit(X[:40])
    model = copy_model(original)
    assert not any(value.tobytes() in pickle.dumps(model) for value in X[:, 0])
    assert_same_fit(model.partial_fit(X[40:]), original.partial_fit(X[40:]), 0)


def test_save_twice_changes_nothing():
    model = GaussianMixture(3, random_state=0).partial_fit(make_overlapping(60))
    first, second = save_and_load(model), save_and_load(save_and_load(model))
    np.testing.assert_equal(first._warm_up, second._warm_up)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_partial_fit_with_checkpoints_missing_values_and_labels(lib, dtype, rng):
    X, classes = make_blobs([[0, 0, 0], [12, 0, 12], [0, 12, -12]], n=40)
    rows = np.where(rng.random(X.shape) < 0.05, np.nan, X)
    labels = np.where(rng.random(len(X)) < 0.3, classes, -1)
    model = GaussianMixture(3, missing="marginalize", n_init=1, random_state=0)
    for indices in np.split(rng.permutation(len(X)), 3):
        model.partial_fit(lib(rows[indices], dtype), labels=labels[indices])
        model = save_and_load(model)
    assert (model.predict(X) == classes).all()
    assert np.isnan(model._warm_up["rows"]).sum() == np.isnan(rows).sum()


def test_partial_fit_with_checkpoints_finds_late_cluster(lib):
    X, classes = make_blobs(n=[1200, 1200, 60])
    model = GaussianMixture(3, n_init=1, random_state=0).partial_fit(lib(X[:2400]))
    for batch in np.split(X[2400:], [1, 2, 10, 30]):
        model = save_and_load(model.partial_fit(lib(batch)))
    assert is_same_partition(model.predict(X), classes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rows", np.ones((20, 2))),
        ("weights", -np.ones(20)),
        ("labels", np.full(20, 5)),
        ("n_fitted", -1),
    ],
)
def test_save_rejects_invalid_warm_up(name, value):
    model = save_and_load(GaussianMixture(2, random_state=0).partial_fit(make_overlapping(20)))
    model._warm_up[name] = value
    with pytest.raises(ValueError, match="_warm_up"):
        save_to_bytes(model)


@pytest.mark.parametrize("restore", [lambda model: model, save_and_load], ids=["live", "saved"])
def test_partial_fit_float32_moves_distant_mean(lib, restore, rng):
    X = 10_000 + rng.normal(size=(50_500, 1))
    X[50_000:] += 1
    X = X.astype("float32")
    model = GaussianMixture(random_state=0).partial_fit(lib(X[:50_000]))
    for batch in np.split(X[50_000:], 50):
        model = restore(model.partial_fit(lib(batch)))
    mean = save_and_load(model).means_.item()
    assert abs(mean - X.mean(dtype=float)) < 2 * np.spacing(X.max())


@pytest.mark.only("jax")
def test_partial_fit_without_float64_moves_distant_mean(lib, rng):
    X = (10_000 + rng.normal(size=(500, 1))).astype("float32")
    model = GaussianMixture(random_state=0).fit(X - 1, sample_weight=np.full(500, 100))
    with lib.module.enable_x64(False):
        for batch in np.split(X, 50):
            model.partial_fit(lib(batch))
    expected = X.mean(dtype=float) - 100 / 101
    assert abs(float(model.means_[0, 0]) - expected) < 2 * np.spacing(X.max())


def test_partial_fit_float32_keeps_fixed_and_edited_means(rng):
    X = (1000 + rng.normal(size=(2600, 1))).astype("float32")
    model = GaussianMixture(means_init=[[1000.1]], fixed={"means": True})
    for batch in np.split(X, [2500, 2550]):
        assert model.partial_fit(batch).means_.item() == np.float32(1000.1)
    model = GaussianMixture().fit(X).partial_fit(X[:10])
    model.means_ = np.zeros((1, 1), "float32")
    assert model.partial_fit(np.array([[-1], [1]], "float32")).means_.item() == 0
