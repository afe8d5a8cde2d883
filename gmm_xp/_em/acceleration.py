"""Extrapolation of EM steps. One that lowers the objective is replaced by the EM step."""

import math
from typing import NamedTuple, Protocol

from .._backend import Array, Backend
from .._kernels.e_step import EStepResult
from .._model.parameters import SufficientStatistics
from .._model.pytree import broadcast_to_models, expand_dims_like, tree_map, tree_where
from .._regularization.ridge import SingularityLimits
from .m_step import MStep
from .state import EMState


class Iterate(NamedTuple):
    """The input of an accelerator for one iteration."""

    state: EMState
    """The state whose parameters the E-step evaluated."""
    expectation: EStepResult
    objective: Array
    """(B,): the bound plus the log-prior of the shrinkage."""
    objective_tolerance: Array
    """(B,): the objective's rounding error."""
    m_step: MStep
    limits: SingularityLimits

    def get_row_weight(self, backend: Backend) -> Array:
        """Return the weight (B, 1) of one observation."""
        return broadcast_to_models(backend, self.limits.row_weight, self.objective.shape[0])[
            :, None
        ]


class Proposal(NamedTuple):
    statistics: SufficientStatistics
    """The input of the next M-step."""
    accelerator: "Accelerator"
    accepted: Array
    """(B,): False if the iterate was an extrapolation that lowered the objective."""
    remaining_gain: Array
    """(B,): the predicted remaining gain in the total bound; infinite if unknown."""


class Accelerator(Protocol):
    """The acceleration state between iterations: a named tuple of arrays over the B models."""

    @property
    def em_statistics(self) -> SufficientStatistics:
        """The statistics of the unaccelerated EM step from the last accepted iterate."""

    @property
    def extrapolated(self) -> Array:
        """(B,): whether the last proposal was an extrapolation."""

    def propose_step(self, backend: Backend, iterate: Iterate) -> Proposal: ...

    def suspend_extrapolation(self, backend: Backend, model_mask: Array) -> "Accelerator":
        """Return a copy whose next proposal for the models in `model_mask` (B,) is the EM step."""

    def reset_history(self, backend: Backend, model_mask: Array) -> "Accelerator":
        """Return a copy that is reset for the models in `model_mask` (B,), whose objective
        changed."""


class Momentum(NamedTuple):
    """Nesterov's method: extrapolate by a growing fraction of the last change.

    It is cheap and makes fast initial progress, which suits short EM runs.
    """

    em_statistics: SufficientStatistics
    objective: Array
    accepted_count: Array
    """(B,): the number of consecutive accepted steps."""
    extrapolated: Array

    @classmethod
    def from_statistics(cls, backend: Backend, statistics: SufficientStatistics) -> "Momentum":
        zeros = backend.full(statistics.counts.shape[:1], 0.0)
        return cls(statistics, zeros - math.inf, zeros, zeros > 0)

    def propose_step(self, backend: Backend, iterate: Iterate) -> Proposal:
        xp = backend.xp
        accepted = ~self.extrapolated | (
            iterate.objective >= self.objective - iterate.objective_tolerance
        )
        em_statistics = tree_where(
            backend, accepted, iterate.expectation.statistics, self.em_statistics
        )
        accepted_count = xp.where(accepted, self.accepted_count, 0.0)
        coefficient = accepted_count / (accepted_count + 3)
        statistics = tree_map(
            lambda new, old: new + expand_dims_like(coefficient, new) * (new - old),
            em_statistics,
            self.em_statistics,
        )
        counts = xp.where(statistics.counts > 0, statistics.counts, em_statistics.counts)
        objective = xp.where(accepted, iterate.objective, self.objective)
        momentum = Momentum(em_statistics, objective, accepted_count + 1, accepted_count > 0)
        return Proposal(
            statistics._replace(counts=counts), momentum, accepted, accepted_count + math.inf
        )

    def suspend_extrapolation(self, backend: Backend, model_mask: Array) -> "Momentum":
        return self._replace(accepted_count=backend.xp.where(model_mask, 0.0, self.accepted_count))

    def reset_history(self, backend: Backend, model_mask: Array) -> "Momentum":
        return tree_where(
            backend, model_mask, self.from_statistics(backend, self.em_statistics), self
        )
