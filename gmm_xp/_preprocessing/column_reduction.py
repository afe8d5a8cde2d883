"""Drop the constant and collinear columns before a fit, and restore them afterwards.

Every decision that counts rows, features or parameters uses only the independent columns. Adding a
total or a duplicate column to the data therefore changes no cluster.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._dataset.dataset import Dataset, cache_on_dataset
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models, take_on_device, tree_map
from .._model.structure import CovarianceStructure
from .collinearity import find_linear_relations
from .column_profile import get_column_profile

_PER_COLUMN_FIELDS = ("center", "means", "variances", "observed_fraction", "origin")


class ColumnReduction(NamedTuple):
    """The r linearly independent columns out of d, and the affine map from them to all d."""

    independent_indices: Array
    """(r,)."""
    slopes: Array
    """(g, r, 1 + s): zeros for all constant columns, then the slopes of the s dependent columns."""
    source_indices: Array
    """(d,): the index of each original column among the r + 1 + s columns."""
    intercepts: Array
    """(g, 1, d), as is `residual_variances`."""
    residual_variances: Array

    def restore_values(self, backend: Backend, values: Array) -> Array:
        """Map (B, …, r) to (B, …, d), without adding the intercepts."""
        slopes = broadcast_to_models(backend, self.slopes, values.shape[0])
        dependent_values = values @ (slopes if values.ndim == 3 else slopes[:, None, ...])
        return backend.take(
            backend.xp.concat([values, dependent_values], axis=-1),
            self.source_indices,
            axis=values.ndim - 1,
        )

    def restrict_scatter(
        self, backend: Backend, structure: CovarianceStructure, matrices: Array
    ) -> Array:
        matrices = backend.take(matrices, self.independent_indices, axis=matrices.ndim - 1)
        return (
            backend.take(matrices, self.independent_indices, axis=2)
            if structure.is_dense
            else matrices
        )

    def restrict_statistics(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> SufficientStatistics:
        scatter = self.restrict_scatter(backend, statistics.structure, statistics.scatter)
        return statistics._replace(
            means=backend.take(statistics.means, self.independent_indices, axis=2), scatter=scatter
        )

    def marginalize_parameters(
        self, backend: Backend, model: MixtureParameters
    ) -> MixtureParameters:
        means = backend.take(model.means, self.independent_indices, axis=2)
        covariances = self.restrict_scatter(backend, model.structure, model.covariances)
        factors = model.structure.compute_precision_cholesky(backend, covariances)
        return model._replace(means=means, covariances=covariances, precisions_cholesky=factors)

    def restore_scatter(
        self, backend: Backend, structure: CovarianceStructure, scatter: Array, counts: Array
    ) -> Array:
        """Extend `scatter` to all d columns. `counts` (B, k) is the total weight of each matrix."""
        scatter = self.restore_values(backend, scatter)
        if not structure.is_dense:
            return scatter
        scatter = structure.symmetrize(self.restore_values(backend, scatter.mT))
        residual_variances = broadcast_to_models(backend, self.residual_variances, counts.shape[0])
        return structure.add_diagonal(backend, scatter, counts[..., None] * residual_variances)


def restore_columns(
    backend: Backend, reduction: ColumnReduction | None, statistics: SufficientStatistics
) -> SufficientStatistics:
    """Extend the `statistics` of the independent columns to all columns."""
    if reduction is None:
        return statistics
    structure, counts, means, scatter = statistics[:4]
    means = reduction.restore_values(backend, means) + broadcast_to_models(
        backend, reduction.intercepts, counts.shape[0]
    )
    scatter = reduction.restore_scatter(
        backend, structure, scatter, statistics.compute_scatter_counts(backend)
    )
    return statistics._replace(means=means, scatter=scatter)


class ReducedDataset(NamedTuple):
    data: Dataset
    """Contains only the independent columns."""
    reduction: ColumnReduction


def find_independent_columns(data: Dataset, correlated: bool) -> NumPyArray:
    """Return a mask (g, d) of the columns that are neither constant nor collinear.

    Collinear columns are excluded only if `correlated`: other models cannot represent collinearity.
    """
    is_independent = data.backend.to_host(data.variances) > 0
    for i, relations in enumerate(find_linear_relations(data) if correlated else ()):
        if relations is not None:
            is_independent[i] &= ~relations.columns
    return is_independent


@cache_on_dataset
def reduce_columns(data: Dataset, correlated: bool) -> ReducedDataset | None:
    """Drop constant and collinear columns; None if none or all are, or the data sets disagree."""
    return (
        _build_reduced_dataset(data, correlated) if data.is_exact and not data.is_reduced else None
    )


def reduce_columns_for_structure(
    data: Dataset, structure: CovarianceStructure
) -> ReducedDataset | None:
    """Call `reduce_columns` if `structure` allows it, else return None.

    In a spherical or factor model, every column affects the parameters of the other columns.
    """
    if structure.is_spherical or structure.additive_structure != structure:
        return None
    return reduce_columns(data, structure.is_dense)


def count_independent_columns(data: Dataset, structure: CovarianceStructure) -> int:
    reduced = reduce_columns_for_structure(data, structure)
    return (data if reduced is None else reduced.data).n_features


def _build_reduced_dataset(data: Dataset, correlated: bool) -> ReducedDataset | None:
    backend, d, is_independent = (
        data.backend,
        data.n_features,
        find_independent_columns(data, correlated),
    )
    independent_indices, is_varying = (
        np.flatnonzero(is_independent[0]),
        find_independent_columns(data, correlated=False),
    )
    if (
        independent_indices.size in (0, d)
        or (is_independent != is_independent[0]).any()
        or (is_varying != is_varying[0]).any()
    ):
        return None
    is_dependent = ~is_independent[0] & is_varying[0]
    source_indices = np.where(
        is_independent[0],
        is_independent[0].cumsum() - 1,
        independent_indices.size + is_dependent * is_dependent.cumsum(),
    )
    slopes, residual_variances = (
        np.zeros((len(is_independent), independent_indices.size, 1 + is_dependent.sum())),
        0.0 * is_independent,
    )
    intercepts = np.where(is_independent, 0.0, backend.to_host(data.means))
    for i, relations in enumerate(find_linear_relations(data) if correlated else ()):
        if relations is not None:
            slopes[i, :, 1:], residual_variances[i] = (
                relations.slopes[independent_indices][:, is_dependent],
                relations.residual_variances,
            )
            intercepts[i, is_dependent] = relations.intercepts[is_dependent]
    arrays = (
        independent_indices,
        slopes,
        source_indices,
        intercepts[:, None, :],
        residual_variances[:, None, :],
    )
    return ReducedDataset(
        select_columns(data, independent_indices), ColumnReduction(*map(backend.from_host, arrays))
    )


def select_columns(data: Dataset, indices: NumPyArray) -> Dataset:
    def take_columns(array: Array) -> Array:
        return take_on_device(array, indices, axis=1)

    names, preprocessing = data.source.columns or range(data.n_features), data.rows.preprocessing
    columns = data.backend.from_host(np.tile(indices, (data.n_datasets, 1)))
    variances = data.backend.to_host(data.variances)[:, indices]
    return replace(
        data,
        rows=data.rows.replace_preprocessing(preprocessing._replace(columns=columns)),
        source=data.source._replace(columns=[names[j] for j in indices]),
        has_constant=(variances == 0).any(axis=1),
        in_memory=False,
        is_reduced=True,
        profile=tree_map(take_columns, get_column_profile(data)),
        **{name: tree_map(take_columns, getattr(data, name)) for name in _PER_COLUMN_FIELDS},
    )


def group_datasets_by_columns(data: Dataset, structure: CovarianceStructure) -> list[NumPyArray]:
    """Group the indices of the data sets that have the same constant and collinear columns."""
    column_masks = np.hstack(
        [find_independent_columns(data, structure.is_dense), find_independent_columns(data, False)]
    )
    group_labels = np.unique(column_masks, axis=0, return_inverse=True)[1]
    return [np.flatnonzero(group_labels == group) for group in range(group_labels.max() + 1)]
