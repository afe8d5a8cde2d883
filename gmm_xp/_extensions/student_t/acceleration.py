"""Acceleration of Student-t fits. The L-BFGS gradient would omit the degrees of freedom."""

from typing import cast

from ..._backend import Backend
from ..._em.acceleration import Accelerator, Iterate, Momentum, Proposal
from ..._em.plan import FitPlan
from ..._em.solver import create_momentum
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import tree_where


class _NonnegativeMomentum(Momentum):
    """Momentum that proposes no negative scatter, which a variance floor would conceal.

    A scale that shrinks away from an outlier falls geometrically, so extrapolation overshoots 0.
    """

    def propose_step(self, backend: Backend, iterate: Iterate) -> Proposal:
        statistics, momentum, *progress = super().propose_step(backend, iterate)
        diagonals = statistics.structure.diagonal(backend, statistics.scatter)
        is_negative = backend.xp.any(diagonals < 0, axis=(1, 2))
        statistics = tree_where(backend, is_negative, momentum.em_statistics, statistics)
        return Proposal(statistics, _NonnegativeMomentum(*cast(Momentum, momentum)), *progress)


def create_accelerator(plan: FitPlan, statistics: SufficientStatistics) -> Accelerator | None:
    momentum = create_momentum(plan, statistics)
    return momentum and _NonnegativeMomentum(*cast(Momentum, momentum))
