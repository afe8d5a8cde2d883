"""Class-level predictions from a mixture in which each class has a contiguous component range."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend import NUMPY, Array, Backend, NumPyArray, get_backend, is_lazy, move_array
from .._kernels.reference import compute_softmax
from .outputs import (
    OutputFunction,
    compute_posterior_probabilities,
    compute_row_log_density,
    compute_weighted_log_prob,
)
from .predictor import Predictor, RuntimeOptions

Postprocessor = Callable[[Backend, Array], Array]


def _apply_postprocessor(postprocess: Postprocessor, values: Array) -> Array:
    backend = get_backend(values)
    with backend.disable_tracing():
        return postprocess(backend, values)


class ClassPredictor(NamedTuple):
    predictor: Predictor
    component_counts: NumPyArray
    """(c,): each class's number of components."""

    def _get_class_slices(self) -> list[slice]:
        ends = self.component_counts.cumsum().tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def _sum_by_class(self, backend: Backend, values: Array) -> Array:
        """Sum `values` over each class's components, along the last axis."""
        return backend.xp.stack(
            [
                backend.xp.sum(values[..., class_slice], axis=-1)
                for class_slice in self._get_class_slices()
            ],
            axis=-1,
        )

    def compute_priors(self) -> Array:
        backend = get_backend(self.predictor.weights)
        with backend.disable_tracing():
            return self._sum_by_class(backend, self.predictor.weights)

    def iter_class_parameters(self) -> Iterator[list[Array]]:
        """Yield each class's weights, means, covariances and precision Cholesky factors."""
        predictor, backend = self.predictor, get_backend(self.predictor.weights)
        for class_slice in self._get_class_slices():
            with backend.disable_tracing():
                values = [
                    predictor.weights[class_slice] / backend.xp.sum(predictor.weights[class_slice]),
                    predictor.means[class_slice, :],
                ]
                for matrices in (predictor.covariances, predictor.precisions_cholesky):
                    values.append(
                        matrices
                        if predictor.family.structure.is_tied
                        else matrices[class_slice, ...]
                    )
            yield values

    def _evaluate_rows(
        self,
        X: Array,
        options: RuntimeOptions,
        output_function: OutputFunction,
        postprocess: Postprocessor,
    ) -> Array:
        """Apply `postprocess` to the per-component output (n, k). Lazy for a Dask array."""
        values, process_chunk = (
            self.predictor.evaluate_rows(X, output_function, options),
            partial(_apply_postprocessor, postprocess),
        )
        if not is_lazy(values):
            return process_chunk(values)
        from .._backend import dask_

        backend = get_backend(values)
        empty_output = backend.empty((0, values.shape[1]), backend.get_result_dtype(values))
        return dask_.map_row_chunks(process_chunk, values, process_chunk(empty_output))

    def predict_proba(self, X: Array, options: RuntimeOptions) -> Array:
        def normalize_by_class(backend: Backend, responsibilities: Array) -> Array:
            sums = self._sum_by_class(backend, responsibilities)  # can round to above 1
            return sums / backend.xp.sum(sums, axis=1, keepdims=True)

        return self._evaluate_rows(X, options, compute_posterior_probabilities, normalize_by_class)

    def predict_log_proba(self, X: Array, options: RuntimeOptions) -> Array:
        """Compute log-probabilities that stay finite where the probabilities underflow to 0."""

        def normalize_by_class(backend: Backend, log_values: Array) -> Array:
            log_values = log_values - backend.xp.max(log_values, axis=1, keepdims=True)
            sums = backend.xp.concat(
                [
                    compute_softmax(backend, log_values[:, class_slice])[1]
                    for class_slice in self._get_class_slices()
                ],
                axis=1,
            )
            return sums - compute_softmax(backend, sums)[1]

        return self._evaluate_rows(X, options, compute_weighted_log_prob, normalize_by_class)

    def predict_labels(self, X: Array, options: RuntimeOptions, class_labels: NumPyArray) -> Array:
        """Return the most probable of `class_labels` (c,) for each row.

        The result is a NumPy array if the library of `X` cannot represent the labels.
        """

        def select_labels(backend: Backend, responsibilities: Array) -> Array:
            class_indices = backend.xp.argmax(self._sum_by_class(backend, responsibilities), axis=1)
            if backend is not NUMPY and class_labels.dtype.kind in "biuf":
                device_labels = backend.from_host(class_labels)
                if np.array_equal(backend.to_host(device_labels), class_labels):
                    return backend.take(device_labels, class_indices)
            return class_labels[move_array(class_indices, NUMPY)]

        return self._evaluate_rows(X, options, compute_posterior_probabilities, select_labels)

    def score_samples(self, X: Array, options: RuntimeOptions) -> Array:
        return self.predictor.evaluate_rows(X, compute_row_log_density, options)
