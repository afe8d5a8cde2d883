"""`GaussianMixtureClassifier`: a mixture for each class."""

import copy
from collections.abc import Iterable
from itertools import islice
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from .._backend import NUMPY, Array, NumPyArray, as_matrix, is_lazy, move_array, shard_like
from .._columns import get_column_labels
from .._dataset.validation import name_columns_in_errors
from .._distribution.class_predictor import ClassPredictor
from .._fit.fit import resolve_settings
from .._mixture import Mixture
from .._model_selection.class_mixtures import fit_class_mixtures
from .._validation import is_integer, to_finite_array, validate_per_row_array
from .attributes import FittedState, build_fitted_states
from .base import Estimator, build_feature_attributes, replicate_across_devices
from .gaussian import GaussianMixture
from .inputs import build_source, open_dataset
from .smoothing import apply_smoothing
from .summaries import summarize_classifier
from .tables import Summary
from .targets import StratifiedSample, build_class_dataset, check_class_labels
from .validation import (
    check_input_features,
    check_settings,
    is_auto,
    warn_if_feature_names_mismatch,
)

_FORWARDED_PARAMETERS = (
    *("covariance_type", "tol", "reg_covar", "max_iter", "n_init", "missing", "random_state"),
    *("device", "n_jobs", "n_factors"),
)


class GaussianMixtureClassifier(ClassifierMixin, Estimator):
    """Model each class by a Gaussian mixture, and classify by Bayes' rule.

    The covariances of all classes are shrunk toward one pooled covariance, with an intensity
    estimated from the data. This regularizes small classes, even those with one sample. The
    parameters not listed are `GaussianMixture`'s.

    Parameters
    ----------
    n_components : "auto", int, or one int per class, default="auto"
        For each class. "auto" chooses from 1 to 9 by BIC. A list follows `classes_`.
    covariance_type : str, default="full"
        A family's equality constraints apply across all classes. With one component per class,
        "tied" is linear discriminant analysis, "full" quadratic, and "diag" naive Bayes.
        With "factor", all classes have the same `n_factors`.
    reg_covar : float, "auto" or "shrink", default="shrink"
        "shrink" also adds a ridge, if cross-validation shows that it improves classification.
        A number disables both.
    tol : float or "auto", default="auto"
        Stop when the mean log-likelihood changes by less than this. "auto" is 0.05 in the total.

    Attributes
    ----------
    classes_ : NumPy array of shape (c,)
        The sorted labels.
    class_prior_ : array of shape (c,)
        Each class's fraction of the samples, or of the total sample weight.
    n_components_ : NumPy array of shape (c,)
    mixtures_ : list of Mixture
        The distribution of each class.
    mixture_ : Mixture
        The distribution of all samples, with the components grouped by class.
    shrinkage_ : array of shape (k,)
        For each of those components, the shrinkage intensity of its covariance.
    smoothing_ : float
        The ridge that cross-validation chose, as a fraction of each feature's range² / 12.
    converged_ : bool
    n_iter_ : int
        The number of iterations of the joint EM run over all classes.
    n_features_in_ : int
    feature_names_in_ : array of str
        Set only by a data frame whose column labels are strings.
    device_ : str

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gmm_xp import GaussianMixtureClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = GaussianMixtureClassifier(random_state=0).fit(X, y)
    >>> classifier.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    _fitted_attribute_names = (
        *("classes_", "n_components_", "smoothing_", "converged_", "n_iter_", "device_", "_joint"),
        *("n_features_in_", "feature_names_in_", "_columns"),
    )

    def __init__(
        self,
        n_components: int | str | Iterable[int] = "auto",
        *,
        covariance_type: str = "full",
        n_factors: int | str = "auto",
        reg_covar: float | str = "shrink",
        tol: float | str = "auto",
        max_iter: int = 1000,
        n_init: int | str = "auto",
        missing: str = "raise",
        random_state: Any = None,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.n_factors = n_factors
        self.reg_covar = reg_covar
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.missing = missing
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    # Fitting

    def _make_mixture_estimator(self, k: int) -> GaussianMixture:
        return GaussianMixture(k, **{name: getattr(self, name) for name in _FORWARDED_PARAMETERS})

    def _resolve_n_components(self, n_classes: int) -> list[Any]:
        """Return the number of components of each class. None means selection by BIC."""
        n_components: Any = self.n_components
        if is_auto(n_components):
            return [None] * n_classes
        is_sequence = isinstance(n_components, list | tuple | range) or np.ndim(n_components) == 1
        component_counts = (
            list(islice(n_components, n_classes + 1)) if is_sequence else [n_components] * n_classes
        )
        if len(component_counts) != n_classes or not all(
            is_integer(k, 1) for k in component_counts
        ):
            raise ValueError(
                f"The 'n_components' parameter of {type(self).__name__} must be 'auto', an integer "
                f"of 1 or more, or one for each of the {n_classes} classes. "
                f"Got {n_components!r} instead."
            )
        return list(map(int, component_counts))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit every class. If this fails or is interrupted, the previous fit is retained.

        Parameters
        ----------
        X : array of shape (n, d)
            As for `GaussianMixture`. Unless it is a Dask array, its rows are copied once.
        y : array of shape (n,)
            Integer or string class labels. Rows with a masked label are excluded.
        sample_weight : array of shape (n,), optional
            Counts or survey weights, as for `GaussianMixture`. A class with zero total weight is
            excluded.
        """
        check_settings(self, **{name: getattr(self, name) for name in _FORWARDED_PARAMETERS})
        options, matrix = self._make_mixture_estimator(1)._build_options(), as_matrix(X)
        if is_lazy(matrix) and np.isnan(matrix.shape).any():
            matrix = matrix.copy().compute_chunk_sizes()
        (n, d), source = matrix.shape, build_source(matrix, get_column_labels(X))
        (labels, is_labeled), weights = (
            check_class_labels(y, n),
            validate_per_row_array(sample_weight, "sample_weight", n),
        )
        if weights is not None:
            weights = to_finite_array(weights, "sample_weight", (n,))
        if not is_labeled.all():
            weights = np.where(is_labeled, 1.0 if weights is None else weights, 0.0)
        has_weight = np.ones(n, bool) if weights is None else weights > 0
        if not has_weight.any():
            raise ValueError(
                "sample_weight is zero in every row. At least one weight must be positive."
            )
        classes = np.unique(labels[has_weight])
        requested_n_components = self._resolve_n_components(len(classes))
        min_n_components = max(1, sum(k or 1 for k in requested_n_components))
        settings = self._make_mixture_estimator(min_n_components)._build_settings(source.backend, d)
        class_indices = [np.flatnonzero(has_weight & (labels == label)) for label in classes]
        sample = StratifiedSample.from_class_indices(matrix, class_indices, weights)
        residue = options.residue._replace(has_signal=sample.find_discriminating_columns())
        with open_dataset(matrix, source, options._replace(residue=residue), weights) as dataset:
            class_datasets = [
                build_class_dataset(label, dataset, options, matrix, weights, indices, k or 1)
                for label, indices, k in zip(
                    classes.tolist(), class_indices, requested_n_components, strict=True
                )
            ]
            settings = resolve_settings(dataset, settings)
            result, selected_n_components = fit_class_mixtures(
                dataset,
                class_datasets,
                settings,
                requested_n_components,
                sample.underdetermined_row_count,
            )
            smoothing = 0.0
            if settings.always_shrink:
                result, smoothing = apply_smoothing(result, settings, selected_n_components, sample)
            attributes, pending_warnings = build_fitted_states(result, settings)[0]
        feature_attrs = build_feature_attributes(X)
        joint_model = self._make_mixture_estimator(int(selected_n_components.sum()))
        joint_model._set_fitted_state(
            FittedState(replicate_across_devices(attributes, X) | feature_attrs, [])
        )
        fit_metadata = {name: attributes[name] for name in ("converged_", "n_iter_", "device_")}
        classifier_attributes = {
            "classes_": classes,
            "n_components_": selected_n_components,
            "smoothing_": smoothing,
            "n_features_in_": d,
            "_joint": joint_model,
        }
        return self._set_fitted_state(
            FittedState(classifier_attributes | fit_metadata | feature_attrs, pending_warnings)
        )

    # Prediction

    def _get_joint_model(self) -> GaussianMixture:
        """Return the estimator that contains the components of all classes."""
        self._check_is_fitted("classes_")
        return self._joint

    def _make_class_predictor(self) -> ClassPredictor:
        return ClassPredictor(self._get_joint_model()._get_predictor(), self.n_components_)

    @property
    def mixture_(self) -> Mixture:
        """The distribution of all rows."""
        return self._get_joint_model().mixture_

    @property
    def mixtures_(self) -> list[Mixture]:
        """The distribution of each class."""
        joint_mixture = self.mixture_
        class_parameters = self._make_class_predictor().iter_class_parameters()
        return [
            Mixture._from_copies(joint_mixture._family, values, joint_mixture.feature_names)
            for values in class_parameters
        ]

    @property
    def class_prior_(self) -> Array:
        """The probability (c,) of each class."""
        return self._make_class_predictor().compute_priors()

    @property
    def shrinkage_(self) -> Array:
        """The shrinkage intensity (k,) of each component's covariance."""
        return self._get_joint_model().shrinkage_

    def _evaluate_rows(self, X: Any, method_name: str, *args: Any) -> Array:
        class_predictor = self._make_class_predictor()
        matrix = check_input_features(self, X, self.n_features_in_, self._columns)
        warn_if_feature_names_mismatch(self, X)
        options = self._make_mixture_estimator(1)._build_options()
        with name_columns_in_errors(get_column_labels(X)):
            values = getattr(class_predictor, method_name)(matrix, options, *args)
        return values if isinstance(values, np.ndarray) else shard_like(values, X, 1)

    def predict_proba(self, X: Any) -> Array:
        """Return the probability (n, c) that each sample belongs to each of `classes_`."""
        return self._evaluate_rows(X, "predict_proba")

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        return self._evaluate_rows(X, "predict_log_proba")

    def predict(self, X: Any) -> Array:
        """Predict the class (n,) of each sample. String labels are returned as a NumPy array."""
        self._get_joint_model()
        return self._evaluate_rows(X, "predict_labels", self.classes_)

    def score_samples(self, X: Any) -> Array:
        """Return the log-density (n,) of each sample. It is low for outliers of every class."""
        return self._evaluate_rows(X, "score_samples")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the (weighted) classification accuracy on the rows where `y` is not masked."""
        self._get_joint_model()
        class_indices = self._evaluate_rows(X, "predict_labels", np.arange(len(self.classes_)))
        predicted = self.classes_[
            move_array(class_indices.compute() if is_lazy(class_indices) else class_indices, NUMPY)
        ]
        n, weights = len(predicted), None
        if sample_weight is not None:
            weights = to_finite_array(sample_weight, "sample_weight", (n,))
            if weights.min() < 0 or not weights.any():
                raise ValueError("sample_weight must not be negative, or zero in every row.")
        labels, is_labeled = check_class_labels(y, n)
        weights = is_labeled if weights is None else weights * is_labeled
        if not weights.any():
            raise ValueError("sample_weight is zero in every row where y is not masked.")
        if (labels.dtype.kind in "OU") != (predicted.dtype.kind in "OU"):
            raise ValueError(
                f"y mixes text with numbers: it has dtype {labels.dtype}, but classes_ is "
                f"{self.classes_}."
            )
        return float(np.average(predicted == labels, weights=weights))

    def summary(self) -> Summary:
        """Summarize the classes and their components as tables, for printing or a notebook."""
        return summarize_classifier(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "classifier"
        return tags

    # Device transfer and deserialization

    def to(self, device: Any) -> Self:
        """Return a copy that stores its fitted arrays on `device` and computes there."""
        joint_model, classifier = self._get_joint_model().to(device), copy.copy(self)
        classifier.device = device
        return classifier._set_fitted_state(
            FittedState(
                self._get_fitted_attributes()
                | {"_joint": joint_model, "device_": joint_model.device_},
                [],
            )
        )

    def _check_restored(self) -> None:
        joint_model, classes, component_counts = self._joint, self.classes_, self.n_components_
        if not (
            isinstance(joint_model, GaussianMixture)
            and _is_valid_n_components(component_counts, len(joint_model.weights_))
        ):
            raise ValueError(
                f"n_components_={component_counts} must be positive integers that sum to the "
                "number of components of a GaussianMixture."
            )
        if classes.shape != component_counts.shape or (np.unique(classes) != classes).any():
            raise ValueError(
                f"classes_={classes} must be sorted and unique, with one entry for each of "
                f"n_components_={component_counts}."
            )
        if (self.n_features_in_, self._columns) != (
            joint_model.n_features_in_,
            joint_model._columns,
        ):
            raise ValueError(
                f"n_features_in_={self.n_features_in_} and the column labels must match those of "
                "the components."
            )
        if not (0 <= self.smoothing_ <= 1 and self.n_iter_ == joint_model.n_iter_):
            raise ValueError(
                f"smoothing_={self.smoothing_} must be in [0, 1], and n_iter_={self.n_iter_} must "
                f"equal {joint_model.n_iter_}."
            )
        self._make_mixture_estimator(1)._validate_and_resolve_family()


def _is_valid_n_components(counts: NumPyArray, total: int) -> bool:
    return (
        counts.ndim == 1 and counts.dtype.kind == "i" and counts.min() > 0 and counts.sum() == total
    )
