"""The methods that `StudentTMixture` and `StudentTMixtureSearch` share."""

from typing import Any

from .._backend import Array, shard_like
from .._columns import get_column_labels
from .._dataset.validation import name_columns_in_errors
from .._distribution.evaluator import LikelihoodTotals
from .._distribution.outputs import (
    OutputFunction,
    compute_labels,
    compute_posterior_probabilities,
    compute_row_log_density,
)
from .._distribution.predictor import RuntimeOptions
from .._validation import validate_per_row_array
from .base import Estimator
from .gaussian import GaussianMixture
from .student_t_distribution import StudentTDistribution
from .tables import Summary
from .validation import check_input_features, warn_if_feature_names_mismatch

SHARED_PARAMETERS = (
    *("tol", "reg_covar", "max_iter", "n_init", "init_params", "missing", "random_state"),
    *("device", "n_jobs"),
)
"""The parameters that have the same meaning in `GaussianMixture`."""


def add_degrees_of_freedom(summary: Summary, distribution: StudentTDistribution) -> Summary:
    """Adapt a Gaussian model's `summary`, whose last three tables describe its components."""
    *overviews, components, means, deviations = summary.tables
    values = distribution._degrees_of_freedom[list(map(int, components.header[1:]))]
    row = [
        "degrees of freedom",
        *(f"{value:.{3 if value < 100 else 6}g}" for value in values.round(2)),
    ]
    tables = [
        *overviews,
        components._replace(rows=[*components.rows, row]),
        means,
        deviations._replace(caption="Scales (square roots of the diagonal)"),
    ]
    return Summary(tables, summary.notes)


class StudentTEstimator(Estimator):
    """Predicts and scores with a fitted `StudentTMixture`."""

    def _get_fitted_model(self) -> Any:
        """Return the fitted `StudentTMixture`, or raise NotFittedError."""
        raise NotImplementedError

    def _make_gaussian(self, k: int, covariance_type: str) -> GaussianMixture:
        """Make the estimator that converts the shared parameters to settings."""
        parameters = {name: getattr(self, name) for name in SHARED_PARAMETERS}
        return GaussianMixture(k, covariance_type=covariance_type, **parameters)

    def _build_options(self) -> RuntimeOptions:
        return self._make_gaussian(1, "full")._build_options()

    def _check_predict_input(self, X: Any) -> Array:
        self._get_fitted_model()
        matrix = check_input_features(
            self, X, self.n_features_in_, self._columns, keep_sharding=True
        )
        warn_if_feature_names_mismatch(self, X)
        return matrix

    def _evaluate_rows(self, X: Any, output_function: OutputFunction) -> Array:
        matrix, predictor = self._check_predict_input(X), self.mixture_._predictor
        with name_columns_in_errors(get_column_labels(X)):
            values = predictor.evaluate_rows(matrix, output_function, self._build_options())
        return shard_like(values, X, 1)

    def _compute_score(self, X: Any, sample_weight: Any) -> tuple[LikelihoodTotals, float]:
        matrix = self._check_predict_input(X)
        weights = validate_per_row_array(sample_weight, "sample_weight", matrix.shape[0])
        with name_columns_in_errors(get_column_labels(X)):
            return self.mixture_._predictor.compute_score(matrix, weights, self._build_options())

    def _compute_criteria(self, X: Any, sample_weight: Any) -> dict[str, float]:
        totals, _ = self._compute_score(X, sample_weight)
        return totals.compute_criteria(self._get_fitted_model()._n_parameters())

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any
    ) -> Array:
        """Call `fit`, then `predict` on `X`."""
        return self.fit(X, y, sample_weight, **options).predict(X)

    def predict(self, X: Any) -> Array:
        """Predict the most probable component (n,) of each sample."""
        return self._evaluate_rows(X, compute_labels)

    def predict_proba(self, X: Any) -> Array:
        """Return the responsibilities (n, k) of the components."""
        return self._evaluate_rows(X, compute_posterior_probabilities)

    def score_samples(self, X: Any) -> Array:
        """Return each sample's log-density (n,)."""
        return self._evaluate_rows(X, compute_row_log_density)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the (weighted) mean log-density of the samples."""
        return self._compute_score(X, sample_weight)[1]

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the AIC, −2·log-likelihood + 2p. Lower is better."""
        return self._compute_criteria(X, sample_weight)["aic"]

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the BIC, −2·log-likelihood + p·ln n. Lower is better."""
        return self._compute_criteria(X, sample_weight)["bic"]

    def icl(self, X: Any, sample_weight: Any = None) -> float:
        """Return the ICL, BIC − 2·Σ log(max responsibility). Lower is better."""
        return self._compute_criteria(X, sample_weight)["icl"]

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Array, Array]:
        """Draw samples (n, d) and their labels (n,), ordered by component as in scikit-learn.

        If `random_state` is None, the estimator's is used.
        """
        random_state = self.random_state if random_state is None else random_state
        return self.mixture_._draw_rows(
            n_samples, random_state, self._build_options(), shuffle=False
        )
