"""Validate the fitted attributes of a mixture estimator that was read from a file."""

from typing import Any

import numpy as np

from .._mixture import Mixture
from .._model.families import CovarianceFamily
from .._validation import check_saved_parameters, is_integer, to_finite_array
from .attributes import list_parameter_attributes
from .fitted_attributes import check_precisions_consistent


def check_restored_attributes(
    model: Any, family: CovarianceFamily, array_names: tuple[str, ...]
) -> None:
    """Raise unless `model` has `array_names` and its metadata, all consistent with `family`."""
    attributes = vars(model)
    noise_weight = attributes.get("noise_weight_", 0.0)
    check_saved_parameters(
        family,
        *(getattr(model, name) for name in list_parameter_attributes(family)),
        noise_weight=noise_weight,
    )
    k, d = model.means_.shape
    if noise_weight or "_noise_box" in attributes:
        to_finite_array(attributes["_noise_box"], "_noise_box", (2, d))
    n_fixed = attributes.get("_n_fixed", 0)
    if not (is_integer(n_fixed, 0) and n_fixed <= family.count_parameters(k, d) + 1):
        raise ValueError(f"The number of fixed parameters, _n_fixed={n_fixed!r}, is out of range.")
    check_precisions_consistent(family, attributes)
    if missing_attributes := {
        "converged_",
        "n_iter_",
        "lower_bound_",
        *array_names,
    } - set(attributes):
        raise KeyError(missing_attributes.pop())
    column_label_lists = [attributes.get(name) for name in ("feature_names_in_", "_columns")]
    if model.n_features_in_ != d or any(
        column_list is not None and len(column_list) != d for column_list in column_label_lists
    ):
        raise ValueError(
            f"n_features_in_={model.n_features_in_} and the number of feature names must match "
            f"the {d} columns of means_."
        )
    shrinkage = to_finite_array(model.shrinkage_, "shrinkage_", (k,))
    weight_seen, n_iter = attributes.get("_weight_seen", 1.0), model.n_iter_
    if not (0 <= shrinkage.min() <= shrinkage.max() <= 1 and 0 < weight_seen < np.inf):
        raise ValueError(
            f"shrinkage_ must be in [0, 1], and _weight_seen={weight_seen} must be positive "
            "and finite."
        )
    if not (is_integer(n_iter, 0) and is_integer(model._warming_up, 0)):
        raise ValueError(f"n_iter_={n_iter!r} and _warming_up must be non-negative integers.")
    summary = attributes.get("_summary")
    if not (summary is None or (isinstance(summary, Mixture) and summary.n_features == d)):
        raise ValueError(f"The partial_fit summary, _summary, must be a Mixture with {d} features.")
    np.array([model.lower_bound_, *attributes.get("lower_bounds_", ())], float)
