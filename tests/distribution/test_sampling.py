"""Small samples, which are the same in every array library."""

import numpy as np
import pytest

from gmm_xp import GaussianMixture, Mixture

from ..support import assert_close, make_overlapping, parametrize_type


@pytest.mark.all_backends
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("n", [1, 37, 8192])
def test_mixture_sample_matches_across_backends(lib, dtype, n):
    parameters = [0.25, 0, 0.75], [[0, 1], [5, 5], [9, 3]], [[[2, 1], [1, 2]]] * 3
    expected = Mixture(*(np.array(values, dtype) for values in parameters)).sample(n, 0)
    actual = Mixture(*(lib(values, dtype) for values in parameters)).sample(n, 0)
    assert_close(lib.to_numpy(actual), expected, 1e-5)


@parametrize_type
@pytest.mark.parametrize("noise", [False, True])
def test_sample_matches_across_backends(lib, covariance_type, noise):
    settings = {"covariance_type": covariance_type, "noise": noise, "n_init": 1, "random_state": 0}
    X = make_overlapping()
    expected = GaussianMixture(3, **settings).fit(X).sample(50)
    actual = GaussianMixture(3, **settings).fit(lib(X)).sample(50)
    assert_close(lib.to_numpy(actual[0]), expected[0], 1e-5)
    assert (lib.to_numpy(actual[1]) == expected[1]).all()
