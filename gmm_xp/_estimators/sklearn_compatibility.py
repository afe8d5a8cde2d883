"""The private interface of scikit-learn's mixtures that other packages depend on."""

import inspect
from abc import ABCMeta
from typing import Any, ClassVar

from .._backend import Array, get_backend
from .._distribution.outputs import compute_row_log_density, compute_weighted_log_prob
from .._distribution.predictor import Predictor
from .mixture_estimator import MixtureEstimator

_SUPPORTED_HOOKS = {"_n_parameters"}


def _is_defined_in(cls: type, *packages: str) -> bool:
    return cls.__module__.startswith(tuple(f"{package}." for package in packages))


def _list_unsupported_hooks(sklearn_class: type) -> set[str]:
    """Return the private methods that `sklearn_class` calls as hooks, but gmm_xp does not."""
    return {
        name
        for parent in sklearn_class.__mro__
        if _is_defined_in(parent, "sklearn.mixture")
        for name, value in vars(parent).items()
        if inspect.isfunction(value) and name.startswith("_") and not name.startswith("__")
    } - _SUPPORTED_HOOKS


class SklearnCompatibleMixture(MixtureEstimator):
    """A virtual subclass of `_sklearn_class`: passes `isinstance`, but inherits nothing.

    The methods are scikit-learn's read-only private methods, with the same names and semantics.
    Their `xp` argument is ignored, since the namespace is inferred from the arrays.
    """

    _sklearn_class: ClassVar[ABCMeta]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_sklearn_class" in vars(cls):
            cls._sklearn_class.register(cls)
        overridden = sorted(
            name
            for name in _list_unsupported_hooks(cls._sklearn_class)
            for parent in cls.__mro__
            if name in vars(parent) and not _is_defined_in(parent, "gmm_xp", "sklearn")
        )
        if overridden:
            raise TypeError(
                f"{cls.__name__} overrides {', '.join(overridden)}, which gmm_xp never calls, so "
                "that code would have no effect. Override a public method such as fit, or inherit "
                f"from sklearn.mixture.{cls._sklearn_class.__name__}."
            )

    def _make_unweighted_predictor(self) -> Predictor:
        """Return a predictor with `_estimate_log_weights` subtracted from its log-weights."""
        return self._get_predictor().unweighted

    def _estimate_log_weights(self, xp: Any = None) -> Array:
        """Return the log-weights, shape (k,)."""
        weights = self._get_predictor().weights
        backend = get_backend(weights)
        with backend.apply_settings():
            return backend.xp.log(weights)

    def _estimate_log_prob(self, X: Any, xp: Any = None) -> Array:
        """Return the log-density of each sample under each component, shape (n, k)."""
        return self._make_unweighted_predictor().evaluate_rows(
            self._check_features(X), compute_weighted_log_prob, self._build_options()
        )

    def _estimate_weighted_log_prob(self, X: Any, xp: Any = None) -> Array:
        """Return `_estimate_log_prob(X) + _estimate_log_weights()`, shape (n, k)."""
        return self._get_predictor().evaluate_rows(
            self._check_features(X), compute_weighted_log_prob, self._build_options()
        )

    def _estimate_log_prob_resp(self, X: Any, xp: Any = None) -> tuple[Array, Array]:
        """Return the log-densities (n,) and the log-responsibilities (n, k)."""
        X, predictor = self._check_features(X), self._get_predictor()
        weighted_log_prob, log_prob_norm = (
            predictor.evaluate_rows(X, output, self._build_options())
            for output in (compute_weighted_log_prob, compute_row_log_density)
        )
        with get_backend(X).apply_settings():
            return log_prob_norm, weighted_log_prob - log_prob_norm[:, None]

    def _e_step(self, X: Any, xp: Any = None) -> tuple[Array, Array]:
        """Return the mean log-density and the log-responsibilities (n, k)."""
        log_densities, log_responsibilities = self._estimate_log_prob_resp(X)
        backend = get_backend(log_densities)
        with backend.apply_settings():
            return backend.xp.mean(log_densities, axis=0), log_responsibilities
