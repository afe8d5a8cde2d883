"""`TabularMixture`: a mixture for data frames with numeric and categorical columns."""

import copy
from typing import Any, Self

import numpy as np

from .._backend import (
    NUMPY,
    Array,
    NumPyArray,
    check_memory,
    get_backend,
    get_device_backend,
)
from .._columns import check_frame_feature_names
from .._distribution.evaluator import LikelihoodTotals
from .._distribution.predictor import Predictor, RuntimeOptions
from .._io import ModelRecord
from .._model.families import CovarianceFamily
from .._validation import (
    check_saved_parameters,
    derive_seed,
    is_integer,
    to_finite_array,
)
from .attributes import PARAMETER_ATTRIBUTES, FittedState
from .base import Estimator, build_feature_attributes
from .gaussian import GaussianMixture
from .inputs import compute_observation_weight
from .tables import Summary, Table
from .tabular_arrays import (
    convert_output,
    convert_scores,
    get_input_backend,
    move_attributes,
    to_host,
    validate_weights,
)
from .tabular_distribution import TabularDistribution
from .tabular_encoding import (
    EncodedRows,
    Encoding,
    count_levels,
    decode_columns,
    encode_columns,
    infer_encoding,
    list_numeric,
    reflect_samples,
    resolve_categorical_mask,
    select_observed_rows,
)
from .tabular_fit import (
    TabularFit,
    TabularProblem,
    build_transform,
    find_zero_mass_columns,
    fit_table,
)
from .tabular_frames import (
    ColumnType,
    InputTable,
    build_table,
    read_table,
)
from .tabular_imputation import impute_table
from .tabular_summary import build_component_tables
from .validation import check_input_features, check_settings, warn_if_feature_names_mismatch

_COVARIANCE_TYPES = ("full", "tied", "diag")
_SHARED_PARAMETERS = (
    *("covariance_type", "tol", "reg_covar", "max_iter", "n_init", "random_state", "device"),
    "n_jobs",
)
_ARRAY_ATTRIBUTES = (
    *PARAMETER_ATTRIBUTES,
    *("lambdas_", "zero_probabilities_", "category_probabilities_"),
)
_METADATA_ATTRIBUTES = (
    *("converged_", "n_iter_", "lower_bound_", "n_features_in_", "feature_names_in_", "device_"),
    *("_columns", "_family", "_sample_size", "_encodings", "_column_types", "_frame_library"),
)


class TabularMixture(Estimator):
    """A mixture for a raw data frame: numeric, categorical, boolean and text columns.

    Within a component, the numeric columns are jointly Gaussian after a Box-Cox transform of the
    non-negative ones, and each categorical column is independent of all others. Any cell may be
    missing. Densities, criteria, samples and imputations are in the original units. With only
    categorical columns, this is latent class analysis. The parameters not listed are
    `GaussianMixture`'s.

    Parameters
    ----------
    n_components : int, default=1
    categorical_features : "from_dtype", None, or list of names, indices or booleans
        "from_dtype", the default, selects the category, text and boolean columns, and those that
        have exactly two values, both whole numbers.
    power_transform : "auto" or None, default="auto"
        "auto" gives a non-negative column a Box-Cox power from 0 to 2, where that improves the
        BIC. If zero is over three times as frequent as any other value of such a column, it also
        gets a probability of its own. None disables both.
    covariance_type : {"full", "tied", "diag"}, default="full"

    Attributes
    ----------
    weights_ : array of shape (k,)
    is_categorical_ : array of shape (n_features_in_,)
        The mask of the categorical columns. The other d columns are numeric.
    categories_ : list of arrays
        The categories that occur in each categorical column.
    category_probabilities_ : list of arrays of shape (k, n_categories)
        One for each entry of `categories_`. All probabilities are positive.
    lambdas_ : array of shape (d,)
        The power λ of each numeric column; 1 if it is not transformed.
    shifts_ : array of shape (d,)
        The shifts s. A value x ≥ 0 is transformed to ``s * scipy.special.boxcox1p(x / s, λ)``, and
        a negative value to minus the transform of −x.
    zero_probabilities_ : array of shape (k, d)
        The probability of an exact zero; 0 in a column without such a point mass.
    means_, covariances_, precisions_cholesky_ : arrays
        Of the d transformed columns. `summary` describes the components in the original units.
    lower_bound_ : float
        The mean log-likelihood of the training rows.
    converged_, n_iter_, n_features_in_, feature_names_in_, device_
        As in `GaussianMixture`.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from gmm_xp import TabularMixture
    >>> rng = np.random.default_rng(0)
    >>> frame = pd.DataFrame({
    ...     "plan": ["free"] * 600 + ["paid"] * 200,
    ...     "minutes": rng.lognormal(np.repeat([1.0, 5.0], [600, 200]), 0.5),
    ... })
    >>> model = TabularMixture(2, random_state=0).fit(frame)
    >>> model.weights_.round(2), model.lambdas_
    (array([0.75, 0.25]), array([0.]))
    >>> model.impute(pd.DataFrame({"plan": [None], "minutes": [150.0]}))["plan"].tolist()
    ['paid']
    """

    _fitted_attribute_names = (*_ARRAY_ATTRIBUTES, *_METADATA_ATTRIBUTES)

    def __init__(
        self,
        n_components: int = 1,
        *,
        categorical_features: Any = "from_dtype",
        power_transform: str | None = "auto",
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int | str = "auto",
        random_state: Any = None,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.categorical_features = categorical_features
        self.power_transform = power_transform
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    # Fitting

    def _check_parameters(self) -> None:
        check_settings(self, **vars(self))
        choices = {"covariance_type": _COVARIANCE_TYPES, "power_transform": ("auto", None)}
        for name, options in choices.items():
            if not (isinstance(value := getattr(self, name), str | None) and value in options):
                raise ValueError(
                    f"The {name!r} parameter of TabularMixture must be one of {options}. Got "
                    f"{value!r} instead."
                )

    def _make_gaussian(self) -> GaussianMixture:
        """Make the estimator that converts the shared parameters to settings."""
        parameters = {name: getattr(self, name) for name in _SHARED_PARAMETERS}
        return GaussianMixture(self.n_components, missing="marginalize", **parameters)

    def _build_options(self) -> RuntimeOptions:
        return self._make_gaussian()._build_options()

    def _build_attributes(self, fit: TabularFit, encodings: list[Encoding]) -> dict[str, Any]:
        distribution, k = fit.distribution, fit.distribution.weights.size
        gaussian, powers = distribution.gaussian, distribution.transform.powers
        zero_probabilities = np.zeros((k, powers.size))
        for j, probabilities in distribution.list_zero_probabilities():
            zero_probabilities[:, j] = probabilities
        return {
            **{
                name: getattr(gaussian, name[:-1]) if gaussian else np.empty((k, 0))
                for name in PARAMETER_ATTRIBUTES[1:]
            },
            "weights_": distribution.weights,
            "lambdas_": powers,
            "zero_probabilities_": zero_probabilities,
            "category_probabilities_": distribution.probabilities[: len(encodings) - powers.size],
            "converged_": fit.converged,
            "n_iter_": fit.n_iter,
            "lower_bound_": fit.log_likelihood,
            "n_features_in_": len(encodings),
            "device_": fit.device,
            "_family": self.covariance_type,
            "_sample_size": distribution.sample_size,
            "_encodings": encodings,
        }

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. If this fails or is interrupted, the previous fit is retained.

        Parameters
        ----------
        X : data frame or array of shape (n, n_features)
            A pandas or Polars frame, or an array in memory. NaN, None and null are missing cells.
        y : ignored
        sample_weight : array of shape (n,), optional
            A weight of 2 counts a row twice.
        """
        self._check_parameters()
        columns, library = read_table(X)
        weights = validate_weights(sample_weight, len(columns[0].is_missing))
        mask = resolve_categorical_mask(self.categorical_features, columns, weights)
        encodings = [
            infer_encoding(column, is_categorical, weights, self.power_transform is not None)
            for column, is_categorical in zip(columns, mask, strict=True)
        ]
        rows, weights = select_observed_rows(encode_columns(columns, encodings), weights)
        names = [str(column.type.name) for j, column in enumerate(columns) if not mask[j]]
        backend = get_input_backend(X)
        settings = self._make_gaussian()._build_settings(backend, max(1, len(names)))
        fit = fit_table(
            TabularProblem(
                rows, weights, encodings, names, settings, self._build_options(), backend
            )
        )
        attributes = move_attributes(
            self._build_attributes(fit, encodings), _ARRAY_ATTRIBUTES, backend
        )
        attributes |= {"_column_types": [c.type for c in columns], "_frame_library": library}
        return self._set_fitted_state(
            FittedState(attributes | build_feature_attributes(X), fit.pending_warnings)
        )

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Call `fit`, then `predict` on `X`."""
        return self.fit(X, y, sample_weight).predict(X)

    # The fitted model

    def _get_encodings(self) -> list[Encoding]:
        self._check_is_fitted()
        return self._encodings

    @property
    def is_categorical_(self) -> NumPyArray:
        return np.array([encoding.categories is not None for encoding in self._get_encodings()])

    @property
    def categories_(self) -> list[NumPyArray]:
        return [np.fromiter(e.categories, object) for e in self._get_encodings() if e.categories]

    @property
    def shifts_(self) -> NumPyArray:
        return build_transform(self._get_encodings(), self.lambdas_).shifts

    def _build_distribution(self) -> TabularDistribution:
        encodings = self._get_encodings()
        arrays: list[Array] = [to_host(getattr(self, name)) for name in PARAMETER_ATTRIBUTES]
        zero_mass_columns, family = (
            find_zero_mass_columns(encodings),
            CovarianceFamily.from_name(self._family),
        )
        zero_probabilities = to_host(self.zero_probabilities_).T[zero_mass_columns]
        return TabularDistribution(
            arrays[0],
            Predictor(family, *arrays) if list_numeric(encodings) else None,
            build_transform(encodings, to_host(self.lambdas_)),
            [
                *map(to_host, self.category_probabilities_),
                *(np.column_stack([1 - p, p]) for p in zero_probabilities),
            ],
            zero_mass_columns,
            self._sample_size,
            self._build_options(),
        )

    def _n_parameters(self) -> int:
        (k, d), family = self.means_.shape, CovarianceFamily.from_name(self._family)
        count = family.count_parameters(k, d) if d else k - 1
        count += k * sum(size - 1 for size in count_levels(self._encodings))
        return count + int(np.count_nonzero(to_host(self.lambdas_) != 1))

    # Prediction

    def _encode_input(self, X: Any) -> tuple[InputTable, EncodedRows]:
        encodings, table = self._get_encodings(), read_table(X)
        if self._columns is not None and table.library is not None:
            check_frame_feature_names(X, self._columns)
        check_input_features(self, np.zeros((1, len(table.columns))), self.n_features_in_, None)
        warn_if_feature_names_mismatch(self, X)
        return table, encode_columns(table.columns, encodings)

    def predict(self, X: Any) -> Array:
        """Predict the most probable component (n,) of each row."""
        _, rows = self._encode_input(X)
        labels = self._build_distribution().compute_labels(rows)
        return convert_output(labels, get_input_backend(X))

    def predict_proba(self, X: Any) -> Array:
        """Return the responsibilities (n, k) of the components."""
        table, rows = self._encode_input(X)
        return convert_scores(self._build_distribution().compute_responsibilities(rows), X, table)

    def score_samples(self, X: Any) -> Array:
        """Return the log-density (n,) of each row's observed cells, in the original units.

        A category that `fit` did not see has the probability 1 / (n + 1) in every component, where
        n is the training sample size. This is the density before `sample` reflects and rounds, so
        it is positive for negative and fractional values too.
        """
        table, rows = self._encode_input(X)
        return convert_scores(self._build_distribution().compute_log_densities(rows)[0], X, table)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the (weighted) mean log-density of the rows."""
        _, rows = self._encode_input(X)
        weights = validate_weights(sample_weight, len(rows.codes))
        log_densities = self._build_distribution().compute_log_densities(rows)[0]
        return float(np.average(log_densities, weights=weights))

    def _compute_criteria(self, X: Any, sample_weight: Any) -> dict[str, float]:
        _, rows = self._encode_input(X)
        rows, weights = select_observed_rows(rows, validate_weights(sample_weight, len(rows.codes)))
        log_densities, maxima = self._build_distribution().compute_log_densities(rows)
        placeholder = np.zeros((maxima.size, 1))
        observation_weight = compute_observation_weight(placeholder, self._build_options(), weights)
        counts = np.ones(maxima.size) if weights is None else weights / observation_weight
        totals = counts @ log_densities, counts @ (log_densities - maxima), counts.sum()
        return LikelihoodTotals(*map(float, totals)).compute_criteria(self._n_parameters())

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the AIC, −2·log-likelihood + 2p. Lower is better."""
        return self._compute_criteria(X, sample_weight)["aic"]

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the BIC, −2·log-likelihood + p·ln n. Lower is better."""
        return self._compute_criteria(X, sample_weight)["bic"]

    def icl(self, X: Any, sample_weight: Any = None) -> float:
        """Return the ICL, BIC − 2·Σ log(max responsibility). Lower is better."""
        return self._compute_criteria(X, sample_weight)["icl"]

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Any, Array]:
        """Draw rows and their labels (n,), ordered by component as in scikit-learn.

        The rows have the library and dtypes of the training data. They are draws from the density
        of `score_samples`, reflected at 0 in a column that had no negative value, and rounded in
        one that had only whole numbers. A positive column gets no zeros, and one with a point mass
        gets them only from `zero_probabilities_`. If `random_state` is None, the estimator's is
        used.
        """
        distribution, types = self._build_distribution(), self._column_types
        if not is_integer(n_samples, 1):
            raise ValueError(f"Invalid value for 'n_samples': {n_samples!r}. Request 1 or more.")
        n_bytes = 32 * int(n_samples) * len(types)
        check_memory(NUMPY, n_bytes, f"Drawing {n_samples:,} rows", "Draw fewer at a time.")
        seed = derive_seed(self.random_state if random_state is None else random_state)
        rows, labels = distribution.draw_rows(int(n_samples), np.random.default_rng(seed))
        rows = reflect_samples(rows, self._encodings)
        X = build_table(self._frame_library, types, decode_columns(rows, self._encodings, types))
        backend = get_backend(self.weights_)
        is_numeric_array = self._frame_library is None and X.dtype != object
        return convert_output(X, backend if is_numeric_array else NUMPY), convert_output(
            labels, backend
        )

    def impute(self, X: Any) -> Any:
        """Return a copy of `X` with its missing cells filled, in its library and dtypes.

        A category is the most probable one, given the row's other cells. A number is the average
        of the components' conditional medians, weighted by the responsibilities: the conditional
        mean, if the column is not transformed. It is rounded as in `sample`. In a non-negative
        column, a result of 0 or less is replaced by the training minimum.
        """
        table, rows = self._encode_input(X)
        is_same_library = table.library is not None and table.library == self._frame_library
        fitted_types = self._column_types if is_same_library else None
        distribution = self._build_distribution()
        return impute_table(X, table, rows, distribution, self._encodings, fitted_types)

    def summary(self) -> Summary:
        """Profile each component in the original units, as tables for printing or a notebook."""
        distribution, n = self._build_distribution(), self._sample_size
        totals = LikelihoodTotals(n * self.lower_bound_, 0.0, n)
        overview_rows = [
            ("components", str(distribution.weights.size)),
            ("sample size", f"{n:,.1f}".removesuffix(".0")),
            ("free parameters", f"{self._n_parameters():,}"),
            ("log-likelihood", f"{totals.log_likelihood:.2f}"),
            ("BIC", f"{totals.compute_criteria(self._n_parameters())['bic']:.2f}"),
            ("iterations", f"{self.n_iter_}, {'' if self.converged_ else 'not '}converged"),
        ]
        names = self._columns or [f"feature {j}" for j in range(self.n_features_in_)]
        tables = build_component_tables(distribution, names, self._encodings)
        return Summary([Table(type(self).__name__, (), overview_rows), *tables])

    # Device transfer and serialization

    def to(self, device: Any) -> Self:
        """Return a copy that stores its fitted arrays on `device` and computes there."""
        backend, model = get_device_backend(device), copy.copy(self)
        attributes = move_attributes(self._complete_fitted_attributes(), _ARRAY_ATTRIBUTES, backend)
        model.device = device
        return model._set_fitted_state(FittedState(attributes | {"device_": backend.name}, []))

    def _to_record(self) -> ModelRecord:
        record = super()._to_record()
        for column_type, encoding in zip(self._column_types, self._encodings, strict=True):
            for category in column_type.declared_categories or encoding.categories or ():
                if not isinstance(category, str | int | float):
                    raise ValueError(
                        f"Column {column_type.name!r} has the category {category!r}, but a file "
                        "stores only text, numbers and booleans. Convert it before fit, or pickle."
                    )
        if np.ndim(features := self.categorical_features) == 1:
            record.parameters["categorical_features"] = np.array(features, object).tolist()
        return record

    def _check_restored(self) -> None:
        self._check_parameters()
        self._encodings: list[Encoding] = [Encoding(*fields) for fields in self._encodings]
        self._column_types: list[ColumnType] = [ColumnType(*row) for row in self._column_types]
        k, d = len(self.weights_), len(list_numeric(self._encodings))
        if not len(self._encodings) == len(self._column_types) == self.n_features_in_:
            raise ValueError(f"n_features_in_={self.n_features_in_} does not match the columns.")
        if self._frame_library not in (None, "pandas", "polars", "pyarrow", "modin.pandas", "cudf"):
            raise ValueError(f"The data frame library {self._frame_library!r} is unknown.")
        to_finite_array(self.zero_probabilities_, "zero_probabilities_", (k, d))
        if d:
            parameters = (getattr(self, name) for name in PARAMETER_ATTRIBUTES)
            check_saved_parameters(CovarianceFamily.from_name(self._family), *parameters)
            to_finite_array(self.means_, "means_", (k, d))
        distribution = self._build_distribution()
        powers, shifts = (to_finite_array(a, "lambdas_", (d,)) for a in distribution.transform[:2])
        if not ((powers >= 0).all() and (shifts > 0).all() and 0 < self._sample_size < np.inf):
            raise ValueError("lambdas_ must be non-negative; shifts_ and _sample_size positive.")
        tables = [distribution.weights[None], *distribution.probabilities]
        shapes = [(1, k), *((k, size) for size in count_levels(self._encodings))]
        if [table.shape for table in tables] != shapes or not all(
            table.min() >= 0 and np.allclose(table.sum(axis=1), 1, atol=1e-4) for table in tables
        ):
            raise ValueError(
                f"weights_ and category_probabilities_ must be probabilities of shapes {shapes}."
            )
        np.array([self.converged_, self.n_iter_, self.lower_bound_], float)
