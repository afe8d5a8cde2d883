"""Plots of the progress of a fit and the results of a search."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import MaxNLocator

from .._backend import NumPyArray
from ._models import mixture
from ._plot_data import FeatureSelection, get_color, resolve_axes

_OUTLIER_FACTOR = 5
"""A fit is an outlier if its gap to the best exceeds this multiple of the lower-quartile gap."""


def _compute_upper_limit(values: NumPyArray) -> float:
    """Return the largest value to display, excluding outliers that would compress the y-axis."""
    finite = values[np.isfinite(values)]
    best = finite.min()
    # The lower quartile still lies among the good fits when half of all fits are bad.
    quartile_gap = np.quantile(finite, 0.25, method="higher") - best
    # Gaps below 10 are near ties, too small to set the scale.
    upper_limit = finite[finite <= best + _OUTLIER_FACTOR * max(quartile_gap, 10)].max()
    is_compressed = finite.max() - best > 2 * (upper_limit - best)
    return upper_limit if is_compressed else finite.max()


def criterion(search: Any, criterion: str | None = None, *, ax: Any = None) -> Any:
    """Plot a fitted search's criterion against k, with one line per family.

    Values include the adjustment in `results_["fair_criterion"]`. `criterion` is "bic", "aic" or
    "icl", by default the one that the search used. Fits that are far worse than the rest lie above
    the y-axis limit. Call `ax.autoscale()` to show them.
    """
    search._check_is_fitted("results_")
    name, results = criterion or search.criterion, search.results_
    if name not in ("bic", "aic", "icl"):
        raise ValueError(f"criterion must be 'bic', 'aic' or 'icl'. Got {name!r}.")
    ax = resolve_axes(ax)
    values = results[name] + (results["fair_criterion"] - results[search.criterion])
    n_components = results["n_components"]
    labels = results["covariance_type"]
    upper_limit = _compute_upper_limit(values) if np.isfinite(values).any() else math.inf
    # If the y-axis is shared, the limits must keep the other panel's data visible.
    has_shared_axis = any(other.has_data() for other in ax.get_shared_y_axes().get_siblings(ax))
    previous_limits, legend_labels = ax.get_ylim() if has_shared_axis else (), {}
    for i, label in enumerate(dict.fromkeys(labels.tolist())):
        rows = np.flatnonzero(labels == label)
        rows = rows[np.argsort(n_components[rows])]
        is_off_scale = (values[rows] > upper_limit).any() and not (
            values[rows] <= upper_limit
        ).any()
        style = {"marker": "os^Dv"[i % 5], "markersize": 4, "color": get_color(i)}
        ax.plot(n_components[rows], values[rows], label=label, **style)
        legend_labels[ax.lines[-1]] = f"{label} (off the scale)" if is_off_scale else label
    if np.isfinite(values).any():
        best_index = np.nanargmin(values)
        ax.scatter(
            n_components[best_index],
            values[best_index],
            s=200,
            facecolors="none",
            edgecolors="black",
            zorder=3,
        )
        if has_shared_axis or np.nanmax(values) > upper_limit:
            margin = 0.06 * max(upper_limit - values[best_index], 10)
            limits = (*previous_limits, values[best_index] - margin, upper_limit + margin)
            ax.set_ylim(min(limits), max(limits))
    ax.set(xlabel="number of components", ylabel=f"{name.upper()} (lower is better)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(
        legend_labels.keys(),
        legend_labels.values(),
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    return ax


def convergence(model: Any, *, ax: Any = None) -> Any:
    """Plot a fitted model's lower bound against the iteration."""
    model._check_is_fitted("n_features_in_")
    bounds = getattr(model, "best_estimator_", model).lower_bounds_
    ax = resolve_axes(ax)
    ax.plot(range(1, len(bounds) + 1), bounds, marker="o", markersize=3)
    ax.set(xlabel="iteration", ylabel="lower bound")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def progress(
    estimator: Any,
    X: Any,
    iterations: Sequence[int] = (0, 1, 2, 5, 10, 50),
    *,
    features: FeatureSelection = None,
    ax: Any = None,
) -> Any:
    """Plot unaccelerated EM from one initialization, with one panel for each of `iterations`.

    `estimator` supplies the settings and the initialization, and is not modified.
    `init_params="random"` shows the most movement. `ax` and the result hold one Axes per panel.
    """
    from sklearn.base import clone
    from sklearn.exceptions import ConvergenceWarning

    steps = sorted(iterations)
    if not steps or steps[0] < 0:
        raise ValueError(f"iterations must list integers of 0 or more. Got {iterations!r}.")
    if ax is None:
        n_columns = min(3, len(steps))
        n_rows = math.ceil(len(steps) / n_columns)
        options: dict[str, Any] = {"sharex": True, "sharey": True, "layout": "constrained"}
        ax = np.ravel(
            plt.subplots(n_rows, n_columns, figsize=(3.2 * n_columns, 2.7 * n_rows), **options)[1]
        )
        for unused_axes in ax[len(steps) :]:
            unused_axes.remove()
        ax = ax[: len(steps)]
    if np.size(ax) != len(steps):
        raise ValueError(f"ax must hold {len(steps)} Axes, one per entry of iterations.")
    model = clone(estimator).set_params(n_init=1, tol=0, warm_start=True, verbose=0)
    for panel, step, previous_step in zip(np.ravel(ax), steps, [0, *steps], strict=False):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.set_params(max_iter=step - previous_step).fit(X)
        mixture(model, X, features=features, ax=panel)
        panel.set_title(f"iteration {step}: {model.score(X):.3f} per row", fontsize="medium")
        if panel.get_legend():
            panel.get_legend().remove()
    return ax
