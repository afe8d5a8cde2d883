"""The estimator base class (fitted state and serialization), and the progress bar."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import NotFittedError

from .._backend import get_string_column_names, shard_like, to_device_name
from .._columns import get_column_labels
from .._io import ModelRecord, PathOrFile, save_model
from .attributes import FittedState
from .fit_warnings import warn_caller
from .validation import is_auto


@contextmanager
def open_progress_bar(verbose: int, description: str, **options: Any) -> Iterator[Any]:
    """Yield a tqdm progress bar, or None if `verbose` is 0."""
    if not verbose:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=description, **options) as bar:
        yield bar


def build_feature_attributes(X: Any) -> dict[str, Any]:
    """Build the attributes that record the column labels of a data frame."""
    attributes: dict[str, Any] = {"_columns": get_column_labels(X)}
    if names := get_string_column_names(X):
        attributes["feature_names_in_"] = np.array(names, dtype=object)
    return attributes


def replicate_across_devices(attributes: dict[str, Any], X: Any) -> dict[str, Any]:
    """Replicate the fitted arrays on all devices of a sharded `X`, so operations can mix them."""

    def replicate(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(replicate, value))
        return shard_like(value, X, 0) if isinstance(value, type(X)) else value

    return {name: replicate(value) for name, value in attributes.items()}


class Estimator(DensityMixin, BaseEstimator):
    """Base class that stores the fitted attributes and replaces them atomically."""

    _fitted_attribute_names: tuple[str, ...] = ()
    """The attributes that a fit sets. Those that a subclass adds are saved, but never replaced."""

    def _is_fitted_attribute(self, name: str) -> bool:
        return name in self._fitted_attribute_names or (
            name.endswith("_") and not name.startswith("_")
        )

    def _get_fitted_attributes(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if self._is_fitted_attribute(name)
        }

    def _complete_fitted_attributes(self) -> dict[str, Any]:
        """Return all attributes that a copy of the fitted estimator requires."""
        self._check_is_fitted("n_features_in_")
        return self._get_fitted_attributes()

    def _set_fitted_state(self, state: FittedState) -> Self:
        for category, message in state.pending_warnings:
            warn_caller(message, category)
        other_attributes = {
            name: value
            for name, value in vars(self).items()
            if name not in self._fitted_attribute_names
        }
        self.__dict__ = {**other_attributes, **state.attributes, "_cache": {}}
        return self

    def _check_is_fitted(self, attribute: str = "means_") -> None:
        if attribute not in vars(self):
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )

    def _serialize_cache(self) -> dict[str, Any]:
        """Return the attributes that replace the in-memory cache in a copy or a saved file."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "device" in state:  # JAX's device objects can't be pickled
            state["device"] = to_device_name(state["device"])
        return {**state, **self._serialize_cache(), "_cache": {}} if "_cache" in state else state

    def __sklearn_clone__(self) -> Self:
        if isinstance(self.device, str):
            return super().__sklearn_clone__()
        # Share the device object. The shallow copy that is cloned has only its name.
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.device = self.device
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", None) == "marginalize"
        tags.array_api_support = True
        return tags

    def save(self, path: PathOrFile) -> None:
        """Write one `.npz` archive, at exactly `path` or to a binary file, for `gmm_xp.load`."""
        save_model(self, path)

    def _to_record(self) -> ModelRecord:
        estimator_class = next(c for c in type(self).__mro__ if c.__module__.startswith("gmm_xp."))
        parameters = {name: getattr(self, name) for name in estimator_class._get_param_names()}  # type: ignore[attr-defined]
        if not isinstance(name := to_device_name(self.device), str):
            name = "cpu"  # `load` replaces every device with "cpu"
        parameters["device"] = name
        return ModelRecord(
            estimator_class.__name__,
            parameters,
            self._complete_fitted_attributes() | self._serialize_cache(),
        )

    @classmethod
    def _from_record(cls, record: ModelRecord) -> Self:
        model = cls(**record.parameters)
        if not is_auto(model.device):
            model.device = "cpu"
        if not all(map(model._is_fitted_attribute, record.fitted_attributes)):
            raise ValueError(
                f"The fitted attributes "
                f"{list(record.fitted_attributes)} include names that fit does not set."
            )
        model._set_fitted_state(
            FittedState({**record.fitted_attributes, "device_": "cpu"}, [])
        )._check_restored()
        return model

    def _check_restored(self) -> None:
        raise NotImplementedError
