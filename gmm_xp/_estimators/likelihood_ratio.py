"""`likelihood_ratio_test`: k components against k + 1, by parametric bootstrap."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from .._backend import (
    NUMPY,
    Array,
    NumPyArray,
    ThreadPoolContext,
    as_matrix,
    check_memory,
    move_array,
)
from .._columns import get_column_labels
from .._dataset.blocks import Block
from .._dataset.dataset import Dataset, compute_column_statistics
from .._dataset.rows import ArrayRows
from .._dataset.sampling import MIN_SAMPLE_ROWS
from .._distribution.sampling import ColoringTransform
from .._em.safeguards import compute_expectation
from .._extensions.missing.extension import attach_missing_values
from .._fit.component_order import compute_component_order
from .._fit.fit import FitResult, fit_mixtures
from .._fit.settings import FitSettings
from .._inference.resampled_dataset import get_resample_size
from .._initialization.budget import MAX_CANDIDATES
from .._model.pytree import tree_map
from .._preprocessing.collinearity import find_linear_relations
from .._validation import derive_seed, to_finite_array
from .base import open_progress_bar
from .capabilities import Feature
from .fit_warnings import collect_warnings, warn_caller
from .gaussian import GaussianMixture
from .inputs import build_source, open_dataset
from .resampling import (
    check_n_resamples,
    check_resampling_estimator,
    split_into_batches,
    warn_if_unconverged,
)
from .validation import check_settings

_CPU_BATCH_ELEMENTS, _GPU_BATCH_ELEMENTS = 2**23, 2**25
"""Approximate maximum number of array elements in the concurrent batches of all threads."""
_MAX_THREADS = 4
"""With more threads, the batches are so small that Python overhead dominates."""
_INIT_PARAMETERS = ("weights_init", "means_init", "precisions_init")
"""Parameters that are specific to k components, and so cannot apply to k + 1."""


@dataclass(frozen=True, eq=False)
class LikelihoodRatioResult:
    """The result of `likelihood_ratio_test`.

    Attributes
    ----------
    statistic : float
        Twice the gain in total log-likelihood from one more component.
    pvalue : float
        (1 + the simulated statistics that are at least as large) / (1 + `n_resamples`).
    null_distribution : array of shape (n_resamples,)
        The simulated statistics.
    """

    statistic: float
    pvalue: float
    null_distribution: Array = field(repr=False)


def likelihood_ratio_test(
    estimator: Any,
    X: Any,
    n_resamples: int = 999,
    random_state: Any = None,
    *,
    sample_weight: Any = None,
    verbose: int | None = None,
) -> LikelihoodRatioResult:
    """Test the estimator's k components against k + 1. A small p-value favors more than k.

    Between mixtures the likelihood ratio has no χ² distribution, so its distribution is simulated
    (McLachlan 1987). Both models are fitted to `X`, and then in the same way to datasets sampled
    from the k-component fit.

    Parameters
    ----------
    estimator : GaussianMixture or GaussianMixtureSearch
        Only its settings are used, and it is not changed. A search must be fitted, and its best
        model is used. `noise`, `fixed` and the `*_init` arrays are not supported.
    X : array of shape (n, d)
        From NumPy, Torch, CuPy or JAX, or a data frame. With `missing="marginalize"`, each
        simulated dataset has the same missing entries as `X`.
    n_resamples : int, default=999
        The minimum p-value is 1 / (`n_resamples` + 1).
    random_state : int, RandomState or Generator, optional
        Seeds the simulation, and the initialization unless the estimator has a `random_state`.
    sample_weight : array of shape (n,), optional
        Integer frequency weights: how often each row was observed.
    verbose : int, optional
        Show a progress bar. None follows the estimator's `verbose`.

    Returns
    -------
    LikelihoodRatioResult
        With `statistic` and `pvalue` as floats, and the simulated statistics as
        `null_distribution`, in the library and on the device of `X`.

    Examples
    --------
    >>> import numpy as np
    >>> from gmm_xp import GaussianMixture, likelihood_ratio_test
    >>> X = np.random.default_rng(0).normal([[0.0], [5.0]] * 100)
    >>> likelihood_ratio_test(GaussianMixture(1), X, n_resamples=99, random_state=0).pvalue
    0.01
    """
    model = check_resampling_estimator(Feature.LIKELIHOOD_RATIO_TEST, estimator, X)
    check_n_resamples(n_resamples, 1)
    verbose = estimator.verbose if verbose is None else verbose
    check_settings(model, verbose=verbose)
    _check_no_init_parameters(model)
    seed, matrix = derive_seed(random_state), as_matrix(X)
    source = build_source(matrix, get_column_labels(X))
    alternative_model = clone(model).set_params(n_components=model.n_components + 1)
    fit_seed = seed if alternative_model.random_state is None else None
    settings = alternative_model._build_settings(source.backend, matrix.shape[1], fit_seed)
    with (
        open_dataset(matrix, source, model._build_options(), sample_weight) as dataset,
        open_progress_bar(verbose, "Resamples", total=n_resamples) as progress_bar,
    ):
        if not dataset.has_count_weights:
            raise ValueError(
                "likelihood_ratio_test requires a sample_weight of whole numbers (counts), "
                "because survey weights do not define a sampling distribution."
            )
        # A row of weight 2 must count as two, as it does in the simulated data sets.
        dataset = replace(dataset, n_effective=dataset.sample_size)
        observed = _fit_nested_models(dataset, settings)
        _emit_fit_warnings(observed, settings)
        null_model = _NullModel.from_result(
            observed.null_fit, _build_missing_mask(dataset, matrix, sample_weight)
        )
        simulated, converged = _simulate_null_distribution(
            null_model, dataset, settings, int(n_resamples), seed, progress_bar
        )
    warn_if_unconverged(
        converged | (settings.max_iter == 0), settings.max_iter, "Increase max_iter."
    )
    statistic = float(observed.statistics[0])
    pvalue = (1 + int((simulated >= statistic).sum())) / (1 + int(n_resamples))
    return LikelihoodRatioResult(
        statistic, pvalue, move_array(simulated, source.backend, source.dtype)
    )


def _check_no_init_parameters(model: GaussianMixture) -> None:
    for name in _INIT_PARAMETERS:
        if getattr(model, name) is not None:
            raise ValueError(
                f"likelihood_ratio_test does not support an estimator with {name}, which cannot "
                f"apply to both k and k + 1 components. Set {name}=None."
            )


class _NestedFits(NamedTuple):
    null_fit: FitResult
    alternative_fit: FitResult
    statistics: NumPyArray
    """The likelihood ratio statistics, shape (g,)."""


def _fit_nested_models(dataset: Dataset, settings: FitSettings) -> _NestedFits:
    """Fit each dataset with `settings.k` (alternative) and `settings.k - 1` (null) components."""
    alternative_fit = fit_mixtures(dataset, settings)
    null_fit = fit_mixtures(dataset, settings._replace(k=settings.k - 1))
    null_log_likelihood, alternative_log_likelihood = (
        compute_expectation(r.plan, r.run).log_likelihood for r in (null_fit, alternative_fit)
    )
    gains = (
        dataset.backend.to_host(alternative_log_likelihood - null_log_likelihood).astype(float)
        * dataset.mean_weight
    )
    # The models are nested, so a negative gain can only come from a suboptimal fit.
    return _NestedFits(null_fit, alternative_fit, 2 * gains.clip(min=0))


def _emit_fit_warnings(observed: _NestedFits, settings: FitSettings) -> None:
    for result in (observed.null_fit, observed.alternative_fit):
        order = compute_component_order(result)
        for category, message in collect_warnings(result, settings.max_iter, order)[0]:
            warn_caller(f"With {result.plan.k} component(s): {message}", category)


def _build_missing_mask(dataset: Dataset, X: Array, sample_weight: Any) -> NumPyArray | None:
    """Return the mask of missing entries, with one row per observation that is not all NaN."""
    if not dataset.has_missing:
        return None
    with dataset.source.backend.apply_settings():
        missing_mask = dataset.source.backend.to_host(X != X)
    if sample_weight is not None:
        counts = to_finite_array(sample_weight, "sample_weight").round().astype(int)
        missing_mask = missing_mask.repeat(counts, axis=0)
    return missing_mask[~missing_mask.all(axis=1)]


class _NullModel(NamedTuple):
    """The null model in NumPy arrays: the k-component fit, centered at the origin."""

    weights: NumPyArray
    sampling_transform: ColoringTransform
    n: int
    missing_mask: NumPyArray | None
    """Shape (n, d)."""
    collinearity_matrix: NumPyArray | None
    """Shape (d, d). Restores exact collinearity of redundant columns, where the fit has a ridge."""

    @classmethod
    def from_result(cls, result: FitResult, missing_mask: NumPyArray | None) -> "_NullModel":
        backend, dataset, parameters = (
            result.plan.backend,
            result.plan.data,
            result.run.state.parameters,
        )
        parameters = parameters._replace(means=parameters.means - dataset.center[:, None, :])
        parameters = tree_map(lambda array: move_array(array, NUMPY, np.float64), parameters)
        is_nonconstant = backend.to_host(dataset.variances)[0] > 0  # keep constant columns constant
        sampling_transform = tree_map(
            lambda array: array * is_nonconstant,
            ColoringTransform.from_parameters(NUMPY, parameters, np.float64),
        )
        weights, n = np.exp(parameters.log_weights[0]), get_resample_size(dataset)
        check_memory(NUMPY, 32 * n * dataset.n_features, f"Drawing {n:,} rows", "Use fewer rows.")
        redundancy = find_linear_relations(dataset)[0] if parameters.structure.is_dense else None
        collinearity_matrix = None if redundancy is None else redundancy.slopes
        return cls(
            weights / weights.sum(), sampling_transform, n, missing_mask, collinearity_matrix
        )

    def sample_datasets(self, seed: int, batch: range) -> NumPyArray:
        """Sample datasets (g, n, d), each with its own seed.

        The result therefore depends neither on the batch size nor on the number of threads.
        """
        d = self.sampling_transform.means.shape[-1]
        x, uniform = np.empty((len(batch), self.n, d)), np.empty((len(batch), self.n))
        for batch_index, i in enumerate(batch):
            rng = np.random.default_rng((seed, 1 + i))
            rng.standard_normal(out=x[batch_index])
            rng.random(out=uniform[batch_index])
        component_labels = self.weights.cumsum()[:-1].searchsorted(uniform)
        for j in range(self.weights.size):
            mask = component_labels == j
            x[mask] = self.sampling_transform.transform_normals(
                NUMPY, x[mask][None], np.array([j])
            )[0]
        if self.collinearity_matrix is not None:
            x = x @ self.collinearity_matrix
        if self.missing_mask is not None:
            x[:, self.missing_mask] = np.nan
        return x


def _compute_batch_size(dataset: Dataset, settings: FitSettings, n: int, n_resamples: int) -> int:
    """Compute the number of datasets per batch, which is 1 if `fit` cannot batch them."""
    if n > MIN_SAMPLE_ROWS or dataset.has_missing or not settings.supports_batches:
        return 1
    d = dataset.n_features
    n_init = settings.n_init or MAX_CANDIDATES
    n_elements = settings.estimate_working_size(n, d, n_init)
    max_batch_size = (
        _CPU_BATCH_ELEMENTS if dataset.backend.is_cpu else _GPU_BATCH_ELEMENTS
    ) // n_elements
    return -(
        -min(max_batch_size, n_resamples) // min(dataset.rows.thread_pool.n_threads, _MAX_THREADS)
    )


def _simulate_null_distribution(
    null_model: _NullModel,
    dataset: Dataset,
    settings: FitSettings,
    n_resamples: int,
    seed: int,
    progress_bar: Any,
) -> tuple[NumPyArray, NumPyArray]:
    """Simulate `n_resamples` datasets with the shape of `dataset`, and fit both models to each.

    Return the likelihood ratio statistics, and whether both fits converged for each dataset.
    """
    backend, thread_pool = dataset.backend, dataset.rows.thread_pool
    statistics, converged = np.empty(n_resamples), np.empty(n_resamples, bool)

    def simulate_batch(batch: range, batch_thread_pool: ThreadPoolContext) -> None:
        rows = ArrayRows(
            batch_thread_pool,
            Block(backend.from_host(null_model.sample_datasets(seed, batch), dataset.dtype)),
        )
        source = dataset.source._replace(backend=backend, dtype=dataset.dtype)
        simulated = compute_column_statistics(
            rows, (len(batch), dataset.n_features), source, False, None
        )
        nested_fits = _fit_nested_models(attach_missing_values(simulated), settings)
        statistics[batch] = nested_fits.statistics
        converged[batch] = (
            nested_fits.null_fit.run.converged & nested_fits.alternative_fit.run.converged
        )
        if progress_bar is not None:
            progress_bar.update(len(batch))

    def run_worker(worker_batches: Iterable[range]) -> None:
        with ThreadPoolContext(backend, 1) as single_thread_pool:
            for batch in worker_batches:
                simulate_batch(batch, single_thread_pool)

    all_batches = split_into_batches(
        n_resamples, _compute_batch_size(dataset, settings, null_model.n, n_resamples)
    )
    if null_model.n > MIN_SAMPLE_ROWS:  # a single dataset already uses all threads
        for batch_range in all_batches:
            simulate_batch(batch_range, thread_pool)
    else:
        thread_pool.map_partitions(run_worker, all_batches, _MAX_THREADS)
    return statistics, converged
