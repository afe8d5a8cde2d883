"""`StudentTDistribution`: a mixture of multivariate Student-t distributions, as a value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from .._backend import (
    NUMPY,
    Array,
    Backend,
    NumPyArray,
    as_array,
    get_backend,
    move_array,
    reshape_array,
    shard_like,
)
from .._columns import get_column_labels
from .._dataset.validation import name_columns_in_errors
from .._distribution.outputs import (
    OutputFunction,
    compute_posterior_probabilities,
    compute_row_log_density,
    compute_weighted_log_prob,
)
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.student_t.degrees_of_freedom import MAX_FINITE, select_fixed_class
from .._extensions.student_t.density_regions import estimate_density_thresholds
from .._io import ModelRecord, PathOrFile, save_model
from .._mixture import Mixture
from .._model.extras import ExtendedParameters
from .._model.families import SKLEARN_TYPE_CODES
from .._model.parameters import MixtureParameters
from .._validation import derive_seed, is_integer, to_finite_array


@dataclass
class _StudentTPredictor(Predictor):
    """Evaluates densities. `covariances` holds the scale matrices."""

    degrees_of_freedom: NumPyArray | None = None
    rank: int = 0

    def to_parameters(
        self, backend: Backend, origin: NumPyArray | None = None
    ) -> MixtureParameters:
        assert self.degrees_of_freedom is not None
        extras = select_fixed_class(self.degrees_of_freedom.max(), self.rank)(
            backend.from_host(self.degrees_of_freedom.clip(max=MAX_FINITE)[None]),
            backend.full((1, 1), float(self.rank)),
        )
        return ExtendedParameters.from_gaussian(super().to_parameters(backend, origin), extras)


def check_covariance_type(name: Any) -> None:
    if not (isinstance(name, str) and name in SKLEARN_TYPE_CODES):
        raise ValueError(
            "Student-t components support the covariance types 'full', 'tied', 'diag' and "
            f"'spherical'. Got {name!r}."
        )


def _validate_degrees_of_freedom(values: Any, k: int) -> NumPyArray:
    array = as_array(values, "degrees_of_freedom")
    array = move_array(get_backend(array).detach(array), NUMPY, np.float64)
    if array.shape not in ((), (k,)) or not (array > 0).all():
        raise ValueError(
            f"degrees_of_freedom must be one number above 0, or {k} of them, one for each "
            f"component. Got {values!r}."
        )
    return np.broadcast_to(array, (k,)).copy()


class StudentTDistribution:
    """An immutable mixture of multivariate Student-t distributions.

    The parameters are copied to the library, dtype and device of `means`. Results for rows are in
    those of the rows, and a row with NaN has the density of its other entries. Gradients do not
    propagate.

    Parameters
    ----------
    weights : array of shape (k,)
        Non-negative, and summing to 1.
    means : array of shape (k, d)
        The locations.
    scales : array
        The scale matrices: (k, d, d) for "full", (d, d) for "tied", (k, d) for "diag" and (k,) for
        "spherical". For ν > 2, a component's covariance is ν / (ν − 2) times its scale matrix.
    degrees_of_freedom : float or array of shape (k,)
        Each component's ν, above 0. `math.inf` is a Gaussian.
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
    feature_names : d strings, optional
        Defaults to the column names of a `means` frame. Parameters that are frames are matched to
        them by name. Enables selecting features by name. A frame `X` must then have these columns,
        in order.
    rank : int, optional
        The number of features that are neither constant nor collinear; d by default. It is the
        dimension in the density's exponent, so that such features don't change `predict_proba`.

    Examples
    --------
    >>> from gmm_xp import StudentTDistribution
    >>> cauchy = StudentTDistribution([1.0], [[0.0]], [1.0], 1, "spherical")
    >>> cauchy.pdf([[0.0], [1.0]]).round(4)
    array([0.3183, 0.1592])
    """

    _gaussian: Mixture
    """The mixture whose covariances are the scale matrices."""
    _degrees_of_freedom: NumPyArray
    _rank: int
    _predictor: Predictor

    def __init__(
        self,
        weights: Any,
        means: Any,
        scales: Any,
        degrees_of_freedom: Any,
        covariance_type: str = "full",
        feature_names: Sequence[str] | None = None,
        *,
        rank: int | None = None,
    ) -> None:
        check_covariance_type(covariance_type)
        try:
            gaussian = Mixture(weights, means, scales, covariance_type, feature_names)
        except ValueError as error:
            raise ValueError(str(error).replace("covariances", "scales")) from None
        if gaussian.batch_shape:
            raise ValueError(
                f"The parameters have the batch axes {gaussian.batch_shape}, but a "
                "StudentTDistribution is a single mixture. Check their shapes and covariance_type."
            )
        # `Mixture` keeps references to tensors, for their gradients.
        gaussian = Mixture._from_copies(
            gaussian._family, gaussian._get_concrete_arrays(), gaussian.feature_names
        )
        self._set_state(gaussian, degrees_of_freedom, rank)

    def _set_state(self, gaussian: Mixture, degrees_of_freedom: Any, rank: int | None) -> None:
        dof = _validate_degrees_of_freedom(degrees_of_freedom, gaussian.n_components)
        rank = gaussian.n_features if rank is None else rank
        if not (is_integer(rank, 1) and rank <= gaussian.n_features):
            raise ValueError(
                f"rank must be an integer from 1 to n_features={gaussian.n_features}. Got {rank!r}."
            )
        predictor = gaussian._predictor
        if np.isfinite(dof).any():
            predictor = _StudentTPredictor(
                predictor.family,
                predictor.weights,
                predictor.means,
                predictor.covariances,
                predictor.precisions_cholesky,
                degrees_of_freedom=dof,
                rank=int(rank),
            )
        vars(self).update(
            _gaussian=gaussian, _degrees_of_freedom=dof, _rank=int(rank), _predictor=predictor
        )

    @classmethod
    def _from_gaussian(cls, gaussian: Mixture, degrees_of_freedom: Any, rank: int | None) -> Self:
        distribution = object.__new__(cls)
        distribution._set_state(gaussian, degrees_of_freedom, rank)
        return distribution

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            "A StudentTDistribution is immutable. Build a new one with the changed values."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_gaussian, (self._gaussian, self._degrees_of_freedom, self._rank)

    def __repr__(self) -> str:
        return repr(self._gaussian).replace("Mixture", type(self).__name__, 1)

    @property
    def weights(self) -> Array:
        """Shape (k,)."""
        return self._gaussian.weights

    @property
    def means(self) -> Array:
        """The locations, (k, d)."""
        return self._gaussian.means

    @property
    def scales(self) -> Array:
        """The scale matrices, in the shape of `covariance_type`."""
        return self._gaussian.covariances

    @property
    def degrees_of_freedom(self) -> Array:
        """Shape (k,)."""
        backend = get_backend(means := self._predictor.means)
        with backend.apply_settings():
            return backend.from_host(self._degrees_of_freedom.copy(), means.dtype)

    @property
    def covariance_type(self) -> str:
        """One of "full", "tied", "diag" and "spherical"."""
        return self._gaussian.covariance_type

    @property
    def n_components(self) -> int:
        """The number of components, k."""
        return self._gaussian.n_components

    @property
    def n_features(self) -> int:
        """The number of features, d."""
        return self._gaussian.n_features

    @property
    def rank(self) -> int:
        """The number of features that are neither constant nor collinear."""
        return self._rank

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The column names of the fitted DataFrame, or None."""
        return self._gaussian.feature_names

    @property
    def device(self) -> str:
        """The device of the parameters, such as "cpu" or "torch:cuda:0"."""
        return self._gaussian.device

    def _evaluate_rows(self, X: Any, output: OutputFunction, weighted: bool = True) -> Array:
        rows = self._gaussian._validate_rows(X, None)
        leading_shape = rows.shape[:-1]
        rows = rows if rows.ndim == 2 else reshape_array(rows, (-1, rows.shape[-1]))
        predictor = self._predictor if weighted else self._predictor.unweighted
        with name_columns_in_errors(get_column_labels(X)):
            values = predictor.evaluate_rows(rows, output, RuntimeOptions())
        if len(leading_shape) != 1:
            values = reshape_array(values, (*leading_shape, *values.shape[1:]))
        return shard_like(values, X, len(leading_shape))

    def logpdf(self, X: Any) -> Array:
        """Compute the log-density (...,) of rows (..., d)."""
        return self._evaluate_rows(X, compute_row_log_density)

    def pdf(self, X: Any) -> Array:
        """Compute the density (...,) of rows (..., d)."""
        backend = get_backend(values := self.logpdf(X))
        with backend.apply_settings():
            return backend.xp.exp(values)

    def component_logpdf(self, X: Any) -> Array:
        """Compute each component's log-density (..., k), without its mixing weight."""
        return self._evaluate_rows(X, compute_weighted_log_prob, weighted=False)

    def predict_proba(self, X: Any) -> Array:
        """Compute the posterior probability (..., k) of each component for each row."""
        return self._evaluate_rows(X, compute_posterior_probabilities)

    def mahalanobis(self, X: Any) -> Array:
        """Compute each row's distance (..., k), not squared, under each scale matrix."""
        return self._gaussian.mahalanobis(X)

    def _draw_rows(
        self, n: int, random_state: Any, options: RuntimeOptions, shuffle: bool
    ) -> tuple[Array, Array]:
        """Draw rows μ + z √(ν / χ²), where z is Gaussian, and their components."""
        gaussian, seed = self._gaussian._predictor, derive_seed(random_state)
        backend, means = get_backend(gaussian.means), gaussian.means
        with backend.apply_settings():
            centered = replace(gaussian, means=backend.xp.zeros_like(means))
            X, components = centered.sample(n, seed, options, shuffle)
            dof = self._degrees_of_freedom.clip(max=MAX_FINITE)[backend.to_host(components)]
            factors = np.sqrt(dof / np.random.default_rng([seed, 1]).chisquare(dof))
            X *= backend.from_host(factors[:, None], X.dtype)
            X += backend.take(means, components)
            return X, components

    def sample(self, n: int, random_state: Any = None) -> Array:
        """Draw `n` independent samples (n, d) in random order, on the distribution's device.

        If `random_state` is None, `np.random.seed` determines the samples.
        """
        return self._draw_rows(n, random_state, RuntimeOptions(), shuffle=True)[0]

    def density_threshold(self, mass: Any) -> Any:
        """Estimate the log-density t such that the region `logpdf(x) >= t` has probability `mass`.

        This is the smallest region with that probability. Returns a float for a scalar `mass`, and
        an array for an array. The estimate uses fixed-seed samples on the CPU, and the region's
        mass is accurate to about 0.002.
        """
        masses, mass_array = to_finite_array(mass, "mass"), as_array(mass, "mass")
        if ((masses <= 0) | (masses >= 1)).any():
            raise ValueError(f"mass must lie between 0 and 1, such as 0.95. Got {mass!r}.")
        with NUMPY.apply_settings():
            thresholds = estimate_density_thresholds(
                self._gaussian._predictor.to_parameters(NUMPY),
                self._degrees_of_freedom,
                lambda X: self._predictor.evaluate_rows(
                    X, compute_row_log_density, RuntimeOptions()
                ),
                masses,
            )
        if not mass_array.ndim:
            return float(thresholds)
        backend = get_backend(mass_array)
        with backend.disable_tracing():
            return backend.from_host(thresholds, backend.get_result_dtype(mass_array))

    def marginal(self, features: Any) -> Self:
        """Return the marginal distribution of `features` (indices or names), in that order."""
        marginal = self._gaussian.marginal(features)
        rank = min(self._rank, marginal.n_features)
        return self._from_gaussian(marginal, self._degrees_of_freedom, rank)

    def to(self, device: Any) -> Self:
        """Return this distribution on `device`: "cpu", "cuda", "torch:cuda:1", or a device."""
        return self._from_gaussian(self._gaussian.to(device), self._degrees_of_freedom, self._rank)

    def save(self, path: PathOrFile) -> None:
        """Write one `.npz` archive, at exactly `path` or to a binary file, for `gmm_xp.load`."""
        save_model(self, path)

    def _to_record(self) -> ModelRecord:
        _, parameters, arrays = self._gaussian._to_record()
        arrays = {name.replace("covariances", "scales"): array for name, array in arrays.items()}
        return ModelRecord(
            "StudentTDistribution",
            parameters | {"rank": self._rank},
            arrays | {"degrees_of_freedom": self._degrees_of_freedom},
        )

    @classmethod
    def _from_record(cls, record: ModelRecord) -> Self:
        _, parameters, arrays = record
        check_covariance_type(parameters["covariance_type"])
        gaussian_arrays = arrays | {"covariances": arrays["scales"]}
        gaussian = Mixture._from_record(ModelRecord("Mixture", parameters, gaussian_arrays))
        return cls._from_gaussian(gaussian, arrays["degrees_of_freedom"], parameters["rank"])
