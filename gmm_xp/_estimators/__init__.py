"""The scikit-learn estimators: thin wrappers, and the only layer with mutable model state."""

from .batch_fit import fit_many
from .bayesian import BayesianGaussianMixture
from .fit_warnings import DegenerateFitWarning
from .gaussian import GaussianMixture
from .search import GaussianMixtureSearch

__all__ = [
    "BayesianGaussianMixture",
    "DegenerateFitWarning",
    "GaussianMixture",
    "GaussianMixtureSearch",
    "fit_many",
]
