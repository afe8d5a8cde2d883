"""Optimal transport between the components of two mixtures."""

from typing import NamedTuple

import numpy as np

from .._backend import NUMPY, Array, Backend, NumPyArray
from .batches import compute_covariance_roots
from .blocks import map_in_blocks
from .densities import compute_safe_sqrt
from .parameters import DistributionParameters

_SOLVER_SCALE = 2.0**20
"""The total mass and the largest cost in the linear program, whose tolerances are absolute."""


class TransportPlan(NamedTuple):
    """The m pairs of components with a positive mass, in NumPy arrays."""

    sources: NumPyArray
    targets: NumPyArray
    masses: NumPyArray
    rotations: NumPyArray | None
    """(m, d, d): each pair's Q that minimizes ‖R₁ − Q R₂‖. None for diagonal covariances."""
    potentials: NumPyArray
    """The derivative of the total cost in the concatenated weights of both mixtures."""


def _compute_root_pair(
    backend: Backend, p: DistributionParameters, q: DistributionParameters
) -> list[Array]:
    """Compute R (k, d, d) with RᵀR = Σ for each mixture, or (k, d) if both are diagonal."""
    is_dense = p.structure.has_correlations or q.structure.has_correlations
    models = [model.to_dense(backend) if is_dense else model for model in (p, q)]
    roots = [compute_covariance_roots(backend, model) for model in models]
    return [
        backend.xp.broadcast_to(root, (model.means.shape[0], *root.shape[1:]))
        for root, model in zip(roots, models, strict=True)
    ]


def _compute_costs(
    means_1: NumPyArray, roots_1: NumPyArray, means_2: NumPyArray, roots_2: NumPyArray
) -> NumPyArray:
    """Compute the squared 2-Wasserstein distances between Gaussians, whose axes broadcast."""
    costs = ((means_1 - means_2) ** 2).sum(-1)
    if roots_1.ndim == means_1.ndim:
        return costs + ((roots_1 - roots_2) ** 2).sum(-1)
    traces = (roots_1**2).sum((-2, -1)) + (roots_2**2).sum((-2, -1))
    return costs + np.maximum(traces - 2 * np.linalg.svdvals(roots_1 @ roots_2.mT).sum(-1), 0)


def solve_transport(p: DistributionParameters, q: DistributionParameters) -> TransportPlan:
    """Find the cheapest coupling of the components, for parameters in NumPy."""
    from scipy.optimize import linprog
    from scipy.sparse import csc_array

    roots_1, roots_2 = _compute_root_pair(NUMPY, p, q)
    arrays = p.means[:, None], roots_1[:, None], q.means, roots_2
    costs = map_in_blocks(
        NUMPY, _compute_costs, arrays, (1, roots_1.ndim - 1) * 2, roots_1[0].size, ()
    )
    (k_1, k_2), cost_unit = costs.shape, costs.max() / _SOLVER_SCALE or 1.0
    variables = np.arange(costs.size)
    sources, targets = np.divmod(variables, k_2)
    marginals = csc_array(
        (np.ones(2 * costs.size), (np.append(sources, k_1 + targets), np.tile(variables, 2)))
    )
    # The last constraint is redundant, and rounding error could make it infeasible.
    solution = linprog(
        costs.ravel() / cost_unit,
        A_eq=marginals[:-1],
        b_eq=_SOLVER_SCALE * np.append(p.weights, q.weights)[:-1],
        method="highs-ds",
    )
    if not solution.success:
        raise RuntimeError(f"SciPy could not solve the transport problem: {solution.message}")
    masses = solution.x / _SOLVER_SCALE
    support = np.flatnonzero(masses > (k_1 + k_2) * np.finfo(float).eps)
    sources, targets, rotations = sources[support], targets[support], None
    if roots_1.ndim == 3:
        left, _, right = np.linalg.svd(roots_1[sources] @ roots_2[targets].mT)
        rotations = left @ right
    potentials = cost_unit * np.append(solution.eqlin.marginals, 0.0)
    return TransportPlan(sources, targets, masses[support], rotations, potentials)


def compute_transport_distance(
    backend: Backend, p: DistributionParameters, q: DistributionParameters, plan: TransportPlan
) -> Array:
    """Compute the root of the total cost of `plan`, as a sum of squares without cancellation.

    The plan is optimal, so holding it constant gives the correct gradient.
    """
    xp, (roots_1, roots_2) = backend.xp, _compute_root_pair(backend, p, q)
    sources, targets = backend.from_host(plan.sources), backend.from_host(plan.targets)
    roots_1, roots_2 = backend.take(roots_1, sources), backend.take(roots_2, targets)
    if plan.rotations is not None:
        roots_2 = backend.from_host(plan.rotations) @ roots_2
    offsets = backend.take(p.means, sources) - backend.take(q.means, targets)
    differences = xp.concat(
        [offsets, xp.reshape(roots_1 - roots_2, (plan.masses.size, -1))], axis=1
    )
    total = xp.sum(backend.from_host(plan.masses) * backend.dot_rows(differences, differences))
    weights = xp.concat([p.weights, q.weights])
    # This term is 0, and provides the gradient in the weights.
    total = total + xp.sum(backend.from_host(plan.potentials) * (weights - backend.detach(weights)))
    return compute_safe_sqrt(backend, total)
