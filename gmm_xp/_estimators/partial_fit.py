"""The implementation of `partial_fit`.

Incremental EM stays near the local optimum of its initialization, so a stream begins with a
warm-up: rows are buffered in memory, and are refitted from scratch each time their number doubles
(more often at first), until the buffer is full. A batch that the model fits poorly begins another
warm-up, in which synthetic rows represent the earlier data. They are sampled from the stream's
summary if it has one, and otherwise from the model.
"""

from typing import Any, NamedTuple

from sklearn.exceptions import ConvergenceWarning

from .._backend import (
    as_array,
    move_array,
)
from .._dataset.dataset import Dataset
from .._dataset.sampling import MIN_SAMPLE_ROWS
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.online.update import (
    IncrementalUpdate,
    run_incremental_update,
)
from .._fit.fit import fit_mixtures
from .._fit.settings import FitSettings
from .attributes import (
    FittedState,
    build_fitted_attributes,
    build_fitted_states,
    build_n_fixed_attribute,
)
from .stream_summary import fit_summary, update_summary
from .warm_up_buffer import WarmUpBuffer, compute_warm_up_size, copy_batch_rows
from .warm_up_checkpoint import deserialize_warm_up
from .warm_up_refit import refit_warm_up, to_initial_parameters

_MAX_STORED_BOUNDS = 1000
_EXCESS_DISTANCE_TOLERANCE = 0.05
"""Refit early if the excess squared distance exceeds this fraction of its expected total, n·d."""
_SMALL_SAMPLE_ROWS_PER_COMPONENT, _SMALL_SAMPLE_GROWTH_FACTOR = 20, 1.1
"""A fit to fewer rows per component is unreliable, so it is repeated at this growth factor."""


class StreamState(NamedTuple):
    """The state of the model before a batch."""

    attributes: dict[str, Any]
    predictor: Predictor
    warm_up: WarmUpBuffer | None


def fit_batch(
    batch: Dataset, settings: FitSettings, options: RuntimeOptions, stream: StreamState | None
) -> tuple[FittedState, WarmUpBuffer | None]:
    """Return the fitted state and the warm-up buffer after `batch`.

    `stream` is None for the first batch, and is not modified.
    """
    warm_up_size = compute_warm_up_size(settings.k, batch.n_features)
    if stream is None and batch.n_rows[0] >= warm_up_size:
        (state,) = build_fitted_states(fit_mixtures(batch, settings), settings)
        return FittedState(
            state.attributes,
            [warning for warning in state.pending_warnings if warning[0] is not ConvergenceWarning],
        ), None
    online_update, weight_seen = None, 0.0
    if stream is not None:
        # The default applies to a model that gmm_xp did not fit.
        weight_seen = stream.attributes.get("_weight_seen", 10 * _compute_total_weight(batch))
        online_update = run_incremental_update(
            batch,
            settings._replace(initial_parameters=to_initial_parameters(stream.predictor)),
            weight_seen,
            stream.attributes.get("_mean_residuals"),
        )
        if not (
            stream.warm_up or online_update.excess_distance or stream.attributes["_warming_up"]
        ):
            updated_attributes = (
                _build_incremental_attributes(online_update, stream)
                | _build_iteration_attributes(online_update, stream, weight_seen)
                | build_n_fixed_attribute(settings, batch.n_features)
            )
            if (summary := stream.attributes.get("_summary")) is not None:
                updated_attributes["_summary"] = update_summary(summary, batch, weight_seen)
            return FittedState(updated_attributes, []), None
    batch_arrays = copy_batch_rows(batch, warm_up_size, settings.seed)
    if online_update is None or stream is None:
        warm_up = WarmUpBuffer(None, 0.0, *batch_arrays)
    elif previous_warm_up := stream.warm_up or deserialize_warm_up(stream.attributes):
        warm_up = previous_warm_up.append_batch(*batch_arrays, online_update.excess_distance)
    else:
        summary, n_summarized = stream.attributes.get("_summary"), stream.attributes["_warming_up"]
        history = stream.predictor if summary is None else summary._predictor
        warm_up = WarmUpBuffer(history, weight_seen, *batch_arrays, n_summarized)
    attributes, n = None, warm_up.n_summarized + warm_up.rows.shape[0]
    max_excess_distance = _EXCESS_DISTANCE_TOLERANCE * n * batch.n_features
    # Refit a short stream often. Otherwise up to half of its rows get only incremental updates.
    small_sample_size = max(
        _SMALL_SAMPLE_ROWS_PER_COMPONENT * settings.k,
        MIN_SAMPLE_ROWS if warm_up.history is None else 0,
    )
    growth_factor = _SMALL_SAMPLE_GROWTH_FACTOR if warm_up.n_fitted < small_sample_size else 2
    if (
        n >= min(warm_up_size, growth_factor * warm_up.n_fitted)
        or warm_up.excess_distance > max_excess_distance
    ):
        attributes = refit_warm_up(
            warm_up, batch.source, settings, options, stream and stream.predictor
        )
        warm_up = warm_up._replace(n_fitted=n, excess_distance=0.0)
    if online_update and stream:
        attributes = (
            attributes or _build_incremental_attributes(online_update, stream)
        ) | _build_iteration_attributes(online_update, stream, weight_seen)
    assert attributes is not None
    attributes |= build_n_fixed_attribute(settings, batch.n_features)
    if n >= warm_up_size:
        if warm_up.history is not None and settings.k > 1:  # one component loses no statistics
            attributes["_summary"] = fit_summary(warm_up, batch.source, settings, options)
        return FittedState(attributes, []), None
    return FittedState(attributes | {"_warming_up": n}, []), warm_up


def _compute_total_weight(batch: Dataset) -> float:
    return float(batch.n_rows[0] * batch.mean_weight[0])


def _build_incremental_attributes(
    online_update: IncrementalUpdate, stream: StreamState
) -> dict[str, Any]:
    (attributes,) = build_fitted_attributes(online_update.result)
    input_backend, dtype, _ = online_update.result.plan.data.source
    with input_backend.apply_settings():
        shrinkage = move_array(
            as_array(stream.attributes["shrinkage_"], "shrinkage_"), input_backend, dtype
        )
        shrinkage = shrinkage * move_array(online_update.retained_fractions, input_backend, dtype)
    if online_update.mean_residuals is not None:
        attributes["_mean_residuals"] = online_update.mean_residuals
    return attributes | {"shrinkage_": shrinkage}


def _build_iteration_attributes(
    online_update: IncrementalUpdate, stream: StreamState, weight_seen: float
) -> dict[str, Any]:
    """Record the batch as one iteration, with its bound under the model before the update."""
    previous_attributes, bound = stream.attributes, float(online_update.result.run.bound[0])
    return {
        "lower_bound_": bound,
        "lower_bounds_": [*previous_attributes.get("lower_bounds_", ()), bound][
            -_MAX_STORED_BOUNDS:
        ],
        "n_iter_": previous_attributes["n_iter_"] + 1,
        "converged_": False,
        "_weight_seen": weight_seen + _compute_total_weight(online_update.result.plan.data),
    }
