"""Fisher scoring converges where measurement errors are proportional to the values."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gmm_xp import GaussianMixture

from ..support import make_overlapping

pytestmark = pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")


@pytest.mark.parametrize(("relative_error", "k"), [(0.3, 2), (0.3, 3), (1, 3), (3, 3)])
def test_fit_proportional_errors_converges(lib, relative_error, k):
    X = load_iris().data
    model = GaussianMixture(k, max_iter=400, random_state=0)
    model.fit(lib(X), measurement_cov=lib((relative_error * X) ** 2))
    assert model.converged_
    assert np.diag(lib.to_numpy(model.mixture_.covariance())).max() < X.var(axis=0).max()


@pytest.mark.parametrize("seed", range(8))
def test_fit_proportional_errors_on_random_data_converges(seed):
    rng = np.random.default_rng(seed)
    X = make_overlapping(int(rng.integers(60, 200)), int(rng.integers(2, 6)), seed=seed) + 5
    standard_errors = rng.uniform(0.1, 1) * X
    model = GaussianMixture(2 + seed % 2, max_iter=400, random_state=seed)
    assert model.fit(
        X + standard_errors * rng.normal(size=X.shape), measurement_cov=standard_errors**2
    ).converged_
