"""Student-t fits to data with groups of gross errors that no component's tails can absorb.

Such a group would distort the component that it joins. It therefore takes a component that the
other rows do not need, or is omitted from the estimation.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._dataset.dataset import Dataset
from .._dataset.sampling import rescale_statistics
from .._em.safeguards import evaluate_bound
from .._extensions.student_t.extension import StudentTComponents
from .._extensions.student_t.gross_errors import omit_influential_groups
from .._fit.fit import FitResult, fit_mixtures
from .._fit.planning import build_fit_plan
from .._fit.settings import FitSettings
from .criteria import compute_effective_bic


def select_inliers(data: Dataset, settings: FitSettings) -> tuple[Dataset, int]:
    """Return the rows from which to estimate, and the number of omitted groups."""
    extension = settings.get_extension(StudentTComponents)
    if extension is None or settings.has_labels_init:
        return data, 0
    inliers, group_count = omit_influential_groups(data, extension.nominal_degrees_of_freedom)
    return (inliers, group_count) if settings.k <= inliers.n_rows[0] else (data, 0)


def evaluate_on_all_rows(result: FitResult, data: Dataset, settings: FitSettings) -> FitResult:
    """Convert a fit to the inliers of `data` into a result whose last bound is that of `data`."""
    plan, (state, _, history, _, _) = build_fit_plan(data, settings), result.run
    statistics = rescale_statistics(state.statistics, result.plan.data, data)
    # The omitted rows may be too distant for the kernel that was accurate for the inliers.
    run = result.run._replace(
        state=state._replace(statistics=statistics), cancellation=np.full(1, np.inf)
    )
    bound = evaluate_bound(plan, run)
    history = history.copy()
    history[:, np.flatnonzero(~np.isnan(history[0]))[-1:]] = bound
    return FitResult(plan, run._replace(history=history, bound=bound), result.diagnosis)


def fit_with_gross_errors(
    data: Dataset, settings: FitSettings, progress_callback: Callable[[float], None] | None
) -> FitResult:
    """Run `fit_mixtures` such that no influential group shares a component with a cluster."""
    inliers, group_count = select_inliers(data, settings)
    result = fit_mixtures(inliers, settings, progress_callback)
    if not group_count:
        return result
    reduced = settings._replace(k=settings.k - group_count)
    if reduced.k < 1 or (
        compute_effective_bic(result, settings)
        < compute_effective_bic(fit_mixtures(inliers, reduced), reduced)
    ):
        return evaluate_on_all_rows(result, data, settings)
    extensions = tuple(
        replace(e, searches_influential_groups=True) if isinstance(e, StudentTComponents) else e
        for e in settings.extensions
    )
    return fit_mixtures(data, settings._replace(extensions=extensions), progress_callback)
