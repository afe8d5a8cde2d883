"""Decide whether a fit's E-steps are truncated, and start the truncation."""

from dataclasses import replace

from .._kernels.candidate_sets import INITIAL_N_CANDIDATES
from .._kernels.truncated import initialize_candidate_sets
from .plan import FitPlan
from .state import EMResult

MIN_TRUNCATED_COMPONENTS = 3 * INITIAL_N_CANDIDATES
"""With fewer components, sorting the rows into groups costs as much as truncation saves."""

_MAX_TRUNCATED_ENTRIES = 2**14
"""The maximum size of a dense covariance. Above it, copying each group's candidate covariances
costs more than truncation saves."""

_GROUPING_TOLERANCE = 1.0
"""The rounding error allowed in the log-densities that first group the rows. A row only needs a
group whose candidates include its best component."""


def can_truncate(plan: FitPlan) -> bool:
    """Test whether a truncated E-step is possible and saves arithmetic."""
    is_wide = plan.family.structure.is_dense and plan.data.n_features**2 > _MAX_TRUNCATED_ENTRIES
    is_possible = (
        plan.kernels.supports_grouping and not plan.row_terms and plan.data.n_datasets == 1
    )
    is_possible = is_possible and plan.kernels.supports_truncation
    return is_possible and plan.k >= MIN_TRUNCATED_COMPONENTS and not is_wide


def enable_truncation(plan: FitPlan, run: EMResult) -> FitPlan:
    """Return `plan` with candidate sets for the single model of `run`, if `can_truncate`."""
    if run.bound.size > 1 or not can_truncate(plan):
        return plan
    parameters = run.state.parameters
    kernel_config = plan.kernels.select_fastest_kernel(
        plan.backend,
        parameters.structure,
        plan.k,
        plan.data.n_features,
        plan.replace_regularizer(shrinkage_mode="search").pass_dtype,
        run.cancellation.max(),
        _GROUPING_TOLERANCE,
    )
    return replace(
        plan, candidate_sets=initialize_candidate_sets(plan.data, parameters, kernel_config)
    )
