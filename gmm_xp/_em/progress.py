"""The progress of a batch of EM runs: which models advance, converge or stop in an iteration.

These functions run on the host after each iteration, or on the device inside a compiled run.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend
from .._model.pytree import T, tree_where
from .acceleration import Accelerator
from .convergence import has_converged
from .state import EMState
from .step import StepDiagnostics


class StoppingRule(NamedTuple):
    is_accelerated: bool
    """Stop by `has_converged`. Otherwise stop as scikit-learn does."""
    eliminates_candidates: bool
    """Also stop the models that cannot reach the best bound of their data set."""
    returns_evaluated_state: bool
    """Whether a converged model keeps the state that its last E-step evaluated, so that its bound
    describes it."""
    set_count: int
    can_raise_precision: bool
    """Whether the passes are in float32, and may switch to the accumulation dtype."""


class Progress(NamedTuple):
    """Arrays with one entry per model. The last three are masks."""

    tol: Array
    total_weight: Array
    best_dropped_bound: Array
    """The best bound among the finished models that were removed from the batch."""
    remaining_steps: Array
    cancellation: Array
    bound: Array
    """Per unit of weight."""
    running: Array
    converged: Array
    needs_precision: Array
    """Whether float32 rounding hid the last gain."""

    def to_matrix(self, backend: Backend) -> Array:
        """Stack the fields, so that one transfer moves them all."""
        return backend.xp.stack([backend.cast(field, backend.accumulation_dtype) for field in self])

    @classmethod
    def from_matrix(cls, matrix: Array) -> "Progress":
        *values, running, converged, needs_precision = (
            matrix[i, :] for i in range(len(cls._fields))
        )
        return cls._make([*values, running > 0, converged > 0, needs_precision > 0])


def update_progress(
    backend: Backend, rule: StoppingRule, progress: Progress, diagnostics: StepDiagnostics
) -> tuple[Progress, Array]:
    """Record one iteration. Also return the mask of the models that take their new state."""
    xp, tol, running = backend.xp, progress.tol, progress.running
    bound, accepted = diagnostics.bound / progress.total_weight, diagnostics.accepted > 0
    gain, needs_precision = abs(bound - progress.bound), progress.needs_precision
    if rule.is_accelerated:
        remaining_gain = diagnostics.remaining_gain / progress.total_weight
        rounding_error = diagnostics.rounding_error
        if rule.can_raise_precision:
            needs_precision = running & (gain < rounding_error) & (tol < rounding_error)
            rounding_error = xp.where(remaining_gain < math.inf, rounding_error, 0.0)
        converged = running & accepted & has_converged(gain, remaining_gain, tol, rounding_error)
    else:
        converged = running & (gain < tol)
    advances = running & ~converged if rule.returns_evaluated_state else running
    remaining_steps = progress.remaining_steps - 1
    progress = Progress(
        tol,
        progress.total_weight,
        progress.best_dropped_bound,
        remaining_steps,
        xp.where(advances, diagnostics.cancellation, progress.cancellation),
        xp.where(running & accepted, bound, progress.bound),
        running & ~converged & (remaining_steps > 0),
        progress.converged | converged,
        needs_precision,
    )
    if rule.eliminates_candidates:
        is_candidate = _find_candidates(backend, rule.set_count, progress, gain)
        progress = progress._replace(running=is_candidate)
    return progress, advances


def _find_candidates(backend: Backend, set_count: int, progress: Progress, gain: Array) -> Array:
    """Find the running models that can reach their set's best bound at this `gain` per step.

    The best model is no candidate either, once it has no running competitor left.
    """
    xp, shape = backend.xp, (set_count, -1)
    bounds, dropped = xp.reshape(progress.bound, shape), progress.best_dropped_bound
    best_bounds = xp.max(
        xp.reshape(xp.where(progress.bound > dropped, progress.bound, dropped), shape),
        axis=1,
        keepdims=True,
    )
    is_behind = bounds + xp.reshape(progress.remaining_steps * gain, shape) < best_bounds
    is_candidate = xp.reshape(progress.running, shape) & ~is_behind
    is_last = xp.count_nonzero(is_candidate, axis=1, keepdims=True) < 2
    return xp.reshape(is_candidate & ~(is_last & (bounds >= best_bounds)), (-1,))


def advance_states(
    backend: Backend,
    states: tuple[EMState, EMState],
    accelerator: Accelerator | None,
    advances: Array,
    running: Array,
) -> EMState:
    """Select the second of `states` for the models that advance, and the first for the others.

    A model that has stopped `running` gets the statistics of the unaccelerated step.
    """
    old, new = states
    if accelerator is not None:
        statistics = _select_models(backend, running, new.statistics, accelerator.em_statistics)
        new = new._replace(statistics=statistics)
    return EMState(*_select_models(backend, advances, new[:2], old[:2]), new.regularization)


def _select_models(backend: Backend, mask: Array, if_true: T, if_false: T) -> T:
    """Apply `tree_where`, without a copy if `mask` is on the host and uniform."""
    if isinstance(mask, np.ndarray):
        if (count := np.count_nonzero(mask)) in (0, mask.size):
            return if_true if count else if_false
        mask = backend.from_host(mask)
    return backend.jit_compile(tree_where)(backend, mask, if_true, if_false)
