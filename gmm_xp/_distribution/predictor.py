"""Evaluate fixed parameters on arrays of any library, with results in that library."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    NUMPY,
    Array,
    Backend,
    NumPyArray,
    ThreadPoolContext,
    as_array,
    check_memory,
    get_backend,
    has_sharded_rows,
    is_lazy,
    match_float_dtype,
    move_array,
    resolve_compute_backend,
)
from .._dataset.dask_rows import check_chunk_lengths
from .._dataset.rounding_residue import ResidueOptions
from .._dataset.row_source import Rows, build_row_source
from .._dataset.rows import ArrayRows
from .._dataset.weights import compute_sample_size
from .._extensions.deconvolution.validation import validate_measurement_cov_values
from .._extensions.noise.component import NoiseBox, NoiseTerm
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters
from .._validation import derive_seed, is_integer
from .evaluator import Evaluator, LikelihoodTotals
from .outputs import OutputFunction, compute_conditional_means, get_output_layout
from .sampling import draw_permutation, draw_rows, draw_uniform_noise


class RuntimeOptions(NamedTuple):
    device: Any = "auto"
    n_jobs: int | None = None
    nan_advice: str | None = None
    """The hint in the error message for NaN. If None, NaN entries are marginalized."""
    residue: ResidueOptions = ResidueOptions()
    """Used only when fitting."""


@dataclass
class Predictor:
    """Parameters in their public shapes, with cached evaluators."""

    family: CovarianceFamily
    weights: Array
    means: Array
    covariances: Array
    precisions_cholesky: Array
    """The four arrays are the family's `fields`. For "factor", the last two are W and ψ."""
    log_weights: Array | None = None
    """Overrides `log(weights)`, if given."""
    noise_weight: float = 0.0
    noise_box: NoiseBox | None = None
    """NumPy arrays, or None if there is no noise component."""
    _evaluators: dict[Any, tuple[Evaluator, NumPyArray | None]] = field(
        default_factory=dict, init=False
    )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_evaluators": {}}

    @cached_property
    def unweighted(self) -> "Predictor":
        """A copy with a weight of 1 for every component."""
        backend = get_backend(self.means)
        with backend.disable_tracing():
            return replace(self, log_weights=backend.full(self.weights.shape, 0.0))

    def to_parameters(
        self, backend: Backend, origin: NumPyArray | None = None
    ) -> MixtureParameters:
        """Convert to parameters of batch size 1, in the accumulation dtype of `backend`."""
        means = self.means if origin is None else move_array(self.means, NUMPY, np.float64) - origin
        weights, means, *matrices = (
            move_array(a, backend, backend.accumulation_dtype)
            for a in (self.weights, means, self.covariances, self.precisions_cholesky)
        )
        log_weights = (
            backend.xp.log(weights)
            if self.log_weights is None
            else move_array(self.log_weights, backend, backend.accumulation_dtype)
        )
        internal_matrices = self.family.to_internal_arrays(backend, matrices, means.shape[1])
        return MixtureParameters(
            self.family.structure, log_weights[None, :], means[None, ...], *internal_matrices
        )

    def _build_noise_term(self, backend: Backend, origin: NumPyArray | None) -> NoiseTerm | None:
        if self.noise_box is None:
            return None
        center, log_widths = self.noise_box
        box = NoiseBox(
            *map(backend.from_host, (center if origin is None else center - origin, log_widths))
        )
        return NoiseTerm(box, backend.xp.log(backend.full((1,), self.noise_weight)))

    def _get_output_layout(
        self, X: Array, output_function: OutputFunction
    ) -> tuple[tuple[int, ...], Any]:
        k, d = self.means.shape
        return get_output_layout(output_function, X, k, d, self.noise_box is not None)

    def _get_evaluator(self, backend: Backend, X: Array) -> tuple[Evaluator, NumPyArray | None]:
        """Return the cached evaluator, and the origin to subtract from the rows.

        The origin is None unless `backend` has to downcast float64 rows to float32.
        """
        input_backend = get_backend(X)
        key = backend, input_backend, input_backend.get_result_dtype(X)
        if key not in self._evaluators:
            dtype, origin = match_float_dtype(key[2], input_backend, backend), None
            if dtype == backend.xp.float32 and key[2] != input_backend.xp.float32:
                origin = np.median(move_array(self.means, NUMPY, np.float64), axis=0)
            with backend.disable_tracing():
                model, noise = (
                    self.to_parameters(backend, origin),
                    self._build_noise_term(backend, origin),
                )
                self._evaluators[key] = Evaluator(backend, model, dtype, noise), origin
        return self._evaluators[key]

    def prepare_rows(
        self,
        thread_pool: ThreadPoolContext,
        device: str,
        X: Array,
        weights: Array | None,
        measurement_cov: Array | None = None,
    ) -> tuple[Rows, Evaluator, Array | None]:
        evaluator, origin = self._get_evaluator(thread_pool.backend, X)
        rows = build_row_source(thread_pool, device, X, weights, measurement_cov=measurement_cov)
        if origin is None:
            return rows, evaluator, None
        shift = move_array(origin, get_backend(X))
        return (
            rows.replace_preprocessing(rows.preprocessing._replace(origin=shift)),
            evaluator,
            shift,
        )

    def evaluate_rows(
        self,
        X: Array,
        output_function: OutputFunction,
        options: RuntimeOptions,
        measurement_cov: Array | None = None,
        first_row: int = 0,
    ) -> Array:
        """Apply `output_function` to each row of `X`. Lazy for a Dask array.

        Error messages about `measurement_cov` number the rows from `first_row`.
        """
        input_backend = get_backend(X)
        if is_lazy(X):
            from .._backend import dask_

            # Dask's threads already use the cores.
            process_chunk = partial(
                self._evaluate_chunk,
                output_function=output_function,
                options=options._replace(n_jobs=1),
            )
            return dask_.map_row_chunks(
                process_chunk, X, self._build_empty_output(X, output_function), measurement_cov
            )
        if has_sharded_rows(X):
            return self._evaluate_shards(X, output_function, options, measurement_cov)
        if X.shape[0] > 1:
            shape, dtype = self._get_output_layout(X, output_function)
            n_bytes = X.shape[0] * math.prod(shape) * input_backend.get_itemsize(dtype)
            check_memory(input_backend, n_bytes, "The result", "Pass fewer rows at a time.")
        with ThreadPoolContext(
            resolve_compute_backend(options.device, input_backend), options.n_jobs
        ) as thread_pool:
            rows, evaluator, origin = self.prepare_rows(
                thread_pool, options.device, X, None, measurement_cov
            )
            assert isinstance(rows, ArrayRows)
            measurement_errors = (
                None
                if measurement_cov is None
                else validate_measurement_cov_values(rows, tuple(measurement_cov.shape), first_row)
            )
            values = evaluator.evaluate_rows(
                rows, output_function, options.nan_advice, measurement_errors
            )
        if origin is not None and output_function is compute_conditional_means:
            return input_backend.xp.where(input_backend.xp.isnan(X), values + origin, X)
        return values

    def _evaluate_shards(
        self,
        X: Array,
        output_function: OutputFunction,
        options: RuntimeOptions,
        measurement_cov: Array | None,
    ) -> Array:
        from .._backend.jax_sharding import join_row_shards, split_row_shards

        shards = split_row_shards(X, X)
        errors = None if measurement_cov is None else split_row_shards(measurement_cov, X)
        outputs = [
            self.evaluate_rows(x, output_function, options, errors and errors[i], i * x.shape[0])
            for i, x in enumerate(shards)
        ]
        return join_row_shards(outputs, X)

    def _evaluate_chunk(
        self,
        X: Array,
        measurement_cov: Array | None = None,
        first_row: int = 0,
        *,
        output_function: OutputFunction,
        options: RuntimeOptions,
    ) -> Array:
        X = as_array(X, "X")
        check_chunk_lengths(X, {"measurement_cov": measurement_cov})
        if not X.shape[0]:
            return self._build_empty_output(X, output_function)
        return self.evaluate_rows(X, output_function, options, measurement_cov, first_row)

    def _build_empty_output(self, X: Array, output_function: OutputFunction) -> Array:
        shape, dtype = self._get_output_layout(X, output_function)
        return get_backend(X).empty((0, *shape), dtype)

    def compute_score(
        self,
        X: Array,
        weights: Array | None,
        options: RuntimeOptions,
        measurement_cov: Array | None = None,
    ) -> tuple[LikelihoodTotals, float]:
        """Return the totals, rescaled to the sample size, and the mean log-likelihood."""
        with ThreadPoolContext(
            resolve_compute_backend(options.device, get_backend(X)), options.n_jobs
        ) as thread_pool:
            rows, evaluator, _ = self.prepare_rows(
                thread_pool, options.device, X, weights, measurement_cov
            )
            if weights is not None:
                rows, mean_weight = evaluator.normalize_weights(rows)
            measurement_errors = (
                None
                if measurement_cov is None
                else validate_measurement_cov_values(rows, tuple(measurement_cov.shape))
            )
            score, total_weight, rows = evaluator.compute_score(
                rows, options.nan_advice, measurement_errors=measurement_errors
            )
            mean_log_likelihood = score.log_likelihood / total_weight
            if weights is not None and score.sample_size:
                n = compute_sample_size(
                    rows, X.shape[1], np.array([score.sample_size]), np.array([mean_weight])
                )
                score = score.rescale_to_sample_size(float(n[0]))
        return score, mean_log_likelihood

    def sample(
        self, n: int, random_state: Any, options: RuntimeOptions, shuffle: bool
    ) -> tuple[Array, Array]:
        """Draw `n` samples and their component labels, on the device of the parameters.

        Without `shuffle`, samples are sorted by component, with noise last. Noise has the label −1.
        """
        if not is_integer(n, 1):
            raise ValueError(f"Invalid value for 'n_samples': {n!r}. Request 1 sample or more.")
        input_backend = get_backend(self.means)
        n_bytes = (
            int(n)
            * (1 + shuffle)
            * (self.means.shape[1] * input_backend.get_itemsize(self.means.dtype) + 8)
        )
        check_memory(input_backend, n_bytes, f"Drawing {n:,} rows", "Draw fewer at a time.")
        rng = np.random.default_rng(derive_seed(random_state))
        if self.noise_box is None:
            return self._sample_gaussians(n, rng, options, shuffle)
        n_noise = int(rng.binomial(n, self.noise_weight))
        batches = (
            [self._sample_gaussians(n - n_noise, rng, options, shuffle)] if n > n_noise else []
        )
        with input_backend.apply_settings():
            rows = move_array(
                draw_uniform_noise(self.noise_box, n_noise, rng),
                input_backend,
                input_backend.get_result_dtype(self.means),
            )
            batches.append((rows, input_backend.full((n_noise,), -1, input_backend.index_dtype)))
            X, components = (
                input_backend.xp.concat(list(arrays)) for arrays in zip(*batches, strict=True)
            )
            if not shuffle:
                return X, components
            order = draw_permutation(input_backend, n, rng)
            return input_backend.take(X, order), input_backend.take(components, order)

    def _sample_gaussians(
        self, n: int, rng: np.random.Generator, options: RuntimeOptions, shuffle: bool
    ) -> tuple[Array, Array]:
        input_backend = get_backend(self.means)
        with ThreadPoolContext(
            resolve_compute_backend(options.device, input_backend), options.n_jobs
        ) as thread_pool:
            backend = thread_pool.backend
            evaluator, origin = self._get_evaluator(backend, self.means)
            weights = input_backend.to_host(self.weights).astype(float)
            counts = rng.multinomial(n, weights / weights.sum())
            X, components = draw_rows(thread_pool, evaluator.coloring, counts, rng)
            if shuffle:
                order = draw_permutation(backend, n, rng)
                X, components = backend.take(X, order), backend.take(components, order)
            X = move_array(X, input_backend, input_backend.get_result_dtype(self.means))
            return X if origin is None else X + move_array(origin, input_backend), move_array(
                components, input_backend
            )
