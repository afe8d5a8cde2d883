"""Support for fitted attributes that users edit, set partially, or set in another convention."""

from collections.abc import Iterable, Mapping
from typing import Any

from sklearn.exceptions import NotFittedError

from .._backend import NUMPY, Array, as_array, get_backend
from .._mixture import Mixture
from .._model.families import CovarianceFamily
from .._validation import to_finite_array, validate_factor_parameters, validate_spd_matrices
from .attributes import DENSE_ATTRIBUTES, list_parameter_attributes


class AttributeSnapshot:
    """Copies of attributes, used to invalidate cached values when an attribute is edited."""

    def __init__(self, attributes: dict[str, Any], names: Iterable[str]) -> None:
        self.values = {name: _copy_attribute(attributes.get(name), name) for name in names}

    def matches(self, attributes: dict[str, Any], names: Iterable[str]) -> bool:
        """Return whether the attributes in `names` are unchanged. Empty `names` compares all."""
        return all(
            name in self.values
            and _is_attribute_equal(attributes.get(name), self.values[name], name)
            for name in names or self.values
        )


def _copy_attribute(value: Any, name: str) -> Any:
    if value is None or isinstance(value, float):
        return value
    if isinstance(value, tuple) and name == "weight_concentration_":
        return tuple(_copy_attribute(item, "") for item in value)
    array = as_array(value, name)
    backend = get_backend(array)
    with backend.disable_tracing():
        return backend.copy_read_only(backend.detach(array))


def _is_attribute_equal(value: Any, snapshot_value: Any, name: str) -> bool:
    if snapshot_value is None or isinstance(snapshot_value, float):
        return value is snapshot_value
    if isinstance(snapshot_value, tuple):
        is_same_length = isinstance(value, tuple) and len(value) == len(snapshot_value)
        return is_same_length and all(
            _is_attribute_equal(*pair, name) for pair in zip(value, snapshot_value, strict=True)
        )
    if value is None or isinstance(value, float):
        return False
    backend = get_backend(snapshot_value)
    # Skip conversion if the types match, except for JAX arrays, which may be sharded.
    array = (
        value
        if type(value) is type(snapshot_value) and not backend.is_jit_compiled
        else as_array(value, name)
    )
    return (
        get_backend(array) is backend
        and array.dtype == snapshot_value.dtype
        and backend.is_unchanged(array, snapshot_value)
    )


def list_tracked_attributes(family: CovarianceFamily) -> tuple[str, ...]:
    """Return the names of the attributes that invalidate the cache when edited.

    For a factor model this includes the dense attributes, so that setting one raises an error.
    """
    return list_parameter_attributes(family) + DENSE_ATTRIBUTES * family.structure.is_low_rank


def build_mixture_from_attributes(
    family: CovarianceFamily, values: dict[str, Any], has_noise: bool
) -> Mixture:
    """Build a `Mixture` from `values`, which are private copies of the tracked attributes."""
    weights, *other_parameters = (values[name] for name in list_parameter_attributes(family))
    is_missing = [value is None for value in other_parameters[1:]]
    if weights is None or (any if family.structure.is_low_rank else all)(is_missing):
        conjunction = "and" if family.structure.is_low_rank else "or"
        required_names = f" {conjunction} ".join(list_parameter_attributes(family)[2:])
        raise NotFittedError(
            f"A manually specified model requires weights_, means_, and {required_names}."
        )
    weights = _normalize_weights(weights) if has_noise else weights
    if not family.structure.is_low_rank:
        return _build_mixture_from_matrices(family, weights, *other_parameters)
    for name in DENSE_ATTRIBUTES:
        if values[name] is not None:
            raise ValueError(
                f"{name} was assigned manually, but a model with covariance_type='factor' is "
                f"defined by loadings_ and specific_variances_. Delete {name}, and edit those "
                "attributes instead."
            )
    validate_factor_parameters(_normalize_weights(weights), *other_parameters)
    if len({(get_backend(a), a.dtype) for a in (weights, *other_parameters)}) > 1:
        return Mixture.from_factors(weights, *other_parameters)
    return Mixture._from_arrays(family, (weights, *other_parameters), None)


def _build_mixture_from_matrices(
    family: CovarianceFamily,
    weights: Array,
    means: Array,
    covariances: Array | None,
    precisions_cholesky: Array | None,
) -> Mixture:
    """Build a `Mixture`. `precisions_cholesky` may be any F with F Fᵀ = Σ⁻¹."""
    if precisions_cholesky is not None:
        if covariances is not None and (
            not family.structure.is_dense or _is_upper_triangular(precisions_cholesky)
        ):
            return Mixture._from_arrays(
                family, (weights, means, covariances, precisions_cholesky), None
            )
        (k, d), name, structure = means.shape, "precisions_cholesky_", family.structure
        precisions_cholesky = family.to_internal_shape(
            NUMPY, to_finite_array(precisions_cholesky, name, family.get_covariance_shape(k, d)), d
        )
        precisions = family.to_public_shape(structure.compute_precisions(precisions_cholesky))[0]
        _, covariances_cholesky = validate_spd_matrices(
            precisions, f"{name} times its transpose", family, k, d
        )
        covariances = family.to_public_shape(structure.compute_precisions(covariances_cholesky))[0]
    return Mixture(weights, means, covariances, family.code)


def build_array_attributes(mixture: Mixture) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the attributes that define `mixture`, and the derived arrays that a fit sets."""
    backend, family = get_backend(mixture.means), mixture._family
    with backend.apply_settings():
        arrays = {
            name: backend.copy(getattr(mixture, name[:-1]))
            for name in list_parameter_attributes(family)
        }
        derived = {"shrinkage_": backend.xp.zeros_like(arrays["weights_"])}
        if not family.structure.is_low_rank:
            derived["precisions_"] = family.structure.compute_precisions(
                arrays["precisions_cholesky_"]
            )
    return arrays, derived


def check_precisions_consistent(family: CovarianceFamily, attributes: Mapping[str, Any]) -> None:
    """Check that `precisions_` agrees with `precisions_cholesky_` in a loaded model."""
    if family.structure.is_low_rank:
        if any(name in attributes for name in DENSE_ATTRIBUTES):
            raise ValueError(f"A model with loadings_ must not store any of {DENSE_ATTRIBUTES}.")
        return
    k, d = attributes["means_"].shape
    precisions, precisions_cholesky = (
        family.to_internal_shape(
            NUMPY, to_finite_array(attributes[name], name, family.get_covariance_shape(k, d)), d
        )
        for name in ("precisions_", "precisions_cholesky_")
    )
    tolerance = 1e-4 * family.structure.compute_precisions(abs(precisions_cholesky))
    if (
        abs(family.structure.compute_precisions(precisions_cholesky) - precisions) > tolerance
    ).any():
        raise ValueError("precisions_ does not match precisions_cholesky_.")


def _normalize_weights(weights: Array) -> Array:
    backend = get_backend(weights)
    with backend.disable_tracing():
        return backend.copy_read_only(weights / backend.xp.sum(weights))


def _is_upper_triangular(precisions_cholesky: Array) -> bool:
    backend = get_backend(precisions_cholesky)
    with backend.disable_tracing():
        return not backend.to_host(backend.xp.any(backend.xp.tril(precisions_cholesky, k=-1) != 0))
