"""The summary of a drifting stream: a mixture with more components than the model.

A refit can merge components of the earlier data, but cannot recover structure inside them. So from
the end of its second warm-up, a stream also maintains this finer mixture of all its rows, as NumPy
arrays in float64. A stationary stream has only one warm-up, and needs no summary.
"""

from dataclasses import replace

import numpy as np

from .._backend import NUMPY
from .._dataset.dataset import Dataset, SourceInfo
from .._distribution.predictor import RuntimeOptions
from .._extensions.constraints.extension import LabelsExtension
from .._extensions.online.anonymization import GROUP_SIZE, round_to_scale
from .._extensions.online.update import run_incremental_update
from .._fit.fit import FitResult, fit_mixtures
from .._fit.settings import FitSettings
from .._mixture import Mixture
from .attributes import PARAMETER_ATTRIBUTES, build_fitted_attributes
from .warm_up_buffer import WarmUpBuffer, open_warm_up_dataset
from .warm_up_refit import to_initial_parameters

_COMPONENT_RATIO = 3
"""The number of components of the summary, divided by that of the model."""


def _prepare_dataset(dataset: Dataset) -> Dataset:
    """Remove the labels, which index the model's components, and request NumPy results."""
    return replace(
        dataset,
        source=dataset.source._replace(backend=NUMPY, dtype=np.float64),
        extensions=tuple(e for e in dataset.extensions if not isinstance(e, LabelsExtension)),
    )


def _build_mixture(result: FitResult) -> Mixture:
    (attributes,) = build_fitted_attributes(result)
    return Mixture._from_copies(
        result.plan.family, [attributes[name] for name in PARAMETER_ATTRIBUTES], None
    )


def _round_small_components(summary: Mixture, row_count: float) -> Mixture:
    """Round the mean of each component of under `GROUP_SIZE` rows, since it could equal a row."""
    predictor = summary._predictor
    deviations = np.sqrt(predictor.to_parameters(NUMPY).compute_variances(NUMPY)[0])
    is_small = summary.weights[:, None] * row_count < GROUP_SIZE
    means = np.where(is_small, round_to_scale(summary.means, deviations), summary.means)
    arrays = predictor.weights, means, predictor.covariances, predictor.precisions_cholesky
    return Mixture._from_copies(predictor.family, arrays, None)


def fit_summary(
    warm_up: WarmUpBuffer, source: SourceInfo, settings: FitSettings, options: RuntimeOptions
) -> Mixture:
    """Fit the summary to the history and the rows of a completed `warm_up`."""
    summary_settings = FitSettings(
        settings.family, _COMPONENT_RATIO * settings.k, seed=settings.seed
    )
    with open_warm_up_dataset(warm_up, source, settings, options) as dataset:
        summary = _build_mixture(fit_mixtures(_prepare_dataset(dataset), summary_settings))
        return _round_small_components(summary, float(dataset.n_effective[0]))


def update_summary(summary: Mixture, batch: Dataset, weight_seen: float) -> Mixture:
    """Add `batch` to `summary`, which represents rows of total `weight_seen`."""
    settings = FitSettings(
        summary._predictor.family,
        summary.n_components,
        initial_parameters=to_initial_parameters(summary._predictor),
    )
    update = run_incremental_update(_prepare_dataset(batch), settings, weight_seen, None)
    return _build_mixture(update.result)
