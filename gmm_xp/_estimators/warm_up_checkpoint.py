"""Convert a warm-up buffer to and from attributes that contain no input row."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    NUMPY,
    match_float_dtype,
    move_array,
)
from .._dataset.dataset import SourceInfo
from .._distribution.outputs import compute_conditional_means
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.online.anonymization import (
    GROUP_SIZE,
    WeightedRows,
    anonymize_rows,
    count_distinct_rows,
)
from .._fit.settings import FitSettings
from .._mixture import Mixture
from .._validation import is_integer, to_finite_array
from .warm_up_buffer import WarmUpBuffer, prepend_synthetic_rows


class CachedWarmUp(NamedTuple):
    """The warm-up of a model in memory. It is immutable, so copies of the model can share it."""

    buffer: WarmUpBuffer
    serialize: Callable[[], dict[str, Any]]


def _pad_to_group_size(
    warm_up: WarmUpBuffer, source: SourceInfo, settings: FitSettings, options: RuntimeOptions
) -> WarmUpBuffer:
    """Append synthetic rows to a buffer of NumPy arrays with too few distinct rows to anonymize."""
    n_padding = GROUP_SIZE - count_distinct_rows(warm_up.rows)
    if warm_up.history is None:
        padding, weight = np.nanmean(warm_up.rows, axis=0, keepdims=True), warm_up.weights.mean()
        history_weight = 0.0
    else:
        source = source._replace(
            backend=NUMPY, dtype=match_float_dtype(source.dtype, source.backend, NUMPY)
        )
        rows, weights = (
            array[: -len(warm_up.rows)]
            for array in prepend_synthetic_rows(warm_up, source, settings, options)
        )
        rng = np.random.default_rng(settings.seed)
        padding = rng.choice(rows, n_padding, replace=False, p=weights / weights.sum())
        weight = min(warm_up.weights.mean(), warm_up.history_weight / GROUP_SIZE)
        history_weight = float(warm_up.history_weight - n_padding * weight)
    return warm_up._replace(history_weight=history_weight).append_batch(
        padding, np.full(n_padding, weight), np.full(n_padding, -1), 0.0
    )


def serialize_warm_up(
    warm_up: WarmUpBuffer,
    current_predictor: Predictor,
    source: SourceInfo,
    settings: FitSettings,
    options: RuntimeOptions,
) -> dict[str, Any]:
    """Return the attributes `_warm_up` and `_summary`, from which a copy continues the warm-up."""
    attributes: dict[str, Any] = {}
    if (history := warm_up.history) is not None:
        arrays = history.weights, history.means, history.covariances, history.precisions_cholesky
        attributes["_summary"] = Mixture._from_copies(
            history.family, [move_array(array, NUMPY) for array in arrays], None
        )
    rows, weights = (move_array(a, NUMPY, np.float64) for a in (warm_up.rows, warm_up.weights))
    warm_up = warm_up._replace(rows=rows, weights=weights)
    options = options._replace(device="cpu")
    # The first row of a stream is the model's mean, so a surrogate could not conceal it.
    distinct_count = count_distinct_rows(rows)
    if distinct_count < GROUP_SIZE and (history is not None or distinct_count > 1):
        with NUMPY.apply_settings():
            warm_up = _pad_to_group_size(warm_up, source, settings, options)
    if count_distinct_rows(warm_up.rows) >= GROUP_SIZE:
        with NUMPY.apply_settings():
            rows, weights, labels = anonymize_rows(
                WeightedRows(warm_up.rows, warm_up.weights, warm_up.labels),
                warm_up.n_surrogates,
                current_predictor.to_parameters(NUMPY),
                partial(
                    current_predictor.evaluate_rows,
                    output_function=compute_conditional_means,
                    options=options._replace(nan_advice=None),
                ),
            )
        warm_up = warm_up._replace(
            rows=rows, weights=weights, labels=labels, n_surrogates=len(rows)
        )
    fields = {name: value for name, value in warm_up._asdict().items() if name != "history"}
    return attributes | {"_warm_up": fields}


def deserialize_warm_up(attributes: Mapping[str, Any]) -> WarmUpBuffer | None:
    if "_warm_up" not in attributes:
        return None
    summary = attributes.get("_summary")
    return WarmUpBuffer(None if summary is None else summary._predictor, **attributes["_warm_up"])


def check_saved_warm_up(attributes: Mapping[str, Any]) -> None:
    """Validate the attributes that `partial_fit` adds to a saved model."""
    k, d = attributes["means_"].shape
    if "_mean_residuals" in attributes:
        to_finite_array(attributes["_mean_residuals"], "_mean_residuals", (k, d))
    if (warm_up := deserialize_warm_up(attributes)) is None:
        return
    n = len(warm_up.rows)
    to_finite_array(np.where(np.isnan(warm_up.rows), 0, warm_up.rows), "_warm_up.rows", (n, d))
    weights = to_finite_array(warm_up.weights, "_warm_up.weights", (n,))
    labels = to_finite_array(warm_up.labels, "_warm_up.labels", (n,))
    counts = warm_up.n_summarized, warm_up.n_fitted, warm_up.n_surrogates
    if not (
        weights.min() >= 0
        and np.isin(labels, np.arange(-1, k)).all()
        and all(is_integer(count, 0) for count in counts)
        and 0 <= warm_up.history_weight < np.inf
        and warm_up.excess_distance >= 0
    ):
        raise ValueError("_warm_up has a weight, label or row count that is out of range.")
