"""`fit_many`: one model per data set, fitted in batches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from sklearn.base import clone

from .._backend import (
    Array,
    ThreadPoolContext,
    as_array,
    as_matrix,
    get_backend,
    is_lazy,
    move_array,
    resolve_compute_backend,
)
from .._columns import get_column_labels
from .._dataset.blocks import Block
from .._dataset.dataset import compute_column_statistics
from .._dataset.rows import ArrayRows
from .._dataset.sampling import MIN_SAMPLE_ROWS
from .._fit.fit import fit_mixtures
from .._fit.settings import FitSettings
from .._initialization.budget import SearchBudget, compute_budget
from .._kernels.selection import DEFAULT_KERNELS
from .._preprocessing.column_reduction import group_datasets_by_columns
from .._preprocessing.effective_sample_size import assign_effective_sample_size
from .._validation import derive_seed
from .attributes import FittedState, build_fitted_states
from .base import build_feature_attributes, open_progress_bar
from .fit_warnings import warn_caller
from .inputs import build_source
from .mixture_estimator import MixtureEstimator

EstimatorT = TypeVar("EstimatorT", bound=MixtureEstimator)

_CPU_BATCH_ELEMENTS, _GPU_BATCH_ELEMENTS = 2**21, 2**25
"""Approximate maximum number of array elements in a batch."""


def fit_many(estimator: EstimatorT, datasets: Any) -> list[EstimatorT]:
    """Fit a copy of `estimator` to each data set, much faster than a loop over `fit`.

    Each model equals the result of `estimator.fit`, up to rounding errors. One warning per category
    lists the affected data sets.

    Parameters
    ----------
    estimator : GaussianMixture or BayesianGaussianMixture
        Its settings apply to every data set. It is not changed.
    datasets : array of shape (n_sets, n, d), or a list of arrays of shape (n_i, d)

    Returns
    -------
    list
        The fitted estimators, in the order of `datasets`.

    Examples
    --------
    >>> import numpy as np
    >>> from gmm_xp import GaussianMixture, fit_many
    >>> datasets = np.random.default_rng(0).normal(size=(50, 200, 2))
    >>> models = fit_many(GaussianMixture(2, random_state=0), datasets)
    >>> len(models), models[0].means_.shape
    (50, (2, 2))
    """
    if not isinstance(estimator, MixtureEstimator):
        raise TypeError(
            "fit_many takes gmm_xp's GaussianMixture or BayesianGaussianMixture, not "
            f"{type(estimator).__module__}.{type(estimator).__name__}."
        )
    template = clone(estimator)
    template._validate_and_resolve_family()
    # Avoid `set_params`: a subclass may not have `verbose` and `random_state` as parameters.
    silent_estimator = clone(template)
    silent_estimator.verbose, silent_estimator.random_state = 0, derive_seed(estimator.random_state)
    inputs = _list_datasets(datasets)
    matrices = [as_matrix(X, f"datasets[{i}]") for i, X in enumerate(inputs)]
    columns = [get_column_labels(X) for X in inputs]
    # A batch shares its settings, so frame parameters must match the order of its columns.
    batchable = {
        i: matrices[i]
        for i in range(len(inputs))
        if silent_estimator._align_parameters(columns[i]) is silent_estimator
    }
    states: dict[int, FittedState] = {}
    with open_progress_bar(template.verbose, "Data sets", total=len(matrices)) as progress_bar:

        def store_states(new_states: dict[int, FittedState]) -> None:
            states.update(new_states)
            if progress_bar is not None:
                progress_bar.update(len(new_states))

        for settings, group_indices in _group_compatible_datasets(silent_estimator, batchable):
            backend = resolve_compute_backend(
                silent_estimator.device, get_backend(matrices[group_indices[0]])
            )
            with ThreadPoolContext(backend, silent_estimator.n_jobs) as thread_pool:

                def run_worker(
                    worker_batches: Iterable[list[int]], settings: FitSettings = settings
                ) -> None:
                    for batch in worker_batches:
                        store_states(
                            _fit_stacked_datasets(
                                silent_estimator, settings, {i: matrices[i] for i in batch}, inputs
                            )
                        )

                thread_pool.map_partitions(
                    run_worker,
                    list(_split_group_into_batches(settings, thread_pool, group_indices, matrices)),
                    max_threads=8,
                )
        for i, X in enumerate(inputs):
            if i not in states:
                store_states({i: _fit_single_dataset(silent_estimator, i, X)})
    _emit_grouped_warnings(states)
    models = []
    for i, X in enumerate(inputs):
        model = object.__new__(type(template))  # `clone` would be slower than the fit
        vars(model).update(
            vars(template), **states[i].attributes | build_feature_attributes(X), _cache={}
        )
        models.append(model)
    return models


def _list_datasets(datasets: Any) -> list[Any]:
    if not hasattr(datasets, "shape") or getattr(datasets, "dtype", None) == "O":
        return list(datasets)
    stacked = as_array(datasets, "datasets")
    if stacked.ndim != 3:
        raise ValueError(
            f"datasets must be a 3D array (n_sets, n_samples, n_features) or a list of 2D arrays, "
            f"but has shape {tuple(stacked.shape)}. For one model per column, pass X.T[:, :, None]."
        )
    return [stacked[i, ...] for i in range(stacked.shape[0])]


def _group_compatible_datasets(
    model: MixtureEstimator, matrices: dict[int, Array]
) -> Iterator[tuple[FitSettings, list[int]]]:
    """Yield the settings and indices of each group of batchable datasets, sorted by row count.

    Large datasets are excluded, because each of them already uses the whole device.
    """
    indices_by_type = defaultdict(list)
    for i, X in matrices.items():
        if not is_lazy(X) and model.n_components <= X.shape[0] <= MIN_SAMPLE_ROWS:
            indices_by_type[get_backend(X), X.dtype, X.shape[1]].append(i)
    for (input_backend, _, d), indices in indices_by_type.items():
        settings = model._build_settings(input_backend, d)
        if not settings.supports_batches:
            continue
        # Group by search budget, so that batching does not change a dataset's initialization.
        indices_by_budget: dict[SearchBudget | None, list[int]] = defaultdict(list)
        for i in sorted(indices, key=lambda i: matrices[i].shape[0]):
            budget_args = settings.family, DEFAULT_KERNELS, matrices[i].shape[0], settings.k, d
            indices_by_budget[
                compute_budget(*budget_args) if settings.uses_search else None
            ].append(i)
        yield from ((settings, group) for group in indices_by_budget.values())


def _split_group_into_batches(
    settings: FitSettings,
    thread_pool: ThreadPoolContext,
    group_indices: list[int],
    matrices: list[Array],
) -> Iterator[list[int]]:
    k, (n, d) = settings.k, matrices[group_indices[0]].shape
    n_init = settings.n_init or compute_budget(settings.family, DEFAULT_KERNELS, n, k, d).n_starts
    max_elements = _CPU_BATCH_ELEMENTS if thread_pool.backend.is_cpu else _GPU_BATCH_ELEMENTS
    batch: list[int] = []
    for i in group_indices:
        n_elements = settings.estimate_working_size(matrices[i].shape[0], d, n_init)
        if batch and (
            len(batch) * n_elements > max_elements
            or len(batch) * thread_pool.n_threads >= len(group_indices)
        ):
            yield batch
            batch = []
        batch.append(i)
    yield batch


def _fit_stacked_datasets(
    model: MixtureEstimator, settings: FitSettings, matrices: dict[int, Array], inputs: list[Any]
) -> dict[int, FittedState]:
    """Fit one batch. Datasets with NaN or infinity are skipped, to be fitted individually."""
    first_matrix = next(iter(matrices.values()))
    source = build_source(first_matrix, None)
    input_backend, xp, d = source.backend, source.backend.xp, first_matrix.shape[1]
    indices, row_counts = (
        np.array(list(matrices)),
        np.array([X.shape[0] for X in matrices.values()]),
    )
    n = int(row_counts.max())
    with input_backend.apply_settings():  # pad shorter datasets with zero-weight rows
        padded = [
            X
            if X.shape[0] == n
            else xp.concat([X, input_backend.full((n - X.shape[0], d), 0, X.dtype)])
            for X in map(input_backend.detach, matrices.values())
        ]
        stacked = xp.stack(padded)
        finite_indices = np.flatnonzero(
            input_backend.to_host(
                xp.all(xp.isfinite(input_backend.cast(stacked, source.dtype)), axis=(1, 2))
            )
        )
        if finite_indices.size < len(padded):
            stacked, indices, row_counts = (
                input_backend.take(stacked, input_backend.from_host(finite_indices)),
                indices[finite_indices],
                row_counts[finite_indices],
            )
    if not finite_indices.size:
        return {}
    weights = (
        None
        if row_counts.min() == n
        else move_array(np.arange(n) < row_counts[:, None], input_backend)
    )
    states: dict[int, FittedState] = {}
    try:
        with ThreadPoolContext(
            resolve_compute_backend(model.device, input_backend), 1
        ) as thread_pool:
            rows = ArrayRows(thread_pool, Block(stacked, weights))
            dataset = assign_effective_sample_size(
                compute_column_statistics(
                    rows,
                    (finite_indices.size, d),
                    source,
                    weights is not None,
                    "",
                    False,
                    model._build_options().residue,
                )
            )
            for subset_indices in group_datasets_by_columns(dataset, settings.family.structure):
                input_indices = indices[subset_indices].tolist()
                subset_states = build_fitted_states(
                    fit_mixtures(dataset.take(subset_indices), settings),
                    settings,
                    [get_column_labels(inputs[i]) for i in input_indices],
                )
                states.update(zip(input_indices, subset_states, strict=True))
    except ValueError:
        for i in indices.tolist():  # refit individually to identify the invalid dataset
            _fit_single_dataset(model, i, inputs[i])
        raise
    return states


def _fit_single_dataset(model: MixtureEstimator, index: int, X: Any) -> FittedState:
    try:
        return model._compute_fit(X, None, None)
    except ValueError as error:
        raise ValueError(f"datasets[{index}]: {error}") from error


def _emit_grouped_warnings(states: dict[int, FittedState]) -> None:
    warnings_by_category = defaultdict(list)
    for i in sorted(states):
        for category, message in states[i].pending_warnings:
            warnings_by_category[category].append((i, message))
    for category, items in warnings_by_category.items():
        index_list = ", ".join(str(i) for i, _ in items[:20]) + (", ..." if len(items) > 20 else "")
        combined_message = (
            f"In {len(items)} data set(s) ({index_list}). In data set {items[0][0]}: {items[0][1]}"
        )
        warn_caller(combined_message, category)
