"""Incremental EM (Neal and Hinton 1998): add each batch's statistics to those of all earlier rows.

The earlier statistics are reconstructed from the model, so there are no running sums that could
become inconsistent with it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.dataset import Dataset
from ..._em.safeguards import (
    compute_expectation,
    evaluate_bound,
    run_safeguarded_m_step,
    start_from_parameters,
)
from ..._fit.fit import FitResult
from ..._fit.planning import build_fit_plan
from ..._fit.settings import FitSettings, InitialParameters
from ..._initialization.score import dequantize_fits
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._preprocessing.column_profile import get_column_profile
from ..._regularization.terms import build_variance_floor

_DISTANCE_TOLERANCE = 0.05
"""Allowed relative excess in squared Mahalanobis distance, since real clusters are not Gaussian."""
_EQUALITY_TOLERANCE = 1e-6
"""In standard deviations. A mean this close to all current values indicates a constant column."""
_FLOOR_MARGIN = 4
"""The variance floor of earlier rows may have been up to this multiple of the current one."""


class IncrementalUpdate(NamedTuple):
    result: FitResult
    excess_distance: float
    """The excess of the batch's total squared Mahalanobis distance over its χ² limit."""
    retained_fractions: Array
    """(k,): the fraction of each covariance that comes from earlier rows."""
    mean_residuals: NumPyArray | None
    """(k, d): the exact means minus their float32 values. None for float64 input."""


def _reconstruct_statistics(
    backend: Backend, model: MixtureParameters, total_weight: Array, reg_covar: float
) -> SufficientStatistics:
    """Reconstruct the statistics of `model`, without `reg_covar`, which the M-step adds again."""
    if model.structure.is_dense and reg_covar:
        model = model._replace(
            covariances=model.covariances - reg_covar * backend.eye(model.means.shape[2])
        )
    return model.compute_expected_statistics(backend, total_weight)


def _sum_squared_distances(
    backend: Backend, model: MixtureParameters, statistics: SufficientStatistics
) -> Array:
    weighted_log_peaks = backend.xp.where(
        statistics.counts > 0, statistics.counts * model.compute_log_peak_densities(backend), 0.0
    )
    return 2 * (
        backend.xp.sum(weighted_log_peaks, axis=1)
        - model.compute_expected_log_joint(backend, statistics)
    )


def _update_float32_means(
    backend: Backend,
    means: Array,
    residuals: Array,
    batch_statistics: SufficientStatistics,
    total_counts: Array,
) -> tuple[Array, Array]:
    """Update `means` by compensated summation. Return them rounded to float32, and the residuals.

    Otherwise a step below half of the float32 spacing would be lost in every batch.
    """
    xp = backend.xp
    # A residual that exceeds the rounding error belongs to a mean that has since been edited.
    residuals = xp.where(xp.abs(residuals) <= 2.0**-24 * xp.abs(means), residuals, 0.0)
    fractions = (batch_statistics.counts / xp.where(total_counts > 0, total_counts, 1.0))[..., None]
    # Start from the group with the larger count, to preserve the precision of its mean.
    origins = xp.where(fractions > 0.5, batch_statistics.means, means)
    steps = (1 - fractions) * (means - origins + residuals) + fractions * (
        batch_statistics.means - origins
    )
    rounded_means = backend.cast(backend.cast(origins + steps, xp.float32), means.dtype)
    return rounded_means, steps - (rounded_means - origins)


def run_incremental_update(
    batch: Dataset, settings: FitSettings, weight_seen: float, mean_residuals: NumPyArray | None
) -> IncrementalUpdate:
    """Update `settings.initial_parameters`, fitted to rows of total `weight_seen`, with `batch`.

    `mean_residuals` are those of the previous update, if any.
    """
    backend, n, d = batch.backend, float(batch.n_rows[0]), batch.n_features
    model = MixtureParameters(
        settings.family.structure, *batch.convert_parameters(*settings.initial_parameters)
    )
    # One batch estimates the column scales poorly, so use the minimum component variances.
    variances = backend.xp.min(model.compute_variances(backend), axis=1)
    batch = replace(batch, variances=variances, has_constant=np.zeros(1, bool))
    plan = build_fit_plan(batch, settings, profile_columns=False)
    run = start_from_parameters(plan, model)
    statistics, log_likelihood, *_ = compute_expectation(plan, run)
    weight = backend.from_host(weight_seen / batch.mean_weight)
    past_statistics = backend.jit_compile(_reconstruct_statistics)(
        backend, model, weight, settings.reg_covar or 0.0
    )
    merged_statistics = past_statistics.merge_with(backend, statistics)
    if batch.source.dtype == batch.source.backend.xp.float32:
        previous_residuals = 0.0 if mean_residuals is None else mean_residuals
        # Not compiled, since a compiler may simplify the rounding error to 0.
        means, residuals = _update_float32_means(
            backend,
            model.means,
            backend.from_host(previous_residuals),
            plan.m_step.constraints.adjust_statistics(backend, statistics),
            merged_statistics.counts,
        )
        merged_statistics = merged_statistics._replace(means=means)
        mean_residuals = backend.to_host(residuals)[0].astype(float)
    else:
        mean_residuals = None
    run = run_safeguarded_m_step(plan, merged_statistics, run.state.regularization, model)
    distances = backend.jit_compile(_sum_squared_distances)(backend, model, statistics)
    total_log_likelihood, distances = backend.to_host(
        backend.xp.concat([log_likelihood, distances])
    ).tolist()
    # The total is χ² with n·d degrees of freedom. The limit has a tail probability of about 1e-6.
    distance_limit = n * d * (1 + _DISTANCE_TOLERANCE) + 5 * math.sqrt(2 * n * d) + 20
    run = run._replace(
        history=np.array([[total_log_likelihood / n]]), bound=np.array([total_log_likelihood / n])
    )
    retained_fractions = (
        past_statistics.compute_scatter_counts(backend)
        / merged_statistics.compute_scatter_counts(backend)
    )[0, :]
    return IncrementalUpdate(
        FitResult(plan, run, None),
        np.nan_to_num(max(distances - distance_limit, 0.0), nan=np.inf),
        retained_fractions,
        mean_residuals,
    )


def compute_tied_value_gain(
    data: Dataset, settings: FitSettings, fitted_parameters: InitialParameters
) -> float:
    """Compute the log-likelihood per observation that `fitted_parameters` gain from tied values."""
    parameters = MixtureParameters(
        settings.family.structure, *data.convert_parameters(*fitted_parameters)
    )
    plan = build_fit_plan(data, FitSettings(settings.family, parameters.means.shape[1]))
    run = start_from_parameters(plan, parameters)
    run = run._replace(bound=evaluate_bound(plan, run))
    return float((run.bound - dequantize_fits(plan, run).bound)[0])


def compute_floor_and_quantiles(data: Dataset) -> tuple[NumPyArray, NumPyArray]:
    """Compute each column's variance floor and quantiles, in the units of the input.

    If a column varies only by rounding error, all its quantiles are set to its median.
    """
    backend, profile = data.backend, get_column_profile(data)
    quantiles = backend.xp.where(
        data.variances[..., None] > 0, profile.quantiles, profile.median[..., None]
    )
    origin = 0.0 if data.origin is None else data.origin[..., None]
    floor = build_variance_floor(data, dequantize=False, correlated=False)
    ridge = (
        profile.ridge
        if floor is None
        else backend.xp.maximum(profile.ridge, backend.xp.max(floor.variances, axis=2))
    )
    return backend.to_host(ridge), backend.to_host(quantiles) + origin


def _recover_constant_values(
    backend: Backend, means: Array, floor: Array, quantiles: Array
) -> Array:
    """Recover the values (k, d) of constant columns from inexact `means`, such as 1e-9 for 0.

    Use a value of the current rows if one is within about √`floor`. Otherwise earlier and current
    rows would differ in a constant column.
    """
    xp, resolution = backend.xp, 2.0 ** backend.xp.floor(backend.xp.log2(floor) / 2)
    values = xp.round(means / resolution) * resolution
    values = xp.where(xp.isfinite(values), values, means)
    for i in range(quantiles.shape[-1]):
        values = xp.where(xp.abs(quantiles[..., i] - means) < resolution, quantiles[..., i], values)
    return values


def generate_surrogate_rows(
    backend: Backend,
    model: MixtureParameters,
    floor: Array,
    quantiles: Array,
    n_rows: int,
    seed: int,
) -> tuple[Array, Array]:
    """Generate about `n_rows` rows with each component's exact moments, and weights that sum to 1.

    Where a variance is at the `floor` (1, d), the rows repeat one value, as the original rows did.
    Otherwise that column would get no dequantization variance, and the component could not move to
    a cluster that appears later. `floor` and `quantiles` (1, d, …) are those of the current rows.
    """
    xp, structure = backend.xp, model.structure
    _, k, d = model.means.shape
    n_pairs = max(n_rows // (2 * k), 2 * d if structure.is_dense else 4)
    random_directions = np.random.default_rng(seed).standard_normal((n_pairs, d))
    random_directions = (
        np.linalg.qr(random_directions)[0]
        if structure.is_dense
        else random_directions / np.linalg.norm(random_directions, axis=0)
    )
    random_directions = backend.from_host(
        math.sqrt(n_pairs) * np.concatenate([random_directions, -random_directions])
    )
    covariance_roots = structure.invert_precision_cholesky(
        model.covariances, model.precisions_cholesky
    )[0, ...]
    offsets = (
        random_directions @ covariance_roots
        if structure.is_dense
        else random_directions * covariance_roots[:, None, :]
    )
    means, variances = model.means[0, ...], model.compute_variances(backend)[0, ...]
    constant_values = _recover_constant_values(backend, means, floor, quantiles)
    # The floor of a constant column is derived from the other columns, so its earlier value is
    # arbitrary.
    max_deviations = xp.max(xp.abs(quantiles - means[..., None]), axis=2)
    is_varying = (variances > _FLOOR_MARGIN * floor) & (
        max_deviations > _EQUALITY_TOLERANCE * xp.sqrt(variances)
    )
    rows = xp.where(
        is_varying[:, None, :], means[:, None, :] + offsets, constant_values[:, None, :]
    )
    weights = xp.broadcast_to(xp.exp(model.log_weights).mT / (2 * n_pairs), (k, 2 * n_pairs))
    return xp.reshape(rows, (-1, d)), xp.reshape(weights, (-1,))
