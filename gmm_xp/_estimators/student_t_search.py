"""`StudentTMixtureSearch`: choose the number of Student-t components and their scale type."""

from collections.abc import Iterable
from typing import Any, Self

from .._backend import as_matrix
from .._dataset.dataset import Dataset
from .._fit.fit import FitResult
from .._fit.settings import FitSettings
from .._model.families import SKLEARN_TYPE_CODES
from .attributes import FittedState
from .search_base import MixtureSearch
from .student_t import StudentTMixture
from .student_t_base import SHARED_PARAMETERS, StudentTEstimator, add_degrees_of_freedom
from .student_t_distribution import StudentTDistribution
from .summaries import summarize_search
from .tables import Summary


class StudentTMixtureSearch(MixtureSearch, StudentTEstimator):
    """Fit a `StudentTMixture` for each number of components and covariance type; keep the best.

    It predicts and scores as `best_estimator_` does. The parameters not listed are
    `StudentTMixture`'s, and apply to every candidate.

    Parameters
    ----------
    n_components : iterable of int, default=(1, 2, 3, 4, 5, 6, 7, 8, 9)
    covariance_types : iterable of str, or "all", default=("full", "tied", "diag", "spherical")
        "all" means these four.
    criterion : {"bic", "aic", "icl"}, default="bic"
    verbose : int, default=0
        Show a progress bar over the candidates.

    Attributes
    ----------
    best_estimator_ : StudentTMixture
    best_params_, best_index_, results_
        As in `GaussianMixtureSearch`. Its criteria are comparable with these. Groups of gross
        errors that the tails cannot absorb are omitted from the fits and from `fair_criterion`.

    Examples
    --------
    >>> import numpy as np
    >>> from gmm_xp import StudentTMixtureSearch
    >>> X = np.random.default_rng(0).standard_t(2, size=(600, 1))
    >>> X[:200] += 30
    >>> StudentTMixtureSearch(range(1, 5), random_state=0).fit(X).best_params_["n_components"]
    2
    """

    _candidate_class = StudentTMixture
    _forwarded_parameters = (*SHARED_PARAMETERS, "degrees_of_freedom")
    _all_covariance_types = tuple(SKLEARN_TYPE_CODES)

    def __init__(
        self,
        n_components: Iterable[int] | int = (1, 2, 3, 4, 5, 6, 7, 8, 9),
        *,
        covariance_types: Iterable[str] | str = ("full", "tied", "diag", "spherical"),
        degrees_of_freedom: float | str = "auto",
        criterion: str = "bic",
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
        self.covariance_types = covariance_types
        self.degrees_of_freedom = degrees_of_freedom
        self.criterion = criterion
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

    def _check_covariance_type(self, name: str) -> None:
        self._make_candidate(1, name)._check_parameters()

    def _build_candidate_state(
        self, model: Any, result: FitResult, settings: FitSettings, X: Any, dataset: Dataset
    ) -> FittedState:
        return model._build_fitted_state(result, settings, X)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit every candidate, sharing the column statistics and subsamples."""
        return self._fit_candidates(
            *self._check_parameter_grid(), X, as_matrix(X, keep_sharding=True), sample_weight
        )

    @property
    def mixture_(self) -> StudentTDistribution:
        """The best model's distribution."""
        return self._get_fitted_model().mixture_

    def summary(self) -> Summary:
        """Summarize the best candidates and the best model, for printing or a notebook."""
        return add_degrees_of_freedom(summarize_search(self), self.mixture_)
