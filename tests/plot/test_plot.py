"""The data, labels and axis limits drawn by `gmm_xp.plot`."""

import numpy as np
import pytest
from scipy.stats import norm

from gmm_xp import GaussianMixture, GaussianMixtureClassifier, GaussianMixtureSearch, Mixture

from ..support import COVARIANCE_TYPES, assert_close, make_blobs, make_overlapping

plt = pytest.importorskip("matplotlib.pyplot")
plot = pytest.importorskip("gmm_xp.plot")
X = make_overlapping()


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_mixture_component_densities_sum_to_total(lib, covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, n_init=1, random_state=0).fit(
        lib(X)
    )
    ax = plt.subplots()[1]
    assert plot.mixture(model, lib(X), features=2, ax=ax) is ax
    *component_lines, mixture_line = ax.lines
    assert (len(component_lines), ax.get_xlabel()) == (3, "feature 2")
    assert_close(sum(line.get_ydata() for line in component_lines), mixture_line.get_ydata())
    assert_close(np.trapezoid(mixture_line.get_ydata(), mixture_line.get_xdata()), 1.0, 1e-3)


def test_mixture_draws_ellipses_at_one_and_two_std():
    mixture = Mixture([1], [[1, 2]], [[[3, -1.2], [-1.2, 1]]])
    ellipses = plot.mixture(mixture).patches
    for n_std, ellipse in zip((1, 2), ellipses, strict=True):
        boundary_points = ellipse.get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]])
        assert_close(mixture.mahalanobis(boundary_points), np.full((3, 1), n_std))


def test_mixture_with_named_features_and_missing_values():
    frame = pytest.importorskip("pandas").DataFrame(X.copy(), columns=["a", "b", "c"])
    frame.loc[:9, "a"] = frame.loc[10:19, "b"] = np.nan
    model = GaussianMixture(2, missing="marginalize", random_state=0).fit(frame)
    ax = plot.mixture(model, frame, features=("c", "a"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    assert_close(np.asarray(ax.collections[0].get_offsets()), X[10:, [2, 0]])
    with pytest.raises(ValueError, match="features must be"):
        plot.mixture(model, features="z")


def test_criterion_and_convergence_match_search_results():
    search = GaussianMixtureSearch(
        [1, 3, 2, 4, 999], covariance_types=["diag", "EEE"], random_state=0
    ).fit(make_blobs()[0])
    lines = plot.criterion(search, "aic").lines
    assert [line.get_label() for line in lines] == ["diag", "EEE"]
    assert_close(lines[1].get_ydata(), search.results_["aic"][[1, 5, 3, 7, 9]])
    assert (
        list(plot.convergence(search).lines[0].get_ydata()) == search.best_estimator_.lower_bounds_
    )


def test_progress_scores_are_monotonic(lib):
    estimator = GaussianMixture(3, init_params="random")
    axes = plot.progress(estimator, lib(X), [0, 1, 4, 20])
    scores = [float(ax.get_title().split()[2]) for ax in axes]
    assert len(axes[0].figure.axes) == 4
    assert scores == sorted(scores)
    assert not hasattr(estimator, "means_")


def test_pairs_uses_per_feature_axis_limits(lib):
    model = GaussianMixture(3, n_init=1, random_state=0).fit(X)
    grid = plot.pairs(model, lib(X))
    assert (grid.shape, grid[2, 1].get_xlabel(), len(grid[1, 1].lines)) == ((3, 3), "feature 1", 4)
    assert_close(np.asarray(grid[2, 0].collections[0].get_offsets()), X[:, [0, 2]])
    assert grid[0, 2].get_ylim() == grid[2, 0].get_xlim() == grid[0, 0].get_xlim()
    with pytest.raises(ValueError, match="too many to read"):
        plot.pairs(Mixture([1], np.zeros((1, 11)), [1], "spherical"))


def test_uncertainty_is_one_minus_max_probability():
    model = GaussianMixture(3, n_init=1, random_state=0).fit(X)
    expected = 1 - model.predict_proba(X).max(axis=1)
    offsets = plot.uncertainty(model, X, features=1).collections[0].get_offsets()
    assert_close(np.asarray(offsets), np.c_[X[:, 1], expected])
    areas = plot.uncertainty(model, X).collections[0].get_sizes()
    assert np.corrcoef(areas, expected)[0, 1] == pytest.approx(1)


def test_qq_with_one_component():
    mixture = Mixture([1], [[0, 3, 0]], [[1, 4, 1]], "diag")
    points = np.asarray(plot.qq(mixture, X, features=1).collections[0].get_offsets())
    assert_close(points, np.c_[norm.ppf((np.arange(400) + 0.5) / 400, 3, 2), np.sort(X[:, 1])])


def test_mixture_groups_classifier_by_class():
    rows, clusters = make_blobs()
    model = GaussianMixtureClassifier([2, 1]).fit(rows, np.array(["a", "a", "b"])[clusters])
    lines = plot.mixture(model, rows, features=0).lines
    assert [line.get_label() for line in lines] == ["a", "b", "mixture"]
    colors = plot.mixture(model, rows).collections[0].get_facecolors()
    assert np.unique(colors, axis=0, return_counts=True)[1].tolist() == [200, 100]


def test_criterion_excludes_outlying_families_from_ylim():
    search = GaussianMixtureSearch(
        [2, 3, 4, 5], covariance_types=["full", "EII", "tied", "VII"], n_init=1, random_state=0
    ).fit(make_blobs()[0] * [1, 1e4])
    ax, visible_bic = plot.criterion(search), search.results_["bic"][::2]
    y_min, y_max = ax.get_ylim()
    assert (
        y_min
        < visible_bic.min()
        < np.median(visible_bic)
        < y_max
        < search.results_["bic"][1::2].min()
    )
    assert ax.get_legend().get_texts()[1].get_text() == "EII (off the scale)"


def test_mixture_uncertainty_and_qq_include_noise(rng):
    rows = np.r_[make_blobs(n=1000)[0], rng.uniform(-30, 40, (1000, 2))]
    model = GaussianMixture(3, noise=True, n_init=1, random_state=0).fit(rows)
    noise_points = np.asarray(plot.mixture(model, rows).collections[1].get_offsets())
    assert_close(noise_points, rows[model.predict(rows) == -1])
    *component_lines, mixture_line = plot.mixture(model, rows, features=0).lines
    assert_close(sum(line.get_ydata() for line in component_lines), mixture_line.get_ydata())
    assert_close(np.trapezoid(mixture_line.get_ydata(), mixture_line.get_xdata()), 1.0, 1e-3)
    uncertainties = plot.uncertainty(model, rows, features=0).collections[0].get_offsets()[:, 1]
    assert_close(np.asarray(uncertainties), 1 - model.predict_proba(rows).max(axis=1))
    expected = np.asarray(plot.qq(model, rows).collections[0].get_offsets())[:, 0]
    samples = np.sort(model.sample(200_000)[0][:, 0])
    assert_close(samples.searchsorted(expected) / 200_000, np.arange(4000) / 4000, 0.005)


def test_criterion_with_shared_y_axis_shows_both_minima():
    search = GaussianMixtureSearch(range(1, 8), covariance_types="full", n_init=1, random_state=0)
    results, axes = search.fit(make_blobs()[0]).results_, plt.subplots(1, 2, sharey=True)[1]
    for name, ax in zip(["aic", "bic"], axes, strict=True):
        plot.criterion(search, name, ax=ax)
    y_min, y_max = axes[0].get_ylim()
    assert y_min < results["aic"].min() < results["bic"].min() < y_max
