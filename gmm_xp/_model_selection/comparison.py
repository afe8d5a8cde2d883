"""Fit the candidates of a model search, and select the best."""

import math
from collections.abc import Callable
from typing import Any

from .._dataset.dataset import Dataset
from .._fit.fit import FitResult, fit_mixtures, resolve_settings
from .._fit.settings import FitSettings
from .._model.families import FAMILY_CODES
from .criteria import (
    compute_adjusted_criterion,
    compute_likelihood_totals,
    use_criterion_sample_size,
)
from .gross_errors import evaluate_on_all_rows, select_inliers

ResultRow = dict[str, Any]
_UNFITTED_ROW = {
    **dict.fromkeys(("log_likelihood", "bic", "aic", "icl", "fair_criterion"), math.nan),
    **{"converged": False, "degenerate": True},
}


def compare_candidates(
    data: Dataset,
    candidates: list[FitSettings],
    criterion: str,
    report_progress: Callable[[float], None],
) -> tuple[list[ResultRow], int, FitResult]:
    """Fit each candidate. Return the result rows, and the index and fit of the best candidate.

    `report_progress` is called after each candidate with the lowest criterion so far.
    """
    data, d = use_criterion_sample_size(data), data.n_features
    rows: list[ResultRow] = []
    rows_by_model: dict[tuple[int, str], ResultRow] = {}
    best_criterion, best = math.inf, None
    for index, settings in enumerate(candidates):
        row = _UNFITTED_ROW
        if settings.k <= data.n_rows[0]:
            settings = resolve_settings(data, settings)
            if (key := (settings.k, _get_canonical_code(settings, d))) not in rows_by_model:
                result, row = _fit_candidate(data, settings, criterion)
                rows_by_model[key] = row
                if best is None or row["fair_criterion"] < best_criterion:
                    best_criterion, best = row["fair_criterion"], (index, result)
            row = rows_by_model[key]
        rows.append({"n_parameters": settings.count_parameters(d)} | row)
        report_progress(best_criterion)
    if best is None:
        raise ValueError(
            f"Every candidate has more components than n_samples = {data.n_rows[0]:.0f}. "
            "Include a smaller n_components."
        )
    return rows, *best


def _fit_candidate(
    data: Dataset, settings: FitSettings, criterion: str
) -> tuple[FitResult, ResultRow]:
    """Fit a candidate. Omitted gross errors count in every column except `fair_criterion`."""
    inliers, group_count = select_inliers(data, settings)
    result = fit_mixtures(inliers, settings)
    totals = compute_likelihood_totals(result)
    fair_criterion = compute_adjusted_criterion(result, settings, totals, criterion)
    if group_count:
        result = evaluate_on_all_rows(result, data, settings)
        totals = compute_likelihood_totals(result)
    return result, {
        "log_likelihood": totals.log_likelihood,
        **totals.compute_criteria(result.plan.n_parameters),
        "fair_criterion": fair_criterion,
        "converged": bool(result.run.converged[0]),
        "degenerate": bool(result.diagnosis and result.diagnosis.degenerate[0]),
    }


def _get_canonical_code(settings: FitSettings, d: int) -> str:
    """Return a code shared by all families that are equivalent for `settings.k` and `d`."""
    code = settings.family.code
    if d == 1 and code in FAMILY_CODES:
        # `reg_covar` is added to dense covariances but is a lower bound for the others.
        code = code[0] + (
            "EE" if settings.reg_covar and settings.family.structure.is_dense else "II"
        )
    return code.replace("V", "E") if settings.k == 1 else code
