"""`merge_components`: clusters that consist of several components."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from .._backend import (
    NUMPY,
    Array,
    NumPyArray,
    ThreadPoolContext,
    as_array,
    get_backend,
    is_lazy,
    move_array,
    shard_like,
)
from .._dataset.blocks import Task
from .._dataset.row_source import build_row_source
from .._dataset.rows import MAX_CACHE_BYTES
from .._extensions.deconvolution.validation import validate_measurement_cov_shape
from .._mixture import Mixture
from .._model_selection.entropy_merging import build_hierarchy
from .._validation import is_integer, to_finite_array, validate_per_row_array
from .mixture_estimator import build_measurement_cov_kwargs
from .validation import is_auto


def _compute_cluster_probabilities(labels: NumPyArray, responsibilities: Array) -> Array:
    """Sum `responsibilities` by `labels` (k,). Column k, the noise, remains the last column."""
    backend, n_clusters = get_backend(responsibilities), int(labels.max()) + 1
    n_noise_columns = responsibilities.shape[1] - len(labels)
    labels = np.append(labels, [n_clusters] * n_noise_columns).astype(int)
    xp = backend.xp
    with backend.apply_settings():
        sums = [
            xp.sum(
                backend.take(
                    responsibilities, backend.from_host(np.flatnonzero(labels == j)), axis=1
                ),
                axis=1,
            )
            for j in range(n_clusters + n_noise_columns)
        ]
        probabilities = xp.stack(sums, axis=1)
        return xp.where(probabilities > 1, 1.0, probabilities)  # a sum can round to above 1


def _compute_cluster_labels(labels: NumPyArray, responsibilities: Array) -> Array:
    backend = get_backend(responsibilities)
    with backend.apply_settings():
        clusters = backend.xp.argmax(
            _compute_cluster_probabilities(labels, responsibilities), axis=1
        )
        return backend.xp.where(clusters > int(labels.max()), -1, clusters)


@dataclass(frozen=True)
class _RowBatches:
    """Evaluates the responsibilities of `X` in batches, so that no (n, k) array is stored."""

    model: Any
    X: Any
    measurement_cov: Any
    spans: list[slice]
    """A Dask array is one batch, whose responsibilities are lazy."""

    @classmethod
    def from_input(cls, model: Any, X: Any, measurement_cov: Any, k: int) -> "_RowBatches":
        if not hasattr(X, "shape") or hasattr(type(X), "to_dask_array"):
            X = as_array(X, "X")
        if is_lazy(X) or len(X.shape) != 2 or X.shape[0] * 8 * k <= MAX_CACHE_BYTES:
            return cls(model, X, measurement_cov, [slice(None)])
        n, batch_size = X.shape[0], MAX_CACHE_BYTES // (8 * k)
        if measurement_cov is not None:
            if not hasattr(measurement_cov, "shape"):
                measurement_cov = as_array(measurement_cov, "measurement_cov")
            validate_measurement_cov_shape(measurement_cov, X)
        spans = [slice(start, min(n, start + batch_size)) for start in range(0, n, batch_size)]
        return cls(model, X, measurement_cov, spans)

    def _slice_rows(self, values: Any, span: slice) -> Any:
        if values is None or len(self.spans) == 1:
            return values
        if hasattr(values, "columns"):
            return getattr(values, "iloc", values)[span]
        return values[span, ...]

    def __iter__(self) -> Iterator[Array]:
        for span in self.spans:
            kwargs = build_measurement_cov_kwargs(self._slice_rows(self.measurement_cov, span))
            yield self.model.predict_proba(self._slice_rows(self.X, span), **kwargs)


@dataclass(frozen=True, eq=False)
class MergedComponents:
    """A partition of a mixture's components into clusters, as returned by `merge_components`.

    Attributes
    ----------
    component_labels : NumPy array of shape (k,)
        Each component's cluster. Clusters are numbered in the order of their first component.
    n_clusters : int
    entropies : NumPy array of shape (k,)
        The total entropy of the rows with 1, 2, …, k clusters, excluding the noise component.
    hierarchy : NumPy array of shape (k, k)
        Row i is `component_labels` for i + 1 clusters.
    """

    component_labels: NumPyArray
    n_clusters: int
    entropies: NumPyArray = field(repr=False)
    hierarchy: NumPyArray = field(repr=False)
    _model: Any = field(repr=False)

    def _evaluate_rows(self, X: Any, measurement_cov: Any, function: Any) -> Array:
        process_batch = partial(function, self.component_labels)
        results = []
        for responsibilities in _RowBatches.from_input(
            self._model, X, measurement_cov, len(self.component_labels)
        ):
            backend = get_backend(responsibilities)
            if is_lazy(responsibilities):
                from .._backend import dask_

                empty = backend.empty((0, responsibilities.shape[1]), responsibilities.dtype)
                return dask_.map_row_chunks(process_batch, responsibilities, process_batch(empty))
            results.append(process_batch(as_array(responsibilities, "The responsibilities")))
        with backend.apply_settings():
            values = results[0] if len(results) == 1 else backend.xp.concat(results)
        return shard_like(values, X, 1)

    def predict(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Predict the most probable cluster (n,) of each sample; −1 for noise."""
        return self._evaluate_rows(X, measurement_cov, _compute_cluster_labels)

    def predict_proba(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Return the probabilities (n, n_clusters) of the clusters; `noise` adds a column."""
        return self._evaluate_rows(X, measurement_cov, _compute_cluster_probabilities)


def _get_mixture(model: Any) -> Any:
    if isinstance(model, Mixture):
        return model
    if isinstance(model, ClassifierMixin) or not (
        hasattr(type(model), "mixture_") and hasattr(model, "predict_proba")
    ):
        raise TypeError(
            "model must be a Mixture, or a fitted Gaussian or Student-t mixture estimator of "
            f"gmm_xp that has mixture_ and predict_proba. Got {type(model).__name__}."
        )
    return model.mixture_


def _compute_mean_distances(mixture: Any) -> NumPyArray:
    """Compute the Mahalanobis distances (k, k) between the means, the smaller in each pair."""
    distances = move_array(
        as_array(mixture.mahalanobis(mixture.means), "distances"), NUMPY, np.float64
    )
    return np.minimum(distances, distances.T)


def _validate_weights(sample_weight: Any, n: float) -> NumPyArray | None:
    if sample_weight is None:
        return None
    weights = to_finite_array(
        validate_per_row_array(sample_weight, "sample_weight", n), "sample_weight"
    )
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must not be negative, or zero in every row.")
    return weights


def merge_components(
    model: Any,
    X: Any,
    n_clusters: int | str = "auto",
    *,
    sample_weight: Any = None,
    measurement_cov: Any = None,
) -> MergedComponents:
    """Combine the components of a fitted mixture into clusters that need not be Gaussian.

    Each step merges the two clusters whose union most reduces the entropy of the rows' cluster
    probabilities (Baudry and others 2010), as mclust's `clustCombi` does. Components without rows
    are merged first. The noise component is never merged.

    Parameters
    ----------
    model : Mixture, or a fitted estimator such as GaussianMixture or GaussianMixtureSearch
        It is copied, so a later fit does not change the result.
    X : array of shape (n, d)
        Usually the training rows.
    n_clusters : int or "auto", default="auto"
        From 1 to k. "auto" stops before the first step that would merge two separated clusters:
        those in which no component of one overlaps a component of the other by as much as two
        equal Gaussians 4.35 standard deviations apart.
    sample_weight : array of shape (n,), optional
        A weight of 2 counts a row twice.
    measurement_cov : array of shape (n, d) or (n, d, d), optional
        Each row's measurement error, as for `GaussianMixture.predict_proba`.

    Returns
    -------
    MergedComponents
        With `component_labels` (k,), `n_clusters`, `entropies` (k,), `hierarchy` (k, k), and the
        methods `predict` and `predict_proba`.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from gmm_xp import GaussianMixture, merge_components
    >>> X, _ = make_moons(1000, noise=0.05, random_state=0)
    >>> merge_components(GaussianMixture(8, random_state=0).fit(X), X).n_clusters
    2
    """
    mixture = _get_mixture(model)
    if batch_shape := getattr(mixture, "batch_shape", ()):
        raise ValueError(f"model must be a single mixture, but has batch_shape={batch_shape}.")
    k = mixture.n_components
    if not (is_auto(n_clusters) or (is_integer(n_clusters, 1) and int(n_clusters) <= k)):
        raise ValueError(
            f"n_clusters must be 'auto' or an integer from 1 to the model's {k} components. "
            f"Got {n_clusters!r}."
        )
    model = model if isinstance(model, Mixture) else copy.deepcopy(model)
    batches = _RowBatches.from_input(model, X, measurement_cov, k)
    responsibilities = list(batches) if len(batches.spans) == 1 else batches
    if len(batches.X.shape) != 2:
        raise ValueError(
            f"X must have shape (n_samples, n_features), got {tuple(batches.X.shape)}."
        )
    weights = _validate_weights(sample_weight, batches.X.shape[0])

    def reduce_rows(task: Task) -> NumPyArray:
        total: Any = 0.0
        for span, values in zip(batches.spans, responsibilities, strict=True):
            values = as_array(values, "The responsibilities")
            with ThreadPoolContext(
                get_backend(values), getattr(model, "n_jobs", None)
            ) as thread_pool:
                rows = build_row_source(
                    thread_pool, "auto", values, None if weights is None else weights[span]
                )
                if (sums := rows.reduce(task)) is None:
                    raise ValueError("X is empty: it has 0 sample(s). Pass at least one row.")
                total = total + thread_pool.backend.to_host(sums[0]).astype(float)
        return total

    row_weight = 1.0 if weights is None else float(weights[weights > 0].min())
    hierarchy = build_hierarchy(reduce_rows, _compute_mean_distances(mixture), row_weight)
    count = hierarchy.n_separated if is_auto(n_clusters) else int(n_clusters)
    return MergedComponents(
        hierarchy.labels[count - 1].copy(), count, hierarchy.entropies, hierarchy.labels, model
    )
