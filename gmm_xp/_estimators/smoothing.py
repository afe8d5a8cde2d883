"""Add a ridge to a classifier's covariances if it improves discrimination (Friedman 1989).

Shrinkage is optimized for density estimation. A feature that is nearly constant within a class,
such as a border pixel of an image, then has a tiny variance, and one outlying value dominates all
other features. The ridge is selected by cross-validation to minimize the Brier score. It is a
fraction of the variance of a uniform distribution over each feature's range, and is 0 unless the
improvement is significant. The selection runs in NumPy, on a sample of the rows.
"""

import numpy as np

from .._backend import NUMPY, NumPyArray, move_array
from .._dataset.blocks import Block
from .._dataset.dataset import Dataset
from .._dataset.rows import ArrayRows
from .._distribution.evaluator import Evaluator
from .._distribution.outputs import compute_posterior_probabilities
from .._distribution.predictor import RuntimeOptions
from .._em.plan import FitPlan
from .._em.safeguards import run_safeguarded_m_step, start_from_statistics
from .._em.state import EMResult
from .._fit.fit import FitResult
from .._fit.planning import build_fit_plan
from .._fit.settings import FitSettings
from .._initialization.starts import LabelPartition
from .._kernels.e_step import compute_partition_statistics
from .._model.parameters import MixtureParameters
from .._model.pytree import tree_map
from .._regularization.terms import Ridge
from .inputs import build_source, open_dataset
from .targets import StratifiedSample

_N_FOLDS = 5
_RIDGE_CANDIDATES = (0.0, 0.003, 0.01, 0.03, 0.1, 0.3)


def _apply_ridge(plan: FitPlan, run: EMResult, ridge_variances: NumPyArray) -> EMResult:
    """Repeat the last M-step with a ridge of at least `ridge_variances` (d,)."""
    if not ridge_variances.any():
        return run
    backend, (parameters, statistics, regularization) = plan.backend, run.state
    min_ridge = backend.from_host(ridge_variances[None])
    ridge = regularization.ridge or Ridge(0 * min_ridge, 0 * min_ridge)
    ridge = ridge._replace(absolute=backend.xp.maximum(ridge.absolute, min_ridge))
    updated_run = run_safeguarded_m_step(
        plan, statistics, regularization._replace(ridge=ridge), parameters
    )
    return run._replace(state=updated_run.state)


def _assign_folds(sample: StratifiedSample) -> NumPyArray:
    """Assign each row to a cross-validation fold, independently of the row order.

    Duplicate rows share a fold, for consistency with sample weights. Rows of a class with fewer
    than 3 distinct rows get −1, and are never held out.
    """
    can_hold_out = sample.n_distinct_rows[sample.classes] >= 3
    return np.where(can_hold_out, (sample.ranks + sample.classes) % _N_FOLDS, -1)


def _refit_from_labels(plan: FitPlan, parameters: MixtureParameters) -> EMResult:
    """Run one M-step on the rows with nonzero weight. `parameters` imputes missing entries."""
    kernel_config = plan.kernels.select_stable_kernel(NUMPY, parameters.structure)
    statistics = compute_partition_statistics(
        plan.data, parameters, kernel_config, LabelPartition(plan.k, "labels_init")
    )
    # A component whose rows are all held out is determined by shrinkage alone.
    return start_from_statistics(plan, statistics._replace(counts=statistics.counts.clip(min=1e-9)))


def _compute_responsibilities(
    dataset: Dataset, parameters: MixtureParameters, X: NumPyArray
) -> NumPyArray:
    rows = ArrayRows(dataset.rows.thread_pool, Block(X[None]))
    return Evaluator(NUMPY, parameters, NUMPY.accumulation_dtype).evaluate_rows(
        rows, compute_posterior_probabilities, None
    )


def _select_ridge_index(losses: NumPyArray, weights: NumPyArray) -> int:
    """Return the index of the lowest of `losses` (candidates, n), or 0 if not significant."""
    best_index = int((losses @ weights).argmin())
    gains = losses[0] - losses[best_index]
    standard_error = (weights @ (gains - np.average(gains, weights=weights)) ** 2) ** 0.5
    # A gain below 1 is less than that of correcting one confident misclassification.
    return best_index if gains @ weights > max(standard_error, 1.0) else 0


def apply_smoothing(
    result: FitResult, settings: FitSettings, component_counts: NumPyArray, sample: StratifiedSample
) -> tuple[FitResult, float]:
    """Return `result` with the selected ridge applied, and the ridge as a fraction.

    `component_counts` (c,) is the number of components of each class.
    """
    full_dataset, classes, folds = result.plan.data, sample.classes, _assign_folds(sample)
    rows = sample.rows if full_dataset.origin is None else sample.rows - full_dataset.origin
    weights = sample.weight_fractions * full_dataset.n_effective[0]
    if component_counts.size < 2 or folds.max() < 0:
        return result, 0.0
    parameters = tree_map(
        lambda array: move_array(array, NUMPY, np.float64), result.run.state.parameters
    )
    uniform_variances = np.nan_to_num(np.fmax.reduce(rows) - np.fmin.reduce(rows)) ** 2 / 12
    class_membership = np.eye(component_counts.size).repeat(component_counts, axis=0)
    source, options = build_source(rows, None), RuntimeOptions(n_jobs=1)
    with open_dataset(rows, source, options, allow_blank_columns=True) as dataset:
        responsibilities = _compute_responsibilities(dataset, parameters, rows)
    component_labels = np.where(class_membership.T[classes] > 0, responsibilities, -1).argmax(
        axis=1
    )
    losses = np.zeros((len(_RIDGE_CANDIDATES), len(rows)))
    for fold in np.unique(folds[folds >= 0]):
        is_held_out = folds == fold
        with open_dataset(
            rows, source, options, weights * ~is_held_out, component_labels, True
        ) as dataset:
            dataset.n_effective = dataset.sample_size = np.array([weights[~is_held_out].sum()])
            plan = build_fit_plan(dataset, settings._replace(k=result.plan.k))
            run = _refit_from_labels(plan, parameters)
            for i, ridge in enumerate(_RIDGE_CANDIDATES):
                fold_parameters = _apply_ridge(
                    plan, run, ridge * uniform_variances
                ).state.parameters
                residuals = (
                    _compute_responsibilities(dataset, fold_parameters, rows[is_held_out])
                    @ class_membership
                )
                residuals[np.arange(len(residuals)), classes[is_held_out]] -= 1
                losses[i, is_held_out] = (residuals**2).sum(axis=1)
    # Like shrinkage, the ridge decays with size: scale it by the sample's fraction of the weight.
    ridge = (
        round(float(sample.weight_fractions.sum()), 12)
        * _RIDGE_CANDIDATES[_select_ridge_index(losses, weights)]
    )
    return result._replace(
        run=_apply_ridge(result.plan, result.run, ridge * uniform_variances)
    ), ridge
