"""The fit plan extension for missing values."""

from dataclasses import replace

from ..._backend import Array, Backend
from ..._dataset.blocks import Block, Call
from ..._dataset.dataset import Dataset
from ..._dataset.sampling import MIN_SAMPLE_ROWS, subsample
from ..._em.plan import FitPlan
from ..._em.safeguards import compute_plan_taper, select_kernel
from ..._em.state import EMResult
from ..._fit.settings import Extension, FitSettings
from ..._kernels.base import Kernel
from ..._kernels.e_step import PosteriorPartition, build_posterior
from ..._kernels.selection import KernelSelector
from ..._model.families import CovarianceFamily
from ..._model.structure import CovarianceStructure
from .imputation import impute_sample
from .kernels import DenseMissingKernel, DiagonalMissingKernel, ExpandedDiagonalMissingKernel


class MissingKernelSelector(KernelSelector):
    """Selects the kernels for rows with missing entries."""

    supports_grouping = False

    def get_fast_kernel(
        self, structure: CovarianceStructure, n_components: float, d: int
    ) -> type[Kernel] | None:
        return DenseMissingKernel if structure.is_dense else ExpandedDiagonalMissingKernel

    def get_stable_kernel(self, structure: CovarianceStructure) -> type[Kernel]:
        return DenseMissingKernel if structure.is_dense else DiagonalMissingKernel

    def count_row_operations(self, family: CovarianceFamily, d: int) -> float:
        return (4 * d * d + 40 * d) if family.structure.is_dense else 3 * d


def _sum_observed_responsibilities(
    backend: Backend, block: Block, posterior: PosteriorPartition
) -> tuple[Array]:
    responsibilities = posterior.compute_responsibilities(backend, block)
    observed_weights = backend.cast(~backend.xp.isnan(block.x), responsibilities.dtype)
    if block.weights is not None:
        observed_weights = observed_weights * backend.cast(
            block.weights[..., None], observed_weights.dtype
        )
    return (backend.cast(responsibilities @ observed_weights, backend.accumulation_dtype),)


def count_observed_rows(plan: FitPlan, run: EMResult) -> Array:
    """Compute each component's count (B, k) in the column where it has the fewest observations."""
    backend, data, parameters = plan.backend, plan.data, run.state.parameters
    kernel_config = select_kernel(plan, parameters, run.cancellation)

    def count_min_observed(dataset: Dataset) -> Array:
        posterior, task = build_posterior(dataset, parameters, kernel_config, plan.row_terms)
        (counts,) = dataset.rows.reduce(
            task._replace(run=Call(_sum_observed_responsibilities, (posterior,)))
        )
        return backend.xp.min(counts[:, : plan.k, :], axis=2)

    if data.n_rows[0] > MIN_SAMPLE_ROWS:
        # The counts in a subsample are usually sufficient, which saves a full pass.
        counts = count_min_observed(subsample(data, MIN_SAMPLE_ROWS, 0))
        if not compute_plan_taper(plan, counts).any():
            return counts * float(data.n_rows[0] / MIN_SAMPLE_ROWS)
    return count_min_observed(data)


class MissingValues(Extension):
    """Marginalizes the NaN entries of the rows."""

    describes_observation = True

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        plan = plan.replace_regularizer(count_rows=count_observed_rows)
        return replace(plan, kernels=MissingKernelSelector()).replace_initializer(
            complete_rows=impute_sample
        )


def attach_missing_values(data: Dataset) -> Dataset:
    """Add the extension to `data` if it has missing entries."""
    return replace(data, extensions=(MissingValues(),)) if data.has_missing else data
