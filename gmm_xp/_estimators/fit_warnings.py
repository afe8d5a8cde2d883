"""Warnings about a completed fit."""

import inspect
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._backend import NumPyArray
from .._dataset.dataset import Dataset, SourceInfo
from .._fit.diagnostics import FitDiagnosis
from .._fit.fit import FitResult
from .._preprocessing.column_profile import summarize_columns
from .._preprocessing.effective_sample_size import compute_min_row_weight

PendingWarnings = list[tuple[type[Warning], str]]
_MAX_LISTED_ITEMS = 3
_IGNORED_COLUMNS_MESSAGE = (
    "Column(s) [{}] of X are as small as rounding errors in the other columns, and show no "
    "clusters, so they are treated as constant. If they are data, rescale them."
)


class DegenerateFitWarning(ConvergenceWarning):
    """A component is a point mass, has zero variance in some direction, or is empty.

    The model is usable. But the likelihood of such a component is determined by the variance
    floor, so it should not be compared with that of other fits.
    """


def warn_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning whose stack level points to the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gmm_xp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _join_truncated(items: list[str], separator: str = ", ") -> str:
    suffix = (
        f"{separator}and {len(items) - _MAX_LISTED_ITEMS} more"
        if len(items) > _MAX_LISTED_ITEMS
        else ""
    )
    return separator.join(items[:_MAX_LISTED_ITEMS]) + suffix


def _format_component_clause(mask: NumPyArray, singular: str, plural: str) -> str:
    indices = [str(j) for j in np.flatnonzero(mask)]
    return (
        f"Component {indices[0]} {singular}"
        if len(indices) == 1
        else f"Components {_join_truncated(indices)} {plural}"
    )


def _describe_degeneracy(
    diagnosis: FitDiagnosis,
    means: NumPyArray,
    modes: NumPyArray,
    row_counts: NumPyArray,
    source: SourceInfo,
    reg_covar: float | None,
) -> str:
    """Build the `DegenerateFitWarning` message for one fit."""
    sentences = []
    for j in np.flatnonzero(diagnosis.point_mass.any(axis=1))[:_MAX_LISTED_ITEMS]:
        values = [
            f"{modes[j, c]:.6g} in column {source.format_column_name(c)}"
            for c in np.flatnonzero(diagnosis.point_mass[j])
        ]
        subject = "its single row has" if row_counts[j] < 1.5 else "its rows share"
        if (diagnosis.point_mass[j] & (modes[j] != means[j])).any():
            subject = "nearly all its rows share"
        sentences.append(
            f"Component {j} is a point mass: {subject} the value {_join_truncated(values)}."
        )
    if diagnosis.rank_deficient.any():
        sentences.append(
            _format_component_clause(
                diagnosis.rank_deficient, "is rank-deficient: its", "are rank-deficient: their"
            )
            + " rows lie in a hyperplane."
        )
    if sentences:
        sentences.append(
            "The model is usable. The variance in those directions is not determined by the "
            "data, so compare it with other fits through GaussianMixtureSearch rather than by "
            "score or BIC."
        )
    if diagnosis.empty.any():
        empty_clause = _format_component_clause(diagnosis.empty, "is empty", "are empty")
        sentences.append(f"{empty_clause}. A smaller n_components would fit equally well.")
    if diagnosis.reg_covar_raised:
        sentences.append(f"reg_covar={reg_covar:g} left a covariance singular, and was increased.")
    return " ".join(sentences)


def _compute_means_and_modes(dataset: Dataset, means: NumPyArray) -> tuple[NumPyArray, NumPyArray]:
    """Return the component means and modes in the units of `X`.

    They differ in a quantized column, where a few rows of a point mass may be one step off the
    mode.
    """
    profile = summarize_columns(dataset)
    variance_floor, step, median = (
        dataset.backend.to_host(a)[:, None, :]
        for a in (profile.ridge, profile.quantization_step, profile.median)
    )
    n_steps = np.round((means - median) / np.where(step > 0, step, np.inf))
    is_off_grid = (step > 0) & (abs(median + n_steps * step - means) > np.sqrt(variance_floor) / 10)
    means_and_modes = np.array([means, np.where(is_off_grid, median + n_steps * step, means)])
    means_and_modes = (
        means_and_modes if dataset.origin is None else means_and_modes + dataset.origin[:, None, :]
    )
    # Report rounding errors such as 3e-19 as 0.
    return tuple(
        np.where(abs(means_and_modes) < np.sqrt(variance_floor) / 10, 0.0, means_and_modes)
    )


def collect_warnings(
    result: FitResult,
    max_iter: int,
    order: NumPyArray | None,
    columns: list[list[str] | None] | None = None,
) -> list[PendingWarnings]:
    """Collect at most one warning per category and dataset. `order` permutes the components.

    `columns` has the column labels of each dataset of a batch, which may differ.
    """
    plan, run, diagnosis = result
    backend, dataset = plan.backend, plan.data
    pending_warnings: list[PendingWarnings] = [[] for _ in range(dataset.n_datasets)]
    sources = [dataset.source._replace(columns=labels) for labels in columns or ()]
    sources = sources or [dataset.source] * dataset.n_datasets
    if diagnosis and (needs_warning := diagnosis.degenerate | diagnosis.reg_covar_raised).any():
        statistics = run.state.statistics
        means, modes = _compute_means_and_modes(dataset, backend.to_host(statistics.means))
        row_counts = backend.to_host(statistics.counts) / compute_min_row_weight(dataset)
        for i in np.flatnonzero(needs_warning):
            index = i, slice(None) if order is None else order[i]
            dataset_diagnosis = FitDiagnosis(
                *(field[index] if field.ndim > 1 else field[i] for field in diagnosis)
            )
            message = _describe_degeneracy(
                dataset_diagnosis,
                means[index],
                modes[index],
                row_counts[index],
                sources[i],
                plan.regularizer.reg_covar,
            )
            pending_warnings[i].append((DegenerateFitWarning, message))
    for dataset_warnings, source, is_ignored in zip(
        pending_warnings,
        sources,
        () if dataset.ignored_columns is None else dataset.ignored_columns,
        strict=False,
    ):
        if names := [source.format_column_name(j) for j in np.flatnonzero(is_ignored)]:
            dataset_warnings.append(
                (UserWarning, _IGNORED_COLUMNS_MESSAGE.format(_join_truncated(names)))
            )
    message = (
        f"The fit did not converge in max_iter={max_iter} iterations. Increase max_iter or tol."
    )
    for i in np.flatnonzero(~run.converged & (max_iter > 0)):
        pending_warnings[i].append((ConvergenceWarning, message))
    return pending_warnings
