"""`GaussianMixture.adapt`: argument validation, and the attributes of the adapted model."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from .._backend import Array, as_array, get_backend, match_float_dtype, move_array
from .._distribution.predictor import Predictor
from .._distribution.statistics import Statistics
from .._inference.map_adaptation import ADAPTABLE_PARAMETERS, adapt_parameters
from .._model.families import CovarianceFamily
from .attributes import list_array_attributes


def check_adaptation_arguments(relevance: Any, parameters: Any, fixed: Any) -> frozenset[str]:
    """Validate the arguments of `adapt`, and return the names of the parameters to adapt."""
    is_real = isinstance(relevance, numbers.Real) and not isinstance(relevance, bool)
    if not (is_real and 0 <= relevance < math.inf):
        raise ValueError(f"relevance must be a finite number of 0 or more, but got {relevance!r}.")
    is_iterable = isinstance(parameters, Iterable) and not isinstance(parameters, str)
    names = list(parameters) if is_iterable else [parameters]
    if not names or not all(
        isinstance(name, str) and name in ADAPTABLE_PARAMETERS for name in names
    ):
        raise ValueError(
            f"parameters must name one or more of {ADAPTABLE_PARAMETERS}, but got {parameters!r}."
        )
    if relevance == 0 and "covariances" in names:
        raise ValueError(
            "relevance must be above 0 to adapt covariances, which could otherwise become "
            f"singular. Got {relevance!r}."
        )
    for name in names:
        if name in (fixed or ()):
            raise ValueError(
                f"parameters includes {name!r}, but the {name} are fixed. Set fixed=None before "
                "adapting them."
            )
    return frozenset(names)


def compute_adapted_attributes(
    fitted_attributes: dict[str, Any],
    family: CovarianceFamily,
    predictor: Predictor,
    statistics: Statistics,
    relevance: float,
    parameters: frozenset[str],
) -> dict[str, Any]:
    """Compute the fitted attributes after MAP adaptation, on the device of `statistics`."""
    sufficient_statistics = statistics._sufficient_statistics
    backend = get_backend(sufficient_statistics.counts)
    with backend.apply_settings():
        adapted_parameters, shrinkage = adapt_parameters(
            backend,
            family,
            predictor.to_parameters(backend),
            sufficient_statistics,
            relevance,
            parameters,
        )
        arrays: dict[str, Array] = {}
        if "weights" in parameters:
            arrays["weights_"] = backend.xp.exp(adapted_parameters.log_weights)
        if "means" in parameters:
            arrays["means_"] = adapted_parameters.means
        if shrinkage is not None:
            arrays["covariances_"] = family.to_public_shape(adapted_parameters.covariances)
            arrays["precisions_cholesky_"] = family.to_public_shape(
                adapted_parameters.precisions_cholesky
            )
            arrays["precisions_"] = family.to_public_shape(
                adapted_parameters.structure.compute_precisions(
                    adapted_parameters.precisions_cholesky
                )
            )
            arrays["shrinkage_"] = shrinkage
        input_backend = get_backend(predictor.means)
        dtype = match_float_dtype(
            input_backend.get_result_dtype(predictor.means), input_backend, backend
        )
        arrays = {
            name: backend.copy(backend.cast(values[0, ...], dtype))
            for name, values in arrays.items()
        }
        if not backend.to_host(
            backend.xp.stack([backend.xp.all(backend.xp.isfinite(a)) for a in arrays.values()])
        ).all():
            raise ValueError(
                f"An adapted covariance is singular or overflows with relevance={relevance:g}. "
                "Increase relevance, or remove extreme outliers from X."
            )
        for name in set(list_array_attributes(family)) - set(arrays):
            arrays[name] = backend.copy(
                move_array(as_array(fitted_attributes[name], name), backend, dtype)
            )
        total_weight = (
            float(backend.to_host(backend.xp.sum(sufficient_statistics.counts)))
            + relevance * sufficient_statistics.counts.shape[1]
        )
    # EM has not run on the adapted parameters, so discard the background model's fit history.
    retained_attributes = {
        name: value
        for name, value in fitted_attributes.items()
        if name
        not in ("_sample_size", "_summary", "_warm_up", "_mean_residuals", "_mean_log_likelihood")
    }
    fit_history = {"n_iter_": 0, "lower_bound_": -math.inf, "lower_bounds_": [], "_warming_up": 0}
    return (
        retained_attributes
        | fit_history
        | arrays
        | {"_weight_seen": total_weight, "device_": backend.name}
    )
