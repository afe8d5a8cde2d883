"""`MixtureImputer`: a transformer that fills in missing values."""

import copy
from typing import Any, Self

from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from .._backend import Array, as_matrix, get_backend, shard_like, to_device_name
from .._columns import get_column_labels
from .._dataset.validation import name_columns_in_errors
from .._distribution.outputs import compute_conditional_means
from .._distribution.predictor import RuntimeOptions
from .._mixture import Mixture
from .._model_selection.ensemble import fit_ensemble
from .._validation import is_integer, validate_per_row_array
from .attributes import FittedState, build_fitted_attributes
from .base import Estimator, build_feature_attributes, replicate_across_devices
from .fit_warnings import DegenerateFitWarning
from .gaussian import GaussianMixture
from .inputs import build_source, open_dataset
from .validation import (
    check_input_features,
    check_settings,
    is_auto,
    warn_if_feature_names_mismatch,
)

_PARAMETER_ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_cholesky_")


def _average_mixtures(members: list[dict[str, Any]]) -> dict[str, Array]:
    """Concatenate the components in the fitted attributes `members`, each with equal weight."""
    backend = get_backend(members[0]["means_"])
    with backend.apply_settings():
        arrays = {
            name: backend.xp.concat([member[name] for member in members])
            for name in _PARAMETER_ATTRIBUTES
        }
        return arrays | {"weights_": arrays["weights_"] / len(members)}


class MixtureImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Replace each NaN by its conditional mean under a Gaussian mixture, given the rest of its row.

    The mixture has full covariances, and is fitted by EM to the incomplete rows, whose values must
    be missing at random. The columns need no scaling. Observed values are returned unchanged.

    Parameters
    ----------
    n_components : "auto" or int, default="auto"
        "auto" averages mixtures of 1, 2, 4 and 8 components, omitting those with fewer than d + 1
        rows per component. It fits them to a sample of max(3000, 300·d) rows, or more if a
        column is mostly missing. An integer fits one `GaussianMixture` of that size to all rows.
    random_state : int, RandomState or Generator, optional
        Seeds the sample of rows, or the initialization for an integer `n_components`.
    device : str or device object, default="auto"
        The compute device, as for `GaussianMixture`. Results are on the device of `X`.
    n_jobs : int, optional
        CPU threads. None uses as many as BLAS is allowed; -1 uses all cores.

    Attributes
    ----------
    mixture_ : Mixture
        The distribution of the complete rows.
    n_components_ : int
        Its number of components. For "auto", the total of the averaged mixtures.
    n_features_in_ : int
    feature_names_in_ : array of str
        Set only by a data frame whose column labels are strings.
    device_ : str
        The device on which the fit ran.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from gmm_xp import MixtureImputer
    >>> imputer = MixtureImputer().fit(load_iris().data)
    >>> imputer.transform([[5.0, 3.4, np.nan, 0.2]]).round(1)
    array([[5. , 3.4, 1.5, 0.2]])
    """

    _fitted_attribute_names = (
        *("mixture_", "n_components_", "device_"),
        *("n_features_in_", "feature_names_in_", "_columns"),
    )

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        random_state: Any = None,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    def _make_mixture_estimator(self) -> GaussianMixture:
        """Validate the parameters, and pass them to a `GaussianMixture`."""
        if not (is_auto(self.n_components) or is_integer(self.n_components, 1)):
            raise ValueError(
                f"The 'n_components' parameter of {type(self).__name__} must be 'auto' or an "
                f"integer of 1 or more. Got {self.n_components!r} instead."
            )
        check_settings(self, n_jobs=self.n_jobs)
        return GaussianMixture(
            1 if is_auto(self.n_components) else int(self.n_components),
            missing="marginalize",
            random_state=self.random_state,
            device=self.device,
            n_jobs=self.n_jobs,
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. If this fails or is interrupted, the previous fit is retained.

        Parameters
        ----------
        X : array of shape (n, d)
            As for `GaussianMixture`. NaN, None and masked entries are missing. Every column needs
            an observed value.
        y : ignored
        sample_weight : array of shape (n,), optional
            As for `GaussianMixture`.
        """
        estimator, matrix = self._make_mixture_estimator(), as_matrix(X)
        source = build_source(matrix, get_column_labels(X))
        settings = estimator._build_settings(source.backend, matrix.shape[1])
        if is_auto(self.n_components):
            with open_dataset(matrix, source, estimator._build_options(), sample_weight) as dataset:
                members = [
                    build_fitted_attributes(result)[0] for result in fit_ensemble(dataset, settings)
                ]
            arrays = replicate_across_devices(_average_mixtures(members), X)
            state = FittedState(members[0] | arrays, [])
        else:
            state = estimator._compute_fit(X, sample_weight, None)
        fitted, pending_warnings = state
        feature_attributes = build_feature_attributes(X)
        columns = feature_attributes["_columns"]
        mixture = Mixture._from_copies(
            settings.family,
            [fitted[name] for name in _PARAMETER_ATTRIBUTES],
            None if columns is None else tuple(columns),
        )
        attributes = {
            "mixture_": mixture,
            "n_components_": mixture.n_components,
            "n_features_in_": mixture.n_features,
            "device_": fitted["device_"],
        }
        # A degenerate component invalidates the likelihood, but not the conditional means.
        pending_warnings = [w for w in pending_warnings if w[0] is not DegenerateFitWarning]
        return self._set_fitted_state(
            FittedState(attributes | feature_attributes, pending_warnings)
        )

    def _build_options(self) -> RuntimeOptions:
        return RuntimeOptions(to_device_name(self.device), self.n_jobs)

    def _check_transform_input(self, X: Any) -> Array:
        self._check_is_fitted("mixture_")
        matrix = check_input_features(self, X, self.n_features_in_, self._columns)
        warn_if_feature_names_mismatch(self, X)
        return matrix

    def transform(self, X: Any) -> Array:
        """Return a copy (n, d) of `X` without missing values. Lazy for a Dask array."""
        matrix = self._check_transform_input(X)
        options = self._build_options()
        with name_columns_in_errors(get_column_labels(X)):
            imputed = self.mixture_._predictor.evaluate_rows(
                matrix, compute_conditional_means, options
            )
        return shard_like(imputed, X, 1)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the (weighted) mean log-density of each row's observed values."""
        matrix = self._check_transform_input(X)
        weights = validate_per_row_array(sample_weight, "sample_weight", matrix.shape[0])
        options = self._build_options()
        with name_columns_in_errors(get_column_labels(X)):
            return self.mixture_._predictor.compute_score(matrix, weights, options)[1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = None
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def to(self, device: Any) -> Self:
        """Return a copy that stores its mixture on `device` and computes there."""
        self._check_is_fitted("mixture_")
        mixture, imputer = self.mixture_.to(device), copy.copy(self)
        imputer.device = device
        attributes = {"mixture_": mixture, "device_": mixture.device}
        return imputer._set_fitted_state(
            FittedState(self._get_fitted_attributes() | attributes, [])
        )

    def _check_restored(self) -> None:
        self._make_mixture_estimator()
        mixture, d = self.mixture_, self.n_features_in_
        column_lists = [self._columns, vars(self).get("feature_names_in_")]
        if not (
            isinstance(mixture, Mixture)
            and tuple(mixture.means.shape) == (self.n_components_, d)
            and all(columns is None or len(columns) == d for columns in column_lists)
        ):
            raise ValueError(
                f"mixture_ must be a Mixture with n_components_={self.n_components_} components, "
                f"and it and the feature names must have n_features_in_={d} features."
            )
