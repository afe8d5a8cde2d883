"""Fits that are warm-started from a fitted model, as in the bootstrap."""

from functools import partial

import numpy as np

from .._dataset.dataset import Dataset
from .._em.plan import FitPlan
from .._em.safeguards import start_from_parameters
from .._em.solver import SolverOptions
from .._extensions.noise.component import get_noise_box
from .._fit.final_run import run_to_convergence
from .._fit.fit import FitResult
from .._fit.planning import build_fit_plan
from .._fit.settings import FitSettings
from .._model.parameters import MixtureParameters
from .._model.pytree import tree_take

_MAX_REMAINING_GAIN = 1e-3
"""Tolerance on the total log-likelihood, independent of the model's size.

Early stopping biases every refit toward the shared starting point, so any remaining gain reduces
their spread.
"""

_MIN_ITERATION_LIMIT = 1000
"""Lower bound on a refit's `max_iter`, even if the original fit had a smaller limit."""


def get_refit_max_iter(settings: FitSettings) -> int:
    return max(settings.max_iter, _MIN_ITERATION_LIMIT)


def _ensure_noise_weight(data: Dataset, models: MixtureParameters) -> MixtureParameters:
    """Give the noise at least one row's weight, since EM cannot increase a zero weight."""
    xp, log_weights = data.backend.xp, models.log_weights
    excess = xp.log(xp.sum(xp.exp(log_weights), axis=1, keepdims=True)) + 1 / float(
        data.sample_size[0]
    )
    return models._replace(log_weights=xp.where(excess > 0, log_weights - excess, log_weights))


def _fit_to_convergence(
    plan: FitPlan, settings: FitSettings, parameters: MixtureParameters
) -> FitResult:
    data = plan.data
    tol = _MAX_REMAINING_GAIN * data.observed_fraction.min(axis=1) / data.sample_size
    options = SolverOptions(
        get_refit_max_iter(settings), tol.clip(max=settings.tol or np.inf), is_accelerated=True
    )
    if get_noise_box(plan) is not None:
        parameters = _ensure_noise_weight(data, parameters)
    return FitResult.from_run(
        plan, run_to_convergence(plan, partial(start_from_parameters, plan, parameters), options)
    )


def fit_from_initial_parameters(data: Dataset, settings: FitSettings) -> FitResult:
    """Run EM to a local maximum from the complete initial parameters in `settings`."""
    initial_parameters = MixtureParameters(
        settings.family.structure, *data.convert_parameters(*settings.initial_parameters)
    )
    return _fit_to_convergence(build_fit_plan(data, settings), settings, initial_parameters)


def refit_resamples(original: FitResult, data: Dataset, settings: FitSettings) -> FitResult:
    """Fit each dataset in the batch `data`, starting from the `original` model."""
    models = tree_take(data.backend, original.run.state.parameters, np.zeros(data.n_datasets, int))
    return _fit_to_convergence(original.plan.bind_dataset(data), settings, models)
