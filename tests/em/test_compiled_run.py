"""A compiled run of iterations must give the results of the loop on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris, load_wine
from sklearn.mixture import GaussianMixture as SklearnMixture

from gmm_xp import BayesianGaussianMixture, GaussianMixture, StudentTMixture
from gmm_xp._backend import NUMPY, get_backend
from gmm_xp._em import solver

from ..support import fit_unconverged

IRIS, WINE = load_iris().data, load_wine().data
WITH_POINT_MASS = np.vstack([IRIS, np.full((30, 4), 20.0)])


def fit_and_count_steps(monkeypatch, create_model, X, is_compiled):
    """Fit with or without compiled runs, and count the iterations that ran on the host."""
    host_steps, run_step, run_compiled = (
        [],
        solver.run_safeguarded_step,
        solver.run_compiled_iterations,
    )
    with monkeypatch.context() as patch:
        patch.setattr(NUMPY, "is_jit_compiled", True)
        patch.setattr(
            solver, "run_safeguarded_step", lambda *args: host_steps.append(1) or run_step(*args)
        )
        patch.setattr(
            solver,
            "run_compiled_iterations",
            lambda *args: run_compiled(*args) if is_compiled else None,
        )
        return create_model(random_state=0).fit(X), len(host_steps)


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize(
    ("estimator", "settings", "X"),
    [
        (GaussianMixture, {}, IRIS),
        (GaussianMixture, {"covariance_type": "tied"}, WINE),
        (GaussianMixture, {"covariance_type": "diag", "n_init": 4, "tol": 1e-6}, WINE),
        (GaussianMixture, {"covariance_type": "VEV"}, IRIS),
        (GaussianMixture, {"noise": True}, IRIS),
        (GaussianMixture, {"n_init": 1}, WITH_POINT_MASS),
        (StudentTMixture, {}, IRIS),
        (BayesianGaussianMixture, {}, IRIS),
    ],
)
def test_run_compiled_iterations_matches_host_loop(monkeypatch, estimator, settings, X):
    def create_model(random_state):
        return estimator(n_components=3, random_state=random_state, **settings)

    expected, step_count = fit_and_count_steps(monkeypatch, create_model, X, is_compiled=False)
    actual, repair_count = fit_and_count_steps(monkeypatch, create_model, X, is_compiled=True)
    assert repair_count < step_count
    assert (actual.n_iter_, actual.converged_) == (expected.n_iter_, expected.converged_)
    assert_allclose(actual.lower_bounds_, expected.lower_bounds_, rtol=1e-9)
    assert_allclose(actual.means_, expected.means_, rtol=1e-9)


@pytest.mark.only("jax")
def test_run_compiled_iterations_reads_once_per_run(lib, monkeypatch):
    settings = {
        "n_components": 3,
        "weights_init": np.full(3, 1 / 3),
        "means_init": IRIS[::50],
        "precisions_init": np.tile(np.eye(4), (3, 1, 1)),
        "reg_covar": 1e-6,
        "tol": 0,
    }
    X, reads = lib(IRIS), []
    backend = get_backend(X)
    to_host = backend.to_host
    monkeypatch.setattr(backend, "to_host", lambda array: reads.append(1) or to_host(array))

    def fit_and_count_reads(max_iter):
        reads.clear()
        return fit_unconverged(GaussianMixture(**settings, max_iter=max_iter), X), len(reads)

    (_, base_count), (model, read_count) = fit_and_count_reads(1), fit_and_count_reads(70)
    assert read_count - base_count == 2
    expected = fit_unconverged(SklearnMixture(**settings, max_iter=70), IRIS)
    assert_allclose(model.lower_bounds_, expected.lower_bounds_, rtol=1e-9)
