"""Matching of initial components to labels and fixed parameters, which make their order matter."""

import math
from typing import Any

import numpy as np

from ..._backend import Backend, NumPyArray
from ..._em.m_step import Constraints
from ..._em.plan import FitPlan
from ..._em.safeguards import start_from_statistics
from ..._em.state import EMState
from ..._kernels.reference import compute_reference_log_joint, compute_reference_squared_distances
from ..._model.parameters import MixtureParameters, SufficientStatistics
from .fixed import FixedParameter, ParameterConstraints


def _compute_label_costs(
    backend: Backend, model: MixtureParameters, class_statistics: SufficientStatistics
) -> NumPyArray:
    """Compute the loss in log-likelihood, with the labeled rows of each class at the class mean."""
    log_joint = backend.to_host(
        compute_reference_log_joint(backend, model, class_statistics.means[0, ...])
    )[0].T
    counts = backend.to_host(class_statistics.counts).T
    return np.where(counts > 0, counts * (log_joint.max(axis=1, keepdims=True) - log_joint), 0.0)


def _compute_weight_costs(
    backend: Backend, state: EMState, fixed_parameter: FixedParameter
) -> NumPyArray:
    """Compute the Poisson deviance of each component's count from each fixed weight."""
    weights, fixed_weights = (
        np.exp(backend.to_host(state.parameters.log_weights)),
        backend.to_host(fixed_parameter.values).T,
    )
    ratio = fixed_weights / weights
    costs = backend.to_host(state.statistics.counts) * (ratio - 1 - np.log(ratio))
    return np.where(backend.to_host(fixed_parameter.mask).T, costs, 0.0)


def _compute_mean_costs(
    backend: Backend, state: EMState, fixed_parameter: FixedParameter
) -> NumPyArray:
    """Compute each component's count times half its squared distance from each fixed mean."""
    distances = backend.to_host(
        compute_reference_squared_distances(
            backend, state.parameters, fixed_parameter.values[0, ...]
        )
    )[0].T
    return np.where(
        backend.to_host(fixed_parameter.mask).T,
        backend.to_host(state.statistics.counts) * distances / 2,
        0.0,
    )


def _compute_covariance_costs(
    backend: Backend, state: EMState, fixed_parameter: FixedParameter
) -> NumPyArray:
    """Compute each component's count times its KL divergence from each fixed Gaussian."""
    xp, model = backend.xp, state.parameters
    structure, (_, k, d) = model.structure, model.means.shape
    fixed_model = MixtureParameters.from_covariances(
        backend, structure, model.log_weights, model.means, fixed_parameter.values
    )
    precisions = xp.reshape(structure.compute_precisions(fixed_model.precisions_cholesky), (k, -1))
    traces = precisions @ xp.reshape(model.covariances, (k, -1)).mT
    log_dets, fixed_log_dets = (
        xp.sum(m.compute_log_cholesky_diagonals(backend), axis=-1) for m in (model, fixed_model)
    )
    costs = state.statistics.counts * ((traces - d) / 2 + log_dets - fixed_log_dets.mT)
    return np.where(backend.to_host(fixed_parameter.mask).T, backend.to_host(costs), 0.0)


def _find_best_permutation(
    plan: FitPlan, unconstrained_state: EMState, class_statistics: SufficientStatistics | None
) -> NumPyArray:
    """Find the component permutation of `unconstrained_state` with the least constraint cost.

    `class_statistics` are those of the labeled rows. Entry (i, j) of each (k, k) cost matrix is the
    cost of assigning index i to component j.
    """
    from scipy.optimize import linear_sum_assignment

    backend, fixed = plan.backend, get_fixed_parameters(plan)
    costs = np.zeros((plan.k, plan.k))
    if class_statistics is not None:
        costs += _compute_label_costs(backend, unconstrained_state.parameters, class_statistics)
    if fixed.weights:
        costs += _compute_weight_costs(backend, unconstrained_state, fixed.weights)
    if fixed.means:
        costs += _compute_mean_costs(backend, unconstrained_state, fixed.means)
    if fixed.covariances and not plan.family.structure.is_tied:
        costs += _compute_covariance_costs(backend, unconstrained_state, fixed.covariances)
    # Break ties, up to rounding error, by the lexicographic order of the means.
    mean_order = np.lexsort(backend.to_host(unconstrained_state.parameters.means)[0].T[::-1])
    max_cost = 1e6 * plan.data.n_rows[0]
    costs = np.nan_to_num(costs[:, mean_order], nan=math.inf).clip(max=max_cost)
    relative_ranks = np.arange(plan.k) / plan.k
    costs -= 1e-6 * plan.data.n_rows[0] * relative_ranks[:, None] * relative_ranks
    return mean_order[linear_sum_assignment(costs)[1]]


def get_fixed_parameters(plan: FitPlan) -> ParameterConstraints:
    constraints: Any = plan.m_step.constraints
    return constraints if isinstance(constraints, ParameterConstraints) else ParameterConstraints()


def match_components(
    plan: FitPlan, starts: SufficientStatistics, class_statistics: SufficientStatistics | None
) -> SufficientStatistics:
    """Permute the components of each start to match the fixed parameters and `class_statistics`."""
    backend, unconstrained_plan = plan.backend, plan.replace_m_step(constraints=Constraints())
    # Keep the counts positive, so that a component emptied by a move can take its labeled rows.
    starts = starts._replace(counts=backend.xp.where(starts.counts > 0, starts.counts, 1e-9))
    run = start_from_statistics(unconstrained_plan, starts)
    states = (run.take(backend, i).state for i in np.arange(run.bound.size)[:, None])
    order = backend.from_host(
        np.array([_find_best_permutation(plan, state, class_statistics) for state in states])
    )
    return backend.jit_compile(SufficientStatistics.select_components)(starts, backend, order)
