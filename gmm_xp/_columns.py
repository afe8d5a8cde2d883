"""Validate data frame columns against a model's feature names, and look up features by name."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._backend import as_array, get_backend, get_frame_labels, get_string_column_names


def get_column_labels(X: Any) -> list[str] | None:
    """Return a data frame's column labels as strings, or None for other inputs."""
    labels = get_frame_labels(X)
    return None if labels is None else [str(label) for label in labels]


def check_column_labels(labels: Sequence[str], expected: Sequence[str]) -> None:
    if list(labels) == list(expected):
        return
    unseen = [label for label in labels if label not in expected]
    missing = [label for label in expected if label not in labels]
    details = (
        f"Unseen: {unseen}. Missing: {missing}." if unseen or missing else "Their order differs."
    )
    raise ValueError(
        f"The feature names should match those that were passed during fit. {details} "
        f"Pass the columns {list(expected)}, in that order."
    )


def check_frame_feature_names(X: Any, names: Sequence[str]) -> None:
    """Check that a data frame or pandas row, if it has feature names, has `names` in order."""
    if (labels := get_frame_labels(X)) is not None:
        # Integer labels 0, 1, 2 … only indicate a wrapped array, and are not feature names.
        has_names = any(isinstance(label, str) for label in labels)
        labels = list(map(str, labels))
        has_names = (has_names and not all(map(str.isdigit, names))) or sorted(labels) == sorted(
            names
        )
    else:  # a Series may also be a column, whose index does not contain feature names
        labels = list(X.index) if hasattr(X, "iloc") else []
        has_names = any(label in names for label in labels)
    if has_names:
        check_column_labels(labels, names)


def find_column_order(labels: Sequence[str], columns: Sequence[str], name: str) -> list[int] | None:
    """Find the index in `labels` of each of the `columns` of X. None means the given order.

    The labels 0, 1, 2, … indicate a wrapped array, and are not compared with names.
    """
    if list(labels) == list(columns):
        return None
    if sorted(labels) == sorted(columns) and len(set(labels)) == len(labels):
        return [labels.index(column) for column in columns]
    if any(list(names) == list(map(str, range(len(names)))) for names in (labels, columns)):
        return None
    raise ValueError(
        f"{name} has the labels {list(labels)}, but the features are {list(columns)}. Use the "
        "same labels, or pass an array to match them by position."
    )


def align_features(values: Any, name: str, columns: Sequence[str], is_square: bool = False) -> Any:
    """Reorder the features of a frame, a Series, or a list of those to match the `columns` of X.

    `is_square` means that the rows of a frame are features too. Without labels of their own, they
    are in the order of its columns. Return `values` itself if it needs no reordering.
    """
    if isinstance(values, list | tuple):
        items = [align_features(item, name, columns, is_square) for item in values]
        return values if all(map(operator.is_, items, values)) else items
    labels = get_column_labels(values)
    index = list(map(str, values.index)) if hasattr(values, "iloc") else None
    if labels is None:
        order = None if index is None else find_column_order(index, columns, name)
        return values if order is None else as_array(values, name)[order]
    order = row_order = find_column_order(labels, columns, name)
    if not is_square:
        return values if order is None else as_array(values, name)[:, order]
    if index is not None and index != list(map(str, range(len(index)))):
        row_order = find_column_order(index, columns, name)
    if order is None and row_order is None:
        return values
    matrix = as_array(values, name)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, but has the shape {matrix.shape}.")
    return matrix[row_order or slice(None), :][:, order or slice(None)]


def align_feature_rows(values: Any, name: str, columns: Sequence[str]) -> Any:
    """Reorder the rows of a pandas frame, or of a list of those, whose index holds the features."""
    if isinstance(values, list | tuple):
        return [align_feature_rows(item, name, columns) for item in values]
    if not hasattr(values, "iloc") or values.ndim != 2:
        return values
    order = find_column_order(list(map(str, values.index)), columns, name)
    return values if order is None else values.iloc[order]


def resolve_feature_names(names: Any, means: Any) -> tuple[str, ...] | None:
    """Return `names`, or else the string labels of `means`: a frame, or a list of frames or Series.

    The caller validates the number of names.
    """
    if names is not None:
        name_tuple = (
            () if isinstance(names, str) or not hasattr(names, "__iter__") else tuple(names)
        )
        if not name_tuple or not all(isinstance(name, str) for name in name_tuple):
            raise ValueError(f"feature_names must list one string per feature, not {names!r}.")
        return tuple(map(str, name_tuple))
    if isinstance(means, list | tuple):
        return resolve_feature_names(None, means[0]) if means else None
    is_series = hasattr(means, "iloc") and means.ndim == 1
    labels = get_string_column_names(means.to_frame().T if is_series else means)
    return None if labels is None else tuple(labels)


def validate_feature_names(names: Any, d: int) -> tuple[str, ...] | None:
    name_tuple = resolve_feature_names(names, None)
    if name_tuple is not None and len(name_tuple) != d:
        raise ValueError(f"feature_names must list {d} string(s), one per feature, not {names!r}.")
    return name_tuple


def resolve_feature_indices(features: Any, d: int, names: Sequence[str] | None) -> list[int]:
    """Convert `features`, given by index or by name, to distinct indices from 0 to d − 1."""
    if isinstance(features, str | int):
        feature_list = [features]
    elif isinstance(features, list | tuple | range):
        feature_list = list(features)
    elif hasattr(features, "tolist"):
        feature_list = np.atleast_1d(np.array(features.tolist(), object)).tolist()
    else:
        array = as_array(features, "features")
        feature_list = np.atleast_1d(get_backend(array).to_host(array)).tolist()
    indices = [_resolve_feature_index(feature, d, names) for feature in feature_list]
    if not indices:
        raise _make_features_error(features, d, names)
    if len(set(indices)) < len(indices):
        raise ValueError(f"features={features!r} names a feature twice; list each once.")
    return indices


def _resolve_feature_index(feature: Any, d: int, names: Sequence[str] | None) -> int:
    if isinstance(feature, str):
        if names is not None and names.count(feature) > 1:
            raise ValueError(f"Several features are called {feature!r}; pass an index instead.")
        if names is not None and feature in names:
            return names.index(feature)
    elif isinstance(feature, int) and not isinstance(feature, bool):
        if -d <= feature < d:
            return feature % d
    elif hasattr(feature, "item") and feature.ndim == 0:
        return _resolve_feature_index(feature.item(), d, names)
    raise _make_features_error(feature, d, names)


def _make_features_error(features: Any, d: int, names: Sequence[str] | None) -> ValueError:
    names_hint = (
        "this mixture has no feature names" if names is None else f"or names in {list(names)}"
    )
    return ValueError(
        f"features must be one or more integers from 0 to {d - 1} ({names_hint}), not {features!r}."
    )
