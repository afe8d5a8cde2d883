"""Copy settings and fits to and from scikit-learn's estimators."""

import copy
from typing import Any, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError

from .._backend import as_array, get_backend
from .._validation import derive_seed, is_integer
from .attributes import DENSE_ATTRIBUTES, FittedState
from .sklearn_compatibility import SklearnCompatibleMixture

MixtureT = TypeVar("MixtureT", bound=SklearnCompatibleMixture)
_NON_SKLEARN_ATTRIBUTES = (
    "device_",
    "shrinkage_",
    "noise_weight_",
    "loadings_",
    "specific_variances_",
)


def convert_to_sklearn(model: SklearnCompatibleMixture) -> Any:
    """Build the equivalent fitted scikit-learn estimator. "factor" is converted to "full"."""
    if "_noise_box" in vars(model):
        raise ValueError(
            "to_sklearn can't convert a model with noise, since scikit-learn has no uniform "
            "component. mixture_ holds the Gaussian part."
        )
    sklearn_model, cpu_model = model._sklearn_class(), model.to("cpu")
    # Parameters set to "auto" take scikit-learn's defaults.
    parameters = {
        name: getattr(model, name)
        for name in sklearn_model.get_params()
        if not name.endswith("s_init")
    }
    auto_parameters = [
        name for name in ("tol", "reg_covar", "n_init") if isinstance(parameters[name], str)
    ]
    sklearn_model.set_params(
        **{name: value for name, value in parameters.items() if name not in auto_parameters}
    )
    structure = model._get_fitted_family().structure
    sklearn_model.set_params(
        covariance_type="full" if structure.is_low_rank else structure.name,
        n_components=model.mixture_.n_components,
    )
    if isinstance(sklearn_model.random_state, np.random.Generator):
        sklearn_model.random_state = derive_seed(copy.deepcopy(sklearn_model.random_state))
    if is_integer(sklearn_model.random_state, 2**32):
        sklearn_model.random_state %= 2**32
    for name, value in (
        cpu_model._get_fitted_attributes() | {n: getattr(cpu_model, n) for n in DENSE_ATTRIBUTES}
    ).items():
        if not name.startswith("_") and name not in _NON_SKLEARN_ATTRIBUTES:
            setattr(sklearn_model, name, copy.copy(value))
    return sklearn_model


def convert_from_sklearn(cls: type[MixtureT], sklearn_model: Any) -> MixtureT:
    expected_class = cls._sklearn_class
    if not isinstance(sklearn_model, expected_class):
        raise TypeError(
            f"Expected scikit-learn's {expected_class.__name__}, "
            f"got {type(sklearn_model).__name__}."
        )
    if not hasattr(sklearn_model, "means_"):
        raise NotFittedError(
            f"This {expected_class.__name__} is not fitted yet. Call 'fit' on it first."
        )
    model = cls(
        **copy.deepcopy(
            {name: getattr(sklearn_model, name) for name in expected_class().get_params()}
        )
    )
    attributes = {
        name: copy.deepcopy(value)
        for name, value in vars(sklearn_model).items()
        if model._is_fitted_attribute(name)
    }
    means = as_array(sklearn_model.means_, "means_")
    input_backend = get_backend(means)
    for name in cls._array_attributes:  # scikit-learn's float32 fits have some float64 arrays
        if hasattr(attributes.get(name), "shape") and attributes[name].shape:
            attributes[name] = input_backend.cast(
                attributes[name], input_backend.get_result_dtype(means)
            )
    return model._set_fitted_state(
        FittedState(
            model._set_fitted_state(FittedState(attributes, []))._complete_fitted_attributes(), []
        )
    )
