"""Route the rows of a `Mixture` call to the E-step kernels, or to the broadcasting functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ._backend import (
    Array,
    Backend,
    TracingBackend,
    as_array,
    as_matrix,
    find_tracing_backend,
    get_backend,
    is_lazy,
    move_array,
    reshape_array,
    shard_like,
)
from ._columns import check_frame_feature_names, get_column_labels
from ._dataset.validation import name_columns_in_errors
from ._distribution.batches import (
    RowFunction,
    broadcast_with_batch,
    check_finite_rows,
    check_result_memory,
    evaluate_in_blocks,
)
from ._distribution.blocks import map_lazy_chunks
from ._distribution.densities import (
    compute_log_density,
)
from ._distribution.elementwise import (
    UnivariateFunction,
    apply_univariate_in_blocks,
    apply_univariate_to_rows,
    check_univariate_values,
)
from ._distribution.outputs import (
    OutputFunction,
)
from ._distribution.parameters import build_traced_parameters
from ._distribution.predictor import RuntimeOptions
from ._mixture_base import MixtureBase, resolve_array_backend
from ._validation import (
    get_core_ndims,
)

_PYTHON_TYPES = (int, float, list, tuple)
"""Arguments that belong to no array library."""
DEFAULT_OPTIONS = RuntimeOptions(nan_advice="Use marginal() for the features that are present.")


class MixtureDispatcher(MixtureBase):
    """Validates the argument of a per-row method, and selects how to evaluate it.

    A single mixture and concrete rows use the kernels of the fit. A batch, or a call that autodiff
    or a compiler traces, uses the functions that broadcast.
    """

    __slots__ = ()

    def _select_tracing_backend(self, X: Any) -> TracingBackend | None:
        """Return the tracing backend if autodiff or a compiler traces the output, else None."""
        backend = find_tracing_backend(X)
        if backend is not None or self._constant_predictor is not None:
            return backend
        backend = find_tracing_backend(*self._parameter_arrays)
        # An output in another library has no gradient, but requires concrete parameter values.
        return (
            backend
            if backend is not None
            and (backend.is_native_array(X) or not backend.is_concrete(*self._parameter_arrays))
            else None
        )

    def _validate_rows(self, X: Any, tracing: TracingBackend | None) -> Array:
        """Convert `X` to a non-empty array (..., d)."""
        if self._feature_names is not None:
            check_frame_feature_names(X, self._feature_names)
        X = as_array(X, "X") if tracing is None else tracing.convert_input(X, "X")
        shape, d = tuple(X.shape), self.n_features
        if shape[-1:] != (d,):
            hint = "Use marginal() to select a subset of the features."
            raise ValueError(
                f"X has {shape[-1] if shape else 0} features along its last axis, but this mixture "
                f"is expecting {d} features. {'Try X.reshape(-1, 1).' if d == 1 else hint}"
            )
        # `as_matrix` raises the error for empty input.
        return as_matrix(reshape_array(X, (0, d))) if 0 in shape else X

    def _evaluate_broadcast(
        self,
        X: Array,
        tracing: TracingBackend | None,
        function: RowFunction,
        item_shape: tuple[int, ...],
        args: tuple[Any, ...] = (),
        check_values: Callable[[Backend, Array], None] = check_finite_rows,
        name: str = "X",
        columns: list[str] | None = None,
    ) -> Array:
        """Apply `function` to rows (..., d) that are traced, or that broadcast against a batch."""
        backend, batch_shape = tracing or get_backend(X), self.batch_shape
        shape = broadcast_with_batch(tuple(X.shape[:-1]), batch_shape, name) + item_shape
        dtype = backend.get_result_dtype(X)
        if tracing is None and is_lazy(X):
            evaluate_chunk = partial(
                self._evaluate_broadcast,
                tracing=None,
                function=function,
                item_shape=item_shape,
                args=args,
                check_values=check_values,
                columns=columns,
            )
            meta = backend.empty((0,) * len(shape), dtype)
            return map_lazy_chunks(evaluate_chunk, X, batch_shape, item_shape, meta)
        if 0 in shape:
            return backend.empty(shape, dtype)
        check_result_memory(backend, shape, dtype)
        with self._use_parameters(backend) as (_, model):
            if tracing is None:
                X = backend.detach(X)
                with name_columns_in_errors(columns):
                    check_values(backend, X)
            return evaluate_in_blocks(backend, function, model, X, item_shape, dtype, *args)

    def _evaluate_with_kernel(
        self, X: Any, output_function: OutputFunction, weighted: bool = True
    ) -> Array:
        """Apply `output_function` to each row of `X`. With `weighted=False`, all weights are 1."""
        rows = self._validate_rows(X, None)
        leading_shape = rows.shape[:-1]
        rows = rows if rows.ndim == 2 else reshape_array(rows, (-1, rows.shape[-1]))
        predictor = self._constant_predictor or self._predictor
        predictor = predictor if weighted else predictor.unweighted
        with name_columns_in_errors(get_column_labels(X)):
            values = predictor.evaluate_rows(rows, output_function, DEFAULT_OPTIONS)
        if len(leading_shape) != 1:
            values = reshape_array(values, (*leading_shape, *values.shape[1:]))
        return shard_like(values, X, len(leading_shape))

    def _evaluate_rows(
        self, X: Any, function: RowFunction, output_function: OutputFunction, weighted: bool = True
    ) -> Array:
        """Compute (..., k) by `function` if traced or batched, else by `output_function`."""
        tracing = self._select_tracing_backend(X)
        if tracing is not None or self.batch_shape:
            return self._evaluate_broadcast(
                self._validate_rows(X, tracing),
                tracing,
                function,
                (self.n_components,),
                columns=get_column_labels(X),
            )
        return self._evaluate_with_kernel(X, output_function, weighted)

    def _has_traced_batch_of_covariances(self) -> bool:
        return (
            self._constant_predictor is None
            and not self._family.structure.is_low_rank
            and self._parameter_arrays[2].ndim > get_core_ndims(self._family)[2]
        )

    def _compute_training_log_density(self, backend: TracingBackend, X: Array) -> Array:
        """Evaluate the head of a network in the precision of its outputs, without inverses."""
        shape, dtype = (
            broadcast_with_batch(tuple(X.shape[:-1]), self.batch_shape, "X"),
            backend.get_result_dtype(X),
        )
        check_result_memory(backend, (*shape, self.n_components, self.n_features), dtype)
        compute_dtype = (
            dtype if dtype == self._get_result_dtype(backend) else backend.accumulation_dtype
        )
        with backend.apply_settings():
            model = build_traced_parameters(
                backend, self._family.structure, self._leaves, False, compute_dtype
            )
            return backend.cast(
                compute_log_density(backend, model, backend.cast(X, compute_dtype)), dtype
            )

    def _check_univariate(self, operation: str) -> None:
        if self.n_features != 1:
            raise ValueError(
                f"{operation} requires a mixture of one feature, got "
                f"n_features={self.n_features}. Select a feature with marginal(), or use "
                "density_threshold()."
            )

    def _apply_univariate(self, function: UnivariateFunction, values: Any, name: str) -> Array:
        self._check_univariate(function.__name__)
        tracing = self._select_tracing_backend(values)
        if tracing is None and self._constant_predictor is None and type(values) in _PYTHON_TYPES:
            backend = get_backend(self._parameter_arrays[1])
            with backend.apply_settings():
                array = move_array(as_array(values, name), backend, backend.accumulation_dtype)
                check_univariate_values(backend, array, function)
            result = self._apply_univariate(function, array, name)
            return self._cast_result(resolve_array_backend(result), result)
        if tracing is not None or self.batch_shape:
            array = (
                as_array(values, name) if tracing is None else tracing.convert_input(values, name)
            )
            check_values = partial(check_univariate_values, function=function)
            return self._evaluate_broadcast(
                array[..., None],
                tracing,
                apply_univariate_to_rows,
                (),
                (function,),
                check_values,
                name,
            )
        result = apply_univariate_in_blocks(function, self._predictor, as_array(values, name))
        return result[()] if result.ndim == 0 else shard_like(result, values, result.ndim)
