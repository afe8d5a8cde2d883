"""`bootstrap`: standard errors and intervals, from refitting a model to resamples of its rows."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import NUMPY, Array, Backend, NumPyArray, check_memory, get_backend, move_array
from .._columns import get_column_labels
from .._dataset.dataset import Dataset
from .._extensions.constraints.extension import FixedParametersExtension
from .._extensions.constraints.fixed import ParameterConstraints
from .._fit.fit import FitResult
from .._fit.settings import FitSettings
from .._inference.alignment import align_components, find_exchangeable_components
from .._inference.refit import fit_from_initial_parameters, get_refit_max_iter, refit_resamples
from .._inference.resampled_dataset import (
    build_resampled_dataset,
    collect_row_weights,
    draw_resample_weights,
)
from .._validation import derive_seed
from .base import open_progress_bar
from .capabilities import Feature
from .fit_warnings import DegenerateFitWarning, warn_caller
from .gaussian import GaussianMixture
from .inputs import build_source, open_dataset
from .resampling import (
    check_n_resamples,
    check_resampling_estimator,
    split_into_batches,
    warn_if_unconverged,
)
from .validation import check_component_labels, check_settings

_CPU_BATCH_ELEMENTS, _GPU_BATCH_ELEMENTS = 2**23, 2**26
"""Approximate maximum number of array elements in a batch of resamples."""
_ELEMENTS_PER_PARAMETER = 80
"""Array elements stored per parameter during a fit, mostly in the EM accelerator's history."""
_MAX_LOG_LIKELIHOOD_GAIN = 2.0
"""Warning threshold in total log-likelihood. Equals a shift of two standard errors."""


class Parameters(NamedTuple):
    """One value for each parameter of a mixture, in the shapes of the model's attributes."""

    weights: Array
    means: Array
    covariances: Array


@dataclass(frozen=True, repr=False, eq=False)
class BootstrapResult:
    """The result of `bootstrap`. Each attribute has `weights`, `means` and `covariances`.

    Attributes
    ----------
    standard_error : Parameters
        The standard deviation of each parameter over the resamples.
    resamples : Parameters
        The parameters of every refit, along a first axis of length `n_resamples`.
    """

    standard_error: Parameters
    resamples: Parameters

    def confidence_interval(self, level: float = 0.95) -> tuple[Parameters, Parameters]:
        """Return the lower and upper bounds of each parameter's percentile interval."""
        if not (isinstance(level, numbers.Real) and 0 < level < 1):
            raise ValueError(f"level must lie between 0 and 1, such as 0.95. Got {level!r}.")
        tail_probability, n_resamples = (1 - float(level)) / 2, self.resamples.weights.shape[0]
        if (n_resamples + 1) * tail_probability < 1 - 1e-9:
            warn_caller(
                f"n_resamples={n_resamples} is too small for level={level:g}, so the interval is "
                f"the range of the resamples. Use n_resamples={round(1 / tail_probability) - 1} "
                "or more.",
                UserWarning,
            )

        def compute_quantile(values: Array, q: float) -> Array:
            # Of 999 resamples, this takes the 25th and the 975th for a level of 0.95.
            quantiles = np.quantile(
                move_array(values, NUMPY, np.float64), q, axis=0, method="weibull"
            )
            return move_array(quantiles, get_backend(values), values.dtype)

        low, high = (
            Parameters(*(compute_quantile(values, q) for values in self.resamples))
            for q in (tail_probability, 1 - tail_probability)
        )
        return low, high

    def __repr__(self) -> str:
        n_resamples, k, d = self.resamples.means.shape
        return f"BootstrapResult(n_resamples={n_resamples}, n_components={k}, n_features={d})"


def bootstrap(
    model: Any,
    X: Any,
    n_resamples: int = 999,
    random_state: Any = None,
    *,
    sample_weight: Any = None,
    labels: Any = None,
    verbose: int | None = None,
) -> BootstrapResult:
    """Standard errors and confidence intervals for a fitted mixture's parameters.

    Rows are drawn with replacement, and EM is warm-started from `model` on each resample. It
    always runs to convergence, regardless of the model's `tol` and `max_iter`: stopping early would
    underestimate the errors. Each refit's components are then matched to the model's.

    Parameters
    ----------
    model : GaussianMixture or GaussianMixtureSearch
        Fitted to `X`. It is not changed. For a search, the selected model is treated as fixed.
    X : array of shape (n, d)
        From NumPy, Torch, CuPy or JAX, or a data frame. It is not copied.
    n_resamples : int, default=999
    random_state : int, RandomState or Generator, optional
        Seeds the resampling. None follows `np.random.seed`.
    sample_weight : array of shape (n,), optional
        As passed to `fit`. Whole numbers are counts: a row of weight 2 is two observations, which
        are drawn separately. With any other weights, rows are drawn uniformly and keep their
        weights. A histogram requires counts.
    labels : array of shape (n,), optional
        As passed to `fit`. A row that is drawn keeps its label.
    verbose : int, optional
        Show a progress bar. None follows the model's `verbose`.

    Returns
    -------
    BootstrapResult
        With `standard_error`, `confidence_interval(level=0.95)` and `resamples`. Their `weights`,
        `means` and `covariances` are in the library and on the device of `X`.

    Examples
    --------
    >>> import numpy as np
    >>> from gmm_xp import GaussianMixture, bootstrap
    >>> X = np.random.default_rng(0).normal([[0.0], [8.0]] * 100)
    >>> result = bootstrap(GaussianMixture(2, random_state=0).fit(X), X, random_state=0)
    >>> result.standard_error.means.round(1)
    array([[0.1],
           [0.1]])
    >>> low, high = result.confidence_interval()
    >>> low.weights.round(1), high.weights.round(1)
    (array([0.4, 0.4]), array([0.6, 0.6]))
    """
    estimator = check_resampling_estimator(Feature.BOOTSTRAP, model, X)
    check_n_resamples(n_resamples, 2)
    verbose = model.verbose if verbose is None else verbose
    check_settings(estimator, verbose=verbose)
    rng = np.random.default_rng(derive_seed(random_state))
    matrix = estimator._check_features(X)
    source, (n, d) = build_source(matrix, get_column_labels(X)), matrix.shape
    settings = _build_refit_settings(
        estimator._align_parameters(estimator._get_column_names(X)), source.backend, d
    )
    k, family, constraints = (
        settings.k,
        settings.family,
        settings.get_extension(FixedParametersExtension),
    )
    known_labels, labeled_components = check_component_labels(
        labels, "labels", n, k, "an unknown component"
    )
    known_labels, allowed_matches = (
        known_labels if labeled_components.size else None,
        find_exchangeable_components(
            k, constraints.fixed if constraints else ParameterConstraints(), labeled_components
        ),
    )
    shapes = (k,), (k, d), family.get_covariance_shape(k, d)
    required_bytes = 24 * int(n_resamples) * sum(int(np.prod(shape)) for shape in shapes)
    check_memory(NUMPY, required_bytes, f"Storing {n_resamples:,} resamples", "Reduce n_resamples.")
    resampled_parameters = Parameters(*(np.empty((n_resamples, *shape)) for shape in shapes))
    converged, degenerate = np.zeros((2, n_resamples), bool)
    with (
        open_dataset(
            matrix, source, estimator._build_options(), sample_weight, labels=known_labels
        ) as dataset,
        open_progress_bar(verbose, "Resamples", total=n_resamples) as progress_bar,
    ):
        if dataset.is_histogram and not dataset.has_count_weights:
            raise ValueError(
                "The rows of X are the bins of a histogram, but sample_weight is not whole "
                "numbers, so the number of observations is unknown. Pass the count of each bin."
            )
        row_weights = collect_row_weights(dataset)
        reference_fit = fit_from_initial_parameters(dataset, settings)
        _warn_if_not_at_maximum(reference_fit)
        dataset = (
            reference_fit.plan.data
        )  # includes the bounding box of the noise component, if any
        for batch in split_into_batches(n_resamples, _compute_batch_size(dataset, settings, n)):
            weights = draw_resample_weights(rng, dataset, row_weights, len(batch))
            result = refit_resamples(
                reference_fit,
                build_resampled_dataset(dataset, dataset.backend.from_host(weights)),
                settings,
            )
            for output, values in zip(
                resampled_parameters,
                _align_parameters(result, reference_fit, allowed_matches),
                strict=True,
            ):
                output[batch] = values
            assert result.diagnosis is not None
            converged[batch], degenerate[batch] = result.run.converged, result.diagnosis.degenerate
            if progress_bar is not None:
                progress_bar.update(len(batch))
    _warn_if_degenerate(degenerate)
    warn_if_unconverged(converged, get_refit_max_iter(settings), "Raise the model's max_iter.")
    return BootstrapResult(
        Parameters(
            *(
                move_array(v.std(axis=0, ddof=1), source.backend, source.dtype)
                for v in resampled_parameters
            )
        ),
        Parameters(*(move_array(v, source.backend, source.dtype) for v in resampled_parameters)),
    )


def _build_refit_settings(model: GaussianMixture, input_backend: Backend, d: int) -> FitSettings:
    """Build the settings of a fit that is warm-started from `model`."""
    fitted_configuration = (
        model.mixture_.n_components,
        model._get_fitted_family().code,
        "_noise_box" in vars(model),
    )
    settings = model._build_settings(input_backend, d, seed=0)
    if fitted_configuration != (settings.k, settings.family.code, bool(model.noise)):
        raise ValueError(
            "n_components, covariance_type or noise has changed since the fit, which used "
            f"{fitted_configuration}. Fit the model again."
        )
    return model._apply_warm_start(settings)


def _compute_batch_size(dataset: Dataset, settings: FitSettings, n: int) -> int:
    """Compute the number of resamples per batch.

    Each resample stores copies of its row counts, its EM state, and its slice of a block of rows.
    """
    k, d = settings.k, dataset.n_features
    n_parameters = k * d * (d + 1 if settings.family.structure.is_dense else 2)
    n_elements = (
        4 * n + _ELEMENTS_PER_PARAMETER * n_parameters + k * k * d + 2 * min(n, 256) * (k + d + 3)
    )
    return (_CPU_BATCH_ELEMENTS if dataset.backend.is_cpu else _GPU_BATCH_ELEMENTS) // n_elements


def _align_parameters(
    result: FitResult, reference_fit: FitResult, allowed_matches: NumPyArray
) -> Parameters:
    """Return the parameters as NumPy arrays, in the component order of `reference_fit`."""
    backend, dataset, family = result.plan.backend, result.plan.data, result.plan.family
    parameters = result.run.state.parameters
    order = align_components(
        backend, reference_fit.run.state.parameters, parameters, allowed_matches
    )
    covariances = family.to_public_shape(parameters.structure.symmetrize(parameters.covariances))
    weights, means, covariances = map(
        backend.to_host, (result.weights, parameters.means, covariances)
    )
    if dataset.origin is not None:
        means = means + dataset.origin
    index = np.arange(len(order))[:, None], order
    tied = family.structure.is_tied
    return Parameters(weights[index], means[index], covariances if tied else covariances[index])


def _warn_if_not_at_maximum(reference_fit: FitResult) -> None:
    run, dataset = reference_fit.run, reference_fit.plan.data
    gain = float((run.bound[0] - run.history[0, 0]) * dataset.sample_size[0])
    if gain > _MAX_LOG_LIKELIHOOD_GAIN:
        warn_caller(
            "The model is not at a maximum for these rows: EM increases the total log-likelihood "
            f"by {gain:.3g}, and the resamples are centered on that improved fit. Pass the X, "
            "sample_weight and labels that were passed to fit, or refit with a smaller tol.",
            UserWarning,
        )


def _warn_if_degenerate(degenerate: NumPyArray) -> None:
    if degenerate.mean() >= 0.01:
        warn_caller(
            f"In {degenerate.sum()} of {degenerate.size} resamples a component is a point mass, "
            "rank-deficient or empty. These resamples are included, but the standard errors of "
            "that component are unreliable. Reduce n_components, or use a covariance_type with "
            "fewer parameters.",
            DegenerateFitWarning,
        )
