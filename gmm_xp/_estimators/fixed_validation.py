"""Validate the `fixed` parameter, and pair it with the values of the `*_init` parameters."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._backend import NUMPY, NumPyArray
from .._extensions.constraints.fixed import MAX_PARTIAL_WEIGHT, FixedParameter, ParameterConstraints
from .._extensions.noise.extension import UniformNoise
from .._fit.settings import FitSettings
from .._model.families import CovarianceFamily
from .._validation import is_integer
from .factor_analysis import check_not_factor_family

_INIT_PARAMETER_NAMES = {
    "weights": "weights_init",
    "means": "means_init",
    "covariances": "precisions_init",
}


def _build_component_mask(parameter_name: str, components: Any, k: int) -> NumPyArray:
    if isinstance(components, bool | np.bool_):
        return np.full((1, k), components)
    is_list = isinstance(components, Collection) and not isinstance(components, Mapping)
    indices: list[Any] = list(components) if is_list else [None]
    if not all(is_integer(j, 0) and j < k for j in indices):
        raise ValueError(
            f"fixed[{parameter_name!r}] must be True, or a list of components from 0 to "
            f"n_components - 1 = {k - 1}. Got {components!r} instead."
        )
    return np.isin(np.arange(k), indices)[None]


def _check_family_constraints(family: CovarianceFamily, covariances: NumPyArray) -> None:
    """Check that the fixed `covariances` (1, count, …) satisfy the constraints of `family`."""
    structure, counts = family.structure, np.ones(covariances.shape[:2])
    with NUMPY.apply_settings():
        constrained = family.constrain_covariances(NUMPY, covariances, counts, covariances)
        standard_deviations = np.sqrt(structure.diagonal(NUMPY, covariances))
    if not (
        abs(constrained - covariances)
        <= 1e-4 * structure.outer(standard_deviations, standard_deviations)
    ).all():
        raise ValueError(
            "The fixed covariances violate the equality constraints of "
            f"covariance_type={family.code!r}. Change precisions_init, or use "
            f"covariance_type={structure.name!r}."
        )


def check_fixed_parameters(fixed: Any, settings: FitSettings) -> ParameterConstraints:
    """Validate `fixed`, and take the fixed values from the initial parameters in `settings`."""
    if fixed is None:
        return ParameterConstraints()
    if not (isinstance(fixed, Mapping) and set(fixed) <= set(_INIT_PARAMETER_NAMES)):
        raise ValueError(
            "fixed must be None, or map 'weights', 'means' or 'covariances' to True or a list of "
            f"components, as in {{'means': [0]}}. Got {fixed!r} instead."
        )
    fixed_parameters: dict[str, FixedParameter] = {}
    for (parameter_name, init_name), values in zip(
        _INIT_PARAMETER_NAMES.items(), settings.initial_parameters, strict=False
    ):
        if not (
            mask := _build_component_mask(
                parameter_name, fixed.get(parameter_name, False), settings.k
            )
        ).any():
            continue
        if parameter_name != "weights":
            check_not_factor_family(
                settings.family, f"Fixing {parameter_name}", "only its weights can be fixed"
            )
        if values is None:
            raise ValueError(
                f"fixed includes {parameter_name!r}, but {init_name} is None. Pass the values in "
                f"{init_name}."
            )
        if parameter_name == "weights":
            values = np.exp(values)
            leaves_no_weight = values[mask].sum() > MAX_PARTIAL_WEIGHT
            if settings.get_extension(UniformNoise) and leaves_no_weight and not mask.all():
                raise ValueError(
                    "The fixed weights sum to 1, which leaves no weight for the noise component. "
                    "Pass a weights_init that sums to less than 1, or fix all of the weights to "
                    "keep only their proportions."
                )
        elif parameter_name == "covariances" and settings.family.structure.is_tied:
            mask = np.ones((1, 1), bool)
        elif parameter_name == "covariances":
            _check_family_constraints(settings.family, values[:, mask[0]])
        fixed_parameters[parameter_name] = FixedParameter(mask, values)
    return ParameterConstraints(**fixed_parameters)
