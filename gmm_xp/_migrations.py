"""Migrate the fitted attributes of an older saved file to the current format."""

from typing import Any

import numpy as np

from ._validation import to_finite_array


def migrate_from_version_1(
    class_name: str, parameters: dict[str, Any], attributes: dict[str, Any]
) -> dict[str, Any]:
    if class_name == "Mixture":
        return attributes
    if class_name == "GaussianMixtureSearch":  # a degenerate candidate could win only if all were
        results = attributes["results_"]
        excluded_mask = results["degenerate"] & ~results["degenerate"][attributes["best_index_"]]
        criterion_values = np.where(excluded_mask, np.nan, results[parameters["criterion"]])
        return attributes | {"results_": results | {"fair_criterion": criterion_values}}
    attributes = dict(attributes)
    # In version 1, partial_fit's running statistics were those of the model, fitted to all rows.
    stream_state = attributes.pop("_memory", {})
    k, d = attributes["means_"].shape
    shapes = {"counts": (k,), "means": (k, d), "ridge": (d,)}
    for name, values in stream_state.items():
        values = to_finite_array(values, f"the stream's {name}", shapes.get(name))
        if name in ("counts", "ridge", "row_weights") and (values < 0).any():
            raise ValueError(f"the stream's {name} is negative")
    shrinkage = np.zeros_like(attributes["weights_"])
    if class_name == "BayesianGaussianMixture":
        shrinkage += attributes["degrees_of_freedom_prior_"] / attributes["degrees_of_freedom_"]
    else:
        attributes["noise_weight_"] = 0.0
    return attributes | {"shrinkage_": shrinkage, "_warming_up": len(stream_state.get("rows", ()))}
