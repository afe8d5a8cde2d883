"""`GaussianMixtureSearch`: choose the number of components and the covariance family."""

from collections.abc import Iterable
from typing import Any, Self

from .._backend import Array, as_matrix
from .._dataset.dataset import Dataset
from .._extensions.deconvolution.validation import check_y_is_not_measurement_cov
from .._extensions.factor_analysis.family import resolve_family
from .._fit.fit import FitResult
from .._fit.settings import FitSettings
from .._mixture import Mixture
from .._model.families import FAMILY_CODES
from .attributes import FittedState, build_fitted_states
from .base import build_feature_attributes, replicate_across_devices
from .gaussian import GaussianMixture
from .inputs import build_deconvolution_attributes
from .mixture_estimator import build_measurement_cov_kwargs
from .search_base import MixtureSearch
from .summaries import summarize_search
from .tables import Summary


class GaussianMixtureSearch(MixtureSearch):
    """Fit a mixture for each number of components and covariance type, and keep the best one.

    It predicts and scores as `best_estimator_` does. The parameters not listed are
    `GaussianMixture`'s, and apply to every candidate.

    Parameters
    ----------
    n_components : iterable of int, default=(1, 2, 3, 4, 5, 6, 7, 8, 9)
    covariance_types : iterable of str, or "all", default=("full", "tied", "diag", "spherical")
        "all" means mclust's 14 families, which excludes "factor".
    criterion : {"bic", "aic", "icl"}, default="bic"
    verbose : int, default=0
        Show a progress bar over the candidates.

    Attributes
    ----------
    best_estimator_ : GaussianMixture
    best_params_ : dict
        Its `n_components` and `covariance_type`.
    best_index_ : int
        Its row in `results_`.
    results_ : dict of arrays
        One row per candidate, ready for a data frame: `n_components`, `covariance_type`,
        `log_likelihood` (a total), `n_parameters`, `bic`, `aic`, `icl`, `fair_criterion`,
        `converged`, `degenerate`. The lowest `fair_criterion` is selected. It is `criterion`
        without the likelihood gained by collapsing onto tied values or very few samples, and
        without a penalty for the correlations that shrinkage takes from the pooled covariance. It
        excludes constant and collinear columns, and is infinite for a fit that would merge
        well-separated clusters.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gmm_xp import GaussianMixtureSearch
    >>> search = GaussianMixtureSearch(range(1, 5), covariance_types="all", random_state=0)
    >>> search.fit(load_iris().data).best_params_
    {'n_components': 2, 'covariance_type': 'VEV'}
    """

    _candidate_class = GaussianMixture
    _forwarded_parameters = (
        *("tol", "reg_covar", "max_iter", "n_init", "init_params", "missing", "random_state"),
        *("noise", "device", "n_jobs", "n_factors"),
    )
    _all_covariance_types = FAMILY_CODES

    def __init__(
        self,
        n_components: Iterable[int] | int = (1, 2, 3, 4, 5, 6, 7, 8, 9),
        *,
        covariance_types: Iterable[str] | str = ("full", "tied", "diag", "spherical"),
        n_factors: int | str = "auto",
        criterion: str = "bic",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int | str = "auto",
        init_params: str = "kmeans",
        noise: bool | float = False,
        missing: str = "raise",
        random_state: Any = None,
        verbose: int = 0,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_types = covariance_types
        self.n_factors = n_factors
        self.criterion = criterion
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.noise = noise
        self.missing = missing
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.n_jobs = n_jobs

    def _check_covariance_type(self, name: str) -> None:
        resolve_family(name)

    def _build_candidate_state(
        self, model: Any, result: FitResult, settings: FitSettings, X: Any, dataset: Dataset
    ) -> FittedState:
        attributes, pending_warnings = build_fitted_states(result, settings)[0]
        attributes |= build_deconvolution_attributes(dataset)
        return FittedState(
            replicate_across_devices(attributes, X) | build_feature_attributes(X), pending_warnings
        )

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_cov: Any = None
    ) -> Self:
        """Fit every candidate, sharing the column statistics, subsamples and initializations."""
        check_y_is_not_measurement_cov(y, measurement_cov)
        component_counts, covariance_types = self._check_parameter_grid()
        matrix = as_matrix(X, keep_sharding=True)
        for type_name in covariance_types:  # check that every family supports `measurement_cov`
            error_covariances = self._make_candidate(1, type_name)._check_measurement_cov(
                measurement_cov, X, matrix, fitted=False
            )
        return self._fit_candidates(
            component_counts, covariance_types, X, matrix, sample_weight, error_covariances
        )

    @property
    def mixture_(self) -> Mixture:
        """The best model's distribution."""
        return self._get_fitted_model().mixture_

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_cov: Any = None
    ) -> Array:
        """Call `fit`, then `predict` on `X`."""
        kwargs = build_measurement_cov_kwargs(measurement_cov)
        return self.fit(X, y, sample_weight, **kwargs).predict(X, **kwargs)

    def predict(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Call the best model's `predict`."""
        return self._get_fitted_model().predict(X, measurement_cov=measurement_cov)

    def predict_proba(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Call the best model's `predict_proba`."""
        return self._get_fitted_model().predict_proba(X, measurement_cov=measurement_cov)

    def score_samples(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Call the best model's `score_samples`."""
        return self._get_fitted_model().score_samples(X, measurement_cov=measurement_cov)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_cov: Any = None
    ) -> float:
        """Call the best model's `score`."""
        return self._get_fitted_model().score(X, y, sample_weight, measurement_cov=measurement_cov)

    def aic(self, X: Any, sample_weight: Any = None, *, measurement_cov: Any = None) -> float:
        """Call the best model's `aic`."""
        return self._get_fitted_model().aic(X, sample_weight, measurement_cov=measurement_cov)

    def bic(self, X: Any, sample_weight: Any = None, *, measurement_cov: Any = None) -> float:
        """Call the best model's `bic`."""
        return self._get_fitted_model().bic(X, sample_weight, measurement_cov=measurement_cov)

    def icl(self, X: Any, sample_weight: Any = None, *, measurement_cov: Any = None) -> float:
        """Call the best model's `icl`."""
        return self._get_fitted_model().icl(X, sample_weight, measurement_cov=measurement_cov)

    def impute(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Call the best model's `impute`."""
        return self._get_fitted_model().impute(X, measurement_cov=measurement_cov)

    def denoise(
        self, X: Any, measurement_cov: Any, return_cov: bool = False
    ) -> Array | tuple[Array, Array]:
        """Call the best model's `denoise`."""
        return self._get_fitted_model().denoise(X, measurement_cov, return_cov)

    def sample_imputations(self, X: Any, n_draws: int, random_state: Any = None) -> Array:
        """Call the best model's `sample_imputations`."""
        return self._get_fitted_model().sample_imputations(X, n_draws, random_state)

    def summary(self) -> Summary:
        """Summarize the best candidates and the best model, for printing or a notebook."""
        return summarize_search(self)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Array, Array]:
        """Call the best model's `sample`."""
        return self._get_fitted_model().sample(n_samples, random_state)

    def to_sklearn(self) -> Any:
        """Convert the best model to a `sklearn.mixture.GaussianMixture`."""
        return self._get_fitted_model().to_sklearn()
