"""`Mixture`: a Gaussian mixture distribution as an immutable value."""

from collections.abc import Sequence
from functools import reduce
from operator import matmul
from typing import Any, Self, TypeAlias

from ._backend import (
    NUMPY,
    Array,
    Backend,
    NumPyArray,
    TracingBackend,
    as_array,
    find_tracing_backend,
    get_backend,
    is_lazy,
    move_array,
    reshape_array,
)
from ._columns import check_frame_feature_names, get_column_labels, resolve_feature_indices
from ._dataset.validation import name_columns_in_errors
from ._distribution.algebra import (
    compute_batch_moment,
    compute_regression_moments,
    compute_regression_parameters,
    condition_parameters,
    get_remaining_features,
    marginalize_parameters,
    transform_parameters,
)
from ._distribution.batches import (
    broadcast_with_batch,
    check_finite_rows,
    check_result_memory,
    sample_batch,
)
from ._distribution.decision_boundaries import compute_crossings, find_dominant_components
from ._distribution.densities import (
    compute_component_log_densities,
    compute_distances,
    compute_log_density,
    compute_responsibilities,
)
from ._distribution.density_regions import estimate_density_thresholds
from ._distribution.outputs import (
    RegressionOutput,
    compute_mahalanobis_distances,
    compute_posterior_probabilities,
    compute_row_log_density,
    compute_weighted_log_prob,
)
from ._distribution.parameters import DistributionParameters
from ._distribution.quantiles import cdf, ppf
from ._distribution.statistics import (
    Statistics,
    compute_mixture_statistics,
    compute_traced_statistics,
)
from ._mixture_base import get_named_family, resolve_array_backend
from ._mixture_dispatch import DEFAULT_OPTIONS, MixtureDispatcher
from ._validation import (
    check_full_row_rank,
    check_shape,
    derive_seed,
    is_integer,
    to_finite_array,
    validate_mixture_parameters,
    validate_per_row_array,
)

FeatureKeys: TypeAlias = int | str | Sequence[int | str]


class Mixture(MixtureDispatcher):
    """A Gaussian mixture with known parameters, or a batch of such mixtures.

    It uses the array library and device of `means`. A method that takes `X` computes and returns
    its result on the device of `X`. `X` may have leading axes, (..., d), which the result keeps.

    Leading axes of the parameters broadcast to `batch_shape`, and a parameter without them is
    shared by the batch. As in `torch.distributions`, the leading axes of `X` broadcast against
    `batch_shape`: rows (n, d) pair up with a batch of n, and rows (m, 1, d) give results (m, n).
    `mixture[i]` selects from a batch.

    Parameters are copied, unless autodiff or a compiler traces them, as with an `nn.Parameter`
    or under `jax.grad`. Those are stored by reference, and each call uses their current values.
    All methods but `sample` and `density_threshold` are differentiable. For Python numbers and
    lists, `cdf` and `ppf` then return the library and dtype of the parameters. With JAX, a
    mixture is a pytree whose leaves are the parameters that it was built from.

    Parameters
    ----------
    weights : array of shape (..., k)
        Non-negative, and summing to 1.
    means : array of shape (..., k, d)
    covariances : array
        Of shape (k, d, d) for "full", (d, d) for "tied", (k, d) for "diag" and (k,) for
        "spherical", after any batch axes. Symmetric and positive definite.
    covariance_type : str, default="full"
        An mclust code maps to the most restrictive named type that contains it. For "factor", use
        `Mixture.from_factors`.
    feature_names : d strings, optional
        Defaults to the column names of a `means` frame. Parameters that are frames are matched to
        them by name. Enables selecting features by name. A frame `X` must then have these columns,
        in order.

    Examples
    --------
    >>> from gmm_xp import Mixture
    >>> mixture = Mixture([0.5, 0.5], [[0.0, 0.0], [4.0, 4.0]], [1.0, 1.0], "spherical")
    >>> mixture.mean()
    array([2., 2.])
    >>> mixture.conditional([0], [2.0]).weights
    array([0.5, 0.5])
    >>> mixture.conditional([0], [[-1.0], [5.0]]).ppf([[0.05], [0.95]]).round(2)
    array([[-1.64,  2.36],
           [ 1.64,  5.64]])
    """

    __slots__ = ()

    # Per-row outputs

    def logpdf(self, X: Any) -> Array:
        """Compute the log-density (...,) of rows (..., d)."""
        tracing = self._select_tracing_backend(X)
        if tracing is None and not self.batch_shape:
            return self._evaluate_with_kernel(X, compute_row_log_density)
        rows = self._validate_rows(X, tracing)
        if tracing is not None and self._has_traced_batch_of_covariances():
            return self._compute_training_log_density(tracing, rows)
        return self._evaluate_broadcast(
            rows, tracing, compute_log_density, (), columns=get_column_labels(X)
        )

    def pdf(self, X: Any) -> Array:
        """Compute the density (...,) of rows (..., d)."""
        values = self.logpdf(X)
        backend = resolve_array_backend(values)
        with backend.apply_settings():
            return backend.xp.exp(values)

    def component_logpdf(self, X: Any) -> Array:
        """Compute each component's log-density (..., k), without its mixing weight."""
        return self._evaluate_rows(
            X, compute_component_log_densities, compute_weighted_log_prob, weighted=False
        )

    def predict_proba(self, X: Any) -> Array:
        """Compute the posterior probability (..., k) of each component for each row."""
        return self._evaluate_rows(X, compute_responsibilities, compute_posterior_probabilities)

    def mahalanobis(self, X: Any) -> Array:
        """Compute each row's Mahalanobis distance (..., k), not squared, to each component."""
        return self._evaluate_rows(X, compute_distances, compute_mahalanobis_distances)

    def statistics(self, X: Any, sample_weight: Any = None) -> Statistics:
        """Compute the E-step's `counts`, `means` and `scatter` for rows (..., d).

        Memory use is bounded, unless the call is traced. The statistics of several datasets can be
        added. A weight of 2 counts a row twice. For "factor", `scatter` is the diagonal, (k, d).
        """
        self._check_unbatched("statistics")
        tracing = find_tracing_backend(sample_weight) or self._select_tracing_backend(X)
        rows = self._validate_rows(X, tracing)
        leading_shape = tuple(rows.shape[:-1])
        rows = rows if rows.ndim == 2 else reshape_array(rows, (-1, rows.shape[-1]))
        if sample_weight is not None and (tracing is not None or len(leading_shape) != 1):
            convert_input = as_array if tracing is None else tracing.convert_input
            weights = convert_input(sample_weight, "sample_weight")
            check_shape(weights, "sample_weight", leading_shape)
            sample_weight = reshape_array(weights, (-1,))
        if tracing is not None:
            if sample_weight is not None and tracing.is_concrete(sample_weight):
                _check_sample_weight(to_finite_array(sample_weight, "sample_weight"))
            with self._use_parameters(tracing) as (_, model):
                return compute_traced_statistics(tracing, model, rows, sample_weight)
        weights = validate_per_row_array(sample_weight, "sample_weight", rows.shape[0])
        with name_columns_in_errors(get_column_labels(X)):
            return compute_mixture_statistics(self._predictor, rows, weights, DEFAULT_OPTIONS)

    def sample(self, n: int, random_state: Any = None) -> Array:
        """Draw `n` independent samples (n, *batch_shape, d), on the mixture's device.

        If `random_state` is None, `np.random.seed` determines the samples.
        """
        if not self.batch_shape:
            return self._predictor.sample(n, random_state, DEFAULT_OPTIONS, shuffle=True)[0]
        if not is_integer(n, 1):
            raise ValueError(f"Invalid value for 'n': {n!r}. Request 1 sample or more.")
        backend = get_backend(self._parameter_arrays[1])
        dtype = self._get_result_dtype(backend)
        check_result_memory(backend, (int(n), *self.batch_shape, self.n_features), dtype)
        with self._use_parameters(backend) as (_, model):
            return sample_batch(backend, model, int(n), derive_seed(random_state), dtype)

    # Probabilities

    def cdf(self, x: Any) -> Array:
        """Compute P(X ≤ `x`) for `x` of any shape. Requires `n_features == 1`."""
        return self._apply_univariate(cdf, x, "x")

    def ppf(self, q: Any) -> Array:
        """Compute the quantiles for probabilities `q` of any shape: the inverse of `cdf`.

        For a batch of n mixtures, `ppf([[0.05], [0.95]])` gives their 90% intervals, as (2, n).
        """
        return self._apply_univariate(ppf, q, "q")

    def decision_boundaries(self) -> Array:
        """Find the increasing points (m,) at which the most probable component changes.

        Requires `n_features == 1`. There are at most 2k − 2 points: a wider component is also the
        most probable one beyond a narrower one. Their number depends on the parameter values, so
        Torch's autograd works, but `torch.func` and JAX's transformations don't.

        Examples
        --------
        >>> from gmm_xp import Mixture
        >>> Mixture([0.5, 0.5], [[0.0], [4.0]], [1.0, 1.0], "spherical").decision_boundaries()
        array([2.])
        """
        self._check_univariate("decision_boundaries")
        self._check_unbatched("decision_boundaries")
        with self._use_parameters(NUMPY) as (_, model):
            components = find_dominant_components(model)
        with self._use_parameters() as (backend, model):
            left, right = backend.from_host(components[:-1]), backend.from_host(components[1:])
            return self._cast_result(backend, compute_crossings(backend, model, left, right))

    def density_threshold(self, mass: Any) -> Any:
        """Estimate the log-density t such that the region `logpdf(x) >= t` has probability `mass`.

        This is the smallest region with that probability. Returns a float for a scalar `mass`, and
        an array for an array. The estimate uses fixed-seed samples on the CPU, and the region's
        mass is accurate to about 0.002.
        """
        self._check_unbatched("density_threshold")
        masses = to_finite_array(mass, "mass")
        if ((masses <= 0) | (masses >= 1)).any():
            raise ValueError(f"mass must lie between 0 and 1, such as 0.95. Got {mass!r}.")
        thresholds, mass_array = (
            estimate_density_thresholds(self._predictor, masses),
            as_array(mass, "mass"),
        )
        backend = get_backend(mass_array)
        with backend.disable_tracing():
            return (
                backend.from_host(thresholds, backend.get_result_dtype(mass_array))
                if mass_array.ndim
                else float(thresholds)
            )

    # Algebra

    def _build_derived_mixture(
        self, backend: Backend, model: DistributionParameters, features: list[int] | None
    ) -> Self:
        """Build a mixture with this one's precision, and with the names of `features` if given."""
        family, names = get_named_family(model.structure), None
        if self._feature_names is not None and features is not None:
            names = tuple(self._feature_names[j] for j in features)
        values = [self._cast_result(backend, array) for array in model.to_public_arrays()]
        if isinstance(backend, TracingBackend):
            leaves = values if model.structure.is_low_rank else values[:3]
            return self._from_arrays(family, leaves, names, is_constant=False)
        return self._from_copies(family, values, names)

    def _compute_moment(self, order: int) -> Array:
        with self._use_parameters() as (backend, model):
            dtype = self._get_result_dtype(backend)
            check_result_memory(backend, self.batch_shape + (self.n_features,) * order, dtype)
            return compute_batch_moment(backend, model, order, dtype)

    def mean(self) -> Array:
        """Compute the mean (*batch_shape, d) of the mixture."""
        return self._compute_moment(1)

    def covariance(self) -> Array:
        """Compute the covariance (*batch_shape, d, d) of the mixture."""
        return self._compute_moment(2)

    def affine_transform(self, matrix: Any, offset: Any = None) -> Self:
        """Return the distribution of `matrix @ x + offset`.

        Parameters
        ----------
        matrix : array of shape (m, d), or (d,) for m = 1
            With linearly independent rows. A data frame's columns must be the feature names.
        offset : array of shape (m,) or scalar, optional

        Returns
        -------
        mixture : Mixture
            Over m unnamed features. Its `covariance_type` is "tied" if this one's is, else "full".

        Examples
        --------
        >>> from gmm_xp import Mixture
        >>> mixture = Mixture([0.5, 0.5], [[0.0, 0.0], [4.0, 2.0]], [1.0, 1.0], "spherical")
        >>> mixture.affine_transform([1.0, -1.0], 10.0).mean()
        array([11.])
        """
        if self._feature_names is not None:
            check_frame_feature_names(matrix, self._feature_names)
        tracing = find_tracing_backend(matrix, offset)
        with self._use_parameters(tracing) as (backend, model):
            is_concrete = not isinstance(backend, TracingBackend) or backend.is_concrete(
                matrix, *self._leaves
            )
            rows = _convert_argument(backend, matrix, "matrix", get_column_labels(matrix))
            shift = _convert_argument(backend, 0.0 if offset is None else offset, "offset")
            if rows.ndim > 2 or tuple(rows.shape[-1:]) != (self.n_features,) or 0 in rows.shape:
                raise ValueError(
                    f"matrix should have the shape (m, {self.n_features}), with one column per "
                    f"feature, but has {tuple(rows.shape)}."
                )
            rows = backend.xp.reshape(rows, (-1, self.n_features))
            if shift.ndim:
                check_shape(shift, "offset", tuple(rows.shape[:1]))
            covariance_axes = model.covariances.shape[: 1 - model.core_ndims[2]]
            check_result_memory(backend, (*covariance_axes, *rows.shape), rows.dtype)
            if is_concrete:
                check_full_row_rank(to_finite_array(rows, "matrix"))
            transformed = transform_parameters(backend, model, rows, shift)
            mixture = self._build_derived_mixture(backend, transformed, None)
            if is_concrete:  # rounding or overflow can still make a covariance singular
                validate_mixture_parameters(mixture._family, *mixture._leaves)
            return mixture

    def _resolve_observed_features(self, features: FeatureKeys) -> list[int]:
        observed_features = resolve_feature_indices(features, self.n_features, self._feature_names)
        if len(observed_features) == self.n_features:
            raise ValueError("features lists every feature; leave at least one to predict.")
        return observed_features

    def marginal(self, features: FeatureKeys) -> Self:
        """Return the marginal distribution of `features` (indices or names), in that order."""
        feature_indices = resolve_feature_indices(features, self.n_features, self._feature_names)
        with self._use_parameters() as (backend, model):
            marginal = marginalize_parameters(backend, model, feature_indices)
            if self._constant_predictor is not None:  # without the rounding of a normalization
                marginal = marginal._replace(weights=self.weights)
            return self._build_derived_mixture(backend, marginal, feature_indices)

    def conditional(self, features: FeatureKeys, values: Any) -> Self:
        """Return the distribution of the remaining features, given that `features` equal `values`.

        The remaining features keep their order. `values` (c,) has one entry for each of `features`.
        A table (..., c) gives a batch with one mixture per row, and the rows share the covariances.
        The result is on this mixture's device.
        """
        observed_features = self._resolve_observed_features(features)
        remaining_features = get_remaining_features(self.n_features, observed_features)
        marginal, c = self.marginal(observed_features), len(observed_features)
        if marginal._feature_names is not None:
            check_frame_feature_names(values, marginal._feature_names)
        columns = get_column_labels(values)
        with self._use_parameters(find_tracing_backend(values)) as (backend, model):
            if not isinstance(backend, TracingBackend):
                values = as_array(values, "values")
            else:
                values = backend.convert_input(values, "values")
            shape, dtype = tuple(values.shape) or (1,), self._get_result_dtype(backend)
            if shape[-1] != c or 0 in shape:
                hint = " For a column of values, use values.reshape(-1, 1)." if c == 1 else ""
                raise ValueError(
                    f"values should have the shape ({c},), or (n, {c}) for a batch of n >= 1 "
                    f"mixtures, but has {shape}.{hint}"
                )
            batch_shape = broadcast_with_batch(shape[:-1], self.batch_shape, "values")
            mean_size = len(remaining_features) if model.structure.has_correlations else 0
            check_result_memory(backend, (*batch_shape, self.n_components, 1 + mean_size), dtype)
            X = _convert_argument(backend, values, "values", columns)
            X = X if X.ndim else X[None]
            conditional = condition_parameters(backend, model, observed_features, X, dtype)
            conditional = conditional._replace(weights=marginal.predict_proba(X))
            return self._build_derived_mixture(backend, conditional, remaining_features)

    def _build_regression_output(
        self, backend: Backend, observed_features: list[int]
    ) -> RegressionOutput:
        with self._use_parameters(backend) as (_, model):
            conditional, slope_factors = compute_regression_parameters(
                backend, model, observed_features
            )
            k, q = conditional.means.shape
            slopes = reduce(
                matmul, slope_factors or [backend.full((q, len(observed_features)), 0.0)]
            )
            covariances = model.structure.to_dense(backend, conditional.covariances)
            return RegressionOutput(
                conditional.means,
                *(backend.xp.broadcast_to(m, (k, *m.shape[-2:])) for m in (slopes, covariances)),
            )

    def regress(self, features: FeatureKeys, X: Any) -> tuple[Array, Array]:
        """Compute the conditional mean (..., q) and covariance (..., q, q) of the q other features.

        The last axis of `X` has one entry for each of `features`, in that order.
        """
        observed_features = self._resolve_observed_features(features)
        marginal, q = self.marginal(observed_features), self.n_features - len(observed_features)
        tracing = self._select_tracing_backend(X)
        rows = marginal._validate_rows(X, tracing)
        backend = tracing or get_backend(rows)
        if tracing is not None or self.batch_shape:
            packed = self._evaluate_broadcast(
                rows,
                tracing,
                compute_regression_moments,
                (q + q * q,),
                (observed_features,),
                columns=get_column_labels(X),
            )
        else:
            packed = marginal._evaluate_with_kernel(
                X, self._build_regression_output(backend, observed_features)
            )
        if is_lazy(packed):
            chunks = (*packed.chunks[:-1], q, q)
            layout = {"new_axis": packed.ndim, "chunks": chunks, "dtype": packed.dtype}
            return packed[..., :q], packed[..., q:].rechunk({-1: -1}).map_blocks(
                _reshape_to_square, q, **layout
            )
        with backend.apply_settings():
            return backend.copy(packed[..., :q]), _reshape_to_square(
                backend.copy(packed[..., q:]), q
            )

    def to_torch(self) -> Any:
        """Convert to a differentiable `torch.distributions.MixtureSameFamily`.

        The result is on the mixture's device if that is a Torch device, and otherwise on the CPU.
        """
        mixture = self if self.device.startswith("torch") else self.to("torch:cpu")
        from ._backend.torch_distributions import build_torch_mixture

        with mixture._use_parameters() as (backend, model):
            if model.structure.is_low_rank:
                scales = model.to_public_arrays()[2:]
            elif model.structure.is_dense:
                # U Uᵀ = Σ⁻¹, so the transposed inverse of U is the lower Cholesky factor of Σ.
                scales = [
                    backend.xp.tril(backend.invert_upper_triangular(model.precisions_cholesky).mT)
                ]
            else:
                scales = [1 / model.precisions_cholesky]
            arrays = (model.weights, model.means, *scales)
            return build_torch_mixture(
                *(backend.copy(mixture._cast_result(backend, array)) for array in arrays),
                is_dense=model.structure.is_dense,
            )


def _convert_argument(
    backend: Backend, values: Any, name: str, columns: list[str] | None = None
) -> Array:
    """Convert `values` to the accumulation dtype of `backend`. Untraced values must be finite."""
    if isinstance(backend, TracingBackend):
        return backend.cast(backend.convert_input(values, name), backend.accumulation_dtype)
    array = as_array(values, name)
    array = array.compute() if is_lazy(array) else get_backend(array).detach(array)
    array = move_array(array, backend, backend.accumulation_dtype)
    with name_columns_in_errors(columns):
        check_finite_rows(
            backend, array if array.ndim else array[None], name, "Pass finite values."
        )
    return array


def _check_sample_weight(weights: NumPyArray) -> None:
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, and must not be all zero.")


def _reshape_to_square(flat: Array, q: int) -> Array:
    return reshape_array(flat, (*flat.shape[:-1], q, q))
