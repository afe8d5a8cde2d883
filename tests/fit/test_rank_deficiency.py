"""The warning for a component that only the variance floor keeps from being singular."""

import numpy as np
import pytest

from gmm_xp import DegenerateFitWarning, GaussianMixture


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fit_warns_of_equal_rounded_columns_in_one_cluster(lib, rng, dtype):
    X = (5 * rng.normal(size=(2000, 3))).round()
    X[:1000] += 100
    GaussianMixture(2, random_state=0).fit(lib(X, dtype))
    X[:1000, 1] = X[:1000, 0]
    with pytest.warns(DegenerateFitWarning, match="Component 1"):
        model = GaussianMixture(2, random_state=0).fit(lib(X, dtype))
    assert np.linalg.eigvalsh(lib.to_numpy(model.covariances_)[1])[0] < 1e-2
