"""Reject `measurement_cov` where a scikit-learn meta-estimator would give a wrong result.

An estimator's arguments do not show that its rows were transformed, or that the held-out rows will
be scored without their errors. Only the call stack does. Raising in `score` instead would not work:
cross-validation turns that exception into a score of NaN, and selects the first candidate.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from sklearn import get_config

_MAX_NESTING_DEPTH = 4
"""That of routed arguments: `frame.f_locals["routed_params"][step][method][name]`."""


def _contains_measurement_cov(values: Any, depth: int = _MAX_NESTING_DEPTH) -> bool:
    """Test whether nested dicts have a key `measurement_cov`, with or without a step's prefix."""
    return (
        depth > 0
        and isinstance(values, dict)
        and any(
            (isinstance(key, str) and key.rpartition("__")[2] == "measurement_cov")
            or _contains_measurement_cov(value, depth - 1)
            for key, value in values.items()
        )
    )


def _iter_forwarding_callers(module_prefix: str) -> Iterator[dict[str, Any]]:
    """Yield the local variables of each caller in `module_prefix` that forwards `measurement_cov`.

    A caller forwards nothing if a wrapper below it derives the errors from its own input.
    """
    frame = inspect.currentframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(module_prefix):
            variables = dict(frame.f_locals)
            if _contains_measurement_cov(variables):
                yield variables
        frame = frame.f_back


def check_measurement_cov_callers() -> None:
    """Raise if called after a Pipeline's transformer, or by cross-validation without routing."""
    for variables in _iter_forwarding_callers("sklearn.pipeline"):
        for name, step in getattr(variables.get("self"), "steps", [])[:-1]:
            if step not in (None, "passthrough"):
                raise ValueError(
                    f"The Pipeline step {name!r} transforms X but not measurement_cov, so "
                    "their units may differ. Transform both before calling the estimator: if "
                    "a column is divided by s, divide its error variances by s**2."
                )
    if not get_config()["enable_metadata_routing"] and any(
        _iter_forwarding_callers("sklearn.model_selection.")
    ):
        raise ValueError(
            "Without metadata routing, cross-validation passes measurement_cov to fit but not "
            "to score, which then favors the wrong model. Call "
            "sklearn.set_config(enable_metadata_routing=True), and the estimator's "
            "set_fit_request(measurement_cov=True) and set_score_request(measurement_cov=True)"
            ". Or use GaussianMixtureSearch."
        )
