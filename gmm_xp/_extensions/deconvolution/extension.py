"""The data set and fit plan extension for measurement errors."""

from dataclasses import dataclass, replace
from typing import cast

from ..._backend import Array, Backend
from ..._dataset.blocks import Block
from ..._dataset.dataset import Dataset
from ..._dataset.sampling import MIN_SAMPLE_ROWS, subsample
from ..._em.acceleration import Momentum
from ..._em.plan import FitPlan
from ..._em.quasi_newton import QuasiNewton
from ..._em.safeguards import compute_expectation
from ..._em.solver import create_accelerator
from ..._em.state import EMResult
from ..._fit.diagnostics import FitDiagnosis, diagnose_fit
from ..._fit.fit import FitResult
from ..._fit.settings import Extension, FitSettings
from ..._initialization.budget import compute_budget
from ..._initialization.splits import gather_rows
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._regularization.terms import VarianceFloor, build_variance_floor
from ..missing.imputation import impute_sample
from .boundary_penalty import is_penalized
from .fisher_scoring import FisherScoring, compute_penalty_intensities
from .initialization import drop_imprecise_entries
from .kernels import DeconvolutionKernelSelector
from .validation import MEASUREMENT_COV, MeasurementCovInfo, get_measurement_variances

_MAX_SEARCH_OPERATIONS = 1e9
"""Per E-step on a subsample. Above this, the search ignores the errors to limit its run time."""


def _compute_offset_discounts(backend: Backend, block: Block, scales: Array) -> Array:
    """Compute divisors for the offsets, so that a large error does not suggest a cluster."""
    variances = get_measurement_variances(backend, block.extras[MEASUREMENT_COV])[0, ...].mT
    return 1 + (variances.shape[0] * scales.mT) * variances


def attach_measurement_cov(data: Dataset, measurement_cov_info: MeasurementCovInfo) -> Dataset:
    """Add the extension to `data`, and estimate its center and variances from the precise entries.

    Otherwise a few very imprecise measurements would determine the scale of every column.
    """
    d = data.n_features
    data = replace(
        data,
        extensions=(*data.extensions, Deconvolution(measurement_cov_info)),
        is_exact=False,
        extra_bytes=8 * (d * d if measurement_cov_info.correlated else d),
        discount_offsets=_compute_offset_discounts,
    )
    precise_sample = drop_imprecise_entries(subsample(data, MIN_SAMPLE_ROWS, 0))
    variances = data.backend.xp.minimum(data.variances, precise_sample.variances)
    return replace(data, center=precise_sample.means, variances=variances)


def _impute_imprecise_entries(sample: Dataset) -> Dataset:
    return impute_sample(drop_imprecise_entries(sample))


def _downweight_imprecise_rows(
    backend: Backend,
    measurement_cov: Array,
    parameters: MixtureParameters,
    indices: Array,
    weights: Array,
) -> Array:
    """Weight rows (g·k, m) by their precision, since only precise rows can reveal a split.

    Each component's weights sum to its effective sample size.
    """
    xp, shape = backend.xp, parameters.means.shape
    variances = gather_rows(backend, get_measurement_variances(backend, measurement_cov), indices)
    precisions = xp.broadcast_to(parameters.compute_precision_diagonals(backend), shape)
    ratios = variances * xp.reshape(precisions, (-1, 1, shape[2]))
    weights = weights / (1 + xp.mean(xp.where(ratios > 0, ratios, 0.0), axis=2)) ** 4
    return weights * (xp.sum(weights, axis=1) / xp.sum(weights**2 + 1e-30, axis=1))[:, None]


def _adjust_split_weights(
    sample: Dataset, parameters: MixtureParameters, indices: Array, weights: Array
) -> Array:
    return sample.backend.jit_compile(_downweight_imprecise_rows)(
        sample.backend, sample.arrays.extras[MEASUREMENT_COV], parameters, indices, weights
    )


def _select_search_rows(plan: FitPlan, seed: int) -> Dataset:
    budget = compute_budget(
        plan.family, plan.kernels, int(plan.data.max_n_rows), plan.k, plan.data.n_features
    )
    operations = plan.kernels.count_row_operations(plan.family, plan.data.n_features)
    if (
        min(budget.sample_size, plan.data.max_n_rows) * plan.k * operations
        <= _MAX_SEARCH_OPERATIONS
    ):
        return plan.data
    return _impute_imprecise_entries(subsample(plan.data, budget.sample_size, seed))


def _create_fisher_scoring(plan: FitPlan, statistics: SufficientStatistics) -> FisherScoring:
    inner = create_accelerator(plan, statistics) or Momentum.from_statistics(
        plan.backend, statistics
    )
    return FisherScoring.from_accelerator(plan.backend, cast(Momentum | QuasiNewton, inner))


@dataclass(frozen=True, eq=False)
class Deconvolution(Extension):
    """Fits the distribution of the true values behind rows with measurement errors."""

    measurement_cov_info: MeasurementCovInfo
    priority = 2
    describes_observation = True

    def _build_floor(
        self, data: Dataset, dequantize: bool, correlated: bool
    ) -> VarianceFloor | None:
        """Subtract the minimum measurement variances from the floor, since they add to it."""
        if (floor := build_variance_floor(data, dequantize, correlated)) is None:
            return None
        backend = data.backend
        min_variances = backend.from_host(self.measurement_cov_info.min_variances[None, :])
        variances, minimum = (
            floor.variances - min_variances[..., None],
            floor.minimum - min_variances,
        )
        return type(floor)(
            floor.values, *(backend.xp.where(a > 0, a, 0.0) for a in (variances, minimum))
        )

    def _diagnose_fit(self, plan: FitPlan, run: EMResult) -> FitDiagnosis:
        """Add the minimum error variances first, so that a true variance of 0 is not degenerate."""
        backend, statistics = plan.backend, run.state.statistics
        error_scatter = statistics.compute_scatter_counts(backend)[..., None] * backend.from_host(
            self.measurement_cov_info.min_variances
        )
        scatter = statistics.structure.add_diagonal(backend, statistics.scatter, error_scatter)
        state = run.state._replace(statistics=statistics._replace(scatter=scatter))
        return diagnose_fit(plan, run._replace(state=state))

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        plan = plan.replace_initializer(
            complete_rows=_impute_imprecise_entries,
            adjust_split_weights=_adjust_split_weights,
            split_gain_offset=0.3,  # errors mask part of the gain
            select_search_rows=_select_search_rows,
        )
        return replace(
            plan.replace_regularizer(build_floor=self._build_floor),
            kernels=DeconvolutionKernelSelector(self.measurement_cov_info.correlated),
            create_accelerator=_create_fisher_scoring,
            diagnose_fit=self._diagnose_fit,
        )


def get_measurement_cov_info(data: Dataset) -> MeasurementCovInfo | None:
    return next(
        (e.measurement_cov_info for e in data.extensions if isinstance(e, Deconvolution)), None
    )


def add_penalty_intensities(result: FitResult, settings: FitSettings) -> Array:
    """Compute `result.shrinkage`, including the contribution of the boundary penalty."""
    plan, run, _ = result
    backend, data, parameters, intensities = (
        plan.backend,
        plan.data,
        run.state.parameters,
        result.shrinkage,
    )
    automatic = settings.reg_covar is None and settings.tol is None and settings.max_iter > 0
    if get_measurement_cov_info(data) is None or not is_penalized(parameters, automatic):
        return intensities
    expectation = compute_expectation(plan, run)
    args = (
        plan.m_step,
        parameters,
        expectation.statistics,
        expectation.auxiliary,
        data.row_weight[:, None],
    )
    return intensities + (1 - intensities) * backend.jit_compile(compute_penalty_intensities)(
        backend, *args
    )
