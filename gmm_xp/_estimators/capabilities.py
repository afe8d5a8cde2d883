"""Unsupported feature combinations. The errors, their tests and the manual use this table."""

from enum import StrEnum
from itertools import combinations


class Feature(StrEnum):
    """An optional feature, under the name by which a user selects it."""

    BAYESIAN = "BayesianGaussianMixture"
    FACTORS = "covariance_type='factor'"
    NOISE = "noise"
    FIXED = "fixed"
    LABELS = "labels"
    MISSING = "missing='marginalize'"
    MEASUREMENT_COV = "measurement_cov"
    DASK = "a Dask array"
    PARTIAL_FIT = "partial_fit"
    BOOTSTRAP = "bootstrap"
    LIKELIHOOD_RATIO_TEST = "likelihood_ratio_test"


ENTRY_POINTS = frozenset({Feature.PARTIAL_FIT, Feature.BOOTSTRAP, Feature.LIKELIHOOD_RATIO_TEST})
"""Separate entry points, which are mutually exclusive."""

_USE_GAUSSIAN_MIXTURE = "Use GaussianMixture."
_USE_POSTERIOR = (
    "Its posterior already quantifies the uncertainty, and gives redundant components a "
    "negligible weight. Pass a GaussianMixture."
)
_USE_FIT = "Use fit, with a Dask array or a memory map if X does not fit in memory."
_USE_SEARCH = "Compare such models on held-out rows, or with GaussianMixtureSearch."
_RESAMPLE_MEASUREMENT_COV = (
    "Resample X together with measurement_cov, and call fit on each resample."
)
_USE_COMPUTE = "Every refit would read each chunk again. Pass X.compute(), or a memory map."

UNSUPPORTED_COMBINATIONS: dict[tuple[Feature, Feature], str] = {
    (Feature.BAYESIAN, Feature.FACTORS): _USE_GAUSSIAN_MIXTURE,
    (Feature.BAYESIAN, Feature.NOISE): _USE_GAUSSIAN_MIXTURE,
    (Feature.BAYESIAN, Feature.FIXED): _USE_GAUSSIAN_MIXTURE,
    (Feature.BAYESIAN, Feature.MEASUREMENT_COV): (
        "Use GaussianMixture, or GaussianMixtureSearch to select the number of components."
    ),
    (Feature.BAYESIAN, Feature.PARTIAL_FIT): _USE_GAUSSIAN_MIXTURE,
    (Feature.BAYESIAN, Feature.BOOTSTRAP): _USE_POSTERIOR,
    (Feature.BAYESIAN, Feature.LIKELIHOOD_RATIO_TEST): _USE_POSTERIOR,
    (Feature.FACTORS, Feature.MEASUREMENT_COV): (
        "Each sample would require a dense (d, d) matrix. Use covariance_type='diag' or 'full'."
    ),
    (Feature.FACTORS, Feature.PARTIAL_FIT): _USE_FIT,
    (Feature.FACTORS, Feature.BOOTSTRAP): (
        "The loadings are identified only up to a rotation, and the covariances are never built."
    ),
    (Feature.FACTORS, Feature.LIKELIHOOD_RATIO_TEST): _USE_SEARCH,
    (Feature.NOISE, Feature.MEASUREMENT_COV): "Add one more component for the outliers instead.",
    (Feature.NOISE, Feature.PARTIAL_FIT): _USE_FIT,
    (Feature.NOISE, Feature.LIKELIHOOD_RATIO_TEST): _USE_SEARCH,
    (Feature.FIXED, Feature.LIKELIHOOD_RATIO_TEST): (
        "It cannot apply to both k and k + 1 components. Set fixed=None."
    ),
    (Feature.LABELS, Feature.LIKELIHOOD_RATIO_TEST): _USE_SEARCH,
    (Feature.MEASUREMENT_COV, Feature.PARTIAL_FIT): _USE_FIT,
    (Feature.MEASUREMENT_COV, Feature.BOOTSTRAP): _RESAMPLE_MEASUREMENT_COV,
    (Feature.MEASUREMENT_COV, Feature.LIKELIHOOD_RATIO_TEST): _USE_SEARCH,
    (Feature.DASK, Feature.BOOTSTRAP): _USE_COMPUTE,
    (Feature.DASK, Feature.LIKELIHOOD_RATIO_TEST): _USE_COMPUTE,
}
"""Maps each pair, in `Feature` order, to its error hint. All other pairs are supported."""


def check_combination(*features: Feature) -> None:
    """Raise an error if any two of `features` cannot be combined."""
    for pair in combinations([feature for feature in Feature if feature in features], 2):
        if pair in UNSUPPORTED_COMBINATIONS:
            raise UnsupportedCombinationError(
                f"{pair[0]} cannot be combined with {pair[1]}. {UNSUPPORTED_COMBINATIONS[pair]}"
            )


class UnsupportedCombinationError(ValueError, TypeError):
    """Both a `ValueError` and a `TypeError`, like scikit-learn's `InvalidParameterError`."""
