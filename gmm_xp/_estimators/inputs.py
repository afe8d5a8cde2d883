"""Wrap the input array in a `Dataset`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .._backend import Array, ThreadPoolContext, get_backend, resolve_compute_backend
from .._dataset.dataset import Dataset, SourceInfo, compute_column_statistics
from .._dataset.row_source import build_row_source
from .._distribution.predictor import RuntimeOptions
from .._extensions.constraints.extension import LabelsExtension
from .._extensions.deconvolution.extension import attach_measurement_cov
from .._extensions.deconvolution.validation import validate_measurement_cov_values
from .._extensions.missing.extension import attach_missing_values
from .._preprocessing.effective_sample_size import assign_effective_sample_size
from .._validation import validate_per_row_array


def build_source(X: Array, columns: list[str] | None) -> SourceInfo:
    """Record the backend, float dtype and column labels of `X`."""
    input_backend = get_backend(X)
    return SourceInfo(input_backend, input_backend.get_result_dtype(X), columns)


def build_deconvolution_attributes(dataset: Dataset) -> dict[str, Any]:
    """Build the attribute that records whether the fit used `measurement_cov`."""
    return {} if dataset.is_exact else {"_deconvolved": True}


@contextmanager
def open_dataset(
    X: Array,
    source: SourceInfo,
    options: RuntimeOptions,
    sample_weight: Any = None,
    labels_init: Array | None = None,
    allow_blank_columns: bool = False,
    labels: Array | None = None,
    measurement_cov: Array | None = None,
    detect_duplicates: bool = True,
) -> Iterator[Dataset]:
    """Validate `X`, compute its column statistics, and yield it as a `Dataset`.

    The thread pool and the backend settings stay active until the context exits. Without
    `detect_duplicates`, the effective size of unweighted rows is their number.
    """
    sample_weight = validate_per_row_array(
        sample_weight, "sample_weight", X.shape[0], keep_sharding=True
    )
    with ThreadPoolContext(
        resolve_compute_backend(options.device, source.backend), options.n_jobs
    ) as thread_pool:
        rows = build_row_source(
            thread_pool,
            options.device,
            X,
            sample_weight,
            labels_init=labels_init,
            labels=labels,
            measurement_cov=measurement_cov,
        )
        shape, is_weighted = (1, X.shape[1]), sample_weight is not None
        statistics_args = rows, shape, source, is_weighted, options.nan_advice, allow_blank_columns
        dataset = compute_column_statistics(*statistics_args, options.residue)
        if measurement_cov is not None and (
            error_info := validate_measurement_cov_values(
                dataset.rows, tuple(measurement_cov.shape)
            )
        ):
            if dataset.has_constant.any():  # a small column may be misclassified as rounding error
                dataset = compute_column_statistics(
                    *statistics_args, options.residue._replace(has_signal=error_info.has_error)
                )
            dataset = attach_measurement_cov(attach_missing_values(dataset), error_info)
        else:
            dataset = attach_missing_values(dataset)
        if detect_duplicates or is_weighted:
            dataset = assign_effective_sample_size(dataset)
        yield (
            dataset
            if labels is None
            else replace(dataset, extensions=(*dataset.extensions, LabelsExtension()))
        )


def compute_observation_weight(X: Array, options: RuntimeOptions, sample_weight: Any) -> float:
    """Compute the weight that represents one observation, which is 1 except for survey weights."""
    if sample_weight is None:
        return 1.0
    source = build_source(X, None)
    with open_dataset(X, source, options, sample_weight, allow_blank_columns=True) as dataset:
        return float((dataset.n_rows * dataset.mean_weight / dataset.sample_size)[0])
