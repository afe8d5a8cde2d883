"""Validate a classifier's labels, and partition the rows by class."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.feature_selection import f_classif
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from .._backend import NUMPY, Array, NumPyArray, get_backend, is_lazy, move_array
from .._dataset.dataset import Dataset, SourceInfo, compute_column_statistics
from .._dataset.row_source import build_row_source
from .._distribution.predictor import RuntimeOptions
from .._extensions.missing.extension import attach_missing_values
from .._model.pytree import take_on_device
from .._preprocessing.effective_sample_size import assign_effective_sample_size

_TARGET_SAMPLE_SIZE = 5000
_SIGNIFICANCE_LEVEL = 1e-4


def check_class_labels(y: Any, n: int) -> tuple[NumPyArray, NumPyArray]:
    """Validate `y`. Return its n integer or string labels in NumPy, and whether each is unmasked.

    The label of a masked row is arbitrary.
    """
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    y = y.compute() if hasattr(type(y), "compute") else y
    if hasattr(type(y), "device") and not isinstance(y, np.ndarray):
        y = move_array(get_backend(y).detach(y), NUMPY)
    labels = column_or_1d(np.asarray(y), warn=True)
    is_labeled = ~np.ma.getmaskarray(y).ravel() if np.ma.isMaskedArray(y) else np.ones(n, bool)
    if len(labels) != n:
        raise ValueError(f"y has {len(labels)} labels but X has {n} rows; give one per row.")
    if not is_labeled.any():
        raise ValueError("y is masked in every row. At least one row must have a class.")
    labels = labels if is_labeled.all() else np.where(is_labeled, labels, labels[is_labeled][:1])
    if labels.dtype.kind == "O" and not all(isinstance(label, str) for label in labels):
        if not all(isinstance(label, int | float | np.number | np.bool_) for label in labels):
            raise ValueError(
                "y has missing labels, or mixes text with numbers. Give every row a class; for "
                "partly labelled rows, use GaussianMixture.fit with labels."
            )
        raise ValueError("Unknown label type: y holds numbers as objects. Use y.astype(int).")
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise ValueError("y contains NaN or infinity. Give every row a class.")
    if labels.dtype.kind not in "OUbiuf":
        raise ValueError(f"Unknown label type: y holds {labels.dtype}. Use integers or text.")
    check_classification_targets(labels)
    return labels, is_labeled


def _take_rows(X: Array, indices: NumPyArray) -> Array:
    """Copy the rows of `X` at `indices`. The result is lazy for a Dask array."""
    return X[indices] if is_lazy(X) else take_on_device(get_backend(X).detach(X), indices)


class StratifiedSample(NamedTuple):
    """A systematic sample of m rows, stratified by class, in NumPy. Small data is not reduced."""

    rows: NumPyArray
    classes: NumPyArray
    """Shape (m,). The zero-based class index of each row."""
    weight_fractions: NumPyArray
    """Shape (m,). Each row's fraction of the total weight of the full dataset."""
    ranks: NumPyArray
    """Shape (m,). Each row's rank among the sorted distinct rows of its class."""
    n_distinct_rows: NumPyArray
    """Shape (c,). The number of distinct sampled rows of each class."""

    @classmethod
    def from_class_indices(
        cls, X: Array, class_indices: list[NumPyArray], weights: NumPyArray | None
    ) -> Self:
        """Sample the rows of `X`. `class_indices` has the row indices of each class."""
        step = -(-sum(map(len, class_indices)) // _TARGET_SAMPLE_SIZE)
        class_rows = [_take_rows(X, indices[::step]) for indices in class_indices]
        class_rows = [
            move_array(rows.compute() if is_lazy(rows) else rows, NUMPY, np.float64)
            for rows in class_rows
        ]
        ranks = [
            np.unique(np.nan_to_num(rows), axis=0, return_inverse=True)[1] for rows in class_rows
        ]
        weights = np.ones(X.shape[0]) if weights is None else weights
        return cls(
            np.concatenate(class_rows),
            np.arange(len(class_rows)).repeat([len(rows) for rows in class_rows]),
            np.concatenate([weights[indices[::step]] for indices in class_indices]) / weights.sum(),
            np.concatenate([class_ranks.ravel() for class_ranks in ranks]),
            np.array([class_ranks.max() + 1 for class_ranks in ranks]),
        )

    @property
    def underdetermined_row_count(self) -> int | None:
        """The number of distinct rows if the pooled covariance is underdetermined, else None."""
        has_all_rows, n = self.weight_fractions.sum() > 1 - 1e-9, int(self.n_distinct_rows.sum())
        return n if has_all_rows and n - self.n_distinct_rows.size < self.rows.shape[1] else None

    def find_discriminating_columns(self) -> NumPyArray:
        """Test which columns (d,) have different means in the classes, by analysis of variance."""
        with warnings.catch_warnings(action="ignore"):  # constant columns give NaN, which is False
            rows = np.nan_to_num(self.rows - np.nanmean(self.rows, axis=0))
            return f_classif(rows, self.classes)[1] < _SIGNIFICANCE_LEVEL


def _check_class_rows(
    label: Any, rows: Array, k: int, source: SourceInfo, has_missing: bool
) -> None:
    """Check that a class has an observed value in every column, and at least k rows."""
    n, backend = rows.shape[0], source.backend
    if has_missing:
        with backend.apply_settings():
            observed_mask = ~backend.xp.isnan(rows)
            if is_lazy(rows):
                is_column_observed, is_row_observed = (
                    observed_mask.any(axis=axis).compute() for axis in (0, 1)
                )
            else:
                is_column_observed, is_row_observed = (
                    backend.xp.any(observed_mask, axis=axis) for axis in (0, 1)
                )
            is_column_observed, n = (
                backend.to_host(is_column_observed),
                int(backend.to_host(is_row_observed).sum()),
            )
        if not is_column_observed.all():
            names = ", ".join(map(source.format_column_name, np.flatnonzero(~is_column_observed)))
            raise ValueError(
                f"Class {label!r} has no value in column(s) [{names}], so its mean there is "
                "unknown. Drop the class or the columns."
            )
    if n < k:
        raise ValueError(
            f"Class {label!r} has {n} row(s), too few for n_components={k}. Use "
            "n_components='auto', or pass one value per class."
        )


def build_class_dataset(
    label: Any,
    full_dataset: Dataset,
    options: RuntimeOptions,
    X: Array,
    weights: NumPyArray | None,
    indices: NumPyArray,
    k: int,
) -> Dataset:
    """Build the `Dataset` of one class for k components, on the thread pool of `full_dataset`."""
    class_rows, is_weighted = _take_rows(X, indices), weights is not None
    _check_class_rows(label, class_rows, k, full_dataset.source, full_dataset.has_missing)
    rows = build_row_source(
        full_dataset.rows.thread_pool,
        options.device,
        class_rows,
        None if weights is None else weights[indices],
    )
    residue = options.residue._replace(
        has_signal=full_dataset.backend.to_host(full_dataset.variances)[0] > 0
    )
    shape = 1, X.shape[1]
    dataset = compute_column_statistics(
        rows, shape, full_dataset.source, is_weighted, options.nan_advice, residue=residue
    )
    if not full_dataset.has_count_weights:  # the weights of one class may be whole numbers
        dataset = replace(dataset, sample_size=dataset.n_effective, has_count_weights=False)
    return assign_effective_sample_size(attach_missing_values(dataset))
