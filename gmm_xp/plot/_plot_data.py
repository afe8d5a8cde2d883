"""Shared plotting helpers: axes, colors, and a model with a sample of its rows in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._backend import (
    NUMPY,
    NumPyArray,
    as_matrix,
    get_backend,
    get_string_column_names,
    is_lazy,
    move_array,
)
from .._distribution.outputs import compute_posterior_probabilities
from .._distribution.predictor import Predictor, RuntimeOptions
from .._mixture import Mixture

FeatureSelection = int | str | Sequence[int | str] | None
_MAX_POINTS = 20_000


def resolve_axes(ax: Any) -> Any:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def get_color(index: int) -> Any:
    """Return one of 20 colors, the 10 saturated ones first."""
    return plt.get_cmap("tab20")((2 * index + index // 10) % 20)


def _subsample_rows(X: Any) -> NumPyArray:
    """Sample at most `_MAX_POINTS` rows of `X` uniformly, with non-finite entries set to NaN."""
    if is_lazy(X):
        X = X.copy().compute_chunk_sizes()
    backend = get_backend(X)
    if X.shape[0] > _MAX_POINTS:
        rng = np.random.default_rng(0)
        row_indices = np.sort(rng.choice(X.shape[0], _MAX_POINTS, replace=False))
        X = X[row_indices] if is_lazy(X) else backend.take(X, backend.from_host(row_indices))
    rows = move_array(backend.detach(X.compute() if is_lazy(X) else X), NUMPY).astype(float)
    return np.where(np.isfinite(rows), rows, np.nan)


@dataclass
class PlotData:
    mixture: Mixture
    """The Gaussian components, without noise."""
    predictor: Predictor
    """The complete model, which determines the rows' colors."""
    feature_names: list[str]
    rows: NumPyArray | None
    groups: NumPyArray
    """(k,): each component's color group, which is its own index or that of its class."""
    group_labels: list[str]
    """The legend label of each group."""
    noise_weight: float
    noise_bounds: NumPyArray | None
    """(2, d): the lower and upper bounds of the noise component's box."""

    @classmethod
    def from_model(cls, model: Any, X: Any) -> Self:
        mixture = getattr(model, "mixture_", model)
        if mixture is model and hasattr(model, "fit"):
            check_is_fitted(model)
        if not isinstance(mixture, Mixture):
            raise TypeError(
                f"The plots need a Gaussian mixture of gmm_xp, got {type(model).__name__}."
            )
        mixture = mixture.to("cpu")
        k, d = mixture.n_components, mixture.n_features
        feature_names = list(mixture.feature_names or ()) or get_string_column_names(X)
        feature_names = feature_names or [f"feature {i}" for i in range(d)]
        rows = None if X is None else _subsample_rows(as_matrix(X))
        if rows is not None and (
            rows.shape[1] != d or get_string_column_names(X) not in (None, feature_names)
        ):
            raise ValueError(
                f"X must have the model's {d} features, in the order it was fitted to."
            )
        groups, group_labels = np.arange(k), [f"component {j}" for j in range(k)]
        if hasattr(model, "classes_"):
            group_labels = list(map(str, model.classes_))
            groups, model = (
                np.arange(len(group_labels)).repeat(model.n_components_),
                model._get_joint_model(),
            )
        model = getattr(model, "best_estimator_", model)
        predictor = mixture._predictor if isinstance(model, Mixture) else model._get_predictor()
        box, corner_offsets = predictor.noise_box, np.array([[-0.5], [0.5]])
        noise_bounds = None if box is None else box.center + corner_offsets * np.exp(box.log_widths)
        return cls(
            mixture,
            predictor,
            feature_names,
            rows,
            groups,
            group_labels,
            predictor.noise_weight,
            noise_bounds,
        )

    def resolve_features(
        self, features: FeatureSelection, allowed_counts: range, count_description: str
    ) -> list[int]:
        """Convert `features` to indices. Their number must be in `allowed_counts`."""
        d = len(self.feature_names)
        if features is None:
            return list(range(min(d, allowed_counts[-1])))
        requested: list[Any] = [features] if np.isscalar(features) else list(features)  # type: ignore[arg-type]
        feature_indices = [
            self.feature_names.index(f) if f in self.feature_names else f for f in requested
        ]
        is_valid = all(isinstance(i, int | np.integer) and -d <= i < d for i in feature_indices)
        if len(feature_indices) not in allowed_counts or not is_valid:
            raise ValueError(
                f"features must be {count_description} of {self.feature_names}, or their "
                f"indices. Got {features!r}."
            )
        return [int(i) % d for i in feature_indices]

    def select_values(self, feature_indices: list[int]) -> tuple[NumPyArray, NumPyArray]:
        """Return the columns `feature_indices` of the rows that have them all, and the row mask."""
        values = (
            np.empty((0, len(feature_indices)))
            if self.rows is None
            else self.rows[:, feature_indices]
        )
        observed_mask: Any = np.isfinite(values).all(axis=1)
        return values[observed_mask], observed_mask

    @cached_property
    def probabilities(self) -> NumPyArray:
        """(n, groups + 1): posterior probabilities given the observed entries. Noise is last."""
        responsibilities = self.predictor.evaluate_rows(
            self.rows, compute_posterior_probabilities, RuntimeOptions()
        )
        groups = np.append(self.groups, len(self.group_labels))[: responsibilities.shape[1]]
        return responsibilities @ np.eye(len(self.group_labels) + 1)[groups]

    def find_active_components(self) -> list[int]:
        """List the components to draw. A Bayesian fit leaves wide ones of negligible weight."""
        weights = self.mixture.weights
        return np.flatnonzero(weights > 5e-3 * weights.max()).tolist()
