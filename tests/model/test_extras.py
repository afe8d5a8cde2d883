"""Extra statistics under the operations of the solver and the search."""

import numpy as np

from gmm_xp._backend import NUMPY
from gmm_xp._model.extras import ExtendedStatistics
from gmm_xp._model.structure import DIAGONAL

from ..support import assert_close


def compute_statistics(x, categories, responsibilities):
    """Compute the statistics of one model, with the frequencies of three categories as extras."""
    counts = responsibilities.sum(axis=1)
    means = responsibilities @ x / counts[:, None]
    scatter = (responsibilities[..., None] * (x - means[:, None]) ** 2).sum(axis=1)
    frequencies = responsibilities @ np.eye(3)[categories] / counts[:, None]
    return ExtendedStatistics(DIAGONAL, *(a[None] for a in (counts, means, scatter, frequencies)))


def test_extended_statistics_merge_scale_and_select_as_rows_do(rng):
    x, categories, weights = rng.normal(size=(30, 2)), rng.integers(3, size=30), rng.random((4, 30))
    first, second = (
        compute_statistics(x[rows], categories[rows], weights[:, rows])
        for rows in (slice(10), slice(10, None))
    )
    merged = (first + second).scale_weights(np.array([2.0]))
    actual = merged.select_components(NUMPY, np.array([[3, 0]]))
    expected = compute_statistics(x, categories, 2 * weights[[3, 0]])
    for actual_array, expected_array in zip(actual[1:], expected[1:], strict=True):
        assert_close(actual_array, expected_array)
