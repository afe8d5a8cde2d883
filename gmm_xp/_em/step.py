"""One EM iteration for a batch of models. It modifies nothing, and reads back one small array."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, NumPyArray
from .._kernels.e_step import EStepResult, run_full_e_step
from .._kernels.selection import KernelConfig, estimate_cancellation
from .._kernels.truncated import run_truncated_e_step
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models
from .._regularization.ridge import SingularityLimits, compute_min_variances
from .._regularization.terms import Regularization
from .acceleration import Accelerator, Iterate
from .m_step import MStep
from .plan import FitPlan
from .state import EMState


class StepDiagnostics(NamedTuple):
    """One entry per model."""

    singularity: Array
    """Below 1 if the new covariances are safely positive definite."""
    cancellation: Array
    """The new model's cancellation about the data's center, which selects the next kernel."""
    rounding_error: Array
    """An estimate of the relative error of the new model, from this iteration's sums."""
    avoidable_error: Array
    """The part of `rounding_error` due to accumulating those sums far from the new means."""
    bound: Array
    """The total bound of the model that the E-step evaluated."""
    accepted: Array
    """See `Proposal` for this and `remaining_gain`."""
    remaining_gain: Array

    @classmethod
    def from_matrix(
        cls, matrix: Array, kernel_config: KernelConfig, eps: float, d: int
    ) -> "StepDiagnostics":
        """Unpack the last result of `update_state`, for a pass over d features."""
        singularity, cancellation, total, avoidable, bound, accepted, remaining_gain = (
            matrix[i, :] for i in range(len(cls._fields))
        )
        if not kernel_config.kernel.has_cancellation:
            total, avoidable = 0 * accepted + d, 0 * accepted
        errors = eps * total, eps * avoidable
        return cls._make([singularity, cancellation, *errors, bound, accepted, remaining_gain])


class StepResult(NamedTuple):
    state: EMState
    accelerator: Accelerator | None
    expectation: EStepResult
    diagnostics: StepDiagnostics


def run_e_step(
    plan: FitPlan,
    parameters: MixtureParameters,
    kernel_config: KernelConfig,
    origins: Array | None = None,
) -> EStepResult:
    if plan.candidate_sets is None:
        return run_full_e_step(plan.data, parameters, kernel_config, origins, plan.row_terms)
    return run_truncated_e_step(plan.data, parameters, kernel_config, origins, plan.candidate_sets)


def run_m_step(
    plan: FitPlan,
    state: EMState,
    expectation: EStepResult,
    kernel_config: KernelConfig,
    accelerator: Accelerator | None,
    origins: Array | None,
) -> StepResult:
    """Run the accelerator and the M-step on `expectation`, which was summed about `origins`."""
    backend, eps = plan.backend, plan.backend.get_epsilon(kernel_config.dtype)
    origins = kernel_config.get_origins(state.parameters) if origins is None else origins
    new_state, accelerator, diagnostics = backend.jit_compile(update_state)(
        backend,
        plan.m_step,
        state,
        expectation._replace(candidate_sets=None),
        accelerator,
        plan.limits,
        origins,
        eps,
    )
    diagnostics = StepDiagnostics.from_matrix(
        backend.to_host(diagnostics).astype(float), kernel_config, eps, plan.data.n_features
    )
    return StepResult(new_state, accelerator, expectation, diagnostics)


def update_state(
    backend: Backend,
    m_step: MStep,
    state: EMState,
    expectation: EStepResult,
    accelerator: Accelerator | None,
    limits: SingularityLimits,
    origins: Array | None,
    eps: float,
) -> tuple[EMState, Accelerator | None, Array]:
    """Compute the next state and accelerator, and the matrix of `StepDiagnostics`."""
    xp, (parameters, _, regularization), statistics = backend.xp, state, expectation.statistics
    objective = bound = m_step.compute_bound(backend, expectation, regularization, parameters)
    if accelerator is None:
        accepted, remaining_gain = (backend.full(bound.shape, value) for value in (1.0, math.inf))
    else:
        if regularization.shrinkage is not None:
            objective = bound + regularization.shrinkage.compute_log_prior(backend, parameters)
        tolerance = (32 * eps) * xp.sum(statistics.counts, axis=1)
        iterate = Iterate(state, expectation, objective, tolerance, m_step, limits)
        statistics, accelerator, accepted, remaining_gain = accelerator.propose_step(
            backend, iterate
        )
    parameters = m_step.estimate_parameters(backend, statistics, regularization, parameters)
    state = EMState(parameters, statistics, regularization)
    conditioning = _compute_conditioning(backend, m_step, state, limits, origins)
    return (
        state,
        accelerator,
        xp.stack(
            [
                *conditioning,
                bound,
                backend.cast(accepted, backend.accumulation_dtype),
                remaining_gain,
            ]
        ),
    )


def estimate_state(
    plan: FitPlan,
    statistics: SufficientStatistics,
    regularization: Regularization,
    previous: MixtureParameters | None,
) -> tuple[EMState, NumPyArray]:
    """Run an M-step alone. Also return the singularity and the cancellation, as (2, B)."""
    backend = plan.backend
    state, conditioning = backend.jit_compile(_estimate_state)(
        backend, plan.m_step, statistics, regularization, previous, plan.limits
    )
    return state, backend.to_host(conditioning).astype(float)


def _estimate_state(
    backend: Backend,
    m_step: MStep,
    statistics: SufficientStatistics,
    regularization: Regularization,
    previous: MixtureParameters | None,
    limits: SingularityLimits,
) -> tuple[EMState, Array]:
    state = EMState(
        m_step.estimate_parameters(backend, statistics, regularization, previous),
        statistics,
        regularization,
    )
    return state, backend.xp.stack(_compute_conditioning(backend, m_step, state, limits, None)[:2])


def compute_cancellation(plan: FitPlan, state: EMState) -> NumPyArray:
    backend = plan.backend
    conditioning = backend.jit_compile(_compute_conditioning)(
        backend, plan.m_step, state, plan.limits, None
    )
    return backend.to_host(conditioning[1]).astype(float)


def _compute_conditioning(
    backend: Backend,
    m_step: MStep,
    state: EMState,
    limits: SingularityLimits,
    origins: Array | None,
) -> list[Array]:
    """Compute the first four fields of `StepDiagnostics`, without the machine epsilon."""
    parameters, means = state.parameters, state.parameters.means
    precisions, variances = (
        parameters.compute_precision_diagonals(backend),
        parameters.compute_variances(backend),
    )
    min_variances = compute_min_variances(backend, variances, state.regularization.ridge, limits)
    min_variances = m_step.constraints.mask_covariances(backend, min_variances)
    center = broadcast_to_models(backend, limits.center, means.shape[0])[:, None, :]
    center_cancellation = sum_cancellation = avoidable_cancellation = estimate_cancellation(
        backend, precisions, variances, means - center
    )
    if origins is not None:
        sum_cancellation = estimate_cancellation(backend, precisions, variances, means - origins)
        avoidable_cancellation = estimate_cancellation(backend, precisions, 0.0, means - origins)
    return [
        backend.xp.max(precisions * min_variances, axis=(1, 2)),
        center_cancellation,
        sum_cancellation,
        avoidable_cancellation,
    ]
