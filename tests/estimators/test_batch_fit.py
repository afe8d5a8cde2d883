"""Tests of `fit_many`."""

import numpy as np
import pytest
from sklearn.base import clone

from gmm_xp import (
    BayesianGaussianMixture,
    DegenerateFitWarning,
    GaussianMixture,
    GaussianMixtureSearch,
    fit_many,
)
from gmm_xp._estimators import batch_fit

from ..support import (
    assert_close,
    assert_same_fit,
    ignore_convergence_warning,
    make_blobs,
    make_initial_settings,
    make_overlapping,
    measure_peak_bytes,
)

DATASETS = np.stack([make_overlapping(200, 2, seed=seed) * 10.0 ** (seed % 3) for seed in range(8)])


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical", "VVE"])
@pytest.mark.parametrize("ragged", [False, True])
def test_fit_many_matches_individual_fits(lib, covariance_type, ragged):
    datasets = [X[: 200 - 17 * i] for i, X in enumerate(DATASETS)] if ragged else DATASETS
    estimator = GaussianMixture(
        3, covariance_type=covariance_type, n_init=1, tol=1e-3, random_state=0
    )
    models = fit_many(estimator, [lib(X) for X in datasets] if ragged else lib(datasets))
    assert not hasattr(estimator, "means_")
    for model, X in zip(models, datasets, strict=True):
        expected = clone(estimator).fit(X)
        assert_same_fit(model, expected, 1e-7, lib.to_numpy)
        assert_close(model.lower_bounds_, expected.lower_bounds_)
        assert model.get_params() == estimator.get_params()
    assert len({model.n_iter_ for model in models}) > 1


@pytest.mark.only("jax")
@pytest.mark.slow_on_jax
def test_fit_many_on_jax_matches_numpy(lib):
    estimator = GaussianMixture(3, n_init=1, tol=1e-3, random_state=0)
    for model, expected in zip(
        fit_many(estimator, lib(DATASETS[:2])), fit_many(estimator, DATASETS[:2]), strict=True
    ):
        assert_same_fit(model, expected, 1e-7, lib.to_numpy)


@pytest.mark.parametrize(
    "estimator",
    [
        GaussianMixture(3),
        pytest.param(GaussianMixture(3, n_init=3), marks=pytest.mark.slow),
        pytest.param(BayesianGaussianMixture(6), marks=pytest.mark.slow),
    ],
    ids=repr,
)
@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
def test_fit_many_with_restarts_is_independent_of_batch_and_n_jobs(estimator, n_jobs):
    estimator = clone(estimator).set_params(random_state=0, n_jobs=n_jobs)
    datasets = [X[: 200 - 25 * i].round(9 if i % 2 else 1) for i, X in enumerate(DATASETS)]
    for model, X in zip(fit_many(estimator, datasets), datasets, strict=True):
        expected = clone(estimator).fit(X)
        assert_close(model.score_samples(X), expected.score_samples(X), 1e-6)
        assert (model.n_iter_, model.converged_) == (expected.n_iter_, True)


def test_fit_many_batches_datasets_and_propagates_errors(monkeypatch):
    batch_sizes, fit_mixtures = [], batch_fit.fit_mixtures
    monkeypatch.setattr(
        batch_fit,
        "fit_mixtures",
        lambda dataset, settings: (
            batch_sizes.append(dataset.n_datasets) or fit_mixtures(dataset, settings)
        ),
    )
    estimator = GaussianMixture(2, missing="marginalize", random_state=0, n_jobs=1)
    datasets = DATASETS.copy()
    datasets[3, 0, 0] = np.nan  # Only datasets[3] is excluded from the batch.
    fit_many(estimator, datasets)
    assert batch_sizes == [7]
    monkeypatch.setattr(batch_fit, "fit_mixtures", lambda *_: int("broken"))
    with pytest.raises(ValueError, match="broken"):
        fit_many(estimator, datasets)


def test_fit_many_applies_initial_parameters_to_all_datasets():
    estimator = GaussianMixture(**make_initial_settings(DATASETS[0]))
    with ignore_convergence_warning():
        for model, X in zip(fit_many(estimator, DATASETS[::3]), DATASETS[::3], strict=True):
            assert_same_fit(model, clone(estimator).fit(X))


def test_fit_many_isolates_degenerate_dataset():
    estimator = GaussianMixture(3, n_init=1, tol=1e-3, random_state=0)
    datasets = DATASETS.copy()
    datasets[2] = 7.0
    with pytest.warns(DegenerateFitWarning, match=r"1 data set\(s\) \(2\)") as caught:
        models = fit_many(estimator, datasets)
    assert len(caught) == 1
    assert_close(models[2].means_, np.full((3, 2), 7.0))
    for i, expected in enumerate(fit_many(estimator, DATASETS)):
        assert i == 2 or np.allclose(models[i].covariances_, expected.covariances_, rtol=1e-7)


def test_fit_many_with_heterogeneous_datasets():
    pandas = pytest.importorskip("pandas")
    X_missing = DATASETS[1].copy()
    X_missing[::5, 0] = np.nan
    datasets = [
        pandas.DataFrame(DATASETS[0], columns=["a", "b"]),
        X_missing,
        DATASETS[2, :, :1].tolist(),
        DATASETS[3].astype("f4"),
        make_blobs(n=3000)[0],
    ]
    estimator = GaussianMixture(2, missing="marginalize", n_init=1, random_state=0)
    models = fit_many(estimator, datasets)
    for model, X in zip(models, datasets, strict=True):
        assert_same_fit(model, clone(estimator).fit(X), 1e-5)
    assert models[0].feature_names_in_.tolist() == ["a", "b"]
    assert fit_many(estimator, []) == []


def test_fit_many_rejects_invalid_input_and_reports_dataset_index():
    with pytest.raises(ValueError, match=r"datasets\[1\].*NaN"):
        fit_many(GaussianMixture(), [DATASETS[0], DATASETS[1] * np.nan, DATASETS[2]])
    with pytest.raises(ValueError, match=r"datasets\[2\].*n_samples = 2"):
        fit_many(GaussianMixture(3), [DATASETS[0], DATASETS[1], DATASETS[2, :2]])
    with pytest.raises(ValueError, match="3D array"):
        fit_many(GaussianMixture(), DATASETS[0])
    with pytest.raises(TypeError, match="GaussianMixtureSearch"):
        fit_many(GaussianMixtureSearch(), DATASETS)


@pytest.mark.slow
def test_fit_many_has_bounded_peak_memory(rng):
    datasets = rng.normal(size=(2000, 2000, 4))
    estimator = GaussianMixture(
        4, n_init=1, tol=1.0, init_params="random", random_state=0, n_jobs=2
    )
    assert measure_peak_bytes(lambda: fit_many(estimator, datasets)) < datasets.nbytes / 2


def test_fit_many_with_subclass_parameters(rng):
    class TwoComponentMixture(GaussianMixture):
        def __init__(self, structure="diag"):
            super().__init__(2, covariance_type=structure)
            self.structure = structure

    models = fit_many(TwoComponentMixture(), rng.normal(size=(2, 80, 3)))
    assert [model.covariances_.shape for model in models] == [(2, 3)] * 2
