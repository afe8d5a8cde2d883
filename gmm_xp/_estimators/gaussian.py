"""`GaussianMixture`: maximum likelihood."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import sklearn.mixture

from .._backend import NUMPY, Array, Backend, as_matrix, shard_like
from .._columns import get_column_labels
from .._dataset.validation import name_columns_in_errors
from .._distribution.imputations import draw_imputations
from .._distribution.outputs import compute_conditional_means
from .._distribution.predictor import Predictor
from .._distribution.statistics import compute_mixture_statistics
from .._extensions.constraints.extension import FixedParametersExtension
from .._extensions.noise.component import N_NOISE_PARAMETERS, NoiseBox
from .._extensions.noise.extension import UniformNoise
from .._fit.settings import FitSettings, InitialParameters
from .._mixture import Mixture
from .._model.families import CovarianceFamily
from .._validation import (
    to_finite_array,
    validate_mixing_weights,
    validate_per_row_array,
    validate_spd_matrices,
)
from .adaptation import check_adaptation_arguments, compute_adapted_attributes
from .attributes import FittedState
from .base import build_feature_attributes, replicate_across_devices
from .capabilities import Feature, check_combination
from .denoising import denoise_rows
from .factor_analysis import (
    LazyDenseAttribute,
    apply_fitted_n_factors,
    apply_n_factors,
    check_n_factors_unchanged,
    check_not_factor_family,
)
from .fixed_validation import check_fixed_parameters
from .inputs import build_source, compute_observation_weight, open_dataset
from .partial_fit import StreamState, fit_batch
from .sklearn_compatibility import SklearnCompatibleMixture
from .sklearn_conversion import convert_from_sklearn, convert_to_sklearn
from .validation import warn_if_feature_names_mismatch
from .warm_up_checkpoint import CachedWarmUp, check_saved_warm_up, serialize_warm_up


class GaussianMixture(SklearnCompatibleMixture):
    """A Gaussian mixture fitted by EM, on the device that holds the data.

    Numeric `tol`, `reg_covar` and `n_init` select standard EM, as in scikit-learn. "auto" selects
    a search for the best fit, independent of the data's scale and origin.

    Parameters
    ----------
    n_components : int, default=1
        The number of Gaussians, k.
    covariance_type : str, default="full"
        "full", "tied", "diag", "spherical", "factor", or one of mclust's 14 codes such as "VEV".
        For one feature, "E" is an equal variance and "V" a varying one. "factor" is a mixture of
        factor analyzers, W Wᵀ + diag(ψ), whose time and memory grow only linearly in the features.
    n_factors : int or "auto", default="auto"
        For "factor", the q columns of each W, at most d − 1. "auto" takes the number, from 1 to 64,
        that best predicts held-out rows. Other types ignore it.
    tol : float or "auto", default="auto"
        Stop when the mean log-likelihood changes by less than this. "auto" accelerates EM, and
        aims to stop within 0.5 of the local maximum of the total log-likelihood.
    reg_covar : float, "auto" or "shrink", default="auto"
        A number is added to the diagonal of dense covariances, and is a lower bound on diagonal
        ones. "auto" gives maximum likelihood for components with enough samples, and shrinks the
        other covariances toward a pooled one. "shrink" shrinks all of them, with an intensity
        estimated from the data, which gives the best held-out likelihood.
    max_iter : int, default=1000
        The maximum number of iterations of the final EM run; the initialization search has a
        separate limit. 0 returns the initial parameters.
    n_init : int or "auto", default="auto"
        The number of initializations. The fit with the highest bound is kept, or with the best
        leave-one-out likelihood if some are shrunk. "auto" compares many short EM runs, improves
        the best by split-and-merge moves, and ranks fits by estimated held-out likelihood.
    init_params : {"kmeans", "k-means++", "random", "random_from_data"}, default="kmeans"
        The last two both take distinct rows as the means.
    weights_init : array of shape (k,), optional
        With `noise` they may sum to less than 1, and the remainder is the noise weight.
    means_init : array of shape (k, d), optional
        A data frame is matched to the columns of `X` by name, as for `precisions_init`.
    precisions_init : array, optional
        In the shape of `covariances_`.
    fixed : dict, optional
        Maps "weights", "means" or "covariances" to True, or to a list of components. Those keep
        their values from `weights_init`, `means_init` or `precisions_init`, and the criteria
        don't count them as parameters. With `noise`, fixed weights that sum to 1 keep only their
        proportions, and the noise weight is estimated, as with mclust's `equalPro`.
    noise : bool or float, default=False
        True adds a component for outliers, uniform over the data's bounding box. With
        correlated covariances, it has the volume of the principal-component box if that is smaller.
        A number is its density.
        `predict` labels it −1, and it is the last column of `predict_proba`.
    missing : {"raise", "marginalize"}, default="raise"
        Whether NaN is an error, or a value that is missing at random.
    random_state : int, RandomState or Generator, optional
        Seeds the initialization and `sample`. None follows `np.random.seed`.
    warm_start : bool, default=False
        Initialize `fit` from the fitted model.
    verbose : int, default=0
        Show a progress bar with the bound.
    verbose_interval : int, default=10
        The maximum number of iterations between refreshes of the progress bar.
    device : str or device object, default="auto"
        The compute device: "auto" for the device of `X`, a name such as "cpu", "cuda", "torch" or
        "torch:cuda:1", or a device of Torch, CuPy or JAX. Results are on the device of `X`.
    n_jobs : int, optional
        CPU threads. None uses as many as BLAS is allowed; -1 uses all cores.

    Attributes
    ----------
    weights_ : array of shape (k,)
    noise_weight_ : float
        It and `weights_` sum to 1. It is 0 without `noise`.
    means_ : array of shape (k, d)
        Sorted lexicographically, unless initial parameters or labels were passed, or the fit was
        warm-started.
    covariances_, precisions_, precisions_cholesky_ : arrays
        Of shape (k, d, d) for "full", (d, d) for "tied", (k, d) for "diag", (k,) for "spherical".
        For "factor" they are (k, d, d), and are recomputed on each access.
    loadings_ : array of shape (k, d, q)
        For "factor", each W, with its strongest factor first.
    specific_variances_ : array of shape (k, d)
        For "factor", each ψ.
    shrinkage_ : array of shape (k,)
        The shrinkage intensity of each covariance; 0 is maximum likelihood.
    converged_ : bool
        Whether `tol` was met within `max_iter`.
    n_iter_ : int
        The iterations of the final run, and one more for each batch of a stream.
    lower_bound_ : float
        The mean log-likelihood computed in the last E-step.
    lower_bounds_ : list of float
        That value after each iteration.
    n_features_in_ : int
    feature_names_in_ : array of str
        Set only by a data frame whose column labels are strings.
    mixture_ : Mixture
        The fitted distribution; with noise, its Gaussian part with weights that sum to 1.
    device_ : str
        The device on which the fit ran.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gmm_xp import GaussianMixture
    >>> X = load_iris().data
    >>> gmm = GaussianMixture(3, random_state=0).fit(X)
    >>> round(gmm.score(X), 2)
    -1.2
    """

    _sklearn_class = sklearn.mixture.GaussianMixture
    _extra_predictor_attributes = ("noise_weight_",)
    covariances_ = LazyDenseAttribute()
    precisions_ = LazyDenseAttribute()
    precisions_cholesky_ = LazyDenseAttribute()

    def __dir__(self) -> list[str]:
        # scikit-learn's `__dir__` and HTML display read every attribute, including the lazy ones.
        if "loadings_" not in vars(self):
            return super().__dir__()
        lazy_names = {
            name
            for name, value in vars(GaussianMixture).items()
            if isinstance(value, LazyDenseAttribute)
        }
        return [
            name for name in object.__dir__(self) if name not in lazy_names and hasattr(self, name)
        ]

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        n_factors: int | str = "auto",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int | str = "auto",
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        fixed: dict[str, Any] | None = None,
        noise: bool | float = False,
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
        self.n_factors = n_factors
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.fixed = fixed
        self.noise = noise
        self.missing = missing
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.device = device
        self.n_jobs = n_jobs

    def _resolve_family(self, d: int) -> CovarianceFamily:
        return apply_n_factors(super()._resolve_family(d), self.n_factors, d)

    def _get_fitted_family(self) -> CovarianceFamily:
        return apply_fitted_n_factors(super()._get_fitted_family(), vars(self))

    def _list_features(self, fitted: bool) -> list[Feature]:
        family = self._get_fitted_family() if fitted else self._validate_and_resolve_family()
        feature_flags = {
            Feature.FACTORS: family.structure.is_low_rank,
            Feature.NOISE: "_noise_box" in vars(self) if fitted else self.noise,
            Feature.FIXED: not fitted and self.fixed,
            Feature.MEASUREMENT_COV: fitted and "_deconvolved" in vars(self),
        }
        return [feature for feature, is_enabled in feature_flags.items() if is_enabled]

    def _check_warm_start(self, X: Any, family: CovarianceFamily) -> Array:
        matrix = super()._check_warm_start(X, family)
        check_n_factors_unchanged(self._get_fitted_family(), self.n_factors)
        return matrix

    def _build_initial_parameters(self, family: CovarianceFamily, d: int) -> InitialParameters:
        k = self.n_components
        log_weights = means = covariances = precisions_cholesky = None
        if self.weights_init is not None:
            weights = validate_mixing_weights(
                self.weights_init, "weights_init", k, bool(self.noise)
            )
            with NUMPY.apply_settings():
                log_weights = np.log(weights)[None]
        if self.means_init is not None:
            means = to_finite_array(self.means_init, "means_init", (k, d))[None]
        if self.precisions_init is not None:
            check_not_factor_family(
                family, "precisions_init", "use labels_init or means_init instead"
            )
            _, covariances_cholesky = validate_spd_matrices(
                self.precisions_init, "precisions_init", family, k, d
            )
            covariances = family.structure.compute_precisions(covariances_cholesky)
            precisions_cholesky = family.structure.compute_precision_cholesky(NUMPY, covariances)
            if not np.isfinite(precisions_cholesky).all():
                raise ValueError("precisions_init is numerically singular and cannot be inverted.")
        return InitialParameters(log_weights, means, covariances, precisions_cholesky)

    def _build_settings(
        self, input_backend: Backend, d: int, seed: int | None = None
    ) -> FitSettings:
        settings = super()._build_settings(input_backend, d, seed)
        density = None if isinstance(self.noise, bool | np.bool_) else float(self.noise)
        settings = settings.add_extension(UniformNoise(density) if self.noise else None)
        fixed = check_fixed_parameters(self.fixed, settings)
        return settings.add_extension(FixedParametersExtension(fixed) if any(fixed) else None)

    def _make_predictor(self, mixture: Mixture, attributes: dict[str, Any]) -> Predictor:
        if "_noise_box" not in vars(self):
            return mixture._predictor
        return replace(
            mixture._predictor,
            weights=attributes["weights_"],
            noise_weight=float(attributes["noise_weight_"]),
            noise_box=NoiseBox(*vars(self)["_noise_box"][:, None, :]),
        )

    def _complete_fitted_attributes(self) -> dict[str, Any]:
        return {"noise_weight_": 0.0} | super()._complete_fitted_attributes()

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        labels: Any = None,
        measurement_cov: Any = None,
    ) -> Self:
        """Update the model with one batch. If this fails, the model is unchanged.

        Batches may have any size and order, and may follow `fit`. About the first 2,000 rows are
        buffered in memory until a good initialization has been found, as are the rows after a batch
        that the model fits poorly. A saved or pickled model stores surrogates of those rows.
        The arguments are as for `fit`.
        """
        family = self._validate_and_resolve_family()
        features = [Feature.PARTIAL_FIT, *self._list_features(fitted=False)]
        if measurement_cov is not None:
            features.append(Feature.MEASUREMENT_COV)
        if "means_" in vars(self):
            features += self._list_features(fitted=True)
        check_combination(*features)
        stream, feature_attrs = None, build_feature_attributes(X)
        if "means_" in vars(self):
            matrix, cache, fitted_attributes = (
                self._check_warm_start(X, family),
                self._get_derived_state(),
                self._complete_fitted_attributes(),
            )
            warn_if_feature_names_mismatch(self, X)
            cached_warm_up = self._get_cached_warm_up()
            stream = StreamState(
                fitted_attributes, cache["predictor"], cached_warm_up and cached_warm_up.buffer
            )
            feature_attrs = {
                key: fitted_attributes[key]
                for key in ("_columns", "feature_names_in_")
                if key in fitted_attributes
            }
        else:
            matrix = as_matrix(X, keep_sharding=True)
        source, options = build_source(matrix, get_column_labels(X)), self._build_options()
        settings = self._align_parameters(self._get_column_names(X))._build_settings(
            source.backend, matrix.shape[1]
        )
        known_labels = self._check_labels(labels, matrix.shape[0], settings)
        with open_dataset(
            matrix, source, options, sample_weight, None, stream is not None, known_labels
        ) as batch:
            state, warm_up = fit_batch(batch, settings, options, stream)
        self._set_fitted_state(
            state._replace(attributes=replicate_across_devices(state.attributes, X) | feature_attrs)
        )
        if warm_up is not None:  # cached, so editing a fitted attribute discards it
            cache = self._get_derived_state()
            serialize = partial(
                serialize_warm_up, warm_up, cache["predictor"], source, settings, options
            )
            cache["stream"] = CachedWarmUp(warm_up, serialize)
        return self

    def _get_cached_warm_up(self) -> CachedWarmUp | None:
        return self._get_derived_state().get("stream") if vars(self).get("_warming_up") else None

    def _serialize_cache(self) -> dict[str, Any]:
        cached_warm_up = self._get_cached_warm_up()
        return cached_warm_up.serialize() if cached_warm_up else {}

    def _share_cache(self, model: Self) -> Self:
        if cached_warm_up := self._get_cached_warm_up():
            model._get_derived_state()["stream"] = cached_warm_up
        return model

    def _check_restored(self) -> None:
        super()._check_restored()
        check_saved_warm_up(vars(self))

    def adapt(
        self,
        X: Any,
        relevance: float = 16,
        parameters: str | Sequence[str] = ("means",),
        *,
        sample_weight: Any = None,
    ) -> Self:
        """Return a new estimator, adapted from this background model to `X` of any size.

        This is MAP adaptation (Reynolds, Quatieri and Dunn 2000). The components keep their order,
        and the model its dtype. It is returned in the library and on the device of `X`.

        Parameters
        ----------
        X : array of shape (n, d)
        relevance : float, default=16
            The sample count at which a component's prior and data have equal weight.
        parameters : some of "weights", "means" and "covariances", default=("means",)
            The parameters to adapt.
        sample_weight : array of shape (n,), optional
            Counts or survey weights, as for `fit`.
        """
        parameter_names = check_adaptation_arguments(relevance, parameters, self.fixed)
        if "covariances" in parameter_names:
            check_not_factor_family(
                self._get_fitted_family(), "Adapting covariances", "adapt the means instead"
            )
        matrix, predictor = self._check_predict_input(X), self._get_derived_state()["predictor"]
        weights = validate_per_row_array(sample_weight, "sample_weight", matrix.shape[0])
        options = self._build_options()
        with name_columns_in_errors(get_column_labels(X)):
            sufficient_statistics = compute_mixture_statistics(
                predictor, matrix, weights, options, "covariances" in parameter_names
            )
        observation_weight = compute_observation_weight(matrix, options, weights)
        attributes = compute_adapted_attributes(
            self._complete_fitted_attributes(),
            self._get_fitted_family(),
            predictor,
            sufficient_statistics,
            float(relevance) * observation_weight,
            parameter_names,
        )
        return copy.copy(self)._set_fitted_state(
            FittedState(replicate_across_devices(attributes, X), [])
        )

    def impute(self, X: Any, *, measurement_cov: Any = None) -> Array:
        """Return `X` with each NaN replaced by its conditional mean given the rest of its row."""
        options = self._build_options()._replace(nan_advice=None)
        predictor, matrix = self._get_predictor(), self._check_predict_input(X, keep_sharding=True)
        error_covariances = self._check_measurement_cov(measurement_cov, X, matrix)
        with name_columns_in_errors(get_column_labels(X)):
            values = predictor.evaluate_rows(
                matrix, compute_conditional_means, options, error_covariances
            )
        return shard_like(values, X, 1)

    def denoise(
        self, X: Any, measurement_cov: Any, return_cov: bool = False
    ) -> Array | tuple[Array, Array]:
        """Return the posterior mean (n, d) of each row's true value, given its measurement error.

        The model is the prior, so fit it to error-free rows or with `measurement_cov`. With
        `missing="marginalize"`, the true value behind a NaN is estimated too.

        Parameters
        ----------
        X : array of shape (n, d)
            The measured rows.
        measurement_cov : float, or array of shape (d,), (d, d), (n, d) or (n, d, d)
            One variance, d variances or one covariance matrix for all rows; or variances or a
            matrix for each row. Equal errors in all rows need only one factorization per component.
        return_cov : bool, default=False
            Also return the posterior covariances (n, d, d).
        """
        return denoise_rows(self, X, measurement_cov, return_cov)

    def sample_imputations(self, X: Any, n_draws: int, random_state: Any = None) -> Array:
        """Return copies (n_draws, n, d) of `X`, with each NaN sampled given the rest of its row.

        Unlike `impute`, this preserves variances and correlations. If `random_state` is None, the
        estimator's is used.
        """
        predictor, matrix = self._get_derived_state()["predictor"], self._check_predict_input(X)
        random_state = self.random_state if random_state is None else random_state
        with name_columns_in_errors(get_column_labels(X)):
            return draw_imputations(predictor, matrix, n_draws, random_state, self._build_options())

    def _n_parameters(self) -> int:
        n_parameters = self._get_fitted_family().count_parameters(
            *self._get_predictor().means.shape
        )
        return (
            n_parameters
            + N_NOISE_PARAMETERS * ("_noise_box" in vars(self))
            - vars(self).get("_n_fixed", 0)
        )

    def _compute_criterion(
        self, name: str, X: Any, sample_weight: Any, measurement_cov: Any
    ) -> float:
        return self._compute_score(X, sample_weight, measurement_cov)[0].compute_criteria(
            self._n_parameters()
        )[name]

    def aic(self, X: Any, sample_weight: Any = None, *, measurement_cov: Any = None) -> float:
        """Return the AIC, −2·log-likelihood + 2p. Lower is better."""
        return self._compute_criterion("aic", X, sample_weight, measurement_cov)

    def bic(self, X: Any, sample_weight: Any = None, *, measurement_cov: Any = None) -> float:
        """Return the BIC, −2·log-likelihood + p·ln n. Lower is better."""
        return self._compute_criterion("bic", X, sample_weight, measurement_cov)

    def icl(self, X: Any, sample_weight: Any = None, *, measurement_cov: Any = None) -> float:
        """Return the ICL, BIC − 2·Σ log(max responsibility), which favors separation.

        Lower is better.
        """
        return self._compute_criterion("icl", X, sample_weight, measurement_cov)

    def to_sklearn(self) -> Any:
        """Convert to a fitted `sklearn.mixture.GaussianMixture` with the same predictions."""
        return convert_to_sklearn(self)

    @classmethod
    def from_sklearn(cls, model: Any) -> Self:
        """Convert a fitted `sklearn.mixture.GaussianMixture`, keeping settings and predictions."""
        return convert_from_sklearn(cls, model)
