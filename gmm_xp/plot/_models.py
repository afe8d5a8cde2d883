"""Plots of a fitted model with its data."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse
from scipy.special import ndtr

from .._backend import NUMPY, NumPyArray
from ._plot_data import FeatureSelection, PlotData, get_color, resolve_axes

_MAX_PAIR_FEATURES = 10
_MAX_LEGEND_COMPONENTS = 8
_NOISE_COLOR = "0.25"


def _require_data(X: Any) -> Any:
    if X is None:
        raise ValueError("X is required for this plot, got None. Pass the samples to plot.")
    return X


def _compute_dense_covariances(plot_data: PlotData, feature_indices: list[int]) -> NumPyArray:
    """Return one dense marginal covariance of `feature_indices` per component."""
    model = plot_data.mixture.marginal(feature_indices)._predictor.to_parameters(NUMPY)
    dense = model.structure.to_dense(NUMPY, model.covariances)[0]
    return np.broadcast_to(dense, (len(plot_data.groups), *dense.shape[1:]))


def _draw_densities(ax: Any, plot_data: PlotData, feature: int) -> None:
    marginal, values = (
        plot_data.mixture.marginal(feature),
        plot_data.select_values([feature])[0][:, 0],
    )
    active_components, stds = (
        plot_data.find_active_components(),
        np.sqrt(_compute_dense_covariances(plot_data, [feature])[:, 0]),
    )
    component_grids = marginal.means[active_components] + stds[active_components] * np.linspace(
        -3.5, 3.5, 81
    )
    points = component_grids.ravel()
    if plot_data.noise_bounds is not None:
        low, high = plot_data.noise_bounds[:, feature]
        points = np.append(points, [low, high, *np.nextafter([low, high], [-math.inf, math.inf])])
    all_points = np.concatenate([points, values])
    grid = np.union1d(np.linspace(all_points.min(), all_points.max(), 400), points)
    if values.size:
        bins = min(100, max(10, round(2 * math.sqrt(values.size))))
        ax.hist(values, bins=bins, density=True, color="0.85")
    total_density = (1 - plot_data.noise_weight) * marginal.pdf(grid[:, None])
    component_densities = total_density[:, None] * marginal.predict_proba(grid[:, None])
    for group in np.unique(plot_data.groups[active_components]):
        density = component_densities[:, plot_data.groups == group].sum(axis=1)
        ax.plot(grid, density, color=get_color(group), label=plot_data.group_labels[group])
    if plot_data.noise_bounds is not None:
        density = plot_data.noise_weight * ((low <= grid) & (grid <= high)) / (high - low)
        ax.plot(grid, density, color=_NOISE_COLOR, linestyle=":", label="noise")
        total_density = total_density + density
    ax.plot(grid, total_density, color="black", linestyle="--", linewidth=1.2, label="mixture")


def _draw_ellipses(
    ax: Any, plot_data: PlotData, feature_indices: list[int], line_width: float = 1.8
) -> None:
    variances, directions = np.linalg.eigh(_compute_dense_covariances(plot_data, feature_indices))
    for j in plot_data.find_active_components():
        minor, major = 2 * np.sqrt(abs(variances[j]))
        angle = math.degrees(math.atan2(directions[j, 1, 1], directions[j, 0, 1]))
        center, edge_color = (
            plot_data.mixture.means[j, feature_indices],
            get_color(plot_data.groups[j]),
        )
        for scale in (1, 2):
            style = {"edgecolor": edge_color, "fill": False, "linewidth": line_width / scale}
            ax.add_patch(Ellipse(center, scale * major, scale * minor, angle=angle, **style))
        ax.plot(*center, "+", color="black")
    ax.autoscale_view()


def _compute_point_colors(plot_data: PlotData) -> NumPyArray:
    """Return the RGBA color (n, 4) of each row's most probable group."""
    palette = [
        *map(get_color, range(len(plot_data.group_labels))),
        (*[float(_NOISE_COLOR)] * 3, 1.0),
    ]
    return np.array(palette)[plot_data.probabilities.argmax(axis=1)]


def _draw_points(
    ax: Any, plot_data: PlotData, feature_indices: list[int], max_size: float = 14.0
) -> None:
    values, observed_mask = plot_data.select_values(feature_indices)
    if not len(values):
        return
    is_noise = plot_data.probabilities[observed_mask].argmax(axis=1) == len(plot_data.group_labels)
    size = min(max_size, max(1.0, 600 * max_size / len(values)))
    ax.scatter(
        *values[~is_noise].T,
        c=_compute_point_colors(plot_data)[observed_mask][~is_noise],
        s=size,
        alpha=0.55,
        lw=0,
    )
    if is_noise.any():
        ax.scatter(
            *values[is_noise].T, color=_NOISE_COLOR, marker="x", s=size, lw=0.7, label="noise"
        )


def mixture(model: Any, X: Any = None, *, features: FeatureSelection = None, ax: Any = None) -> Any:
    """Plot a mixture over its data.

    One feature gives a histogram with the components' densities and their total. Two give the
    points, colored by component, and ellipses at one and two standard deviations. Noise is
    drawn as crosses, and a classifier is colored by class.

    Parameters
    ----------
    model : a fitted estimator, search or classifier, or a Mixture
    X : array of shape (n, d), optional
        With all of the model's features. At most 20,000 rows are drawn.
    features : one or two indices or names, optional
        By default the first two.
    ax : matplotlib.axes.Axes, optional
    """
    plot_data = PlotData.from_model(model, X)
    feature_indices, ax = (
        plot_data.resolve_features(features, range(1, 3), "one or two"),
        resolve_axes(ax),
    )
    ax.set_xlabel(plot_data.feature_names[feature_indices[0]])
    ax.set_ylabel(
        plot_data.feature_names[feature_indices[1]] if len(feature_indices) == 2 else "density"
    )
    if len(feature_indices) == 2:
        _draw_points(ax, plot_data, feature_indices)
        _draw_ellipses(ax, plot_data, feature_indices)
        return ax
    _draw_densities(ax, plot_data, feature_indices[0])
    if len(plot_data.find_active_components()) <= _MAX_LEGEND_COMPONENTS:
        ax.legend(frameon=False)
    return ax


def pairs(model: Any, X: Any = None, *, features: FeatureSelection = None, ax: Any = None) -> Any:
    """Plot `mixture` for every pair of features, with the univariate plots on the diagonal.

    `features` lists up to ten features, by default all. For p features, `ax` and the result are
    arrays of Axes of shape (p, p).
    """
    plot_data = PlotData.from_model(model, X)
    if features is None and len(plot_data.feature_names) > _MAX_PAIR_FEATURES:
        raise ValueError(
            f"The pairs of {len(plot_data.feature_names)} features are too many to read. "
            f"Pass at most {_MAX_PAIR_FEATURES} indices or names as features."
        )
    feature_indices = plot_data.resolve_features(
        features, range(1, _MAX_PAIR_FEATURES + 1), f"1 to {_MAX_PAIR_FEATURES}"
    )
    p, is_new_figure = len(feature_indices), ax is None
    if is_new_figure:
        figure_size = max(4.0, min(2.1 * p, 14.0))
        ax = plt.subplots(
            p, p, figsize=(figure_size, figure_size), squeeze=False, layout="constrained"
        )[1]
    if np.size(ax) != p * p:
        raise ValueError(f"ax must hold {p} by {p} Axes, one for each pair of features.")
    grid = np.reshape(ax, (p, p))
    for i, feature in enumerate(feature_indices):
        _draw_densities(grid[i, i], plot_data, feature)
    limits = [grid[i, i].get_xlim() for i in range(p)]
    for (i, j), panel in np.ndenumerate(grid):
        if i == j:  # the y-axis is a density, so the row's feature scale does not apply
            panel.set_yticks([])
        else:
            _draw_points(panel, plot_data, [feature_indices[j], feature_indices[i]], max_size=7.0)
            _draw_ellipses(
                panel, plot_data, [feature_indices[j], feature_indices[i]], line_width=1.2
            )
            panel.set(xlim=limits[j], ylim=limits[i])
        panel.tick_params(labelbottom=i == p - 1, labelleft=j == 0, labelsize="small")
    for i, feature in enumerate(feature_indices):
        grid[-1, i].set_xlabel(plot_data.feature_names[feature])
        grid[i, 0].set_ylabel(plot_data.feature_names[feature])
    if p > 1:
        grid[0, -1].tick_params(right=True, labelright=True)
    lines = grid[0, 0].get_lines()
    if is_new_figure and len(plot_data.find_active_components()) <= _MAX_LEGEND_COMPONENTS:
        n_columns = min(len(lines), max(2, p + 1))
        grid[0, 0].figure.legend(
            handles=lines, loc="outside upper center", ncols=n_columns, frameon=False
        )
    return grid


def uncertainty(model: Any, X: Any, *, features: FeatureSelection = None, ax: Any = None) -> Any:
    """Plot each row's classification uncertainty: 1 minus its largest posterior probability.

    The uncertainty is the point's height for one feature, and its area for two. The probabilities
    use all features. The parameters are those of `mixture`.
    """
    plot_data = PlotData.from_model(model, _require_data(X))
    feature_indices, ax = (
        plot_data.resolve_features(features, range(1, 3), "one or two"),
        resolve_axes(ax),
    )
    values, observed_mask = plot_data.select_values(feature_indices)
    uncertainties = (1 - plot_data.probabilities.max(axis=1)[observed_mask]).clip(min=0)
    colors = _compute_point_colors(plot_data)[observed_mask]
    ax.set_xlabel(plot_data.feature_names[feature_indices[0]])
    if len(feature_indices) == 1:
        ax.scatter(values[:, 0], uncertainties, c=colors, s=14, alpha=0.7, lw=0)
        ax.set(ylabel="uncertainty", ylim=(-0.02, max(0.5, uncertainties.max(initial=0)) + 0.02))
        return ax
    scale = min(1.0, max(0.1, 30 / math.sqrt(len(values) + 1)))

    def compute_marker_area(value: Any) -> Any:
        return scale * (6 + 300 * value)

    ax.scatter(*values.T, c=colors, s=compute_marker_area(uncertainties), alpha=0.6, lw=0)
    _draw_ellipses(ax, plot_data, feature_indices, line_width=0.8)
    ax.set_ylabel(plot_data.feature_names[feature_indices[1]])
    style: Any = {"marker": "o", "linestyle": "", "color": "0.6", "markeredgewidth": 0}
    legend_handles = [
        Line2D([], [], ms=compute_marker_area(v) ** 0.5, label=str(v), **style)
        for v in (0, 0.1, 0.5)
    ]
    ax.legend(
        handles=legend_handles,
        title="uncertainty",
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    return ax


def _compute_quantiles(plot_data: PlotData, feature: int, levels: NumPyArray) -> NumPyArray:
    marginal = plot_data.mixture.marginal(feature)
    if plot_data.noise_bounds is None:
        return marginal.ppf(levels)
    # With noise, invert the CDF by interpolation, on knots that cover the Gaussians and the box.
    low, high = plot_data.noise_bounds[:, feature]
    knots = marginal.ppf(ndtr(np.linspace(-6, 6, 2001)))
    knots = np.union1d(knots, np.linspace(low, high, 2001))
    uniform_cdf = ((knots - low) / (high - low)).clip(0, 1)
    cdf_values = (1 - plot_data.noise_weight) * marginal.cdf(
        knots
    ) + plot_data.noise_weight * uniform_cdf
    return np.interp(levels, cdf_values, knots)


def qq(model: Any, X: Any, *, features: FeatureSelection = None, ax: Any = None) -> Any:
    """Plot one feature's sorted values against the model's quantiles.

    A good fit follows the line. `features` is one index or name, by default the first feature. The
    other parameters are those of `mixture`.
    """
    plot_data = PlotData.from_model(model, _require_data(X))
    (feature,) = plot_data.resolve_features(features, range(1, 2), "one")
    values, name = (
        np.sort(plot_data.select_values([feature])[0][:, 0]),
        plot_data.feature_names[feature],
    )
    if not values.size:
        raise ValueError(f"X has no finite values of the feature {name!r} to plot.")
    expected = _compute_quantiles(plot_data, feature, (np.arange(values.size) + 0.5) / values.size)
    ax, median = resolve_axes(ax), float(np.median(values))
    ax.scatter(expected, values, s=12, color=get_color(0), alpha=0.7, lw=0)
    ax.axline((median, median), slope=1, color="black", linewidth=0.8)
    ax.set(xlabel="quantile of the model", ylabel=name)
    return ax
