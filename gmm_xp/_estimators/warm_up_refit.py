"""Fit a stream's model from scratch to the rows of a warm-up."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from .._backend import (
    NUMPY,
    Array,
    NumPyArray,
    get_backend,
    move_array,
)
from .._dataset.dataset import Dataset, SourceInfo
from .._distribution.outputs import compute_mahalanobis_distances
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.constraints.extension import FixedParametersExtension
from .._extensions.constraints.fixed import ParameterConstraints
from .._extensions.online.update import (
    compute_tied_value_gain,
)
from .._fit.component_order import compute_component_order
from .._fit.fit import fit_mixtures
from .._fit.settings import FitSettings, InitialParameters
from .._inference.alignment import find_exchangeable_components
from .._model.pytree import take_on_device
from .attributes import (
    ARRAY_ATTRIBUTES,
    PARAMETER_ATTRIBUTES,
    build_fitted_attributes,
    list_per_component_attributes,
)
from .warm_up_buffer import WarmUpBuffer, open_warm_up_dataset, prepend_synthetic_rows

_MIN_ROWS_PER_COMPONENT = 4
"""Limits the number of components at first, so that no mean equals an input row."""


def to_initial_parameters(predictor: Predictor) -> InitialParameters:
    return InitialParameters(*predictor.to_parameters(get_backend(predictor.means))[1:])


def refit_warm_up(
    warm_up: WarmUpBuffer,
    source: SourceInfo,
    settings: FitSettings,
    options: RuntimeOptions,
    current_predictor: Predictor | None,
) -> dict[str, Any] | None:
    """Refit all rows from scratch. Return None if that is no better than `current_predictor`."""
    with open_warm_up_dataset(warm_up, source, settings, options) as dataset:
        k, constraints = settings.k, settings.get_extension(FixedParametersExtension)
        labeled_components = np.unique(warm_up.labels[warm_up.labels >= 0]).astype(int)
        if (
            settings.initial_parameters.means is None
            and not constraints
            and not labeled_components.size
        ):
            sample_size = dataset.n_rows if warm_up.history is None else dataset.n_effective
            k = min(k, max(1, round(sample_size[0]) // _MIN_ROWS_PER_COMPONENT))
        k, attributes = _fit_with_min_components(k, dataset, settings)
        new_predictor = Predictor(
            settings.family, *(attributes[name] for name in PARAMETER_ATTRIBUTES)
        )
        tied_value_gain = 0.0
        if current_predictor is not None and warm_up.history is not None:
            # Redundant components collapse onto tied values. Discount that gain, or it would
            # prevent them from moving to a new cluster.
            tied_value_gain = compute_tied_value_gain(
                dataset, settings, to_initial_parameters(new_predictor)
            )
            tied_value_gain -= compute_tied_value_gain(
                dataset, settings, to_initial_parameters(current_predictor)
            )
    order = np.arange(settings.k) % k
    if current_predictor is not None:
        if warm_up.history is not None:
            # Compare on independent synthetic rows, to exclude overfitting to the training draw.
            validation_settings = settings._replace(seed=settings.seed + 1)
            rows, weights = prepend_synthetic_rows(warm_up, source, validation_settings, options)
            gain = (
                new_predictor.compute_score(rows, weights, options)[1]
                - current_predictor.compute_score(rows, weights, options)[1]
            )
            if gain < tied_value_gain:
                return None
        # Give each new component the index of the nearest current component.
        costs = move_array(
            new_predictor.evaluate_rows(
                current_predictor.means, compute_mahalanobis_distances, options
            ),
            NUMPY,
        )[:, order]
        allowed_matches = find_exchangeable_components(
            settings.k,
            constraints.fixed if constraints else ParameterConstraints(),
            labeled_components,
        )
        costs = np.where(allowed_matches, np.log1p(costs).clip(max=1e3), np.inf)
        order = order[linear_sum_assignment(costs)[1]]
    return attributes | _select_components(attributes, order, settings.family.structure.is_tied)


def _fit_with_min_components(
    k: int, dataset: Dataset, settings: FitSettings
) -> tuple[int, dict[str, Any]]:
    """Fit with k components, doubling k on overflow. Return the final k and the attributes.

    With too few components, one spans a fill value such as 1e37, and its variance overflows.
    """
    max_k = min(settings.k, int(dataset.n_rows[0]))
    while True:
        trial_settings = (
            settings
            if k == settings.k
            else settings._replace(k=k, initial_parameters=InitialParameters())
        )
        result = fit_mixtures(dataset, trial_settings)
        try:
            return k, build_fitted_attributes(result, compute_component_order(result))[0]
        except ValueError:
            if k >= max_k:
                raise
        k = min(2 * k, max_k)


def _select_components(
    attributes: dict[str, Any], order: NumPyArray, tied: bool
) -> dict[str, Array]:
    """Select components by `order`. A repeated component's weight is split among its copies."""
    weights = attributes["weights_"]
    backend = get_backend(weights)
    with backend.apply_settings():
        repeat_counts = backend.from_host(np.bincount(order).astype(float), weights.dtype)
        arrays = {name: attributes[name] for name in ARRAY_ATTRIBUTES} | {
            "weights_": weights / repeat_counts
        }
        return arrays | {
            name: take_on_device(arrays[name], order)
            for name in list_per_component_attributes(tied)
        }
