"""Box-Cox powers, their Jacobian, and point masses at zero."""

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import trapezoid

from gmm_xp import GaussianMixture, TabularMixture
from gmm_xp._extensions.power_transform.box_cox import BoxCox

from ..support import assert_close, make_blobs


@pytest.mark.parametrize("power", [0, 0.3, 1, 2])
def test_transform_rows_has_inverse_and_jacobian(power):
    transform = BoxCox(np.array([power]), np.array([0.3]), np.zeros(1))
    x = np.array([[-2, 0, 0.1, 50.0]]).T
    y, log_jacobians = transform.transform_rows(x)
    assert_close(transform.invert_rows(y), x)
    slopes = (transform.transform_rows(x + 1e-7)[0] - y)[:, 0] / 1e-7
    assert_close(np.exp(log_jacobians), slopes, 1e-5)


@pytest.mark.parametrize("power", [0, 0.3, 2])
def test_transform_rows_whole_numbers_get_interval_widths(power):
    transform, x = BoxCox(np.array([power]), np.ones(1), np.ones(1)), np.arange(-3.0, 9)[:, None]
    widths = transform.transform_rows(x + 0.5)[0] - transform.transform_rows(x - 0.5)[0]
    assert_close(np.exp(transform.transform_rows(x)[1]), widths[:, 0])
    assert_close(transform.transform_rows(np.array([[1e18]]))[1], [(power - 1) * np.log(1e18)])


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("power_transform", [None, "auto"])
@pytest.mark.parametrize("k", [1, 2, 3, 6])
def test_score_samples_of_counts_sums_to_at_most_one(k, power_transform, rng):
    X = rng.negative_binomial(6, 0.8, (1000, 1))
    model = TabularMixture(k, power_transform=power_transform, random_state=0).fit(X)
    assert 0.9 < np.exp(model.score_samples(np.arange(200)[:, None])).sum() < 1.02


@pytest.mark.all_backends
def test_fit_count_floor_matches_numpy(lib, rng):
    X = rng.negative_binomial(6, 0.8, (300, 1)).astype(float)
    model, expected = (TabularMixture(3, random_state=0).fit(rows) for rows in (lib(X), X))
    assert_close(model.score(lib(X)), expected.score(X), 1e-3)


@pytest.mark.parametrize("is_whole", [False, True])
def test_sample_positive_column_has_no_zeros(is_whole, rng):
    X = rng.exponential(3, (500, 1))
    model = TabularMixture(power_transform=None).fit(np.ceil(X) if is_whole else X)
    assert model.sample(5000, random_state=0)[0].min() > 0


def test_sample_zero_inflated_count_matches_zero_probability(rng):
    X = (rng.geometric(0.7, 2000) * (rng.random(2000) < 0.4))[:, None] * (
        rng.random((2000, 1)) < 0.6
    )
    model = TabularMixture(random_state=0).fit(X)
    zero_fraction = np.mean(model.sample(200_000)[0] == 0)
    assert zero_fraction == pytest.approx(model.zero_probabilities_[0, 0], abs=0.003)


def test_impute_positive_column_has_no_zeros(rng):
    x = rng.uniform(1, 9, 200)
    X = np.column_stack([x - 5 + rng.normal(0, 0.1, 200), x])
    model = TabularMixture(power_transform=None).fit(X)
    assert model.impute(np.array([[-20, np.nan]]))[0, 1] == x.min()


def test_fit_recovers_powers_within_components(rng):
    z = rng.normal(size=(4000, 4)) + rng.integers(2, size=(4000, 1)) * [4, 8, 60, 8]
    X = np.column_stack([np.exp(z[:, 0]), (z[:, 1] + 4) ** 2, z[:, 2] + 6, z[:, 3]])
    model = TabularMixture(2, random_state=0).fit(X)
    assert model.lambdas_[[0, 2, 3]].tolist() == [0, 1, 1]
    assert model.lambdas_[1] == pytest.approx(0.5, abs=0.15)  # its standard error is about 0.06


def test_score_is_near_true_lognormal_density(rng):
    X = rng.lognormal(1, 1, (2000, 1))
    expected = stats.lognorm(1, scale=np.e).logpdf(X).mean()
    assert TabularMixture().fit(X).score(X) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("zero_count", [0, 1, 300])
def test_score_samples_integrates_to_one(zero_count, rng):
    X = np.r_[np.zeros(zero_count), rng.exponential(size=700)][:, None]
    model = TabularMixture(2, random_state=0).fit(X)
    zero_mass = (model.weights_ @ model.zero_probabilities_)[0]
    assert zero_mass == pytest.approx(0.3 * (zero_count == 300), abs=1e-3)
    grid = np.geomspace(1e-9, 1e4, 10_000)
    grid = np.r_[-grid[::-1], grid]
    integral = trapezoid(np.exp(model.score_samples(grid[:, None])), grid)
    assert integral + zero_mass == pytest.approx(1, abs=1e-5)
    samples = model.sample(20_000)[0]
    assert samples.min() >= 0
    assert np.mean(samples == 0) == pytest.approx(zero_mass, abs=0.02)
    assert stats.ks_2samp(samples[:, 0], X[:, 0]).statistic < 0.05


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fit_is_equivariant_to_units(scale, rng):
    X = rng.gamma([1, 3], size=(400, 2))
    model, scaled = (TabularMixture(2, random_state=0).fit(X * s) for s in (1, scale))
    assert_close(scaled.lambdas_, model.lambdas_)
    assert_close(scaled.score(X * scale) + 2 * np.log(scale), model.score(X), 1e-5)


@pytest.mark.parametrize("power_transform", [None, "auto"])
def test_fit_gaussian_clusters_equals_gaussian_mixture(power_transform):
    X = make_blobs()[0] + 10
    model = TabularMixture(3, power_transform=power_transform, random_state=0).fit(X)
    expected = GaussianMixture(3, random_state=0).fit(X)
    assert_close(model.means_, expected.means_)
    assert_close(model.bic(X), expected.bic(X))
    assert_close(model.icl(X), expected.icl(X))


@pytest.mark.parametrize("power_transform", [None, "auto"])
@pytest.mark.parametrize("rates", [(0.2, 1, 3), (0.5,), (2, 2)])
def test_score_of_counts_approximates_log_probability(rates, power_transform, rng):
    X = rng.poisson(rates, (500, len(rates)))
    model = TabularMixture(3, power_transform=power_transform, random_state=0).fit(X)
    expected = stats.poisson(rates).logpmf(X).sum(axis=1).mean()
    assert model.score(X) == pytest.approx(expected, abs=0.15 * len(rates))
    assert_close(model.sample(5000)[0].mean(axis=0), rates, 0.15)
