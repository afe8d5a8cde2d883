"""`StudentTMixture`: a mixture of heavy-tailed components."""

import copy
import math
import numbers
from typing import Any, Self

import numpy as np

from .._backend import (
    Backend,
    as_array,
    as_matrix,
    get_device_backend,
    move_array,
)
from .._columns import get_column_labels
from .._extensions.student_t.degrees_of_freedom import MAX_FINITE
from .._extensions.student_t.extension import (
    DegreesOfFreedomOption,
    StudentTComponents,
    count_free_degrees_of_freedom,
)
from .._fit.component_order import compute_component_order
from .._fit.fit import FitResult
from .._fit.settings import FitSettings
from .._model.families import CovarianceFamily
from .._model_selection.gross_errors import fit_with_gross_errors
from .._validation import is_integer, to_finite_array
from .attributes import FittedState, build_fitted_states
from .base import build_feature_attributes, open_progress_bar, replicate_across_devices
from .fitted_attributes import AttributeSnapshot
from .inputs import build_source, open_dataset
from .student_t_base import StudentTEstimator, add_degrees_of_freedom
from .student_t_distribution import StudentTDistribution, check_covariance_type
from .summaries import summarize_mixture
from .tables import Summary
from .validation import check_component_labels, check_settings

_PARAMETER_ATTRIBUTES = ("weights_", "means_", "scales_", "degrees_of_freedom_")
_ARRAY_ATTRIBUTES = (*_PARAMETER_ATTRIBUTES, "shrinkage_")
_METADATA_ATTRIBUTES = (
    *("converged_", "n_iter_", "lower_bound_", "lower_bounds_", "n_features_in_", "device_"),
    *("feature_names_in_", "_columns", "_family", "_sample_size", "_mean_log_likelihood"),
    *("_rank", "_n_free_degrees_of_freedom"),
)


class StudentTMixture(StudentTEstimator):
    """A mixture of multivariate Student-t distributions, fitted on the device that holds the data.

    A distant row has little weight in a component's location and scale, so heavy tails and gross
    errors neither inflate a component nor need one of their own. The parameters not listed are
    `GaussianMixture`'s, and apply to the scale matrices.

    Parameters
    ----------
    n_components : int, default=1
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
        The constraint on the scale matrices.
    degrees_of_freedom : "auto", "tied" or float, default="auto"
        "auto" estimates one value for each component, and "tied" one for all, between 1 and 200
        times the number of features. A number above 0 fixes it. `math.inf` gives the Gaussian fit.

    Attributes
    ----------
    weights_ : array of shape (k,)
    means_ : array of shape (k, d)
        The locations, sorted lexicographically unless `labels_init` was passed.
    scales_ : array
        The scale matrices: (k, d, d) for "full", (d, d) for "tied", (k, d) for "diag" and (k,) for
        "spherical". For ν > 2, a component's covariance is ν / (ν − 2) times its scale matrix.
    degrees_of_freedom_ : array of shape (k,)
        Each component's ν.
    mixture_ : StudentTDistribution
        The fitted distribution.
    shrinkage_, converged_, n_iter_, lower_bound_, lower_bounds_
        As in `GaussianMixture`, as are `n_features_in_`, `feature_names_in_` and `device_`.

    Examples
    --------
    >>> import numpy as np
    >>> from gmm_xp import StudentTMixture
    >>> X = np.random.default_rng(0).standard_t(3, size=(4000, 1))
    >>> X[:1000] += 50
    >>> model = StudentTMixture(2, degrees_of_freedom="tied", random_state=0).fit(X)
    >>> model.weights_.round(2), model.degrees_of_freedom_.round()
    (array([0.75, 0.25]), array([3., 3.]))
    """

    _fitted_attribute_names = (*_ARRAY_ATTRIBUTES, *_METADATA_ATTRIBUTES)

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        degrees_of_freedom: float | str = "auto",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int | str = "auto",
        init_params: str = "kmeans",
        missing: str = "raise",
        random_state: Any = None,
        verbose: int = 0,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.degrees_of_freedom = degrees_of_freedom
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.missing = missing
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.n_jobs = n_jobs

    def _check_parameters(self) -> None:
        check_settings(self, **vars(self))
        check_covariance_type(self.covariance_type)
        self._resolve_degrees_of_freedom()

    def _resolve_degrees_of_freedom(self) -> DegreesOfFreedomOption:
        value = self.degrees_of_freedom
        if isinstance(value, str) and value in ("auto", "tied"):
            return "auto" if value == "auto" else "tied"
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and value > 0:
            return float(value)
        raise ValueError(
            "The 'degrees_of_freedom' parameter must be 'auto', 'tied' or a number above 0. "
            f"Got {value!r} instead."
        )

    def _build_settings(self, input_backend: Backend, d: int, seed: int | None) -> FitSettings:
        gaussian = self._make_gaussian(self.n_components, self.covariance_type)
        settings = gaussian._build_settings(input_backend, d, seed)
        option = self._resolve_degrees_of_freedom()
        is_gaussian = not isinstance(option, str) and option >= MAX_FINITE
        return settings.add_extension(None if is_gaussian else StudentTComponents(option))

    def _build_fitted_state(self, result: FitResult, settings: FitSettings, X: Any) -> FittedState:
        attributes, pending_warnings = build_fitted_states(result, settings)[0]
        backend, source = result.plan.backend, result.plan.data.source
        dof, rank = np.full(settings.k, math.inf), result.plan.data.n_features
        if (extras := result.run.state.parameters.extras) is not None:
            dof, rank = backend.to_host(extras.values)[0], int(backend.to_host(extras.rank)[0, 0])
        if (order := compute_component_order(result)) is not None:
            dof = dof[order[0]]
        with source.backend.apply_settings():
            attributes["degrees_of_freedom_"] = source.backend.from_host(dof.copy(), source.dtype)
        attributes["scales_"], attributes["_rank"] = attributes["covariances_"], rank
        attributes["_n_free_degrees_of_freedom"] = count_free_degrees_of_freedom(
            self._resolve_degrees_of_freedom(), settings.k
        )
        attributes = {
            name: attributes[name] for name in self._fitted_attribute_names if name in attributes
        }
        return FittedState(
            replicate_across_devices(attributes, X) | build_feature_attributes(X), pending_warnings
        )

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, labels_init: Any = None
    ) -> Self:
        """Fit the mixture. If this fails or is interrupted, the previous fit is retained.

        Parameters
        ----------
        X : array of shape (n, d)
            From NumPy, Torch, CuPy, JAX or Dask; or a data frame, or nested lists.
        y : ignored
        sample_weight : array of shape (n,), optional
            A weight of 2 counts a row twice.
        labels_init : array of shape (n,), optional
            The initial component, 0 to k − 1, of each row.
        """
        self._check_parameters()
        matrix = as_matrix(X, keep_sharding=True)
        source = build_source(matrix, get_column_labels(X))
        settings = self._build_settings(source.backend, matrix.shape[1], None)
        labels, _ = check_component_labels(
            labels_init, "labels_init", matrix.shape[0], settings.k, None
        )
        settings = settings._replace(has_labels_init=labels is not None)
        with (
            open_dataset(matrix, source, self._build_options(), sample_weight, labels) as dataset,
            open_progress_bar(self.verbose, "EM") as progress_bar,
        ):

            def report_progress(bound: float) -> None:
                progress_bar.set_postfix(lower_bound=f"{bound:.6g}", refresh=False)
                progress_bar.update()

            result = fit_with_gross_errors(
                dataset, settings, None if progress_bar is None else report_progress
            )
            state = self._build_fitted_state(result, settings, X)
        return self._set_fitted_state(state)

    def _get_fitted_model(self) -> Self:
        self._check_is_fitted()
        return self

    def _get_fitted_family(self) -> CovarianceFamily:
        return CovarianceFamily.from_name(self._family)

    @property
    def mixture_(self) -> StudentTDistribution:
        """The fitted distribution. It is rebuilt after an edit of the fitted attributes."""
        attributes: dict[str, Any] = self._get_fitted_model().__dict__
        snapshot, distribution = attributes["_cache"].get("distribution", (None, None))
        if snapshot is None or not snapshot.matches(attributes, ()):
            snapshot = AttributeSnapshot(attributes, _PARAMETER_ATTRIBUTES)
            weights, means, scales, dof = snapshot.values.values()
            names = attributes.get("feature_names_in_", self._columns)
            covariance_type = self._get_fitted_family().structure.name
            distribution = StudentTDistribution(
                weights, means, scales, dof, covariance_type, names, rank=self._rank
            )
            attributes["_cache"]["distribution"] = snapshot, distribution
        return distribution

    def _n_parameters(self) -> int:
        gaussian_count = self._get_fitted_family().count_parameters(*self.means_.shape)
        return gaussian_count + self._n_free_degrees_of_freedom

    def summary(self) -> Summary:
        """Summarize the fit and its parameters as tables, for printing or a notebook."""
        return add_degrees_of_freedom(summarize_mixture(self), self.mixture_)

    def to(self, device: Any) -> Self:
        """Return a copy that stores its fitted arrays on `device` and computes there."""
        backend, attributes = get_device_backend(device), self._complete_fitted_attributes()
        with backend.apply_settings():
            for name in _ARRAY_ATTRIBUTES:
                array = move_array(as_array(attributes[name], name), backend)
                attributes[name] = backend.copy(array)
        model = copy.copy(self)
        model.device = device
        return model._set_fitted_state(FittedState(attributes | {"device_": backend.name}, []))

    def _check_restored(self) -> None:
        self._check_parameters()
        k, d = self.mixture_.means.shape
        to_finite_array(self.shrinkage_, "shrinkage_", (k,))
        np.array([self.converged_, self.lower_bound_, *self.lower_bounds_], float)
        if self.n_features_in_ != d or self._n_free_degrees_of_freedom not in (0, 1, k):
            raise ValueError(
                f"n_features_in_={self.n_features_in_} and _n_free_degrees_of_freedom="
                f"{self._n_free_degrees_of_freedom} do not match means_ of shape {(k, d)}."
            )
        if not is_integer(self.n_iter_, 0):
            raise ValueError(f"n_iter_={self.n_iter_!r} must be a non-negative integer.")
