"""Validation of an estimator's parameters and input arrays."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import Array, NumPyArray, as_matrix, get_backend, get_string_column_names, is_lazy
from .._columns import check_column_labels, get_column_labels
from .._validation import is_integer, validate_per_row_array
from .fit_warnings import warn_caller

ParameterConstraint = tuple[Callable[[Any], bool], str]
MAX_REPETITIONS = 10**6
"""The upper limit of `n_init` and `n_resamples`, each of which multiplies the time of a fit."""


def _is_nonnegative_real(value: Any, allow_infinity: bool = False) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and value >= 0 and (allow_infinity or value < math.inf)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _make_options_constraint(*choices: str) -> ParameterConstraint:
    return lambda v: isinstance(v, str) and v in choices, " or ".join(map(repr, choices))


def _make_integer_constraint(minimum: int) -> ParameterConstraint:
    return lambda v: is_integer(v, minimum), f"an integer of {minimum} or more"


_OPTIONAL_POSITIVE_CONSTRAINT: ParameterConstraint = (
    lambda v: v is None or (_is_nonnegative_real(v) and v > 0),
    "None or a number above 0",
)
_PARAMETER_CONSTRAINTS: dict[str, ParameterConstraint] = {
    "n_components": _make_integer_constraint(1),
    "tol": (
        lambda v: is_auto(v) or _is_nonnegative_real(v, allow_infinity=True),
        "'auto' or a number of 0 or more",
    ),
    "reg_covar": (
        lambda v: _make_options_constraint("auto", "shrink")[0](v) or _is_nonnegative_real(v),
        "'auto', 'shrink' or a finite number of 0 or more",
    ),
    "max_iter": _make_integer_constraint(0),
    "n_init": (
        lambda v: is_auto(v) or (is_integer(v, 1) and v <= MAX_REPETITIONS),
        f"'auto' or an integer from 1 to {MAX_REPETITIONS:,}",
    ),
    "n_factors": (lambda v: is_auto(v) or is_integer(v, 1), "'auto' or an integer of 1 or more"),
    "init_params": _make_options_constraint("kmeans", "k-means++", "random", "random_from_data"),
    "missing": _make_options_constraint("raise", "marginalize"),
    "noise": (
        lambda v: isinstance(v, bool | np.bool_) or (_is_nonnegative_real(v) and v > 0),
        "True, False, or a finite density above 0",
    ),
    "warm_start": (lambda v: isinstance(v, bool | np.bool_), "True or False"),
    "verbose": (lambda v: isinstance(v, bool | np.bool_) or is_integer(v, 0), "0, 1, or more"),
    "verbose_interval": _make_integer_constraint(1),
    "n_jobs": (
        lambda v: v is None or (is_integer(v, -(2**31)) and v != 0),
        "None or a non-zero integer",
    ),
    "criterion": _make_options_constraint("bic", "aic", "icl"),
    "weight_concentration_prior_type": _make_options_constraint(
        "dirichlet_process", "dirichlet_distribution"
    ),
    "weight_concentration_prior": _OPTIONAL_POSITIVE_CONSTRAINT,
    "mean_precision_prior": _OPTIONAL_POSITIVE_CONSTRAINT,
    "degrees_of_freedom_prior": _OPTIONAL_POSITIVE_CONSTRAINT,
}


def check_settings(estimator: object, **settings: Any) -> None:
    """Validate those `settings` whose constraints do not depend on the data."""
    for name, value in settings.items():
        if name in _PARAMETER_CONSTRAINTS and not _PARAMETER_CONSTRAINTS[name][0](value):
            raise ValueError(
                f"The {name!r} parameter of {type(estimator).__name__} must be "
                f"{_PARAMETER_CONSTRAINTS[name][1]}. Got {value!r} instead."
            )


def warn_if_feature_names_mismatch(estimator: object, X: Any) -> None:
    """Warn if only one of `X` and the training data has feature names.

    The columns cannot be verified in that case. The messages are scikit-learn's, so that existing
    warning filters match them.
    """
    was_fitted_with_names = "feature_names_in_" in vars(estimator)
    if was_fitted_with_names == (get_string_column_names(X) is not None):
        return
    name = type(estimator).__name__
    warn_caller(
        f"X does not have valid feature names, but {name} was fitted with feature names"
        if was_fitted_with_names
        else f"X has feature names, but {name} was fitted without feature names",
        UserWarning,
    )


def check_input_features(
    estimator: object,
    X: Any,
    n_features: int,
    columns: list[str] | None,
    keep_sharding: bool = False,
) -> Array:
    """Check that `X` has the features that `estimator` was fitted to. Return it as a matrix."""
    if columns is not None and (labels := get_column_labels(X)) is not None and labels != columns:
        # Default labels 0, 1, 2, … mean a wrapped array, so do not compare them with names.
        has_default_labels = [str(i) for i in range(n_features)] in (labels, columns)
        if not (
            has_default_labels
            and ("feature_names_in_" in vars(estimator)) != bool(get_string_column_names(X))
        ):
            check_column_labels(labels, columns)
    X = as_matrix(X, keep_sharding=keep_sharding)
    if X.shape[1] != n_features:
        raise ValueError(
            f"X has {X.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{n_features} features as input. Pass the columns that it was fitted to."
        )
    return X


def fill_masked_labels(labels: Any) -> Any:
    """Replace the masked entries of a NumPy masked array of known components by −1."""
    if not np.ma.isMaskedArray(labels):
        return labels
    return np.where(np.ma.getmaskarray(labels), np.int8(-1), labels.data)


def check_component_labels(
    labels: Any, name: str, n: float, k: int, minus_one_meaning: str | None
) -> tuple[Array | None, NumPyArray]:
    """Validate `labels`. Return them, and the sorted components that have a labeled row.

    `minus_one_meaning` describes the label −1 in the error message. None makes −1 invalid.
    Masked entries are unknown components in "labels", and invalid in "labels_init".
    """
    labels = validate_per_row_array(
        fill_masked_labels(labels) if name == "labels" else labels, name, n
    )
    if labels is None:
        return None, np.arange(0)
    backend, valid_labels = get_backend(labels), np.arange(-1 if minus_one_meaning else 0, k)

    def find_unique(values: Array) -> Array:
        with backend.apply_settings():
            return backend.cast(backend.xp.unique_values(values), backend.accumulation_dtype)

    unique_labels = backend.to_host(
        labels.map_blocks(find_unique).compute() if is_lazy(labels) else find_unique(labels)
    )
    if (invalid_labels := unique_labels[~np.isin(unique_labels, valid_labels)]).size:
        mask_clause = " (a missing or masked value)" if np.isnan(invalid_labels[0]) else ""
        minus_one_clause = f", or -1 for {minus_one_meaning}" if minus_one_meaning else ""
        raise ValueError(
            f"{name} must hold integers from 0 to n_components - 1 = {k - 1}{minus_one_clause}, "
            f"but has {invalid_labels[0]:g}{mask_clause}."
        )
    return labels, np.unique(unique_labels[unique_labels >= 0]).astype(int)
