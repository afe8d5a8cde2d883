"""Apply a function of `quantiles.py` to values of any shape, library and size."""

from collections.abc import Callable
from functools import partial

from .._backend import Array, Backend, as_array, get_backend, is_lazy
from .._validation import broadcast_shapes
from .blocks import get_block_elements
from .parameters import DistributionParameters, build_concrete_parameters
from .predictor import Predictor
from .quantiles import UnivariateMixture, ppf

UnivariateFunction = Callable[[Backend, UnivariateMixture, Array], Array]


def apply_univariate(
    backend: Backend, function: UnivariateFunction, model: DistributionParameters, values: Array
) -> Array:
    """Apply `function` to all `values` in one call, broadcast against the batch of mixtures."""
    xp, shape = backend.xp, broadcast_shapes(values.shape, model.batch_shape)
    expanded = values if tuple(values.shape) == shape else xp.broadcast_to(values, shape)
    flat = backend.cast(xp.reshape(expanded, (-1,)), backend.accumulation_dtype)
    result = function(backend, UnivariateMixture.from_parameters(backend, model, shape), flat)
    return backend.cast(xp.reshape(result, shape), backend.get_result_dtype(values))


def apply_univariate_to_rows(
    backend: Backend, model: DistributionParameters, X: Array, function: UnivariateFunction
) -> Array:
    """Apply `function` to the only feature of rows `X` (..., 1)."""
    return apply_univariate(backend, function, model, X[..., 0])


def check_univariate_values(backend: Backend, values: Array, function: UnivariateFunction) -> None:
    values = backend.cast(values, backend.accumulation_dtype)
    if function is ppf and not backend.to_host(backend.xp.all((values >= 0) & (values <= 1))):
        raise ValueError("q must be probabilities from 0 to 1, got NaN or out-of-range values.")
    if backend.to_host(backend.xp.any(backend.xp.isnan(values))):
        raise ValueError("x contains NaN. Drop those values.")


def apply_univariate_in_blocks(
    function: UnivariateFunction, predictor: Predictor, values: Array
) -> Array:
    """Apply `function` block by block, on the device of `values`. Lazy for a Dask array."""
    backend = get_backend(values)
    if is_lazy(values):
        meta = backend.empty((0,) * values.ndim, backend.get_result_dtype(values))
        return values.map_blocks(
            partial(apply_univariate_in_blocks, function, predictor), meta=meta
        )
    values = backend.detach(as_array(values, "The argument"))
    with backend.disable_tracing():
        model = build_concrete_parameters(backend, predictor)
        flat = backend.xp.reshape(values, (-1,))
        n, max_elements = flat.shape[0], get_block_elements(backend)
        if n == 0:
            return backend.empty(tuple(values.shape), backend.get_result_dtype(values))
        block_size, block_results = max(1, max_elements // model.means.shape[-2]), []
        for start in range(0, n, block_size):
            block = flat[start : min(n, start + block_size)]
            check_univariate_values(backend, block, function)
            block_results.append(
                backend.jit_compile(apply_univariate)(backend, function, model, block)
            )
        return backend.xp.reshape(backend.xp.concat(block_results), values.shape)
