"""Gaussian mixtures fitted by EM on NumPy, Torch, CuPy, JAX and Dask arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._inference.divergences import kl_divergence, wasserstein_distance
from ._io import load
from ._mixture import Mixture

if TYPE_CHECKING:
    from ._estimators import (
        BayesianGaussianMixture,
        DegenerateFitWarning,
        GaussianMixture,
        GaussianMixtureSearch,
        fit_many,
    )
    from ._estimators.bootstrap import bootstrap
    from ._estimators.classifier import GaussianMixtureClassifier
    from ._estimators.imputer import MixtureImputer
    from ._estimators.likelihood_ratio import likelihood_ratio_test
    from ._estimators.merging import merge_components
    from ._estimators.student_t import StudentTMixture
    from ._estimators.student_t_distribution import StudentTDistribution
    from ._estimators.student_t_search import StudentTMixtureSearch
    from ._estimators.tabular import TabularMixture

__version__ = "0.2.0"
__all__ = [
    "BayesianGaussianMixture",
    "DegenerateFitWarning",
    "GaussianMixture",
    "GaussianMixtureClassifier",
    "GaussianMixtureSearch",
    "Mixture",
    "MixtureImputer",
    "StudentTDistribution",
    "StudentTMixture",
    "StudentTMixtureSearch",
    "TabularMixture",
    "bootstrap",
    "fit_many",
    "kl_divergence",
    "likelihood_ratio_test",
    "load",
    "merge_components",
    "wasserstein_distance",
]
_MODULE_BY_NAME = {
    "GaussianMixtureClassifier": "._estimators.classifier",
    "MixtureImputer": "._estimators.imputer",
    "StudentTDistribution": "._estimators.student_t_distribution",
    "StudentTMixture": "._estimators.student_t",
    "StudentTMixtureSearch": "._estimators.student_t_search",
    "TabularMixture": "._estimators.tabular",
    "bootstrap": "._estimators.bootstrap",
    "likelihood_ratio_test": "._estimators.likelihood_ratio",
    "merge_components": "._estimators.merging",
}


def __getattr__(name: str) -> Any:
    # Import lazily, because scikit-learn and Matplotlib take about a second to import.
    if name == "plot":
        return import_module(".plot", __name__)
    if name in __all__:
        return getattr(import_module(_MODULE_BY_NAME.get(name, "._estimators"), __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
