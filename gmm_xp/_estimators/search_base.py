"""The base class of the searches over the number of components and the covariance type."""

import copy
import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import Any, ClassVar, Self

import numpy as np

from .._backend import Array
from .._columns import get_column_labels
from .._dataset.dataset import Dataset
from .._fit.fit import FitResult
from .._fit.settings import FitSettings
from .._model_selection.comparison import compare_candidates
from .._validation import derive_seed, is_integer
from .attributes import FittedState
from .base import Estimator, build_feature_attributes, open_progress_bar
from .inputs import build_source, open_dataset
from .validation import check_settings

_MAX_COMPONENT_COUNTS = 10_000


class MixtureSearch(Estimator):
    """Fits one candidate for each point of a grid, and stores the best as `best_estimator_`."""

    _candidate_class: ClassVar[Any]
    _forwarded_parameters: ClassVar[Sequence[str]]
    """The parameters that every candidate receives."""
    _all_covariance_types: ClassVar[Sequence[str]]
    """The value of `covariance_types="all"`."""
    _fitted_attribute_names = (
        *("best_estimator_", "best_params_", "best_index_", "results_", "n_iter_", "device_"),
        *("n_features_in_", "feature_names_in_", "_columns"),
    )

    def _check_covariance_type(self, name: str) -> None:
        """Raise ValueError if a candidate cannot have the covariance type `name`."""
        raise NotImplementedError

    def _build_candidate_state(
        self, model: Any, result: FitResult, settings: FitSettings, X: Any, dataset: Dataset
    ) -> FittedState:
        """Build the fitted attributes of the candidate `model` from its `result`."""
        raise NotImplementedError

    def _check_parameter_grid(self) -> tuple[list[int], list[str]]:
        check_settings(
            self, **{key: value for key, value in vars(self).items() if key != "n_components"}
        )
        requested_counts = (
            self.n_components if isinstance(self.n_components, Iterable) else [self.n_components]
        )
        component_counts = list(itertools.islice(requested_counts, _MAX_COMPONENT_COUNTS + 1))
        if len(component_counts) > _MAX_COMPONENT_COUNTS:
            n_requested = (
                f"{len(requested_counts):,}" if isinstance(requested_counts, Sized) else "more"
            )
            raise ValueError(
                f"n_components must have at most {_MAX_COMPONENT_COUNTS:,} values, but has "
                f"{n_requested}. Try a coarse range first, such as [1, 2, 4, 8, 16], and then a "
                "fine one."
            )
        if not component_counts or not all(is_integer(k, 1) for k in component_counts):
            raise ValueError(
                "n_components must list integers of 1 or more, such as range(1, 10). "
                f"Got {self.n_components!r}."
            )
        covariance_types: Any = self.covariance_types
        if isinstance(covariance_types, str) or not isinstance(covariance_types, Iterable):
            is_all = covariance_types == "all"
            covariance_types = self._all_covariance_types if is_all else [covariance_types]
        if not (covariance_types := list(covariance_types)):
            raise ValueError("covariance_types is empty. Pass at least one type, or 'all'.")
        for name in covariance_types:
            self._check_covariance_type(name)
        return list(dict.fromkeys(map(int, component_counts))), list(
            dict.fromkeys(map(str, covariance_types))
        )

    def _make_candidate(self, k: int, covariance_type: str) -> Any:
        parameters = {name: getattr(self, name) for name in self._forwarded_parameters}
        return self._candidate_class(k, covariance_type=covariance_type, **parameters)

    def _fit_candidates(
        self,
        component_counts: list[int],
        covariance_types: list[str],
        X: Any,
        matrix: Array,
        sample_weight: Any,
        measurement_cov: Array | None = None,
    ) -> Self:
        """Fit the validated grid to `matrix`, which is `X` as an array."""
        seed, (n, d) = derive_seed(self.random_state), matrix.shape
        source = build_source(matrix, get_column_labels(X))
        # A candidate with more components than rows is never fitted, so it needs no memory.
        max_k = max((k for k in component_counts if not k > n), default=1)
        settings_by_type = {
            name: self._make_candidate(max_k, name)._build_settings(source.backend, d, seed)
            for name in covariance_types
        }
        grid = list(itertools.product(component_counts, covariance_types))
        candidates = [settings_by_type[name]._replace(k=k) for k, name in grid]
        options = self._make_candidate(1, "full")._build_options()
        with (
            open_dataset(
                matrix, source, options, sample_weight, measurement_cov=measurement_cov
            ) as dataset,
            open_progress_bar(self.verbose, "Models", total=len(grid)) as progress_bar,
        ):

            def report_progress(best_criterion: float) -> None:
                if progress_bar is not None:
                    postfix = {self.criterion: f"{best_criterion:.6g}"}
                    progress_bar.set_postfix(postfix, refresh=False)
                    progress_bar.update()

            rows, best_index, result = compare_candidates(
                dataset, candidates, self.criterion, report_progress
            )
            k, type_name = grid[best_index]
            model = self._make_candidate(k, type_name)
            attributes, pending_warnings = self._build_candidate_state(
                model, result, candidates[best_index], X, dataset
            )
        if k == max(component_counts) > min(component_counts):
            message = (
                f"The best model has the largest n_components tried, {k}. Try larger ones too."
            )
            pending_warnings.append((UserWarning, message))
        results = {
            "n_components": np.array([count for count, _ in grid]),
            "covariance_type": np.array([name for _, name in grid], dtype=object),
            **{column: np.array([row[column] for row in rows]) for column in rows[0]},
        }
        search_attributes = {
            "best_estimator_": model._set_fitted_state(FittedState(attributes, [])),
            "best_params_": {"n_components": k, "covariance_type": type_name},
            "best_index_": best_index,
            "results_": results,
            **{name: attributes[name] for name in ("n_features_in_", "n_iter_", "device_")},
        }
        return self._set_fitted_state(
            FittedState(search_attributes | build_feature_attributes(X), pending_warnings)
        )

    def _get_fitted_model(self) -> Any:
        """Return `best_estimator_`, or raise NotFittedError."""
        self._check_is_fitted("best_estimator_")
        return self.best_estimator_

    def __getattr__(self, name: str) -> Any:
        """Refer to `best_estimator_` in the error for a candidate's fitted attribute."""
        if (
            name in self._candidate_class._fitted_attribute_names
            and name not in self._fitted_attribute_names
            and not name.startswith("_")
        ):
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {name!r}. The selected model has "
                f"it after fit: use best_estimator_.{name}."
            )
        return object.__getattribute__(self, name)  # raises a property's own NotFittedError

    def to(self, device: Any) -> Self:
        """Return a copy that stores its best model on `device` and computes there."""
        model, search = self._get_fitted_model().to(device), copy.copy(self)
        search.device = device
        changes = {"best_estimator_": model, "device_": model.device_}
        return search._set_fitted_state(FittedState(self._get_fitted_attributes() | changes, []))

    def _check_restored(self) -> None:
        self._check_parameter_grid()
        lengths = {len(column) for column in self.results_.values()}
        if not isinstance(self._get_fitted_model(), self._candidate_class) or len(lengths) != 1:
            raise ValueError(
                f"best_estimator_ must be a {self._candidate_class.__name__}, and the columns of "
                f"results_ must have equal lengths. Got lengths {sorted(lengths)}."
            )
