"""Evaluate a fitted model on rows, with the fastest kernel that is accurate for the model."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, DType
from .._dataset.blocks import Block, Call, Task
from .._dataset.row_source import Rows
from .._dataset.rows import ArrayRows
from .._dataset.validation import has_missing
from .._dataset.weights import compute_weight_totals
from .._extensions.deconvolution.validation import MeasurementCovInfo
from .._extensions.noise.component import NoiseTerm
from .._extensions.registry import create_kernel_selector
from .._kernels.base import LOG2_E, Kernel, PreparedBlock
from .._kernels.blocked import BlockedFullKernel
from .._kernels.e_step import compute_softmax_terms
from .._kernels.selection import KernelConfig, compute_rounding_tolerance, estimate_cancellation
from .._model.parameters import MixtureParameters
from .outputs import (
    KernelWithNoise,
    OutputFunction,
    RegressionOutput,
    compute_conditional_means,
    compute_labels,
    compute_log2_density,
    compute_posterior_probabilities,
    compute_row_log_density,
    evaluate_log_joint,
    get_output_layout,
)
from .sampling import ColoringTransform

_MAX_SMALL_BATCH_ROWS = 4
"""Up to this row count, the call overhead of blocked or group-centered kernels exceeds the gain."""


def _evaluate_block(
    backend: Backend,
    block: Block,
    output_function: OutputFunction,
    kernel: Any,
    prepare: Call,
    dtype: DType,
    clip: bool,
) -> tuple[Array, Array]:
    xp = backend.xp
    x = block.x
    if clip:  # beyond `limit`, squares would overflow and only the row's direction matters
        limit = 1e12 if backend.accumulation_dtype == xp.float32 else 1e100
        x = backend.cast(x, backend.accumulation_dtype)
        row_max = xp.max(xp.where(~xp.isnan(x), xp.abs(x), 0.0), axis=-1, keepdims=True)
        x = x * xp.where(row_max > limit, limit / row_max, 1.0)
    prepared_blocks = prepare.function(backend, Block(x, extras=block.extras), *prepare.args)
    results = [
        output_function(backend, kernel, prepared_block) for prepared_block in prepared_blocks
    ]
    values, checksum = results[0]
    if len(prepared_blocks) > 1:
        order = xp.argsort(
            xp.concat([prepared_block.per_row.row_indices for prepared_block in prepared_blocks])
        )
        values = backend.take(xp.concat([values for values, _ in results]), order)
        checksum = sum(checksum for _, checksum in results)
    if output_function is compute_conditional_means:
        input_rows = block.x[0, ...]
        values = xp.where(
            input_rows == input_rows, backend.cast(input_rows, backend.accumulation_dtype), values
        )
    return values if output_function is compute_labels else backend.cast(values, dtype), checksum


def _accumulate_score(backend: Backend, prepared_block: PreparedBlock, kernel: Any) -> tuple[Array]:
    xp = backend.xp
    _, max_log_joint, totals = compute_softmax_terms(
        backend, evaluate_log_joint(backend, kernel, prepared_block)[0]
    )
    terms = [
        compute_log2_density(backend, kernel, prepared_block, max_log_joint, totals),
        xp.log2(totals[:, 0, :]),
    ]
    terms.append(xp.ones_like(terms[0]))
    if (weights := prepared_block.per_row.weights) is not None:
        terms = [term * weights[:, 0, :] for term in terms]
    return (xp.stack([backend.accumulate_row_sums(term) for term in terms]),)


class LikelihoodTotals(NamedTuple):
    """Weighted totals over the rows."""

    log_likelihood: float
    classification_entropy: float
    """−Σ log(largest responsibility of each row), the penalty term of ICL."""
    sample_size: float

    def rescale_to_sample_size(self, sample_size: float) -> "LikelihoodTotals":
        return LikelihoodTotals(*(total * sample_size / self.sample_size for total in self))

    def compute_criteria(self, n_parameters: float) -> dict[str, float]:
        bic = -2 * self.log_likelihood + n_parameters * math.log(self.sample_size)
        aic = -2 * self.log_likelihood + 2 * n_parameters
        return {"bic": bic, "aic": aic, "icl": bic + 2 * self.classification_entropy}


class Evaluator:
    """Evaluates one model on rows of one dtype, on one backend.

    The fast kernel runs first, without validating the rows. Only a non-finite result triggers
    validation, which raises an error or selects the missing-data kernel or the stable kernel.
    """

    def __init__(
        self,
        backend: Backend,
        model: MixtureParameters,
        dtype: DType,
        noise: NoiseTerm | None = None,
    ) -> None:
        xp = backend.xp
        self.backend, self.model, self.dtype, self.noise = backend, model, dtype, noise
        weights = xp.exp(model.log_weights)
        center = xp.sum(weights[..., None] * model.means, axis=1) / xp.sum(weights)
        self.center = backend.cast(backend.cast(center, dtype), backend.accumulation_dtype)
        offsets = model.means - self.center[:, None, :]
        cancellation_factor = estimate_cancellation(
            backend,
            model.compute_precision_diagonals(backend),
            model.compute_variances(backend),
            offsets,
        )
        self.cancellation = float(backend.to_host(cancellation_factor)[0])
        self._fast_configs: dict[tuple[bool, bool], KernelConfig] = {}
        self._kernels: dict[KernelConfig, Kernel] = {}

    @cached_property
    def coloring(self) -> ColoringTransform:
        with self.backend.disable_tracing():
            return ColoringTransform.from_parameters(self.backend, self.model, self.dtype)

    def select_fast_config(self, many_rows: bool) -> KernelConfig:
        if self.noise and self.model.structure.is_tied:  # the tied kernel omits a common term
            return self.select_stable_config(False)
        backend, key = self.backend, (self.backend.has_exact_float32(), many_rows)
        if key not in self._fast_configs:
            _, k, d = self.model.means.shape
            tolerance = compute_rounding_tolerance(backend, self.dtype, d)
            structure, kernels = self.model.structure, create_kernel_selector(self.model.structure)
            kernel_config = kernels.select_fastest_kernel(
                backend, structure, k, d, self.dtype, self.cancellation, tolerance
            )
            if many_rows:
                with backend.disable_tracing():
                    kernel_config = kernels.select_grouped_kernel(
                        backend, kernel_config, self.model, math.inf, self.dtype, tolerance
                    )
            elif kernel_config.kernel is BlockedFullKernel:
                kernel_config = self.select_stable_config(False)
            self._fast_configs[key] = kernel_config
        return self._fast_configs[key]

    def select_stable_config(
        self, has_missing_values: bool, measurement_errors: MeasurementCovInfo | None = None
    ) -> KernelConfig:
        structure = self.model.structure
        return create_kernel_selector(
            structure, has_missing_values, measurement_errors
        ).select_stable_kernel(self.backend, structure)

    def get_kernel(self, kernel_config: KernelConfig) -> Kernel:
        if kernel_config not in self._kernels:
            with self.backend.disable_tracing():
                origins = kernel_config.get_origins(self.model)
                self._kernels[kernel_config] = kernel_config.build_kernel(
                    self.backend, self.model, self.center, origins
                )
        return self._kernels[kernel_config]

    def get_kernel_with_noise(self, kernel_config: KernelConfig) -> Kernel | KernelWithNoise:
        if self.noise is None:
            return self.get_kernel(kernel_config)
        return KernelWithNoise(self.get_kernel(kernel_config), self.noise)

    def build_task(self, kernel_config: KernelConfig, call: Call) -> Task:
        task = kernel_config.build_task(self.backend, self.model, self.center, call)
        return self.noise.extend_task(task) if self.noise else task

    def normalize_weights(self, rows: Rows) -> tuple[Rows, float]:
        """Validate the weights and scale them to a mean of 1. Also return their original mean."""
        totals = compute_weight_totals(rows, self.center.shape[1])
        scale = self.backend.from_host(1 / totals.mean[:, None])
        fill_value = self.center[:, None, :] if totals.n_dropped.any() else None
        preprocessing = rows.preprocessing._replace(weight_scale=scale, fill_value=fill_value)
        return rows.replace_preprocessing(preprocessing), float(totals.mean[0])

    def skip_all_missing_rows(self, rows: Rows) -> Rows:
        """Give zero weight to rows in which every value is missing."""
        return rows.replace_preprocessing(
            rows.preprocessing._replace(skip_all_missing=True, fill_value=self.center[:, None, :])
        )

    def evaluate_rows(
        self,
        rows: ArrayRows,
        output_function: OutputFunction,
        nan_advice: str | None,
        measurement_errors: MeasurementCovInfo | None = None,
    ) -> Array:
        """Compute the output for each row, in the library and on the device of the input."""
        backend, x = self.backend, rows.arrays.x
        _, k, d = self.model.means.shape
        layout = get_output_layout(output_function, x, k, d, self.noise is not None)
        # The other outputs involve only the Gaussian components.
        includes_noise = output_function in (
            compute_row_log_density,
            compute_labels,
            compute_posterior_probabilities,
            compute_conditional_means,
        )
        get_kernel = self.get_kernel_with_noise if includes_noise else self.get_kernel

        def run_kernel(kernel_config: KernelConfig, clip: bool = False) -> tuple[Array, bool]:
            task = self.build_task(kernel_config, Call(_evaluate_block))
            args = (output_function, get_kernel(kernel_config), task.prepare, self.dtype, clip)
            task = task._replace(run=Call(_evaluate_block, args), prepare=None)
            if isinstance(output_function, RegressionOutput):
                k, q, d = output_function.slopes.shape
                task = task._replace(row_bytes=8 * (k * (d + 4 * q) + 4 * q * q))
            values, checksum = rows.map(task, *layout)
            return values, math.isfinite(backend.to_host(checksum))

        if measurement_errors is not None:
            # Validate first: the deconvolution kernel treats any NaN as a missing value.
            has_missing(rows, d, nan_advice)
            kernel_config = self.select_stable_config(False, measurement_errors)
            values, is_finite = run_kernel(kernel_config)
            clip = not is_finite and output_function in (
                compute_labels,
                compute_posterior_probabilities,
            )
            return run_kernel(kernel_config, clip)[0] if clip else values
        if output_function not in (
            compute_row_log_density,
            compute_labels,
            compute_posterior_probabilities,
        ):
            values, is_finite = run_kernel(
                self.select_stable_config(output_function is compute_conditional_means)
            )
        else:
            values, is_finite = run_kernel(
                self.select_fast_config(x.shape[1] > _MAX_SMALL_BATCH_ROWS)
            )
        if is_finite:
            return values
        del values
        has_missing_values = (
            has_missing(rows, self.center.shape[1], nan_advice)
            or output_function is compute_conditional_means
        )
        return run_kernel(
            self.select_stable_config(has_missing_values),
            clip=output_function in (compute_labels, compute_posterior_probabilities),
        )[0]

    def compute_score(
        self,
        rows: Rows,
        nan_advice: str | None,
        has_missing_values: bool = False,
        measurement_errors: MeasurementCovInfo | None = None,
    ) -> tuple[LikelihoodTotals, float, Rows]:
        """Return the totals, the total weight of all rows, and the rows that were counted.

        The totals exclude rows in which every value is missing.
        """

        def run_kernel(source: Rows, kernel_config: KernelConfig) -> LikelihoodTotals:
            task = self.build_task(
                kernel_config, Call(_accumulate_score, (self.get_kernel_with_noise(kernel_config),))
            )
            sums = source.reduce(task._replace(cache_key=None))
            if sums is None:
                raise ValueError("X is empty: it has 0 sample(s). Pass at least one row.")
            totals = self.backend.to_host(sums[0])[:, 0].tolist()
            return LikelihoodTotals(totals[0] / LOG2_E, totals[1] / LOG2_E, totals[2])

        # The deconvolution kernel treats any NaN as missing, so a finite result validates nothing.
        deconvolution_config = measurement_errors and self.select_stable_config(
            False, measurement_errors
        )
        initial_config = deconvolution_config or (
            self.select_stable_config(True)
            if has_missing_values
            else self.select_fast_config(many_rows=True)
        )
        score = run_kernel(rows, initial_config)
        total_weight = score.sample_size
        if not math.isfinite(score.log_likelihood) or (
            deconvolution_config and not has_missing_values
        ):
            if has_missing_values := has_missing(rows, self.center.shape[1], nan_advice):
                rows = self.skip_all_missing_rows(rows)
            if has_missing_values or not deconvolution_config:
                score = run_kernel(
                    rows, deconvolution_config or self.select_stable_config(has_missing_values)
                )
        if np.isnan(score.log_likelihood):  # a row's distance overflowed
            score = LikelihoodTotals(-math.inf, 0.0, score.sample_size)
        return score, total_weight, rows
