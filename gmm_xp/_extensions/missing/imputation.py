"""Nearest-neighbor imputation, used to initialize with k-means.

Mean imputation would put incomplete rows between the clusters, where they form a spurious cluster.
"""

from dataclasses import replace

from ..._backend import Array, Backend
from ..._dataset.dataset import Dataset, cache_on_dataset
from ..._dataset.rows import ArrayRows
from ..._dataset.sampling import compute_column_means
from ..._preprocessing.column_profile import get_column_profile

_MAX_DONORS = 512
"""Maximum number of donor rows. A cluster with 1% of the rows still has several."""
_N_NEIGHBORS = 8
"""Number of nearest donors to try. An entry missing in all of them gets the column median."""


def _impute_from_neighbors(
    backend: Backend, x: Array, medians: Array, center: Array, scales: Array
) -> Array:
    """Fill each missing entry of `x` (m, d) from the nearest donor in which it is observed."""
    xp = backend.xp
    stride = -(-x.shape[0] // _MAX_DONORS)
    observed_mask = backend.cast(~xp.isnan(x), backend.accumulation_dtype)
    z = xp.where(~xp.isnan(x), (x - center) / xp.sqrt(scales), 0.0)
    donors, donors_z, donors_observed_mask = (a[::stride, :] for a in (x, z, observed_mask))
    squared_distances = (
        (z * z) @ donors_observed_mask.mT
        + observed_mask @ (donors_z * donors_z).mT
        - 2 * (z @ donors_z.mT)
    )
    shared_feature_counts = observed_mask @ donors_observed_mask.mT
    # Round to float32, so that rounding error does not break ties between equidistant donors.
    distances = backend.cast(
        xp.log1p(xp.abs(squared_distances) / shared_feature_counts), xp.float32
    )
    order = xp.argsort(xp.where(shared_feature_counts > 0, distances, xp.inf), axis=1, stable=True)
    for rank in range(min(_N_NEIGHBORS, order.shape[1])):
        x = xp.where(~xp.isnan(x), x, backend.take(donors, order[:, rank]))
    return xp.where(xp.isnan(x), medians, x)


@cache_on_dataset
def impute_sample(sample: Dataset) -> Dataset:
    """Impute an in-memory `sample`, and drop the extensions that model the observation process."""
    extensions = tuple(e for e in sample.extensions if not e.describes_observation)
    if not sample.has_missing:
        return replace(sample, extensions=extensions)
    backend, profile = sample.backend, get_column_profile(sample)
    args = sample.arrays.x[0, ...], profile.median, profile.center, profile.scale
    block = sample.arrays._replace(
        x=backend.jit_compile(_impute_from_neighbors)(backend, *args)[None, ...]
    )
    rows, means = (
        ArrayRows(sample.rows.thread_pool, block),
        backend.jit_compile(compute_column_means)(backend, block),
    )
    return replace(sample, rows=rows, means=means, has_missing=False, extensions=extensions)
