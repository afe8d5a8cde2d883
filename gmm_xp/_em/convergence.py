"""The stopping rule of `tol="auto"`."""

import numpy as np

from .._backend import Array, NumPyArray
from .quasi_newton import MIN_CURVATURE

_GAIN_PER_PARAMETER = 0.01
"""A large model stops at this gain per parameter in the total log-likelihood. Sampling noise alone
raises the maximum by 0.5 per parameter, so smaller gains mostly fit noise."""

_GAIN_PER_ROW = 3e-4
"""Or at this gain per row, a third of scikit-learn's tolerance, if that is larger."""

_LARGE_MODEL_PARAMETERS = 200
"""Below this count, the tolerance falls with its fourth power..."""

_MIN_GAIN = 1e-3
"""...to this total. The margin to the documented 0.5 covers undetected low-curvature directions."""


def compute_auto_tolerance(n_parameters: int, n: NumPyArray) -> NumPyArray:
    """Compute the tolerance on the mean log-likelihood (g,) of n observations."""
    large_model_gain = np.maximum(_GAIN_PER_PARAMETER * n_parameters, _GAIN_PER_ROW * n)
    fraction = min(1.0, n_parameters / _LARGE_MODEL_PARAMETERS) ** 4
    return np.maximum(fraction * large_model_gain, _MIN_GAIN) / n


def has_converged(gain: Array, remaining_gain: Array, tol: Array, rounding_error: Array) -> Array:
    """Test whether the last `gain` and the predicted `remaining_gain` are both within `tol`.

    All are per unit of weight. An infinite `remaining_gain` is unknown. If it is within `tol` even
    at `MIN_CURVATURE`, the parameters are stationary and `gain` does not matter, and conversely.
    The converse stops a fit whose only moving parameters are those of an empty component.
    """
    is_predicted_small = (remaining_gain < tol) | (remaining_gain == np.inf)
    min_gain = MIN_CURVATURE * tol
    is_stationary = (remaining_gain < min_gain) | (gain + rounding_error < min_gain)
    return is_stationary | (is_predicted_small & (gain < tol + rounding_error))
