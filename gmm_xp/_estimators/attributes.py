"""Convert a `FitResult` to fitted attributes in the array library and dtype of the input."""

from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, NumPyArray, move_array
from .._dataset.validation import build_overflow_error
from .._em.safeguards import evaluate_bound
from .._extensions.constraints.extension import FixedParametersExtension
from .._extensions.deconvolution.extension import add_penalty_intensities
from .._extensions.factor_analysis.algebra import canonicalize_loadings
from .._extensions.noise.component import compute_noise_weights, get_noise_box
from .._extensions.variational.m_step import VariationalMStep
from .._fit.component_order import compute_component_order
from .._fit.final_run import compute_bound_scale
from .._fit.fit import FitResult
from .._fit.settings import FitSettings
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters
from .fit_warnings import PendingWarnings, collect_warnings

PARAMETER_ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_cholesky_")
ARRAY_ATTRIBUTES = (*PARAMETER_ATTRIBUTES, "precisions_", "shrinkage_")
DENSE_ATTRIBUTES = ("covariances_", "precisions_", "precisions_cholesky_")
FACTOR_ATTRIBUTES = ("weights_", "means_", "loadings_", "specific_variances_", "shrinkage_")
POSTERIOR_ATTRIBUTES = ("weight_concentration_", "mean_precision_", "degrees_of_freedom_")
PRIOR_ARRAY_ATTRIBUTES = ("mean_prior_", "covariance_prior_")
PRIOR_SCALAR_ATTRIBUTES = (
    "weight_concentration_prior_",
    "mean_precision_prior_",
    "degrees_of_freedom_prior_",
)
METADATA_ATTRIBUTES = (
    *("converged_", "n_iter_", "lower_bound_", "lower_bounds_", "n_features_in_", "device_"),
    *("feature_names_in_", "_columns", "_family", "_weight_seen", "_warming_up", "_summary"),
    *("_sample_size", "noise_weight_", "_noise_box", "_n_fixed", "_mean_log_likelihood"),
    *("_warm_up", "_mean_residuals"),
)


class FittedState(NamedTuple):
    """The attributes and warnings of a completed fit, before they are stored in an estimator."""

    attributes: dict[str, Any]
    pending_warnings: PendingWarnings


def list_parameter_attributes(family: CovarianceFamily) -> tuple[str, ...]:
    """Return the names of the four attributes that define a model of `family`."""
    return FACTOR_ATTRIBUTES[:4] if family.structure.is_low_rank else PARAMETER_ATTRIBUTES


def list_array_attributes(family: CovarianceFamily) -> tuple[str, ...]:
    """Return the names of the array attributes that every fit of `family` sets."""
    return FACTOR_ATTRIBUTES if family.structure.is_low_rank else ARRAY_ATTRIBUTES


def list_per_component_attributes(
    tied: bool, names: tuple[str, ...] = ARRAY_ATTRIBUTES
) -> tuple[str, ...]:
    """Return the attributes among `names` that have one entry per component."""
    return ("weights_", "means_", "shrinkage_") if tied else names


def _build_covariance_attributes(
    backend: Backend, family: CovarianceFamily, parameters: MixtureParameters
) -> dict[str, Array]:
    if family.structure.is_low_rank:
        arrays = family.to_public_arrays(
            canonicalize_loadings(backend, parameters.covariances), None
        )
        return dict(zip(FACTOR_ATTRIBUTES[2:4], arrays, strict=True))
    return {
        "covariances_": family.to_public_shape(
            parameters.structure.symmetrize(parameters.covariances)
        ),
        "precisions_": family.to_public_shape(
            parameters.structure.compute_precisions(parameters.precisions_cholesky)
        ),
        "precisions_cholesky_": family.to_public_shape(parameters.precisions_cholesky),
    }


def _count_uninformative_features(result: FitResult, m_step: VariationalMStep) -> int:
    """Count the features excluded from the fit.

    A Wishart distribution over all features has this many additional degrees of freedom.
    """
    return result.plan.data.n_features - m_step.n_independent_features


def _build_bayesian_attributes(result: FitResult, m_step: VariationalMStep) -> dict[str, Array]:
    backend = result.plan.backend
    posterior = m_step.compute_posterior(backend, result.run.state.statistics)
    pair = [posterior.concentration, posterior.tail_concentration]
    prior = m_step.family.to_public_shape(m_step.prior.covariance)
    return {
        "weight_concentration_": backend.xp.stack(pair, axis=1)
        if m_step.is_dirichlet_process
        else pair[0],
        "mean_precision_": posterior.mean_precision,
        "degrees_of_freedom_": posterior.degrees_of_freedom
        + _count_uninformative_features(result, m_step),
        "mean_prior_": m_step.prior.mean[:, 0, :],
        "covariance_prior_": prior if m_step.family.structure.is_tied else prior[:, 0, ...],
    }


def _add_bayesian_scalars(
    attribute_dicts: list[dict[str, Any]], result: FitResult, m_step: VariationalMStep
) -> None:
    """Add the scalar priors, and convert three attributes to scikit-learn's types, in place."""
    backend, structure = result.plan.backend, m_step.family.structure
    dof = m_step.prior.degrees_of_freedom + _count_uninformative_features(result, m_step)
    priors = backend.to_host(backend.xp.concat([m_step.prior.mean_precision, dof], axis=1)).tolist()
    for attributes, prior_values in zip(attribute_dicts, priors, strict=True):
        attributes.update(
            zip(PRIOR_SCALAR_ATTRIBUTES, (m_step.concentration, *prior_values), strict=True)
        )
        if m_step.is_dirichlet_process:
            pair = attributes["weight_concentration_"]
            attributes["weight_concentration_"] = (pair[0, :], pair[1, :])
        if structure.is_tied:
            attributes["degrees_of_freedom_"] = float(attributes["degrees_of_freedom_"][0])
        if structure.is_spherical:
            attributes["covariance_prior_"] = float(attributes["covariance_prior_"])


def _build_overflow_error(result: FitResult) -> ValueError:
    backend, dataset, parameters = (
        result.plan.backend,
        result.plan.data,
        result.run.state.parameters,
    )
    is_float32 = dataset.dtype == backend.xp.float32
    max_variances = backend.to_host(parameters.compute_variances(backend)).astype(float).max(axis=1)
    min_variances = 1 / backend.to_host(parameters.compute_precision_diagonals(backend)).astype(
        float
    ).max(axis=1)
    magnitudes = np.maximum(max_variances, 1 / min_variances)
    overflow_mask = ~(
        magnitudes < min(magnitudes.max(), np.finfo("f4" if is_float32 else "f8").max)
    )
    return build_overflow_error(
        dataset.source.format_column_name,
        overflow_mask,
        max_variances**0.25 * min_variances**0.25,
        is_float32,
    )


def _reorder_components(backend: Backend, values: Array, flat_order: Array) -> Array:
    flat = backend.xp.reshape(values, (-1, *values.shape[2:]))
    return backend.xp.reshape(backend.take(flat, flat_order), values.shape)


def _are_finite(backend: Backend, arrays: dict[str, Array]) -> Array:
    xp = backend.xp
    return xp.all(xp.stack([xp.all(xp.isfinite(array)) for array in arrays.values()]))


def build_n_fixed_attribute(settings: FitSettings, d: int) -> dict[str, int]:
    """Return the attribute that records how many parameters are fixed, if any are."""
    constraints = settings.get_extension(FixedParametersExtension)
    return {"_n_fixed": -constraints.count_parameters(settings, d)} if constraints else {}


def build_fitted_states(
    result: FitResult, settings: FitSettings, columns: list[list[str] | None] | None = None
) -> list[FittedState]:
    """Build one `FittedState` per dataset, with the components in their final order.

    `columns` has the column labels of each dataset of a batch, for the warnings.
    """
    order = compute_component_order(result)
    attribute_dicts = build_fitted_attributes(
        result, order, add_penalty_intensities(result, settings)
    )
    plan, run, _ = result
    attribute_dicts = [
        attributes | build_n_fixed_attribute(settings, plan.data.n_features)
        for attributes in attribute_dicts
    ]
    if settings.tol is not None and run.converged.any() and not plan.reports_total_bound:
        # As in scikit-learn, unaccelerated EM reports the bound from before its last M-step.
        scores = evaluate_bound(plan, run).tolist()
        attribute_dicts = [
            attributes | {"_mean_log_likelihood": s}
            for attributes, s in zip(attribute_dicts, scores, strict=True)
        ]
    return list(
        map(
            FittedState,
            attribute_dicts,
            collect_warnings(result, settings.max_iter, order, columns),
        )
    )


def _add_noise_attributes(attribute_dicts: list[dict[str, Any]], result: FitResult) -> None:
    backend, dataset, state = result.plan.backend, result.plan.data, result.run.state
    for attributes in attribute_dicts:
        attributes["noise_weight_"] = 0.0
    if (noise_box := get_noise_box(result.plan)) is None:
        return
    weights = backend.to_host(compute_noise_weights(backend, state.parameters)).tolist()
    centers, log_widths = (backend.to_host(array).astype(float) for array in noise_box)
    centers = centers if dataset.origin is None else centers + dataset.origin
    for attributes, weight, *box in zip(attribute_dicts, weights, centers, log_widths, strict=True):
        attributes.update(noise_weight_=weight, _noise_box=np.stack(box))


def build_fitted_attributes(
    result: FitResult, order: NumPyArray | None = None, shrinkage: Array | None = None
) -> list[dict[str, Any]]:
    """Build one dictionary of fitted attributes per dataset.

    `order` (g, k) permutes the components. `shrinkage` (g, k) overrides `result.shrinkage`.
    """
    plan, run, _ = result
    backend, dataset, family, m_step = plan.backend, plan.data, plan.family, plan.m_step
    input_backend, parameters = dataset.source.backend, run.state.parameters
    arrays = {
        "weights_": result.weights,
        "means_": parameters.means,
        **backend.jit_compile(_build_covariance_attributes)(backend, family, parameters),
        "shrinkage_": result.shrinkage if shrinkage is None else shrinkage,
    }
    if isinstance(m_step, VariationalMStep):
        arrays |= _build_bayesian_attributes(result, m_step)
    arrays = {name: backend.cast(values, dataset.dtype) for name, values in arrays.items()}
    if order is not None:
        flat_order = backend.from_host(
            (order + plan.k * np.arange(dataset.n_datasets)[:, None]).ravel()
        )
        for name in list_per_component_attributes(
            family.structure.is_tied, list_array_attributes(family)
        ):
            arrays[name] = backend.jit_compile(_reorder_components)(
                backend, arrays[name], flat_order
            )
    if not backend.to_host(backend.jit_compile(_are_finite)(backend, arrays)):
        raise _build_overflow_error(result)
    arrays = {
        name: move_array(values, input_backend, dataset.source.dtype)
        for name, values in arrays.items()
    }
    bound_scale = compute_bound_scale(plan)
    run_records = zip(
        (run.history * bound_scale[:, None]).tolist(),
        (run.bound * bound_scale).tolist(),
        run.converged.tolist(),
        (dataset.n_rows * dataset.mean_weight).tolist(),
        strict=True,
    )
    shared_attributes = {
        "n_features_in_": dataset.n_features,
        "device_": backend.name,
        "_family": family.code,
    }
    attribute_dicts = []
    with input_backend.apply_settings():
        for i, (history, bound, converged, total_weight) in enumerate(run_records):
            # Free each batched array at the last dataset, so a large model is never stored twice.
            get_batched_array = arrays.pop if i == dataset.n_datasets - 1 else arrays.__getitem__
            attributes = {
                name: input_backend.copy(get_batched_array(name)[i, ...]) for name in list(arrays)
            }
            if dataset.origin is not None:
                origin = move_array(dataset.origin[i], input_backend)
                attributes |= {
                    name: attributes[name] + origin
                    for name in ("means_", "mean_prior_")
                    if name in attributes
                }
            bounds = [value for value in history if value == value]
            attributes.update(
                shared_attributes, converged_=converged, n_iter_=len(bounds), lower_bound_=bound
            )
            attributes.update(
                lower_bounds_=bounds, _weight_seen=total_weight, _warming_up=0, _columns=None
            )
            attributes["_sample_size"] = float(dataset.sample_size[i])
            attribute_dicts.append(attributes)
    if isinstance(m_step, VariationalMStep):
        _add_bayesian_scalars(attribute_dicts, result, m_step)
    else:
        _add_noise_attributes(attribute_dicts, result)
    return attribute_dicts
