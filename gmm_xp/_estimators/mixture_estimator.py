"""The base class of the maximum-likelihood and Bayesian estimators."""

import copy
import numbers
from typing import Any, Self

import numpy as np

from .._backend import (
    Array,
    Backend,
    as_array,
    as_matrix,
    get_backend,
    get_device_backend,
    is_lazy,
    move_array,
    register_pytree,
    resolve_compute_backend,
    shard_like,
    to_device_name,
)
from .._columns import align_features, get_column_labels
from .._dataset.rounding_residue import ResidueOptions
from .._dataset.validation import name_columns_in_errors
from .._distribution.evaluator import LikelihoodTotals
from .._distribution.outputs import (
    OutputFunction,
    compute_labels,
    compute_posterior_probabilities,
    compute_row_log_density,
)
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.constraints.extension import FixedParametersExtension
from .._extensions.deconvolution.validation import (
    align_measurement_cov,
    check_y_is_not_measurement_cov,
    validate_measurement_cov_shape,
)
from .._extensions.factor_analysis.family import resolve_family
from .._extensions.factor_analysis.n_factors import get_family_extensions
from .._extensions.noise.extension import UniformNoise
from .._extensions.variational.priors import VariationalBayes
from .._fit.fit import fit_mixtures
from .._fit.settings import FitSettings, InitialParameters, check_fit_memory
from .._io import ModelRecord
from .._mixture import Mixture
from .._model.families import CovarianceFamily
from .._validation import (
    derive_seed,
    validate_per_row_array,
)
from .attributes import (
    ARRAY_ATTRIBUTES,
    FACTOR_ATTRIBUTES,
    METADATA_ATTRIBUTES,
    FittedState,
    build_fitted_states,
)
from .base import Estimator, build_feature_attributes, open_progress_bar, replicate_across_devices
from .capabilities import Feature, check_combination
from .fitted_attributes import (
    AttributeSnapshot,
    build_array_attributes,
    build_mixture_from_attributes,
    list_tracked_attributes,
)
from .inputs import build_deconvolution_attributes, build_source, open_dataset
from .meta_estimators import check_measurement_cov_callers
from .restored_attributes import check_restored_attributes
from .summaries import summarize_mixture
from .tables import Summary
from .validation import (
    check_component_labels,
    check_input_features,
    check_settings,
    fill_masked_labels,
    is_auto,
    warn_if_feature_names_mismatch,
)

_SCORING_ATTRIBUTES = ("weights_", "means_", "precisions_cholesky_")
_VECTOR_PARAMETERS = ("means_init", "mean_prior")
_MATRIX_PARAMETERS = ("precisions_init", "covariance_prior")
"""The parameters with an axis of features. These have two if the covariances are dense."""


def _override_with_known_labels(predicted: Array, known_labels: Array) -> Array:
    """Return `known_labels`, with `predicted` substituted where they are −1."""
    if is_lazy(predicted):
        from .._backend import dask_

        _, (column, known_labels) = dask_.split_into_chunks(
            predicted[:, None], {"labels": known_labels}
        )
        return column[:, 0].map_blocks(
            _override_with_known_labels, known_labels, dtype=predicted.dtype
        )
    input_backend = get_backend(predicted)
    with input_backend.apply_settings():
        known_labels = move_array(
            known_labels.compute() if is_lazy(known_labels) else known_labels,
            input_backend,
            predicted.dtype,
        )
        known_labels = shard_like(known_labels, predicted, 1)
        return input_backend.xp.where(known_labels < 0, predicted, known_labels)


def build_measurement_cov_kwargs(measurement_cov: Any) -> dict[str, Any]:
    """Omit the keyword if `measurement_cov` is None, since an override may not accept it."""
    return {} if measurement_cov is None else {"measurement_cov": measurement_cov}


class MixtureEstimator(Estimator):
    """An estimator of one mixture. All cached state is derived from its fitted attributes."""

    _array_attributes: tuple[str, ...] = ARRAY_ATTRIBUTES
    """The fitted attributes that are stored on a device."""
    _fitted_attribute_names: tuple[str, ...] = (
        *ARRAY_ATTRIBUTES,
        *FACTOR_ATTRIBUTES,
        *METADATA_ATTRIBUTES,
        "_deconvolved",
    )
    _extra_predictor_attributes: tuple[str, ...] = ()
    """Additional attributes that predictions depend on."""
    _nan_error_hint = "If those values are missing at random, pass missing='marginalize'."

    # Subclass hooks

    def _resolve_family(self, d: int) -> CovarianceFamily:
        return resolve_family(self.covariance_type, d)

    def _build_initial_parameters(self, family: CovarianceFamily, d: int) -> InitialParameters:
        return InitialParameters()

    def _make_predictor(self, mixture: Mixture, attributes: dict[str, Any]) -> Predictor:
        return mixture._predictor

    def _list_features(self, fitted: bool) -> list[Feature]:
        """List the optional features of the `fitted` model, or else of the current settings."""
        raise NotImplementedError

    # Fitting

    def _build_options(self) -> RuntimeOptions:
        marginalize = getattr(self, "missing", None) == "marginalize"
        nan_advice = None if marginalize else self._nan_error_hint
        reg_covar = self.reg_covar if isinstance(self.reg_covar, numbers.Real) else 0.0
        residue = ResidueOptions(reg_covar=float(reg_covar))
        return RuntimeOptions(to_device_name(self.device), self.n_jobs, nan_advice, residue)

    def _validate_and_resolve_family(self) -> CovarianceFamily:
        check_settings(self, **vars(self))
        return resolve_family(self.covariance_type)

    def _get_column_names(self, X: Any) -> list[str] | None:
        """Return the column labels of the fitted model, or else those of `X`."""
        return vars(self).get("_columns") or get_column_labels(X)

    def _align_parameters(self, columns: list[str] | None) -> Self:
        """Return a shallow copy whose frame parameters have their features ordered as `columns`.

        Return `self` if no parameter needs reordering.
        """
        if columns is None:
            return self
        structure = resolve_family(self.covariance_type, len(columns)).structure
        aligned_parameters = {}
        for name in _VECTOR_PARAMETERS + (() if structure.is_spherical else _MATRIX_PARAMETERS):
            value, is_square = (
                vars(self).get(name),
                name in _MATRIX_PARAMETERS and structure.is_dense,
            )
            if (aligned := align_features(value, name, columns, is_square)) is not value:
                aligned_parameters[name] = aligned
        if not aligned_parameters:
            return self
        estimator = copy.copy(self)
        estimator.__dict__ = vars(estimator) | aligned_parameters
        return estimator

    def _build_settings(
        self, input_backend: Backend, d: int, seed: int | None = None
    ) -> FitSettings:
        """Build the settings for d features on `input_backend`, from validated parameters."""
        family, k = self._resolve_family(d), int(self.n_components)
        check_fit_memory(resolve_compute_backend(self.device, input_backend), family, k, d)
        is_reg_covar_string = isinstance(self.reg_covar, str)
        return FitSettings(
            family,
            k,
            tol=None if is_auto(self.tol) else float(self.tol),
            reg_covar=None if is_reg_covar_string else float(self.reg_covar),
            always_shrink=is_reg_covar_string and self.reg_covar == "shrink",
            max_iter=int(self.max_iter),
            n_init=None if is_auto(self.n_init) else int(self.n_init),
            init_params=self.init_params,
            seed=derive_seed(self.random_state) if seed is None else seed,
            initial_parameters=self._build_initial_parameters(family, d),
            extensions=get_family_extensions(family),
        )

    def _check_warm_start(self, X: Any, family: CovarianceFamily) -> Array:
        """Check that the fitted model can continue training on `X`, and return `X` as a matrix."""
        previous = (self.mixture_.n_components, self._get_fitted_family().code)
        if previous != (self.n_components, family.code):
            raise ValueError(
                f"n_components or covariance_type has changed since the last fit, from {previous} "
                f"to {(self.n_components, family.code)}, so that fit cannot be continued. Call "
                "fit with warm_start=False."
            )
        return self._check_features(X, keep_sharding=True)

    def _apply_warm_start(self, settings: FitSettings) -> FitSettings:
        """Return `settings` with the fitted parameters as the initial parameters."""
        predictor = self._get_derived_state()["predictor"]
        backend = get_backend(predictor.means)
        with backend.apply_settings():
            initial_parameters = InitialParameters(*predictor.to_parameters(backend)[1:])
        # The previous bound may be that of a different objective, so it cannot test convergence.
        objective_may_differ = (
            settings.get_extension(UniformNoise)
            or settings.get_extension(FixedParametersExtension)
            or "_noise_box" in vars(self)
        )
        previous_bound = None if objective_may_differ else vars(self).get("lower_bound_")
        return settings._replace(
            initial_parameters=initial_parameters, previous_bound=previous_bound
        )

    def _check_labels(self, labels: Any, n: float, settings: FitSettings) -> Array | None:
        """Validate `labels`. Return None if no sample is labeled."""
        known_labels, labeled_components = check_component_labels(
            labels, "labels", n, settings.k, "an unknown component"
        )
        if not labeled_components.size:
            return None
        log_weights = settings.initial_parameters.log_weights
        if log_weights is not None and np.isinf(log_weights[0, labeled_components]).any():
            raise ValueError(
                "labels assigns samples to a component to which weights_init gives no weight."
            )
        return known_labels

    def _check_measurement_cov(
        self, measurement_cov: Any, X: Any, matrix: Array, fitted: bool = True
    ) -> Any:
        """Convert `measurement_cov` to an array, for the `fitted` model or else for a new fit.

        `X` is the original input, and `matrix` holds its values.
        """
        if measurement_cov is None:
            return None
        check_combination(Feature.MEASUREMENT_COV, *self._list_features(fitted))
        check_measurement_cov_callers()
        columns = self._get_column_names(X) if fitted else get_column_labels(X)
        return validate_measurement_cov_shape(
            align_measurement_cov(measurement_cov, columns), matrix
        )

    def _compute_fit(
        self,
        X: Any,
        sample_weight: Any,
        labels_init: Any,
        labels: Any = None,
        measurement_cov: Any = None,
    ) -> FittedState:
        family = self._validate_and_resolve_family()
        is_warm_start = bool(self.warm_start) and "means_" in vars(self)
        matrix = (
            self._check_warm_start(X, family) if is_warm_start else as_matrix(X, keep_sharding=True)
        )
        source = build_source(matrix, get_column_labels(X))
        columns = self._get_column_names(X) if is_warm_start else get_column_labels(X)
        settings = self._align_parameters(columns)._build_settings(source.backend, matrix.shape[1])
        n, minus_one_meaning = (
            matrix.shape[0],
            "noise" if settings.get_extension(UniformNoise) else None,
        )
        initial_labels, initial_components = check_component_labels(
            labels_init, "labels_init", n, settings.k, minus_one_meaning
        )
        known_labels = self._check_labels(labels, n, settings)
        error_covariances = self._check_measurement_cov(measurement_cov, X, matrix, fitted=False)
        if initial_labels is not None and minus_one_meaning and not initial_components.size:
            raise ValueError(
                "labels_init contains only -1 (noise). Assign at least one sample to each of the "
                f"n_components={settings.k} components."
            )
        if initial_labels is not None:
            settings = settings._replace(has_labels_init=True)
        elif is_warm_start:
            settings = self._apply_warm_start(settings)
            if known_labels is not None:
                settings = settings._replace(previous_bound=None)
        with (
            open_dataset(
                matrix,
                source,
                self._build_options(),
                sample_weight,
                initial_labels,
                labels=known_labels,
                measurement_cov=error_covariances,
                detect_duplicates=not settings.is_standard_em,
            ) as dataset,
            open_progress_bar(self.verbose, "EM") as progress_bar,
        ):

            def report_progress(bound: float) -> None:
                bound *= dataset.sample_size[0] if settings.get_extension(VariationalBayes) else 1
                progress_bar.set_postfix(
                    lower_bound=f"{bound:.6g}",
                    refresh=progress_bar.n % self.verbose_interval == 0,
                )
                progress_bar.update()

            result = fit_mixtures(
                dataset, settings, None if progress_bar is None else report_progress
            )
            attributes, pending_warnings = build_fitted_states(result, settings)[0]
            attributes |= build_deconvolution_attributes(dataset)
        return FittedState(
            replicate_across_devices(attributes, X) | build_feature_attributes(X), pending_warnings
        )

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        labels_init: Any = None,
        *,
        labels: Any = None,
        measurement_cov: Any = None,
    ) -> Self:
        """Fit the mixture. If this fails or is interrupted, the previous fit is retained.

        Parameters
        ----------
        X : array of shape (n, d)
            From NumPy, Torch, CuPy, JAX or Dask; or a data frame, or nested lists.
        y : ignored
        sample_weight : array of shape (n,), optional
            Whole numbers are counts: a weight of 2 counts a row twice. Any other weights are survey
            weights, whose sample size is Kish's (Σw)²/Σw² at any scale.
        labels_init : array of shape (n,), optional
            The initial component, 0 to k − 1, of each row. With `noise`, −1 is the noise.
        labels : array of shape (n,), optional
            Each row's known component, or −1 or masked if unknown. A labeled row belongs only to
            that component.
        measurement_cov : array of shape (n, d) or (n, d, d), optional
            Each row's measurement error, as variances or as a covariance matrix. The model then
            describes the error-free values, and scoring measured rows also requires their errors.
            For `GaussianMixture` only.
        """
        check_y_is_not_measurement_cov(y, measurement_cov)
        return self._set_fitted_state(
            self._compute_fit(X, sample_weight, labels_init, labels, measurement_cov)
        )

    def fit_predict(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        labels_init: Any = None,
        *,
        labels: Any = None,
        measurement_cov: Any = None,
    ) -> Array:
        """Call `fit`, then `predict` on `X`. Samples with known `labels` keep them."""
        check_y_is_not_measurement_cov(y, measurement_cov)
        self._set_fitted_state(
            self._compute_fit(X, sample_weight, labels_init, labels, measurement_cov)
        )
        predicted = self.predict(X, **build_measurement_cov_kwargs(measurement_cov))
        return (
            predicted
            if labels is None
            else _override_with_known_labels(
                predicted, as_array(fill_masked_labels(labels), "labels")
            )
        )

    # Prediction

    def _get_fitted_family(self) -> CovarianceFamily:
        return resolve_family(vars(self).get("_family", self.covariance_type))

    def _list_array_attributes(self) -> tuple[str, ...]:
        return (
            FACTOR_ATTRIBUTES
            if self._get_fitted_family().structure.is_low_rank
            else self._array_attributes
        )

    def _get_derived_state(self, names: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the cached mixture and predictor, rebuilt if an attribute in `names` was edited.

        Empty `names` checks all tracked attributes.
        """
        self._check_is_fitted()
        attributes: dict[str, Any] = self.__dict__
        cache = attributes.get("_cache", {}).get("derived")
        if cache and cache["snapshot"].matches(
            attributes, names and names + self._extra_predictor_attributes
        ):
            return cache
        family = self._get_fitted_family()
        snapshot = AttributeSnapshot(
            attributes, list_tracked_attributes(family) + self._extra_predictor_attributes
        )
        mixture = build_mixture_from_attributes(family, snapshot.values, "_noise_box" in attributes)
        predictor = self._make_predictor(mixture, snapshot.values)
        # Replace the dictionary atomically, since other threads may be reading the old one.
        derived = {"snapshot": snapshot, "mixture": mixture, "predictor": predictor}
        attributes.setdefault("_cache", {})["derived"] = derived
        return derived

    def _complete_fitted_attributes(self) -> dict[str, Any]:
        """Return the fitted attributes, with defaults for those that were not set manually."""
        attributes = self._get_fitted_attributes()
        if "_family" in attributes:
            return attributes
        mixture, family = self.mixture_, self._get_fitted_family()
        backend = get_backend(mixture.means)
        arrays, derived = build_array_attributes(mixture)
        feature_names = attributes.get("feature_names_in_")
        return {
            **derived,
            "converged_": False,
            "n_iter_": 0,
            "lower_bound_": -np.inf,
            **attributes,
            **arrays,
            "n_features_in_": mixture.n_features,
            "device_": backend.name,
            "_family": family.code,
            "_columns": None if feature_names is None else list(feature_names),
            "_warming_up": 0,
        }

    @property
    def mixture_(self) -> Mixture:
        """The fitted distribution; with noise, its Gaussian part alone."""
        feature_names = vars(self).get("feature_names_in_", vars(self).get("_columns"))
        derived, feature_names = (
            self._get_derived_state(),
            None if feature_names is None else tuple(feature_names),
        )
        register_pytree(Mixture)
        if derived["mixture"].feature_names != feature_names:
            derived["mixture"] = derived["mixture"]._replace_feature_names(feature_names)
        return derived["mixture"]

    def _get_predictor(self) -> Predictor:
        """Return the predictor for densities.

        Edits to `covariances_` are checked only if `precisions_cholesky_` is not set.
        """
        has_precisions_cholesky = vars(self).get("precisions_cholesky_") is not None
        return self._get_derived_state(_SCORING_ATTRIBUTES if has_precisions_cholesky else ())[
            "predictor"
        ]

    def _check_features(self, X: Any, keep_sharding: bool = False) -> Array:
        self._check_is_fitted()
        d = vars(self).get("n_features_in_") or self.mixture_.n_features
        return check_input_features(self, X, d, vars(self).get("_columns"), keep_sharding)

    def _check_predict_input(self, X: Any, keep_sharding: bool = False) -> Array:
        matrix = self._check_features(X, keep_sharding)
        warn_if_feature_names_mismatch(self, X)
        return matrix

    def _evaluate_rows(
        self, X: Any, output_function: OutputFunction, measurement_cov: Any = None
    ) -> Array:
        predictor, matrix = self._get_predictor(), self._check_predict_input(X, keep_sharding=True)
        error_covariances = self._check_measurement_cov(measurement_cov, X, matrix)
        with name_columns_in_errors(get_column_labels(X)):
            values = predictor.evaluate_rows(
                matrix, output_function, self._build_options(), error_covariances
            )
        return shard_like(values, X, 1)

    def _compute_score(
        self, X: Any, sample_weight: Any, measurement_cov: Any = None
    ) -> tuple[LikelihoodTotals, float]:
        matrix = self._check_predict_input(X, keep_sharding=True)
        weights = validate_per_row_array(
            sample_weight, "sample_weight", matrix.shape[0], keep_sharding=True
        )
        error_covariances = self._check_measurement_cov(measurement_cov, X, matrix)
        with name_columns_in_errors(get_column_labels(X)):
            return self._get_predictor().compute_score(
                matrix, weights, self._build_options(), error_covariances
            )

    def predict(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Predict the most probable component (n,) of each sample; −1 for noise."""
        return self._evaluate_rows(X, compute_labels, measurement_cov)

    def predict_proba(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Return the responsibilities (n, k) of the components; `noise` adds a column."""
        return self._evaluate_rows(X, compute_posterior_probabilities, measurement_cov)

    def score_samples(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Return each sample's log-density (n,), including the error `measurement_cov` if any."""
        return self._evaluate_rows(X, compute_row_log_density, measurement_cov)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_cov: Any = None
    ) -> float:
        """Return the (weighted) mean log-density of the samples."""
        check_y_is_not_measurement_cov(y, measurement_cov)
        return self._compute_score(X, sample_weight, measurement_cov)[1]

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Array, Array]:
        """Draw samples (n, d) and their labels (n,), ordered by component as in scikit-learn.

        Noise comes last, as component −1. If `random_state` is None, the estimator's is used.
        """
        random_state = self.random_state if random_state is None else random_state
        return self._get_derived_state()["predictor"].sample(
            n_samples, random_state, self._build_options(), shuffle=False
        )

    def summary(self) -> Summary:
        """Summarize the fit and its parameters as tables, for printing or a notebook."""
        return summarize_mixture(self)

    # Copies, device transfer and deserialization

    def _share_cache(self, model: Self) -> Self:
        """Give the copy `model` the cached state that its attributes do not determine."""
        return model

    def _get_copied_state(self) -> dict[str, Any]:
        """Return the state of a copy in memory, which needs no `_serialize_cache`."""
        uncached_model = object.__new__(type(self))
        uncached_model.__dict__ = {
            key: value for key, value in vars(self).items() if key != "_cache"
        }
        return uncached_model.__getstate__() | ({"_cache": {}} if "_cache" in vars(self) else {})

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        model.__setstate__(self._get_copied_state())
        return self._share_cache(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        model = memo[id(self)] = object.__new__(type(self))
        model.__setstate__(copy.deepcopy(self._get_copied_state(), memo))
        return self._share_cache(model)

    def to(self, device: Any) -> Self:
        """Return a copy that stores its fitted arrays on `device` and computes there."""
        backend = get_device_backend(device)
        attributes = self._complete_fitted_attributes()

        def move_attribute(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move_attribute, value))
            with backend.apply_settings():
                return (
                    value
                    if isinstance(value, float)
                    else backend.copy(move_array(as_array(value, "An attribute"), backend))
                )

        arrays = {name: move_attribute(attributes[name]) for name in self._list_array_attributes()}
        model = copy.copy(self)
        model.device = device
        model._set_fitted_state(FittedState({**attributes, **arrays, "device_": backend.name}, []))
        return self._share_cache(model)

    def _to_record(self) -> ModelRecord:
        # A file stores frame parameters without their labels.
        return Estimator._to_record(self._align_parameters(vars(self).get("_columns")))

    def _check_restored(self) -> None:
        resolve_family(self._family)  # every saved model must have a valid `_family`
        check_restored_attributes(self, self._get_fitted_family(), self._list_array_attributes())
        self._validate_and_resolve_family()
