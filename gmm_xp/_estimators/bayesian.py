"""`BayesianGaussianMixture`: variational Bayes."""

from dataclasses import replace
from typing import Any, Self

import sklearn.mixture

from .._backend import Array, Backend, as_array, get_backend, move_array
from .._distribution.predictor import Predictor
from .._extensions.variational.m_step import VariationalPosterior
from .._extensions.variational.priors import PriorParameters, VariationalBayes
from .._fit.settings import FitSettings
from .._mixture import Mixture
from .._model.families import SKLEARN_TYPE_CODES, CovarianceFamily
from .._validation import to_finite_array, validate_spd_matrices
from .attributes import (
    ARRAY_ATTRIBUTES,
    METADATA_ATTRIBUTES,
    POSTERIOR_ATTRIBUTES,
    PRIOR_ARRAY_ATTRIBUTES,
    PRIOR_SCALAR_ATTRIBUTES,
)
from .capabilities import Feature, check_combination
from .sklearn_compatibility import SklearnCompatibleMixture
from .sklearn_conversion import convert_from_sklearn, convert_to_sklearn


def _build_posterior(backend: Backend, attributes: dict[str, Any]) -> VariationalPosterior:
    concentration, *other_values = (attributes[name] for name in POSTERIOR_ATTRIBUTES)
    fields = (
        *(concentration if isinstance(concentration, tuple) else (concentration, None)),
        *other_values,
    )

    def to_row_vector(value: Any) -> Array:
        return backend.xp.reshape(
            move_array(as_array(value, "the posterior"), backend, backend.accumulation_dtype),
            (1, -1),
        )

    return VariationalPosterior(
        *(None if value is None else to_row_vector(value) for value in fields)
    )


class BayesianGaussianMixture(SklearnCompatibleMixture):
    """A Gaussian mixture fitted by variational Bayes, which prunes redundant components.

    The priors and attributes are scikit-learn's. The other parameters are `GaussianMixture`'s,
    except that a numeric `tol` applies to the total bound. With `n_init="auto"`, components are
    also merged while they overlap and merging increases the bound.

    scikit-learn's default priors use the covariance of all of `X`. If that would merge distinct
    clusters, if there are few samples, or if `reg_covar="shrink"`, the priors are estimated from
    the clusters instead. A numeric `reg_covar` disables this, as does setting `covariance_prior`,
    `degrees_of_freedom_prior` or `mean_precision_prior`.

    Parameters
    ----------
    n_components : int, default=1
        The maximum number of components.
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
    weight_concentration_prior_type : str, default="dirichlet_process"
        Or "dirichlet_distribution".
    weight_concentration_prior : float, optional
        Lower values favor fewer components. By default 1 / n_components.
    mean_precision_prior : float, optional
        By default 1.
    mean_prior : array of shape (d,), optional
        By default the data's mean.
    degrees_of_freedom_prior : float, optional
        Above d − 1. By default d.
    covariance_prior : array or float, optional
        Of shape (d, d) for "full" and "tied", (d,) for "diag", a number for "spherical". By
        default the data's covariance.

    Attributes
    ----------
    weight_concentration_ : array of shape (k,), or a pair of them for the Dirichlet process
    mean_precision_ : array of shape (k,)
    degrees_of_freedom_ : array of shape (k,), or a float for "tied"
    weight_concentration_prior_, mean_precision_prior_, mean_prior_, degrees_of_freedom_prior_, \
covariance_prior_
        The priors that were used. All attributes of `GaussianMixture` are also set.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from gmm_xp import BayesianGaussianMixture
    >>> X, _ = make_blobs(900, centers=[[0, 0], [10, 0], [0, 10]], random_state=0)
    >>> model = BayesianGaussianMixture(n_components=10, random_state=0).fit(X)
    >>> int((model.weights_ > 0.01).sum())
    3
    """

    _sklearn_class = sklearn.mixture.BayesianGaussianMixture
    _array_attributes = (*ARRAY_ATTRIBUTES, *POSTERIOR_ATTRIBUTES, *PRIOR_ARRAY_ATTRIBUTES)
    _fitted_attribute_names = (*_array_attributes, *PRIOR_SCALAR_ATTRIBUTES, *METADATA_ATTRIBUTES)
    _extra_predictor_attributes = POSTERIOR_ATTRIBUTES

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int | str = "auto",
        init_params: str = "kmeans",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        missing: str = "raise",
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.missing = missing
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.device = device
        self.n_jobs = n_jobs

    def _validate_and_resolve_family(self) -> CovarianceFamily:
        family = super()._validate_and_resolve_family()
        if family.structure.is_low_rank:
            check_combination(Feature.BAYESIAN, Feature.FACTORS)
        if family.code not in SKLEARN_TYPE_CODES.values():
            raise ValueError(
                f"covariance_type={self.covariance_type!r} has no variational update. Use 'full', "
                "'tied', 'diag' or 'spherical'."
            )
        return family

    def _list_features(self, fitted: bool) -> list[Feature]:
        return [Feature.BAYESIAN]

    def _build_settings(
        self, input_backend: Backend, d: int, seed: int | None = None
    ) -> FitSettings:
        settings = super()._build_settings(input_backend, d, seed)
        return settings.add_extension(VariationalBayes(self._build_priors(settings.family, d)))

    def _build_priors(self, family: CovarianceFamily, d: int) -> PriorParameters:
        dof, mean, covariance = (
            self.degrees_of_freedom_prior,
            self.mean_prior,
            self.covariance_prior,
        )
        if dof is not None and dof <= d - 1:
            raise ValueError(
                f"The parameter 'degrees_of_freedom_prior' should be greater than {d - 1}, one "
                f"less than the number of features, but got {dof}."
            )
        if covariance is not None:
            name, shape = "covariance_prior", family.get_covariance_shape(1, d)
            covariance = to_finite_array(covariance, name, shape[not family.structure.is_tied :])
            covariance, _ = validate_spd_matrices(covariance.reshape(shape), name, family, 1, d)
        return PriorParameters(
            self.weight_concentration_prior_type == "dirichlet_process",
            float(self.weight_concentration_prior or 1 / self.n_components),
            None if mean is None else to_finite_array(mean, "mean_prior", (d,)),
            None if self.mean_precision_prior is None else float(self.mean_precision_prior),
            dof,
            covariance,
        )

    def _make_predictor(self, mixture: Mixture, attributes: dict[str, Any]) -> Predictor:
        backend = get_backend(mixture._predictor.means)
        with backend.disable_tracing():
            log_weights = _build_posterior(backend, attributes).compute_e_step_log_weights(
                backend, mixture.n_features
            )
            return replace(mixture._predictor, log_weights=log_weights[0, :])

    def _compute_expected_log_weights(self) -> Array:
        backend = get_backend(self._get_predictor().means)
        with backend.disable_tracing():
            return _build_posterior(
                backend, self._get_fitted_attributes()
            ).compute_expected_log_weights(backend)[0, :]

    def _estimate_log_weights(self, xp: Any = None) -> Array:
        means = self._get_predictor().means
        return get_backend(means).cast(self._compute_expected_log_weights(), means.dtype)

    def _make_unweighted_predictor(self) -> Predictor:
        predictor = self._get_predictor()
        with get_backend(predictor.means).disable_tracing():
            offsets = predictor.log_weights - self._compute_expected_log_weights()
        return replace(predictor, log_weights=offsets)

    def _check_restored(self) -> None:
        super()._check_restored()
        to_finite_array(self._get_predictor().log_weights, "the posterior", self.weights_.shape)

    def to_sklearn(self) -> Any:
        """Convert to a `sklearn.mixture.BayesianGaussianMixture` with the same predictions."""
        sklearn_model = convert_to_sklearn(self)
        is_dirichlet_process = isinstance(self.weight_concentration_, tuple)
        prior_type = "dirichlet_process" if is_dirichlet_process else "dirichlet_distribution"
        return sklearn_model.set_params(weight_concentration_prior_type=prior_type)

    @classmethod
    def from_sklearn(cls, model: Any) -> Self:
        """Create an estimator from a fitted `sklearn.mixture.BayesianGaussianMixture`."""
        return convert_from_sklearn(cls, model)
