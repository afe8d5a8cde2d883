"""The E-step of a fitted model: its sufficient statistics for a dataset."""

import math
from dataclasses import dataclass
from typing import Any, Self

from .._backend import (
    Array,
    Backend,
    DType,
    ThreadPoolContext,
    TracingBackend,
    find_tracing_backend,
    get_backend,
    move_array,
    register_pytree,
    resolve_compute_backend,
)
from .._dataset.blocks import Block, Call, build_design_matrix
from .._dataset.dataset import compute_second_moments
from .._dataset.row_source import Rows
from .._dataset.validation import has_missing
from .._kernels.base import compute_weighted_sums
from .._kernels.e_step import (
    EStepResult,
    accumulate_statistics,
    compute_softmax_terms,
    finalize_e_step,
    get_min_exponent,
)
from .._kernels.expanded import TiedKernel
from .._kernels.selection import KernelConfig, compute_rounding_tolerance, estimate_cancellation
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import tree_map
from .._model.structure import DIAGONAL
from .densities import compute_scaled_joint
from .evaluator import Evaluator
from .outputs import evaluate_log_joint
from .parameters import DistributionParameters
from .predictor import Predictor, RuntimeOptions


@dataclass(frozen=True, repr=False, eq=False)
class Statistics:
    """Per-component sufficient statistics of a dataset, weighted by the responsibilities.

    The statistics of two datasets add, with `+` or `sum`, to exactly those of their union.
    """

    _sufficient_statistics: SufficientStatistics
    """Batch size 1, in the accumulation dtype so that long sums keep their precision."""
    _dtype: DType
    log_likelihood: Any
    """Summed over the rows: a float, or a 0-d array if autodiff or a compiler traces it."""

    def __post_init__(self) -> None:
        register_pytree(type(self))

    def _flatten(self) -> tuple[tuple[SufficientStatistics, Any], DType]:
        return (self._sufficient_statistics, self.log_likelihood), self._dtype

    @classmethod
    def _unflatten(cls, dtype: DType, children: tuple[SufficientStatistics, Any]) -> Self:
        return cls(children[0], dtype, children[1])

    def _export_array(self, values: Array) -> Array:
        backend = find_tracing_backend(values) or get_backend(values)
        with backend.apply_settings():
            return backend.copy(backend.cast(values[0, ...], self._dtype))

    @property
    def counts(self) -> Array:
        """(k,): each component's sum of responsibilities, times the sample weights if given."""
        return self._export_array(self._sufficient_statistics.counts)

    @property
    def means(self) -> Array:
        """(k, d): the weighted means. A component with a count of 0 keeps the model's mean."""
        return self._export_array(self._sufficient_statistics.means)

    @property
    def scatter(self) -> Array:
        """The weighted sums of squares about those means, in the shape of the covariances.

        Divided by the counts, or for "tied" by their total, it gives the covariances of an M-step.
        For "factor" it is the diagonal, (k, d).
        """
        structure, _, _, scatter = self._sufficient_statistics
        backend = find_tracing_backend(scatter) or get_backend(scatter)
        with backend.apply_settings():
            if structure.is_spherical:
                scatter = backend.xp.mean(scatter, axis=-1)
            return self._export_array(scatter[:, 0, ...] if structure.is_tied else scatter)

    def __repr__(self) -> str:
        _, k, d = self._sufficient_statistics.means.shape
        covariance_type = self._sufficient_statistics.structure.name
        return f"Statistics(n_components={k}, n_features={d}, covariance_type={covariance_type!r})"

    def __add__(self, other: "Statistics") -> "Statistics":
        if not isinstance(other, Statistics):
            return NotImplemented
        if repr(self) != repr(other):
            raise ValueError(
                "Statistics must have one shape (n_components, n_features and covariance_type) "
                f"to be added, got {self} and {other}."
            )
        operands = self._sufficient_statistics, other._sufficient_statistics
        tracing = find_tracing_backend(*(operand.counts for operand in operands))
        backend = tracing or get_backend(operands[0].counts)

        def convert_array(array: Array) -> Array:
            if tracing is None:
                return move_array(array, backend, backend.accumulation_dtype)
            return tracing.cast(
                tracing.convert_input(array, "A statistic"), tracing.accumulation_dtype
            )

        with backend.apply_settings():
            first, second = (tree_map(convert_array, operand) for operand in operands)
            stats = first.merge_with(backend, second)
        # A traced operand determines the library of the result.
        is_same_library = tracing is None or tracing.is_native_array(operands[0].counts)
        dtype = self._dtype if is_same_library else other._dtype
        return Statistics(stats, dtype, self.log_likelihood + other.log_likelihood)

    def __radd__(self, other: int) -> "Statistics":
        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented


def _run_e_step(
    evaluator: Evaluator, rows: Rows, kernel_config: KernelConfig, origins: Array | None = None
) -> EStepResult:
    """Run one E-step. A centered kernel accumulates about `origins`, if given, not the means."""
    backend, model, center, noise = (
        evaluator.backend,
        evaluator.model,
        evaluator.center,
        evaluator.noise,
    )
    kernel = (
        evaluator.get_kernel(kernel_config)
        if origins is None
        else kernel_config.build_kernel(backend, model, center, origins)
    )
    call = Call(accumulate_statistics, (kernel, (noise,) if noise else ()))
    sums = rows.reduce(evaluator.build_task(kernel_config, call)._replace(cache_key=None))
    if sums is None:
        raise ValueError("X is empty: it has 0 sample(s). Pass at least one row.")
    total_second_moments = (
        compute_second_moments(rows, center) if kernel_config.kernel is TiedKernel else None
    )
    origins = _get_origins(evaluator, kernel_config) if origins is None else origins
    return backend.jit_compile(finalize_e_step)(
        backend, kernel, tuple(sums[bool(noise) :]), model, origins, total_second_moments
    )


def _get_origins(evaluator: Evaluator, kernel_config: KernelConfig) -> Array:
    kernel_origins = kernel_config.get_origins(evaluator.model)
    return evaluator.center[:, None, :] if kernel_origins is None else kernel_origins


def _remove_rounding_artifacts(
    backend: Backend,
    stats: SufficientStatistics,
    model: MixtureParameters,
    min_responsibility: float,
) -> SufficientStatistics:
    """Zero the counts due only to `min_responsibility`, and variances that rounded below 0."""
    xp = backend.xp
    # For factor analysis, only the diagonal of the scatter is additive.
    structure, counts, means, scatter = stats.to_additive(backend)
    is_nonempty = counts > (2 * min_responsibility) * xp.sum(counts)
    if not structure.is_dense:
        scatter = xp.where(is_nonempty[..., None] & (scatter > 0), scatter, 0.0)
    elif not structure.is_tied:
        scatter = xp.where(structure.expand_scalars(is_nonempty), scatter, 0.0)
    means = xp.where(is_nonempty[..., None], means, model.means)
    return SufficientStatistics(
        structure, xp.where(is_nonempty, counts, 0.0), means, structure.symmetrize(scatter)
    )


def _accumulate_first_moments(
    backend: Backend, block: Block, kernel: Any, prepare: Call, center: Array, dtype: DType
) -> tuple[Array, Array]:
    """Return a checksum, finite if the rows are, and per-component sums of (1, x − center)."""
    (prepared_block,) = prepare.function(backend, block, *prepare.args)
    joint, max_log_joint, totals = compute_softmax_terms(
        backend, evaluate_log_joint(backend, kernel, prepared_block)[0]
    )
    weights = prepared_block.per_row.weights
    scale = totals**-1 if weights is None else weights / totals
    rows = build_design_matrix(backend, block.x, backend.cast(center, dtype), dtype)
    return backend.xp.sum(max_log_joint), compute_weighted_sums(backend, rows, joint, scale)


def _compute_counts_and_means(evaluator: Evaluator, rows: Rows) -> SufficientStatistics | None:
    """Compute counts and means with a scatter of 0, which halves the accumulation work.

    Returns None if the rows require `_compute_accurate_statistics`.
    """
    backend, model, kernel_config = (
        evaluator.backend,
        evaluator.model,
        evaluator.select_fast_config(many_rows=True),
    )
    # These sums are about one center, and their error grows with a mean's distance from it.
    error = backend.get_epsilon(kernel_config.dtype) * math.sqrt(evaluator.cancellation)
    if not error <= compute_rounding_tolerance(backend, evaluator.dtype, 1):
        return None
    task = evaluator.build_task(kernel_config, Call(_accumulate_first_moments))
    args = (
        evaluator.get_kernel_with_noise(kernel_config),
        task.prepare,
        evaluator.center,
        kernel_config.dtype,
    )
    reduced = rows.reduce(
        task._replace(run=Call(_accumulate_first_moments, args), prepare=None, cache_key=None)
    )
    if reduced is None or not math.isfinite(backend.to_host(reduced[0])):
        return None
    sums = reduced[1][:, : model.means.shape[1], :]  # drop the noise component
    counts = sums[..., 0]
    means = evaluator.center[:, None, :] + sums[..., 1:] / counts[..., None]
    stats = SufficientStatistics(DIAGONAL, counts, means, backend.full(means.shape, 0.0))
    return backend.jit_compile(_remove_rounding_artifacts)(
        backend, stats, model, 2.0 ** get_min_exponent(backend, kernel_config.dtype)
    )


def _compute_accurate_statistics(
    evaluator: Evaluator, rows: Rows, nan_advice: str | None
) -> tuple[SufficientStatistics, float]:
    """Use the fast kernel, or a stable one if values are missing or rows are far from the model."""
    backend, model = evaluator.backend, evaluator.model
    d = model.means.shape[-1]

    def run_kernel(
        rows: Rows, kernel_config: KernelConfig
    ) -> tuple[SufficientStatistics, float, float]:
        """Also estimate the scatter's rounding error, relative to the model's covariances."""
        stats, log_likelihood, *_ = _run_e_step(evaluator, rows, kernel_config)
        cleaned_stats = backend.jit_compile(_remove_rounding_artifacts)(
            backend, stats, model, 2.0 ** get_min_exponent(backend, kernel_config.dtype)
        )
        offsets = cleaned_stats.means - _get_origins(evaluator, kernel_config)
        cancellation_factor = estimate_cancellation(
            backend, model.compute_precision_diagonals(backend), 0.0, offsets
        )
        total_log_likelihood, error = backend.to_host(
            backend.xp.concat([log_likelihood, cancellation_factor])
        ).tolist()
        return cleaned_stats, total_log_likelihood, backend.get_epsilon(kernel_config.dtype) * error

    has_missing_values = False
    stats, total_log_likelihood, error = run_kernel(
        rows, evaluator.select_fast_config(many_rows=True)
    )
    if not math.isfinite(total_log_likelihood):
        if has_missing_values := has_missing(rows, d, nan_advice):
            rows = evaluator.skip_all_missing_rows(rows)
        stats, total_log_likelihood, error = run_kernel(
            rows, evaluator.select_stable_config(has_missing_values)
        )
    if not math.isfinite(total_log_likelihood):
        raise ValueError("X has a row so far from every component that its distance overflows.")
    if error > 4 * compute_rounding_tolerance(backend, evaluator.dtype, d):
        # Accumulate again about the new means, which avoids the cancellation.
        stats, log_likelihoods, *_ = _run_e_step(
            evaluator, rows, evaluator.select_stable_config(has_missing_values), stats.means
        )
        stats = backend.jit_compile(_remove_rounding_artifacts)(
            backend, stats, model, 2.0 ** get_min_exponent(backend, backend.accumulation_dtype)
        )
        total_log_likelihood = float(backend.to_host(log_likelihoods)[0])
    return stats, total_log_likelihood


def compute_mixture_statistics(
    predictor: Predictor,
    X: Array,
    weights: Array | None,
    options: RuntimeOptions,
    include_scatter: bool = True,
) -> Statistics:
    """Compute the statistics on the backend of `X`. The noise component's share is not counted.

    With `include_scatter=False`, only the counts and means are valid.
    """
    input_backend = get_backend(X)
    with ThreadPoolContext(
        resolve_compute_backend(options.device, input_backend), options.n_jobs
    ) as thread_pool:
        mean_weight = 1.0
        rows, evaluator, origin = predictor.prepare_rows(thread_pool, options.device, X, weights)
        if weights is not None:
            rows, mean_weight = evaluator.normalize_weights(rows)
        stats, log_likelihood = (
            None if include_scatter else _compute_counts_and_means(evaluator, rows),
            math.nan,
        )
        if stats is None:
            stats, log_likelihood = _compute_accurate_statistics(
                evaluator, rows, options.nan_advice
            )
    with input_backend.apply_settings():
        stats = tree_map(
            lambda array: move_array(array, input_backend, input_backend.accumulation_dtype), stats
        )
        if weights is not None:
            stats = stats.scale_weights(input_backend.full((1,), mean_weight))
        if origin is not None:
            stats = stats._replace(means=stats.means + origin)
    return Statistics(stats, input_backend.get_result_dtype(X), mean_weight * log_likelihood)


def compute_traced_statistics(
    backend: TracingBackend, model: DistributionParameters, X: Array, weights: Array | None
) -> Statistics:
    """Compute differentiable statistics of rows `X` (n, d), using n × k × d elements of memory."""
    xp, structure, dtype = (
        backend.xp,
        model.structure.additive_structure,
        backend.get_result_dtype(X),
    )
    X = backend.cast(X, backend.accumulation_dtype)
    weights = xp.ones_like(X[:, 0]) if weights is None else backend.cast(weights, X.dtype)
    # As in the untraced call, a row with a weight of 0 may hold NaN or infinity.
    X = xp.where((weights == 0)[:, None] & ~xp.isfinite(X), xp.zeros_like(X), X)
    joint, shift = compute_scaled_joint(backend, model, X)
    totals = xp.sum(joint, axis=1)
    responsibilities = joint.mT * (weights / totals)
    counts = xp.sum(responsibilities, axis=1, keepdims=True)
    is_nonempty = counts > 2.0 ** (get_min_exponent(backend, X.dtype) + 1) * xp.sum(counts)
    fractions = responsibilities / xp.where(is_nonempty, counts, xp.ones_like(counts))
    means = xp.where(is_nonempty, fractions @ X, model.means)
    offsets = X.mT - means[..., None]
    weighted_offsets = offsets * responsibilities[:, None, :]
    scatter = (
        structure.symmetrize(weighted_offsets @ offsets.mT)
        if structure.is_dense
        else xp.sum(weighted_offsets * offsets, axis=-1)
    )
    stats = SufficientStatistics(structure, counts.mT, means[None, ...], scatter[None, ...])
    return Statistics(
        stats.to_tied(backend) if structure.is_tied else stats,
        dtype,
        backend.cast(xp.sum(weights * (xp.log(totals) + shift)), dtype),
    )
