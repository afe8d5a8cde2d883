"""Estimator support for `covariance_type="factor"`: family, validation and dense attributes."""

from collections.abc import Mapping
from typing import Any

from .._backend import Array
from .._extensions.factor_analysis.family import FactorAnalysisFamily
from .._model.families import CovarianceFamily
from .validation import is_auto


class LazyDenseAttribute:
    """Descriptor that computes a dense attribute of a factor model on each access.

    Other models store the attribute on the instance, which shadows this descriptor.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type | None = None) -> Array:
        if model is None or "loadings_" not in vars(model):
            class_name = (owner or type(model)).__name__
            raise AttributeError(f"{class_name!r} object has no attribute {self.name!r}")
        return model.mixture_._build_dense_matrices(self.name.removesuffix("_"))


def apply_n_factors(family: CovarianceFamily, n_factors: Any, d: int) -> CovarianceFamily:
    """Set an integer `n_factors` on a factor family for d features. Others are unchanged."""
    if not family.structure.is_low_rank or is_auto(n_factors):
        return family
    if n_factors > (max_factors := max(1, d - 1)):
        raise ValueError(
            f"n_factors must be at most {max_factors} for n_features={d}, because that many "
            f"factors already represent any covariance. Got {n_factors!r} instead."
        )
    return FactorAnalysisFamily(n_factors=int(n_factors))


def apply_fitted_n_factors(
    family: CovarianceFamily, attributes: Mapping[str, Any]
) -> CovarianceFamily:
    """Set the number of factors of a factor family from the shape of `loadings_`."""
    shape = getattr(attributes.get("loadings_"), "shape", ())
    return (
        FactorAnalysisFamily(n_factors=shape[-1])
        if family.structure.is_low_rank and shape
        else family
    )


def check_not_factor_family(family: CovarianceFamily, operation: str, reason: str) -> None:
    if family.structure.is_low_rank:
        raise ValueError(f"{operation} does not support covariance_type='factor': {reason}.")


def check_n_factors_unchanged(fitted_family: CovarianceFamily, n_factors: Any) -> None:
    """Check that a warm start keeps `n_factors`. "auto" reuses the fitted value."""
    if (
        isinstance(fitted_family, FactorAnalysisFamily)
        and not is_auto(n_factors)
        and n_factors != fitted_family.n_factors
    ):
        raise ValueError(
            f"n_factors has changed from {fitted_family.n_factors} to "
            f"{n_factors} since the last fit, so "
            "that fit cannot be continued. Call fit with warm_start=False."
        )
