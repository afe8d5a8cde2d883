"""Validation, batching and warnings shared by `bootstrap` and `likelihood_ratio_test`."""

from typing import Any

from sklearn.exceptions import ConvergenceWarning

from .._backend import NumPyArray, is_lazy
from .._validation import is_integer
from .capabilities import Feature, check_combination
from .fit_warnings import warn_caller
from .gaussian import GaussianMixture
from .mixture_estimator import MixtureEstimator
from .search import GaussianMixtureSearch
from .validation import MAX_REPETITIONS


def check_resampling_estimator(entry_point: Feature, model: Any, X: Any) -> GaussianMixture:
    """Check that `model` and `X` support `entry_point`. Return `model`, or a search's best."""
    if isinstance(model, GaussianMixtureSearch):
        model = model._get_fitted_model()
    if isinstance(model, MixtureEstimator):
        features = [entry_point, *model._list_features(fitted=False)]
        if "means_" in vars(model):
            features += model._list_features(fitted=True)
        check_combination(*features, *[Feature.DASK] * is_lazy(X))
    if not isinstance(model, GaussianMixture):
        raise TypeError(
            f"{entry_point} takes gmm_xp's GaussianMixture or a fitted GaussianMixtureSearch, not "
            f"{type(model).__module__}.{type(model).__name__}."
        )
    return model


def check_n_resamples(n_resamples: Any, minimum: int) -> None:
    if not (is_integer(n_resamples, minimum) and n_resamples <= MAX_REPETITIONS):
        raise ValueError(
            f"n_resamples must be an integer from {minimum} to {MAX_REPETITIONS:,}. "
            f"Got {n_resamples!r} instead."
        )


def split_into_batches(n_items: int, max_batch_size: int) -> list[range]:
    """Split `n_items` into the fewest near-equal ranges of at most `max_batch_size` items."""
    batch_size = -(-n_items // -(-n_items // max(1, max_batch_size)))
    return [
        range(start, min(n_items, start + batch_size)) for start in range(0, n_items, batch_size)
    ]


def warn_if_unconverged(converged: NumPyArray, max_iter: int, hint: str) -> None:
    """Warn if 1% or more of the resamples did not converge.

    A smaller fraction has a negligible effect on an interval or a p-value.
    """
    if (~converged).mean() >= 0.01:
        warn_caller(
            f"{(~converged).sum()} of {converged.size} resamples did not converge in {max_iter} "
            f"iterations. {hint}",
            ConvergenceWarning,
        )
