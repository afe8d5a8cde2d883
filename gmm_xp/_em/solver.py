"""The EM loop, for a batch of models that stop at different times."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._backend import NUMPY, NumPyArray
from .._kernels.candidate_sets import resize_candidate_sets
from .._model.parameters import SufficientStatistics
from .._model.pytree import tree_take
from .acceleration import Accelerator, Momentum
from .compiled_run import run_compiled_iterations
from .plan import FitPlan
from .progress import Progress, StoppingRule, advance_states, update_progress
from .quasi_newton import QuasiNewton
from .safeguards import run_safeguarded_m_step, run_safeguarded_step
from .state import EMResult, concat_in_order, select_results

_MIN_DROPPED_FRACTION = 0.25
"""Finished models stay in the batch until they are this fraction of it."""

_MAX_QUASI_NEWTON_PARAMETERS = 1000
"""Larger models converge in too few iterations to amortize the cost of estimating curvature."""

_MAX_MOMENTUM_ENTRIES = 2**21
"""The maximum size of one model's covariances. Momentum stores several more copies of them."""


class SolverOptions(NamedTuple):
    max_iter: int
    """Including the iterations that a run has already made."""
    tol: NumPyArray
    """(g,), on the bound per unit of weight."""
    is_accelerated: bool = False
    """Accelerate, and stop by `has_converged`. Otherwise iterate as scikit-learn does."""
    eliminates_candidates: bool = False
    """Also stop the models that cannot reach the best bound of their data set."""


def create_momentum(plan: FitPlan, statistics: SufficientStatistics) -> Accelerator | None:
    is_small = math.prod(statistics.scatter.shape[1:]) <= _MAX_MOMENTUM_ENTRIES
    return (
        plan.backend.jit_compile(Momentum.from_statistics)(plan.backend, statistics)
        if is_small
        else None
    )


def create_accelerator(plan: FitPlan, statistics: SufficientStatistics) -> Accelerator | None:
    """Create L-BFGS for a small model's final run, else momentum, which is faster initially."""
    if plan.is_searching or plan.candidate_sets or plan.n_parameters > _MAX_QUASI_NEWTON_PARAMETERS:
        return create_momentum(plan, statistics)
    return plan.backend.jit_compile(QuasiNewton.from_statistics)(plan.backend, statistics)


class Solver:
    """Iterates the unconverged models of an `EMResult`. Call `solve` once.

    A model that stops keeps its state, and stays in the batch until dropping it saves time.
    """

    def __init__(
        self,
        plan: FitPlan,
        run: EMResult,
        options: SolverOptions,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.plan, self.options, self.state = plan, options, run.state
        if accelerator is None and options.is_accelerated:
            accelerator = plan.create_accelerator(plan, run.state.statistics)
        self.accelerator, model_count = accelerator, run.bound.size
        self._models_per_set = model_count // plan.data.n_datasets
        max_steps = (options.max_iter - run.n_iter) * ~run.converged
        self.progress = Progress(
            options.tol.repeat(self._models_per_set),
            plan.data.n_rows.repeat(self._models_per_set),
            np.full(model_count, -np.inf),
            max_steps,
            run.cancellation,
            run.bound,
            max_steps > 0,
            run.converged,
            np.zeros(model_count, bool),
        )
        self._model_indices, self._has_steps = np.arange(model_count), max_steps > 0
        self._history, self._finished = [run.history], list[tuple[NumPyArray, EMResult]]()

    def solve(self) -> EMResult:
        """Repeat an E-step, its bound and an M-step until every model has stopped."""
        plan, rule = self.plan, self._build_rule()
        while self.progress.running.any():
            run = run_compiled_iterations(
                self.plan, rule, self.state, self.accelerator, self.progress
            )
            if run is not None:
                self.state, self.accelerator, self.progress = run[:3]
                self._record_bounds(run.history)
            if run is None or run.needs_repair:
                self._run_iteration(rule)
            if self._drop_finished() | self._raise_precision():
                rule = self._build_rule()
        result = concat_in_order(
            plan.backend, [*self._finished, (self._model_indices, self._build_result())]
        )
        is_unconverged = self._has_steps & ~result.converged
        if rule.returns_evaluated_state and self.accelerator and is_unconverged.any():
            # The last step was possibly an extrapolation, which nothing has evaluated.
            parameters, statistics, regularization = result.state
            em_step = run_safeguarded_m_step(plan, statistics, regularization, parameters)
            em_step = em_step._replace(bound=result.bound)
            result = select_results(plan.backend, result, em_step, is_unconverged)
        return result._replace(history=np.hstack(self._history))

    def _build_rule(self) -> StoppingRule:
        plan, options = self.plan, self.options
        return StoppingRule(
            options.is_accelerated,
            options.eliminates_candidates and self._models_per_set > 1,
            options.is_accelerated and not options.eliminates_candidates,
            plan.data.n_datasets,
            plan.pass_dtype != plan.backend.accumulation_dtype and not plan.is_searching,
        )

    def _run_iteration(self, rule: StoppingRule) -> None:
        """Run one iteration, with its progress on the host."""
        backend, previous = self.plan.backend, self.progress
        step = run_safeguarded_step(
            self.plan, self.state, previous.cancellation, self.accelerator, previous.running
        )
        self.progress, advances = update_progress(NUMPY, rule, previous, step.diagnostics)
        states, self.accelerator = (self.state, step.state), step.accelerator
        self.state = advance_states(
            backend, states, step.accelerator, advances, self.progress.running
        )
        self._record_bounds(np.where(previous.running, self.progress.bound, np.nan)[None])
        if step.expectation.candidate_sets:
            resized = resize_candidate_sets(backend, step.expectation.candidate_sets)
            self.plan = replace(self.plan, candidate_sets=resized)
        if self.plan.progress_callback:
            self.plan.progress_callback(float(self.progress.bound.max()))

    def _record_bounds(self, bounds: NumPyArray) -> None:
        """Append `bounds` (iterations, models in the batch) to the history."""
        columns = np.full((self._has_steps.size, len(bounds)), np.nan)
        columns[self._model_indices] = bounds.T
        self._history.append(columns)

    def _raise_precision(self) -> bool:
        """Switch to the accumulation dtype if float32 rounding hides the gain."""
        if not self.progress.needs_precision.any():
            return False
        self.plan = replace(self.plan, forces_accumulation_dtype=True)
        self.progress = self.progress._replace(needs_precision=self.progress.running & False)
        return True

    def _build_result(self) -> EMResult:
        progress = self.progress
        history = np.empty((progress.bound.size, 0))
        return EMResult(
            self.state, progress.cancellation, history, progress.bound, progress.converged
        )

    def _drop_finished(self) -> bool:
        """Remove finished models from the batch. With several data sets, remove whole sets."""
        backend, models_per_set, progress = self.plan.backend, self._models_per_set, self.progress
        is_active, has_several_sets = progress.running, self._has_steps.size > models_per_set
        if has_several_sets:
            is_active = is_active.reshape(-1, models_per_set).any(axis=1).repeat(models_per_set)
        max_active = (1 - _MIN_DROPPED_FRACTION) * is_active.size
        if backend.is_jit_compiled or not 0 < np.count_nonzero(is_active) <= max_active:
            return False
        active, dropped = is_active.nonzero()[0], (~is_active).nonzero()[0]
        self._finished.append(
            (self._model_indices[dropped], self._build_result().take(backend, dropped))
        )
        if has_several_sets:
            self.plan = self.plan.select_datasets(active[::models_per_set] // models_per_set)
        else:
            best_bound = np.fmax.reduce(progress.bound[dropped])
            progress = progress._replace(
                best_dropped_bound=np.fmax(progress.best_dropped_bound, best_bound)
            )
        self.state, self.accelerator = tree_take(backend, (self.state, self.accelerator), active)
        self.progress = Progress(*(values[active] for values in progress))
        self._model_indices = self._model_indices[active]
        return True


def run_em(plan: FitPlan, run: EMResult, options: SolverOptions) -> EMResult:
    """Continue those fits of `run` that have not converged."""
    return Solver(plan, run, options).solve()
