"""Information criteria that remain comparable for degenerate and shrunk fits."""

from dataclasses import replace

import numpy as np

from .._dataset.dataset import Dataset
from .._distribution.evaluator import Evaluator, LikelihoodTotals
from .._em.state import EMState
from .._extensions.deconvolution.extension import get_measurement_cov_info
from .._extensions.noise.component import NoiseTerm, get_noise_box
from .._fit.fit import FitResult
from .._fit.planning import build_fit_plan, reduce_columns
from .._fit.settings import FitSettings
from .._initialization.score import count_effective_parameters, dequantize_fits
from .._model.structure import DENSE
from .._preprocessing.column_reduction import ColumnReduction
from .._regularization.terms import Regularization


def use_criterion_sample_size(data: Dataset) -> Dataset:
    """Limit the effective sample size of `data` to the one that the information criteria use.

    A larger one, as for a histogram of proportions, would give too little shrinkage.
    """
    return replace(data, n_effective=np.minimum(data.sample_size, data.n_effective))


def marginalize_dependent_columns(result: FitResult, settings: FitSettings) -> FitResult:
    """Drop the constant and collinear columns, whose density depends only on the ridge."""
    plan, run, _ = result
    if (reduced := reduce_columns(plan.data, settings, DENSE)) is None:
        return result
    backend, columns, (parameters, statistics, (_, shrinkage)) = (
        plan.backend,
        reduced.reduction,
        run.state,
    )
    if shrinkage is not None:
        structure = parameters.structure.additive_structure
        shrinkage = shrinkage._replace(
            scatter=columns.restrict_scatter(backend, structure, shrinkage.scatter)
        )
    marginal = backend.jit_compile(ColumnReduction.marginalize_parameters)(
        columns, backend, parameters
    )
    state = EMState(
        marginal, columns.restrict_statistics(backend, statistics), Regularization(None, shrinkage)
    )
    return FitResult(build_fit_plan(reduced.data, settings), run._replace(state=state), None)


def compute_likelihood_totals(result: FitResult) -> LikelihoodTotals:
    """Evaluate one fit on its training rows, and rescale the totals to their sample size."""
    backend, data, parameters = result.plan.backend, result.plan.data, result.run.state.parameters
    box = get_noise_box(result.plan)
    evaluator = Evaluator(
        backend, parameters, data.dtype, box and NoiseTerm(box).bind_parameters(backend, parameters)
    )
    score = evaluator.compute_score(
        data.rows, None, data.has_missing, get_measurement_cov_info(data)
    )[0]
    return score.rescale_to_sample_size(float(data.sample_size[0]))


def compute_adjusted_criterion(
    result: FitResult, settings: FitSettings, totals: LikelihoodTotals, criterion: str
) -> float:
    """Compute `criterion` from the search's score: dequantized, on independent columns.

    This is "fair_criterion" in `results_`. For a regular maximum-likelihood fit, it equals the
    unadjusted criterion of `totals`.
    """
    if (marginal := marginalize_dependent_columns(result, settings)) is not result:
        totals = compute_likelihood_totals(marginal).rescale_to_sample_size(totals.sample_size)
    plan, run, _ = marginal
    run = dequantize_fits(
        plan, run._replace(bound=np.array([totals.log_likelihood / totals.sample_size]))
    )
    totals = totals._replace(log_likelihood=float(run.bound[0]) * totals.sample_size)
    return totals.compute_criteria(float(count_effective_parameters(plan, run.state)[0]))[criterion]


def compute_effective_bic(result: FitResult, settings: FitSettings) -> float:
    """Compute the BIC of the independent rows: copies of a row do not improve predictions."""
    n = float(result.plan.data.n_effective[0])
    totals = compute_likelihood_totals(result).rescale_to_sample_size(n)
    return compute_adjusted_criterion(result, settings._replace(k=result.plan.k), totals, "bic")
