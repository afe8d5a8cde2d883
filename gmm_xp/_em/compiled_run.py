"""A run of EM iterations as one pure function of fixed shapes, for a backend that compiles.

Convergence and failure are masks on the device, and the host reads them once per run. A step that
needs a repair is discarded and ends the run, so that `run_safeguarded_step` can repeat it.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .._kernels.e_step import ResidentEStep
from .._model.pytree import tree_where
from .._regularization.ridge import SingularityLimits
from .acceleration import Accelerator
from .m_step import MStep
from .plan import FitPlan
from .progress import Progress, StoppingRule, advance_states, update_progress
from .safeguards import compute_error_tolerance, find_failures, select_kernel
from .state import EMState
from .step import StepDiagnostics, update_state

_MAX_RUN_LENGTH = 32
"""The iterations after which the host selects the kernel again."""


class _Problem(NamedTuple):
    """The inputs that no iteration changes."""

    e_step: ResidentEStep
    m_step: MStep
    limits: SingularityLimits
    rule: StoppingRule


class _Carry(NamedTuple):
    state: EMState
    accelerator: Accelerator | None
    progress: Progress
    history: Array
    """(`_MAX_RUN_LENGTH`, B): the bounds of the latest iterations, oldest first."""
    step_count: Array
    needs_repair: Array


class CompiledRun(NamedTuple):
    state: EMState
    accelerator: Accelerator | None
    progress: Progress
    history: NumPyArray
    """(iterations, B): NaN where a model was not running."""
    needs_repair: bool


def _run_iteration(backend: Backend, problem: _Problem, tolerance: Array, carry: _Carry) -> _Carry:
    xp, (e_step, m_step, limits, rule) = backend.xp, problem
    state, accelerator, progress, history, step_count, _ = carry
    config, origins = e_step.config, e_step.config.get_origins(state.parameters)
    expectation, eps = e_step.run(backend, state.parameters), backend.get_epsilon(config.dtype)
    new_state, new_accelerator, matrix = update_state(
        backend, m_step, state, expectation, accelerator, limits, origins, eps
    )
    diagnostics = StepDiagnostics.from_matrix(matrix, config, eps, e_step.center.shape[1])
    is_singular, is_inaccurate = find_failures(diagnostics, progress.running, tolerance)
    has_failed = needs_repair = xp.any(is_singular | is_inaccurate)
    if accelerator is not None and new_accelerator is not None:
        needs_repair = has_failed & ~xp.any(is_singular & new_accelerator.extrapolated)
        accelerator = accelerator.suspend_extrapolation(backend, is_singular & ~needs_repair)
    new_progress, advances = update_progress(backend, rule, progress, diagnostics)
    new_state = advance_states(
        backend, (state, new_state), new_accelerator, advances & ~has_failed, new_progress.running
    )
    bounds = xp.where(progress.running, new_progress.bound, math.nan)
    return _Carry(
        new_state,
        *tree_where(
            backend,
            has_failed,
            (accelerator, progress, history, step_count),
            (
                new_accelerator,
                new_progress,
                xp.concat([history[1:, :], bounds[None, :]]),
                step_count + 1,
            ),
        ),
        needs_repair,
    )


def _run_iterations(
    backend: Backend,
    problem: _Problem,
    state: EMState,
    accelerator: Accelerator | None,
    inputs: Array,
) -> tuple[EMState, Accelerator | None, Array]:
    """Iterate until the models stop, or the kernel no longer suits them.

    `inputs` holds the progress, the error tolerance, and the kernel's maximum cancellation.
    """
    xp, progress, model_count = backend.xp, Progress.from_matrix(inputs), inputs.shape[1]

    def should_continue(carry: _Carry) -> Array:
        progress = carry.progress
        needs_kernel = progress.running & (progress.cancellation > inputs[-1, :])
        is_interrupted = carry.needs_repair | xp.any(needs_kernel | progress.needs_precision)
        return xp.any(progress.running) & (carry.step_count < _MAX_RUN_LENGTH) & ~is_interrupted

    history, zero = backend.full((_MAX_RUN_LENGTH, model_count), math.nan), backend.full((), 0.0)
    carry = backend.run_while(
        should_continue,
        lambda carry: _run_iteration(backend, problem, inputs[-2, :], carry),
        _Carry(state, accelerator, progress, history, zero, zero > 0),
    )
    status = xp.stack([carry.step_count, backend.cast(carry.needs_repair, zero.dtype)])
    outputs = [
        carry.progress.to_matrix(backend),
        carry.history,
        xp.broadcast_to(status[:, None], (2, model_count)),
    ]
    return carry.state, carry.accelerator, xp.concat(outputs)


def run_compiled_iterations(
    plan: FitPlan,
    rule: StoppingRule,
    state: EMState,
    accelerator: Accelerator | None,
    progress: Progress,
) -> CompiledRun | None:
    """Run several iterations in one call. Return None if each iteration needs the host."""
    backend = plan.backend
    if not backend.is_jit_compiled or plan.candidate_sets or plan.progress_callback:
        return None
    config = select_kernel(plan, state.parameters, progress.cancellation)
    e_step = ResidentEStep.from_dataset(plan.data, state.parameters, config, plan.row_terms)
    if e_step is None:
        return None
    tolerance = compute_error_tolerance(plan)
    max_cancellation = tolerance / backend.get_epsilon(config.dtype)
    if not progress.cancellation.max() <= max_cancellation:  # the kernel is the stable one
        max_cancellation = math.inf
    inputs = np.stack(np.broadcast_arrays(*progress, tolerance, max_cancellation))
    state, accelerator, outputs = backend.jit_compile(_run_iterations)(
        backend,
        _Problem(e_step, plan.m_step, plan.limits, rule),
        state,
        accelerator,
        backend.from_host(inputs),
    )
    matrix = backend.to_host(outputs).astype(float)
    step_count, needs_repair = matrix[-2:, 0].astype(int)
    history = matrix[-2 - step_count : -2]
    return CompiledRun(state, accelerator, Progress.from_matrix(matrix), history, needs_repair > 0)
