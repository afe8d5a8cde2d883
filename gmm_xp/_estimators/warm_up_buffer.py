"""The rows that a stream buffers during a warm-up, and the data set that they form."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    NumPyArray,
    get_backend,
    move_array,
)
from .._dataset.dataset import Dataset, SourceInfo
from .._dataset.sampling import subsample
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.online.update import (
    compute_floor_and_quantiles,
    generate_surrogate_rows,
)
from .._fit.settings import FitSettings
from .inputs import open_dataset


def compute_warm_up_size(k: int, d: int) -> int:
    """Compute the number of rows needed to fit k components.

    This is 20 rows per weight and mean coordinate and at least 2,000, limited to 16 MB in total.
    """
    return min(max(2000, 20 * k * (d + 1)), 2**21 // d)


class WarmUpBuffer(NamedTuple):
    """The buffered rows of a warm-up. `serialize_warm_up` replaces them by surrogates."""

    history: Predictor | None
    """The distribution of all data that preceded the buffered rows."""
    history_weight: float
    rows: Array
    weights: Array
    labels: NumPyArray
    """Each row's known component, or −1."""
    n_summarized: int = 0
    """The number of rows of this warm-up that are part of `history`, since they were not saved."""
    n_fitted: int = 0
    """The number of rows at the last refit."""
    excess_distance: float = 0.0
    """The excess squared Mahalanobis distance, summed over the batches since the last refit."""
    n_surrogates: int = 0
    """The number of leading rows that are surrogates, from a saved model."""

    def append_batch(
        self, rows: Array, weights: Array, labels: NumPyArray, excess_distance: float
    ) -> "WarmUpBuffer":
        backend = get_backend(rows)
        with backend.apply_settings():
            rows = backend.xp.concat(
                [move_array(self.rows, backend, backend.accumulation_dtype), rows]
            )
            weights = backend.xp.concat(
                [move_array(self.weights, backend, backend.accumulation_dtype), weights]
            )
        labels, excess_distance = (
            np.concatenate([self.labels, labels]),
            self.excess_distance + excess_distance,
        )
        return self._replace(
            rows=rows, weights=weights, labels=labels, excess_distance=excess_distance
        )


def copy_batch_rows(batch: Dataset, max_rows: int, seed: int) -> tuple[Array, Array, NumPyArray]:
    """Copy at most `max_rows` rows and weights in the input's array library, and their labels."""
    backend, input_backend = batch.backend, batch.source.backend
    sample = subsample(batch, max_rows, seed)
    x, weights, extras = sample.arrays
    labels = backend.to_host(extras["labels"])[0] if "labels" in extras else np.full(x.shape[1], -1)
    weights = backend.full(x.shape[:2], 1.0) if weights is None else weights
    weights = weights * float((batch.mean_weight * batch.n_rows / sample.n_rows)[0])
    with input_backend.apply_settings():
        rows, weights = (
            move_array(array[0, ...], input_backend, input_backend.accumulation_dtype)
            for array in (x, weights)
        )
        rows = (
            input_backend.copy(rows)
            if batch.origin is None
            else rows + move_array(batch.origin, input_backend)
        )
    return rows, weights, labels


def prepend_synthetic_rows(
    warm_up: WarmUpBuffer,
    source: SourceInfo,
    settings: FitSettings,
    options: RuntimeOptions,
) -> tuple[Array, Array]:
    """Return synthetic rows for `warm_up.history`, then the buffered rows, and all weights."""
    input_backend, rows, weights = source.backend, warm_up.rows, warm_up.weights
    if warm_up.history is None:
        return rows, weights
    with open_dataset(rows, source, options, weights, allow_blank_columns=True) as buffered_dataset:
        variance_floor, quantiles = compute_floor_and_quantiles(buffered_dataset)
    with input_backend.apply_settings():
        n_synthetic, parameters = (
            compute_warm_up_size(settings.k, rows.shape[1]),
            warm_up.history.to_parameters(input_backend),
        )
        column_statistics = (
            input_backend.from_host(variance_floor),
            input_backend.from_host(quantiles),
        )
        synthetic_rows, weight_fractions = generate_surrogate_rows(
            input_backend, parameters, *column_statistics, n_synthetic, settings.seed
        )
        weights = input_backend.xp.concat([weight_fractions * warm_up.history_weight, weights])
        return input_backend.xp.concat([synthetic_rows, rows]), weights


@contextmanager
def open_warm_up_dataset(
    warm_up: WarmUpBuffer,
    source: SourceInfo,
    settings: FitSettings,
    options: RuntimeOptions,
) -> Iterator[Dataset]:
    rows, weights = prepend_synthetic_rows(warm_up, source, settings, options)
    with source.backend.apply_settings():
        weight_ratio = 1 + warm_up.history_weight / float(source.backend.xp.sum(warm_up.weights))
    labels = None
    if warm_up.labels.max() >= 0:
        labels = np.r_[np.full(rows.shape[0] - warm_up.labels.size, -1), warm_up.labels]
    with open_dataset(rows, source, options, weights, labels=labels) as dataset:
        # Limit the effective sample size to that of the data that the synthetic rows represent.
        n = np.array([weight_ratio * warm_up.rows.shape[0]])
        yield (
            dataset
            if warm_up.history is None
            else replace(dataset, n_effective=n, force_unequal_weights=False)
        )
