"""The base class of `Mixture`: parameter storage, construction, device transfer and saving."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self, TypeAlias

from ._backend import (
    NUMPY,
    Array,
    Backend,
    DType,
    TracingBackend,
    find_tracing_backend,
    get_backend,
    get_device_backend,
    match_float_dtype,
    move_array,
    register_pytree,
)
from ._columns import (
    align_feature_rows,
    align_features,
    resolve_feature_names,
    validate_feature_names,
)
from ._distribution.batches import validate_batch_key
from ._distribution.blocks import index_batch_axes
from ._distribution.parameters import (
    DistributionParameters,
    build_concrete_parameters,
    build_traced_parameters,
    to_public_shape,
)
from ._distribution.predictor import Predictor
from ._extensions.factor_analysis.family import FactorAnalysisFamily, resolve_family
from ._io import ModelRecord, PathOrFile, save_model
from ._model.families import FAMILY_CODES, SKLEARN_TYPE_CODES, CovarianceFamily
from ._model.structure import DENSE, CovarianceStructure
from ._validation import (
    broadcast_shapes,
    check_dense_memory,
    check_factor_shapes,
    check_mixture_shapes,
    check_saved_parameters,
    check_traced_parameters,
    get_core_ndims,
    to_finite_array,
    validate_factor_parameters,
    validate_mixture_parameters,
)

FeatureNames: TypeAlias = tuple[str, ...] | None

_FAMILY_BY_STRUCTURE = {
    family.structure.name: family for family in map(CovarianceFamily, SKLEARN_TYPE_CODES.values())
}
_NAMED_FAMILY_BY_CODE = {
    code: _FAMILY_BY_STRUCTURE[CovarianceFamily(code).structure.name] for code in FAMILY_CODES
} | {"factor": FactorAnalysisFamily()}
"""The named family that contains each code. Precomputed, since `torch.compile` can't trace it."""


class MixtureBase:
    """Stores the parameter arrays. `Mixture` adds the operations on the distribution."""

    __slots__ = (
        "_constant_batch_shape",
        "_constant_predictor",
        "_family",
        "_feature_names",
        "_parameter_arrays",
    )
    _family: CovarianceFamily
    _feature_names: FeatureNames
    _parameter_arrays: tuple[Array, Array, Array, Array | None]
    """The family's `fields`. Mutable covariances have no Cholesky factors, which would go stale."""
    _constant_predictor: Predictor | None
    """None if the parameters are mutable or traced. For a batch, it only holds the arrays."""
    _constant_batch_shape: tuple[int, ...] | None
    """None if the parameters are not constant, since pytree leaves need not have a shape."""

    def __init__(
        self,
        weights: Any,
        means: Any,
        covariances: Any,
        covariance_type: str = "full",
        feature_names: Sequence[str] | None = None,
    ) -> None:
        family = _NAMED_FAMILY_BY_CODE[resolve_family(covariance_type).code]
        if family.structure.is_low_rank:
            raise ValueError(
                "covariance_type='factor' requires loadings instead of covariances. Use "
                "Mixture.from_factors(weights, means, loadings, specific_variances)."
            )
        if (feature_names := resolve_feature_names(feature_names, means)) is not None:
            means = align_features(means, "means", feature_names)
            if not family.structure.is_spherical:
                covariances = align_features(
                    covariances, "covariances", feature_names, family.structure.is_dense
                )
        inputs = (weights, means, covariances)
        backend = find_tracing_backend(means, covariances, weights)
        if backend is None:
            values: list[Any] = validate_mixture_parameters(family, *inputs)
        else:
            values = [
                _adopt_parameter(backend, *pair)
                for pair in zip(inputs, family.parameter_names[:3], strict=True)
            ]
            check_mixture_shapes(family, *values)
            if backend.is_concrete(*values):
                check_traced_parameters(backend, family, *values)
            values.append(None)
        d = values[1].shape[-1]
        resolve_family(covariance_type, d)  # some codes are for one feature only
        self._set_state(family, values, validate_feature_names(feature_names, d), backend is None)

    @classmethod
    def from_factors(
        cls,
        weights: Any,
        means: Any,
        loadings: Any,
        specific_variances: Any,
        feature_names: Sequence[str] | None = None,
    ) -> Self:
        """Build a mixture of factor analyzers, whose covariances are W Wᵀ + diag(ψ).

        Parameters
        ----------
        weights : array of shape (..., k)
        means : array of shape (..., k, d)
        loadings : array of shape (..., k, d, q)
            Each component's W.
        specific_variances : array of shape (..., k, d)
            Each component's ψ, all above 0.
        feature_names : d strings, optional
            As for `Mixture`. A frame of `loadings` has the features in its index.
        """
        if (feature_names := resolve_feature_names(feature_names, means)) is not None:
            means = align_features(means, "means", feature_names)
            loadings = align_feature_rows(loadings, "loadings", feature_names)
            specific_variances = align_features(
                specific_variances, "specific_variances", feature_names
            )
        inputs, family = (
            (weights, means, loadings, specific_variances),
            _NAMED_FAMILY_BY_CODE["factor"],
        )
        backend = find_tracing_backend(means, loadings, specific_variances, weights)
        if backend is None:
            values = validate_factor_parameters(*inputs)
        else:
            values = [
                _adopt_parameter(backend, *pair)
                for pair in zip(inputs, family.parameter_names, strict=True)
            ]
            check_factor_shapes(*values)
            if backend.is_concrete(*values):
                validate_factor_parameters(*values)
        names = validate_feature_names(feature_names, values[1].shape[-1])
        return cls._from_arrays(family, values, names, backend is None)

    def _set_state(
        self,
        family: CovarianceFamily,
        values: Sequence[Any],
        names: FeatureNames,
        is_constant: bool,
    ) -> None:
        object.__setattr__(self, "_family", family)
        object.__setattr__(self, "_parameter_arrays", tuple(values))
        object.__setattr__(self, "_feature_names", names)
        object.__setattr__(
            self, "_constant_predictor", Predictor(family, *values) if is_constant else None
        )
        object.__setattr__(
            self, "_constant_batch_shape", self._compute_batch_shape() if is_constant else None
        )
        register_pytree(type(self))

    @classmethod
    def _from_arrays(
        cls,
        family: CovarianceFamily,
        values: Sequence[Any],
        names: FeatureNames,
        is_constant: bool = True,
    ) -> Self:
        """Wrap `values` without validating or copying them. The fourth array may be omitted."""
        values = (*values, None)[:4]
        is_constant = is_constant and values[3] is not None
        mixture = object.__new__(cls)
        mixture._set_state(_NAMED_FAMILY_BY_CODE[family.code], values, names, is_constant)
        return mixture

    @classmethod
    def _from_copies(
        cls, family: CovarianceFamily, values: Sequence[Array], names: FeatureNames
    ) -> Self:
        """Build from copies of all four of the family's `fields`, which must already be valid."""
        with get_backend(values[1]).disable_tracing():
            return cls._from_arrays(
                family, [get_backend(a).copy_read_only(a) for a in values], names
            )

    def _replace_feature_names(self, names: Any) -> Self:
        names, is_constant = (
            validate_feature_names(names, self.n_features),
            self._constant_predictor is not None,
        )
        return self._from_arrays(self._family, self._parameter_arrays, names, is_constant)

    @property
    def _leaves(self) -> tuple[Array, ...]:
        """The pytree leaves: the parameters passed to the constructor."""
        return (
            self._parameter_arrays
            if self._family.structure.is_low_rank
            else self._parameter_arrays[:3]
        )

    def _flatten(self) -> tuple[tuple[Array, ...], tuple[CovarianceFamily, FeatureNames]]:
        return self._leaves, (self._family, self._feature_names)

    @classmethod
    def _unflatten(
        cls, static: tuple[CovarianceFamily, FeatureNames], leaves: Sequence[Any]
    ) -> Self:
        """Rebuild from unvalidated `leaves`: gradients, stacked parameters or placeholders."""
        return cls._from_arrays(static[0], leaves, static[1], is_constant=False)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Mixture is immutable. Build a new one with the changed values.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._constant_predictor is None:
            return self._from_arrays, (
                self._family,
                self._parameter_arrays,
                self._feature_names,
                False,
            )
        return self._from_copies, (self._family, self._parameter_arrays, self._feature_names)

    def __repr__(self) -> str:
        batch = f"batch_shape={self.batch_shape}, " if self.batch_shape else ""
        return (
            f"Mixture({batch}n_components={self.n_components}, n_features={self.n_features}, "
            f"covariance_type={self.covariance_type!r}, device={self.device!r})"
        )

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> Self:
        """Select from a batch, with an integer or a slice for each of its first axes."""
        indices = validate_batch_key(key, self.batch_shape)
        is_constant = self._constant_predictor is not None
        arrays = self._parameter_arrays if is_constant else self._leaves
        values = [
            index_batch_axes(array, ndim, indices)
            for array, ndim in zip(arrays, get_core_ndims(self._family), strict=False)
        ]
        if is_constant:
            return self._from_copies(self._family, values, self._feature_names)
        return self._from_arrays(self._family, values, self._feature_names, is_constant=False)

    def _compute_batch_shape(self) -> tuple[int, ...]:
        pairs = zip(self._leaves, get_core_ndims(self._family), strict=False)
        return broadcast_shapes(*[array.shape[:-ndim] for array, ndim in pairs])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The broadcast leading axes of the parameters; () for a single mixture."""
        if self._constant_batch_shape is None:
            return self._compute_batch_shape()
        return self._constant_batch_shape

    def _check_unbatched(self, operation: str) -> None:
        if self.batch_shape:
            raise ValueError(
                f"{operation} requires a single mixture, got batch_shape={self.batch_shape}. "
                "Select one by its index, as in mixture[0]."
            )

    @property
    def _predictor(self) -> Predictor:
        """The predictor of a single mixture, for the current parameter values."""
        self._check_unbatched("This operation")
        return self._get_concrete_parameters()

    def _get_concrete_parameters(self) -> Predictor:
        """Return the current parameter values, validated and detached from autodiff."""
        if self._constant_predictor is not None:
            return self._constant_predictor
        tracing = find_tracing_backend(*self._parameter_arrays)
        if tracing is not None and not tracing.is_concrete(*self._parameter_arrays):
            raise TypeError(
                "This method needs the parameters' values as concrete arrays, but they are "
                "tracers. Call it outside jax.jit, jax.vmap or torch.compile."
            )
        weights, family = to_finite_array(self._parameter_arrays[0], "weights"), self._family
        inputs = weights / abs(weights.sum(axis=-1, keepdims=True)), *self._leaves[1:]
        if family.structure.is_low_rank:
            return Predictor(family, *validate_factor_parameters(*inputs))
        return Predictor(family, *validate_mixture_parameters(family, *inputs))

    def _get_concrete_arrays(self) -> list[Array]:
        predictor = self._get_concrete_parameters()
        return [
            predictor.weights,
            predictor.means,
            predictor.covariances,
            predictor.precisions_cholesky,
        ]

    def _protect_array(self, array: Array) -> Array:
        """Copy a constant array unless it is NumPy's, the only library with read-only arrays."""
        if self._constant_predictor is None:
            return array
        backend = resolve_array_backend(array)
        return array if backend is NUMPY else backend.copy(array)

    @property
    def weights(self) -> Array:
        """Shape (..., k). Each parameter keeps its own batch axes, without broadcasting."""
        return self._protect_array(self._parameter_arrays[0])

    @property
    def means(self) -> Array:
        """Shape (..., k, d)."""
        return self._protect_array(self._parameter_arrays[1])

    @property
    def covariances(self) -> Array:
        """In the shape of `covariance_type`. For "factor" it is (k, d, d), built on each call."""
        if self._family.structure.is_low_rank:
            return self._build_dense_matrices("covariances")
        return self._protect_array(self._parameter_arrays[2])

    @property
    def precisions_cholesky(self) -> Array:
        """Upper-triangular U with U Uᵀ = Σ⁻¹, in the shape of `covariances`."""
        if self._family.structure.is_low_rank:
            return self._build_dense_matrices("precisions_cholesky")
        if self._constant_predictor is not None:
            return self._protect_array(self._parameter_arrays[3])
        with self._use_parameters() as (backend, model):
            return self._cast_result(
                backend, to_public_shape(model.structure, model.precisions_cholesky)
            )

    def _build_dense_matrices(self, name: str) -> Array:
        """Build "covariances", "precisions" or "precisions_cholesky" (k, d, d) from loadings."""
        with self._use_parameters() as (backend, model):
            if not isinstance(backend, TracingBackend):
                n_matrices = math.prod(model.covariances.shape[:-2])
                check_dense_memory(backend, n_matrices, self.n_features)
            matrices = model.structure.to_dense(backend, model.covariances)
            if name != "covariances":
                matrices = DENSE.compute_precision_cholesky(backend, matrices)
            return self._cast_result(
                backend, DENSE.compute_precisions(matrices) if name == "precisions" else matrices
            )

    def _get_factor_parameter(self, field_index: int, name: str) -> Array:
        if not self._family.structure.is_low_rank:
            raise AttributeError(
                f"{name} is only available for covariance_type='factor', but this mixture has "
                f"covariance_type={self.covariance_type!r}."
            )
        return self._protect_array(self._parameter_arrays[field_index])

    @property
    def loadings(self) -> Array:
        """Shape (..., k, d, q), for "factor" only."""
        return self._get_factor_parameter(2, "loadings")

    @property
    def specific_variances(self) -> Array:
        """Shape (..., k, d), for "factor" only."""
        return self._get_factor_parameter(3, "specific_variances")

    @property
    def covariance_type(self) -> str:
        """One of "full", "tied", "diag", "spherical" and "factor"."""
        return self._family.structure.name

    @property
    def n_components(self) -> int:
        """The number of components, k."""
        return self._parameter_arrays[1].shape[-2]

    @property
    def n_features(self) -> int:
        """The number of features, d."""
        return self._parameter_arrays[1].shape[-1]

    @property
    def feature_names(self) -> FeatureNames:
        """The column names of the fitted DataFrame, or None."""
        return self._feature_names

    @property
    def device(self) -> str:
        """The device of the parameters, such as "cpu" or "torch:cuda:0"."""
        return get_backend(self._parameter_arrays[1]).name

    @contextmanager
    def _use_parameters(
        self, backend: Backend | None = None
    ) -> Iterator[tuple[Backend, DistributionParameters]]:
        """Enter the backend's context, and yield it with the parameters in its accumulation dtype.

        `backend` defaults to that of the parameters.
        """
        backend = (
            backend
            or find_tracing_backend(*self._parameter_arrays)
            or get_backend(self._parameter_arrays[1])
        )
        if isinstance(backend, TracingBackend):
            is_constant = self._constant_predictor is not None
            arrays = self._parameter_arrays if is_constant else self._leaves
            with backend.apply_settings():
                yield (
                    backend,
                    build_traced_parameters(backend, self._family.structure, arrays, is_constant),
                )
        else:
            with backend.disable_tracing():
                yield backend, build_concrete_parameters(backend, self._get_concrete_parameters())

    def _get_result_dtype(self, backend: Backend) -> DType:
        """Return the float dtype of `backend` that has the precision of the means."""
        means = self._parameter_arrays[1]
        parameter_backend = resolve_array_backend(means)
        return match_float_dtype(
            parameter_backend.get_result_dtype(means), parameter_backend, backend
        )

    def _cast_result(self, backend: Backend, array: Array) -> Array:
        return backend.cast(array, self._get_result_dtype(backend))

    def to(self, device: Any) -> Self:
        """Return this mixture on `device`: "cpu", "cuda", "torch:cuda:1", or a device object.

        Gradients propagate through a transfer within Torch or within JAX.
        """
        backend, tracing = get_device_backend(device), find_tracing_backend(*self._parameter_arrays)
        if self._constant_predictor is None and tracing is not None and tracing.xp is backend.xp:
            moved = [tracing.move_to_device(array, backend.device) for array in self._leaves]
            return self._from_arrays(self._family, moved, self._feature_names, is_constant=False)
        return self._from_copies(
            self._family,
            [move_array(array, backend) for array in self._get_concrete_arrays()],
            self._feature_names,
        )

    def save(self, path: PathOrFile) -> None:
        """Write one `.npz` archive, at exactly `path` or to a binary file, for `gmm_xp.load`."""
        save_model(self, path)

    def _to_record(self) -> ModelRecord:
        parameters = {"covariance_type": self.covariance_type, "feature_names": self._feature_names}
        arrays = dict(zip(self._family.parameter_names, self._get_concrete_arrays(), strict=True))
        return ModelRecord("Mixture", parameters, arrays)

    @classmethod
    def _from_record(cls, record: ModelRecord) -> Self:
        """Check that the saved arrays are consistent, and restore them bit for bit."""
        family = resolve_family(record.parameters["covariance_type"])
        values = [record.fitted_attributes[name] for name in family.parameter_names]
        check_saved_parameters(family, *values, allow_batch=True)
        return cls._from_copies(family, values, None)._replace_feature_names(
            record.parameters.get("feature_names")
        )


def _adopt_parameter(backend: TracingBackend, values: Any, name: str) -> Array:
    """Return a traced parameter itself, or a private copy of an untraced one."""
    if find_tracing_backend(values) is not None:
        return values
    array = backend.convert_input(values, name)
    return backend.copy(backend.cast(array, backend.get_result_dtype(array)))


def get_named_family(structure: CovarianceStructure) -> CovarianceFamily:
    """Return the family whose `covariance_type` is the name of `structure`."""
    return _FAMILY_BY_STRUCTURE.get(structure.name, _NAMED_FAMILY_BY_CODE["factor"])


def resolve_array_backend(array: Array) -> Backend:
    return find_tracing_backend(array) or get_backend(array)
