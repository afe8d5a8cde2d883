"""The state of a batch of fits, and their results."""

from typing import Any, NamedTuple

import numpy as np

from .._backend import Backend, NumPyArray
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import tree_concat, tree_map, tree_take
from .._regularization.terms import Regularization


class EMState(NamedTuple):
    """B valid models, on the device."""

    parameters: MixtureParameters
    statistics: SufficientStatistics
    """The statistics from which `parameters` were estimated."""
    regularization: Regularization


class EMResult(NamedTuple):
    """B fits and their progress. All but `state` is on the host, with one entry per fit."""

    state: EMState
    cancellation: NumPyArray
    """The model's cancellation about the data's center, which selects the next kernel."""
    history: NumPyArray
    """(B, iterations): the bound per unit of weight; NaN where a fit was not running."""
    bound: NumPyArray
    converged: NumPyArray

    @classmethod
    def from_state(cls, state: EMState, cancellation: NumPyArray) -> "EMResult":
        model_count = cancellation.size
        history, bound = np.empty((model_count, 0)), np.full(model_count, -np.inf)
        return cls(state, cancellation, history, bound, np.zeros(model_count, bool))

    @property
    def n_iter(self) -> NumPyArray:
        return (~np.isnan(self.history)).sum(axis=1)

    def take(self, backend: Backend, model_indices: NumPyArray) -> "EMResult":
        if model_indices.tolist() == list(range(self.bound.size)):
            return self
        return EMResult(
            tree_take(backend, self.state, model_indices),
            *(array[model_indices] for array in self[1:]),
        )


def concat_states(backend: Backend, states: list[EMState]) -> EMState:
    """Concatenate batches. A ridge or shrinkage that only some of them have is 0 in the others."""

    def fill_regularization(state: EMState) -> EMState:
        model_count = state.statistics.counts.shape[0]
        terms: list[Any] = []
        for i, term in enumerate(state.regularization):
            template = next((s.regularization[i] for s in states if s.regularization[i]), None)
            terms.append(
                term
                or tree_map(
                    lambda array: backend.full((model_count, *array.shape[1:]), 0.0), template
                )
            )
        return state._replace(regularization=Regularization(*terms))

    return (
        states[0]
        if len(states) == 1
        else backend.jit_compile(tree_concat)(backend, [fill_regularization(s) for s in states])
    )


def concat_results(backend: Backend, runs: list[EMResult]) -> EMResult:
    """Concatenate the fits of `runs`, padding their histories with NaN."""
    if len(runs) == 1:
        return runs[0]
    max_length = max(run.history.shape[1] for run in runs)
    histories = [
        history
        if history.shape[1] == max_length
        else np.hstack([history, np.full((len(history), max_length - history.shape[1]), np.nan)])
        for history in (run.history for run in runs)
    ]
    return EMResult(
        concat_states(backend, [run.state for run in runs]),
        np.concatenate([run.cancellation for run in runs]),
        np.concatenate(histories),
        np.concatenate([run.bound for run in runs]),
        np.concatenate([run.converged for run in runs]),
    )


def concat_in_order(backend: Backend, indexed_runs: list[tuple[NumPyArray, EMResult]]) -> EMResult:
    """Concatenate (indices, run) pairs, and sort the fits by those indices."""
    indices = np.concatenate([indices for indices, _ in indexed_runs])
    return concat_results(backend, [run for _, run in indexed_runs]).take(
        backend, np.argsort(indices)
    )


def select_results(
    backend: Backend, first: EMResult, second: EMResult, use_second: NumPyArray
) -> EMResult:
    """Select each fit from `second` where `use_second` (B,) is true, and otherwise from `first`."""
    if use_second.all() or not use_second.any():
        return second if use_second.all() else first
    model_count = use_second.size
    return concat_results(backend, [first, second]).take(
        backend, np.arange(model_count) + model_count * use_second
    )
