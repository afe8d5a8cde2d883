"""Mixtures of 1, 2, 4, … components, each initialized by splitting the previous one.

Their average is itself a mixture. Conditioning it on a row weights each size by its density of the
observed entries, so the large mixtures apply where they have data and the small ones elsewhere.
This imputes more accurately than any single size, and needs no validation rows.
"""

import math

from .._backend import Array, Backend
from .._dataset.dataset import Dataset
from .._dataset.sampling import MIN_SAMPLE_ROWS, subsample
from .._fit.fit import FitResult, fit_mixtures
from .._fit.settings import FitSettings, InitialParameters
from .._model.parameters import MixtureParameters
from .._model.structure import DENSE
from .._preprocessing.column_profile import get_column_profile
from .._regularization.shrinkage import count_sufficient_rows

_MAX_COMPONENTS = 8
"""Doubling this doubles the time, and changes the imputation error on public tables by under 1%."""
_SAMPLE_ROWS_PER_FEATURE = 300
"""Estimating a linear regression from this many rows adds 0.3% to its squared error."""
_MAX_SAMPLE_ENTRIES = 2**22
"""The limit to which a rarely observed column enlarges the sample."""
_MIN_SPLIT_ITERATIONS, _MAX_SPLIT_ITERATIONS = 6, 30
"""The iteration limit after a split: for complete rows, and for a very rarely observed column."""


def _split_components(
    backend: Backend, model: MixtureParameters, scales: Array
) -> MixtureParameters:
    """Split each component in half across its principal axis, in units of `scales` (1, d).

    The halves have the moments of two half-normal distributions along that axis.
    """
    xp = backend.xp
    eigenvalues, eigenvectors = backend.eigh(model.covariances / DENSE.outer(scales, scales))
    shifts = scales * eigenvectors[..., -1] * xp.sqrt(eigenvalues[..., -1:] * (2 / math.pi))
    return MixtureParameters.from_covariances(
        backend,
        DENSE,
        xp.concat([model.log_weights - math.log(2)] * 2, axis=1),
        xp.concat([model.means - shifts, model.means + shifts], axis=1),
        xp.concat([model.covariances - DENSE.outer(shifts, shifts)] * 2, axis=1),
    )


def _fit_from_start(
    data: Dataset, settings: FitSettings, start: MixtureParameters, max_iter: int
) -> FitResult:
    means = start.means if data.origin is None else data.backend.to_host(start.means) + data.origin
    initial_parameters = InitialParameters(start.log_weights, means, *start[3:])
    return fit_mixtures(
        data,
        settings._replace(
            k=means.shape[1], tol=None, max_iter=max_iter, initial_parameters=initial_parameters
        ),
    )


def _compute_sample_size(d: int, observed_fraction: float) -> int:
    """Compute a sample size at which a column's missing values cause no shrinkage."""
    sufficient_size = _MAX_COMPONENTS * count_sufficient_rows(d) / observed_fraction
    return max(
        MIN_SAMPLE_ROWS,
        _SAMPLE_ROWS_PER_FEATURE * d,
        int(min(sufficient_size, _MAX_SAMPLE_ENTRIES / d)),
    )


def fit_ensemble(data: Dataset, settings: FitSettings) -> list[FitResult]:
    """Fit full-covariance mixtures of 1, 2, 4, … components to a sample of the rows.

    The first is fitted to convergence. Each later one has at least d + 1 rows per component.
    """
    backend, d = data.backend, data.n_features
    observed_fraction = float(data.observed_fraction.min())
    sample = subsample(data, _compute_sample_size(d, observed_fraction), settings.seed)
    # EM moves a column's parameters at the rate at which the column is observed. Acceleration
    # reduces the number of iterations to its square root.
    max_iter_from_split = min(
        round(_MIN_SPLIT_ITERATIONS / math.sqrt(observed_fraction)), _MAX_SPLIT_ITERATIONS
    )
    variances = data.variances + get_column_profile(sample).ridge
    start = MixtureParameters.from_covariances(
        backend,
        DENSE,
        backend.full((1, 1), 0.0),
        data.means[:, None, :],
        DENSE.from_diagonal(backend, variances[:, None, :]),
    )
    results = [_fit_from_start(sample, settings, start, settings.max_iter)]
    while 2 * results[-1].plan.k <= min(_MAX_COMPONENTS, sample.max_n_rows / (d + 1)):
        parameters = results[-1].run.state.parameters
        start = _split_components(backend, parameters, backend.xp.sqrt(variances))
        results.append(_fit_from_start(sample, settings, start, max_iter_from_split))
    return results
